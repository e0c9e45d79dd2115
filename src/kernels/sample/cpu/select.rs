//! The threshold of top-k or top-p, by bisection: a pass over vectors is far cheaper than a sort.

use super::{CHUNK, rounded};
use crate::cpu::simd::Vector;

/// Once at most one token in this many is in doubt, it is faster to take those one by one.
const FEW: usize = 256;

/// The tokens from some score up.
#[derive(Clone, Copy, Default)]
struct Tail {
    count: f64,
    amount: f64,
}

/// The least score to keep, if tokens are kept from the best down until their weights add up to
/// `wanted`. With no weights it counts them. It looks no lower than `low`, and `high` is the best.
#[inline(always)]
pub fn select<V: Vector>(
    scores: &[V],
    weights: Option<&[V]>,
    [mut low, mut high]: [f64; 2],
    wanted: f64,
) -> f64 {
    let tokens = scores.len() * V::LANES;
    let (mut above, mut count_from_low) = (Tail::default(), tokens as f64);
    while low < high && count_from_low - above.count > (tokens / FEW) as f64 {
        let middle = rounded::<V>(low / 2. + high / 2.);
        let pivot = if middle > low { middle.min(high) } else { high };
        // Both ends move on to scores that exist, so ties and outliers cost few passes.
        let (tail, [next_below, next_above]) = split(scores, weights, pivot);
        if tail.amount >= wanted {
            (low, count_from_low) = (next_above, tail.count);
        } else {
            (high, above) = (next_below, tail);
        }
    }
    if low >= high {
        return low;
    }

    let mut doubtful = vec![];
    for (nth, &z) in scores.iter().enumerate() {
        if V::splat(high).if_lt(z, V::neg_inf(), z).max_of_lanes() >= low {
            for lane in (0..V::LANES).filter(|&lane| (low..=high).contains(&z.get(lane))) {
                doubtful.push((
                    z.get(lane),
                    weights.map_or(1., |weights| weights[nth].get(lane)),
                ));
            }
        }
    }
    doubtful.sort_unstable_by(|a, b| b.0.total_cmp(&a.0));
    let last = doubtful.into_iter().find(|&(_, amount)| {
        above.amount += amount;
        above.amount >= wanted
    });
    last.map_or(low, |(score, _)| score)
}

/// The tokens from `pivot` up, and the nearest score on either side.
#[inline(always)]
fn split<V: Vector>(scores: &[V], weights: Option<&[V]>, pivot: f64) -> (Tail, [f64; 2]) {
    let (pivot, mut tail) = (V::splat(pivot), Tail::default());
    let (mut below, mut negated_above) = (V::neg_inf(), V::neg_inf());
    for (scores, amounts) in scores
        .chunks(CHUNK)
        .zip(weights.unwrap_or(scores).chunks(CHUNK))
    {
        let (mut count, mut amount) = (V::zero(), V::zero());
        for (&z, &weight) in scores.iter().zip(amounts) {
            count = count + z.if_lt(pivot, V::zero(), V::one());
            amount = amount + z.if_lt(pivot, V::zero(), weight);
            below = below.max_nan(z.if_lt(pivot, z, V::neg_inf()));
            negated_above = negated_above.max_nan(z.if_lt(pivot, V::neg_inf(), V::zero() - z));
        }
        tail.count += count.sum_of_lanes();
        tail.amount += amount.sum_of_lanes();
    }
    if weights.is_none() {
        tail.amount = tail.count;
    }
    (tail, [below.max_of_lanes(), -negated_above.max_of_lanes()])
}
