use anyhow::{Result, ensure};
use candle_core::{CustomOp3, DType, Tensor};
use candle_fused::LinearCrossEntropy;

use super::{LossOptions, gradient};
use crate::harness::{Array, Call, Case, Draw, Input, Stage, Want, wide};
use crate::reference::linear as reference;

#[derive(Clone, Debug, Default)]
pub struct LinearCase {
    pub hidden: Input,
    pub weight: Input,
    pub targets: Input,
    pub bias: Option<Input>,
    pub scratch_bytes: Option<usize>,
    pub skip_ignored: bool,
    pub logits_dtype: Option<DType>,
    pub options: LossOptions,
    /// With one, `bwd` is checked as well as the `loss_and_…` methods.
    pub upstream: Option<Input>,
}

/// Values within ±`limit`. In a half type they are multiples of `step`, chosen so that every logit
/// is a multiple of 1/16 below 16. Rounding such logits loses nothing, so no bound has to widen.
fn draw_values(draw: &mut Draw, dims: &[usize], limit: f64, step: f64, dtype: DType) -> Array {
    let values = draw.uniform(dims, -limit, limit);
    if wide(dtype) == dtype {
        values
    } else {
        values.map(|v| (v / step).round() * step)
    }
}

impl LinearCase {
    /// `rows` is the shape of the targets.
    pub fn new(
        draw: &mut Draw,
        rows: &[usize],
        width: usize,
        classes: usize,
        dtype: DType,
    ) -> Self {
        assert!(
            width <= 100,
            "wider products may leave the range of exact logits"
        );
        Self {
            hidden: Input::new(
                draw_values(draw, &[rows, &[width]].concat(), 1.0, 0.5, dtype),
                dtype,
            ),
            weight: Input::new(
                draw_values(draw, &[classes, width], 0.5, 0.125, dtype),
                dtype,
            ),
            targets: Input::new(draw.whole(rows, classes.saturating_sub(1)), DType::I64),
            ..Self::default()
        }
    }

    /// With the smallest budget that is promised to do.
    pub fn in_slices(self) -> Self {
        let scratch_bytes = Some(64 * self.weight.dims()[0] * size_of::<f32>());
        Self {
            scratch_bytes,
            ..self
        }
    }

    pub fn with_every_option(
        draw: &mut Draw,
        [rows, width, classes]: [usize; 3],
        dtype: DType,
    ) -> Self {
        let mut case = Self::new(draw, &[rows], width, classes, dtype).in_slices();
        case.targets
            .array
            .values
            .iter_mut()
            .skip(1)
            .step_by(4)
            .for_each(|id| *id = -100.0);
        case.bias = Some(Input::new(
            draw_values(draw, &[classes], 2.0, 0.0625, dtype),
            dtype,
        ));
        case.options = LossOptions::all(draw, classes);
        case.upstream = Some(Input::new(draw.uniform(&[], 1.0, 4.0), wide(dtype)));
        case
    }

    pub fn random(draw: &mut Draw) -> Self {
        let classes = draw.width().clamp(2, draw.limit / 64);
        let most = (draw.limit / classes).min(1500);
        let rows = match draw.between(0, 19) {
            0 => vec![],
            1 => vec![0],
            2..=6 => vec![draw.between(1, 3), draw.between(1, most / 3)],
            7..=12 => vec![draw.between(1, 40)],
            _ => vec![draw.between(1, most)],
        };
        let (width, dtype) = (draw.one_of(&[3, 8, 17, 32]), draw.float());
        let mut case = Self::new(draw, &rows, width, classes, dtype);
        // Equal rows of the weight make the hidden gradient a sum that cancels to 0.
        case.weight.view = draw.view(2, false);
        case.hidden = draw.input(case.hidden.array, dtype);
        case.bias = draw.maybe(0.5, |draw| {
            let bias = draw_values(draw, &[classes], 2.0, 0.0625, dtype);
            draw.constant(bias)
        });
        case.options = LossOptions::random(draw, classes, true);
        case.targets = case
            .options
            .draw_ids(draw, &Array::full(&[&*rows, &[classes]].concat(), 0.0));
        let loss_dims = case.options.loss_dims(&[&*rows, &[classes]].concat());
        case.upstream = Some(draw.upstream(&loss_dims, wide(dtype)));
        case.options.draw_row_weights(draw, &rows);
        case.skip_ignored = draw.chance(0.4);
        case.logits_dtype = draw.maybe(0.3, |_| wide(dtype));
        if draw.chance(0.7) {
            case.in_slices()
        } else {
            case
        }
    }

    pub fn op(&self, stage: &mut Stage) -> Result<LinearCrossEntropy> {
        let op = LinearCrossEntropy::new(self.options.op(stage)?);
        let op = self
            .scratch_bytes
            .into_iter()
            .fold(op, LinearCrossEntropy::scratch_bytes);
        let op = self
            .logits_dtype
            .into_iter()
            .fold(op, LinearCrossEntropy::logits_dtype);
        let op = if self.skip_ignored {
            op.skip_ignored()
        } else {
            op
        };
        stage.set(op, LinearCrossEntropy::bias, &self.bias)
    }
}

impl Case for LinearCase {
    fn prepare(&self, stage: &mut Stage) -> Result<Call> {
        let (op, tracked) = (self.op(stage)?, self.upstream.is_some());
        let (hidden, weight) = (
            stage.track(&self.hidden, tracked)?.0,
            stage.track(&self.weight, tracked)?.0,
        );
        let (targets, upstream) = (stage.place(&self.targets)?, stage.place_if(&self.upstream)?);
        Ok(Box::new(move || {
            let loss = hidden.apply_op3(&weight, &targets, op.clone())?;
            let both = op.loss_and_grads(&hidden, &weight, &targets)?;
            let frozen = op.loss_and_hidden_grad(&hidden, &weight, &targets)?;
            let mut results = vec![loss.clone(), both.0, both.1, both.2, frozen.0, frozen.1];
            ensure!(
                !results[1..].iter().any(Tensor::track_op),
                "a loss_and_… method made a graph"
            );
            if let Some(upstream) = &upstream {
                let (d_hidden, d_weight, _) =
                    op.bwd(&hidden, &weight, &targets, &loss, upstream)?;
                results.extend([gradient(d_hidden)?, gradient(d_weight)?]);
            }
            Ok(results)
        }))
    }

    fn wants(&self) -> Vec<Want> {
        let (dtype, cap, logits) = (
            self.hidden.dtype,
            self.options.softcap,
            reference::logits(self),
        );
        let gradient = |array, name| Want::gradient(array, dtype, cap, 0.0).named(name);
        let fused = reference::loss(self, &logits, &self.options.scaled_upstream());
        let loss = Want::logarithm(fused.loss, wide(dtype), cap);
        let mut wants = vec![
            loss.clone().named("loss"),
            loss.clone().named("loss of loss_and_grads"),
            gradient(fused.d_hidden.clone(), "hidden gradient of loss_and_grads"),
            gradient(fused.d_weight, "weight gradient of loss_and_grads"),
            loss.named("loss of loss_and_hidden_grad"),
            gradient(fused.d_hidden, "hidden gradient of loss_and_hidden_grad"),
        ];
        if let Some(upstream) = &self.upstream {
            let backward = reference::loss(self, &logits, &upstream.array);
            wants.push(gradient(backward.d_hidden, "hidden gradient of bwd"));
            wants.push(gradient(backward.d_weight, "weight gradient of bwd"));
        }
        wants
    }
}
