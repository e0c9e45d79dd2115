//! The parts of a language model that `candle-fused` speeds up, each written both ways.

use candle_core::{D, Device, Module, Result, Tensor};
use candle_fused::{CrossEntropy, LinearCrossEntropy, Norm, Softmax};

use crate::batch::Batch;

/// Whose ops a model runs on.
#[derive(Clone, Copy, Debug)]
pub enum Ops {
    /// Those of `candle-fused`.
    Fused,
    /// Candle's own. Its fused softmax and layer norm have no backward pass, so they serve
    /// inference, and their slower forms serve training.
    Candle,
}

impl Ops {
    /// A name to print.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fused => "candle-fused",
            Self::Candle => "candle",
        }
    }

    /// Turns scores `[.., queries, keys]` into attention weights. The queries are the last keys.
    pub fn causal_softmax(
        self,
        scale: f64,
        (queries, keys): (usize, usize),
        device: &Device,
    ) -> Result<Box<dyn Module>> {
        match self {
            Self::Fused => Ok(Box::new(Softmax::new().scale(scale).causal())),
            Self::Candle => {
                let row = |p| (0..keys).map(move |j| if j > p { f32::NEG_INFINITY } else { 0. });
                let mask = (keys - queries..keys).flat_map(row).collect();
                let mask = Tensor::from_vec(mask, (queries, keys), device)?;
                Ok(Box::new(move |scores: &Tensor| {
                    let scores = (scores * scale)?.broadcast_add(&mask)?;
                    if scores.track_op() {
                        candle_nn::ops::softmax(&scores, D::Minus1)
                    } else {
                        candle_nn::ops::softmax_last_dim(&scores)
                    }
                }))
            }
        }
    }

    /// Layer norm over the last dim.
    pub fn layer_norm(self, xs: &Tensor, gain: &Tensor, bias: &Tensor, eps: f64) -> Result<Tensor> {
        match self {
            Self::Fused => xs.apply_op3(gain, bias, Norm::layer(eps)),
            Self::Candle if xs.track_op() => {
                candle_nn::ops::layer_norm_slow(xs, gain, bias, eps as f32)
            }
            Self::Candle => candle_nn::ops::layer_norm(xs, gain, bias, eps as f32),
        }
    }

    /// The mean loss of logits `[windows, positions, classes]`, with padding left out.
    pub fn cross_entropy(self, logits: &Tensor, batch: &Batch) -> Result<Tensor> {
        match self {
            Self::Fused => logits.apply_op2(&batch.targets, CrossEntropy::new()),
            Self::Candle => {
                let targets = batch.targets.flatten_all()?;
                let loss = candle_nn::loss::cross_entropy(&logits.flatten_to(1)?, &targets)?;
                // Candle gives padding a loss of 0, but counts it in the mean.
                loss * (targets.elem_count() as f64 / batch.predicted as f64)
            }
        }
    }

    /// The same loss from the output layer's input and weight.
    pub fn linear_cross_entropy(
        self,
        hidden: &Tensor,
        weight: &Tensor,
        batch: &Batch,
    ) -> Result<Tensor> {
        match self {
            Self::Fused => LinearCrossEntropy::new(CrossEntropy::new()).forward_train(
                hidden,
                weight,
                &batch.targets,
            ),
            Self::Candle => {
                let logits = candle_nn::Linear::new(weight.clone(), None).forward(hidden)?;
                self.cross_entropy(&logits, batch)
            }
        }
    }
}
