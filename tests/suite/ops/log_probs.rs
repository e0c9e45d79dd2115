use anyhow::Result;
use candle_core::DType;
use candle_fused::LogProbs;

use crate::harness::{Array, Call, Case, Draw, Input, Stage, Want, wide};
use crate::reference::log_probs as reference;

#[derive(Clone, Debug, Default)]
pub struct LogProbsCase {
    pub logits: Input,
    pub temperature: Option<f64>,
    /// Set after `temperature`, which it replaces.
    pub temperatures: Option<Input>,
    pub softcap: Option<f64>,
    pub tokens: Option<Input>,
    pub top_k: Option<usize>,
}

impl LogProbsCase {
    /// The top `k`, and two chosen tokens a row.
    pub fn new(draw: &mut Draw, logits: Input, k: usize) -> Self {
        let (rows, classes) = (logits.dims()[0], logits.dims()[1]);
        Self {
            logits,
            tokens: Some(Input::new(draw.whole(&[rows, 2], classes - 1), DType::U32)),
            top_k: Some(k.min(classes)),
            ..Self::default()
        }
    }

    pub fn rows_and_classes(&self) -> (&[usize], usize) {
        let (&classes, rows) = self.logits.dims().split_last().expect("a dim of classes");
        (rows, classes)
    }

    pub fn with_every_option(draw: &mut Draw, rows: usize, classes: usize, dtype: DType) -> Self {
        let logits = draw.normal_input(&[rows, classes], 3.0, dtype);
        Self {
            temperatures: Some(Input::new(draw.uniform(&[rows], 0.5, 2.0), DType::F32)),
            softcap: Some(30.0),
            ..Self::new(draw, logits, 20)
        }
    }

    pub fn random(draw: &mut Draw) -> Self {
        let rank = draw.one_of(&[1, 2, 2, 3]);
        let (dims, dtype, tame) = (draw.shape(rank, rank - 1), draw.float(), draw.chance(0.65));
        let (rows, classes, often) = (
            &dims[..rank - 1],
            dims[rank - 1],
            if tame { 0.5 } else { 0.0 },
        );
        let logits = draw.logits(&dims, &[rank - 1], tame);
        let logits = draw.input(logits, dtype);
        let tokens = (classes > 0 && draw.chance(0.75)).then(|| draw_tokens(draw, rows, classes));
        Self {
            logits,
            temperature: draw.maybe(often, |draw| draw.one_of(&[0.0, 0.4, 0.7, 1.0, 3.0])),
            temperatures: draw.maybe(often, |draw| {
                let mut temperatures = draw.uniform(rows, 0.4, 2.0);
                draw.sprinkle(&mut temperatures, 0.2, 0.0);
                draw.constant(temperatures)
            }),
            softcap: draw.maybe(often, |draw| draw.one_of(&[8.0, 30.0])),
            tokens,
            top_k: draw.maybe(0.8, |draw| {
                let any = draw.between(0, 1024);
                draw.one_of(&[1, 5, 20, any / 8, any, 1024]).min(classes)
            }),
        }
    }
}

fn draw_tokens(draw: &mut Draw, rows: &[usize], classes: usize) -> Input {
    let each = draw.maybe(0.6, |draw| draw.one_of(&[0, 1, 2, 3, 9, 40]));
    let mut ids = draw.whole(&[rows, each.as_slice()].concat(), classes - 1);
    let dtype = draw.one_of(&[DType::U32, DType::I64]);
    if draw.chance(0.15) {
        let bad = match dtype {
            DType::U32 => draw.one_of(&[classes as f64, u32::MAX.into()]),
            _ => draw.one_of(&[classes as f64, -1.0, -100.0, 2f64.powi(40)]),
        };
        draw.sprinkle_on_a_gpu(&mut ids, 0.3, bad);
    }
    draw.input(ids, dtype)
}

impl Case for LogProbsCase {
    fn prepare(&self, stage: &mut Stage) -> Result<Call> {
        let mut op = LogProbs::new();
        op = self.temperature.into_iter().fold(op, LogProbs::temperature);
        op = self.softcap.into_iter().fold(op, LogProbs::softcap);
        op = self.top_k.into_iter().fold(op, LogProbs::top_k);
        op = stage.set(op, LogProbs::temperatures, &self.temperatures)?;
        op = stage.set(op, LogProbs::tokens, &self.tokens)?;
        let logits = stage.place(&self.logits)?;
        Ok(Box::new(move || {
            let out = op.compute(&logits)?;
            let optional = [
                out.token_logprobs,
                out.token_ranks,
                out.top_logprobs,
                out.top_ids,
            ];
            Ok([out.log_sum_exp, out.entropy]
                .into_iter()
                .chain(optional.into_iter().flatten())
                .collect())
        }))
    }

    fn wants(&self) -> Vec<Want> {
        let (rows, dtype, cap) = (
            self.rows_and_classes().0,
            wide(self.logits.dtype),
            self.softcap,
        );
        let logarithm =
            |dims: &[usize], values| Want::logarithm(Array::new(dims, values), dtype, cap);
        let whole = |dims: &[usize], values| Want::exactly(Array::new(dims, values), DType::U32);
        let out = reference::log_probs(self);
        let mut wants = vec![
            logarithm(rows, out.log_sum_exp).named("log_sum_exp"),
            Want::entropy(Array::new(rows, out.entropy), dtype, cap).named("entropy"),
        ];
        if let Some(ids) = &self.tokens {
            wants.push(logarithm(ids.dims(), out.token_logprobs).named("token_logprobs"));
            wants.push(whole(ids.dims(), out.token_ranks).named("token_ranks"));
        }
        if let Some(k) = self.top_k {
            wants.push(logarithm(&[rows, &[k]].concat(), out.top_logprobs).named("top_logprobs"));
            wants.push(whole(&[rows, &[k]].concat(), out.top_ids).named("top_ids"));
        }
        wants
    }
}
