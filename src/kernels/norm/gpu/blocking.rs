//! What the norm's own CUDA kernels share: their view of a job, the split of a row among blocks, and
//! the launches that pass sums from one to the next.

use candle_core::{DType, Result};

use crate::gpu::Launcher;
use crate::gpu::entry::{Access, Body, Entry, F32, F64, Variant, WITH_NONE, entry};
use crate::gpu::params::{Geometry, Phases};
use crate::gpu::plan::{Limits, MAX_SPLITS, WARP};
use crate::job::fields::fields;
use crate::job::{Axis, Job, OUT, Rows, X};
use crate::kernels::norm::{BIAS, GRAD_BIAS, GRAD_OUT, MEAN, Options, PARAMETER, RESIDUAL, WEIGHT};

/// The slots that these kernels address.
const SLOTS: usize = RESIDUAL + 1;

pub static SUM_PARTIALS: Entry = Entry {
    instances: &[
        (F32, Access::Strided, WITH_NONE, 1, 1024),
        (F64, Access::Strided, WITH_NONE, 1, 1024),
    ],
    file: "norm/sum_partials",
    ..entry!("sum_partials", Body::CudaKernel)
};

fields! {
    /// What those kernels need beside the `Geometry`, whose `cols` are the contiguous dim.
    Blocking {
        /// The strides of each slot along the contiguous dim.
        col_strides: [usize; SLOTS],
        /// The dim that a thread loops over: its strides, its size, and the loop's iterations.
        loop_strides: [usize; SLOTS],
        len: usize,
        steps: u32,
        /// The blocks that share a row. In `rows_gradient`, those that share the looped dim.
        splits: u32,
        /// The elements of the weight, and how many consecutive rows have different ones.
        parameters: usize,
        sets: u32,
        /// In `planes`: the threads that take a chunk of a plane together, and a plane's chunks.
        chunk_threads_log2: u32,
        plane_chunks: u32,
        /// In `columns`: the adjacent columns that share their statistics, and the groups of them in a
        /// matrix and in a block.
        group_cols: u32,
        matrix_groups: usize,
        block_groups: u32,
        /// In `columns`: the width of a strip, and the strips across a matrix.
        block_cols: u32,
        matrix_strips: u32,
        /// In `columns`: the tiles down a strip, and how many of them a block takes in turn.
        strip_tiles: u32,
        block_tiles: u32,
        /// In `columns`: the reciprocals of `group_cols`, of the threads down a tile, and of `splits`.
        group_reciprocal: u32,
        down_reciprocal: u32,
        splits_reciprocal: u32,
        /// In `columns`: whether the parameters go with the groups, not the columns.
        by_group: bool,
        /// In `columns`: the elements of one aligned load, which is a pack, or two threads' packs of halves.
        alignment: u32,
        /// In `columns`: where each part of shared memory starts, in units of 16 bytes. The parameters come
        /// first, and the cache last.
        results_offset: u32,
        sums_offset: u32,
        messages_offset: u32,
        /// In `rows_gradient`: the rows that a thread has room for in shared memory.
        stages: u32,
        /// `1 / count`, as an accumulator and as the bits of an f64.
        share: f64,
        share_bits: u64,
    }
}

/// The tensors that have a value for each element.
pub fn elementwise(job: &Job) -> impl Iterator<Item = usize> + Clone {
    [X, OUT, GRAD_OUT].into_iter().filter(|&slot| job.has(slot))
}

pub fn is_contiguous(job: &Job, axis: &Axis) -> bool {
    elementwise(job).all(|slot| axis.strides[slot] == 1)
}

/// Whether a slot has the input's dtype, if it is bound.
pub fn is_like_x(job: &Job, slot: usize) -> bool {
    !job.has(slot) || job.dtype(slot) == job.dtype(X)
}

/// Whether steps along `axes` keep a slot aligned to `cols` elements, a power of two.
pub fn is_aligned<'a>(
    job: &Job,
    slot: usize,
    axes: impl IntoIterator<Item = &'a Axis>,
    cols: usize,
) -> bool {
    job.bindings[slot].is_none_or(|binding| {
        let strides = axes.into_iter().map(|axis| axis.strides[slot]);
        strides
            .fold(binding.offset, |bits, stride| bits | stride)
            .is_multiple_of(cols)
    })
}

pub fn has_parameters_along(axis: &Axis) -> bool {
    [WEIGHT, BIAS, PARAMETER]
        .iter()
        .any(|&slot| axis.strides[slot] != 0)
}

/// Makes these the dims of the next launches, ordered so that those with parameters along them are
/// innermost. It gives the number of rows that have different parameters, or `None` if their
/// gradients would have to be summed over one of those dims too.
pub fn set_rows(gpu: &mut Launcher, mut outer: Vec<Axis>, run: &Axis) -> Result<Option<u32>> {
    outer.sort_by_key(has_parameters_along);
    let kept = || outer.iter().filter(|axis| has_parameters_along(axis));
    let is_summed = gpu.job.has(PARAMETER) && kept().any(|axis| axis.strides[PARAMETER] == 0);
    let sets = i32::try_from(kept().map(|axis| axis.size).product::<usize>());
    let (Ok(sets), false) = (sets, is_summed) else {
        return Ok(None);
    };
    let rows = Rows {
        outer,
        segments: vec![],
        run: run.clone(),
    };
    gpu.geometry = Geometry::new(gpu.job, &rows)?;
    gpu.geometry.rows = rows.count() as u64;
    Ok(Some(sets as u32))
}

/// `2^24 / divisor`, rounded up. With it, a kernel divides small numbers by a multiplication and a shift.
pub fn reciprocal(divisor: usize) -> u32 {
    (1usize << 24).div_ceil(divisor) as u32
}

/// How many threads lie along a row, or in `columns` across them, and how many such groups a block has.
pub fn set_threads(gpu: &mut Launcher, threads: usize, groups: usize) {
    gpu.geometry.threads_per_row = threads as u32;
    gpu.geometry.threads_reciprocal = reciprocal(threads);
    gpu.geometry.rows_per_block = groups as u32;
}

/// The blocks that share a row.
#[derive(Clone, Copy)]
pub struct Split {
    pub blocks: usize,
    /// Whether they hold the row, as one block or as a cluster. Otherwise a further launch reads it again.
    pub holds: bool,
}

impl Split {
    /// For `rows` rows of `bytes` each. A block takes the `usual` bytes, or up to the `most` if that holds a row.
    pub fn new(
        gpu: &Launcher,
        limits: &Limits,
        rows: usize,
        bytes: usize,
        [usual, most]: [usize; 2],
    ) -> Self {
        let tuning = &gpu.tuning;
        let cluster = limits.cluster.min(tuning.cluster);
        let needed = bytes.div_ceil(usual.clamp(1, limits.shared_bytes / 2));
        let to_fill_the_gpu = (2 * limits.processors / rows).min(bytes / tuning.split_bytes.max(1));
        let blocks = needed.max(to_fill_the_gpu).max(1);
        // A few clusters with long rows would leave most of the GPU idle.
        let is_idle = needed > cluster && rows.saturating_mul(cluster) < limits.processors / 2;
        let fits = bytes.div_ceil(cluster) <= tuning.max_held_bytes.min(most);
        let holds = fits && !gpu.job.has(MEAN) && (!is_idle || tuning.forced.held);
        Self {
            blocks: match holds {
                // Only clusters of a power of two fill the multiprocessors evenly.
                true => blocks.next_power_of_two().min(cluster),
                false => blocks,
            },
            holds,
        }
    }

    /// The same with at least this many blocks.
    pub fn at_least(self, gpu: &Launcher, limits: &Limits, blocks: usize) -> Self {
        Self {
            blocks: self.blocks.max(blocks),
            holds: self.holds && blocks <= limits.cluster.min(gpu.tuning.cluster),
        }
    }
}

/// A grid of `planes` or `columns`.
pub struct Grid {
    pub variant: Variant,
    pub blocks: usize,
    pub split: Split,
    pub threads: usize,
    pub shared_bytes: usize,
    /// The partial gradients that it writes for each parameter.
    pub partials: usize,
}

/// The bytes that a thread caches of `total`: fewer than usual if the GPU would be short of threads.
pub fn thread_bytes(gpu: &Launcher, limits: &Limits, total: usize) -> usize {
    let threads = limits.processors * limits.block_threads;
    (total / threads).min(gpu.tuning.costly_thread_bytes).max(1)
}

impl Options {
    pub(super) fn blocking(&self, looped: &Axis, cols: &Axis) -> Blocking {
        let share = 1. / self.count as f64;
        Blocking {
            col_strides: std::array::from_fn(|slot| cols.strides[slot]),
            loop_strides: std::array::from_fn(|slot| looped.strides[slot]),
            len: looped.size,
            share,
            share_bits: share.to_bits(),
            ..Blocking::default()
        }
    }

    /// One launch if the blocks hold their rows. Otherwise each fold is a launch of its own too.
    pub(super) fn launch_grid(&self, gpu: &mut Launcher, grid: &Grid) -> Result<()> {
        let (job, Split { blocks, holds }) = (gpu.job, grid.split);
        let is_gradient = job.has(GRAD_OUT);
        // The slope of an activation depends on the statistics, so it takes a second fold.
        let folds =
            usize::from(!job.has(MEAN)) * (1 + usize::from(is_gradient && self.is_activated()));
        let shared_bytes = grid.shared_bytes;
        let layers = blocks.div_ceil(MAX_SPLITS);
        let shape = [grid.blocks, blocks.div_ceil(layers), layers];
        let mut phases = Phases::default();
        for _ in (0..folds).filter(|_| !holds) {
            let values = if is_gradient { 4 } else { 2 } * self.rows;
            gpu.bind_partials(blocks, 2 * values)?;
            gpu.geometry.phases = Phases {
                fold: true,
                save: true,
                ..phases
            };
            gpu.queue(&grid.variant, self, shape, grid.threads, shared_bytes)?;
            gpu.pass_on_partials();
            gpu.bind_partials(1, 2 * values)?;
            self.sum_partials(gpu, DType::F64, blocks, values)?;
            gpu.pass_on_partials();
            phases.gather = true;
        }
        (phases.fold, phases.cluster) = (holds, holds && blocks > 1);
        gpu.geometry.phases = phases;
        self.with_parameter_gradients(gpu, grid.partials, |gpu| {
            gpu.queue(&grid.variant, self, shape, grid.threads, shared_bytes)
        })
    }

    /// `launch` writes that many partial gradients for each parameter, if any is wanted.
    pub(super) fn with_parameter_gradients(
        &self,
        gpu: &mut Launcher,
        partials: usize,
        launch: impl FnOnce(&mut Launcher) -> Result<()>,
    ) -> Result<()> {
        if !gpu.job.has(PARAMETER) {
            return launch(gpu);
        }
        let values = (1 + usize::from(gpu.job.has(GRAD_BIAS))) * self.blocking.parameters;
        gpu.bind_partials(partials, values)?;
        launch(gpu)?;
        gpu.pass_on_partials();
        self.sum_partials(gpu, DType::F32, partials, values)
    }

    /// Sums the columns of a `[count, values]` matrix.
    fn sum_partials(
        &self,
        gpu: &mut Launcher,
        dtype: DType,
        count: usize,
        values: usize,
    ) -> Result<()> {
        let (variant, limits) = gpu.function(&SUM_PARTIALS, dtype)?;
        // From a sector to a cache line of columns for each block, as it takes to fill the GPU.
        let cols = (values / limits.processors)
            .next_power_of_two()
            .clamp(8, WARP);
        // A thread has up to eight loads in flight.
        let threads =
            (count.div_ceil(8).next_power_of_two() * cols).clamp(WARP, limits.block_threads);
        let earlier = std::mem::take(&mut gpu.geometry);
        gpu.geometry.rows = values as u64;
        gpu.geometry.cols = count;
        gpu.geometry.adjacent_rows_log2 = cols.ilog2();
        gpu.queue(&variant, self, [values.div_ceil(cols), 1, 1], threads, 0)?;
        gpu.geometry = earlier;
        Ok(())
    }
}
