//! Group norm, with the channels in dim 1.

use candle_core::{Module, Result, Tensor};
use candle_fused::Norm;
use candle_nn::{Init, VarBuilder};

/// Candle's `GroupNorm`, in one kernel.
#[derive(Clone, Debug)]
pub struct GroupNorm {
    op: Norm,
    weight: Tensor,
    bias: Tensor,
    channels: usize,
}

impl GroupNorm {
    /// The number of groups must divide that of the channels.
    pub fn new(
        weight: Tensor,
        bias: Tensor,
        num_channels: usize,
        num_groups: usize,
        eps: f64,
    ) -> Result<Self> {
        // For its checks.
        candle_nn::GroupNorm::new(weight.clone(), bias.clone(), num_channels, num_groups, eps)?;
        Ok(Self {
            op: Norm::group(num_groups, eps),
            weight,
            bias,
            channels: num_channels,
        })
    }
}

impl Module for GroupNorm {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        // A reshape that changes nothing would still cost `backward()` a step.
        let vector = |parameter: &Tensor| match parameter.dims() == [self.channels] {
            true => Ok(parameter.clone()),
            false => parameter.reshape(self.channels),
        };
        xs.apply_op3(
            &vector(&self.weight)?,
            &vector(&self.bias)?,
            self.op.clone(),
        )
    }
}

/// Loads a group norm, under the names that Candle does.
pub fn group_norm(
    num_groups: usize,
    num_channels: usize,
    eps: f64,
    vb: VarBuilder,
) -> Result<GroupNorm> {
    let load = |name, initial| vb.get_with_hints(num_channels, name, Init::Const(initial));
    GroupNorm::new(
        load("weight", 1.)?,
        load("bias", 0.)?,
        num_channels,
        num_groups,
        eps,
    )
}
