//! Some columns of a group of rows, as vectors.
//!
//! A value that belongs to a row, such as its max, is always one lane of a vector for the whole
//! group. The elements lie in strips of vectors: either a strip for each row, with the lanes along
//! it, or one strip whose lanes go across the rows. A kernel's loops serve both.

use std::iter::Enumerate;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::slice::ChunksMut;

use super::tiling::{TileRows, Tiling};
use crate::cpu::memory::Array;
use crate::cpu::simd::{Vector, enabled};
use crate::cpu::tuning::TILE;
use crate::cpu::view::{Ahead, Buffer, StridedView};
use crate::job::{OUT, X};

#[derive(Clone, Copy)]
pub struct Tile<'a> {
    pub tiling: &'a Tiling<'a>,
    pub group: &'a TileRows,
    pub first: usize,
    pub cols: usize,
}

impl Tiling<'_> {
    /// Visits each tile of one group of rows in turn.
    #[inline(always)]
    pub fn each_chunk(&self, group: &TileRows, mut visit: impl FnMut(&Tile)) {
        if self.chunks == 1 {
            return visit(&Tile::of(self, group).with_cols(0..self.run.size));
        }
        let mut segment = group.clone();
        for chunk in 0..self.chunks {
            let (shift, cols) = self.chunk(chunk);
            segment.offsets = shift;
            segment.offsets.advance(&group.offsets, 1);
            visit(&Tile::of(self, &segment).with_cols(cols));
        }
    }
}

impl<'a> Tile<'a> {
    /// A tile of no columns, which stands for its rows.
    #[inline(always)]
    pub fn of(tiling: &'a Tiling<'a>, group: &'a TileRows) -> Self {
        Self {
            tiling,
            group,
            first: 0,
            cols: 0,
        }
    }

    #[inline(always)]
    pub fn set_cols(&mut self, cols: Range<usize>) {
        (self.first, self.cols) = (cols.start, cols.len());
    }

    pub fn with_cols(mut self, cols: Range<usize>) -> Self {
        self.set_cols(cols);
        self
    }

    #[inline(always)]
    pub fn has(&self, slot: usize) -> bool {
        self.tiling.operands.has(slot)
    }

    #[inline(always)]
    pub fn get(&self, slot: usize) -> Option<&'a Array> {
        self.tiling.operands.get(slot)
    }

    #[inline(always)]
    pub fn array(&self, slot: usize) -> &'a Array {
        &self.tiling.operands[slot]
    }

    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.group.rows_left.min(self.tiling.group_rows)
    }

    /// The elements that it has of each row.
    #[inline(always)]
    pub fn row_len(&self) -> usize {
        self.cols * self.tiling.col_len()
    }

    /// The number of one of the tile's rows among all.
    #[inline(always)]
    pub fn number(&self, row: usize) -> usize {
        self.group.row + row * self.tiling.adjacent.row_stride
    }

    /// Where an element lies in an operand. `col` counts from the start of the segment.
    #[inline(always)]
    pub fn at(&self, slot: usize, row: usize, col: usize) -> usize {
        let (rows, run) = (&self.tiling.adjacent.axis, &self.tiling.run);
        self.group.offsets[slot] + row * rows.strides[slot] + col * run.strides[slot]
    }

    /// The vector and lane of an element of the tile.
    #[inline(always)]
    pub fn place<V: Vector>(&self, row: usize, col: usize) -> (usize, usize) {
        let col = col - self.first;
        match self.tiling.column_reduce {
            true => (col, row),
            false => (row * self.strip_len::<V>() + col / V::LANES, col % V::LANES),
        }
    }

    /// The columns of the lanes of a strip's first vector, counted from the tile's first, and what
    /// each further vector adds.
    #[inline(always)]
    pub fn columns<V: Vector>(&self) -> (V, V) {
        match self.tiling.column_reduce {
            true => (V::zero(), V::one()),
            false => (V::iota(), V::splat(V::LANES as f64)),
        }
    }

    #[inline(always)]
    pub fn strip_count(&self) -> usize {
        if self.tiling.column_reduce {
            1
        } else {
            self.rows()
        }
    }

    #[inline(always)]
    pub fn strip_len<V: Vector>(&self) -> usize {
        match self.tiling.column_reduce {
            true => self.row_len(),
            false => self.cols.div_ceil(V::LANES),
        }
    }

    /// The strips of a buffer, with their numbers.
    #[inline(always)]
    pub fn strips<'v, V: Vector>(&self, vectors: &'v mut [V]) -> Enumerate<ChunksMut<'v, V>> {
        vectors.chunks_mut(self.strip_len::<V>()).enumerate()
    }

    /// A value of each row, as the vectors of one strip need it.
    #[inline(always)]
    pub fn broadcast<V: Vector>(&self, by_row: &V, strip: usize) -> V {
        if self.tiling.column_reduce {
            *by_row
        } else {
            by_row.broadcast(strip)
        }
    }

    #[inline(always)]
    pub fn broadcast_all<V: Vector, const N: usize>(
        &self,
        by_row: &[V; N],
        strip: usize,
    ) -> [V; N] {
        let mut values = *by_row;
        for n in 0..N {
            values[n] = self.broadcast(&by_row[n], strip);
        }
        values
    }

    /// A float operand that has a value for each row.
    #[inline(always)]
    pub fn per_row<V: Vector>(&self, slot: usize) -> V {
        let lanes = (self.rows(), self.tiling.adjacent.axis.strides[slot]);
        StridedView::vector(self.at(slot, 0, 0), lanes).read_one(self.array(slot))
    }

    /// Writes a result of each row, if the slot is bound, at `shift + stride · the row's number`.
    #[inline(always)]
    pub fn store_per_row_at<V: Vector>(&self, slot: usize, shift: usize, stride: usize, by_row: V) {
        if let Some(array) = self.get(slot) {
            let view = self.result_view(array.offset + shift, stride);
            view.write_one(array, by_row);
        }
    }

    #[inline(always)]
    pub fn store_per_row<V: Vector>(&self, slot: usize, by_row: V) {
        self.store_per_row_at(slot, 0, 1, by_row);
    }

    /// The places `start + stride · the row's number`.
    #[inline(always)]
    pub fn result_view(&self, start: usize, stride: usize) -> StridedView {
        let lanes = (self.rows(), self.tiling.adjacent.row_stride * stride);
        StridedView::vector(start + self.number(0) * stride, lanes)
    }

    /// Gives the lanes past each row's last column the row's value.
    #[inline(always)]
    pub fn pad<V: Vector>(&self, vectors: &mut [V], by_row: V) {
        let (used, len) = (self.cols % V::LANES, self.strip_len::<V>());
        if used > 0 && !self.tiling.column_reduce {
            for row in 0..self.rows() {
                let last = &mut vectors[row * len + len - 1];
                *last = V::iota().if_lt(V::splat(used as f64), *last, by_row.broadcast(row));
            }
        }
    }

    /// Puts 0 in the lanes past each row's last column, or past the last row.
    #[inline(always)]
    pub fn clear_unused<V: Vector>(&self, vectors: &mut [V]) {
        self.pad(vectors, V::zero());
        if self.tiling.column_reduce && self.rows() < V::LANES {
            for vector in vectors {
                *vector = V::iota().if_lt(V::splat(self.rows() as f64), *vector, V::zero());
            }
        }
    }

    /// Gives each element its row's value.
    #[inline(always)]
    pub fn fill<V: Vector>(&self, buffer: &mut Buffer<V>, by_row: V) {
        let (strips, len) = (self.strip_count(), self.strip_len::<V>());
        // SAFETY: the strips make up the room.
        unsafe {
            buffer.refill(
                strips * len,
                #[inline(always)]
                |room| {
                    for strip in 0..strips {
                        let value = MaybeUninit::new(self.broadcast(&by_row, strip));
                        room[strip * len..][..len].fill(value);
                    }
                },
            )
        }
    }

    /// Reads an operand that has a value for each element.
    pub fn load<V: Vector>(&self, slot: usize, buffer: &mut Buffer<V>) {
        self.view_of::<V>(slot).load(self.array(slot), buffer);
    }

    /// Reads a dense table, whose entry `first` belongs to column 0.
    pub fn load_table<V: Vector>(&self, slot: usize, first: usize, buffer: &mut Buffer<V>) {
        let array = self.array(slot);
        let view = self.view::<V>(array.offset + first + self.first, 0, 1);
        view.load(array, buffer);
    }

    /// Writes each element times its row's factor to an output.
    pub fn store<V: Vector>(&self, slot: usize, vectors: &[V], factors: &V) {
        self.view_of::<V>(slot)
            .write(self.array(slot), vectors, factors);
    }

    pub fn store_constant<V: Vector>(&self, slot: usize, value: f64, buffer: &mut Buffer<V>) {
        enabled!({
            self.fill(buffer, V::splat(value));
            self.store(slot, buffer, &V::one());
        })
    }

    /// The memory of an operand in a tile that the walk will soon reach: this very one if it is
    /// wanted `now`, and takes long enough.
    #[inline(always)]
    pub fn ahead<V: Vector>(&self, slot: usize, now: bool) -> Ahead {
        let (tiling, mut view) = (self.tiling, self.view_of::<V>(slot));
        if tiling.joined.is_some() {
            return Ahead::new(self.array(slot), &view).parked();
        }
        if tiling.column_reduce && view.lane_stride == self.cols && view.vector_stride == 1 {
            // Short rows that follow one another are one stream.
            view.start += 8 * V::LANES * self.cols;
            view.vector_stride = V::LANES;
            return Ahead::new(self.array(slot), &view);
        }
        view.start += match tiling.column_reduce {
            _ if now && self.strip_count() * view.vectors >= TILE / 2 => 0,
            true if tiling.adjacent.axis.size <= 4 * V::LANES => self.cols * view.vector_stride,
            true => 2 * tiling.group_rows * view.lane_stride,
            false if tiling.chunks > 1 => tiling.chunk_stride(slot),
            false => tiling.group_rows * view.strip_stride,
        };
        Ahead::new(self.array(slot), &view)
    }

    #[inline(always)]
    pub fn ahead_of<V: Vector, const M: usize>(&self, slots: [usize; M]) -> [Ahead; M] {
        let mut streams = [self.ahead::<V>(slots[0], false); M];
        for m in 1..M {
            streams[m] = self.ahead::<V>(slots[m], false);
        }
        streams
    }

    /// The next input, and the output if it is about to be written.
    #[inline(always)]
    pub fn ahead_of_fold<V: Vector>(&self) -> [Ahead; 2] {
        let x = self.ahead::<V>(X, false);
        match self.has(OUT) && self.tiling.stays_cached {
            true => [x, self.ahead::<V>(OUT, true)],
            false => [x, x.parked()],
        }
    }

    #[inline(always)]
    pub fn ahead_of_store<V: Vector>(&self) -> [Ahead; 2] {
        [self.ahead::<V>(X, false), self.ahead::<V>(OUT, true)]
    }

    #[inline(always)]
    pub fn view_of<V: Vector>(&self, slot: usize) -> StridedView {
        let (rows, run) = (&self.tiling.adjacent.axis, &self.tiling.run);
        let start = self.at(slot, 0, self.first);
        let view = self.view::<V>(start, rows.strides[slot], run.strides[slot]);
        match &self.tiling.joined {
            None => view,
            Some(segment) => StridedView {
                strips: self.cols,
                strip_stride: run.strides[slot],
                vectors: segment.size,
                vector_stride: segment.strides[slot],
                ..view
            },
        }
    }

    #[inline(always)]
    fn view<V: Vector>(&self, start: usize, row_stride: usize, col_stride: usize) -> StridedView {
        let vectors = self.strip_len::<V>();
        match self.tiling.column_reduce {
            true => StridedView {
                vectors,
                vector_stride: col_stride,
                ..StridedView::vector(start, (self.rows(), row_stride))
            },
            false => StridedView {
                start,
                along: true,
                strips: self.rows(),
                strip_stride: row_stride,
                vectors,
                vector_stride: V::LANES * col_stride,
                lanes: V::LANES,
                last_lanes: (self.cols - 1) % V::LANES + 1,
                lane_stride: col_stride,
            },
        }
    }
}
