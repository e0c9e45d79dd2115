//! Softmax and log-softmax.

mod gradient;
mod saved;
mod scores;
mod short;

use std::ops::Range;

use crate::cpu::CpuKernel;
use crate::cpu::dense::try_map;
use crate::cpu::math::{exp2, half_gap};
use crate::cpu::memory::Operands;
use crate::cpu::online_softmax::{OnlineSoftmax, exponentiate, try_store_exps};
use crate::cpu::simd::Vector;
use crate::cpu::view::Scratch;
use crate::cpu::walk::{Op, Tile, TilePolicy, walk};
use crate::job::{OUT, Rows, X};
use crate::kernels::softmax::{GRAD_OUT, Options};
use scores::{RowResult, Scores};

impl CpuKernel for Options {
    fn run<V: Vector>(&self, rows: &Rows, operands: &Operands) {
        let scores = Scores::new(*self, operands);
        if operands.has(GRAD_OUT) {
            saved::gradient::<V>(gradient::Gradient(scores), rows, operands);
        } else if !short::try_run::<V>(&scores, rows, operands) {
            walk::<V, _>(Softmax(scores), rows, operands);
        }
    }
}

struct Softmax(Scores);

impl<V: Vector> Op<V> for Softmax {
    type State = OnlineSoftmax<V>;
    type Result = RowResult<V>;

    const POLICY: TilePolicy = TilePolicy::KeepsRow;

    #[inline(always)]
    fn active(&self, rows: &Tile) -> Range<usize> {
        self.0.active(rows)
    }

    #[inline(always)]
    fn fill_value(&self) -> f64 {
        match self.0.options.log {
            true => f64::NEG_INFINITY,
            false => 0.,
        }
    }

    #[inline(always)]
    fn empty(&self) -> Self::State {
        OnlineSoftmax::empty()
    }

    /// Leaves the scores for logarithms, and otherwise their exponentials.
    #[inline(always)]
    fn fold(&self, tile: &Tile, [z, spare, ..]: &mut Scratch<V>) -> Self::State {
        let max = self.0.load(tile, z, spare);

        match self.0.options.log {
            true => OnlineSoftmax::of::<true, false>(tile, z, max, self.0.rate()),
            false => OnlineSoftmax::of::<false, true>(tile, z, max, self.0.rate()),
        }
    }

    #[inline(always)]
    fn merge(&self, _: &Tile, a: Self::State, b: Self::State) -> Self::State {
        a.merge(b, self.0.rate()).state
    }

    #[inline(always)]
    fn finalize(&self, rows: &Tile, state: Self::State, _: &mut Scratch<V>) -> RowResult<V> {
        self.0.finalize(rows, state, self.0.options.log)
    }

    #[inline(always)]
    fn store(&self, tile: &Tile, row: &RowResult<V>, [z, spare, ..]: &mut Scratch<V>, whole: bool) {
        let (scores, dropped) = (&self.0, V::neg_inf());
        let (per_half, rate) = (V::splat(-2. * scores.options.scaling.unit), scores.rate());
        let finite = row.inverse.is_finite();
        if !whole && finite && scores.are_plain(tile) {
            let stored = match scores.options.log {
                true => try_map(
                    tile,
                    [X, OUT],
                    &[row.base, per_half, row.log_sum],
                    #[inline(always)]
                    |[z], [base, per_half, log_sum]| half_gap(base, z) * per_half - log_sum,
                ),
                false => try_store_exps(tile, &row.base, &rate, &row.inverse),
            };
            if stored {
                return;
            }
        }
        if !(whole && finite) {
            scores.load(tile, z, spare);
        }
        if finite && !scores.options.log {
            if !whole {
                exponentiate(tile, z, &row.base, rate, tile.ahead_of_store::<V>());
            }
            return tile.store(OUT, z, &row.inverse);
        }
        for (strip, z) in tile.strips(z) {
            let base = tile.broadcast(&row.base, strip);
            if scores.options.log {
                let log_sum = tile.broadcast(&row.log_sum, strip);
                for z in z {
                    *z = z.if_eq(dropped, dropped, half_gap(base, *z) * per_half - log_sum);
                }
            } else {
                let inverse = tile.broadcast(&row.inverse, strip);
                for z in z {
                    *z = z.if_eq(dropped, V::zero(), exp2((*z - base) * rate) * inverse);
                }
            }
        }
        tile.store(OUT, z, &V::one());
    }
}
