//! Layer and RMS norm straight from contiguous rows, where all operands have one dtype.
//!
//! The variance comes from plain sums of `x` and `x²`. A row for which those overflow or cancel is refused.

mod gradient;

use std::marker::PhantomData;

use candle_core::{DType, WithDType};
use half::{bf16, f16};

use crate::cpu::dense::{SumThenMap, try_rows};
use crate::cpu::memory::Operands;
use crate::cpu::simd::Vector;
use crate::cpu::walk::Op;
use crate::cpu::welford::LEAST_LEFT;
use crate::job::{OUT, Rows, X};
use crate::kernels::norm::{BIAS, MEAN, Options, RESIDUAL, WEIGHT};
pub use gradient::{suits_gradient, try_gradient};

fn is_plain<V: Vector>(options: &Options, operands: &Operands) -> bool {
    let has = |slot| operands.has(slot);
    !V::IS_F64 && !options.is_activated() && has(OUT) && has(WEIGHT) && !has(MEAN) && !has(RESIDUAL)
}

/// Computes the output. For any other job it gives `fallback` back.
pub fn try_run<V: Vector, F: Op<V>>(
    options: &Options,
    fallback: F,
    rows: &Rows,
    operands: &Operands,
) -> Result<(), F> {
    // The mean of a few values is often too large beside their spread.
    if !is_plain::<V>(options, operands) || rows.run.size < V::LANES {
        return Err(fallback);
    }
    match operands[X].dtype {
        DType::F32 => try_as::<f32, V, F>(options, fallback, rows, operands),
        DType::F16 => try_as::<f16, V, F>(options, fallback, rows, operands),
        _ => try_as::<bf16, V, F>(options, fallback, rows, operands),
    }
}

fn try_as<T: WithDType, V: Vector, F: Op<V>>(
    options: &Options,
    fallback: F,
    rows: &Rows,
    operands: &Operands,
) -> Result<(), F> {
    let op = Forward::<T>::new(options);
    match operands.has(BIAS) {
        true => try_rows::<V, _, F, 3, 2>(op, fallback, rows, operands),
        false => try_rows::<V, _, F, 2, 2>(op, fallback, rows, operands),
    }
}

#[derive(Clone, Copy)]
struct Forward<T> {
    rms: bool,
    count: f64,
    eps: f64,
    weight_offset: f64,
    element: PhantomData<T>,
}

impl<T> Forward<T> {
    fn new(options: &Options) -> Self {
        Self {
            rms: options.rms,
            count: options.count as f64,
            eps: options.eps,
            weight_offset: options.weight_offset,
            element: PhantomData,
        }
    }
}

/// With two inputs there is no bias.
impl<T: WithDType, const M: usize> SumThenMap<M, 2> for Forward<T> {
    type Element = T;

    const INPUTS: [usize; M] = *[X, WEIGHT, BIAS].first_chunk().unwrap();
    const OUTPUT: usize = OUT;

    #[inline(always)]
    fn add<V: Vector>(self, inputs: [V; M], [sum, squares]: &mut [V; 2]) {
        let x = inputs[0];
        (*sum, *squares) = (*sum + x, x.mul_add(x, *squares));
    }

    #[inline(always)]
    fn finalize<V: Vector>(self, [sum, squares]: [V; 2]) -> [V; 2] {
        let (count, refused) = (V::splat(self.count), V::splat(f64::NAN));
        let mean = if self.rms { V::zero() } else { sum / count };
        let mean_square = squares / count;
        let variance = mean_square - mean * mean;
        let variance = variance.if_lt(mean_square * V::splat(LEAST_LEFT), refused, variance);
        let variance = variance + V::splat(self.eps);
        let scale = variance.if_finite(V::one() / variance.sqrt(), refused);
        [scale, V::zero() - mean * scale]
    }

    #[inline(always)]
    fn map<V: Vector>(self, inputs: [V; M], [scale, shift]: [V; 2]) -> V {
        let normalized = inputs[0].mul_add(scale, shift);
        let weight = inputs[1] + V::splat(self.weight_offset);
        match inputs.get(2) {
            Some(&bias) => normalized.mul_add(weight, bias),
            None => normalized * weight,
        }
    }
}
