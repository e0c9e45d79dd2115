//! A small tensor in the one form that kernels take it in.

use candle_core::{DType, Layout, Result};

use crate::backend::{Backend, Call, JobBuilder, Kernel};
use crate::job::View;

/// The contiguous values of a tensor in a given dtype, copied only if they were not so already.
pub enum Dense<'a, B> {
    Borrowed(&'a B, usize),
    Copied(B),
}

impl<'a, B: Backend> Dense<'a, B> {
    pub fn new(call: Call<B>, view: View<'a, B>, dtype: DType) -> Result<Self> {
        if view.dtype() == dtype && view.layout.is_contiguous() {
            return Ok(Self::Borrowed(view.storage, view.layout.start_offset()));
        }
        call.convert(view, dtype).map(Self::Copied)
    }

    /// The same, of a tensor that broadcasts to `dims`.
    pub fn broadcast(
        call: Call<B>,
        view: View<'a, B>,
        dims: &[usize],
        dtype: DType,
    ) -> Result<Self> {
        if view.dims() == dims {
            return Self::new(call, view, dtype);
        }
        let layout = view.layout.broadcast_as(dims)?;
        call.convert(View::new(view.storage, &layout), dtype)
            .map(Self::Copied)
    }

    /// Where the values from `first` on lie, as a tensor of `dims`.
    pub fn layout(&self, dims: &[usize], first: usize) -> Layout {
        Layout::contiguous_with_offset(dims, self.offset() + first)
    }

    pub fn storage(&self) -> &B {
        match self {
            Self::Borrowed(storage, _) => storage,
            Self::Copied(storage) => storage,
        }
    }

    pub fn offset(&self) -> usize {
        match self {
            Self::Borrowed(_, offset) => *offset,
            Self::Copied(_) => 0,
        }
    }

    /// Binds the values from `first` on as a table.
    pub fn bind<'j, K: Kernel>(
        this: &'j Option<Self>,
        job: JobBuilder<'j, B, K>,
        slot: usize,
        first: usize,
    ) -> JobBuilder<'j, B, K> {
        match this {
            Some(dense) => job.table(slot, dense.storage(), dense.offset() + first),
            None => job,
        }
    }
}
