//! Drawing the next token.

pub mod generation;
mod per_row;
mod run;

use candle_core::{CustomOp2, DType, Result, Shape, Tensor};

use super::dispatch::{forward_to, with_call};
use crate::backend::{Backend, Call, tensor};
use crate::job::View;
use crate::locks::Argument;
use per_row::{PerRow, Value};
use run::Outputs;

const OP: &str = "sampler";

/// Draws one token for each row of logits `[.., classes]`, on their device and with no sort.
///
/// As a custom op it takes the logits and f32 `uniforms` `[..]`, from 0 to 1, and gives u32 `[..]`.
/// The token is the first, in order of id, at which the cumulative probability exceeds the uniform.
/// The steps run in the order of the setters below. Each number may also be a `&Tensor` `[..]`, with
/// a value for each row. Lists of ids are u32 or i64 `[.., n]`, in which an id outside `0..classes`
/// is padding. Nothing here has a gradient.
///
/// A row with no token left, with NaN or +inf at a kept token, or with a value of its own out of
/// range gives the token `u32::MAX` and NaN floats. The other rows are as they would be alone.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_fused::Sampler;
///
/// let logits = Tensor::new(&[[1f32, 3., 2.], [1., 3., 2.]], &Device::Cpu)?;
/// let uniforms = Tensor::new(&[0.9f32, 0.9], &Device::Cpu)?;
/// let temperatures = Tensor::new(&[0f32, 1.], &Device::Cpu)?;
/// let tokens = logits.apply_op2(&uniforms, Sampler::new().temperature(&temperatures).top_p(0.9))?;
/// assert_eq!(tokens.to_vec1::<u32>()?, [1, 2]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Sampler {
    allowed: Option<Argument>,
    bias_ids: Option<Argument>,
    bias_values: Option<Argument>,
    prompt: Option<Argument>,
    generated: Option<Argument>,
    repetition_penalty: Value,
    frequency_penalty: Value,
    presence_penalty: Value,
    temperature: Value,
    top_k: Value,
    top_p: Value,
    min_p: Value,
}

/// What [`Sampler::compute`] gives.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sample {
    /// u32 `[..]`.
    pub tokens: Tensor,
    /// f32 `[..]`: each token's log-probability under the final distribution.
    pub logprobs: Tensor,
}

impl Sampler {
    /// Draws from the softmax of the logits.
    pub fn new() -> Self {
        Self::default()
    }

    /// A grammar's bitmask, u32 or i32 `[.., words]`: token `t` is kept if bit `t % 32` of word
    /// `t / 32` is 1. Tokens past the last word are dropped.
    pub fn allowed(mut self, bitmask: &Tensor) -> Self {
        self.allowed = Some(Argument::new("allowed", bitmask));
        self
    }

    /// Adds each of the `values` `[.., n]` to its token's logit; −inf drops the token. If an id is
    /// there twice, only one of its values applies.
    pub fn logit_bias(mut self, ids: &Tensor, values: &Tensor) -> Self {
        self.bias_ids = Some(Argument::new("the ids of logit_bias", ids));
        self.bias_values = Some(Argument::new("the values of logit_bias", values));
        self
    }

    /// The prompt's tokens, for the repetition penalty.
    pub fn prompt(mut self, ids: &Tensor) -> Self {
        self.prompt = Some(Argument::new("prompt", ids));
        self
    }

    /// The tokens generated so far, for all three penalties.
    pub fn generated(mut self, ids: &Tensor) -> Self {
        self.generated = Some(Argument::new("generated", ids));
        self
    }

    /// Divides a positive logit by `r > 0`, and multiplies any other, once for each token that is in
    /// the prompt or was generated. 1 is off.
    pub fn repetition_penalty(mut self, r: impl PerRow<f64>) -> Self {
        self.repetition_penalty = r.value("repetition_penalty");
        self
    }

    /// Subtracts `f` from a logit for each time that its token was generated.
    pub fn frequency_penalty(mut self, f: impl PerRow<f64>) -> Self {
        self.frequency_penalty = f.value("frequency_penalty");
        self
    }

    /// Subtracts `p` from the logit of each token that was generated.
    pub fn presence_penalty(mut self, p: impl PerRow<f64>) -> Self {
        self.presence_penalty = p.value("presence_penalty");
        self
    }

    /// Divides the logits by `t`. 0 is greedy: it takes the largest, and the lowest id among equals.
    pub fn temperature(mut self, t: impl PerRow<f64>) -> Self {
        self.temperature = t.value("temperature");
        self
    }

    /// Keeps each token whose logit is at least the k-th largest. 0 is off, and a tensor is u32.
    pub fn top_k(mut self, k: impl PerRow<usize>) -> Self {
        self.top_k = k.value("top_k");
        self
    }

    /// Of what is left, keeps a token if those with larger logits have a probability of less than `p`
    /// together, for `0 < p ≤ 1`.
    pub fn top_p(mut self, p: impl PerRow<f64>) -> Self {
        self.top_p = p.value("top_p");
        self
    }

    /// Keeps a token with at least `m` times the largest probability, for `0 ≤ m ≤ 1`.
    pub fn min_p(mut self, m: impl PerRow<f64>) -> Self {
        self.min_p = m.value("min_p");
        self
    }

    /// The tokens, with their log-probabilities.
    pub fn compute(&self, logits: &Tensor, uniforms: &Tensor) -> Result<Sample> {
        let (logits, uniforms) = (
            Argument::new("the logits", logits),
            Argument::new("uniforms", uniforms),
        );
        logits.wait_for_writers();
        with_call!(OP, &logits, self.constants().chain([&uniforms]), |call| {
            let (logits, uniforms) = (call.view(&logits)?, call.view(&uniforms)?);
            let rows = self.check(logits, Some(uniforms))?;
            let (mut tokens, mut logprobs) = (
                call.allocate(DType::U32, rows)?,
                call.allocate(DType::F32, rows)?,
            );
            self.run(
                call,
                logits,
                Outputs::Tokens(uniforms, &mut tokens, Some(&mut logprobs)),
            )?;
            Ok(Sample {
                tokens: tensor(tokens, rows),
                logprobs: tensor(logprobs, rows),
            })
        })
    }

    /// The distribution that a token would be drawn from, as f32 `[.., classes]`.
    pub fn probabilities(&self, logits: &Tensor) -> Result<Tensor> {
        let logits = Argument::new("the logits", logits);
        logits.wait_for_writers();
        with_call!(OP, &logits, self.constants(), |call| {
            let logits = call.view(&logits)?;
            self.check(logits, None)?;
            let mut out = call.allocate(DType::F32, logits.dims())?;
            self.run(call, logits, Outputs::Probabilities(&mut out))?;
            Ok(tensor(out, logits.dims()))
        })
    }

    fn constants(&self) -> impl Iterator<Item = &Argument> + Clone {
        let lists = [
            &self.allowed,
            &self.bias_ids,
            &self.bias_values,
            &self.prompt,
            &self.generated,
        ];
        let values = self
            .floats()
            .map(|(value, _)| value)
            .into_iter()
            .chain([&self.top_k]);
        lists
            .into_iter()
            .flatten()
            .chain(values.filter_map(Value::tensor))
    }

    fn forward<B: Backend>(
        &self,
        call: Call<B>,
        logits: View<B>,
        uniforms: View<B>,
    ) -> Result<(B, Shape)> {
        let uniforms = call.argument("uniforms", uniforms.storage, uniforms.layout)?;
        let rows = self.check(logits, Some(uniforms))?;
        let mut tokens = call.allocate(DType::U32, rows)?;
        self.run(call, logits, Outputs::Tokens(uniforms, &mut tokens, None))?;
        Ok((tokens, rows.into()))
    }
}

impl CustomOp2 for Sampler {
    fn name(&self) -> &'static str {
        OP
    }

    forward_to!(forward(logits, logits_layout, uniforms, uniforms_layout));
}
