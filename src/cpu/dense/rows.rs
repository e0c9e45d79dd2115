//! The traversal for contiguous rows. It sets up its pointers once for many rows, not once a tile.

use std::mem::MaybeUninit;

use super::cursor::Cursor;
use super::op::SumThenMap;
use crate::cpu::simd::reduce::join;
use crate::cpu::simd::{MAX_LANES, Vector, enabled};
use crate::cpu::threads;
use crate::cpu::tuning::{PREFETCH_BYTES, SHORT_ROW};
use crate::cpu::view::Prefetch;
use crate::cpu::walk::{Tile, Tiling};

/// The tiling must have one row a tile. `refused` gets the tile of each refused row, after its store.
pub fn run<V: Vector, const M: usize, const N: usize>(
    op: impl SumThenMap<M, N>,
    tiling: &Tiling,
    refused: &(dyn Fn(usize) + Sync),
) {
    each_line(tiling, &|tile, count| {
        let refused = |row| refused(tile.group.index + row);
        enabled!(line::<V, _, M, N>(op, tile, count, refused));
    });
}

/// Shares out the rows. `take` gets the tile of one, and how many evenly spaced rows it has from there on.
pub fn each_line(tiling: &Tiling, take: &(dyn Fn(&Tile, usize) + Sync)) {
    threads::share(threads::worth(tiling.cost()), tiling.rows, &|mut rows| {
        while !rows.is_empty() {
            let group = tiling.group(rows.start);
            let count = group.rows_left.min(rows.len());
            take(
                &Tile::of(tiling, &group).with_cols(0..tiling.run.size),
                count,
            );
            rows.start += count;
        }
    });
}

/// Takes `count` evenly spaced rows from the tile's first on. They must belong to this thread.
#[inline(always)]
fn line<V: Vector, O: SumThenMap<M, N>, const M: usize, const N: usize>(
    op: O,
    tile: &Tile,
    count: usize,
    refused: impl Fn(usize),
) {
    assert!(tile.cols > 0 && !tile.tiling.column_reduce);
    let mut cursor = Cursor::<O::Element, V, M>::new(tile, count, O::INPUTS, O::OUTPUT);
    // In place of a partial vector, a full one ends with the row and overlaps the one before it.
    cursor.partials = 0;
    let (cols, last) = (tile.cols, tile.cols.saturating_sub(V::LANES));
    let overlap = V::splat((V::LANES - cursor.lanes) as f64);
    // Short rows are finalized together, one in each lane. A row's sums do not depend on its lane.
    let is_short = tile.cols <= SHORT_ROW * V::LANES;
    let together = if is_short { V::LANES } else { 1 };
    let mut by_row = [[MaybeUninit::new(V::zero()); MAX_LANES]; N];
    for first in (0..count).step_by(together) {
        let (rows, mut next) = (together.min(count - first), cursor);
        for row in 0..rows {
            let (mut sums, mut ahead) = ([V::zero(); N], next.inputs.moved(0, 0, PREFETCH_BYTES));
            // SAFETY: the cursor has checked this row, and the last vector ends with it.
            unsafe {
                if cols <= V::LANES {
                    ahead.next();
                    op.add(next.load(cols), &mut sums);
                } else {
                    sums = next.sum(op, ahead);
                    if cursor.lanes > 0 {
                        let mut inputs = next.moved(0, 0, last).load(V::LANES);
                        for input in &mut inputs {
                            *input = V::iota().if_lt(overlap, V::zero(), *input);
                        }
                        op.add(inputs, &mut sums);
                    }
                }
            }
            for n in 0..N {
                by_row[n][row % MAX_LANES].write(sums[n]);
            }
            next = next.moved(1, 0, 0);
        }
        let mut sums = [V::zero(); N];
        for n in 0..N {
            // SAFETY: all of `by_row` is initialised.
            sums[n] = unsafe {
                match is_short {
                    true => join::<V, false>(&by_row[n], V::LANES, true),
                    false => join::<V, false>(&by_row[n], 1, true),
                }
            };
        }
        let finalized = op.finalize(sums);
        for row in 0..rows {
            let values = tile.broadcast_all(&finalized, row);
            // SAFETY: as for the sums, and the row belongs to this thread.
            unsafe {
                if cols <= V::LANES {
                    cursor.store(op.map(cursor.load(cols), values), cols);
                } else {
                    cursor.map(
                        ([], cursor.output.moved(0, 0, PREFETCH_BYTES)),
                        #[inline(always)]
                        |inputs| op.map(inputs, values),
                    );
                    if cursor.lanes > 0 {
                        let at = cursor.moved(0, 0, last);
                        at.store(op.map(at.load(V::LANES), values), V::LANES);
                    }
                }
            }
            cursor = cursor.moved(1, 0, 0);
        }
        if !finalized[0].is_finite() {
            for row in (0..rows).filter(|&row| !finalized[0].get(row).is_finite()) {
                refused(first + row);
            }
        }
    }
}
