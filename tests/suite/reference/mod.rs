//! Every op as plain f64 loops, sharing nothing with the library.

pub mod cross_entropy;
mod finite_differences;
pub mod linear;
pub mod log_probs;
pub mod moments;
pub mod norm;
pub mod sampler;
pub mod softmax;

use crate::harness::{INF, NAN};

/// In halves, so that a long sum is good enough to judge f64 results.
fn sum(values: &[f64]) -> f64 {
    if values.len() <= 32 {
        return values.iter().sum();
    }
    let (left, right) = values.split_at(values.len() / 2);
    sum(left) + sum(right)
}

fn sum_of(len: usize, term: impl Fn(usize) -> f64) -> f64 {
    sum(&(0..len).map(term).collect::<Vec<_>>())
}

/// A product in which 0 · −inf is 0.
fn weighted(weight: f64, value: f64) -> f64 {
    if weight == 0.0 && value == -INF {
        0.0
    } else {
        weight * value
    }
}

/// `softcap(scale · x)` and its derivative.
fn scaled_and_capped(x: f64, scale: Option<f64>, cap: Option<f64>) -> (f64, f64) {
    let scale = scale.unwrap_or(1.0);
    match cap {
        Some(cap) if x.is_finite() => {
            let v = scale * x / cap;
            // So small a quotient may have lost digits, and is its own tanh.
            let value = if v.abs() < 1e-100 {
                scale * x
            } else {
                cap * v.tanh()
            };
            (value, scale / v.cosh().powi(2))
        }
        _ => (scale * x, scale),
    }
}

/// The log-probabilities and the log-sum-exp of a row in which −inf means dropped.
pub fn log_softmax(z: &[f64]) -> (Vec<f64>, f64) {
    let at_kept = |f: &dyn Fn(f64) -> f64| -> Vec<f64> {
        z.iter()
            .map(|&v| if v == -INF { v } else { f(v) })
            .collect()
    };
    if z.iter().any(|&v| v.is_nan() || v == INF) {
        let sum = if z.iter().any(|v| v.is_nan()) {
            NAN
        } else {
            INF
        };
        return (at_kept(&|_| NAN), sum);
    }
    let max = z.iter().copied().fold(-INF, f64::max);
    if max == -INF {
        return (z.to_vec(), -INF);
    }
    // The largest term is 1. Left out of the sum, it costs a confident row no digits.
    let top = z.iter().position(|&v| v == max);
    let others = sum_of(z.len(), |j| {
        if Some(j) == top {
            0.0
        } else {
            (z[j] - max).exp()
        }
    });
    let log_sum = others.ln_1p();
    (at_kept(&|v| v - max - log_sum), max + log_sum)
}
