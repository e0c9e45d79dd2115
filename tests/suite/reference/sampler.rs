use super::sum;
use crate::harness::{INF, Input, round, wide};
use crate::ops::{PerRow, SamplerCase};

/// One row of a case, up to its filters.
pub struct Row {
    scores: Vec<f64>,
    temperature: f64,
    top_k: usize,
    top_p: f64,
    min_p: f64,
}

/// `None` for a spoilt row. Each step on a logit is rounded as the accumulator's is, since the manual
/// asks no more of it, and rounding can make a tie.
pub fn rows(case: &SamplerCase) -> Vec<Option<Row>> {
    let (&classes, dims) = case.logits.dims().split_last().expect("a dim of classes");
    let rounded = |value| round(value, wide(case.logits.dtype));
    let count = dims.iter().product();
    let lists = |list: Option<&Input>| -> Vec<Vec<f64>> {
        let Some(list) = list else {
            return vec![vec![]; count];
        };
        let len = list.dims()[list.dims().len() - 1];
        let values = list.array.broadcast(&[dims, &[len]].concat()).values;
        (0..count)
            .map(|r| values[r * len..][..len].to_vec())
            .collect()
    };
    let [allowed, bias_ids, bias_values, prompt, generated] = [
        &case.allowed,
        &case.bias_ids,
        &case.bias_values,
        &case.prompt,
        &case.generated,
    ]
    .map(|list| lists(list.as_ref()));
    let token = |&id: &f64| (0.0..classes as f64).contains(&id).then_some(id as usize);

    let row = |r: usize| {
        let option = |given: &Option<PerRow>, off: f64| match given {
            None => off,
            Some(PerRow::All(value)) => rounded(*value),
            Some(PerRow::Each(values)) => rounded(values.array.values[r]),
        };
        let (repetition, frequency, presence) = (
            option(&case.repetition, 1.0),
            option(&case.frequency, 0.0),
            option(&case.presence, 0.0),
        );
        let logits = &case.logits.array.values[r * classes..][..classes];
        let mut scores = logits.to_vec();
        for (id, &value) in bias_ids[r].iter().map(token).zip(&bias_values[r]) {
            if let Some(id) = id {
                scores[id] = if value == -INF {
                    value
                } else {
                    rounded(logits[id] + rounded(value))
                };
            }
        }
        let (mut is_in_prompt, mut counts) = (vec![false; classes], vec![0.0; classes]);
        prompt[r]
            .iter()
            .filter_map(token)
            .for_each(|id| is_in_prompt[id] = true);
        generated[r]
            .iter()
            .filter_map(token)
            .for_each(|id| counts[id] += 1.0);
        for (id, z) in scores.iter_mut().enumerate() {
            if is_in_prompt[id] || counts[id] > 0.0 {
                *z = rounded(if *z > 0.0 {
                    *z / repetition
                } else {
                    *z * repetition
                });
            }
            if counts[id] > 0.0 {
                *z = rounded(rounded(f64::mul_add(-frequency, counts[id], *z)) - presence);
            }
            let word = allowed[r].get(id / 32).map_or(0, |&word| word as i64);
            if case.allowed.is_some() && word >> (id % 32) & 1 == 0 {
                *z = -INF;
            }
        }
        let row = Row {
            scores,
            temperature: option(&case.temperature, 1.0),
            top_k: option(&case.top_k, 0.0) as usize,
            top_p: option(&case.top_p, 1.0),
            min_p: option(&case.min_p, 0.0),
        };
        let is_valid = [repetition, frequency, presence, row.temperature]
            .iter()
            .all(|value| value.is_finite())
            && repetition > 0.0
            && row.temperature >= 0.0
            && (row.top_p > 0.0 && row.top_p <= 1.0)
            && (0.0..=1.0).contains(&row.min_p)
            && row.scores.iter().all(|&z| z < INF)
            && row.scores.iter().any(|&z| z > -INF);
        is_valid.then_some(row)
    };
    (0..count).map(row).collect()
}

impl Row {
    /// `margin` moves top-p and min-p within their bounds, and a positive one keeps more.
    pub fn log_probabilities(&self, margin: f64) -> Vec<f64> {
        let z = &self.scores;
        // Adding 0 turns −0 into +0, and the sort is stable.
        let mut order: Vec<usize> = (0..z.len()).filter(|&id| z[id] > -INF).collect();
        order.sort_by(|&a, &b| (z[b] + 0.0).total_cmp(&(z[a] + 0.0)));
        let best = z[order[0]];
        let exponent = |id: usize| match z[id] == best {
            true => 0.0,
            false => (z[id] / 2.0 - best / 2.0) / self.temperature * 2.0,
        };
        let total =
            |ids: &[usize]| sum(&ids.iter().map(|&id| exponent(id).exp()).collect::<Vec<_>>());

        if self.temperature == 0.0 {
            order.truncate(1);
        }
        if let Some(&last) = self.top_k.checked_sub(1).and_then(|place| order.get(place)) {
            order.retain(|&id| z[id] >= z[last]);
        }
        if self.top_p < 1.0 {
            let (mut kept, mut larger, wanted) = (0, 0.0, (self.top_p + margin) * total(&order));
            for ties in order.chunk_by(|&a, &b| z[a] == z[b]) {
                if kept == 0 || larger < wanted {
                    kept += ties.len();
                }
                larger += total(ties);
            }
            order.truncate(kept);
        }
        order.retain(|&id| z[id] == best || exponent(id).exp() >= self.min_p * (1.0 - margin));

        let (mut logs, log_total) = (vec![-INF; z.len()], total(&order).ln());
        order
            .iter()
            .for_each(|&id| logs[id] = exponent(id) - log_total);
        logs
    }
}

/// The first token at which the cumulative probability exceeds `uniform`, or else the last that is kept.
pub fn draw(log_probabilities: &[f64], uniform: f64) -> usize {
    let (mut cumulative, mut last) = (0.0, 0);
    for (id, log) in log_probabilities
        .iter()
        .enumerate()
        .filter(|it| *it.1 > -INF)
    {
        (cumulative, last) = (cumulative + log.exp(), id);
        if cumulative > uniform {
            break;
        }
    }
    last
}
