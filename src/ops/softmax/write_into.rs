//! A softmax into a tensor that exists already.

use candle_core::{CpuStorage, InplaceOp1, Layout, Result, Tensor};

use super::{OP, Softmax};
use crate::backend::{Backend, Call, Held, ensure};
use crate::job::kernels::X;
use crate::job::kernels::softmax::{BIAS, Pass};
use crate::ops::check;

impl Softmax {
    /// Writes the result into `out`, and records no gradient.
    ///
    /// `out` is contiguous, with the shape of `xs` and the output dtype, and may be `xs` itself. It
    /// is an error if it shares storage with an argument in any other way, or tracks gradients.
    pub fn write_into(&self, xs: &Tensor, mask: Option<&Tensor>, out: &Tensor) -> Result<()> {
        check::dtype(OP, "the input", xs.dtype(), check::FLOATS)?;
        check::elements(OP, xs.dims())?;
        check::same_device(OP, xs, [("out", out)])?;
        check::shape(OP, "out", out.dims(), xs.dims())?;
        check::dtype(OP, "out", out.dtype(), &[self.result_dtype(xs.dtype())])?;
        let strides = out.stride();
        ensure!(
            OP,
            out.is_contiguous(),
            "out must be contiguous, got strides {strides:?}"
        );
        ensure!(
            OP,
            !out.track_op(),
            "write_into records no gradient, but got an out that tracks gradients: detach it"
        );

        // Found by address and with no lock kept, since writing takes the lock of `out`.
        let address = |tensor| Held::new("", tensor).address();
        let shares = |tensor| address(tensor) == address(out);
        let in_place = shares(xs)
            && xs.is_contiguous()
            && xs.layout().start_offset() == out.layout().start_offset();
        let xs = (!in_place).then_some(xs);
        for (name, argument) in [
            ("the input", xs),
            ("the mask", mask),
            ("keep_where", self.keep_where.as_ref()),
            ("drop_where", self.drop_where.as_ref()),
            ("key_lengths", self.key_lengths.as_ref()),
            ("alibi", self.alibi.as_ref()),
            ("sinks", self.sinks.as_ref()),
        ] {
            ensure!(
                OP,
                !argument.is_some_and(shares),
                "out shares storage with {name}: it must be the input itself, or apart from every \
                 argument"
            );
        }
        if out.elem_count() == 0 {
            // Candle takes the zero strides of an empty tensor for an overlap. This only checks.
            let xs = xs.unwrap_or(out);
            return match mask {
                Some(mask) => xs.apply_op2_no_bwd(mask, self).map(drop),
                None => xs.apply_op1_no_bwd(self).map(drop),
            };
        }
        out.inplace_op1(&WriteInto { op: self, xs, mask })
    }
}

struct WriteInto<'a> {
    op: &'a Softmax,
    /// `None` in place.
    xs: Option<&'a Tensor>,
    mask: Option<&'a Tensor>,
}

impl WriteInto<'_> {
    fn write<B: Backend>(&self, out: &mut B, layout: &Layout) -> Result<()> {
        let device = out.device().clone();
        let (op, device, dims) = (OP, &device, layout.dims());
        let call = Call::<B> { op, device };
        let xs = Held::maybe("xs", self.xs);
        let mask = Held::maybe("the mask", self.mask);
        let (xs, mask) = (call.maybe_view(&xs)?, call.maybe_view(&mask)?);

        let dtype = xs.map_or(out.dtype(), |xs| xs.dtype());
        let reduced = self.op.check(dtype, dims, mask)?;
        let job = call.job(dims, &reduced).each(BIAS, mask);
        let job = job.output(out, layout.start_offset());
        let job = match xs {
            Some(xs) => job.each(X, xs),
            None => job.in_place(),
        };
        self.op.run(call, job, dims, Pass::Forward)
    }
}

impl InplaceOp1 for WriteInto<'_> {
    fn name(&self) -> &'static str {
        OP
    }

    fn cpu_fwd(&self, out: &mut CpuStorage, layout: &Layout) -> Result<()> {
        self.write(out, layout)
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, out: &mut candle_core::CudaStorage, layout: &Layout) -> Result<()> {
        self.write(out, layout)
    }

    #[cfg(feature = "metal")]
    fn metal_fwd(&self, out: &mut candle_core::MetalStorage, layout: &Layout) -> Result<()> {
        self.write(out, layout)
    }
}
