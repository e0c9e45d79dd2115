//! The few functions that the kernels need, on vectors.

use std::f64::consts::{LN_2, LOG2_E, SQRT_2};

use super::simd::Vector;
use crate::job::scaling::{Cap, linear_below};

/// `(2^f − 1) / f` for `|f| ≤ 1/2`, fitted to give `2^f` within 1e-7 of itself.
const EXP2_F32: [f64; 5] = [
    6.931469776e-01,
    2.402224209e-01,
    5.550733727e-02,
    9.671512580e-03,
    1.326473266e-03,
];

/// The same, interpolated at Chebyshev's nodes, to give `2^f − 1` as precisely.
const EXP2_M1_F32: [f64; 6] = [
    LN_2,
    2.402265076e-01,
    5.550357114e-02,
    9.618082557e-03,
    1.339086336e-03,
    1.545316294e-04,
];

/// The same, by Taylor's series.
const EXP2_F64: [f64; 12] = {
    let (mut terms, mut i) = ([LN_2; 12], 1);
    while i < terms.len() {
        terms[i] = terms[i - 1] * LN_2 / (i + 1) as f64;
        i += 1;
    }
    terms
};

/// `2 · atanh(s) / s`, in powers of `s²`.
const LOGARITHM: [f64; 11] = {
    let (mut terms, mut i) = ([0.; 11], 0);
    while i < terms.len() {
        terms[i] = 2. / (2 * i + 1) as f64;
        i += 1;
    }
    terms
};

/// So few bits of ln 2 that a whole multiple is exact.
const LN_2_HIGH: f64 = 0.693_145_751_953_125;

#[inline(always)]
fn polynomial<V: Vector>(x: V, terms: &[f64]) -> V {
    let mut sum = V::splat(terms[terms.len() - 1]);
    for i in (0..terms.len() - 1).rev() {
        sum = sum.mul_add(x, V::splat(terms[i]));
    }
    sum
}

/// An exponent whose power is exactly 0.
#[inline(always)]
pub fn underflow<V: Vector>() -> V {
    V::splat(-2000.)
}

#[inline(always)]
pub fn lowest<V: Vector>() -> V {
    V::splat(if V::IS_F64 { f64::MIN } else { f32::MIN.into() })
}

/// `(base − z) / 2`, which unlike the whole gap cannot overflow.
#[inline(always)]
pub fn half_gap<V: Vector>(base: V, z: V) -> V {
    z.mul_add(V::splat(-0.5), base * V::splat(0.5))
}

/// `2^exponent`, of an exponent that is at most 0, or NaN. It is exactly 1 at 0, and 0 at −inf.
#[inline(always)]
pub fn exp2<V: Vector>(exponent: V) -> V {
    let (whole, fraction) = exponent.split();
    let slope = polynomial(fraction, if V::IS_F64 { &EXP2_F64 } else { &EXP2_F32 });
    fraction.mul_add(slope, V::one()).scale(whole)
}

/// `2^exponent − 1`, which is precise near 0 too.
#[inline(always)]
fn exp2_m1<V: Vector>(exponent: V) -> V {
    let (whole, fraction) = exponent.split();
    let slope = polynomial(fraction, if V::IS_F64 { &EXP2_F64 } else { &EXP2_M1_F32 });
    let scale = V::one().scale(whole);
    (fraction * slope).mul_add(scale, scale - V::one())
}

/// `ln(1 + x)` of a finite `x ≥ 0` or NaN, as an exact multiple of nearly ln 2 and the remainder.
#[inline(always)]
pub fn ln_1p_parts<V: Vector>(x: V) -> (V, V) {
    let sum = x + V::one();
    let twos = (sum * V::splat(SQRT_2)).exponent();
    let (shrink, _) = (V::zero() - twos).split();
    let fraction = twos.if_eq(V::zero(), x, sum.scale(shrink) - V::one());
    // `scale` may have dropped a NaN.
    let fraction = x.mul_add(V::zero(), fraction);
    let s = fraction / (fraction + V::splat(2.));
    let series = polynomial(s * s, &LOGARITHM[..if V::IS_F64 { 11 } else { 5 }]);
    let low = s.mul_add(series, twos * V::splat(LN_2 - LN_2_HIGH));
    (twos * V::splat(LN_2_HIGH), low)
}

/// `−2 · |u|` in base 2.
#[inline(always)]
fn cap_exponent<V: Vector>(cap: &Cap, x: V) -> V {
    match cap.cheap {
        true => x.abs() * V::splat(-cap.rate),
        false => x.abs() * V::splat(cap.ratio[0]) * V::splat(cap.ratio[1]) * V::splat(-2. * LOG2_E),
    }
}

/// `limit · tanh(u)`, which leaves ±inf as they are.
#[inline(always)]
pub fn capped<V: Vector>(cap: &Cap, x: V) -> V {
    let exponent = cap_exponent(cap, x);
    let less_one = exp2_m1(exponent);
    let limit = x.if_lt(V::zero(), V::splat(cap.limit), V::splat(-cap.limit));
    let mut value = less_one / (less_one + V::splat(2.)) * limit;
    if !cap.cheap {
        let linear = x * V::splat(cap.linear[0]) * V::splat(cap.linear[1]);
        value = V::splat(-2. * LOG2_E * linear_below(V::IS_F64)).if_lt(exponent, linear, value);
    }
    x.if_finite(value, x)
}

/// The slope of the tanh.
#[inline(always)]
pub fn cap_slope<V: Vector>(cap: &Cap, x: V) -> V {
    let decay = exp2(cap_exponent(cap, x));
    let sum = decay + V::one();
    V::splat(4.) * decay / (sum * sum)
}
