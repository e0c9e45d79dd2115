//! Mean and variance, and their gradient.

use crate::cpu::CpuKernel;
use crate::cpu::columns::{Matrices, Moments, Panel};
use crate::cpu::memory::Operands;
use crate::cpu::simd::Vector;
use crate::cpu::view::Scratch;
use crate::cpu::walk::{Op, Tile, TilePolicy, walk};
use crate::cpu::welford::{QUARTER, Welford, small};
use crate::job::{OUT, Rows, X};
use crate::kernels::moments::{GRAD_MEAN, GRAD_VARIANCE, MOMENTS, Options};

impl CpuKernel for Options {
    fn run<V: Vector>(&self, rows: &Rows, operands: &Operands) {
        match Matrices::of::<V>(rows, operands, &[X, OUT]) {
            Some(matrices) => {
                drop(matrices.each_panel::<V, _>(|it| self.take_panel::<V>(it, operands)))
            }
            None => walk::<V, _>(*self, rows, operands),
        }
    }
}

impl Options {
    fn take_panel<V: Vector>(&self, panel: &Panel, operands: &Operands) {
        let moments = panel.moments::<V>();
        if let Some(array) = operands.get(MOMENTS) {
            for (at, own) in (array.offset + panel.first_row..).zip(moments) {
                array.set_float(at, own.mean);
                array.set_float(at + array.step, own.squares / self.divisor);
            }
            return;
        }
        let of_group = |(group, own): (usize, &Moments)| {
            let grad_out = |slot| operands[slot].float(panel.at(slot, group, 0));
            let slope = match grad_out(GRAD_VARIANCE) {
                0. => 0.,
                factor => factor * 2. / QUARTER / self.divisor,
            };
            let high = f64::from((own.mean * QUARTER) as f32);
            [
                high,
                own.mean * QUARTER - high,
                grad_out(GRAD_MEAN) / self.count,
                slope,
            ]
        };
        let rows: Vec<_> = moments.iter().enumerate().map(of_group).collect();
        let table = panel.table::<V, 4>(|group, _| rows[group]);
        panel.map(
            [X],
            &table,
            #[inline(always)]
            |values, [x]| gradient(x, values),
        );
    }
}

/// The mean is `4 · (high + low)`.
#[inline(always)]
fn gradient<V: Vector>(x: V, [high, low, offset, slope]: [V; 4]) -> V {
    slope.mul_no_nan(x * V::splat(QUARTER) - high - low) + offset
}

impl<V: Vector> Op<V> for Options {
    type State = Welford<V>;
    /// What [`gradient`] needs.
    type Result = [V; 4];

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
    fn finalize(&self, rows: &Tile, state: Welford<V>, _: &mut Scratch<V>) -> [V; 4] {
        let divisor = V::splat(self.divisor);
        let (mut offset, mut slope) = (V::zero(), V::zero());
        if rows.has(OUT) {
            let grad_out: V = rows.per_row(GRAD_VARIANCE);
            offset = rows.per_row::<V>(GRAD_MEAN) / V::splat(self.count);
            slope = grad_out.mul_no_nan(V::splat(2. / QUARTER) / divisor);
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
        [state.high, state.low, offset, slope]
    }

    #[inline(always)]
    fn store(&self, tile: &Tile, by_row: &[V; 4], [x, ..]: &mut Scratch<V>, whole: bool) {
        if !whole {
            tile.load(X, x);
        }
        for (strip, x) in tile.strips(x) {
            let values = tile.broadcast_all(by_row, strip);
            for x in x {
                *x = gradient(*x, values);
            }
        }
        tile.store(OUT, x, &V::one());
    }
}
