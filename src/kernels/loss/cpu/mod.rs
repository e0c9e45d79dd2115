//! Cross-entropy and log-sum-exp, with the gradient from the same read.
//!
//! A row's loss is `−hard · lp[target] − Σ soft[c] · lp[c]`, where the soft weights come from
//! smoothing or from probabilities.

mod chosen;
mod gradient;

use std::f64::consts::LOG2_E;
use std::ops::Range;

use crate::cpu::CpuKernel;
use crate::cpu::math::{cap_slope, capped, half_gap};
use crate::cpu::memory::Operands;
use crate::cpu::online_softmax::OnlineSoftmax;
use crate::cpu::simd::{MAX_LANES, Vector, enabled};
use crate::cpu::view::{Buffer, Scratch};
use crate::cpu::walk::{Op, Tile, TilePolicy, walk};
use crate::job::{OUT, Rows, X};
use crate::kernels::loss::{
    BIAS, GRAD_OUT, LOSS_FACTOR, LOSSES, Options, ROW_WEIGHTS, SHARDS, SHRINK, SUMMARY,
    SUMMARY_LEN, TARGETS, WEIGHTS, Z_LOSS_FACTOR, Z_LOSSES,
};
use chosen::Chosen;

impl CpuKernel for Options {
    fn run<V: Vector>(&self, rows: &Rows, operands: &Operands) {
        let (options, folds) = (*self, !operands.has(SHARDS));
        walk::<V, _>(Loss { options, folds }, rows, operands)
    }
}

struct Loss {
    options: Options,
    folds: bool,
}

#[derive(Clone, Copy)]
pub struct State<V> {
    softmax: OnlineSoftmax<V>,
    /// `Σ soft` and `Σ soft · gap`, whose terms have one sign and so never cancel.
    mass: V,
    gaps: V,
}

/// What the gradient needs.
pub struct RowResult<V> {
    state: State<V>,
    /// 1, or 0 for an ignored row.
    counts: V,
    /// Of the target's class.
    weight: V,
    hard: V,
    /// The factors of the gradients of the cross-entropy and of the z-loss.
    of_loss: V,
    of_z_loss: V,
    /// The target's logit, with its bias.
    picked: V,
    /// The target's column, if it is below the row's width.
    cols: [usize; MAX_LANES],
}

impl Loss {
    #[inline(always)]
    fn is_log_sum_exp(&self) -> bool {
        !self.options.ids && !self.options.probabilities
    }

    #[inline(always)]
    fn rate<V: Vector>(&self) -> V {
        V::splat(self.options.scaling.unit * LOG2_E)
    }

    /// How far a logit lies below `base`, in nats times `SHRINK`: a small weight may bring it in range.
    #[inline(always)]
    fn gap<V: Vector>(&self, base: V, z: V) -> V {
        half_gap(base, z) * V::splat(2. * SHRINK * self.options.scaling.unit)
    }

    #[inline(always)]
    fn capped<V: Vector>(&self, logit: V) -> V {
        match self.options.scaling.cap() {
            Some(cap) => capped(cap, logit),
            None => logit,
        }
    }

    /// Leaves `z`, the soft weights if there are any, and the slopes of a cap if they are needed.
    /// Gives the max of each row.
    #[inline(always)]
    fn load<V: Vector>(&self, tile: &Tile, scratch: &mut Scratch<V>) -> V {
        if self.options.soft {
            self.load_soft_weights(tile, scratch);
        }
        match self.options.scaling.capped || tile.has(BIAS) {
            true => self.load_with_options(tile, scratch),
            false => tile.load_with_max(&mut scratch[0]),
        }
    }

    fn load_with_options<V: Vector>(
        &self,
        tile: &Tile,
        [z, _, slopes, spare]: &mut Scratch<V>,
    ) -> V {
        tile.load(X, z);
        enabled!({
            if tile.has(BIAS) {
                tile.load_table(BIAS, 0, spare);
                for (z, &bias) in z.iter_mut().zip(spare.iter()) {
                    *z = *z + bias;
                }
            }
            if let Some(cap) = &self.options.scaling.cap().copied() {
                if tile.has(OUT) {
                    tile.fill(slopes, V::zero());
                    for (slope, &z) in slopes.iter_mut().zip(z.iter()) {
                        *slope = cap_slope(cap, z);
                    }
                }
                for z in z.iter_mut() {
                    *z = capped(cap, *z);
                }
            }
            tile.pad(z, V::neg_inf());
        });
        tile.max(z)
    }

    fn load_soft_weights<V: Vector>(&self, tile: &Tile, [_, weights, _, spare]: &mut Scratch<V>) {
        enabled!({
            let (confidence, share) = (
                V::splat(self.options.confidence),
                V::splat(self.options.share),
            );
            if self.options.ids {
                tile.fill(weights, share);
            } else {
                tile.load(TARGETS, weights);
                for weight in weights.iter_mut() {
                    *weight = weight.mul_add(confidence, share);
                }
            }
            self.weigh_by_class(tile, weights, spare);
            tile.pad(weights, V::zero());
        })
    }

    #[inline(always)]
    fn weigh_by_class<V: Vector>(&self, tile: &Tile, values: &mut [V], spare: &mut Buffer<V>) {
        if tile.has(WEIGHTS) {
            tile.load_table(WEIGHTS, self.options.first_class, spare);
            for (value, &weight) in values.iter_mut().zip(spare.iter()) {
                *value = *value * weight;
            }
        }
    }

    /// The state and the picked logit of the whole rows, from the summaries of their shards.
    #[inline(always)]
    fn gather<V: Vector>(&self, rows: &Tile) -> (State<V>, V) {
        let (mut state, mut picked) = (self.empty(), V::zero());
        for shard in 0..self.options.shards as usize {
            let first = rows.array(SHARDS).offset + shard * rows.tiling.rows * SUMMARY_LEN;
            let mut summary = [V::zero(); SUMMARY_LEN];
            for (i, value) in summary.iter_mut().enumerate() {
                *value = rows
                    .result_view(first + i, SUMMARY_LEN)
                    .read_one(rows.array(SHARDS));
            }
            let [max, rest, mass, gaps, logit] = summary;
            let part = State {
                softmax: OnlineSoftmax { max, rest },
                mass,
                gaps,
            };
            (state, picked) = (self.merge(rows, state, part), picked + logit);
        }
        (state, picked)
    }

    /// The log-sum-exp as the z-loss sees it, which is 0 for an empty row.
    #[inline(always)]
    fn z_loss_root<V: Vector>(&self, softmax: OnlineSoftmax<V>) -> V {
        match self.options.z_loss == 0. {
            true => V::zero(),
            false => softmax.if_empty(
                V::zero(),
                softmax.log_sum_exp(V::splat(self.options.scaling.unit)),
            ),
        }
    }

    #[inline(always)]
    fn write_row_results<V: Vector>(&self, rows: &Tile, row: &RowResult<V>, root: V) {
        let (state, unit) = (row.state, V::splat(self.options.scaling.unit));
        if self.is_log_sum_exp() {
            return rows.store_per_row(LOSSES, state.softmax.log_sum_exp(unit));
        }
        let shrink = V::splat(self.options.shrink) * row_weights(rows);
        let gap = self.gap(state.softmax.base(), self.capped(row.picked));
        let gaps =
            (shrink * V::splat(1. / SHRINK)).mul_no_nan(row.hard.mul_no_nan(gap) + state.gaps);
        // The last term is there even with no weight, to pass on a NaN.
        let loss = gaps + (row.hard + state.mass) * shrink * state.softmax.log_sum();
        let z_loss = V::splat(self.options.z_loss) * shrink * root * root;
        let (loss, z_loss) = (row.counts.mul_no_nan(loss), row.counts.mul_no_nan(z_loss));
        rows.store_per_row(Z_LOSSES, z_loss);
        rows.store_per_row(
            LOSSES,
            if rows.has(Z_LOSSES) {
                loss
            } else {
                loss + z_loss
            },
        );
    }
}

#[inline(always)]
fn row_weights<V: Vector>(rows: &Tile) -> V {
    match rows.has(ROW_WEIGHTS) {
        true => rows.per_row(ROW_WEIGHTS),
        false => V::one(),
    }
}

impl<V: Vector> Op<V> for Loss {
    type State = State<V>;
    type Result = RowResult<V>;

    const POLICY: TilePolicy = TilePolicy::KeepsRow;

    #[inline(always)]
    fn folds(&self) -> bool {
        self.folds
    }

    #[inline(always)]
    fn active(&self, rows: &Tile) -> Range<usize> {
        let ignored = self.options.ids && rows.rows() == 1 && {
            let id = rows.array(TARGETS).integer(rows.at(TARGETS, 0, 0));
            self.options.ignored.contains(&id)
        };
        0..if ignored { 0 } else { rows.tiling.run.size }
    }

    #[inline(always)]
    fn empty(&self) -> State<V> {
        State {
            softmax: OnlineSoftmax::empty(),
            mass: V::zero(),
            gaps: V::zero(),
        }
    }

    /// Leaves what `load` does, but the exponentials in place of `z` if there are no soft weights.
    #[inline(always)]
    fn fold(&self, tile: &Tile, scratch: &mut Scratch<V>) -> State<V> {
        let max = self.load(tile, scratch);
        let [z, weights, _, spare] = scratch;
        let mut state: State<V> = self.empty();
        if !self.options.soft {
            state.softmax = OnlineSoftmax::of::<true, true>(tile, z, max, self.rate());
            if self.is_log_sum_exp() {
                state.softmax.mark_nan(tile, spare);
            }
            return state;
        }
        state.softmax = OnlineSoftmax::of::<true, false>(tile, z, max, self.rate());
        [state.mass, state.gaps] = tile.sums(
            z,
            state.softmax.base(),
            [],
            #[inline(always)]
            |i, z, base, [mass, gaps]| {
                (*mass, *gaps) = (
                    *mass + weights[i],
                    *gaps + weights[i].mul_no_nan(self.gap(base, *z)),
                );
            },
        );
        state
    }

    #[inline(always)]
    fn merge(&self, _: &Tile, a: State<V>, b: State<V>) -> State<V> {
        let (first, second) = (a.softmax.max, b.softmax.max);
        let (rise, lower_mass) = (
            self.gap(first, second).abs(),
            first.if_lt(second, a.mass, b.mass),
        );
        let widening = half_gap(first, second).if_finite(lower_mass.mul_no_nan(rise), V::zero());
        State {
            softmax: a.softmax.merge(b.softmax, self.rate()).state,
            mass: a.mass + b.mass,
            // A side with no finite logit has gaps of 0 or +inf already.
            gaps: a.gaps + b.gaps + widening,
        }
    }

    #[inline(always)]
    fn finalize(&self, rows: &Tile, state: State<V>, _: &mut Scratch<V>) -> RowResult<V> {
        let mut row = RowResult {
            state,
            counts: V::one(),
            weight: V::zero(),
            hard: V::zero(),
            cols: [usize::MAX; MAX_LANES],
            of_loss: V::splat(self.options.grad_scale) * row_weights(rows),
            of_z_loss: V::zero(),
            picked: V::zero(),
        };
        if self.options.ids {
            // Filled apart, so that `row` can stay in registers.
            let mut cols = row.cols;
            let chosen = Chosen::<V>::look_up(rows, &self.options, &mut cols);
            row.cols = cols;
            (row.counts, row.weight, row.picked) = (chosen.counts, chosen.weight, chosen.logit);
            row.hard = V::splat(self.options.confidence) * row.weight;
        } else if self.is_log_sum_exp() {
            row.hard = V::one();
        }
        if !self.folds {
            (row.state, row.picked) = self.gather(rows);
        }
        let State {
            softmax,
            mass,
            gaps,
        } = row.state;
        if rows.has(SUMMARY) {
            let summary = [softmax.max, softmax.rest, mass, gaps, row.picked];
            for (i, &value) in summary.iter().enumerate() {
                rows.store_per_row_at(SUMMARY, i, SUMMARY_LEN, value);
            }
        }
        let root = self.z_loss_root(softmax);
        if rows.has(LOSSES) {
            self.write_row_results(rows, &row, root);
        }

        if rows.has(GRAD_OUT) {
            row.of_loss = row.of_loss * rows.per_row(GRAD_OUT);
        }
        row.of_z_loss = (V::splat(2. * self.options.z_loss) * root).mul_no_nan(row.of_loss);
        if rows.has(LOSS_FACTOR) {
            row.of_loss = row.of_loss * V::splat(rows.array(LOSS_FACTOR).entry(0));
            row.of_z_loss = row.of_z_loss * V::splat(rows.array(Z_LOSS_FACTOR).entry(0));
        }
        row
    }

    #[inline(always)]
    fn store(&self, tile: &Tile, row: &RowResult<V>, scratch: &mut Scratch<V>, whole: bool) {
        self.store_gradient(tile, row, scratch, whole);
    }
}
