//! The two functions that have no public op, so that their gradients come through `backward()`.

use anyhow::Result;
use candle_core::Tensor;

use super::{SoftmaxCase, draw_reduction, gradient, kept_dims};
use crate::harness::{Array, Call, Case, Draw, INF, Input, Stage, Want, wide};
use crate::reference::softmax as reference;

type Function = Box<dyn Fn(&Tensor) -> candle_core::Result<Tensor> + Send + Sync>;

fn through_backward(
    stage: &mut Stage,
    input: &Input,
    upstream: &Option<Input>,
    f: Function,
) -> Result<Call> {
    let (xs, storage) = stage.track(input, upstream.is_some())?;
    let (upstream, view) = (stage.place_if(upstream)?, input.view.clone());
    Ok(Box::new(move || {
        let ys = f(&xs)?;
        let Some(upstream) = &upstream else {
            return Ok(vec![ys]);
        };
        let d_storage = gradient((&ys * upstream)?.backward()?.remove(&storage))?;
        Ok(vec![ys, view.apply(&d_storage, xs.dims())?])
    }))
}

/// Candle's own backward pass adds rounding to a broadcast, and fails on an empty GPU tensor.
fn draw_upstream(
    draw: &mut Draw,
    xs: &Input,
    dims: &[usize],
    dtype: candle_core::DType,
) -> Option<Input> {
    (!xs.view.repeats() && !xs.array.values.is_empty()).then(|| draw.normal_input(dims, 1.0, dtype))
}

#[derive(Debug)]
pub struct LogSumExpCase {
    pub xs: Input,
    pub dims: Vec<usize>,
    pub upstream: Option<Input>,
}

impl LogSumExpCase {
    pub fn random(draw: &mut Draw) -> Self {
        let ((shape, dims), dtype) = (draw_reduction(draw), draw.float());
        let logits = draw.logits(&shape, &dims, false);
        let xs = draw.input(logits, dtype);
        let upstream = draw_upstream(draw, &xs, &kept_dims(&shape, &dims, false), wide(dtype));
        Self { xs, dims, upstream }
    }
}

impl Case for LogSumExpCase {
    fn prepare(&self, stage: &mut Stage) -> Result<Call> {
        let dims = self.dims.clone();
        let f = Box::new(move |xs: &Tensor| candle_fused::log_sum_exp(xs, dims.clone()));
        through_backward(stage, &self.xs, &self.upstream, f)
    }

    fn wants(&self) -> Vec<Want> {
        let (sums, lp) = reference::log_sum_exp(&self.xs.array, &self.dims);
        let sums = Array::new(&kept_dims(&lp.dims, &self.dims, false), sums);
        let mut wants = vec![Want::logarithm(sums, wide(self.xs.dtype), None)];
        if let Some(upstream) = &self.upstream {
            let dx = reference::log_sum_exp_gradient(&lp, &self.dims, &upstream.array.values);
            let want = Want::gradient(dx, self.xs.dtype, None, 0.0);
            wants.push(want.exact_where(&|i| lp.values[i] == -INF));
        }
        wants
    }
}

#[derive(Debug)]
pub struct SoftmaxAllCase {
    pub xs: Input,
    pub upstream: Option<Input>,
}

impl SoftmaxAllCase {
    pub fn random(draw: &mut Draw) -> Self {
        let (shape, dtype) = (draw_reduction(draw).0, draw.float());
        let logits = draw.logits(&shape, &Vec::from_iter(0..shape.len()), false);
        let xs = draw.input(logits, dtype);
        let upstream = draw_upstream(draw, &xs, &shape, dtype);
        Self { xs, upstream }
    }
}

impl Case for SoftmaxAllCase {
    fn prepare(&self, stage: &mut Stage) -> Result<Call> {
        through_backward(
            stage,
            &self.xs,
            &self.upstream,
            Box::new(candle_fused::softmax_all),
        )
    }

    fn wants(&self) -> Vec<Want> {
        let flat = |input: &Input| {
            Input::of(
                &[input.array.values.len()],
                &input.array.values,
                input.dtype,
            )
        };
        let upstream = self.upstream.as_ref().map(flat);
        let mut wants = SoftmaxCase {
            upstream,
            ..SoftmaxCase::new(flat(&self.xs))
        }
        .wants();
        wants
            .iter_mut()
            .for_each(|want| want.array.dims = self.xs.dims().to_vec());
        wants
    }
}
