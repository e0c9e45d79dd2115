//! Log-sum-exp, which is the loss of a row with no target.

use candle_core::shape::Dims;
use candle_core::{CustomOp1, Result, Shape, Tensor};

use super::check;
use super::dims::{Reduced, kept};
use crate::backend::{Backend, Call, Held, View, forward_to, tensor, with_view};
use crate::job::kernels::X;
use crate::job::kernels::loss::{LOSSES, Options, Targets, UPSTREAM};
use crate::job::{Kernel, wide};

const OP: &str = "log_sum_exp";

const KERNEL: Kernel = Kernel::Loss(Options {
    targets: Targets::None,
    target_gradient: false,
    scale: 1.,
    cap: None,
    smoothing: 0.,
    z_loss: 0.,
    grad_scale: 1.,
    ignored: [0; 2],
    classes: 0,
    first_class: 0,
    shards: 0,
    reduction: crate::Reduction::None,
});

/// `ln Σ exp(x)` with `dims` removed, as f32 (f64 from f64). Over no elements it is −inf.
pub fn log_sum_exp(xs: &Tensor, dims: impl Dims) -> Result<Tensor> {
    let reduced = Reduced::new(dims).resolve(OP, xs.dims())?;
    xs.apply_op1(LogSumExp { reduced })
}

struct LogSumExp {
    reduced: Vec<usize>,
}

impl LogSumExp {
    fn forward<B: Backend>(&self, xs: View<B>) -> Result<(B, Shape)> {
        check::input(OP, "the input", xs)?;
        let call = Call::new(OP, xs.storage);
        let dims = kept(xs.dims(), &self.reduced);
        let mut out = call.allocate(wide(xs.dtype()), &dims)?;
        let job = call.job(xs.dims(), &self.reduced).each(X, xs);
        job.results(LOSSES, &mut out, 0).run(KERNEL)?;
        Ok((out, dims.into()))
    }

    fn gradient<B: Backend>(&self, xs: View<B>, upstream: &Held) -> Result<Tensor> {
        let call = Call::new(OP, xs.storage);
        let mut out = call.allocate(xs.dtype(), xs.dims())?;
        let job = call.job(xs.dims(), &self.reduced).each(X, xs);
        let job = job.per_row(UPSTREAM, call.view(upstream)?);
        job.output(&mut out, 0).run(KERNEL)?;
        Ok(tensor(out, xs.dims()))
    }
}

impl CustomOp1 for LogSumExp {
    fn name(&self) -> &'static str {
        OP
    }

    forward_to!(forward(xs, layout));

    fn bwd(&self, xs: &Tensor, result: &Tensor, upstream: &Tensor) -> Result<Option<Tensor>> {
        check::backward(OP, xs, upstream, (result.dtype(), result.dims()))?;
        let upstream = Held::new("the upstream gradient", upstream);
        with_view!(OP, xs, |xs| self.gradient(xs, &upstream).map(Some))
    }
}
