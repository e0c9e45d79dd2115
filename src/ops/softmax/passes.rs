//! The forward and backward passes of a softmax.

use candle_core::{CustomOp1, CustomOp2, DType, Layout, Result, Shape, Tensor};

use super::mask::Mask;
use super::{OP, Softmax};
use crate::backend::{Backend, Call, JobBuilder, Output};
use crate::job::scaling::Scaling;
use crate::job::{OUT, View, X, acc_dtype};
use crate::kernels::softmax::{self as slot, OPEN, Options};
use crate::kernels::total;
use crate::locks::Argument;
use crate::ops::dispatch::{forward_to, with_call};
use crate::ops::{check, first_order};

impl Softmax {
    /// The tensors that were given to setters.
    pub(super) fn constants(&self) -> impl Iterator<Item = &Argument> + Clone {
        let all = [
            &self.keep_where,
            &self.drop_where,
            &self.key_lengths,
            &self.alibi,
            &self.sinks,
        ];
        all.into_iter().flatten()
    }

    pub(super) fn result_dtype(&self, input: DType) -> DType {
        self.output_dtype.unwrap_or(input)
    }

    /// Adds the options to a job over `dims` that has its input and output, and runs it.
    pub(super) fn run<B: Backend>(
        &self,
        call: Call<B>,
        job: JobBuilder<B, Options>,
        (dims, mask): (&[usize], Option<View<B>>),
        options: Options,
    ) -> Result<()> {
        let ready = |mask| Mask::new(call, mask, dims);
        let bias = mask.map(ready).transpose()?;
        let keep = call.maybe_view(&self.keep_where)?.map(ready).transpose()?;
        let drop = call.maybe_view(&self.drop_where)?.map(ready).transpose()?;
        let lengths = call.maybe_view(&self.key_lengths)?;
        let (slopes, sinks) = (call.maybe_view(&self.alibi)?, call.maybe_view(&self.sinks)?);
        if dims.contains(&0) {
            return Ok(());
        }

        let queries = dims.len().checked_sub(2);
        let mut job = job
            .each(slot::BIAS, bias.as_ref().map(Mask::view))
            .each(slot::KEEP, keep.as_ref().map(Mask::view))
            .each(slot::DROP, drop.as_ref().map(Mask::view))
            .leading(slot::LENGTHS, lengths, queries.unwrap_or(0));
        if self.causal || self.window.is_some() || slopes.is_some() {
            job = job.index(slot::QUERY, queries);
        }

        // Two periods can share one split of the heads only if they are equal.
        let period = |view: &Option<View<B>>| view.map_or(1, |view| view.dims()[0]);
        let (tiled, layout);
        let sinks = match sinks {
            Some(sinks) if period(&slopes) > 1 && period(&slopes) != sinks.dims()[0] => {
                let laps = (heads(dims) / sinks.dims()[0], sinks.dims()[0]);
                let laps = sinks.layout.broadcast_as(laps)?;
                tiled = call.convert(View::new(sinks.storage, &laps), sinks.dtype())?;
                layout = Layout::contiguous(heads(dims));
                job = job.leading(slot::SINKS, View::new(&tiled, &layout), dims.len() - 2);
                None
            }
            sinks => sinks,
        };

        let job = job
            .cyclic(slot::SLOPES, slopes, 3)
            .cyclic(slot::SINKS, sinks, 3);
        let queries = queries.map_or(1, |dim| dims[dim] as i64);
        job.run(&Options { queries, ..options })
    }

    /// All that does not depend on the shape.
    pub(super) fn options(&self, input: DType, has_mask: bool) -> Options {
        let (left, right) = self.window.unwrap_or((usize::MAX, usize::MAX));
        let reach = |keys: usize| {
            if keys == usize::MAX {
                OPEN
            } else {
                (keys as u64).min(OPEN as u64) as i64
            }
        };
        let (scale, adds) = (self.scale.unwrap_or(1.), has_mask || self.alibi.is_some());
        Options {
            log: self.log,
            scale,
            scaling: Scaling::new(acc_dtype(input), scale, self.softcap, adds),
            left: reach(left),
            right: if self.causal { 0 } else { reach(right) },
            ..Options::default()
        }
    }

    pub(super) fn plain<B: Backend>(&self, call: Call<B>, xs: View<B>) -> Result<(B, Shape)> {
        self.probabilities(call, xs, None)
    }

    fn masked<B: Backend>(&self, call: Call<B>, xs: View<B>, mask: View<B>) -> Result<(B, Shape)> {
        let mask = call.argument("the mask", mask.storage, mask.layout)?;
        self.probabilities(call, xs, Some(mask))
    }

    fn probabilities<B: Backend>(
        &self,
        call: Call<B>,
        xs: View<B>,
        mask: Option<View<B>>,
    ) -> Result<(B, Shape)> {
        let dims = xs.dims();
        let reduced = self.check(xs.dtype(), dims, mask)?;
        let mut out = call.allocate(self.result_dtype(xs.dtype()), dims)?;
        let job = call.job(dims, &reduced).each(X, xs);
        self.run(
            call,
            job.output(OUT, &mut out, 0),
            (dims, mask),
            self.options(xs.dtype(), mask.is_some()),
        )?;
        Ok((out, dims.into()))
    }

    fn backward(
        &self,
        xs: &Tensor,
        mask: Option<&Tensor>,
        result: &Tensor,
        grad_out: &Tensor,
        bias_gradient: bool,
    ) -> Result<Tensor> {
        check::backward(OP, xs, grad_out, (self.result_dtype(xs.dtype()), xs.dims()))?;
        // A direct call of `bwd` may pass a stand-in, since the input alone is enough.
        let is_result = result.shape() == xs.shape()
            && result.dtype() == grad_out.dtype()
            && result.device().same_device(xs.device())
            && ![xs.id(), grad_out.id()].contains(&result.id());
        let sources = [result, xs, mask.unwrap_or(xs), grad_out];
        let result = is_result.then(|| Argument::new("the result", result));
        let mask = mask.map(|mask| Argument::new("the mask", mask));
        let xs = Argument::new("the input", xs);
        let grad_out = Argument::new("the upstream gradient", grad_out);
        let others = self
            .constants()
            .chain(&mask)
            .chain(&result)
            .chain([&grad_out]);
        let gradient = with_call!(OP, &xs, others, |call| {
            let (mask, result) = (call.maybe_view(&mask)?, call.maybe_view(&result)?);
            self.gradient(
                call,
                call.view(&xs)?,
                mask,
                result,
                call.view(&grad_out)?,
                bias_gradient,
            )
        })?;
        first_order::gradient(OP, gradient, &sources)
    }

    fn gradient<B: Backend>(
        &self,
        call: Call<B>,
        xs: View<B>,
        mask: Option<View<B>>,
        result: Option<View<B>>,
        grad_out: View<B>,
        bias_gradient: bool,
    ) -> Result<Output> {
        let dims = xs.dims();
        let reduced = self.check(xs.dtype(), dims, mask)?;
        let of = mask.filter(|_| bias_gradient).unwrap_or(xs);

        // Where the mask is broadcast its gradient is a sum, whose terms must not be rounded first.
        let added = dims.len() - of.dims().len();
        let broadcast =
            |&dim: &usize| dims[dim] != dim.checked_sub(added).map_or(1, |d| of.dims()[d]);
        let summed: Vec<_> = (0..dims.len()).filter(broadcast).collect();
        let direct = summed.is_empty() && acc_dtype(of.dtype()) == acc_dtype(xs.dtype());

        let mut terms = call.allocate(
            if direct {
                of.dtype()
            } else {
                acc_dtype(xs.dtype())
            },
            dims,
        )?;

        let job = call.job(dims, &reduced).each(X, xs);
        let job = job.each(slot::GRAD_OUT, grad_out);
        // Only the CPU is slower at computing the probabilities again than at reading them.
        let job = job.each(
            slot::RESULT,
            result.filter(|_| xs.storage.on_host().is_some()),
        );
        let options = Options {
            bias_gradient,
            ..self.options(xs.dtype(), mask.is_some())
        };
        self.run(call, job.output(OUT, &mut terms, 0), (dims, mask), options)?;
        if direct {
            return Ok(Output::new(terms, of.dims()));
        }

        let mut sum = call.allocate(of.dtype(), of.dims())?;
        call.job(dims, &summed)
            .each(X, View::new(&terms, &Layout::contiguous(dims)))
            .results(total::RESULT, &mut sum, 0)
            .run(&total::Options::plain_sum())?;
        Ok(Output::new(sum, of.dims()))
    }
}

fn heads(dims: &[usize]) -> usize {
    dims.len().checked_sub(3).map_or(1, |dim| dims[dim])
}

impl CustomOp1 for Softmax {
    fn name(&self) -> &'static str {
        OP
    }

    forward_to!(plain(xs, layout));

    fn bwd(&self, xs: &Tensor, result: &Tensor, grad_out: &Tensor) -> Result<Option<Tensor>> {
        let gradient = self.backward(xs, None, result, grad_out, false)?;
        Ok(Some(gradient))
    }
}

impl CustomOp2 for Softmax {
    fn name(&self) -> &'static str {
        OP
    }

    forward_to!(masked(xs, layout, mask, mask_layout));

    fn bwd(
        &self,
        xs: &Tensor,
        mask: &Tensor,
        result: &Tensor,
        grad_out: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        let gradient = |wanted: bool, bias_gradient| {
            let compute = || self.backward(xs, Some(mask), result, grad_out, bias_gradient);
            wanted.then(compute).transpose()
        };
        Ok((
            gradient(xs.track_op() || !mask.track_op(), false)?,
            gradient(mask.track_op(), true)?,
        ))
    }
}
