//! The calls that are timed: this crate's, and the same work from Candle's own ops.

use crate::case::{Case, Op};
use crate::inputs::Inputs;
use crate::options::{Opt, TEMPERATURE};
use crate::{loss, norm, sample, softmax};
use anyhow::Result;
use candle_core::{CustomOp1, DType, Tensor, Var};
use candle_fused::{CrossEntropy, LinearCrossEntropy, LogProbs, Moments};
use candle_nn::loss::cross_entropy;

/// Computes a case's outputs from the input view with the given index.
pub type Call<'a> = Box<dyn Fn(usize) -> Result<Vec<Tensor>> + 'a>;

fn linear_op(case: &Case) -> LinearCrossEntropy {
    let mut op = LinearCrossEntropy::new(CrossEntropy::new());
    if let Some(rows) = case.options.value(Opt::ScratchRows) {
        op = op.scratch_bytes(rows * case.width() * size_of::<f32>());
    }
    if case.options.has(Opt::Ignored) {
        op.skip_ignored()
    } else {
        op
    }
}

pub fn ours<'a>(case: &'a Case, inputs: &'a Inputs) -> Result<Call<'a>> {
    let Inputs { views, seconds, .. } = inputs;
    Ok(match case.op {
        Op::Softmax | Op::Backward => softmax::ours(case, inputs)?,
        Op::Loss | Op::LossGrad => loss::ours(case, inputs)?,
        Op::Moments => {
            let op = Moments::new(case.dims.clone());
            Box::new(move |i| Ok(<[_; 2]>::from(op.compute(&inputs.view(i)?)?).into()))
        }
        Op::MomentsBackward => {
            let op = Moments::new(case.dims.clone());
            let ones = views[0].apply_op1(op.clone())?.ones_like()?;
            Box::new(move |i| Ok(Vec::from_iter(op.bwd(&inputs.view(i)?, &ones, &ones)?)))
        }
        Op::LogProbs(_) => {
            let op = LogProbs::new().temperature(TEMPERATURE).top_k(case.top_k());
            let op = op.tokens(inputs.targets()?);
            Box::new(move |i| {
                let out = op.compute(&inputs.view(i)?)?;
                let always = [out.log_sum_exp, out.entropy].into_iter();
                let chosen = out.token_logprobs.into_iter().chain(out.token_ranks);
                let top = out.top_logprobs.into_iter().chain(out.top_ids);
                Ok(always.chain(chosen).chain(top).collect())
            })
        }
        Op::Linear => {
            let op = linear_op(case);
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
        Op::LinearTrain => {
            let op = linear_op(case);
            through_backward(inputs, move |vars, targets| {
                op.forward_train(&vars[0], &vars[1], targets)
            })?
        }
    })
}

/// What a Candle user writes without this crate, or `None` where there is no usual way.
pub fn candles<'a>(case: &'a Case, inputs: &'a Inputs) -> Result<Option<Call<'a>>> {
    let views = &inputs.views;
    let is_matrix = case.shape.len() == 2 && case.dims == [1];
    Ok(Some(match case.op {
        Op::Softmax | Op::Backward => return softmax::candles(case, inputs),
        _ if case.options.iter().any(|option| option != Opt::ScratchRows) => return Ok(None),
        Op::Loss if is_matrix => {
            let targets = inputs.targets()?;
            Box::new(move |i| Ok(vec![cross_entropy(&views[i], targets)?]))
        }
        Op::LossGrad if is_matrix => {
            through_backward(inputs, |vars, targets| cross_entropy(&vars[0], targets))?
        }
        Op::Moments => Box::new(move |i| {
            let mean = views[i].mean_keepdim(&case.dims[..])?;
            let squares = views[i].broadcast_sub(&mean)?.sqr()?;
            Ok(vec![mean, squares.mean_keepdim(&case.dims[..])?])
        }),
        Op::Linear => through_backward(inputs, |vars, targets| {
            let logits = vars[0].matmul(&vars[1].t()?)?;
            cross_entropy(&logits.to_dtype(DType::F32)?, targets)
        })?,
        Op::Sample(filter, _) => return Ok(sample::candles(filter, case, inputs)),
        Op::Norm(kind) => return norm::candles(kind, case, inputs),
        _ => return Ok(None),
    }))
}

/// The three matrix products of a linear layer's forward and backward pass: its floor. They have the next
/// multiple of 64 classes, as a model that is padded for speed does.
pub fn matrix_products(inputs: &Inputs) -> Result<Call<'_>> {
    let (hidden, classes) = (&inputs.views[0], inputs.seconds[0].dim(0)?);
    let weight = inputs.seconds[0].pad_with_zeros(0, 0, classes.next_multiple_of(64) - classes)?;
    Ok(Box::new(move |_| {
        let logits = hidden.matmul(&weight.t()?)?;
        Ok(vec![logits.matmul(&weight)?, logits.t()?.matmul(hidden)?])
    }))
}

/// The loss and then its gradient for each float input, from autograd.
fn through_backward<'a>(
    inputs: &'a Inputs,
    loss: impl Fn(&[Var], &Tensor) -> candle_core::Result<Tensor> + 'a,
) -> Result<Call<'a>> {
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
