//! Each set of options that CUDA compiles a variant for, at short and at long rows.

use anyhow::Result;
use candle_core::DType::{BF16, F16, F32, U8};

use crate::harness::{Backend, Draw, Failures, INF, Input, NAN, View, wide};
use crate::ops::{LossCase, LossOptions, SoftmaxCase};

on_every_backend!(
    of_a_softmax,
    of_a_loss,
    of_a_cap_far_past_its_bend,
    of_a_cap_with_a_large_grad_scale,
    masks_that_are_packed_first,
    a_large_mask_that_is_broadcast
);

fn of_a_softmax(b: &Backend) -> Result<()> {
    b.each_of(64, &|set| {
        let (draw, has) = (&mut Draw::new(b, set as u64), |bit: usize| {
            set >> bit & 1 == 1
        });
        let mut failures = Failures::default();
        for dtype in [F32, F16, BF16]
            .into_iter()
            .skip(b.size(0, set % 3))
            .take(b.size(3, 1))
        {
            for keys in [61, b.size(5003, 300)] {
                let mut all = SoftmaxCase::with_every_option(draw, 3, keys, dtype);
                if let Some(mask) = &mut all.mask {
                    draw.sprinkle(&mut mask.array, 0.1, -INF);
                    mask.dtype = if has(4) { F32 } else { dtype };
                }
                let case = SoftmaxCase {
                    keep_where: all.keep_where.filter(|_| has(0)),
                    mask: all.mask.filter(|_| has(1)),
                    alibi: all.alibi.filter(|_| has(2)),
                    softcap: all.softcap.filter(|_| has(3)),
                    output_dtype: has(5).then_some(if dtype == F32 { BF16 } else { F32 }),
                    drop_where: None,
                    ..all
                };
                // What is dropped may hold anything.
                let (mut case, scores) = (case.clone(), crate::reference::softmax::scores(&case));
                let pairs = case.xs.array.values.iter_mut().zip(scores.values);
                pairs
                    .filter(|(_, z)| *z == -INF)
                    .step_by(50)
                    .for_each(|(x, _)| *x = NAN);
                failures.note(b.planned().check(&case.with_gradient(draw)));
            }
        }
        failures.finish()
    })
}

fn of_a_loss(b: &Backend) -> Result<()> {
    b.each_of(32, &|set| {
        let (draw, has) = (&mut Draw::new(b, set as u64), |bit: usize| {
            set >> bit & 1 == 1
        });
        let mut failures = Failures::default();
        for dtype in [F32, F16, BF16]
            .into_iter()
            .skip(b.size(0, set % 3))
            .take(b.size(3, 1))
        {
            for classes in [77, b.size(70_001, 900)] {
                let mut case = LossCase::with_every_option(draw, 3, classes, dtype);
                case.options = LossOptions {
                    label_smoothing: case.options.label_smoothing.filter(|_| has(0)),
                    class_weights: case.options.class_weights.filter(|_| has(1)),
                    softcap: case.options.softcap.filter(|_| has(2)),
                    ..case.options
                };
                if has(3) {
                    case = case.with_probabilities(draw);
                    case.targets.dtype = if has(4) { F32 } else { dtype };
                } else if has(4) {
                    draw.sprinkle(&mut case.logits.array, 0.05, -INF);
                }
                failures.note(b.planned().check(&case));
            }
        }
        failures.finish()
    })
}

/// Rows that a cap flattens in part, that are confident, banned throughout, or hold a NaN or +inf.
fn of_a_cap_far_past_its_bend(b: &Backend) -> Result<()> {
    let (draw, mut failures, classes) = (&mut Draw::new(b, 0), Failures::default(), 200);
    for dtype in [F16, BF16] {
        for (cap, special) in [(0.5, -INF), (30.0, NAN), (64.0, INF), (30.0, -INF)] {
            let mut case = LossCase::plain(draw, 5, classes, dtype);
            case.logits = draw.normal_input(&[5, classes], 3.0 * cap, dtype);
            let values = &mut case.logits.array.values;
            values[..classes].fill(-INF);
            values[classes..2 * classes].fill(-2.0);
            values[classes + case.targets.array.values[1] as usize] = 20.0;
            values[2 * classes + 9] = special;
            case.options.softcap = Some(cap);
            case.options.reduction = Some(candle_fused::Reduction::None);
            case.upstream = Some(Input::new(draw.uniform(&[5], -2.0, 2.0), wide(dtype)));
            failures.note(b.check(&case));
        }
    }
    failures.finish()
}

/// Every gradient of these confident rows is far below f16's range until it is scaled.
fn of_a_cap_with_a_large_grad_scale(b: &Backend) -> Result<()> {
    let (draw, classes) = (&mut Draw::new(b, 0), 64);
    for (gap, grad_scale) in [(18.0, 6e4), (30.0, 1e9)] {
        let mut case = LossCase::plain(draw, 1, classes, F16);
        let target = case.targets.array.values[0] as usize;
        case.logits.array.values.fill(-gap / 2.0);
        case.logits.array.values[target] = gap / 2.0;
        (case.options.softcap, case.options.grad_scale) = (Some(60.0), Some(grad_scale));
        b.check(&case)?;
    }
    Ok(())
}

/// They are small beside the scores, and not dense along the keys.
fn masks_that_are_packed_first(b: &Backend) -> Result<()> {
    let draw = &mut Draw::new(b, 0);
    let transposed = View::default().depth(0, 1);
    let case = SoftmaxCase {
        mask: Some(
            draw.normal_input(&[64, 515], 1.0, BF16)
                .viewed(transposed.clone()),
        ),
        keep_where: Some(Input::new(draw.whole(&[64, 1], 5), U8)),
        drop_where: Some(Input::new(draw.whole(&[64, 515], 1), U8).viewed(transposed)),
        ..SoftmaxCase::new(draw.normal_input(&[8, 64, 515], 2.0, BF16))
    };
    b.planned().check(&case.with_gradient(draw))
}

/// A GPU takes its repeats side by side.
fn a_large_mask_that_is_broadcast(b: &Backend) -> Result<()> {
    let (draw, queries) = (&mut Draw::new(b, 0), b.size(2101, 21));
    let case = SoftmaxCase {
        mask: Some(draw.normal_input(&[queries, 1000], 1.0, BF16)),
        ..SoftmaxCase::new(draw.normal_input(&[3, queries, 1000], 2.0, BF16))
    };
    b.planned().check(&case.with_gradient(draw))
}
