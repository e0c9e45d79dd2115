//! One call of the linear loss: its checks, its budget and outputs, and its one or two passes.

use candle_core::{DType, Layout, Result, Shape};

use super::budget::{Budget, Logits};
use super::headroom::Headroom;
use super::matrix::Matrix;
use super::skip::KeptRows;
use super::slices::Slicer;
use super::tiles::usable;
use super::{LinearCrossEntropy, OP};
use crate::backend::{Backend, Call};
use crate::error::{element_count, ensure};
use crate::job::{View, acc_dtype};
use crate::kernels::loss::SUMMARY_LEN;
use crate::ops::check;
use crate::ops::cross_entropy::{Objective, Reduction};
use crate::ops::dense::Dense;

pub struct Arguments<'a, B> {
    pub hidden: View<'a, B>,
    pub weight: View<'a, B>,
    pub targets: View<'a, B>,
    pub grad_out: Option<View<'a, B>>,
}

/// Of `hidden`, the weight and the bias. That of the bias is in the accumulator's dtype.
pub type Gradients<T> = [Option<T>; 3];

#[derive(Clone, Copy)]
pub struct Wanted {
    pub loss: bool,
    pub gradients: [bool; 3],
}

pub struct Outcome<B> {
    pub loss: Option<(B, Shape)>,
    pub gradients: Gradients<B>,
}

pub fn run<B: Backend>(
    op: &LinearCrossEntropy,
    call: Call<B>,
    arguments: Arguments<B>,
    wanted: Wanted,
) -> Result<Outcome<B>> {
    let Arguments {
        hidden,
        weight,
        targets,
        grad_out,
    } = arguments;
    let (row_dims, classes) = check_shapes(op, hidden, weight)?;
    let (dtype, width) = (hidden.dtype(), weight.dims()[1]);
    let objective = Objective::new(
        &op.loss,
        call,
        dtype,
        (row_dims.to_vec(), classes),
        Some(targets),
    )?;
    let gradients = [
        (dtype, hidden.dims()),
        (dtype, weight.dims()),
        (acc_dtype(dtype), &[classes]),
    ];
    let zeros = |objective: &Objective<B>| {
        let mut outcome = Outcome {
            loss: wanted.loss.then(|| objective.zero_loss()).transpose()?,
            gradients: [None, None, None],
        };
        for (i, (dtype, dims)) in gradients
            .into_iter()
            .enumerate()
            .filter(|it| wanted.gradients[it.0])
        {
            outcome.gradients[i] = Some(call.zeros(dtype, dims)?);
        }
        Ok(outcome)
    };
    if objective.is_empty() {
        return zeros(&objective);
    }

    // Candle's `index_select` counts in 32 bits.
    let skips = (op.skip_ignored || hidden.storage.on_host().is_some())
        && (1..1 << 31).contains(&hidden.layout.shape().elem_count());
    let kept = skips.then(|| KeptRows::find(call, targets, objective.options.ignored));
    let Some(kept) = kept.transpose()?.flatten() else {
        return over_rows(op, call, objective, arguments, wanted);
    };
    objective.check_ids()?;
    if kept.count == 0 {
        return zeros(&objective);
    }

    let is_per_row = op.loss.reduction == Reduction::None;
    let Outcome {
        loss,
        gradients: [d_hidden, d_weight, d_bias],
    } = {
        let gather = |view, dtype, width| kept.gather(&Dense::new(call, view, dtype)?, width);
        let (hidden, matrix) = (
            gather(hidden, dtype, width)?,
            Layout::contiguous((kept.count, width)),
        );
        let upstream = grad_out
            .filter(|_| is_per_row)
            .map(|it| gather(it, acc_dtype(dtype), 1));
        let (upstream, vector) = (upstream.transpose()?, Layout::contiguous(kept.count));
        let row_weights = objective.row_weights.as_ref().map(|it| kept.gather(it, 1));
        let row_weights = row_weights.transpose()?.map(Dense::Copied);
        let arguments = Arguments {
            hidden: View::new(&hidden, &matrix),
            weight,
            targets: View::new(&kept.ids, &vector),
            grad_out: upstream
                .as_ref()
                .map(|it| View::new(it, &vector))
                .or(grad_out),
        };
        over_rows(
            op,
            call,
            objective.over(arguments.targets, row_weights),
            arguments,
            wanted,
        )?
    };
    let d_hidden = d_hidden.map(|it| kept.scatter(it, width)).transpose()?;
    let loss = match loss {
        Some((losses, _)) if is_per_row => Some((kept.scatter(losses, 1)?, row_dims.into())),
        loss => loss,
    };
    Ok(Outcome {
        loss,
        gradients: [d_hidden, d_weight, d_bias],
    })
}

/// For arguments that have been checked, and have logits.
fn over_rows<B: Backend>(
    op: &LinearCrossEntropy,
    call: Call<B>,
    mut objective: Objective<B>,
    Arguments {
        hidden,
        weight,
        targets,
        grad_out,
    }: Arguments<B>,
    wanted: Wanted,
) -> Result<Outcome<B>> {
    let (dtype, classes, bias) = (hidden.dtype(), weight.dims()[0], call.maybe_view(&op.bias)?);
    let [wants_hidden, wants_weight, wants_bias] = wanted.gradients;
    let logits_dtype = op.logits_dtype.unwrap_or(dtype);
    let rows = targets.layout.shape().elem_count();
    let logits = Logits {
        dtype,
        widened: logits_dtype != dtype,
        rows,
        classes: objective.widest_shard(),
        copies: wants_weight && !wants_hidden,
    };
    let budget = Budget::new(op.scratch_bytes, logits, usable::<B>)?;
    let mut losses = wanted
        .loss
        .then(|| objective.allocate_losses())
        .transpose()?;
    let mut d_hidden = call.allocate_if(wants_hidden, dtype, hidden.dims())?;
    let mut d_weight = call.allocate_if(wants_weight, dtype, weight.dims())?;
    let mut d_bias = call.allocate_if(wants_bias, acc_dtype(dtype), &[classes])?;
    match grad_out {
        Some(_) => objective.options.grad_scale = 1.,
        None => objective.check_ids()?,
    }
    let gradients = wanted.gradients.contains(&true);
    let divisors = if gradients {
        objective.mean_factors()?
    } else {
        None
    };
    let headroom =
        (gradients && dtype == DType::F16).then(|| Headroom::new(call, &mut objective, rows));
    let mut headroom = headroom.transpose()?;

    let id_dtype = match targets.layout.is_contiguous() {
        true => targets.dtype(),
        false => DType::I64,
    };
    let dense = |view| Dense::new(call, view, acc_dtype(dtype));
    let slicer = Slicer {
        call,
        objective: &objective,
        hidden: Matrix::new(call, hidden)?,
        weight: Matrix::new(call, weight)?,
        targets: Dense::new(call, targets, id_dtype)?,
        grad_out: grad_out.map(dense).transpose()?,
        grad_out_stride: grad_out.map_or(0, |grad_out| usize::from(!grad_out.dims().is_empty())),
        bias: bias.map(dense).transpose()?,
        divisors,
        budget,
        dtype,
        logits_dtype,
        dims: [rows, classes, weight.dims()[1]],
    };
    let (first_pass, second_pass) = match (budget.slice_classes, d_weight.as_mut()) {
        (Some(slice_classes), Some(d_weight)) => (None, Some((slice_classes, d_weight))),
        (_, d_weight) => (d_weight, None),
    };
    let mut summaries = call.allocate_if(
        second_pass.is_some(),
        acc_dtype(dtype),
        &[rows, SUMMARY_LEN],
    )?;
    slicer.by_rows(
        losses.as_mut(),
        [d_hidden.as_mut(), first_pass, d_bias.as_mut()],
        summaries.as_mut(),
        headroom.as_mut(),
    )?;
    if let (Some((slice_classes, d_weight)), Some(summaries)) = (second_pass, &summaries) {
        slicer.by_classes(slice_classes, summaries, d_weight, headroom.as_ref())?;
    }

    let d_hidden = d_hidden.map(|part| objective.sum_over_ranks(part, hidden.dims()));
    Ok(Outcome {
        loss: losses.map(|losses| objective.reduce(losses)).transpose()?,
        gradients: [d_hidden.transpose()?, d_weight, d_bias],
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
    if let Some(dtype) = op.logits_dtype {
        check::dtype(
            OP,
            "logits_dtype",
            dtype,
            &[hidden.dtype(), acc_dtype(hidden.dtype())],
        )?;
    }
    element_count(OP, weight.dims())?;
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
