//! The launches for log-probabilities: a walk, and then one for many tokens and one for the top k.

use candle_core::{DType, Result};

use super::{
    CHUNK_MAXIMA, FINISHED_ROW_VALUES, FINISHED_ROWS, Options, RUN, SORTED_TOKENS, TOKENS_AT_ONCE,
};
use crate::gpu::entry::Access::{self, *};
use crate::gpu::entry::{
    Body, Entry, F32, F32_AND_HALVES, F64, HALVES, OptionSet, WITH_ALL, WITH_NONE, entry, program,
};
use crate::gpu::params::Phases;
use crate::gpu::plan::{RowGroup, WARP};
use crate::gpu::{GpuKernel, Launcher, Program, Request};

pub static PROGRAM: Program = program!(
    "log_probs",
    [FORWARD, TOKEN_RANKS, TOP_K, SHORT_TOP_K],
    "top_k"
);

static FORWARD: Entry = Entry {
    state_values: [3 + TOKENS_AT_ONCE; 2],
    instances: &[
        (F32_AND_HALVES, TinyStrided, WITH_NONE, 8, 448),
        (F32_AND_HALVES, Short, WITH_NONE, 4, 384),
        (F32, Vectorized, WITH_NONE, 4, 384),
        // As a kernel with options does, it has few threads and much to compute.
        (HALVES, Vectorized, WITH_ALL, 8, 256),
        (F32_AND_HALVES, Strided, WITH_ALL, 4, 256),
        (F64, Strided, WITH_ALL, 4, 256),
    ],
    file: "log_probs/walk",
    ..entry!("log_probs", Body::Reduce)
};

const EVERY_DTYPE: &[(&[DType], Access, OptionSet, usize, usize)] = &[
    (F32_AND_HALVES, Strided, WITH_NONE, 1, 512),
    (F64, Strided, WITH_NONE, 1, 512),
];

static TOKEN_RANKS: Entry = Entry {
    instances: EVERY_DTYPE,
    file: "log_probs/token_ranks",
    ..entry!("token_ranks", Body::CudaFunction)
};

static TOP_K: Entry = Entry {
    instances: EVERY_DTYPE,
    file: "log_probs/top_k",
    ..entry!("top_k", Body::Function)
};

static SHORT_TOP_K: Entry = Entry {
    instances: &[(F32_AND_HALVES, Strided, WITH_NONE, 1, 512)],
    file: "log_probs/short_top_k",
    ..entry!("short_top_k", Body::CudaFunction)
};

/// A binary search of the tokens takes about as long as this many walks, with as many blocks.
const WALKS_A_SEARCH: usize = 3;
/// A shorter list of candidates would fill, and have to be sorted, more often.
const LEAST_CAPACITY: usize = 128;

impl GpuKernel for Options {
    fn program(&self) -> &'static Program {
        &PROGRAM
    }

    fn launch(&self, gpu: &mut Launcher) -> Result<()> {
        let (rows, cols) = (gpu.job.rows.count(), gpu.job.rows.width());
        let is_short = gpu.is_cuda() && gpu.job.acc == DType::F32 && cols <= WARP * RUN;
        let request = |may_vectorize| Request {
            whole_warps: !is_short,
            may_vectorize,
            ..Request::new(&FORWARD)
        };
        let mut plan = gpu.plan(request(true))?;
        // The long walk's packs need whole warps.
        if is_short && plan.variant.access == Vectorized {
            plan = gpu.plan(request(false))?;
        }
        let (dtype, chunk) = (plan.variant.dtype, plan.variant.fragment.chunk());
        let searches = gpu.is_cuda() && self.tokens > WALKS_A_SEARCH * TOKENS_AT_ONCE;
        let from = |first_token| Self {
            first_token,
            ..*self
        };

        // The first tokens come last, in the walk that also prepares the other launches.
        if !searches {
            for first in (TOKENS_AT_ONCE..self.tokens).step_by(TOKENS_AT_ONCE) {
                gpu.walk(&plan, &from(first))?;
            }
        }
        if self.top_k > 0 && !is_short {
            gpu.bind_scratch(CHUNK_MAXIMA, rows, cols.div_ceil(chunk))?;
        }
        if self.top_k > 0 || searches {
            gpu.bind_scratch(FINISHED_ROWS, rows, FINISHED_ROW_VALUES)?;
        }
        gpu.walk(&plan, &from(if searches { self.tokens } else { 0 }))?;

        gpu.geometry.phases = Phases::default();
        if searches {
            for first in (0..self.tokens).step_by(SORTED_TOKENS) {
                from(first).token_ranks(gpu, dtype)?;
            }
        }
        match self.top_k {
            0 => Ok(()),
            _ if is_short => self.short_top_k(gpu, dtype),
            _ => self.top_k(gpu, dtype, chunk),
        }
    }
}

impl Options {
    fn token_ranks(&self, gpu: &mut Launcher, dtype: DType) -> Result<()> {
        let (variant, limits) = gpu.function(&TOKEN_RANKS, dtype)?;
        let bins = (self.tokens.min(SORTED_TOKENS) + 1).next_power_of_two();
        let threads = (gpu.job.rows.width() / RUN)
            .max(bins)
            .next_multiple_of(WARP);
        let grid = [gpu.job.rows.count(), 1, 1];
        gpu.queue(&variant, self, grid, threads.min(limits.block_threads), 0)
    }

    fn short_top_k(&self, gpu: &mut Launcher, dtype: DType) -> Result<()> {
        let (variant, limits) = gpu.function(&SHORT_TOP_K, dtype)?;
        let threads_per_row = gpu.job.rows.width().div_ceil(RUN);
        let group = RowGroup::new(threads_per_row, 1, &limits, &gpu.tuning);
        gpu.geometry.set_group(group);
        let blocks = gpu.job.rows.count().div_ceil(group.rows_per_block());
        gpu.queue(&variant, self, [blocks, 1, 1], group.block_threads, 0)
    }

    fn top_k(&self, gpu: &mut Launcher, dtype: DType, chunk: usize) -> Result<()> {
        let (rows, k) = (gpu.job.rows.count(), self.top_k as usize);
        let capacity = (2 * k).max(LEAST_CAPACITY).next_power_of_two();
        let options = Self {
            chunk: chunk as u32,
            top_k_capacity: capacity as u32,
            ..*self
        };
        let (variant, limits) = gpu.function(&TOP_K, dtype)?;
        let spare = (limits.processors * limits.resident_threads / rows).max(capacity);
        let threads = (k * chunk / RUN)
            .clamp(capacity, spare)
            .min(gpu.job.rows.width());
        let threads = threads
            .next_multiple_of(WARP)
            .clamp(WARP, limits.block_threads);
        let candidates = if gpu.is_cuda() {
            2 * capacity
        } else {
            1 + capacity + k
        };
        let candidate_bytes = candidates * 2 * gpu.job.acc.size_in_bytes();
        gpu.queue(&variant, &options, [rows, 1, 1], threads, candidate_bytes)
    }
}
