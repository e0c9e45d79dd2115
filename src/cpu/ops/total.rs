//! The sums that turn the losses of rows into one loss, and the divisors that its gradient needs.

use crate::cpu::reduce;
use crate::cpu::simd::Vector;
use crate::cpu::tile::Tile;
use crate::cpu::walk::{Op, Scratch};
use crate::job::kernels::X;
use crate::job::kernels::total::{
    FACTORS, Headroom, Options, RESULT, TARGETS, UPSTREAM, WEIGHT_SUM, WEIGHTS, Z_LOSSES, factor,
};

pub struct Total(pub Options);

#[derive(Clone, Copy)]
pub struct State<V> {
    /// Of the losses, the z-losses, the weights and the elements that count.
    sums: [V; 4],
    /// Of `|upstream| · mass` and `|upstream|`.
    peaks: [V; 2],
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
                    tile.plan.run.strides[TARGETS],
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
    fn peaks<V: Vector>(&self, tile: &Tile, smoothing: f64, scratch: &mut Scratch<V>) -> [V; 2] {
        let [counts, weights, upstream, _] = scratch;
        let mean_weight = match tile.has(WEIGHT_SUM) {
            true => tile.array(WEIGHT_SUM).entry(0).abs() / self.0.classes as f64,
            false => 1.,
        };
        match tile.has(UPSTREAM) {
            true => tile.load(UPSTREAM, upstream),
            false => tile.fill(upstream, V::one()),
        }
        let (confidence, spread) = (V::splat(1. - smoothing), V::splat(smoothing * mean_weight));
        for (i, count) in counts.iter().enumerate() {
            upstream[i] = count.weigh(upstream[i].abs());
            weights[i] = upstream[i] * weights[i].abs().mul_add(confidence, spread);
        }
        [reduce::max(tile, weights), reduce::max(tile, upstream)]
    }

    fn write_factors(&self, row: &Tile, divisors: [f64; 2], [mass, upstream]: [f64; 2]) {
        let [loss, z] = divisors.map(|divisor| match self.0.mean {
            true if divisor == 0. => 0.,
            true => 1. / divisor,
            false => 1.,
        });
        let unit = |room: Headroom| {
            room.scale / 4096. * (loss.abs() * mass + 32. * room.z_loss * z * upstream)
        };
        let unit = self.0.headroom.map(unit);
        let unit = unit
            .filter(|&unit| unit > 1e-30 && unit < 1e30)
            .unwrap_or(1.);

        let mut values = [0.; factor::LEN];
        values[factor::LOSS] = loss / unit;
        values[factor::Z_LOSS] = z / unit;
        values[factor::ALPHA] = self.0.headroom.map_or(1., |room| room.grad_scale) * unit;
        values[factor::ZERO] = 0.;
        values[factor::ONE] = 1.;
        let factors = row.array(FACTORS);
        for (i, value) in values.into_iter().enumerate() {
            factors.set_float(factors.offset + i, value);
        }
    }
}

impl<V: Vector> Op<V> for Total {
    type State = State<V>;
    type Finished = ();

    #[inline(always)]
    fn empty(&self) -> State<V> {
        let (sums, peaks) = ([V::zero(); 4], [V::zero(); 2]);
        State { sums, peaks }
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
        for (i, slot) in [X, Z_LOSSES].into_iter().enumerate() {
            if tile.has(slot) {
                tile.load(slot, values);
                state.sums[i] = counted_sum(tile, counts, values);
            }
        }
        if self.0.mean {
            state.sums[2] = counted_sum(tile, counts, weights);
            state.sums[3] = reduce::sum(tile, counts);
        }
        if let Some(headroom) = self.0.headroom {
            state.peaks = self.peaks(tile, headroom.smoothing, scratch);
        }
        state
    }

    #[inline(always)]
    fn merge(&self, _: &Tile, mut a: State<V>, b: State<V>) -> State<V> {
        for (sum, other) in a.sums.iter_mut().zip(b.sums) {
            *sum = *sum + other;
        }
        for (peak, other) in a.peaks.iter_mut().zip(b.peaks) {
            *peak = peak.at_least(other);
        }
        a
    }

    #[inline(always)]
    fn finish(&self, rows: &Tile, state: State<V>, _: &mut Scratch<V>) {
        let ([mut loss, mut z_loss, weight, count], [mass, upstream]) = (state.sums, state.peaks);
        if self.0.mean {
            loss = weight.if_eq(V::zero(), V::zero(), loss / weight);
            z_loss = count.if_eq(V::zero(), V::zero(), z_loss / count);
        }
        rows.report(RESULT, loss + z_loss);
        if rows.has(FACTORS) {
            let divisors = [weight.get(0), count.get(0)];
            self.write_factors(rows, divisors, [mass.get(0), upstream.get(0)]);
        }
    }
}

#[inline(always)]
fn counted_sum<V: Vector>(tile: &Tile, counts: &[V], values: &mut [V]) -> V {
    for (value, count) in values.iter_mut().zip(counts) {
        *value = count.weigh(*value);
    }
    reduce::sum(tile, values)
}
