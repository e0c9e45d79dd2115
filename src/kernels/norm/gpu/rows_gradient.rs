//! The launch of `cuda/ops/norm/rows_gradient.cuh`, for contiguous rows.

use candle_core::Result;

use super::blocking::{
    Blocking, Grid, Split, has_parameters_along, is_like_x, set_rows, set_threads,
};
use crate::gpu::Launcher;
use crate::gpu::entry::{
    Access, Body, Entry, F32, F32_AND_HALVES, HALVES, Variant, WITH_ALL, WITH_NONE, entry,
};
use crate::gpu::plan::{LINE_PACKS, Limits, MAX_SPLITS, WARP};
use crate::job::Axis;
use crate::kernels::norm::{GRAD_OUT, Options, PARAMETER, WITH_TWO_PASSES};

/// `WITH_ALL` has an activation and an upstream gradient of another dtype, but only one pass.
pub static GRADIENT: Entry = Entry {
    instances: &[
        (F32_AND_HALVES, Access::Vectorized, WITH_NONE, 4, 512),
        (F32_AND_HALVES, Access::Vectorized, WITH_TWO_PASSES, 4, 512),
        (F32, Access::Vectorized, WITH_ALL, 4, 512),
        (HALVES, Access::Vectorized, WITH_ALL, 2, 512),
    ],
    file: "norm/rows_gradient",
    ..entry!("norm_rows_gradient", Body::CudaKernel)
};

/// A thread sums the parameters' gradients over at most this many rows, which bounds the rounding error.
const THREAD_ROWS: usize = 256;
/// A block's set-up and its partial gradients take about as long as this many rows.
const SETUP_ROWS: usize = 4;
/// With fewer rows in a line, most of a block would be idle, and its partial gradients large beside the input.
const LINE_ROWS: usize = 16;

impl Options {
    pub(super) fn launch_rows_gradient(&self, gpu: &mut Launcher) -> Result<bool> {
        let (job, run) = (gpu.job, &gpu.job.rows.run);
        // Threads loop along the longest dim whose rows share their parameters.
        let mut outer = job.rows.outer.clone();
        let shared = (0..outer.len()).filter(|&dim| !has_parameters_along(&outer[dim]));
        let longest = shared.max_by_key(|&dim| outer[dim].size);
        let looped = longest.map_or_else(
            || Axis::new(1, run.strides.slots()),
            |dim| outer.remove(dim),
        );
        let lines = self.rows / looped.size;

        let is_rare =
            self.is_activated() || !is_like_x(job, GRAD_OUT) || gpu.tuning.forced.all_options;
        let choices: &[_] = match is_rare {
            true => &[WITH_ALL],
            false => &[WITH_NONE, WITH_TWO_PASSES],
        };
        let mut chosen = None;
        for &options in choices {
            let (variant, limits) = gpu.own_kernel(&GRADIENT, Access::Vectorized, options)?;
            if let Some(plan) = Loop::new(gpu, &variant, &limits, [lines, looped.size]) {
                chosen = Some((variant, plan));
                break;
            }
        }
        let Some((variant, plan)) = chosen else {
            return Ok(false);
        };
        let Some(sets) = set_rows(gpu, outer, run)? else {
            return Ok(false);
        };

        set_threads(gpu, plan.threads_per_row, plan.groups);
        gpu.geometry.split_cols = plan.split_cols;
        let options = Self {
            blocking: Blocking {
                steps: plan.steps as u32,
                splits: plan.parts as u32,
                parameters: sets as usize * run.size,
                sets,
                stages: plan.stages as u32,
                ..self.blocking(&looped, run)
            },
            ..*self
        };
        let grid = Grid {
            variant,
            blocks: plan.parts * lines,
            split: Split {
                blocks: plan.splits,
                holds: variant.options != WITH_TWO_PASSES,
            },
            threads: plan.groups * plan.threads_per_row,
            shared_bytes: plan.shared_bytes,
            partials: lines / sets as usize * plan.parts,
        };
        options.launch_grid(gpu, &grid).map(|()| true)
    }
}

struct Loop {
    /// The blocks that share a row, and the columns of each.
    splits: usize,
    split_cols: usize,
    threads_per_row: usize,
    /// The rows that a block takes at once.
    groups: usize,
    /// The blocks that share a line, and their iterations.
    parts: usize,
    steps: usize,
    stages: usize,
    shared_bytes: usize,
}

impl Loop {
    /// For `lines` of `len` rows each. It is `None` if the variant cannot take them.
    fn new(
        gpu: &Launcher,
        variant: &Variant,
        limits: &Limits,
        [lines, len]: [usize; 2],
    ) -> Option<Self> {
        let (job, tuning, fragment) = (gpu.job, &gpu.tuning, variant.fragment);
        let (sums, cols) = (job.has(PARAMETER), job.rows.run.size);
        let weight_bytes = fragment.elements() * size_of::<f32>();
        let stage_bytes = match variant.options {
            WITH_ALL => fragment.cached_bytes + weight_bytes,
            _ => 2 * fragment.cached_bytes,
        };

        // Packs are aligned to the output, so an unaligned row starts within one.
        let period = if cols.is_multiple_of(fragment.pack) {
            1
        } else {
            fragment.pack
        };
        let packs = (cols + period - 1).div_ceil(fragment.pack);
        let room = limits.shared_bytes / (weight_bytes + 2 * stage_bytes) / WARP * WARP;
        let block = tuning.max_block.clamp(WARP, limits.block_threads).min(room);
        let is_held = variant.options != WITH_TWO_PASSES;
        let fragments = packs.div_ceil(fragment.packs);
        let (fewest, most) = match is_held {
            true => (
                fragments.div_ceil(block).next_power_of_two(),
                limits.cluster.min(tuning.cluster),
            ),
            false => (
                fragments
                    .div_ceil(tuning.cluster_block.clamp(WARP, block))
                    .max(2),
                MAX_SPLITS,
            ),
        };
        if fewest > most || len < LINE_ROWS && lines > limits.processors {
            return None;
        }
        // A cluster waits for the warps that have the ends of an unaligned row. Halves have no time for that,
        // unless a second block runs meanwhile.
        let has_halves = variant.dtype.size_in_bytes() == 2;
        let is_halved = is_held && has_halves && period > 1 && (2..=most / 2).contains(&fewest);
        let splits = fewest << usize::from(is_halved);
        let split_packs = packs.div_ceil(splits);
        // On an idle GPU, more threads with fewer packs each end sooner. And since the copies bypass L1, a
        // row should have threads for a whole cache line.
        let spare = (limits.processors * tuning.spread_threads / (lines * len))
            .max(LINE_PACKS.min(split_packs / 2));
        let threads_per_row = match split_packs
            .div_ceil(fragment.packs)
            .max(spare.min(split_packs))
            .min(block)
        {
            // A thread can mask only one partial pack, and an unaligned row has two.
            few @ ..WARP if splits == 1 => few.next_power_of_two().max(split_packs.min(2)),
            many => many.next_multiple_of(WARP),
        };
        let usual = match sums {
            _ if splits > 1 => threads_per_row,
            // Large blocks write fewer partial gradients.
            true => block,
            false if threads_per_row > WARP => threads_per_row,
            false => tuning.shared_block.min(block),
        };
        let groups =
            (usual / threads_per_row).clamp(1, (lines * len).div_ceil(limits.processors).min(len));
        let threads = (groups * threads_per_row).next_multiple_of(WARP);
        let groups = threads / threads_per_row;

        let resident = (limits.resident_threads / threads).max(1);
        // The blocks that run at once.
        let wave = match is_held {
            true => (limits.processors_for(splits) * resident / splits).max(1) * splits,
            false => limits.processors * resident,
        };
        let all = len.div_ceil(groups);
        // A thread keeps its columns, so it only takes rows that are a whole number of packs apart.
        let multiple = period >> groups.trailing_zeros().min(period.ilog2());
        let parts_in = |waves: usize| {
            let parts = (wave * waves / (lines * splits)).clamp(1, all);
            // The fewest blocks that need no more iterations.
            match all.div_ceil(all.div_ceil(parts)) {
                parts if parts == all => parts,
                parts => (parts / multiple).max(1) * multiple,
            }
        };
        // That multiple may fill several waves better than one.
        let time = |&parts: &usize| {
            (parts * lines * splits).div_ceil(wave) * (all.div_ceil(parts) + SETUP_ROWS)
        };
        let fewest = (all * lines * splits).div_ceil(wave * THREAD_ROWS);
        let parts = (fewest..fewest + multiple.max(if is_held { 1 } else { 4 }))
            .map(parts_in)
            .min_by_key(time)?;
        let steps = all.div_ceil(parts);
        let fitting = (limits.shared_bytes / threads - weight_bytes) / stage_bytes;
        let stages = match (resident, groups) {
            (1, 1) => fitting.min(3),
            // Large groups overlap one another enough, and more loads in flight only slow the memory.
            (1, _) if threads_per_row > WARP && period == 1 => 1,
            _ => 2,
        };
        Some(Self {
            splits,
            split_cols: split_packs * fragment.pack,
            threads_per_row,
            groups,
            parts,
            steps,
            stages: stages.min(steps),
            shared_bytes: threads * (weight_bytes + stages.min(steps) * stage_bytes),
        })
    }
}
