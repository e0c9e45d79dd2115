//! Group and batch norm with the channels last.
//!
//! A group's few adjacent channels would fill only part of a vector. So here each channel of an image is
//! a row of a column reduce, and scalar code merges the channels of a group between the walks.

mod store;

use std::sync::OnceLock;

use super::element::{Statistics, load_gradient};
use crate::cpu::memory::Operands;
use crate::cpu::simd::reduce::plus;
use crate::cpu::simd::{MAX_LANES, Vector};
use crate::cpu::tuning::STREAMS;
use crate::cpu::view::Scratch;
use crate::cpu::walk::{Op, Tile, walk};
use crate::cpu::welford::{QUARTER, Welford, small};
use crate::job::{Axis, OUT, Rows, X};
use crate::kernels::norm::{
    BIAS, GRAD_BIAS, GRAD_OUT, GRAD_WEIGHT, MEAN, Options, PARAMETER, RESIDUAL, WEIGHT,
};

/// It computes the output or, with `GRAD_OUT`, all gradients. It returns false for any other layout.
pub fn run<V: Vector>(options: &Options, rows: &Rows, operands: &Operands) -> bool {
    // The merges are in f64, which is only precise enough for narrower inputs.
    let is_plain = !V::IS_F64
        && !options.rms
        && operands.has(OUT)
        && !operands.has(MEAN)
        && !operands.has(RESIDUAL);
    let Some((rows, group)) = is_plain.then(|| by_channel(rows)).flatten() else {
        return false;
    };
    let moments = Moments(vec![OnceLock::new(); rows.count()]);
    walk::<V, _>(&moments, &rows, operands);
    let statistics = merge_moments(options, &moments.0, rows.run.size, group);
    let mut terms = vec![];
    if operands.has(GRAD_OUT) {
        let sums = Sums {
            options,
            statistics: &statistics,
            sums: vec![OnceLock::new(); rows.count()],
        };
        walk::<V, _>(&sums, &rows, operands);
        let sums: Vec<_> = sums
            .sums
            .into_iter()
            .filter_map(OnceLock::into_inner)
            .collect();
        let channels = rows.outer.last().expect("there is a dim of channels");
        terms = merge_sums(options, (&statistics, &sums), (channels, group), operands);
    }
    store::run::<V>(options, rows, operands, &statistics, &terms);
    true
}

/// A row for each channel, and how many consecutive ones share their statistics.
fn by_channel(rows: &Rows) -> Option<(Rows, usize)> {
    let mut outer = rows.outer.clone();
    let (run, group) = match &rows.segments[..] {
        [] => (rows.run.clone(), 1),
        [positions] => {
            let groups = outer.pop_if(|groups| groups.continues(&rows.run))?;
            outer.push(Axis {
                size: groups.size * rows.run.size,
                ..rows.run.clone()
            });
            (positions.clone(), rows.run.size)
        }
        _ => return None,
    };
    let (channels, images) = outer.split_last()?;
    let is_constant = |axis: &Axis| {
        [WEIGHT, BIAS, PARAMETER]
            .iter()
            .all(|&slot| axis.strides[slot] == 0)
    };
    let fits = channels.strides[X] == 1 && images.iter().chain([&run]).all(is_constant);
    // Short rows of one channel are faster in a single walk.
    let pays = run.size >= if group > 1 { MAX_LANES } else { 4 * STREAMS };
    let segments = vec![];
    (fits && pays).then_some((
        Rows {
            outer,
            segments,
            run,
        },
        group,
    ))
}

/// Two numbers for each row, which the thread that finalizes it sets.
type Results = Vec<OnceLock<[f64; 2]>>;

#[inline(always)]
fn lanes_of<V: Vector>(by_lane: impl Iterator<Item = [f64; 3]>) -> [V; 3] {
    let mut lanes = [[0.; MAX_LANES]; 3];
    for (lane, values) in by_lane.enumerate() {
        for (lanes, value) in lanes.iter_mut().zip(values) {
            lanes[lane] = value;
        }
    }
    [
        V::from_lanes(&lanes[0]),
        V::from_lanes(&lanes[1]),
        V::from_lanes(&lanes[2]),
    ]
}

/// Gives each channel's mean and `Σ (x − mean)²`.
struct Moments(Results);

impl<V: Vector> Op<V> for &Moments {
    type State = Welford<V>;
    type Result = ();

    const OUTPUTS: &'static [usize] = &[];

    #[inline(always)]
    fn empty(&self) -> Welford<V> {
        Welford::empty()
    }

    #[inline(always)]
    fn fold(&self, tile: &Tile, [x, spare, ..]: &mut Scratch<V>) -> Welford<V> {
        tile.load(X, x);
        Welford::of(tile, x, spare)
    }

    #[inline(always)]
    fn merge(&self, _: &Tile, a: Welford<V>, b: Welford<V>) -> Welford<V> {
        Welford::merge(a, b)
    }

    #[inline(always)]
    fn finalize(&self, rows: &Tile, state: Welford<V>, _: &mut Scratch<V>) {
        for row in 0..rows.rows() {
            let squares = match state.squares.get(row) {
                f64::INFINITY => state.small_squares.get(row) / small::<V>().get(0).powi(2),
                squares => squares,
            };
            let mean = (state.high.get(row) + state.low.get(row)) / QUARTER;
            self.0[rows.number(row)].get_or_init(|| [mean, squares]);
        }
    }
}

fn merge_moments(
    options: &Options,
    moments: &Results,
    positions: usize,
    group: usize,
) -> Vec<Statistics<f64>> {
    let moments: Vec<_> = moments.iter().flat_map(OnceLock::get).collect();
    let of_group = |channels: &[&[f64; 2]]| {
        // Around the first channel's mean, constant data has a mean that is exact.
        let first = channels[0][0];
        let mean = first + channels.iter().map(|own| own[0] - first).sum::<f64>() / group as f64;
        let squares = |own: &&[f64; 2]| own[1] + positions as f64 * (own[0] - mean).powi(2);
        let variance = channels.iter().map(squares).sum::<f64>() / options.count as f64;
        let (high, scale) = (
            f64::from((mean * QUARTER) as f32),
            1. / QUARTER / (variance + options.eps).sqrt(),
        );
        std::iter::repeat_n([high, scale, (high - mean * QUARTER) * scale], group)
    };
    moments.chunks(group).flat_map(of_group).collect()
}

/// Gives each channel's `Σ g` and `Σ g · x̂`, with no weight in `g`.
struct Sums<'a> {
    options: &'a Options,
    statistics: &'a [Statistics<f64>],
    sums: Results,
}

impl<V: Vector> Op<V> for &Sums<'_> {
    type State = [V; 2];
    type Result = ();

    const OUTPUTS: &'static [usize] = &[];

    #[inline(always)]
    fn empty(&self) -> [V; 2] {
        [V::zero(); 2]
    }

    #[inline(always)]
    fn fold(&self, tile: &Tile, [x, g, spare, weights]: &mut Scratch<V>) -> [V; 2] {
        load_gradient(
            self.options,
            tile,
            lanes_of((0..tile.rows()).map(|row| self.statistics[tile.number(row)])),
            false,
            [x, g, spare],
            weights,
        );
        tile.sums(
            g,
            V::zero(),
            [tile.ahead::<V>(GRAD_OUT, false)],
            #[inline(always)]
            |i, g, _, [sum, dot]| (*sum, *dot) = (*sum + *g, g.mul_add(x[i], *dot)),
        )
    }

    #[inline(always)]
    fn merge(&self, _: &Tile, a: [V; 2], b: [V; 2]) -> [V; 2] {
        plus(a, b)
    }

    #[inline(always)]
    fn finalize(&self, rows: &Tile, [sum, dot]: [V; 2], _: &mut Scratch<V>) {
        for row in 0..rows.rows() {
            let sums = [sum.get(row), dot.get(row)];
            self.sums[rows.number(row)].get_or_init(|| sums);
        }
    }
}

/// Writes the parameters' gradients, and gives each channel's terms of the input's.
fn merge_sums(
    options: &Options,
    (statistics, sums): (&[Statistics<f64>], &[[f64; 2]]),
    (channels, group): (&Axis, usize),
    operands: &Operands,
) -> Vec<[f64; 3]> {
    for (slot, nth) in [(GRAD_BIAS, 0), (GRAD_WEIGHT, 1)] {
        let Some(array) = operands.get(slot) else {
            continue;
        };
        for parameter in 0..array.len {
            let of_images = sums.iter().skip(parameter).step_by(array.len);
            array.set_float(parameter, of_images.map(|sums| sums[nth]).sum());
        }
    }
    let weight = |row: usize| match operands.get(WEIGHT) {
        Some(array) => {
            array.float(array.offset + row % channels.size * channels.strides[WEIGHT])
                + options.weight_offset
        }
        None => 1.,
    };
    let of_group = |first: usize| {
        let inverse = statistics[first][1] * QUARTER;
        let term = |nth: usize| {
            let sum: f64 = (first..first + group)
                .map(|row| weight(row) * sums[row][nth])
                .sum();
            -sum / options.count as f64 * inverse
        };
        std::iter::repeat_n([inverse, term(1), term(0)], group)
    };
    (0..sums.len()).step_by(group).flat_map(of_group).collect()
}
