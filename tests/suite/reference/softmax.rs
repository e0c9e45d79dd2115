use super::{log_softmax, scaled_and_capped, sum_of};
use crate::harness::{Array, INF, Input, rows};
use crate::ops::SoftmaxCase;

/// `softcap(scale · x) + alibi + mask`, and −inf where a position is dropped.
pub fn scores(case: &SoftmaxCase) -> Array {
    let dims = case.xs.dims();
    let spread =
        |input: &Option<Input>, dims| input.as_ref().map(|i| i.array.broadcast(dims).values);
    let mask = spread(&case.mask, dims);
    let (keep, drop) = (
        spread(&case.keep_where, dims),
        spread(&case.drop_where, dims),
    );
    let lengths = spread(&case.key_lengths, &dims[..dims.len().saturating_sub(2)]);
    let keys = dims[dims.len() - 1];
    let queries = dims.iter().copied().nth_back(1).unwrap_or(1);
    Array::from_fn(dims, |i| {
        let (matrix, query, j) = (i / keys / queries, i / keys % queries, (i % keys) as f64);
        let length = lengths.as_ref().map_or(INF, |l| l[matrix]).min(keys as f64);
        let p = query as f64 + length - queries as f64;
        let (x, mask) = (case.xs.array.values[i], mask.as_ref().map_or(0.0, |m| m[i]));
        let dropped = x == -INF
            || mask == -INF
            || keep.as_ref().is_some_and(|keep| keep[i] == 0.0)
            || drop.as_ref().is_some_and(|drop| drop[i] != 0.0)
            || j >= length
            || (case.causal && j > p)
            || case
                .window
                .is_some_and(|(left, right)| j < p - left as f64 || j > p + right as f64);
        let slope = of_head(&case.alibi, matrix).unwrap_or(0.0);
        let z = scaled_and_capped(x, case.scale, case.softcap).0 - slope * (p - j).abs() + mask;
        if dropped { -INF } else { z }
    })
}

fn of_head(per_head: &Option<Input>, matrix: usize) -> Option<f64> {
    let values = &per_head.as_ref()?.array.values;
    Some(values[matrix % values.len()])
}

pub fn log_probabilities(case: &SoftmaxCase) -> Array {
    let mut array = scores(case);
    let queries = array.dims.iter().copied().nth_back(1).unwrap_or(1);
    for (r, row) in rows(&array.dims, &[case.reduced()]).iter().enumerate() {
        let mut z = array.pick(row);
        z.extend(of_head(&case.sinks, r / queries.max(1)));
        for (&i, lp) in row.iter().zip(log_softmax(&z).0) {
            array.values[i] = lp;
        }
    }
    array
}

/// The gradients of `xs` and of the scores.
pub fn gradients(case: &SoftmaxCase, lp: &Array, upstream: &Array) -> (Array, Array) {
    let (mut dx, mut dz) = (Array::full(&lp.dims, 0.0), Array::full(&lp.dims, 0.0));
    for mut row in rows(&lp.dims, &[case.reduced()]) {
        row.retain(|&i| lp.values[i] != -INF);
        let g = upstream.pick(&row);
        let p: Vec<f64> = row.iter().map(|&i| lp.values[i].exp()).collect();
        let total = sum_of(row.len(), |j| if case.log { g[j] } else { p[j] * g[j] });
        for (j, &i) in row.iter().enumerate() {
            let slope = scaled_and_capped(case.xs.array.values[i], case.scale, case.softcap).1;
            dz.values[i] = if case.log {
                g[j] - p[j] * total
            } else {
                p[j] * (g[j] - total)
            };
            dx.values[i] = slope * dz.values[i];
        }
    }
    (dx, dz)
}

/// The log-sum-exp of each row over `reduced`, and the log-probabilities.
pub fn log_sum_exp(xs: &Array, reduced: &[usize]) -> (Vec<f64>, Array) {
    let (mut sums, mut all) = (vec![], xs.clone());
    for row in rows(&xs.dims, reduced) {
        let (lp, sum) = log_softmax(&xs.pick(&row));
        sums.push(sum);
        row.iter().zip(lp).for_each(|(&i, lp)| all.values[i] = lp);
    }
    (sums, all)
}

pub fn log_sum_exp_gradient(lp: &Array, reduced: &[usize], upstream: &[f64]) -> Array {
    let mut dx = lp.clone();
    for (row, g) in rows(&lp.dims, reduced).iter().zip(upstream) {
        row.iter()
            .for_each(|&i| dx.values[i] = g * lp.values[i].exp());
    }
    dx
}
