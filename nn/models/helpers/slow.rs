//! What prepare.py has the `slow` copy of the models call.

use candle::{Result, Tensor};

pub fn slow_layer_norm(layer: &candle_nn::LayerNorm, xs: &Tensor) -> Result<Tensor> {
    let bias = layer.bias().expect("BERT's norms have a bias");
    candle_nn::ops::layer_norm_slow(xs, layer.weight(), bias, layer.eps() as f32)
}
