//! A norm's gradients for any layout, from the statistics of an earlier job.
//!
//! It sums `g` and `g · x̂` over a row. With the weight in `g`, those give the input's gradient. Without
//! it, and over the elements that share a parameter, they are the gradients of the bias and the weight.

use super::element::{input_gradient, normalize};
use crate::cpu::memory::Operands;
use crate::cpu::simd::Vector;
use crate::cpu::simd::reduce::{plus, sum_by_lane};
use crate::cpu::view::{Prefetch, Scratch};
use crate::cpu::walk::{Op, Tile};
use crate::job::{OUT, X};
use crate::kernels::norm::{GRAD_BIAS, GRAD_OUT, GRAD_WEIGHT, MEAN, Options, STATISTICS};

pub struct Gradient<'a> {
    options: &'a Options,
    folds: bool,
}

impl<'a> Gradient<'a> {
    pub fn new(options: &'a Options, operands: &Operands) -> Self {
        let folds = !(operands.has(MEAN) && operands.has(OUT));
        Self { options, folds }
    }

    /// Leaves `x̂` and the gradient of the activation's input in the first two buffers.
    #[inline(always)]
    fn load<V: Vector>(&self, tile: &Tile, [x, g, spare, more]: &mut Scratch<V>) {
        let (options, zeros) = (self.options, [0.; 2]);
        tile.load(X, x);
        let high = tile.load_broadcast((STATISTICS, 0), zeros, g);
        let scale = tile.load_broadcast((STATISTICS, options.rows), zeros, spare);
        let shift = tile.load_broadcast((STATISTICS, 2 * options.rows), zeros, more);
        let ahead = tile.ahead_of::<V, 2>([X, GRAD_OUT]);
        for (strip, x) in tile.strips(x) {
            let mut ahead = ahead.strip(strip);
            for (i, x) in x.iter_mut().enumerate() {
                ahead.next();
                *x = normalize(
                    *x,
                    [high.at(strip, i), scale.at(strip, i), shift.at(strip, i)],
                );
            }
        }
        tile.load(GRAD_OUT, g);
        if options.is_activated() {
            options.through_activation(tile, (x, g), options.weights(tile, spare), more);
        }
        tile.pad(x, V::zero());
        tile.pad(g, V::zero());
    }
}

impl<V: Vector> Op<V> for Gradient<'_> {
    type State = [V; 2];
    type Result = [V; 3];

    fn folds(&self) -> bool {
        self.folds
    }

    #[inline(always)]
    fn empty(&self) -> [V; 2] {
        [V::zero(); 2]
    }

    #[inline(always)]
    fn fold(&self, tile: &Tile, scratch: &mut Scratch<V>) -> [V; 2] {
        self.load(tile, scratch);
        let ([x, g, spare, _], len) = (scratch, tile.strip_len::<V>());
        let weights = tile.has(OUT).then(
            #[inline(always)]
            || self.options.weights(tile, spare),
        );
        tile.sum_strips(
            #[inline(always)]
            |strip| {
                let (x, g) = (&x[strip * len..][..len], &g[strip * len..][..len]);
                sum_by_lane(
                    len,
                    #[inline(always)]
                    |i, [sum, dot]| {
                        let g = match weights {
                            Some(weights) => g[i] * weights.at(strip, i),
                            None => g[i],
                        };
                        (*sum, *dot) = (*sum + g, g.mul_add(x[i], *dot));
                    },
                )
            },
        )
    }

    #[inline(always)]
    fn merge(&self, _: &Tile, a: [V; 2], b: [V; 2]) -> [V; 2] {
        plus(a, b)
    }

    #[inline(always)]
    fn finalize(&self, rows: &Tile, sums: [V; 2], _: &mut Scratch<V>) -> [V; 3] {
        rows.store_per_row(GRAD_BIAS, sums[0]);
        rows.store_per_row(GRAD_WEIGHT, sums[1]);
        let mut scale = V::zero();
        for row in 0..rows.rows() * usize::from(rows.has(OUT)) {
            let at = rows.at(STATISTICS, row, 0) + self.options.rows;
            scale.set(row, rows.array(STATISTICS).float(at));
        }
        self.options.gradient_terms(rows, scale, sums)
    }

    #[inline(always)]
    fn store(&self, tile: &Tile, terms: &[V; 3], scratch: &mut Scratch<V>, whole: bool) {
        if !whole {
            self.load(tile, scratch);
        }
        let [x, g, spare, _] = scratch;
        input_gradient(tile, (x, g), self.options.weights(tile, spare), terms);
        tile.store(OUT, g, &V::one());
    }
}
