//! A linear layer and its cross-entropy, with the logits held a slice at a time.

mod budget;
mod headroom;
mod logits;
mod matrix;
mod passes;
mod skip;
mod slices;
mod tiles;
mod train;

use candle_core::{CustomOp3, DType, Result, Shape, Tensor};

use super::cross_entropy::CrossEntropy;
use super::{check, first_order};
use crate::backend::{Backend, Call, Output};
use crate::job::{View, acc_dtype};
use crate::locks::Argument;
use crate::ops::dispatch::{forward_to, with_call};
use passes::{Arguments, Gradients, Outcome, Wanted};

const OP: &str = "linear_cross_entropy";

/// The cross-entropy of `hidden · weightᵀ + bias`, applied with `apply_op3` to
/// `(hidden, weight, targets)`, which never holds all the logits.
///
/// `hidden` is `[.., width]`, `weight` is `[classes, width]` as in `candle_nn::Linear`, and the
/// targets are class ids. With half inputs the logits are rounded to that type, as a linear layer
/// rounds them, unless [`logits_dtype`](Self::logits_dtype) is set.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_fused::{CrossEntropy, LinearCrossEntropy};
///
/// let hidden = Tensor::randn(0f32, 1., (2, 5, 16), &Device::Cpu)?;
/// let weight = Tensor::randn(0f32, 0.1, (1000, 16), &Device::Cpu)?;
/// let targets = Tensor::arange(0u32, 10, &Device::Cpu)?.reshape((2, 5))?;
/// let op = LinearCrossEntropy::new(CrossEntropy::new().z_loss(1e-4));
/// let (loss, d_hidden, d_weight) = op.loss_and_grads(&hidden, &weight, &targets)?;
/// assert_eq!((loss.rank(), d_hidden.dims(), d_weight.dims()), (0, hidden.dims(), weight.dims()));
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct LinearCrossEntropy {
    loss: CrossEntropy,
    bias: Option<Argument>,
    scratch_bytes: usize,
    skip_ignored: bool,
    logits_dtype: Option<DType>,
}

impl LinearCrossEntropy {
    /// Takes the options of the loss. If that is [sharded](CrossEntropy::sharded), the weight and
    /// the bias are this rank's shard, and the gradient of `hidden` is summed over the ranks.
    pub fn new(loss: CrossEntropy) -> Self {
        Self {
            loss,
            bias: None,
            scratch_bytes: 1 << 30,
            skip_ignored: false,
            logits_dtype: None,
        }
    }

    /// A bias, `[classes]`. Only [`forward_train`](Self::forward_train) takes one that tracks gradients.
    pub fn bias(mut self, bias: &Tensor) -> Self {
        self.bias = Some(Argument::new("the bias", bias));
        self
    }

    /// The memory for a slice of logits and its matrix products. The default is 1 GiB, and 64 rows
    /// of f32 logits always suffice.
    pub fn scratch_bytes(mut self, bytes: usize) -> Self {
        self.scratch_bytes = bytes;
        self
    }

    /// Leaves ignored rows out of the matrix products, as the CPU always does. A GPU then waits once for
    /// the targets, so the call cannot be part of a CUDA graph.
    pub fn skip_ignored(mut self) -> Self {
        self.skip_ignored = true;
        self
    }

    /// With `DType::F32`, the logits of half inputs are not rounded to a half.
    pub fn logits_dtype(mut self, dtype: DType) -> Self {
        self.logits_dtype = Some(dtype);
        self
    }

    /// `(loss, d_hidden, d_weight)`, with no autograd graph. Unlike `backward()`, it computes the
    /// logits once.
    pub fn loss_and_grads(
        &self,
        hidden: &Tensor,
        weight: &Tensor,
        targets: &Tensor,
    ) -> Result<(Tensor, Tensor, Tensor)> {
        match self.loss_and([hidden, weight, targets], [true, true, false])? {
            (loss, [Some(d_hidden), Some(d_weight), _]) => {
                Ok((loss.into_tensor(), d_hidden, d_weight))
            }
            _ => unreachable!("both were wanted"),
        }
    }

    /// `(loss, d_hidden)` for a frozen weight, with no autograd graph.
    pub fn loss_and_hidden_grad(
        &self,
        hidden: &Tensor,
        weight: &Tensor,
        targets: &Tensor,
    ) -> Result<(Tensor, Tensor)> {
        match self.loss_and([hidden, weight, targets], [true, false, false])? {
            (loss, [Some(d_hidden), ..]) => Ok((loss.into_tensor(), d_hidden)),
            _ => unreachable!("it was wanted"),
        }
    }

    /// The loss, and the wanted gradients times `grad_scale`.
    fn loss_and(
        &self,
        inputs: [&Tensor; 3],
        gradients: [bool; 3],
    ) -> Result<(Output, Gradients<Tensor>)> {
        let (loss, gradients) = self.compute(
            inputs,
            None,
            Wanted {
                loss: true,
                gradients,
            },
        )?;
        let gradients = gradients.map(|output| output.map(Output::into_tensor));
        Ok((loss.expect("the loss was wanted"), gradients))
    }

    /// The tensors that were given to setters.
    fn constants(&self) -> impl Iterator<Item = &Argument> + Clone {
        self.loss.constants().chain(&self.bias)
    }

    /// The loss and the gradients, each if it is wanted.
    fn compute(
        &self,
        [hidden, weight, targets]: [&Tensor; 3],
        grad_out: Option<&Tensor>,
        wanted: Wanted,
    ) -> Result<(Option<Output>, Gradients<Output>)> {
        let hidden = Argument::new("hidden", hidden);
        let (weight, targets) = (
            Argument::new("the weight", weight),
            Argument::new("the targets", targets),
        );
        let grad_out = grad_out.map(|grad_out| Argument::new("the upstream gradient", grad_out));
        self.loss.wait_for_writers([&hidden, &weight, &targets]);
        let others = self.constants().chain([&weight, &targets]).chain(&grad_out);
        with_call!(OP, &hidden, others, |call| {
            let arguments = Arguments {
                hidden: call.view(&hidden)?,
                weight: call.view(&weight)?,
                targets: call.view(&targets)?,
                grad_out: call.maybe_view(&grad_out)?,
            };
            let Outcome {
                loss,
                gradients: [d_hidden, d_weight, d_bias],
            } = passes::run(self, call, arguments, wanted)?;
            let gradients = [
                d_hidden.map(|d_hidden| Output::new(d_hidden, hidden.shape())),
                d_weight.map(|d_weight| Output::new(d_weight, weight.shape())),
                d_bias.map(|d_bias| Output::new(d_bias, weight.dims()[0])),
            ];
            Ok((
                loss.map(|(loss, shape)| Output::new(loss, shape)),
                gradients,
            ))
        })
    }

    fn forward<B: Backend>(
        &self,
        call: Call<B>,
        hidden: View<B>,
        weight: View<B>,
        targets: View<B>,
    ) -> Result<(B, Shape)> {
        let arguments = Arguments {
            hidden,
            weight: call.argument("the weight", weight.storage, weight.layout)?,
            targets: call.argument("the targets", targets.storage, targets.layout)?,
            grad_out: None,
        };
        let wanted = Wanted {
            loss: true,
            gradients: [false; 3],
        };
        let outcome = passes::run(self, call, arguments, wanted)?;
        Ok(outcome.loss.expect("the loss was wanted"))
    }
}

impl CustomOp3 for LinearCrossEntropy {
    fn name(&self) -> &'static str {
        OP
    }

    forward_to!(forward(
        hidden,
        layout,
        weight,
        weight_layout,
        targets,
        targets_layout
    ));

    fn bwd(
        &self,
        hidden: &Tensor,
        weight: &Tensor,
        targets: &Tensor,
        loss: &Tensor,
        grad_out: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        let result = (
            acc_dtype(hidden.dtype()),
            self.loss.result_dims(targets.dims()),
        );
        check::backward(OP, hidden, grad_out, result)?;
        check::backward(OP, weight, grad_out, result)?;
        let wanted = Wanted {
            loss: false,
            gradients: [
                hidden.track_op() || !weight.track_op(),
                weight.track_op() || !hidden.track_op(),
                false,
            ],
        };
        let (_, [d_hidden, d_weight, _]) =
            self.compute([hidden, weight, targets], Some(grad_out), wanted)?;
        let sources = [loss, hidden, weight, grad_out];
        let tracked = |gradient: Option<Output>| {
            gradient
                .map(|it| first_order::gradient(OP, it, &sources))
                .transpose()
        };
        Ok((tracked(d_hidden)?, tracked(d_weight)?, None))
    }
}

/// The mean cross-entropy of `hidden · weightᵀ`, which never holds all the logits.
pub fn linear_cross_entropy(hidden: &Tensor, weight: &Tensor, targets: &Tensor) -> Result<Tensor> {
    check::same_device(
        OP,
        hidden,
        [("the weight", weight), ("the targets", targets)],
    )?;
    hidden.apply_op3(
        weight,
        targets,
        LinearCrossEntropy::new(CrossEntropy::new()),
    )
}
