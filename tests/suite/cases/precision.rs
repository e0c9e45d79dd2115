//! Faults of rounding, cancellation and overflow.

use anyhow::Result;
use candle_core::DType::{BF16, F16, F32, F64, U32};
use candle_fused::{
    CrossEntropy, Moments, Reduction, cross_entropy, log_softmax, moments, moments_all,
    softmax_last_dim,
};

use crate::harness::{Array, Backend, Draw, INF, Input, NAN, gradient_of};
use crate::ops::{LossCase, MomentsCase};

on_every_backend!(
    a_softmax_is_not_summed_in_half_precision,
    a_loss_is_not_summed_in_half_precision,
    moments_are_not_summed_in_half_precision,
    a_gradient_is_scaled_before_it_is_rounded,
    a_confident_row_keeps_its_digits,
    moments_do_not_cancel,
    moments_of_rows_that_start_far_from_their_mean,
    moments_do_not_overflow_on_the_way,
    a_correction_above_the_count,
    moments_of_infinite_data,
    padding_lanes_are_not_counted,
);

fn a_softmax_is_not_summed_in_half_precision(b: &Backend) -> Result<()> {
    for dtype in [F16, BF16] {
        let zeros = b.full(&[6000], 0., dtype)?;
        b.known_within(1e-5, 0.0, &[1. / 6000.; 6000], &|| softmax_last_dim(&zeros))?;
    }
    Ok(())
}

/// The rows sum to more than an f16 holds. Seven distinct ones spare the reference the rest.
fn a_loss_is_not_summed_in_half_precision(b: &Backend) -> Result<()> {
    let (rows, classes) = (8192, b.size(4096, 8));
    let mut case = LossCase::plain(&mut Draw::new(b, 0), 7, classes, F16);
    case.logits = Input::new(case.logits.array.map(|v| 4.0 * v), F16);
    case.options.reduction = Some(Reduction::None);
    let each = crate::harness::Case::wants(&case).remove(0).array.values;
    let sum: f64 = (0..rows).map(|row| each[row % 7]).sum();
    assert!(sum > 65504.0);

    let tile = |input: &Input| -> Result<_> {
        let few = input
            .array
            .to_tensor(input.dtype, &candle_core::Device::Cpu)?;
        let many = candle_core::Tensor::cat(&vec![few; rows.div_ceil(7)], 0)?;
        Ok(many.narrow(0, 0, rows)?.to_device(&b.device)?)
    };
    let (b, logits, ids) = (b.planned(), tile(&case.logits)?, tile(&case.targets)?);
    b.known(&[sum / rows as f64], &|| cross_entropy(&logits, &ids))?;
    b.known(&[sum], &|| {
        logits.apply_op2(&ids, CrossEntropy::new().reduction(Reduction::Sum))
    })
}

fn moments_are_not_summed_in_half_precision(b: &Backend) -> Result<()> {
    let count = b.size(1_000_000, 70_000);
    b.check(&MomentsCase::new(
        Draw::new(b, 0).normal_input(&[count], 3.0, F16),
        &[0],
    ))?;
    let twos = b.full(&[count], 2., BF16)?;
    b.known_within(1e-6, 0.0, &[2., 0.], &|| twos.apply_op1(Moments::all()))
}

fn a_gradient_is_scaled_before_it_is_rounded(b: &Backend) -> Result<()> {
    let (logits, id) = (b.tensor(&[1, 2], &[18., 0.], F16)?, b.full(&[1], 0., U32)?);
    let answer = [-6.238e-5, 6.238e-5];
    b.known_within(2e-3, 0.0, &answer, &|| {
        gradient_of(&logits, &|logits| cross_entropy(logits, &id)? * 4096.)
    })?;
    b.known_within(2e-3, 0.0, &answer, &|| {
        Ok(CrossEntropy::new()
            .grad_scale(4096.)
            .loss_and_grad(&logits, &id)?
            .1)
    })
}

fn a_confident_row_keeps_its_digits(b: &Backend) -> Result<()> {
    for (dtype, low, answer) in [(F32, -18., 3.046e-8), (F64, -40., 8.497e-18)] {
        if !b.floats().contains(&dtype) {
            continue;
        }
        // The answer is given to four digits, so its bound cannot tighten with the dtype.
        let narrow = |result: candle_core::Tensor| {
            result.to_device(&candle_core::Device::Cpu)?.to_dtype(F32)
        };
        for (width, top) in [(3, 0), (3, 2), (5000, 2777)] {
            let value = |i: usize| match (i + width - top) % width {
                0 => 0.0,
                i if i == 1 || i == width - 1 => low,
                _ => -INF,
            };
            let xs = Array::from_fn(&[1, width], value).to_tensor(dtype, &b.device)?;
            let id = b.full(&[1], top as f64, U32)?;
            b.known_within(1e-3, 0.0, &[-answer], &|| {
                narrow(log_softmax(&xs, 1)?.narrow(1, top, 1)?)
            })?;
            b.known_within(1e-3, 0.0, &[answer], &|| narrow(cross_entropy(&xs, &id)?))?;
        }
    }
    Ok(())
}

fn moments_do_not_cancel(b: &Backend) -> Result<()> {
    let xs = b.tensor(&[3], &[4096., 4096.25, 4096.5], F32)?;
    b.known(&[0.0625], &|| {
        Ok(Moments::all().correction(1).compute(&xs)?.1)
    })?;
    let draw = &mut Draw::new(b, 0);
    for (rows, width) in [(9, 5), (9, 768), (2, b.size(300_001, 9_001))] {
        let mut xs = |dims: &[usize]| Input::new(draw.normal(dims, 1.0).map(|v| v + 1e4), F32);
        let (across, down) = (xs(&[rows, width]), xs(&[width, rows]));
        b.check(&MomentsCase::new(across, &[1]).with_gradient(draw))?;
        b.check(&MomentsCase::new(down, &[0]).with_gradient(draw))?;
    }
    Ok(())
}

/// A first element is the handiest centre for the sums, and a poor one if it stands out.
fn moments_of_rows_that_start_far_from_their_mean(b: &Backend) -> Result<()> {
    let (draw, firsts) = (&mut Draw::new(b, 0), [0., 2.5, -2.7, 4., 30., -1e3, 1e5]);
    for width in [40, 500, 4000] {
        for (dims, dim, step) in [([7, width], 1, width), ([width, 7], 0, 1)] {
            let mut xs = draw.normal(&dims, 1.0);
            for (row, first) in firsts.into_iter().enumerate() {
                xs.values[row * step] = first;
            }
            b.check(&MomentsCase::new(Input::new(xs, F32), &[dim]).with_gradient(draw))?;
        }
    }
    Ok(())
}

fn moments_do_not_overflow_on_the_way(b: &Backend) -> Result<()> {
    for period in [1, 500] {
        let xs =
            Array::from_fn(&[1000], |i| [1e18, -1e18][i / period % 2]).to_tensor(F32, &b.device)?;
        b.known_within(1e-4, 0.0, &[1e36], &|| Ok(moments_all(&xs)?.1))?;
    }
    Ok(())
}

fn a_correction_above_the_count(b: &Backend) -> Result<()> {
    let (xs, op) = (
        b.tensor(&[2], &[1., 3.], F32)?,
        Moments::all().correction(5),
    );
    b.known(&[2., INF], &|| xs.apply_op1(op.clone()))?;
    b.known(&[2., INF], &|| {
        xs.apply_op1(Moments::all().correction(usize::MAX))
    })?;
    b.known(&[0.5, 0.5], &|| {
        gradient_of(&xs, &|xs| Ok(op.compute(xs)?.0))
    })
}

fn moments_of_infinite_data(b: &Backend) -> Result<()> {
    let xs = b.tensor(&[4, 2], &[INF, 1., 1., INF, -INF, INF, 1., 3.], F32)?;
    b.known(&[INF, INF, NAN, 2., NAN, NAN, NAN, 1.], &|| {
        xs.apply_op1(Moments::new(1))
    })?;
    b.known(&[0.5; 8], &|| gradient_of(&xs, &|xs| Ok(moments(xs, 1)?.0)))
}

fn padding_lanes_are_not_counted(b: &Backend) -> Result<()> {
    let dims = [b.size(771, 71), b.size(500, 50)];
    for &dtype in b.floats() {
        let xs = b.full(&dims, 0.1, dtype)?;
        b.known_exactly(&vec![0.; dims[1]], &|| Ok(moments(&xs, 0)?.1))?;
        b.known_exactly(&vec![0.; dims[0]], &|| Ok(moments(&xs, 1)?.1))?;
        b.known_exactly(&[0.], &|| Ok(moments_all(&xs)?.1))?;
    }
    Ok(())
}
