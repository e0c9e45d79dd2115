//! Cross-entropy: the builder and its drop-in function.

#[cfg(feature = "nccl")]
pub mod nccl;
mod objective;
mod options;
mod passes;
mod shard;

use std::sync::Arc;

use candle_core::shape::Dim;
use candle_core::{Result, Tensor};

use super::dims::Reduced;
use crate::locks::Argument;
pub(super) use objective::{LossJob, Objective, RowLosses, TotalJob, bind_factors};
pub use shard::Collective;
use shard::Shards;

const OP: &str = "cross_entropy";

/// How the losses of the rows become the result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// The sum, over the weight of the rows kept (for probability targets, the number of rows).
    /// It is 0 if that divisor is.
    #[default]
    Mean,
    /// The sum.
    Sum,
    /// One loss a row.
    None,
}

/// The cross-entropy of `(logits, targets)`, applied with `apply_op2`. It is f32, or f64 from f64.
///
/// With `lp = log_softmax(softcap(scale · logits))` over `C` classes, weights `w` and smoothing `ε`:
///
/// | targets | loss of a row |
/// | --- | --- |
/// | class ids (u8, u32, i32, i64), shaped as the logits less the class dim | `−(1−ε)·w[t]·lp[t] − (ε/C)·Σ w[c]·lp[c]` |
/// | probabilities `q` (the logits' dtype or f32), shaped as the logits | `−Σ w[c]·((1−ε)·q[c] + ε/C)·lp[c]` |
///
/// A class id out of range is an error on the CPU. On a GPU it makes that row's loss and gradient
/// NaN, unless [`check_targets`](Self::check_targets) is set.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_fused::CrossEntropy;
///
/// let logits = Tensor::new(&[[1f32, 2., 3.], [0., 0., 0.], [2., 0., -1.]], &Device::Cpu)?;
/// let targets = Tensor::new(&[2i64, -100, 0], &Device::Cpu)?;
/// let loss = logits.apply_op2(&targets, CrossEntropy::new().label_smoothing(0.1))?;
/// assert!((loss.to_scalar::<f32>()? - 0.422059).abs() < 1e-5);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CrossEntropy {
    pub(super) class_dim: Reduced,
    pub(super) reduction: Reduction,
    ignore_index: Option<i64>,
    label_smoothing: f64,
    class_weights: Option<Argument>,
    row_weights: Option<Argument>,
    scale: Option<f64>,
    softcap: Option<f64>,
    z_loss: f64,
    pub(super) grad_scale: Option<f64>,
    check_targets: bool,
    shards: Option<Shards>,
}

impl CrossEntropy {
    /// The mean loss over the last dim, ignoring the class ids −100 and `u32::MAX`.
    pub fn new() -> Self {
        Self::default()
    }

    /// The dim that holds the classes.
    pub fn class_dim(mut self, dim: impl Dim) -> Self {
        self.class_dim = Reduced::new(dim);
        self
    }

    /// How the losses of the rows become the result.
    pub fn reduction(mut self, reduction: Reduction) -> Self {
        self.reduction = reduction;
        self
    }

    /// The class id whose rows have loss 0 and gradient 0, in place of the two defaults. It is
    /// compared with no wrapping.
    pub fn ignore_index(mut self, index: i64) -> Self {
        self.ignore_index = Some(index);
        self
    }

    /// Spreads this share of the target, from 0 to 1, evenly over the classes.
    pub fn label_smoothing(mut self, share: f64) -> Self {
        self.label_smoothing = share;
        self
    }

    /// A weight for each class, `[C]`.
    pub fn class_weights(mut self, weights: &Tensor) -> Self {
        self.class_weights = Some(Argument::new("class_weights", weights));
        self
    }

    /// A factor of any sign for each row's loss, z-loss included. It broadcasts to the rows, and leaves
    /// the divisor of a mean alone.
    pub fn row_weights(mut self, weights: &Tensor) -> Self {
        self.row_weights = Some(Argument::new("row_weights", weights));
        self
    }

    /// Multiplies the logits by a positive number, up to 8.5e37 (4.4e307 for f64).
    pub fn scale(mut self, scale: f64) -> Self {
        self.scale = Some(scale);
        self
    }

    /// Maps each scaled logit `v` to `cap · tanh(v / cap)`, leaving ±inf as they are.
    pub fn softcap(mut self, cap: f64) -> Self {
        self.softcap = Some(cap);
        self
    }

    /// Adds `weight · log_sum_exp²` for each row kept. A mean divides it by their count.
    pub fn z_loss(mut self, weight: f64) -> Self {
        self.z_loss = weight;
        self
    }

    /// Multiplies the gradients that the `loss_and_…` methods return, before they are rounded, so
    /// that they do not underflow in f16. `backward()` does not use it.
    pub fn grad_scale(mut self, scale: f64) -> Self {
        self.grad_scale = Some(scale);
        self
    }

    /// Waits for the GPU, and turns a class id out of range into an error.
    pub fn check_targets(mut self) -> Self {
        self.check_targets = true;
        self
    }

    /// Splits the classes over the ranks of `group`: rank `r` holds the next `classes[r]` of them.
    ///
    /// Logits and probability targets are then this rank's shard, while class ids and class weights
    /// are whole, and the same on every rank. Every rank must make the same calls. Each gets the
    /// same loss to the bit, and the gradient of its own shard.
    pub fn sharded(mut self, group: Arc<dyn Collective>, classes: &[usize]) -> Self {
        let classes = classes.to_vec();
        self.shards = Some(Shards { group, classes });
        self
    }
}

/// The mean cross-entropy over the last dim, as an f32 scalar (f64 from f64).
pub fn cross_entropy(logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
    super::check::same_device(OP, logits, [("the targets", targets)])?;
    logits.apply_op2(targets, CrossEntropy::new())
}
