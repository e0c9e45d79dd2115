//! What prepare.py has the `recipes` copy of the models call.

use candle::{Result, Tensor};
use candle_fused::{Norm, Softmax};
use candle_nn::{Func, Init, LayerNorm, RmsNorm, VarBuilder};

pub fn attention(head_width: usize) -> Softmax {
    Softmax::new().scale((head_width as f64).powf(-0.5))
}

pub fn add_layer_norm(layer: &LayerNorm, xs: &Tensor, residual: &Tensor) -> Result<Tensor> {
    let op = Norm::layer(layer.eps());
    Ok(op
        .with_residual(xs, residual, Some(layer.weight()), layer.bias())?
        .0)
}

pub fn add_rms_norm(layer: &RmsNorm, xs: &Tensor, residual: &Tensor) -> Result<(Tensor, Tensor)> {
    Norm::rms(layer.eps()).with_residual(xs, residual, Some(layer.weight()), None)
}

pub fn group_norm_silu(
    groups: usize,
    channels: usize,
    eps: f64,
    vb: VarBuilder,
) -> Result<Func<'static>> {
    let weight = vb.get_with_hints(channels, "weight", Init::Const(1.))?;
    let bias = vb.get_with_hints(channels, "bias", Init::Const(0.))?;
    let op = Norm::group(groups, eps).silu();
    Ok(Func::new(move |xs| {
        xs.apply_op3(&weight, &bias, op.clone())
    }))
}
