//! A mask in the form that the kernels read fastest.

use candle_core::{DType, Layout, Result};

use crate::backend::{Backend, Call};
use crate::job::View;

/// Below this many scores, a copy's launch takes longer than scalar loads do.
const LEAST_SCORES: usize = 1 << 18;
/// A copy pays if each of its elements serves this many scores.
const LEAST_USES: usize = 4;

/// Flags are bytes, and a small mask is dense along the last dim of the scores, for vector loads.
pub enum Mask<'a, B> {
    Borrowed(View<'a, B>),
    Copied(B, Layout),
}

impl<'a, B: Backend> Mask<'a, B> {
    /// The mask broadcasts to `scores`.
    pub fn new(call: Call<B>, mask: View<'a, B>, scores: &[usize]) -> Result<Self> {
        let dtype = if mask.dtype().is_int() {
            DType::U8
        } else {
            mask.dtype()
        };
        let count: usize = scores.iter().product();
        if count == 0 || dtype == mask.dtype() && count < LEAST_SCORES {
            return Ok(Self::Borrowed(mask));
        }
        // A broadcast dim stays one, so that the copy is no larger than it must be.
        let whole = mask.layout.broadcast_as(scores)?;
        let distinct = |(&size, &stride): (&usize, _)| if stride == 0 { size.min(1) } else { size };
        let strides = whole.stride();
        let mut dims: Vec<_> = scores.iter().zip(strides).map(distinct).collect();

        let last = dims.len().saturating_sub(1);
        let is_small =
            || dims[..last].iter().product::<usize>() * scores[last] <= count / LEAST_USES;
        if count >= LEAST_SCORES && strides[last] != 1 && scores[last] > 1 && is_small() {
            dims[last] = scores[last];
        } else if dtype == mask.dtype() {
            return Ok(Self::Borrowed(mask));
        }
        let source = Layout::new(dims[..].into(), strides.to_vec(), whole.start_offset());
        let copy = call.convert(View::new(mask.storage, &source), dtype)?;
        Ok(Self::Copied(copy, Layout::contiguous(dims)))
    }

    pub fn view(&self) -> View<'_, B> {
        match self {
            Self::Borrowed(view) => *view,
            Self::Copied(storage, layout) => View::new(storage, layout),
        }
    }
}
