//! The cross-entropy of `z = softcap(scale · (x + bias))`, and its gradient if `OUT` is bound.
//!
//! The gradient is `grad_scale · grad_out · (loss_factor · ∂loss + z_loss_factor · ∂z_loss)`, where
//! an unbound factor is 1. `OUT` has the dtype of the tensor that it is the gradient of.
//!
//! With neither kind of target the loss is the log-sum-exp. Only that form has segments, and it has
//! no options.

mod cpu;
pub mod gpu;

use crate::job::description::kernel;
use crate::job::scaling::Scaling;

/// What losses are multiplied by on their way into a sum.
pub const SHRINK: f64 = 1. / EXCESS as f64;

kernel! {
    operands {
        /// A class id for each row (u8, u32, i32, i64), or each probability (the dtype of `X`, or f32).
        TARGETS: Each,
        /// Accumulators.
        GRAD_OUT: PerRow,
        /// Accumulators, which multiply a row's loss, its z-loss and its gradient.
        ROW_WEIGHTS: PerRow,
        /// Dense accumulators, by column.
        BIAS: Table,
        /// Dense accumulators, by class, which is `first_class` + the column.
        WEIGHTS: Table,
        /// One accumulator each.
        LOSS_FACTOR: Table,
        Z_LOSS_FACTOR: Table,
        /// Accumulators. They include the z-loss unless `Z_LOSSES` is bound.
        LOSSES: Results,
        /// Accumulators.
        Z_LOSSES: Results,
        /// Accumulators, `[rows, SUMMARY_LEN]`: all that the loss needs to know of these columns.
        SUMMARY: Results,
        /// `[shards, rows, SUMMARY_LEN]`. If it is bound, the row is not folded: these summaries,
        /// merged in order, stand for it.
        SHARDS: Table,
    }
    constants {
        /// What the values of a summary mean is up to the back end.
        SUMMARY_LEN = 5,
        /// A row's loss may be this many times too large for its dtype, where the mean is not.
        EXCESS = 1024,
        /// A warp's sum of losses and of weights.
        PARTIAL_VALUES = 2,
        /// The same over many warps, with each held twice against overflow.
        SUM_VALUES = 4,
        /// The options that a CUDA variant may have. The next three need the first, and the cap is its cheap form.
        WITH_SMOOTHING = 1,
        WITH_CLASS_WEIGHTS = 2,
        WITH_PROBABILITIES = 4,
        WITH_F32_TARGETS = 8,
        WITH_CAP = 16,
        WITH_BIAS = 32,
    }
    options {
        ids: bool,
        probabilities: bool,
        /// Whether classes other than the target have weight, from smoothing or from probabilities.
        soft: bool,
        /// `OUT` takes the gradient of the probabilities rather than that of the logits.
        target_gradient: bool,
        /// `LOSSES` takes one value: the sum, or the mean. This is only for a back end that
        /// sums rows, and rules out `Z_LOSSES` and shards.
        reduces: bool,
        mean: bool,
        shards: u32,
        scale: f64,
        scaling: Scaling,
        /// What smoothing leaves to the targets, and what it gives each class.
        confidence: f64,
        share: f64,
        z_loss: f64,
        grad_scale: f64,
        /// What the rows' losses are multiplied by: `SHRINK` or 1.
        shrink: f64,
        ignored: [i64; 2],
        /// Of all shards together. This job's columns may be any range of them, even none.
        classes: usize,
        first_class: usize,
    }
}

impl Options {
    pub fn log_sum_exp() -> Self {
        Self {
            scale: 1.,
            scaling: Scaling::plain(1.),
            confidence: 1.,
            grad_scale: 1.,
            shrink: 1.,
            ..Self::default()
        }
    }
}
