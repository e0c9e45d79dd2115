//! Sinks that learn. They are a setter's tensor, so only `Module::forward` can join them to the graph.

use candle_core::{Layout, Result, Tensor};

use super::{OP, Softmax};
use crate::backend::{Backend, Call, Output};
use crate::job::{OUT, View, X, acc_dtype};
use crate::kernels::softmax::{GRAD_OUT, GRAD_SINKS};
use crate::kernels::total;
use crate::locks::Argument;
use crate::ops::attach::attach;
use crate::ops::dispatch::with_call;
use crate::ops::{check, first_order};

impl Softmax {
    pub(super) fn learn_sinks(&self, xs: &Tensor, sinks: &Tensor) -> Result<Tensor> {
        let op = self.clone().sinks(&sinks.detach());
        let input = Argument::new("the input", xs);
        let output = with_call!(OP, &input, op.constants(), |call| {
            let (storage, shape) = op.plain(call, call.view(&input)?)?;
            Ok(Output::new(storage, shape))
        })?;
        attach(OP, output, &[xs, sinks], move |inputs, result, grad_out| {
            check::backward(OP, inputs[0], grad_out, (result.dtype(), result.dims()))?;
            let xs = Argument::new("the input", inputs[0]);
            let grad_out = Argument::new("the upstream gradient", grad_out);
            let gradients = with_call!(OP, &xs, op.constants().chain([&grad_out]), |call| {
                op.gradients(call, call.view(&xs)?, call.view(&grad_out)?, inputs[1])
            })?;
            let [d_xs, d_sinks] = gradients.map(|it| first_order::gradient(OP, it, &[result]));
            Ok([Some(d_xs?), Some(d_sinks?), None])
        })
    }

    fn gradients<B: Backend>(
        &self,
        call: Call<B>,
        xs: View<B>,
        grad_out: View<B>,
        sinks: &Tensor,
    ) -> Result<[Output; 2]> {
        let (dims, heads, acc) = (xs.dims(), sinks.elem_count(), acc_dtype(xs.dtype()));
        let mut d_xs = call.allocate(xs.dtype(), dims)?;
        if dims.contains(&0) {
            let zeros = call.zeros(sinks.dtype(), &[heads])?;
            return Ok([Output::new(d_xs, dims), Output::new(zeros, heads)]);
        }
        let row_dims = &dims[..dims.len() - 1];
        let mut terms = call.allocate(acc, row_dims)?;
        let job = call
            .job(dims, &[row_dims.len()])
            .each(X, xs)
            .each(GRAD_OUT, grad_out);
        let job = job
            .output(OUT, &mut d_xs, 0)
            .results(GRAD_SINKS, &mut terms, 0);
        self.run(call, job, (dims, None), self.options(xs.dtype(), false))?;

        let queries = row_dims.last().copied().unwrap_or(1);
        let by_head = [
            row_dims.iter().product::<usize>() / heads / queries,
            heads,
            queries,
        ];
        let mut sums = call.allocate(acc, &[heads])?;
        call.job(&by_head, &[0, 2])
            .each(X, View::new(&terms, &Layout::contiguous(&by_head)))
            .results(total::RESULT, &mut sums, 0)
            .run(&total::Options::plain_sum())?;
        let d_sinks = call.convert(View::new(&sums, &Layout::contiguous(heads)), sinks.dtype())?;
        Ok([Output::new(d_xs, dims), Output::new(d_sinks, heads)])
    }
}
