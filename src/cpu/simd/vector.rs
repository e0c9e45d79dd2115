//! The interface that every kernel computes with.

use std::ops::{Add, Div, Mul, Sub};

use candle_core::WithDType;
use half::bf16;

pub const MAX_LANES: usize = 16;

/// Lanes of f32 or f64. Single values come and go as f64, which holds either exactly.
pub trait Vector:
    Copy
    + Send
    + Sync
    + 'static
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
{
    const LANES: usize;
    const IS_F64: bool;

    /// Runs `body` with the vector's instructions switched on, in a function of its own.
    fn enable<R>(body: impl FnOnce() -> R) -> R;

    fn splat(value: f64) -> Self;
    fn from_lanes(values: &[f64; MAX_LANES]) -> Self;
    /// Every lane with the value of this one.
    fn broadcast(&self, lane: usize) -> Self;
    fn get(&self, lane: usize) -> f64;
    fn set(&mut self, lane: usize, value: f64);

    /// `self · factor + term`, which may be rounded once or twice.
    fn mul_add(self, factor: Self, term: Self) -> Self;
    fn abs(self) -> Self;
    fn sqrt(self) -> Self;
    /// The larger of the two, or `self` if either is NaN.
    fn max_nan(self, floor: Self) -> Self;
    fn if_eq(self, other: Self, then: Self, otherwise: Self) -> Self;
    fn if_lt(self, other: Self, then: Self, otherwise: Self) -> Self;
    /// The nearest whole number to a value that is at most 0, in a form for [`Self::scale`] alone,
    /// and the remainder, which is finite for −inf.
    fn split(self) -> (Self, Self);
    /// `self · 2^whole`, which is 0 for a power that is subnormal, or nearly.
    fn scale(self, whole: Self) -> Self;
    /// `floor(log2(self))`, of a positive and normal value.
    fn exponent(self) -> Self;

    fn sum_of_lanes(self) -> f64;
    /// No lane may be NaN.
    fn max_of_lanes(self) -> f64;
    /// The lanes of both in turn.
    fn zip(self, other: Self) -> [Self; 2];

    /// Converts `count` elements, and leaves 0 in the other lanes.
    ///
    /// # Safety
    /// They must be readable, and no more than `LANES`.
    unsafe fn load<T: WithDType>(from: *const T, count: usize) -> Self;

    /// Rounds the first `count` lanes to a float dtype.
    ///
    /// # Safety
    /// That many elements must be writable, and no more than `LANES`.
    unsafe fn store<T: WithDType>(self, to: *mut T, count: usize);

    /// Converts `2 · LANES` values with no shuffle, and so in an order that only
    /// [`Self::store_bf16_pair`] knows. The lanes must be f32.
    ///
    /// # Safety
    /// They must be readable.
    unsafe fn load_bf16_pair(_from: *const bf16) -> [Self; 2] {
        unreachable!("the lanes are not f32")
    }

    /// # Safety
    /// `2 · LANES` elements must be writable.
    unsafe fn store_bf16_pair(_pair: [Self; 2], _to: *mut bf16) {
        unreachable!("the lanes are not f32")
    }

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0.)
    }

    #[inline(always)]
    fn one() -> Self {
        Self::splat(1.)
    }

    #[inline(always)]
    fn neg_inf() -> Self {
        Self::splat(f64::NEG_INFINITY)
    }

    /// Each lane's own number.
    #[inline(always)]
    fn iota() -> Self {
        Self::from_lanes(&[
            0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.,
        ])
    }

    #[inline(always)]
    fn if_finite(self, then: Self, otherwise: Self) -> Self {
        let inf = Self::splat(f64::INFINITY);
        self.abs().if_lt(inf, then, otherwise)
    }

    /// Whether every lane is.
    #[inline(always)]
    fn is_finite(self) -> bool {
        (self * Self::zero()).sum_of_lanes() == 0.
    }

    /// The least size whose product with `self` is not subnormal, if `self` is below 1, and otherwise 0.
    #[inline(always)]
    fn least_factor(self) -> Self {
        let size = self.abs();
        size.if_lt(Self::one(), least_normal::<Self>() / size, Self::zero())
    }

    #[inline(always)]
    fn flush_below(self, least: Self) -> Self {
        self.abs().if_lt(least, Self::zero(), self)
    }

    /// A product that is 0 rather than subnormal, which would take Intel's cores a hundred cycles.
    #[inline(always)]
    fn mul_flushed(self, other: Self) -> Self {
        let lift = Self::splat((1u128 << 64) as f64);
        let lifted = (self * lift * other).abs();
        lifted.if_lt(least_normal::<Self>() * lift, Self::zero(), self) * other
    }

    /// A product in which a weight of 0 wins over an infinity or a NaN.
    #[inline(always)]
    fn mul_no_nan(self, value: Self) -> Self {
        self.if_eq(Self::zero(), Self::zero(), self * value)
    }
}

#[inline(always)]
fn least_normal<V: Vector>() -> V {
    V::splat(if V::IS_F64 {
        f64::MIN_POSITIVE
    } else {
        f32::MIN_POSITIVE.into()
    })
}

/// Turns the rows of a square of `LANES` vectors into its columns.
#[inline(always)]
pub fn transpose<V: Vector>(mut square: [V; MAX_LANES]) -> [V; MAX_LANES] {
    for _ in 0..const { V::LANES.ilog2() } {
        let before = square;
        for i in 0..V::LANES / 2 {
            [square[2 * i], square[2 * i + 1]] = before[i].zip(before[i + V::LANES / 2]);
        }
    }
    square
}

/// Runs an expression with the instructions of the vector `V`.
macro_rules! enabled {
    ($body:expr) => {
        V::enable(
            #[inline(always)]
            || $body,
        )
    };
}

pub(crate) use enabled;
