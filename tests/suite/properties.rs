//! Every op against the reference, on drawn shapes, layouts, dtypes, options and special values.

use anyhow::Result;

use crate::harness::Backend;
use crate::ops::{
    LinearCase, LogProbsCase, LogSumExpCase, LossCase, MomentsCase, NormCase, SamplerCase,
    SoftmaxAllCase, SoftmaxCase,
};

on_every_backend!(
    softmax,
    softmax_all,
    log_sum_exp,
    cross_entropy,
    moments,
    norm,
    log_probs,
    sampler,
    linear_cross_entropy
);

fn softmax(b: &Backend) -> Result<()> {
    b.property(1500, &|draw| b.check(&SoftmaxCase::random(draw)))
}

fn softmax_all(b: &Backend) -> Result<()> {
    b.property(150, &|draw| b.check(&SoftmaxAllCase::random(draw)))
}

fn log_sum_exp(b: &Backend) -> Result<()> {
    b.property(300, &|draw| b.check(&LogSumExpCase::random(draw)))
}

fn cross_entropy(b: &Backend) -> Result<()> {
    b.property(1000, &|draw| b.check(&LossCase::random(draw)))
}

fn moments(b: &Backend) -> Result<()> {
    b.property(600, &|draw| b.check(&MomentsCase::random(draw)))
}

fn norm(b: &Backend) -> Result<()> {
    b.property(1000, &|draw| b.check(&NormCase::random(draw)))
}

fn log_probs(b: &Backend) -> Result<()> {
    b.property(600, &|draw| b.check(&LogProbsCase::random(draw)))
}

fn sampler(b: &Backend) -> Result<()> {
    b.property(1000, &|draw| b.check(&SamplerCase::random(draw)))
}

fn linear_cross_entropy(b: &Backend) -> Result<()> {
    b.property(200, &|draw| b.check(&LinearCase::random(draw)))
}

/// A Metal pipeline may allow fewer threads than its kernel declares.
#[cfg(feature = "metal-emulator")]
#[test]
fn small_threadgroups() -> Result<()> {
    Backend::run(crate::harness::Kind::Emulator, |b| {
        for threads in [96, 256] {
            let draw = &mut crate::harness::Draw::new(b, 0);
            for case in crate::ops::every_op(draw, 2, 9_001, candle_core::DType::F32) {
                candle_fused::testing::with_threadgroup_limit(threads, || {
                    b.planned().check(&*case)
                })?;
            }
        }
        Ok(())
    })
}
