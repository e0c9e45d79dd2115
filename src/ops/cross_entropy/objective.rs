//! The steps of a loss, shared by the op that has all its logits and the one that has slices.

use candle_core::{DType, Layout, Result, Shape, Tensor};

use super::{CrossEntropy, Reduction};
use crate::backend::{Backend, Call, Held, View, ensure, tensor};
use crate::job::kernels::loss::{self, SUMMARY_LEN, Targets};
use crate::job::kernels::{X, total};
use crate::job::{JobBuilder, Kernel};
use crate::ops::check;
use crate::ops::dense::Dense;

/// A loss whose options have been checked, on one device.
pub struct Objective<'a, B: Backend> {
    op: &'a CrossEntropy,
    call: Call<'a, B>,
    wide: DType,
    /// The shape of the losses before they are reduced.
    row_dims: Vec<usize>,
    /// `None` for probability targets.
    ids: Option<View<'a, B>>,
    weights: Option<Dense<'a, B>>,
    pub options: loss::Options,
}

/// The loss of each row. A mean keeps the z-loss apart, as it has a divisor of its own.
pub struct RowLosses<B> {
    losses: B,
    z_losses: Option<B>,
}

impl<B: Backend> RowLosses<B> {
    pub fn bind<'j>(
        this: Option<&'j mut Self>,
        job: JobBuilder<'j, B>,
        row: usize,
    ) -> JobBuilder<'j, B> {
        let Some(this) = this else { return job };
        job.results(loss::LOSSES, &mut this.losses, row).results(
            loss::Z_LOSSES,
            this.z_losses.as_mut(),
            row,
        )
    }
}

impl CrossEntropy {
    pub(in crate::ops) fn hold_weights(&self) -> Option<Held<'_>> {
        Held::maybe("class_weights", self.class_weights.as_ref())
    }

    pub(in crate::ops) fn result_dims<'d>(&self, row_dims: &'d [usize]) -> &'d [usize] {
        match self.reduction {
            Reduction::None => row_dims,
            Reduction::Mean | Reduction::Sum => &[],
        }
    }

    /// The options of the kernel, for a rank that holds `here` classes.
    fn checked_options(&self, op: &str, here: usize, targets: Targets) -> Result<loss::Options> {
        let (smoothing, z_loss) = (self.label_smoothing, self.z_loss);
        let grad_scale = self.grad_scale.unwrap_or(1.);
        check::positive(op, "scale", self.scale)?;
        check::positive(op, "softcap", self.softcap)?;
        ensure!(
            op,
            (0. ..=1.).contains(&smoothing),
            "label_smoothing must be from 0 to 1, got {smoothing}"
        );
        ensure!(
            op,
            z_loss.is_finite() && z_loss >= 0.,
            "z_loss must be finite and not negative, got {z_loss}"
        );
        ensure!(
            op,
            grad_scale.is_finite(),
            "grad_scale must be finite, got {grad_scale}"
        );
        let (first_class, classes) = match &self.shards {
            Some(shards) => shards.check(op, here)?,
            None => (0, here),
        };
        if let Some(weights) = &self.class_weights {
            check::constant(op, "class_weights", weights)?;
            check::shape(op, "class_weights", weights.dims(), &[classes])?;
        }
        let by_default = [-100, u32::MAX.into()];
        Ok(loss::Options {
            targets,
            target_gradient: false,
            scale: self.scale.unwrap_or(1.),
            cap: self.softcap,
            smoothing,
            z_loss,
            grad_scale,
            ignored: self.ignore_index.map_or(by_default, |index| [index; 2]),
            classes,
            first_class,
            shards: self
                .shards
                .as_ref()
                .map_or(0, |shards| shards.classes.len()),
            reduction: Reduction::None,
        })
    }
}

impl<'a, B: Backend> Objective<'a, B> {
    /// `here` is the number of classes on this rank, and `weights` is from `hold_weights`.
    pub fn new(
        (op, weights): (&'a CrossEntropy, &'a Option<Held>),
        call: Call<'a, B>,
        wide: DType,
        (row_dims, here): (Vec<usize>, usize),
        ids: Option<View<'a, B>>,
    ) -> Result<Self> {
        let targets = ids.map_or(Targets::Probabilities, |_| Targets::Ids);
        let options = op.checked_options(call.op, here, targets)?;
        if let Some(ids) = ids {
            check::dtype(call.op, "class ids", ids.dtype(), check::CLASS_IDS)?;
            check::shape(call.op, "class ids", ids.dims(), &row_dims)?;
        }
        let weights = call.maybe_view(weights)?;
        let weights = weights.map(|weights| Dense::new(call, weights, wide));
        Ok(Self {
            op,
            call,
            wide,
            row_dims,
            ids,
            weights: weights.transpose()?,
            options,
        })
    }

    /// Looks at the class ids where that is free or was asked for. It comes after the allocations,
    /// which refuse a size that would take too long.
    pub fn check_ids(&self) -> Result<()> {
        let Some(ids) = self.ids else { return Ok(()) };
        let (classes, ignored) = (self.options.classes, &self.options.ignored);
        check::ids(
            (self.call.op, "class"),
            ids,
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
        Ok((self.call.zeros(self.wide, dims)?, dims.into()))
    }

    /// The most classes that any rank holds.
    pub fn widest_shard(&self) -> usize {
        let shards = self.op.shards.iter().flat_map(|shards| &shards.classes);
        shards.copied().max().unwrap_or(self.options.classes)
    }

    pub fn sum_over_ranks(&self, part: Tensor) -> Result<Tensor> {
        match &self.op.shards {
            Some(shards) if part.elem_count() > 0 => shards.sum(self.call.op, &part),
            _ => Ok(part),
        }
    }

    /// For a caller that has all rows in one job: it then reduces them too, where it can.
    pub fn reduce_in_job(&mut self) {
        // The order of that sum follows the width, and all ranks must get the same bits.
        let sharded = self.op.shards.is_some();
        if B::REDUCES_LOSSES && !sharded && !self.keeps_z_loss_apart() {
            self.options.reduction = self.op.reduction;
        }
    }

    pub fn allocate_losses(&self) -> Result<RowLosses<B>> {
        let dims = match self.options.reduction {
            Reduction::None => &self.row_dims[..],
            _ => &[],
        };
        let apart = self.keeps_z_loss_apart();
        Ok(RowLosses {
            losses: self.call.allocate(self.wide, dims)?,
            z_losses: self.call.allocate_if(apart, self.wide, dims)?,
        })
    }

    /// A loss job that has its class weights.
    pub fn job(&self, dims: &[usize], class_dim: usize) -> JobBuilder<'_, B> {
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
        job: impl FnOnce() -> JobBuilder<'j, B>,
    ) -> Result<Option<Tensor>>
    where
        B: 'j,
    {
        let Some(shards) = &self.op.shards else {
            return Ok(None);
        };
        let dims = [rows, SUMMARY_LEN];
        let mut summary = self.call.allocate(self.wide, &dims)?;
        let job = job().results(loss::SUMMARY, &mut summary, 0);
        job.run(Kernel::Loss(self.options))?;
        shards
            .gather(self.call.op, &tensor(summary, &dims))
            .map(Some)
    }

    /// Runs a loss job, with what [`Self::exchange`] gave.
    pub fn run(&self, job: JobBuilder<B>, gathered: Option<Tensor>) -> Result<()> {
        let gathered = Held::maybe("the result of all_gather", gathered.as_ref());
        let mut job = job;
        if let Some(shards) = self.call.maybe_view(&gathered)? {
            job = job.table(loss::SHARDS, shards.storage, shards.layout.start_offset());
        }
        job.run(Kernel::Loss(self.options))
    }

    /// The divisors of a mean, which its gradient needs before any loss is known.
    pub fn mean_factors(&self) -> Result<Option<B>> {
        let mean = self.op.reduction == Reduction::Mean;
        mean.then(|| self.factors(self.total_job(), None))
            .transpose()
    }

    /// Factors that keep the gradient of the logits in the range of a half, and leave its true
    /// size, with `grad_scale`, to the alpha of a matrix product.
    pub fn product_factors(&self, upstream: Option<View<B>>) -> Result<B> {
        let mut weight_sum = self
            .call
            .allocate_if(self.weights.is_some(), self.wide, &[])?;
        if let Some(weights) = &self.weights {
            let classes = [self.options.classes];
            let layout = Layout::contiguous_with_offset(&classes, weights.offset());
            let job = self.call.job(&classes, &[0]);
            job.each(X, View::new(weights.storage(), &layout))
                .results(total::RESULT, weight_sum.as_mut(), 0)
                .run(Kernel::Total(total::Options::default()))?;
        }
        let job = self.total_job().each(total::UPSTREAM, upstream);
        let headroom = total::Headroom {
            scale: self.options.scale,
            smoothing: self.options.smoothing,
            z_loss: self.options.z_loss,
            grad_scale: self.options.grad_scale,
        };
        self.factors(
            job.table(total::WEIGHT_SUM, weight_sum.as_ref(), 0),
            Some(headroom),
        )
    }

    pub fn reduce(&self, rows: RowLosses<B>) -> Result<(B, Shape)> {
        if self.op.reduction == self.options.reduction {
            return Ok((rows.losses, self.op.result_dims(&self.row_dims).into()));
        }
        let layout = Layout::contiguous(&self.row_dims[..]);
        let view = |storage| View::new(storage, &layout);
        let mut loss = self.call.allocate(self.wide, &[])?;
        self.total_job()
            .each(X, view(&rows.losses))
            .each(total::Z_LOSSES, rows.z_losses.as_ref().map(view))
            .results(total::RESULT, &mut loss, 0)
            .run(self.total_kernel(None))?;
        Ok((loss, ().into()))
    }

    fn keeps_z_loss_apart(&self) -> bool {
        self.op.reduction == Reduction::Mean && self.options.z_loss != 0.
    }

    fn factors(&self, job: JobBuilder<B>, headroom: Option<total::Headroom>) -> Result<B> {
        let mut factors = self.call.allocate(self.wide, &[total::factor::LEN])?;
        let job = job.results(total::FACTORS, &mut factors, 0);
        job.run(self.total_kernel(headroom))?;
        Ok(factors)
    }

    fn total_job(&self) -> JobBuilder<'_, B> {
        let all: Vec<_> = (0..self.row_dims.len()).collect();
        let job = self.call.job(&self.row_dims, &all);
        match self.ids {
            Some(ids) => Dense::bind(
                &self.weights,
                job.each(total::TARGETS, ids),
                total::WEIGHTS,
                0,
            ),
            None => job,
        }
    }

    fn total_kernel(&self, headroom: Option<total::Headroom>) -> Kernel {
        Kernel::Total(total::Options {
            mean: self.op.reduction == Reduction::Mean,
            ignored: self.options.ignored,
            classes: self.options.classes,
            headroom,
        })
    }
}
