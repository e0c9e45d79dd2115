//! The GPU entry point of the total.

use candle_core::Result;

use super::{Options, TARGETS, WEIGHTS, Z_LOSSES};
use crate::gpu::entry::Access::*;
use crate::gpu::entry::{Body, Entry, F32, F64, WITH_ALL, WITH_NONE, entry, option_set, program};
use crate::gpu::{GpuKernel, Launcher, Program, Request};
use crate::job::X;

pub static PROGRAM: Program = program!("total", [TOTAL]);

/// Without options it only counts the targets.
static TOTAL: Entry = Entry {
    state_values: [8, 8],
    instances: &[
        (F32, Strided, WITH_NONE, 16, 512),
        (F32, Strided, WITH_ALL, 4, 256),
        (F64, Strided, WITH_ALL, 4, 256),
    ],
    ..entry!("total", Body::Reduce)
};

impl GpuKernel for Options {
    fn program(&self) -> &'static Program {
        &PROGRAM
    }

    fn takes_subrows(&self) -> bool {
        true
    }

    fn launch(&self, gpu: &mut Launcher) -> Result<()> {
        let has = |slot| gpu.job.has(slot);
        let sums = self.headroom || !has(TARGETS) || [X, Z_LOSSES, WEIGHTS].into_iter().any(has);
        let plan = gpu.plan(Request {
            options: option_set([(WITH_ALL, sums)]),
            dtype: Some(gpu.job.acc),
            ..Request::new(&TOTAL)
        })?;
        gpu.walk(&plan, self)
    }
}
