//! `LogitsProcessor`.

use anyhow::{Result, ensure};
use candle_core::DType::{BF16, F32};
use candle_fused::generation::{LogitsProcessor, Sampling};

use crate::harness::{Backend, NAN, refused};

use super::row;

on_every_backend!(
    a_processor_draws_anew_and_repeats_with_its_seed,
    a_processor_follows_each_kind_of_sampling
);

fn a_processor_draws_anew_and_repeats_with_its_seed(b: &Backend) -> Result<()> {
    let (logits, steps) = (b.full(&[4], 0., BF16)?, b.size(10_000, 400));
    let run = |seed| {
        let mut processor = LogitsProcessor::new(seed, Some(1.), Some(0.9));
        (0..steps)
            .map(|_| processor.sample(&logits))
            .collect::<Result<Vec<_>, _>>()
    };
    let tokens = run(7)?;
    for id in 0..4 {
        let count = tokens.iter().filter(|&&token| token == id).count();
        // Over four standard deviations.
        ensure!(
            count.abs_diff(steps / 4) < 2 * steps.isqrt(),
            "token {id} came {count} times in {steps}"
        );
    }
    ensure!(
        run(7)? == tokens && run(8)? != tokens,
        "the seed does not decide the tokens"
    );
    Ok(())
}

fn a_processor_follows_each_kind_of_sampling(b: &Backend) -> Result<()> {
    let (logits, temperature) = (row(b, &[0.1, 0.4, 0.3, 0.2].map(f64::ln), F32)?, 1.);
    let with = |sampling| LogitsProcessor::from_sampling(0, sampling);
    let cases: [(_, &[u32]); 9] = [
        (with(Sampling::ArgMax), &[1]),
        (LogitsProcessor::new(0, None, Some(0.9)), &[1]),
        (LogitsProcessor::new(0, Some(-1.), None), &[1]),
        (LogitsProcessor::new(0, Some(1.), Some(0.)), &[0, 1, 2, 3]),
        (with(Sampling::All { temperature }), &[0, 1, 2, 3]),
        (with(Sampling::GumbelSoftmax { temperature }), &[0, 1, 2, 3]),
        (with(Sampling::TopK { k: 3, temperature }), &[1, 2, 3]),
        (
            with(Sampling::TopP {
                p: 0.6,
                temperature,
            }),
            &[1, 2],
        ),
        (
            with(Sampling::TopKThenTopP {
                k: 2,
                p: 0.55,
                temperature,
            }),
            &[1],
        ),
    ];
    for (mut processor, wanted) in cases {
        let mut drawn = (0..100)
            .map(|_| processor.sample(&logits))
            .collect::<Result<Vec<_>, _>>()?;
        drawn.sort_unstable();
        drawn.dedup();
        ensure!(drawn == wanted, "{processor:?} drew {drawn:?}");
    }
    let mut processor = with(Sampling::ArgMax);
    refused(
        processor.sample(&row(b, &[0., NAN], F32)?),
        &["LogitsProcessor: ", "NaN"],
    );
    refused(
        processor.sample(&logits.unsqueeze(0)?),
        &["LogitsProcessor: ", "[classes]", "got [1, 4]"],
    );
    Ok(())
}
