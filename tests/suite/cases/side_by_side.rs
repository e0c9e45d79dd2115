//! Rows along an inner dim, several of which a GPU loads and stores together.

use anyhow::Result;
use candle_core::DType::{BF16, F16, F32};

use crate::harness::{Array, Backend, Case, Draw, INF, Input, NAN, View, wide};
use crate::ops::{LossCase, LossOptions, MomentsCase, SoftmaxCase};

on_every_backend!(softmax, loss, moments);

/// Neighbouring rows differ in character, so that one taken for another, or spoilt by it, shows.
fn along_the_middle_dim(b: &Backend, make: fn(&mut Draw, Input) -> Box<dyn Case>) -> Result<()> {
    let widths = [2, 3, 8, 9, 21, 64, 150, 1031, b.size(9000, 300)];
    let widths = Vec::from_iter(widths.into_iter().step_by(b.size(1, 4)));
    b.each_of(widths.len() * b.size(9, 3), &|index| {
        let (width, draw) = (
            widths[index % widths.len()],
            &mut Draw::new(b, index as u64),
        );
        let most = if width > 1000 { 24 } else { b.size(132, 12) };
        let dims = [draw.between(1, 3), width, draw.one_of(&[4, 6, 8, most])];
        let dtype = [BF16, F16, F32][index / widths.len() % 3];
        let view =
            View::offset(draw.one_of(&[0, 0, 4, 2, 1])).padded(2, draw.one_of(&[0, 0, 4, 1]));
        let xs = Input::new(draw.logits(&dims, &[1], false), dtype).viewed(view);
        b.thinned(index).check(&*make(draw, xs))
    })
}

fn softmax(b: &Backend) -> Result<()> {
    along_the_middle_dim(b, |draw, xs| {
        let mut case = SoftmaxCase {
            dim: Some(1),
            log: draw.chance(0.3),
            ..SoftmaxCase::new(xs)
        }
        .with_gradient(draw);
        let upstream = case.upstream.iter_mut().flat_map(|it| &mut it.array.values);
        for (gradient, _) in upstream
            .zip(&case.xs.array.values)
            .filter(|(_, x)| **x == -INF)
        {
            *gradient = NAN;
        }
        Box::new(case)
    })
}

fn loss(b: &Backend) -> Result<()> {
    along_the_middle_dim(b, |draw, xs| {
        let mut options = LossOptions {
            class_dim: Some(1),
            label_smoothing: None,
            ..LossOptions::random(draw, xs.dims()[1], false)
        };
        let ids = options.draw_ids(draw, &xs.array);
        let upstream = Array::full(&options.loss_dims(xs.dims()), 2.0);
        Box::new(LossCase {
            upstream: Some(Input::new(upstream, wide(xs.dtype))),
            ..LossCase::new(xs, ids, options)
        })
    })
}

fn moments(b: &Backend) -> Result<()> {
    along_the_middle_dim(b, |_, xs| Box::new(MomentsCase::new(xs, &[1])))
}
