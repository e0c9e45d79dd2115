//! The loop over slices: a product makes the logits, the loss kernel replaces them with their
//! gradient, and two more products carry that to the inputs.

use std::ops::Range;

use candle_core::{DType, Layout, Result, Shape, Tensor};

use super::budget::{Budget, padded};
use super::matrix::Matrix;
use super::{LinearCrossEntropy, OP};
use crate::backend::{Backend, Call, Held, View, ensure, tensor};
use crate::job::kernels::X;
use crate::job::kernels::loss::{self, SUMMARY_LEN};
use crate::job::product::Product;
use crate::job::{JobBuilder, Kernel, wide};
use crate::ops::check;
use crate::ops::cross_entropy::{Objective, RowLosses};
use crate::ops::dense::Dense;

pub struct Arguments<'a, B> {
    pub hidden: View<'a, B>,
    pub weight: View<'a, B>,
    pub targets: View<'a, B>,
    pub upstream: Option<View<'a, B>>,
}

#[derive(Clone, Copy)]
pub struct Wanted {
    pub loss: bool,
    pub d_hidden: bool,
    pub d_weight: bool,
}

impl Wanted {
    pub const ALL: Self = Self {
        loss: true,
        d_hidden: true,
        d_weight: true,
    };
}

pub struct Outcome<B> {
    pub loss: Option<(B, Shape)>,
    pub d_hidden: Option<Tensor>,
    pub d_weight: Option<Tensor>,
}

pub fn run<B: Backend>(
    op: &LinearCrossEntropy,
    arguments: Arguments<B>,
    wanted: Wanted,
) -> Result<Outcome<B>> {
    let Arguments {
        hidden,
        weight,
        targets,
        upstream,
    } = arguments;
    let (row_dims, classes) = check_shapes(op, hidden, weight)?;
    let (call, dtype) = (Call::new(OP, hidden.storage), hidden.dtype());
    let (weights, bias) = (
        op.loss.hold_weights(),
        Held::maybe("the bias", op.bias.as_ref()),
    );
    let bias = call.maybe_view(&bias)?;
    let shape = (row_dims.to_vec(), classes);
    let mut objective = Objective::new(
        (&op.loss, &weights),
        call,
        wide(dtype),
        shape,
        Some(targets),
    )?;

    if objective.is_empty() {
        let zeros = |wanted: bool, dims| {
            let zeros = || Ok::<_, candle_core::Error>(tensor(call.zeros(dtype, dims)?, dims));
            wanted.then(zeros).transpose()
        };
        return Ok(Outcome {
            loss: wanted.loss.then(|| objective.zero_loss()).transpose()?,
            d_hidden: zeros(wanted.d_hidden, hidden.dims())?,
            d_weight: zeros(wanted.d_weight, weight.dims())?,
        });
    }

    let rows = row_dims.iter().product();
    let budget = Budget::new(op.scratch_bytes, dtype, rows, objective.widest_shard())?;
    let mut losses = wanted
        .loss
        .then(|| objective.allocate_losses())
        .transpose()?;
    let mut d_hidden = call.allocate_if(wanted.d_hidden, dtype, hidden.dims())?;
    let mut d_weight = call.allocate_if(wanted.d_weight, dtype, weight.dims())?;
    match upstream {
        Some(_) => objective.options.grad_scale = 1.,
        None => objective.check_ids()?,
    }
    let gradients = wanted.d_hidden || wanted.d_weight;
    let factors = gradients
        .then(|| objective.product_factors(upstream))
        .transpose()?;
    // From here on the factors carry it.
    objective.options.grad_scale = 1.;

    let id_dtype = match targets.layout.is_contiguous() {
        true => targets.dtype(),
        false => DType::I64,
    };
    let dense = |view| Dense::new(call, view, wide(dtype));
    let slicer = Slicer {
        call,
        objective: &objective,
        hidden: Matrix::new(call, hidden)?,
        weight: Matrix::new(call, weight)?,
        targets: Dense::new(call, targets, id_dtype)?,
        upstream: upstream.map(dense).transpose()?,
        upstream_stride: upstream.map_or(0, |upstream| usize::from(!upstream.dims().is_empty())),
        bias: bias.map(dense).transpose()?,
        factors,
        budget,
        dtype,
        dims: [rows, classes, weight.dims()[1]],
    };
    match (budget.slice_classes, d_weight.as_mut()) {
        (Some(slice_classes), Some(d_weight)) => {
            let mut summaries = call.allocate(wide(dtype), &[rows, SUMMARY_LEN])?;
            slicer.by_rows(
                losses.as_mut(),
                d_hidden.as_mut(),
                None,
                Some(&mut summaries),
            )?;
            slicer.by_classes(slice_classes, &summaries, d_weight)?;
        }
        (_, d_weight) => slicer.by_rows(losses.as_mut(), d_hidden.as_mut(), d_weight, None)?,
    }

    let d_hidden = d_hidden.map(|part| objective.sum_over_ranks(tensor(part, hidden.dims())));
    Ok(Outcome {
        loss: losses.map(|losses| objective.reduce(losses)).transpose()?,
        d_hidden: d_hidden.transpose()?,
        d_weight: d_weight.map(|d_weight| tensor(d_weight, weight.dims())),
    })
}

/// Gives the dims of the rows, and the number of classes on this rank.
fn check_shapes<'a, B: Backend>(
    op: &LinearCrossEntropy,
    hidden: View<'a, B>,
    weight: View<B>,
) -> Result<(&'a [usize], usize)> {
    check::input(OP, "hidden", hidden)?;
    check::dtype(OP, "the weight", weight.dtype(), &[hidden.dtype()])?;
    check::elements(OP, weight.dims())?;
    let dims = hidden.dims();
    ensure!(
        OP,
        weight.dims().len() == 2 && weight.dims().last() == dims.last(),
        "hidden must have shape [.., width] and the weight [classes, width], got {dims:?} and {:?}",
        weight.dims()
    );
    let class_dim = op.loss.class_dim.resolve(OP, dims)?[0];
    ensure!(
        OP,
        class_dim + 1 == dims.len(),
        "class_dim must be the last dim, got dim {class_dim} of {} dims",
        dims.len()
    );
    let classes = weight.dims()[0];
    if let Some(bias) = &op.bias {
        check::constant(OP, "the bias", bias)?;
        check::shape(OP, "the bias", bias.dims(), &[classes])?;
    }
    Ok((&dims[..class_dim], classes))
}

struct Slicer<'a, B: Backend> {
    call: Call<'a, B>,
    objective: &'a Objective<'a, B>,
    hidden: Matrix<'a, B>,
    weight: Matrix<'a, B>,
    targets: Dense<'a, B>,
    upstream: Option<Dense<'a, B>>,
    upstream_stride: usize,
    bias: Option<Dense<'a, B>>,
    factors: Option<B>,
    budget: Budget,
    dtype: DType,
    /// Rows, classes and width.
    dims: [usize; 3],
}

/// The logits that exist at one time.
struct Slice {
    rows: Range<usize>,
    classes: Range<usize>,
    layout: Layout,
    targets: Layout,
    upstream: Layout,
}

impl<B: Backend> Slicer<'_, B> {
    fn by_rows(
        &self,
        mut losses: Option<&mut RowLosses<B>>,
        mut d_hidden: Option<&mut B>,
        mut d_weight: Option<&mut B>,
        mut summaries: Option<&mut B>,
    ) -> Result<()> {
        let [rows, classes, width] = self.dims;
        let slice_dims = [self.budget.slice_rows, padded(classes)];
        let mut logits = self.call.allocate(self.dtype, &slice_dims)?;
        for rows in ranges(rows, self.budget.slice_rows) {
            let first = rows.start;
            let slice = self.fill(&mut logits, rows, 0..classes)?;
            let gathered = self.objective.exchange(slice.rows.len(), || {
                self.job(&slice).each(X, View::new(&logits, &slice.layout))
            })?;

            let job = RowLosses::bind(losses.as_deref_mut(), self.job(&slice), first);
            let job = job.results(loss::SUMMARY, summaries.as_deref_mut(), first * SUMMARY_LEN);
            let job = match d_hidden.is_some() || d_weight.is_some() {
                true => self.gradient_in_place(job, &slice, &mut logits),
                false => job.each(X, View::new(&logits, &slice.layout)),
            };
            self.objective.run(job, gathered)?;

            if let Some(d_hidden) = d_hidden.as_deref_mut() {
                let weight = self.weight.rows(&slice.classes)?;
                let factors = (View::new(&logits, &slice.layout), self.weight.view(&weight));
                let at = Layout::contiguous_with_offset((slice.rows.len(), width), first * width);
                self.multiply(factors, (d_hidden, &at), self.factors.as_ref(), false)?;
            }
            if let Some(d_weight) = d_weight.as_deref_mut() {
                self.add_to_weight_gradient(&logits, &slice, d_weight)?;
            }
        }
        Ok(())
    }

    /// Each part of the weight's gradient is here one product over all the rows, rounded once.
    fn by_classes(&self, slice_classes: usize, summaries: &B, d_weight: &mut B) -> Result<()> {
        let [rows, classes, _] = self.dims;
        let mut logits = self.call.allocate(self.dtype, &[rows, slice_classes])?;
        for classes in ranges(classes, slice_classes) {
            let options = loss::Options {
                first_class: self.objective.options.first_class + classes.start,
                shards: 1,
                ..self.objective.options
            };
            let slice = self.fill(&mut logits, 0..rows, classes)?;
            let job = self.job(&slice).table(loss::SHARDS, summaries, 0);
            self.gradient_in_place(job, &slice, &mut logits)
                .run(Kernel::Loss(options))?;
            self.add_to_weight_gradient(&logits, &slice, d_weight)?;
        }
        Ok(())
    }

    /// Computes the logits of a slice.
    fn fill(&self, logits: &mut B, rows: Range<usize>, classes: Range<usize>) -> Result<Slice> {
        let shape = (rows.len(), classes.len());
        let layout = Layout::new(shape.into(), vec![padded(classes.len()), 1], 0);
        let hidden = self.hidden.rows(&rows)?;
        let weight = self.weight.rows(&classes)?.transpose(0, 1)?;
        let factors = (self.hidden.view(&hidden), self.weight.view(&weight));
        self.multiply(factors, (logits, &layout), None, false)?;

        let per_row = |offset: usize, stride: usize| {
            Layout::new(
                rows.len().into(),
                vec![stride],
                offset + rows.start * stride,
            )
        };
        Ok(Slice {
            targets: per_row(self.targets.offset(), 1),
            upstream: per_row(
                self.upstream.as_ref().map_or(0, Dense::offset),
                self.upstream_stride,
            ),
            rows,
            classes,
            layout,
        })
    }

    fn job<'j>(&'j self, slice: &'j Slice) -> JobBuilder<'j, B> {
        let job = self.objective.job(slice.layout.dims(), 1);
        let job = job.per_row(
            loss::TARGETS,
            View::new(self.targets.storage(), &slice.targets),
        );
        Dense::bind(&self.bias, job, loss::BIAS, slice.classes.start)
    }

    fn gradient_in_place<'j>(
        &'j self,
        job: JobBuilder<'j, B>,
        slice: &'j Slice,
        logits: &'j mut B,
    ) -> JobBuilder<'j, B> {
        let view = |upstream: &'j Dense<B>| View::new(upstream.storage(), &slice.upstream);
        job.per_row(loss::UPSTREAM, self.upstream.as_ref().map(view))
            .table(loss::FACTORS, self.factors.as_ref(), 0)
            .strided_output(logits, &slice.layout)
            .in_place()
    }

    fn add_to_weight_gradient(&self, d_logits: &B, slice: &Slice, d_weight: &mut B) -> Result<()> {
        let (width, classes) = (self.dims[2], &slice.classes);
        let (transposed, hidden) = (
            slice.layout.transpose(0, 1)?,
            self.hidden.rows(&slice.rows)?,
        );
        let factors = (View::new(d_logits, &transposed), self.hidden.view(&hidden));
        let at = Layout::contiguous_with_offset((classes.len(), width), classes.start * width);
        self.multiply(
            factors,
            (d_weight, &at),
            self.factors.as_ref(),
            slice.rows.start > 0,
        )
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
        B::multiply(
            self.call,
            Product {
                a,
                b,
                out,
                out_layout,
                factors,
                accumulate,
                workspace,
            },
        )
    }
}

fn ranges(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len)
        .step_by(step)
        .map(move |start| start..len.min(start + step))
}
