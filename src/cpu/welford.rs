//! The state of a mean and a variance.

use super::simd::{Vector, enabled};
use super::view::{Ahead, Buffer};
use super::walk::Tile;
use crate::job::X;

/// Means are held in quarters, so that no difference of two overflows.
pub const QUARTER: f64 = 0.25;
/// The share of the squares that must be left once the mean's are taken out: three bits may cancel.
pub const LEAST_LEFT: f64 = 0.125;

#[derive(Clone, Copy)]
pub struct Welford<V> {
    count: usize,
    /// The mean in two parts, which keep the digits of data with a large offset.
    pub high: V,
    pub low: V,
    /// `Σ (x − mean)²`: as it is, and of values times `small()`, for when that overflows.
    pub squares: V,
    pub small_squares: V,
}

impl<V: Vector> Welford<V> {
    #[inline(always)]
    pub fn empty() -> Self {
        Self {
            count: 0,
            high: V::splat(f64::NAN),
            low: V::zero(),
            squares: V::zero(),
            small_squares: V::zero(),
        }
    }

    /// The state of a tile's values, which it leaves as they are.
    #[inline(always)]
    pub fn of(tile: &Tile, x: &mut [V], spare: &mut Buffer<V>) -> Self {
        let [high, low, squares] = centred(tile, x);
        let state = Self {
            count: tile.row_len(),
            high: high * V::splat(QUARTER),
            low: low * V::splat(QUARTER),
            squares,
            small_squares: shrink(squares) * small(),
        };
        if squares.is_finite() {
            return state;
        }
        tile.fill(spare, V::zero());
        spare.copy_from_slice(x);
        rescale_overflows(tile, spare, state)
    }

    /// Chan's formula, from the side of the larger part.
    #[inline(always)]
    pub fn merge(a: Self, b: Self) -> Self {
        let (a, b) = if a.count < b.count { (b, a) } else { (a, b) };
        if b.count == 0 {
            return a;
        }
        let count = a.count + b.count;
        let share = b.count as f64 / count as f64;
        let weight = V::splat(a.count as f64 * share / (QUARTER * QUARTER));
        let delta = (b.high - a.high) + (b.low - a.low);
        let step = delta.mul_add(V::splat(share), a.low);
        let (high, shrunk) = (a.high + step, shrink(delta));
        Self {
            count,
            high: delta.if_finite(high, a.high + b.high),
            low: delta.if_finite(step - (high - a.high), V::zero()),
            squares: (delta * weight).mul_add(delta, a.squares + b.squares),
            small_squares: (shrunk * weight).mul_add(shrunk, a.small_squares + b.small_squares),
        }
    }
}

/// Any difference of two values has a finite square once it is scaled by this.
#[inline(always)]
pub fn small<V: Vector>() -> V {
    let exponent: u64 = if V::IS_F64 { 520 } else { 70 };
    V::splat(f64::from_bits((1023 - exponent) << 52))
}

/// `value · small()`, or 0 if it is nothing beside an overflow: subnormal arithmetic is slow.
#[inline(always)]
fn shrink<V: Vector>(value: V) -> V {
    value.abs().if_lt(V::splat(1e9), V::zero(), value) * small()
}

/// `Σ (x − centre)` and `Σ (x − centre)²`.
fn deviations<V: Vector>(tile: &Tile, x: &mut [V], centre: &V, ahead: Ahead) -> [V; 2] {
    enabled!({
        tile.pad(x, *centre);
        tile.sums(
            x,
            *centre,
            [ahead],
            #[inline(always)]
            |_, x, centre, [sum, squares]| {
                let deviation = *x - centre;
                (*sum, *squares) = (*sum + deviation, deviation.mul_add(deviation, *squares));
            },
        )
    })
}

/// The two parts of the mean, and the squares, from the deviations around each row's first element.
/// Where that is far from the mean they cancel, and only find the centre for a second pass.
#[inline(always)]
fn centred<V: Vector>(tile: &Tile, x: &mut [V]) -> [V; 3] {
    let share = V::one() / V::splat(tile.row_len() as f64);
    let mut pivot = x[0];
    if !tile.tiling.column_reduce {
        // The lanes past the last row repeat it, as they do in a sum.
        for (row, x) in tile.strips(x) {
            pivot = V::iota().if_lt(V::splat(row as f64), pivot, x[0].broadcast(0));
        }
    }
    let ahead = tile.ahead::<V>(X, false);
    let [sum, around] = deviations(tile, x, &pivot, ahead);
    let shift = sum * share;
    let (high, squares) = (pivot + shift, around - sum * shift);
    let mut parts = [high, shift - (high - pivot), squares];
    let doubt = squares.if_lt(around * V::splat(LEAST_LEFT), V::neg_inf(), squares);
    if !doubt.is_finite() {
        let [sum, around] = deviations(tile, x, &high, ahead.parked());
        let low = sum * share;
        parts[1] = doubt.if_finite(parts[1], low);
        parts[2] = doubt.if_finite(parts[2], (around - sum * low).max_nan(V::zero()));
    }
    parts
}

/// Folds again, scaled down, the rows that overflowed or that hold an infinity or a NaN.
#[inline(always)]
fn rescale_overflows<V: Vector>(tile: &Tile, x: &mut [V], state: Welford<V>) -> Welford<V> {
    for x in &mut *x {
        *x = *x * small();
    }
    tile.pad(x, V::zero());
    let sum = tile.sum(x);
    let [high, low, small_squares] = centred(tile, x);
    let to_quarters = V::splat(QUARTER) / small();
    let high = sum.if_finite(high * to_quarters, sum);
    let low = sum.if_finite(low * to_quarters, V::zero());
    let sound = state.squares;
    Welford {
        count: state.count,
        high: sound.if_finite(state.high, high),
        low: sound.if_finite(state.low, low),
        squares: sound.if_finite(sound, small_squares / small() / small()),
        small_squares: sound.if_finite(state.small_squares, small_squares),
    }
}
