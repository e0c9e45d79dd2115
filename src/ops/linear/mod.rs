//! A linear layer and its cross-entropy, with the logits held a slice at a time.

mod budget;
mod matrix;
mod slices;

use candle_core::{CustomOp3, Result, Shape, Tensor};

use super::check;
use super::cross_entropy::CrossEntropy;
use crate::backend::{Backend, Call, Held, View, forward_to, tensor, with_view};
use crate::job::wide;
use slices::{Arguments, Outcome, Wanted};

const OP: &str = "linear_cross_entropy";

/// The cross-entropy of `hidden · weightᵀ + bias`, applied with `apply_op3` to
/// `(hidden, weight, targets)`, which never holds all the logits.
///
/// `hidden` is `[.., width]`, `weight` is `[classes, width]` as in `candle_nn::Linear`, and the
/// targets are class ids. With half inputs the logits are rounded to that type, as a linear layer
/// rounds them.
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
    bias: Option<Tensor>,
    scratch_bytes: usize,
}

impl LinearCrossEntropy {
    /// Takes the options of the loss. If that is [sharded](CrossEntropy::sharded), the weight and
    /// the bias are this rank's shard, and the gradient of `hidden` is summed over the ranks.
    pub fn new(loss: CrossEntropy) -> Self {
        Self {
            loss,
            bias: None,
            scratch_bytes: 1 << 30,
        }
    }

    /// A constant bias, `[classes]`.
    pub fn bias(mut self, bias: &Tensor) -> Self {
        self.bias = Some(bias.clone());
        self
    }

    /// The memory for a slice of logits and its matrix products. The default is 1 GiB, and 64 rows
    /// of f32 logits always suffice.
    pub fn scratch_bytes(mut self, bytes: usize) -> Self {
        self.scratch_bytes = bytes;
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
        match self.compute([hidden, weight, targets], None, Wanted::ALL)? {
            [Some(loss), Some(d_hidden), Some(d_weight)] => Ok((loss, d_hidden, d_weight)),
            _ => unreachable!("all three were wanted"),
        }
    }

    /// `(loss, d_hidden)` for a frozen weight, with no autograd graph.
    pub fn loss_and_hidden_grad(
        &self,
        hidden: &Tensor,
        weight: &Tensor,
        targets: &Tensor,
    ) -> Result<(Tensor, Tensor)> {
        let wanted = Wanted {
            d_weight: false,
            ..Wanted::ALL
        };
        match self.compute([hidden, weight, targets], None, wanted)? {
            [Some(loss), Some(d_hidden), _] => Ok((loss, d_hidden)),
            _ => unreachable!("both were wanted"),
        }
    }

    /// The loss and the two gradients, each if it is wanted.
    fn compute(
        &self,
        [hidden, weight, targets]: [&Tensor; 3],
        upstream: Option<&Tensor>,
        wanted: Wanted,
    ) -> Result<[Option<Tensor>; 3]> {
        let (weight, targets) = (
            Held::new("the weight", weight),
            Held::new("the targets", targets),
        );
        let upstream = Held::maybe("the upstream gradient", upstream);
        with_view!(OP, hidden, |hidden| {
            let call = Call::new(OP, hidden.storage);
            let arguments = Arguments {
                hidden,
                weight: call.view(&weight)?,
                targets: call.view(&targets)?,
                upstream: call.maybe_view(&upstream)?,
            };
            let Outcome {
                loss,
                d_hidden,
                d_weight,
            } = slices::run(self, arguments, wanted)?;
            Ok([
                loss.map(|(loss, shape)| tensor(loss, shape)),
                d_hidden,
                d_weight,
            ])
        })
    }

    fn forward<B: Backend>(
        &self,
        hidden: View<B>,
        weight: View<B>,
        targets: View<B>,
    ) -> Result<(B, Shape)> {
        let call = Call::new(OP, hidden.storage);
        let arguments = Arguments {
            hidden,
            weight: call.argument("the weight", weight.storage, weight.layout)?,
            targets: call.argument("the targets", targets.storage, targets.layout)?,
            upstream: None,
        };
        let wanted = Wanted {
            loss: true,
            d_hidden: false,
            d_weight: false,
        };
        let outcome = slices::run(self, arguments, wanted)?;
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
        _: &Tensor,
        upstream: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        let result = (wide(hidden.dtype()), self.loss.result_dims(targets.dims()));
        check::backward(OP, hidden, upstream, result)?;
        check::backward(OP, weight, upstream, result)?;
        let wanted = Wanted {
            loss: false,
            d_hidden: hidden.track_op() || !weight.track_op(),
            d_weight: weight.track_op() || !hidden.track_op(),
        };
        let [_, d_hidden, d_weight] =
            self.compute([hidden, weight, targets], Some(upstream), wanted)?;
        Ok((d_hidden, d_weight, None))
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
