//! Layer norm and RMS norm, over the last dim.

use candle_core::{Module, Result, Tensor};
use candle_fused::Norm;
use candle_nn::VarBuilder;
pub use candle_nn::layer_norm::*;

/// Candle's `LayerNorm`, in one kernel and with its gradients.
#[derive(Clone, Debug)]
pub struct LayerNorm(candle_nn::LayerNorm);

impl LayerNorm {
    /// With a weight and a bias.
    pub fn new(weight: Tensor, bias: Tensor, eps: f64) -> Self {
        Self(candle_nn::LayerNorm::new(weight, bias, eps))
    }

    /// With a weight alone.
    pub fn new_no_bias(weight: Tensor, eps: f64) -> Self {
        Self(candle_nn::LayerNorm::new_no_bias(weight, eps))
    }

    /// With a weight alone, and a mean of 0.
    pub fn rms_norm(weight: Tensor, eps: f64) -> Self {
        Self(candle_nn::LayerNorm::rms_norm(weight, eps))
    }

    /// What multiplies the normalised input.
    pub fn weight(&self) -> &Tensor {
        self.0.weight()
    }

    /// What is added last.
    pub fn bias(&self) -> Option<&Tensor> {
        self.0.bias()
    }

    /// What is added to the variance.
    pub fn eps(&self) -> f64 {
        self.0.eps()
    }

    /// False for an RMS norm.
    pub fn remove_mean(&self) -> bool {
        self.0.remove_mean()
    }
}

impl Module for LayerNorm {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        let kind = if self.remove_mean() {
            Norm::layer
        } else {
            Norm::rms
        };
        normalize(kind(self.eps()), xs, self.weight(), self.bias())
    }
}

/// Candle's `RmsNorm`, in one kernel and with its gradients.
#[derive(Clone, Debug)]
pub struct RmsNorm(LayerNorm);

impl RmsNorm {
    /// With a weight.
    pub fn new(weight: Tensor, eps: f64) -> Self {
        Self(LayerNorm::rms_norm(weight, eps))
    }

    /// The same norm, as a [`LayerNorm`].
    pub fn into_inner(self) -> LayerNorm {
        self.0
    }

    /// What multiplies the normalised input.
    pub fn weight(&self) -> &Tensor {
        self.0.weight()
    }

    /// What is added to the mean square.
    pub fn eps(&self) -> f64 {
        self.0.eps()
    }

    /// The same as `forward`, which is differentiable too.
    pub fn forward_diff(&self, xs: &Tensor) -> Result<Tensor> {
        self.0.forward(xs)
    }
}

impl Module for RmsNorm {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        self.0.forward(xs)
    }
}

/// Loads a layer norm, under the names that Candle does.
pub fn layer_norm<C: Into<LayerNormConfig>>(
    size: usize,
    config: C,
    vb: VarBuilder,
) -> Result<LayerNorm> {
    candle_nn::layer_norm(size, config, vb).map(LayerNorm)
}

/// Loads one that has no bias.
pub fn layer_norm_no_bias(size: usize, eps: f64, vb: VarBuilder) -> Result<LayerNorm> {
    candle_nn::layer_norm_no_bias(size, eps, vb).map(LayerNorm)
}

/// Loads an RMS norm.
pub fn rms_norm(size: usize, eps: f64, vb: VarBuilder) -> Result<RmsNorm> {
    let loaded = candle_nn::rms_norm(size, eps, vb)?;
    Ok(RmsNorm(LayerNorm(loaded.into_inner())))
}

/// Candle's layers take parameters of any shape that broadcasts, and the kernel those that end in the
/// channels and leave the input's shape as it is.
pub(crate) fn normalize(
    op: Norm,
    xs: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
) -> Result<Tensor> {
    let fits = |parameter: &Tensor| {
        let (dims, of_input) = (parameter.dims(), xs.dims());
        let mut pairs = dims.iter().rev().zip(of_input.iter().rev());
        dims.last() == of_input.last()
            && dims.len() <= of_input.len()
            && pairs.all(|(own, size)| own == size || *own == 1)
    };
    match bias {
        Some(bias) if fits(weight) && fits(bias) => xs.apply_op3(weight, bias, op),
        Some(bias) => normalize(op, xs, weight, None)?.broadcast_add(bias),
        None if fits(weight) => xs.apply_op2(weight, op),
        None => xs.apply_op1(op)?.broadcast_mul(weight),
    }
}
