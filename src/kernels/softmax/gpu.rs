//! The softmax's GPU entry points, and the choice among them.

use candle_core::Result;

use super::*;
use crate::gpu::entry::Access::*;
use crate::gpu::entry::{
    Body, Entry, F32, F32_AND_HALVES, F64, HALVES, OptionSet, WITH_ALL, WITH_NONE, entry,
    option_set, program,
};
use crate::gpu::{GpuKernel, Launcher, Program, Request};
use crate::job::{OUT, X};

pub static PROGRAM: Program = program!("softmax", [FORWARD, GRADIENT]);

const MASKS: OptionSet = WITH_FLAGS | WITH_BIAS;
const ATTENTION: OptionSet = MASKS | WITH_SLOPES | WITH_CAP;

fn score_bytes(options: OptionSet, bytes: usize) -> usize {
    match options & (WITH_BIAS | WITH_SLOPES | WITH_CAP) {
        0 => bytes,
        _ => bytes.max(4),
    }
}

/// Halves have more sets of options, since they have half the time for each element.
static FORWARD: Entry = Entry {
    state_values: [2, 2],
    held_bytes: |options, bytes| [score_bytes(options, bytes), 0],
    instances: &[
        (F32_AND_HALVES, TinyVectorized, WITH_NONE, 2, 512),
        (F32_AND_HALVES, TinyStrided, WITH_NONE, 8, 512),
        (HALVES, TinyVectorized, WITH_OTHER_DTYPE, 2, 512),
        (F32_AND_HALVES, Short, WITH_NONE, 8, 512),
        (F32_AND_HALVES, Vectorized, WITH_NONE, 8, 384),
        (F32_AND_HALVES, RowPacked, WITH_NONE, 8, 384),
        (F32_AND_HALVES, Strided, WITH_NONE, 32, 384),
        (HALVES, Short, WITH_FLAGS, 8, 448),
        (HALVES, Vectorized, WITH_FLAGS, 8, 320),
        (HALVES, Short, WITH_BIAS, 8, 320),
        (F32_AND_HALVES, Short, MASKS, 8, 320),
        (HALVES, Vectorized, MASKS, 4, 384),
        (HALVES, Short, WITH_FLAGS | WITH_SLOPES, 8, 320),
        (HALVES, Short, WITH_FLAGS | WITH_CAP, 8, 320),
        (HALVES, Vectorized, ATTENTION, 4, 320),
        (HALVES, Short, MASKS | WITH_F32_BIAS, 4, 384),
        (F32_AND_HALVES, Vectorized, WITH_OTHER_DTYPE, 4, 384),
        (F32, Vectorized, WITH_ALL, 8, 256),
        (HALVES, Vectorized, WITH_ALL, 4, 256),
        (F32_AND_HALVES, Strided, WITH_ALL, 8, 256),
        (F64, Strided, WITH_ALL, 4, 256),
    ],
    ..entry!("softmax", Body::ReduceAndStore)
};

static GRADIENT: Entry = Entry {
    state_values: [3, 3],
    held_bytes: |options, bytes| match options & WITH_OTHER_DTYPE {
        0 => [score_bytes(options, bytes), bytes],
        _ => [score_bytes(options, bytes), bytes.max(4)],
    },
    instances: &[
        (F32_AND_HALVES, TinyVectorized, WITH_NONE, 2, 512),
        (F32_AND_HALVES, TinyStrided, WITH_NONE, 8, 512),
        (HALVES, TinyVectorized, WITH_OTHER_DTYPE, 2, 512),
        (F32_AND_HALVES, Short, WITH_NONE, 4, 512),
        (F32_AND_HALVES, Vectorized, WITH_NONE, 4, 384),
        (F32_AND_HALVES, RowPacked, WITH_NONE, 8, 256),
        (F32_AND_HALVES, Strided, WITH_NONE, 16, 384),
        (HALVES, Short, WITH_FLAGS, 8, 256),
        (F32_AND_HALVES, Short, MASKS, 4, 384),
        (HALVES, Short, WITH_FLAGS | WITH_SLOPES, 8, 256),
        (HALVES, Vectorized, MASKS | WITH_SLOPES, 4, 320),
        (HALVES, Short, WITH_FLAGS | WITH_CAP, 8, 256),
        (HALVES, Vectorized, WITH_FLAGS | WITH_CAP, 4, 256),
        (HALVES, Vectorized, ATTENTION, 4, 256),
        (HALVES, Vectorized, WITH_OTHER_DTYPE, 4, 256),
        (F32, Vectorized, WITH_ALL, 4, 256),
        (HALVES, Vectorized, WITH_ALL, 2, 256),
        (F32_AND_HALVES, Strided, WITH_ALL, 4, 256),
        (F64, Strided, WITH_ALL, 2, 256),
    ],
    ..entry!("softmax_gradient", Body::ReduceAndStore)
};

impl GpuKernel for Options {
    fn program(&self) -> &'static Program {
        &PROGRAM
    }

    fn takes_subrows(&self) -> bool {
        true
    }

    fn launch(&self, gpu: &mut Launcher) -> Result<()> {
        let job = gpu.job;
        let segmented = !job.rows.segments.is_empty();
        let differs = |slot| job.has(slot) && job.dtype(slot) != job.dtype(X);
        let Scaling { capped, cap, .. } = self.scaling;
        let is_banded = job.has(QUERY) || job.has(LENGTHS);
        let side = |reach: i64| (reach < OPEN).then_some(reach as usize);

        let plan = gpu.plan(Request {
            options: option_set([
                (WITH_FLAGS, job.has(KEEP) || job.has(DROP)),
                (WITH_BIAS, job.has(BIAS)),
                (WITH_SLOPES, job.has(SLOPES)),
                (WITH_CAP, capped),
                (WITH_F32_BIAS, differs(BIAS)),
                (WITH_OTHER_DTYPE, differs(OUT) || differs(GRAD_OUT)),
                (
                    WITH_ALL,
                    segmented || capped && !cap.cheap || job.has(KEEP) && job.has(DROP),
                ),
            ]),
            elementwise: &[X, OUT, GRAD_OUT, BIAS, KEEP, DROP],
            may_vectorize: !segmented,
            // The rows of a pack all read the same columns.
            may_pack_rows: !is_banded,
            may_be_tiny: !is_banded,
            window: [side(self.left), side(self.right)],
            ..Request::new(if job.has(GRAD_OUT) {
                &GRADIENT
            } else {
                &FORWARD
            })
        })?;
        gpu.walk(&plan, self)
    }
}
