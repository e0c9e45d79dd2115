//! Cases with known answers: the basic ones, and the kinds of fault that other libraries shipped.

mod basic;
mod extremes;
mod gradients;
mod interleaved;
mod layouts;
mod masks;
mod option_sets;
mod overflow;
mod precision;
mod short_rows;
mod short_segments;
mod side_by_side;
mod tiny_rows;
mod widths;

use anyhow::Result;
use candle_core::DType::{F32, I64};
use candle_core::Tensor;

use crate::harness::Backend;

/// Logits and targets, one of them ignored, whose mean loss is 0.288726.
pub fn three_rows(b: &Backend) -> Result<(Tensor, Tensor)> {
    let logits = b.tensor(&[3, 3], &[1., 2., 3., 0., 0., 0., 2., 0., -1.], F32)?;
    Ok((logits, b.tensor(&[3], &[2., -100., 0.], I64)?))
}

/// Summed on the host in f64.
fn row_sums(probabilities: &Tensor) -> candle_core::Result<Tensor> {
    let host = probabilities.to_device(&candle_core::Device::Cpu)?;
    host.to_dtype(candle_core::DType::F64)?
        .sum(candle_core::D::Minus1)?
        .to_dtype(F32)
}
