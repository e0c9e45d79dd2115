//! The sampler's checks, and its job.

use candle_core::{DType, Result};

use super::{OP, Sampler, Value};
use crate::backend::{Backend, Call};
use crate::error::{element_count, ensure, error};
use crate::job::{OUT, View, X};
use crate::kernels::sample::{self as slot, Options, SETTINGS, Setting, UNIFORM};
use crate::locks::Argument;
use crate::ops::check;

/// Of the classes, and of a list's entries. It lets a GPU index them in 32 bits.
const MOST: usize = i32::MAX as usize;

pub enum Outputs<'a, B> {
    /// The uniforms, the tokens and any log-probabilities.
    Tokens(View<'a, B>, &'a mut B, Option<&'a mut B>),
    Probabilities(&'a mut B),
}

/// What a float option takes.
#[derive(Clone, Copy)]
pub struct Rule {
    slot: usize,
    name: &'static str,
    off: f64,
    least: f64,
    most: f64,
    in_words: &'static str,
}

impl Rule {
    /// In the range of the accumulator, which a number is moved into rather than rounded to 0 or infinity.
    fn setting(self, number: Option<f64>, logits: DType) -> Setting {
        let narrow = |value: f64| match logits == DType::F64 || value == 0. {
            true => value,
            false => value
                .abs()
                .clamp(f32::from_bits(1).into(), f32::MAX.into())
                .copysign(value),
        };
        let [value, least, most] = [number.unwrap_or(self.off), self.least, self.most].map(narrow);
        Setting { value, least, most }
    }
}

impl Sampler {
    pub(super) fn floats(&self) -> [(&Value, Rule); SETTINGS - 1] {
        let tiny = f64::from_bits(1);
        let finite = (f64::MIN, f64::MAX, "finite");
        let rule = |slot, name, off, (least, most, in_words)| Rule {
            slot,
            name,
            off,
            least,
            most,
            in_words,
        };
        [
            (
                &self.repetition_penalty,
                rule(
                    slot::REPETITION,
                    "repetition_penalty",
                    1.,
                    (tiny, f64::MAX, "finite and positive"),
                ),
            ),
            (
                &self.frequency_penalty,
                rule(slot::FREQUENCY, "frequency_penalty", 0., finite),
            ),
            (
                &self.presence_penalty,
                rule(slot::PRESENCE, "presence_penalty", 0., finite),
            ),
            (
                &self.temperature,
                rule(
                    slot::TEMPERATURE,
                    "temperature",
                    1.,
                    (0., f64::MAX, "finite and not negative"),
                ),
            ),
            (
                &self.top_p,
                rule(
                    slot::TOP_P,
                    "top_p",
                    1.,
                    (tiny, 1., "above 0 and at most 1"),
                ),
            ),
            (
                &self.min_p,
                rule(slot::MIN_P, "min_p", 0., (0., 1., "from 0 to 1")),
            ),
        ]
    }

    /// Gives the dims of the rows.
    pub(super) fn check<'a, B: Backend>(
        &self,
        logits: View<'a, B>,
        uniforms: Option<View<B>>,
    ) -> Result<&'a [usize]> {
        check::input(OP, "the logits", logits)?;
        let (classes, rows) = check::classes_last(OP, logits.dims())?;
        ensure!(
            OP,
            classes <= MOST,
            "there must be fewer than 2^31 classes, got {classes}"
        );
        if let Some(uniforms) = uniforms {
            check::dtype(OP, "uniforms", uniforms.dtype(), &[DType::F32])?;
            check::shape(OP, "uniforms", uniforms.dims(), rows)?;
        }
        for (
            value,
            Rule {
                name,
                least,
                most,
                in_words,
                ..
            },
        ) in self.floats()
        {
            if let Some(number) = value
                .number()
                .filter(|number| !(least..=most).contains(number))
            {
                return Err(error(
                    OP,
                    format!("{name} must be {in_words}, got {number}"),
                ));
            }
            if let Some(tensor) = value.tensor() {
                check::constant(OP, name, tensor)?;
                check::shape(OP, name, tensor.dims(), rows)?;
            }
        }
        let k = self.top_k.number().unwrap_or(0.);
        ensure!(
            OP,
            k >= 0.,
            "top_k must be 0, which is off, or more, got {k}"
        );
        if let Some(tensor) = self.top_k.tensor() {
            check::dtype(OP, "top_k", tensor.dtype(), &[DType::U32])?;
            check::shape(OP, "top_k", tensor.dims(), rows)?;
        }

        check_list(&self.allowed, &[DType::U32, DType::I32], rows)?;
        check_list(&self.bias_values, check::FLOATS, rows)?;
        for ids in [&self.bias_ids, &self.prompt, &self.generated] {
            check_list(ids, &[DType::U32, DType::I64], rows)?;
        }
        if let (Some(ids), Some(values)) = (&self.bias_ids, &self.bias_values) {
            check::constant(OP, values.name, values)?;
            let (ids, values) = (ids.dims(), values.dims());
            ensure!(
                OP,
                ids.last() == values.last(),
                "logit_bias needs a value for each id, got ids {ids:?} and values {values:?}"
            );
        }
        Ok(rows)
    }

    pub(super) fn run<B: Backend>(
        &self,
        call: Call<B>,
        logits: View<B>,
        outputs: Outputs<B>,
    ) -> Result<()> {
        let (dims, last) = (logits.dims(), logits.dims().len() - 1);
        let floats = self.floats();
        // A list is read only if a penalty needs it.
        let [repeats, frequency, presence, ..] = floats.map(|(value, rule)| {
            value.tensor().is_some() || value.number().is_some_and(|it| it != rule.off)
        });
        let mut lists = vec![];
        let mut list = |slot, list, is_needed: bool| {
            let len = |view: &View<B>| view.dims()[view.dims().len() - 1];
            let view = call
                .maybe_view(list)?
                .filter(|view| is_needed && len(view) > 0);
            lists.extend(view.map(|view| (slot, view, view.list_starts())));
            Result::Ok(view.as_ref().map_or(0, len))
        };
        let words = list(slot::ALLOWED, &self.allowed, true)?;
        list(slot::BIAS_VALUES, &self.bias_values, true)?;
        let mut options = Options {
            top_k: self.top_k.number().unwrap_or(0.) as u32,
            candidates: self
                .allowed
                .as_ref()
                .map_or(MOST, |_| words.saturating_mul(32))
                .min(dims[last]) as u32,
            biases: list(slot::BIAS_IDS, &self.bias_ids, true)? as u32,
            prompt: list(slot::PROMPT, &self.prompt, repeats)? as u32,
            generated: list(
                slot::GENERATED,
                &self.generated,
                repeats || frequency || presence,
            )? as u32,
            ..Options::default()
        };
        options.settings[0].most = 1.;

        let mut job = call
            .job(dims, &[last])
            .each(X, logits)
            .per_row(slot::TOP_K, call.maybe_view(self.top_k.tensor())?);
        for (value, rule) in floats {
            options.settings[rule.slot - UNIFORM] = rule.setting(value.number(), logits.dtype());
            job = job.per_row(rule.slot, call.maybe_view(value.tensor())?);
        }
        for (slot, list, (firsts, step)) in &lists {
            job = job
                .per_row(*slot, View::new(list.storage, firsts))
                .step(*slot, *step);
        }
        match outputs {
            Outputs::Tokens(uniforms, tokens, logprobs) => job
                .per_row(UNIFORM, uniforms)
                .results(slot::TOKENS, tokens, 0)
                .results(slot::LOGPROBS, logprobs, 0),
            Outputs::Probabilities(out) => job.output(OUT, out, 0),
        }
        .run(&options)
    }
}

fn check_list(list: &Option<Argument>, dtypes: &[DType], rows: &[usize]) -> Result<()> {
    let Some(list) = list else { return Ok(()) };
    let (name, dims) = (list.name, list.dims());
    check::dtype(OP, name, list.dtype(), dtypes)?;
    element_count(OP, dims)?;
    let fits = |(&len, leading): (&usize, &[usize])| {
        len <= MOST && check::broadcasts(OP, name, leading, rows).is_ok()
    };
    ensure!(
        OP,
        dims.split_last().is_some_and(fits),
        "{name} must have shape [.., n], with leading dims that broadcast to {rows:?} and n below 2^31, got {dims:?}"
    );
    Ok(())
}
