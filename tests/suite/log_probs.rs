//! `LogProbs` on the rows that a server meets.

use anyhow::{Result, ensure};
use candle_core::DType::{BF16, F16, F32, I64, U32};
use candle_core::{Error, Tensor, Var};
use candle_fused::LogProbs;

use crate::harness::{Array, Backend, Draw, Failures, INF, Input, NAN, View, refused};
use crate::ops::LogProbsCase;

on_every_backend!(
    a_small_row,
    only_what_was_asked_for,
    the_last_temperature_counts,
    ranks_compare_the_logits_as_given,
    every_token_banned,
    nan_and_signed_zeros_in_the_top_k,
    awkward_rows,
    every_k,
    many_tokens_a_row,
    the_last_position_of_a_batch,
    token_ids_out_of_range,
    bad_temperatures,
);

pub fn given(field: Option<Tensor>) -> candle_core::Result<Tensor> {
    field.ok_or_else(|| Error::msg("a field that was asked for is missing"))
}

fn a_small_row(b: &Backend) -> Result<()> {
    let (logits, ids) = (
        b.tensor(&[1, 3], &[2., 6., 4.], F16)?,
        b.tensor(&[1], &[2.], I64)?,
    );
    let out = || {
        LogProbs::new()
            .temperature(2.)
            .tokens(&ids)
            .top_k(2)
            .compute(&logits)
    };
    b.known(&[3.407606], &|| Ok(out()?.log_sum_exp))?;
    b.known(&[0.832396], &|| Ok(out()?.entropy))?;
    b.known(&[-1.407606], &|| given(out()?.token_logprobs))?;
    b.known_exactly(&[2.], &|| given(out()?.token_ranks))?;
    b.known(&[-0.407606, -1.407606], &|| given(out()?.top_logprobs))?;
    b.known_exactly(&[1., 2.], &|| given(out()?.top_ids))
}

fn only_what_was_asked_for(b: &Backend) -> Result<()> {
    let out = LogProbs::new().compute(Var::from_tensor(&b.full(&[2, 3], 0., F32)?)?.as_tensor())?;
    let optional = [
        out.token_logprobs,
        out.token_ranks,
        out.top_logprobs,
        out.top_ids,
    ];
    ensure!(optional.iter().all(Option::is_none), "got {optional:?}");
    ensure!(
        !out.entropy.track_op() && !out.log_sum_exp.track_op(),
        "it made a graph"
    );
    Ok(())
}

fn the_last_temperature_counts(b: &Backend) -> Result<()> {
    let (logits, each) = (b.full(&[2, 1], 6., F32)?, b.tensor(&[2], &[0., 3.], BF16)?);
    let score = |op: LogProbs| Ok(op.compute(&logits)?.log_sum_exp);
    b.known(&[6., 6.], &|| score(LogProbs::new().temperature(0.)))?;
    b.known(&[6., 2.], &|| {
        score(LogProbs::new().temperature(-1.).temperatures(&each))
    })?;
    b.known(&[3., 3.], &|| {
        score(LogProbs::new().temperatures(&each).temperature(2.))
    })
}

/// A cap makes these logits equal.
fn ranks_compare_the_logits_as_given(b: &Backend) -> Result<()> {
    let (logits, ids) = (
        b.tensor(&[1, 3], &[100., 300., 200.], F32)?,
        b.tensor(&[1, 3], &[0., 1., 2.], U32)?,
    );
    let out = || {
        LogProbs::new()
            .softcap(1.)
            .tokens(&ids)
            .top_k(3)
            .compute(&logits)
    };
    b.known_exactly(&[3., 1., 2.], &|| given(out()?.token_ranks))?;
    b.known_exactly(&[1., 2., 0.], &|| given(out()?.top_ids))?;
    b.known(&[-3f64.ln(); 3], &|| given(out()?.top_logprobs))
}

fn every_token_banned(b: &Backend) -> Result<()> {
    let (logits, id) = (b.full(&[1, 700], -INF, F32)?, b.full(&[1], 5., U32)?);
    let out = || LogProbs::new().tokens(&id).top_k(3).compute(&logits);
    b.known(&[-INF], &|| Ok(out()?.log_sum_exp))?;
    b.known(&[0.], &|| Ok(out()?.entropy))?;
    b.known(&[-INF], &|| given(out()?.token_logprobs))?;
    b.known_exactly(&[1.], &|| given(out()?.token_ranks))?;
    b.known(&[-INF; 3], &|| given(out()?.top_logprobs))?;
    b.known_exactly(&[0., 1., 2.], &|| given(out()?.top_ids))
}

fn nan_and_signed_zeros_in_the_top_k(b: &Backend) -> Result<()> {
    for &dtype in b.floats() {
        let logits = b.tensor(&[1, 7], &[-INF, NAN, -0., 0., -0., -INF, -1.], dtype)?;
        let top_ids = || given(LogProbs::new().top_k(7).compute(&logits)?.top_ids);
        b.known_exactly(&[2., 3., 4., 6., 0., 1., 5.], &top_ids)?;
    }
    Ok(())
}

/// Rows on which a selection by threshold or by heap meets its worst case.
fn awkward_rows(b: &Backend) -> Result<()> {
    let (draw, mut failures) = (&mut Draw::new(b, 0), Failures::default());
    for (classes, k, dtype) in [
        (61, 8, F16),
        (256, 256, BF16),
        (250, 40, F32),
        (1000, 128, F32),
        (b.size(300_000, 2_100), 1024, F32),
        (b.size(50_257, 5_003), 128, F16),
        (b.size(151_936, 9_000), 20, BF16),
    ] {
        let noise = draw.normal(&[classes], 2.0).values;
        let along = |i: usize| i as f64 / classes as f64;
        let banned_but = |kept: bool, i: usize| if kept { noise[i] } else { -INF };
        let rows: [&dyn Fn(usize) -> f64; 9] = [
            &|i| 20.0 * along(i),
            &|i| -20.0 * along(i),
            &|_| 1.5,
            &|i| noise[i].signum(),
            &|i| f64::from(i + 7 >= classes),
            &|i| banned_but(i % (classes / 6) == 3, i),
            &|i| banned_but(i + 200 >= classes, i),
            // All the large ones fall to one lane, or to one chunk.
            &|i| noise[i] + 12.0 * f64::from(i % 256 == 9),
            &|i| noise[i] + 12.0 * f64::from(i.abs_diff(classes / 2) < 70),
        ];
        let logits = Array::from_fn(&[rows.len(), classes], |i| rows[i / classes](i % classes));
        failures.note(b.check(&LogProbsCase::new(draw, Input::new(logits, dtype), k)));
    }
    failures.finish()
}

fn every_k(b: &Backend) -> Result<()> {
    let (draw, mut failures) = (&mut Draw::new(b, 0), Failures::default());
    for k in (0..=128)
        .step_by(b.size(1, 16))
        .chain([129, 511, 512, 513, 1023, 1024])
    {
        let classes = draw.one_of(&[k.max(1), k + 1, 3001]);
        let logits = draw.normal_input(&[2, classes], 2.0, BF16);
        failures.note(b.check(&LogProbsCase::new(draw, logits, k)));
    }
    failures.finish()
}

fn many_tokens_a_row(b: &Backend) -> Result<()> {
    let draw = &mut Draw::new(b, 0);
    for (classes, tokens) in [
        (5, b.size(1500, 70)),
        (b.size(20_000, 700), b.size(300, 33)),
    ] {
        let ids = Input::new(draw.whole(&[3, tokens], classes - 1), I64)
            .viewed(View::default().depth(0, 1));
        b.check(&LogProbsCase {
            tokens: Some(ids),
            ..LogProbsCase::with_every_option(draw, 3, classes, BF16)
        })?;
    }
    Ok(())
}

/// As `logits.i((.., last, ..))` lays them out, for a few rows and for a batch.
fn the_last_position_of_a_batch(b: &Backend) -> Result<()> {
    let draw = &mut Draw::new(b, 0);
    for (rows, classes) in [
        (2, b.size(50_257, 2_003)),
        (b.size(300, 20), b.size(5_003, 301)),
    ] {
        let mut case = LogProbsCase::with_every_option(draw, rows, classes, F16);
        case.logits = case.logits.viewed(View::offset(classes).padded(1, classes));
        b.check(&case)?;
    }
    Ok(())
}

fn token_ids_out_of_range(b: &Backend) -> Result<()> {
    let logits = b.tensor(&[2, 2], &[0., 1., 0., 1.], F32)?;
    for (id, dtype) in [
        (-1i64, I64),
        (-100, I64),
        (2, U32),
        (u32::MAX.into(), U32),
        (1 << 40, I64),
    ] {
        let op = LogProbs::new().tokens(&b.tensor(&[2, 2], &[0., 1., 1., id as f64], dtype)?);
        if b.is_gpu() {
            b.known(&[-1.313262, -0.313262, -0.313262, NAN], &|| {
                given(op.compute(&logits)?.token_logprobs)
            })?;
            b.known_exactly(&[2., 1., 1., 0.], &|| {
                given(op.compute(&logits)?.token_ranks)
            })?;
        } else {
            refused(
                op.compute(&logits),
                &["log_probs: ", &format!("id {id} in row 1"), "2 classes"],
            );
        }
    }
    Ok(())
}

fn bad_temperatures(b: &Backend) -> Result<()> {
    let mut case = LogProbsCase::with_every_option(&mut Draw::new(b, 0), 3, 50, F32);
    let logits = case.logits.array.to_tensor(F32, &b.device)?;
    for bad in [-0.5, NAN] {
        let got = format!("got {bad}");
        refused(
            LogProbs::new().temperature(bad).compute(&logits),
            &["log_probs: temperature", &got],
        );
        let each = [1., bad, 0.];
        if b.is_gpu() {
            case.temperatures = Some(Input::of(&[3], &each, F32));
            b.check(&case)?;
        } else {
            let op = LogProbs::new().temperatures(&b.tensor(&[3], &each, F32)?);
            refused(
                op.compute(&logits),
                &["log_probs: temperature", &got, "row 1"],
            );
        }
    }
    Ok(())
}
