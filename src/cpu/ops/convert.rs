//! Copies between dtypes and layouts, scaling and accumulating on the way.

use candle_core::DType;

use crate::cpu::simd::Vector;
use crate::cpu::tile::Tile;
use crate::cpu::walk::{Op, Scratch};
use crate::job::kernels::convert::{FACTOR, Options};
use crate::job::kernels::{OUT, X};

pub struct Convert(pub Options);

impl<V: Vector> Op<V> for Convert {
    type State = ();
    type Finished = ();

    fn folds(&self) -> bool {
        false
    }

    fn empty(&self) {}

    fn fold(&self, _: &Tile, _: &mut Scratch<V>) {}

    fn merge(&self, _: &Tile, _: (), _: ()) {}

    fn finish(&self, _: &Tile, _: (), _: &mut Scratch<V>) {}

    #[inline(always)]
    fn store(&self, tile: &Tile, _: &(), [x, old, ..]: &mut Scratch<V>, _: bool) {
        if tile.array(OUT).dtype == DType::I64 {
            return copy_ids(tile);
        }
        let mut factor = V::one();
        if tile.has(FACTOR) {
            factor = V::splat(tile.array(FACTOR).entry(0));
        }
        tile.load(X, x);
        if self.0.accumulate {
            tile.load(OUT, old);
            for (x, &old) in x.iter_mut().zip(old.iter()) {
                *x = x.mul_add(factor, old);
            }
            factor = V::one();
        }
        tile.store(x, &factor);
    }
}

fn copy_ids(tile: &Tile) {
    for row in 0..tile.rows() {
        for col in tile.first..tile.first + tile.cols {
            let id = tile.array(X).integer(tile.at(X, row, col));
            tile.array(OUT).set(tile.at(OUT, row, col), id);
        }
    }
}
