//! How rows are spread over a GPU: a pure function of their shape and the device's limits.

mod planner;

use super::tuning::Tuning;

pub const WARP: usize = 32;
/// The packs in a sector, which is the least that memory moves.
pub const SECTOR_PACKS: usize = 2;
/// The packs in a cache line. A warp's load takes a cycle for each line that it touches.
pub const LINE_PACKS: usize = 8;
pub const SECTOR_BYTES: usize = 32;
/// The second and third dims of a grid have 16 bits.
pub const MAX_SPLITS: usize = 65_535;
const MAX_PACK_COLS: usize = 8;

/// What a device offers to one kernel.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub processors: usize,
    /// The largest block, a multiple of a warp.
    pub block_threads: usize,
    /// The threads that a multiprocessor runs at once.
    pub resident_threads: usize,
    /// The shared memory that each of those may have to cache its part of a row.
    pub cache_bytes: usize,
    /// The most blocks in a cluster, or 1.
    pub cluster: usize,
    /// The multiprocessors that clusters of 1, 2, 4, 8 and 16 blocks can use. The rest of each GPC is too small.
    pub cluster_processors: [usize; 5],
    /// The shared memory of a multiprocessor, which only matters to clusters.
    pub shared_bytes: usize,
}

impl Limits {
    pub fn processors_for(&self, cluster: usize) -> usize {
        self.cluster_processors[cluster.next_power_of_two().ilog2().min(4) as usize]
    }
}

/// What one thread of a kernel takes at a time: a fragment of `packs` packs of `pack` columns.
#[derive(Clone, Copy, Debug)]
pub struct FragmentShape {
    pub pack: usize,
    pub packs: usize,
    /// What it takes in the shared-memory cache.
    pub cached_bytes: usize,
    /// The rows of a row pack, which count as one, or 1.
    pub rows: usize,
    /// A state fits in this many accumulators.
    pub state_values: usize,
}

impl FragmentShape {
    pub fn elements(&self) -> usize {
        self.pack * self.packs
    }

    /// The columns of one pack for each lane of a warp.
    pub fn chunk(&self) -> usize {
        self.pack * WARP
    }
}

/// All that the plan needs to know of a job.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    pub rows: usize,
    pub segments: usize,
    /// The columns of a segment, and those before it that its first pack may reach back to.
    pub cols: usize,
    /// The most of them that a window lets a row read.
    pub active_cols: usize,
    pub element_bytes: usize,
    /// Whether the variant is one for short rows.
    pub short: bool,
    /// Or one in which a thread takes a row.
    pub tiny: bool,
    /// Whether that variant may loop over rows, which must all be aligned alike.
    pub loops_over_rows: bool,
    /// Whether what is read of a segment may start within a pack.
    pub unaligned: bool,
    /// How often the rows go through a large mask. Otherwise 1.
    pub repeats: usize,
    /// For a column reduce, how many rows are adjacent in memory. Otherwise 1.
    pub inner_rows: usize,
    /// The rows are subrows, whose states a further launch must merge.
    pub subrows: bool,
    /// The kernel needs whole warps on a row.
    pub whole_warps: bool,
    /// The kernel has options that cost something for each element.
    pub has_options: bool,
    /// Each thread has much to do for its row, beside the elements.
    pub costly_setup: bool,
    pub folds: bool,
    pub stores: bool,
}

/// The threads of a block that share a row, and how such groups make a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowGroup {
    pub threads_per_row: usize,
    /// In a column reduce, the rows whose threads are interleaved. Otherwise 1.
    pub adjacent_rows: usize,
    pub block_threads: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    pub group: RowGroup,
    /// Of the grid-stride loop over rows.
    pub iterations: usize,
    pub col_splits: usize,
    pub split_cols: usize,
    pub segment_splits: usize,
    pub split_segments: usize,
    /// Whether the splits of a row merge in a cluster, rather than in a further launch.
    pub clustered: bool,
    /// The fragments that a thread takes of one segment, and how many of those it caches in shared memory.
    pub fragments: usize,
    pub cached_fragments: usize,
    /// Whether a thread prefetches each fragment one ahead.
    pub prefetches: bool,
    /// The shared memory that a block asks for even if it needs less, to limit occupancy.
    pub min_shared_bytes: usize,
}

impl Workload {
    /// The shared memory that the output of a short row takes.
    pub fn staged_bytes(&self) -> usize {
        usize::from(self.stores) * self.cols * self.element_bytes
    }
}

impl RowGroup {
    /// At least `threads_per_row` threads: a power of two within a warp, and otherwise whole warps.
    pub fn new(
        threads_per_row: usize,
        adjacent_rows: usize,
        limits: &Limits,
        tuning: &Tuning,
    ) -> Self {
        let (threads_per_row, block_threads) = match threads_per_row * adjacent_rows {
            ..=WARP => (
                threads_per_row.next_power_of_two(),
                tuning.shared_block.min(limits.block_threads),
            ),
            threads => {
                let threads = threads.next_multiple_of(WARP);
                (threads / adjacent_rows, threads)
            }
        };
        Self {
            threads_per_row,
            adjacent_rows,
            block_threads,
        }
    }

    /// The warps of a block that have a row's first thread.
    pub fn leading_warps(&self) -> usize {
        self.block_threads / (self.threads_per_row * self.adjacent_rows).max(WARP)
    }

    pub fn rows_per_block(&self) -> usize {
        let threads = self.threads_per_row * self.adjacent_rows;
        self.leading_warps() * (WARP / threads).max(1) * self.adjacent_rows
    }
}

impl Plan {
    /// The blocks that have different rows.
    pub fn blocks(&self, rows: usize) -> usize {
        let blocks = rows.div_ceil(self.group.rows_per_block() * self.iterations);
        // The rows of a block's iterations are then all aligned alike.
        blocks.next_multiple_of(if self.iterations > 1 {
            MAX_PACK_COLS
        } else {
            1
        })
    }

    /// The blocks that share a row.
    pub fn splits(&self) -> usize {
        self.col_splits * self.segment_splits
    }
}

#[cfg(test)]
mod tests;
