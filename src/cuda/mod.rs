//! The CUDA driver: it loads and launches the kernels of `cuda/`.

mod config;
mod cublas;
mod kernels;
mod launch;
pub mod product;
mod stream;

use candle_core::Result;
use candle_core::cuda::cudarc::driver::{result, sys};
use candle_core::cuda::{CudaDevice, CudaStorage, WrapErr};

use crate::gpu::{self, GpuKernel};
use crate::job::{Job, Memory};

pub fn run(
    device: &CudaDevice,
    job: &Job,
    memory: Vec<Memory<CudaStorage>>,
    kernel: &dyn GpuKernel,
) -> Result<()> {
    gpu::run(
        &mut stream::Uses::new(&device.cuda_stream())?,
        job,
        memory,
        kernel,
    )
}

pub fn keep_memory(device: &CudaDevice) -> Result<()> {
    let stream = device.cuda_stream();
    let context = stream.context();
    if !context.has_async_alloc() {
        return Ok(());
    }
    context.bind_to_thread().w()?;
    let mut threshold = u64::MAX;
    // SAFETY: the device is that of a live context, and this attribute is a u64.
    unsafe {
        let pool = result::device::get_mem_pool(context.cu_device()).w()?;
        let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        sys::cuMemPoolSetAttribute(pool, attribute, (&raw mut threshold).cast())
    }
    .result()
    .w()
}
