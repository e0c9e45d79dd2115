//! The launches of `cuda/ops/norm/columns.cuh`, for rows that are interleaved in memory.

mod matrices;
mod tile;

use candle_core::{DType, Result};

use super::blocking::{Blocking, Grid, Split, reciprocal, set_rows, set_threads};
use crate::gpu::Launcher;
use crate::gpu::entry::{
    Access, Body, Entry, F32_AND_HALVES, OptionSet, WITH_ALL, WITH_NONE, entry,
};
use crate::job::{Job, X};
use crate::kernels::norm::{
    COLUMN_PACK, GRAD_OUT, Options, PARAMETER, WITH_INDEX, WITH_TWO_PASSES,
};
use matrices::Matrices;
use tile::{Loads, Tile};

/// With no option, a block or its cluster holds its rows. `WITH_ALL` is `WITH_INDEX` for rows that are not aligned.
const INSTANCES: &[(&[DType], Access, OptionSet, usize, usize)] = &[
    (F32_AND_HALVES, Access::Vectorized, WITH_NONE, 1, 384),
    (F32_AND_HALVES, Access::Vectorized, WITH_TWO_PASSES, 1, 384),
    (F32_AND_HALVES, Access::Vectorized, WITH_INDEX, 1, 384),
    (F32_AND_HALVES, Access::Vectorized, WITH_ALL, 1, 384),
    (F32_AND_HALVES, Access::Strided, WITH_TWO_PASSES, 1, 384),
    (F32_AND_HALVES, Access::Strided, WITH_INDEX, 1, 384),
];

pub static FORWARD: Entry = Entry {
    instances: INSTANCES,
    file: "norm/columns",
    ..entry!("norm_columns", Body::CudaKernel)
};

pub static GRADIENT: Entry = Entry {
    instances: INSTANCES,
    file: "norm/columns",
    ..entry!("norm_columns_gradient", Body::CudaKernel)
};

impl Options {
    pub(super) fn launch_columns(&self, gpu: &mut Launcher) -> Result<bool> {
        let job = gpu.job;
        let Some(matrices) = Matrices::of(job) else {
            return Ok(false);
        };
        let Some(tile) = best_tile(gpu, &matrices)? else {
            return Ok(false);
        };
        let (looped, cols, by_index) = (&matrices.looped, &matrices.cols, matrices.by_index());
        let (strips, limits, tuning) = (tile.strips, tile.loads.limits, gpu.tuning);
        let [results_offset, sums_offset, messages_offset, cache_offset] =
            self.shared_offsets(job, &matrices, &tile);
        let mut shared_bytes = cache_offset as usize * 16 + tile.cached_bytes;
        if shared_bytes > limits.shared_bytes {
            return Ok(false);
        }
        if tile.loads.bytes() < 16 {
            // To leave room for L1, a block asks for a little more than would let a further one fit.
            let resident = (tuning.narrow_copy_bytes / tile.cached_bytes).max(1);
            shared_bytes = shared_bytes.max(limits.shared_bytes / (resident + 1) + 1024);
        }

        // A block takes several tiles, so that there are fewer partial gradients: of several strips if those
        // go with the index, and otherwise of one.
        let wave = limits.processors * (limits.shared_bytes / shared_bytes);
        let tiles = strips.count * strips.split.blocks / (wave * tuning.iteration_waves).max(1);
        let (block_strips, block_tiles) = match (by_index, job.has(PARAMETER)) {
            (true, true) => (tiles.min(tuning.max_iterations).max(1), 1),
            (false, true) if !strips.split.holds => (1, tiles.min(tuning.max_tiles).max(1)),
            _ => (1, 1),
        };
        let blocks = strips.count.div_ceil(block_strips);
        let split = Split {
            blocks: strips.split.blocks.div_ceil(block_tiles),
            ..strips.split
        };
        set_rows(gpu, matrices.outer.clone(), cols)?;
        set_threads(gpu, strips.across, tile.down);
        gpu.geometry.shared_offset = cache_offset;
        let matrix_groups = cols.size / matrices.group_cols;
        let options = Self {
            blocking: Blocking {
                steps: tile.steps as u32,
                splits: split.blocks as u32,
                parameters: match matrices.by_group {
                    true => matrix_groups,
                    false if by_index => looped.size,
                    false => cols.size,
                },
                group_cols: matrices.group_cols as u32,
                matrix_groups,
                block_groups: (strips.cols / matrices.group_cols) as u32,
                block_cols: strips.cols as u32,
                matrix_strips: cols.size.div_ceil(strips.cols) as u32,
                group_reciprocal: reciprocal(matrices.group_cols),
                down_reciprocal: reciprocal(tile.down),
                splits_reciprocal: reciprocal(split.blocks),
                by_group: matrices.by_group,
                strip_tiles: strips.split.blocks as u32,
                block_tiles: block_tiles as u32,
                alignment: tile.loads.alignment as u32,
                results_offset,
                sums_offset,
                messages_offset,
                ..self.blocking(looped, cols)
            },
            ..*self
        };
        let grid = Grid {
            variant: tile.loads.variant,
            blocks,
            split,
            threads: tile.threads,
            shared_bytes,
            partials: match by_index {
                true => blocks,
                false => matrices.count() * split.blocks,
            },
        };
        options.launch_grid(gpu, &grid).map(|()| true)
    }

    /// Where each part of shared memory ends, in units of 16 bytes.
    fn shared_offsets(&self, job: &Job, matrices: &Matrices, tile: &Tile) -> [u32; 4] {
        let groups = tile.strips.cols / matrices.group_cols;
        // A weight and a bias, and if they go with the index, the sums for their gradients.
        let parameters = match matrices.by_index() {
            true => (2 + 2 * usize::from(job.has(PARAMETER))) * tile.down * tile.steps,
            false => 2 * tile.strips.cols,
        };
        let sums = 2 + 2 * usize::from(job.has(GRAD_OUT));
        // A `RowResult`, a `Shift`, and any f64 sums for a later launch.
        let results = (8 + 2 * sums * usize::from(!tile.strips.split.holds)) * groups;
        // A block takes the sums of an activation's gradient in two turns.
        let block_sums = if self.is_activated() { 2 } else { sums } * tile.down * tile.strips.cols;
        // Two buffers of f64 sums, and each group's first element.
        let messages = match tile.strips.split.holds && tile.strips.split.blocks > 1 {
            true => 2 * 2 * sums * (groups + tile.strips.split.blocks) + groups,
            false => 0,
        };
        let mut end = 0;
        [parameters, results, block_sums, messages].map(|floats| {
            end += floats.div_ceil(4) as u32;
            end
        })
    }
}

/// The first that will do: one launch before several, and whole, wide loads before others.
fn best_tile(gpu: &Launcher, matrices: &Matrices) -> Result<Option<Tile>> {
    let job = gpu.job;
    let entry = match job.has(GRAD_OUT) {
        true => &GRADIENT,
        false => &FORWARD,
    };
    let [first, second, single] = match matrices.by_index() {
        true => [WITH_INDEX, WITH_ALL, WITH_INDEX],
        false => [WITH_NONE, WITH_TWO_PASSES, WITH_TWO_PASSES],
    };
    let vector = 16 / job.dtype(X).unwrap_or(job.acc).size_in_bytes();
    let in_packs = [first, second].map(|options| [(options, vector), (options, COLUMN_PACK)]);
    for (options, alignment) in in_packs.into_iter().flatten().chain([(single, 1)]) {
        let has_edges = matrices.has_edges(job, alignment);
        if !matrices.has_loads_of(job, alignment) || has_edges && options != WITH_ALL {
            continue;
        }
        let access = match alignment {
            1 => Access::Strided,
            _ => Access::Vectorized,
        };
        let (variant, limits) = gpu.own_kernel(entry, access, options)?;
        let loads = Loads {
            variant,
            limits,
            alignment,
        };
        let tile = Tile::new(gpu, matrices, loads);
        if let Some(tile) = tile.filter(|tile| options != WITH_NONE || tile.strips.split.holds) {
            return Ok(Some(tile));
        }
    }
    Ok(None)
}
