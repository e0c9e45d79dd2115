//! The plain softmax of contiguous rows of a few vectors, such as a router's.
//!
//! The walk spends several times the arithmetic of such a row on setting it up.

use std::mem::MaybeUninit;

use candle_core::{DType, WithDType};
use half::{bf16, f16};

use super::{Scores, Softmax};
use crate::cpu::dense::{Cursor, dense_tiling, each_line};
use crate::cpu::math::exp2;
use crate::cpu::memory::Operands;
use crate::cpu::simd::reduce::join;
use crate::cpu::simd::{MAX_LANES, Vector, enabled};
use crate::cpu::tuning::PREFETCH_BYTES;
use crate::cpu::view::Prefetch;
use crate::cpu::walk::{Tile, TilePolicy, Walker};
use crate::job::{OUT, Rows, X};
use crate::kernels::softmax::SINKS;

/// The most vectors in a row.
const VECTORS: usize = 4;

/// Computes the output. For any other job it does nothing, and returns false.
pub fn try_run<V: Vector>(scores: &Scores, rows: &Rows, operands: &Operands) -> bool {
    let dtype = operands[X].dtype;
    let is_plain = !scores.shaped && !scores.banded && !scores.options.log && !operands.has(SINKS);
    let is_short = !V::IS_F64 && (1..=VECTORS * V::LANES).contains(&rows.run.size);
    let tiling = || dense_tiling::<V>([X, OUT], dtype, rows, operands, TilePolicy::OneRow);
    let Some(tiling) = (is_plain && is_short).then(tiling).flatten() else {
        return false;
    };
    let walker = Walker::<V, _>::new(Softmax(scores.clone()), &tiling);
    each_line(&tiling, &|tile, count| {
        let refused = &|row| walker.run_group(tile.group.index + row);
        match dtype {
            DType::F32 => enabled!(line::<f32, V>(tile, count, scores.rate(), refused)),
            DType::F16 => enabled!(line::<f16, V>(tile, count, scores.rate(), refused)),
            _ => enabled!(line::<bf16, V>(tile, count, scores.rate(), refused)),
        }
    });
    true
}

/// Takes `count` rows from the tile's first on, which must belong to this thread. A row with a NaN
/// or +inf goes to `refused`, after its store.
#[inline(always)]
fn line<T: WithDType, V: Vector>(tile: &Tile, count: usize, rate: V, refused: &dyn Fn(usize)) {
    let cursor = Cursor::<T, V, 1>::new(tile, count, [X], OUT);
    let (last, lanes) = ((tile.cols - 1) / V::LANES, (tile.cols - 1) % V::LANES + 1);
    let padding = V::iota().if_lt(V::splat(lanes as f64), V::zero(), V::neg_inf());
    let mut values = [[V::zero(); MAX_LANES]; VECTORS];
    let mut by_row = [MaybeUninit::new(V::zero()); MAX_LANES];
    // Rows are finalized together, one in each lane.
    for first in (0..count).step_by(V::LANES) {
        let (rows, cursor) = (V::LANES.min(count - first), cursor.moved(first, 0, 0));
        for row in 0..rows {
            let at = cursor.moved(row, 0, 0);
            at.inputs.moved(0, 0, PREFETCH_BYTES).next();
            // SAFETY: the cursor has checked this row.
            let mut max = unsafe { at.moved(0, last, 0).load(lanes)[0] } + padding;
            values[last][row] = max;
            for (i, values) in values[..last].iter_mut().enumerate() {
                // SAFETY: as above.
                [values[row]] = unsafe { at.moved(0, i, 0).load(V::LANES) };
                max = max.max_nan(values[row]);
            }
            by_row[row].write(max);
        }
        // SAFETY: all of `by_row` is initialised.
        let max = unsafe { join::<V, true>(&by_row, V::LANES, true) };
        let bases = max.if_eq(V::neg_inf(), V::zero(), max);

        by_row[..V::LANES].fill(MaybeUninit::new(V::zero()));
        for values in &mut values[..=last] {
            for row in 0..V::LANES {
                values[row] = exp2((values[row] - bases.broadcast(row)) * rate);
                // SAFETY: as above.
                by_row[row].write(unsafe { by_row[row].assume_init() } + values[row]);
            }
        }
        // SAFETY: as above.
        let sums = unsafe { join::<V, false>(&by_row, V::LANES, true) };
        let inverses = sums.if_eq(V::zero(), V::zero(), V::one() / sums);

        let least = inverses.least_factor();
        for row in 0..rows {
            let (at, inverse) = (cursor.moved(row, 0, 0), inverses.broadcast(row));
            for (i, values) in values[..=last].iter().enumerate() {
                let probability = values[row].flush_below(least.broadcast(row)) * inverse;
                // SAFETY: the cursor has checked this row, which belongs to this thread.
                unsafe {
                    match i < last || lanes == V::LANES {
                        true => at.moved(0, i, 0).store(probability, V::LANES),
                        false => at.moved(0, i, 0).store(probability, lanes),
                    }
                }
            }
        }
        if !inverses.is_finite() {
            let is_refused = |&row: &usize| !inverses.get(row).is_finite();
            (0..rows)
                .filter(is_refused)
                .for_each(|row| refused(first + row));
        }
    }
}
