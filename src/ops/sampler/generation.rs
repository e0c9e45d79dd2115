//! Stand-ins for their namesakes in `candle_transformers::generation`, which run on [`Sampler`] and
//! bring only the token to the host.
//!
//! A seed gives other tokens than it does there. The filters are [`Sampler`]'s: tied tokens stay
//! together, and top-p after top-k is of the renormalised probabilities.

use candle_core::{Result, Tensor};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::Sampler;
use crate::error::ensure;

const OP: &str = "LogitsProcessor";

/// How to choose a token. A `p` of 0 or less, or of 1 or more, is off, and so is a `k` of 0.
#[derive(Clone, Debug, PartialEq)]
#[allow(
    missing_docs,
    reason = "the fields are named for the setters of `Sampler`"
)]
pub enum Sampling {
    /// The most probable token.
    ArgMax,
    /// From all tokens.
    All { temperature: f64 },
    /// From the `k` most probable.
    TopK { k: usize, temperature: f64 },
    /// From the most probable that add up to `p`.
    TopP { p: f64, temperature: f64 },
    /// Both, in that order.
    TopKThenTopP { k: usize, p: f64, temperature: f64 },
    /// The same as `All`, whose distribution it has.
    GumbelSoftmax { temperature: f64 },
}

/// Draws one token at a time, with a random number generator of its own.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_fused::generation::LogitsProcessor;
///
/// let mut processor = LogitsProcessor::new(42, Some(0.7), Some(0.9));
/// assert_eq!(processor.sample(&Tensor::new(&[0f32, 9., 1.], &Device::Cpu)?)?, 1);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Debug)]
pub struct LogitsProcessor {
    rng: StdRng,
    sampler: Sampler,
}

impl LogitsProcessor {
    /// With no temperature, or one below 1e-7, it takes the most probable token.
    pub fn new(seed: u64, temperature: Option<f64>, top_p: Option<f64>) -> Self {
        let sampling = match (temperature.unwrap_or(0.), top_p.unwrap_or(1.)) {
            (..1e-7, _) => Sampling::ArgMax,
            (temperature, p) => Sampling::TopP { p, temperature },
        };
        Self::from_sampling(seed, sampling)
    }

    /// An option that is out of range is an error when a token is drawn.
    pub fn from_sampling(seed: u64, sampling: Sampling) -> Self {
        let (temperature, k, p) = match sampling {
            Sampling::ArgMax => (0., 0, 1.),
            Sampling::All { temperature } | Sampling::GumbelSoftmax { temperature } => {
                (temperature, 0, 1.)
            }
            Sampling::TopK { k, temperature } => (temperature, k, 1.),
            Sampling::TopP { p, temperature } => (temperature, 0, p),
            Sampling::TopKThenTopP { k, p, temperature } => (temperature, k, p),
        };
        let p = if p <= 0. || p >= 1. { 1. } else { p };
        Self {
            rng: StdRng::seed_from_u64(seed),
            sampler: Sampler::new().temperature(temperature).top_k(k).top_p(p),
        }
    }

    /// Draws from logits `[classes]`, and waits for the token.
    pub fn sample(&mut self, logits: &Tensor) -> Result<u32> {
        let dims = logits.dims();
        ensure!(
            OP,
            dims.len() == 1,
            "the logits must have shape [classes], got {dims:?}"
        );
        let uniform = Tensor::new(self.rng.random::<f32>(), logits.device())?;
        let token = logits
            .apply_op2_no_bwd(&uniform, &self.sampler)?
            .to_scalar()?;
        ensure!(
            OP,
            token != u32::MAX,
            "the logits must have a finite value, and no NaN or +inf"
        );
        Ok(token)
    }
}
