//! The arithmetic on each element of a norm, which all of its passes share.

use std::f64::consts::LOG2_E;

use crate::cpu::math::exp2;
use crate::cpu::simd::Vector;
use crate::cpu::view::{Buffer, Prefetch, Scratch};
use crate::cpu::walk::{Broadcast, Tile};
use crate::cpu::welford::{QUARTER, Welford, small};
use crate::job::{OUT, X};
use crate::kernels::norm::{BIAS, GRAD_OUT, MEAN, Options, VARIANCE, WEIGHT};

/// `high`, `scale` and `shift`, as the kernel's description has them.
pub type Statistics<V> = [V; 3];

#[inline(always)]
pub fn normalize<V: Vector>(x: V, [high, scale, shift]: Statistics<V>) -> V {
    x.mul_add(V::splat(QUARTER), V::zero() - high)
        .mul_add(scale, shift)
}

/// `sigmoid(z)` and `sigmoid(−z)`, from an exponent that cannot overflow.
#[inline(always)]
fn sigmoids<V: Vector>(z: V) -> [V; 2] {
    // Below this the exponential would be subnormal, which is slow.
    let least = V::splat(if V::IS_F64 { -1000. } else { -120. });
    let exponent = z.abs() * V::splat(-LOG2_E);
    let decay = exponent.if_lt(least, V::zero(), exp2(exponent.max_nan(least)));
    let large = V::one() / (V::one() + decay);
    let small = decay * large;
    [
        z.if_lt(V::zero(), small, large),
        z.if_lt(V::zero(), large, small),
    ]
}

impl Options {
    /// From the rows' state, or from the fixed moments if they are bound.
    #[inline(always)]
    pub(super) fn statistics<V: Vector>(&self, rows: &Tile, state: Welford<V>) -> Statistics<V> {
        let (inf, count) = (V::splat(f64::INFINITY), V::splat(self.count as f64));
        let (mut high, mut low) = (state.high, state.low);
        let mut scaled = state.small_squares / count;
        let mut variance = state.squares / count;
        if rows.has(MEAN) {
            for row in 0..rows.rows() {
                // In two parts, since the mean may have more digits than the accumulator.
                let quarter = rows.array(MEAN).float(rows.at(MEAN, row, 0)) * QUARTER;
                high.set(row, quarter);
                low.set(row, quarter - high.get(row));
            }
            variance = rows.per_row(VARIANCE);
            scaled = variance.if_eq(inf, inf, V::zero());
        } else if !variance.is_finite() {
            variance = variance.if_eq(inf, scaled / small() / small(), variance);
        }
        let mut mean = V::zero();
        if self.rms {
            mean = (high + low) * V::splat(1. / QUARTER);
            (high, low) = (V::zero(), V::zero());
        }
        variance = mean.mul_add(mean, variance) + V::splat(self.eps);
        let mut scale = V::splat(1. / QUARTER) / variance.sqrt();
        if !variance.is_finite() {
            let mean = mean * small();
            scaled = mean.mul_add(mean, scaled) + V::splat(self.scaled_eps);
            scale = variance.if_eq(inf, small::<V>() / V::splat(QUARTER) / scaled.sqrt(), scale);
        }
        [high, scale, V::zero() - low * scale]
    }

    #[inline(always)]
    pub(super) fn weights<'b, V: Vector>(
        &self,
        tile: &Tile,
        buffer: &'b mut Buffer<V>,
    ) -> Broadcast<'b, V> {
        tile.load_broadcast((WEIGHT, 0), [self.weight_offset, 1.], buffer)
    }

    #[inline(always)]
    pub(super) fn biases<'b, V: Vector>(
        &self,
        tile: &Tile,
        buffer: &'b mut Buffer<V>,
    ) -> Broadcast<'b, V> {
        tile.load_broadcast((BIAS, 0), [0., 0.], buffer)
    }

    #[inline(always)]
    pub(super) fn activate<V: Vector>(&self, z: V) -> V {
        match (self.silu, self.relu) {
            (true, _) => z * sigmoids(z)[0],
            (_, true) => z.max_nan(V::zero()),
            _ => z,
        }
    }

    /// The gradient of the activation's input `z`, from that of its result.
    #[inline(always)]
    pub(super) fn activation_gradient<V: Vector>(&self, g: V, z: V) -> V {
        match (self.silu, self.relu) {
            (true, _) => {
                let [rising, falling] = sigmoids(z);
                g * (z * rising).mul_add(falling, rising)
            }
            (_, true) => V::zero().if_lt(z, g, V::zero()),
            _ => g,
        }
    }

    /// Turns the gradients of the output into those of the activation's input.
    #[inline(always)]
    pub(super) fn through_activation<V: Vector>(
        &self,
        tile: &Tile,
        (normalized, g): (&[V], &mut [V]),
        weights: Broadcast<V>,
        spare: &mut Buffer<V>,
    ) {
        if !self.is_activated() {
            return;
        }
        let (biases, len) = (self.biases(tile, spare), tile.strip_len::<V>());
        for (strip, g) in tile.strips(g) {
            for (i, (g, &x)) in g.iter_mut().zip(&normalized[strip * len..]).enumerate() {
                let z = x.mul_add(weights.at(strip, i), biases.at(strip, i));
                *g = self.activation_gradient(*g, z);
            }
        }
    }

    /// The rows' `inverse`, `slope` and `offset` for [`gradient_of`], from `Σ g` and `Σ g · x̂`.
    #[inline(always)]
    pub(super) fn gradient_terms<V: Vector>(
        &self,
        rows: &Tile,
        scale: V,
        [g, dot]: [V; 2],
    ) -> [V; 3] {
        let inverse = scale * V::splat(QUARTER);
        let share = V::splat(-1. / self.count as f64);
        match rows.has(MEAN) {
            true => [inverse, V::zero(), V::zero()],
            false if self.rms => [inverse, dot * share * inverse, V::zero()],
            false => [inverse, dot * share * inverse, g * share * inverse],
        }
    }
}

/// `dx = (g − mean(g) − x̂ · mean(g · x̂)) / deviation`, where `g` includes the weight.
#[inline(always)]
pub fn gradient_of<V: Vector>(normalized: V, g: V, [inverse, slope, offset]: [V; 3]) -> V {
    normalized.mul_add(slope, g.mul_add(inverse, offset))
}

/// Turns the gradients of the activation's input into those of the input.
#[inline(always)]
pub fn input_gradient<V: Vector>(
    tile: &Tile,
    (normalized, g): (&[V], &mut [V]),
    weights: Broadcast<V>,
    terms: &[V; 3],
) {
    let len = tile.strip_len::<V>();
    for (strip, g) in tile.strips(g) {
        let terms = tile.broadcast_all(terms, strip);
        for (i, (g, &x)) in g.iter_mut().zip(&normalized[strip * len..]).enumerate() {
            *g = gradient_of(x, *g * weights.at(strip, i), terms);
        }
    }
}

/// Writes the output, from the input in the first buffer.
#[inline(always)]
pub fn store_norm<V: Vector>(
    options: &Options,
    tile: &Tile,
    by_row: &Statistics<V>,
    [x, spare, more, _]: &mut Scratch<V>,
) {
    let (weights, biases) = (options.weights(tile, spare), options.biases(tile, more));
    let ahead = tile.ahead_of_store::<V>();
    for (strip, x) in tile.strips(x) {
        let (statistics, mut ahead) = (tile.broadcast_all(by_row, strip), ahead.strip(strip));
        for (i, x) in x.iter_mut().enumerate() {
            ahead.next();
            *x = normalize(*x, statistics).mul_add(weights.at(strip, i), biases.at(strip, i));
        }
    }
    if options.is_activated() {
        for z in x.iter_mut() {
            *z = options.activate(*z);
        }
    }
    tile.store(OUT, x, &V::one());
}

/// Leaves `x̂` and the gradient of the activation's input in the first two buffers, with 0 in unused lanes.
/// `upstream` is `GRAD_OUT`, or `OUT` if that gradient has been stored there.
#[inline(always)]
pub fn load_gradient<'b, V: Vector>(
    options: &Options,
    tile: &Tile,
    by_row: Statistics<V>,
    (has_x, upstream): (bool, usize),
    [x, g, spare]: [&mut Buffer<V>; 3],
    weights: &'b mut Buffer<V>,
) -> Broadcast<'b, V> {
    if !has_x {
        tile.load(X, x);
    }
    let ahead = [tile.ahead::<V>(X, false)];
    for (strip, x) in tile.strips(x) {
        let (statistics, mut ahead) = (tile.broadcast_all(&by_row, strip), ahead.strip(strip));
        for x in x {
            ahead.next();
            *x = normalize(*x, statistics);
        }
    }
    tile.load(upstream, g);
    let weights = options.weights(tile, weights);
    if upstream == GRAD_OUT {
        options.through_activation(tile, (x, g), weights, spare);
    }
    tile.clear_unused(x);
    tile.clear_unused(g);
    weights
}
