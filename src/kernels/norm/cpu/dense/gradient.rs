//! All gradients of one contiguous row, from one loop that sums and one that stores.

use candle_core::{DType, WithDType};
use half::{bf16, f16};

use super::{Forward, is_plain};
use crate::cpu::dense::{Cursor, SumThenMap};
use crate::cpu::memory::Operands;
use crate::cpu::simd::{Vector, enabled};
use crate::cpu::tuning::{LONE_ROW, PREFETCH_BYTES};
use crate::cpu::view::Prefetch;
use crate::cpu::walk::Tile;
use crate::job::{OUT, Rows, X};
use crate::kernels::norm::cpu::element::gradient_of;
use crate::kernels::norm::{GRAD_OUT, Options, PARAMETER, WEIGHT};

const INPUTS: [usize; 3] = [X, GRAD_OUT, WEIGHT];

/// Whether [`try_gradient`] takes these rows.
pub fn suits_gradient<V: Vector>(options: &Options, rows: &Rows, operands: &Operands) -> bool {
    let is_dense =
        |slot: usize| operands[slot].dtype == operands[OUT].dtype && rows.run.strides[slot] == 1;
    is_plain::<V>(options, operands)
        && rows.segments.is_empty()
        && (!operands.has(PARAMETER) || rows.run.strides[PARAMETER] != 0)
        && rows.run.size >= LONE_ROW * V::LANES
        && INPUTS.into_iter().chain([OUT]).all(is_dense)
}

/// Writes the input's gradient for a tile of one whole row, and adds to `of_parameters`, which is empty or
/// has `Σ g · x̂` and `Σ g` for each vector. For a row that it refuses, it does nothing and returns false.
pub fn try_gradient<V: Vector>(
    options: &Options,
    row: &Tile,
    of_parameters: &mut [[V; 2]],
) -> bool {
    match row.array(X).dtype {
        _ if V::IS_F64 => false,
        DType::F32 => enabled!(Backward::<f32>::new(options).run(row, of_parameters)),
        DType::F16 => enabled!(Backward::<f16>::new(options).run(row, of_parameters)),
        _ => enabled!(Backward::<bf16>::new(options).run(row, of_parameters)),
    }
}

#[derive(Clone, Copy)]
struct Backward<T>(Forward<T>);

impl<T: WithDType> Backward<T> {
    fn new(options: &Options) -> Self {
        Self(Forward::new(options))
    }

    #[inline(always)]
    fn run<V: Vector>(self, row: &Tile, of_parameters: &mut [[V; 2]]) -> bool {
        let cursor = Cursor::<T, V, 3>::new(row, 1, INPUTS, OUT);
        let ahead = [cursor.inputs[0], cursor.inputs[1]].moved(0, 0, PREFETCH_BYTES);
        // SAFETY: the cursor has checked this row.
        let mut sums = unsafe { cursor.sum(self, ahead) };
        for sum in &mut sums {
            *sum = V::splat(sum.sum_of_lanes());
        }
        let values @ [scale, shift, ..] = self.finalize(sums);
        if !scale.get(0).is_finite() {
            return false;
        }
        let mut ahead = cursor.output.moved(0, 0, PREFETCH_BYTES);
        for i in 0..row.cols.div_ceil(V::LANES) {
            let (at, lanes) = (cursor.moved(0, i, 0), V::LANES.min(row.cols - i * V::LANES));
            ahead.next();
            // SAFETY: as for the sums, and the row belongs to this thread.
            let [x, g, _] = unsafe {
                if lanes == V::LANES {
                    let inputs = at.load(V::LANES);
                    at.store(self.map(inputs, values), V::LANES);
                    inputs
                } else {
                    let inputs = at.load(lanes);
                    at.store(self.map(inputs, values), lanes);
                    inputs
                }
            };
            if let Some([of_weight, of_bias]) = of_parameters.get_mut(i) {
                (*of_weight, *of_bias) =
                    (g.mul_add(x.mul_add(scale, shift), *of_weight), *of_bias + g);
            }
        }
        true
    }
}

impl<T: WithDType> SumThenMap<3, 4> for Backward<T> {
    type Element = T;

    const INPUTS: [usize; 3] = INPUTS;
    const OUTPUT: usize = OUT;

    #[inline(always)]
    fn add<V: Vector>(self, [x, g, weight]: [V; 3], [sum, squares, of_g, dot]: &mut [V; 4]) {
        let g = g * (weight + V::splat(self.0.weight_offset));
        (*sum, *squares) = (*sum + x, x.mul_add(x, *squares));
        (*of_g, *dot) = (*of_g + g, g.mul_add(x, *dot));
    }

    #[inline(always)]
    fn finalize<V: Vector>(self, [sum, squares, of_g, dot]: [V; 4]) -> [V; 4] {
        let [scale, shift] = SumThenMap::<2, 2>::finalize(self.0, [sum, squares]);
        let factor = V::splat(-1. / self.0.count) * scale;
        let slope = dot.mul_add(scale, of_g * shift) * factor;
        let offset = if self.0.rms { V::zero() } else { of_g * factor };
        // `g · x` may overflow or underflow where `g · x̂` would not.
        let refused = V::splat(f64::NAN);
        let scale = scale.if_lt(V::splat(1e6), slope.if_finite(scale, refused), refused);
        [scale, shift, slope, offset]
    }

    #[inline(always)]
    fn map<V: Vector>(self, [x, g, weight]: [V; 3], [scale, shift, slope, offset]: [V; 4]) -> V {
        let g = g * (weight + V::splat(self.0.weight_offset));
        gradient_of(x.mul_add(scale, shift), g, [scale, slope, offset])
    }
}
