//! The launch of `cuda/ops/norm/rows.cuh`, for contiguous rows.

use candle_core::Result;

use super::blocking::{is_aligned, set_threads};
use crate::gpu::Launcher;
use crate::gpu::entry::{Access, Body, Entry, F32_AND_HALVES, WITH_ALL, WITH_NONE, entry};
use crate::gpu::plan::{RowGroup, SECTOR_PACKS, WARP};
use crate::job::{OUT, X};
use crate::kernels::norm::{BIAS, Options, RESIDUAL, WEIGHT};

/// Its option is rows or operands that are not aligned.
pub static FORWARD: Entry = Entry {
    instances: &[
        (F32_AND_HALVES, Access::Vectorized, WITH_NONE, 8, 384),
        (F32_AND_HALVES, Access::Vectorized, WITH_ALL, 8, 384),
    ],
    file: "norm/rows",
    ..entry!("norm_rows", Body::CudaKernel)
};

impl Options {
    pub(super) fn launch_rows(&self, gpu: &mut Launcher) -> Result<bool> {
        let (job, run, tuning) = (gpu.job, &gpu.job.rows.run, gpu.tuning);
        let pack = 16 / job.dtype(X).unwrap_or(job.acc).size_in_bytes();
        let has_edges = !run.size.is_multiple_of(pack);
        let is_aligned = |slot| is_aligned(job, slot, &job.rows.outer, pack);
        let options =
            match !has_edges && [X, OUT, WEIGHT, BIAS, RESIDUAL].into_iter().all(is_aligned) {
                true => WITH_NONE,
                false => WITH_ALL,
            };
        // Narrow rows are mostly edges. The short walk stages them, if they need no option.
        if has_edges && run.size < tuning.edged_cols && !job.has(RESIDUAL) {
            return Ok(false);
        }
        let (variant, limits) = gpu.own_kernel(&FORWARD, Access::Vectorized, options)?;
        let (packs, block) = (
            run.size / pack,
            tuning.max_block.clamp(WARP, limits.block_threads),
        );
        let (most, fragments) = (
            limits.cluster.min(tuning.cluster),
            packs.div_ceil(variant.fragment.packs),
        );
        // While the blocks of a cluster wait for each other, a multiprocessor needs more of them to stay busy.
        let splits = match fragments.div_ceil(block) {
            ..=1 => 1,
            fewest => fragments
                .div_ceil(tuning.cluster_block)
                .min(most)
                .max(fewest),
        };
        let has_two_dtypes =
            job.has(WEIGHT) && job.has(BIAS) && job.dtype(WEIGHT) != job.dtype(BIAS);
        if splits > most || has_two_dtypes || self.rows > i32::MAX as usize {
            return Ok(false);
        }

        let split_packs = packs.div_ceil(splits);
        // On an idle GPU, more threads with fewer packs each end sooner.
        let spare = (limits.processors * tuning.spread_threads / self.rows).min(split_packs);
        let least = match has_edges {
            // A thread takes at most two single elements.
            true => run.size.div_ceil(2).min(pack),
            false => tuning
                .store_threads
                .min(split_packs / 4)
                .max(SECTOR_PACKS.min(split_packs)),
        };
        let usual = split_packs.div_ceil(variant.fragment.packs);
        let group = RowGroup::new(usual.max(spare).max(least).min(block), 1, &limits, &tuning);

        set_threads(gpu, group.threads_per_row, group.rows_per_block());
        gpu.geometry.rows = self.rows as u64;
        gpu.geometry.split_cols = split_packs * pack;
        gpu.geometry.phases.cluster = splits > 1;
        let options = Self {
            blocking: self.blocking(run, run),
            ..*self
        };
        let grid = [self.rows.div_ceil(group.rows_per_block()), splits, 1];
        gpu.queue(&variant, &options, grid, group.block_threads, 0)?;
        Ok(true)
    }
}
