//! The softmax's gradient from the probabilities that the forward pass saved, which needs no `exp2`.
//!
//! `dz = p · (g − Σ p · g)`. With `t = p · g`, a row's sums are the first `N` of `Σ t`, `Σ p`, `Σ p²`,
//! `Σ |t|`, `Σ t²` and `Σ g²`. The later ones bound the error that comes from rounding `p`, and a row
//! where that is too large is recomputed from `x`.

use std::marker::PhantomData;

use candle_core::{DType, WithDType};
use half::{bf16, f16};

use super::gradient::Gradient;
use crate::cpu::dense::{SumThenMap, sum_then_map};
use crate::cpu::memory::Operands;
use crate::cpu::simd::Vector;
use crate::cpu::walk::walk;
use crate::job::{OUT, Rows};
use crate::kernels::softmax::{GRAD_OUT, RESULT, SINKS};

/// The number of sums for `p` in the accumulator's dtype.
const EXACT: usize = 1;
/// For a row of bf16 no wider than [`SAFE_BF16_WIDTH`].
const NARROW_BF16: usize = 2;
/// For a wider one.
const WIDE_BF16: usize = 5;
/// For f16, whose small probabilities underflow.
const F16: usize = 6;

/// A relative error of `u` in `p` moves a row of `dz` by up to `u · (2‖dz‖ + ‖t‖ + ‖p‖ · Σ |t|)`. For
/// bf16 that is within the gradient's error bound if the row is no wider than this, or if
/// `‖p‖ · Σ |t| ≤ 4 · ‖t‖`.
const SAFE_BF16_WIDTH: usize = 64;
/// In wider rows of f16, too many probabilities underflow for the saved ones to be worth trying.
const MAX_F16_WIDTH: usize = 8192;
/// The largest error of an f16 probability that underflows, 2⁻²⁵, in units of `u`, which is 2⁻¹¹.
const UNDERFLOW: f64 = 1. / 16384.;

/// Uses the saved result if the job allows that, and otherwise `recompute`.
pub fn gradient<V: Vector>(recompute: Gradient, rows: &Rows, operands: &Operands) {
    let options = recompute.0.options;
    let saved = operands
        .get(RESULT)
        .filter(|_| !options.log && !options.scaling.capped);
    // A sink would hide how far rounding has moved `Σ p` from 1.
    let (half, width) = (!V::IS_F64 && !operands.has(SINKS), rows.run.size);
    let run = match saved.map(|result| result.dtype) {
        Some(DType::F64) if V::IS_F64 => run::<f64, V, EXACT>,
        Some(DType::F32) if !V::IS_F64 => run::<f32, V, EXACT>,
        Some(DType::BF16) if half && width <= SAFE_BF16_WIDTH => run::<bf16, V, NARROW_BF16>,
        Some(DType::BF16) if half => run::<bf16, V, WIDE_BF16>,
        Some(DType::F16) if half && width <= MAX_F16_WIDTH => run::<f16, V, F16>,
        _ => walk::<V, Gradient>,
    };
    run(recompute, rows, operands)
}

fn run<T: WithDType, V: Vector, const N: usize>(
    recompute: Gradient,
    rows: &Rows,
    operands: &Operands,
) {
    let op = FromSaved::<T, N> {
        factor: recompute.factor(),
        banded: recompute.0.banded,
        root_width: (rows.run.size as f64).sqrt(),
        dtype: PhantomData,
    };
    sum_then_map::<V, _, _, 2, N>(op, recompute, rows, operands)
}

#[derive(Clone, Copy)]
struct FromSaved<T, const N: usize> {
    factor: f64,
    banded: bool,
    root_width: f64,
    dtype: PhantomData<T>,
}

impl<T: WithDType, const N: usize> SumThenMap<2, N> for FromSaved<T, N> {
    type Element = T;

    const INPUTS: [usize; 2] = [RESULT, GRAD_OUT];
    const OUTPUT: usize = OUT;

    fn skips_columns(self) -> bool {
        self.banded
    }

    #[inline(always)]
    fn add<V: Vector>(self, [p, g]: [V; 2], sums: &mut [V; N]) {
        let sums = &mut sums[..];
        sums[0] = p.mul_add(g, sums[0]);
        if N >= NARROW_BF16 {
            sums[1] = sums[1] + p;
        }
        if N >= WIDE_BF16 {
            let t = p.mul_flushed(g);
            sums[2] = p.mul_add(p, sums[2]);
            sums[3] = sums[3] + t.abs();
            sums[4] = t.mul_add(t, sums[4]);
        }
        if N >= F16 {
            sums[5] = g.mul_add(g, sums[5]);
        }
    }

    /// Only the first value is used: `Σ p · g`.
    #[inline(always)]
    fn finalize<V: Vector>(self, sums: [V; N]) -> [V; N] {
        let (sums, refused) = (&sums[..], V::neg_inf());
        let mut dot = sums[0];
        // Catches a non-finite `g` at a masked position, and a sum for which `g − dot` could overflow.
        let mut check = dot * dot;
        if N >= NARROW_BF16 {
            // Renormalising cancels the rounding of a probability near 1. An empty row sums to 0.
            dot = dot / sums[1].max_nan(V::splat(0.5));
        }
        if N == WIDE_BF16 {
            let limit = V::splat(16.) * sums[4] / sums[3];
            check = limit.if_lt(sums[2] * sums[3], refused, check + sums[4]);
        }
        if N == F16 {
            // The factor multiplies the gradient, and so its error, but not all of its error bound.
            let underflow = V::splat(UNDERFLOW * self.factor.max(1.));
            // An error of `e` in each `p` moves `dz` by up to `e · ‖g − dot‖ · (1 + √width · ‖p‖)`.
            // The bound is four times `u` here, which leaves `3 · ‖t‖` for both errors.
            let (root, p_norm) = (V::splat(self.root_width), sums[2].sqrt());
            let gain = root.mul_add(dot.abs(), sums[5].sqrt()) * root.mul_add(p_norm, V::one());
            let error = gain.mul_add(underflow, p_norm * sums[3]);
            check = (V::splat(3.) * sums[4].sqrt()).if_lt(error, refused, check + error);
        }
        [check.if_finite(dot, refused); N]
    }

    #[inline(always)]
    fn map<V: Vector>(self, [p, g]: [V; 2], values: [V; N]) -> V {
        match self.factor == 1. {
            true => p.mul_flushed(g - values[0]),
            false => p
                .mul_flushed(V::splat(self.factor))
                .mul_flushed(g - values[0]),
        }
    }
}
