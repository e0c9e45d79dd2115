//! The pointers of a dense pass, and its loops over one strip.

use std::marker::PhantomData;

use candle_core::{DType, WithDType};

use super::op::SumThenMap;
use crate::cpu::simd::Vector;
use crate::cpu::simd::reduce::{plus, sum_by_lane};
use crate::cpu::view::{Ahead, Prefetch};
use crate::cpu::walk::Tile;

/// Points at the same vector of a tile in `M` inputs and an output, all dense and of `T`.
#[derive(Clone, Copy)]
pub struct Cursor<T, V, const M: usize> {
    pub inputs: [Ahead; M],
    pub output: [Ahead; 1],
    /// A strip is this many pairs of full vectors, then single ones, then partial ones of `lanes`.
    pairs: usize,
    singles: usize,
    pub partials: usize,
    pub lanes: usize,
    types: PhantomData<(T, V)>,
}

impl<T: WithDType, V: Vector, const M: usize> Cursor<T, V, M> {
    const BYTES: usize = V::LANES * size_of::<T>();

    /// Starts at the tile's first vector, and checks the bounds of its columns in `rows` rows.
    #[inline(always)]
    pub fn new(tile: &Tile, rows: usize, inputs: [usize; M], output: usize) -> Self {
        assert!(tile.array(output).writable);
        let (full, tail) = (tile.cols / V::LANES, tile.cols % V::LANES);
        let [pairs, singles, partials, lanes] = match tile.tiling.column_reduce {
            true if tile.rows() == V::LANES => [0, tile.cols, 0, 0],
            true => [0, 0, tile.cols, tile.rows()],
            false => [full / 2, full % 2, tail.min(1), tail],
        };
        let output = Self::stream(tile, rows, output);
        let mut streams = [output; M];
        for m in 0..M {
            streams[m] = Self::stream(tile, rows, inputs[m]);
        }
        Self {
            inputs: streams,
            output: [output],
            pairs,
            singles,
            partials,
            lanes,
            types: PhantomData,
        }
    }

    #[inline(always)]
    fn stream(tile: &Tile, rows: usize, slot: usize) -> Ahead {
        assert!(tile.tiling.is_dense(slot));
        let (array, view) = (tile.array(slot), tile.view_of::<V>(slot));
        let last = tile.at(slot, rows - 1, tile.first + tile.cols - 1);
        Ahead {
            address: array.readable::<T>(last).wrapping_add(view.start).cast(),
            strip_stride: view.strip_stride * size_of::<T>(),
            // Along a row it is a constant, which makes the addressing cheaper.
            vector_stride: match view.along {
                true => Self::BYTES,
                false => view.vector_stride * size_of::<T>(),
            },
        }
    }

    #[inline(always)]
    pub fn moved(mut self, strips: usize, vectors: usize, elements: usize) -> Self {
        self.inputs = self
            .inputs
            .moved(strips, vectors, elements * size_of::<T>());
        self.output = self
            .output
            .moved(strips, vectors, elements * size_of::<T>());
        self
    }

    /// # Safety
    /// The lanes must lie within the bounds that `new` checked.
    #[inline(always)]
    pub unsafe fn load(self, lanes: usize) -> [V; M] {
        let mut vectors = [V::zero(); M];
        for (m, vector) in vectors.iter_mut().enumerate() {
            // SAFETY: the caller guarantees the bounds.
            *vector = unsafe { V::load(self.inputs[m].address.cast::<T>(), lanes) };
        }
        vectors
    }

    /// # Safety
    /// As for `load`, and the rows must belong to this thread.
    #[inline(always)]
    pub unsafe fn store(self, vector: V, lanes: usize) {
        // SAFETY: the caller guarantees the bounds, and exclusive access.
        unsafe { vector.store(self.output[0].address.cast::<T>().cast_mut(), lanes) }
    }

    /// Two full vectors along a row. Those of bf16 are in the lane order of `store_bf16_pair`.
    ///
    /// # Safety
    /// As for `load`.
    #[inline(always)]
    unsafe fn load_pair(self) -> [[V; M]; 2] {
        // SAFETY: the caller guarantees the bounds.
        unsafe {
            if T::DTYPE != DType::BF16 {
                return [self.load(V::LANES), self.moved(0, 1, 0).load(V::LANES)];
            }
            let mut pair = [[V::zero(); M]; 2];
            for (m, input) in self.inputs.iter().enumerate() {
                [pair[0][m], pair[1][m]] = V::load_bf16_pair(input.address.cast());
            }
            pair
        }
    }

    /// The op's sums over a strip, lane by lane.
    ///
    /// # Safety
    /// The strip must lie within the bounds that `new` checked.
    #[inline(always)]
    pub unsafe fn sum<const N: usize>(
        mut self,
        op: impl SumThenMap<M, N>,
        mut ahead: impl Prefetch,
    ) -> [V; N] {
        // SAFETY: these are the strip's vectors, in order.
        unsafe {
            let pairs = sum_by_lane(
                self.pairs,
                #[inline(always)]
                |_, sums| {
                    ahead.next_pair(Self::BYTES);
                    let [first, second] = self.load_pair();
                    op.add(first, sums);
                    op.add(second, sums);
                    self = self.moved(0, 2, 0);
                },
            );
            let singles = sum_by_lane(
                self.singles,
                #[inline(always)]
                |_, sums| {
                    ahead.next();
                    op.add(self.load(V::LANES), sums);
                    self = self.moved(0, 1, 0);
                },
            );
            let mut sums = plus(pairs, singles);
            for i in 0..self.partials {
                op.add(self.moved(0, i, 0).load(self.lanes), &mut sums);
            }
            sums
        }
    }

    /// Stores `f(inputs)` over a strip, while it prefetches for the inputs and for the output.
    ///
    /// # Safety
    /// As for `sum`, and the rows must belong to this thread.
    #[inline(always)]
    pub unsafe fn map(
        mut self,
        mut ahead: (impl Prefetch, impl Prefetch),
        f: impl Fn([V; M]) -> V,
    ) {
        // SAFETY: these are the strip's vectors, in order. In place, each is read before it is written.
        unsafe {
            for _ in 0..self.pairs {
                ahead.0.next_pair(Self::BYTES);
                ahead.1.next_pair(Self::BYTES);
                let [first, second] = self.load_pair();
                let pair = [f(first), f(second)];
                if T::DTYPE == DType::BF16 {
                    V::store_bf16_pair(pair, self.output[0].address.cast_mut().cast());
                } else {
                    self.store(pair[0], V::LANES);
                    self.moved(0, 1, 0).store(pair[1], V::LANES);
                }
                self = self.moved(0, 2, 0);
            }
            for _ in 0..self.singles {
                ahead.0.next();
                ahead.1.next();
                self.store(f(self.load(V::LANES)), V::LANES);
                self = self.moved(0, 1, 0);
            }
            for i in 0..self.partials {
                let at = self.moved(0, i, 0);
                at.store(f(at.load(self.lanes)), self.lanes);
            }
        }
    }
}
