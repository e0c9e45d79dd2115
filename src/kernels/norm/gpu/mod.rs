//! The norm's GPU entry points.
//!
//! The walk takes any layout. But it holds a row of only one segment, and keeps nothing from one row
//! to the next, such as the weights or the sums for their gradients. So CUDA has a kernel of its own
//! for each of the usual layouts:
//!
//! | file | contiguous in memory | as in |
//! | --- | --- | --- |
//! | `rows`, `rows_gradient` | the channels of one row | layer and RMS norm over the last dim |
//! | `planes` | positions in one channel | group and batch norm, channels first |
//! | `columns` | elements of adjacent rows | the same with channels last; layer norm over another dim |

mod blocking;
mod columns;
mod planes;
mod rows;
mod rows_gradient;

use candle_core::{DType, Result};

use super::{BIAS, Fused, GRAD_OUT, MEAN, Options, RESIDUAL, STATISTICS_OUT, SUM, WEIGHT};
use crate::gpu::entry::Access::*;
use crate::gpu::entry::{
    Body, Entry, F32, F32_AND_HALVES, F64, HALVES, WITH_ALL, WITH_NONE, entry, option_set, program,
};
use crate::gpu::{GpuKernel, Launcher, Program, Request};
use crate::job::{OUT, X};
pub use blocking::Blocking;
use blocking::is_like_x;

pub static PROGRAM: Program = program!(
    "norm",
    [
        FORWARD,
        STATISTICS,
        GRADIENT,
        rows::FORWARD,
        rows_gradient::GRADIENT,
        planes::FORWARD,
        planes::GRADIENT,
        columns::FORWARD,
        columns::GRADIENT,
        blocking::SUM_PARTIALS
    ]
);

/// Its options are a residual, and an output of another dtype.
static FORWARD: Entry = Entry {
    state_values: [5, 5],
    held_bytes: |options, bytes| match options {
        WITH_NONE => [bytes, 0],
        _ => [bytes.max(4), 0],
    },
    instances: &[
        (F32_AND_HALVES, Short, WITH_NONE, 8, 320),
        (F32, Vectorized, WITH_ALL, 8, 256),
        (HALVES, Vectorized, WITH_ALL, 4, 256),
        (F32_AND_HALVES, Strided, WITH_ALL, 8, 256),
        (F64, Strided, WITH_ALL, 4, 256),
    ],
    file: "norm/forward",
    ..entry!("norm", Body::ReduceAndStore)
};

static STATISTICS: Entry = Entry {
    state_values: [5, 5],
    instances: &[
        (F32_AND_HALVES, Strided, WITH_NONE, 16, 256),
        (F64, Strided, WITH_NONE, 4, 256),
    ],
    file: "norm/forward",
    ..entry!("norm_statistics", Body::Reduce)
};

static GRADIENT: Entry = Entry {
    state_values: [4, 4],
    held_bytes: |_, bytes| [bytes.max(4); 2],
    instances: &[
        (F32_AND_HALVES, Strided, WITH_ALL, 8, 256),
        (F64, Strided, WITH_ALL, 4, 256),
    ],
    file: "norm/gradient",
    ..entry!("norm_gradient", Body::ReduceAndStore)
};

impl GpuKernel for Options {
    fn program(&self) -> &'static Program {
        &PROGRAM
    }

    fn launch(&self, gpu: &mut Launcher) -> Result<()> {
        let job = gpu.job;
        let folds = !job.has(MEAN);
        let request = if job.has(STATISTICS_OUT) {
            Request {
                folds,
                ..Request::new(&STATISTICS)
            }
        } else if job.has(GRAD_OUT) {
            Request {
                folds: folds || !job.has(OUT),
                ..Request::new(&GRADIENT)
            }
        } else if self.launch_own_kernel(gpu)? {
            return Ok(());
        } else {
            Request {
                options: option_set([(
                    WITH_ALL,
                    job.has(RESIDUAL) || !is_like_x(job, OUT) || !folds,
                )]),
                elementwise: &[X, OUT, WEIGHT, BIAS, RESIDUAL, SUM],
                may_vectorize: job.rows.segments.is_empty(),
                folds,
                ..Request::new(&FORWARD)
            }
        };
        let plan = gpu.plan(request)?;
        gpu.walk(&plan, self)
    }
}

impl GpuKernel for Fused {
    fn program(&self) -> &'static Program {
        &PROGRAM
    }

    fn launch(&self, gpu: &mut Launcher) -> Result<()> {
        self.record(self.options.launch_own_kernel(gpu)?);
        Ok(())
    }
}

impl Options {
    /// Like each of those that it tries, it returns false if the job's layout is not one of theirs.
    fn launch_own_kernel(&self, gpu: &mut Launcher) -> Result<bool> {
        let job = gpu.job;
        // Blocks merge their sums in f64, which is only precise enough for narrower inputs.
        if !gpu.is_cuda() || job.acc != DType::F32 || gpu.tuning.forced.strided {
            return Ok(false);
        }
        let (run, is_like_x) = (&job.rows.run, |slot| is_like_x(job, slot));
        let is_dense = |slot| !job.has(slot) || run.strides[slot] == 1;
        let has_plain_rows = job.rows.segments.is_empty()
            && !job.has(MEAN)
            && [OUT, RESIDUAL].into_iter().all(is_like_x)
            && [X, OUT, GRAD_OUT, WEIGHT, BIAS, RESIDUAL]
                .into_iter()
                .all(is_dense);
        let launch_rows = match job.has(GRAD_OUT) {
            true => Self::launch_rows_gradient,
            false => Self::launch_rows,
        };
        let is_plain = is_like_x(OUT) && is_like_x(GRAD_OUT) && !job.has(RESIDUAL);
        Ok(has_plain_rows && launch_rows(self, gpu)?
            || is_plain && (self.launch_columns(gpu)? || self.launch_planes(gpu)?))
    }
}
