//! The forward and backward passes of a softmax.

use candle_core::{CustomOp1, CustomOp2, DType, Layout, Result, Shape, Tensor};

use super::{OP, Softmax};
use crate::backend::{Backend, Call, Held, View, forward_to, tensor, with_view};
use crate::job::kernels::softmax::{self as slot, Options, Pass};
use crate::job::kernels::{X, total};
use crate::job::{JobBuilder, Kernel, wide};
use crate::ops::check;

impl Softmax {
    pub(super) fn result_dtype(&self, input: DType) -> DType {
        self.output_dtype.unwrap_or(input)
    }

    /// Adds the options to a job over `dims` that has its input, mask and output, and runs it.
    pub(super) fn run<B: Backend>(
        &self,
        call: Call<B>,
        job: JobBuilder<B>,
        dims: &[usize],
        pass: Pass,
    ) -> Result<()> {
        let keep = Held::maybe("keep_where", self.keep_where.as_ref());
        let drop = Held::maybe("drop_where", self.drop_where.as_ref());
        let lengths = Held::maybe("key_lengths", self.key_lengths.as_ref());
        let slopes = Held::maybe("alibi", self.alibi.as_ref());
        let sinks = Held::maybe("sinks", self.sinks.as_ref());
        let queries = dims.len().checked_sub(2);

        let mut job = job
            .each(slot::KEEP, call.maybe_view(&keep)?)
            .each(slot::DROP, call.maybe_view(&drop)?)
            .leading(
                slot::LENGTHS,
                call.maybe_view(&lengths)?,
                queries.unwrap_or(0),
            );
        if self.causal || self.window.is_some() || slopes.is_some() {
            job = job.index(slot::QUERY, queries);
        }
        let (slopes, sinks) = (call.maybe_view(&slopes)?, call.maybe_view(&sinks)?);
        if dims.contains(&0) {
            return Ok(());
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

        let (left, right) = self.window.unwrap_or((usize::MAX, usize::MAX));
        job.cyclic(slot::SLOPES, slopes, 3)
            .cyclic(slot::SINKS, sinks, 3)
            .run(Kernel::Softmax(Options {
                pass,
                log: self.log,
                scale: self.scale.unwrap_or(1.),
                cap: self.softcap,
                left,
                right: if self.causal { 0 } else { right },
                queries: queries.map_or(1, |dim| dims[dim]),
            }))
    }

    fn plain<B: Backend>(&self, xs: View<B>) -> Result<(B, Shape)> {
        self.probabilities(xs, None)
    }

    fn masked<B: Backend>(&self, xs: View<B>, mask: View<B>) -> Result<(B, Shape)> {
        let mask = Call::new(OP, xs.storage).argument("the mask", mask.storage, mask.layout)?;
        self.probabilities(xs, Some(mask))
    }

    fn probabilities<B: Backend>(&self, xs: View<B>, mask: Option<View<B>>) -> Result<(B, Shape)> {
        let (call, dims) = (Call::new(OP, xs.storage), xs.dims());
        let reduced = self.check(xs.dtype(), dims, mask)?;
        let mut out = call.allocate(self.result_dtype(xs.dtype()), dims)?;
        let job = call.job(dims, &reduced).each(X, xs).each(slot::BIAS, mask);
        self.run(call, job.output(&mut out, 0), dims, Pass::Forward)?;
        Ok((out, dims.into()))
    }

    fn backward(
        &self,
        xs: &Tensor,
        mask: Option<&Tensor>,
        result: &Tensor,
        upstream: &Tensor,
        pass: Pass,
    ) -> Result<Tensor> {
        check::backward(OP, xs, upstream, (self.result_dtype(xs.dtype()), xs.dims()))?;
        // A direct call of `bwd` may pass a stand-in, since the input alone is enough.
        let is_result = result.shape() == xs.shape()
            && result.dtype() == upstream.dtype()
            && result.device().same_device(xs.device())
            && ![xs.id(), upstream.id()].contains(&result.id());
        let result = is_result.then_some(result);
        let mask = Held::maybe("the mask", mask);
        let upstream = Held::new("the upstream gradient", upstream);
        with_view!(OP, xs, |xs| self
            .gradient(xs, &mask, result, &upstream, pass))
    }

    fn gradient<B: Backend>(
        &self,
        xs: View<B>,
        mask: &Option<Held>,
        result: Option<&Tensor>,
        upstream: &Held,
        pass: Pass,
    ) -> Result<Tensor> {
        let (call, dims) = (Call::new(OP, xs.storage), xs.dims());
        let mask = call.maybe_view(mask)?;
        let reduced = self.check(xs.dtype(), dims, mask)?;
        let of = mask.filter(|_| pass == Pass::BiasGradient).unwrap_or(xs);

        // Where the mask is broadcast its gradient is a sum, whose terms must not be rounded first.
        let added = dims.len() - of.dims().len();
        let broadcast =
            |&dim: &usize| dims[dim] != dim.checked_sub(added).map_or(1, |d| of.dims()[d]);
        let summed: Vec<_> = (0..dims.len()).filter(broadcast).collect();
        let direct = summed.is_empty() && wide(of.dtype()) == wide(xs.dtype());

        let mut terms = call.allocate(if direct { of.dtype() } else { wide(xs.dtype()) }, dims)?;
        let result = Held::maybe("the result", result.filter(|_| xs.storage.reads_results()));
        let job = call.job(dims, &reduced).each(X, xs).each(slot::BIAS, mask);
        let job = job.each(slot::UPSTREAM, call.view(upstream)?);
        let job = job.each(slot::RESULT, call.maybe_view(&result)?);
        self.run(call, job.output(&mut terms, 0), dims, pass)?;
        if direct {
            return Ok(tensor(terms, of.dims()));
        }

        let mut sum = call.allocate(of.dtype(), of.dims())?;
        call.job(dims, &summed)
            .each(X, View::new(&terms, &Layout::contiguous(dims)))
            .results(total::RESULT, &mut sum, 0)
            .run(Kernel::Total(total::Options::default()))?;
        Ok(tensor(sum, of.dims()))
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

    fn bwd(&self, xs: &Tensor, result: &Tensor, upstream: &Tensor) -> Result<Option<Tensor>> {
        let gradient = self.backward(xs, None, result, upstream, Pass::InputGradient)?;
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
        upstream: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        let gradient = |wanted: bool, pass| {
            let compute = || self.backward(xs, Some(mask), result, upstream, pass);
            wanted.then(compute).transpose()
        };
        Ok((
            gradient(xs.track_op() || !mask.track_op(), Pass::InputGradient)?,
            gradient(mask.track_op(), Pass::BiasGradient)?,
        ))
    }
}
