//! Faults at the edge of a strategy, or that show under one strategy only.

use std::collections::BTreeSet;

use anyhow::Result;
use candle_core::DType::{self, BF16, F32};
use candle_fused::testing::plan_edges;
use candle_fused::{Softmax, softmax_last_dim};

use crate::harness::{Array, Backend, Case, Draw, Failures, INF, Input};
use crate::ops::{LogProbsCase, LossCase, MomentsCase, SoftmaxCase, every_op};

on_every_backend!(
    softmax_at_every_width,
    loss_at_every_width,
    moments_at_every_width,
    log_probs_at_every_width,
    a_dropped_row_is_zeros_at_every_width,
    softmax_at_the_edges_of_the_plan,
    loss_at_the_edges_of_the_plan,
    moments_at_the_edges_of_the_plan,
    log_probs_at_the_edges_of_the_plan,
    vocabularies_with_every_option,
    partial_states_that_saw_nothing,
);

type Make = fn(&mut Draw, Input) -> Box<dyn Case>;

const SOFTMAX: Make = |draw, xs| Box::new(SoftmaxCase::new(xs).with_gradient(draw));
const MOMENTS: Make = |draw, xs| Box::new(MomentsCase::new(xs, &[1]).with_gradient(draw));
const LOG_PROBS: Make = |draw, xs| Box::new(LogProbsCase::new(draw, xs, 5));
const LOSS: Make = |draw, xs| {
    let ids = Input::new(draw.whole(&xs.dims()[..1], xs.dims()[1] - 1), DType::U32);
    Box::new(LossCase::new(xs, ids, Default::default()))
};

fn every_width(b: &Backend) -> impl Iterator<Item = usize> {
    (1..=40).chain((41..=4100).step_by(b.size(1, 203)))
}

fn sweep(b: &Backend, make: Make, shapes: &[([usize; 2], DType)]) -> Result<()> {
    let b = b.planned();
    b.each_of(shapes.len(), &|index| {
        let ((dims, dtype), draw) = (shapes[index], &mut Draw::new(&b, index as u64));
        let xs = Input::new(draw.uniform(&dims, -4.0, 4.0), dtype);
        b.check(&*make(draw, xs))
    })
}

/// The second row starts unaligned at most widths. Neighbouring groups of eight widths take turns
/// at the two element sizes, and the edges of the plan are tested in both.
fn at_every_width(b: &Backend, make: Make) -> Result<()> {
    let dtype = |width: usize| [F32, BF16][width / 8 % 2];
    let shapes = every_width(b).map(|width| ([2, width], dtype(width)));
    sweep(b, make, &Vec::from_iter(shapes))
}

fn at_the_edges(b: &Backend, make: Make) -> Result<()> {
    let most = if b.is_gpu() {
        b.size(2_500_000, 40_000)
    } else {
        150_000
    };
    let mut shapes = vec![];
    for &dtype in b.floats().iter().filter(|&&dtype| dtype != DType::F16) {
        for rows in [2, b.size(150, 9)] {
            let edges = plan_edges(dtype, rows).into_iter();
            let widths: BTreeSet<_> = edges.flat_map(|edge| edge.max(2) - 1..=edge + 1).collect();
            let fitting = widths.into_iter().filter(|width| rows * width <= most);
            shapes.extend(fitting.map(|width| ([rows, width], dtype)));
        }
    }
    sweep(b, make, &shapes)
}

fn softmax_at_every_width(b: &Backend) -> Result<()> {
    at_every_width(b, SOFTMAX)
}

fn loss_at_every_width(b: &Backend) -> Result<()> {
    at_every_width(b, LOSS)
}

fn moments_at_every_width(b: &Backend) -> Result<()> {
    at_every_width(b, MOMENTS)
}

fn log_probs_at_every_width(b: &Backend) -> Result<()> {
    at_every_width(b, LOG_PROBS)
}

fn softmax_at_the_edges_of_the_plan(b: &Backend) -> Result<()> {
    at_the_edges(b, SOFTMAX)
}

fn loss_at_the_edges_of_the_plan(b: &Backend) -> Result<()> {
    at_the_edges(b, LOSS)
}

fn moments_at_the_edges_of_the_plan(b: &Backend) -> Result<()> {
    at_the_edges(b, MOMENTS)
}

fn log_probs_at_the_edges_of_the_plan(b: &Backend) -> Result<()> {
    at_the_edges(b, LOG_PROBS)
}

fn a_dropped_row_is_zeros_at_every_width(b: &Backend) -> Result<()> {
    let (planned, mut failures) = (b.planned(), Failures::default());
    for width in every_width(b).chain([50_257, b.size(1_000_003, 70_001)]) {
        let b = if width % 1000 < 4 { b } else { &planned };
        let xs = b.full(&[1, width], -INF, F32)?;
        failures.note(b.known_exactly(&vec![0.; width], &|| softmax_last_dim(&xs)));
        failures.note(b.known_exactly(&vec![-INF; width], &|| xs.apply_op1(Softmax::new().log())));
    }
    failures.finish()
}

fn vocabularies_with_every_option(b: &Backend) -> Result<()> {
    let draw = &mut Draw::new(b, 0);
    let mut cases = every_op(draw, 3, b.size(50_257, 5_003), F32);
    cases.extend(every_op(draw, 3, b.size(151_936, 20_000), BF16));
    b.each_of(cases.len(), &|index| b.check(&*cases[index]))
}

fn partial_states_that_saw_nothing(b: &Backend) -> Result<()> {
    for width in [4099, b.size(151_936, 20_000), b.size(1_000_003, 70_001)] {
        let kept = |i| [5, width / 3, width / 2 + 1, width - 1].contains(&i);
        let xs = Array::from_fn(&[width], |i| if kept(i) { 0.0 } else { -INF });
        let answer = xs.map(|v| v.exp() / 4.0).values;
        let xs = xs.to_tensor(F32, &b.device)?;
        b.known_within(1e-5, 0.0, &answer, &|| softmax_last_dim(&xs))?;
    }
    Ok(())
}
