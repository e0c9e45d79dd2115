//! Mean and variance, and their gradient.

use crate::cpu::CpuKernel;
use crate::cpu::memory::Operands;
use crate::cpu::simd::Vector;
use crate::cpu::view::Scratch;
use crate::cpu::walk::{Op, Tile, TilePolicy, walk};
use crate::cpu::welford::{QUARTER, Welford, small};
use crate::job::{OUT, Rows, X};
use crate::kernels::moments::{GRAD_MEAN, GRAD_VARIANCE, MOMENTS, Options};

impl CpuKernel for Options {
    fn run<V: Vector>(&self, rows: &Rows, operands: &Operands) {
        walk::<V, _>(*self, rows, operands)
    }
}

/// The gradient is `offset + slope · (x / 4 − high − low)`.
pub struct RowResult<V> {
    high: V,
    low: V,
    offset: V,
    slope: V,
}

impl<V: Vector> Op<V> for Options {
    type State = Welford<V>;
    type Result = RowResult<V>;

    const POLICY: TilePolicy = TilePolicy::JoinsSegments;

    #[inline(always)]
    fn empty(&self) -> Welford<V> {
        Welford::empty()
    }

    #[inline(always)]
    fn fold(&self, tile: &Tile, [x, spare, ..]: &mut Scratch<V>) -> Welford<V> {
        tile.load(X, x);
        Welford::of(tile, x, spare)
    }

    #[inline(always)]
    fn merge(&self, _: &Tile, a: Welford<V>, b: Welford<V>) -> Welford<V> {
        Welford::merge(a, b)
    }

    #[inline(always)]
    fn finalize(&self, rows: &Tile, state: Welford<V>, _: &mut Scratch<V>) -> RowResult<V> {
        let divisor = V::splat(self.divisor);
        let mut row = RowResult {
            high: state.high,
            low: state.low,
            offset: V::zero(),
            slope: V::zero(),
        };
        if rows.has(OUT) {
            let grad_out: V = rows.per_row(GRAD_VARIANCE);
            row.offset = rows.per_row::<V>(GRAD_MEAN) / V::splat(self.count);
            row.slope = grad_out.mul_no_nan(V::splat(2. / QUARTER) / divisor);
        } else {
            let mut variance = state.squares / divisor;
            if !state.squares.is_finite() {
                let scaled = state.small_squares / divisor / small() / small();
                variance = state
                    .squares
                    .if_eq(V::splat(f64::INFINITY), scaled, variance);
            }
            rows.store_per_row(MOMENTS, (state.high + state.low) * V::splat(1. / QUARTER));
            rows.store_per_row_at(MOMENTS, rows.array(MOMENTS).step, 1, variance);
        }
        row
    }

    #[inline(always)]
    fn store(&self, tile: &Tile, row: &RowResult<V>, [x, ..]: &mut Scratch<V>, whole: bool) {
        if !whole {
            tile.load(X, x);
        }
        for (strip, x) in tile.strips(x) {
            let (high, low) = (
                tile.broadcast(&row.high, strip),
                tile.broadcast(&row.low, strip),
            );
            let (slope, offset) = (
                tile.broadcast(&row.slope, strip),
                tile.broadcast(&row.offset, strip),
            );
            for x in x {
                *x = slope.mul_no_nan(*x * V::splat(QUARTER) - high - low) + offset;
            }
        }
        tile.store(OUT, x, &V::one());
    }
}
