//! What the test and the benchmark of whole models share.

use candle_core::{Device, Result, Tensor};
use serde_json::{Value, json};

/// Defines the same items once for each copy of the models, in a module whose `transformers` is that copy.
#[macro_export]
macro_rules! for_each_copy {
    ($($item:item)+) => {
        mod stock { use ::stock as transformers; use ::candle_nn as nn; use super::*; $($item)+ }
        mod slow { use ::slow as transformers; use ::candle_nn as nn; use super::*; $($item)+ }
        mod one_line { use ::candle_transformers as transformers; use ::candle_fused_nn as nn; use super::*; $($item)+ }
        mod recipes { use ::recipes as transformers; use ::candle_fused_nn as nn; use super::*; $($item)+ }
    };
}

pub fn device() -> Result<Device> {
    match cfg!(feature = "cuda") {
        true => Device::new_cuda(0),
        false => Ok(Device::Cpu),
    }
}

/// The sizes of a transformer.
pub struct Sizes {
    pub vocabulary: usize,
    pub width: usize,
    pub inner_width: usize,
    pub layers: usize,
    pub heads: usize,
    pub key_heads: usize,
}

impl Sizes {
    /// A `config.json` that has the fields of BERT, Gemma, Llama and Qwen2.
    pub fn config(&self, activation: &str) -> Value {
        json!({
            "vocab_size": self.vocabulary, "hidden_size": self.width, "intermediate_size": self.inner_width,
            "num_hidden_layers": self.layers, "num_attention_heads": self.heads,
            "num_key_value_heads": self.key_heads, "head_dim": self.width / self.heads,
            "hidden_act": activation, "max_position_embeddings": 1024, "tie_word_embeddings": true,
            "rms_norm_eps": 1e-6, "layer_norm_eps": 1e-12, "rope_theta": 10000, "attention_bias": false,
            "sliding_window": 1024, "use_sliding_window": false, "max_window_layers": self.layers,
            "hidden_dropout_prob": 0, "initializer_range": 0.02, "type_vocab_size": 2, "pad_token_id": 0,
        })
    }

    pub fn tokens(&self, batch: usize, length: usize, device: &Device) -> Result<Tensor> {
        let ids = (0..batch * length).map(|i| ((i * 7919 + 3) % self.vocabulary) as u32);
        Tensor::from_iter(ids, device)?.reshape((batch, length))
    }
}
