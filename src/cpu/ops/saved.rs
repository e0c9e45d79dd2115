//! A softmax's gradient from the probabilities that the forward pass saved, with no power to take.

use std::marker::PhantomData;
use std::ops::Range;

use candle_core::{DType, WithDType};
use half::bf16;

use super::softmax::Gradient;
use crate::cpu::buffer::Buffer;
use crate::cpu::memory::Operands;
use crate::cpu::plan::{Plan, Tiling};
use crate::cpu::reduce::plus;
use crate::cpu::simd::{Vector, enabled};
use crate::cpu::tile::Tile;
use crate::cpu::tuning::HELD;
use crate::cpu::walk::{Op, Scratch, walk};
use crate::cpu::{direct, threads};
use crate::job::Rows;
use crate::job::kernels::OUT;
use crate::job::kernels::softmax::{RESULT, SINKS, UPSTREAM};

const INPUTS: [usize; 2] = [RESULT, UPSTREAM];

/// Runs the gradient from the result if the job allows that, and otherwise `afresh`.
pub fn gradient<V: Vector>(afresh: Gradient, rows: &Rows, operands: &Operands) {
    let options = afresh.0.options;
    let plain = !options.log && options.cap.is_none() && rows.segments.is_empty();
    let dtype = operands.get(RESULT).map(|result| result.dtype);
    let alike = |&dtype: &DType| operands[UPSTREAM].dtype == dtype && operands[OUT].dtype == dtype;
    let done = match dtype.filter(alike).filter(|_| plain) {
        Some(DType::F64) if V::IS_F64 => try_run::<f64, V>(&afresh, rows, operands),
        Some(DType::F32) if !V::IS_F64 => try_run::<f32, V>(&afresh, rows, operands),
        // A sink would hide how far rounding has taken the sum of a row from 1.
        Some(DType::BF16) if !V::IS_F64 && !operands.has(SINKS) => {
            try_run::<bf16, V>(&afresh, rows, operands)
        }
        // In f16 the probabilities of a wide row underflow.
        _ => false,
    };
    if !done {
        walk::<V, _>(afresh, rows, operands);
    }
}

/// It does nothing, and says so, unless the memory is dense.
fn try_run<T: WithDType, V: Vector>(afresh: &Gradient, rows: &Rows, operands: &Operands) -> bool {
    let width = rows.run.size;
    let op = FromResult::<T> {
        afresh,
        guarded: FromResult::<T>::ROUNDED && width > SAFE_WIDTH,
        dtype: PhantomData,
    };
    let dense = |tiling| {
        let plan = Plan::new(rows, operands, V::LANES, tiling);
        let is_dense = [RESULT, UPSTREAM, OUT].map(|slot| plan.is_dense(slot));
        (is_dense == [true; 3]).then_some(plan)
    };
    // Only the walk skips what a band drops, and shares a row among threads.
    let simple = !afresh.0.banded && (V::LANES..=HELD).contains(&width);
    if simple && let Some(plan) = dense(Tiling::OneRow) {
        let threads = threads::worth(plan.cost());
        threads::share(threads, plan.rows, &|rows| op.row_by_row::<V>(&plan, rows));
        return true;
    }
    let tiled = dense(Tiling::Held).is_some();
    if tiled {
        walk::<V, _>(op, rows, operands);
    }
    tiled
}

/// Rounding `p` to bf16 moves a row of `dz` by up to `2⁻⁸ · (‖dz‖ + ‖p‖ · Σ |dz|)`. That is within
/// the gradient's bound if the row is no wider than this, or if `‖p‖ · Σ |p · g| ≤ 4 · ‖p · g‖`.
const SAFE_WIDTH: usize = 64;

/// `dz = p · (g − Σ p · g)`, with all three in `T`. Rows whose sum is in doubt are done `afresh`.
struct FromResult<'a, T> {
    afresh: &'a Gradient,
    /// Whether the rounding of `p` could add up to too much.
    guarded: bool,
    dtype: PhantomData<T>,
}

/// With `t = p · g`: `Σ t`, then `Σ p` if `p` is rounded, and `Σ p²`, `Σ |t|` and `Σ t²` for the guard.
type Sums<V> = [V; 5];

impl<T: WithDType> FromResult<'_, T> {
    const ROUNDED: bool = size_of::<T>() == 2;

    #[inline(always)]
    fn add<V: Vector>(
        &self,
        [p, g]: [V; 2],
        [dot, mass, p_squares, size, t_squares]: &mut Sums<V>,
    ) {
        let t = p * g;
        *dot = *dot + t;
        if Self::ROUNDED {
            *mass = *mass + p;
        }
        if Self::ROUNDED && self.guarded {
            *p_squares = p.mul_add(p, *p_squares);
            (*size, *t_squares) = (*size + t.abs(), t.mul_add(t, *t_squares));
        }
    }

    /// `Σ p · g`, and a value that is finite unless it is in doubt. `total` completes a sum.
    #[inline(always)]
    fn judge<V: Vector>(&self, sums: Sums<V>, total: impl Fn(V) -> V) -> [V; 2] {
        let [dot, mass, p_squares, size, t_squares] = sums;
        let mut dot = total(dot);
        // Garbage at a dropped position shows here, and so does a sum that could overflow `g − dot`.
        let mut doubt = dot * dot;
        if Self::ROUNDED {
            // This cancels the rounding of a confident row's peak. An empty row has no mass.
            dot = dot / total(mass).at_least(V::splat(0.5));
        }
        if Self::ROUNDED && self.guarded {
            let (size, t_squares) = (total(size), total(t_squares));
            let room = V::splat(16.) * t_squares / size;
            doubt = room.if_lt(total(p_squares) * size, V::neg_inf(), doubt + t_squares);
        }
        [dot, doubt]
    }

    fn row_by_row<V: Vector>(&self, plan: &Plan, mut rows: Range<usize>) {
        let (factor, cols) = (self.afresh.factor(), 0..plan.run.size);
        while !rows.is_empty() {
            let group = plan.group(rows.start);
            let tile = &Tile::of(plan, &group).with_cols(cols.clone());
            let count = group.rows_left.min(rows.len());
            let done = enabled!({
                let factor = V::splat(factor);
                direct::row_by_row::<T, V, 2, 5>(
                    (tile, count),
                    INPUTS,
                    #[inline(always)]
                    |terms, sums| self.add(terms, sums),
                    #[inline(always)]
                    |sums| {
                        let [dot, doubt] = self.judge(
                            sums,
                            #[inline(always)]
                            |sum| V::splat(sum.sum_of_lanes()),
                        );
                        doubt.get(0).is_finite().then_some(dot)
                    },
                    #[inline(always)]
                    |[p, g], dot| p * factor * (g - dot),
                )
            });
            rows.start += done;
            if done < count {
                let group = plan.group(rows.start);
                let tile = &Tile::of(plan, &group).with_cols(cols.clone());
                Buffer::with(|scratch| {
                    let row = finish_afresh::<V>(self.afresh, tile, scratch);
                    store_afresh(self.afresh, tile, &row, scratch, true);
                });
                rows.start += 1;
            }
        }
    }
}

enum Finished<V: Vector> {
    Dot(V),
    Afresh(<Gradient as Op<V>>::Finished),
}

impl<T: WithDType, V: Vector> Op<V> for FromResult<'_, T> {
    type State = Sums<V>;
    type Finished = Finished<V>;

    const TILING: Tiling = Tiling::Held;

    #[inline(always)]
    fn live(&self, rows: &Tile) -> Range<usize> {
        self.afresh.0.live(rows)
    }

    #[inline(always)]
    fn empty(&self) -> Sums<V> {
        [V::zero(); 5]
    }

    #[inline(always)]
    fn fold(&self, tile: &Tile, _: &mut Scratch<V>) -> Sums<V> {
        let ahead = INPUTS.map(|slot| tile.ahead::<V>(slot, false));
        direct::sums::<T, V, 2, 5>(
            tile,
            INPUTS,
            ahead,
            #[inline(always)]
            |terms, sums| self.add(terms, sums),
        )
    }

    #[inline(always)]
    fn merge(&self, _: &Tile, a: Sums<V>, b: Sums<V>) -> Sums<V> {
        plus(a, b)
    }

    #[inline(always)]
    fn finish(&self, rows: &Tile, sums: Sums<V>, scratch: &mut Scratch<V>) -> Finished<V> {
        let [dot, doubt] = self.judge(
            sums,
            #[inline(always)]
            |sum| sum,
        );
        match doubt.is_finite() {
            true => Finished::Dot(dot),
            false => Finished::Afresh(finish_afresh(self.afresh, rows, scratch)),
        }
    }

    #[inline(always)]
    fn store(&self, tile: &Tile, row: &Finished<V>, scratch: &mut Scratch<V>, whole: bool) {
        let dot = match row {
            Finished::Dot(dot) => *dot,
            Finished::Afresh(row) => return store_afresh(self.afresh, tile, row, scratch, whole),
        };
        let factor = V::splat(self.afresh.factor());
        direct::map::<T, V, 2, 1>(
            tile,
            INPUTS,
            &[dot],
            [
                tile.ahead::<V>(RESULT, false),
                tile.ahead::<V>(UPSTREAM, false),
                tile.ahead::<V>(OUT, false),
            ],
            #[inline(always)]
            |[p, g], [dot]| p * factor * (g - dot),
        );
    }
}

/// Columns that are few enough for one tile leave the scratch as a `whole` store needs it.
fn fold_afresh<V: Vector>(
    op: &Gradient,
    tile: &Tile,
    scratch: &mut Scratch<V>,
) -> <Gradient as Op<V>>::State {
    let plan = tile.plan;
    let widest = if plan.across { plan.piece_cols } else { HELD };
    if tile.cols <= widest {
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
