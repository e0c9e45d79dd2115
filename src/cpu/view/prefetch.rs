//! Software prefetching, one vector for each iteration of a compute loop.
//!
//! Without it, a tile's load would stall on memory, and its arithmetic would leave the memory idle.

use super::strided::StridedView;
use crate::cpu::memory::Array;
use crate::cpu::simd::prefetch;

const CACHE_LINE: usize = 64;

/// The address of a vector in an operand, and the strides in bytes to the next strip and vector.
#[derive(Clone, Copy)]
pub struct Ahead {
    pub address: *const u8,
    pub strip_stride: usize,
    pub vector_stride: usize,
}

impl Ahead {
    #[inline(always)]
    pub fn new(array: &Array, view: &StridedView) -> Self {
        Self {
            address: array.address(view.start),
            strip_stride: view.strip_stride * array.element_size,
            vector_stride: view.vector_stride * array.element_size,
        }
    }

    /// Stays on one address, for a loop that has nothing new to prefetch.
    pub fn parked(mut self) -> Self {
        (self.strip_stride, self.vector_stride) = (0, 0);
        self
    }
}

/// Any number of [`Ahead`]s, which move together.
pub trait Prefetch: Copy {
    fn moved(self, strips: usize, vectors: usize, bytes: usize) -> Self;

    /// Prefetches one vector, and advances.
    fn next(&mut self);

    /// The same, but it advances to that vector of the next strip.
    #[inline(always)]
    fn next_strip(&mut self) {
        { *self }.next();
        *self = self.strip(1);
    }

    #[inline(always)]
    fn strip(self, strip: usize) -> Self {
        self.moved(strip, 0, 0)
    }

    /// Advances by two vectors of `bytes`, with one prefetch if they share a cache line.
    #[inline(always)]
    fn next_pair(&mut self, bytes: usize) {
        self.next();
        match bytes < CACHE_LINE {
            true => *self = self.moved(0, 1, 0),
            false => self.next(),
        }
    }
}

impl<const N: usize> Prefetch for [Ahead; N] {
    #[inline(always)]
    fn moved(mut self, strips: usize, vectors: usize, bytes: usize) -> Self {
        for stream in &mut self {
            let offset = strips * stream.strip_stride + vectors * stream.vector_stride + bytes;
            stream.address = stream.address.wrapping_add(offset);
        }
        self
    }

    #[inline(always)]
    fn next(&mut self) {
        for stream in &*self {
            prefetch(stream.address);
        }
        *self = self.moved(0, 1, 0);
    }
}
