use std::sync::Arc;

use anyhow::{Result, ensure};
use candle_core::{CustomOp2, DType};
use candle_fused::{Collective, CrossEntropy, Reduction};

use super::{gradient, kept_dims};
use crate::harness::{Array, Call, Case, Draw, Input, Stage, Want, rows, wide};
use crate::reference::cross_entropy as reference;

#[derive(Clone, Debug, Default)]
pub struct LossOptions {
    pub class_dim: Option<usize>,
    pub reduction: Option<Reduction>,
    pub ignore_index: Option<i64>,
    pub label_smoothing: Option<f64>,
    pub class_weights: Option<Input>,
    pub row_weights: Option<Input>,
    pub scale: Option<f64>,
    pub softcap: Option<f64>,
    pub z_loss: Option<f64>,
    pub grad_scale: Option<f64>,
    pub check_targets: bool,
    pub sharded: Option<(Arc<dyn Collective>, Vec<usize>)>,
}

impl LossOptions {
    pub fn all(draw: &mut Draw, classes: usize) -> Self {
        Self {
            label_smoothing: Some(0.1),
            class_weights: Some(Input::new(draw.uniform(&[classes], 0.5, 2.0), DType::F32)),
            scale: Some(0.7),
            softcap: Some(10.0),
            z_loss: Some(0.01),
            grad_scale: Some(16.0),
            ..Self::default()
        }
    }

    /// Only `tame` logits get a scale or a cap.
    pub fn random(draw: &mut Draw, classes: usize, tame: bool) -> Self {
        let often = if tame { 0.6 } else { 0.0 };
        let reductions = [
            Reduction::Mean,
            Reduction::Sum,
            Reduction::None,
            Reduction::None,
        ];
        Self {
            reduction: draw.maybe(0.8, |draw| draw.one_of(&reductions)),
            ignore_index: draw.maybe(0.3, |draw| draw.one_of(&[0, 1, -1, 255, 1 << 32])),
            label_smoothing: draw.maybe(0.35, |draw| draw.one_of(&[0.0, 0.1, 0.1, 0.6, 1.0])),
            class_weights: draw.maybe(0.35, |draw| {
                let mut weights = draw.uniform(&[classes], 0.2, 3.0);
                draw.sprinkle(&mut weights, 0.1, 0.0);
                draw.constant(weights)
            }),
            scale: draw.maybe(often, |draw| draw.one_of(&[0.125, 0.3, 2.0])),
            softcap: draw.maybe(often, |draw| draw.one_of(&[15.0, 30.0, 50.0])),
            z_loss: draw.maybe(0.3, |draw| {
                draw.one_of(&[0.0, 1e-4, if tame { 0.05 } else { 1e-4 }])
            }),
            grad_scale: draw.maybe(0.3, |draw| draw.one_of(&[-0.5, 3.0, 64.0])),
            ..Self::default()
        }
    }

    /// In a sum they have one sign, since a bound that is relative to it says nothing where terms cancel.
    pub fn draw_row_weights(&mut self, draw: &mut Draw, rows: &[usize]) {
        let is_per_row = self.reduction == Some(Reduction::None);
        self.row_weights = draw.maybe(0.3, |draw| {
            let (dims, sign) = (draw.shape_within(rows), draw.one_of(&[-1.0, 1.0]));
            let mut weights = draw.uniform(&dims, if is_per_row { -3.0 } else { 0.2 }, 3.0);
            draw.sprinkle(&mut weights, 0.1, 0.0);
            draw.constant(weights.map(|weight| sign * weight))
        });
    }

    /// Class ids for `logits`: some at the largest logit, some ignored and, for a GPU, some out of range.
    pub fn draw_ids(&mut self, draw: &mut Draw, logits: &Array) -> Input {
        let dim = self.class_dim.unwrap_or(logits.dims.len() - 1);
        let (dtype, lowest, highest) = draw.one_of(&[
            (DType::U8, 0.0, u8::MAX.into()),
            (DType::U32, 0.0, u32::MAX.into()),
            (DType::I32, i32::MIN.into(), i32::MAX.into()),
            (DType::I64, i64::MIN as f64, i64::MAX as f64),
        ]);
        let fits = |id: f64| (lowest..=highest).contains(&id);
        let classes = logits.dims[dim];
        let mut ids = draw.whole(
            &kept_dims(&logits.dims, &[dim], false),
            classes.saturating_sub(1),
        );
        for (id, row) in ids.values.iter_mut().zip(rows(&logits.dims, &[dim])) {
            let x = logits.pick(&row);
            let top = (0..classes).max_by(|&a, &b| x[a].total_cmp(&x[b]));
            *id = top
                .filter(|_| draw.chance(0.3))
                .map_or(*id, |top| top as f64)
                % (highest + 1.0);
        }
        let ignored = self
            .ignore_index
            .unwrap_or(draw.one_of(&[-100, u32::MAX.into()])) as f64;
        let share = draw.one_of(&[0.0, 0.2, 0.2, 0.7]);
        draw.sprinkle(&mut ids, if fits(ignored) { share } else { 0.0 }, ignored);
        let bad = draw.one_of(&[-1.0, classes as f64, -100.0, 2f64.powi(40), lowest, highest]);
        if fits(bad) && draw.chance(0.15) {
            draw.sprinkle_on_a_gpu(&mut ids, 0.2, bad);
        } else {
            self.check_targets = draw.chance(0.1);
        }
        draw.input(ids, dtype)
    }

    pub fn loss_dims(&self, logits: &[usize]) -> Vec<usize> {
        match self.reduction {
            Some(Reduction::None) => {
                kept_dims(logits, &[self.class_dim.unwrap_or(logits.len() - 1)], false)
            }
            _ => vec![],
        }
    }

    /// The upstream gradient that the `loss_and_…` methods stand for.
    pub fn scaled_upstream(&self) -> Array {
        Array::full(&[], self.grad_scale.unwrap_or(1.0))
    }

    pub fn op(&self, stage: &mut Stage) -> Result<CrossEntropy> {
        let mut op = CrossEntropy::new();
        op = self.class_dim.into_iter().fold(op, CrossEntropy::class_dim);
        op = self.reduction.into_iter().fold(op, CrossEntropy::reduction);
        op = self
            .ignore_index
            .into_iter()
            .fold(op, CrossEntropy::ignore_index);
        op = self
            .label_smoothing
            .into_iter()
            .fold(op, CrossEntropy::label_smoothing);
        op = self.scale.into_iter().fold(op, CrossEntropy::scale);
        op = self.softcap.into_iter().fold(op, CrossEntropy::softcap);
        op = self.z_loss.into_iter().fold(op, CrossEntropy::z_loss);
        op = self
            .grad_scale
            .into_iter()
            .fold(op, CrossEntropy::grad_scale);
        op = if self.check_targets {
            op.check_targets()
        } else {
            op
        };
        op = self.sharded.iter().fold(op, |op, (group, classes)| {
            op.sharded(group.clone(), classes)
        });
        op = stage.set(op, CrossEntropy::row_weights, &self.row_weights)?;
        stage.set(op, CrossEntropy::class_weights, &self.class_weights)
    }
}

#[derive(Clone, Debug)]
pub struct LossCase {
    pub logits: Input,
    pub targets: Input,
    pub options: LossOptions,
    /// With one, `bwd` is checked as well as `loss_and_grad`.
    pub upstream: Option<Input>,
}

impl LossCase {
    pub fn new(logits: Input, targets: Input, options: LossOptions) -> Self {
        Self {
            logits,
            targets,
            options,
            upstream: None,
        }
    }

    pub fn plain(draw: &mut Draw, rows: usize, classes: usize, dtype: DType) -> Self {
        let targets = Input::new(draw.whole(&[rows], classes.saturating_sub(1)), DType::U32);
        Self::new(
            draw.normal_input(&[rows, classes], 3.0, dtype),
            targets,
            LossOptions::default(),
        )
    }

    pub fn with_every_option(draw: &mut Draw, rows: usize, classes: usize, dtype: DType) -> Self {
        let mut case = Self::plain(draw, rows, classes, dtype);
        case.targets.dtype = DType::I64;
        case.targets
            .array
            .values
            .iter_mut()
            .skip(1)
            .step_by(4)
            .for_each(|id| *id = -100.0);
        case.options = LossOptions::all(draw, classes);
        case.upstream = Some(Input::new(draw.uniform(&[], 1.0, 4.0), wide(dtype)));
        case
    }

    /// Rows of the targets sum to about 1, but nothing may count on it.
    pub fn with_probabilities(mut self, draw: &mut Draw) -> Self {
        let classes = self.logits.dims()[self.class_dim()];
        let mut targets = draw.uniform(self.logits.dims(), 0.0, 2.5 / (1 + classes) as f64);
        draw.sprinkle(&mut targets, 0.2, 0.0);
        self.targets = Input::new(targets, self.logits.dtype);
        self
    }

    pub fn random(draw: &mut Draw) -> Self {
        let rank = draw.one_of(&[1, 2, 2, 2, 3, 3, 4]);
        let class_dim = draw.maybe(0.35, |draw| draw.between(0, rank - 1));
        let dim = class_dim.unwrap_or(rank - 1);
        let (dims, dtype, tame) = (draw.shape(rank, dim), draw.float(), draw.chance(0.5));
        let logits = draw.logits(&dims, &[dim], tame);
        let logits = draw.input(logits, dtype);
        let mut options = LossOptions {
            class_dim,
            ..LossOptions::random(draw, dims[dim], tame)
        };
        let targets = options.draw_ids(draw, &logits.array);
        let upstream = Some(draw.upstream(&options.loss_dims(&dims), wide(dtype)));
        let mut case = Self {
            logits,
            targets,
            options,
            upstream,
        };
        case.options
            .draw_row_weights(draw, &kept_dims(&dims, &[dim], false));
        if draw.chance(0.3) {
            case = case.with_probabilities(draw);
            case.options.ignore_index = None;
            let mut targets = case.targets.array;
            if draw.chance(0.7) {
                // With no weight on the banned classes, the loss stays finite.
                let pairs = targets.values.iter_mut().zip(&case.logits.array.values);
                pairs.for_each(|(q, x)| *q *= f64::from(x.is_finite()));
            }
            let dtype = draw.one_of(&[dtype, DType::F32]);
            case.targets = draw.input(targets.clone(), dtype);
            // Equal logits and a broadcast target agree, which leaves no gradient but rounding.
            if case.gradient_norm(None) < 1e-9 {
                case.targets = Input::new(targets, dtype);
            }
        }
        // Against a uniform target, level rows have a gradient of 0 only because its terms cancel,
        // and a bound relative to the norm says nothing of that.
        if case.options.label_smoothing == Some(1.0)
            && case.gradient_norm(Some(1.0)) < 0.02 * case.gradient_norm(None)
        {
            case.options.label_smoothing = Some(0.6);
        }
        case
    }

    fn gradient_norm(&self, label_smoothing: Option<f64>) -> f64 {
        let options = LossOptions {
            label_smoothing,
            row_weights: None,
            ..self.options.clone()
        };
        let loss = reference::loss(
            &options,
            &self.logits.array,
            &self.targets,
            &Array::full(&[], 1.0),
        );
        loss.d_logits.norm()
    }

    pub fn class_dim(&self) -> usize {
        self.options
            .class_dim
            .unwrap_or(self.logits.dims().len() - 1)
    }
}

impl Case for LossCase {
    fn prepare(&self, stage: &mut Stage) -> Result<Call> {
        let (op, tracked) = (self.options.op(stage)?, self.upstream.is_some());
        let logits = stage.track(&self.logits, tracked)?.0;
        let targets = stage
            .track(&self.targets, tracked && self.targets.dtype.is_float())?
            .0;
        let upstream = stage.place_if(&self.upstream)?;
        Ok(Box::new(move || {
            let loss = logits.apply_op2(&targets, op.clone())?;
            let (fused_loss, fused_gradient) = op.loss_and_grad(&logits, &targets)?;
            ensure!(
                !fused_loss.track_op() && !fused_gradient.track_op(),
                "loss_and_grad made a graph"
            );
            let mut results = vec![loss.clone(), fused_loss, fused_gradient];
            if let Some(upstream) = &upstream {
                let (d_logits, d_targets) = op.bwd(&logits, &targets, &loss, upstream)?;
                results.push(gradient(d_logits)?);
                if targets.dtype().is_float() {
                    results.push(gradient(d_targets)?);
                }
            }
            Ok(results)
        }))
    }

    fn wants(&self) -> Vec<Want> {
        let (dtype, cap) = (self.logits.dtype, self.options.softcap);
        let under = |upstream: &Array| {
            reference::loss(&self.options, &self.logits.array, &self.targets, upstream)
        };
        let fused = under(&self.options.scaled_upstream());
        let gradient = |array, dtype, name| {
            let want = Want::gradient(array, dtype, cap, 0.0);
            want.exact_where(&|i| fused.dropped[i]).named(name)
        };
        let loss = Want::logarithm(fused.loss, wide(dtype), cap);
        let mut wants = vec![
            loss.clone().named("loss"),
            loss.named("loss of loss_and_grad"),
            gradient(fused.d_logits, dtype, "gradient of loss_and_grad"),
        ];
        if let Some(upstream) = &self.upstream {
            let backward = under(&upstream.array);
            wants.push(gradient(backward.d_logits, dtype, "gradient of bwd"));
            if self.targets.dtype.is_float() {
                wants.push(gradient(
                    backward.d_targets,
                    self.targets.dtype,
                    "gradient of the targets",
                ));
            }
        }
        wants
    }
}
