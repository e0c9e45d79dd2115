//! How much memory this process holds, on the host and in CUDA's pool.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicIsize};

use anyhow::{Context, Result};
use candle_core::Device;

/// Counts only on demand, since the other tests would contend for the counters.
struct Heap {
    counting: AtomicBool,
    held: AtomicIsize,
    peak: AtomicIsize,
}

#[global_allocator]
static HEAP: Heap = Heap {
    counting: AtomicBool::new(false),
    held: AtomicIsize::new(0),
    peak: AtomicIsize::new(0),
};

impl Heap {
    fn add(&self, bytes: isize) {
        if self.counting.load(Relaxed) {
            self.peak
                .fetch_max(self.held.fetch_add(bytes, Relaxed) + bytes, Relaxed);
        }
    }
}

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.add(layout.size() as isize);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        self.add(layout.size() as isize);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        self.add(-(layout.size() as isize));
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Counts the bytes that are allocated from its start on, where a device keeps its tensors.
pub struct Meter<'a> {
    device: &'a Device,
    start: isize,
}

impl<'a> Meter<'a> {
    pub fn start(device: &'a Device) -> Result<Self> {
        HEAP.counting.store(true, Relaxed);
        HEAP.peak.store(HEAP.held.load(Relaxed), Relaxed);
        #[cfg(feature = "cuda")]
        if device.is_cuda() {
            pool::reset_peak(device)?;
        }
        let start = held_and_peak(device)?.0;
        Ok(Self { device, start })
    }

    pub fn growth(&self) -> Result<isize> {
        Ok(held_and_peak(self.device)?.0 - self.start)
    }

    pub fn peak(&self) -> Result<isize> {
        // CUDA's peak is 0 if nothing was allocated since it was reset.
        Ok((held_and_peak(self.device)?.1 - self.start).max(0))
    }
}

fn held_and_peak(device: &Device) -> Result<(isize, isize)> {
    device.synchronize()?;
    #[cfg(feature = "cuda")]
    if device.is_cuda() {
        return pool::used_and_peak(device);
    }
    Ok((HEAP.held.load(Relaxed), HEAP.peak.load(Relaxed)))
}

/// Unlike the heap's count, this includes what a GPU's driver holds on the host.
pub fn resident_bytes() -> Result<isize> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let field = status
        .lines()
        .find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
    Ok(field.context("no VmRSS")?.trim().parse::<isize>()? * 1024)
}

#[cfg(feature = "cuda")]
pub mod pool {
    use anyhow::Result;
    use candle_core::Device;
    use candle_core::cuda::cudarc::driver::result::{device::get_mem_pool, mem_pool};
    use candle_core::cuda::cudarc::driver::sys::{CUmemPool_attribute as Attribute, CUmemoryPool};

    fn of(device: &Device) -> Result<CUmemoryPool> {
        device.synchronize()?;
        let gpu = device.as_cuda_device()?.cuda_stream().context().cu_device();
        // SAFETY: the context keeps its device valid.
        Ok(unsafe { get_mem_pool(gpu) }?)
    }

    fn bytes(device: &Device, attribute: Attribute) -> Result<isize> {
        let (pool, mut bytes) = (of(device)?, 0u64);
        // SAFETY: the pool is the device's, and each attribute that counts bytes is a u64.
        unsafe { mem_pool::get_attribute(pool, attribute, (&raw mut bytes).cast()) }?;
        Ok(bytes.try_into()?)
    }

    pub fn used_and_peak(device: &Device) -> Result<(isize, isize)> {
        let used = bytes(device, Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?;
        Ok((
            used,
            bytes(device, Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH)?,
        ))
    }

    /// What the pool has taken from the driver.
    pub fn reserved(device: &Device) -> Result<isize> {
        bytes(device, Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)
    }

    pub fn reset_peak(device: &Device) -> Result<()> {
        let (pool, mut zero) = (of(device)?, 0u64);
        let peak = Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH;
        // SAFETY: the pool is the device's, and the attribute is a u64.
        Ok(unsafe { mem_pool::set_attribute(pool, peak, (&raw mut zero).cast()) }?)
    }
}
