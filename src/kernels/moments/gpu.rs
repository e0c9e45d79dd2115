//! The GPU entry points of the moments.

use candle_core::Result;

use super::Options;
use crate::gpu::entry::Access::*;
use crate::gpu::entry::{Body, Entry, F32_AND_HALVES, F64, WITH_NONE, entry, program};
use crate::gpu::{GpuKernel, Launcher, Program, Request};
use crate::job::OUT;

pub static PROGRAM: Program = program!("moments", [FORWARD, GRADIENT]);

static FORWARD: Entry = Entry {
    state_values: [5, 5],
    instances: &[
        (F32_AND_HALVES, TinyVectorized, WITH_NONE, 2, 512),
        (F32_AND_HALVES, TinyStrided, WITH_NONE, 8, 512),
        (F32_AND_HALVES, Short, WITH_NONE, 8, 512),
        (F32_AND_HALVES, Vectorized, WITH_NONE, 8, 384),
        (F32_AND_HALVES, RowPacked, WITH_NONE, 8, 384),
        (F32_AND_HALVES, Strided, WITH_NONE, 32, 384),
        (F64, Strided, WITH_NONE, 4, 256),
    ],
    ..entry!("moments", Body::Reduce)
};

static GRADIENT: Entry = Entry {
    state_values: [5, 5],
    instances: &[
        (F32_AND_HALVES, TinyVectorized, WITH_NONE, 2, 512),
        (F32_AND_HALVES, TinyStrided, WITH_NONE, 8, 512),
        (F32_AND_HALVES, Vectorized, WITH_NONE, 8, 320),
        (F32_AND_HALVES, Strided, WITH_NONE, 32, 320),
        (F64, Strided, WITH_NONE, 4, 256),
    ],
    ..entry!("moments_gradient", Body::ReduceAndStore)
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
            costly_merge: true,
            ..Request::new(if gpu.job.has(OUT) {
                &GRADIENT
            } else {
                &FORWARD
            })
        })?;
        gpu.walk(&plan, self)
    }
}
