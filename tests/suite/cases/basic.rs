use anyhow::Result;
use candle_core::D;
use candle_core::DType::{F32, I32, U32};
use candle_fused::{
    cross_entropy, log_softmax, log_sum_exp, masked_softmax, moments, moments_all, softmax,
    softmax_all, softmax_last_dim,
};

use super::row_sums;
use crate::harness::{Array, Backend, Draw, INF, Input};
use crate::ops::{LogSumExpCase, LossCase, MomentsCase, SoftmaxCase};

on_every_backend!(
    small_losses,
    losses_of_every_size,
    small_softmaxes,
    functions_agree_with_candle,
    one_large_value_among_negative_ones,
    the_max_starts_from_minus_infinity,
    padded_rows,
    small_moments,
    moments_of_millions,
    any_split_of_a_row_merges_to_the_whole,
);

fn small_losses(b: &Backend) -> Result<()> {
    let logits = b.tensor(&[2, 3], &[1., 2., 3., 3., 2., 1.], F32)?;
    let targets = b.tensor(&[2], &[2., 0.], I32)?;
    b.known(&[0.407606], &|| cross_entropy(&logits, &targets))?;
    let (logits, targets) = (
        b.tensor(&[1, 4], &[10., 0., 0., 0.], F32)?,
        b.full(&[1], 0., U32)?,
    );
    b.known_within(1e-5, 0.0, &[0.000136191], &|| {
        cross_entropy(&logits, &targets)
    })
}

fn losses_of_every_size(b: &Backend) -> Result<()> {
    let sizes = [1, 2, 7, 64, 333, b.size(4096, 100)];
    b.each_of(sizes.len().pow(2), &|index| {
        let (rows, classes) = (sizes[index / sizes.len()], sizes[index % sizes.len()]);
        b.planned()
            .check(&LossCase::plain(&mut Draw::new(b, 0), rows, classes, F32))
    })
}

fn small_softmaxes(b: &Backend) -> Result<()> {
    let xs = b.tensor(&[3], &[1., 2., 3.], F32)?;
    b.known(&[0.090031, 0.244728, 0.665241], &|| softmax_all(&xs))?;
    b.known(&[3.407606], &|| log_sum_exp(&xs, 0))?;
    for dims in [&[4][..], &[2, 2]] {
        let xs = b.tensor(dims, &[1., -2., 3., -4.], F32)?;
        b.known(&[0.118405, 0.005895, 0.874902, 0.000798], &|| {
            softmax_all(&xs)
        })?;
    }
    let scalar = b.full(&[], 5., F32)?;
    b.known_exactly(&[1.], &|| softmax_all(&scalar))
}

fn functions_agree_with_candle(b: &Backend) -> Result<()> {
    use candle_nn::{loss, ops};
    let values = Draw::new(b, 0).normal(&[5, 7], 2.0);
    let ids = Array::new(&[5], vec![0., 6., 3., 3., 1.]);
    let (xs, targets) = (
        values.to_tensor(F32, &b.device)?,
        ids.to_tensor(U32, &b.device)?,
    );
    let cpu = candle_core::Device::Cpu;
    let (host, host_targets) = (values.to_tensor(F32, &cpu)?, ids.to_tensor(U32, &cpu)?);
    let read = |tensor| Array::read(&tensor).map(|array| array.values);
    b.known(&read(ops::softmax(&host, 0)?)?, &|| softmax(&xs, 0))?;
    b.known(&read(ops::softmax(&host, D::Minus2)?)?, &|| {
        softmax(&xs, D::Minus2)
    })?;
    b.known(&read(ops::softmax_last_dim(&host)?)?, &|| {
        softmax_last_dim(&xs)
    })?;
    b.known(&read(ops::log_softmax(&host, D::Minus1)?)?, &|| {
        log_softmax(&xs, D::Minus1)
    })?;
    b.known(&read(host.log_sum_exp(1)?)?, &|| {
        log_sum_exp(&xs, D::Minus1)
    })?;
    b.known(&read(host.log_sum_exp((0, 1))?)?, &|| {
        log_sum_exp(&xs, (0, 1))
    })?;
    b.known(&read(host.mean(0)?)?, &|| Ok(moments(&xs, 0)?.0))?;
    b.known(&read(loss::cross_entropy(&host, &host_targets)?)?, &|| {
        cross_entropy(&xs, &targets)
    })
}

fn one_large_value_among_negative_ones(b: &Backend) -> Result<()> {
    let rows = b.size(4096, 16);
    let mut values = Draw::new(b, 0).uniform(&[rows, 512], -50.0, -1.0);
    values.values[137] = 100.0;
    let (b, xs) = (b.planned(), values.to_tensor(F32, &b.device)?);
    b.known(&vec![1.0; rows], &|| row_sums(&softmax_last_dim(&xs)?))?;
    b.check(&SoftmaxCase::new(Input::new(values, F32)))
}

fn the_max_starts_from_minus_infinity(b: &Backend) -> Result<()> {
    let draw = &mut Draw::new(b, 0);
    for width in [3, 100, 2500] {
        let mut case = LossCase::plain(draw, 2, width, F32);
        case.logits = Input::new(case.logits.array.map(|v| v - 200.0), F32);
        b.check(&SoftmaxCase::new(case.logits.clone()).with_gradient(draw))?;
        b.check(&case)?;
    }
    Ok(())
}

fn padded_rows(b: &Backend) -> Result<()> {
    let lengths = [256, 200, 128, 0, 64, 1, 250, 17];
    let values = Draw::new(b, 0).normal(&[8, 256], 2.0);
    let padding = Array::from_fn(&[8, 256], |i| {
        if i % 256 < lengths[i / 256] {
            0.0
        } else {
            -INF
        }
    });
    let (xs, mask) = (
        values.to_tensor(F32, &b.device)?,
        padding.to_tensor(F32, &b.device)?,
    );
    let probabilities = || masked_softmax(&xs, &mask);
    b.known_exactly(&[0.; 256], &|| probabilities()?.get(3))?;
    b.known_exactly(&[1., 0.], &|| probabilities()?.get(5)?.narrow(0, 0, 2))?;
    for (row, length) in lengths
        .into_iter()
        .enumerate()
        .filter(|&(_, length)| length > 0)
    {
        b.known_within(0.0, 1e-7 * length as f64, &[1.], &|| {
            row_sums(&probabilities()?.get(row)?)
        })?;
    }
    let mask = Some(Input::new(padding, F32));
    b.check(&SoftmaxCase {
        mask,
        ..SoftmaxCase::new(Input::new(values, F32))
    })
}

fn small_moments(b: &Backend) -> Result<()> {
    let (ramp, constant) = (
        b.tensor(&[5], &[1., 2., 3., 4., 5.], F32)?,
        b.full(&[4], 2., F32)?,
    );
    b.known(&[3.], &|| Ok(moments_all(&ramp)?.0))?;
    b.known(&[2.], &|| Ok(moments_all(&ramp)?.1))?;
    b.known(&[2.], &|| Ok(moments(&constant, 0)?.0))?;
    b.known_exactly(&[0.], &|| Ok(moments(&constant, 0)?.1))
}

fn moments_of_millions(b: &Backend) -> Result<()> {
    let values = Draw::new(b, 0).uniform(&[b.size(5_000_000, 200_000)], -1.0, 3.0);
    b.planned().check(&MomentsCase {
        xs: Input::new(values, F32),
        ..MomentsCase::default()
    })
}

/// A back end cuts a row by its strategy, its alignment and the runs of its layout. The parts here
/// differ in level, and some hold nothing but −inf, so that their state is the empty one.
fn any_split_of_a_row_merges_to_the_whole(b: &Backend) -> Result<()> {
    b.property(60, &|draw| {
        let dims = [
            draw.between(1, 6),
            draw.between(1, 6),
            draw.between(1, draw.limit / 36),
        ];
        let (levels, noise) = (
            draw.normal(&[dims[0], dims[1], 1], 5.0),
            draw.normal(&dims, 1.0),
        );
        let over = |levels: &Array| {
            Array::from_fn(&dims, |i| levels.values[i / dims[2]] + noise.values[i])
        };
        let mut with_gaps = levels.clone();
        draw.sprinkle(&mut with_gaps, 0.5, -INF);
        let view = draw.view(3, false);
        let input = |levels| Input::new(over(levels), F32).viewed(view.clone());
        b.check(&MomentsCase::new(input(&levels), &[0, 1, 2]))?;
        b.check(&LogSumExpCase {
            xs: input(&with_gaps),
            dims: vec![0, 1, 2],
            upstream: None,
        })
    })
}
