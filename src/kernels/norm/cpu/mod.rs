//! The norm's forward pass, and its statistics alone.

mod columns;
mod dense;
mod element;
mod fused;
mod gradient;

use super::{Fused, GRAD_OUT, MEAN, Options, RESIDUAL, STATISTICS_OUT, SUM};
use crate::cpu::CpuKernel;
use crate::cpu::memory::Operands;
use crate::cpu::simd::Vector;
use crate::cpu::view::{Buffer, Scratch};
use crate::cpu::walk::{Op, Tile, walk};
use crate::cpu::welford::Welford;
use crate::job::{Rows, X};
use element::{Statistics, store_norm};

impl CpuKernel for Options {
    fn run<V: Vector>(&self, rows: &Rows, operands: &Operands) {
        if operands.has(GRAD_OUT) {
            return walk::<V, _>(gradient::Gradient::new(self, operands), rows, operands);
        }
        if columns::run::<V>(self, rows, operands) {
            return;
        }
        let norm = Norm {
            options: self,
            folds: !operands.has(MEAN),
        };
        if let Err(norm) = dense::try_run::<V, _>(self, norm, rows, operands) {
            walk::<V, _>(norm, rows, operands);
        }
    }
}

impl CpuKernel for Fused {
    fn run<V: Vector>(&self, rows: &Rows, operands: &Operands) {
        let options = &self.options;
        self.record(
            columns::run::<V>(options, rows, operands) || fused::run::<V>(options, rows, operands),
        );
    }
}

struct Norm<'a> {
    options: &'a Options,
    folds: bool,
}

/// With a residual, this writes the sum and gives it as it was rounded.
#[inline(always)]
fn load_input<V: Vector>(tile: &Tile, x: &mut Buffer<V>, spare: &mut Buffer<V>) {
    tile.load(X, x);
    if tile.has(RESIDUAL) {
        tile.load(RESIDUAL, spare);
        for (x, &residual) in x.iter_mut().zip(spare.iter()) {
            *x = *x + residual;
        }
        tile.store(SUM, x, &V::one());
        if tile.array(SUM).element_size < size_of::<V>() / V::LANES {
            tile.load(SUM, x);
        }
    }
}

impl<V: Vector> Op<V> for Norm<'_> {
    type State = Welford<V>;
    type Result = Statistics<V>;

    fn folds(&self) -> bool {
        self.folds
    }

    #[inline(always)]
    fn empty(&self) -> Welford<V> {
        Welford::empty()
    }

    #[inline(always)]
    fn fold(&self, tile: &Tile, [x, spare, ..]: &mut Scratch<V>) -> Welford<V> {
        load_input(tile, x, spare);
        Welford::of(tile, x, spare)
    }

    #[inline(always)]
    fn merge(&self, _: &Tile, a: Welford<V>, b: Welford<V>) -> Welford<V> {
        Welford::merge(a, b)
    }

    #[inline(always)]
    fn finalize(&self, rows: &Tile, state: Welford<V>, _: &mut Scratch<V>) -> Statistics<V> {
        let statistics = self.options.statistics(rows, state);
        for (nth, &values) in statistics.iter().enumerate() {
            rows.store_per_row_at(STATISTICS_OUT, nth * self.options.rows, 1, values);
        }
        statistics
    }

    #[inline(always)]
    fn store(&self, tile: &Tile, by_row: &Statistics<V>, scratch: &mut Scratch<V>, whole: bool) {
        if !whole {
            tile.load(if tile.has(SUM) { SUM } else { X }, &mut scratch[0]);
        }
        store_norm(self.options, tile, by_row, scratch);
    }
}
