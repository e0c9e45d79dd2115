//! [`Vector`] for the f32 and f64 registers of any instruction set.

use std::ops::{Add, Div, Mul, Sub};

use candle_core::WithDType;
use half::bf16;
use pulp::bytemuck::Zeroable;

use super::isa::{self, Isa, lanes, lanes_mut, padded};
use super::vector::{MAX_LANES, Vector};

#[derive(Clone, Copy)]
pub struct F32s<S: Isa>(S::f32s);

#[derive(Clone, Copy)]
pub struct F64s<S: Isa>(S::f64s);

macro_rules! operators {
    ($vector:ident: $($operator:ident $method:ident $pulp:ident),+) => {$(
        impl<S: Isa> $operator for $vector<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(S::token().$pulp(self.0, other.0))
            }
        }
    )+};
}

operators!(F32s: Add add add_f32s, Sub sub sub_f32s, Mul mul mul_f32s, Div div div_f32s);
operators!(F64s: Add add add_f64s, Sub sub sub_f64s, Mul mul mul_f64s, Div div div_f64s);

/// Without an instruction to scale by, the whole number takes the form of its power.
macro_rules! split_on_bits {
    ($vector:ident, $float:ident, $bits:ident) => {
        impl<S: Isa> $vector<S> {
            #[inline(always)]
            fn split_on_bits(self) -> (Self, Self) {
                let bias = f64::from($float::MAX_EXP - 1);
                // Adding this rounds to a whole number, and leaves it biased in the low bits.
                let rounder = Self::splat(1.5 / f64::from($float::EPSILON) + bias);
                // Its power is 0, where a subnormal one would be slow.
                let value = self.if_lt(Self::splat(1.5 - bias), Self::splat(-bias), self);
                let mut whole = value + rounder;
                let fraction = value - (whole - rounder);
                for bits in lanes_mut::<_, $bits>(&mut whole.0) {
                    *bits <<= $float::MANTISSA_DIGITS - 1;
                }
                (whole, fraction)
            }
        }
    };
}

split_on_bits!(F32s, f32, u32);
split_on_bits!(F64s, f64, u64);

/// The methods that differ only in the names of pulp's.
macro_rules! arithmetic {
    ($float:ident, $bits:ident: $splat:ident $mul_add:ident $and:ident $equal:ident $less:ident
     $select:ident $sum:ident $reduce_max:ident $max:ident $sqrt:ident) => {
        const LANES: usize = size_of::<Self>() / size_of::<$float>();
        const IS_F64: bool = size_of::<$float>() == 8;

        #[inline(always)]
        fn enable<R>(body: impl FnOnce() -> R) -> R {
            S::enable(body)
        }

        #[inline(always)]
        fn splat(value: f64) -> Self {
            Self(S::token().$splat(value as $float))
        }

        #[inline(always)]
        fn from_lanes(values: &[f64; MAX_LANES]) -> Self {
            let mut vector = Self::zero();
            for (i, lane) in lanes_mut(&mut vector.0).iter_mut().enumerate() {
                *lane = values[i] as $float;
            }
            vector
        }

        #[inline(always)]
        fn broadcast(&self, lane: usize) -> Self {
            Self(S::token().$splat(lanes(&self.0)[lane % Self::LANES]))
        }

        #[inline(always)]
        fn get(&self, lane: usize) -> f64 {
            lanes::<_, $float>(&self.0)[lane].into()
        }

        #[inline(always)]
        fn set(&mut self, lane: usize, value: f64) {
            lanes_mut(&mut self.0)[lane] = value as $float;
        }

        #[inline(always)]
        fn mul_add(self, factor: Self, term: Self) -> Self {
            Self(S::token().$mul_add(self.0, factor.0, term.0))
        }

        // pulp's own is only inlined by link-time optimisation, and is ten times slower without.
        #[inline(always)]
        fn abs(self) -> Self {
            let simd = S::token();
            Self(simd.$and(self.0, simd.$splat($float::from_bits($bits::MAX >> 1))))
        }

        #[inline(always)]
        fn sqrt(self) -> Self {
            Self(S::token().$sqrt(self.0))
        }

        #[inline(always)]
        fn max_nan(self, floor: Self) -> Self {
            match S::MAX_FAVOURS_SECOND {
                true => Self(S::token().$max(floor.0, self.0)),
                false => self.if_lt(floor, floor, self),
            }
        }

        #[inline(always)]
        fn if_eq(self, other: Self, then: Self, otherwise: Self) -> Self {
            let simd = S::token();
            Self(simd.$select(simd.$equal(self.0, other.0), then.0, otherwise.0))
        }

        #[inline(always)]
        fn if_lt(self, other: Self, then: Self, otherwise: Self) -> Self {
            let simd = S::token();
            Self(simd.$select(simd.$less(self.0, other.0), then.0, otherwise.0))
        }

        #[inline(always)]
        fn exponent(mut self) -> Self {
            // From this value on, the low bits of a float count in ones.
            let whole = 1. / $float::EPSILON;
            for bits in lanes_mut::<_, $bits>(&mut self.0) {
                *bits = *bits >> ($float::MANTISSA_DIGITS - 1) | whole.to_bits();
            }
            self - Self::splat(f64::from(whole) + f64::from($float::MAX_EXP - 1))
        }

        #[inline(always)]
        fn sum_of_lanes(self) -> f64 {
            S::token().$sum(self.0).into()
        }

        #[inline(always)]
        fn max_of_lanes(self) -> f64 {
            S::token().$reduce_max(self.0).into()
        }
    };
}

impl<S: Isa> Vector for F32s<S> {
    arithmetic!(f32, u32: splat_f32s mul_add_e_f32s and_f32s equal_f32s less_than_f32s
        select_f32s reduce_sum_f32s reduce_max_f32s max_f32s sqrt_f32s);

    #[inline(always)]
    fn split(self) -> (Self, Self) {
        match S::split(self.0) {
            Some([whole, fraction]) => (Self(whole), Self(fraction)),
            None => self.split_on_bits(),
        }
    }

    #[inline(always)]
    fn scale(self, whole: Self) -> Self {
        match S::scale(self.0, whole.0) {
            Some(scaled) => Self(scaled),
            None => self * whole,
        }
    }

    #[inline(always)]
    fn zip(self, other: Self) -> [Self; 2] {
        let [low, high] = S::zip(self.0, other.0);
        [Self(low), Self(high)]
    }

    #[inline(always)]
    unsafe fn load<T: WithDType>(from: *const T, count: usize) -> Self {
        // SAFETY: the contract is the caller's own.
        Self(unsafe { S::load(from, count) })
    }

    #[inline(always)]
    unsafe fn store<T: WithDType>(self, to: *mut T, count: usize) {
        // SAFETY: the contract is the caller's own.
        unsafe { S::store(self.0, to, count) }
    }

    #[inline(always)]
    unsafe fn load_bf16_pair(from: *const bf16) -> [Self; 2] {
        // SAFETY: the contract is the caller's own.
        let (simd, both) = (S::token(), unsafe {
            from.cast::<S::u32s>().read_unaligned()
        });
        let low = simd.wrapping_dyn_shl_u32s(both, simd.splat_u32s(16));
        let high = simd.and_u32s(both, simd.splat_u32s(0xffff_0000));
        [
            Self(simd.transmute_f32s_u32s(low)),
            Self(simd.transmute_f32s_u32s(high)),
        ]
    }

    #[inline(always)]
    unsafe fn store_bf16_pair([low, high]: [Self; 2], to: *mut bf16) {
        let (low, high) = (
            isa::round_to_bf16::<S>(low.0),
            isa::round_to_bf16::<S>(high.0),
        );
        let simd = S::token();
        let both = simd.or_u32s(low, simd.wrapping_dyn_shl_u32s(high, simd.splat_u32s(16)));
        // SAFETY: the contract is the caller's own.
        unsafe { to.cast::<S::u32s>().write_unaligned(both) }
    }
}

impl<S: Isa> Vector for F64s<S> {
    arithmetic!(f64, u64: splat_f64s mul_add_e_f64s and_f64s equal_f64s less_than_f64s
        select_f64s reduce_sum_f64s reduce_max_f64s max_f64s sqrt_f64s);

    #[inline(always)]
    fn split(self) -> (Self, Self) {
        self.split_on_bits()
    }

    #[inline(always)]
    fn scale(self, whole: Self) -> Self {
        self * whole
    }

    #[inline(always)]
    fn zip(self, other: Self) -> [Self; 2] {
        let [low, high] = isa::zip::<_, f64>(self.0, other.0);
        [Self(low), Self(high)]
    }

    #[inline(always)]
    unsafe fn load<T: WithDType>(from: *const T, count: usize) -> Self {
        let mut vector = S::f64s::zeroed();
        // SAFETY: the caller vouches for `count` elements.
        let values = unsafe { padded(from, count) };
        for (i, lane) in lanes_mut(&mut vector).iter_mut().enumerate() {
            *lane = values[i].to_f64();
        }
        Self(vector)
    }

    #[inline(always)]
    unsafe fn store<T: WithDType>(self, to: *mut T, count: usize) {
        for (i, &value) in lanes(&self.0)[..count].iter().enumerate() {
            // SAFETY: the caller vouches for `count` elements.
            unsafe { to.add(i).write(T::from_f64(value)) };
        }
    }
}
