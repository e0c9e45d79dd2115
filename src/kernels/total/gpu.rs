//! The GPU entry point of the total.

use candle_core::Result;

use super::Options;
use crate::gpu::entry::Access::*;
use crate::gpu::entry::{Body, Entry, F32, F64, WITH_NONE, entry, program};
use crate::gpu::{GpuKernel, Launcher, Program, Request};

pub static PROGRAM: Program = program!("total", [TOTAL]);

static TOTAL: Entry = Entry {
    state_values: [8, 8],
    instances: &[
        (F32, Strided, WITH_NONE, 4, 256),
        (F64, Strided, WITH_NONE, 4, 256),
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
        let plan = gpu.plan(Request {
            dtype: Some(gpu.job.acc),
            ..Request::new(&TOTAL)
        })?;
        gpu.walk(&plan, self)
    }
}
