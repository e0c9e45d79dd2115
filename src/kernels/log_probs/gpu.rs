//! The launches for log-probabilities: a walk for every few tokens, and then one block a row for the top k.

use candle_core::Result;

use super::{CHUNK_MAXIMA, FINISHED_ROW_VALUES, FINISHED_ROWS, Options, TOKENS_AT_ONCE};
use crate::gpu::entry::Access::*;
use crate::gpu::entry::{Body, Entry, F32, F32_AND_HALVES, F64, HALVES, OptionSet, entry, program};
use crate::gpu::params::Phases;
use crate::gpu::plan::WARP;
use crate::gpu::{GpuKernel, Launcher, Program, Request};

pub static PROGRAM: Program = program!("log_probs", [FORWARD, TOP_K], "top_k");

static FORWARD: Entry = Entry {
    state_values: [3 + TOKENS_AT_ONCE; 2],
    instances: &[
        (F32, Vectorized, OptionSet::None, 4, 384),
        // As a kernel with options does, it has few threads and much to compute.
        (HALVES, Vectorized, OptionSet::All, 8, 256),
        (F32_AND_HALVES, Strided, OptionSet::None, 4, 256),
        (F64, Strided, OptionSet::None, 4, 256),
    ],
    ..entry!("log_probs", Body::Reduce)
};

static TOP_K: Entry = Entry {
    instances: &[
        (F32_AND_HALVES, Strided, OptionSet::None, 1, 512),
        (F64, Strided, OptionSet::None, 1, 512),
    ],
    file: "top_k",
    ..entry!("top_k", Body::Function)
};

/// The logits that a thread of the top k takes, if the GPU has threads to spare.
const THREAD_LOGITS: usize = 8;
/// A shorter list of candidates would fill, and have to be sorted, more often.
const LEAST_CAPACITY: usize = 128;

impl GpuKernel for Options {
    fn program(&self) -> &'static Program {
        &PROGRAM
    }

    fn launch(&self, gpu: &mut Launcher) -> Result<()> {
        let plan = gpu.plan(Request {
            whole_warps: true,
            ..Request::new(&FORWARD)
        })?;
        // The first tokens come last, in the walk that also prepares the top k.
        for first_token in (TOKENS_AT_ONCE..self.tokens).step_by(TOKENS_AT_ONCE) {
            gpu.walk(
                &plan,
                &Self {
                    first_token,
                    ..*self
                },
            )?;
        }
        if self.top_k == 0 {
            return gpu.walk(&plan, self);
        }
        let (rows, chunk) = (gpu.job.rows.count(), plan.variant.fragment.chunk());
        let k = self.top_k as usize;
        let capacity = (2 * k).max(LEAST_CAPACITY).next_power_of_two();
        let options = Self {
            chunk: chunk as u32,
            top_k_capacity: capacity as u32,
            ..*self
        };
        gpu.bind_scratch(CHUNK_MAXIMA, rows, gpu.job.rows.width().div_ceil(chunk))?;
        gpu.bind_scratch(FINISHED_ROWS, rows, FINISHED_ROW_VALUES)?;
        gpu.walk(&plan, &options)?;

        let (variant, limits) = gpu.function(&TOP_K, plan.variant.dtype)?;
        let spare = (limits.processors * limits.resident_threads / rows).max(capacity);
        let threads = (k * chunk / THREAD_LOGITS)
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
        gpu.geometry.phases = Phases::default();
        gpu.queue(&variant, &options, [rows, 1, 1], threads, candidate_bytes)
    }
}
