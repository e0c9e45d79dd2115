//! What a loss accepts, and the options of its kernel.

use candle_core::{DType, Result};

use super::{CrossEntropy, Reduction};
use crate::error::ensure;
use crate::job::acc_dtype;
use crate::job::scaling::Scaling;
use crate::kernels::loss::{self, SHRINK};
use crate::locks::Argument;
use crate::ops::check;

impl CrossEntropy {
    /// The tensors that were given to setters.
    pub(in crate::ops) fn constants(&self) -> impl Iterator<Item = &Argument> + Clone {
        self.class_weights.iter().chain(&self.row_weights)
    }

    /// A rank must not, since another may hold the same tensor and wait for it.
    pub(in crate::ops) fn wait_for_writers<const N: usize>(&self, inputs: [&Argument; N]) {
        if self.shards.is_none() {
            inputs.into_iter().for_each(Argument::wait_for_writers);
        }
    }

    pub(in crate::ops) fn result_dims<'d>(&self, row_dims: &'d [usize]) -> &'d [usize] {
        match self.reduction {
            Reduction::None => row_dims,
            Reduction::Mean | Reduction::Sum => &[],
        }
    }

    /// The options of the kernel, for a rank that holds `here` classes.
    pub(super) fn checked_options(
        &self,
        op: &str,
        dtype: DType,
        here: usize,
        ids: bool,
    ) -> Result<loss::Options> {
        let (smoothing, z_loss) = (self.label_smoothing, self.z_loss);
        let grad_scale = self.grad_scale.unwrap_or(1.);
        check::scale(op, self.scale, dtype)?;
        check::positive(op, "softcap", self.softcap)?;
        ensure!(
            op,
            (0. ..=1.).contains(&smoothing),
            "label_smoothing must be from 0 to 1, got {smoothing}"
        );
        ensure!(
            op,
            z_loss.is_finite() && z_loss >= 0.,
            "z_loss must be finite and not negative, got {z_loss}"
        );
        ensure!(
            op,
            grad_scale.is_finite(),
            "grad_scale must be finite, got {grad_scale}"
        );
        check::factor(op, "label_smoothing", smoothing, dtype)?;
        check::factor(op, "z_loss", z_loss, dtype)?;
        check::factor(op, "grad_scale", grad_scale, dtype)?;
        if grad_scale.abs() > 1. {
            check::factor(
                op,
                "grad_scale times scale",
                grad_scale * self.scale.unwrap_or(1.).max(1.),
                dtype,
            )?;
        }
        let (first_class, classes) = match &self.shards {
            Some(shards) => shards.check(op, here)?,
            None => (0, here),
        };
        if let Some(weights) = &self.class_weights {
            check::constant(op, "class_weights", weights)?;
            check::shape(op, "class_weights", weights.dims(), &[classes])?;
        }
        let by_default = [-100, u32::MAX.into()];
        let scale = self.scale.unwrap_or(1.);
        Ok(loss::Options {
            ids,
            probabilities: !ids,
            soft: !ids || smoothing != 0.,
            mean: self.reduction == Reduction::Mean,
            scale,
            scaling: Scaling::new(acc_dtype(dtype), scale, self.softcap, false),
            confidence: 1. - smoothing,
            share: smoothing / classes.max(1) as f64,
            z_loss,
            grad_scale,
            shrink: if self.reduction == Reduction::None {
                1.
            } else {
                SHRINK
            },
            ignored: self.ignore_index.map_or(by_default, |index| [index; 2]),
            classes,
            first_class,
            shards: self
                .shards
                .as_ref()
                .map_or(0, |shards| shards.classes.len() as u32),
            ..Default::default()
        })
    }
}
