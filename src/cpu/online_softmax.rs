//! The state of a softmax: `Σ 2^(rate · (z − max)) = 1 + rest`.
//!
//! Leaving the max's own term out is what lets a confident row keep its digits. A row with nothing
//! in it has max −inf and rest −1, and a NaN or +inf makes rest NaN.

use super::dense::try_map;
use super::math::{exp2, ln_1p_parts, underflow};
use super::simd::{Vector, enabled};
use super::view::{Buffer, Prefetch};
use super::walk::Tile;
use crate::job::{OUT, X};

#[derive(Clone, Copy)]
pub struct OnlineSoftmax<V> {
    pub max: V,
    pub rest: V,
}

/// Two states as one, with what it takes to merge the sums that go with them.
pub struct Merged<V> {
    pub state: OnlineSoftmax<V>,
    /// The exponents by which the terms of each side shrink, and their exponentials.
    pub exponents: [V; 2],
    pub factors: [V; 2],
}

impl<V: Vector> OnlineSoftmax<V> {
    #[inline(always)]
    pub fn empty() -> Self {
        let (max, rest) = (V::neg_inf(), V::splat(-1.));
        Self { max, rest }
    }

    /// The state of a tile with this max, and the sums of what `visit(index, z, exponent, exp)` returns.
    ///
    /// Without `EXACT` a rest below the last place of 1 is lost, which probabilities cannot show
    /// but their logarithms do.
    #[inline(always)]
    pub fn visit<const EXACT: bool>(
        tile: &Tile,
        z: &mut [V],
        max: V,
        rate: V,
        ahead: impl Prefetch,
        mut visit: impl FnMut(usize, &mut V, V, V) -> Option<V>,
    ) -> (Self, V) {
        let mut state = Self::empty();
        state.max = max;
        let [sum, ties, visited] = tile.sums(
            z,
            state.base(),
            ahead,
            #[inline(always)]
            |i, z, base, [sum, ties, visited]| {
                let exponent = (*z - base) * rate;
                let term = exp2(exponent);
                if EXACT {
                    *ties = z.if_eq(base, *ties + term, *ties);
                    *sum = *sum + z.if_eq(base, V::zero(), term);
                } else {
                    *sum = *sum + term;
                }
                if let Some(value) = visit(i, z, exponent, term) {
                    *visited = *visited + value;
                }
            },
        );
        if EXACT {
            state.rest = state.rest + ties;
        }
        state.rest = state.rest + sum;
        (state, visited)
    }

    /// The state of a tile with this max. If `KEEPS_EXPS`, they replace the scores.
    #[inline(always)]
    pub fn of<const EXACT: bool, const KEEPS_EXPS: bool>(
        tile: &Tile,
        z: &mut [V],
        max: V,
        rate: V,
    ) -> Self {
        let ahead = tile.ahead_of_fold::<V>();
        let (state, _) = Self::visit::<EXACT>(
            tile,
            z,
            max,
            rate,
            ahead,
            #[inline(always)]
            |_, z, _, exp| {
                if KEEPS_EXPS {
                    *z = exp;
                }
                None
            },
        );
        state
    }

    /// Makes the max NaN where the tile's input has one, so that a max of +inf means there is none.
    #[inline(always)]
    pub fn mark_nan(&mut self, tile: &Tile, spare: &mut Buffer<V>) {
        if self.rest.is_finite() {
            return;
        }
        tile.load(X, spare);
        for x in spare.iter_mut() {
            *x = x.if_eq(*x, V::zero(), *x);
        }
        tile.pad(spare, V::zero());
        self.max = self.max + tile.sum(spare);
    }

    #[inline(always)]
    pub fn merge(self, other: Self, rate: V) -> Merged<V> {
        let (a, b, zero, one) = (self.max, other.max, V::zero(), V::one());
        // Two empty states differ by NaN, which this drops.
        let exponent = underflow::<V>().max_nan(zero - (a - b).abs() * rate);
        let factor = exp2(exponent);
        let winner = a.if_lt(b, other.rest, self.rest);
        let loser = a.if_lt(b, self.rest, other.rest);
        Merged {
            state: Self {
                max: b.if_eq(b, a.max_nan(b), b),
                rest: (loser + one).mul_add(factor, winner),
            },
            exponents: [a.if_lt(b, exponent, zero), a.if_lt(b, zero, exponent)],
            factors: [a.if_lt(b, factor, one), a.if_lt(b, one, factor)],
        }
    }

    #[inline(always)]
    pub fn if_empty(self, then: V, otherwise: V) -> V {
        self.rest.if_eq(V::splat(-1.), then, otherwise)
    }

    /// What to subtract from a value. It is finite for an empty row, since −inf − −inf is NaN.
    #[inline(always)]
    pub fn base(self) -> V {
        self.max.if_eq(V::neg_inf(), V::zero(), self.max)
    }

    /// 0 for an empty row, so that its probabilities are 0.
    #[inline(always)]
    pub fn inverse(self) -> V {
        self.if_empty(V::zero(), V::one() / (V::one() + self.rest))
    }

    /// 0 for an empty row, so that its log-probabilities are −inf.
    #[inline(always)]
    pub fn log_sum(self) -> V {
        let (high, low) = ln_1p_parts(self.rest.max_nan(V::zero()));
        high + low
    }

    /// The max and the logarithm cancel for a row of log-probabilities, so the exact part goes first.
    #[inline(always)]
    pub fn log_sum_exp(self, unit: V) -> V {
        let (high, low) = ln_1p_parts(self.rest.max_nan(V::zero()));
        let sum = self.max.mul_add(unit, high) + low;
        self.max.if_eq(V::splat(f64::INFINITY), self.max, sum)
    }
}

/// Replaces each score by its exponential, given the base of each row.
#[inline(always)]
pub fn exponentiate<V: Vector>(tile: &Tile, z: &mut [V], base: &V, rate: V, ahead: impl Prefetch) {
    for (strip, z) in tile.strips(z) {
        let (base, mut ahead) = (tile.broadcast(base, strip), ahead.strip(strip));
        for z in z {
            ahead.next();
            *z = exp2((*z - base) * rate);
        }
    }
}

/// Writes `exp · factor` for each element of the input in one pass, if the layouts allow it.
pub fn try_store_exps<V: Vector>(tile: &Tile, base: &V, rate: &V, factor: &V) -> bool {
    try_map(
        tile,
        [X, OUT],
        &[*base, *rate, *factor, enabled!(factor.least_factor())],
        #[inline(always)]
        |[x], [base, rate, factor, least]| exp2((x - base) * rate).flush_below(least) * factor,
    )
}
