//! Wrong dtypes, shapes and options of the other ops and of the backward passes.

use anyhow::Result;
use candle_core::DType::{BF16, F16, F32, I32, I64, U8, U32};
use candle_core::{CustomOp1, CustomOp2, D, DType, Module, Var};
use candle_fused::{
    CrossEntropy, LinearCrossEntropy, LogProbs, Moments, Softmax, cross_entropy,
    linear_cross_entropy, log_sum_exp, moments, moments_all,
};

use super::zeros;
use crate::harness::{Backend, INF, NAN, refused};

on_every_backend!(
    of_cross_entropy,
    of_reductions,
    of_log_probs,
    of_linear_cross_entropy,
    of_upstream_gradients,
    of_tensors_that_track_gradients,
);

fn of_cross_entropy(b: &Backend) -> Result<()> {
    let (logits, ids, op) = (
        zeros(b, &[2, 3], F16),
        zeros(b, &[2], U32),
        CrossEntropy::new,
    );
    let with_targets = |dims, dtype| cross_entropy(&logits, &zeros(b, dims, dtype));
    refused(
        cross_entropy(&zeros(b, &[2, 3], U8), &ids),
        &["cross_entropy: the logits", "f32", "got u8"],
    );
    refused(
        cross_entropy(&zeros(b, &[], F32), &ids),
        &["cross_entropy: dim", "shape []"],
    );
    refused(
        with_targets(&[3], I32),
        &["cross_entropy: class ids", "shape [2]", "got [3]"],
    );
    refused(
        with_targets(&[2, 1], I64),
        &["cross_entropy: class ids", "shape [2]", "got [2, 1]"],
    );
    refused(
        with_targets(&[2], DType::I16),
        &[
            "cross_entropy: class ids",
            "u8 or u32 or i32 or i64",
            "got i16",
        ],
    );
    refused(
        with_targets(&[2], F32),
        &["cross_entropy: probability targets", "[2, 3]", "got [2]"],
    );
    refused(
        with_targets(&[2, 3], BF16),
        &[
            "cross_entropy: probability targets",
            "f16 or f32",
            "got bf16",
        ],
    );
    for (op, words) in [
        (
            op().class_dim(2),
            ["dim 2", "out of range for shape [2, 3]"],
        ),
        (
            op().label_smoothing(-0.1),
            ["label_smoothing", "from 0 to 1, got -0.1"],
        ),
        (
            op().label_smoothing(1.5),
            ["label_smoothing", "from 0 to 1, got 1.5"],
        ),
        (
            op().label_smoothing(NAN),
            ["label_smoothing", "from 0 to 1, got NaN"],
        ),
        (op().scale(0.), ["scale", "finite and positive, got 0"]),
        (
            op().softcap(INF),
            ["softcap", "finite and positive, got inf"],
        ),
        (op().z_loss(-1.), ["z_loss", "not negative, got -1"]),
        (op().z_loss(NAN), ["z_loss", "got NaN"]),
        (op().grad_scale(INF), ["grad_scale", "finite, got inf"]),
        (
            op().class_weights(&zeros(b, &[2], F32)),
            ["class_weights", "shape [3], got [2]"],
        ),
        (
            op().class_weights(&zeros(b, &[3], U8)),
            ["class_weights", "got u8"],
        ),
    ] {
        let words = [&format!("cross_entropy: {}", words[0]), words[1]];
        refused(op.loss_and_grad(&logits, &ids), &words);
        refused(logits.apply_op2(&ids, op), &words);
    }
    Ok(())
}

fn of_reductions(b: &Backend) -> Result<()> {
    let (xs, whole) = (zeros(b, &[2, 3], F32), zeros(b, &[2, 3], I64));
    refused(
        moments_all(&whole),
        &["moments: the input", "f32", "got i64"],
    );
    refused(moments(&xs, (0, 2)), &["moments: dim 2", "[2, 3]"]);
    refused(moments(&xs, (1, D::Minus1)), &["moments: dim 1", "twice"]);
    refused(
        log_sum_exp(&whole, 1),
        &["log_sum_exp: the input", "f32", "got i64"],
    );
    refused(log_sum_exp(&xs, 5), &["log_sum_exp: dim 5", "[2, 3]"]);
    refused(
        log_sum_exp(&xs, vec![0, 0]),
        &["log_sum_exp: dim 0", "twice"],
    );
    Ok(())
}

fn of_log_probs(b: &Backend) -> Result<()> {
    let (logits, op) = (zeros(b, &[2, 200], F32), LogProbs::new);
    refused(
        op().compute(&zeros(b, &[2, 3], U32)),
        &["log_probs: the logits", "f32", "got u32"],
    );
    refused(
        op().compute(&zeros(b, &[], F32)),
        &["log_probs: the logits", "[.., classes]", "got a scalar"],
    );
    refused(
        op().top_k(4).compute(&zeros(b, &[2, 3], F32)),
        &["log_probs: top_k", "3 classes", "got 4"],
    );
    let too_many = zeros(b, &[], F32).broadcast_as((1, 1 << 32))?;
    refused(
        op().compute(&too_many),
        &["log_probs: ", "fewer than 2^32 classes", "got 4294967296"],
    );
    for (op, words) in [
        (op().top_k(1025), ["top_k", "at most 1024", "got 1025"]),
        (
            op().softcap(-2.),
            ["softcap", "finite and positive", "got -2"],
        ),
        (
            op().temperatures(&zeros(b, &[3], F32)),
            ["temperatures", "shape [2]", "got [3]"],
        ),
        (
            op().temperatures(&zeros(b, &[2], U8)),
            ["temperatures", "f32", "got u8"],
        ),
        (
            op().tokens(&zeros(b, &[2], F32)),
            ["tokens", "u32 or i64", "got f32"],
        ),
        (
            op().tokens(&zeros(b, &[3], U32)),
            ["tokens", "[2], or that and one more dim", "got [3]"],
        ),
        (
            op().tokens(&zeros(b, &[2, 1, 1], U32)),
            ["tokens", "[2], or that and one more dim", "got [2, 1, 1]"],
        ),
    ] {
        refused(
            op.compute(&logits),
            &[&format!("log_probs: {}", words[0]), words[1], words[2]],
        );
    }
    Ok(())
}

fn of_linear_cross_entropy(b: &Backend) -> Result<()> {
    const OP: &str = "linear_cross_entropy: ";
    let (hidden, weight, ids) = (
        zeros(b, &[2, 4], F32),
        zeros(b, &[3, 4], F32),
        zeros(b, &[2], U32),
    );
    let loss = linear_cross_entropy;
    refused(
        loss(&zeros(b, &[2, 4], U8), &weight, &ids),
        &[OP, "hidden", "got u8"],
    );
    refused(
        loss(&hidden, &zeros(b, &[3, 4], F16), &ids),
        &[OP, "weight", "f32", "got f16"],
    );
    refused(
        loss(&hidden, &weight.t()?, &ids),
        &[OP, "[classes, width]", "got [2, 4] and [4, 3]"],
    );
    refused(
        loss(&hidden, &zeros(b, &[4], F32), &ids),
        &[OP, "[classes, width]", "and [4]"],
    );
    refused(
        loss(&zeros(b, &[], F32), &weight, &ids),
        &[OP, "[.., width]", "got []"],
    );
    refused(
        loss(&hidden, &weight, &zeros(b, &[3], U32)),
        &[OP, "class ids", "shape [2]", "got [3]"],
    );
    refused(
        loss(&hidden, &weight, &zeros(b, &[2, 3], F32)),
        &[OP, "class ids", "got f32"],
    );
    let (op, plain) = (LinearCrossEntropy::new, CrossEntropy::new);
    for (op, words) in [
        (
            op(plain().class_dim(0)),
            [OP, "class_dim must be the last dim", "got dim 0"],
        ),
        (
            op(plain().label_smoothing(2.)),
            [OP, "label_smoothing", "got 2"],
        ),
        (
            op(plain()).bias(&zeros(b, &[4], F32)),
            [OP, "bias must have shape [3]", "got [4]"],
        ),
        (
            op(plain()).bias(&zeros(b, &[3], U32)),
            [OP, "bias must be f32", "got u32"],
        ),
        (
            op(plain()).scratch_bytes(0),
            [OP, "scratch_bytes must be at least", "got 0"],
        ),
    ] {
        refused(op.loss_and_grads(&hidden, &weight, &ids), &words);
        refused(op.loss_and_hidden_grad(&hidden, &weight, &ids), &words);
        refused(hidden.apply_op3(&weight, &ids, op), &words);
    }
    Ok(())
}

fn of_upstream_gradients(b: &Backend) -> Result<()> {
    let (xs, ids, wrong) = (
        zeros(b, &[2, 3], F32),
        zeros(b, &[2], U32),
        zeros(b, &[5], F32),
    );
    refused(
        CustomOp1::bwd(&Softmax::new(), &xs, &xs, &wrong),
        &["softmax: the upstream", "[2, 3]", "got [5]"],
    );
    refused(
        CustomOp1::bwd(&Softmax::new(), &xs, &xs, &zeros(b, &[2, 3], F16)),
        &["softmax: the upstream", "got f16"],
    );
    refused(
        CrossEntropy::new().bwd(&xs, &ids, &wrong, &wrong),
        &["cross_entropy: the upstream", "got [5]"],
    );
    refused(
        Moments::all().bwd(&xs, &wrong, &wrong),
        &["moments: the upstream", "[2]", "got [5]"],
    );
    if b.device.is_cuda() {
        let (vast, one) = (
            zeros(b, &[], F32).broadcast_as((1 << 16, 1 << 16))?,
            zeros(b, &[], F32),
        );
        let words = [
            "backward() on CUDA",
            "fewer than 2^32 elements",
            "got 4294967296",
        ];
        refused(CustomOp1::bwd(&Softmax::new(), &vast, &vast, &vast), &words);
        refused(CrossEntropy::new().bwd(&vast, &vast, &one, &one), &words);
    }
    Ok(())
}

fn of_tensors_that_track_gradients(b: &Backend) -> Result<()> {
    let (xs, ids) = (zeros(b, &[2, 2], F32), zeros(b, &[2], U32));
    let variable = Var::from_tensor(&b.full(&[2], 1., F32)?)?;
    for tracked in [
        variable.as_tensor().clone(),
        variable.broadcast_as(2)?.narrow(0, 0, 2)?,
    ] {
        let scores = zeros(b, &[2, 1, 1], F32);
        refused(
            Softmax::new().alibi(&tracked).forward(&scores),
            &["softmax: alibi", "detach"],
        );
        refused(
            scores.apply_op1(Softmax::new().sinks(&tracked)),
            &["softmax: sinks", "detach"],
        );
        refused(
            xs.apply_op2(&ids, CrossEntropy::new().class_weights(&tracked)),
            &["cross_entropy: class_weights", "detach"],
        );
        refused(
            LogProbs::new().temperatures(&tracked).compute(&xs),
            &["log_probs: temperatures", "detach"],
        );
        let linear = LinearCrossEntropy::new(CrossEntropy::new()).bias(&tracked);
        refused(
            xs.apply_op3(&xs, &ids, linear),
            &["linear_cross_entropy: ", "bias", "detach"],
        );
    }
    b.known(&[2f64.ln()], &|| {
        xs.apply_op2(&ids, CrossEntropy::new().class_weights(&variable.detach()))
    })
}
