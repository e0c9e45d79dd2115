//! A row's results depend on that row alone.

use anyhow::{Result, ensure};
use candle_core::DType::{BF16, F32, U32};
use candle_fused::Sampler;

use crate::harness::{Array, Backend, Case, Draw, INF, Input, NAN, Stage, View, bits};
use crate::ops::{PerRow, SamplerCase};

use super::{SPOILT, row};

on_every_backend!(
    one_bad_request_spoils_only_its_row,
    a_row_gives_the_same_bits_anywhere,
    options_that_are_off_change_no_bit
);

fn one_bad_request_spoils_only_its_row(b: &Backend) -> Result<()> {
    let (good, uniforms) = (
        b.tensor(&[3, 2], &[0., 9., 0., 9., 9., 0.], F32)?,
        b.full(&[3], 0.5, F32)?,
    );
    let middle = |others: f64, bad: f64| row(b, &[others, bad, others], F32);
    let logits = |bad: [f64; 2]| b.tensor(&[3, 2], &[0., 9., bad[0], bad[1], 9., 0.], F32);
    let op = Sampler::new;
    let mut cases = vec![];
    for bad in [[NAN, 9.], [0., INF], [-INF, -INF]] {
        cases.extend(
            [op(), op().temperature(0.)].map(|op| anyhow::Ok((op, logits(bad)?, uniforms.clone()))),
        );
    }
    cases.extend([-1e-9, 1.001, NAN].map(|bad| Ok((op(), good.clone(), middle(0.5, bad)?))));
    let ops = [
        op().allowed(&b.tensor(&[3, 1], &[3., 4., 3.], U32)?),
        op().repetition_penalty(&middle(1.1, 0.)?),
        op().frequency_penalty(&middle(0., INF)?),
        op().presence_penalty(&middle(0., NAN)?),
        op().temperature(&middle(0., -1.)?),
        op().top_p(&middle(0.9, 0.)?),
        op().top_p(&middle(1., 1.01)?).temperature(0.),
        op().min_p(&middle(0., -0.1)?),
    ];
    cases.extend(ops.map(|op| Ok((op, good.clone(), uniforms.clone()))));
    for case in cases {
        let (op, logits, uniforms) = case?;
        b.known_exactly(&[1., SPOILT, 0.], &|| {
            Ok(op.compute(&logits, &uniforms)?.tokens)
        })?;
        b.known_within(0., 2e-4, &[-1e-4, NAN, -1e-4], &|| {
            Ok(op.compute(&logits, &uniforms)?.logprobs)
        })?;
    }
    b.known_exactly(&[SPOILT; 3], &|| {
        b.full(&[3, 0], 0., F32)
            .map_err(candle_core::Error::msg)?
            .apply_op2(&uniforms, op())
    })
}

/// Some rows of a case, with logits that lie elsewhere in memory.
fn part_of(case: &SamplerCase, first: usize, len: usize, view: View) -> SamplerCase {
    let rows = |input: &Input| Input::new(input.array.narrow(0, first, len), input.dtype);
    let list = |list: &Option<Input>| list.as_ref().map(rows);
    let option = |option: &Option<PerRow>| match option {
        // Alone, a row has plain numbers.
        Some(PerRow::Each(values)) if len == 1 => Some(PerRow::All(values.array.values[first])),
        Some(PerRow::Each(values)) => Some(PerRow::Each(rows(values))),
        other => other.clone(),
    };
    SamplerCase {
        logits: rows(&case.logits).viewed(view),
        uniforms: rows(&case.uniforms),
        allowed: list(&case.allowed),
        bias_ids: list(&case.bias_ids),
        bias_values: list(&case.bias_values),
        prompt: list(&case.prompt),
        generated: list(&case.generated),
        repetition: option(&case.repetition),
        frequency: option(&case.frequency),
        presence: option(&case.presence),
        temperature: option(&case.temperature),
        top_k: option(&case.top_k),
        top_p: option(&case.top_p),
        min_p: option(&case.min_p),
    }
}

fn a_row_gives_the_same_bits_anywhere(b: &Backend) -> Result<()> {
    for (rows, classes, dtype) in [
        (b.size(300, 8), b.size(9_001, 301), F32),
        (b.size(40, 6), b.size(151_936, 2_600), BF16),
    ] {
        let case = SamplerCase::with_every_option(&mut Draw::new(b, 0), rows, classes, dtype);
        let batch = case.prepare(&mut Stage::new(&b.device))?()?;
        let views = [
            View::default(),
            View::offset(1),
            View::offset(2).depth(0, 1),
            View::default().padded(1, 3),
        ];
        for (first, len, view) in
            [0, 1, 2, 3].map(|nth| (nth + 1, [1, 1, 2, rows - 4][nth], views[nth].clone()))
        {
            let wanted: Vec<_> = batch
                .iter()
                .map(|all| all.narrow(0, first, len))
                .collect::<Result<_, _>>()?;
            let (call, wanted) = (
                part_of(&case, first, len, view).prepare(&mut Stage::new(&b.device))?,
                bits(&wanted)?,
            );
            b.each_strategy(&|_| {
                ensure!(
                    bits(&call()?)? == wanted,
                    "{len} rows from row {first} of {classes} classes differ"
                );
                Ok(())
            })?;
        }
    }
    Ok(())
}

/// As when other rows of the batch need them.
fn options_that_are_off_change_no_bit(b: &Backend) -> Result<()> {
    let (draw, rows, classes) = (&mut Draw::new(b, 0), 8, b.size(50_257, 1_001));
    let logits = draw.normal_input(&[rows, classes], 3.0, BF16);
    for (temperature, top_k) in [(0.0, 0.0), (0.7, 0.0), (1.3, 50.0)] {
        let [temperature, top_k, top_p] =
            [temperature, top_k, 0.9].map(|value| Some(PerRow::All(value)));
        let plain = SamplerCase {
            temperature,
            top_k,
            top_p,
            ..SamplerCase::new(draw, logits.clone())
        };
        let each = |value| Some(PerRow::Each(Input::new(Array::full(&[rows], value), F32)));
        let padded = SamplerCase {
            allowed: Some(Input::new(
                Array::full(&[classes.div_ceil(32)], SPOILT),
                U32,
            )),
            generated: Some(Input::new(draw.whole(&[rows, 200], classes), U32)),
            repetition: each(1.0),
            presence: each(0.0),
            min_p: each(0.0),
            ..plain.clone()
        };
        let results = |case: &SamplerCase| bits(&case.prepare(&mut Stage::new(&b.device))?()?);
        ensure!(
            results(&plain)? == results(&padded)?,
            "{}",
            plain.describe()
        );
    }
    Ok(())
}
