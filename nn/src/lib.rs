#![doc = include_str!("../README.md")]

pub mod batch_norm;
pub mod group_norm;
pub mod layer_norm;
pub mod loss;
pub mod ops;
pub mod rotary_emb;

pub use batch_norm::{BatchNorm, batch_norm};
pub use candle_nn::*;
pub use group_norm::{GroupNorm, group_norm};
pub use layer_norm::{LayerNorm, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm};
