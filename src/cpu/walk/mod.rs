//! The walk that every kernel takes: fold, merge, finalize, store.
//!
//! States are merged in an order that the tiling fixes, so the threads never change a result.

mod broadcast;
mod reduce;
mod tile;
mod tiling;

use std::marker::PhantomData;
use std::ops::Range;

use super::memory::Operands;
use super::simd::{Vector, enabled};
use super::threads;
use super::tuning::{BLOCK_GROUPS, CHAIN, SPLITS};
use super::view::{Buffer, Scratch};
use crate::job::{OUT, Rows};
pub use broadcast::Broadcast;
pub use tile::Tile;
pub use tiling::{TilePolicy, TileRows, Tiling};

/// A kernel. The methods that compute with vectors must be `#[inline(always)]`.
pub trait Op<V: Vector>: Sync {
    type State: Copy + Send + Sync;
    /// What `store` needs to know of a whole row.
    type Result: Sync;

    const POLICY: TilePolicy = TilePolicy::Shared;
    /// The slots that `store` writes, element by element. It is skipped if none is bound.
    const OUTPUTS: &[usize] = &[OUT];

    /// Without a fold, `finalize` gets the empty state.
    fn folds(&self) -> bool {
        true
    }

    /// The columns that are read. The output of the others is `fill_value`.
    #[inline(always)]
    fn active(&self, rows: &Tile) -> Range<usize> {
        0..rows.tiling.run.size
    }

    fn fill_value(&self) -> f64 {
        0.
    }

    fn empty(&self) -> Self::State;

    fn fold(&self, tile: &Tile, scratch: &mut Scratch<V>) -> Self::State;

    fn merge(&self, rows: &Tile, a: Self::State, b: Self::State) -> Self::State;

    /// Writes the results of the rows. No element of them has been stored yet.
    fn finalize(&self, rows: &Tile, state: Self::State, scratch: &mut Scratch<V>) -> Self::Result;

    /// Writes the tile's output. If it is `whole`, then it is all that was folded, and the scratch
    /// is as `fold` left it.
    fn store(&self, _tile: &Tile, _: &Self::Result, _: &mut Scratch<V>, _whole: bool) {}
}

pub fn walk<V: Vector, O: Op<V>>(op: O, rows: &Rows, operands: &Operands) {
    let tiling = Tiling::new(rows, operands, V::LANES, O::POLICY);
    Walker::new(op, &tiling).run();
}

pub struct Walker<'a, V, O> {
    pub op: O,
    tiling: &'a Tiling<'a>,
    stores: bool,
    vector: PhantomData<V>,
}

impl<'a, V: Vector, O: Op<V>> Walker<'a, V, O> {
    pub fn new(op: O, tiling: &'a Tiling<'a>) -> Self {
        let stores = O::OUTPUTS.iter().any(|&slot| tiling.operands.has(slot));
        Self {
            op,
            tiling,
            stores,
            vector: PhantomData,
        }
    }

    pub fn run(&self) {
        let tiling = self.tiling;
        let (width, threads) = (tiling.width(), threads::worth(tiling.cost()));
        if tiling.chunks <= 1 {
            return threads::share(threads, tiling.groups, &|groups| self.resident(groups));
        }

        let block = match tiling.column_reduce {
            true => tiling.groups.div_ceil(threads).clamp(4, BLOCK_GROUPS),
            false => 1,
        };
        let blocks = tiling.groups.div_ceil(block);
        let rows = tiling.rows.min(block * tiling.group_rows);
        let within = threads::worth(rows.saturating_mul(width)).min(tiling.chunks.div_ceil(CHAIN));
        let [among, within] = threads::among_or_within(blocks, [threads, within]);
        threads::share(among, blocks, &|blocks| {
            for first in blocks.map(|index| index * block) {
                self.streamed(first..tiling.groups.min(first + block), within);
            }
        });
    }

    /// Walks one group alone, for a pass that could not handle its rows.
    #[cold]
    pub fn run_group(&self, index: usize) {
        let (tiling, groups) = (self.tiling, index..index + 1);
        match tiling.chunks {
            0 | 1 => self.resident(groups),
            _ => self.streamed(groups, threads::worth(tiling.group_rows * tiling.width())),
        }
    }

    /// Rows that fit one tile are read once.
    fn resident(&self, groups: Range<usize>) {
        let (op, tiling) = (&self.op, self.tiling);
        let (mut group, empty) = (tiling.group(groups.start), self.empty());
        Buffer::with(|scratch| {
            for _ in groups {
                let tile = &mut Tile::of(tiling, &group);
                let active = op.active(tile);
                let folded = op.folds() && !active.is_empty();
                tile.set_cols(active.clone());
                let result = match folded {
                    true => self.finalize(tile, &self.fold_tile(tile, scratch), scratch),
                    false => self.finalize(tile, &empty, scratch),
                };
                if self.stores {
                    self.store(tile, 0..tiling.run.size, active, &result, scratch, folded);
                }
                tiling.advance(&mut group);
            }
        })
    }

    /// Longer rows are read once to fold them and once more to store.
    fn streamed(&self, groups: Range<usize>, threads: usize) {
        let chunks = self.tiling.chunks;
        let split = chunks.div_ceil(SPLITS).max(CHAIN);
        let splits = chunks.div_ceil(split);
        let chunks_of = |splits: Range<usize>| splits.start * split..chunks.min(splits.end * split);

        let mut partials = threads::map(threads, splits, &|split| {
            self.fold(groups.clone(), chunks_of(split..split + 1))
        });
        let states = self.tree(&groups, 0..splits, 1, &mut |split| {
            std::mem::take(&mut partials[split.start])
        });

        let mut result = Vec::with_capacity(states.len());
        Buffer::with(|scratch| {
            self.tiling.each_group(&groups, None, |i, group| {
                let rows = &mut Tile::of(self.tiling, group);
                result.push(self.finalize(rows, &states[i], scratch));
            })
        });
        if self.stores {
            threads::share(threads, splits, &|splits| {
                self.store_chunks(groups.clone(), chunks_of(splits), &result);
            });
        }
    }

    fn fold(&self, groups: Range<usize>, chunks: Range<usize>) -> Vec<O::State> {
        let chain = &mut |chunks| self.fold_chain(groups.clone(), chunks);
        self.tree(&groups, chunks, CHAIN, chain)
    }

    /// Halves `partials` until at most `most` are left for `leaf`, and merges what that gives.
    fn tree(
        &self,
        groups: &Range<usize>,
        partials: Range<usize>,
        most: usize,
        leaf: &mut dyn FnMut(Range<usize>) -> Vec<O::State>,
    ) -> Vec<O::State> {
        if partials.len() <= most {
            return leaf(partials);
        }
        let middle = partials.start + partials.len() / 2;
        let mut states = self.tree(groups, partials.start..middle, most, leaf);
        let others = self.tree(groups, middle..partials.end, most, leaf);
        self.tiling.each_group(groups, None, |i, group| {
            let rows = &mut Tile::of(self.tiling, group);
            self.merge(rows, &mut states[i], &others[i]);
        });
        states
    }

    fn fold_chain(&self, groups: Range<usize>, chunks: Range<usize>) -> Vec<O::State> {
        let mut states = vec![self.empty(); groups.len()];
        Buffer::with(|scratch| {
            for chunk in chunks.filter(|_| self.op.folds()) {
                let (shift, cols) = self.tiling.chunk(chunk);
                self.tiling.each_group(&groups, Some(&shift), |i, group| {
                    let rows = &mut Tile::of(self.tiling, group);
                    let active = overlap(self.op.active(rows), &cols);
                    if !active.is_empty() {
                        rows.set_cols(active);
                        self.merge(rows, &mut states[i], &self.fold_tile(rows, scratch));
                    }
                });
            }
        });
        states
    }

    fn store_chunks(&self, groups: Range<usize>, chunks: Range<usize>, result: &[O::Result]) {
        Buffer::with(|scratch| {
            for chunk in chunks {
                let (shift, cols) = self.tiling.chunk(chunk);
                self.tiling.each_group(&groups, Some(&shift), |i, group| {
                    let rows = &mut Tile::of(self.tiling, group);
                    let active = self.op.active(rows);
                    self.store(rows, cols.clone(), active, &result[i], scratch, false);
                });
            }
        })
    }

    fn empty(&self) -> O::State {
        enabled!(self.op.empty())
    }

    fn fold_tile(&self, tile: &Tile, scratch: &mut Scratch<V>) -> O::State {
        enabled!(self.op.fold(tile, scratch))
    }

    fn merge(&self, rows: &Tile, state: &mut O::State, other: &O::State) {
        enabled!(*state = self.op.merge(rows, *state, *other))
    }

    fn finalize(&self, rows: &Tile, state: &O::State, scratch: &mut Scratch<V>) -> O::Result {
        enabled!(self.op.finalize(rows, *state, scratch))
    }

    #[inline(always)]
    fn store(
        &self,
        tile: &mut Tile,
        cols: Range<usize>,
        active: Range<usize>,
        result: &O::Result,
        scratch: &mut Scratch<V>,
        whole: bool,
    ) {
        let active = overlap(active, &cols);
        if !active.is_empty() {
            tile.set_cols(active.clone());
            enabled!(self.op.store(tile, result, scratch, whole));
        }
        for inactive in [cols.start..active.start, active.end..cols.end] {
            if !inactive.is_empty() {
                tile.set_cols(inactive);
                for &slot in O::OUTPUTS.iter().filter(|&&slot| tile.has(slot)) {
                    tile.store_constant(slot, self.op.fill_value(), &mut scratch[0]);
                }
            }
        }
    }
}

/// The part of `cols` that is active. It lies within `cols` even if it is empty.
#[inline(always)]
fn overlap(active: Range<usize>, cols: &Range<usize>) -> Range<usize> {
    let start = active.start.max(cols.start).min(cols.end);
    start..active.end.min(cols.end).max(start)
}
