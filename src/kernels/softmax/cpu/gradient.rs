//! The softmax's gradient, from probabilities that it computes again.

use std::ops::Range;

use super::scores::{RowResult, Scores};
use crate::cpu::math::{cap_slope, exp2};
use crate::cpu::online_softmax::OnlineSoftmax;
use crate::cpu::simd::Vector;
use crate::cpu::view::{Prefetch, Scratch};
use crate::cpu::walk::{Op, Tile, TilePolicy};
use crate::job::{OUT, X};
use crate::kernels::softmax::{GRAD_OUT, GRAD_SINKS};

/// `dz = p · (g − Σ p · g)`, or for logarithms `g − p · Σ g`.
pub struct Gradient(pub Scores);

impl Gradient {
    /// What turns `dz` into the gradient that is wanted, but for the slope of a cap.
    #[inline(always)]
    pub fn factor(&self) -> f64 {
        if self.0.options.bias_gradient {
            1.
        } else {
            self.0.options.scale
        }
    }
}

#[inline(always)]
fn gradient<V: Vector>(log: bool, exp: V, grad_out: V, inverse: V, dot: V) -> V {
    match log {
        true => exp.mul_add(V::zero() - dot, grad_out),
        false => exp.mul_flushed(inverse * (grad_out - dot)),
    }
}

impl<V: Vector> Op<V> for Gradient {
    /// With the sum in the formula, not yet normalised.
    type State = (OnlineSoftmax<V>, V);
    type Result = (RowResult<V>, V);

    const POLICY: TilePolicy = TilePolicy::KeepsRow;

    #[inline(always)]
    fn active(&self, rows: &Tile) -> Range<usize> {
        self.0.active(rows)
    }

    #[inline(always)]
    fn empty(&self) -> Self::State {
        (OnlineSoftmax::empty(), V::zero())
    }

    /// Leaves `grad_out`, with 0 at dropped positions, in the first buffer and the exponentials in the
    /// second. Masking `grad_out` in place would take a masked store, which is very slow on AMD's AVX2.
    #[inline(always)]
    fn fold(&self, tile: &Tile, [z, grad_out, ..]: &mut Scratch<V>) -> Self::State {
        let max = self.0.load(tile, z, grad_out);
        tile.load(GRAD_OUT, grad_out);
        let (log, grad_out) = (self.0.options.log, &mut grad_out[..]);
        let [x, out] = tile.ahead_of_fold::<V>();
        OnlineSoftmax::visit::<false>(
            tile,
            z,
            max,
            self.0.rate(),
            [x, out, tile.ahead::<V>(GRAD_OUT, false)],
            #[inline(always)]
            |i, z, _, exp| {
                let kept = z.if_eq(V::neg_inf(), V::zero(), grad_out[i]);
                (*z, grad_out[i]) = (kept, exp);
                Some(if log { kept } else { exp.mul_flushed(kept) })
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
    fn finalize(&self, rows: &Tile, (state, dot): Self::State, _: &mut Scratch<V>) -> Self::Result {
        let row = self.0.finalize(rows, state, false);
        let (sum, dot) = (dot, dot * row.inverse);
        let through_sink = if self.0.options.log { sum } else { dot };
        rows.store_per_row(
            GRAD_SINKS,
            V::zero() - row.sink_probability.mul_no_nan(through_sink),
        );
        (row, dot)
    }

    #[inline(always)]
    fn store(&self, tile: &Tile, result: &Self::Result, scratch: &mut Scratch<V>, whole: bool) {
        let (scores, (row, dot), [z, grad_out, ..]) = (&self.0, result, scratch);
        let (rate, log) = (scores.rate(), scores.options.log);
        // An exponential of 0 makes a gradient of 0 only if `g − dot` cannot overflow.
        let reuses = whole && (*dot * *dot).is_finite();
        if !reuses {
            scores.load(tile, z, grad_out);
            tile.load(GRAD_OUT, grad_out);
        }
        let [x, out] = tile.ahead_of_store::<V>();
        let ahead = [x, out, tile.ahead::<V>(GRAD_OUT, false)];
        for ((strip, z), (_, grad_out)) in tile.strips(z).zip(tile.strips(grad_out)) {
            let (inverse, dot) = (
                tile.broadcast(&row.inverse, strip),
                tile.broadcast(dot, strip),
            );
            if reuses {
                for (kept, &mut exp) in z.iter_mut().zip(grad_out) {
                    *kept = gradient(log, exp, *kept, inverse, dot);
                }
            } else {
                let (base, mut ahead) = (tile.broadcast(&row.base, strip), ahead.strip(strip));
                for (z, &mut grad_out) in z.iter_mut().zip(grad_out) {
                    ahead.next();
                    let gradient = gradient(log, exp2((*z - base) * rate), grad_out, inverse, dot);
                    *z = z.if_eq(V::neg_inf(), V::zero(), gradient);
                }
            }
        }

        let of_input = !scores.options.bias_gradient;
        if let Some(cap) = &scores.options.scaling.cap().copied().filter(|_| of_input) {
            let x = grad_out;
            tile.load(X, x);
            for (gradient, &x) in z.iter_mut().zip(x.iter()) {
                *gradient = gradient.mul_no_nan(cap_slope(cap, x));
            }
        }
        tile.store(OUT, z, &V::splat(self.factor()));
    }
}
