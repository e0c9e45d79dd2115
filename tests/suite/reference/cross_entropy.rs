use candle_fused::Reduction;

use super::{log_softmax, scaled_and_capped, sum, sum_of, weighted};
use crate::harness::{Array, INF, Input, NAN, rows};
use crate::ops::LossOptions;

pub struct Loss {
    pub loss: Array,
    pub d_logits: Array,
    /// Meaningful for probability targets.
    pub d_targets: Array,
    /// Logits whose gradient is exactly 0: −inf, or in an ignored row.
    pub dropped: Vec<bool>,
}

/// `upstream` broadcasts to the loss. A class id out of range gives NaN, as on a GPU.
pub fn loss(options: &LossOptions, logits: &Array, targets: &Input, upstream: &Array) -> Loss {
    let mut row_dims = logits.dims.clone();
    let class_dim = options.class_dim.unwrap_or(row_dims.len() - 1);
    let classes = row_dims.remove(class_dim);
    let rows = rows(&logits.dims, &[class_dim]);
    let upstream = upstream.broadcast(&row_dims).values;
    let row_weights = options
        .row_weights
        .as_ref()
        .map(|it| it.array.broadcast(&row_dims).values);
    let (smoothing, lambda) = (
        options.label_smoothing.unwrap_or(0.0),
        options.z_loss.unwrap_or(0.0),
    );
    let w = |c: usize| {
        options
            .class_weights
            .as_ref()
            .map_or(1.0, |w| w.array.values[c])
    };

    let id = |r: usize| (!targets.dtype.is_float()).then(|| targets.array.values[r]);
    let in_range = |id: f64| (0.0..classes as f64).contains(&id);
    let ignored = |id: f64| match options.ignore_index {
        Some(index) => id == index as f64,
        None => id == -100.0 || id == f64::from(u32::MAX),
    };
    let kept: Vec<usize> = (0..rows.len())
        .filter(|&r| classes > 0 && !id(r).is_some_and(ignored))
        .collect();
    let weight = |r: usize| {
        id(r)
            .filter(|&id| in_range(id))
            .map_or(1.0, |id| w(id as usize))
    };
    let share = |divisor: f64| match options.reduction {
        None | Some(Reduction::Mean) if divisor == 0.0 => 0.0,
        None | Some(Reduction::Mean) => 1.0 / divisor,
        _ => 1.0,
    };
    let (share, z_share) = (
        share(sum_of(kept.len(), |k| weight(kept[k]))),
        share(kept.len() as f64),
    );

    let mut losses = Array::full(&row_dims, 0.0);
    let (mut d_logits, mut d_targets) = (logits.map(|_| 0.0), logits.map(|_| 0.0));
    let mut dropped = vec![true; logits.values.len()];
    for r in kept {
        let row = &rows[r];
        let row_weight = row_weights.as_ref().map_or(1.0, |weights| weights[r]);
        let z_share = z_share * row_weight;
        let load = |&i: &usize| scaled_and_capped(logits.values[i], options.scale, options.softcap);
        let (z, slopes): (Vec<f64>, Vec<f64>) = row.iter().map(load).unzip();
        let (lp, lse) = log_softmax(&z);
        let q = |c: usize| match id(r) {
            Some(id) if in_range(id) => f64::from(id == c as f64),
            Some(_) => NAN,
            None => targets.array.values[row[c]],
        };
        // The row's loss is −Σ a[c] · lp[c].
        let coefficient =
            |c| share * row_weight * w(c) * ((1.0 - smoothing) * q(c) + smoothing / classes as f64);
        let a: Vec<f64> = (0..classes).map(coefficient).collect();
        let total = sum(&a);
        let lse = if lse == -INF { 0.0 } else { lse };
        let unless_zero = |factor: f64, term: f64| if factor == 0.0 { 0.0 } else { term };
        losses.values[r] = unless_zero(lambda, z_share * lambda * lse * lse)
            - unless_zero(share, sum_of(classes, |c| weighted(a[c], lp[c])));
        for (c, &i) in row.iter().enumerate().filter(|&(c, _)| z[c] != -INF) {
            // total · p − a, in a form that does not cancel when p is near 1.
            let dz = (total - a[c]) * lp[c].exp() + a[c] * lp[c].exp_m1();
            let dz = dz + 2.0 * z_share * lambda * lse * lp[c].exp();
            d_logits.values[i] = upstream[r] * slopes[c] * dz;
            d_targets.values[i] =
                -upstream[r] * share * row_weight * w(c) * (1.0 - smoothing) * lp[c];
            dropped[i] = false;
        }
    }
    let loss = match options.reduction {
        Some(Reduction::None) => losses,
        _ => Array::full(&[], sum(&losses.values)),
    };
    Loss {
        loss,
        d_logits,
        d_targets,
        dropped,
    }
}
