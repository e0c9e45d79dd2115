//! Picks a strategy, and its numbers.

use super::{
    FragmentShape, LINE_PACKS, Limits, MAX_SPLITS, Plan, RowGroup, SECTOR_BYTES, SECTOR_PACKS,
    WARP, Workload,
};
use crate::gpu::tuning::Tuning;

const LINE_BYTES: usize = 128;
/// A kernel counts the columns of its split in 32 bits.
pub const MAX_SPLIT_COLS: usize = 1 << 30;

struct Planner<'a> {
    work: &'a Workload,
    fragment: &'a FragmentShape,
    limits: &'a Limits,
    tuning: &'a Tuning,
    adjacent_rows: usize,
    /// The fragments of one segment.
    fragments: usize,
}

impl Plan {
    pub fn new(
        work: &Workload,
        fragment: &FragmentShape,
        limits: &Limits,
        tuning: &Tuning,
    ) -> Self {
        let adjacent_rows = work.adjacent_rows(tuning);
        let planner = Planner {
            work,
            fragment,
            limits,
            tuning,
            adjacent_rows,
            fragments: work.active_cols.div_ceil(fragment.elements()).max(1),
        };
        if work.short || work.tiny {
            return planner.short();
        }
        let mut plan = planner.in_one_launch().unwrap_or_else(|| planner.split());
        // Without a cache or options, or with all blocks starting at once, enough loads are in flight
        // already.
        let idles = (plan.cached_fragments > 0 || work.has_options) && !planner.has_few_waves();
        plan.prefetches = plan.fragments > 1 && idles;
        plan.min_shared_bytes = planner.min_shared_bytes(&plan);
        plan
    }
}

impl Workload {
    fn adjacent_rows(&self, tuning: &Tuning) -> usize {
        // Unaligned blocks share sectors with their neighbours, and more so the fewer rows they have.
        let aligned = (self.inner_rows * self.element_bytes).is_multiple_of(SECTOR_BYTES);
        let long = self.stores && aligned && self.cols >= tuning.long_column_reduce;
        let most = (LINE_BYTES >> usize::from(long)) / self.element_bytes;
        self.inner_rows
            .min(if tuning.forced.strided { 1 } else { WARP })
            .min(most)
            .next_power_of_two()
    }
}

impl Planner<'_> {
    /// As few threads as hold a short row, since each pays for the row's set-up again.
    fn short(&self) -> Plan {
        let (work, tuning) = (self.work, self.tuning);
        let packs = work.active_cols.div_ceil(self.fragment.pack);
        let threads_per_row = match work.tiny {
            true => 1,
            false => packs
                .div_ceil(self.fragment.packs)
                .max(SECTOR_PACKS.min(1 + packs / LINE_PACKS))
                .max(work.staged_bytes().div_ceil(self.limits.cache_bytes)),
        };
        let waves = work.rows.saturating_mul(threads_per_row) / self.full_wave();
        let iterations = match (work.loops_over_rows, work.tiny) {
            (true, _) => tuning.short_iterations,
            (_, true) => (tuning.tiny_bytes << usize::from(work.costly_setup))
                .div_ceil(self.bytes().max(1))
                .min(tuning.short_iterations),
            _ => 1,
        };
        Plan {
            iterations: iterations.min(waves / tuning.iteration_waves.max(1)).max(1),
            // The rows of a warp share out the lanes that are left over.
            group: RowGroup {
                threads_per_row: WARP / (WARP / threads_per_row).max(1),
                adjacent_rows: 1,
                block_threads: tuning.shared_block.min(self.limits.block_threads),
            },
            col_splits: 1,
            split_cols: work.cols,
            segment_splits: 1,
            split_segments: 1,
            clustered: false,
            fragments: 1,
            cached_fragments: 0,
            prefetches: false,
            min_shared_bytes: 0,
        }
    }

    /// A row goes to part of a warp, a block or a cluster, unless that leaves the GPU idle for long.
    fn in_one_launch(&self) -> Option<Plan> {
        let (work, tuning) = (self.work, self.tuning);
        if !work.folds || work.subrows {
            return None;
        }
        // Splits of segments merge faster in a second launch, which allows more of them.
        let cluster = match work.segments {
            1 => self.limits.cluster.min(tuning.cluster),
            _ => 1,
        };
        let is_cached = work.stores && work.segments == 1;
        let room = if tuning.forced.uncached {
            0
        } else {
            self.limits.cache_bytes
        };
        let cached = usize::from(is_cached) * room / self.fragment.cached_bytes;
        let (threads_per_row, col_splits) = match is_cached {
            true => self.cached_split(1 + cached, cluster),
            false => (self.streaming_threads_per_row(), 1),
        };
        let mut plan = self.spread(threads_per_row, col_splits, cluster);

        let is_too_long =
            plan.fragments > tuning.serial_fragments || plan.split_cols > MAX_SPLIT_COLS;
        if is_too_long || self.is_faster_split(&plan) {
            return None;
        }
        plan.cached_fragments = cached.min(plan.fragments - 1);
        plan.clustered = plan.splits() > 1;
        if plan.clustered {
            // A block of a cluster sends one state, so its warps cannot take different rows.
            let threads = (plan.group.threads_per_row * self.adjacent_rows).max(WARP);
            (plan.group.threads_per_row, plan.group.block_threads) =
                (threads / self.adjacent_rows, threads);
        }
        Some(plan)
    }

    fn is_faster_split(&self, plan: &Plan) -> bool {
        let (work, tuning) = (self.work, self.tuning);
        let threads = work
            .rows
            .saturating_mul(plan.group.threads_per_row * plan.splits());
        let fragments = plan.fragments.saturating_mul(plan.split_segments);
        // A strided fragment takes about twice as long.
        let max_fragments =
            tuning.one_launch_fragments / if self.fragment.pack == 1 { 2 } else { 1 };
        // With nothing to store, a cluster only saves a launch, and in a column reduce it merges slowly.
        let max_splits = if self.adjacent_rows > 1 {
            1
        } else {
            tuning.read_only_cluster
        };
        match !work.stores && plan.splits() > max_splits {
            true => fragments > max_fragments / 2,
            false => fragments > max_fragments && threads < self.full_wave() / 2,
        }
    }

    /// At least these threads and splits, and more of both where the GPU has room for them.
    fn spread(&self, threads_per_row: usize, col_splits: usize, cluster: usize) -> Plan {
        let tuning = self.tuning;
        let fragments = [tuning.read_only_split_fragments, tuning.split_fragments]
            [usize::from(self.work.stores)];
        let wanted = self.wanted_splits(threads_per_row, fragments, tuning.cluster_waves);
        let mut col_splits = col_splits.max(self.useful_splits(wanted));
        // Only clusters of a power of two fill the multiprocessors evenly, which matters over few waves.
        if self.has_few_waves() {
            col_splits = col_splits.next_power_of_two();
        }
        // If the GPU has a thread for every fragment, a loop over them gains nothing.
        let threads_per_row = match self.all_fragments() <= self.full_wave() {
            true => threads_per_row.max(self.row_threads_in(tuning.max_block)),
            false => threads_per_row,
        };
        self.cut(threads_per_row, col_splits.min(cluster), 1)
    }

    /// The threads and splits that cache a row, or as much of it as a cluster can. `depth` is the
    /// fragments that a thread can keep.
    fn cached_split(&self, depth: usize, cluster: usize) -> (usize, usize) {
        let (work, tuning) = (self.work, self.tuning);
        let share = self.limits.resident_threads / tuning.options_blocks.max(1) / WARP * WARP;
        let usual = self.row_threads_in(match work.has_options {
            true => share.max(tuning.cached_block),
            false => tuning.cached_block,
        });
        // One fragment a thread stays in registers, which is best if it leaves few lanes idle.
        let fills_warps = self.fragments * 8 >= self.fragments.next_multiple_of(WARP) * 7;
        if self.fragments <= usual && fills_warps && !work.costly_setup {
            return (self.fragments, 1);
        }
        let share = match work.costly_setup {
            false => tuning.thread_bytes,
            // Single elements take more instructions for their bytes, and so pay for it sooner.
            true if self.fragment.pack * self.fragment.rows == 1 => tuning.costly_thread_bytes / 2,
            true => tuning.costly_thread_bytes,
        };
        let threads = match (self.bytes() / share).max(1) {
            few @ ..WARP => 1 << few.ilog2(),
            many => many / WARP * WARP,
        };
        // A block half as large again is still faster than a cluster.
        let mut col_splits = match self.fragments
            <= (usual * 3 / 2).min(self.row_threads_in(tuning.max_block)) * depth
        {
            true => 1,
            false => self.fragments.div_ceil(usual * depth).min(cluster),
        };
        let needed = self.fragments.div_ceil(col_splits * depth);
        let mut threads_per_row =
            needed.max((threads / self.adjacent_rows / col_splits).min(usual));
        if col_splits > 1 && threads_per_row > usual {
            // A block that has to grow takes its whole share of a multiprocessor, so that the cluster is smaller.
            let resident = self.limits.resident_threads;
            let blocks = resident / (threads_per_row * self.adjacent_rows).next_multiple_of(WARP);
            threads_per_row = self.row_threads_in(resident / blocks.max(1) / WARP * WARP);
            col_splits = 1;
        }
        let threads_per_row = threads_per_row.min(self.row_threads_in(tuning.max_block));
        let col_splits = self
            .fragments
            .div_ceil(threads_per_row * depth)
            .max(col_splits);
        // The fewest threads that need no more iterations, so that the last is not nearly empty.
        let iterations = self.fragments.div_ceil(col_splits * threads_per_row);
        (self.fragments.div_ceil(col_splits * iterations), col_splits)
    }

    fn streaming_fragments(&self) -> usize {
        match self.fragment.pack {
            1 => self.tuning.strided_streaming_fragments,
            _ => self.tuning.streaming_fragments,
        }
    }

    /// A power of two, or an even share of a multiprocessor, so that blocks fill one.
    fn streaming_threads_per_row(&self) -> usize {
        let tuning = self.tuning;
        let depth = self.all_fragments() / (self.full_wave() * tuning.min_waves);
        let depth = depth.min(self.streaming_fragments()) / self.work.segments;
        let block = [tuning.streaming_block, tuning.options_streaming_block]
            [usize::from(self.work.has_options)];
        let resident = self.limits.resident_threads;
        let share = resident / resident.div_ceil(block) / WARP * WARP;
        let most = self.row_threads_in(share.max(block.min(WARP)));
        // Over few iterations, an odd count would leave too many threads idle in the last.
        let even = if self.fragments < 4 * most {
            1 << most.ilog2()
        } else {
            most
        };
        match depth {
            ..=1 => self.fragments.min(most),
            // A second thread would be in another warp, and so need a barrier.
            _ if self.adjacent_rows > 1 && self.fragments <= depth => 1,
            _ => even.min(1 << (self.fragments.div_ceil(depth) + 1).ilog2()),
        }
    }

    /// Any number of blocks to a row, whose partial states a second launch merges.
    fn split(&self) -> Plan {
        let threads_per_row = self.streaming_threads_per_row();
        let waves = self.tuning.split_waves;
        let wanted = self.wanted_splits(threads_per_row, self.tuning.split_fragments, waves);
        // A second wave that is nearly empty would take as long as the first.
        let block = (threads_per_row * self.adjacent_rows).next_multiple_of(WARP);
        let wave = self.limits.processors * (self.limits.resident_threads / block * block);
        let in_one_wave = wave / self.work.rows.saturating_mul(threads_per_row);
        let wanted = match in_one_wave {
            splits if 2 * wanted < 3 * splits => wanted.min(splits),
            _ => wanted,
        }
        .min(MAX_SPLITS);
        let segment_splits = wanted.min(self.work.segments);
        let col_splits = self.useful_splits(wanted.div_ceil(segment_splits));
        self.cut(
            threads_per_row,
            col_splits.max(self.work.cols.div_ceil(MAX_SPLIT_COLS)),
            segment_splits,
        )
    }

    /// Even splits, each with no more threads than it has fragments.
    fn cut(&self, threads_per_row: usize, col_splits: usize, segment_splits: usize) -> Plan {
        let (work, fragment) = (self.work, self.fragment);
        let cols = work.cols.max(1);
        let split_cols = cols.div_ceil(col_splits).next_multiple_of(fragment.chunk());
        let split_segments = work.segments.div_ceil(segment_splits);

        let fragments = split_cols.min(cols).div_ceil(fragment.elements());
        let usual = [SECTOR_PACKS, self.tuning.store_threads][usize::from(work.stores)];
        let least = match (work.whole_warps, self.adjacent_rows) {
            (true, _) => WARP,
            (_, 1) => usual.min(cols.div_ceil(fragment.pack * self.tuning.thread_packs)),
            _ => 1,
        };
        // A thread can mask only one partial pack, and an unaligned row has two.
        let least = least.max(1 + usize::from(work.unaligned && cols > fragment.pack));
        let threads_per_row = threads_per_row.min(fragments).max(least);
        let group = RowGroup::new(
            threads_per_row,
            self.adjacent_rows,
            self.limits,
            self.tuning,
        );
        Plan {
            group,
            iterations: 1,
            col_splits: cols.div_ceil(split_cols),
            split_cols,
            segment_splits: work.segments.div_ceil(split_segments),
            split_segments,
            clustered: false,
            fragments: fragments.div_ceil(group.threads_per_row),
            cached_fragments: 0,
            prefetches: false,
            min_shared_bytes: 0,
        }
    }

    /// When all clusters fit at once, they start wherever the previous kernel ends first. The
    /// multiprocessors that get the most then finish last, so occupancy is limited to an even share.
    fn min_shared_bytes(&self, plan: &Plan) -> usize {
        let limits = self.limits;
        let blocks = plan.blocks(self.work.rows).saturating_mul(plan.splits());
        let share = blocks.div_ceil(limits.processors_for(limits.cluster));
        let fit = limits.resident_threads / plan.group.block_threads;
        match plan.clustered && self.work.stores && (2..fit).contains(&share) {
            true => limits.shared_bytes / (share + 1),
            false => 0,
        }
    }

    fn row_threads_in(&self, threads: usize) -> usize {
        // The first dim of a grid has 31 bits, so more rows than that must share blocks.
        let most = match self.work.rows > i32::MAX as usize {
            true => WARP,
            false => self.limits.block_threads,
        };
        (threads.min(most) / self.adjacent_rows).max(1)
    }

    fn full_wave(&self) -> usize {
        self.limits.processors * self.limits.resident_threads
    }

    fn has_few_waves(&self) -> bool {
        self.all_fragments() <= self.full_wave() * self.tuning.min_waves
    }

    fn all_fragments(&self) -> usize {
        let segments = self.work.rows.saturating_mul(self.work.segments);
        segments.saturating_mul(self.fragments)
    }

    /// Of one segment of each of the adjacent rows.
    fn bytes(&self) -> usize {
        let column = self.work.element_bytes * self.adjacent_rows;
        self.work.active_cols.saturating_mul(column)
    }

    /// The splits of each row that would keep the whole GPU busy.
    fn wanted_splits(&self, threads_per_row: usize, split_fragments: usize, waves: usize) -> usize {
        let wave = self.full_wave();
        let fragments = match self.work.segments {
            1 => self.streaming_fragments().max(split_fragments),
            _ => self.streaming_fragments(),
        };
        let threads = self.all_fragments() / fragments;
        let threads = threads.clamp(wave, wave * waves);
        (threads / self.work.rows.saturating_mul(threads_per_row)).max(1)
    }

    fn useful_splits(&self, wanted: usize) -> usize {
        let full_blocks = self.fragments * self.adjacent_rows / self.tuning.streaming_block;
        let worthwhile = full_blocks.max(self.bytes() / self.tuning.split_bytes);
        wanted.min(worthwhile).max(1)
    }
}
