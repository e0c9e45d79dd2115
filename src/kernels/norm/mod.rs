//! `activation(x̂ · (weight_offset + weight) + bias)` with `x̂ = (x − mean) / √(variance + eps)`, and its
//! gradients. Each row has its own mean and variance, and no row is empty.
//!
//! | bound | the job computes |
//! | --- | --- |
//! | `OUT` | the norm |
//! | `STATISTICS_OUT` | each row's statistics |
//! | `GRAD_OUT`, `STATISTICS` and `OUT` | the input's gradient |
//! | `GRAD_OUT`, `STATISTICS`, and `GRAD_WEIGHT` or `GRAD_BIAS` | those, with a row for each of their elements |
//!
//! Those jobs take any layout. [`Fused`] gives all three gradients from one job, for the usual layouts.

mod cpu;
pub mod gpu;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use candle_core::DType;

use crate::job::description::kernel;
use crate::job::{Described, Description};
use gpu::Blocking;

kernel! {
    operands {
        /// Any float, and f64 only with `X`.
        WEIGHT: Each,
        BIAS: Each,
        /// The gradient of the forward pass's output, in its dtype.
        GRAD_OUT: Each,
        /// Any floats, in place of the row's own.
        MEAN: PerRow,
        VARIANCE: PerRow,
        /// It has no memory: its offset is an element's index in `GRAD_WEIGHT` and `GRAD_BIAS`.
        PARAMETER: Each,
        /// What `STATISTICS_OUT` held after an earlier job.
        STATISTICS: Each,
        /// In the dtype of `X`, or f32. Then the input is `x + residual`, as `SUM` receives it in the
        /// residual's dtype.
        RESIDUAL: Each,
        SUM: Each,
        /// Accumulators `high`, `scale` and `shift`, each `rows` after the last, such that
        /// `x̂ = (x / 4 − high) · scale + shift`. That neither overflows nor loses digits to a large mean.
        STATISTICS_OUT: Results,
        /// Any float.
        GRAD_WEIGHT: Results,
        GRAD_BIAS: Results,
    }
    constants {
        STATISTICS_VALUES = 3,
        /// In CUDA's `columns`: a thread's adjacent columns.
        COLUMN_PACK = 4,
        /// In CUDA's `rows_gradient` and `columns`: no cluster holds a row, so it is read again for the store.
        WITH_TWO_PASSES = 1,
        /// In CUDA's `columns`: the parameters go with the loop's index, as a layer norm's do.
        WITH_INDEX = 2,
    }
    options {
        /// The mean is 0, and the variance is the mean square.
        rms: bool,
        silu: bool,
        relu: bool,
        eps: f64,
        /// Scaled down as a Welford state's second sum of squares is, for a variance that overflows.
        scaled_eps: f64,
        weight_offset: f64,
        /// The elements that share their statistics, and how many such rows there are.
        count: usize,
        rows: usize,
        blocking: Blocking,
    }
}

impl Options {
    pub fn with_eps(eps: f64, dtype: DType) -> Self {
        let (least, small) = match dtype {
            DType::F64 => (0., 2f64.powi(-520)),
            _ => (f32::from_bits(1).into(), 2f64.powi(-70)),
        };
        Self {
            // It is rounded up rather than to 0, with which constant data would give NaN.
            eps: if eps > 0. { eps.max(least) } else { 0. },
            scaled_eps: eps * small * small,
            ..Self::default()
        }
    }

    fn is_activated(&self) -> bool {
        self.silu || self.relu
    }
}

/// The gradients of the input and of both parameters, from `GRAD_OUT` with no `STATISTICS`. It does
/// nothing if the back end has no such kernel for the job's layouts.
pub struct Fused {
    options: Options,
    has_run: AtomicBool,
}

impl Fused {
    pub fn new(options: Options) -> Self {
        let has_run = false.into();
        Self { options, has_run }
    }

    pub fn has_run(&self) -> bool {
        self.has_run.load(Relaxed)
    }

    fn record(&self, has_run: bool) {
        self.has_run.store(has_run, Relaxed);
    }
}

impl Described for Fused {
    const DESCRIPTION: &'static Description = Options::DESCRIPTION;
}
