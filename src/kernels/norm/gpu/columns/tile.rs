//! How matrices are cut into strips of columns and those into tiles, and how a block's threads lie in one.

use super::super::blocking::{Split, elementwise, thread_bytes};
use super::matrices::Matrices;
use crate::gpu::Launcher;
use crate::gpu::entry::Variant;
use crate::gpu::plan::{Limits, SECTOR_BYTES, WARP};
use crate::job::{OUT, X};
use crate::kernels::norm::{COLUMN_PACK, GRAD_OUT, WITH_INDEX};

/// A thread adds up at most this many values one after another, which bounds the rounding error.
const THREAD_VALUES: usize = 64;
/// The usual columns of a strip, and the most, since a block has a thread for each.
const STRIP_COLS: usize = 64;
const MOST_COLS: usize = 256;

/// Where parameters go with the index, a thread has none to set up. It is then faster with at most this many
/// iterations, or the second number if its packs are whole.
const INDEX_STEPS: [usize; 2] = [24, 16];
/// The blocks of a larger cluster are large too, and more threads would leave room for fewer of them.
const SMALL_CLUSTER: usize = 4;

/// A kernel, and the elements of each of its loads.
#[derive(Clone, Copy)]
pub struct Loads {
    pub variant: Variant,
    pub limits: Limits,
    pub alignment: usize,
}

impl Loads {
    fn pack(&self) -> usize {
        self.alignment.min(COLUMN_PACK)
    }

    pub fn bytes(&self) -> usize {
        self.alignment * self.variant.dtype.size_in_bytes()
    }

    /// What a thread holds of one row of its tile.
    fn step_bytes(&self, gpu: &Launcher) -> usize {
        let inputs = elementwise(gpu.job).filter(|&slot| slot != OUT).count();
        inputs * (self.pack() * self.variant.dtype.size_in_bytes()).max(4)
    }
}

#[derive(Clone, Copy)]
pub struct Strips {
    /// Of all the matrices.
    pub count: usize,
    /// The width of each, and the threads across it.
    pub cols: usize,
    pub across: usize,
    /// The tiles down each.
    pub split: Split,
}

impl Strips {
    fn new(gpu: &Launcher, matrices: &Matrices, loads: &Loads) -> Option<Self> {
        let (width, alignment) = (matrices.cols.size, loads.alignment);
        let sector = SECTOR_BYTES / loads.variant.dtype.size_in_bytes();
        let row_alignment = matrices.row_alignment(gpu.job, sector);
        // Strips that share no sector are best.
        let units = [row_alignment, alignment.min(row_alignment)].map(|it| matrices.unit(it));
        let unit = *units.iter().find(|&&unit| unit.min(width) <= MOST_COLS)?;
        let at_most = |most: usize| {
            let even = width.div_ceil(width.div_ceil(most.next_multiple_of(unit)));
            let cols = even.next_multiple_of(unit).min(width);
            // The loads of a row may start this far before a strip's first column.
            let starts = row_alignment | alignment | if cols < width { cols } else { 0 };
            let before = alignment - (1 << starts.trailing_zeros());
            let across = (before + cols).next_multiple_of(alignment) / loads.pack();
            let count = matrices.count() * width.div_ceil(cols);
            let bytes = matrices.looped.size * across * loads.step_bytes(gpu);
            // A block's sums take long, so it holds more than usual, but leaves room for a second block.
            let block_bytes = [2 * gpu.tuning.held_bytes, loads.limits.shared_bytes * 3 / 8];
            let split = Split::new(gpu, &loads.limits, count, bytes, block_bytes);
            Self {
                count,
                cols,
                across,
                split,
            }
        };
        // A store to part of a sector is slow, and wider strips have fewer. A gradient has no room for those.
        let is_wide = row_alignment < sector && !gpu.job.has(GRAD_OUT);
        let widest = (STRIP_COLS << usize::from(is_wide)).min(WARP * loads.pack());
        // A narrower strip that a cluster holds is faster than a second read, unless its rows' parameters
        // would outweigh them.
        let narrowest = STRIP_COLS / if matrices.by_index() { 2 } else { 4 };
        let widths = [widest, widest / 2, narrowest.min(widest / 2)];
        let held = widths.into_iter().map(at_most).find(|it| it.split.holds);
        let strips = held.unwrap_or_else(|| at_most(widest));
        let is_mostly_edges = 2 * strips.across * loads.pack() > 3 * strips.cols;
        (strips.count <= i32::MAX as usize && !is_mostly_edges).then_some(strips)
    }
}

pub struct Tile {
    pub loads: Loads,
    pub strips: Strips,
    /// A block's threads, how many of them lie down the tile, and their iterations.
    pub threads: usize,
    pub down: usize,
    pub steps: usize,
    pub cached_bytes: usize,
}

impl Tile {
    /// It is `None` if these loads do not suit the matrices.
    pub fn new(gpu: &Launcher, matrices: &Matrices, loads: Loads) -> Option<Self> {
        let Loads {
            variant,
            limits,
            alignment,
        } = loads;
        let strips = Strips::new(gpu, matrices, &loads)?;
        let (looped, across, step_bytes) = (&matrices.looped, strips.across, loads.step_bytes(gpu));

        // A thread keeps its columns, so it only takes rows that are a whole number of loads apart.
        let period = alignment >> (looped.strides[X] | alignment).trailing_zeros();
        let down_in = |threads: usize| threads / across / period * period;
        let fewest = strips.cols.max(across * period);
        if fewest > limits.block_threads {
            return None;
        }
        let most = down_in(gpu.tuning.max_block.clamp(fewest, limits.block_threads));
        let mut split =
            strips
                .split
                .at_least(gpu, &limits, looped.size.div_ceil(most * THREAD_VALUES));

        let bytes = strips.count * looped.size * across * step_bytes;
        let usual_steps = thread_bytes(gpu, &limits, bytes).div_ceil(step_bytes);
        let most_steps = match matrices.by_index() && split.blocks <= SMALL_CLUSTER {
            true => INDEX_STEPS[usize::from(alignment > 1 && variant.options == WITH_INDEX)],
            false => THREAD_VALUES,
        };
        let len = looped.size.div_ceil(split.blocks);
        let wanted = len.div_ceil(usual_steps.min(most_steps)).min(most);
        let threads = (wanted.next_multiple_of(period) * across)
            .max(strips.cols)
            .next_multiple_of(WARP);
        let down = down_in(threads);
        let steps = len.div_ceil(down);
        split.blocks = looped.size.div_ceil(down * steps);

        // The kernel has 32 bits for the bytes between a thread's rows.
        let row_bytes = |slot| down * looped.strides[slot] * variant.dtype.size_in_bytes();
        let fits = elementwise(gpu.job).all(|slot| u32::try_from(row_bytes(slot)).is_ok());
        fits.then_some(Self {
            loads,
            strips: Strips { split, ..strips },
            threads,
            down,
            steps,
            cached_bytes: threads * steps * step_bytes,
        })
    }
}
