//! Samples each row from a buffer of its scores and one of their weights, which are probabilities
//! over the best token's.

mod scores;
mod select;

use std::f64::consts::{LN_2, LOG2_E};

use super::{LOGPROBS, MIN_P, Options, SETTINGS, TEMPERATURE, TOKENS, TOP_K, TOP_P, UNIFORM};
use crate::cpu::math::{exp2, half_gap, lowest};
use crate::cpu::memory::Operands;
use crate::cpu::simd::reduce::RunningMax;
use crate::cpu::simd::{Vector, enabled};
use crate::cpu::view::{Buffer, Scratch};
use crate::cpu::walk::{Tile, TilePolicy, Tiling};
use crate::cpu::{CpuKernel, threads};
use crate::job::{OUT, Rows};
use select::select;

/// The vectors that are summed in the accumulator's dtype. Their sums are added up in f64.
const CHUNK: usize = 32;

impl CpuKernel for Options {
    fn run<V: Vector>(&self, rows: &Rows, operands: &Operands) {
        let tiling = Tiling::new(rows, operands, V::LANES, TilePolicy::OneRow);
        threads::share(threads::worth(tiling.cost()), tiling.groups, &|rows| {
            Buffer::with(|scratch| {
                for row in rows {
                    let group = tiling.group(row);
                    let row = Tile::of(&tiling, &group).with_cols(0..tiling.run.size);
                    enabled!(self.sample::<V>(&row, scratch));
                }
            })
        });
    }
}

/// One row's own settings.
struct Request {
    settings: [f64; SETTINGS],
    top_k: usize,
}

impl std::ops::Index<usize> for Request {
    type Output = f64;

    fn index(&self, slot: usize) -> &f64 {
        &self.settings[slot - UNIFORM]
    }
}

/// To the accumulator's precision, as on a GPU.
fn rounded<V: Vector>(value: f64) -> f64 {
    if V::IS_F64 {
        value
    } else {
        (value as f32).into()
    }
}

#[inline(always)]
fn at<V: Vector>(vectors: &[V], id: usize) -> f64 {
    vectors[id / V::LANES].get(id % V::LANES)
}

impl Options {
    /// `None` if a setting is out of range.
    fn request<V: Vector>(&self, row: &Tile) -> Option<Request> {
        let mut settings = [0.; SETTINGS];
        for (slot, (value, setting)) in (UNIFORM..).zip(settings.iter_mut().zip(&self.settings)) {
            let own = row.get(slot).map(|values| values.float(row.at(slot, 0, 0)));
            *value = rounded::<V>(own.unwrap_or(setting.value));
            (setting.least..=setting.most)
                .contains(value)
                .then_some(())?;
        }
        let own = row
            .get(TOP_K)
            .map(|values| values.integer(row.at(TOP_K, 0, 0)));
        let top_k = own.unwrap_or(self.top_k.into()) as usize;
        Some(Request { settings, top_k })
    }

    #[inline(always)]
    fn sample<V: Vector>(&self, row: &Tile, [scores, weights, ..]: &mut Scratch<V>) {
        let request = self.request::<V>(row).filter(|_| self.candidates > 0);
        let mut best = f64::NAN;
        if let Some(request) = &request {
            self.load_scores(row, request, scores);
            best = max(scores);
        }
        let Some(request) = request.filter(|_| best.is_finite()) else {
            return write_certain(row, u32::MAX, f32::NAN, weights);
        };
        if request[TEMPERATURE] == 0. {
            return write_certain(row, first_at(scores, best) as u32, 0., weights);
        }

        // It multiplies half the gap to the best score, since the whole gap may overflow.
        let mut threshold = lowest::<V>().get(0);
        let rate = (-2. * LOG2_E / request[TEMPERATURE]).max(threshold);
        if (1..row.cols).contains(&request.top_k) {
            threshold = select(scores, None, [threshold, best], request.top_k as f64);
        }
        row.fill(weights, V::zero());
        weigh(scores, weights, best, rate);
        let score_at = |weight: f64| score_at::<V>(best, weight.log2() / rate);
        if request[TOP_P] < 1. {
            let (p, total) = (
                request[TOP_P],
                keep(scores, weights, threshold).iter().sum::<f64>(),
            );
            // The tokens below this weight have less than half of 1 − p together.
            let floor = score_at(total / row.cols as f64 * (1. - p) / 2.).max(threshold);
            threshold = select(scores, Some(weights), [floor, best], p * total);
        }
        threshold = threshold.max(score_at(request[MIN_P]));

        let sums = keep(scores, weights, threshold);
        let total: f64 = sums.iter().sum();
        if row.has(OUT) {
            row.store(OUT, weights, &V::splat(1. / total));
        }
        if row.has(TOKENS) {
            let token = draw(weights, &sums, request[UNIFORM] * total);
            let exponent = (best / 2. - at(scores, token) / 2.) * rate;
            write_token(row, token as u32, (exponent * LN_2 - total.ln()) as f32);
        }
    }
}

/// +inf if any is NaN.
#[inline(always)]
fn max<V: Vector>(scores: &[V]) -> f64 {
    let mut max = RunningMax::new();
    for &z in scores {
        max.add(z.if_eq(z, z, V::splat(f64::INFINITY)));
    }
    max.get().max_of_lanes()
}

#[inline(always)]
fn first_at<V: Vector>(scores: &[V], best: f64) -> usize {
    let mut id = 0;
    for chunk in scores.chunks(CHUNK) {
        if max(chunk) == best {
            break;
        }
        id += CHUNK * V::LANES;
    }
    (id..).find(|&id| at(scores, id) == best).unwrap_or(id)
}

/// The least score within twice `half_gap` of the best.
fn score_at<V: Vector>(best: f64, half_gap: f64) -> f64 {
    let score = rounded::<V>((best / 2. - half_gap) * 2.);
    match best / 2. - score / 2. > half_gap {
        true if V::IS_F64 => score.next_up(),
        true => (score as f32).next_up().into(),
        false => score,
    }
}

#[inline(always)]
fn weigh<V: Vector>(scores: &[V], weights: &mut [V], best: f64, rate: f64) {
    // Weights stay above the subnormal numbers, which are slow, also once they are probabilities.
    let least = V::splat(-125.);
    for (weight, &z) in weights.iter_mut().zip(scores) {
        let exponent = half_gap(V::splat(best), z) * V::splat(rate);
        *weight = exponent.if_lt(least, V::zero(), exp2(exponent.max_nan(least)));
    }
}

/// Clears the weights of the scores below a threshold, and gives the sum of each chunk.
#[inline(always)]
fn keep<V: Vector>(scores: &[V], weights: &mut [V], threshold: f64) -> Vec<f64> {
    let mut sums = Vec::with_capacity(scores.len().div_ceil(CHUNK));
    for (weights, scores) in weights.chunks_mut(CHUNK).zip(scores.chunks(CHUNK)) {
        let mut sum = V::zero();
        for (weight, &z) in weights.iter_mut().zip(scores) {
            *weight = z.if_lt(V::splat(threshold), V::zero(), *weight);
            sum = sum + *weight;
        }
        sums.push(sum.sum_of_lanes());
    }
    sums
}

fn draw<V: Vector>(weights: &[V], sums: &[f64], point: f64) -> usize {
    let (chunk, rest) = first_past(sums.iter().copied(), point);
    let ids = chunk * CHUNK * V::LANES..weights.len().min((chunk + 1) * CHUNK) * V::LANES;
    ids.start + first_past(ids.map(|id| at(weights, id)), rest).0
}

/// The first place at which the running sum exceeds `point`, and how much of `point` lies there. Failing
/// that, it is the end of the last place that has any weight.
fn first_past(weights: impl Iterator<Item = f64>, point: f64) -> (usize, f64) {
    let (mut before, mut last) = (0., 0);
    for (place, weight) in weights.enumerate().filter(|it| it.1 > 0.) {
        if before + weight > point {
            return (place, point - before);
        }
        (before, last) = (before + weight, place);
    }
    (last, f64::INFINITY)
}

fn write_token(row: &Tile, token: u32, logprob: f32) {
    if let Some(tokens) = row.get(TOKENS) {
        tokens.set(tokens.offset + row.number(0), token);
    }
    if let Some(logprobs) = row.get(LOGPROBS) {
        logprobs.set(logprobs.offset + row.number(0), logprob);
    }
}

/// For a greedy row, where `rest` is 0, or a spoilt one, where it is NaN.
#[inline(always)]
fn write_certain<V: Vector>(row: &Tile, token: u32, rest: f32, buffer: &mut Buffer<V>) {
    write_token(row, token, rest);
    if row.has(OUT) && row.cols > 0 {
        row.store_constant(OUT, rest.into(), buffer);
        if token != u32::MAX {
            row.array(OUT).set(row.at(OUT, 0, token as usize), 1f32);
        }
    }
}
