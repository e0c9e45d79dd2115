//! The scores of a softmax, `z = softcap(scale · x) + alibi + bias`, with −inf where one is dropped.

use std::f64::consts::LOG2_E;
use std::ops::Range;

use crate::cpu::math::{capped, exp2, lowest};
use crate::cpu::memory::Operands;
use crate::cpu::online_softmax::OnlineSoftmax;
use crate::cpu::simd::{MAX_LANES, Vector, enabled};
use crate::cpu::view::Buffer;
use crate::cpu::walk::Tile;
use crate::job::X;
use crate::kernels::softmax::{BIAS, DROP, KEEP, LENGTHS, Options, QUERY, SINKS, SLOPES};

#[derive(Clone)]
pub struct Scores {
    pub options: Options,
    pub banded: bool,
    /// Whether the scores are anything but `x`.
    pub shaped: bool,
}

/// How a row's exponentials become probabilities, and their logarithms.
pub struct RowResult<V> {
    pub base: V,
    pub inverse: V,
    pub log_sum: V,
    pub sink_probability: V,
}

impl Scores {
    pub fn new(options: Options, operands: &Operands) -> Self {
        let scaled = options.scaling.capped || operands.has(SLOPES) || operands.has(BIAS);
        Self {
            options,
            banded: operands.has(QUERY) || operands.has(LENGTHS),
            shaped: scaled || operands.has(KEEP) || operands.has(DROP),
        }
    }

    #[inline(always)]
    pub fn rate<V: Vector>(&self) -> V {
        V::splat(self.options.scaling.unit * LOG2_E)
    }

    /// The keys that any of the rows keeps.
    pub fn active(&self, rows: &Tile) -> Range<usize> {
        if !self.banded {
            return 0..rows.tiling.run.size;
        }
        let bands = (0..rows.rows()).map(|row| self.band(rows, row).1);
        let union = bands.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        union.unwrap_or_default()
    }

    /// The place of a row's query, and the keys that it keeps.
    #[inline]
    fn band(&self, tile: &Tile, row: usize) -> (i64, Range<usize>) {
        let mut length = tile.tiling.run.size as i64;
        if tile.has(LENGTHS) {
            length = length.min(tile.array(LENGTHS).integer(tile.at(LENGTHS, row, 0)));
        }
        let place = tile.at(QUERY, row, 0) as i64 + length - self.options.queries;
        let start = place - self.options.left;
        let end = place + 1 + self.options.right;
        let key = |key: i64| key.max(0).min(length) as usize;
        (place, key(start)..key(end))
    }

    /// The place of each row's query, and the start and end of its keys, from the tile's first.
    fn bands(&self, tile: &Tile) -> [[f64; MAX_LANES]; 3] {
        let mut bands = [[0.; MAX_LANES]; 3];
        for row in 0..tile.rows() {
            let (place, keys) = self.band(tile, row);
            for (values, key) in bands
                .iter_mut()
                .zip([place, keys.start as i64, keys.end as i64])
            {
                values[row] = (key - tile.first as i64) as f64;
            }
        }
        bands
    }

    /// Whether the tile's scores are its input. The tile of a single row has been cut to its band.
    #[inline(always)]
    pub fn are_plain(&self, tile: &Tile) -> bool {
        !self.shaped && (!self.banded || tile.rows() == 1)
    }

    /// Leaves the scores in `z`, and gives the max of each row.
    #[inline(always)]
    pub fn load<V: Vector>(&self, tile: &Tile, z: &mut Buffer<V>, spare: &mut Buffer<V>) -> V {
        match self.are_plain(tile) {
            true => tile.load_with_max(z),
            false => self.load_with_options(tile, z, spare),
        }
    }

    fn load_with_options<V: Vector>(
        &self,
        tile: &Tile,
        z: &mut Buffer<V>,
        spare: &mut Buffer<V>,
    ) -> V {
        tile.load(X, z);
        enabled!({
            self.shape(tile, z, spare);
            if self.banded && tile.rows() > 1 {
                self.drop_outside_bands(tile, z);
            }
            tile.pad(z, V::neg_inf());
        });
        tile.max(z)
    }

    #[inline(always)]
    fn shape<V: Vector>(&self, tile: &Tile, z: &mut [V], spare: &mut Buffer<V>) {
        let (dropped, zero) = (V::neg_inf(), V::zero());
        let (mut scale, per_unit) = (
            V::splat(self.options.scaling.before),
            V::splat(self.options.scaling.per_unit),
        );
        // A copy, which the compiler knows the loop does not change.
        if let Some(cap) = &self.options.scaling.cap().copied() {
            for z in &mut *z {
                *z = capped(cap, *z);
            }
            scale = V::one();
        }
        if tile.has(SLOPES) {
            let slopes = zero - tile.per_row(SLOPES);
            // The distances take the unit, since a small slope would lose digits to it.
            let places = V::from_lanes(&self.bands(tile)[0]) * per_unit;
            for (strip, z) in tile.strips(z) {
                let (slope, place) = (
                    tile.broadcast(&slopes, strip),
                    tile.broadcast(&places, strip),
                );
                let (col, step) = tile.columns::<V>();
                let (mut col, step) = (col * per_unit, step * per_unit);
                for z in z {
                    let sum = slope.mul_add((place - col).abs(), *z * scale);
                    *z = z.if_eq(dropped, dropped, sum.max_nan(lowest()));
                    col = col + step;
                }
            }
            scale = V::one();
        }
        if tile.has(BIAS) {
            tile.load(BIAS, spare);
            for (z, &bias) in z.iter_mut().zip(spare.iter()) {
                let sum = z.mul_add(scale, bias * per_unit).max_nan(lowest());
                *z = z.if_eq(dropped, dropped, bias.if_eq(dropped, dropped, sum));
            }
        }
        if tile.has(KEEP) {
            tile.load(KEEP, spare);
            for (z, flag) in z.iter_mut().zip(spare.iter()) {
                *z = flag.if_eq(zero, dropped, *z);
            }
        }
        if tile.has(DROP) {
            tile.load(DROP, spare);
            for (z, flag) in z.iter_mut().zip(spare.iter()) {
                *z = flag.if_eq(zero, *z, dropped);
            }
        }
    }

    #[inline(always)]
    fn drop_outside_bands<V: Vector>(&self, tile: &Tile, z: &mut [V]) {
        let [_, starts, ends] = &self.bands(tile);
        let (starts, ends, dropped) = (V::from_lanes(starts), V::from_lanes(ends), V::neg_inf());
        for (strip, z) in tile.strips(z) {
            let (start, end) = (tile.broadcast(&starts, strip), tile.broadcast(&ends, strip));
            let (mut col, step) = tile.columns::<V>();
            for z in z {
                *z = col.if_lt(start, dropped, col.if_lt(end, *z, dropped));
                col = col + step;
            }
        }
    }

    /// Lets the sink join the normaliser. The logarithm is taken only if `log` asks for it.
    #[inline(always)]
    pub fn finalize<V: Vector>(
        &self,
        rows: &Tile,
        state: OnlineSoftmax<V>,
        log: bool,
    ) -> RowResult<V> {
        let (zero, one) = (V::zero(), V::one());
        let (mut joined, mut share, mut sink_share, mut excess) = (state, one, zero, zero);
        if rows.has(SINKS) {
            let sink: V = rows.per_row(SINKS);
            let above = state
                .max
                .mul_add(V::splat(-self.options.scaling.unit), sink);
            let above = sink.if_eq(V::splat(f64::INFINITY), V::splat(f64::NAN), above);
            // Whichever of the sink and the max is smaller is scaled down, so nothing overflows.
            let ratio = exp2(above.abs() * V::splat(-LOG2_E));
            let rest = zero.if_lt(above, (one + state.rest) * ratio, state.rest + ratio);
            joined.rest = state.if_empty(state.rest, rest);
            share = zero.if_lt(above, ratio, one);
            sink_share = state.if_empty(zero, zero.if_lt(above, one, ratio));
            excess = state.if_empty(zero, zero.max_nan(above));
        }
        let inverse = joined.inverse();
        RowResult {
            base: state.base(),
            inverse: share * inverse,
            sink_probability: sink_share * inverse,
            log_sum: if log { excess + joined.log_sum() } else { zero },
        }
    }
}
