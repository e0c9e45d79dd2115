//! Moves elements between an operand's memory, of any dtype and strides, and vectors of accumulators.

use std::mem::MaybeUninit;

use candle_core::{DType, WithDType};
use half::{bf16, f16};

use super::buffer::Buffer;
use crate::cpu::memory::Array;
use crate::cpu::simd::reduce::{ByStrip, RunningMax, join};
use crate::cpu::simd::{MAX_LANES, Vector, enabled, transpose};

/// Where the lanes of some strips of vectors lie in an operand, in elements. No count is 0.
#[derive(Clone, Copy)]
pub struct StridedView {
    pub start: usize,
    /// Whether each strip is a row. Otherwise each lane is.
    pub along: bool,
    pub strips: usize,
    pub strip_stride: usize,
    /// In each strip.
    pub vectors: usize,
    pub vector_stride: usize,
    /// The lanes in use in each vector but the last of a strip, and in that one.
    pub lanes: usize,
    pub last_lanes: usize,
    pub lane_stride: usize,
}

impl StridedView {
    #[inline(always)]
    pub fn vector(start: usize, (lanes, lane_stride): (usize, usize)) -> Self {
        Self {
            start,
            along: false,
            strips: 1,
            strip_stride: 0,
            vectors: 1,
            vector_stride: 0,
            lanes,
            last_lanes: lanes,
            lane_stride,
        }
    }

    /// A lane not in use may get anything.
    #[inline(always)]
    pub fn load<V: Vector>(&self, array: &Array, buffer: &mut Buffer<V>) {
        // SAFETY: a read writes every vector of the view.
        unsafe { buffer.refill(self.strips * self.vectors, |room| self.read(array, room)) }
    }

    /// Fills the start of `room`.
    fn read<V: Vector>(&self, array: &Array, room: &mut [MaybeUninit<V>]) {
        self.read_any(
            array,
            room,
            &mut [const { MaybeUninit::uninit() }; MAX_LANES],
        );
    }

    #[inline(always)]
    fn read_any<V: Vector>(
        &self,
        array: &Array,
        room: &mut [MaybeUninit<V>],
        maxima: &mut ByStrip<V>,
    ) {
        let room = &mut room[..self.strips * self.vectors];
        match array.dtype {
            DType::F32 => self.read_as::<f32, V>(array, room, maxima),
            DType::F16 => self.read_as::<f16, V>(array, room, maxima),
            DType::BF16 => self.read_as::<bf16, V>(array, room, maxima),
            DType::F64 => self.read_as::<f64, V>(array, room, maxima),
            _ => self.read_as::<u8, V>(array, room, maxima),
        }
    }

    #[inline(always)]
    pub fn read_one<V: Vector>(&self, array: &Array) -> V {
        let mut room = [MaybeUninit::uninit()];
        assert!(self.strips * self.vectors == 1);
        self.read(array, &mut room);
        // SAFETY: it has just been written.
        unsafe { room[0].assume_init() }
    }

    /// The usual results, dense f32, skip the loops of `write`.
    #[inline(always)]
    pub fn write_one<V: Vector>(&self, array: &Array, vector: V) {
        assert!(self.strips * self.vectors == 1 && self.lanes <= V::LANES);
        match array.dtype {
            DType::F32 if !V::IS_F64 && (self.lane_stride == 1 || self.lanes == 1) => {
                let to = array.writable::<f32>(self.start + self.lanes - 1);
                // SAFETY: the elements are there, and belong to this thread's rows.
                unsafe { vector.store(to.add(self.start), self.lanes) }
            }
            _ => self.write(array, &[vector], &V::one()),
        }
    }

    /// Writes each element times its row's factor. What that would make subnormal may be 0, which is faster.
    pub fn write<V: Vector>(&self, array: &Array, vectors: &[V], factors: &V) {
        let vectors = &vectors[..self.strips * self.vectors];
        match array.dtype {
            DType::F32 => self.write_as::<f32, V>(array, vectors, factors),
            DType::F64 if V::IS_F64 => self.write_as::<f64, V>(array, vectors, factors),
            DType::F16 => self.write_as::<f16, V>(array, vectors, factors),
            _ => self.write_as::<bf16, V>(array, vectors, factors),
        }
    }

    /// The furthest element.
    #[inline(always)]
    fn last(&self) -> usize {
        let end = |vector, lanes| vector * self.vector_stride + (lanes - 1) * self.lane_stride;
        let before = self
            .vectors
            .checked_sub(2)
            .map_or(0, |vector| end(vector, self.lanes));
        let in_strip = before.max(end(self.vectors - 1, self.last_lanes));
        self.start + (self.strips - 1) * self.strip_stride + in_strip
    }

    #[inline(always)]
    fn lanes_of(&self, vector: usize) -> usize {
        if vector + 1 == self.vectors {
            self.last_lanes
        } else {
            self.lanes
        }
    }

    /// How many vectors at the start of each strip are dense and full, if all the others but one are.
    fn whole_vectors<V: Vector>(&self) -> Option<usize> {
        assert!(self.last_lanes <= self.lanes && self.lanes <= V::LANES);
        let dense = self.lane_stride == 1 && (self.lanes == V::LANES || self.vectors == 1);
        dense.then_some(self.vectors - usize::from(self.last_lanes < V::LANES))
    }

    /// As `load`, but gives the max of each row too, and puts −inf in the lanes past a row's end.
    /// It does nothing, and says so, unless the memory is dense in one direction.
    pub fn try_load_with_max<V: Vector>(
        &self,
        array: &Array,
        buffer: &mut Buffer<V>,
        max: &mut V,
    ) -> bool {
        if self.whole_vectors::<V>().is_none() && !self.transposes() {
            return false;
        }
        let (len, mut by_strip) = (
            self.strips * self.vectors,
            [MaybeUninit::uninit(); MAX_LANES],
        );
        // SAFETY: a read writes every vector of the view.
        unsafe { buffer.refill(len, |room| self.read_any(array, room, &mut by_strip)) };
        // SAFETY: such a read leaves the max of each strip.
        enabled!(*max = unsafe { join::<V, true>(&by_strip, self.strips, self.along) });
        true
    }

    fn read_as<T: WithDType, V: Vector>(
        &self,
        array: &Array,
        room: &mut [MaybeUninit<V>],
        maxima: &mut ByStrip<V>,
    ) {
        let first = array.readable::<T>(self.last()).wrapping_add(self.start);
        let room = room.as_mut_ptr().cast::<V>();
        match self.whole_vectors::<V>() {
            // SAFETY: every lane in use lies between the first element and the last, which is
            // there, and the room has been cut to size.
            Some(whole) => enabled!(unsafe {
                let (view, whole, first, mut room) = (*self, whole, first, room);
                let used = V::splat(if view.along {
                    view.last_lanes
                } else {
                    V::LANES
                } as f64);
                for (strip, max_of_strip) in maxima[..view.strips].iter_mut().enumerate() {
                    let (mut from, mut max) =
                        (first.add(strip * view.strip_stride), RunningMax::new());
                    for _ in 0..whole {
                        let vector = V::load(from, V::LANES);
                        room.write(vector);
                        max.add(vector);
                        (from, room) = (from.wrapping_add(view.vector_stride), room.add(1));
                    }
                    if whole < view.vectors {
                        let vector =
                            V::iota().if_lt(used, V::load(from, view.last_lanes), V::neg_inf());
                        room.write(vector);
                        max.add(vector);
                        room = room.add(1);
                    }
                    max_of_strip.write(max.get());
                }
            }),
            // SAFETY: as above.
            None if self.transposes() => enabled!(unsafe {
                for strip in 0..self.strips {
                    let (from, to) = (
                        first.add(strip * self.strip_stride),
                        room.add(strip * self.vectors),
                    );
                    maxima[0].write(self.read_transposed(from, to));
                }
            }),
            // SAFETY: as above.
            None => enabled!(unsafe {
                let (view, first, room) = (*self, first, room);
                for strip in 0..view.strips {
                    for i in 0..view.vectors {
                        let from = first.add(strip * view.strip_stride + i * view.vector_stride);
                        let vector = gather(from, view.lanes_of(i), view.lane_stride);
                        room.add(strip * view.vectors + i).write(vector);
                    }
                }
            }),
        }
    }

    fn write_as<T: WithDType, V: Vector>(&self, array: &Array, vectors: &[V], factors: &V) {
        let first = array.writable::<T>(self.last()).wrapping_add(self.start);
        if self.transposes() {
            // SAFETY: as for reading, and the elements belong to this thread's tile.
            return enabled!(unsafe {
                for (strip, vectors) in vectors.chunks(self.vectors).enumerate() {
                    self.write_transposed(first.add(strip * self.strip_stride), vectors, *factors);
                }
            });
        }
        let whole = self.whole_vectors::<V>();
        // SAFETY: as above.
        enabled!(unsafe {
            let (view, whole, first) = (*self, whole, first);
            let least = factors.least_factor();
            let is_scaled = (*factors - V::one()).abs().sum_of_lanes() != 0.;
            for (strip, vectors) in vectors.chunks(view.vectors).enumerate() {
                let (factor, least) = match view.along {
                    true => (factors.broadcast(strip), least.broadcast(strip)),
                    false => (*factors, least),
                };
                let mut to = first.add(strip * view.strip_stride);
                if let Some(whole) = whole {
                    let (body, tail) = vectors.split_at(whole);
                    for &vector in body {
                        match is_scaled {
                            true => (vector.flush_below(least) * factor).store(to, V::LANES),
                            false => vector.store(to, V::LANES),
                        }
                        to = to.wrapping_add(view.vector_stride);
                    }
                    if let Some(&vector) = tail.first() {
                        (vector.flush_below(least) * factor).store(to, view.last_lanes);
                    }
                } else {
                    for (i, &vector) in vectors.iter().enumerate() {
                        scatter(
                            vector.flush_below(least) * factor,
                            to,
                            view.lanes_of(i),
                            view.lane_stride,
                        );
                        to = to.wrapping_add(view.vector_stride);
                    }
                }
            }
        })
    }

    /// Whether the memory runs the other way, for long enough to repay the shuffles.
    fn transposes(&self) -> bool {
        !self.along && self.lane_stride > 1 && self.vector_stride == 1 && self.vectors > 3
    }

    /// Gives the max of each row.
    ///
    /// # Safety
    /// The view's elements must be readable from `first` on, and `room` must hold its vectors.
    #[inline(always)]
    unsafe fn read_transposed<T: WithDType, V: Vector>(self, first: *const T, room: *mut V) -> V {
        let mut max = RunningMax::new();
        for start in (0..self.vectors).step_by(V::LANES) {
            let (cols, mut square) = (V::LANES.min(self.vectors - start), [V::zero(); MAX_LANES]);
            for (row, vector) in square[..V::LANES].iter_mut().enumerate() {
                let at = start + row.min(self.lanes - 1) * self.lane_stride;
                // SAFETY: these are columns of one of the view's rows.
                *vector = unsafe {
                    match cols == V::LANES {
                        true => V::load(first.add(at), V::LANES),
                        false => V::load(first.add(at), cols),
                    }
                };
            }
            for (col, &vector) in transpose(square)[..V::LANES].iter().enumerate() {
                if col < cols {
                    // SAFETY: it is one of the view's vectors.
                    unsafe { room.add(start + col).write(vector) };
                    max.add(vector);
                }
            }
        }
        max.get()
    }

    /// # Safety
    /// The view's elements must be writable from `first` on, and `vectors` must be its vectors.
    #[inline(always)]
    unsafe fn write_transposed<T: WithDType, V: Vector>(
        self,
        first: *mut T,
        vectors: &[V],
        factors: V,
    ) {
        let least = factors.least_factor();
        for (i, cols) in vectors.chunks(V::LANES).enumerate() {
            let mut square = [V::zero(); MAX_LANES];
            for (col, vector) in square[..V::LANES].iter_mut().enumerate() {
                *vector = cols[col.min(cols.len() - 1)].flush_below(least) * factors;
            }
            for (row, vector) in transpose(square)[..V::LANES].iter().enumerate() {
                let to = first.wrapping_add(i * V::LANES + row * self.lane_stride);
                // SAFETY: these are columns of one of the view's rows.
                unsafe {
                    match row < self.lanes {
                        true if cols.len() == V::LANES => vector.store(to, V::LANES),
                        true => vector.store(to, cols.len()),
                        false => {}
                    }
                }
            }
        }
    }
}

/// # Safety
/// The elements must be readable, and from 1 to `V::LANES`.
#[inline(always)]
unsafe fn gather<T: WithDType, V: Vector>(from: *const T, lanes: usize, stride: usize) -> V {
    // SAFETY: the caller vouches for the elements.
    unsafe {
        match stride {
            0 => V::load([from.read(); MAX_LANES].as_ptr(), V::LANES),
            1 => V::load(from, lanes),
            _ => {
                let mut dense = [T::zero(); MAX_LANES];
                for (lane, value) in dense[..V::LANES].iter_mut().enumerate() {
                    *value = from.add(lane.min(lanes - 1) * stride).read();
                }
                V::load(dense.as_ptr(), V::LANES)
            }
        }
    }
}

/// # Safety
/// The elements must be writable, and no more than `V::LANES`.
#[inline(always)]
unsafe fn scatter<T: WithDType, V: Vector>(vector: V, to: *mut T, lanes: usize, stride: usize) {
    // SAFETY: the caller vouches for the elements.
    unsafe {
        if stride == 1 {
            return vector.store(to, lanes);
        }
        let mut dense = [T::zero(); MAX_LANES];
        vector.store(dense.as_mut_ptr(), V::LANES);
        for (lane, &value) in dense[..lanes].iter().enumerate() {
            to.add(lane * stride).write(value);
        }
    }
}
