use super::{log_softmax, scaled_and_capped, sum_of, weighted};
use crate::harness::{INF, NAN};
use crate::ops::LogProbsCase;

#[derive(Default)]
pub struct LogProbs {
    pub log_sum_exp: Vec<f64>,
    pub entropy: Vec<f64>,
    pub token_logprobs: Vec<f64>,
    pub token_ranks: Vec<f64>,
    pub top_logprobs: Vec<f64>,
    pub top_ids: Vec<f64>,
}

/// A bad token id or temperature gives NaN, as on a GPU.
pub fn log_probs(case: &LogProbsCase) -> LogProbs {
    let (rows, classes) = case.rows_and_classes();
    let rows = rows.iter().product();
    let mut out = LogProbs::default();
    for r in 0..rows {
        let x = &case.logits.array.values[r * classes..][..classes];
        let own = case.temperatures.as_ref().map(|t| t.array.values[r]);
        let temperature = match own.or(case.temperature) {
            None | Some(0.0) => 1.0,
            Some(t) if t > 0.0 => t,
            Some(_) => NAN,
        };
        let score = |&x: &f64| scaled_and_capped(x, None, case.softcap).0 / temperature;
        let (lp, lse) = log_softmax(&x.iter().map(score).collect::<Vec<_>>());
        out.log_sum_exp.push(lse);
        out.entropy
            .push(-sum_of(classes, |c| weighted(lp[c].exp(), lp[c])));

        let ids = case
            .tokens
            .as_ref()
            .map_or(&[][..], |ids| &ids.array.values);
        for &id in &ids[r * ids.len() / rows..][..ids.len() / rows] {
            let valid = (0.0..classes as f64).contains(&id);
            let rank = || 1 + x.iter().filter(|&&other| other > x[id as usize]).count();
            out.token_logprobs
                .push(if valid { lp[id as usize] } else { NAN });
            out.token_ranks
                .push(if valid { rank() as f64 } else { 0.0 });
        }

        // Adding 0 turns −0 into +0, and the sort is stable.
        let key = |c: usize| if x[c].is_nan() { -INF } else { x[c] + 0.0 };
        let mut order: Vec<usize> = (0..classes).collect();
        order.sort_by(|&a, &b| key(b).total_cmp(&key(a)));
        for &c in &order[..case.top_k.unwrap_or(0)] {
            out.top_logprobs.push(lp[c]);
            out.top_ids.push(c as f64);
        }
    }
    out
}
