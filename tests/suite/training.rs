//! What only trainers use: `forward_train`, row weights, logits in f32, skipped rows and sinks that learn.

use anyhow::{Context, Result, ensure};
use candle_core::DType::{BF16, F16, F32, I64, U32};
use candle_core::{Module, Tensor, Var};
use candle_fused::{CrossEntropy, LinearCrossEntropy, Reduction, Softmax};

use crate::cases::three_rows;
use crate::harness::{
    Array, Backend, Case, Draw, INF, Input, Stage, Want, bits, gradient_of, refused, rows, wide,
};
use crate::ops::{LinearCase, SoftmaxCase};
use crate::reference::{linear, softmax};

on_every_backend!(
    forward_train_gives_each_tracked_gradient,
    a_tied_head_gets_both_gradients,
    a_second_backward_gives_the_same_gradients,
    grad_scale_is_divided_out_again,
    logits_in_f32_are_not_rounded,
    rows_have_weights,
    equal_slices_add_up_within_the_bound,
    any_number_of_classes,
    sinks_learn,
    bad_arguments_are_refused,
);

fn plain() -> LinearCrossEntropy {
    LinearCrossEntropy::new(CrossEntropy::new())
}

fn forward_train_gives_each_tracked_gradient(b: &Backend) -> Result<()> {
    b.property(120, &|draw| {
        let mut case = LinearCase::random(draw);
        case.options.reduction = Some(draw.one_of(&[Reduction::Mean, Reduction::Sum]));
        case.options.draw_row_weights(draw, case.targets.dims());
        case.options.grad_scale = draw.maybe(0.5, |draw| draw.one_of(&[-2.0, 4.0]));
        let (tracked, upstream) = (
            [0; 3].map(|_| draw.chance(0.7)),
            draw.one_of(&[1.0, -0.5, 3.0]),
        );
        let (dtype, cap, stage) = (
            case.hidden.dtype,
            case.options.softcap,
            &mut Stage::new(&b.device),
        );
        let want = linear::loss(&case, &linear::logits(&case), &Array::full(&[], upstream));

        let mut inputs = vec![];
        for (input, tracked) in [&case.hidden, &case.weight]
            .into_iter()
            .chain(&case.bias)
            .zip(tracked)
        {
            let tensor = input.array.to_tensor(input.dtype, &b.device)?;
            inputs.push(if tracked {
                Var::from_tensor(&tensor)?.into_inner()
            } else {
                tensor
            });
        }
        let op = inputs
            .get(2)
            .into_iter()
            .fold(case.op(stage)?, LinearCrossEntropy::bias);
        let check = || {
            let loss = op.forward_train(
                &inputs[0],
                &inputs[1],
                &Stage::new(&b.device).place(&case.targets)?,
            )?;
            Want::logarithm(want.loss.clone(), wide(dtype), cap).check(&loss)?;
            let gradients = (loss * upstream)?.backward()?;
            for (input, want) in inputs
                .iter()
                .zip([&want.d_hidden, &want.d_weight, &want.d_bias])
            {
                ensure!(
                    gradients.get(input).is_some() == input.track_op(),
                    "the wrong inputs have gradients"
                );
                let Some(got) = gradients.get(input) else {
                    continue;
                };
                ensure!(
                    got.dtype() == input.dtype(),
                    "a gradient is in {:?}",
                    got.dtype()
                );
                // A bias may have another dtype than the logits, and the coarser sets the bound.
                let coarser = [BF16, F16, F32]
                    .into_iter()
                    .find(|it| [dtype, got.dtype()].contains(it));
                let dtype = coarser.unwrap_or(dtype);
                let got = Array::read(got)?.to_tensor(dtype, &b.device)?;
                Want::gradient(want.clone(), dtype, cap, 0.0).check(&got)?;
            }
            anyhow::Ok(())
        };
        check().with_context(|| format!("{tracked:?} {}", case.describe()))
    })
}

fn a_tied_head_gets_both_gradients(b: &Backend) -> Result<()> {
    let embedding = b.tensor(&[2, 2], &[1., 0., 0., 1.], F32)?;
    let (token, target) = (b.full(&[1], 0., U32)?, b.full(&[1], 1., U32)?);
    // The logits are [1, 0], and their gradient ±p goes to both the hidden state and the head.
    let p = 0.731059;
    b.known(&[2. * p, -p, -p, 0.], &|| {
        gradient_of(&embedding, &|it| {
            plain().forward_train(&it.index_select(&token, 0)?, it, &target)
        })
    })
}

fn a_second_backward_gives_the_same_gradients(b: &Backend) -> Result<()> {
    let hidden = Var::from_tensor(&three_rows(b)?.0)?;
    let loss = plain().forward_train(&hidden, &hidden.detach(), &three_rows(b)?.1)?;
    let gradient = || loss.backward()?.remove(&hidden).context("no gradient");
    let (first, second) = (gradient()?, gradient()?);
    ensure!(
        Array::read(&first)?.norm() > 0.0
            && bits(std::slice::from_ref(&first))? == bits(&[second])?
    );
    refused(first.sum_all()?.backward(), &["second derivative"]);
    Ok(())
}

/// The gradient of the loss alone, 1e-9, is too small for f16. That of the scaled loss is not.
fn grad_scale_is_divided_out_again(b: &Backend) -> Result<()> {
    let (hidden, weight) = (
        b.full(&[1, 1], 0., F16)?,
        b.tensor(&[2, 1], &[0., 1.], F16)?,
    );
    let loss = CrossEntropy::new()
        .row_weights(&b.full(&[], 2e-9, F32)?)
        .grad_scale(1e6);
    let (op, target) = (LinearCrossEntropy::new(loss), b.full(&[1], 0., U32)?);
    b.known_within(2e-3, 0., &[0.1], &|| {
        gradient_of(&hidden, &|it| op.forward_train(it, &weight, &target)? * 1e8)
    })
}

fn logits_in_f32_are_not_rounded(b: &Backend) -> Result<()> {
    let (hidden, target) = (b.full(&[1, 2], 1., BF16)?, b.full(&[1], 0., U32)?);
    let weight = b.tensor(&[2, 2], &[40., 0.0625, 40., 0.], BF16)?;
    let op = plain().logits_dtype(F32);
    b.known(&[0.662385], &|| {
        hidden.apply_op3(&weight, &target, op.clone())
    })?;

    // Ordinary values, whose logits no half holds.
    let draw = &mut Draw::new(b, 0);
    for dtype in [F16, BF16] {
        let mut case = LinearCase::with_every_option(draw, [b.size(900, 150), 24, 300], dtype);
        case.hidden = draw.normal_input(case.hidden.dims(), 1.0, dtype);
        case.weight = draw.normal_input(case.weight.dims(), 1.0, dtype);
        case.logits_dtype = Some(F32);
        b.planned().check(&case)?;
    }
    Ok(())
}

fn rows_have_weights(b: &Backend) -> Result<()> {
    let (logits, targets) = three_rows(b)?;
    let op = CrossEntropy::new().row_weights(&b.tensor(&[3], &[2., 5., -1.], F32)?);
    b.known(&[0.322683], &|| logits.apply_op2(&targets, op.clone()))?;
    let identity = Tensor::eye(3, F32, &b.device)?;
    let linear = LinearCrossEntropy::new(op).skip_ignored();
    b.known(&[0.322683], &|| {
        linear.forward_train(&logits, &identity, &targets)
    })?;

    let (banned, target) = (b.tensor(&[1, 2], &[-INF, 0.], F32)?, b.full(&[1], 0., U32)?);
    let weightless = CrossEntropy::new().row_weights(&b.full(&[1], 0., F32)?);
    b.known(&[0.], &|| banned.apply_op2(&target, weightless.clone()))
}

/// Each slice adds the same to the weight's gradient, so its roundings do not average out.
fn equal_slices_add_up_within_the_bound(b: &Backend) -> Result<()> {
    let draw = &mut Draw::new(b, 0);
    for (dtype, slices) in [(F16, 15), (F16, 16), (BF16, 15), (BF16, 16)] {
        let mut case = LinearCase::new(draw, &[1], 16, 64, dtype);
        case.hidden.array = case.hidden.array.broadcast(&[slices, 16]);
        case.targets.array = case.targets.array.broadcast(&[slices]);
        case.scratch_bytes = Some(64 * 2);
        b.planned().check(&case)?;
    }
    Ok(())
}

/// On CUDA the products are then cut into an aligned body and a tail.
fn any_number_of_classes(b: &Backend) -> Result<()> {
    let draw = &mut Draw::new(b, 0);
    for &dtype in b.floats() {
        for (rows, classes) in [(16, 257), (b.size(301, 70), 1007)] {
            let mut case = LinearCase::with_every_option(draw, [rows, 16, classes], dtype);
            case.targets.array.values[0] = classes as f64 - 1.0;
            b.planned().check(&case)?;
        }
    }
    Ok(())
}

fn sinks_learn(b: &Backend) -> Result<()> {
    b.property(150, &|draw| {
        let (heads, dtype) = (draw.between(1, 3), draw.float());
        let dims = [
            draw.between(1, 2),
            heads * draw.between(1, 2),
            draw.between(1, 5),
            draw.width().min(3000),
        ];
        let mut xs = draw.normal(&dims, 2.0);
        let banned = draw.one_of(&[0.0, 0.5]);
        draw.sprinkle(&mut xs, banned, -INF);
        let case = SoftmaxCase {
            log: draw.chance(0.3),
            causal: draw.chance(0.5),
            scale: draw.maybe(0.5, |_| 0.3),
            alibi: draw.maybe(0.3, |draw| {
                Input::new(draw.uniform(&dims[1..2], 0.0, 0.002), F32)
            }),
            sinks: Some(draw.normal_input(&[heads], 4.0, dtype)),
            ..SoftmaxCase::new(Input::new(xs, dtype))
        }
        .with_gradient(draw);
        let (sinks, upstream) = (
            case.sinks.as_ref().context("set")?,
            case.upstream.as_ref().context("set")?,
        );

        // A sink acts as a further key, with an upstream gradient of 0.
        let (lp, g) = (softmax::log_probabilities(&case), &upstream.array.values);
        let scores = softmax::scores(&case);
        let (mut d_sinks, mut size) = (Array::full(&[heads], 0.0), 0.0);
        for (r, mut row) in rows(&dims, &[3]).into_iter().enumerate() {
            row.retain(|&i| lp.values[i] != -INF);
            let head = r / dims[2] % heads;
            for &i in &row {
                let p_sink = (sinks.array.values[head] - scores.values[i] + lp.values[i]).exp();
                let term = p_sink * g[i] * if case.log { 1.0 } else { lp.values[i].exp() };
                d_sinks.values[head] -= term;
                size += term * term;
            }
        }
        let (wants, want_sinks) = (
            case.wants(),
            Want::gradient(d_sinks, dtype, None, size.sqrt()),
        );

        let stage = &mut Stage::new(&b.device);
        let (xs, sinks) = (
            Var::from_tensor(&stage.place(&case.xs)?)?,
            Var::from_tensor(&stage.place(sinks)?)?,
        );
        let (op, upstream) = (case.op(stage)?.sinks(&sinks), stage.place(upstream)?);
        let check = |_: &Backend| {
            let ys = op.forward(&xs)?;
            let gradients = (&ys * &upstream)?.sum_all()?.backward()?;
            wants[0].check(&ys)?;
            wants[1].check(gradients.get(&xs).context("no gradient of the input")?)?;
            want_sinks.check(gradients.get(&sinks).context("no gradient of the sinks")?)
        };
        b.thinned(heads)
            .each_strategy(&check)
            .with_context(|| case.describe())
    })
}

fn bad_arguments_are_refused(b: &Backend) -> Result<()> {
    let (xs, ids) = three_rows(b)?;
    let tracked = Var::from_tensor(&b.full(&[3], 1., F32)?)?;
    let train = |loss| LinearCrossEntropy::new(loss).forward_train(&xs, &xs, &ids);
    refused(
        train(CrossEntropy::new().reduction(Reduction::None)),
        &["forward_train", "a sum or a mean"],
    );
    refused(
        train(CrossEntropy::new().grad_scale(0.)),
        &["grad_scale", "0"],
    );
    refused(
        train(CrossEntropy::new().row_weights(&tracked)),
        &["row_weights", "detach"],
    );
    refused(
        train(CrossEntropy::new().row_weights(&b.full(&[2], 1., F32)?)),
        &["row_weights", "[3]", "[2]"],
    );
    refused(
        train(CrossEntropy::new().row_weights(&ids)),
        &["row_weights", "i64"],
    );
    refused(
        xs.apply_op3(&xs, &ids, plain().logits_dtype(F16)),
        &["logits_dtype", "f16", "f32"],
    );
    refused(
        xs.apply_op3(&xs, &ids, plain().bias(&tracked)),
        &["the bias", "detach"],
    );
    let one_sink = tracked.narrow(0, 0, 1)?;
    refused(
        xs.apply_op1(Softmax::new().sinks(&one_sink)),
        &["sinks", "detach"],
    );

    // The row is counted among all, not among those that are kept.
    let skipping = LinearCrossEntropy::new(CrossEntropy::new().check_targets()).skip_ignored();
    let ids = b.tensor(&[3], &[-100., -100., 7.], I64)?;
    refused(skipping.forward_train(&xs, &xs, &ids), &["id 7 in row 2"]);
    Ok(())
}
