//! The state that passes from one launch of a job to the next.

use candle_core::{DType, Result};

use super::device::{Bind, Buffer, Device, Launch};
use super::entry::{Access, Entry, OptionSet, Program, Variant, WITH_NONE};
use super::params::{Geometry, Operand, Params};
use super::plan::Limits;
use super::subrows;
use super::tuning::Tuning;
use crate::error::{ensure, error};
use crate::job::fields::Field;
use crate::job::{Binding, Job, Memory, OUT, X};

/// Implemented by each kernel's `Options`.
pub trait GpuKernel {
    #[allow(dead_code, reason = "only Metal compiles at run time")]
    fn program(&self) -> &'static Program;

    /// Whether all that it launches for a job with segments is one walk, which may then be over subrows.
    fn takes_subrows(&self) -> bool {
        false
    }

    fn launch(&self, gpu: &mut Launcher) -> Result<()>;
}

pub struct Launcher<'a> {
    pub job: &'a Job,
    pub tuning: Tuning,
    /// Of the next launch.
    pub geometry: Geometry,
    /// How many of the job's rows make one row of the result.
    pub(super) subrows: usize,
    pub(super) device: &'a mut dyn Device,
    operands: Vec<Operand>,
    buffers: Vec<Option<Buffer>>,
}

pub fn run<'a, B>(
    device: &mut impl Bind<'a, B>,
    job: &Job,
    memory: Vec<Memory<'a, B>>,
    kernel: &dyn GpuKernel,
) -> Result<()> {
    let slots = memory.len();
    let mut buffers = vec![None; slots + 2];
    // Backwards, so that the output is bound before an input that is in place.
    for (slot, memory) in memory.into_iter().enumerate().rev() {
        let buffer = |handle, written| Some(Buffer { handle, written });
        buffers[slot] = match memory {
            Memory::Read(storage) => buffer(device.read(storage)?, false),
            Memory::Write(storage) => buffer(device.write(storage)?, true),
            Memory::InPlace => buffers[OUT],
            Memory::None => None,
        };
    }
    let tuning = Tuning::current();
    let over_subrows = subrows::job(job, &tuning).filter(|_| kernel.takes_subrows());
    let (job, subrows) = match &over_subrows {
        Some(over_subrows) => (over_subrows, job.rows.run.size),
        None => (job, 1),
    };
    let operands = (0..slots).map(|slot| Operand::of(job, slot));
    kernel.launch(&mut Launcher {
        job,
        tuning,
        subrows,
        geometry: Geometry::new(job, &job.rows)?,
        device,
        operands: operands.chain([Operand::default(); 2]).collect(),
        buffers,
    })
}

impl Launcher<'_> {
    /// The variant of an entry point that is not a walk.
    pub fn function(&self, entry: &'static Entry, dtype: DType) -> Result<(Variant, Limits)> {
        let variant = self
            .device
            .variant(entry, dtype, Access::Strided, WITH_NONE);
        Ok((variant, self.device.limits(&variant)?))
    }

    /// The same, for the input's dtype.
    pub fn own_kernel(
        &self,
        entry: &'static Entry,
        access: Access,
        options: OptionSet,
    ) -> Result<(Variant, Limits)> {
        let dtype = self.job.dtype(X).unwrap_or(self.job.acc);
        let variant = self.device.variant(entry, dtype, access, options);
        Ok((variant, self.device.limits(&variant)?))
    }

    pub fn is_cuda(&self) -> bool {
        self.device.is_cuda()
    }

    /// Binds room for `count` entries of `values` accumulators.
    pub fn bind_scratch(&mut self, slot: usize, count: usize, values: usize) -> Result<()> {
        let (op, dtype) = (self.job.op, self.job.acc);
        let bytes = count.saturating_mul(values * dtype.size_in_bytes());
        let refused = |cause| {
            error(
                op,
                format!("cannot allocate {bytes} bytes of scratch: {cause}"),
            )
        };
        let (handle, written) = (self.device.scratch(bytes).map_err(refused)?, true);
        self.buffers[slot] = Some(Buffer { handle, written });
        self.operands[slot] = Operand::new(Binding {
            dtype,
            offset: 0,
            step: values,
        });
        Ok(())
    }

    /// Binds room for the partial results that the next launch writes.
    pub fn bind_partials(&mut self, count: usize, values: usize) -> Result<()> {
        self.bind_scratch(self.operands.len() - 1, count, values)
    }

    /// Has the next launch read the partial results that the last one wrote.
    pub fn pass_on_partials(&mut self) {
        let last = self.operands.len() - 1;
        self.buffers[last - 1] = self.buffers[last].take();
        self.operands[last - 1] = std::mem::take(&mut self.operands[last]);
    }

    pub fn queue(
        &mut self,
        variant: &Variant,
        options: &dyn Field,
        grid: [usize; 3],
        threads: usize,
        shared_bytes: usize,
    ) -> Result<()> {
        ensure!(
            self.job.op,
            grid[0] <= i32::MAX as usize && grid[1] <= usize::from(u16::MAX),
            "{} rows of {} columns are more than a GPU can launch",
            self.job.rows.count(),
            self.job.rows.width()
        );
        self.device.launch(&Launch {
            variant,
            grid: grid.map(|blocks| blocks as u32),
            threads: threads as u32,
            shared_bytes: shared_bytes as u32,
            params: Params {
                geometry: &self.geometry,
                operands: &self.operands,
                options,
                acc: self.job.acc,
            },
            buffers: &self.buffers,
        })
    }
}
