//! For each op: a plain description of a call, how to make that call, what the reference expects
//! of it, and how to draw one at random.
//!
//! Gradients come from `bwd` directly, because `backward()` hands an op nothing but contiguous
//! upstream gradients and keeps the gradients of variables only.

mod cross_entropy;
mod linear;
mod log_probs;
mod moments;
mod norm;
mod sampler;
mod softmax;
mod whole_rows;

use candle_core::DType;

pub use cross_entropy::{LossCase, LossOptions};
pub use linear::LinearCase;
pub use log_probs::LogProbsCase;
pub use moments::MomentsCase;
pub use norm::{Activation, NormCase, NormKind};
pub use sampler::{PerRow, SamplerCase};
pub use softmax::SoftmaxCase;
pub use whole_rows::{LogSumExpCase, SoftmaxAllCase};

use crate::harness::{Case, Draw};

/// Every op with its options set and its gradients, on about `rows × width` elements. Another
/// draw changes the numbers in the tensors, and nothing else.
pub fn every_op(draw: &mut Draw, rows: usize, width: usize, dtype: DType) -> Vec<Box<dyn Case>> {
    let dims = [rows, width];
    let mut xs = || draw.normal_input(&dims, 2.0, dtype);
    let (plain, all, summed, by_row, by_column) = (xs(), xs(), xs(), xs(), xs());
    vec![
        Box::new(SoftmaxCase::new(plain).with_gradient(draw)),
        Box::new(SoftmaxCase::with_every_option(
            draw,
            rows.div_ceil(4),
            width,
            dtype,
        )),
        Box::new(SoftmaxAllCase {
            xs: all,
            upstream: None,
        }),
        Box::new(LogSumExpCase {
            xs: summed,
            dims: vec![1],
            upstream: None,
        }),
        Box::new(LossCase::plain(draw, rows, width, dtype)),
        Box::new(LossCase::with_every_option(draw, rows, width, dtype)),
        Box::new(LossCase::with_every_option(draw, rows, width, dtype).with_probabilities(draw)),
        Box::new(MomentsCase::new(by_row, &[1]).with_gradient(draw)),
        Box::new(MomentsCase::new(by_column, &[0]).with_gradient(draw)),
        Box::new(LogProbsCase::with_every_option(draw, rows, width, dtype)),
        Box::new(LinearCase::with_every_option(draw, [rows, 8, width], dtype)),
        Box::new(NormCase::new(draw, NormKind::Layer, &dims, 1, dtype)),
        Box::new(NormCase::new(draw, NormKind::Batch, &dims, 1, dtype).silu()),
        Box::new(NormCase::new(draw, NormKind::Group(1), &[1, rows, width], 1, dtype).silu()),
        Box::new(NormCase {
            residual: Some(draw.normal_input(&dims, 1.0, dtype)),
            upstream: None,
            ..NormCase::new(draw, NormKind::Rms, &dims, 1, dtype)
        }),
        Box::new(SamplerCase::with_every_option(draw, rows, width, dtype)),
    ]
}

/// The dims that are left after a reduction.
fn kept_dims(dims: &[usize], reduced: &[usize], keepdim: bool) -> Vec<usize> {
    let kept = |d| {
        if reduced.contains(&d) {
            keepdim.then_some(1)
        } else {
            Some(dims[d])
        }
    };
    (0..dims.len()).filter_map(kept).collect()
}

/// A shape, and some of its dims in any order.
fn draw_reduction(draw: &mut Draw) -> (Vec<usize>, Vec<usize>) {
    let rank = draw.between(1, 5);
    let long = draw.between(0, rank - 1);
    let mut reduced = vec![];
    for dim in 0..rank {
        if draw.chance(if dim == long { 0.8 } else { 0.35 }) {
            reduced.insert(draw.between(0, reduced.len()), dim);
        }
    }
    if reduced.is_empty() {
        reduced.push(rank - 1);
    }
    (draw.shape(rank, long), reduced)
}

fn gradient(given: Option<candle_core::Tensor>) -> anyhow::Result<candle_core::Tensor> {
    anyhow::Context::context(given, "no gradient for an input that tracks them")
}
