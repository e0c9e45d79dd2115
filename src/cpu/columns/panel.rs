//! Some adjacent groups of a matrix, and the passes down their columns.
//!
//! The callbacks that compute with vectors must be `#[inline(always)]`. They get their columns' entry
//! of a [`Panel::table`], and then the inputs.

use std::array::from_fn;
use std::ops::Range;

use super::Matrices;
use crate::cpu::simd::reduce::plus;
use crate::cpu::simd::{MAX_LANES, Vector, enabled};
use crate::cpu::threads;
use crate::cpu::tuning::{PER_THREAD, SPLITS, TILE};
use crate::cpu::view::{Ahead, Buffer, Prefetch, Scratch, StridedView};
use crate::job::{OUT, Offsets, X};

/// Sums move to f64 after this many lines, which bounds their rounding error.
const BLOCK: usize = 64;
/// With fewer lines in a split, the splits' totals would be large beside the input.
const SPLIT_LINES: usize = 256;

pub struct Panel<'a> {
    pub(super) matrices: &'a Matrices<'a>,
    pub(super) offsets: Offsets,
    /// The number of its first group among the job's rows.
    pub first_row: usize,
    pub groups: usize,
    pub(super) threads: usize,
}

/// A group's mean, and `Σ (x − mean)²`.
#[derive(Clone, Copy)]
pub struct Moments {
    pub mean: f64,
    pub squares: f64,
}

/// Two totals for each column of a vector.
type Totals = [[f64; MAX_LANES]; 2];

impl Panel<'_> {
    /// Where the `nth` column of a group starts in an operand.
    #[inline(always)]
    pub fn at(&self, slot: usize, group: usize, nth: usize) -> usize {
        let matrices = self.matrices;
        self.offsets[slot]
            + group * matrices.groups.strides[slot]
            + nth * matrices.group.strides[slot]
    }

    /// Puts `values(group, nth)` in the lane of each column.
    pub fn table<V: Vector, const N: usize>(
        &self,
        values: impl Fn(usize, usize) -> [f64; N],
    ) -> Vec<[V; N]> {
        let mut table = enabled!(vec![[V::zero(); N]; self.vectors::<V>()]);
        let size = self.matrices.group.size;
        for group in 0..self.groups {
            for nth in 0..size {
                let col = group * size + nth;
                for (vector, value) in table[col / V::LANES].iter_mut().zip(values(group, nth)) {
                    vector.set(col % V::LANES, value);
                }
            }
        }
        table
    }

    /// Those of each group of the input.
    pub fn moments<V: Vector>(&self) -> Vec<Moments> {
        let (x, size) = (&self.matrices.operands[X], self.matrices.group.size);
        let firsts = (0..self.groups).map(|group| x.float(self.at(X, group, 0)));
        let firsts: Vec<f64> = firsts.collect();
        let origins = self.table::<V, 1>(|group, _| [firsts[group]]);
        // A block sums around its first line, which bounds the cancellation. The totals are around the
        // first element of the group.
        let by_column = self.totals::<V>(&|lines, totals, scratch| {
            let count = lines.len() as f64;
            let [input, pivots, sums, _] = scratch;
            self.load(X, &(lines.start..lines.start + 1), pivots);
            let sums = self.sum_block(
                lines,
                [(X, input)],
                pivots.as_chunks().0,
                sums,
                #[inline(always)]
                |[pivot], [x]| [x - pivot, (x - pivot) * (x - pivot)],
            );
            enabled!(for (i, [sum, squares]) in totals.iter_mut().enumerate() {
                for lane in 0..V::LANES {
                    let gap = pivots[i].get(lane) - origins[i][0].get(lane);
                    let own = sums[i][0].get(lane);
                    sum[lane] += own + count * gap;
                    squares[lane] += sums[i][1].get(lane) + gap * (2. * own + count * gap);
                }
            })
        });
        let count = (size * self.matrices.lines.size) as f64;
        let of_group = |(group, columns): (usize, &[[f64; 2]])| {
            let mut origin = firsts[group];
            let mut sums = columns
                .iter()
                .fold([0.; 2], |a, b| [a[0] + b[0], a[1] + b[1]]);
            if !sums[1].is_finite() {
                origin = if origin.is_finite() { origin } else { 0. };
                sums = self.sums_in_f64(group, origin);
            }
            let squares = sums[1] - sums[0] * sums[0] / count;
            Moments {
                mean: origin + sums[0] / count,
                squares: if squares < 0. { 0. } else { squares },
            }
        };
        by_column.chunks(size).enumerate().map(of_group).collect()
    }

    /// For each column, the sums of the two `terms` of its inputs.
    pub fn sums<V: Vector, const N: usize>(
        &self,
        inputs: [usize; 2],
        table: &[[V; N]],
        terms: impl Fn([V; N], [V; 2]) -> [V; 2] + Copy + Sync,
    ) -> Vec<[f64; 2]> {
        self.totals::<V>(&|lines, totals, [first, second, sums, _]| {
            let inputs = [(inputs[0], first), (inputs[1], second)];
            let sums = self.sum_block(lines, inputs, table, sums, terms);
            enabled!(for (i, totals) in totals.iter_mut().enumerate() {
                for (totals, sums) in totals.iter_mut().zip(&sums[i]) {
                    for (lane, total) in totals[..V::LANES].iter_mut().enumerate() {
                        *total += sums.get(lane);
                    }
                }
            })
        })
    }

    /// Writes what `f` gives for each element's inputs to the output.
    pub fn map<V: Vector, const M: usize, const N: usize>(
        &self,
        inputs: [usize; M],
        table: &[[V; N]],
        f: impl Fn([V; N], [V; M]) -> V + Copy + Sync,
    ) {
        threads::share(self.threads, self.matrices.lines.size, &|lines| {
            Buffer::with(|scratch: &mut Scratch<V>| {
                let (array, buffers) = (&self.matrices.operands[OUT], &mut scratch[..M]);
                for lines in self.tiles::<V>(lines) {
                    let ahead =
                        from_fn::<_, M, _>(|m| self.load(inputs[m], &lines, &mut buffers[m]));
                    let (output, mut rest) = (self.view::<V>(OUT, lines), buffers.iter_mut());
                    let tile = from_fn::<_, M, _>(|_| rest.next().map_or(&mut [][..], |it| it));
                    enabled!(map_tile(
                        tile,
                        table,
                        (ahead, [Ahead::new(array, &output)]),
                        f
                    ));
                    enabled!(output.write(array, &buffers[0], &V::one()));
                }
            })
        })
    }

    /// What `add` builds up for each column, block by block. The layout alone fixes the order of the additions.
    fn totals<V: Vector>(&self, add: &AddBlock<V>) -> Vec<[f64; 2]> {
        let (len, cols) = (self.matrices.lines.size, self.cols());
        let least = (PER_THREAD / cols).max(SPLIT_LINES);
        let split = len.div_ceil(SPLITS).max(least).next_multiple_of(BLOCK);
        let of_split = |nth: usize| {
            let mut partial = vec![Totals::default(); self.vectors::<V>()];
            Buffer::with(|scratch| {
                for lines in spans(nth * split..len.min((nth + 1) * split), BLOCK) {
                    add(lines, &mut partial, scratch);
                }
            });
            partial
        };
        let mut totals = vec![[0.; 2]; cols];
        let merge = |partial: Vec<Totals>| {
            for (totals, [first, second]) in totals.chunks_mut(V::LANES).zip(&partial) {
                for (lane, total) in totals.iter_mut().enumerate() {
                    *total = [total[0] + first[lane], total[1] + second[lane]];
                }
            }
        };
        let splits = len.div_ceil(split);
        match self.threads {
            // Other threads then have other panels, so each keeps only one partial result.
            1 => (0..splits).map(of_split).for_each(merge),
            threads => threads::map(threads, splits, &of_split)
                .into_iter()
                .for_each(merge),
        }
        totals
    }

    fn sum_block<'b, V: Vector, const M: usize, const N: usize>(
        &self,
        lines: Range<usize>,
        mut inputs: [(usize, &mut Buffer<V>); M],
        table: &[[V; N]],
        sums: &'b mut Buffer<V>,
        terms: impl Fn([V; N], [V; M]) -> [V; 2] + Copy,
    ) -> &'b [[V; 2]] {
        enabled!(sums.fill_with(2 * table.len(), V::zero()));
        let (sums, _) = sums.as_chunks_mut();
        for lines in self.tiles::<V>(lines) {
            let ahead = inputs
                .each_mut()
                .map(|(slot, buffer)| self.load(*slot, &lines, buffer));
            let tile = inputs.each_ref().map(|(_, buffer)| &buffer[..]);
            enabled!(sum_tile(tile, table, ahead, sums, terms));
        }
        sums
    }

    /// `Σ (x − origin)` and `Σ (x − origin)²`, for a group that overflows the lanes or is not finite.
    #[cold]
    fn sums_in_f64(&self, group: usize, origin: f64) -> [f64; 2] {
        let (x, lines) = (&self.matrices.operands[X], self.matrices.lines);
        let mut sums = [0.; 2];
        for line in 0..lines.size {
            for nth in 0..self.matrices.group.size {
                let deviation = x.float(self.at(X, group, nth) + line * lines.strides[X]) - origin;
                sums = [sums[0] + deviation, sums[1] + deviation * deviation];
            }
        }
        sums
    }

    /// Reads some lines of an operand, and gives the addresses of the lines after them.
    fn load<V: Vector>(&self, slot: usize, lines: &Range<usize>, buffer: &mut Buffer<V>) -> Ahead {
        let (array, view) = (
            &self.matrices.operands[slot],
            self.view::<V>(slot, lines.clone()),
        );
        view.load(array, buffer);
        let [ahead] = [Ahead::new(array, &view)].strip(lines.len());
        ahead
    }

    /// It has a strip for each line.
    fn view<V: Vector>(&self, slot: usize, lines: Range<usize>) -> StridedView {
        let (down, across) = (
            self.matrices.lines.strides[slot],
            self.matrices.group.strides[slot],
        );
        StridedView {
            start: self.offsets[slot] + lines.start * down,
            along: true,
            strips: lines.len(),
            strip_stride: down,
            vectors: self.vectors::<V>(),
            vector_stride: V::LANES * across,
            lanes: V::LANES,
            last_lanes: (self.cols() - 1) % V::LANES + 1,
            lane_stride: across,
        }
    }

    fn tiles<V: Vector>(&self, lines: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        spans(lines, (TILE / self.vectors::<V>()).clamp(1, MAX_LANES))
    }

    fn cols(&self) -> usize {
        self.groups * self.matrices.group.size
    }

    fn vectors<V: Vector>(&self) -> usize {
        self.cols().div_ceil(V::LANES)
    }
}

/// Both loops go down a column, which keeps its entry of the table in registers.
#[inline(always)]
fn sum_tile<V: Vector, const M: usize, const N: usize>(
    tile: [&[V]; M],
    table: &[[V; N]],
    ahead: impl Prefetch,
    sums: &mut [[V; 2]],
    terms: impl Fn([V; N], [V; M]) -> [V; 2],
) {
    for (i, &values) in table.iter().enumerate() {
        let (mut own, mut ahead, mut at) = ([V::zero(); 2], ahead.moved(0, i, 0), i);
        while at < tile[0].len() {
            let mut inputs = [V::zero(); M];
            for m in 0..M {
                inputs[m] = tile[m][at];
            }
            own = plus(own, terms(values, inputs));
            ahead.next_strip();
            at += table.len();
        }
        sums[i] = plus(sums[i], own);
    }
}

/// The results replace the first input.
#[inline(always)]
fn map_tile<V: Vector, const M: usize, const N: usize>(
    tile: [&mut [V]; M],
    table: &[[V; N]],
    ahead: (impl Prefetch, impl Prefetch),
    f: impl Fn([V; N], [V; M]) -> V,
) {
    for (i, &values) in table.iter().enumerate() {
        let (mut ahead, mut at) = ((ahead.0.moved(0, i, 0), ahead.1.moved(0, i, 0)), i);
        while at < tile[0].len() {
            let mut inputs = [V::zero(); M];
            for m in 0..M {
                inputs[m] = tile[m][at];
            }
            tile[0][at] = f(values, inputs);
            ahead.0.next_strip();
            ahead.1.next_strip();
            at += table.len();
        }
    }
}

type AddBlock<'a, V> = dyn Fn(Range<usize>, &mut [Totals], &mut Scratch<V>) + Sync + 'a;

fn spans(all: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    let end = all.end;
    all.step_by(len)
        .map(move |start| start..end.min(start + len))
}
