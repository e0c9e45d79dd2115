//! Which of a back end's kernels runs a job.

use candle_core::DType;

use super::plan::WARP;
use super::tuning::Tuning;
use super::variant::{Access, Extras, Family, Tile, Variant};
use super::work::lead_in;
use crate::job::kernels::{OUT, X, softmax};
use crate::job::{Axis, Job, Kernel};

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
    let (cols, whole_rows) = (job.rows.run.size, job.rows.segments.is_empty());

    if wanted.access == Access::Single {
        let (variant, tile) = with(Access::Bundled);
        // Single f32s cost few enough instructions for their bytes, but for the merges of moments.
        let pays = wanted.dtype != DType::F32
            || wanted.family == Family::Moments
            || cols <= tuning.bundled_f32_cols;
        return match variant.access {
            Access::Bundled if pays && whole_rows && has_bundles(job, tile.rows) => (variant, tile),
            _ => with(Access::Single),
        };
    }

    let (variant, tile) = with(Access::Short);
    let lanes = (cols + lead_in(job, tile.pack, Access::Short)).div_ceil(tile.batch());
    let short = cols > 0
        && (lanes <= tuning.short_lanes || (tuning.short_warp_lanes..=WARP).contains(&lanes));
    if variant.access == Access::Short && short && whole_rows && is_output_dense(job) {
        return (variant, tile);
    }
    let narrow = cols < tuning.ragged_bytes / wanted.dtype.size_in_bytes();
    let ragged = lead_in(job, tile.pack, Access::Packed) > 0;
    match narrow && (ragged || tuning.ragged_bytes == usize::MAX) {
        true => with(Access::Single),
        false => with(Access::Packed),
    }
}

/// Whether all rows lie side by side in aligned bundles of `size`, and no band sets them apart.
fn has_bundles<B>(job: &Job<B>, size: usize) -> bool {
    let Some((inner, outer)) = job.rows.outer.split_last() else {
        return false;
    };
    let is_bundled = |slot: usize| {
        let Some(operand) = &job.operands[slot] else {
            return true;
        };
        let others = outer.iter().chain([&job.rows.run]);
        let bits = others.fold(operand.offset | inner.size, |bits, axis| {
            bits | axis.strides[slot]
        });
        inner.strides[slot] == 1 && bits.is_multiple_of(size)
    };
    let banded = || job.dtype(softmax::QUERY).or(job.dtype(softmax::LENGTHS));
    let suits_op = match job.kernel {
        Kernel::Softmax(_) => is_bundled(softmax::UPSTREAM) && banded().is_none(),
        _ => true,
    };
    suits_op && is_bundled(X) && is_bundled(OUT)
}

/// Whether each row of the output, if there is one, starts where the one before it ends.
fn is_output_dense<B>(job: &Job<B>) -> bool {
    let mut axes = job.rows.outer.iter().rev();
    let next =
        |stride: usize, axis: &Axis| (axis.strides[OUT] == stride).then(|| stride * axis.size);
    job.dtype(OUT).is_none() || axes.try_fold(job.rows.run.size, next).is_some()
}
