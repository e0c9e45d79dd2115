//! Candle's rotary embeddings, with a gradient for the input: the rotation by the opposite angle.

use std::sync::{Mutex, PoisonError};

use candle_core::backend::BackendStorage;
use candle_core::{
    CpuStorage, CudaStorage, CustomOp3, Layout, MetalStorage, Result, Shape, Storage, Tensor, bail,
};
pub use candle_nn::rotary_emb::*;

/// Rotates pairs from the two halves of each head of `[batch, heads, positions, width]`.
pub fn rope(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rotate(candle_nn::rotary_emb::rope, xs, cos, sin)
}

/// The same for adjacent pairs.
pub fn rope_i(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rotate(candle_nn::rotary_emb::rope_i, xs, cos, sin)
}

/// As [`rope`], for `[batch, positions, heads, width]`.
pub fn rope_thd(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rotate(candle_nn::rotary_emb::rope_thd, xs, cos, sin)
}

type Kernel = fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>;

fn rotate(kernel: Kernel, xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let rotated = kernel(xs, cos, sin)?;
    if ![xs, cos, sin].into_iter().any(Tensor::track_op) {
        return Ok(rotated);
    }
    let rotated = Mutex::new(Some(rotated));
    xs.apply_op3(cos, sin, Rotation { kernel, rotated })
}

/// Candle's op is private, so this one joins a copy of its result to the graph.
struct Rotation {
    kernel: Kernel,
    rotated: Mutex<Option<Tensor>>,
}

macro_rules! copy_out {
    ($method:ident, $storage:ty, $device:ident) => {
        #[allow(clippy::disallowed_methods, reason = "no other thread has this tensor")]
        fn $method(
            &self,
            _: &$storage,
            _: &Layout,
            _: &$storage,
            _: &Layout,
            _: &$storage,
            _: &Layout,
        ) -> Result<($storage, Shape)> {
            let rotated = self
                .rotated
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .take();
            if let Some((storage, layout)) = rotated.as_ref().map(Tensor::storage_and_layout)
                && let Storage::$device(storage) = &*storage
            {
                return Ok((storage.try_clone(layout)?, layout.shape().clone()));
            }
            bail!("rope: the result is on another device")
        }
    };
}

impl CustomOp3 for Rotation {
    fn name(&self) -> &'static str {
        "rope"
    }

    copy_out!(cpu_fwd, CpuStorage, Cpu);
    copy_out!(cuda_fwd, CudaStorage, Cuda);
    copy_out!(metal_fwd, MetalStorage, Metal);

    fn bwd(
        &self,
        _: &Tensor,
        cos: &Tensor,
        sin: &Tensor,
        _: &Tensor,
        grad_out: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        if cos.track_op() || sin.track_op() {
            bail!("rope: cos and sin track gradients, but get none: detach them, or use rope_slow");
        }
        let gradient = rotate(self.kernel, &grad_out.contiguous()?, cos, &sin.neg()?)?;
        Ok((Some(gradient), None, None))
    }
}
