//! The softmax's cases: their masks, their calls and their checks.

use crate::case::{Case, Op};
use crate::check::{Probe, fetch, norm};
use crate::inputs::Inputs;
use crate::options::{Opt::*, SCALE};
use crate::work::Call;
use anyhow::Result;
use candle_core::{CustomOp1, CustomOp2, DType, Device, Tensor};
use candle_fused::Softmax;
use candle_nn::ops;
use rayon::prelude::*;

const CAP: f64 = 50.0;

/// Batch, head, query and key.
type Place = [usize; 4];

fn slope(case: &Case, head: usize) -> f64 {
    f64::exp2(-8.0 * (head + 1) as f64 / case.shape[1] as f64)
}

fn sink(head: usize) -> f64 {
    (head % 4) as f64
}

impl Case {
    pub fn output_dtype(&self) -> DType {
        match (self.options.has(ToF32), self.options.has(ToBf16)) {
            (true, _) => DType::F32,
            (_, true) => DType::BF16,
            _ => self.dtype,
        }
    }

    /// The keys up to a query's own position that the options leave it, if they limit them.
    fn window(&self) -> Option<usize> {
        match self.options.has(Window) {
            true => Some(self.width().div_ceil(4)),
            false => self.options.has(Causal).then(|| self.width()),
        }
    }

    fn position(&self, query: usize) -> usize {
        query + self.shape[3] - self.shape[2]
    }

    fn is_unpadded(&self, [batch, _, _, key]: Place) -> bool {
        key < self.width() - batch * self.width() / (2 * self.shape[0])
    }

    fn flags_shape(&self) -> Option<Place> {
        let scattered = self.options.any(&[Flags, TransposedFlags]);
        let size = |dim: usize, option| {
            if scattered || self.options.has(option) {
                self.shape[dim]
            } else {
                1
            }
        };
        let is_set = scattered || self.options.any(&[Padding, QueryFlags]);
        is_set.then(|| [self.shape[0], 1, size(2, QueryFlags), size(3, Padding)])
    }

    fn flag(&self, place @ [batch, _, query, key]: Place) -> bool {
        match self.options.any(&[Flags, TransposedFlags]) {
            true => (batch * 31 + query * 17 + key * key) % 101 >= 20,
            false if self.options.has(Padding) => self.is_unpadded(place),
            false => query % 5 != 1,
        }
    }

    fn mask_shape(&self) -> Option<(Place, DType)> {
        let &[batch, heads, queries, keys] = &self.shape[..] else {
            return None;
        };
        self.options.iter().find_map(|option| match option {
            PaddingMask => Some(([batch, 1, 1, keys], self.dtype)),
            Mask => Some(([batch, 1, queries, keys], self.dtype)),
            F32Mask => Some(([batch, 1, queries, keys], DType::F32)),
            Bias => Some(([1, heads, queries, keys], self.dtype)),
            _ => None,
        })
    }

    /// Every dtype holds these exactly.
    fn mask(&self, place @ [_, head, query, key]: Place) -> f32 {
        match self.mask_shape() {
            _ if self.options.has(Bias) => ((head * 7 + query * 3 + key) % 16) as f32 / 4.0 - 2.0,
            Some(([_, _, queries, _], _)) if queries > 1 && key > self.position(query) => {
                f32::NEG_INFINITY
            }
            _ => f32::from(self.is_unpadded(place)).ln(),
        }
    }

    /// The elements that a window leaves to be read, and the bytes of the masks.
    pub fn softmax_reads(&self) -> (usize, usize) {
        let kept = self.window().map_or(self.elements(), |window| {
            let keys = (0..self.shape[2]).map(|query| window.min(self.position(query) + 1));
            self.shape[0] * self.shape[1] * keys.sum::<usize>()
        });
        let bytes = |(shape, dtype): (Place, DType)| {
            shape.iter().product::<usize>() * dtype.size_in_bytes()
        };
        let flags = self.flags_shape().map(|shape| (shape, DType::U8));
        (
            kept,
            flags.into_iter().chain(self.mask_shape()).map(bytes).sum(),
        )
    }

    /// A score, and its derivative by the input.
    fn score(&self, place @ [_, head, query, key]: Place, x: f32) -> (f64, f64) {
        let scale = if self.options.is_attention() {
            SCALE
        } else {
            1.0
        };
        let (mut z, mut derivative) = (f64::from(x) * scale, scale);
        if self.options.has(Cap) {
            let tanh = (z / CAP).tanh();
            (z, derivative) = (CAP * tanh, scale * (1.0 - tanh * tanh));
        }
        if self.options.has(Slopes) {
            z -= slope(self, head) * self.position(query).abs_diff(key) as f64;
        }
        z += self.mask_shape().map_or(0.0, |_| self.mask(place).into());
        let is_outside =
            |window| key > self.position(query) || key + window <= self.position(query);
        let dropped = self.window().is_some_and(is_outside)
            || self.flags_shape().is_some() && !self.flag(place);
        (if dropped { f64::NEG_INFINITY } else { z }, derivative)
    }
}

fn tabulate(
    shape: Place,
    dtype: DType,
    device: &Device,
    value: impl Fn(Place) -> f32 + Sync,
) -> Result<Tensor> {
    let [_, heads, queries, keys] = shape;
    let place = |i: usize| {
        [
            i / keys / queries / heads,
            i / keys / queries % heads,
            i / keys % queries,
            i % keys,
        ]
    };
    let values: Vec<_> = (0..shape.iter().product())
        .into_par_iter()
        .map(|i| value(place(i)))
        .collect();
    Ok(Tensor::from_vec(values, &shape, device)?.to_dtype(dtype)?)
}

fn additive_mask(case: &Case, device: &Device) -> Result<Option<Tensor>> {
    let tensor = |(shape, dtype)| tabulate(shape, dtype, device, |place| case.mask(place));
    case.mask_shape().map(tensor).transpose()
}

/// All but `keep_where`.
fn op(case: &Case, device: &Device) -> Result<Softmax> {
    let by_head = |value: &dyn Fn(usize) -> f64| {
        Tensor::from_iter((0..case.shape[1]).map(|head| value(head) as f32), device)
    };
    let mut op = Softmax::new()
        .dim(case.dims[0])
        .output_dtype(case.output_dtype());
    for option in case.options.iter() {
        op = match option {
            Causal => op.causal(),
            Window => op.window(case.width().div_ceil(4) - 1, 0),
            Slopes => op.alibi(&by_head(&|head| slope(case, head))?),
            Sinks => op.sinks(&by_head(&sink)?),
            Log => op.log(),
            Cap => op.softcap(CAP),
            _ => op,
        };
    }
    Ok(if case.options.is_attention() {
        op.scale(SCALE)
    } else {
        op
    })
}

pub fn ours<'a>(case: &'a Case, inputs: &'a Inputs) -> Result<Call<'a>> {
    let device = inputs.views[0].device();
    if case.dims.len() > 1 {
        return Ok(Box::new(|i| {
            Ok(vec![candle_fused::softmax_all(&inputs.view(i)?)?])
        }));
    }
    let (op, mask) = (op(case, device)?, additive_mask(case, device)?);
    let flags = |shape| tabulate(shape, DType::U8, device, |place| case.flag(place).into());
    let mut flags = case.flags_shape().map(flags).transpose()?;
    if let Some(flags) = flags.as_mut().filter(|_| case.options.has(TransposedFlags)) {
        *flags = flags.t()?.contiguous()?.t()?;
    }
    let op = move || -> Result<_> {
        let Some(flags) = &flags else {
            return Ok(op.clone());
        };
        let (batch, _, queries, _) = flags.dims4()?;
        let flags = inputs.laid_out(&flags.broadcast_as((batch, 1, queries, case.width()))?)?;
        Ok(op.clone().keep_where(&flags))
    };
    let forward = |op, xs: &Tensor, mask: &Option<Tensor>| match mask {
        Some(mask) => xs.apply_op2(mask, op),
        None => xs.apply_op1(op),
    };
    if case.op == Op::Softmax {
        return Ok(Box::new(move |i| {
            Ok(vec![forward(op()?, &inputs.view(i)?, &mask)?])
        }));
    }
    let results = inputs.views.iter().map(|xs| Ok(forward(op()?, xs, &mask)?));
    let results = results.collect::<Result<Vec<_>>>()?;
    Ok(Box::new(move |i| {
        let (xs, result, grad_out) = (inputs.view(i)?, &results[i], &inputs.seconds[i]);
        Ok(Vec::from_iter(match &mask {
            Some(mask) => CustomOp2::bwd(&op()?, &xs, mask, result, grad_out)?.0,
            None => CustomOp1::bwd(&op()?, &xs, result, grad_out)?,
        }))
    }))
}

/// With one additive mask for all that an option drops.
pub fn candles<'a>(case: &'a Case, inputs: &'a Inputs) -> Result<Option<Call<'a>>> {
    let (Inputs { views, seconds, .. }, dim) = (inputs, case.dims[0]);
    let softmax = move |xs: &Tensor| match dim + 1 == xs.rank() {
        true => ops::softmax_last_dim(xs),
        false => ops::softmax(xs, dim),
    };
    let is_usual = |option| [Causal, Window, Flags, PaddingMask, Mask, Cap].contains(&option);
    let is_masked = case.options.is_attention() && case.options.iter().all(is_usual);
    Ok(Some(match (case.op, case.options.iter().count()) {
        (Op::Softmax, 0) if case.dims.len() == 1 => {
            Box::new(move |i| Ok(vec![softmax(&views[i])?]))
        }
        (Op::Softmax, _) if is_masked => {
            let batch = if case.flags_shape().is_some() || case.mask_shape().is_some() {
                case.shape[0]
            } else {
                1
            };
            let queries = if case.options.iter().eq([PaddingMask]) {
                1
            } else {
                case.shape[2]
            };
            let at_zero = |place| case.score(place, 0.0).0 as f32;
            let mask = tabulate(
                [batch, 1, queries, case.width()],
                case.dtype,
                views[0].device(),
                at_zero,
            )?;
            Box::new(move |i| {
                let scores = match case.options.has(Cap) {
                    true => ((&views[i] * (SCALE / CAP))?.tanh()? * CAP)?,
                    false => (&views[i] * SCALE)?,
                };
                Ok(vec![softmax(&scores.broadcast_add(&mask)?)?])
            })
        }
        (Op::Backward, 0) => {
            let results = views.iter().map(softmax).collect::<Result<Vec<_>, _>>()?;
            Box::new(move |i| {
                let dot = (&results[i] * &seconds[i])?.sum_keepdim(dim)?;
                Ok(vec![(seconds[i].broadcast_sub(&dot)? * &results[i])?])
            })
        }
        _ => return Ok(None),
    }))
}

pub fn probe(case: &Case, inputs: &Inputs, xs: &[f32], row: usize) -> Result<Probe> {
    let [batch, head, query] = match case.shape[..] {
        [_, heads, queries, _] => [row / queries / heads, row / queries % heads, row % queries],
        _ => [0; 3],
    };
    let score = |(key, &x): (usize, &f32)| case.score([batch, head, query, key], x);
    let (scores, derivatives): (Vec<_>, Vec<_>) = xs.par_iter().enumerate().map(score).unzip();
    let logs = crate::check::log_softmax(scores, case.options.has(Sinks).then(|| sink(head)));
    let (is_log, probs) = (
        case.options.has(Log),
        logs.par_iter().map(|log| log.exp()).collect::<Vec<_>>(),
    );
    if case.op == Op::Softmax {
        return Ok(Probe::row(
            0,
            &case.dims,
            row,
            if is_log { logs } else { probs },
            0.0,
        ));
    }
    let upstream = fetch(&inputs.seconds[0], &case.dims, row)?;
    let weight = |key: usize| {
        if is_log {
            f64::from(logs[key].is_finite())
        } else {
            probs[key]
        }
    };
    let term = |key: usize| weight(key) * f64::from(upstream[key]);
    let keys = || (0..xs.len()).into_par_iter();
    let sum: f64 = keys().map(term).sum();
    let expected = keys().map(|key| (term(key) - probs[key] * sum) * derivatives[key]);
    let slack = norm(keys().map(|key| term(key) * derivatives[key]));
    Ok(Probe::row(0, &case.dims, row, expected.collect(), slack))
}
