//! The launches that carry out a plan: one, or two or three that pass on partial states.

use candle_core::Result;

use super::entry::{Access, Variant};
use super::launcher::Launcher;
use super::params::Phases;
use super::plan::{Limits, MAX_SPLITS, Plan, RowGroup, SECTOR_PACKS, WARP, Workload};
use super::request::Request;
use crate::job::fields::Field;

/// A plan, with what it was made for.
#[derive(Clone, Copy)]
pub struct Planned {
    pub variant: Variant,
    work: Workload,
    limits: Limits,
    plan: Plan,
}

impl Launcher<'_> {
    pub fn plan(&self, mut request: Request) -> Result<Planned> {
        request.may_vectorize &= self.subrows == 1;
        request.may_be_tiny &= self.subrows == 1 && request.folds;
        let variant = request.variant(self.job, self.device, &self.tuning);
        let work = request.work(self.job, &variant, self.subrows > 1, &self.tuning);
        let limits = self.device.limits(&variant)?;
        let plan = Plan::new(&work, &variant.fragment, &limits, &self.tuning);
        Ok(Planned {
            variant,
            work,
            limits,
            plan,
        })
    }

    pub fn walk(&mut self, planned: &Planned, options: &dyn Field) -> Result<()> {
        let (last, phases) = self.all_but_the_last_launch(planned, options)?;
        self.start(&last, phases, options)
    }

    /// A walk in which each warp sums the results of its rows into `values` accumulators. It gives the
    /// number of those partial results.
    pub fn walk_and_sum(
        &mut self,
        planned: &Planned,
        options: &dyn Field,
        values: usize,
    ) -> Result<usize> {
        let (last, mut phases) = self.all_but_the_last_launch(planned, options)?;
        let count = last.plan.blocks(last.work.rows) * last.plan.group.leading_warps();
        self.bind_partials(count, values)?;
        phases.sum_rows = true;
        self.start(&last, phases, options)?;
        Ok(count)
    }

    /// Gives the plan and the phases of the last launch, which finishes the rows.
    fn all_but_the_last_launch(
        &mut self,
        planned: &Planned,
        options: &dyn Field,
    ) -> Result<(Planned, Phases)> {
        let Planned { work, plan, .. } = planned;
        let (none, store) = (Phases::default(), work.stores);
        let fold = Phases {
            fold: work.folds,
            prefetch: work.folds && plan.prefetches,
            ..none
        };
        let partials = plan.splits() * self.subrows;
        if partials == 1 || plan.clustered || !work.folds {
            let cluster = plan.clustered;
            return Ok((
                *planned,
                Phases {
                    store,
                    cluster,
                    ..fold
                },
            ));
        }

        self.save_partials(planned, fold, options)?;
        self.geometry.partials = partials as u32;
        let gather = Phases {
            gather: true,
            ..none
        };
        if !store {
            return Ok((self.gathering(planned, partials)?, gather));
        }
        if partials > plan.group.threads_per_row * self.tuning.gather_partials {
            self.save_partials(&self.gathering(planned, partials)?, gather, options)?;
            self.geometry.partials = 1;
        }
        self.geometry.subrows = self.subrows as u32;
        Ok((*planned, Phases { store, ..gather }))
    }

    /// A launch that merges the partial states of each whole row.
    fn gathering(&self, planned: &Planned, partials: usize) -> Result<Planned> {
        let Planned {
            mut variant,
            mut limits,
            mut work,
            plan,
        } = *planned;
        if work.subrows {
            variant = self.device.variant(
                variant.entry,
                variant.dtype,
                Access::Strided,
                variant.options,
            );
            limits = self.device.limits(&variant)?;
            work.rows = self.job.rows.count() / self.subrows;
        }
        let threads_per_row = partials.div_ceil(self.tuning.gather_partials.max(1));
        let plan = Plan {
            group: RowGroup::new(
                threads_per_row.min(limits.block_threads),
                1,
                &limits,
                &self.tuning,
            ),
            col_splits: 1,
            segment_splits: 1,
            ..plan
        };
        Ok(Planned {
            variant,
            work,
            limits,
            plan,
        })
    }

    /// Leaves a state for each split of each row, for the next launch to gather.
    fn save_partials(
        &mut self,
        planned: &Planned,
        mut phases: Phases,
        options: &dyn Field,
    ) -> Result<()> {
        let values = planned.plan.splits() * planned.variant.fragment.state_values;
        self.bind_partials(planned.work.rows, values)?;
        phases.save = true;
        self.start(planned, phases, options)?;
        self.pass_on_partials();
        Ok(())
    }

    fn start(&mut self, planned: &Planned, phases: Phases, options: &dyn Field) -> Result<()> {
        let Planned { work, plan, .. } = planned;
        let (fragment, group) = (&planned.variant.fragment, plan.group);
        let whole_block = group.rows_per_block() == group.adjacent_rows;
        // A barrier, and then for each adjacent row a state from each warp and each block of a cluster.
        let blocks = if plan.clustered { plan.col_splits } else { 0 };
        let states =
            usize::from(whole_block) * (group.block_threads / WARP + blocks) * group.adjacent_rows;
        let mut shared_offset =
            1 + (states * fragment.state_values * self.job.acc.size_in_bytes()).div_ceil(16);
        let cache = plan.cached_fragments * group.block_threads * fragment.cached_bytes;
        let mut shared_bytes = plan.min_shared_bytes.max(16 * shared_offset + cache);
        if work.short {
            // One pack more lets a warp's staging area be aligned as the input is.
            let warps = group.block_threads / WARP;
            shared_offset = (group.rows_per_block() / warps * work.staged_bytes()).div_ceil(16) + 1;
            shared_bytes = warps * shared_offset * 16;
        }

        let geometry = &mut self.geometry;
        geometry.rows = work.rows as u64;
        geometry.split_segments = plan.split_segments as u64;
        geometry.split_cols = plan.split_cols;
        geometry.phases = phases;
        geometry.set_group(group);
        geometry.shared_offset = shared_offset as u32;
        geometry.cached_fragments = plan.cached_fragments as u32;
        geometry.store_alignment = 1 << (group.threads_per_row / 2).clamp(1, SECTOR_PACKS).ilog2();

        let mut grid = [plan.blocks(work.rows), plan.col_splits, plan.segment_splits];
        if work.short && work.repeats > 1 && !work.loops_over_rows && !phases.sum_rows {
            // Blocks start in the order of the first dim, so those that share rows of a mask start together.
            let parts = work.repeats * grid[0].div_ceil(work.repeats * MAX_SPLITS);
            grid = [parts, grid[0].div_ceil(parts), 1];
        }
        self.queue(
            &planned.variant,
            options,
            grid,
            group.block_threads,
            shared_bytes,
        )
    }
}
