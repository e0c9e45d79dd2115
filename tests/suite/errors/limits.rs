//! What a device cannot do or hold.

use anyhow::Result;
use candle_core::DType::{F32, F64, U8, U32};
use candle_core::{Device, Module, Tensor};
use candle_fused::{
    CrossEntropy, LogProbs, Sampler, Softmax, cross_entropy, linear_cross_entropy, log_sum_exp,
    masked_softmax, moments, moments_all, softmax_last_dim,
};

use super::zeros;
use crate::harness::{Backend, View, refused};

on_every_backend!(
    of_devices_and_their_limits,
    of_sizes_that_overflow,
    of_allocations_that_are_refused
);

fn of_devices_and_their_limits(b: &Backend) -> Result<()> {
    let (xs, ids) = (zeros(b, &[2, 2], F32), zeros(b, &[2], U32));
    if !b.floats().contains(&F64) {
        refused(
            softmax_last_dim(&zeros(b, &[2], F64)),
            &["softmax: ", "f64", "Metal"],
        );
        refused(
            moments_all(&zeros(b, &[2], F64)),
            &["moments: ", "f64", "Metal"],
        );
    }
    if b.is_gpu() {
        // Dims of stride 0 and of stride 1 in turn, which cannot merge.
        let dims = [2; 22];
        let every_other = |first| (first..22).step_by(2).fold(View::default(), View::repeated);
        let scores = every_other(0).apply(&zeros(b, &[1 << 11], F32), &dims)?;
        let flags = every_other(1).apply(&zeros(b, &[1 << 11], U8), &dims)?;
        let op = Softmax::new()
            .keep_where(&flags)
            .drop_where(&flags)
            .causal();
        refused(scores.apply_op2(&scores, op), &["softmax: ", "dims"]);
    }
    if !b.device.is_cpu() {
        let host = |dims: &[usize], dtype| Tensor::zeros(dims, dtype, &Device::Cpu);
        let (floats, host_ids) = (host(&[2], F32)?, host(&[2], U32)?);
        let elsewhere =
            |result, op, name| refused::<Tensor>(result, &[op, "one device", name, "Cpu"]);
        elsewhere(masked_softmax(&xs, &floats), "softmax: ", "the mask");
        elsewhere(
            Softmax::new().keep_where(&host(&[2], U8)?).forward(&xs),
            "softmax: ",
            "keep_where",
        );
        elsewhere(
            Softmax::new().sinks(&host(&[1], F32)?).forward(&xs),
            "softmax: ",
            "sinks",
        );
        elsewhere(
            cross_entropy(&xs, &host_ids),
            "cross_entropy: ",
            "the targets",
        );
        elsewhere(
            cross_entropy(&host(&[2, 2], F32)?, &ids),
            "cross_entropy: ",
            "the targets",
        );
        elsewhere(
            xs.apply_op2(&ids, CrossEntropy::new().class_weights(&floats)),
            "cross_entropy: ",
            "class_weights",
        );
        elsewhere(
            linear_cross_entropy(&xs, &host(&[2, 2], F32)?, &ids),
            "linear_cross_entropy: ",
            "the weight",
        );
        refused(
            CrossEntropy::new().loss_and_grad(&xs, &host_ids),
            &["cross_entropy: ", "one device"],
        );
        refused(
            LogProbs::new().tokens(&host_ids).compute(&xs),
            &["log_probs: ", "one device", "tokens"],
        );
        refused(
            Softmax::new().write_into(&xs, None, &host(&[2, 2], F32)?),
            &["softmax: ", "one device", "out"],
        );
        refused(xs.apply_op2(&floats, Softmax::new()), &["device"]);
    }
    candle_fused::keep_device_memory(&b.device)?;
    b.known(&[2f64.ln()], &|| cross_entropy(&xs, &ids))
}

/// Every op on `rows × classes` broadcast zeros must be refused, and the device must work afterwards.
fn refuse_the_size(b: &Backend, rows: usize, classes: usize, cause: &str) -> Result<()> {
    let spread = |dims: &[usize], dtype| zeros(b, &[], dtype).broadcast_as(dims);
    let (xs, ids) = (spread(&[rows, classes], F32)?, spread(&[rows], U32)?);
    refused(softmax_last_dim(&xs), &["softmax: ", cause]);
    refused(log_sum_exp(&xs, 1), &["log_sum_exp: ", cause]);
    refused(moments(&xs, 1), &["moments: ", cause]);
    refused(cross_entropy(&xs, &ids), &["cross_entropy: ", cause]);
    refused(
        CrossEntropy::new().loss_and_grad(&xs, &ids),
        &["cross_entropy: ", cause],
    );
    refused(LogProbs::new().compute(&xs), &["log_probs: ", cause]);
    refused(Sampler::new().probabilities(&xs), &["sampler: ", cause]);
    refused(
        linear_cross_entropy(&xs, &spread(&[2, classes], F32)?, &ids),
        &["linear_cross_entropy: ", cause],
    );
    let (logits, ids) = crate::cases::three_rows(b)?;
    b.known(&[0.288726], &|| cross_entropy(&logits, &ids))
}

fn of_sizes_that_overflow(b: &Backend) -> Result<()> {
    // The first product wraps to 0.
    refuse_the_size(b, 1 << 40, 1 << 24, "overflows")?;
    refuse_the_size(b, usize::MAX, 3, "overflows")
}

fn of_allocations_that_are_refused(b: &Backend) -> Result<()> {
    refuse_the_size(b, 1 << 50, 2, "cannot allocate")
}
