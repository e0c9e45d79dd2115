use anyhow::Result;
use candle_core::CustomOp1;
use candle_fused::Moments;

use super::{draw_reduction, gradient, kept_dims};
use crate::harness::{Array, Call, Case, Draw, INF, Input, NAN, Stage, Want, rows, wide};
use crate::reference::moments as reference;

#[derive(Clone, Debug, Default)]
pub struct MomentsCase {
    pub xs: Input,
    /// `None` stands for `Moments::all()`.
    pub dims: Option<Vec<usize>>,
    pub correction: Option<usize>,
    pub keepdim: bool,
    /// Shaped as the stacked result.
    pub upstream: Option<Input>,
}

impl MomentsCase {
    pub fn new(xs: Input, dims: &[usize]) -> Self {
        Self {
            xs,
            dims: Some(dims.to_vec()),
            ..Self::default()
        }
    }

    pub fn with_gradient(mut self, draw: &mut Draw) -> Self {
        self.upstream = Some(draw.normal_input(&self.stacked_dims(), 1.0, wide(self.xs.dtype)));
        self
    }

    pub fn random(draw: &mut Draw) -> Self {
        let ((shape, dims), dtype) = (draw_reduction(draw), draw.float());
        let mut case = Self {
            xs: Input::new(draw.normal(&shape, 1.0), dtype),
            dims: draw.maybe(0.85, |_| dims),
            correction: draw.maybe(0.5, |draw| draw.one_of(&[0, 1, 1, 5])),
            keepdim: draw.chance(0.5),
            upstream: None,
        };
        let (mut xs, poisoning) = (case.xs.array.clone(), draw.chance(0.15));
        let rows = rows(&shape, &case.reduced());
        for row in rows.iter().filter(|row| !row.is_empty()) {
            let offset = draw.one_of(&[0.0, 0.0, 0.1, -30.0, 1e4]);
            let deviation = draw.one_of(&[0.0, 1.0, 1.0, 1.0, 20.0]);
            row.iter()
                .for_each(|&i| xs.values[i] = offset + deviation * xs.values[i]);
            // The first value is the likely pivot of a one-pass algorithm, and the worst as an outlier.
            let anywhere = draw.one_of(row);
            let spot = draw.one_of(&[row[0], anywhere]);
            if draw.chance(0.15) {
                xs.values[spot] += 500.0;
            } else if poisoning && draw.chance(0.3) {
                xs.values[spot] = draw.one_of(&[NAN, INF, -INF]);
            }
        }
        case.xs = draw.input(xs, dtype);
        // Nothing is promised of the gradient of a variance that is not finite.
        if !poisoning
            && rows
                .iter()
                .all(|row| row.len() > case.correction.unwrap_or(0))
        {
            case.upstream = Some(draw.upstream(&case.stacked_dims(), wide(dtype)));
        }
        case
    }

    fn reduced(&self) -> Vec<usize> {
        self.dims
            .clone()
            .unwrap_or_else(|| (0..self.xs.dims().len()).collect())
    }

    fn stacked_dims(&self) -> Vec<usize> {
        [
            vec![2],
            kept_dims(self.xs.dims(), &self.reduced(), self.keepdim),
        ]
        .concat()
    }
}

impl Case for MomentsCase {
    fn prepare(&self, stage: &mut Stage) -> Result<Call> {
        let op = self.dims.clone().map_or_else(Moments::all, Moments::new);
        let op = self.correction.into_iter().fold(op, Moments::correction);
        let op = if self.keepdim { op.keepdim(true) } else { op };
        let xs = stage.track(&self.xs, self.upstream.is_some())?.0;
        let upstream = stage.place_if(&self.upstream)?;
        Ok(Box::new(move || {
            let ((mean, variance), stacked) = (op.compute(&xs)?, xs.apply_op1(op.clone())?);
            let mut results = vec![mean, variance, stacked.clone()];
            if let Some(upstream) = &upstream {
                results.push(gradient(op.bwd(&xs, &stacked, upstream)?)?);
            }
            Ok(results)
        }))
    }

    fn wants(&self) -> Vec<Want> {
        let (xs, reduced, correction) =
            (&self.xs.array, self.reduced(), self.correction.unwrap_or(0));
        let (dims, dtype) = (self.stacked_dims(), wide(self.xs.dtype));
        let rows = reference::moments(xs, &reduced, correction);
        let column = |field: fn(&reference::Row) -> f64| {
            Array::new(&dims[1..], rows.iter().map(field).collect())
        };
        let mean = Want::mean(
            column(|row| row.mean),
            dtype,
            &column(|row| row.deviation).values,
        );
        let variance = Want::variance(column(|row| row.variance), dtype);
        let stacked = Want {
            name: "stacked moments",
            array: Array::new(
                &dims,
                [&*mean.array.values, &variance.array.values].concat(),
            ),
            allowed: [&*mean.allowed, &variance.allowed].concat(),
            ..mean
        };
        let mut wants = vec![mean, variance, stacked];
        if let Some(upstream) = &self.upstream {
            let dx = reference::gradient(xs, &reduced, correction, &upstream.array.values);
            wants.push(Want::gradient(dx, self.xs.dtype, None, 0.0));
        }
        wants
    }
}
