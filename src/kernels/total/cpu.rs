//! The sums that turn the losses of rows into one loss, and the divisors that its gradient needs.

use crate::cpu::CpuKernel;
use crate::cpu::memory::Operands;
use crate::cpu::simd::Vector;
use crate::cpu::view::Scratch;
use crate::cpu::walk::{Op, Tile, walk};
use crate::job::{Rows, X};
use crate::kernels::total::{
    ALPHA_AT, DIVISORS, FACTORS, FACTORS_LEN, GRAD_OUT, LOSS_AT, ONE_AT, Options, RESULT,
    ROW_WEIGHTS, TARGETS, WEIGHT_SUM, WEIGHTS, Z_LOSS_AT, Z_LOSSES, ZERO_AT,
};

/// A sum is held twice: as it is, and times this for when that overflows.
const SMALL: f64 = 1. / (1u64 << 40) as f64;

impl CpuKernel for Options {
    fn run<V: Vector>(&self, rows: &Rows, operands: &Operands) {
        walk::<V, _>(Total(*self), rows, operands)
    }
}

struct Total(Options);

#[derive(Clone, Copy)]
pub struct State<V> {
    /// Of the losses, the z-losses, the weights and the elements that count.
    sums: [Sum<V>; 4],
    /// The largest gradient, as the description bounds it.
    peak: V,
}

/// A sum as it is, and times `SMALL` for when that overflows.
#[derive(Clone, Copy)]
struct Sum<V> {
    plain: V,
    small: V,
}

impl<V: Vector> Sum<V> {
    #[inline(always)]
    fn new(plain: V) -> Self {
        let small = plain * V::splat(SMALL);
        Self { plain, small }
    }

    /// Of the values that count.
    #[inline(always)]
    fn of(tile: &Tile, counts: &[V], values: &mut [V]) -> Self {
        for (value, count) in values.iter_mut().zip(counts) {
            *value = count.mul_no_nan(*value);
        }
        let mut sum = Self::new(tile.sum(values));
        if !sum.plain.is_finite() {
            let [small] = tile.sums(
                values,
                V::splat(SMALL),
                [],
                #[inline(always)]
                |_, value, small, [sum]| *sum = value.mul_add(small, *sum),
            );
            sum.small = small;
        }
        sum
    }

    /// It is 0 if the divisor is.
    #[inline(always)]
    fn over(self, divisor: Self) -> V {
        let (plain, small) = (self.plain / divisor.plain, self.small / divisor.small);
        let quotient = self
            .plain
            .if_finite(divisor.plain.if_finite(plain, small), small);
        divisor.plain.if_eq(V::zero(), V::zero(), quotient)
    }
}

impl Total {
    /// Clears the count of each ignored element, and gives the others their weights.
    #[inline(always)]
    fn look_up<V: Vector>(&self, tile: &Tile, counts: &mut [V], weights: &mut [V]) {
        let (ids, [first, second]) = (tile.array(TARGETS), self.0.ignored);
        let weighted = if tile.has(WEIGHTS) { self.0.classes } else { 0 };
        const CHUNK: usize = 64;
        let mut room = [0; CHUNK];
        for row in 0..tile.rows() {
            for start in (tile.first..tile.first + tile.cols).step_by(CHUNK) {
                let chunk = &mut room[..(tile.first + tile.cols - start).min(CHUNK)];
                ids.integers(
                    tile.at(TARGETS, row, start),
                    tile.tiling.run.strides[TARGETS],
                    chunk,
                );
                // With no early exit, the compiler makes vectors of it.
                let ignores = |any, &id| any | (id == first) | (id == second);
                if weighted == 0 && !chunk.iter().fold(false, ignores) {
                    continue;
                }
                for (col, &id) in (start..).zip(&*chunk) {
                    if id == first || id == second {
                        let (vector, lane) = tile.place::<V>(row, col);
                        counts[vector].set(lane, 0.);
                    } else if (id as u64) < weighted as u64 {
                        let (vector, lane) = tile.place::<V>(row, col);
                        weights[vector].set(lane, tile.array(WEIGHTS).entry(id as usize));
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn peak<V: Vector>(&self, tile: &Tile, scratch: &mut Scratch<V>) -> V {
        let [counts, peaks, values, _] = scratch;
        let [of_loss, of_z_loss] = divisors(tile);
        let weighted = tile.has(WEIGHT_SUM);
        let spread = match weighted {
            true => tile.array(WEIGHT_SUM).entry(0).abs() * self.0.share,
            false => self.0.smoothing,
        };
        tile.load(X, values);
        for (peak, loss) in peaks.iter_mut().zip(values.iter()) {
            let (weight, most) = (peak.abs(), peak.abs() * V::splat(self.0.confidence));
            let bound = (weight * V::splat(1e-20)).max_nan(loss.abs());
            let hard = if weighted {
                most
            } else {
                bound.if_lt(most, bound, most)
            };
            *peak = (hard + V::splat(spread)) * V::splat(of_loss.abs());
        }
        if tile.has(Z_LOSSES) {
            tile.load(Z_LOSSES, values);
            let factor = V::splat(2. * of_z_loss * self.0.z_loss.sqrt());
            for (peak, z_loss) in peaks.iter_mut().zip(values.iter()) {
                *peak = z_loss.sqrt().mul_add(factor, *peak);
            }
        }
        for slot in [GRAD_OUT, ROW_WEIGHTS] {
            if tile.has(slot) {
                tile.load(slot, values);
                for (peak, factor) in peaks.iter_mut().zip(values.iter()) {
                    *peak = *peak * factor.abs();
                }
            }
        }
        for (i, peak) in peaks.iter_mut().enumerate() {
            let scaled = counts[i].mul_no_nan(*peak);
            *peak = scaled.if_finite(scaled, V::zero());
        }
        tile.max(peaks)
    }

    fn write_factors(&self, row: &Tile, of_mean: [f64; 2], peak: f64) {
        let ([loss, z], unit) = match self.0.headroom {
            true => (
                divisors(row),
                (self.0.scale / 32768. * peak).clamp(1e-30, 1e30),
            ),
            false => (of_mean, 1.),
        };
        let mut values = [0.; FACTORS_LEN];
        values[LOSS_AT] = loss / unit;
        values[Z_LOSS_AT] = z / unit;
        values[ALPHA_AT] = self.0.grad_scale * unit;
        values[ZERO_AT] = 0.;
        values[ONE_AT] = 1.;
        let factors = row.array(FACTORS);
        for (i, value) in values.into_iter().enumerate() {
            factors.set_float(factors.offset + i, value);
        }
    }
}

impl<V: Vector> Op<V> for Total {
    type State = State<V>;
    type Result = ();

    #[inline(always)]
    fn empty(&self) -> State<V> {
        let (sums, peak) = ([Sum::new(V::zero()); 4], V::zero());
        State { sums, peak }
    }

    #[inline(always)]
    fn fold(&self, tile: &Tile, scratch: &mut Scratch<V>) -> State<V> {
        let mut state: State<V> = self.empty();
        let [counts, weights, values, _] = scratch;
        tile.fill(counts, V::one());
        tile.fill(weights, V::one());
        tile.pad(counts, V::zero());
        if tile.has(TARGETS) {
            self.look_up(tile, counts, weights);
        }
        if self.0.headroom {
            state.peak = self.peak(tile, scratch);
            return state;
        }
        for (i, slot) in [X, Z_LOSSES].into_iter().enumerate() {
            if tile.has(slot) {
                tile.load(slot, values);
                state.sums[i] = Sum::of(tile, counts, values);
            }
        }
        if self.0.mean {
            state.sums[2] = Sum::of(tile, counts, weights);
            state.sums[3] = Sum::new(tile.sum(counts));
        }

        state
    }

    #[inline(always)]
    fn merge(&self, _: &Tile, mut a: State<V>, b: State<V>) -> State<V> {
        for (sum, other) in a.sums.iter_mut().zip(b.sums) {
            (sum.plain, sum.small) = (sum.plain + other.plain, sum.small + other.small);
        }
        a.peak = a.peak.max_nan(b.peak);
        a
    }

    #[inline(always)]
    fn finalize(&self, rows: &Tile, state: State<V>, _: &mut Scratch<V>) {
        let ([loss, z_loss, mut weight, mut count], one) = (state.sums, Sum::new(V::one()));
        if !self.0.mean {
            (weight, count) = (one, one);
        }
        let restore = V::splat(1. / self.0.shrink);
        rows.store_per_row(RESULT, (loss.over(weight) + z_loss.over(count)) * restore);
        if rows.has(FACTORS) {
            let of_mean = [one.over(weight).get(0), one.over(count).get(0)];
            self.write_factors(rows, of_mean, state.peak.get(0));
        }
    }
}

fn divisors(tile: &Tile) -> [f64; 2] {
    let entry = |place| tile.get(DIVISORS).map_or(1., |table| table.entry(place));
    [entry(LOSS_AT), entry(Z_LOSS_AT)]
}
