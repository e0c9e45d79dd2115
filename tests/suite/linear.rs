//! `LinearCrossEntropy`: slices, half precision, and the ways to a gradient.

use anyhow::{Context, Result};
use candle_core::DType::{BF16, F16, F32, I64};
use candle_core::Var;
use candle_fused::{CrossEntropy, LinearCrossEntropy, Reduction, linear_cross_entropy};

use crate::harness::{
    Array, Backend, Case, Draw, Failures, INF, Input, Stage, View, gradient_of, refused, round,
};
use crate::ops::LinearCase;
use crate::reference;

on_every_backend!(
    a_small_layer,
    through_backward,
    any_number_of_slices,
    half_precision_over_many_slices,
    logits_may_be_rounded_to_a_half,
    the_divisor_does_not_underflow_in_f16,
    loss_scaling_in_f16,
    a_bias_bans_classes,
    a_transposed_weight,
    a_small_budget_says_how_much_is_needed,
    class_ids_out_of_range,
);

fn a_small_layer(b: &Backend) -> Result<()> {
    // The logits are [1, 2, 3] and [3, 2, 1].
    let hidden = b.tensor(&[2, 2], &[1., 0., 0., 1.], F32)?;
    let (weight, ids) = (
        b.tensor(&[3, 2], &[1., 3., 2., 2., 3., 1.], F32)?,
        b.tensor(&[2], &[2., 0.], I64)?,
    );
    b.known(&[0.407606], &|| {
        linear_cross_entropy(&hidden, &weight, &ids)
    })?;
    let d_hidden = [-0.212395, 0.212395, 0.212395, -0.212395];
    let d_weight = [0.045015, -0.167380, 0.122364, 0.122364, -0.167380, 0.045015];
    b.known(&d_hidden, &|| {
        gradient_of(&hidden, &|hidden| {
            linear_cross_entropy(hidden, &weight, &ids)
        })
    })?;
    b.known(&d_weight, &|| {
        gradient_of(&weight, &|weight| {
            linear_cross_entropy(&hidden, weight, &ids)
        })
    })?;
    let op = LinearCrossEntropy::new(CrossEntropy::new());
    let carry_on =
        |hidden: &_| (hidden * op.loss_and_hidden_grad(hidden, &weight, &ids)?.1)?.sum_all();
    b.known(&d_hidden, &|| gradient_of(&hidden, &carry_on))
}

fn through_backward(b: &Backend) -> Result<()> {
    for &dtype in b.floats() {
        let case = LinearCase::with_every_option(&mut Draw::new(b, 0), [150, 16, 37], dtype);
        let (stage, wants) = (&mut Stage::new(&b.device), case.wants());
        let (op, ids, upstream) = (
            case.op(stage)?,
            stage.place(&case.targets)?,
            stage.place_if(&case.upstream)?,
        );
        let hidden = Var::from_tensor(&stage.place(&case.hidden)?)?;
        let weight = Var::from_tensor(&stage.place(&case.weight)?)?;
        let loss = hidden.apply_op3(&weight, &ids, op)?;
        let grads = (loss * upstream.context("every option is set")?)?.backward()?;
        for (variable, want) in [hidden, weight].iter().zip(&wants[6..]) {
            want.check(grads.get(variable).context("no gradient")?)
                .with_context(|| case.describe())?;
        }
    }
    Ok(())
}

fn any_number_of_slices(b: &Backend) -> Result<()> {
    let (draw, mut failures) = (&mut Draw::new(b, 0), Failures::default());
    let (rows, classes) = (b.size(97, 29), 40);
    for &dtype in b.floats() {
        for slice in [1, 2, 7, rows / 14, rows / 7 + 2, rows - 1, rows, 1000] {
            let mut case = LinearCase::with_every_option(draw, [rows, 16, classes], dtype);
            case.scratch_bytes = Some(slice * classes * dtype.size_in_bytes());
            failures.note(b.planned().check(&case));
        }
    }
    failures.finish()
}

/// Every row pushes the weight's gradient the same way, so a sum kept in a half would stall.
fn half_precision_over_many_slices(b: &Backend) -> Result<()> {
    let (draw, mut failures) = (&mut Draw::new(b, 0), Failures::default());
    for dtype in [F16, BF16] {
        for (rows, slice) in [
            (1024, 160),
            (1024, 84),
            (b.size(6000, 1200), 64),
            (b.size(1500, 300), 2),
        ] {
            let mut case = LinearCase::new(draw, &[rows], 8, 24, dtype);
            case.hidden.array = case.hidden.array.map(f64::abs);
            case.targets.array = draw.whole(&[rows], 2);
            case.scratch_bytes = Some(slice * 24 * 2);
            failures.note(b.planned().check(&case));
        }
    }
    failures.finish()
}

/// On ordinary values. Rounding moves the target's logit and the log-sum-exp, each by at most the
/// largest rounding error of the row.
fn logits_may_be_rounded_to_a_half(b: &Backend) -> Result<()> {
    let draw = &mut Draw::new(b, 0);
    let (rows, width, classes) = (b.size(200, 20), 128, b.size(1001, 101));
    for dtype in [F16, BF16] {
        let mut case = LinearCase {
            hidden: draw.normal_input(&[rows, width], 1.0, dtype),
            weight: draw.normal_input(&[classes, width], 0.1, dtype),
            ..LinearCase::new(draw, &[rows], 0, classes, dtype).in_slices()
        };
        case.options.reduction = Some(Reduction::None);
        let rounding = reference::linear::logits(&case).map(|v| (v - round(v, dtype)).abs());
        let mut wants = case.wants();
        for loss in wants
            .iter_mut()
            .filter(|want| want.name.starts_with("loss"))
        {
            for (allowed, row) in loss.allowed.iter_mut().zip(rounding.values.chunks(classes)) {
                *allowed += 2.0 * row.iter().copied().fold(0.0, f64::max);
            }
        }
        let got = case.prepare(&mut Stage::new(&b.device))?()?;
        crate::harness::compare(&got, &wants).with_context(|| case.describe())?;
    }
    Ok(())
}

/// A probability over the number of rows lies among the last subnormals of f16, but their sum does not.
fn the_divisor_does_not_underflow_in_f16(b: &Backend) -> Result<()> {
    let (rows, classes) = (b.size(8192, 2048), b.size(512, 256));
    let mut case = LinearCase::new(&mut Draw::new(b, 0), &[rows], 2, classes, F16);
    case.hidden.array = Array::full(&[rows, 2], 1.0);
    case.targets.array = Array::full(&[rows], 0.0);
    let got = case.prepare(&mut Stage::new(&b.device))?()?;
    let wants = case.wants();
    crate::harness::compare(&got, &wants)?;
    // The target's row would hide the others in the norm.
    let others = wants[3].array.narrow(0, 1, classes - 1);
    crate::harness::Want::gradient(others, F16, None, 0.0).check(&got[3].narrow(
        0,
        1,
        classes - 1,
    )?)
}

/// The scaled gradients fit an f16, though the scaled gradient of a logit alone may not.
fn loss_scaling_in_f16(b: &Backend) -> Result<()> {
    let draw = &mut Draw::new(b, 0);
    for scale in [1024.0, 65_536.0, 1_048_576.0] {
        let mut case = LinearCase::new(draw, &[b.size(700, 200)], 8, 50, F16).in_slices();
        case.options.grad_scale = Some(scale);
        case.upstream = Some(Input::of(&[], &[scale], F32));
        b.planned().check(&case)?;
    }
    Ok(())
}

fn a_bias_bans_classes(b: &Backend) -> Result<()> {
    let draw = &mut Draw::new(b, 0);
    for &dtype in b.floats() {
        let mut case = LinearCase::new(draw, &[70], 8, 21, dtype).in_slices();
        case.bias = Some(Input::new(
            Array::from_fn(&[21], |c| if c < 15 { 0.5 } else { -INF }),
            F32,
        ));
        case.targets.array = draw.whole(&[70], 14);
        case.options.softcap = Some(20.0);
        b.check(&case)?;
    }
    Ok(())
}

fn a_transposed_weight(b: &Backend) -> Result<()> {
    let draw = &mut Draw::new(b, 0);
    let transposed = View::default().depth(0, 1);
    for &dtype in b.floats() {
        let mut case = LinearCase::with_every_option(draw, [b.size(1400, 150), 24, 33], dtype);
        case.weight.view = transposed.clone();
        b.planned().check(&case)?;
        case.hidden.view = transposed.clone();
        b.planned().check(&case)?;
    }
    Ok(())
}

fn a_small_budget_says_how_much_is_needed(b: &Backend) -> Result<()> {
    let mut case = LinearCase::new(&mut Draw::new(b, 0), &[5], 8, 1001, BF16);
    case.scratch_bytes = Some(100);
    let error = case.prepare(&mut Stage::new(&b.device))?()
        .err()
        .context("no error")?
        .to_string();
    let needed = error.strip_prefix("linear_cross_entropy: scratch_bytes must be at least ");
    let needed: usize = needed
        .and_then(|rest| rest.split(' ').next()?.parse().ok())
        .context(error.clone())?;
    case.scratch_bytes = Some(needed);
    b.check(&case)?;
    case.scratch_bytes = Some(needed - 1);
    assert!(
        case.prepare(&mut Stage::new(&b.device))?().is_err(),
        "{needed} is more than it needs"
    );
    Ok(())
}

fn class_ids_out_of_range(b: &Backend) -> Result<()> {
    let mut case = LinearCase::new(&mut Draw::new(b, 0), &[100], 8, 9, F32).in_slices();
    case.targets.array.values[77] = 9.0;
    case.options.reduction = Some(Reduction::None);
    if b.is_gpu() {
        b.check(&case)?;
        case.options.check_targets = true;
    }
    let stage = &mut Stage::new(&b.device);
    let (op, hidden, weight, ids) = (
        case.op(stage)?,
        stage.place(&case.hidden)?,
        stage.place(&case.weight)?,
        stage.place(&case.targets)?,
    );
    let words = ["linear_cross_entropy: ", "id 9 in row 77", "9 classes"];
    refused(op.loss_and_grads(&hidden, &weight, &ids), &words);
    refused(hidden.apply_op3(&weight, &ids, op), &words);
    Ok(())
}
