//! The CPU as a back end.

use candle_core::cpu_backend::CpuDevice;
use candle_core::{CpuStorage, DType, Layout, Result, Storage};

use super::{Backend, Kernel};
use crate::cpu;
use crate::gpu::GpuKernel;
use crate::job::product::{self, Product};
use crate::job::{Job, Memory};
use crate::locks::StorageRef;

type Run = fn(&Job, Vec<Memory<CpuStorage>>, &dyn GpuKernel) -> Result<()>;

/// Takes the place of the CPU's kernels, so that a test can treat CPU tensors as a GPU's.
pub struct StandIn {
    pub run: Run,
    /// Sees each new storage.
    pub allocated: fn(CpuStorage) -> CpuStorage,
    pub shares_memory: fn(&CpuStorage, &CpuStorage) -> bool,
}

#[cfg(feature = "test-hooks")]
thread_local! {
    pub static STAND_IN: std::cell::Cell<Option<&'static StandIn>> = const { std::cell::Cell::new(None) };
}

#[inline]
fn stand_in() -> Option<&'static StandIn> {
    #[cfg(feature = "test-hooks")]
    return STAND_IN.get();
    #[cfg(not(feature = "test-hooks"))]
    None
}

impl Backend for CpuStorage {
    fn of(storage: StorageRef<'_>) -> Option<&Self> {
        match storage {
            StorageRef::Cpu(storage) => Some(storage),
            _ => None,
        }
    }

    fn into_storage(self) -> Storage {
        Storage::Cpu(self)
    }

    fn allocate(_: &CpuDevice, dtype: DType, len: usize) -> Result<Self> {
        let storage = cpu::memory::allocate(dtype, len)?;
        Ok(match stand_in() {
            Some(gpu) => (gpu.allocated)(storage),
            None => storage,
        })
    }

    fn run(
        _: &CpuDevice,
        job: &Job,
        memory: Vec<Memory<Self>>,
        kernel: &impl Kernel,
    ) -> Result<()> {
        match stand_in() {
            Some(gpu) => (gpu.run)(job, memory, kernel),
            None => cpu::run(job, memory, kernel),
        }
    }

    fn gemm(_: &str, _: &CpuDevice, product: &mut Product<Self>) -> Option<Result<()>> {
        (stand_in().is_none() && cpu::product::try_multiply(product)).then_some(Ok(()))
    }

    fn matmul_tiles(a: (Self, Layout), b: (Self, Layout)) -> Result<Self> {
        cpu::threads::isolated(move || product::matmul(&a, &b))
    }

    fn rounds_allocations() -> bool {
        stand_in().is_some()
    }

    fn shares_memory(&self, other: &Self) -> bool {
        stand_in().is_some_and(|gpu| (gpu.shares_memory)(self, other))
    }

    fn on_host(&self) -> Option<&CpuStorage> {
        stand_in().is_none().then_some(self)
    }
}
