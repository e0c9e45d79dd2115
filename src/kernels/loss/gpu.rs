//! The loss's GPU entry points, and the launches that sum it over rows.

use candle_core::Result;

use super::*;
use crate::gpu::entry::Access::*;
use crate::gpu::entry::{
    Body, Entry, F32, F32_AND_HALVES, F64, HALVES, OptionSet, WITH_ALL, WITH_NONE, entry,
    option_set, program,
};
use crate::gpu::params::Phases;
use crate::gpu::plan::WARP;
use crate::gpu::{GpuKernel, Launcher, Program, Request};
use crate::job::{Job, OUT, X};

pub static PROGRAM: Program = program!("loss", [FORWARD, GRADIENT, SUM]);

const WEIGHTED: OptionSet = WITH_SMOOTHING | WITH_CLASS_WEIGHTS;
const DISTILLED: OptionSet = WITH_SMOOTHING | WITH_PROBABILITIES;

/// Halves have more sets of options, since they have half the time for each element.
static FORWARD: Entry = Entry {
    state_values: [3, 5],
    instances: &[
        (F32_AND_HALVES, TinyVectorized, WITH_NONE, 2, 512),
        (F32_AND_HALVES, TinyStrided, WITH_NONE, 8, 512),
        (F32_AND_HALVES, TinyColumns, WITH_NONE, 8, 512),
        (F32_AND_HALVES, Short, WITH_NONE, 8, 448),
        (F32_AND_HALVES, Vectorized, WITH_NONE, 8, 448),
        (F32_AND_HALVES, RowPacked, WITH_NONE, 8, 384),
        (F32_AND_HALVES, Strided, WITH_NONE, 32, 384),
        (F32_AND_HALVES, TinyStrided, WITH_ALL, 8, 256),
        (F32_AND_HALVES, TinyColumns, WITH_SMOOTHING, 8, 512),
        (F32_AND_HALVES, Strided, WITH_SMOOTHING, 32, 320),
        (HALVES, Vectorized, WITH_CAP, 8, 384),
        (F32_AND_HALVES, Vectorized, WITH_SMOOTHING, 8, 384),
        (HALVES, Vectorized, WEIGHTED, 4, 384),
        (F32_AND_HALVES, Vectorized, DISTILLED, 4, 384),
        (HALVES, Vectorized, DISTILLED | WITH_F32_TARGETS, 4, 320),
        (HALVES, Vectorized, WITH_BIAS, 4, 320),
        (F32, Vectorized, WITH_ALL, 8, 256),
        (HALVES, Vectorized, WITH_ALL, 4, 256),
        (F32_AND_HALVES, Strided, WITH_ALL, 8, 256),
        (F64, Strided, WITH_ALL, 4, 256),
    ],
    file: "loss/loss",
    ..entry!("loss", Body::Reduce)
};

static GRADIENT: Entry = Entry {
    state_values: [3, 5],
    held_bytes: |options, bytes| match options {
        DISTILLED => [bytes, bytes],
        _ if options == DISTILLED | WITH_F32_TARGETS => [bytes, 4],
        _ => [bytes, 0],
    },
    fragment_bytes: |options| if options == WITH_CAP { 16 } else { 0 },
    instances: &[
        (F32_AND_HALVES, TinyVectorized, WITH_NONE, 2, 512),
        (F32_AND_HALVES, TinyStrided, WITH_NONE, 8, 512),
        (F32, TinyColumns, WITH_NONE, 8, 384),
        (HALVES, TinyColumns, WITH_NONE, 8, 512),
        (F32_AND_HALVES, Short, WITH_NONE, 8, 384),
        (F32_AND_HALVES, Vectorized, WITH_NONE, 8, 384),
        (F32_AND_HALVES, RowPacked, WITH_NONE, 8, 320),
        (F32_AND_HALVES, Strided, WITH_NONE, 32, 384),
        (F32_AND_HALVES, TinyStrided, WITH_ALL, 8, 256),
        (F32_AND_HALVES, TinyColumns, WITH_SMOOTHING, 8, 384),
        (F32_AND_HALVES, Strided, WITH_SMOOTHING, 32, 320),
        (HALVES, Vectorized, WITH_CAP, 8, 320),
        (F32_AND_HALVES, Vectorized, WITH_SMOOTHING, 8, 320),
        (F32_AND_HALVES, Vectorized, WEIGHTED, 4, 320),
        (F32_AND_HALVES, Vectorized, DISTILLED, 4, 256),
        (HALVES, Vectorized, DISTILLED | WITH_F32_TARGETS, 4, 256),
        (HALVES, Vectorized, WITH_BIAS, 4, 256),
        (F32, Vectorized, WITH_ALL, 4, 256),
        (HALVES, Vectorized, WITH_ALL, 2, 256),
        (F32_AND_HALVES, Strided, WITH_ALL, 8, 256),
        (F64, Strided, WITH_ALL, 4, 256),
    ],
    file: "loss/loss",
    ..entry!("loss_gradient", Body::ReduceAndStore)
};

static SUM: Entry = Entry {
    instances: &[
        (F32, Strided, WITH_NONE, 1, 1024),
        (F64, Strided, WITH_NONE, 1, 1024),
    ],
    file: "loss/sum",
    ..entry!("sum_losses", Body::CudaFunction)
};

/// The partial losses that a thread loads at once.
const THREAD_PARTIALS: usize = 8;

impl GpuKernel for Options {
    fn program(&self) -> &'static Program {
        &PROGRAM
    }

    fn takes_subrows(&self) -> bool {
        true
    }

    fn launch(&self, gpu: &mut Launcher) -> Result<()> {
        let job = gpu.job;
        let plan = gpu.plan(Request {
            options: self.option_set(job),
            elementwise: if self.probabilities {
                &[X, OUT, TARGETS]
            } else {
                &[X, OUT]
            },
            folds: !job.has(SHARDS),
            costly_setup: job.has(OUT),
            loops_over_rows: !job.has(OUT),
            ..Request::new(if job.has(OUT) { &GRADIENT } else { &FORWARD })
        })?;
        if !self.reduces {
            return gpu.walk(&plan, self);
        }
        let partials = gpu.walk_and_sum(&plan, self, PARTIAL_VALUES)?;
        self.sum(gpu, partials)
    }
}

impl Options {
    fn option_set(&self, job: &Job) -> OptionSet {
        let differs = |slot| job.has(slot) && job.dtype(slot) != job.dtype(X);
        let Scaling { capped, cap, .. } = self.scaling;
        let is_rare = !job.rows.segments.is_empty()
            || self.target_gradient
            || differs(OUT)
            || capped && !cap.cheap;
        let options = option_set([
            (WITH_SMOOTHING, self.soft),
            (WITH_CLASS_WEIGHTS, self.soft && job.has(WEIGHTS)),
            (WITH_PROBABILITIES, self.probabilities),
            (WITH_F32_TARGETS, self.probabilities && differs(TARGETS)),
            (WITH_CAP, capped),
            (WITH_BIAS, job.has(BIAS)),
            (WITH_ALL, is_rare),
        ]);
        match options {
            // Any option brings the state that a summary needs.
            WITH_NONE if job.has(SUMMARY) || job.has(SHARDS) => WITH_SMOOTHING,
            options => options,
        }
    }

    /// Adds up the warps' partial losses, in as many launches as it takes to get to one block.
    fn sum(&self, gpu: &mut Launcher, mut count: usize) -> Result<()> {
        let (variant, limits) = gpu.function(&SUM, gpu.job.acc)?;
        let shared_bytes = WARP * SUM_VALUES * gpu.job.acc.size_in_bytes();
        gpu.geometry.phases = Phases {
            fold: true,
            ..Phases::default()
        };
        loop {
            let per_block = count.min(gpu.tuning.block_partials.max(2));
            let blocks = count.div_ceil(per_block);
            gpu.pass_on_partials();
            if blocks > 1 {
                gpu.bind_partials(blocks, SUM_VALUES)?;
            }
            (gpu.geometry.cols, gpu.geometry.split_cols) = (count, per_block);
            let threads = per_block.div_ceil(THREAD_PARTIALS).next_multiple_of(WARP);
            gpu.queue(
                &variant,
                self,
                [blocks, 1, 1],
                threads.min(limits.block_threads),
                shared_bytes,
            )?;
            if blocks == 1 {
                return Ok(());
            }
            (count, gpu.geometry.phases.fold) = (blocks, false);
        }
    }
}
