//! The one launch that samples: a block or a cluster for each row.

use candle_core::{DType, Result};

use super::{
    BINS, BLOCK_THREADS, HISTOGRAM_BYTES, MESSAGE_BYTES, OCCURRENCES, Options, STEP_TOKENS,
    TEMPERATURE, UNIFORM, WITH_F32_ROW,
};
use crate::gpu::entry::{
    Access, Body, Entry, F32_AND_HALVES, F64, HALVES, WITH_ALL, WITH_NONE, entry, program,
};
use crate::gpu::plan::{Limits, WARP};
use crate::gpu::{GpuKernel, Launcher, Program};
use crate::job::{OUT, X};

pub static PROGRAM: Program = program!("sample", [SAMPLE], "sample_rows");

/// With no options it holds a row in shared memory as it is, and with all of them not at all.
static SAMPLE: Entry = Entry {
    instances: &[
        (HALVES, Access::Strided, WITH_NONE, 1, BLOCK_THREADS),
        (
            F32_AND_HALVES,
            Access::Strided,
            WITH_F32_ROW,
            1,
            BLOCK_THREADS,
        ),
        (F32_AND_HALVES, Access::Strided, WITH_ALL, 1, BLOCK_THREADS),
        (F64, Access::Strided, WITH_ALL, 1, BLOCK_THREADS),
    ],
    file: "sample/rows",
    ..entry!("sample_rows", Body::Kernel)
};

const STEP_COLS: usize = BLOCK_THREADS * STEP_TOKENS;
/// A thread has a bit for each pack that it holds.
const HELD_STEPS: usize = 32;
/// A message is sent by as many threads as add up two bins.
const MOST_BLOCKS: usize = 2 * BLOCK_THREADS / BINS;
/// What the driver keeps of each block's shared memory.
const RESERVED_BYTES: usize = 1024;

/// How a row is spread over a GPU.
struct Split {
    blocks: usize,
    threads: usize,
    /// Each thread's packs.
    steps: usize,
    is_held: bool,
    shared_bytes: usize,
}

impl Split {
    /// It holds that many bytes of each token, if any.
    fn cuda(cols: usize, blocks: usize, held_bytes: usize) -> Self {
        let steps = cols.div_ceil(blocks * STEP_COLS);
        let blocks = cols.div_ceil(steps * STEP_COLS);
        let score_bytes = steps * STEP_COLS * held_bytes;
        Self {
            blocks,
            threads: BLOCK_THREADS,
            steps,
            is_held: held_bytes > 0,
            shared_bytes: HISTOGRAM_BYTES + 2 * blocks * MESSAGE_BYTES + score_bytes,
        }
    }

    fn best_for_cuda(gpu: &Launcher, limits: &Limits, cols: usize, held_bytes: usize) -> Self {
        let cluster = limits.cluster.min(gpu.tuning.cluster).clamp(1, MOST_BLOCKS);
        let to_fill_the_gpu =
            (2 * limits.processors_for(limits.cluster) / gpu.job.rows.count()).clamp(1, cluster);
        let held_in = |bytes: usize| {
            let mut splits =
                (to_fill_the_gpu..=cluster).map(|blocks| Self::cuda(cols, blocks, held_bytes));
            splits.find(|split| split.steps <= HELD_STEPS && split.shared_bytes <= bytes)
        };
        // With two blocks to a multiprocessor, one computes while the other waits for its cluster.
        held_in(limits.shared_bytes / 2 - RESERVED_BYTES)
            .or_else(|| held_in(limits.shared_bytes))
            .unwrap_or_else(|| Self::cuda(cols, to_fill_the_gpu, 0))
    }

    fn metal(limits: &Limits, cols: usize) -> Self {
        let threads = cols
            .div_ceil(STEP_TOKENS)
            .next_multiple_of(WARP)
            .min(limits.block_threads);
        Self {
            blocks: 1,
            threads,
            steps: cols.div_ceil(threads * STEP_TOKENS),
            is_held: false,
            // The bins, and a sum for each thread.
            shared_bytes: (BINS + threads) * size_of::<u64>(),
        }
    }
}

impl GpuKernel for Options {
    fn program(&self) -> &'static Program {
        &PROGRAM
    }

    fn launch(&self, gpu: &mut Launcher) -> Result<()> {
        let job = gpu.job;
        let (rows, cols) = (job.rows.count(), job.rows.width().max(1));
        let has_lists = self.biases > 0 || self.prompt > 0 || self.generated > 0;
        let bit_width = |value: u32| u32::BITS - value.leading_zeros();
        let count_bits = 1 + bit_width(self.generated);
        let shares_word = count_bits + bit_width(self.biases).max(1) <= u32::BITS
            && !gpu.tuning.forced.all_options;

        // Greedy rows are read only once anyway.
        let is_greedy = !job.has(TEMPERATURE) && self.settings[TEMPERATURE - UNIFORM].value == 0.;
        let may_hold = job.dtype(X) != Some(DType::F64)
            && shares_word
            && (!is_greedy || has_lists || job.has(OUT))
            && !gpu.tuning.forced.uncached;
        let (held, held_bytes) = match job.dtype(X) {
            _ if !may_hold => (WITH_ALL, 0),
            Some(DType::F16 | DType::BF16) if !has_lists => (WITH_NONE, 2),
            _ => (WITH_F32_ROW, 4),
        };
        let (_, limits) = gpu.own_kernel(&SAMPLE, Access::Strided, held)?;
        let split = match gpu.is_cuda() {
            true => Split::best_for_cuda(gpu, &limits, cols, held_bytes),
            false => Split::metal(&limits, cols),
        };
        let options = if split.is_held { held } else { WITH_ALL };
        let (variant, _) = gpu.own_kernel(&SAMPLE, Access::Strided, options)?;

        let mut rows_at_once = rows;
        let plane = split.blocks * split.steps * split.threads * STEP_TOKENS;
        if has_lists && !split.is_held {
            // The blocks loop over the rows, which bounds the scratch.
            rows_at_once = rows.min(limits.processors.div_ceil(split.blocks));
            gpu.bind_scratch(
                OCCURRENCES,
                rows_at_once,
                if shares_word { plane } else { 2 * plane },
            )?;
        }
        gpu.geometry.rows = rows as u64;
        gpu.geometry.cols = job.rows.width();
        gpu.geometry.phases.cluster = split.blocks > 1;
        let options = Self {
            // Even a flat row's total fits 63 bits.
            mass_unit: 2f64.powi(63 - cols.next_power_of_two().ilog2() as i32),
            steps: split.steps as u32,
            full_warps: self.candidates / (split.steps * WARP * STEP_TOKENS) as u32,
            rows_at_once,
            has_lists,
            count_mask: if shares_word {
                (1 << count_bits) - 1
            } else {
                u32::MAX
            },
            bias_shift: if shares_word { count_bits } else { 0 },
            bias_plane: if shares_word { 0 } else { plane },
            ..*self
        };
        let grid = [rows_at_once, split.blocks, 1];
        gpu.queue(&variant, &options, grid, split.threads, split.shared_bytes)
    }
}
