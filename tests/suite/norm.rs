//! Norms: known answers, the layouts that have kernels of their own, and autograd.

use std::f64::consts::SQRT_2;

use anyhow::{Context, Result, ensure};
use candle_core::DType::{self, BF16, F16, F32};
use candle_core::{D, Module, Tensor, Var};
use candle_fused::{Norm, layer_norm, rms_norm};

use crate::harness::{
    Array, Backend, Case, Draw, Input, NAN, Stage, View, Want, compare, gradient_of,
};
use crate::ops::{Activation, NormCase, NormKind};
use crate::reference::norm as reference;
use NormKind::{Batch, Group, Layer, Rms};

on_every_backend!(
    gradients_reach_the_input_and_the_weight,
    an_f32_weight_on_halves,
    the_sum_is_rounded_before_its_norm,
    constant_data_gives_the_bias,
    a_large_mean_costs_no_digits,
    values_whose_squares_overflow,
    parameter_gradients_over_a_million_rows,
    every_width,
    positions_that_are_not_aligned,
    channels_whose_means_drift,
    the_shapes_of_models,
    rows_that_no_cluster_holds,
    parameters_that_broadcast,
    fixed_statistics_keep_a_nan_to_itself,
    an_empty_input_has_gradients_of_zero,
    a_residual_through_backward,
    a_frozen_parameter_gets_no_gradient,
);

/// One shape for each of the ways in which a GPU lays its threads over a norm.
const LAYOUTS: [(NormKind, &[usize], usize); 10] = [
    (Layer, &[37, 200], 1),
    (Rms, &[5, 1001], 1),
    (Layer, &[3, 2501], 1),
    (Layer, &[2, 70, 36], 1),
    (Layer, &[2, 72, 49], 1),
    (Group(4), &[3, 12, 10, 8], 1),
    (Group(4), &[3, 50, 40], 2),
    (Batch, &[6, 5, 7, 7], 1),
    (Batch, &[300, 24], 1),
    (Batch, &[3, 4, 5, 6], 2),
];

fn gradients_reach_the_input_and_the_weight(b: &Backend) -> Result<()> {
    let (xs, ones) = (
        b.tensor(&[4], &[1., 2., 3., 6.], F32)?,
        b.full(&[4], 1., F32)?,
    );
    let zeros = b.full(&[4], 0., F32)?;
    let first = |ys: Tensor| ys.narrow(0, 0, 1);
    b.known(&[0.277186, -0.011314, -0.016971, -0.033941], &|| {
        gradient_of(&xs, &|xs| first(rms_norm(xs, &ones, 1e-6)?))
    })?;
    b.known(&[0.282843, 0., 0., 0.], &|| {
        gradient_of(&ones, &|weight| first(rms_norm(&xs, weight, 1e-6)?))
    })?;
    b.known(&[-1.069043, -0.534522, 1e-9, 1.603565], &|| {
        layer_norm(&xs, &ones, &zeros, 1e-5)
    })?;
    b.known(&[0.248171, -0.209991, -0.133630, 0.095450], &|| {
        gradient_of(&xs, &|xs| first(Norm::layer(1e-5).forward(xs)?))
    })?;
    b.known(&[1., 0., 0., 0.], &|| {
        gradient_of(&zeros, &|bias| first(layer_norm(&xs, &ones, bias, 1e-5)?))
    })
}

fn an_f32_weight_on_halves(b: &Backend) -> Result<()> {
    let (xs, weight) = (
        b.tensor(&[2], &[1., -1000.], F16)?,
        b.tensor(&[2], &[1e5, 1.], F32)?,
    );
    b.known(&[141.4213, -SQRT_2], &|| rms_norm(&xs, &weight, 1e-6))
}

fn the_sum_is_rounded_before_its_norm(b: &Backend) -> Result<()> {
    let (xs, small) = (b.tensor(&[4], &[1., 1., 1., -3.], BF16)?, 2f64.powi(-8));
    for (dtype, answer) in [(BF16, -1.734375), (F32, -1.7265625)] {
        let residual = b.tensor(&[4], &[small, small, small, 0.], dtype)?;
        b.known_exactly(&[answer], &|| {
            Norm::rms(1e-6)
                .with_residual(&xs, &residual, None, None)?
                .0
                .narrow(0, 3, 1)
        })?;
    }
    Ok(())
}

fn constant_data_gives_the_bias(b: &Backend) -> Result<()> {
    let draw = &mut Draw::new(b, 0);
    for (kind, dims, dim) in LAYOUTS.into_iter().filter(|layout| layout.0 != Rms) {
        for (value, eps) in [
            (0.1, 1e-5),
            (-12345.678, 1e-12),
            (3e38, 1e-5),
            (7.0, 1e-300),
        ] {
            let mut case = NormCase::new(draw, kind, dims, dim, F32);
            case.xs = case.xs.with_values(|_| value);
            case.bias = case.bias.map(|bias| bias.with_values(|bias| bias.max(0.0)));
            (case.eps, case.upstream) = (eps, None);
            let call = case.prepare(&mut Stage::new(&b.device))?;
            let want = Want::exactly(reference::forward(&case).bias, F32);
            b.each_strategy(&|_| want.check(&call()?[0]))
                .with_context(|| case.describe())?;
        }
    }
    Ok(())
}

fn check_values(b: &Backend, dtype: DType, value: fn(f64) -> f64) -> Result<()> {
    let draw = &mut Draw::new(b, 0);
    for (kind, dims, dim) in LAYOUTS {
        let mut case = NormCase::new(draw, kind, dims, dim, dtype);
        case.xs = case.xs.with_values(value);
        b.check(&case)?;
        b.check(&case.silu())?;
    }
    Ok(())
}

fn a_large_mean_costs_no_digits(b: &Backend) -> Result<()> {
    check_values(b, F32, |x| x + 1e4)
}

fn values_whose_squares_overflow(b: &Backend) -> Result<()> {
    check_values(b, F32, |x| x * 1e18)?;
    check_values(b, BF16, |x| x * 1e30)
}

/// Equal terms are the worst case, since their rounding errors do not cancel.
fn parameter_gradients_over_a_million_rows(b: &Backend) -> Result<()> {
    let (draw, rows) = (&mut Draw::new(b, 0), b.size(1_000_000, 3_000));
    for (kind, dims, dtype) in [
        (Layer, [rows, 8, 1], BF16),
        (Rms, [rows, 3, 1], F32),
        (Layer, [1, 3, rows], F32),
        (Batch, [rows, 4, 1], F32),
        (Group(1), [rows / 1000, 2, 1000], F32),
    ] {
        let mut case = NormCase::new(draw, kind, &dims, 1, dtype);
        case.upstream = case.upstream.map(|upstream| upstream.with_values(|_| 0.1));
        if kind == Batch {
            // The weight's gradient would be 0, which no relative bound can judge.
            case = case.silu();
        }
        b.planned().check(&case)?;
    }
    Ok(())
}

fn every_width(b: &Backend) -> Result<()> {
    let widths: Vec<_> = (1..=4100)
        .step_by(b.size(1, 257))
        .chain([8_193, 16_384, 40_001])
        .collect();
    b.each_of(widths.len() - b.size(0, 2), &|index| {
        let draw = &mut Draw::new(b, index as u64);
        let (kind, dtype) = (draw.one_of(&[Layer, Rms]), draw.float());
        b.planned()
            .check(&NormCase::new(draw, kind, &[3, widths[index]], 1, dtype))
    })
}

/// A vector load then takes in other channels, or what lies between the rows of a view.
fn positions_that_are_not_aligned(b: &Backend) -> Result<()> {
    let widths = [49, 197, 9, 30, 63, 67, 100, 131, 196, 301];
    b.each_of(6 * b.size(widths.len(), 2), &|index| {
        let draw = &mut Draw::new(b, index as u64);
        let (width, dtype) = (widths[index / 6], [F32, BF16, F16][index % 3]);
        let dims = [draw.between(1, 3), 8 * draw.between(1, 12), width];
        let kind = draw.one_of(&[Layer, Rms]);
        let mut case = NormCase::new(draw, kind, &dims, 1, dtype);
        if index % 2 == 0 {
            return b.check(&case);
        }
        case.xs = case.xs.viewed(View::offset(8).padded(2, 8));
        b.check(&case.silu())
    })
}

/// The blocks that share a channel then sum around different pivots.
fn channels_whose_means_drift(b: &Backend) -> Result<()> {
    let (draw, len) = (&mut Draw::new(b, 0), b.size(3000, 200));
    for (kind, dims) in [(Batch, [1, len, 72]), (Group(4), [2, len, 40])] {
        let mut case = NormCase::new(draw, kind, &dims, 2, F32);
        for (at, x) in case.xs.array.values.iter_mut().enumerate() {
            let (position, channel) = (at / dims[2], at % dims[2]);
            *x = (*x * 8.0).round() + (position / 50 * (channel % 3) * 100) as f64;
        }
        b.check(&case)?;
        b.check(&case.silu())?;
    }
    Ok(())
}

/// Large enough for clusters, for loops over rows, and for several launches.
fn the_shapes_of_models(b: &Backend) -> Result<()> {
    let size = |full: usize| b.size(full, full.div_ceil(40));
    let shapes: [(NormKind, &[usize], usize); 14] = [
        (Rms, &[size(3000), 768], 1),
        (Layer, &[size(9000), 197], 1),
        (Layer, &[size(300), 4097], 1),
        (Layer, &[size(40), 20_001], 1),
        (Layer, &[size(100), 96, 14, 14], 1),
        (Layer, &[size(80), 300, 7, 7], 1),
        (Layer, &[1, size(6000), 100], 1),
        (Group(32), &[2, 320, size(32), 32], 1),
        (Group(2), &[1, 4, size(700), 501], 1),
        (Group(32), &[2, size(32), 32, 320], 3),
        (Group(4), &[1, size(60_000), 24], 2),
        (Batch, &[size(40), 16, 56, 56], 1),
        (Batch, &[size(200), 128, 7, 7], 1),
        (Batch, &[size(9000), 200], 1),
    ];
    b.each_of(2 * shapes.len(), &|index| {
        let ((kind, dims, dim), draw) = (shapes[index / 2], &mut Draw::new(b, index as u64));
        let case = NormCase::new(draw, kind, dims, dim, [F32, BF16, F16][index % 3]);
        b.planned()
            .check(&if index % 2 == 0 { case } else { case.silu() })
    })
}

/// Their gradient takes two passes. A large mean in one split alone gives the splits different pivots.
fn rows_that_no_cluster_holds(b: &Backend) -> Result<()> {
    let shapes = [
        (Layer, [b.size(11, 2), 140_001], F32),
        (Rms, [2, b.size(300_000, 262_152)], BF16),
    ];
    b.each_of(shapes.len(), &|index| {
        let ((kind, dims, dtype), draw) = (shapes[index], &mut Draw::new(b, index as u64));
        let mut case = NormCase::new(draw, kind, &dims, 1, dtype);
        let start = &mut case.xs.array.values[..20_000];
        start.iter_mut().for_each(|x| *x = 64.0 + x.round());
        b.planned().check(&case)
    })
}

fn parameters_that_broadcast(b: &Backend) -> Result<()> {
    let (draw, tokens) = (&mut Draw::new(b, 0), b.size(700, 20));
    for width in [64, 33] {
        let dims = [3, tokens, 4, width];
        // One for each head, adaLN's, one for each element, and two that differ.
        let shapes: [[&[usize]; 2]; 4] = [
            [&[4, width], &[4, width]],
            [&[3, 1, 1, width], &[3, 1, 1, width]],
            [&dims; 2],
            [&[width], &[3, 1, 4, width]],
        ];
        for [weight, bias] in shapes {
            b.check(&NormCase {
                weight: Some(draw.normal_input(weight, 1.0, F32)),
                bias: Some(draw.normal_input(bias, 1.0, BF16).viewed(View::offset(3))),
                weight_offset: Some(1.0),
                ..NormCase::new(draw, Layer, &dims, 3, BF16)
            })?;
        }
    }
    Ok(())
}

fn fixed_statistics_keep_a_nan_to_itself(b: &Backend) -> Result<()> {
    let (mean, variance) = (
        b.tensor(&[2], &[1., -1.], F32)?,
        b.tensor(&[2], &[4., 0.25], F16)?,
    );
    let op = Norm::batch(0.).statistics(&mean, &variance);
    let xs = b.tensor(&[1, 2, 2], &[3., NAN, 0., -1.5], F32)?;
    b.known(&[1., NAN, 2., -1.], &|| op.forward(&xs))?;
    b.known(&[0.5, NAN, 2., 2.], &|| {
        gradient_of(&xs, &|xs| op.forward(xs))
    })
}

fn an_empty_input_has_gradients_of_zero(b: &Backend) -> Result<()> {
    let draw = &mut Draw::new(b, 0);
    for kind in [Layer, Rms, Group(2), Batch] {
        for dims in [[0, 4, 3], [2, 4, 0], [2, 0, 3]] {
            b.check(&NormCase::new(draw, kind, &dims, 1, F32))?;
        }
    }
    Ok(())
}

/// The gradients of `Σ (ys · upstream) + Σ (sum · other)`.
fn a_residual_through_backward(b: &Backend) -> Result<()> {
    b.property(60, &|draw| {
        let (dims, dtype) = ([draw.between(1, 40), draw.between(2, 300)], draw.float());
        let (kind, sum_dtype) = (draw.one_of(&[Layer, Rms]), draw.one_of(&[dtype, F32]));
        let mut case = NormCase::new(draw, kind, &dims, 1, dtype);
        let (upstream, other) = (
            case.upstream.take().context("it is set")?,
            draw.normal_input(&dims, 1.0, sum_dtype),
        );
        case.residual = Some(draw.normal_input(&dims, 1.0, sum_dtype));
        case.weight.take_if(|_| draw.chance(0.3));
        case.bias.take_if(|_| draw.chance(0.3));
        case.activation = draw.maybe(0.3, |_| Activation::Silu);

        let stage = &mut Stage::new(&b.device);
        let mut variable =
            |input: &Input| anyhow::Ok(Var::from_tensor(&stage.place(input)?)?.into_inner());
        let mut maybe = |input: &Option<Input>| input.as_ref().map(&mut variable).transpose();
        let (residual, weight, bias) = (
            maybe(&case.residual)?,
            maybe(&case.weight)?,
            maybe(&case.bias)?,
        );
        let (xs, residual) = (variable(&case.xs)?, residual.context("it is set")?);
        let (ys, sum) =
            case.op(stage)?
                .with_residual(&xs, &residual, weight.as_ref(), bias.as_ref())?;
        compare(&[ys.clone(), sum.clone()], &case.wants())?;
        let total = |values: Tensor, by: Tensor| (values * by)?.sum_all()?.to_dtype(F32);
        let loss = (total(ys, stage.place(&upstream)?)? + total(sum, stage.place(&other)?)?)?;
        let mut gradients = loss.backward()?;

        let mut wants = case.gradient_wants(&reference::forward(&case), &upstream.array);
        let through_norm = &wants[0];
        let both = Array::from_fn(&dims, |i| {
            through_norm.array.values[i] + other.array.values[i]
        });
        // Each is rounded to the sum's dtype, and then the input's to its own.
        let coarser = if dtype.size_in_bytes() < 4 {
            dtype
        } else {
            sum_dtype
        };
        let of_sum = |dtype, rounded_to| Want {
            dtype,
            ..Want::gradient(both.clone(), rounded_to, None, through_norm.array.norm())
        };
        wants.splice(..1, [of_sum(dtype, coarser), of_sum(sum_dtype, sum_dtype)]);
        let variables = [Some(xs), Some(residual), weight, bias]
            .into_iter()
            .flatten();
        let got: Option<Vec<_>> = variables
            .map(|variable| gradients.remove(&variable))
            .collect();
        compare(&got.context("a gradient stopped")?, &wants).with_context(|| case.describe())
    })
}

fn a_frozen_parameter_gets_no_gradient(b: &Backend) -> Result<()> {
    let draw = &mut Draw::new(b, 0);
    for (kind, dims, dim) in LAYOUTS {
        let (case, stage) = (
            NormCase::new(draw, kind, dims, dim, F32),
            &mut Stage::new(&b.device),
        );
        let inputs = [
            Some(&case.xs),
            case.weight.as_ref(),
            case.bias.as_ref(),
            case.upstream.as_ref(),
        ];
        let inputs: Vec<_> = inputs
            .into_iter()
            .flatten()
            .map(|it| stage.place(it))
            .collect::<Result<_>>()?;
        for (tracked, want) in case.wants()[1..].iter().enumerate() {
            let mut inputs = inputs.clone();
            inputs[tracked] = Var::from_tensor(&inputs[tracked])?.into_inner();
            let ys = inputs[0].apply_op3(&inputs[1], &inputs[2], case.op(stage)?)?;
            let gradients = (ys * &inputs[3])?.sum(D::Minus1)?.backward()?;
            want.check(
                gradients
                    .get(&inputs[tracked])
                    .context("the gradient stopped")?,
            )?;
            let count = inputs[1..3]
                .iter()
                .filter_map(|it| gradients.get(it))
                .count();
            ensure!(
                count == tracked.min(1),
                "{count} parameters have a gradient"
            );
        }
    }
    Ok(())
}
