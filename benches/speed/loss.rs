//! The loss's cases: their calls and their checks.

use crate::case::{Case, Op};
use crate::check::{Probe, fetch, log_softmax, sample, values, widened};
use crate::inputs::Inputs;
use crate::options::{Opt::*, SMOOTHING, Z_LOSS};
use crate::work::Call;
use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_fused::{CrossEntropy, Reduction};

const CAP: f64 = 30.0;

impl Case {
    /// That of probability targets, if it has those.
    pub fn probability_dtype(&self) -> Option<DType> {
        match self.options.has(F32Probabilities) {
            true => Some(DType::F32),
            false => self.options.has(Probabilities).then_some(self.dtype),
        }
    }

    fn class_weight(&self, class: usize) -> f32 {
        match self.options.has(Weights) {
            true => 0.5 + (class % 8) as f32 / 8.0,
            false => 1.0,
        }
    }
}

fn op(case: &Case, device: &Device) -> Result<CrossEntropy> {
    let mut op = CrossEntropy::new().class_dim(case.dims[0]);
    for option in case.options.iter() {
        op = match option {
            Cap => op.softcap(CAP),
            Smoothing => op.label_smoothing(SMOOTHING),
            ZLoss => op.z_loss(Z_LOSS),
            Weights => {
                let weights = (0..case.width()).map(|class| case.class_weight(class));
                op.class_weights(&Tensor::from_iter(weights, device)?)
            }
            _ => op,
        };
    }
    Ok(op)
}

pub fn ours<'a>(case: &'a Case, inputs: &'a Inputs) -> Result<Call<'a>> {
    let (op, targets) = (op(case, inputs.views[0].device())?, inputs.targets()?);
    Ok(Box::new(move |i| match case.op {
        Op::Loss => Ok(vec![inputs.view(i)?.apply_op2(targets, op.clone())?]),
        _ => Ok(<[_; 2]>::from(op.loss_and_grad(&inputs.view(i)?, targets)?).into()),
    }))
}

/// A mean needs every row, and the host is too slow for that. So this takes the crate's loss for
/// each row, checks the sampled ones, and averages them all with Candle's ops.
pub fn probes(case: &Case, inputs: &Inputs) -> Result<Vec<Probe>> {
    let (logits, targets) = (&inputs.views[0], inputs.targets()?);
    let per_row = op(case, logits.device())?.reduction(Reduction::None);
    let losses = [logits.apply_op2(targets, per_row.clone())?];
    let rows = case.rows() as f64;
    let divisor = match case.options.has(Weights) && case.probability_dtype().is_none() {
        true => values(targets)?
            .into_iter()
            .map(|id| f64::from(case.class_weight(id as usize)))
            .sum(),
        false => rows,
    };
    let sum = |losses: &Tensor| anyhow::Ok(values(&widened(losses)?.sum_all()?)?[0]);
    let plain = sum(&logits.apply_op2(targets, per_row.z_loss(0.0))?)?;
    let mut probes = vec![Probe::value(
        0,
        0,
        plain / divisor + (sum(&losses[0])? - plain) / rows,
        0.0,
    )];

    let amount = |option, amount: f64| {
        if case.options.has(option) {
            amount
        } else {
            0.0
        }
    };
    let (smoothing, z_loss) = (amount(Smoothing, SMOOTHING), amount(ZLoss, Z_LOSS));
    for row in sample(case.rows()) {
        let score = |x: f32| match case.options.has(Cap) {
            true => CAP * (f64::from(x) / CAP).tanh(),
            false => f64::from(x),
        };
        let scores: Vec<_> = fetch(logits, &case.dims, row)?
            .into_iter()
            .map(score)
            .collect();
        let (logs, classes) = (log_softmax(scores.clone(), None), 0..case.width());
        let probabilities = match case.probability_dtype() {
            Some(_) => fetch(targets, &case.dims, row)?,
            None => {
                let target = fetch(targets, &[], row)?[0] as usize;
                classes
                    .clone()
                    .map(|class| f32::from(class == target))
                    .collect()
            }
        };
        let weight = |class: usize| {
            let share = (1.0 - smoothing) * f64::from(probabilities[class])
                + smoothing / case.width() as f64;
            f64::from(case.class_weight(class)) * share
        };
        let (mass, log_sum): (f64, _) = (classes.clone().map(weight).sum(), scores[0] - logs[0]);
        let loss: f64 = classes
            .clone()
            .map(|class| -weight(class) * logs[class])
            .sum();
        Probe::value(0, row, loss + z_loss * log_sum * log_sum, 1.0).check(&losses)?;
        if case.op == Op::LossGrad {
            let gradient = classes.map(|class| {
                let (p, slope) = (
                    logs[class].exp(),
                    1.0 - amount(Cap, (scores[class] / CAP).powi(2)),
                );
                ((mass * p - weight(class)) / divisor + 2.0 * z_loss * log_sum * p / rows) * slope
            });
            probes.push(Probe::row(
                1,
                &case.dims,
                row,
                gradient.collect(),
                1.0 / divisor,
            ));
        }
    }
    Ok(probes)
}
