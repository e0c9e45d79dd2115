//! The sampler's plain numbers, shapes and dtypes. A bad value in a tensor only spoils its row.

use anyhow::Result;
use candle_core::DType::{BF16, F32, I64, U8, U32};
use candle_core::Var;
use candle_fused::Sampler;

use super::zeros;
use crate::harness::{Backend, INF, NAN, refused};

on_every_backend!(options, logits_and_uniforms);

fn options(b: &Backend) -> Result<()> {
    let (logits, uniforms, op) = (zeros(b, &[2, 40], F32), zeros(b, &[2], F32), Sampler::new);
    let (ids, tracked) = (zeros(b, &[2, 3], U32), Var::from_tensor(&uniforms)?);
    let cases = [
        (
            op().temperature(-1.),
            ["temperature", "not negative", "got -1"],
        ),
        (op().temperature(INF), ["temperature", "finite", "got inf"]),
        (op().top_p(0.), ["top_p", "above 0 and at most 1", "got 0"]),
        (
            op().top_p(1.5),
            ["top_p", "above 0 and at most 1", "got 1.5"],
        ),
        (op().min_p(NAN), ["min_p", "from 0 to 1", "got NaN"]),
        (op().top_k(-1), ["top_k", "0, which is off", "got -1"]),
        (
            op().repetition_penalty(0.),
            ["repetition_penalty", "positive", "got 0"],
        ),
        (
            op().frequency_penalty(INF),
            ["frequency_penalty", "finite", "got inf"],
        ),
        (
            op().presence_penalty(NAN),
            ["presence_penalty", "finite", "got NaN"],
        ),
        (op().top_k(&uniforms), ["top_k", "u32", "got f32"]),
        (op().top_k(&ids), ["top_k", "shape [2]", "got [2, 3]"]),
        (
            op().top_p(&zeros(b, &[2], U32)),
            ["top_p", "f32", "got u32"],
        ),
        (
            op().min_p(&zeros(b, &[3], BF16)),
            ["min_p", "shape [2]", "got [3]"],
        ),
        (
            op().temperature(tracked.as_tensor()),
            ["temperature", "constant", "detach"],
        ),
        (
            op().allowed(&zeros(b, &[2, 2], U8)),
            ["allowed", "u32 or i32", "got u8"],
        ),
        (
            op().allowed(&zeros(b, &[], U32)),
            ["allowed", "[.., n]", "got []"],
        ),
        (op().prompt(&logits), ["prompt", "u32 or i64", "got f32"]),
        (
            op().generated(&zeros(b, &[3, 2], I64)),
            ["generated", "broadcast to [2]", "got [3, 2]"],
        ),
        (
            op().logit_bias(&ids, &uniforms),
            ["logit_bias", "ids [2, 3]", "values [2]"],
        ),
        (
            op().logit_bias(&ids, &ids),
            ["the values of logit_bias", "f32", "got u32"],
        ),
    ];
    for (op, [name, takes, got]) in cases {
        let words = [&*format!("sampler: {name}"), takes, got];
        refused(logits.apply_op2(&uniforms, op.clone()), &words);
        refused(op.compute(&logits, &uniforms), &words);
        refused(op.probabilities(&logits), &words);
    }
    Ok(())
}

fn logits_and_uniforms(b: &Backend) -> Result<()> {
    let (logits, uniforms) = (zeros(b, &[2, 40], F32), zeros(b, &[2], F32));
    let cases = [
        (
            zeros(b, &[2, 40], U32),
            uniforms.clone(),
            ["the logits", "f32", "got u32"],
        ),
        (
            zeros(b, &[], F32),
            zeros(b, &[], F32),
            ["the logits", "[.., classes]", "got a scalar"],
        ),
        (
            zeros(b, &[], F32).broadcast_as((2, 1 << 31))?,
            uniforms,
            ["there must be", "2^31 classes", "got 2147483648"],
        ),
        (
            logits.clone(),
            zeros(b, &[2], BF16),
            ["uniforms", "f32", "got bf16"],
        ),
        (
            logits,
            zeros(b, &[2, 1], F32),
            ["uniforms", "shape [2]", "got [2, 1]"],
        ),
    ];
    for (logits, uniforms, [name, takes, got]) in cases {
        let words = [&*format!("sampler: {name}"), takes, got];
        refused(logits.apply_op2(&uniforms, Sampler::new()), &words);
        refused(Sampler::new().compute(&logits, &uniforms), &words);
    }
    Ok(())
}
