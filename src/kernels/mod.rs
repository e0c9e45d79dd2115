//! The kernels, one to a folder: `mod.rs` describes its arguments, `cpu` is its CPU body, and `gpu.rs`
//! lists its GPU entry points and launches them. Its GPU bodies are in `cuda/ops` and `metal/ops`.
//!
//! An accumulator has the dtype of the arithmetic: f64 for f64, and otherwise f32.

pub mod convert;
pub mod log_probs;
pub mod loss;
pub mod moments;
pub mod norm;
pub mod sample;
pub mod softmax;
pub mod total;

/// What the headers in `cuda/generated` and `metal/generated` are made from.
#[cfg(test)]
pub static PROGRAMS: &[&crate::gpu::Program] = &[
    &convert::gpu::PROGRAM,
    &log_probs::gpu::PROGRAM,
    &loss::gpu::PROGRAM,
    &moments::gpu::PROGRAM,
    &norm::gpu::PROGRAM,
    &sample::gpu::PROGRAM,
    &softmax::gpu::PROGRAM,
    &total::gpu::PROGRAM,
];
