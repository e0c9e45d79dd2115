//! Rows of many short segments, which a GPU walks as subrows.

use anyhow::Result;

use crate::harness::{Backend, Draw, Failures, Input, View, wide};
use crate::ops::{LogSumExpCase, MomentsCase, SoftmaxAllCase};

on_every_backend!(of_small_feature_maps, of_a_narrowed_matrix);

fn of_small_feature_maps(b: &Backend) -> Result<()> {
    let (draw, mut failures) = (&mut Draw::new(b, 0), Failures::default());
    for &dtype in b.floats() {
        for dims in [
            [b.size(700, 50), 4, 49],
            [b.size(3000, 40), 19, 4],
            [33, 2, 16],
        ] {
            let xs = draw.normal(&dims, 1.0);
            let offset = if wide(dtype) == dtype { 1e4 } else { 3.0 };
            let far = Input::new(xs.map(|x| x + offset), dtype);
            failures.note(b.check(&MomentsCase::new(far, &[0, 2]).with_gradient(draw)));
            failures.note(b.check(&LogSumExpCase {
                xs: Input::new(xs, dtype),
                dims: vec![0, 2],
                upstream: Some(draw.normal_input(&dims[1..2], 1.0, wide(dtype))),
            }));
        }
    }
    failures.finish()
}

fn of_a_narrowed_matrix(b: &Backend) -> Result<()> {
    let (draw, mut failures) = (&mut Draw::new(b, 0), Failures::default());
    for &dtype in b.floats() {
        for (cols, padding) in [(3, 1), (4, 4)] {
            let dims = [b.size(20_000, 300), cols];
            let xs = draw
                .normal_input(&dims, 2.0, dtype)
                .viewed(View::default().padded(1, padding));
            failures.note(b.check(&MomentsCase::new(xs.clone(), &[0, 1]).with_gradient(draw)));
            let upstream = Some(draw.normal_input(&dims, 1.0, dtype));
            failures.note(b.check(&SoftmaxAllCase { xs, upstream }));
        }
    }
    failures.finish()
}
