//! Batch norm, with the channels in dim 1.

use std::ops::Deref;

use candle_core::{ModuleT, Result, Tensor, Var, bail};
use candle_fused::{Moments, Norm};
use candle_nn::VarBuilder;
pub use candle_nn::batch_norm::*;

/// Candle's `BatchNorm`, with a fused forward and backward pass.
///
/// It dereferences to Candle's own, which holds the running statistics and has the getters. So whatever
/// takes that, such as `Conv2d::absorb_bn`, takes this.
#[derive(Clone, Debug)]
pub struct BatchNorm {
    inner: candle_nn::BatchNorm,
    remove_mean: bool,
}

impl BatchNorm {
    /// With a weight and a bias, and a momentum of 0.1.
    pub fn new(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: f64,
    ) -> Result<Self> {
        candle_nn::BatchNorm::new(num_features, running_mean, running_var, weight, bias, eps)
            .map(Self::centred)
    }

    /// With neither.
    pub fn new_no_bias(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        eps: f64,
    ) -> Result<Self> {
        candle_nn::BatchNorm::new_no_bias(num_features, running_mean, running_var, eps)
            .map(Self::centred)
    }

    /// With a weight, a bias and any momentum.
    pub fn new_with_momentum(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: f64,
        momentum: f64,
    ) -> Result<Self> {
        candle_nn::BatchNorm::new_with_momentum(
            num_features,
            running_mean,
            running_var,
            weight,
            bias,
            eps,
            momentum,
        )
        .map(Self::centred)
    }

    /// With any momentum, and no weight or bias.
    pub fn new_no_bias_with_momentum(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        eps: f64,
        momentum: f64,
    ) -> Result<Self> {
        candle_nn::BatchNorm::new_no_bias_with_momentum(
            num_features,
            running_mean,
            running_var,
            eps,
            momentum,
        )
        .map(Self::centred)
    }

    fn centred(inner: candle_nn::BatchNorm) -> Self {
        Self {
            inner,
            remove_mean: true,
        }
    }

    /// Normalises by the batch's own moments, and moves the running ones towards them.
    pub fn forward_train(&self, xs: &Tensor) -> Result<Tensor> {
        let channels = self.running_mean().dim(0)?;
        if xs.dims().get(1) != Some(&channels) || xs.elem_count() < 2 * channels {
            bail!(
                "batch_norm: training needs {channels} channels in dim 1, with more than one value each, got shape {:?}",
                xs.dims()
            );
        }
        if !self.remove_mean {
            return self.inner.forward_train(xs);
        }
        let ys = self.apply(Norm::batch(self.eps()), xs)?;

        let others: Vec<_> = (0..xs.rank()).filter(|&dim| dim != 1).collect();
        let (mean, variance) = Moments::new(others).correction(1).compute(&xs.detach())?;
        for (running, batch) in [(self.running_mean(), mean), (self.running_var(), variance)] {
            let kept = (running.detach().to_dtype(batch.dtype())? * (1. - self.momentum()))?;
            let moved = (kept + (batch * self.momentum())?)?;
            // Of a variable, this is the same variable.
            Var::from_tensor(running)?.set(&moved.to_dtype(running.dtype())?)?;
        }
        Ok(ys)
    }

    fn forward_eval(&self, xs: &Tensor) -> Result<Tensor> {
        let parameters = self.weight_and_bias().into_iter().flat_map(<[_; 2]>::from);
        let tracks = parameters.chain([xs]).any(Tensor::track_op);
        // `backward()` reads them again, and a training step may have moved them by then.
        let fixed = |running: &Tensor| match tracks {
            true => running.detach().affine(1., 0.),
            false => Ok(running.detach()),
        };
        let (mean, variance) = (fixed(self.running_mean())?, fixed(self.running_var())?);
        self.apply(Norm::batch(self.eps()).statistics(&mean, &variance), xs)
    }

    fn apply(&self, op: Norm, xs: &Tensor) -> Result<Tensor> {
        match self.weight_and_bias() {
            Some((weight, bias)) => xs.apply_op3(weight, bias, op),
            None => xs.apply_op1(op),
        }
    }
}

impl Deref for BatchNorm {
    type Target = candle_nn::BatchNorm;

    fn deref(&self) -> &Self::Target {
        &self.inner
    }
}

impl ModuleT for BatchNorm {
    fn forward_t(&self, xs: &Tensor, train: bool) -> Result<Tensor> {
        match train {
            true => self.forward_train(xs),
            false => self.forward_eval(xs),
        }
    }
}

/// Loads a batch norm, under the names that Candle does.
pub fn batch_norm<C: Into<BatchNormConfig>>(
    num_features: usize,
    config: C,
    vb: VarBuilder,
) -> Result<BatchNorm> {
    let config = config.into();
    let inner = candle_nn::batch_norm(num_features, config, vb)?;
    Ok(BatchNorm {
        inner,
        remove_mean: config.remove_mean,
    })
}
