//! From what a kernel asks for to a compiled variant, and to the work that the plan spreads.

use candle_core::DType;

use super::device::Device;
use super::entry::{Access, Body, Entry, OptionSet, Variant, WITH_NONE};
use super::plan::{SECTOR_PACKS, WARP, Workload};
use super::tuning::Tuning;
use crate::job::{Axis, Job, OUT, X};

/// What a kernel tells the planner about a walk.
pub struct Request {
    pub entry: &'static Entry,
    /// Of the variant, in place of the input's.
    pub dtype: Option<DType>,
    pub options: OptionSet,
    /// The operands that are loaded or stored with the input, if they are bound.
    pub elementwise: &'static [usize],
    pub may_vectorize: bool,
    pub may_pack_rows: bool,
    /// Whether one thread may take a whole row, in one launch.
    pub may_be_tiny: bool,
    /// How far a row reads to either side of some column, if that is limited.
    pub window: [Option<usize>; 2],
    /// Whether the row is read for its state.
    pub folds: bool,
    /// A row takes whole warps, and its packs start at its first column.
    pub whole_warps: bool,
    /// Each thread has much to do for its row, beside the elements.
    pub costly_setup: bool,
    /// States are slow to merge, so packs of rows pay at any width.
    pub costly_merge: bool,
    /// A warp may take several short rows one after another.
    pub loops_over_rows: bool,
}

impl Request {
    pub fn new(entry: &'static Entry) -> Self {
        Self {
            entry,
            dtype: None,
            options: WITH_NONE,
            elementwise: &[X, OUT],
            may_vectorize: true,
            may_pack_rows: true,
            may_be_tiny: true,
            window: [None; 2],
            folds: entry.body != Body::Map,
            whole_warps: false,
            costly_setup: false,
            costly_merge: false,
            loops_over_rows: false,
        }
    }

    /// The fastest variant that the device has for this job.
    pub(super) fn variant(&self, job: &Job, device: &dyn Device, tuning: &Tuning) -> Variant {
        let dtype = self.dtype.or(job.dtype(X)).unwrap_or(job.acc);
        let options = if tuning.forced.all_options {
            self.entry.most_options()
        } else {
            self.options
        };
        let with = |access| device.variant(self.entry, dtype, access, options);
        let (cols, whole_rows) = (job.rows.run.size, job.rows.segments.is_empty());

        let is_dense_run = self.bound(job).all(|slot| job.rows.run.strides[slot] == 1);

        if self.may_be_tiny
            && !self.whole_warps
            && whole_rows
            && (1..=tuning.tiny_cols).contains(&cols)
        {
            let fits = |variant: &Variant| match variant.access {
                _ if cols > variant.fragment.elements() => false,
                Access::TinyVectorized => {
                    let pack = variant.fragment.pack;
                    is_dense_run
                        && cols.is_multiple_of(pack)
                        && head_cols(job, pack, variant.access) == 0
                }
                Access::TinyColumns => job
                    .rows
                    .outer
                    .last()
                    .is_some_and(|axis| axis.strides[X] == 1),
                access => access == Access::TinyStrided,
            };
            let tiny = [
                Access::TinyVectorized,
                Access::TinyStrided,
                Access::TinyColumns,
            ];
            if let Some(variant) = tiny.into_iter().map(with).find(fits) {
                return variant;
            }
        }
        if !self.may_vectorize || !is_dense_run {
            let packed = with(Access::RowPacked);
            // Single f32s already cost few instructions for their bytes.
            let pays = dtype != DType::F32 || self.costly_merge || cols <= tuning.f32_row_pack_cols;
            let fits = packed.access == Access::RowPacked
                && whole_rows
                && self.has_row_packs(job, packed.fragment.rows);
            return if pays && fits {
                packed
            } else {
                with(Access::Strided)
            };
        }

        let short = with(Access::Short);
        let threads_per_row = (cols + head_cols(job, short.fragment.pack, Access::Short))
            .div_ceil(short.fragment.elements());
        let pays = cols > 0
            && !self.whole_warps
            && (threads_per_row <= tuning.short_threads
                || (tuning.short_warp_threads..=WARP).contains(&threads_per_row));
        if short.access == Access::Short && pays && whole_rows && is_output_dense(job) {
            return short;
        }
        let narrow = cols < tuning.unaligned_bytes / dtype.size_in_bytes();
        let unaligned = head_cols(job, short.fragment.pack, Access::Vectorized) > 0;
        match tuning.forced.strided || narrow && unaligned {
            true => with(Access::Strided),
            false => with(Access::Vectorized),
        }
    }

    pub(super) fn work(
        &self,
        job: &Job,
        variant: &Variant,
        subrows: bool,
        tuning: &Tuning,
    ) -> Workload {
        let (rows, fragment, stores) = (&job.rows, &variant.fragment, job.has(OUT));
        let is_nearer = |axis: &&Axis| axis.strides[anchor(job)] < rows.run.strides[anchor(job)];
        let by_columns =
            !self.whole_warps && matches!(variant.access, Access::Strided | Access::RowPacked);
        let adjacent = rows.outer.last().filter(is_nearer).filter(|_| by_columns);
        let alignment = match variant.access {
            Access::Vectorized if stores => fragment.pack * SECTOR_PACKS,
            _ => fragment.pack,
        };
        let head_cols = usize::from(!self.whole_warps) * head_cols(job, alignment, variant.access);
        let cols = usize::from(self.folds || stores) * (rows.run.size + head_cols);
        let [left, right] = self.window.map(|reach| reach.unwrap_or(usize::MAX));
        Workload {
            rows: rows.count() / fragment.rows,
            segments: rows.segment_count(),
            cols,
            // With the window's centre, and the pack that it may start in.
            active_cols: cols.min(left.saturating_add(right).saturating_add(fragment.pack)),
            unaligned: head_cols > 0 || (self.window[0].is_some() && fragment.pack > 1),
            element_bytes: variant.dtype.size_in_bytes() * fragment.rows,
            short: variant.access == Access::Short,
            tiny: variant.access.is_tiny(),
            loops_over_rows: self.loops_over_rows && (rows.outer.len() == 1 || head_cols == 0),
            repeats: self.repeats(job, tuning),
            inner_rows: adjacent.map_or(1, |axis| axis.size / fragment.rows),
            subrows,
            whole_warps: self.whole_warps,
            has_options: variant.options != WITH_NONE,
            costly_setup: variant.options != WITH_NONE || fragment.rows > 1 || self.costly_setup,
            folds: self.folds,
            stores,
        }
    }

    /// How often the rows go through a large mask that is broadcast over outer dims.
    fn repeats(&self, job: &Job, tuning: &Tuning) -> usize {
        let outer = &job.rows.outer;
        let of_slot = |slot: usize| {
            let last_varied = outer.iter().rposition(|axis| axis.strides[slot] != 0)?;
            let last_repeated = outer[..last_varied]
                .iter()
                .rposition(|axis| axis.strides[slot] == 0)?;
            let repeats: usize = outer[..=last_repeated]
                .iter()
                .map(|axis| axis.size)
                .product();
            let elements = job.rows.count().checked_div(repeats)? * job.rows.run.size;
            (elements >= tuning.interleaved_elements).then_some(repeats)
        };
        self.bound(job)
            .filter(|&slot| slot != X)
            .filter_map(of_slot)
            .max()
            .unwrap_or(1)
    }

    fn bound(&self, job: &Job) -> impl Iterator<Item = usize> {
        self.elementwise
            .iter()
            .copied()
            .filter(|&slot| job.has(slot))
    }

    /// Whether all rows are adjacent in memory, in aligned packs of `size`.
    fn has_row_packs(&self, job: &Job, size: usize) -> bool {
        let Some((inner, outer)) = job.rows.outer.split_last() else {
            return false;
        };
        let is_packed = |slot: usize| {
            let offset = job.bindings[slot].map_or(0, |binding| binding.offset);
            let others = outer.iter().chain([&job.rows.run]);
            let bits = others.fold(offset | inner.size, |bits, axis| bits | axis.strides[slot]);
            inner.strides[slot] == 1 && bits.is_multiple_of(size)
        };
        self.may_pack_rows && self.bound(job).all(is_packed)
    }
}

/// The operand that packs are aligned to: the output if there is one, since partial stores are slow.
fn anchor(job: &Job) -> usize {
    if job.has(OUT) { OUT } else { X }
}

/// The most columns by which a segment starts after the pack that holds its first. The output of short
/// rows is staged at the input's offset.
fn head_cols(job: &Job, pack: usize, access: Access) -> usize {
    let axes = job.rows.outer.iter().chain(&job.rows.segments);
    let strides = axes.fold(pack, |bits, axis| bits | axis.strides[anchor(job)]);
    let step = 1 << strides.trailing_zeros();
    let slot = if access == Access::Short {
        X
    } else {
        anchor(job)
    };
    pack - step + job.bindings[slot].map_or(0, |binding| binding.offset) % step
}

/// Whether each row of the output, if there is one, starts where the one before it ends.
fn is_output_dense(job: &Job) -> bool {
    let mut axes = job.rows.outer.iter().rev();
    let next =
        |stride: usize, axis: &Axis| (axis.strides[OUT] == stride).then(|| stride * axis.size);
    !job.has(OUT) || axes.try_fold(job.rows.run.size, next).is_some()
}
