//! What the plan needs to know of a job.

use super::plan::Work;
use super::tuning::Tuning;
use super::variant::{Access, Extras, Family, Tile, Variant};
use crate::job::kernels::{OUT, X, loss};
use crate::job::{self, Job, Kernel};

/// The most columns by which a segment starts after the pack that holds its first. Packs are
/// aligned to the output if there is one, which for short rows is staged at the input's offset.
pub fn lead_in<B>(job: &Job<B>, pack: usize, access: Access) -> usize {
    let slot = if job.dtype(OUT).is_some() { OUT } else { X };
    let axes = job.rows.outer.iter().chain(&job.rows.segments);
    let strides = axes.fold(pack, |bits, axis| bits | axis.strides[slot]);
    let step = 1 << strides.trailing_zeros();
    let slot = if access == Access::Short { X } else { slot };
    let offset = job.operands[slot].as_ref().map_or(0, |it| it.offset);
    pack - step + offset % step
}

pub fn work<B>(job: &Job<B>, variant: Variant, tile: &Tile, tuning: &Tuning) -> Work {
    let rows = &job.rows;
    let whole_warps = variant.family == Family::LogProbs;
    let slot = if job.dtype(OUT).is_some() { OUT } else { X };
    let apart = |slot: usize| {
        let nearer = |axis: &&job::Axis| axis.strides[slot] < rows.run.strides[slot];
        rows.outer
            .last()
            .filter(nearer)
            .map(|axis| axis.size / tile.rows)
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
    let lead_in = usize::from(!whole_warps) * lead_in(job, grain, variant.access);
    let cols = usize::from(folds || stores) * (rows.run.size + lead_in);
    Work {
        rows: rows.count() / tile.rows,
        segments: rows.segment_count(),
        cols,
        live_cols: cols.min(band),
        ragged: lead_in > 0 || (left < usize::MAX && tile.pack > 1),
        element_bytes: variant.dtype.size_in_bytes() * tile.rows,
        short: variant.access == Access::Short,
        takes_turns: variant.family == Family::Loss && (rows.outer.len() == 1 || lead_in == 0),
        side_by_side: apart(slot)
            .filter(|_| !whole_warps && matches!(variant.access, Access::Single | Access::Bundled))
            .unwrap_or(1),
        whole_warps,
        full: variant.extras != Extras::None,
        costly_rows: variant.extras != Extras::None
            || tile.rows > 1
            || variant.family == Family::LossGradient,
        folds,
        stores,
    }
}
