//! Sums over a row whose elements are, but for a plain sum, the rows of a loss.
//!
//! `X` is optional here, and holds accumulators. An element whose target is ignored counts for nothing. Any other
//! counts 1 and weighs `weights[target]`, or 1 if there is no such entry.
//!
//! `FACTORS` holds `loss / unit`, `z / unit` and `alpha = grad_scale · unit`. Without `headroom`, the
//! unit is 1, and `loss` and `z` are as in `RESULT`. With it they come from `DIVISORS`, and the unit
//! keeps every gradient below 32768, half the range of f16. A row's gradient is at most `1 − p` of its
//! target, which is below its loss. So with 1 for what is unbound, and the max over the elements
//! that count and are finite:
//!
//! ```text
//! hard = min((1 − smoothing) · |weight|, max(|x|, 1e-20 · |weight|))
//! mass = hard + smoothing · |weight_sum / classes|
//! unit = scale / 32768 · max(|upstream| · (|loss| · mass + 2 · z · √(z_loss · z_losses)))
//! ```
//!
//! `X` must then be bound, and `RESULT` not. With `WEIGHT_SUM` the terms of `x` could cancel, so `hard`
//! is its first term. The unit is kept between 1e-30 and 1e30.

mod cpu;
pub mod gpu;

use crate::job::description::kernel;

kernel! {
    operands {
        /// Class ids.
        TARGETS: Each,
        /// Accumulators.
        Z_LOSSES: Each,
        /// Accumulators, whose product is `upstream`.
        GRAD_OUT: Each,
        ROW_WEIGHTS: Each,
        /// Dense accumulators, by class.
        WEIGHTS: Table,
        /// One accumulator, bound with `WEIGHTS` under `headroom` with smoothing.
        WEIGHT_SUM: Table,
        /// Under `headroom`, the `FACTORS` of the mean over all rows.
        DIVISORS: Table,
        /// Any float dtype: `loss · Σ x + z · Σ z_losses`, where `loss` and `z` are 1, or under `mean`
        /// one over the weight and the count. A divisor of 0 makes its term 0.
        RESULT: Results,
        /// `FACTORS_LEN` accumulators, for a job of one row.
        FACTORS: Results,
    }
    constants {
        /// Places in `FACTORS`. Those that a matrix product reads are 16 bytes apart.
        LOSS_AT = 0,
        Z_LOSS_AT = 1,
        ALPHA_AT = 4,
        ZERO_AT = 8,
        ONE_AT = 12,
        FACTORS_LEN = 13,
    }
    options {
        mean: bool,
        headroom: bool,
        ignored: [i64; 2],
        classes: usize,
        /// What `X` and `Z_LOSSES` have been multiplied by, which `RESULT` undoes.
        shrink: f64,
        /// The loss's own, for `headroom`.
        scale: f64,
        smoothing: f64,
        confidence: f64,
        share: f64,
        z_loss: f64,
        grad_scale: f64,
    }
}

impl Options {
    pub fn plain_sum() -> Self {
        Self {
            shrink: 1.,
            grad_scale: 1.,
            ..Self::default()
        }
    }
}
