//! What the ops allocate, and that they give it back.

mod meter;

use anyhow::{Result, ensure};
use candle_core::DType::{BF16, F32, U8, U32};
use candle_core::{CustomOp1, CustomOp2, Tensor};
use candle_fused::{
    CrossEntropy, LinearCrossEntropy, LogProbs, Norm, Sampler, Softmax, cross_entropy, log_sum_exp,
    moments, softmax, softmax_all,
};

use crate::harness::{Backend, Draw, Failures};
use meter::{Meter, resident_bytes};

on_backends!([cpu, cuda], OwnProcess, [memory_is_bounded]);

const MIB: usize = 1 << 20;

/// One test, since each would cost a process and a CUDA context.
fn memory_is_bounded(b: &Backend) -> Result<()> {
    let mut failures = Failures::default();
    failures.note(nothing_grows_over_100_000_calls(b));
    no_op_copies_an_argument(b, &mut failures)?;
    the_linear_loss_keeps_to_its_budget(b, &mut failures)?;
    #[cfg(feature = "cuda")]
    if b.device.is_cuda() {
        failures.note(freed_memory_stays_in_the_pool(b));
    }
    failures.finish()
}

fn nothing_grows_over_100_000_calls(b: &Backend) -> Result<()> {
    let (most, draw) = (if b.is_gpu() { 200_000 } else { 300 }, &mut Draw::new(b, 0));
    let values = draw.normal(&[3 * most], 2.0).to_tensor(F32, &b.device)?;
    let ids = Tensor::zeros(3, U32, &b.device)?;
    let linear = LinearCrossEntropy::new(CrossEntropy::new());
    let mut calls = |count: usize| -> Result<()> {
        for call in 0..count {
            let widest = draw.one_of(&[40, 300, most / 40, most]);
            let (rows, width) = (draw.between(1, 3), draw.between(1, widest));
            let xs = values.narrow(0, 0, rows * width)?.reshape((rows, width))?;
            let ids = ids.narrow(0, 0, rows)?;
            match call % 8 {
                0 => drop(xs.apply_op1(Softmax::new().causal())?),
                1 => drop(softmax(&xs, 0)?),
                2 => drop(CustomOp1::bwd(&Softmax::new(), &xs, &xs, &xs)?),
                3 => drop(cross_entropy(&xs, &ids)?),
                4 => drop(CrossEntropy::new().loss_and_grad(&xs, &ids)?),
                5 => drop(moments(&xs, 1)?),
                6 => drop(LogProbs::new().tokens(&ids).top_k(1).compute(&xs)?),
                // cuBLAS loads kernels as it meets shapes, so it gets few.
                _ => {
                    let square = values.narrow(0, 0, 24)?.reshape((3, 8))?;
                    linear.loss_and_grads(&square.narrow(0, 0, rows)?, &square, &ids)?;
                }
            }
        }
        Ok(())
    };

    calls(10_000)?;
    let (meter, resident) = (Meter::start(&b.device)?, resident_bytes()?);
    calls(100_000)?;
    let (tensors, resident) = (meter.growth()?, resident_bytes()? - resident);
    // A byte a call would show in the first, and malloc's smallest block a call in the second.
    ensure!(
        tensors < 100_000,
        "100,000 calls left {tensors} bytes allocated"
    );
    ensure!(
        resident < 2 * MIB as isize,
        "100,000 calls grew the process by {resident} bytes"
    );
    Ok(())
}

/// Demands that, at its peak, a call holds its `outputs` and at most `scratch` bytes more.
fn allocates(
    b: &Backend,
    name: &str,
    outputs: usize,
    scratch: usize,
    call: &dyn Fn() -> candle_core::Result<()>,
) -> Result<()> {
    call()?;
    // Candle's matrix product keeps a buffer for each thread, from whichever call first reaches
    // that thread. A call that leaves one behind is still a warm-up.
    let mut peak = 0;
    for _ in 0..=std::thread::available_parallelism()?.get() {
        let meter = Meter::start(&b.device)?;
        call()?;
        peak = meter.peak()?;
        if meter.growth()? < 1 << 16 {
            break;
        }
    }
    let allowed = outputs as isize..=(outputs + scratch) as isize;
    ensure!(
        allowed.contains(&peak),
        "{name} took {peak} bytes, want {allowed:?}"
    );
    Ok(())
}

fn no_op_copies_an_argument(b: &Backend, failures: &mut Failures) -> Result<()> {
    let (batch, queries, keys) = (8, 256, 4096);
    let zeros = |dims: &[usize], dtype| Tensor::zeros(dims, dtype, &b.device);
    let (xs, out) = (
        zeros(&[batch, queries, keys], BF16)?,
        zeros(&[batch, queries, keys], BF16)?,
    );
    let (mask, flags) = (
        zeros(&[batch, 1, keys], F32)?.broadcast_as(xs.shape())?,
        zeros(&[queries, keys], U8)?,
    );
    let (ids, flat) = (zeros(&[batch, queries], U32)?, xs.flatten_to(1)?);
    let attention = Softmax::new().drop_where(&flags).causal().scale(0.5);
    let (whole, loss) = (
        2 * xs.elem_count(),
        CrossEntropy::new().label_smoothing(0.1),
    );

    // A 32nd of the input, and a 16th of a `u8` mask of its shape.
    let mut check = |name, outputs, call: &dyn Fn() -> _| {
        failures.note(allocates(b, name, outputs, MIB / 2, call))
    };
    check("a masked softmax", whole, &|| {
        xs.apply_op2(&mask, attention.clone()).map(drop)
    });
    check("write_into", 0, &|| {
        attention.write_into(&xs, Some(&mask), &out)
    });
    check("a softmax over an inner dim", whole, &|| {
        softmax(&xs, 1).map(drop)
    });
    check("softmax_all", whole, &|| softmax_all(&xs).map(drop));
    check("a softmax's gradient", whole, &|| {
        CustomOp1::bwd(&attention, &xs, &out, &out).map(drop)
    });
    check("log_sum_exp", 0, &|| log_sum_exp(&xs, (0, 2)).map(drop));
    check("the loss", 0, &|| {
        xs.apply_op2(&ids, loss.clone()).map(drop)
    });
    check("loss_and_grad", whole, &|| {
        loss.loss_and_grad(&xs, &ids).map(drop)
    });
    check("moments", 0, &|| moments(&xs, (0, 2)).map(drop));
    let sampler = Sampler::new().top_k(50).top_p(0.9);
    let uniforms = zeros(&flat.dims()[..1], F32)?;
    check("sampler", 0, &|| {
        sampler.compute(&flat, &uniforms).map(drop)
    });
    check("log_probs", 0, &|| {
        LogProbs::new().top_k(5).compute(&flat).map(drop)
    });
    let weights = [zeros(&[queries], F32)?, zeros(&[keys], F32)?];
    for (op, dim) in [
        (Norm::rms(1.), 2),
        (Norm::layer(1.), 1),
        (Norm::group(4, 1.), 1),
        (Norm::batch(1.), 2),
    ] {
        let (op, weight) = (op.dim(dim), &weights[dim - 1]);
        failures.note(allocates(b, "a norm", whole, MIB / 2, &|| {
            xs.apply_op2(weight, op.clone()).map(drop)
        }));
        // Each block of a GPU leaves its own sums for the weight's gradient.
        failures.note(allocates(
            b,
            "a norm's gradients",
            whole,
            whole / 6,
            &|| CustomOp2::bwd(&op, &xs, weight, &out, &out).map(drop),
        ));
    }
    Ok(())
}

/// All the logits would take 16 or 32 MiB, and the weight's gradient a half or one.
fn the_linear_loss_keeps_to_its_budget(b: &Backend, failures: &mut Failures) -> Result<()> {
    let (rows, width, classes, budget) = (1024, 32, 8192, 4 * MIB);
    let op = LinearCrossEntropy::new(CrossEntropy::new()).scratch_bytes(budget);
    for dtype in [F32, BF16] {
        let zeros = |dims: &[usize], dtype| Tensor::zeros(dims, dtype, &b.device);
        let (hidden, weight, ids) = (
            zeros(&[rows, width], dtype)?,
            zeros(&[classes, width], dtype)?,
            zeros(&[rows], U32)?,
        );
        let [d_hidden, d_weight] = [rows, classes].map(|len| len * width * dtype.size_in_bytes());
        let mut check = |name, outputs, call: &dyn Fn() -> _| {
            failures.note(allocates(
                b,
                &format!("{name} in {dtype:?}"),
                outputs,
                budget,
                call,
            ))
        };
        check("the linear loss", 0, &|| {
            hidden.apply_op3(&weight, &ids, op.clone()).map(drop)
        });
        check("loss_and_hidden_grad", d_hidden, &|| {
            op.loss_and_hidden_grad(&hidden, &weight, &ids).map(drop)
        });
        check("loss_and_grads", d_hidden + d_weight, &|| {
            op.loss_and_grads(&hidden, &weight, &ids).map(drop)
        });
    }
    Ok(())
}

/// The harness has called `keep_device_memory`.
#[cfg(feature = "cuda")]
fn freed_memory_stays_in_the_pool(b: &Backend) -> Result<()> {
    drop(Tensor::zeros(512 * MIB, U8, &b.device)?);
    let reserved = meter::pool::reserved(&b.device)?;
    ensure!(
        reserved >= 512 * MIB as isize,
        "the pool kept only {reserved} bytes"
    );
    Ok(())
}
