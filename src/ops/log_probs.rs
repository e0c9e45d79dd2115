//! What an inference server reports for each generated token.

use candle_core::{CpuStorage, DType, Result, Tensor};

use super::check;
use crate::backend::{Backend, Call, tensor};
use crate::error::{element_count, ensure, error};
use crate::job::scaling::{Scaling, largest_scale, temperature_factors};
use crate::job::{View, X, acc_dtype};
use crate::kernels::log_probs::{self as slot, MAX_TOP_K, Options};
use crate::locks::Argument;
use crate::ops::dispatch::with_call;

const OP: &str = "log_probs";

/// Log-probabilities, ranks, the top k and entropy from logits `[.., classes]`, with no tensor of
/// log-probabilities ever written, no wait for the GPU and no gradient.
///
/// Every figure is of `z = softcap(logits) / temperature`, but ranks and the top k compare the
/// logits as given.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_fused::LogProbs;
///
/// let logits = Tensor::new(&[[1f32, 3., 2.]], &Device::Cpu)?;
/// let sampled = Tensor::new(&[2u32], &Device::Cpu)?;
/// let report = LogProbs::new().tokens(&sampled).top_k(2).compute(&logits)?;
/// assert_eq!(report.token_ranks.unwrap().to_vec1::<u32>()?, [2]);
/// assert_eq!(report.top_ids.unwrap().to_vec2::<u32>()?, [[1, 2]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct LogProbs {
    temperature: f64,
    temperatures: Option<Argument>,
    softcap: Option<f64>,
    tokens: Option<Argument>,
    top_k: Option<usize>,
}

/// What [`LogProbs`] computes. Floats are f32, or f64 from f64.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LogProbsOutput {
    /// `[..]`; −inf when every token is dropped, and +inf with a +inf logit and no NaN.
    pub log_sum_exp: Tensor,
    /// `[..]`, in nats; 0 when every token is dropped.
    pub entropy: Tensor,
    /// Shaped as the ids given to [`LogProbs::tokens`].
    pub token_logprobs: Option<Tensor>,
    /// Shaped as those ids, in u32: 1 plus the number of larger logits.
    pub token_ranks: Option<Tensor>,
    /// `[.., k]`: the largest logit first, and the lower id first among equals.
    pub top_logprobs: Option<Tensor>,
    /// `[.., k]`, in u32.
    pub top_ids: Option<Tensor>,
}

impl LogProbs {
    /// Computes the log-sum-exp and the entropy, at temperature 1.
    pub fn new() -> Self {
        Self::default()
    }

    /// One temperature for all rows. 0 means greedy, and counts as 1. Any other is at least
    /// 1.2e-38 (2.3e-308 for f64).
    pub fn temperature(mut self, temperature: f64) -> Self {
        (self.temperature, self.temperatures) = (temperature, None);
        self
    }

    /// A temperature for each row, `[..]`. One that is out of range is an error on the CPU, and
    /// makes its row NaN on a GPU.
    pub fn temperatures(mut self, temperatures: &Tensor) -> Self {
        (self.temperature, self.temperatures) =
            (0., Some(Argument::new("temperatures", temperatures)));
        self
    }

    /// Maps each logit `v` to `cap · tanh(v / cap)`, leaving ±inf as they are.
    pub fn softcap(mut self, cap: f64) -> Self {
        self.softcap = Some(cap);
        self
    }

    /// The tokens to report on: u32 or i64, `[..]` or `[.., n]`. An id out of range is an error
    /// on the CPU, and has a NaN log-probability and rank 0 on a GPU.
    pub fn tokens(mut self, ids: &Tensor) -> Self {
        self.tokens = Some(Argument::new("tokens", ids));
        self
    }

    /// Reports the `k` largest logits too: at most 1024, and at most the number of classes.
    pub fn top_k(mut self, k: usize) -> Self {
        self.top_k = Some(k);
        self
    }

    /// Computes everything that was asked for.
    pub fn compute(&self, logits: &Tensor) -> Result<LogProbsOutput> {
        let logits = Argument::new("the logits", logits);
        logits.wait_for_writers();
        let constants = self.tokens.iter().chain(&self.temperatures);
        with_call!(OP, &logits, constants, |call| self
            .run(call, call.view(&logits)?))
    }

    /// One over a temperature is a scale, and has its limit.
    fn least_temperature(&self, logits: DType) -> f64 {
        Scaling::new(acc_dtype(logits), 1., self.softcap, false).unit / largest_scale(logits)
    }

    fn check(&self, dtype: DType, rows: &[usize], classes: usize) -> Result<()> {
        ensure!(
            OP,
            classes <= u32::MAX as usize,
            "ids and ranks are u32, so there must be fewer than 2^32 classes, got {classes}"
        );
        check::positive(OP, "softcap", self.softcap)?;
        let least = self.least_temperature(dtype);
        if !is_temperature(self.temperature, least) {
            return Err(error(OP, bad_temperature(self.temperature, least)));
        }
        if let Some(temperatures) = &self.temperatures {
            check::constant(OP, "temperatures", temperatures)?;
            check::shape(OP, "temperatures", temperatures.dims(), rows)?;
        }
        if let Some(tokens) = &self.tokens {
            check::dtype(OP, "tokens", tokens.dtype(), &[DType::U32, DType::I64])?;
            element_count(OP, tokens.dims())?;
            ensure!(
                OP,
                matches!(tokens.dims().strip_prefix(rows), Some([] | [_])),
                "tokens must have shape {rows:?}, or that and one more dim, got {:?}",
                tokens.dims()
            );
        }
        let k = self.top_k.unwrap_or(0);
        ensure!(
            OP,
            k <= MAX_TOP_K.min(classes),
            "top_k must be at most {MAX_TOP_K} and at most the {classes} classes, got {k}"
        );
        Ok(())
    }

    fn run<B: Backend>(&self, call: Call<B>, logits: View<B>) -> Result<LogProbsOutput> {
        check::input(OP, "the logits", logits)?;
        let (classes, rows) = check::classes_last(OP, logits.dims())?;
        self.check(logits.dtype(), rows, classes)?;
        let tokens = call.maybe_view(&self.tokens)?;
        let temperatures = call.maybe_view(&self.temperatures)?;
        let token_dims = tokens.map_or(&[][..], |ids| ids.dims());
        let per_row = token_dims.get(rows.len()).copied();
        if let Some(tokens) = tokens {
            check::ids(
                (OP, "token"),
                tokens,
                per_row.unwrap_or(1),
                classes,
                &[],
                false,
            )?;
        }
        if let Some(temperatures) = temperatures {
            check_temperatures(temperatures, self.least_temperature(logits.dtype()))?;
        }

        let (float, top_k) = (acc_dtype(logits.dtype()), self.top_k.unwrap_or(0));
        let top_dims = [rows, &[top_k]].concat();
        let mut log_sum_exp = call.allocate(float, rows)?;
        let mut entropy = call.allocate(float, rows)?;
        let mut token_logprobs = call.allocate_if(tokens.is_some(), float, token_dims)?;
        let mut token_ranks = call.allocate_if(tokens.is_some(), DType::U32, token_dims)?;
        let mut top_logprobs = call.allocate_if(self.top_k.is_some(), float, &top_dims)?;
        let mut top_ids = call.allocate_if(self.top_k.is_some(), DType::U32, &top_dims)?;

        let lists = tokens
            .map(|ids| per_row.map_or_else(|| (ids.layout.clone(), 0), |_| ids.list_starts()));
        let token_step = lists.as_ref().map_or(0, |(_, step)| *step);
        let first_tokens = tokens.zip(lists.as_ref());
        let scaling = Scaling::new(float, 1., self.softcap, false);
        let [before, unit] = temperature_factors(float, self.temperature);
        call.job(logits.dims(), &[rows.len()])
            .each(X, logits)
            .per_row(
                slot::TOKENS,
                first_tokens.map(|(ids, (at, _))| View::new(ids.storage, at)),
            )
            .step(slot::TOKENS, token_step)
            .per_row(slot::TEMPERATURES, temperatures)
            .results(slot::LOG_SUM_EXP, &mut log_sum_exp, 0)
            .results(slot::ENTROPY, &mut entropy, 0)
            .results(slot::TOKEN_LOGPROBS, token_logprobs.as_mut(), 0)
            .results(slot::TOKEN_RANKS, token_ranks.as_mut(), 0)
            .results(slot::TOP_LOGPROBS, top_logprobs.as_mut(), 0)
            .results(slot::TOP_IDS, top_ids.as_mut(), 0)
            .run(&Options {
                scaling,
                before,
                unit: unit * scaling.unit,
                tokens: tokens.map_or(0, |_| per_row.unwrap_or(1)),
                top_k: top_k as u32,
                ..Options::default()
            })?;

        Ok(LogProbsOutput {
            log_sum_exp: tensor(log_sum_exp, rows),
            entropy: tensor(entropy, rows),
            token_logprobs: token_logprobs.map(|values| tensor(values, token_dims)),
            token_ranks: token_ranks.map(|values| tensor(values, token_dims)),
            top_logprobs: top_logprobs.map(|values| tensor(values, &*top_dims)),
            top_ids: top_ids.map(|values| tensor(values, &*top_dims)),
        })
    }
}

fn is_temperature(value: f64, least: f64) -> bool {
    value == 0. || value >= least
}

fn bad_temperature(got: f64, least: f64) -> String {
    match got > 0. {
        true => {
            format!("temperature must be 0 or at least {least:.1e} for these logits, got {got:e}")
        }
        false => format!("temperature must be 0 or positive, got {got}"),
    }
}

fn check_temperatures<B: Backend>(temperatures: View<B>, least: f64) -> Result<()> {
    let bad = |temperature: f64| !is_temperature(temperature, least);
    let found = match temperatures.storage.on_host() {
        Some(CpuStorage::F16(values)) => check::find(values, temperatures.layout, bad),
        Some(CpuStorage::BF16(values)) => check::find(values, temperatures.layout, bad),
        Some(CpuStorage::F32(values)) => check::find(values, temperatures.layout, bad),
        Some(CpuStorage::F64(values)) => check::find(values, temperatures.layout, bad),
        _ => None,
    };
    found.map_or(Ok(()), |(row, got)| {
        let cause = format!("{} in row {row}", bad_temperature(got, least));
        Err(error(OP, cause))
    })
}
