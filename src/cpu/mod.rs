//! The CPU back end.
//!
//! Every kernel is the same [`walk`] over rows: load a [`tile`] into a buffer of the wide type, fold
//! it into a small state, merge the states, finish, and store. So the kernels in [`ops`] know
//! nothing of dtypes, layouts, threads or instruction sets. A pass with too little arithmetic to
//! repay the buffer works [`direct`]ly on memory. The thresholds are all in [`tuning`].

mod buffer;
mod direct;
mod grid;
mod math;
mod memory;
mod normaliser;
mod ops;
mod panel;
mod plan;
mod prefetch;
mod reduce;
mod simd;
#[cfg(test)]
mod tests;
mod threads;
mod tile;
mod tuning;
mod walk;

use candle_core::cpu_backend::CpuDevice;
use candle_core::{CpuStorage, DType, Result, Storage};

use crate::backend::Backend;
use crate::job::kernels::X;
use crate::job::{Axis, Job, Kernel, Rows};
#[cfg(feature = "metal-emulator")]
use crate::metal::emulator;
use memory::Operands;
use simd::{Vector, WithVector};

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

    fn allocate(_: &CpuDevice, dtype: DType, len: usize) -> Result<Self> {
        #[cfg(feature = "metal-emulator")]
        if emulator::is_on() {
            return memory::allocate(dtype, len).map(emulator::poison);
        }
        memory::allocate(dtype, len)
    }

    fn run(_: &CpuDevice, mut job: Job<Self>) -> Result<()> {
        #[cfg(feature = "metal-emulator")]
        if emulator::is_on() {
            return emulator::run(job);
        }
        let wide = job.wide();
        let work = Work {
            kernel: job.kernel,
            rows: &job.rows,
            operands: &Operands::new(job.op, &mut job.operands)?,
        };
        simd::dispatch(wide, work);
        Ok(())
    }

    fn reads_results(&self) -> bool {
        self.on_host().is_some()
    }

    fn on_host(&self) -> Option<&CpuStorage> {
        #[cfg(feature = "metal-emulator")]
        if emulator::is_on() {
            return None;
        }
        Some(self)
    }
}

struct Work<'a> {
    kernel: Kernel,
    rows: &'a Rows,
    operands: &'a Operands<'a>,
}

impl WithVector for Work<'_> {
    fn is_abreast(&self) -> bool {
        let many = |dim: &Axis| dim.strides[X] == 1 && dim.size >= tuning::ABREAST;
        self.rows.run.strides[X] != 1 && self.rows.outer.iter().any(many)
    }

    fn run<V: Vector>(self) {
        ops::run::<V>(self.kernel, self.rows, self.operands);
    }
}
