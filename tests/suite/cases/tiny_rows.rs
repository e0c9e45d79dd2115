//! Rows that one GPU thread takes alone: along the last dim, and along one before it.

use anyhow::Result;
use candle_core::DType::{BF16, F16, F32, U8};

use crate::harness::{Backend, Draw, Failures, INF, Input, wide};
use crate::ops::{LossCase, MomentsCase, SoftmaxCase};

on_every_backend!(of_every_op);

fn of_every_op(b: &Backend) -> Result<()> {
    let (draw, mut failures, b) = (&mut Draw::new(b, 0), Failures::default(), b.planned());
    for dtype in [F32, F16, BF16] {
        for (width, inner) in [
            (2, 1),
            (3, 1),
            (8, 1),
            (16, 1),
            (2, 7),
            (9, 3),
            (19, 8),
            (22, 2),
            (29, 3),
            (32, 5),
            (33, 4),
        ] {
            let dims = [b.size(301, 37), width, inner];
            let mut xs = draw.normal(&dims, 3.0);
            failures.note(
                b.check(&MomentsCase::new(Input::new(xs.clone(), dtype), &[1]).with_gradient(draw)),
            );

            let mut loss = LossCase::plain(draw, 1, width, dtype);
            let mut ids = draw.whole(&[dims[0], inner], width - 1);
            draw.sprinkle(&mut ids, 0.2, 255.0);
            (loss.logits, loss.targets) = (Input::new(xs.clone(), dtype), Input::new(ids, U8));
            (loss.options.class_dim, loss.options.ignore_index) = (Some(1), Some(255));
            failures.note(b.check(&loss));
            loss.options.label_smoothing = Some(0.1);
            failures.note(b.check(&loss));

            draw.sprinkle(&mut xs, 0.3, -INF);
            (loss.logits, loss.options.label_smoothing) = (Input::new(xs.clone(), dtype), None);
            failures.note(b.check(&loss));
            for output_dtype in [None, Some(wide(dtype))] {
                let case = SoftmaxCase {
                    dim: Some(1),
                    output_dtype,
                    ..SoftmaxCase::new(Input::new(xs.clone(), dtype))
                };
                failures.note(b.check(&case.with_gradient(draw)));
            }
        }
    }
    failures.finish()
}
