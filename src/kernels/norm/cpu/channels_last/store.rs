//! The last pass, which writes the output or the input's gradient.
//!
//! It reduces nothing, so it can follow the memory: each position is a row, and the channels are its columns.

use super::lanes_of;
use crate::cpu::memory::Operands;
use crate::cpu::simd::{Vector, enabled};
use crate::cpu::view::{Prefetch, Scratch};
use crate::cpu::walk::{Op, Tile, walk};
use crate::job::{OUT, Rows, X};
use crate::kernels::norm::cpu::element::{Statistics, gradient_of, normalize, store_activated};
use crate::kernels::norm::{GRAD_OUT, Options};

/// `rows` has a row for each channel of each image. So have `statistics` and, for the gradient, `terms`.
pub fn run<V: Vector>(
    options: &Options,
    mut rows: Rows,
    operands: &Operands,
    statistics: &[Statistics<f64>],
    terms: &[[f64; 3]],
) {
    let positions = rows.run.size;
    let channels = rows.outer.last_mut().expect("there is a dim of channels");
    std::mem::swap(channels, &mut rows.run);
    let store = Store::<V> {
        options,
        statistics: ByChannel::new(statistics, rows.run.size, positions),
        terms: ByChannel::new(terms, rows.run.size, positions),
    };
    walk::<V, _>(store, &rows, operands);
}

/// Three values for each channel of each image, with adjacent channels in the lanes.
struct ByChannel<V> {
    vectors: Vec<[V; 3]>,
    per_image: usize,
    positions: usize,
}

impl<V: Vector> ByChannel<V> {
    fn new(values: &[[f64; 3]], channels: usize, positions: usize) -> Self {
        let mut vectors = vec![];
        for image in values.chunks(channels) {
            for adjacent in image.chunks(V::LANES) {
                enabled!(vectors.push(lanes_of(adjacent.iter().copied())));
            }
        }
        Self {
            vectors,
            per_image: channels.div_ceil(V::LANES),
            positions,
        }
    }

    /// The values for the vector `index` of each strip. A tile's rows are all of one image.
    #[inline(always)]
    fn of(&self, tile: &Tile) -> impl Fn(usize) -> [V; 3] {
        let first = tile.number(0) / self.positions * self.per_image + tile.first / V::LANES;
        let (vectors, column_reduce) = (&self.vectors[first..], tile.tiling.column_reduce);
        #[inline(always)]
        move |index| match column_reduce {
            // The channels fit one vector, so the positions have the lanes.
            true => {
                let [a, b, c] = &vectors[0];
                [a.broadcast(index), b.broadcast(index), c.broadcast(index)]
            }
            false => vectors[index],
        }
    }
}

struct Store<'a, V> {
    options: &'a Options,
    statistics: ByChannel<V>,
    terms: ByChannel<V>,
}

impl<V: Vector> Op<V> for Store<'_, V> {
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
    fn store(&self, tile: &Tile, _: &(), scratch: &mut Scratch<V>, _: bool) {
        tile.load(X, &mut scratch[0]);
        match tile.has(GRAD_OUT) {
            true => self.store_gradient(tile, scratch),
            false => self.store_output(tile, scratch),
        }
    }
}

impl<V: Vector> Store<'_, V> {
    #[inline(always)]
    fn store_output(&self, tile: &Tile, [x, spare, more, _]: &mut Scratch<V>) {
        let (options, statistics) = (self.options, self.statistics.of(tile));
        let (weights, biases) = (options.weights(tile, spare), options.biases(tile, more));
        let ahead = tile.ahead_of_store::<V>();
        for (strip, x) in tile.strips(x) {
            let mut ahead = ahead.strip(strip);
            for (i, x) in x.iter_mut().enumerate() {
                ahead.next();
                *x =
                    normalize(*x, statistics(i)).mul_add(weights.at(strip, i), biases.at(strip, i));
            }
        }
        store_activated(options, tile, x);
    }

    #[inline(always)]
    fn store_gradient(&self, tile: &Tile, [x, g, spare, more]: &mut Scratch<V>) {
        let (statistics, terms) = (self.statistics.of(tile), self.terms.of(tile));
        let ahead = tile.ahead_of_store::<V>();
        for (strip, x) in tile.strips(x) {
            let mut ahead = ahead.strip(strip);
            for (i, x) in x.iter_mut().enumerate() {
                ahead.next();
                *x = normalize(*x, statistics(i));
            }
        }
        tile.load(GRAD_OUT, g);
        let weights = self.options.weights(tile, more);
        self.options
            .through_activation(tile, (x, g), weights, spare);
        let (ahead, len) = ([tile.ahead::<V>(GRAD_OUT, false)], tile.strip_len::<V>());
        for (strip, g) in tile.strips(g) {
            let mut ahead = ahead.strip(strip);
            for (i, (g, &x)) in g.iter_mut().zip(&x[strip * len..]).enumerate() {
                ahead.next();
                *g = gradient_of(x, *g * weights.at(strip, i), terms(i));
            }
        }
        tile.store(OUT, g, &V::one());
    }
}
