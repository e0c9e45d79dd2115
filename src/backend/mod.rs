//! What an op needs from a device, and each device's answer.

mod builder;
mod call;
pub mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "metal")]
mod metal;
mod output;

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::{CpuStorage, DType, Layout, Result, Storage};

use crate::cpu::CpuKernel;
use crate::gpu::GpuKernel;
use crate::job::product::{self, Product};
use crate::job::{Described, Job, Memory};
use crate::locks::StorageRef;
pub use builder::JobBuilder;
pub use call::Call;
pub use output::{Output, tensor};

/// A kernel's `Options`, which every back end can run.
pub trait Kernel: Described + CpuKernel + GpuKernel {}

impl<K: Described + CpuKernel + GpuKernel> Kernel for K {}

/// Implemented by Candle's storage type for each device.
pub trait Backend: BackendStorage<Device: BackendDevice<Storage = Self>> {
    /// Whether a walk can add up its rows' results, which saves a pass over them.
    const SUMS_ROWS: bool = false;

    fn of(storage: StorageRef<'_>) -> Option<&Self>;

    fn into_storage(self) -> Storage;

    /// Room for `len` elements, whose size in bytes fits an `isize`. It may be uninitialised.
    fn allocate(device: &Self::Device, dtype: DType, len: usize) -> Result<Self>;

    fn run(
        device: &Self::Device,
        job: &Job,
        memory: Vec<Memory<Self>>,
        kernel: &impl Kernel,
    ) -> Result<()>;

    /// The device's own product that scales and accumulates. Without one, ops use `matmul_tiles`.
    fn gemm(_op: &str, _device: &Self::Device, _product: &mut Product<Self>) -> Option<Result<()>> {
        None
    }

    /// Candle's own product of an `[m, k]` and a `[k, n]` matrix.
    fn matmul_tiles(a: (Self, Layout), b: (Self, Layout)) -> Result<Self> {
        product::matmul(&a, &b)
    }

    /// Whether the device rounds each allocation up to a power of two.
    fn rounds_allocations() -> bool {
        false
    }

    /// Whether two storages that have a lock each are the same memory even so.
    fn shares_memory(&self, _other: &Self) -> bool {
        false
    }

    /// The values, if the host can read them without waiting.
    fn on_host(&self) -> Option<&CpuStorage> {
        None
    }

    /// Whether work queued on `device` may use this storage.
    fn is_on(&self, device: &Self::Device) -> bool {
        self.device().same_device(device)
    }
}
