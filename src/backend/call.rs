//! One call of an op: its device, its locked arguments and its allocations.

use std::fmt::Display;

use candle_core::backend::BackendDevice;
use candle_core::{DType, Layout, Result};

use super::Backend;
use crate::error::{element_count, elsewhere, error};
use crate::job::View;
use crate::locks::{Argument, Locks};

/// One call of an op on one device.
pub struct Call<'a, B: Backend> {
    pub op: &'static str,
    pub device: &'a B::Device,
    pub locks: &'a Locks<'a>,
}

impl<B: Backend> Clone for Call<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B: Backend> Copy for Call<'_, B> {}

impl<'a, B: Backend> Call<'a, B> {
    pub fn new(op: &'static str, input: &'a B, locks: &'a Locks<'a>) -> Self {
        let device = input.device();
        Self { op, device, locks }
    }

    /// An argument that the call has locked.
    pub fn view(self, argument: &'a Argument) -> Result<View<'a, B>> {
        let (op, name) = (self.op, argument.name);
        let locked = self.locks.storage(argument);
        match B::of(locked.ok_or_else(|| error(op, format!("{name} was not locked")))?) {
            Some(storage) => self.argument(name, storage, argument.layout()),
            None => Err(elsewhere(
                op,
                name,
                &argument.device().location(),
                &self.device.location(),
            )),
        }
    }

    pub fn maybe_view(
        self,
        argument: impl Into<Option<&'a Argument>>,
    ) -> Result<Option<View<'a, B>>> {
        argument.into().map(|it| self.view(it)).transpose()
    }

    /// A view of a further argument, which must be on this call's device.
    pub fn argument<'v>(self, name: &str, storage: &'v B, at: &'v Layout) -> Result<View<'v, B>> {
        if !storage.is_on(self.device) {
            return Err(elsewhere(self.op, name, storage.device(), self.device));
        }
        Ok(View::new(storage, at))
    }

    /// Uninitialised room for a contiguous tensor.
    pub fn allocate(self, dtype: DType, dims: &[usize]) -> Result<B> {
        let len = element_count(self.op, dims)?;
        let bytes = len as u128 * dtype.size_in_bytes() as u128;
        let refused = |cause: &dyn Display| {
            let what = format!("{bytes} bytes for {dtype:?} {dims:?}");
            error(self.op, format!("cannot allocate {what}: {cause}"))
        };
        if bytes > isize::MAX as u128 {
            return Err(refused(&"the size overflows"));
        }
        B::allocate(self.device, dtype, len).map_err(|cause| refused(&cause))
    }

    pub fn allocate_if(self, wanted: bool, dtype: DType, dims: &[usize]) -> Result<Option<B>> {
        wanted.then(|| self.allocate(dtype, dims)).transpose()
    }
}
