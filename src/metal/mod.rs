//! The Metal back end.
//!
//! Only `device` calls into Metal. The emulator stands in for that file alone, so the choice of
//! kernels, grids and arguments is tested without a Mac.

#[cfg(feature = "metal")]
pub mod device;
pub mod encode;
pub mod source;

use candle_core::{DType, Result};

use crate::error::ensure;
use crate::gpu::entry::{Access, Entry, OptionSet, Variant};
use crate::gpu::plan::{FragmentShape, Limits, WARP};
use crate::job::Job;

/// For a pipeline that takes at most `threads` in a threadgroup. Metal does not say how many cores
/// a GPU has, so this is one of middling size.
pub fn limits(threads: usize) -> Limits {
    Limits {
        processors: 32,
        block_threads: threads.clamp(WARP, source::THREADS) / WARP * WARP,
        resident_threads: 1024,
        cache_bytes: 0,
        cluster: 1,
        cluster_processors: [32; 5],
        shared_bytes: 0,
    }
}

pub fn check_dtypes(job: &Job) -> Result<()> {
    let mut bindings = job.bindings.iter().flatten();
    ensure!(
        job.op,
        bindings.all(|binding| binding.dtype != DType::F64),
        "Metal takes f32, f16 or bf16, got f64"
    );
    Ok(())
}

/// Each variant here has every option, and takes every dtype and width.
pub fn variant(entry: &'static Entry, dtype: DType, access: Access, options: OptionSet) -> Variant {
    let (access, pack) = match access {
        Access::Vectorized | Access::Short if entry.has(Access::Vectorized) => {
            (Access::Vectorized, source::PACK)
        }
        _ => (Access::Strided, 1),
    };
    let fragment = FragmentShape {
        pack,
        packs: source::ELEMENTS / pack,
        cached_bytes: source::ELEMENTS * size_of::<f32>(),
        rows: 1,
        state_values: entry.state_values[1],
    };
    Variant {
        entry,
        dtype,
        access,
        options,
        fragment,
    }
}
