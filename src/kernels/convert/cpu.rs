//! Copies between dtypes and layouts, scaling and accumulating on the way.

use candle_core::DType;

use crate::cpu::CpuKernel;
use crate::cpu::memory::Operands;
use crate::cpu::simd::Vector;
use crate::cpu::view::Scratch;
use crate::cpu::walk::{Op, Tile, walk};
use crate::job::{OUT, Rows, X};
use crate::kernels::convert::{FACTOR, Options, TARGETS};

impl CpuKernel for Options {
    fn run<V: Vector>(&self, rows: &Rows, operands: &Operands) {
        walk::<V, _>(Convert(*self), rows, operands)
    }
}

struct Convert(Options);

impl Convert {
    #[inline(always)]
    fn clear_ignored<V: Vector>(&self, tile: &Tile, x: &mut [V]) {
        let mut counts = V::one();
        for row in 0..tile.rows() {
            let id = tile.array(TARGETS).integer(tile.at(TARGETS, row, 0));
            counts.set(row, f64::from(!self.0.ignored.contains(&id)));
        }
        for (strip, x) in tile.strips(x) {
            let counts = tile.broadcast(&counts, strip);
            for x in x {
                *x = counts.mul_no_nan(*x);
            }
        }
    }
}

impl<V: Vector> Op<V> for Convert {
    type State = ();
    type Result = ();

    fn folds(&self) -> bool {
        false
    }

    fn empty(&self) {}

    fn fold(&self, _: &Tile, _: &mut Scratch<V>) {}

    fn merge(&self, _: &Tile, _: (), _: ()) {}

    fn finalize(&self, _: &Tile, _: (), _: &mut Scratch<V>) {}

    #[inline(always)]
    fn store(&self, tile: &Tile, _: &(), [x, old, ..]: &mut Scratch<V>, _: bool) {
        if tile.array(OUT).dtype.is_int() {
            return copy_integers(tile);
        }
        let mut factor = V::splat(self.0.scale);
        if tile.has(FACTOR) {
            factor = factor * V::splat(tile.array(FACTOR).entry(0));
        }
        tile.load(X, x);
        if tile.has(TARGETS) {
            self.clear_ignored(tile, x);
        }
        if self.0.accumulate {
            tile.load(OUT, old);
            for (x, &old) in x.iter_mut().zip(old.iter()) {
                *x = x.mul_add(factor, old);
            }
            factor = V::one();
        }
        tile.store(OUT, x, &factor);
    }
}

fn copy_integers(tile: &Tile) {
    for row in 0..tile.rows() {
        for col in tile.first..tile.first + tile.cols {
            let id = tile.array(X).integer(tile.at(X, row, col));
            let (out, at) = (tile.array(OUT), tile.at(OUT, row, col));
            match out.dtype {
                DType::U8 => out.set(at, u8::from(id != 0)),
                _ => out.set(at, id),
            }
        }
    }
}
