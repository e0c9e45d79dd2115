//! A softmax's gradient from the probabilities that the forward pass saved, with no power to take.

use std::marker::PhantomData;
use std::ops::Range;

use candle_core::{DType, WithDType};

use super::softmax::Gradient;
use crate::cpu::direct;
use crate::cpu::plan::{Plan, Tiling};
use crate::cpu::reduce::plus;
use crate::cpu::simd::{Vector, enabled};
use crate::cpu::tile::Tile;
use crate::cpu::walk::{Op, Scratch};
use crate::job::kernels::OUT;
use crate::job::kernels::softmax::{Options, RESULT, SINKS, UPSTREAM};

/// `dz = p · (g − Σ p · g)`, with all three in `T`. It leaves to [`Gradient`] any group of rows
/// whose sum cannot be trusted.
pub struct FromResult<T> {
    afresh: Gradient,
    dtype: PhantomData<T>,
}

/// The one dtype of the result and both gradients, if the job can do with the result.
pub fn dtype(options: Options, plan: &Plan) -> Option<DType> {
    let operands = plan.operands;
    let dtype = operands.get(RESULT)?.dtype;
    let fits = |slot| plan.is_dense(slot) && operands[slot].dtype == dtype;
    // A sink hides how far rounding has taken the sum of a row of halves from 1.
    let coarse = dtype == DType::BF16 && operands.has(SINKS);
    let plain = !options.log && options.cap.is_none() && plan.width() == plan.run.size;
    (plain && !coarse && [RESULT, UPSTREAM, OUT].into_iter().all(fits)).then_some(dtype)
}

pub enum Finished<V: Vector> {
    Dot(V),
    Afresh(<Gradient as Op<V>>::Finished),
}

impl<T: WithDType> FromResult<T> {
    const ROUNDED: bool = size_of::<T>() == 2;

    pub fn new(afresh: Gradient) -> Self {
        let dtype = PhantomData;
        Self { afresh, dtype }
    }
}

impl<T: WithDType, V: Vector> Op<V> for FromResult<T> {
    /// With `t = p · g`: `Σ t`, and if `p` is rounded also `Σ p`, `Σ p²`, `Σ |t|` and `Σ t²`.
    type State = [V; 5];
    type Finished = Finished<V>;

    const TILING: Tiling = Tiling::Held;

    #[inline(always)]
    fn live(&self, rows: &Tile) -> Range<usize> {
        self.afresh.0.live(rows)
    }

    #[inline(always)]
    fn empty(&self) -> [V; 5] {
        [V::zero(); 5]
    }

    #[inline(always)]
    fn fold(&self, tile: &Tile, _: &mut Scratch<V>) -> [V; 5] {
        direct::sums::<T, V, 2, 5>(
            tile,
            [RESULT, UPSTREAM],
            [tile.ahead::<V>(OUT, true)],
            #[inline(always)]
            |[p, g], [dot, mass, p_squares, size, t_squares]| {
                let t = p * g;
                *dot = *dot + t;
                if Self::ROUNDED {
                    (*mass, *p_squares) = (*mass + p, p.mul_add(p, *p_squares));
                    (*size, *t_squares) = (*size + t.abs(), t.mul_add(t, *t_squares));
                }
            },
        )
    }

    #[inline(always)]
    fn merge(&self, _: &Tile, a: [V; 5], b: [V; 5]) -> [V; 5] {
        plus(a, b)
    }

    #[inline(always)]
    fn finish(&self, rows: &Tile, state: [V; 5], scratch: &mut Scratch<V>) -> Finished<V> {
        let [mut dot, mass, p_squares, size, t_squares] = state;
        // Garbage at a dropped position shows here, and so does a sum that `g − dot` could overflow by.
        let mut doubt = dot * dot;
        if Self::ROUNDED {
            // Rounding errors that line up move the gradient by up to `2⁻⁸ · ‖p‖ · Σ |t|`, which
            // is within its bound while `‖p‖ · Σ |t| ≤ 4 · ‖t‖`.
            let room = V::splat(16.) * t_squares / size;
            doubt = room.if_lt(p_squares * size, V::neg_inf(), doubt + t_squares);
            // This cancels the rounding of a confident row's largest probability.
            dot = dot / mass.at_least(V::splat(0.5));
        }
        match doubt.is_finite() {
            true => Finished::Dot(dot),
            false => Finished::Afresh(finish_afresh(&self.afresh, rows, scratch)),
        }
    }

    #[inline(always)]
    fn store(&self, tile: &Tile, row: &Finished<V>, scratch: &mut Scratch<V>, whole: bool) {
        let dot = match row {
            Finished::Dot(dot) => *dot,
            Finished::Afresh(row) => return store_afresh(&self.afresh, tile, row, scratch, whole),
        };
        let scale = V::splat(self.afresh.factor());
        direct::map::<T, V, 2, 1>(
            tile,
            [RESULT, UPSTREAM],
            &[dot],
            [
                tile.ahead::<V>(RESULT, false),
                tile.ahead::<V>(UPSTREAM, false),
            ],
            #[inline(always)]
            |[p, g], [dot]| p * scale * (g - dot),
        );
    }
}

fn fold_afresh<V: Vector>(
    op: &Gradient,
    tile: &Tile,
    scratch: &mut Scratch<V>,
) -> <Gradient as Op<V>>::State {
    if tile.cols <= tile.plan.piece_cols {
        return enabled!(op.fold(tile, scratch));
    }
    let (middle, end) = (tile.first + tile.cols / 2, tile.first + tile.cols);
    let halves = [tile.first..middle, middle..end];
    let [a, b] = halves.map(|cols| fold_afresh(op, &tile.with_cols(cols), scratch));
    enabled!(op.merge(tile, a, b))
}

fn finish_afresh<V: Vector>(
    op: &Gradient,
    rows: &Tile,
    scratch: &mut Scratch<V>,
) -> <Gradient as Op<V>>::Finished {
    let state = fold_afresh(op, &rows.with_cols(op.0.live(rows)), scratch);
    enabled!(op.finish(rows, state, scratch))
}

fn store_afresh<V: Vector>(
    op: &Gradient,
    tile: &Tile,
    row: &<Gradient as Op<V>>::Finished,
    scratch: &mut Scratch<V>,
    whole: bool,
) {
    enabled!(op.store(tile, row, scratch, whole));
}
