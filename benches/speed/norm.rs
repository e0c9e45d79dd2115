//! The norms' cases: their inputs, their calls and their checks.

use crate::case::Case;
use crate::check::{Probe, fetch};
use crate::inputs::Inputs;
use crate::work::Call;
use anyhow::Result;
use candle_core::{CustomOp2, CustomOp3, DType, Module, ModuleT, Tensor};
use candle_nn::{BatchNorm, GroupNorm, ops};

// `benches/peers/norms.py` gives the peers the same.
pub const GROUPS: usize = 32;
const EPS: f64 = 1e-5;

/// An RMS norm has a weight, and the others have a bias too. A case's one dim is that of the channels.
#[derive(Clone, Copy, PartialEq)]
pub enum Norm {
    Rms,
    ResidualRms,
    Layer,
    /// With SiLU.
    Group,
    Batch,
}

impl Norm {
    fn op(self, case: &Case) -> candle_fused::Norm {
        let op = match self {
            Self::Rms | Self::ResidualRms => candle_fused::Norm::rms(EPS),
            Self::Layer => candle_fused::Norm::layer(EPS),
            Self::Group => candle_fused::Norm::group(GROUPS, EPS).silu(),
            Self::Batch => candle_fused::Norm::batch(EPS),
        };
        op.dim(case.dims[0])
    }

    fn has_bias(self) -> bool {
        !matches!(self, Self::Rms | Self::ResidualRms)
    }

    /// The elements that share their moments.
    pub fn count(self, case: &Case) -> usize {
        match self {
            Self::Group => case.elements() / case.shape[0] / GROUPS,
            Self::Batch => case.rows(),
            _ => case.width(),
        }
    }

    /// The elements that share their moments with the last one.
    fn last_row(self, case: &Case, tensor: &Tensor) -> Result<Tensor> {
        let mut view = tensor.clone();
        for (dim, &size) in case.shape.iter().enumerate() {
            let len = match (self, dim == case.dims[0]) {
                (Self::Group, true) => size / GROUPS,
                (Self::Group, false) if dim > 0 => size,
                (Self::Batch, false) | (Self::Rms | Self::ResidualRms | Self::Layer, true) => size,
                _ => 1,
            };
            view = view.narrow(dim, size - len, len)?;
        }
        Ok(view)
    }
}

/// Every dtype holds these exactly.
fn weight(channel: usize) -> f32 {
    0.5 + (channel % 8) as f32 / 8.0
}

fn bias(channel: usize) -> f32 {
    (channel % 5) as f32 / 4.0 - 0.5
}

fn parameters(case: &Case, inputs: &Inputs) -> Result<[Tensor; 2]> {
    let of = |value: fn(usize) -> f32| {
        Tensor::from_iter((0..case.width()).map(value), inputs.views[0].device())?
            .to_dtype(case.dtype)
    };
    Ok([of(weight)?, of(bias)?])
}

pub fn forward<'a>(kind: Norm, case: &Case, inputs: &'a Inputs) -> Result<Call<'a>> {
    let (op, [weight, bias]) = (kind.op(case), parameters(case, inputs)?);
    Ok(Box::new(move |i| {
        let xs = &inputs.view(i)?;
        Ok(match kind {
            Norm::Rms => vec![xs.apply_op2(&weight, op.clone())?],
            Norm::ResidualRms => {
                <[_; 2]>::from(op.with_residual(xs, &inputs.seconds[i], Some(&weight), None)?)
                    .into()
            }
            _ => vec![xs.apply_op3(&weight, &bias, op.clone())?],
        })
    }))
}

/// The gradients of the input, the weight and any bias. They need no result of the forward pass.
pub fn backward<'a>(kind: Norm, case: &Case, inputs: &'a Inputs) -> Result<Call<'a>> {
    let (op, [weight, bias]) = (kind.op(case), parameters(case, inputs)?);
    Ok(Box::new(move |i| {
        let (xs, grad_out) = (&inputs.view(i)?, &inputs.seconds[i]);
        let gradients = match kind.has_bias() {
            true => <[_; 3]>::from(CustomOp3::bwd(&op, xs, &weight, &bias, xs, grad_out)?).to_vec(),
            false => <[_; 2]>::from(CustomOp2::bwd(&op, xs, &weight, xs, grad_out)?).to_vec(),
        };
        Ok(gradients.into_iter().flatten().collect())
    }))
}

/// The fastest forward pass that `candle_nn` has, where it has one.
pub fn candles<'a>(kind: Norm, case: &Case, inputs: &'a Inputs) -> Result<Option<Call<'a>>> {
    let ([weight, bias], channels, eps) = (parameters(case, inputs)?, case.width(), EPS as f32);
    let (views, is_last) = (&inputs.views, case.dims[0] + 1 == case.shape.len());
    Ok(Some(match kind {
        Norm::Rms if is_last => {
            Box::new(move |i| Ok(vec![ops::rms_norm(&views[i], &weight, eps)?]))
        }
        Norm::ResidualRms if is_last => Box::new(move |i| {
            let sum = (&views[i] + &inputs.seconds[i])?;
            Ok(vec![ops::rms_norm(&sum, &weight, eps)?, sum])
        }),
        Norm::Layer if is_last => {
            Box::new(move |i| Ok(vec![ops::layer_norm(&views[i], &weight, &bias, eps)?]))
        }
        Norm::Group if case.dims[0] == 1 => {
            let layer = GroupNorm::new(weight, bias, channels, GROUPS, EPS)?;
            Box::new(move |i| Ok(vec![layer.forward(&views[i])?.silu()?]))
        }
        Norm::Batch if case.dims[0] == 1 && case.dtype == DType::F32 => {
            let layer = BatchNorm::new(channels, bias.copy()?, weight.copy()?, weight, bias, EPS)?;
            Box::new(move |i| Ok(vec![layer.forward_t(&views[i], true)?]))
        }
        _ => return Ok(None),
    }))
}

/// The output, or the input's gradient, where the moments are those of the last element.
pub fn probe(kind: Norm, is_backward: bool, case: &Case, inputs: &Inputs) -> Result<Probe> {
    let all: Vec<_> = (0..case.shape.len()).collect();
    let values = |tensor| {
        let values = fetch(&kind.last_row(case, tensor)?, &all, 0)?;
        anyhow::Ok(values.into_iter().map(f64::from).collect::<Vec<_>>())
    };
    let (mut xs, seconds) = (
        values(&inputs.views[0])?,
        inputs.seconds.first().map(values).transpose()?,
    );
    if let (Norm::ResidualRms, Some(residual)) = (kind, &seconds) {
        xs.iter_mut()
            .zip(residual)
            .for_each(|(x, residual)| *x += residual);
    }
    let shape = kind.last_row(case, &inputs.views[0])?.dims().to_vec();
    let (dim, count) = (case.dims[0], xs.len() as f64);
    let inner: usize = shape[dim + 1..].iter().product();
    let channel = |i: usize| case.width() - shape[dim] + i / inner % shape[dim];
    let mean_of = |term: &dyn Fn(usize) -> f64| (0..xs.len()).map(term).sum::<f64>() / count;

    let centred = f64::from(kind.has_bias());
    let mean = centred * mean_of(&|i| xs[i]);
    let inverse = (mean_of(&|i| (xs[i] - mean).powi(2)) + EPS).sqrt().recip();
    let normalized = |i: usize| (xs[i] - mean) * inverse;
    let z =
        |i| normalized(i) * f64::from(weight(channel(i))) + centred * f64::from(bias(channel(i)));
    let gate = |i| {
        if kind == Norm::Group {
            1.0 / (1.0 + f64::exp(-z(i)))
        } else {
            1.0
        }
    };
    let (expected, slack): (Vec<_>, _) = match seconds.filter(|_| is_backward) {
        None => ((0..xs.len()).map(|i| z(i) * gate(i)).collect(), 0.0),
        Some(grad_out) => {
            let slope = |i| gate(i) * (1.0 + z(i) * (1.0 - gate(i)));
            let g: Vec<_> = (0..xs.len())
                .map(|i| grad_out[i] * slope(i) * f64::from(weight(channel(i))))
                .collect();
            let (mean_g, dot) = (
                centred * mean_of(&|i| g[i]),
                mean_of(&|i| g[i] * normalized(i)),
            );
            let gradient = |i: usize| (g[i] - mean_g - normalized(i) * dot) * inverse;
            (
                (0..xs.len()).map(gradient).collect(),
                0.1 * inverse * (count * mean_of(&|i| g[i] * g[i])).sqrt(),
            )
        }
    };
    let starts = case.shape.iter().zip(&shape).map(|(size, len)| size - len);
    Ok(Probe::block(0, starts.collect(), expected, slack))
}
