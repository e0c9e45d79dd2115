//! Statistics of rows that are interleaved in memory: small feature maps, and the channels last.

use anyhow::Result;
use candle_core::DType::F32;

use crate::harness::{Backend, Draw, Failures, INF, Input, NAN, rows};
use crate::ops::NormKind::Batch;
use crate::ops::{MomentsCase, NormCase};

on_every_backend!(
    with_hard_values,
    with_values_that_are_not_finite,
    with_fixed_statistics
);

/// The channels are dim 1.
fn shapes(b: &Backend) -> [[usize; 3]; 3] {
    [
        [131, b.size(290, 6), 9],
        [b.size(9000, 70), 37, 1],
        [5, 7, 4],
    ]
}

/// Each channel's values are `edit(channel, whether it is the first, a normal value)`.
fn values(draw: &mut Draw, dims: &[usize], edit: impl Fn(usize, bool, f64) -> f64) -> Input {
    let mut xs = draw.normal(dims, 1.0);
    for (channel, row) in rows(dims, &[0, 2]).iter().enumerate() {
        for &i in row {
            xs.values[i] = edit(channel, i == row[0], xs.values[i]);
        }
    }
    Input::new(xs, F32)
}

fn with_hard_values(b: &Backend) -> Result<()> {
    let (draw, mut failures) = (&mut Draw::new(b, 0), Failures::default());
    for dims in shapes(b) {
        let edit = |largest: f64| {
            move |channel: usize, is_first, x: f64| match channel % 5 {
                0 => x + 1e4,
                1 if is_first => 3000.0,
                2 => 0.1,
                3 => x * largest,
                _ => x,
            }
        };
        // Its squares overflow when they are summed, but its variance does not.
        let xs = values(draw, &dims, edit(8e18));
        failures.note(b.check(&MomentsCase::new(xs, &[0, 2]).with_gradient(draw)));
        let xs = values(draw, &dims, edit(1e30));
        let case = NormCase::new(draw, Batch, &dims, 1, F32);
        failures.note(b.check(&NormCase { xs, ..case }.silu()));
    }
    failures.finish()
}

fn with_values_that_are_not_finite(b: &Backend) -> Result<()> {
    let (draw, mut failures) = (&mut Draw::new(b, 0), Failures::default());
    for dims in shapes(b) {
        let xs = values(draw, &dims, |channel, is_first, x| match channel % 6 {
            0 if is_first => INF,
            1 if is_first => NAN,
            2 if !is_first && x > 1.0 => -INF,
            3 if x.abs() > 1.0 => INF * x,
            _ => x,
        });
        failures.note(b.check(&MomentsCase::new(xs.clone(), &[0, 2])));
        let (case, upstream) = (NormCase::new(draw, Batch, &dims, 1, F32), None);
        failures.note(b.check(&NormCase {
            xs,
            upstream,
            ..case
        }));
    }
    failures.finish()
}

fn with_fixed_statistics(b: &Backend) -> Result<()> {
    let (draw, mut failures) = (&mut Draw::new(b, 0), Failures::default());
    for dims in shapes(b) {
        let both = [
            draw.normal(&dims[1..2], 2.0),
            draw.uniform(&dims[1..2], 0.5, 4.0),
        ];
        let statistics = Some(both.map(|values| Input::new(values, F32)));
        let case = NormCase::new(draw, Batch, &dims, 1, F32);
        failures.note(b.check(&NormCase { statistics, ..case }));
    }
    failures.finish()
}
