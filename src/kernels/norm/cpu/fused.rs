//! All three gradients, with each row read from memory only once.
//!
//! One thread takes a row through all its passes, while it is in the cache. The rows are cut into
//! blocks by the layout alone, and each block sums the parameters' gradients for itself.

use std::ops::Range;

use super::dense;
use super::element::{input_gradient, load_gradient};
use crate::cpu::memory::Operands;
use crate::cpu::simd::reduce::{plus, sum_by_lane};
use crate::cpu::simd::{Vector, enabled};
use crate::cpu::threads;
use crate::cpu::tuning::{CHAIN, PER_THREAD, SPLITS};
use crate::cpu::view::{Buffer, Prefetch, Scratch};
use crate::cpu::walk::{Broadcast, Tile, TilePolicy, TileRows, Tiling};
use crate::cpu::welford::Welford;
use crate::job::{OUT, Rows, X};
use crate::kernels::norm::{GRAD_BIAS, GRAD_OUT, GRAD_WEIGHT, MEAN, Options, PARAMETER};

/// Sums in the accumulator's dtype move to f64 after this many terms, which bounds their rounding error.
const TERMS: usize = 128;
/// The most chunks in a row, for the same reason.
const CHUNKS: usize = 1024;

/// It returns false for layouts that the separate jobs are faster on.
pub fn run<V: Vector>(options: &Options, rows: &Rows, operands: &Operands) -> bool {
    let is_dense = dense::suits_gradient::<V>(options, rows, operands);
    let policy = if is_dense {
        TilePolicy::OneRow
    } else {
        TilePolicy::Shared
    };
    let tiling = &Tiling::new(rows, operands, V::LANES, policy);
    let by_column = tiling.run.strides[PARAMETER] != 0;
    let segments_differ = rows
        .segments
        .iter()
        .any(|axis| axis.strides[PARAMETER] != 0);
    let sets_are_mixed =
        by_column && (tiling.adjacent.axis.strides[PARAMETER] != 0 || segments_differ);
    let has_few_long_rows = tiling.groups < 4 && tiling.cost() > 2 * PER_THREAD;
    if sets_are_mixed
        || has_few_long_rows
        || tiling.chunks > if tiling.column_reduce { CHAIN } else { CHUNKS }
    {
        return false;
    }
    let outputs = [GRAD_WEIGHT, GRAD_BIAS].map(|slot| operands.get(slot));
    let parameters = outputs
        .iter()
        .flatten()
        .map(|array| array.len)
        .max()
        .unwrap_or(0);
    // The blocks' sums stay small beside the input.
    let blocks =
        (tiling.cost() / (PER_THREAD / 2).max(64 * parameters)).clamp(1, SPLITS.min(tiling.groups));
    // One block is one thread's work, and the separate jobs would use them all.
    if blocks == 1 && tiling.cost() > 4 * PER_THREAD {
        return false;
    }
    let groups_of =
        |block: usize| tiling.groups * block / blocks..tiling.groups * (block + 1) / blocks;

    let partials = threads::map(threads::worth(tiling.cost()), blocks, &|block| {
        Block::<V>::new(options, tiling, parameters).run(groups_of(block), is_dense)
    });
    for (nth, array) in outputs.into_iter().enumerate() {
        for at in 0..array.map_or(0, |_| parameters) {
            let sum = partials.iter().map(|sums| sums[at][nth]).sum();
            array.inspect(|array| array.set_float(at, sum));
        }
    }
    true
}

struct Block<'a, V> {
    options: &'a Options,
    tiling: &'a Tiling<'a>,
    /// The gradients of each weight and its bias.
    totals: Vec<[f64; 2]>,
    /// If each column has its own parameters: their latest sums, as a strip of a whole row holds them,
    /// how many terms are in those, and the first of the parameters.
    recent: Vec<[V; 2]>,
    terms: usize,
    first: usize,
}

impl<'a, V: Vector> Block<'a, V> {
    fn new(options: &'a Options, tiling: &'a Tiling<'a>, parameters: usize) -> Self {
        let lanes = if tiling.column_reduce { 1 } else { V::LANES };
        let cols = usize::from(tiling.run.strides[PARAMETER] != 0) * tiling.run.size;
        Self {
            options,
            tiling,
            totals: vec![[0.; 2]; parameters],
            recent: enabled!(vec![[V::zero(); 2]; cols.div_ceil(lanes)]),
            terms: 0,
            first: 0,
        }
    }

    fn run(mut self, groups: Range<usize>, is_dense: bool) -> Vec<[f64; 2]> {
        let mut group = self.tiling.group(groups.start);
        Buffer::with(|scratch| {
            for _ in groups {
                if !(is_dense && self.take_dense_row(&group)) {
                    self.take_rows(&group, scratch);
                }
                self.tiling.advance(&mut group);
            }
        });
        self.flush();
        self.totals
    }

    fn take_dense_row(&mut self, group: &TileRows) -> bool {
        let row = &Tile::of(self.tiling, group).with_cols(0..self.tiling.run.size);
        self.make_room(row, self.tiling.chunks);
        dense::try_gradient(self.options, row, &mut self.recent)
    }

    fn take_rows(&mut self, group: &TileRows, scratch: &mut Scratch<V>) {
        let (options, tiling) = (self.options, self.tiling);
        let rows = &Tile::of(tiling, group);
        let is_loaded = tiling.chunks == 1 && !rows.has(MEAN);

        let mut state = enabled!(Welford::empty());
        if !rows.has(MEAN) {
            tiling.each_chunk(group, |tile| {
                let [x, spare, ..] = scratch;
                tile.load(X, x);
                enabled!(state = Welford::merge(state, Welford::of(tile, x, spare)));
            });
        }
        let statistics = enabled!(options.statistics(rows, state));

        // SiLU's slope costs more than a store, so the output keeps the product if that rounds nothing.
        let is_exact = rows.array(OUT).element_size * V::LANES == size_of::<V>();
        let upstream = if options.silu && is_exact {
            OUT
        } else {
            GRAD_OUT
        };
        let mut sums = enabled!([V::zero(); 2]);
        tiling.each_chunk(group, |tile| {
            enabled!({
                let [x, g, spare, more] = scratch;
                let weights = load_gradient(
                    options,
                    tile,
                    statistics,
                    (is_loaded, GRAD_OUT),
                    [x, g, more],
                    spare,
                );
                sums = plus(sums, self.add(tile, (x, g), weights));
                // With one chunk the sums are complete, and the buffers still hold all that is needed.
                if tiling.chunks == 1 {
                    input_gradient(
                        tile,
                        (x, g),
                        weights,
                        &options.gradient_terms(rows, statistics[1], sums),
                    );
                }
                if tiling.chunks == 1 || upstream == OUT {
                    tile.store(OUT, g, &V::one());
                }
            })
        });
        if tiling.chunks > 1 {
            tiling.each_chunk(group, |tile| {
                enabled!({
                    let [x, g, spare, more] = scratch;
                    let weights = load_gradient(
                        options,
                        tile,
                        statistics,
                        (false, upstream),
                        [x, g, more],
                        spare,
                    );
                    input_gradient(
                        tile,
                        (x, g),
                        weights,
                        &options.gradient_terms(rows, statistics[1], sums),
                    );
                    tile.store(OUT, g, &V::one());
                })
            });
        }
    }

    /// Adds a tile to the parameters' gradients, and gives its `Σ g` and `Σ g · x̂` with the weight in `g`.
    #[inline(always)]
    fn add(&mut self, tile: &Tile, (x, g): (&[V], &[V]), weights: Broadcast<V>) -> [V; 2] {
        let len = tile.strip_len::<V>();
        let by_column = !self.recent.is_empty();
        self.make_room(tile, tile.strip_count());
        let first = tile.first
            / if self.tiling.column_reduce {
                1
            } else {
                V::LANES
            };
        let recent = self.recent.get_mut(first..first + len).unwrap_or_default();
        let ahead = [tile.ahead::<V>(GRAD_OUT, false), tile.ahead::<V>(OUT, true)];
        let [sum, dot, of_weight, of_bias] = tile.sum_strips(
            #[inline(always)]
            |strip| {
                let (x, g) = (&x[strip * len..][..len], &g[strip * len..][..len]);
                let mut ahead = ahead.strip(strip);
                sum_by_lane(
                    len,
                    #[inline(always)]
                    |i, [sum, dot, of_weight, of_bias]| {
                        ahead.next();
                        let scaled = g[i] * weights.at(strip, i);
                        (*sum, *dot) = (*sum + scaled, scaled.mul_add(x[i], *dot));
                        match recent.get_mut(i) {
                            Some(own) => *own = [g[i].mul_add(x[i], own[0]), own[1] + g[i]],
                            None => {
                                (*of_weight, *of_bias) =
                                    (g[i].mul_add(x[i], *of_weight), *of_bias + g[i])
                            }
                        }
                    },
                )
            },
        );
        if !by_column && tile.has(PARAMETER) {
            for row in 0..tile.rows() {
                let total = &mut self.totals[tile.at(PARAMETER, row, 0)];
                *total = [total[0] + of_weight.get(row), total[1] + of_bias.get(row)];
            }
        }
        [sum, dot]
    }

    /// Readies `recent` for more terms, of the tile's parameters.
    #[inline(always)]
    fn make_room(&mut self, tile: &Tile, terms: usize) {
        if !self.recent.is_empty()
            && (self.terms >= TERMS * self.tiling.chunks || tile.at(PARAMETER, 0, 0) != self.first)
        {
            self.flush();
            self.first = tile.at(PARAMETER, 0, 0);
        }
        self.terms += terms;
    }

    fn flush(&mut self) {
        let (run, column_reduce) = (&self.tiling.run, self.tiling.column_reduce);
        enabled!({
            for col in 0..run.size * usize::from(!self.recent.is_empty()) {
                let total = &mut self.totals[self.first + col * run.strides[PARAMETER]];
                for (nth, total) in total.iter_mut().enumerate() {
                    *total += match column_reduce {
                        true => self.recent[col][nth].sum_of_lanes(),
                        false => self.recent[col / V::LANES][nth].get(col % V::LANES),
                    };
                }
            }
            self.recent.fill([V::zero(); 2]);
        });
        self.terms = 0;
    }
}
