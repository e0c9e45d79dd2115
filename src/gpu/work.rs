//! From a job to the kernel that runs it, and to what the plan needs to know of it.

use super::plan::{WARP, Work};
use super::tuning::Tuning;
use super::variant::{Access, Extras, Family, Tile, Variant};
use crate::job::kernels::{OUT, X, loss};
use crate::job::{self, Job, Kernel};

/// `compiled` gives the kernel that a back end has for the one that is wanted.
pub fn kernel<B>(
    job: &Job<B>,
    tuning: &Tuning,
    compiled: fn(Variant) -> (Variant, Tile),
) -> (Variant, Tile) {
    let mut wanted = Variant::of(job);
    if tuning.always_full != 0 && matches!(job.kernel, Kernel::Softmax(_) | Kernel::Loss(_)) {
        wanted.extras = Extras::All;
    }
    let with = |access| compiled(Variant { access, ..wanted });
    if wanted.access == Access::Single {
        return with(Access::Single);
    }

    let (variant, tile) = with(Access::Short);
    let (cols, ragged) = (job.rows.run.size, lead_in(job, tile.pack));
    let lanes = (cols + ragged).div_ceil(tile.batch());
    let short = cols > 0
        && (lanes <= tuning.short_lanes || (tuning.short_warp_lanes..=WARP).contains(&lanes));
    if variant.access == Access::Short
        && short
        && job.rows.segments.is_empty()
        && is_output_dense(job)
    {
        return (variant, tile);
    }
    let narrow = cols < tuning.ragged_bytes / wanted.dtype.size_in_bytes();
    match narrow && (ragged > 0 || tuning.ragged_bytes == usize::MAX) {
        true => with(Access::Single),
        false => with(Access::Packed),
    }
}

/// Whether each row of the output, if there is one, starts where the one before it ends.
fn is_output_dense<B>(job: &Job<B>) -> bool {
    let mut axes = job.rows.outer.iter().rev();
    let next =
        |stride: usize, axis: &job::Axis| (axis.strides[OUT] == stride).then(|| stride * axis.size);
    job.dtype(OUT).is_none() || axes.try_fold(job.rows.run.size, next).is_some()
}

/// The most columns by which a segment starts after the pack that holds its first. Packs are
/// aligned to the output if there is one.
fn lead_in<B>(job: &Job<B>, pack: usize) -> usize {
    let slot = if job.dtype(OUT).is_some() { OUT } else { X };
    let axes = job.rows.outer.iter().chain(&job.rows.segments);
    let strides = axes.fold(pack, |bits, axis| bits | axis.strides[slot]);
    let step = 1 << strides.trailing_zeros();
    let offset = job.operands[slot].as_ref().map_or(0, |it| it.offset);
    pack - step + offset % step
}

pub fn work<B>(job: &Job<B>, variant: Variant, tile: &Tile, tuning: &Tuning) -> Work {
    let rows = &job.rows;
    let whole_warps = variant.family == Family::LogProbs;
    let slot = if job.dtype(OUT).is_some() { OUT } else { X };
    let apart = |slot: usize| {
        let nearer = |axis: &&job::Axis| axis.strides[slot] < rows.run.strides[slot];
        rows.outer.last().filter(nearer).map(|axis| axis.size)
    };
    let (left, right) = match job.kernel {
        Kernel::Softmax(options) => (options.left, options.right),
        _ => (usize::MAX, usize::MAX),
    };
    // With the query itself, and the pack that it may start in.
    let band = left.saturating_add(right).saturating_add(tile.pack);
    let sharded = matches!(job.kernel, Kernel::Loss(_)) && job.dtype(loss::SHARDS).is_some();
    let (folds, stores) = (variant.family != Family::Convert && !sharded, slot == OUT);
    let grain = match variant.access {
        Access::Packed if stores => tile.pack * tuning.grain_packs,
        _ => tile.pack,
    };
    let lead_in = usize::from(!whole_warps) * lead_in(job, grain);
    let cols = usize::from(folds || stores) * (rows.run.size + lead_in);
    Work {
        rows: rows.count(),
        segments: rows.segment_count(),
        cols,
        live_cols: cols.min(band),
        ragged: lead_in > 0 || (left < usize::MAX && tile.pack > 1),
        element_bytes: variant.dtype.size_in_bytes(),
        short: variant.access == Access::Short,
        side_by_side: apart(slot)
            .filter(|_| !whole_warps && variant.access == Access::Single)
            .unwrap_or(1),
        whole_warps,
        full: variant.extras != Extras::None,
        costly_rows: variant.extras != Extras::None || variant.family == Family::LossGradient,
        folds,
        stores,
    }
}
