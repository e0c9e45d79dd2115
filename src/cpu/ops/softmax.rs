//! Softmax and log-softmax, and their gradient.

use std::ops::Range;

use super::scores::{Finished, Scores};
use crate::cpu::math::power;
use crate::cpu::normaliser::Normaliser;
use crate::cpu::simd::Vector;
use crate::cpu::tile::Tile;
use crate::cpu::walk::{Op, Scratch};
use crate::job::kernels::X;
use crate::job::kernels::softmax::{Pass, UPSTREAM};

pub struct Softmax(pub Scores);

impl<V: Vector> Op<V> for Softmax {
    type State = Normaliser<V>;
    type Finished = Finished<V>;

    #[inline(always)]
    fn live(&self, rows: &Tile) -> Range<usize> {
        self.0.live(rows)
    }

    #[inline(always)]
    fn outside(&self) -> f64 {
        match self.0.options.log {
            true => f64::NEG_INFINITY,
            false => 0.,
        }
    }

    #[inline(always)]
    fn empty(&self) -> Self::State {
        Normaliser::empty()
    }

    /// Leaves the scores for logarithms, and otherwise their powers.
    #[inline(always)]
    fn fold(&self, tile: &Tile, [z, spare, ..]: &mut Scratch<V>) -> Self::State {
        #[inline(always)]
        fn keep_power<V: Vector>(_: usize, z: &mut V, _: V, power: V) -> V {
            *z = power;
            V::zero()
        }

        self.0.load(tile, z, spare);
        match self.0.options.log {
            true => Normaliser::exact(tile, z, self.0.rate()),
            false => Normaliser::of::<false>(tile, z, self.0.rate(), keep_power).0,
        }
    }

    #[inline(always)]
    fn merge(&self, _: &Tile, a: Self::State, b: Self::State) -> Self::State {
        a.merge(b, self.0.rate()).state
    }

    #[inline(always)]
    fn finish(&self, rows: &Tile, state: Self::State, _: &mut Scratch<V>) -> Finished<V> {
        self.0.finish(rows, state, self.0.options.log)
    }

    #[inline(always)]
    fn store(&self, tile: &Tile, row: &Finished<V>, [z, spare, ..]: &mut Scratch<V>, whole: bool) {
        let (scores, dropped) = (&self.0, V::neg_inf());
        let (unit, rate) = (V::splat(scores.unit), scores.rate());
        let finite = tile.all_finite(row.inverse);
        if !(whole && finite) {
            scores.load(tile, z, spare);
        }
        let mut factor = V::one();
        if scores.options.log {
            for z in z.iter_mut() {
                *z = z.if_eq(dropped, dropped, (*z - row.base) * unit - row.log_sum);
            }
        } else if !finite {
            for z in z.iter_mut() {
                *z = z.if_eq(
                    dropped,
                    V::zero(),
                    power((*z - row.base) * rate) * row.inverse,
                );
            }
        } else {
            factor = row.inverse;
            if !whole {
                for z in z.iter_mut() {
                    *z = power((*z - row.base) * rate);
                }
            }
        }
        tile.store(z, factor);
    }
}

/// `dz = p · (g − Σ p · g)`, or for logarithms `g − p · Σ g`.
pub struct Gradient(pub Scores);

impl<V: Vector> Op<V> for Gradient {
    /// With the sum in the formula, not yet normalised.
    type State = (Normaliser<V>, V);
    type Finished = (Finished<V>, V);

    #[inline(always)]
    fn live(&self, rows: &Tile) -> Range<usize> {
        self.0.live(rows)
    }

    #[inline(always)]
    fn empty(&self) -> Self::State {
        (Normaliser::empty(), V::zero())
    }

    #[inline(always)]
    fn fold(&self, tile: &Tile, [z, upstream, ..]: &mut Scratch<V>) -> Self::State {
        self.0.load(tile, z, upstream);
        tile.load(UPSTREAM, upstream);
        let (log, upstream) = (self.0.options.log, &upstream[..]);
        Normaliser::of::<false>(
            tile,
            z,
            self.0.rate(),
            #[inline(always)]
            |i, z, _, power| {
                let term = if log {
                    upstream[i]
                } else {
                    upstream[i] * power
                };
                // A dropped position may hold anything upstream.
                z.if_eq(V::neg_inf(), V::zero(), term)
            },
        )
    }

    #[inline(always)]
    fn merge(&self, _: &Tile, a: Self::State, b: Self::State) -> Self::State {
        let merged = a.0.merge(b.0, self.0.rate());
        let dot = match self.0.options.log {
            true => a.1 + b.1,
            false => a.1.mul_add(merged.factors[0], b.1 * merged.factors[1]),
        };
        (merged.state, dot)
    }

    #[inline(always)]
    fn finish(&self, rows: &Tile, (state, dot): Self::State, _: &mut Scratch<V>) -> Self::Finished {
        let row = self.0.finish(rows, state, false);
        let dot = dot * row.inverse;
        (row, dot)
    }

    #[inline(always)]
    fn store(&self, tile: &Tile, finished: &Self::Finished, scratch: &mut Scratch<V>, whole: bool) {
        let (scores, (row, dot), [z, upstream, ..]) = (&self.0, finished, scratch);
        if !whole {
            scores.load(tile, z, upstream);
            tile.load(UPSTREAM, upstream);
        }
        let (rate, log) = (scores.rate(), scores.options.log);
        for (z, &upstream) in z.iter_mut().zip(upstream.iter()) {
            let term = power((*z - row.base) * rate);
            let gradient = match log {
                true => upstream - term * *dot,
                false => term * row.inverse * (upstream - *dot),
            };
            *z = z.if_eq(V::neg_inf(), V::zero(), gradient);
        }

        let of_input = scores.options.pass == Pass::InputGradient;
        if let Some(cap) = scores.cap.filter(|_| of_input) {
            let x = upstream;
            tile.load(X, x);
            for (gradient, &x) in z.iter_mut().zip(x.iter()) {
                *gradient = gradient.weigh(cap.slope(x));
            }
        }
        tile.store(z, V::splat(if of_input { scores.scale } else { 1. }));
    }
}
