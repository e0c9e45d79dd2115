//! A tensor as a back end sees it.

use candle_core::backend::BackendStorage;
use candle_core::{DType, Layout};

pub struct View<'a, B> {
    pub storage: &'a B,
    pub layout: &'a Layout,
}

impl<B> Clone for View<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B> Copy for View<'_, B> {}

impl<'a, B: BackendStorage> View<'a, B> {
    pub fn new(storage: &'a B, layout: &'a Layout) -> Self {
        Self { storage, layout }
    }

    pub fn dtype(&self) -> DType {
        self.storage.dtype()
    }

    pub fn dims(&self) -> &'a [usize] {
        self.layout.dims()
    }

    /// Of a list for each row, along the last dim: where each starts, and the step between its entries.
    pub fn list_starts(&self) -> (Layout, usize) {
        let (last, strides) = (self.dims().len() - 1, self.layout.stride());
        let (dims, offset) = (&self.dims()[..last], self.layout.start_offset());
        (
            Layout::new(dims.into(), strides[..last].to_vec(), offset),
            strides[last],
        )
    }
}
