//! The peak of a GPU's memory pool.

use anyhow::Result;
use candle_core::Device;
use candle_core::cuda::cudarc::driver::result::{device::get_mem_pool, mem_pool};
use candle_core::cuda::cudarc::driver::sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH as PEAK;

/// The most bytes that were in use since the last call.
pub fn take_peak(device: &Device) -> Result<u64> {
    let stream = device.as_cuda_device()?.cuda_stream();
    let (mut peak, mut reset) = (0u64, 0u64);
    // SAFETY: the device is that of a live context, and this attribute is a u64.
    unsafe {
        let pool = get_mem_pool(stream.context().cu_device())?;
        mem_pool::get_attribute(pool, PEAK, (&raw mut peak).cast())?;
        mem_pool::set_attribute(pool, PEAK, (&raw mut reset).cast())?;
    }
    Ok(peak)
}
