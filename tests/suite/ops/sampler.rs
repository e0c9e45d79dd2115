use anyhow::Result;
use candle_core::DType::{self, F32, I32, I64, U32};
use candle_fused::Sampler;

use crate::harness::{Array, Call, Case, Draw, INF, Input, NAN, Stage, Want};
use crate::reference::sampler as reference;

/// The manual's bound on sums of probabilities.
const MARGIN: f64 = 1e-5;

#[derive(Clone, Debug)]
pub enum PerRow {
    All(f64),
    Each(Input),
}

#[derive(Clone, Debug, Default)]
pub struct SamplerCase {
    pub logits: Input,
    pub uniforms: Input,
    pub allowed: Option<Input>,
    pub bias_ids: Option<Input>,
    pub bias_values: Option<Input>,
    pub prompt: Option<Input>,
    pub generated: Option<Input>,
    pub repetition: Option<PerRow>,
    pub frequency: Option<PerRow>,
    pub presence: Option<PerRow>,
    pub temperature: Option<PerRow>,
    pub top_k: Option<PerRow>,
    pub top_p: Option<PerRow>,
    pub min_p: Option<PerRow>,
}

impl SamplerCase {
    pub fn new(draw: &mut Draw, logits: Input) -> Self {
        let rows = &logits.dims()[..logits.dims().len() - 1];
        let uniforms = Input::new(draw.uniform(rows, 0.0, 1.0), F32);
        Self {
            logits,
            uniforms,
            ..Self::default()
        }
    }

    /// Each row has its own values, and about a third of them are off.
    pub fn with_every_option(draw: &mut Draw, rows: usize, classes: usize, dtype: DType) -> Self {
        let logits = draw.normal_input(&[rows, classes], 3.0, dtype);
        let mut each = |off: f64, low: f64, high: f64, dtype: DType| {
            let mut values = draw
                .uniform(&[rows], low, high)
                .map(|v| if dtype == U32 { v.round() } else { v });
            draw.sprinkle(&mut values, 0.3, off);
            Some(PerRow::Each(Input::new(values, dtype)))
        };
        let options = Self {
            repetition: each(1.0, 0.8, 1.5, F32),
            frequency: each(0.0, -0.5, 1.0, F32),
            presence: each(0.0, -0.5, 1.0, F32),
            temperature: each(1.0, 0.3, 2.0, F32),
            top_k: each(0.0, 1.0, 1.0 + classes as f64 / 4.0, U32),
            top_p: each(1.0, 0.3, 1.0, F32),
            min_p: each(0.0, 0.0, 0.1, F32),
            ..Self::default()
        };
        let mut list = |len: usize, high: usize, dtype| {
            Some(Input::new(draw.whole(&[rows, len], high), dtype))
        };
        Self {
            allowed: list(classes.div_ceil(32), u32::MAX as usize, U32),
            bias_ids: list(5, classes, I64),
            bias_values: list(5, 9, F32),
            prompt: list(classes / 8, classes, U32),
            generated: list(40, classes.min(99), U32),
            uniforms: Self::new(draw, logits.clone()).uniforms,
            logits,
            ..options
        }
    }

    pub fn random(draw: &mut Draw) -> Self {
        let (rank, dtype) = (draw.one_of(&[1, 2, 2, 3]), draw.float());
        let dims = draw.shape(rank, rank - 1);
        let (rows, classes) = (&dims[..rank - 1], dims[rank - 1]);
        let logits = draw.logits(&dims, &[rank - 1], false);
        let mut uniforms = draw.uniform(rows, 0.0, 1.0);
        for end in [0.0, 1.0] {
            draw.sprinkle(&mut uniforms, 0.1, end);
        }
        spoil(draw, &mut uniforms, &[-0.1, 1.5, NAN]);

        let often = draw.one_of(&[0.1, 0.5]);
        let option = |draw: &mut Draw, chance: f64, good: &[f64], bad: &[f64]| {
            draw.maybe(chance, |draw| {
                if draw.chance(0.5) {
                    return PerRow::All(draw.one_of(good));
                }
                let mut values = Array::from_fn(rows, |_| draw.one_of(good));
                spoil(draw, &mut values, bad);
                PerRow::Each(if bad.is_empty() {
                    draw.input(values, U32)
                } else {
                    draw.constant(values)
                })
            })
        };
        let (some_k, bias_len) = (
            draw.between(1, classes + 1) as f64,
            draw.one_of(&[0, 1, 7, 300]),
        );
        let has_bias = draw.chance(often);
        let ids = |draw: &mut Draw, len: usize| draw_ids(draw, rows, len, classes);
        let history = |draw: &mut Draw| {
            let len = draw.one_of(&[0, 1, 30, 700]);
            ids(draw, len)
        };
        Self {
            logits: draw.input(logits, dtype),
            uniforms: draw.input(uniforms, F32),
            allowed: draw.maybe(often, |draw| draw_bitmask(draw, rows, classes)),
            bias_ids: has_bias.then(|| ids(draw, bias_len)),
            bias_values: has_bias.then(|| {
                let dims = [draw.shape_within(rows), vec![bias_len]].concat();
                let mut values = draw.normal(&dims, 4.0);
                draw.sprinkle(&mut values, 0.2, -INF);
                draw.constant(values)
            }),
            prompt: draw.maybe(often + 0.3, history),
            generated: draw.maybe(often + 0.3, history),
            repetition: option(draw, often, &[1.0, 0.5, 1.1, 2.0], &[0.0, -1.0, INF, NAN]),
            frequency: option(draw, often, &[0.0, -0.01, 0.3], &[INF, NAN]),
            presence: option(draw, often, &[0.0, -1.0, 0.7], &[-INF, NAN]),
            temperature: option(
                draw,
                0.7,
                &[0.0, 0.05, 0.7, 0.7, 1.0, 2.5, 100.0],
                &[-1.0, INF, NAN],
            ),
            top_k: option(draw, 0.5, &[0.0, 1.0, 2.0, 50.0, some_k, some_k, 4e9], &[]),
            top_p: option(
                draw,
                0.6,
                &[1.0, 1e-4, 0.3, 0.9, 0.9, 0.999],
                &[0.0, 1.5, NAN],
            ),
            min_p: option(draw, 0.3, &[0.0, 1e-4, 0.05, 0.5, 1.0], &[-0.5, 2.0, NAN]),
        }
    }

    pub fn op(&self, stage: &mut Stage) -> Result<Sampler> {
        let mut op = stage.set(Sampler::new(), Sampler::allowed, &self.allowed)?;
        op = stage.set(op, Sampler::prompt, &self.prompt)?;
        op = stage.set(op, Sampler::generated, &self.generated)?;
        if let (Some(ids), Some(values)) = (&self.bias_ids, &self.bias_values) {
            op = op.logit_bias(&stage.place(ids)?, &stage.place(values)?);
        }
        macro_rules! set {
            ($($setter:ident($field:ident as $number:ty)),+) => {$(
                op = match &self.$field {
                    None => op,
                    Some(PerRow::All(value)) => op.$setter(*value as $number),
                    Some(PerRow::Each(values)) => op.$setter(&stage.place(values)?),
                };
            )+};
        }
        set!(
            repetition_penalty(repetition as f64),
            frequency_penalty(frequency as f64)
        );
        set!(
            presence_penalty(presence as f64),
            temperature(temperature as f64)
        );
        set!(
            top_k(top_k as u64),
            top_p(top_p as f64),
            min_p(min_p as f64)
        );
        Ok(op)
    }
}

fn spoil(draw: &mut Draw, values: &mut Array, bad: &[f64]) {
    if !bad.is_empty() && draw.chance(0.1) {
        let bad = draw.one_of(bad);
        draw.sprinkle(values, 0.3, bad);
    }
}

fn draw_ids(draw: &mut Draw, rows: &[usize], len: usize, classes: usize) -> Input {
    let (dtype, most) = (
        draw.one_of(&[U32, I64]),
        draw.one_of(&[classes.min(20), classes + 2]),
    );
    let dims = [draw.shape_within(rows), vec![len]].concat();
    let mut ids = draw.whole(&dims, most);
    let padding = if dtype == U32 {
        u32::MAX.into()
    } else {
        draw.one_of(&[-1.0, 2f64.powi(32)])
    };
    draw.sprinkle(&mut ids, 0.1, padding);
    draw.input(ids, dtype)
}

fn draw_bitmask(draw: &mut Draw, rows: &[usize], classes: usize) -> Input {
    let (all, dtype) = (classes.div_ceil(32), draw.one_of(&[U32, I32]));
    let dims = [
        draw.shape_within(rows),
        vec![draw.one_of(&[all, all, all + 2, all / 2])],
    ]
    .concat();
    let mut words = draw.whole(&dims, u32::MAX as usize);
    let (share, word) = (draw.one_of(&[0.0, 0.5, 0.95]), draw.one_of(&[0, u32::MAX]));
    draw.sprinkle(&mut words, share, word.into());
    let signed = |word: f64| f64::from(word as u32 as i32);
    draw.input(
        if dtype == I32 {
            words.map(signed)
        } else {
            words
        },
        dtype,
    )
}

/// Values that lie between the ends of a range, give or take these bounds.
fn between(
    dims: &[usize],
    ranges: &[[f64; 2]],
    dtype: DType,
    [relative, absolute]: [f64; 2],
) -> Want {
    let middles = Array::from_fn(dims, |i| (ranges[i][0] + ranges[i][1]) / 2.0);
    let mut want = Want::within(middles, dtype, relative, absolute);
    for (allowed, [a, b]) in want.allowed.iter_mut().zip(ranges) {
        *allowed += (a - b).abs() / 2.0;
    }
    want
}

fn range_of(values: impl Iterator<Item = f64>) -> [f64; 2] {
    values.fold([INF, -INF], |[low, high], value| {
        [low.min(value), high.max(value)]
    })
}

impl Case for SamplerCase {
    fn prepare(&self, stage: &mut Stage) -> Result<Call> {
        let (op, logits, uniforms) = (
            self.op(stage)?,
            stage.place(&self.logits)?,
            stage.place(&self.uniforms)?,
        );
        Ok(Box::new(move || {
            let (tokens, sample) = (
                logits.apply_op2(&uniforms, op.clone())?,
                op.compute(&logits, &uniforms)?,
            );
            Ok(vec![
                op.probabilities(&logits)?,
                tokens,
                sample.tokens,
                sample.logprobs,
            ])
        }))
    }

    /// Each result may be anywhere between those of the filters at either end of their bounds.
    fn wants(&self) -> Vec<Want> {
        let (dims, rows) = (self.logits.dims(), self.uniforms.dims());
        let (mut probabilities, mut tokens, mut logprobs, mut is_dropped) =
            (vec![], vec![], vec![], vec![]);
        for (row, &uniform) in reference::rows(self)
            .iter()
            .zip(&self.uniforms.array.values)
        {
            let ends = row
                .as_ref()
                .map(|row| [-MARGIN, MARGIN].map(|margin| row.log_probabilities(margin)));
            for id in 0..dims[dims.len() - 1] {
                let [fewer, more] = ends
                    .as_ref()
                    .map_or([NAN; 2], |ends| [ends[0][id], ends[1][id]]);
                probabilities.push([fewer.exp(), more.exp()]);
                is_dropped.push(more == -INF);
            }
            let Some(ends) = ends.filter(|_| (0.0..=1.0).contains(&uniform)) else {
                tokens.push([u32::MAX.into(); 2]);
                logprobs.push([NAN; 2]);
                continue;
            };
            let drawn = |logs: &Vec<f64>| {
                [-MARGIN, MARGIN].map(|margin| reference::draw(logs, uniform + margin) as f64)
            };
            let [first, last] = range_of(ends.iter().flat_map(drawn));
            let logs = ends
                .iter()
                .flat_map(|logs| &logs[first as usize..=last as usize]);
            tokens.push([first, last]);
            logprobs.push(range_of(logs.copied().filter(|&log| log > -INF)));
        }
        let tokens = between(rows, &tokens, U32, [0.0; 2]).named("tokens");
        vec![
            between(dims, &probabilities, F32, [1e-5, 1e-9])
                .exact_where(&|i| is_dropped[i])
                .named("probabilities"),
            tokens.clone(),
            tokens,
            between(rows, &logprobs, F32, [1e-5, 1e-5]).named("logprobs"),
        ]
    }
}
