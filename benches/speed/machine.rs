//! The device, and the bandwidths that set its floor. None of this runs the crate's ops.

use crate::{groups::sweep_bytes, timing::time};
use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use rayon::prelude::*;
use std::hint::black_box;

pub const FLOOR_MILLIS: f64 = 40.0;

pub struct Machine {
    pub device: Device,
    pub name: String,
    /// Bytes read plus bytes written, a microsecond.
    pub copy_rate: f64,
    /// Bytes a microsecond.
    pub read_rate: f64,
}

impl Machine {
    pub fn measure(device: Device) -> Result<Self> {
        match device {
            #[cfg(feature = "cuda")]
            Device::Cuda(_) => crate::cuda::measure(device),
            Device::Cpu => Self::cpu(),
            _ => Self::metal(device),
        }
    }

    fn cpu() -> Result<Self> {
        let (device, bytes) = (Device::Cpu, sweep_bytes(false));
        let source: Vec<u64> = (0..bytes / 8).map(|_| rand::random()).collect();
        let mut target = source.clone();
        let threads = rayon::current_num_threads();
        let part = source.len().div_ceil(threads);
        let copy = time(&device, FLOOR_MILLIS, || {
            let parts = target.par_chunks_mut(part).zip(source.par_chunks(part));
            parts.for_each(|(to, from)| black_box(to).copy_from_slice(from));
            Ok(())
        })?;
        let read = time(&device, FLOOR_MILLIS, || {
            source.par_chunks(part).for_each(|words| {
                black_box(words.iter().fold(0, |all, word| all ^ word));
            });
            Ok(())
        })?;
        Ok(Self {
            device,
            name: format!("CPU, {threads} threads"),
            copy_rate: 2.0 * bytes as f64 / copy,
            read_rate: bytes as f64 / read,
        })
    }

    /// With no read kernel for Metal, the copy's rate stands for both.
    fn metal(device: Device) -> Result<Self> {
        let bytes = sweep_bytes(true);
        let source = Tensor::rand(0f32, 1f32, bytes / 4, &device)?;
        let target = Tensor::zeros(bytes / 4, DType::F32, &device)?;
        let copy = || Ok(target.slice_set(&source, 0, 0)?);
        copy()?;
        let rate = 2.0 * bytes as f64 / time(&device, FLOOR_MILLIS, copy)?;
        Ok(Self {
            device,
            name: "Metal".to_string(),
            copy_rate: rate,
            read_rate: rate,
        })
    }

    /// Microseconds to move these bytes. Reads that no write goes with run at the faster rate.
    pub fn floor(&self, read: usize, written: usize) -> f64 {
        let read_alone = read.saturating_sub(written);
        (read - read_alone + written) as f64 / self.copy_rate + read_alone as f64 / self.read_rate
    }

    /// Runs `f`, and gives the most bytes that it held at once, where the device can tell.
    pub fn with_peak_bytes<T>(&self, f: impl FnOnce() -> Result<T>) -> Result<(T, Option<u64>)> {
        match &self.device {
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => crate::cuda::with_peak_bytes(device, f),
            _ => Ok((f()?, None)),
        }
    }
}
