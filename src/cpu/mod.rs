//! The CPU back end.
//!
//! Every kernel is the same [`walk`] over rows: load a tile into a buffer of the accumulator type, fold
//! it into a small state, merge the states, finish, and store. So the kernels know
//! nothing of dtypes, layouts, threads or instruction sets. A pass with too little arithmetic to
//! pay for that copy works straight on [`dense`] memory, and interleaved rows are read as
//! [`columns`]. The thresholds are all in [`tuning`].

pub mod columns;
pub mod dense;
pub mod math;
pub mod memory;
pub mod online_softmax;
pub mod product;
pub mod simd;
pub mod threads;
pub mod tuning;
pub mod view;
pub mod walk;
pub mod welford;

use candle_core::{CpuStorage, Result};

use crate::job::{Axis, Job, Memory, Rows, X};
use memory::Operands;
use simd::{Vector, WithVector};

/// Implemented by each kernel's `Options`.
pub trait CpuKernel {
    fn run<V: Vector>(&self, rows: &Rows, operands: &Operands);
}

pub fn run(job: &Job, mut memory: Vec<Memory<CpuStorage>>, kernel: &impl CpuKernel) -> Result<()> {
    let (rows, operands) = (&job.rows, &Operands::new(job, &mut memory)?);
    simd::dispatch(
        job.acc,
        Run {
            kernel,
            rows,
            operands,
        },
    );
    Ok(())
}

struct Run<'a, K> {
    kernel: &'a K,
    rows: &'a Rows,
    operands: &'a Operands<'a>,
}

impl<K: CpuKernel> WithVector for Run<'_, K> {
    fn is_column_reduce(&self) -> bool {
        let many = |dim: &Axis| dim.strides[X] == 1 && dim.size >= tuning::PAIRED_REGISTER_ROWS;
        self.rows.run.strides[X] != 1 && self.rows.outer.iter().any(many)
    }

    fn run<V: Vector>(self) {
        self.kernel.run::<V>(self.rows, self.operands);
    }
}
