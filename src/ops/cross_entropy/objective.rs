//! The steps of a loss, shared by the op that has all its logits and the one that has slices.

use candle_core::{DType, Layout, Result, Shape};

use super::{CrossEntropy, Reduction};
use crate::backend::{Backend, Call, JobBuilder, tensor};
use crate::job::{View, X, acc_dtype};
use crate::kernels::loss::{self, SUMMARY_LEN};
use crate::kernels::total;
use crate::ops::check;
use crate::ops::dense::Dense;

pub type LossJob<'a, B> = JobBuilder<'a, B, loss::Options>;
pub type TotalJob<'a, B> = JobBuilder<'a, B, total::Options>;

/// Gives a loss job what a total wrote to its `FACTORS`.
pub fn bind_factors<'j, B: Backend>(job: LossJob<'j, B>, factors: Option<&'j B>) -> LossJob<'j, B> {
    job.table(loss::LOSS_FACTOR, factors, total::LOSS_AT).table(
        loss::Z_LOSS_FACTOR,
        factors,
        total::Z_LOSS_AT,
    )
}

/// A loss whose options have been checked, on one device.
pub struct Objective<'a, B: Backend> {
    op: &'a CrossEntropy,
    call: Call<'a, B>,
    acc: DType,
    /// The shape of the losses before they are reduced.
    row_dims: Vec<usize>,
    /// `None` for probability targets.
    ids: Option<View<'a, B>>,
    weights: Option<Dense<'a, B>>,
    /// One for each row. The jobs of the rows must bind them.
    pub row_weights: Option<Dense<'a, B>>,
    pub options: loss::Options,
}

/// The loss of each row. A mean keeps the z-loss apart, as it has a divisor of its own.
pub struct RowLosses<B> {
    pub losses: B,
    pub z_losses: Option<B>,
}

impl<B: Backend> RowLosses<B> {
    pub fn bind<'j>(this: Option<&'j mut Self>, job: LossJob<'j, B>, row: usize) -> LossJob<'j, B> {
        let Some(this) = this else { return job };
        job.results(loss::LOSSES, &mut this.losses, row).results(
            loss::Z_LOSSES,
            this.z_losses.as_mut(),
            row,
        )
    }
}

impl<'a, B: Backend> Objective<'a, B> {
    /// `here` is the number of classes on this rank, whose logits are in `dtype`.
    pub fn new(
        op: &'a CrossEntropy,
        call: Call<'a, B>,
        dtype: DType,
        (row_dims, here): (Vec<usize>, usize),
        ids: Option<View<'a, B>>,
    ) -> Result<Self> {
        let options = op.checked_options(call.op, dtype, here, ids.is_some())?;
        if let Some(ids) = ids {
            check::dtype(call.op, "class ids", ids.dtype(), check::CLASS_IDS)?;
            check::shape(call.op, "class ids", ids.dims(), &row_dims)?;
        }
        let (weights, acc) = (call.maybe_view(&op.class_weights)?, acc_dtype(dtype));
        let weights = weights.map(|weights| Dense::new(call, weights, acc));
        if let Some(row_weights) = &op.row_weights {
            check::constant(call.op, "row_weights", row_weights)?;
            check::broadcasts(call.op, "row_weights", row_weights.dims(), &row_dims)?;
        }
        let row_weights = call.maybe_view(&op.row_weights)?;
        let row_weights = row_weights.map(|it| Dense::broadcast(call, it, &row_dims, acc));
        Ok(Self {
            op,
            row_weights: row_weights.transpose()?,
            call,
            acc,
            row_dims,
            ids,
            weights: weights.transpose()?,
            options,
        })
    }

    /// The same loss over some of the rows, given their class ids and row weights.
    pub fn over(self, ids: View<'a, B>, row_weights: Option<Dense<'a, B>>) -> Self {
        let (row_dims, ids) = (ids.dims().to_vec(), Some(ids));
        Self {
            row_dims,
            ids,
            row_weights,
            ..self
        }
    }

    /// Looks at the class ids where that is free or was asked for. It comes after the allocations,
    /// which refuse a size that would take too long.
    pub fn check_ids(&self) -> Result<()> {
        let Some(ids) = self.ids else { return Ok(()) };
        let (classes, ignored) = (self.options.classes, &self.options.ignored);
        check::ids(
            (self.call.op, "class"),
            ids,
            1,
            classes,
            ignored,
            self.op.check_targets,
        )
    }

    /// Whether there are no logits on any rank, which makes the loss 0.
    pub fn is_empty(&self) -> bool {
        self.options.classes == 0 || self.row_dims.contains(&0)
    }

    pub fn zero_loss(&self) -> Result<(B, Shape)> {
        let dims = self.op.result_dims(&self.row_dims);
        Ok((self.call.zeros(self.acc, dims)?, dims.into()))
    }

    /// The most classes that any rank holds.
    pub fn widest_shard(&self) -> usize {
        let shards = self.op.shards.iter().flat_map(|shards| &shards.classes);
        shards.copied().max().unwrap_or(self.options.classes)
    }

    pub fn sum_over_ranks(&self, part: B, dims: &[usize]) -> Result<B> {
        match &self.op.shards {
            Some(shards) if !dims.contains(&0) => shards.sum(self.call, tensor(part, dims)),
            _ => Ok(part),
        }
    }

    /// For a caller that has all rows in one job: it then reduces them too, where it can.
    pub fn reduce_in_job(&mut self) {
        // The order of that sum follows the width, and all ranks must get the same bits.
        let sharded = self.op.shards.is_some();
        if B::SUMS_ROWS && !sharded && !self.keeps_z_loss_apart() {
            self.options.reduces = self.op.reduction != Reduction::None;
        }
    }

    pub fn allocate_losses(&self) -> Result<RowLosses<B>> {
        let dims = if self.options.reduces {
            &[]
        } else {
            &self.row_dims[..]
        };
        let apart = self.keeps_z_loss_apart();
        Ok(RowLosses {
            losses: self.call.allocate(self.acc, dims)?,
            z_losses: self.call.allocate_if(apart, self.acc, dims)?,
        })
    }

    /// A loss job that has its class weights.
    pub fn job(&self, dims: &[usize], class_dim: usize) -> LossJob<'_, B> {
        Dense::bind(
            &self.weights,
            self.call.job(dims, &[class_dim]),
            loss::WEIGHTS,
            0,
        )
    }

    /// If the classes are sharded, runs a job that has all its inputs for the summaries of its
    /// `rows`, and gathers those of all ranks.
    pub fn exchange<'j>(
        &self,
        rows: usize,
        job: impl FnOnce() -> LossJob<'j, B>,
    ) -> Result<Option<B>>
    where
        B: 'j,
    {
        let Some(shards) = &self.op.shards else {
            return Ok(None);
        };
        let dims = [rows, SUMMARY_LEN];
        let mut summary = self.call.allocate(self.acc, &dims)?;
        let job = job().results(loss::SUMMARY, &mut summary, 0);
        job.run(&self.options)?;
        shards.gather(self.call, tensor(summary, &dims)).map(Some)
    }

    /// Runs a loss job, with what [`Self::exchange`] gave.
    pub fn run<'j>(&self, job: LossJob<'j, B>, gathered: Option<&'j B>) -> Result<()> {
        job.table(loss::SHARDS, gathered, 0).run(&self.options)
    }

    /// The divisors of a mean, which its gradient needs before any loss is known.
    pub fn mean_factors(&self) -> Result<Option<B>> {
        let mean = self.op.reduction == Reduction::Mean;
        mean.then(|| self.factors(self.total_job(), &self.total_options()))
            .transpose()
    }

    /// The sum of the class weights, which smoothing spreads over a row.
    pub fn weight_sum(&self) -> Result<Option<B>> {
        let Some(weights) = self
            .weights
            .as_ref()
            .filter(|_| self.op.label_smoothing != 0.)
        else {
            return Ok(None);
        };
        let classes = [self.options.classes];
        let layout = Layout::contiguous_with_offset(&classes, weights.offset());
        let mut sum = self.call.allocate(self.acc, &[])?;
        self.call
            .job(&classes, &[0])
            .each(X, View::new(weights.storage(), &layout))
            .results(total::RESULT, &mut sum, 0)
            .run(&total::Options::plain_sum())?;
        Ok(Some(sum))
    }

    /// Runs a total that has all its other inputs for the factors of a gradient.
    pub fn factors(&self, job: TotalJob<B>, options: &total::Options) -> Result<B> {
        let mut factors = self.call.allocate(self.acc, &[total::FACTORS_LEN])?;
        let job = Dense::bind(&self.weights, job, total::WEIGHTS, 0);
        job.results(total::FACTORS, &mut factors, 0).run(options)?;
        Ok(factors)
    }

    pub fn reduce(&self, rows: RowLosses<B>) -> Result<(B, Shape)> {
        if self.options.reduces || self.op.reduction == Reduction::None {
            return Ok((rows.losses, self.op.result_dims(&self.row_dims).into()));
        }
        let layout = Layout::contiguous(&self.row_dims[..]);
        let view = |storage| View::new(storage, &layout);
        let mut loss = self.call.allocate(self.acc, &[])?;
        Dense::bind(&self.weights, self.total_job(), total::WEIGHTS, 0)
            .each(X, view(&rows.losses))
            .each(total::Z_LOSSES, rows.z_losses.as_ref().map(view))
            .results(total::RESULT, &mut loss, 0)
            .run(&self.total_options())?;
        Ok((loss, ().into()))
    }

    fn keeps_z_loss_apart(&self) -> bool {
        self.op.reduction == Reduction::Mean && self.options.z_loss != 0.
    }

    fn total_job(&self) -> TotalJob<'_, B> {
        let all: Vec<_> = (0..self.row_dims.len()).collect();
        self.call
            .job(&self.row_dims, &all)
            .each(total::TARGETS, self.ids)
    }

    pub fn total_options(&self) -> total::Options {
        total::Options {
            mean: self.options.mean,
            ignored: self.options.ignored,
            classes: self.options.classes,
            shrink: self.options.shrink,
            scale: self.options.scale,
            smoothing: self.op.label_smoothing,
            confidence: self.options.confidence,
            share: self.options.share,
            z_loss: self.options.z_loss,
            ..total::Options::plain_sum()
        }
    }
}
