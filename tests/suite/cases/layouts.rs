//! Faults with strides, ranks and empty shapes.

use anyhow::Result;
use candle_core::DType::{BF16, F32, I32, U8};
use candle_fused::{Moments, Reduction, cross_entropy, log_sum_exp};

use crate::harness::{Array, Backend, Draw, Failures, INF, Input, NAN, View, wide};
use crate::ops::{
    LinearCase, LogProbsCase, LogSumExpCase, LossCase, LossOptions, MomentsCase, SoftmaxAllCase,
    SoftmaxCase,
};

on_every_backend!(
    no_stride_is_taken_for_granted,
    inner_dims_of_images,
    many_dims,
    empty_tensors
);

fn no_stride_is_taken_for_granted(b: &Backend) -> Result<()> {
    let (draw, mut failures) = (&mut Draw::new(b, 0), Failures::default());
    let views = [
        View::default(),
        View::default().depth(0, 1),
        View::offset(5).padded(0, 2).padded(1, 3),
        View::default().repeated(0),
    ];
    // Each argument in turn takes each layout, and then all of them do.
    for (view, changed) in views
        .iter()
        .flat_map(|view| [0b001, 0b010, 0b100, 0b111].map(|c| (view, c)))
    {
        let lay = |input: Input, argument: u32| match changed >> argument & 1 {
            1 => input.viewed(view.clone()),
            _ => input,
        };
        let options = LossOptions {
            reduction: Some(Reduction::None),
            ..LossOptions::default()
        };
        failures.note(b.check(&LossCase {
            logits: lay(draw.normal_input(&[3, 4, 41], 2.0, F32), 0),
            targets: lay(Input::new(draw.whole(&[3, 4], 40), I32), 1),
            upstream: Some(lay(draw.normal_input(&[3, 4], 1.0, F32), 2)),
            options,
        }));
        let [xs, mask, upstream] =
            [0, 1, 2].map(|i| lay(draw.normal_input(&[12, 41], 2.0, BF16), i));
        let (mask, upstream) = (Some(mask), Some(upstream));
        failures.note(b.check(&SoftmaxCase {
            mask,
            upstream,
            mask_gradient: true,
            ..SoftmaxCase::new(xs)
        }));
    }
    failures.finish()
}

fn inner_dims_of_images(b: &Backend) -> Result<()> {
    let (draw, mut failures) = (&mut Draw::new(b, 0), Failures::default());
    let dims = [b.size(8, 2), 21, b.size(56, 6), b.size(56, 12)];
    for dtype in [F32, BF16] {
        let xs = draw.normal_input(&dims, 2.0, dtype);
        for reduced in [&[0, 2, 3][..], &[1], &[0], &[1, 3]] {
            failures.note(b.check(&MomentsCase::new(xs.clone(), reduced).with_gradient(draw)));
        }
        let softmax = SoftmaxCase {
            dim: Some(1),
            ..SoftmaxCase::new(xs.clone())
        };
        failures.note(b.check(&softmax.with_gradient(draw)));
        let ids = Input::new(draw.whole(&[dims[0], dims[2], dims[3]], 20), U8);
        let options = LossOptions {
            class_dim: Some(1),
            ..LossOptions::all(draw, 21)
        };
        failures.note(b.check(&LossCase::new(xs, ids, options)));
    }
    failures.finish()
}

/// Twelve dims, of which no two merge.
fn many_dims(b: &Backend) -> Result<()> {
    let draw = &mut Draw::new(b, 0);
    let dims = [2; 12];
    let reversed = (0..12).fold(View::default(), |view, dim| view.depth(dim, 12 - dim));
    let xs = draw.normal_input(&dims, 2.0, F32).viewed(reversed);
    let b = b.planned();
    b.check(&MomentsCase::new(xs.clone(), &[1, 3, 5, 7, 9, 11]).with_gradient(draw))?;
    b.check(&SoftmaxAllCase {
        xs: xs.clone(),
        upstream: None,
    })?;
    let masked = SoftmaxCase {
        mask: Some(draw.normal_input(&dims, 1.0, F32)),
        keep_where: Some(Input::new(draw.whole(&dims, 5), U8)),
        causal: true,
        ..SoftmaxCase::new(xs)
    };
    b.check(&masked.with_gradient(draw))
}

fn empty_tensors(b: &Backend) -> Result<()> {
    let (draw, mut failures) = (&mut Draw::new(b, 0), Failures::default());
    let empty = |dims: &[usize], dtype| Input::of(dims, &[], dtype);
    for (dims, &dtype) in [[0, 3], [3, 0], [0, 0]]
        .iter()
        .flat_map(|s| b.floats().iter().map(move |d| (s, d)))
    {
        let xs = empty(dims, dtype);
        let mask = Some(Input::new(Array::full(&dims[1..], 0.0), F32));
        let masked = SoftmaxCase {
            mask,
            mask_gradient: true,
            causal: true,
            ..SoftmaxCase::new(xs.clone())
        };
        failures.note(b.check(&masked.with_gradient(draw)));
        failures.note(b.check(&SoftmaxAllCase {
            xs: xs.clone(),
            upstream: None,
        }));
        failures.note(b.check(&LogSumExpCase {
            xs: xs.clone(),
            dims: vec![1],
            upstream: None,
        }));
        failures.note(b.check(&MomentsCase::new(xs.clone(), &[1]).with_gradient(draw)));
        failures.note(b.check(&LogProbsCase {
            logits: xs,
            top_k: Some(0),
            ..LogProbsCase::default()
        }));
        for reduction in [Reduction::Mean, Reduction::Sum, Reduction::None] {
            let mut loss = LossCase::plain(draw, dims[0], dims[1], dtype);
            loss.options.reduction = Some(reduction);
            loss.upstream =
                Some(draw.normal_input(&loss.options.loss_dims(dims), 1.0, wide(dtype)));
            failures.note(b.check(&loss));
            let linear = LinearCase::new(draw, &dims[..1], 4, dims[1], dtype);
            failures.note(b.check(&LinearCase {
                options: loss.options,
                upstream: loss.upstream,
                ..linear
            }));
        }
        // With no width, every logit is 0.
        failures.note(b.check(&LinearCase::new(draw, &[3], 0, 5, dtype)));
    }
    failures.finish()?;

    let mut stage = crate::harness::Stage::new(&b.device);
    let (nothing, no_classes) = (
        stage.place(&empty(&[0], F32))?,
        stage.place(&empty(&[3, 0], F32))?,
    );
    let ids = b.full(&[3], 7., U8)?;
    b.known(&[NAN, NAN], &|| nothing.apply_op1(Moments::all()))?;
    b.known(&[-INF; 3], &|| log_sum_exp(&no_classes, 1))?;
    b.known(&[0.], &|| cross_entropy(&no_classes, &ids))
}
