//! The loop over slices: a product makes the logits, the loss kernel replaces them with their
//! gradient, and two more products carry that to the inputs.

use std::ops::Range;

use candle_core::{DType, Layout, Result};

use super::OP;
use super::budget::{Budget, padded};
use super::headroom::Headroom;
use super::logits::LogitBuffers;
use super::matrix::Matrix;
use super::passes::Gradients;
use super::tiles::multiply_by_tiles;
use crate::backend::{Backend, Call};

use crate::job::product::Product;
use crate::job::{OUT, View, X, acc_dtype};
use crate::kernels::loss::{self, SUMMARY_LEN};
use crate::kernels::{convert, moments, total};

use crate::ops::cross_entropy::{LossJob, Objective, RowLosses, bind_factors};
use crate::ops::dense::Dense;

pub struct Slicer<'a, B: Backend> {
    pub call: Call<'a, B>,
    pub objective: &'a Objective<'a, B>,
    pub hidden: Matrix<'a, B>,
    pub weight: Matrix<'a, B>,
    pub targets: Dense<'a, B>,
    pub grad_out: Option<Dense<'a, B>>,
    pub grad_out_stride: usize,
    pub bias: Option<Dense<'a, B>>,
    /// The factors of a mean.
    pub divisors: Option<B>,
    pub budget: Budget,
    pub dtype: DType,
    pub logits_dtype: DType,
    /// Rows, classes and width.
    pub dims: [usize; 3],
}

/// The logits that exist at one time.
struct Slice {
    rows: Range<usize>,
    classes: Range<usize>,
    layout: Layout,
    targets: Layout,
    grad_out: Layout,
    row_weights: Layout,
}

impl<B: Backend> Slicer<'_, B> {
    pub fn by_rows(
        &self,
        mut losses: Option<&mut RowLosses<B>>,
        [mut d_hidden, mut d_weight, mut d_bias]: Gradients<&mut B>,
        mut summaries: Option<&mut B>,
        mut headroom: Option<&mut Headroom<B>>,
    ) -> Result<()> {
        let [rows, classes, width] = self.dims;
        let slice_dims = [self.budget.slice_rows, padded(classes)];
        let has_gradient = d_hidden.is_some() || d_weight.is_some() || d_bias.is_some();
        let dtypes = [
            self.logits_dtype,
            if has_gradient {
                self.dtype
            } else {
                self.logits_dtype
            },
        ];
        let mut buffers = LogitBuffers::new(self.call, dtypes, &slice_dims)?;
        for rows in ranges(rows, self.budget.slice_rows) {
            let first = rows.start;
            let slice = self.fill(&mut buffers.logits, rows, 0..classes)?;
            let reading = || {
                self.job(&slice)
                    .each(X, View::new(&buffers.logits, &slice.layout))
            };
            let gathered = self.objective.exchange(slice.rows.len(), reading)?;
            if let Some(headroom) = headroom.as_deref_mut() {
                let job = reading().table(loss::SHARDS, gathered.as_ref(), 0);
                headroom.measure(self.objective, job, first)?;
            }
            let factors = self.factors(headroom.as_deref(), &slice)?;

            let job = self
                .job(&slice)
                .per_row(loss::ROW_WEIGHTS, self.row_weights(&slice));
            let job = RowLosses::bind(losses.as_deref_mut(), job, first);
            let job = job.results(loss::SUMMARY, summaries.as_deref_mut(), first * SUMMARY_LEN);
            let job = match has_gradient {
                true => self.with_gradient(job, &slice, &mut buffers, &factors),
                false => job.each(X, View::new(&buffers.logits, &slice.layout)),
            };
            self.objective.run(job, gathered.as_ref())?;

            let d_logits = buffers.gradient();
            if let Some(d_bias) = d_bias.as_deref_mut() {
                self.add_to_bias_gradient(d_logits, &slice, &factors, d_bias)?;
            }
            if let Some(d_weight) = d_weight.as_deref_mut() {
                // These rows of `d_hidden` are free until the next product.
                let room = d_hidden.as_deref_mut().map(|it| (it, first * width));
                self.add_to_weight_gradient(d_logits, &slice, &factors, d_weight, room)?;
            }
            if let Some(d_hidden) = d_hidden.as_deref_mut() {
                let weight = self.weight.rows(&slice.classes)?;
                let pair = (
                    View::new(d_logits, &slice.layout),
                    self.weight.view(&weight),
                );
                let at = Layout::contiguous_with_offset((slice.rows.len(), width), first * width);
                self.multiply(pair, (d_hidden, &at), factors.as_ref(), false)?;
            }
        }
        Ok(())
    }

    /// Each part of the weight's gradient is here one product over all the rows, rounded once.
    pub fn by_classes(
        &self,
        slice_classes: usize,
        summaries: &B,
        d_weight: &mut B,
        headroom: Option<&Headroom<B>>,
    ) -> Result<()> {
        let [rows, classes, _] = self.dims;
        let dtypes = [self.logits_dtype, self.dtype];
        let mut buffers = LogitBuffers::new(self.call, dtypes, &[rows, slice_classes])?;
        let mut factors = None;
        for classes in ranges(classes, slice_classes) {
            let options = loss::Options {
                first_class: self.objective.options.first_class + classes.start,
                shards: 1,
                ..self.objective.options
            };
            let slice = self.fill(&mut buffers.logits, 0..rows, classes)?;
            if factors.is_none() {
                factors = self.factors(headroom, &slice)?;
            }
            let job = self.job(&slice).table(loss::SHARDS, summaries, 0);
            let job = job.per_row(loss::ROW_WEIGHTS, self.row_weights(&slice));
            self.with_gradient(job, &slice, &mut buffers, &factors)
                .run(&options)?;
            self.add_to_weight_gradient(buffers.gradient(), &slice, &factors, d_weight, None)?;
        }
        Ok(())
    }

    /// In f16, the factors that take the place of the divisors, with the alpha that goes with them.
    fn factors(&self, headroom: Option<&Headroom<B>>, slice: &Slice) -> Result<Option<B>> {
        let factors = headroom.map(|headroom| {
            let job = self
                .call
                .job(&[slice.rows.len()], &[0])
                .each(total::TARGETS, self.targets(slice))
                .each(total::GRAD_OUT, self.grad_out(slice))
                .each(total::ROW_WEIGHTS, self.row_weights(slice))
                .table(total::DIVISORS, self.divisors.as_ref(), 0);
            headroom.factors(self.objective, job, &slice.rows)
        });
        factors.transpose()
    }

    /// Computes the logits of a slice.
    fn fill(&self, logits: &mut B, rows: Range<usize>, classes: Range<usize>) -> Result<Slice> {
        let shape = (rows.len(), classes.len());
        let layout = Layout::new(shape.into(), vec![padded(classes.len()), 1], 0);
        let hidden = self.hidden.rows(&rows)?;
        let weight = self.weight.rows(&classes)?.transpose(0, 1)?;
        let pair = (self.hidden.view(&hidden), self.weight.view(&weight));
        self.multiply(pair, (logits, &layout), None, false)?;

        let per_row = |offset: usize, stride: usize| {
            Layout::new(
                rows.len().into(),
                vec![stride],
                offset + rows.start * stride,
            )
        };
        Ok(Slice {
            targets: per_row(self.targets.offset(), 1),
            grad_out: per_row(
                self.grad_out.as_ref().map_or(0, Dense::offset),
                self.grad_out_stride,
            ),
            row_weights: per_row(
                self.objective.row_weights.as_ref().map_or(0, Dense::offset),
                1,
            ),
            rows,
            classes,
            layout,
        })
    }

    fn targets<'j>(&'j self, slice: &'j Slice) -> View<'j, B> {
        View::new(self.targets.storage(), &slice.targets)
    }

    fn grad_out<'j>(&'j self, slice: &'j Slice) -> Option<View<'j, B>> {
        Some(View::new(
            self.grad_out.as_ref()?.storage(),
            &slice.grad_out,
        ))
    }

    fn row_weights<'j>(&'j self, slice: &'j Slice) -> Option<View<'j, B>> {
        let weights = self.objective.row_weights.as_ref()?;
        Some(View::new(weights.storage(), &slice.row_weights))
    }

    fn job<'j>(&'j self, slice: &'j Slice) -> LossJob<'j, B> {
        let job = self.objective.job(slice.layout.dims(), 1);
        let job = job.per_row(loss::TARGETS, self.targets(slice));
        Dense::bind(&self.bias, job, loss::BIAS, slice.classes.start)
    }

    fn with_gradient<'j>(
        &'j self,
        job: LossJob<'j, B>,
        slice: &'j Slice,
        buffers: &'j mut LogitBuffers<B>,
        factors: &'j Option<B>,
    ) -> LossJob<'j, B> {
        let job = bind_factors(job, factors.as_ref().or(self.divisors.as_ref()));
        buffers.bind(
            job.per_row(loss::GRAD_OUT, self.grad_out(slice)),
            &slice.layout,
        )
    }

    /// The moments' kernel is the one that sums halves down their columns.
    fn add_to_bias_gradient(
        &self,
        d_logits: &B,
        slice: &Slice,
        factors: &Option<B>,
        d_bias: &mut B,
    ) -> Result<()> {
        let (rows, classes) = (slice.rows.len() as f64, slice.classes.len());
        let mut means = self.call.allocate(acc_dtype(self.dtype), &[2, classes])?;
        self.call
            .job(slice.layout.dims(), &[0])
            .each(X, View::new(d_logits, &slice.layout))
            .results(moments::MOMENTS, &mut means, 0)
            .step(moments::MOMENTS, classes)
            .run(&moments::Options {
                count: rows,
                divisor: rows,
            })?;
        let options = convert::Options {
            scale: rows,
            accumulate: slice.rows.start > 0,
            ..Default::default()
        };
        self.call
            .job(&[classes], &[0])
            .each(X, View::new(&means, &Layout::contiguous(classes)))
            .table(convert::FACTOR, factors.as_ref(), total::ALPHA_AT)
            .output(OUT, d_bias, 0)
            .run(&options)
    }

    /// An ignored row's gradient is 0, but its hidden state may be NaN. So the product takes a copy
    /// with zeros there: in `room` if there is any, and otherwise a few columns at a time.
    fn add_to_weight_gradient(
        &self,
        d_logits: &B,
        slice: &Slice,
        factors: &Option<B>,
        d_weight: &mut B,
        room: Option<(&mut B, usize)>,
    ) -> Result<()> {
        let (rows, width, classes) = (slice.rows.len(), self.dims[2], &slice.classes);
        let mut own;
        let (copy, offset, copy_cols) = match room {
            Some((copy, offset)) => (copy, offset, width.max(1)),
            None => {
                let cols = self.budget.copy_cols(self.dtype, rows, width);
                own = self.call.allocate(self.dtype, &[rows, cols])?;
                (&mut own, 0, cols)
            }
        };
        let (transposed, hidden) = (
            slice.layout.transpose(0, 1)?,
            self.hidden.rows(&slice.rows)?,
        );
        let out = Layout::contiguous_with_offset((classes.len(), width), classes.start * width);
        let options = convert::Options {
            ignored: self.objective.options.ignored,
            ..convert::Options::copy()
        };
        for cols in ranges(width, copy_cols) {
            let narrow = |matrix: &Layout| matrix.narrow(1, cols.start, cols.len());
            let copied = Layout::contiguous_with_offset((rows, cols.len()), offset);
            self.call
                .job(copied.dims(), &[1])
                .each(X, self.hidden.view(&narrow(&hidden)?))
                .per_row(convert::TARGETS, self.targets(slice))
                .output(OUT, &mut *copy, offset)
                .run(&options)?;
            let pair = (View::new(d_logits, &transposed), View::new(&*copy, &copied));
            self.multiply(
                pair,
                (d_weight, &narrow(&out)?),
                factors.as_ref(),
                slice.rows.start > 0,
            )?;
        }
        Ok(())
    }

    fn multiply(
        &self,
        (a, b): (View<B>, View<B>),
        (out, out_layout): (&mut B, &Layout),
        factors: Option<&B>,
        accumulate: bool,
    ) -> Result<()> {
        if out_layout.dims().contains(&0) {
            return Ok(());
        }
        if a.dims()[1] == 0 {
            return self.call.clear(out, out_layout);
        }
        let workspace = self.budget.workspace;
        let factors =
            factors.map(|table| (table, [total::ALPHA_AT, total::ZERO_AT, total::ONE_AT]));
        let mut product = Product {
            a,
            b,
            out,
            out_layout,
            factors,
            accumulate,
            workspace,
        };
        B::gemm(OP, self.call.device, &mut product)
            .unwrap_or_else(|| multiply_by_tiles(self.call, product))
    }
}

fn ranges(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len)
        .step_by(step)
        .map(move |start| start..len.min(start + step))
}
