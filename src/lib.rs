//! Softmax, cross-entropy, moments, norms and sampling at memory speed, as custom ops for
//! [Candle](https://github.com/huggingface/candle), on the CPU, CUDA and Metal.
//!
//! ```
//! use candle_core::{Device, Tensor};
//! use candle_fused::{CrossEntropy, Moments, Norm, Softmax};
//!
//! let scores = Tensor::randn(0f32, 1., (2, 4, 8, 8), &Device::Cpu)?;
//! let probs = candle_fused::softmax_last_dim(&scores)?; // in place of candle_nn::ops
//! let probs = scores.apply_op1(Softmax::new().scale(0.125).causal())?;
//! let (mean, variance) = Moments::new((0, 2, 3)).keepdim(true).compute(&scores)?;
//! let normed = scores.apply_op1(Norm::rms(1e-6))?;
//!
//! let logits = Tensor::randn(0f32, 1., (3, 100), &Device::Cpu)?;
//! let targets = Tensor::new(&[7u32, 42, 99], &Device::Cpu)?;
//! let loss = logits.apply_op2(&targets, CrossEntropy::new().label_smoothing(0.1))?;
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! Each op is a builder that can be made once and used for any number of calls, shapes and
//! threads. A bad option is an error when the op is applied. Every op takes any layout, computes in
//! at least f32, gives the same bits from the same call, and never waits for a GPU.
//!
//! | feature | adds |
//! | --- | --- |
//! | `cuda` | NVIDIA GPUs; the build needs `nvcc` |
//! | `metal` | Apple GPUs |
//! | `nccl` | `Nccl`, for a loss whose classes are sharded over GPUs |

mod backend;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod error;
// Built without a GPU's feature too, since the plan is tested without one.
#[cfg_attr(not(feature = "cuda"), allow(dead_code, unused_imports))]
mod gpu;
mod job;
mod kernels;
mod locks;
// Tests generate the Metal headers without either feature.
#[cfg(any(test, feature = "metal", feature = "metal-emulator"))]
#[cfg_attr(test, allow(dead_code))]
mod metal;
mod ops;
#[cfg(feature = "test-hooks")]
#[doc(hidden)]
pub mod testing;

#[cfg(feature = "nccl")]
pub use ops::cross_entropy::nccl::Nccl;
pub use ops::cross_entropy::{Collective, CrossEntropy, Reduction, cross_entropy};
pub use ops::linear::{LinearCrossEntropy, linear_cross_entropy};
pub use ops::log_probs::{LogProbs, LogProbsOutput};
pub use ops::log_sum_exp::log_sum_exp;
pub use ops::moments::{Moments, moments, moments_all};
pub use ops::norm::{Norm, layer_norm, rms_norm};
pub use ops::sampler::{Sample, Sampler, generation};
pub use ops::softmax::{
    Softmax, log_softmax, masked_softmax, softmax, softmax_all, softmax_last_dim,
};

/// Keeps freed GPU memory in CUDA's pool, and does nothing on other devices.
///
/// By default the pool gives memory back to the driver at each synchronise, so a loop that waits
/// at every step pays for a fresh allocation each time. This holds for the whole process on that
/// GPU, which then keeps as much memory as it has ever used at once.
pub fn keep_device_memory(device: &candle_core::Device) -> candle_core::Result<()> {
    match device {
        #[cfg(feature = "cuda")]
        candle_core::Device::Cuda(device) => cuda::keep_memory(device),
        candle_core::Device::Cpu => Ok(()),
        _ if device.is_cuda() => Err(error::not_compiled_in("keep_device_memory")),
        _ => Ok(()),
    }
}

/// Runs the snippets of the manual as doc tests.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    mod readme {}
    #[doc = include_str!("../docs/recipes.md")]
    mod recipes {}
    #[doc = include_str!("../docs/semantics.md")]
    mod semantics {}
    #[doc = include_str!("../docs/serving.md")]
    mod serving {}
    #[doc = include_str!("../docs/training.md")]
    mod training {}
}
