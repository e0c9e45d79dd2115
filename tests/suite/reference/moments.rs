use super::{sum, sum_of};
use crate::harness::{Array, rows};

pub struct Row {
    pub mean: f64,
    pub variance: f64,
    /// Of the population, whatever the correction.
    pub deviation: f64,
}

/// The mean, and each value's distance from it.
fn centre(x: &[f64]) -> (f64, Vec<f64>) {
    // Measured from one of the values, a large common offset costs no digits.
    let origin = x.iter().copied().find(|v| v.is_finite()).unwrap_or(0.0);
    let moved: Vec<f64> = x.iter().map(|v| v - origin).collect();
    let mean = sum(&moved) / x.len() as f64;
    (origin + mean, moved.iter().map(|v| v - mean).collect())
}

pub fn moments(xs: &Array, reduced: &[usize], correction: usize) -> Vec<Row> {
    let of_row = |row: &Vec<usize>| {
        let (mean, centred) = centre(&xs.pick(row));
        let squares = sum_of(row.len(), |j| centred[j] * centred[j]);
        Row {
            mean,
            variance: squares / row.len().saturating_sub(correction) as f64,
            deviation: (squares / row.len() as f64).sqrt(),
        }
    };
    rows(&xs.dims, reduced).iter().map(of_row).collect()
}

/// `upstream` holds the gradients of all the means, then of all the variances.
pub fn gradient(xs: &Array, reduced: &[usize], correction: usize, upstream: &[f64]) -> Array {
    let (d_means, d_variances) = upstream.split_at(upstream.len() / 2);
    let mut dx = xs.clone();
    for (r, row) in rows(&xs.dims, reduced).iter().enumerate() {
        let divisor = row.len().saturating_sub(correction) as f64;
        for (&i, centred) in row.iter().zip(centre(&xs.pick(row)).1) {
            dx.values[i] = d_means[r] / row.len() as f64;
            if d_variances[r] != 0.0 {
                dx.values[i] += d_variances[r] * 2.0 * centred / divisor;
            }
        }
    }
    dx
}
