//! A softmax into a tensor that exists already.

use candle_core::{Layout, Result, Tensor};

use super::{OP, Softmax};
use crate::backend::{Backend, Call};
use crate::error::{element_count, ensure};
use crate::job::{OUT, X};
use crate::locks::{self, Argument, Locks};
use crate::ops::check;
use crate::ops::dispatch::on_backend;

impl Softmax {
    /// Writes the result into `out`, and records no gradient.
    ///
    /// `out` is contiguous, with the shape of `xs` and the output dtype, and may be `xs` itself. It
    /// is an error if it shares storage with an argument in any other way, or tracks gradients.
    pub fn write_into(&self, xs: &Tensor, mask: Option<&Tensor>, out: &Tensor) -> Result<()> {
        check::dtype(OP, "the input", xs.dtype(), check::FLOATS)?;
        element_count(OP, xs.dims())?;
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

        let (input, out) = (Argument::new("the input", xs), Argument::new("out", out));
        let in_place = input.shares_storage(&out)
            && xs.is_contiguous()
            && xs.layout().start_offset() == out.layout().start_offset();
        let input = (!in_place).then_some(input);
        let mask = mask.map(|mask| Argument::new("the mask", mask));
        let arguments = input.iter().chain(&mask).chain(self.constants());
        for argument in arguments.clone() {
            ensure!(
                OP,
                !argument.shares_storage(&out),
                "out shares storage with {}: it must be the input itself, or apart from every \
                 argument",
                argument.name
            );
        }
        if out.elem_count() == 0 {
            // Candle takes the zero strides of an empty tensor for an overlap. This only checks.
            return match &mask {
                Some(mask) => xs.apply_op2_no_bwd(mask, self).map(drop),
                None => xs.apply_op1_no_bwd(self).map(drop),
            };
        }
        locks::write(&out, arguments, |locks, storage| {
            on_backend!(OP, storage, |storage| self.write(
                locks,
                &input,
                &mask,
                storage,
                out.layout()
            ))
        })
    }

    /// With no `xs` it works in place.
    fn write<B: Backend>(
        &self,
        locks: &Locks,
        xs: &Option<Argument>,
        mask: &Option<Argument>,
        out: &mut B,
        layout: &Layout,
    ) -> Result<()> {
        let device = out.device().clone();
        let (op, device, dims) = (OP, &device, layout.dims());
        let call = Call::<B> { op, device, locks };
        for argument in xs.iter().chain(mask).chain(self.constants()) {
            ensure!(
                OP,
                !call.view(argument)?.storage.shares_memory(out),
                "out shares its buffer with {}, as a `copy()` does on Metal: make it with \
                 `zeros_like()`",
                argument.name
            );
        }
        let (xs, mask) = (call.maybe_view(xs)?, call.maybe_view(mask)?);

        let dtype = xs.map_or(out.dtype(), |xs| xs.dtype());
        let reduced = self.check(dtype, dims, mask)?;
        let job = call
            .job(dims, &reduced)
            .output(OUT, out, layout.start_offset());
        let job = match xs {
            Some(xs) => job.each(X, xs),
            None => job.in_place(),
        };
        self.run(call, job, (dims, mask), self.options(dtype, mask.is_some()))
    }
}
