//! Copies and zeros, made by kernels, since Candle's own cannot be captured in a CUDA graph.

use candle_core::{DType, Layout, Result, Tensor};

use crate::backend::{Backend, Call, JobBuilder};
use crate::job::{OUT, View, X};
use crate::kernels::{convert, total};
use crate::locks::Argument;

impl<'a, B: Backend> Call<'a, B> {
    /// A contiguous copy of a tensor that was made during the call, and so is not locked yet.
    pub fn adopt(self, name: &'static str, tensor: &Tensor) -> Result<B> {
        let argument = Argument::new(name, tensor);
        self.locks.read([&argument].into_iter(), |locks| {
            let call = Call::<B> { locks, ..self };
            call.convert(call.view(&argument)?, tensor.dtype())
        })
    }

    pub fn zeros(self, dtype: DType, dims: &[usize]) -> Result<B> {
        let mut zeros = self.allocate(dtype, dims)?;
        self.clear(&mut zeros, &Layout::contiguous(dims))?;
        Ok(zeros)
    }

    pub fn clear(self, storage: &mut B, layout: &Layout) -> Result<()> {
        // A sum over no elements is the zero that every back end can make without the host.
        let mut zero = self.allocate(storage.dtype(), &[])?;
        self.job(&[0], &[0])
            .results(total::RESULT, &mut zero, 0)
            .run(&total::Options::plain_sum())?;
        let scalar = Layout::contiguous(());
        self.elementwise(layout.dims())
            .each(X, View::new(&zero, &scalar))
            .strided_output(storage, layout)
            .run(&convert::Options::copy())
    }

    /// A contiguous copy in `dtype`.
    pub fn convert(self, view: View<B>, dtype: DType) -> Result<B> {
        let mut copy = self.allocate(dtype, view.dims())?;
        self.elementwise(view.dims())
            .each(X, view)
            .output(OUT, &mut copy, 0)
            .run(&convert::Options::copy())?;
        Ok(copy)
    }

    fn elementwise(self, dims: &[usize]) -> JobBuilder<'a, B, convert::Options> {
        self.job(dims, dims.len().checked_sub(1).as_slice())
    }
}
