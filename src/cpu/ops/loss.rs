//! Cross-entropy and log-sum-exp, with the gradient from the same read.
//!
//! A row's loss is `−hard · lp[target] − Σ soft[c] · lp[c]`, where the soft weights come from
//! smoothing or from probabilities.

use std::f64::consts::LOG2_E;
use std::ops::Range;

use crate::cpu::math::{self, Cap, in_range, power};
use crate::cpu::memory::Operands;
use crate::cpu::normaliser::Normaliser;
use crate::cpu::simd::Vector;
use crate::cpu::tile::{Buffer, Tile};
use crate::cpu::walk::{Op, Scratch};
use crate::job::kernels::loss::{
    BIAS, FACTORS, LOSSES, Options, SHARDS, SUMMARY, SUMMARY_LEN, TARGETS, Targets, UPSTREAM,
    WEIGHTS, Z_LOSSES,
};
use crate::job::kernels::total::factor;
use crate::job::kernels::{OUT, X};

pub struct Loss {
    options: Options,
    cap: Option<Cap>,
    scale: f64,
    /// What a logit is worth: the scale, unless the cap has taken it.
    unit: f64,
    /// What smoothing leaves to the targets, and what it gives each class.
    confidence: f64,
    share: f64,
    soft: bool,
    folds: bool,
}

#[derive(Clone, Copy)]
pub struct State<V> {
    normaliser: Normaliser<V>,
    /// `Σ soft` and `Σ soft · (max − z)`, whose terms have one sign and so never cancel.
    mass: V,
    gaps: V,
}

/// What the gradient needs.
pub struct Finished<V> {
    state: State<V>,
    /// 1, or 0 for an ignored row.
    counts: V,
    hard: V,
    /// The factors of the gradients of the cross-entropy and of the z-loss.
    of_loss: V,
    of_z_loss: V,
    /// The target's logit, with its bias.
    picked: V,
}

impl Loss {
    pub fn new<V: Vector>(options: Options, operands: &Operands) -> Self {
        let scale = in_range::<V>(options.scale);
        Self {
            options,
            cap: Cap::new::<V>(options.cap, options.scale),
            scale,
            unit: if options.cap.is_some() { 1. } else { scale },
            confidence: 1. - options.smoothing,
            share: options.smoothing / options.classes.max(1) as f64,
            soft: options.smoothing != 0. || options.targets == Targets::Probabilities,
            folds: !operands.has(SHARDS),
        }
    }

    #[inline(always)]
    fn rate<V: Vector>(&self) -> V {
        V::splat(self.unit * LOG2_E)
    }

    #[inline(always)]
    fn has_ids(&self) -> bool {
        self.options.targets == Targets::Ids
    }

    /// The class of a row that is not ignored. The op has refused any that is out of range.
    #[inline(always)]
    fn target(&self, tile: &Tile, row: usize) -> Option<usize> {
        let id = tile.array(TARGETS).integer(tile.at(TARGETS, row, 0));
        let [first, second] = self.options.ignored;
        (id != first && id != second).then_some(id as usize)
    }

    /// The column of a row's target, if it is among `cols`.
    #[inline(always)]
    fn target_col(&self, tile: &Tile, row: usize, cols: Range<usize>) -> Option<usize> {
        let col = self
            .target(tile, row)?
            .wrapping_sub(self.options.first_class);
        cols.contains(&col).then_some(col)
    }

    #[inline(always)]
    fn target_weight<V: Vector>(&self, rows: &Tile) -> V {
        if !rows.has(WEIGHTS) {
            return V::one();
        }
        let weight = |class| rows.array(WEIGHTS).entry(class);
        rows.by_row(|row| self.target(rows, row).map_or(0., weight))
    }

    /// The target's logit with its bias, or 0 if another shard has it.
    #[inline(always)]
    fn pick<V: Vector>(&self, rows: &Tile) -> V {
        let col = |row| self.target_col(rows, row, 0..rows.plan.run.size);
        let logit = |row, col| rows.array(X).float(rows.at(X, row, col));
        let logits: V = rows.by_row(|row| col(row).map_or(0., |col| logit(row, col)));
        if !rows.has(BIAS) {
            return logits;
        }
        logits + rows.by_row(|row| col(row).map_or(0., |col| rows.array(BIAS).entry(col)))
    }

    #[inline(always)]
    fn capped<V: Vector>(&self, logit: V) -> V {
        match self.cap {
            Some(cap) => cap.value(logit),
            None => logit,
        }
    }

    /// Leaves `z`, the soft weights if there are any, and the slopes of a cap if they are needed.
    #[inline(always)]
    fn load<V: Vector>(&self, tile: &Tile, scratch: &mut Scratch<V>) {
        tile.load(X, &mut scratch[0]);
        if self.soft || self.cap.is_some() || tile.has(BIAS) {
            V::enable(
                #[inline(always)]
                || self.load_options(tile, scratch),
            );
        }
        tile.pad(&mut scratch[0], V::neg_inf());
    }

    #[inline(always)]
    fn load_options<V: Vector>(&self, tile: &Tile, [z, weights, slopes, spare]: &mut Scratch<V>) {
        if tile.has(BIAS) {
            tile.load_table(BIAS, 0, spare);
            for (z, &bias) in z.iter_mut().zip(spare.iter()) {
                *z = *z + bias;
            }
        }
        if let Some(cap) = self.cap {
            if tile.has(OUT) {
                tile.fill(slopes, V::zero());
                for (slope, &z) in slopes.iter_mut().zip(z.iter()) {
                    *slope = cap.slope(z);
                }
            }
            for z in z.iter_mut() {
                *z = cap.value(*z);
            }
        }
        if self.soft {
            let (confidence, share) = (V::splat(self.confidence), V::splat(self.share));
            if self.has_ids() {
                tile.fill(weights, share);
            } else {
                tile.load(TARGETS, weights);
                for weight in weights.iter_mut() {
                    *weight = weight.mul_add(confidence, share);
                }
            }
            self.weigh_by_class(tile, weights, spare);
            tile.pad(weights, V::zero());
        }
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
        for shard in 0..self.options.shards {
            let first = |row| (shard * rows.plan.rows + rows.number(row)) * SUMMARY_LEN;
            let mut summary = [V::zero(); SUMMARY_LEN];
            for (i, value) in summary.iter_mut().enumerate() {
                *value = rows.by_row(|row| rows.array(SHARDS).entry(first(row) + i));
            }
            let [max, rest, mass, gaps, logit] = summary;
            let part = State {
                normaliser: Normaliser { max, rest },
                mass,
                gaps,
            };
            (state, picked) = (self.merge(rows, state, part), picked + logit);
        }
        (state, picked)
    }

    /// The log-sum-exp as the z-loss sees it, which is 0 for an empty row.
    #[inline(always)]
    fn z_loss_root<V: Vector>(&self, normaliser: Normaliser<V>) -> V {
        match self.options.z_loss == 0. {
            true => V::zero(),
            false => normaliser.if_empty(V::zero(), normaliser.log_sum_exp(V::splat(self.unit))),
        }
    }

    #[inline(always)]
    fn report<V: Vector>(&self, rows: &Tile, row: &Finished<V>, root: V) {
        let (state, unit) = (row.state, V::splat(self.unit));
        if self.options.targets == Targets::None {
            return rows.report(LOSSES, state.normaliser.log_sum_exp(unit));
        }
        let log_sum = state.normaliser.log_sum();
        let surprise = (state.normaliser.base() - self.capped(row.picked)).mul_add(unit, log_sum);
        // The last term is there even with no mass, to pass on a NaN.
        let loss = row.hard.weigh(surprise) + state.gaps * unit + state.mass * log_sum;
        let z_loss = V::splat(self.options.z_loss) * root * root;
        let (loss, z_loss) = (row.counts.weigh(loss), row.counts.weigh(z_loss));
        rows.report(Z_LOSSES, z_loss);
        rows.report(
            LOSSES,
            if rows.has(Z_LOSSES) {
                loss
            } else {
                loss + z_loss
            },
        );
    }

    /// The gradient of the target's logit, which the formula for the others would cancel away.
    #[inline(always)]
    fn gradient_at_target<V: Vector>(&self, rows: &Tile, row: &Finished<V>, inverse: V) -> V {
        let normaliser = row.state.normaliser;
        let term = power((self.capped(row.picked) - normaliser.base()) * self.rate());
        let probability = term * inverse;
        let shortfall = (term - V::one() - normaliser.rest) * inverse;
        let own = V::splat(self.share) * self.target_weight(rows);
        let of_loss = row.hard * shortfall + (row.state.mass * probability - own);
        let mut gradient = row.of_loss * of_loss + row.of_z_loss * probability;
        if let Some(cap) = self.cap {
            gradient = gradient * cap.slope(row.picked);
        }
        row.picked.if_eq(V::neg_inf(), V::zero(), gradient)
    }

    #[inline(always)]
    fn store_target_gradient<V: Vector>(
        &self,
        tile: &Tile,
        row: &Finished<V>,
        scratch: &mut Scratch<V>,
    ) {
        let ([z, gradient, _, spare], normaliser) = (scratch, row.state.normaliser);
        let (base, log_sum) = (normaliser.base(), normaliser.log_sum());
        tile.fill(gradient, row.of_loss * V::splat(self.confidence));
        self.weigh_by_class(tile, gradient, spare);
        for (gradient, &z) in gradient.iter_mut().zip(z.iter()) {
            let surprise = (base - z).mul_add(V::splat(self.unit), log_sum);
            *gradient = z.if_eq(V::neg_inf(), V::zero(), *gradient * surprise);
        }
        tile.store(gradient, V::one());
    }
}

impl<V: Vector> Op<V> for Loss {
    type State = State<V>;
    type Finished = Finished<V>;

    #[inline(always)]
    fn folds(&self) -> bool {
        self.folds
    }

    #[inline(always)]
    fn live(&self, rows: &Tile) -> Range<usize> {
        let ignored = self.has_ids() && !rows.plan.across && self.target(rows, 0).is_none();
        0..if ignored { 0 } else { rows.plan.run.size }
    }

    #[inline(always)]
    fn empty(&self) -> State<V> {
        State {
            normaliser: Normaliser::empty(),
            mass: V::zero(),
            gaps: V::zero(),
        }
    }

    #[inline(always)]
    fn fold(&self, tile: &Tile, scratch: &mut Scratch<V>) -> State<V> {
        self.load(tile, scratch);
        let [z, weights, _, gaps] = scratch;
        let mut state: State<V> = self.empty();
        state.normaliser = Normaliser::exact(tile, z, self.rate());
        if self.soft {
            tile.fill(gaps, state.normaliser.base());
            for (i, gap) in gaps.iter_mut().enumerate() {
                *gap = weights[i].weigh(*gap - z[i]);
            }
            state.mass = tile.row_sum(math::sum(weights));
            state.gaps = tile.row_sum(math::sum(gaps));
        }
        state
    }

    #[inline(always)]
    fn merge(&self, _: &Tile, a: State<V>, b: State<V>) -> State<V> {
        let (first, second) = (a.normaliser.max, b.normaliser.max);
        let (rise, lower_mass) = ((first - second).abs(), first.if_lt(second, a.mass, b.mass));
        State {
            normaliser: a.normaliser.merge(b.normaliser, self.rate()).state,
            mass: a.mass + b.mass,
            // A side with no finite logit has gaps of 0 or +inf already.
            gaps: a.gaps + b.gaps + rise.if_finite(rise * lower_mass, V::zero()),
        }
    }

    #[inline(always)]
    fn finish(&self, rows: &Tile, state: State<V>, _: &mut Scratch<V>) -> Finished<V> {
        let mut row = Finished {
            state,
            counts: V::one(),
            hard: V::zero(),
            of_loss: V::splat(self.options.grad_scale),
            of_z_loss: V::zero(),
            picked: V::zero(),
        };
        match self.options.targets {
            Targets::Ids => {
                row.counts = rows.by_row(|row| self.target(rows, row).map_or(0., |_| 1.));
                row.hard = V::splat(self.confidence) * self.target_weight(rows);
                row.picked = self.pick(rows);
            }
            Targets::None => row.hard = V::one(),
            Targets::Probabilities => {}
        }
        if !self.folds {
            (row.state, row.picked) = self.gather(rows);
        }
        let State {
            normaliser,
            mass,
            gaps,
        } = row.state;
        if rows.has(SUMMARY) {
            let summary = [normaliser.max, normaliser.rest, mass, gaps, row.picked];
            for (i, &value) in summary.iter().enumerate() {
                rows.report_at(SUMMARY, i, SUMMARY_LEN, value);
            }
        }
        let root = self.z_loss_root(normaliser);
        if rows.has(LOSSES) {
            self.report(rows, &row, root);
        }

        if rows.has(UPSTREAM) {
            row.of_loss = row.of_loss * rows.per_row(UPSTREAM);
        }
        row.of_z_loss = (V::splat(2. * self.options.z_loss) * root).weigh(row.of_loss);
        if rows.has(FACTORS) {
            row.of_loss = row.of_loss * V::splat(rows.array(FACTORS).entry(factor::LOSS));
            row.of_z_loss = row.of_z_loss * V::splat(rows.array(FACTORS).entry(factor::Z_LOSS));
        }
        row
    }

    #[inline(always)]
    fn store(&self, tile: &Tile, row: &Finished<V>, scratch: &mut Scratch<V>, whole: bool) {
        if !whole {
            self.load(tile, scratch);
        }
        if self.options.target_gradient {
            return self.store_target_gradient(tile, row, scratch);
        }
        let ([z, weights, slopes, _], normaliser) = (scratch, row.state.normaliser);
        let (base, inverse, rate) = (normaliser.base(), normaliser.inverse(), self.rate());
        let (of_loss, of_z_loss) = (row.of_loss * inverse, row.of_z_loss * inverse);
        let mass = row.hard + row.state.mass;
        let per_term = of_loss.mul_add(mass, of_z_loss);
        let (soft, capped) = (self.soft, self.cap.is_some());

        if !soft && !capped && tile.all_finite(per_term) {
            let per_term = per_term * row.counts;
            for z in z.iter_mut() {
                *z = power((*z - base) * rate) * per_term;
            }
        } else {
            for (i, z) in z.iter_mut().enumerate() {
                let term = power((*z - base) * rate);
                let weight = if soft { weights[i] } else { V::zero() };
                // In this order a confident row, whose weight and probability nearly agree, keeps
                // its digits.
                let excess = (mass * term - weight) - weight * normaliser.rest;
                let gradient = of_loss.mul_add(excess, of_z_loss * term);
                let gradient = if capped {
                    gradient * slopes[i]
                } else {
                    gradient
                };
                *z = z.if_eq(V::neg_inf(), V::zero(), row.counts.weigh(gradient));
            }
        }
        if self.has_ids() {
            let at_target = self.gradient_at_target(tile, row, inverse);
            for row in 0..tile.rows() {
                if let Some(col) = self.target_col(tile, row, tile.first..tile.first + tile.cols) {
                    let (vector, lane) = tile.place::<V>(row, col);
                    z[vector].set(lane, at_target.get(row));
                }
            }
        }
        tile.store(z, V::splat(self.scale));
    }
}
