//! Passes that work straight on the operands' memory, where that is dense and of one dtype.

use candle_core::{DType, WithDType};

use super::prefetch::Prefetch;
use super::reduce::{sum_by_lane, sum_strips};
use super::simd::{Vector, enabled};
use super::tile::Tile;
use crate::job::kernels::{OUT, X};

/// A vector of a tile in a dense operand.
#[derive(Clone, Copy)]
struct Cursor<T> {
    at: *const T,
    strip_stride: usize,
    vector_stride: usize,
}

impl<T: WithDType> Cursor<T> {
    /// The first vector, once it is checked that the whole tile is there.
    #[inline(always)]
    fn new<V: Vector>(tile: &Tile, slot: usize) -> Self {
        assert!(tile.plan.is_dense(slot));
        let (grid, array) = (tile.grid_of::<V>(slot), tile.array(slot));
        let last = tile.at(slot, tile.rows() - 1, tile.first + tile.cols - 1);
        let data = match slot {
            OUT => array.writable::<T>(last).cast_const(),
            _ => array.readable::<T>(last),
        };
        Self {
            at: data.wrapping_add(grid.start),
            strip_stride: grid.strip_stride,
            vector_stride: grid.vector_stride,
        }
    }

    #[inline(always)]
    fn all<V: Vector, const M: usize>(tile: &Tile, slots: [usize; M]) -> [Self; M] {
        let mut cursors = [Self::new::<V>(tile, slots[0]); M];
        for m in 1..M {
            cursors[m] = Self::new::<V>(tile, slots[m]);
        }
        cursors
    }

    #[inline(always)]
    fn strip(mut self, strip: usize) -> Self {
        self.at = self.at.wrapping_add(strip * self.strip_stride);
        self
    }

    #[inline(always)]
    fn next(&mut self) -> *const T {
        let at = self.at;
        self.at = at.wrapping_add(self.vector_stride);
        at
    }
}

/// # Safety
/// Each cursor must be at a vector of its tile, with this many lanes in use.
#[inline(always)]
unsafe fn load<T: WithDType, V: Vector, const M: usize>(
    from: &mut [Cursor<T>; M],
    lanes: usize,
) -> [V; M] {
    let mut vectors = [V::zero(); M];
    for m in 0..M {
        // SAFETY: the caller vouches for the place, and the cursor has checked the tile.
        vectors[m] = unsafe { V::load(from[m].next(), lanes) };
    }
    vectors
}

/// How many vectors of a strip are full, and the lanes in use in each of the others.
#[inline(always)]
fn cut<V: Vector>(tile: &Tile) -> (usize, usize) {
    match tile.plan.across {
        true if tile.rows() == V::LANES => (tile.cols, 0),
        true => (0, tile.rows()),
        false => (tile.cols / V::LANES, tile.cols % V::LANES),
    }
}

/// For each row, the totals that `add(an element of each slot, totals)` builds up from 0. A lane
/// not in use holds 0.
#[inline(always)]
pub fn sums<T: WithDType, V: Vector, const M: usize, const N: usize>(
    tile: &Tile,
    slots: [usize; M],
    ahead: impl Prefetch,
    add: impl Fn([V; M], &mut [V; N]),
) -> [V; N] {
    let (first, (full, lanes)) = (Cursor::<T>::all::<V, M>(tile, slots), cut::<V>(tile));
    let len = tile.strip_len::<V>();
    sum_strips(
        tile,
        #[inline(always)]
        |strip| {
            let (mut from, mut ahead) = (first.map(|from| from.strip(strip)), ahead.strip(strip));
            let mut totals = sum_by_lane(
                full,
                #[inline(always)]
                |_, totals| {
                    ahead.next();
                    // SAFETY: the strip starts with that many full vectors.
                    add(unsafe { load(&mut from, V::LANES) }, totals);
                },
            );
            for _ in full..len {
                // SAFETY: these are the strip's other vectors.
                add(unsafe { load(&mut from, lanes) }, &mut totals);
            }
            totals
        },
    )
}

/// Writes `map(an element of each slot, the row's values)` to the output.
#[inline(always)]
pub fn map<T: WithDType, V: Vector, const M: usize, const N: usize>(
    tile: &Tile,
    slots: [usize; M],
    by_row: &[V; N],
    ahead: impl Prefetch,
    map: impl Fn([V; M], [V; N]) -> V,
) {
    let (first, (full, lanes)) = (Cursor::<T>::all::<V, M>(tile, slots), cut::<V>(tile));
    let (out, len) = (Cursor::<T>::new::<V>(tile, OUT), tile.strip_len::<V>());
    for strip in 0..tile.strip_count() {
        let (mut from, mut ahead) = (first.map(|from| from.strip(strip)), ahead.strip(strip));
        let (mut to, mut values) = (out.strip(strip), *by_row);
        for n in 0..N {
            values[n] = tile.spread(&by_row[n], strip);
        }
        // SAFETY: these are the strip's vectors, and the output's belong to this thread's tile.
        // In place, each element is read before it is written.
        unsafe {
            for _ in 0..full {
                ahead.next();
                map(load(&mut from, V::LANES), values).store(to.next().cast_mut(), V::LANES);
            }
            for _ in full..len {
                map(load(&mut from, lanes), values).store(to.next().cast_mut(), lanes);
            }
        }
    }
}

/// Writes `f(input, the row's values)` to the output, if their layouts and dtypes allow it.
pub fn try_map<V: Vector, const N: usize>(
    tile: &Tile,
    by_row: &[V; N],
    f: impl Fn([V; 1], [V; N]) -> V,
) -> bool {
    let dtype = tile.array(X).dtype;
    if !tile.plan.is_dense(X) || !tile.plan.is_dense(OUT) || tile.array(OUT).dtype != dtype {
        return false;
    }
    let ahead = [tile.ahead::<V>(OUT, false)];
    match dtype {
        DType::F32 if !V::IS_F64 => enabled!(map::<f32, V, 1, N>(tile, [X], by_row, ahead, f)),
        DType::F64 if V::IS_F64 => enabled!(map::<f64, V, 1, N>(tile, [X], by_row, ahead, f)),
        // Halves are rounded sooner in a pass of their own.
        _ => return false,
    }
    true
}
