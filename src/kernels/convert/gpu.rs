//! The GPU entry point of a conversion.

use candle_core::Result;

use super::Options;
use crate::gpu::entry::Access::*;
use crate::gpu::entry::{Body, Entry, F32_AND_HALVES, F64, WITH_NONE, entry, program};
use crate::gpu::{GpuKernel, Launcher, Program, Request};
use crate::job::{OUT, X};

pub static PROGRAM: Program = program!("convert", [CONVERT]);

static CONVERT: Entry = Entry {
    instances: &[
        (F32_AND_HALVES, Vectorized, WITH_NONE, 4, 256),
        (F32_AND_HALVES, Strided, WITH_NONE, 8, 256),
        (F64, Strided, WITH_NONE, 8, 256),
    ],
    ..entry!("convert", Body::Map)
};

impl GpuKernel for Options {
    fn program(&self) -> &'static Program {
        &PROGRAM
    }

    fn launch(&self, gpu: &mut Launcher) -> Result<()> {
        let job = gpu.job;
        // Vector loads are for a scaled copy in one dtype. Strided access takes any dtypes.
        let dtype = job
            .dtype(OUT)
            .filter(|&dtype| dtype.is_float() && job.dtype(X) == Some(dtype));
        let plan = gpu.plan(Request {
            dtype: dtype.or(Some(job.acc)),
            may_vectorize: dtype.is_some() && !self.accumulate && gpu.is_cuda(),
            ..Request::new(&CONVERT)
        })?;
        gpu.walk(&plan, self)
    }
}
