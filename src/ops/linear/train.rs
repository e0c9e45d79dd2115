//! The linear loss as part of an autograd graph, with its gradients from the forward pass.

use std::sync::{Mutex, PoisonError};

use candle_core::{DType, Layout, Result, Tensor};

use super::{LinearCrossEntropy, OP};
use crate::backend::{Backend, Call, Output};
use crate::error::ensure;
use crate::job::{OUT, View, X, acc_dtype};
use crate::kernels::convert;
use crate::locks::Argument;
use crate::ops::attach::attach;
use crate::ops::cross_entropy::Reduction;
use crate::ops::dense::Dense;
use crate::ops::dispatch::with_call;
use crate::ops::{check, first_order};

impl LinearCrossEntropy {
    /// The sum or the mean of the losses, for a plain `backward()`. Unlike `apply_op3` it computes the
    /// logits once: the gradients of `hidden`, `weight` and the bias come from the same pass, if they
    /// track any, and `backward()` only scales them.
    ///
    /// Until then they are held times `grad_scale`, which keeps f16 in range.
    ///
    /// ```
    /// use candle_core::{Device, Tensor, Var};
    /// use candle_fused::{CrossEntropy, LinearCrossEntropy};
    ///
    /// let hidden = Var::randn(0f32, 1., (10, 16), &Device::Cpu)?;
    /// let head = Var::randn(0f32, 0.1, (1000, 16), &Device::Cpu)?;
    /// let targets = Tensor::arange(0u32, 10, &Device::Cpu)?;
    /// let op = LinearCrossEntropy::new(CrossEntropy::new());
    /// let gradients = op.forward_train(&hidden, &head, &targets)?.backward()?;
    /// assert!(gradients.get(&hidden).is_some() && gradients.get(&head).is_some());
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn forward_train(
        &self,
        hidden: &Tensor,
        weight: &Tensor,
        targets: &Tensor,
    ) -> Result<Tensor> {
        ensure!(
            OP,
            self.loss.reduction != Reduction::None,
            "forward_train needs a sum or a mean, got Reduction::None: use apply_op3"
        );
        let grad_scale = self.loss.grad_scale.unwrap_or(1.);
        ensure!(
            OP,
            grad_scale != 0.,
            "forward_train divides by grad_scale, which must not be 0"
        );

        let mut inputs = vec![hidden, weight];
        inputs.extend(self.bias.as_deref());
        let wanted = [0, 1, 2].map(|i| inputs.get(i).is_some_and(|it| it.track_op()));
        let op = match &self.bias {
            Some(bias) => self.clone().bias(&bias.detach()),
            None => self.clone(),
        };
        let (loss, gradients) = op.loss_and([hidden, weight, targets], wanted)?;

        // `backward()` takes them, so that they do not live as long as the loss. A second computes them again.
        let (held, targets) = (Mutex::new(Some(gradients)), targets.clone());
        attach(OP, loss, &inputs, move |inputs, loss, grad_out| {
            let held = held.lock().unwrap_or_else(PoisonError::into_inner).take();
            let mut gradients = match held {
                Some(gradients) => gradients,
                None => op.loss_and([inputs[0], inputs[1], &targets], wanted)?.1,
            };
            for (gradient, input) in gradients.iter_mut().zip(inputs) {
                let Some(unscaled) = gradient.take() else {
                    continue;
                };
                check::backward(OP, input, grad_out, (loss.dtype(), &[]))?;
                let scaled = scaled(&unscaled, grad_out, 1. / grad_scale, input.dtype())?;
                *gradient = Some(first_order::gradient(OP, scaled, &[loss])?);
            }
            Ok(gradients)
        })
    }
}

/// `gradient · grad_out · scale`, rounded once to `dtype`.
fn scaled(gradient: &Tensor, grad_out: &Tensor, scale: f64, dtype: DType) -> Result<Output> {
    fn run<B: Backend>(
        call: Call<B>,
        gradient: View<B>,
        grad_out: View<B>,
        scale: f64,
        dtype: DType,
    ) -> Result<B> {
        let len = [gradient.layout.shape().elem_count()];
        // The kernel computes in f64 if either end is.
        let acc = [gradient.dtype(), dtype]
            .map(acc_dtype)
            .into_iter()
            .max_by_key(DType::size_in_bytes);
        let factor = Some(Dense::new(call, grad_out, acc.unwrap_or(dtype))?);
        let mut out = call.allocate(dtype, &len)?;
        let layout = Layout::contiguous(&len);
        let job = call
            .job(&len, &[0])
            .each(X, View::new(gradient.storage, &layout));
        Dense::bind(&factor, job, convert::FACTOR, 0)
            .output(OUT, &mut out, 0)
            .run(&convert::Options {
                scale,
                ..Default::default()
            })?;
        Ok(out)
    }
    let gradient = Argument::new("the gradient", gradient);
    let grad_out = Argument::new("the upstream gradient", grad_out);
    with_call!(OP, &gradient, [&grad_out], |call| {
        let out = run(
            call,
            call.view(&gradient)?,
            call.view(&grad_out)?,
            scale,
            dtype,
        )?;
        Ok(Output::new(out, gradient.shape()))
    })
}
