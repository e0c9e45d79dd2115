//! Candle's ops, with a softmax and norms that are fused and differentiable.

use candle_core::shape::Dim;
use candle_core::{Result, Tensor};
use candle_fused::Norm;
pub use candle_fused::{layer_norm, rms_norm, softmax_last_dim};
pub use candle_nn::ops::*;

use crate::layer_norm::normalize;

/// The softmax along `dim`.
pub fn softmax<D: Dim>(xs: &Tensor, dim: D) -> Result<Tensor> {
    candle_fused::softmax(xs, dim)
}

/// The logarithm of the softmax along `dim`.
pub fn log_softmax<D: Dim>(xs: &Tensor, dim: D) -> Result<Tensor> {
    candle_fused::log_softmax(xs, dim)
}

/// As fast as [`layer_norm`], and it takes a weight and a bias of any shape that broadcasts.
pub fn layer_norm_slow(x: &Tensor, alpha: &Tensor, beta: &Tensor, eps: f32) -> Result<Tensor> {
    normalize(Norm::layer(eps.into()), x, alpha, Some(beta))
}

/// As fast as [`rms_norm`], and it takes a weight of any shape that broadcasts.
pub fn rms_norm_slow(x: &Tensor, alpha: &Tensor, eps: f32) -> Result<Tensor> {
    normalize(Norm::rms(eps.into()), x, alpha, None)
}
