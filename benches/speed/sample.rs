//! The sampler's cases: their options, their calls and their checks.

use crate::case::Case;
use crate::check::{Probe, fetch, sample};
use crate::inputs::Inputs;
use crate::options::TEMPERATURE;
use crate::work::Call;
use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_fused::Sampler;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

// `benches/peers/sampling.py` gives the peers the same.
const MIN_P: f64 = 0.05;
const TOP_P: f64 = 0.9;
const TOP_K: usize = 50;
const LARGE_P: f64 = 0.9999;

#[derive(Clone, Copy, PartialEq)]
pub enum Filter {
    Greedy,
    Temperature,
    MinP,
    TopP,
    TopKTopP,
    /// A top k of half the classes.
    LargeK,
    LargeP,
    /// Each row has its own options, a bitmask, a bias, and penalties over a prompt and what followed.
    Mixed,
}

pub const FILTERS: [(Filter, &str); 8] = [
    (Filter::Greedy, "greedy"),
    (Filter::Temperature, "temperature"),
    (Filter::MinP, "min-p"),
    (Filter::TopP, "top-p"),
    (Filter::TopKTopP, "top-k-top-p"),
    (Filter::LargeK, "large-k"),
    (Filter::LargeP, "large-p"),
    (Filter::Mixed, "mixed"),
];

impl Filter {
    fn op(self, case: &Case, device: &Device) -> Result<Sampler> {
        let op = Sampler::new().temperature(TEMPERATURE);
        Ok(match self {
            Self::Greedy => op.temperature(0.0),
            Self::Temperature => op,
            Self::MinP => op.min_p(MIN_P),
            Self::TopP => op.top_p(TOP_P),
            Self::TopKTopP => op.top_k(TOP_K).top_p(TOP_P),
            Self::LargeK => op.top_k(case.width() / 2),
            Self::LargeP => op.top_p(LARGE_P),
            Self::Mixed => mixed(case, device)?,
        })
    }
}

fn mixed(case: &Case, device: &Device) -> Result<Sampler> {
    let (rows, classes) = (case.rows(), case.width());
    let mut rng = StdRng::seed_from_u64(0);
    let mut below = |bound: u32, len: usize| {
        let values = (0..rows * len).map(|_| rng.random_range(0..bound));
        Tensor::from_iter(values, device)?.reshape((rows, len))
    };
    // Lists whose lengths share no factor give every mix.
    let in_turn =
        |values: &[f32]| Tensor::from_iter(values.iter().copied().cycle().take(rows), device);
    Ok(Sampler::new()
        .allowed(&below(u32::MAX, classes.div_ceil(32))?)
        .logit_bias(
            &below(classes as u32, 16)?,
            &below(4, 16)?.to_dtype(DType::F32)?,
        )
        .prompt(&below(classes as u32, 1024)?)
        .generated(&below(classes as u32, 256)?)
        .repetition_penalty(&in_turn(&[1.1, 1.3])?)
        .frequency_penalty(&in_turn(&[0.2, 0.0, 0.5])?)
        .presence_penalty(&in_turn(&[0.3, 0.0])?)
        .temperature(&in_turn(&[0.7, 1.0, 0.3, 0.0, 1.3, 0.6, 0.8])?)
        .top_k(&in_turn(&[50.0, 0.0, 20.0, 0.0, 1000.0])?.to_dtype(DType::U32)?)
        .top_p(&in_turn(&[0.9, 0.95, 1.0])?)
        .min_p(&in_turn(&[0.0, 0.05])?))
}

fn uniform(row: usize) -> f32 {
    (0.618034 * (row + 1) as f64).fract() as f32
}

pub fn ours<'a>(filter: Filter, case: &Case, inputs: &'a Inputs) -> Result<Call<'a>> {
    let device = inputs.views[0].device();
    let (op, uniforms) = (
        filter.op(case, device)?,
        Tensor::from_iter((0..case.rows()).map(uniform), device)?,
    );
    Ok(Box::new(move |i| {
        Ok(vec![inputs.views[i].apply_op2(&uniforms, op.clone())?])
    }))
}

/// The steps of Candle's `LogitsProcessor`, a row at a time: a softmax, a copy to the host, and for
/// top-p a sort. Its crate would take minutes to build.
pub fn candles<'a>(filter: Filter, case: &'a Case, inputs: &'a Inputs) -> Option<Call<'a>> {
    let token = move |logits: Tensor, row: usize| -> Result<u32> {
        let logits = logits.to_dtype(DType::F32)?;
        if filter == Filter::Greedy {
            return Ok(logits.argmax(0)?.to_scalar()?);
        }
        let mut weights =
            candle_nn::ops::softmax_last_dim(&(logits / TEMPERATURE)?)?.to_vec1::<f32>()?;
        if filter == Filter::TopP {
            let mut order: Vec<_> = (0..weights.len()).collect();
            order.sort_by(|&a, &b| weights[b].total_cmp(&weights[a]));
            let mut left = TOP_P;
            for id in order {
                left -= f64::from(weights[id]);
                weights[id] *= f32::from(left + f64::from(weights[id]) > 0.0);
            }
        }
        let total: f64 = weights.iter().copied().map(f64::from).sum();
        Ok(first_past(&weights, f64::from(uniform(row)) * total) as u32)
    };
    let call = move |i: usize| {
        let tokens = (0..case.rows()).map(|row| token(inputs.views[i].get(row)?, row));
        Ok(vec![Tensor::new(
            tokens.collect::<Result<Vec<_>>>()?,
            &Device::Cpu,
        )?])
    };
    matches!(filter, Filter::Greedy | Filter::Temperature | Filter::TopP)
        .then(|| Box::new(call) as Call)
}

fn first_past(weights: &[f32], mut point: f64) -> usize {
    let past = weights.iter().position(|&weight| {
        point -= f64::from(weight);
        point < 0.0
    });
    past.unwrap_or(weights.len() - 1)
}

/// Each token must lie where the CPU's probabilities put its uniform.
pub fn probes(filter: Filter, case: &Case, inputs: &Inputs) -> Result<Vec<Probe>> {
    let logits = inputs.views[0]
        .force_contiguous()?
        .to_device(&Device::Cpu)?;
    let probabilities = filter.op(case, &Device::Cpu)?.probabilities(&logits)?;
    let probe = |row| {
        let weights = fetch(&probabilities, &[1], row)?;
        let [low, high] =
            [-2e-5, 2e-5].map(|margin| first_past(&weights, f64::from(uniform(row)) + margin));
        Ok(Probe::between(0, row, low as f64, high as f64))
    };
    sample(case.rows()).into_iter().map(probe).collect()
}
