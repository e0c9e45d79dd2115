//! One suite for every back end. docs/testing.md says how to run it.

#[macro_use]
mod harness;
mod ops;
mod reference;

mod cases;
mod cross_entropy;
mod determinism;
mod errors;
#[cfg(feature = "cuda")]
mod graphs;
mod huge;
mod ignored_rows;
mod linear;
mod locks;
mod log_probs;
#[cfg(target_os = "linux")]
mod memory;
#[cfg(feature = "nccl")]
mod nccl;
mod norm;
mod norm_on_cpu;
mod onnx;
mod properties;
mod ranges;
mod sampler;
mod serving;
mod sharding;
mod softmax;
#[cfg(feature = "cuda")]
mod streams;
#[cfg(feature = "cuda")]
mod tf32;
mod training;
mod write_into;
