//! The launches of `cuda/ops/norm/columns.cuh`, for rows that are interleaved in memory.
//!
//! The job is a stack of matrices with contiguous columns. The statistics are over all of one column,
//! or of a few adjacent ones.

use candle_core::{DType, Result};

use super::blocking::{
    Blocking, Grid, Split, elementwise, has_parameters_along, is_aligned, is_contiguous, set_rows,
    set_threads, thread_bytes,
};
use crate::gpu::Launcher;
use crate::gpu::entry::{
    Access, Body, Entry, F32_AND_HALVES, OptionSet, WITH_ALL, WITH_NONE, entry,
};
use crate::gpu::plan::{SECTOR_BYTES, WARP};
use crate::job::{Axis, Job, OUT};
use crate::kernels::norm::{
    BIAS, CLUSTER_BYTES, COLUMN_GROUPS, COLUMN_PACK, GRAD_OUT, MEAN, Options, PARAMETER, VARIANCE,
    WEIGHT,
};

/// Its option is parameters that go with the loop's index, as a layer norm's do.
const INSTANCES: &[(&[DType], Access, OptionSet, usize, usize)] = &[
    (F32_AND_HALVES, Access::Vectorized, WITH_NONE, 1, 384),
    (F32_AND_HALVES, Access::Vectorized, WITH_ALL, 1, 384),
    (F32_AND_HALVES, Access::Strided, WITH_NONE, 1, 384),
    (F32_AND_HALVES, Access::Strided, WITH_ALL, 1, 384),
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

/// A thread adds up at most this many values one after another, which bounds the rounding error.
const THREAD_VALUES: usize = 64;
/// The most columns in a block, which has a thread for each.
const BLOCK_COLS: usize = 256;

/// Where parameters go with the index, a thread has none to set up, and is faster with at most this many
/// single elements, or packs.
const INDEX_STEPS: [usize; 2] = [24, 16];
/// The blocks of a larger cluster are large too, and more threads would leave room for fewer of them.
const SMALL_CLUSTER: usize = 4;

/// Smaller planes are mostly head and tail, and so are faster as groups of columns.
const SMALL_PLANE: usize = 64;

struct Matrices {
    outer: Vec<Axis>,
    looped: Axis,
    cols: Axis,
    group_cols: usize,
    /// Whether each group has one weight and bias, with the strides of `cols`.
    by_group: bool,
}

impl Matrices {
    fn of(job: &Job) -> Option<Self> {
        let (mut outer, run) = (job.rows.outer.clone(), &job.rows.run);
        let mut by_group = false;
        let (looped, cols, group_cols) = match &job.rows.segments[..] {
            [] => (run.clone(), outer.pop()?, 1),
            [looped] => {
                let continues = |groups: &mut Axis| {
                    elementwise(job).all(|slot| groups.strides[slot] == run.size)
                };
                let groups = outer
                    .pop_if(continues)
                    .unwrap_or_else(|| Axis::new(1, run.strides.slots()));
                let mut cols = run.clone();
                cols.size *= groups.size;
                if !has_parameters_along(run) {
                    // These are planes, as in a batch norm, which have a kernel of their own.
                    if run.size >= SMALL_PLANE || groups.size == 1 {
                        return None;
                    }
                    by_group = true;
                    for slot in [WEIGHT, BIAS, PARAMETER, MEAN, VARIANCE] {
                        cols.strides[slot] = groups.strides[slot];
                    }
                } else if groups.size > 1 && !groups.continues(run) {
                    return None;
                }
                (looped.clone(), cols, run.size)
            }
            _ => return None,
        };
        let by_index = has_parameters_along(&looped);
        let has_one_set = !outer.iter().any(has_parameters_along)
            && !(by_index && (group_cols > 1 || has_parameters_along(&cols)));
        let sums_fit =
            !job.has(PARAMETER) || looped.strides[PARAMETER] + cols.strides[PARAMETER] == 1;
        (is_contiguous(job, &cols) && has_one_set && sums_fit).then_some(Self {
            outer,
            looped,
            cols,
            group_cols,
            by_group,
        })
    }

    fn is_aligned(&self, job: &Job, cols: usize) -> bool {
        let axes = || self.outer.iter().chain([&self.looped]);
        self.cols.size.is_multiple_of(cols)
            && elementwise(job).all(|slot| is_aligned(job, slot, axes(), cols))
    }

    /// The fewest columns that are whole groups and a multiple of `alignment`, a power of two.
    fn unit(&self, alignment: usize) -> usize {
        self.group_cols * (alignment >> self.group_cols.trailing_zeros()).max(1)
    }
}

impl Options {
    pub(super) fn launch_columns(&self, gpu: &mut Launcher) -> Result<bool> {
        let job = gpu.job;
        let Some(matrices) = Matrices::of(job) else {
            return Ok(false);
        };
        let Matrices { looped, cols, .. } = &matrices;
        let (access, pack) = match matrices.is_aligned(job, COLUMN_PACK) {
            true => (Access::Vectorized, COLUMN_PACK),
            false => (Access::Strided, 1),
        };
        let entry = if job.has(GRAD_OUT) {
            &GRADIENT
        } else {
            &FORWARD
        };
        let by_index = has_parameters_along(looped);
        let options = if by_index { WITH_ALL } else { WITH_NONE };
        let (variant, limits) = gpu.own_kernel(entry, access, options)?;
        let size = variant.dtype.size_in_bytes();
        let inputs = elementwise(job).filter(|&slot| slot != OUT).count();
        let step_bytes = inputs * (pack * size).max(4);

        // Blocks that share no sector are best, with a cache line of columns or more.
        let units = [matrices.unit(SECTOR_BYTES / size), matrices.unit(pack)];
        let is_small = |&unit: &usize| unit.min(cols.size) <= BLOCK_COLS;
        let Some(unit) = units.into_iter().find(is_small) else {
            return Ok(false);
        };
        let widest = COLUMN_GROUPS.min(WARP * pack).next_multiple_of(unit);
        let stacked: usize = matrices.outer.iter().map(|axis| axis.size).product();
        let split_of = |block_cols: usize| {
            let block_cols = block_cols.min(cols.size);
            let blocks = stacked * cols.size.div_ceil(block_cols);
            let bytes = looped.size * block_cols / pack * step_bytes;
            // A block's sums take long, so it holds more than usual, but leaves room for a second block.
            let block_bytes = [2 * gpu.tuning.held_bytes, limits.shared_bytes * 3 / 8];
            let split = Split::new(gpu, &limits, blocks, bytes, block_bytes);
            (block_cols, blocks, split)
        };
        // Half the columns are still worth having, if a cluster can then hold them.
        let half = (widest / 2).next_multiple_of(unit);
        let choices = [split_of(widest), split_of(half)];
        let (block_cols, mut blocks, split) =
            *choices.iter().find(|it| it.2.holds).unwrap_or(&choices[0]);
        if blocks > i32::MAX as usize || block_cols / matrices.group_cols > COLUMN_GROUPS {
            return Ok(false);
        }

        let across = block_cols / pack;
        let most = gpu.tuning.max_block.clamp(block_cols, limits.block_threads) / across;
        let mut split = split.at_least(gpu, &limits, looped.size.div_ceil(most * THREAD_VALUES));
        let len = looped.size.div_ceil(split.blocks);
        let usual_steps = thread_bytes(gpu, &limits, blocks * looped.size * across * step_bytes)
            .div_ceil(step_bytes);
        let most_steps = match by_index && split.blocks <= SMALL_CLUSTER {
            true => INDEX_STEPS[usize::from(pack > 1)],
            false => THREAD_VALUES,
        };
        let down = len.div_ceil(usual_steps.min(most_steps)).min(most);
        let threads = (down * across).max(block_cols).next_multiple_of(WARP);
        let down = threads / across;
        let steps = len.div_ceil(down);
        split.blocks = looped.size.div_ceil(down * steps);

        // Each thread's sums, and for each index of the loop its parameters and their gradients.
        let sums_by_index = by_index && job.has(PARAMETER);
        let pairs = threads * pack * inputs
            + (usize::from(by_index) + usize::from(sums_by_index)) * down * steps;
        let is_cluster = split.holds && split.blocks > 1;
        let reserved = (pairs * size_of::<[f32; 2]>()).next_multiple_of(16)
            + usize::from(is_cluster) * CLUSTER_BYTES;
        let shared_bytes = reserved + threads * steps * step_bytes;
        if shared_bytes > limits.shared_bytes {
            return Ok(false);
        }
        if sums_by_index {
            // A block takes several sets of columns, so that there are fewer partial gradients.
            let wave = limits.processors * (limits.shared_bytes / shared_bytes);
            let waves = blocks * split.blocks / (wave * gpu.tuning.iteration_waves.max(1));
            blocks = blocks.div_ceil(waves.clamp(1, gpu.tuning.max_iterations.max(1)));
        }
        set_rows(gpu, matrices.outer.clone(), cols)?;
        set_threads(gpu, across, down);
        gpu.geometry.shared_offset = reserved as u32 / 16;
        let options = Self {
            blocking: Blocking {
                steps: steps as u32,
                splits: split.blocks as u32,
                parameters: match matrices.by_group {
                    true => cols.size / matrices.group_cols,
                    false if by_index => looped.size,
                    false => cols.size,
                },
                by_group: matrices.by_group,
                paired: size == 2
                    && across.is_multiple_of(2)
                    && matrices.is_aligned(job, 2 * COLUMN_PACK),
                group_cols: matrices.group_cols as u32,
                group_reciprocal: (1usize << 24).div_ceil(matrices.group_cols) as u32,
                matrix_blocks: cols.size.div_ceil(block_cols) as u32,
                ..self.blocking(looped, cols)
            },
            ..*self
        };
        let grid = Grid {
            variant,
            blocks,
            split,
            threads,
            shared_bytes,
            partials: if by_index {
                blocks
            } else {
                stacked * split.blocks
            },
        };
        options.launch_grid(gpu, &grid).map(|()| true)
    }
}
