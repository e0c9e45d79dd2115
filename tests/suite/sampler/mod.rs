//! `Sampler`: known answers and awkward rows.

mod generation;
mod independence;

use anyhow::{Context, Result, ensure};
use candle_core::DType::{BF16, F16, F32, F64, U32};
use candle_core::{DType, Tensor};
use candle_fused::Sampler;

use crate::harness::{Array, Backend, Case, Draw, Failures, INF, Input, NAN, Stage};
use crate::ops::{PerRow, SamplerCase};

on_every_backend!(
    known_distributions,
    the_ends_of_the_uniforms,
    a_grid_of_uniforms_gives_the_probabilities,
    a_dropped_token_is_never_drawn,
    a_long_nucleus,
    awkward_rows,
    extreme_options_and_logits,
    more_classes_than_a_cluster_holds,
    a_long_history,
);

const SPOILT: f64 = u32::MAX as f64;

fn row(b: &Backend, values: &[f64], dtype: DType) -> Result<Tensor> {
    b.tensor(&[values.len()], values, dtype)
}

/// The tokens of one row of logits at each of these uniforms.
fn tokens_at(
    b: &Backend,
    op: &Sampler,
    logits: &Tensor,
    uniforms: &[f64],
) -> candle_core::Result<Tensor> {
    let uniforms = row(b, uniforms, F32).map_err(candle_core::Error::msg)?;
    logits
        .broadcast_left(uniforms.dims())?
        .apply_op2(&uniforms, op.clone())
}

fn known_distributions(b: &Backend) -> Result<()> {
    let (op, third) = (Sampler::new, 1. / 3.);
    let penalized = op().generated(&row(b, &[0., 0., 0., 1.], U32)?);
    let cases: [(Sampler, &[f64], DType, &[f64]); 10] = [
        (
            op(),
            &[20., 19.875, 17.],
            BF16,
            &[0.517522, 0.456712, 0.025766],
        ),
        (
            op().top_k(2).top_p(0.55),
            &[0.4, 0.3, 0.2, 0.1].map(f64::ln),
            F32,
            &[1., 0., 0., 0.],
        ),
        (
            op().temperature(2.).min_p(0.3),
            &[-1., -2., -3., -5.],
            F32,
            &[0.506480, 0.307196, 0.186324, 0.],
        ),
        (
            penalized.clone().repetition_penalty(1.5),
            &[2., -1., 0.5],
            F32,
            &[0.669606, 0.039384, 0.291010],
        ),
        (
            penalized.frequency_penalty(0.5).presence_penalty(1.),
            &[2.5, 1.5, 0.],
            F16,
            &[third; 3],
        ),
        (
            op().top_k(1),
            &[1., 1., 1., 0.],
            F32,
            &[third, third, third, 0.],
        ),
        (op().top_k(1), &[-1., -0., 0.], F16, &[0., 0.5, 0.5]),
        (
            op().temperature(0.),
            &[0., 1., 1., 1.],
            F32,
            &[0., 1., 0., 0.],
        ),
        (
            op().allowed(&row(b, &[6.], U32)?),
            &[NAN, 1., 1., INF],
            F32,
            &[0., 0.5, 0.5, 0.],
        ),
        (
            op().logit_bias(
                &row(b, &[0., 2., SPOILT], U32)?,
                &row(b, &[-INF, 2., 9.], F32)?,
            ),
            &[INF, 2., 0.],
            F32,
            &[0., 0.5, 0.5],
        ),
    ];
    for (op, logits, dtype, answer) in cases {
        let logits = row(b, logits, dtype)?;
        b.known(answer, &|| op.probabilities(&logits))
            .with_context(|| logits.to_string())?;
    }
    let (logits, uniform) = (row(b, &[1., 3., 2.], F32)?, b.full(&[], 0.9, F32)?);
    b.known(&[-1.407606], &|| {
        Ok(op().compute(&logits, &uniform)?.logprobs)
    })
}

fn the_ends_of_the_uniforms(b: &Backend) -> Result<()> {
    let logits = row(b, &[-INF, 0., 0., -INF, 0., 0., -INF], F32)?;
    let uniforms = [0., 0.2499, 0.25, 0.5, 0.75, 1.];
    b.known_exactly(&[1., 1., 2., 4., 5., 5.], &|| {
        tokens_at(b, &Sampler::new(), &logits, &uniforms)
    })?;
    // However small a probability is, it counts. One that underflows does not.
    let logits = row(b, &[-900., -60., 0., -60., -900.], F32)?;
    b.known_exactly(&[1., 2., 3.], &|| {
        tokens_at(b, &Sampler::new(), &logits, &[0., 0.5, 1.])
    })
}

fn a_grid_of_uniforms_gives_the_probabilities(b: &Backend) -> Result<()> {
    let (classes, points) = (b.size(5_000, 300), b.size(4_000, 200));
    let logits = Draw::new(b, 0)
        .normal(&[classes], 3.0)
        .to_tensor(BF16, &b.device)?;
    let op = Sampler::new().temperature(0.7).top_p(0.95);
    let uniforms: Vec<_> = (0..points)
        .map(|i| (i as f64 + 0.5) / points as f64)
        .collect();
    let mut shares = vec![0.0; classes];
    for token in Array::read(&tokens_at(b, &op, &logits, &uniforms)?)?.values {
        shares[token as usize] += 1.0 / points as f64;
    }
    let probabilities = Array::read(&op.probabilities(&logits)?)?.values;
    for (id, (share, p)) in shares.iter().zip(probabilities).enumerate() {
        ensure!(
            (share - p).abs() <= 1.001 / points as f64,
            "token {id} has {share} of the grid, and probability {p}"
        );
    }
    Ok(())
}

/// The reference allows any token within its bound of the uniform, so it cannot see this.
fn a_dropped_token_is_never_drawn(b: &Backend) -> Result<()> {
    b.property(200, &|draw| {
        let case = SamplerCase::random(draw);
        let (call, classes) = (
            case.prepare(&mut Stage::new(&b.device))?,
            *case.logits.dims().last().unwrap_or(&0),
        );
        let outcome = b.each_strategy(&|_| {
            let results: Vec<_> = call()?.iter().map(Array::read).collect::<Result<_>>()?;
            ensure!(
                results[1].values == results[2].values,
                "compute and apply_op2 differ"
            );
            for (r, &token) in results[1]
                .values
                .iter()
                .enumerate()
                .filter(|it| *it.1 != SPOILT)
            {
                let (p, log) = (
                    results[0].values[r * classes + token as usize],
                    results[3].values[r],
                );
                ensure!(
                    p > 0.0 || log < -80.0,
                    "row {r} drew the dropped token {token}"
                );
                ensure!(
                    (p - log.exp()).abs() <= 2e-5 * p + 1e-9,
                    "row {r} has probability {p}, but its log is {log}"
                );
            }
            Ok(())
        });
        outcome.with_context(|| case.describe())
    })
}

fn a_long_nucleus(b: &Backend) -> Result<()> {
    let classes = b.size(150_000, 6_000);
    let logits = Array::from_fn(&[classes], |i| (i * 7919 % classes) as f64 * 1e-9)
        .to_tensor(F32, &b.device)?;
    b.each_strategy(&|_| {
        let probabilities = Array::read(&Sampler::new().top_p(0.95).probabilities(&logits)?)?;
        let kept = probabilities.values.iter().filter(|&&p| p > 0.0).count();
        ensure!(kept.abs_diff(classes / 20 * 19) <= 3, "{kept} tokens stay");
        Ok(())
    })
}

/// Rows on which a radix select or a bisection meets its worst case.
fn awkward_rows(b: &Backend) -> Result<()> {
    let (draw, mut failures) = (&mut Draw::new(b, 0), Failures::default());
    for (classes, dtype) in [
        (b.size(151_936, 5_000), BF16),
        (b.size(50_257, 2_501), F16),
        (b.size(32_000, 700), F32),
    ] {
        let noise = draw.normal(&[classes], 3.0).values;
        let along = |i: usize| i as f64 / classes as f64;
        let rows: [&dyn Fn(usize) -> f64; 10] = [
            &|i| noise[i],
            &|i| 20.0 * along(i),
            &|i| -20.0 * along(i),
            &|_| 0.1,
            &|i| noise[i] / 1000.0,
            &|i| noise[i].signum(),
            &|i| noise[i] + 40.0 * f64::from(i + 1 == classes),
            &|i| if i % 997 == 3 { noise[i] } else { -INF },
            &|i| if i % 3 == 0 { noise[i] } else { -60_000.0 },
            &|i| noise[i].signum() * (-100.0 * along(i)).exp2(),
        ];
        let logits = Array::from_fn(&[rows.len(), classes], |i| rows[i / classes](i % classes));
        let case = SamplerCase::new(draw, Input::new(logits, dtype));
        for (k, p) in [(0, 0.9), (50, 0.9), (classes / 2, 1.0)] {
            let [top_k, top_p] = [k as f64, p].map(|value| Some(PerRow::All(value)));
            failures.note(b.check(&SamplerCase {
                top_k,
                top_p,
                ..case.clone()
            }));
        }
    }
    failures.finish()
}

fn extreme_options_and_logits(b: &Backend) -> Result<()> {
    let (op, most) = (Sampler::new, f64::from(f32::MAX));
    let (logits, huge) = (
        row(b, &[1., 2., 2., -INF], F32)?,
        row(b, &[most, -most], F32)?,
    );
    for sharp in [
        op().temperature(1e-30),
        op().temperature(1e-300),
        op().top_p(1e-300),
        op().min_p(1.),
    ] {
        b.known(&[0., 0.5, 0.5, 0.], &|| sharp.probabilities(&logits))?;
    }
    for flat in [
        op().temperature(1e30),
        op().temperature(1e300).top_k(usize::MAX).top_p(0.99),
    ] {
        b.known(&[1. / 3., 1. / 3., 1. / 3., 0.], &|| {
            flat.probabilities(&logits)
        })?;
    }
    b.known(&[1., 0.], &|| op().top_p(0.5).probabilities(&huge))?;
    b.known(&[0.982014, 0.017986], &|| {
        op().temperature(most / 2.).probabilities(&huge)
    })?;
    // One unit in the last place apart, on either side of the threshold.
    let far = row(b, &[8388609., 8388608., 8388607.], F32)?;
    b.known(&[0.731059, 0.268941, 0.], &|| {
        op().min_p(0.14).probabilities(&far)
    })?;
    if b.floats().contains(&F64) {
        let close = row(b, &[1e300, 1e300 * (1. + 1e-15), -1e300], F64)?;
        b.known(&[0., 1., 0.], &|| {
            op().temperature(1e300).top_k(1).probabilities(&close)
        })?;
    }
    Ok(())
}

/// The best token has half of the probability, and the others are each too small for a coarse sum.
fn more_classes_than_a_cluster_holds(b: &Backend) -> Result<()> {
    let classes = b.size(1 << 25, 1 << 12) + 3;
    let others = -((classes - 1) as f64).ln() as f32;
    let mut logits = vec![others; classes];
    logits[0] = 0.0;
    let (logits, uniform) = (Tensor::new(logits, &b.device)?, b.full(&[], 0.75, F32)?);
    let token = Array::read(&logits.apply_op2(&uniform, Sampler::new().top_p(0.9))?)?.values[0];
    let rest = (classes - 1) as f64 * f64::from(others).exp();
    let cumulative = (1.0 + rest * token / (classes - 1) as f64) / (1.0 + rest);
    ensure!(
        (cumulative - 0.75).abs() < 1e-5 + 1.0 / classes as f64,
        "token {token} lies at {cumulative}"
    );

    let draw = &mut Draw::new(b, 0);
    b.planned().check(&SamplerCase::with_every_option(
        draw,
        2,
        b.size(1_100_001, 2_001),
        BF16,
    ))
}

/// On a GPU, counts and places in lists this long do not fit one word together.
fn a_long_history(b: &Backend) -> Result<()> {
    let (draw, len) = (&mut Draw::new(b, 0), b.size(70_000, 900));
    b.check(&SamplerCase {
        generated: Some(Input::new(draw.whole(&[2, len], 2), U32)),
        bias_ids: Some(Input::new(draw.whole(&[len], 500), U32)),
        bias_values: Some(draw.normal_input(&[len], 1.0, F16)),
        frequency: Some(PerRow::All(-4.0 / len as f64)),
        ..SamplerCase::with_every_option(draw, 2, 500, F32)
    })
}
