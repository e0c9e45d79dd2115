//! The launches of `cuda/ops/norm/planes.cuh`, for rows made of contiguous planes of one channel each.

use candle_core::Result;

use super::blocking::{
    Blocking, Grid, Split, elementwise, has_parameters_along, is_contiguous, set_rows, set_threads,
    thread_bytes,
};
use crate::gpu::Launcher;
use crate::gpu::entry::{Access, Body, Entry, F32_AND_HALVES, WITH_NONE, entry};
use crate::gpu::plan::{LINE_PACKS, RowGroup, SECTOR_PACKS, WARP};
use crate::job::{Axis, OUT};
use crate::kernels::norm::{BIAS, GRAD_OUT, MEAN, Options, PARAMETER, WEIGHT};

pub static FORWARD: Entry = Entry {
    instances: &[(F32_AND_HALVES, Access::Vectorized, WITH_NONE, 1, 512)],
    file: "norm/planes",
    ..entry!("norm_planes", Body::CudaKernel)
};

pub static GRADIENT: Entry = Entry {
    instances: &[(F32_AND_HALVES, Access::Vectorized, WITH_NONE, 1, 512)],
    file: "norm/planes",
    ..entry!("norm_planes_gradient", Body::CudaKernel)
};

impl Options {
    pub(super) fn launch_planes(&self, gpu: &mut Launcher) -> Result<bool> {
        let (job, run) = (gpu.job, &gpu.job.rows.run);
        let planes = match &job.rows.segments[..] {
            // With no operand for each channel, it is a plain row.
            [] if [WEIGHT, BIAS, MEAN].iter().any(|&slot| job.has(slot)) => {
                Axis::new(1, run.strides.slots())
            }
            [planes] => planes.clone(),
            _ => return Ok(false),
        };
        if !is_contiguous(job, run) || has_parameters_along(run) {
            return Ok(false);
        }
        let entry = if job.has(GRAD_OUT) {
            &GRADIENT
        } else {
            &FORWARD
        };
        let (variant, limits) = gpu.own_kernel(entry, Access::Vectorized, WITH_NONE)?;
        let Some(sets) = set_rows(gpu, job.rows.outer.clone(), run)? else {
            return Ok(false);
        };

        // Packs are aligned to the output, so an unaligned plane starts within one.
        let pack = variant.fragment.pack;
        let packs =
            (run.size + usize::from(!run.size.is_multiple_of(pack)) * (pack - 1)).div_ceil(pack);
        let inputs = elementwise(job).filter(|&slot| slot != OUT).count();
        let step_bytes = inputs * variant.fragment.cached_bytes;
        let bytes = planes.size * packs * step_bytes;
        let block_bytes = [inputs * gpu.tuning.held_bytes, limits.shared_bytes * 3 / 4];
        let split = Split::new(gpu, &limits, self.rows, bytes, block_bytes);
        let block = gpu.tuning.max_block.clamp(WARP, limits.block_threads);
        let own = thread_bytes(gpu, &limits, self.rows * bytes)
            .max(bytes / (split.blocks * block) * 3 / 2);
        // The copies bypass L1, so a plane should have threads for a whole cache line.
        let plane_threads = (packs * step_bytes)
            .div_ceil(own)
            .max(
                SECTOR_PACKS
                    .max(packs / gpu.tuning.thread_packs.max(1))
                    .min(LINE_PACKS),
            )
            .min(packs);
        let chunk_threads = nearest_power_of_two(plane_threads).min(WARP);
        let plane_chunks = ((plane_threads + chunk_threads / 2) / chunk_threads).max(1);
        let steps = packs.div_ceil(plane_chunks * chunk_threads);
        let plane_chunks = packs.div_ceil(steps * chunk_threads);

        let row_threads = planes.size * plane_chunks * chunk_threads;
        let room = limits.shared_bytes * 7 / 8 / (steps * step_bytes) / WARP * WARP;
        if row_threads.max(self.rows) > i32::MAX as usize || room == 0 {
            return Ok(false);
        }
        let mut split = split.at_least(gpu, &limits, row_threads.div_ceil(block.min(room)));
        // Blocks that share a row have one group each.
        let least = if split.blocks > 1 { WARP } else { 1 };
        let mut group = RowGroup::new(
            row_threads.div_ceil(split.blocks).max(least),
            1,
            &limits,
            &gpu.tuning,
        );
        group.block_threads = match split.blocks {
            1 => group.block_threads.min(room),
            _ => group.threads_per_row,
        };
        split.blocks = row_threads.div_ceil(group.threads_per_row);

        set_threads(gpu, group.threads_per_row, group.rows_per_block());
        let by_plane = planes.strides[PARAMETER] != 0;
        let options = Self {
            blocking: Blocking {
                steps: steps as u32,
                splits: split.blocks as u32,
                parameters: sets as usize * if by_plane { planes.size } else { 1 },
                sets,
                chunk_threads_log2: chunk_threads.ilog2(),
                plane_chunks: plane_chunks as u32,
                ..self.blocking(&planes, run)
            },
            ..*self
        };
        let warps = split.blocks * group.threads_per_row.div_ceil(WARP);
        let grid = Grid {
            variant,
            blocks: self.rows.div_ceil(group.rows_per_block()),
            split,
            threads: group.block_threads,
            shared_bytes: group.block_threads * steps * step_bytes,
            partials: self.rows / sets as usize * if by_plane { plane_chunks } else { warps },
        };
        options.launch_grid(gpu, &grid).map(|()| true)
    }
}

fn nearest_power_of_two(value: usize) -> usize {
    1 << (value * 3 / 2).ilog2()
}
