//! Compares a few rows of a result with f64 arithmetic, so that no wrong result is timed unnoticed.
//! The bounds are wide enough for any honest implementation; the tests hold the crate to its own.

use crate::case::{Case, Op};
use crate::inputs::Inputs;
use crate::options::TEMPERATURE;
use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fused::{CrossEntropy, LinearCrossEntropy, Reduction};
use rayon::prelude::*;

/// What one row of one output should hold.
pub struct Probe {
    output: usize,
    /// The dims that the row runs along.
    dims: Vec<usize>,
    row: usize,
    /// Where the part of the output that has the rows starts, in its first dims.
    starts: Vec<usize>,
    expected: Vec<f64>,
    /// Added to the norm of `expected`, where cancellation may leave that near 0.
    slack: f64,
    /// The error that is allowed whatever the dtype.
    leeway: f64,
    /// The coarsest type on the way to the output, if that is not the output's own.
    rounded_to: Option<DType>,
}

impl Probe {
    pub fn row(output: usize, dims: &[usize], row: usize, expected: Vec<f64>, slack: f64) -> Self {
        Self {
            output,
            dims: dims.to_vec(),
            row,
            starts: vec![],
            expected,
            slack,
            leeway: 0.0,
            rounded_to: None,
        }
    }

    /// All of an output from `starts` on.
    pub fn block(output: usize, starts: Vec<usize>, expected: Vec<f64>, slack: f64) -> Self {
        let dims: Vec<_> = (0..starts.len()).collect();
        Self {
            starts,
            ..Self::row(output, &dims, 0, expected, slack)
        }
    }

    pub fn value(output: usize, row: usize, expected: f64, slack: f64) -> Self {
        Self::row(output, &[], row, vec![expected], slack)
    }

    pub fn between(output: usize, row: usize, low: f64, high: f64) -> Self {
        let leeway = (high - low) / 2.0;
        Self {
            leeway,
            ..Self::value(output, row, low + leeway, 0.0)
        }
    }

    pub fn check(&self, outputs: &[Tensor]) -> Result<()> {
        let output = outputs.get(self.output).context("an output is missing")?;
        let (tolerance, underflow) = match self.rounded_to.unwrap_or(output.dtype()) {
            DType::BF16 => (5e-2, 0.0),
            DType::F16 => (1e-2, 6e-8),
            DType::F32 => (2e-4, 0.0),
            _ => (0.0, 0.0),
        };
        let mut part = output.clone();
        for (dim, &start) in self.starts.iter().enumerate() {
            part = part.narrow(dim, start, part.dim(dim)?.saturating_sub(start))?;
        }
        let got = fetch(&part, &self.dims, self.row)?;
        ensure!(got.len() == self.expected.len(), "wrong shape");
        let pairs = got.par_iter().map(|&x| f64::from(x)).zip(&self.expected);
        // Equal infinities have no difference, and no part in the size.
        let unequal = pairs.filter(|(got, expected)| got != *expected);
        let error = norm(unequal.map(|(got, expected)| got - expected));
        let finite = self.expected.par_iter().copied().filter(|x| x.is_finite());
        let size = norm(finite) + self.slack;
        ensure!(
            error <= self.leeway + tolerance * size + underflow * (got.len() as f64).sqrt(),
            "output {}, row {}: relative error {:.1e}",
            self.output,
            self.row,
            error / size
        );
        Ok(())
    }
}

/// The probes for a case's outputs on its first view.
pub fn probes(case: &Case, inputs: &Inputs) -> Result<Vec<Probe>> {
    match case.op {
        Op::Linear | Op::LinearBackward | Op::LinearTrain => return linear_probes(inputs),
        Op::Loss | Op::LossGrad => return crate::loss::probes(case, inputs),
        Op::Sample(filter, _) => return crate::sample::probes(filter, case, inputs),
        Op::Norm(kind) => return Ok(vec![crate::norm::probe(kind, false, case, inputs)?]),
        Op::NormBackward(kind) => return Ok(vec![crate::norm::probe(kind, true, case, inputs)?]),
        _ => {}
    }
    let mut probes = Vec::new();
    for row in sample(case.rows()) {
        let xs = fetch(&inputs.views[0], &case.dims, row)?;
        match case.op {
            Op::Moments | Op::MomentsBackward => probes.extend(moments(case, &xs, row)),
            Op::LogProbs(_) => probes.extend(log_probs(
                &xs,
                row,
                &fetch(inputs.targets()?, &[1], row)?,
                case.top_k(),
            )),
            _ => probes.push(crate::softmax::probe(case, inputs, &xs, row)?),
        }
    }
    Ok(probes)
}

pub fn sample(rows: usize) -> Vec<usize> {
    let mut sample = vec![0, rows * 3 / 7, rows - 1];
    sample.dedup();
    sample
}

/// Copies one row along `dims` to the host. Rows are numbered along the other dims.
pub fn fetch(tensor: &Tensor, dims: &[usize], mut row: usize) -> Result<Vec<f32>> {
    let mut view = tensor.clone();
    for dim in (0..tensor.rank()).rev().filter(|dim| !dims.contains(dim)) {
        view = view.narrow(dim, row % tensor.dims()[dim], 1)?;
        row /= tensor.dims()[dim];
    }
    // Without a copy of its own, a view would bring its whole buffer along.
    let host = view.force_contiguous()?.to_device(&Device::Cpu)?;
    Ok(host.flatten_all()?.to_dtype(DType::F32)?.to_vec1()?)
}

pub fn norm(values: impl ParallelIterator<Item = f64>) -> f64 {
    values.map(|value| value * value).sum::<f64>().sqrt()
}

pub fn log_softmax(mut zs: Vec<f64>, sink: Option<f64>) -> Vec<f64> {
    let all = || zs.par_iter().copied().chain(sink);
    let max = all().reduce(|| f64::MIN, f64::max);
    let log_sum = max + all().map(|z| (z - max).exp()).sum::<f64>().max(1.0).ln();
    zs.par_iter_mut().for_each(|z| *z -= log_sum);
    zs
}

fn moments(case: &Case, xs: &[f32], row: usize) -> Vec<Probe> {
    let (values, count) = (|| xs.par_iter().map(|&x| f64::from(x)), xs.len() as f64);
    let mean = values().sum::<f64>() / count;
    if case.op == Op::MomentsBackward {
        let gradient = values().map(|x| (1.0 + 2.0 * (x - mean)) / count);
        return vec![Probe::row(0, &case.dims, row, gradient.collect(), 0.0)];
    }
    let variance = norm(values().map(|x| x - mean)).powi(2) / count;
    vec![
        Probe::value(0, row, mean, variance.sqrt()),
        Probe::value(1, row, variance, 0.0),
    ]
}

fn log_probs(xs: &[f32], row: usize, tokens: &[f32], k: usize) -> [Probe; 6] {
    let logs = log_softmax(
        xs.iter().map(|&x| f64::from(x) / TEMPERATURE).collect(),
        None,
    );
    let kept = logs.iter().filter(|log| log.is_finite());
    let entropy = kept.map(|log| -log * log.exp()).sum();
    let tokens = || tokens.iter().map(|&token| token as usize);
    let rank = |token: usize| 1.0 + xs.iter().filter(|&&x| x > xs[token]).count() as f64;
    let mut ids: Vec<_> = (0..xs.len()).collect();
    ids.par_sort_by(|&a, &b| xs[b].total_cmp(&xs[a]));
    let top = || ids[..k].iter();
    [
        Probe::value(0, row, f64::from(xs[0]) / TEMPERATURE - logs[0], 1.0),
        Probe::value(1, row, entropy, 1.0),
        Probe::row(
            2,
            &[1],
            row,
            tokens().map(|token| logs[token]).collect(),
            1.0,
        ),
        Probe::row(3, &[1], row, tokens().map(rank).collect(), 0.0),
        Probe::row(4, &[1], row, top().map(|&id| logs[id]).collect(), 1.0),
        Probe::row(5, &[1], row, top().map(|&id| id as f64).collect(), 0.0),
    ]
}

/// In the widest float type of the tensor's device.
pub fn widened(tensor: &Tensor) -> Result<Tensor> {
    let metal = tensor.device().is_metal();
    Ok(tensor.to_dtype(if metal { DType::F32 } else { DType::F64 })?)
}

pub fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    let host = tensor.flatten_all()?.to_device(&Device::Cpu)?;
    Ok(host.to_dtype(DType::F64)?.to_vec1()?)
}

/// The mean loss, a few rows of the hidden gradient, and one row of the weight's.
fn linear_probes(inputs: &Inputs) -> Result<Vec<Probe>> {
    let (dtype, targets) = (inputs.views[0].dtype(), inputs.targets()?);
    let op = LinearCrossEntropy::new(CrossEntropy::new().reduction(Reduction::None));
    let losses = [inputs.views[0].apply_op3(&inputs.seconds[0], targets, op)?];
    let (hidden, weight) = (widened(&inputs.views[0])?, widened(&inputs.seconds[0])?);
    let ids = targets.to_vec1::<u32>()?;
    let kept: Vec<_> = (0..ids.len()).filter(|&row| ids[row] != u32::MAX).collect();
    ensure!(!kept.is_empty(), "every row is ignored");
    let share = 1.0 / kept.len() as f64;
    let rounded = |probe| Probe {
        rounded_to: Some(dtype),
        ..probe
    };
    let combine = |factors: Vec<f64>, rows: &Tensor| {
        let factors = Tensor::new(factors, &Device::Cpu)?.to_dtype(rows.dtype())?;
        let sum = factors.to_device(rows.device())?.unsqueeze(0)?.matmul(rows);
        values(&(sum? * share)?)
    };

    let mut probes = Vec::new();
    for row in sample(kept.len()).into_iter().map(|nth| kept[nth]) {
        let logits = values(&hidden.narrow(0, row, 1)?.matmul(&weight.t()?)?)?;
        let mut gradient: Vec<_> = log_softmax(logits, None)
            .into_iter()
            .map(f64::exp)
            .collect();
        let target = ids[row] as usize;
        rounded(Probe::value(0, row, -gradient[target].ln(), 1.0)).check(&losses)?;
        gradient[target] -= 1.0;
        probes.push(Probe::row(1, &[1], row, combine(gradient, &weight)?, 0.0));
    }

    // A row's loss plus its target's logit is its log-sum-exp.
    let losses = widened(&losses[0])?;
    let log_sums = ((&hidden * weight.index_select(targets, 0)?)?.sum(1)? + &losses)?;
    let class = ids[0] as usize;
    let logits = hidden.matmul(&weight.narrow(0, class, 1)?.t()?)?;
    let probs = values(&(logits.squeeze(1)? - log_sums)?.exp()?)?;
    let gradient = probs.iter().zip(&ids);
    let gradient = gradient.map(|(p, &id)| {
        if id == u32::MAX {
            0.0
        } else {
            p - f64::from(id == ids[0])
        }
    });
    let expected = combine(gradient.collect(), &hidden)?;
    probes.push(Probe::row(2, &[1], class, expected, 0.0));
    probes.push(Probe::value(
        0,
        0,
        values(&losses.sum_all()?)?[0] * share,
        0.0,
    ));
    Ok(probes.into_iter().map(rounded).collect())
}
