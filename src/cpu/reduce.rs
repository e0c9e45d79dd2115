//! Sums and maxima over the rows of a tile.

use std::mem::MaybeUninit;

use super::prefetch::Prefetch;
use super::simd::{MAX_LANES, Vector, enabled};
use super::tile::Tile;

/// A long sum rounds too often, so vectors are summed in blocks, and blocks in runs.
const BLOCK: usize = 16;
const RUN: usize = 32 * BLOCK;

/// For each row, the totals that `add(index, element, the row's value, totals)` builds up from 0.
#[inline(always)]
pub fn sums<V: Vector, const N: usize>(
    tile: &Tile,
    vectors: &mut [V],
    by_row: V,
    ahead: impl Prefetch,
    mut add: impl FnMut(usize, &mut V, V, &mut [V; N]),
) -> [V; N] {
    let len = tile.strip_len::<V>();
    sum_strips(
        tile,
        #[inline(always)]
        |strip| {
            let vectors = &mut vectors[strip * len..][..len];
            let (value, mut ahead) = (tile.spread(&by_row, strip), ahead.strip(strip));
            sum_by_lane(
                len,
                #[inline(always)]
                |i, totals| {
                    ahead.next();
                    add(strip * len + i, &mut vectors[i], value, totals);
                },
            )
        },
    )
}

/// The totals that `add(index, totals)` builds up from 0, for each index below `len` in turn.
#[inline(always)]
pub fn sum_by_lane<V: Vector, const N: usize>(
    len: usize,
    mut add: impl FnMut(usize, &mut [V; N]),
) -> [V; N] {
    let (mut totals, mut i) = ([V::zero(); N], 0);
    if len <= BLOCK {
        for i in 0..len {
            add(i, &mut totals);
        }
        return totals;
    }
    let mut lost = [V::zero(); N];
    while i < len {
        let (mut run, end) = ([V::zero(); N], len.min(i + RUN));
        while i < end {
            let mut block = [V::zero(); N];
            for i in i..len.min(i + BLOCK) {
                add(i, &mut block);
            }
            (run, i) = (plus(run, block), i + BLOCK);
        }
        // A row may have hundreds of runs, each too small to change a total with the peak in it.
        for n in 0..N {
            let total = totals[n] + run[n];
            lost[n] = lost[n] + total.if_finite(totals[n] - total + run[n], V::zero());
            totals[n] = total;
        }
    }
    plus(totals, lost)
}

#[inline(always)]
pub fn plus<V: Vector, const N: usize>(mut a: [V; N], b: [V; N]) -> [V; N] {
    for n in 0..N {
        a[n] = a[n] + b[n];
    }
    a
}

/// The totals of each row, given those of each lane of a strip.
#[inline(always)]
pub fn sum_strips<V: Vector, const N: usize>(
    tile: &Tile,
    mut of_strip: impl FnMut(usize) -> [V; N],
) -> [V; N] {
    let mut by_strip = [[const { MaybeUninit::uninit() }; MAX_LANES]; N];
    let strips = tile.strip_count();
    for strip in 0..strips {
        let totals = of_strip(strip);
        for n in 0..N {
            by_strip[n][strip % MAX_LANES].write(totals[n]);
        }
    }
    let mut sums = [V::zero(); N];
    for n in 0..N {
        // SAFETY: a tile has a strip at least, and each has been summed.
        sums[n] = unsafe { join::<V, false>(&by_strip[n], strips, !tile.plan.across) };
    }
    sums
}

pub fn sum<V: Vector>(tile: &Tile, vectors: &mut [V]) -> V {
    enabled!({
        let [sum] = sums(
            tile,
            vectors,
            V::zero(),
            (),
            #[inline(always)]
            |_, vector, _, [sum]| *sum = *sum + *vector,
        );
        sum
    })
}

/// The max of each row. It passes over NaN, and is −inf if there is nothing else.
pub fn max<V: Vector>(tile: &Tile, vectors: &[V]) -> V {
    enabled!({
        let mut by_strip = [MaybeUninit::uninit(); MAX_LANES];
        let (strips, len) = (tile.strip_count(), tile.strip_len::<V>());
        for strip in 0..strips {
            by_strip[strip].write(max_by_lane(&vectors[strip * len..][..len]));
        }
        // SAFETY: a tile has a strip at least, and each has its max.
        unsafe { join::<V, true>(&by_strip, strips, !tile.plan.across) }
    })
}

#[inline(always)]
pub fn max_by_lane<V: Vector>(vectors: &[V]) -> V {
    let mut max = RunningMax::new();
    for &vector in vectors {
        max.add(vector);
    }
    max.get()
}

/// Two maxima that take turns, so that neither waits for its last step.
pub struct RunningMax<V>(V, V);

impl<V: Vector> RunningMax<V> {
    #[inline(always)]
    pub fn new() -> Self {
        Self(V::neg_inf(), V::neg_inf())
    }

    #[inline(always)]
    pub fn add(&mut self, vector: V) {
        *self = Self(self.1, self.0.at_least(vector));
    }

    #[inline(always)]
    pub fn get(self) -> V {
        self.0.at_least(self.1)
    }
}

/// Room for a vector from each strip.
pub type ByStrip<V> = [MaybeUninit<V>; MAX_LANES];

/// The sum or the max of each row, in its lane. The other lanes repeat the last row.
///
/// # Safety
/// The first `strips` vectors must have been written, and be at least one.
#[inline(always)]
pub unsafe fn join<V: Vector, const MAX: bool>(
    by_strip: &ByStrip<V>,
    strips: usize,
    along: bool,
) -> V {
    // SAFETY: the caller vouches for it.
    let first = unsafe { by_strip[0].assume_init() };
    match strips {
        _ if !along => return first,
        1 if MAX => return V::splat(first.max_of_lanes()),
        1 => return V::splat(first.sum_of_lanes()),
        _ => {}
    }
    let mut square = [first; MAX_LANES];
    for (strip, vector) in square[..V::LANES].iter_mut().enumerate() {
        // SAFETY: the caller vouches for it.
        *vector = unsafe { by_strip[strip.min(strips - 1)].assume_init() };
    }
    // All at once, by halves, takes a third of the shuffles.
    halve::<V, MAX, 8>(&mut square);
    halve::<V, MAX, 4>(&mut square);
    halve::<V, MAX, 2>(&mut square);
    halve::<V, MAX, 1>(&mut square);
    square[0]
}

#[inline(always)]
fn halve<V: Vector, const MAX: bool, const HALF: usize>(square: &mut [V; MAX_LANES]) {
    if HALF < V::LANES {
        for i in 0..HALF {
            let [low, high] = square[i].zip(square[i + HALF]);
            square[i] = if MAX { low.at_least(high) } else { low + high };
        }
    }
}
