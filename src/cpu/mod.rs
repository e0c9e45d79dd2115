//! The CPU back end.

use candle_core::backend::BackendDevice;
use candle_core::cpu_backend::CpuDevice;
use candle_core::{CpuStorage, DType, Result, Storage};

use crate::backend::{Backend, error};
use crate::job::Job;

impl Backend for CpuStorage {
    fn of(storage: &Storage) -> Option<&Self> {
        match storage {
            Storage::Cpu(storage) => Some(storage),
            _ => None,
        }
    }

    fn into_storage(self) -> Storage {
        Storage::Cpu(self)
    }

    fn allocate(device: &CpuDevice, dtype: DType, len: usize) -> Result<Self> {
        device.zeros_impl(&len.into(), dtype)
    }

    fn run(_: &CpuDevice, job: Job<Self>) -> Result<()> {
        Err(error(job.op, "the CPU has no such kernel"))
    }

    fn on_host(&self) -> Option<&CpuStorage> {
        Some(self)
    }
}
