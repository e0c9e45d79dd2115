//! Group and batch norm with the channels last, or of small feature maps.

use super::element::{Statistics, gradient_of, normalize};
use crate::cpu::columns::{Matrices, Moments, Panel};
use crate::cpu::memory::Operands;
use crate::cpu::simd::Vector;
use crate::cpu::welford::QUARTER;
use crate::job::{OUT, Rows, X};
use crate::kernels::norm::{
    BIAS, GRAD_BIAS, GRAD_OUT, GRAD_WEIGHT, MEAN, Options, PARAMETER, RESIDUAL, VARIANCE, WEIGHT,
};

/// Some of the terms of a bias's gradient and of its weight's, with the index of those.
type ParameterSums = (usize, [f64; 2]);

/// It computes the output or, with `GRAD_OUT`, all gradients. It returns false for any other layout.
pub fn run<V: Vector>(options: &Options, rows: &Rows, operands: &Operands) -> bool {
    let is_plain = !options.rms && operands.has(OUT) && !operands.has(RESIDUAL);
    let has_one_set = |it: &Matrices| {
        [WEIGHT, BIAS, PARAMETER]
            .iter()
            .all(|&slot| it.lines.strides[slot] == 0)
    };
    let matrices = Matrices::of::<V>(rows, operands, &[X, OUT, GRAD_OUT]);
    let Some(matrices) = matrices.filter(|it| is_plain && has_one_set(it)) else {
        return false;
    };
    let norm = Norm {
        options,
        operands,
        group_cols: matrices.group.size,
    };
    if !operands.has(GRAD_OUT) {
        matrices.each_panel::<V, _>(|panel| norm.forward::<V>(panel));
        return true;
    }
    let partials = matrices.each_panel::<V, _>(|panel| norm.backward::<V>(panel));
    for (slot, nth) in [(GRAD_BIAS, 0), (GRAD_WEIGHT, 1)] {
        let Some(array) = operands.get(slot) else {
            continue;
        };
        let mut totals = vec![0.; array.len];
        for (at, sums) in partials.iter().flatten() {
            totals[*at] += sums[nth];
        }
        for (at, total) in totals.into_iter().enumerate() {
            array.set_float(at, total);
        }
    }
    true
}

struct Norm<'a> {
    options: &'a Options,
    operands: &'a Operands<'a>,
    group_cols: usize,
}

impl Norm<'_> {
    fn forward<V: Vector>(&self, panel: &Panel) {
        let (statistics, options) = (self.statistics::<V>(panel), *self.options);
        panel.map(
            [X],
            &panel.table::<V, 5>(|group, nth| self.column(panel, &statistics, group, nth)),
            #[inline(always)]
            move |[high, scale, shift, weight, bias], [x]| {
                options.activate(normalize(x, [high, scale, shift]).mul_add(weight, bias))
            },
        );
    }

    fn backward<V: Vector>(&self, panel: &Panel) -> Vec<ParameterSums> {
        let (statistics, options) = (self.statistics::<V>(panel), *self.options);
        let sums = panel.sums(
            [X, GRAD_OUT],
            &panel.table::<V, 5>(|group, nth| self.column(panel, &statistics, group, nth)),
            #[inline(always)]
            move |column, inputs| {
                let [normalized, g] = before_activation(&options, column, inputs);
                [g, g * normalized]
            },
        );

        let (mut terms, mut of_parameters) = (vec![], Vec::<ParameterSums>::new());
        for (group, columns) in sums.chunks(self.group_cols).enumerate() {
            let (mut of_g, mut dot) = (0., 0.);
            for (nth, &sums) in columns.iter().enumerate() {
                let weight = self.weight(panel, group, nth);
                (of_g, dot) = (of_g + weight * sums[0], dot + weight * sums[1]);
                let at = panel.at(PARAMETER, group, nth);
                match of_parameters.last_mut() {
                    Some((last, own)) if *last == at => *own = [own[0] + sums[0], own[1] + sums[1]],
                    _ => of_parameters.push((at, sums)),
                }
            }
            let inverse = statistics[group][1] * QUARTER;
            let factor = -inverse / options.count as f64;
            terms.push(match self.operands.has(MEAN) {
                true => [inverse, 0., 0.],
                false => [inverse, dot * factor, of_g * factor],
            });
        }
        let table = panel.table::<V, 8>(|group, nth| {
            let ([a, b, c, d, e], [f, g, h]) =
                (self.column(panel, &statistics, group, nth), terms[group]);
            [a, b, c, d, e, f, g, h]
        });
        panel.map(
            [X, GRAD_OUT],
            &table,
            #[inline(always)]
            move |[column @ .., inverse, slope, offset], inputs| {
                let ([normalized, g], [.., weight, _]) =
                    (before_activation(&options, column, inputs), column);
                gradient_of(normalized, g * weight, [inverse, slope, offset])
            },
        );
        of_parameters
    }

    /// Those of each group.
    fn statistics<V: Vector>(&self, panel: &Panel) -> Vec<Statistics<f64>> {
        let of = |mean: f64, variance: f64| {
            let high = f64::from((mean * QUARTER) as f32);
            let scale = 1. / QUARTER / (variance + self.options.eps).sqrt();
            [high, scale, (high - mean * QUARTER) * scale]
        };
        if self.operands.has(MEAN) {
            let fixed = |slot, group| self.operands[slot].float(panel.at(slot, group, 0));
            let groups = 0..panel.groups;
            return groups
                .map(|it| of(fixed(MEAN, it), fixed(VARIANCE, it)))
                .collect();
        }
        let count = self.options.count as f64;
        let own = |Moments { mean, squares }| of(mean, squares / count);
        panel.moments::<V>().into_iter().map(own).collect()
    }

    /// A column's statistics, weight and bias.
    #[inline(always)]
    fn column(
        &self,
        panel: &Panel,
        statistics: &[Statistics<f64>],
        group: usize,
        nth: usize,
    ) -> [f64; 5] {
        let ([high, scale, shift], biases) = (statistics[group], self.operands.get(BIAS));
        let bias = biases.map_or(0., |it| it.float(panel.at(BIAS, group, nth)));
        [high, scale, shift, self.weight(panel, group, nth), bias]
    }

    #[inline(always)]
    fn weight(&self, panel: &Panel, group: usize, nth: usize) -> f64 {
        match self.operands.get(WEIGHT) {
            Some(weights) => {
                weights.float(panel.at(WEIGHT, group, nth)) + self.options.weight_offset
            }
            None => 1.,
        }
    }
}

/// `x̂`, and the gradient of the activation's input.
#[inline(always)]
fn before_activation<V: Vector>(
    options: &Options,
    [high, scale, shift, weight, bias]: [V; 5],
    [x, g]: [V; 2],
) -> [V; 2] {
    let normalized = normalize(x, [high, scale, shift]);
    [
        normalized,
        options.activation_gradient(g, normalized.mul_add(weight, bias)),
    ]
}
