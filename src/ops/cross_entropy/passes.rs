//! The forward and backward passes of a loss that has all its logits.

use candle_core::{CustomOp2, DType, Result, Shape, Tensor};

use super::objective::{Objective, RowLosses, bind_factors};
use super::{CrossEntropy, OP};
use crate::backend::{Backend, Call, Output, tensor};
use crate::job::{OUT, View, X, acc_dtype};
use crate::kernels::loss;
use crate::locks::Argument;
use crate::ops::dims::kept;
use crate::ops::dispatch::{forward_to, with_call};
use crate::ops::{check, first_order};

/// One loss over logits that have been checked.
struct Problem<'a, B: Backend> {
    call: Call<'a, B>,
    objective: Objective<'a, B>,
    logits: View<'a, B>,
    targets: View<'a, B>,
    class_dim: usize,
}

impl<'a, B: Backend> Problem<'a, B> {
    fn new(
        op: &'a CrossEntropy,
        call: Call<'a, B>,
        logits: View<'a, B>,
        targets: View<'a, B>,
    ) -> Result<Self> {
        check::input(OP, "the logits", logits)?;
        let (dtype, dims) = (logits.dtype(), logits.dims());
        let targets = call.argument("the targets", targets.storage, targets.layout)?;
        let class_dim = op.class_dim.resolve(OP, dims)?[0];
        let ids = targets.dtype().is_int().then_some(targets);
        if ids.is_none() {
            check::dtype(
                OP,
                "probability targets",
                targets.dtype(),
                &[dtype, DType::F32],
            )?;
            check::shape(OP, "probability targets", targets.dims(), dims)?;
        }
        let rows = (kept(dims, &[class_dim]), dims[class_dim]);
        Ok(Self {
            call,
            objective: Objective::new(op, call, dtype, rows, ids)?,
            logits,
            targets,
            class_dim,
        })
    }

    /// Fills whichever of the losses and the gradient are given, from one read of the logits.
    fn run(
        &self,
        losses: Option<&mut RowLosses<B>>,
        gradient: Option<&mut B>,
        grad_out: Option<View<B>>,
    ) -> Result<()> {
        let (objective, dims) = (&self.objective, self.logits.dims());
        let job = || {
            let job = objective.job(dims, self.class_dim).each(X, self.logits);
            match objective.options.ids {
                true => job.per_row(loss::TARGETS, self.targets),
                false => job.each(loss::TARGETS, self.targets),
            }
        };
        let row_dims = kept(dims, &[self.class_dim]);
        let gathered = objective.exchange(row_dims.iter().product(), job)?;
        let factors = match gradient {
            Some(_) => objective.mean_factors()?,
            None => None,
        };
        let job = RowLosses::bind(losses, job(), 0).per_row(loss::GRAD_OUT, grad_out);
        let row_weights = objective
            .row_weights
            .as_ref()
            .map(|it| (it.storage(), it.layout(&row_dims, 0)));
        let row_weights = row_weights
            .as_ref()
            .map(|(storage, layout)| View::new(*storage, layout));
        let job = bind_factors(job, factors.as_ref()).per_row(loss::ROW_WEIGHTS, row_weights);
        objective.run(job.output(OUT, gradient, 0), gathered.as_ref())
    }

    fn loss(&mut self, gradient: Option<&mut B>) -> Result<(B, Shape)> {
        if self.objective.is_empty() {
            return self.objective.zero_loss();
        }
        self.objective.reduce_in_job();
        let mut losses = self.objective.allocate_losses()?;
        self.objective.check_ids()?;
        self.run(Some(&mut losses), gradient, None)?;
        self.objective.reduce(losses)
    }

    fn gradient(&mut self, of_targets: bool, grad_out: View<B>) -> Result<Output> {
        let of = if of_targets {
            self.targets
        } else {
            self.logits
        };
        let mut gradient = self.call.allocate(of.dtype(), of.dims())?;
        self.objective.options.target_gradient = of_targets;
        self.objective.options.grad_scale = 1.;
        if !self.objective.is_empty() {
            self.run(None, Some(&mut gradient), Some(grad_out))?;
        }
        Ok(Output::new(gradient, of.dims()))
    }
}

impl CrossEntropy {
    /// `(loss, d_logits)` from one read of the logits, with no autograd graph.
    ///
    /// Under [`Reduction::None`](crate::Reduction::None) it is the gradient of the sum.
    pub fn loss_and_grad(&self, logits: &Tensor, targets: &Tensor) -> Result<(Tensor, Tensor)> {
        let (logits, targets) = (
            Argument::new("the logits", logits),
            Argument::new("the targets", targets),
        );
        self.wait_for_writers([&logits, &targets]);
        with_call!(OP, &logits, self.constants().chain([&targets]), |call| {
            let mut problem = Problem::new(self, call, call.view(&logits)?, call.view(&targets)?)?;
            let mut gradient = call.allocate(logits.dtype(), logits.dims())?;
            let (loss, shape) = problem.loss(Some(&mut gradient))?;
            Ok((tensor(loss, shape), tensor(gradient, logits.dims())))
        })
    }

    fn forward<B: Backend>(
        &self,
        call: Call<B>,
        logits: View<B>,
        targets: View<B>,
    ) -> Result<(B, Shape)> {
        Problem::new(self, call, logits, targets)?.loss(None)
    }
}

impl CustomOp2 for CrossEntropy {
    fn name(&self) -> &'static str {
        OP
    }

    forward_to!(forward(logits, layout, targets, targets_layout));

    fn bwd(
        &self,
        logits: &Tensor,
        targets: &Tensor,
        result: &Tensor,
        grad_out: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        let rows = kept(logits.dims(), &self.class_dim.resolve(OP, logits.dims())?);
        check::backward(
            OP,
            logits,
            grad_out,
            (acc_dtype(logits.dtype()), self.result_dims(&rows)),
        )?;
        let of_targets = targets.dtype().is_float() && targets.track_op();
        let of_logits = logits.track_op() || !of_targets;

        let sources = [result, logits, targets, grad_out];
        let (logits, targets) = (
            Argument::new("the logits", logits),
            Argument::new("the targets", targets),
        );
        let grad_out = Argument::new("the upstream gradient", grad_out);
        let gradient = |wanted: bool, of_targets| {
            let others = self.constants().chain([&targets, &grad_out]);
            let compute = || {
                let gradient = with_call!(OP, &logits, others, |call| {
                    let mut problem =
                        Problem::new(self, call, call.view(&logits)?, call.view(&targets)?)?;
                    problem.gradient(of_targets, call.view(&grad_out)?)
                })?;
                first_order::gradient(OP, gradient, &sources)
            };
            wanted.then(compute).transpose()
        };
        Ok((gradient(of_logits, false)?, gradient(of_targets, true)?))
    }
}
