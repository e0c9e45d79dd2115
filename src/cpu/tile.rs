//! Some columns of a group of rows, as vectors.
//!
//! A kernel holds each value that belongs to a row, such as its max, in a vector too: along a row
//! every lane has the same one, and across rows each lane has its own. So one body serves both.

use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut, Range};

use super::memory::{Array, Grid};
use super::plan::{Group, Plan};
use super::simd::{MAX_LANES, Vector, transpose};
use crate::job::kernels::OUT;

/// The most vectors in a tile. Two tiles fit the first-level cache.
pub const TILE: usize = 256;

/// Room on the stack for the vectors of a tile.
pub struct Buffer<V> {
    vectors: [MaybeUninit<V>; TILE],
    len: usize,
}

impl<V: Vector> Buffer<V> {
    /// Calls `body` with empty buffers, which are too large to be moved about.
    #[inline(always)]
    pub fn with<const N: usize, R>(body: impl FnOnce(&mut [Self; N]) -> R) -> R {
        let mut buffers = MaybeUninit::<[Self; N]>::uninit();
        let first = buffers.as_mut_ptr().cast::<Self>();
        // SAFETY: the length is all of a buffer that needs a value.
        body(unsafe {
            for i in 0..N {
                (&raw mut (*first.add(i)).len).write(0);
            }
            buffers.assume_init_mut()
        })
    }
}

impl<V> Deref for Buffer<V> {
    type Target = [V];

    #[inline(always)]
    fn deref(&self) -> &[V] {
        // SAFETY: whoever sets the length has written that many vectors.
        unsafe { std::slice::from_raw_parts(self.vectors.as_ptr().cast(), self.len) }
    }
}

impl<V> DerefMut for Buffer<V> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [V] {
        // SAFETY: whoever sets the length has written that many vectors.
        unsafe { std::slice::from_raw_parts_mut(self.vectors.as_mut_ptr().cast(), self.len) }
    }
}

#[derive(Clone, Copy)]
pub struct Tile<'a> {
    pub plan: &'a Plan<'a>,
    group: &'a Group,
    pub first: usize,
    pub cols: usize,
}

impl<'a> Tile<'a> {
    /// A tile of no columns, which stands for its rows.
    #[inline(always)]
    pub fn of(plan: &'a Plan<'a>, group: &'a Group) -> Self {
        Self {
            plan,
            group,
            first: 0,
            cols: 0,
        }
    }

    #[inline(always)]
    pub fn with_cols(mut self, cols: Range<usize>) -> Self {
        (self.first, self.cols) = (cols.start, cols.len());
        self
    }

    #[inline(always)]
    pub fn has(&self, slot: usize) -> bool {
        self.plan.operands.has(slot)
    }

    #[inline(always)]
    pub fn array(&self, slot: usize) -> &'a Array {
        &self.plan.operands[slot]
    }

    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.group.rows_left.min(self.plan.group_rows)
    }

    /// The number of one of the tile's rows among all.
    #[inline(always)]
    pub fn number(&self, row: usize) -> usize {
        self.group.row + row * self.plan.neighbours.row_stride
    }

    /// Where an element lies in an operand. `col` counts from the start of the segment.
    #[inline(always)]
    pub fn at(&self, slot: usize, row: usize, col: usize) -> usize {
        let (rows, run) = (&self.plan.neighbours.axis, &self.plan.run);
        self.group.offsets[slot] + row * rows.strides[slot] + col * run.strides[slot]
    }

    /// The vector and lane of an element of the tile.
    #[inline(always)]
    pub fn place<V: Vector>(&self, row: usize, col: usize) -> (usize, usize) {
        let col = col - self.first;
        match self.plan.across {
            true => (col, row),
            false => (col / V::LANES, col % V::LANES),
        }
    }

    /// The columns of the first vector's lanes, counted from the tile's first, and what each
    /// further vector adds.
    #[inline(always)]
    pub fn columns<V: Vector>(&self) -> (V, V) {
        match self.plan.across {
            true => (V::zero(), V::one()),
            false => (V::iota(), V::splat(V::LANES as f64)),
        }
    }

    #[inline(always)]
    pub fn row_sum<V: Vector>(&self, lanes: V) -> V {
        match self.plan.across {
            true => lanes,
            false => V::splat(lanes.sum_of_lanes()),
        }
    }

    #[inline(always)]
    pub fn row_max<V: Vector>(&self, lanes: V) -> V {
        match self.plan.across {
            true => lanes,
            false => V::splat(lanes.max_of_lanes()),
        }
    }

    #[inline(always)]
    pub fn all_finite<V: Vector>(&self, by_row: V) -> bool {
        match self.plan.across {
            true => (by_row * V::zero()).sum_of_lanes() == 0.,
            false => by_row.get(0).is_finite(),
        }
    }

    /// A value for each row. Lanes that have no row get 0.
    #[inline(always)]
    pub fn by_row<V: Vector>(&self, mut value: impl FnMut(usize) -> f64) -> V {
        let mut vector = V::zero();
        for row in 0..self.rows() {
            vector.set(row, value(row));
        }
        match self.plan.across {
            true => vector,
            false => V::splat(vector.get(0)),
        }
    }

    /// A float operand that has a value for each row.
    #[inline(always)]
    pub fn per_row<V: Vector>(&self, slot: usize) -> V {
        self.by_row(|row| self.array(slot).float(self.at(slot, row, 0)))
    }

    /// Writes a result of each row, if the slot is bound, at `shift + stride · the row's number`.
    #[inline(always)]
    pub fn report_at<V: Vector>(&self, slot: usize, shift: usize, stride: usize, by_row: V) {
        let Some(array) = self.plan.operands.get(slot) else {
            return;
        };
        let start = array.offset + shift + self.number(0) * stride;
        if self.plan.across {
            let lane_stride = self.plan.neighbours.row_stride * stride;
            let grid = Grid::new(start, (self.rows(), lane_stride), 0);
            array.write(grid, &[by_row], V::one());
        } else {
            array.set_float(start, by_row.get(0));
        }
    }

    #[inline(always)]
    pub fn report<V: Vector>(&self, slot: usize, by_row: V) {
        self.report_at(slot, 0, 1, by_row);
    }

    /// Gives a value to the lanes past the last column.
    #[inline(always)]
    pub fn pad<V: Vector>(&self, vectors: &mut [V], value: V) {
        let used = self.cols % V::LANES;
        if let Some(last) = vectors.last_mut().filter(|_| used > 0 && !self.plan.across) {
            *last = V::iota().if_lt(V::splat(used as f64), *last, value);
        }
    }

    #[inline(always)]
    pub fn fill<V: Vector>(&self, buffer: &mut Buffer<V>, value: V) {
        let len = self.vectors::<V>();
        buffer.vectors[..len].fill(MaybeUninit::new(value));
        buffer.len = len;
    }

    /// Reads an operand that has a value for each element.
    #[inline(always)]
    pub fn load<V: Vector>(&self, slot: usize, buffer: &mut Buffer<V>) {
        let (array, grid) = (self.array(slot), self.grid_of::<V>(slot));
        let len = self.vectors::<V>();
        if self.transposes(grid) {
            read_transposed(array, grid, &mut buffer.vectors[..len]);
        } else {
            array.read(grid, &mut buffer.vectors[..len]);
        }
        buffer.len = len;
    }

    /// Reads a dense table, whose entry `first` belongs to column 0.
    #[inline(always)]
    pub fn load_table<V: Vector>(&self, slot: usize, first: usize, buffer: &mut Buffer<V>) {
        let (array, len) = (self.array(slot), self.vectors::<V>());
        let grid = self.grid::<V>(array.offset + first + self.first, 0, 1);
        array.read(grid, &mut buffer.vectors[..len]);
        buffer.len = len;
    }

    /// Writes `factor · vectors` to the output.
    #[inline(always)]
    pub fn store<V: Vector>(&self, vectors: &[V], factor: V) {
        let (array, grid) = (self.array(OUT), self.grid_of::<V>(OUT));
        let vectors = &vectors[..self.vectors::<V>()];
        if self.transposes(grid) {
            write_transposed(array, grid, vectors, factor);
        } else {
            array.write(grid, vectors, factor);
        }
    }

    #[inline(always)]
    fn vectors<V: Vector>(&self) -> usize {
        match self.plan.across {
            true => self.cols,
            false => self.cols.div_ceil(V::LANES),
        }
    }

    #[inline(always)]
    fn grid_of<V: Vector>(&self, slot: usize) -> Grid {
        let (rows, run) = (&self.plan.neighbours.axis, &self.plan.run);
        let start = self.at(slot, 0, self.first);
        self.grid::<V>(start, rows.strides[slot], run.strides[slot])
    }

    #[inline(always)]
    fn grid<V: Vector>(&self, start: usize, row_stride: usize, col_stride: usize) -> Grid {
        if self.plan.across {
            return Grid::new(start, (self.rows(), row_stride), col_stride);
        }
        Grid {
            last_lanes: self.cols.wrapping_sub(1) % V::LANES + 1,
            ..Grid::new(start, (V::LANES, col_stride), V::LANES * col_stride)
        }
    }

    /// Whether the memory runs the other way, for long enough to repay the shuffles.
    #[inline(always)]
    fn transposes(&self, grid: Grid) -> bool {
        grid.lane_stride > 1 && grid.vector_stride == 1 && self.cols > 3
    }
}

#[inline(always)]
fn read_transposed<V: Vector>(array: &Array, grid: Grid, vectors: &mut [MaybeUninit<V>]) {
    V::enable(
        #[inline(always)]
        || {
            let mut rows = [MaybeUninit::new(V::zero()); MAX_LANES];
            for (i, cols) in vectors.chunks_mut(V::LANES).enumerate() {
                let turned =
                    Grid::new(grid.start + i * V::LANES, (cols.len(), 1), grid.lane_stride);
                array.read(turned, &mut rows[..grid.lanes]);
                // SAFETY: every vector has had a value from the start.
                let mut square = unsafe { rows.as_ptr().cast::<[V; MAX_LANES]>().read() };
                transpose(&mut square);
                for (col, &vector) in square[..V::LANES].iter().enumerate() {
                    if let Some(col) = cols.get_mut(col) {
                        col.write(vector);
                    }
                }
            }
        },
    )
}

#[inline(always)]
fn write_transposed<V: Vector>(array: &Array, grid: Grid, vectors: &[V], factor: V) {
    V::enable(
        #[inline(always)]
        || {
            for (i, cols) in vectors.chunks(V::LANES).enumerate() {
                let mut square = [V::zero(); MAX_LANES];
                for (col, vector) in square[..V::LANES].iter_mut().enumerate() {
                    *vector = cols[col.min(cols.len() - 1)] * factor;
                }
                transpose(&mut square);
                let turned =
                    Grid::new(grid.start + i * V::LANES, (cols.len(), 1), grid.lane_stride);
                array.write(turned, &square[..grid.lanes], V::one());
            }
        },
    )
}
