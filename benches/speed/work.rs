//! The calls that are timed: this crate's, and the same work from Candle's own ops.

use crate::case::{Case, Op, SCALE, SMOOTHING, SOFTCAP, TEMPERATURE, TOP_K};
use crate::inputs::{Inputs, additive_mask, class_weights, keep_mask};
use crate::{norm, sample};
use anyhow::{Context, Result};
use candle_core::{CustomOp1, DType, Device, Tensor, Var};
use candle_fused::{CrossEntropy, LinearCrossEntropy, LogProbs, Moments, Softmax};
use candle_nn::{loss, ops};

/// Computes a case's outputs from the input view with the given index.
pub type Call<'a> = Box<dyn Fn(usize) -> Result<Vec<Tensor>> + 'a>;

impl Inputs {
    pub fn targets(&self) -> Result<&Tensor> {
        self.targets.as_ref().context("this case has no targets")
    }
}

pub fn loss_op(case: &Case, device: &Device) -> Result<CrossEntropy> {
    let op = CrossEntropy::new().class_dim(case.dims[0]);
    Ok(match case.op {
        Op::Smoothed => op
            .label_smoothing(SMOOTHING)
            .class_weights(&class_weights(case, device)?),
        _ => op,
    })
}

pub fn ours<'a>(case: &Case, inputs: &'a Inputs) -> Result<Call<'a>> {
    let Inputs { views, seconds, .. } = inputs;
    let device = views[0].device();
    let softmax =
        |op: Softmax| -> Call<'a> { Box::new(move |i| Ok(vec![views[i].apply_op1(op.clone())?])) };
    let attention = Softmax::new().scale(SCALE);
    Ok(match case.op {
        Op::Softmax => softmax(Softmax::new().dim(case.dims[0])),
        Op::Causal => softmax(attention.causal()),
        Op::Windowed => softmax(attention.softcap(SOFTCAP).window(case.window() - 1, 0)),
        Op::Masked => softmax(attention.keep_where(&keep_mask(case)?.to_device(device)?)),
        Op::Padded => {
            let mask = additive_mask(case)?.to_device(device)?;
            Box::new(move |i| Ok(vec![views[i].apply_op2(&mask, attention.clone())?]))
        }
        Op::Backward => {
            let op = Softmax::new().dim(case.dims[0]);
            let results = views.iter().map(|xs| xs.apply_op1(op.clone()));
            let results = results.collect::<Result<Vec<_>, _>>()?;
            Box::new(move |i| {
                let gradient = CustomOp1::bwd(&op, &views[i], &results[i], &seconds[i])?;
                Ok(Vec::from_iter(gradient))
            })
        }
        Op::Loss | Op::Smoothed => {
            let (op, targets) = (loss_op(case, device)?, inputs.targets()?);
            Box::new(move |i| Ok(vec![views[i].apply_op2(targets, op.clone())?]))
        }
        Op::LossGrad => {
            let (op, targets) = (loss_op(case, device)?, inputs.targets()?);
            Box::new(move |i| Ok(<[_; 2]>::from(op.loss_and_grad(&views[i], targets)?).into()))
        }
        Op::Moments => {
            let op = Moments::new(case.dims.clone());
            Box::new(move |i| Ok(<[_; 2]>::from(op.compute(&views[i])?).into()))
        }
        Op::LogProbs(_) => {
            let op = LogProbs::new().temperature(TEMPERATURE).top_k(TOP_K);
            let op = op.tokens(inputs.targets()?);
            Box::new(move |i| {
                let out = op.compute(&views[i])?;
                let always = [out.log_sum_exp, out.entropy].into_iter();
                let chosen = out.token_logprobs.into_iter().chain(out.token_ranks);
                let top = out.top_logprobs.into_iter().chain(out.top_ids);
                Ok(always.chain(chosen).chain(top).collect())
            })
        }
        Op::Linear => {
            let op = LinearCrossEntropy::new(CrossEntropy::new());
            let targets = inputs.targets()?;
            Box::new(move |i| {
                let outputs = op.loss_and_grads(&views[i], &seconds[i], targets)?;
                Ok(<[_; 3]>::from(outputs).into())
            })
        }
        Op::Sample(filter, _) => sample::ours(filter, case, inputs)?,
        Op::Norm(kind) => norm::forward(kind, case, inputs)?,
        Op::NormBackward(kind) => norm::backward(kind, case, inputs)?,
        Op::LinearBackward => through_backward(inputs, |vars, targets| {
            candle_fused::linear_cross_entropy(&vars[0], &vars[1], targets)
        })?,
    })
}

/// What a Candle user writes without this crate, or `None` where there is no usual way.
pub fn candles<'a>(case: &'a Case, inputs: &'a Inputs) -> Result<Option<Call<'a>>> {
    let Inputs { views, seconds, .. } = inputs;
    let (device, dim) = (views[0].device(), case.dims[0]);
    let softmax = move |xs: &Tensor| {
        if dim + 1 == xs.rank() {
            ops::softmax_last_dim(xs)
        } else {
            ops::softmax(xs, dim)
        }
    };
    let is_matrix = case.shape.len() == 2 && dim == 1;
    Ok(Some(match case.op {
        Op::Softmax => Box::new(move |i| Ok(vec![softmax(&views[i])?])),
        Op::Causal | Op::Padded | Op::Windowed | Op::Masked => {
            let mask = additive_mask(case)?.to_device(device)?;
            Box::new(move |i| {
                let scores = match case.op {
                    Op::Windowed => ((&views[i] * (SCALE / SOFTCAP))?.tanh()? * SOFTCAP)?,
                    _ => (&views[i] * SCALE)?,
                };
                Ok(vec![softmax(&scores.broadcast_add(&mask)?)?])
            })
        }
        Op::Backward => {
            let results = views.iter().map(softmax).collect::<Result<Vec<_>, _>>()?;
            Box::new(move |i| {
                let dot = (&results[i] * &seconds[i])?.sum_keepdim(dim)?;
                Ok(vec![(seconds[i].broadcast_sub(&dot)? * &results[i])?])
            })
        }
        Op::Loss if is_matrix => {
            let targets = inputs.targets()?;
            Box::new(move |i| Ok(vec![loss::cross_entropy(&views[i], targets)?]))
        }
        Op::LossGrad if is_matrix => through_backward(inputs, |vars, targets| {
            loss::cross_entropy(&vars[0], targets)
        })?,
        Op::Moments => Box::new(move |i| {
            let mean = views[i].mean_keepdim(&case.dims[..])?;
            let squares = views[i].broadcast_sub(&mean)?.sqr()?;
            Ok(vec![mean, squares.mean_keepdim(&case.dims[..])?])
        }),
        Op::Linear => through_backward(inputs, |vars, targets| {
            let logits = vars[0].matmul(&vars[1].t()?)?;
            loss::cross_entropy(&logits.to_dtype(DType::F32)?, targets)
        })?,
        Op::Sample(filter, _) => return Ok(sample::candles(filter, case, inputs)),
        Op::Norm(kind) => return norm::candles(kind, case, inputs),
        _ => return Ok(None),
    }))
}

/// The three matrix products of a linear layer's forward and backward pass: its floor.
pub fn matrix_products(inputs: &Inputs) -> Call<'_> {
    Box::new(|i| {
        let (hidden, weight) = (&inputs.views[i], &inputs.seconds[i]);
        let logits = hidden.matmul(&weight.t()?)?;
        Ok(vec![logits.matmul(weight)?, logits.t()?.matmul(hidden)?])
    })
}

/// The loss and then its gradient for each float input, from autograd.
fn through_backward(
    inputs: &Inputs,
    loss: fn(&[Var], &Tensor) -> candle_core::Result<Tensor>,
) -> Result<Call<'_>> {
    let targets = inputs.targets()?;
    let variables = inputs.views.iter().enumerate().map(|(i, view)| {
        let floats = [view].into_iter().chain(inputs.seconds.get(i));
        floats.map(Var::from_tensor).collect()
    });
    let variables = variables.collect::<Result<Vec<Vec<_>>, _>>()?;
    Ok(Box::new(move |i| {
        let loss = loss(&variables[i], targets)?;
        let mut gradients = loss.backward()?;
        let mut outputs = vec![loss.detach()];
        outputs.extend(variables[i].iter().filter_map(|var| gradients.remove(var)));
        Ok(outputs)
    }))
}
