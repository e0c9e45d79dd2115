//! Candle's losses, with a fused cross-entropy.

use candle_core::{Result, Tensor};
pub use candle_nn::loss::*;

/// The mean cross-entropy of logits and class ids, rounded to the logits' dtype.
pub fn cross_entropy(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    candle_fused::cross_entropy(inp, target)?.to_dtype(inp.dtype())
}
