//! The options of `CrossEntropy`, one at a time against written answers, and then in every combination.

use anyhow::Result;
use candle_core::DType::{BF16, F16, F32, I32, I64, U8, U32};
use candle_fused::{CrossEntropy, Reduction, cross_entropy};

use crate::cases::three_rows;
use crate::harness::{Backend, Draw, Failures, INF, NAN, gradient_of, refused, wide};
use crate::ops::{LossCase, LossOptions};

on_every_backend!(
    reductions,
    a_setter_replaces_its_value,
    smoothing_meets_an_ignored_row,
    weights_set_the_divisor,
    z_loss_goes_by_the_rows_kept,
    grad_scale_touches_the_fused_gradient_only,
    nothing_to_average,
    an_ignored_row_may_hold_anything,
    ignore_index_is_compared_with_no_wrapping,
    class_ids_out_of_range,
    every_combination_of_options,
    many_short_rows,
);

fn each_row() -> CrossEntropy {
    CrossEntropy::new().reduction(Reduction::None)
}

fn reductions(b: &Backend) -> Result<()> {
    let (logits, ids) = three_rows(b)?;
    b.known(&[0.288726], &|| cross_entropy(&logits, &ids))?;
    b.known(&[0.577452], &|| {
        logits.apply_op2(&ids, each_row().reduction(Reduction::Sum))
    })?;
    b.known(&[0.407606, 0., 0.169846], &|| {
        logits.apply_op2(&ids, each_row())
    })?;
    b.known(&[0.407606, 0., 0.169846], &|| {
        logits.t()?.apply_op2(&ids, each_row().class_dim(0))
    })
}

fn a_setter_replaces_its_value(b: &Backend) -> Result<()> {
    let ((logits, ids), ones) = (three_rows(b)?, b.full(&[3], 1., F32)?);
    let first = each_row()
        .class_dim(9)
        .ignore_index(2)
        .label_smoothing(7.)
        .class_weights(&ids)
        .z_loss(NAN);
    let op = first
        .reduction(Reduction::Mean)
        .class_dim(1)
        .ignore_index(-100)
        .label_smoothing(0.)
        .class_weights(&ones)
        .z_loss(0.);
    b.known(&[0.288726], &|| logits.apply_op2(&ids, op.clone()))
}

fn smoothing_meets_an_ignored_row(b: &Backend) -> Result<()> {
    let (logits, ids) = three_rows(b)?;
    b.known(&[0.422059], &|| {
        logits.apply_op2(&ids, CrossEntropy::new().label_smoothing(0.1))
    })
}

fn weights_set_the_divisor(b: &Backend) -> Result<()> {
    let (logits, ids) = three_rows(b)?;
    let op = CrossEntropy::new().class_weights(&b.tensor(&[3], &[1., 5., 3.], BF16)?);
    b.known(&[(3. * 0.407606 + 0.169846) / 4.], &|| {
        logits.apply_op2(&ids, op.clone())
    })?;
    // Probabilities divide by the number of rows instead.
    let one_hot = b.tensor(&[3, 3], &[0., 0., 1., 0., 0., 0., 1., 0., 0.], F32)?;
    b.known(&[(3. * 0.407606 + 0.169846) / 3.], &|| {
        logits.apply_op2(&one_hot, op.clone())
    })
}

fn z_loss_goes_by_the_rows_kept(b: &Backend) -> Result<()> {
    let (logits, ids) = three_rows(b)?;
    let z = 0.1 * (3.407606f64.powi(2) + 2.169846f64.powi(2)) / 2.;
    let op = CrossEntropy::new().z_loss(0.1);
    b.known(&[0.288726 + z], &|| logits.apply_op2(&ids, op.clone()))?;
    let doubled = op.clone().class_weights(&b.full(&[3], 2., F32)?);
    b.known(&[0.288726 + z], &|| logits.apply_op2(&ids, doubled.clone()))?;
    let (banned, no_weight) = (b.full(&[1, 2], -INF, F32)?, b.full(&[1, 2], 0., F32)?);
    b.known(&[0.], &|| banned.apply_op2(&no_weight, op.clone()))
}

fn grad_scale_touches_the_fused_gradient_only(b: &Backend) -> Result<()> {
    let (logits, id) = (b.full(&[1, 2], 0., F32)?, b.full(&[1], 1., U8)?);
    let op = CrossEntropy::new().grad_scale(8.);
    b.known(&[2f64.ln()], &|| Ok(op.loss_and_grad(&logits, &id)?.0))?;
    b.known(&[4., -4.], &|| Ok(op.loss_and_grad(&logits, &id)?.1))?;
    b.known(&[0.5, -0.5], &|| {
        gradient_of(&logits, &|logits| logits.apply_op2(&id, op.clone()))
    })
}

fn nothing_to_average(b: &Backend) -> Result<()> {
    let logits = three_rows(b)?.0;
    let every_option = CrossEntropy::new().label_smoothing(0.1).z_loss(0.1);
    let no_weight = CrossEntropy::new().class_weights(&b.tensor(&[3], &[1., 0., 1.], F32)?);
    for (id, op) in [
        (-100., CrossEntropy::new()),
        (-100., every_option),
        (1., no_weight.label_smoothing(0.1)),
    ] {
        let ids = b.full(&[3], id, I64)?;
        b.known(&[0.], &|| logits.apply_op2(&ids, op.clone()))?;
        b.known(&[0.; 9], &|| Ok(op.loss_and_grad(&logits, &ids)?.1))?;
        b.known(&[0.; 9], &|| {
            gradient_of(&logits, &|logits| logits.apply_op2(&ids, op.clone()))
        })?;
    }
    Ok(())
}

fn an_ignored_row_may_hold_anything(b: &Backend) -> Result<()> {
    let (logits, ids) = (
        b.tensor(&[2, 2], &[NAN, INF, 0., 0.], F32)?,
        b.tensor(&[2], &[-100., 0.], I32)?,
    );
    let upstream = b.tensor(&[2], &[NAN, 1.], F32)?;
    b.known(&[2f64.ln()], &|| cross_entropy(&logits, &ids))?;
    b.known(&[0., 0., -0.5, 0.5], &|| {
        gradient_of(&logits, &|logits| {
            logits.apply_op2(&ids, each_row())? * &upstream
        })
    })
}

fn ignore_index_is_compared_with_no_wrapping(b: &Backend) -> Result<()> {
    let (logits, kept, all_ones) = (b.full(&[1, 256], 0., F32)?, 256f64.ln(), u32::MAX.into());
    for (id, dtype, ignore_index, answer) in [
        (-100., I32, None, 0.),
        (all_ones, U32, None, 0.),
        (all_ones, I64, None, 0.),
        (156., U8, None, kept),
        (255., U8, None, kept),
        (255., U8, Some(-1), kept),
        (255., U8, Some(255), 0.),
        (0., U32, Some(1 << 32), kept),
        (0., I32, Some(1 << 32), kept),
        (-1., I32, Some(-1), 0.),
    ] {
        let (ids, op) = (
            b.full(&[1], id, dtype)?,
            ignore_index
                .into_iter()
                .fold(each_row(), CrossEntropy::ignore_index),
        );
        b.known(&[answer], &|| logits.apply_op2(&ids, op.clone()))?;
    }
    Ok(())
}

fn class_ids_out_of_range(b: &Backend) -> Result<()> {
    let logits = b.full(&[2, 2], 0., F32)?;
    for (id, dtype, ignore_index) in [
        (-1i64, I64, None),
        (-1, I32, None),
        (2, U8, None),
        (2, U32, None),
        (1 << 40, I64, None),
        (-100, I64, Some(7)),
        (u32::MAX.into(), U32, Some(-1)),
    ] {
        let ids = b.tensor(&[2], &[0., id as f64], dtype)?;
        let op = ignore_index
            .into_iter()
            .fold(CrossEntropy::new(), CrossEntropy::ignore_index);
        let words = ["cross_entropy: ", &format!("id {id} in row 1"), "2 classes"];
        refused(logits.apply_op2(&ids, op.clone().check_targets()), &words);
        refused(
            op.clone().check_targets().loss_and_grad(&logits, &ids),
            &words,
        );
        if b.is_gpu() {
            b.known(&[2f64.ln(), NAN], &|| {
                logits.apply_op2(&ids, op.clone().reduction(Reduction::None))
            })?;
            b.known(&[NAN], &|| logits.apply_op2(&ids, op.clone()))?;
            b.known(&[-0.25, 0.25, NAN, NAN], &|| {
                Ok(op.loss_and_grad(&logits, &ids)?.1)
            })?;
        } else {
            refused(logits.apply_op2(&ids, op.clone()), &words);
            refused(op.loss_and_grad(&logits, &ids), &words);
        }
    }
    let (logits, ids) = three_rows(b)?;
    b.known(&[0.288726], &|| {
        logits.apply_op2(&ids, CrossEntropy::new().check_targets())
    })
}

fn every_combination_of_options(b: &Backend) -> Result<()> {
    let (draw, mut failures) = (&mut Draw::new(b, 0), Failures::default());
    for choice in (0..3 << 7).step_by(b.size(1, 11)) {
        let set = |option: u32| choice >> option & 1 == 1;
        let dtype = draw.one_of(&[F32, F32, F16, BF16]);
        let mut case = LossCase::with_every_option(draw, 6, 19, dtype);
        let all = case.options;
        case.options = LossOptions {
            reduction: Some([Reduction::Mean, Reduction::Sum, Reduction::None][choice >> 7]),
            label_smoothing: all.label_smoothing.filter(|_| set(0)),
            class_weights: all.class_weights.filter(|_| set(1)),
            scale: all.scale.filter(|_| set(2)),
            softcap: all.softcap.filter(|_| set(3)),
            z_loss: all.z_loss.filter(|_| set(4)),
            grad_scale: all.grad_scale.filter(|_| set(5)),
            ..all
        };
        case.upstream =
            Some(draw.normal_input(&case.options.loss_dims(&[6, 19]), 1.0, wide(dtype)));
        let case = if set(6) {
            case.with_probabilities(draw)
        } else {
            case
        };
        failures.note(b.planned().check(&case));
    }
    failures.finish()
}

/// More rows than a grid's second dim holds, and a mean that is itself a long reduction.
fn many_short_rows(b: &Backend) -> Result<()> {
    let case = LossCase::with_every_option(&mut Draw::new(b, 0), b.size(200_003, 5_003), 3, F32);
    b.planned().check(&case)
}
