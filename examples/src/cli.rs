//! The arguments that every example takes, and the way that every example fails.

use std::io::{self, ErrorKind};
use std::process::ExitCode;

use anyhow::{Context, Result};
use candle_core::Device;

/// Which model runs, and where.
#[derive(clap::Args)]
pub struct ModelArgs {
    /// A GPT-NeoX checkpoint: its id on the Hugging Face Hub, or its folder
    #[arg(
        long,
        value_name = "ID_OR_FOLDER",
        default_value = "EleutherAI/pythia-14m"
    )]
    pub model: String,
    /// Run on the CPU, even when built with `cuda` or `metal`
    #[arg(long)]
    pub cpu: bool,
}

impl ModelArgs {
    /// The GPU that this build is for, or the CPU.
    pub fn device(&self) -> Result<Device> {
        let device = if cfg!(feature = "cuda") && !self.cpu {
            Device::new_cuda(0)
        } else if cfg!(feature = "metal") && !self.cpu {
            Device::new_metal(0)
        } else {
            Ok(Device::Cpu)
        };
        let device = device.context("cannot open the GPU (--cpu runs without one)")?;
        // Each example waits for a result at every step, which would otherwise empty the pool.
        candle_fused::keep_device_memory(&device)?;
        Ok(device)
    }
}

/// A name to print.
pub fn device_name(device: &Device) -> &'static str {
    match device {
        Device::Cpu => "cpu",
        Device::Cuda(_) => "cuda",
        Device::Metal(_) => "metal",
    }
}

/// Turns the outcome of an example into its exit code, with an error as one line.
pub fn exit_code(outcome: Result<()>) -> ExitCode {
    let Err(error) = outcome else {
        return ExitCode::SUCCESS;
    };
    // A reader such as `head` that has seen enough needs no message.
    if error.downcast_ref().map(io::Error::kind) != Some(ErrorKind::BrokenPipe) {
        // With RUST_BACKTRACE set, Candle's errors go on for many lines.
        let message = format!("{error:#}");
        eprintln!("error: {}", message.lines().next().unwrap_or_default());
    }
    ExitCode::FAILURE
}

/// The largest difference between two runs' figures: NaN if either has a NaN.
pub fn largest_difference(ours: &[f32], theirs: &[f32]) -> f32 {
    let differences = ours.iter().zip(theirs).map(|(a, b)| (a - b).abs());
    differences.max_by(f32::total_cmp).unwrap_or(0.)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nan_does_not_pass_for_a_match() {
        assert_eq!(largest_difference(&[1., 2., 3.], &[1., 4., 2.]), 2.);
        assert!(largest_difference(&[1., -f32::NAN, 3.], &[1., 2., 9.]).is_nan());
    }
}
