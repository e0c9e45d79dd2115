//! The softmax of `z = softcap(scale · x) + alibi + bias`, or its gradient if `GRAD_OUT` is bound.
//!
//! `OUT` has any float dtype, f64 if and only if `X` has. A job with segments has no operands but
//! `X`, `OUT`, `GRAD_OUT` and `RESULT`.

mod cpu;
pub mod gpu;

use crate::job::description::kernel;
use crate::job::scaling::Scaling;

/// A side of a window that is beyond any row, with room left to add a position.
pub const OPEN: i64 = 1 << 61;

kernel! {
    operands {
        /// The gradient of the forward pass's output, in its dtype.
        GRAD_OUT: Each,
        /// It has no memory: its offset is the query's index. Bound with a window or slopes.
        QUERY: PerRow,
        /// u32.
        LENGTHS: PerRow,
        /// Any float.
        SINKS: PerRow,
        /// Any float.
        SLOPES: PerRow,
        /// In the dtype of `X`, or f32.
        BIAS: Each,
        /// u8: zero drops.
        KEEP: Each,
        /// u8: non-zero drops.
        DROP: Each,
        /// The output of the forward pass, on the CPU alone. A gradient may take the probabilities
        /// from it wherever that keeps to the accuracy bounds.
        RESULT: Each,
        /// Accumulators: what each row adds to the gradient of its sink.
        GRAD_SINKS: Results,
    }
    constants {
        /// The options that a CUDA variant may have. The cap is its cheap form.
        WITH_FLAGS = 1,
        WITH_BIAS = 2,
        WITH_SLOPES = 4,
        WITH_CAP = 8,
        WITH_F32_BIAS = 16,
        /// `OUT` or `GRAD_OUT` is not in the dtype of `X`.
        WITH_OTHER_DTYPE = 32,
    }
    options {
        log: bool,
        /// The gradient is that of `z`, and so of the bias, rather than that of `x`.
        bias_gradient: bool,
        scale: f64,
        scaling: Scaling,
        /// Key `j` is kept if `p − left ≤ j ≤ p + right` and `j < length`, where `length` is at most
        /// the row's width and `p = query + length − queries`. Neither side is above `OPEN`.
        left: i64,
        right: i64,
        queries: i64,
    }
}
