//! Passes straight over dense operands, for kernels with too little arithmetic to repay the copy
//! into the walk's buffer.

mod cursor;
mod op;
mod panels;
mod rows;
mod tiles;

use candle_core::{DType, WithDType};

use super::memory::Operands;
use super::simd::Vector;
use super::tuning::{KEPT_ROW, PANEL_WIDTH};
use super::walk::{Op, TilePolicy, Tiling, Walker, walk};
use crate::job::Rows;
use tiles::Tiled;

pub use cursor::Cursor;
pub use op::SumThenMap;
pub use rows::each_line;
pub use tiles::try_map;

/// Sums each row and then maps its elements, in the traversal that suits the layout.
///
/// `fallback` computes the same output. It gets the rows that `op` refuses, and the whole job if the
/// operands are not all dense and of the op's dtype.
pub fn sum_then_map<V: Vector, O: SumThenMap<M, N>, F: Op<V>, const M: usize, const N: usize>(
    op: O,
    fallback: F,
    rows: &Rows,
    operands: &Operands,
) {
    let Err(fallback) = try_rows(op, fallback, rows, operands) else {
        return;
    };
    let Some(tiling) = tiling_of::<V, O, M, N>(rows, operands, F::POLICY) else {
        return walk(fallback, rows, operands);
    };
    let (width, whole_rows) = (rows.run.size, !op.skips_columns());
    let fallback = &Walker::new(fallback, &tiling);
    let fills_lanes = tiling.column_reduce && tiling.adjacent.axis.size >= V::LANES;
    if whole_rows && fills_lanes && (1..=PANEL_WIDTH).contains(&width) {
        panels::run::<V, M, N>(op, &tiling, &|group| fallback.run_group(group));
    } else {
        Walker::new(Tiled { op, fallback }, &tiling).run();
    }
}

/// As [`sum_then_map`], for contiguous rows alone. For any other job it gives `fallback` back.
pub fn try_rows<V: Vector, O: SumThenMap<M, N>, F: Op<V>, const M: usize, const N: usize>(
    op: O,
    fallback: F,
    rows: &Rows,
    operands: &Operands,
) -> Result<(), F> {
    if !op.skips_columns()
        && (1..=KEPT_ROW).contains(&rows.run.size)
        && let Some(tiling) = tiling_of::<V, O, M, N>(rows, operands, TilePolicy::OneRow)
    {
        let fallback = Walker::new(fallback, &tiling);
        rows::run::<V, M, N>(op, &tiling, &|row| fallback.run_group(row));
        return Ok(());
    }
    Err(fallback)
}

fn tiling_of<'a, V: Vector, O: SumThenMap<M, N>, const M: usize, const N: usize>(
    rows: &Rows,
    operands: &'a Operands,
    policy: TilePolicy,
) -> Option<Tiling<'a>> {
    let slots = O::INPUTS.into_iter().chain([O::OUTPUT]);
    dense_tiling::<V>(slots, O::Element::DTYPE, rows, operands, policy)
}

/// It is `None` unless these slots all have that dtype, and are dense in the direction of the lanes.
pub fn dense_tiling<'a, V: Vector>(
    slots: impl IntoIterator<Item = usize> + Clone,
    dtype: DType,
    rows: &Rows,
    operands: &'a Operands,
    policy: TilePolicy,
) -> Option<Tiling<'a>> {
    let same_dtype = slots
        .clone()
        .into_iter()
        .all(|slot| operands[slot].dtype == dtype);
    // Overlapping vectors and refused rows read their inputs again after a store, so not in place.
    let eligible = same_dtype && rows.segments.is_empty() && !operands.in_place;
    let tiling = eligible.then(|| Tiling::new(rows, operands, V::LANES, policy))?;
    slots
        .into_iter()
        .all(|slot| tiling.is_dense(slot))
        .then_some(tiling)
}
