//! Rows that share a pack with their neighbours, and a warp with many others.

use anyhow::Result;
use candle_core::DType::{BF16, F16, F32, U8, U32};
use candle_fused::Reduction;

use crate::harness::{Backend, Case, Draw, INF, Input, NAN, View};
use crate::ops::{LossCase, LossOptions, MomentsCase, SoftmaxCase};

on_every_backend!(
    softmax,
    masked_softmax,
    banded_softmax,
    loss,
    losses_of_many_rows,
    moments
);

/// Each width in an element size of its own, over enough rows to leave the last warp part empty.
/// Every third row is NaN, which would spoil a neighbour that took in an element of it.
fn at_short_widths(b: &Backend, make: fn(&mut Draw, Input) -> Box<dyn Case>) -> Result<()> {
    let b = b.planned();
    let widths = (1..=140).step_by(b.size(1, 11));
    let widths = Vec::from_iter(widths.chain((141..2100).step_by(b.size(37, 499))));
    b.each_of(widths.len() * 2, &|index| {
        let (width, draw) = (widths[index / 2], &mut Draw::new(&b, index as u64));
        let dims = [3 + b.size(9000, 700) / (width + 30), width];
        let mut values = draw.normal(&dims, 3.0);
        for row in values.values.chunks_mut(width).skip(1).step_by(3) {
            row.fill(NAN);
        }
        let dtype = [F32, draw.one_of(&[F16, BF16])][index % 2];
        let view = View::offset(draw.one_of(&[0, 0, 1, 6])).padded(1, draw.one_of(&[0, 0, 0, 3]));
        b.check(&*make(draw, Input::new(values, dtype).viewed(view)))
    })
}

fn softmax(b: &Backend) -> Result<()> {
    at_short_widths(b, |draw, xs| {
        Box::new(SoftmaxCase::new(xs).with_gradient(draw))
    })
}

fn masked_softmax(b: &Backend) -> Result<()> {
    at_short_widths(b, |draw, xs| {
        let dims = xs.dims()[draw.between(0, 1)..].to_vec();
        let mut bias = draw.normal(&dims, 1.0);
        draw.sprinkle(&mut bias, 0.2, -INF);
        let bias = Some(Input::new(bias, xs.dtype));
        // Any bit of a flag counts.
        let flags = draw
            .whole(&dims, 11)
            .map(|bit| if bit < 8.0 { bit.exp2() } else { 0.0 });
        let flags = Some(Input::new(flags, U8));
        let mut case = SoftmaxCase::new(xs);
        match draw.between(0, 2) {
            0 => case.mask = bias,
            1 => case.keep_where = flags,
            _ => case.drop_where = flags,
        }
        case.scale = Some(0.5);
        Box::new(case)
    })
}

fn banded_softmax(b: &Backend) -> Result<()> {
    at_short_widths(b, |draw, xs| {
        let window = Some((draw.between(0, xs.dims()[1]), draw.between(0, 3)));
        Box::new(
            SoftmaxCase {
                window,
                ..SoftmaxCase::new(xs)
            }
            .with_gradient(draw),
        )
    })
}

fn loss(b: &Backend) -> Result<()> {
    at_short_widths(b, |draw, xs| {
        let mut ids = draw.whole(&xs.dims()[..1], xs.dims()[1] - 1);
        draw.sprinkle(&mut ids, 0.2, u32::MAX.into());
        let options = LossOptions {
            reduction: Some(Reduction::None),
            ..LossOptions::default()
        };
        Box::new(LossCase::new(xs, Input::new(ids, U32), options))
    })
}

/// Enough for a warp of a large GPU to take rows in turns, with the last turn part empty.
fn losses_of_many_rows(b: &Backend) -> Result<()> {
    let b = b.planned();
    let shapes = [
        (1_500_013, 3, BF16),
        (1_000_003, 5, F32),
        (330_007, 131, F16),
    ];
    b.each_of(shapes.len() * 2, &|index| {
        let ((rows, classes, dtype), draw) = (shapes[index / 2], &mut Draw::new(&b, index as u64));
        let rows = if b.is_gpu() {
            b.size(rows, 211)
        } else {
            rows / 50
        };
        let mut case = LossCase::plain(draw, rows, classes, dtype);
        draw.sprinkle(&mut case.targets.array, 0.2, u32::MAX.into());
        case.logits = case.logits.viewed(View::offset(index / 2));
        case.options.class_weights = Some(Input::new(draw.uniform(&[classes], 0.5, 2.0), F32));
        case.options.reduction = Some([Reduction::None, Reduction::Mean][index % 2]);
        b.check(&case)
    })
}

fn moments(b: &Backend) -> Result<()> {
    at_short_widths(b, |draw, xs| {
        Box::new(MomentsCase::new(xs, &[1]).with_gradient(draw))
    })
}
