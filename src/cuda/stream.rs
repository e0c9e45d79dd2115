//! Device memory as addresses, for work that is queued on one stream.

use candle_core::cuda::cudarc::driver::sys::CUdeviceptr;
use candle_core::cuda::cudarc::driver::{
    CudaSlice, CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop, result,
};
use candle_core::cuda::{CudaStorage, CudaStorageSlice, WrapErr};
use candle_core::{Result, bail};

/// The memory that some work uses. Drop it once the work is queued: that orders the work with
/// other streams, where cudarc tracks them, and frees the scratch behind it.
pub struct Uses<'a> {
    pub stream: &'a CudaStream,
    guards: Vec<SyncOnDrop<'a>>,
    scratch: Vec<CUdeviceptr>,
}

macro_rules! with_slice {
    ($slice:expr, $address:path, $stream:expr) => {
        match $slice {
            CudaStorageSlice::U8(slice) => $address(slice, $stream),
            CudaStorageSlice::U32(slice) => $address(slice, $stream),
            CudaStorageSlice::I32(slice) => $address(slice, $stream),
            CudaStorageSlice::I64(slice) => $address(slice, $stream),
            CudaStorageSlice::BF16(slice) => $address(slice, $stream),
            CudaStorageSlice::F16(slice) => $address(slice, $stream),
            CudaStorageSlice::F32(slice) => $address(slice, $stream),
            CudaStorageSlice::F64(slice) => $address(slice, $stream),
            _ => bail!("no kernel of candle-fused takes this dtype"),
        }
    };
}

impl<'a> Uses<'a> {
    pub fn new(stream: &'a CudaStream) -> Result<Self> {
        stream.context().bind_to_thread().w()?;
        Ok(Self {
            stream,
            guards: vec![],
            scratch: vec![],
        })
    }

    pub fn read(&mut self, storage: &'a CudaStorage) -> Result<CUdeviceptr> {
        Ok(self.hold(with_slice!(
            &storage.slice,
            CudaSlice::device_ptr,
            self.stream
        )))
    }

    pub fn write(&mut self, storage: &'a mut CudaStorage) -> Result<CUdeviceptr> {
        Ok(self.hold(with_slice!(
            &mut storage.slice,
            CudaSlice::device_ptr_mut,
            self.stream
        )))
    }

    /// Unlike a `CudaSlice` it has no events, which cost more to make than the memory does.
    pub fn scratch(&mut self, bytes: usize) -> Result<CUdeviceptr> {
        // SAFETY: the stream is alive and its context current. Kernels write scratch before they read it.
        let address = unsafe {
            match self.stream.context().has_async_alloc() {
                true => result::malloc_async(self.stream.cu_stream(), bytes.max(1)),
                false => result::malloc_sync(bytes.max(1)),
            }
        };
        let address = address.w()?;
        self.scratch.push(address);
        Ok(address)
    }

    fn hold(&mut self, (address, guard): (CUdeviceptr, SyncOnDrop<'a>)) -> CUdeviceptr {
        if self.stream.context().is_managing_stream_synchronization() {
            self.guards.push(guard);
        }
        address
    }
}

impl Drop for Uses<'_> {
    fn drop(&mut self) {
        let context = self.stream.context();
        for &address in &self.scratch {
            // SAFETY: `scratch` made this allocation, and either way it outlasts the queued work.
            context.record_err(unsafe {
                match context.has_async_alloc() {
                    true => result::free_async(address, self.stream.cu_stream()),
                    false => self.stream.synchronize().and(result::free_sync(address)),
                }
            });
        }
    }
}
