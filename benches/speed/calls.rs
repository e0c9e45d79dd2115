//! What a CUDA server pays around the kernel: the first call, the host's time for a small call,
//! and the memory pool. These must run before anything else in the process.

use crate::timing::{median, micros_since, time};
use anyhow::Result;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaFunction, LaunchConfig, PushKernelArg};
use candle_core::{CpuStorage, CudaStorage, CustomOp1, Device, Layout, Shape, Tensor};
use candle_fused::Softmax;
use std::time::Instant;

/// Allocates an output and launches a kernel that does nothing: the least that an op can do.
#[derive(Clone)]
struct Empty(CudaFunction);

impl CustomOp1 for Empty {
    fn name(&self) -> &'static str {
        "empty"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> candle_core::Result<(CpuStorage, Shape)> {
        candle_core::bail!("the empty op is for CUDA")
    }

    fn cuda_fwd(
        &self,
        input: &CudaStorage,
        layout: &Layout,
    ) -> candle_core::Result<(CudaStorage, Shape)> {
        let (device, shape) = (input.device.clone(), layout.shape().clone());
        // SAFETY: nothing reads the output.
        let mut output = unsafe { device.alloc::<f32>(shape.elem_count()) }?;
        let stream = device.cuda_stream();
        let mut launch = stream.launch_builder(&self.0);
        launch.arg(input.as_cuda_slice::<f32>()?).arg(&mut output);
        // SAFETY: the arguments are the kernel's, and it touches no memory.
        unsafe { launch.launch(LaunchConfig::for_num_elems(1)) }.w()?;
        Ok((CudaStorage::wrap_cuda_slice(output, device), shape))
    }
}

/// Each figure's name, and its microseconds.
pub fn measure(device: &Device) -> Result<Vec<(String, f64)>> {
    let random = |shape: &[usize]| Tensor::randn(0f32, 1f32, shape, device);
    let mut figures = Vec::new();

    let logits = random(&[1, 151936])?;
    device.synchronize()?;
    let start = Instant::now();
    candle_fused::softmax_last_dim(&logits)?;
    device.synchronize()?;
    figures.push(("first call".to_string(), micros_since(start)));

    let large = random(&[16384, 4096])?;
    let waiting_step = || {
        candle_fused::softmax_last_dim(&large)?;
        Ok(device.synchronize()?)
    };
    waiting_step()?;
    let name = "softmax:f32:16384x4096, then a wait";
    figures.push((name.to_string(), time(device, 50.0, waiting_step)?));
    candle_fused::keep_device_memory(device)?;
    let name = format!("{name}, with keep_device_memory");
    figures.push((name, time(device, 50.0, waiting_step)?));

    let empty = Empty(crate::cuda::kernel(device.as_cuda_device()?, "nothing")?);
    let scores = random(&[1, 32, 1, 1024])?;
    for (name, xs) in [("1x151936", logits), ("1x32x1x1024", scores)] {
        // In turns, so that both see the same state of the host.
        let (mut empties, mut softmaxes) = (Vec::new(), Vec::new());
        for _ in 0..25 {
            empties.push(host_time(&xs, empty.clone())?);
            softmaxes.push(host_time(&xs, Softmax::new())?);
        }
        figures.push((format!("host time, empty op, {name}"), median(empties)));
        figures.push((format!("host time, softmax, {name}"), median(softmaxes)));
    }
    Ok(figures)
}

fn host_time(xs: &Tensor, op: impl CustomOp1 + Clone + Send + Sync + 'static) -> Result<f64> {
    // Few enough that the driver's queue never fills and makes the host wait.
    const CALLS: usize = 200;
    xs.device().synchronize()?;
    let start = Instant::now();
    for _ in 0..CALLS {
        xs.apply_op1(op.clone())?;
    }
    Ok(micros_since(start) / CALLS as f64)
}
