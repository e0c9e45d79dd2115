//! Two CUDA devices in one process, each with a stream of its own.

use anyhow::{Context, Result, ensure};
use candle_core::DType::{BF16, F32, U8, U32};
use candle_core::{Device, Module};
use candle_fused::{
    CrossEntropy, LogProbs, Softmax, cross_entropy, linear_cross_entropy, masked_softmax,
};

use crate::harness::{Backend, Draw, Stage, bits, compare, refused};
use crate::ops::every_op;

on_backends!(
    [cuda],
    Shared,
    [two_devices_side_by_side, arguments_on_two_devices]
);

fn two_devices(b: &Backend) -> Result<[Backend; 2]> {
    let open = || anyhow::Ok(b.on(Device::new_cuda_with_stream(0)?));
    Ok([open()?, open()?])
}

/// The devices get different numbers, so that memory which they shared would show.
fn two_devices_side_by_side(b: &Backend) -> Result<()> {
    let devices = two_devices(b)?;
    for (rows, width, dtype) in [(b.size(300, 12), 33, BF16), (2, b.size(70_001, 3_001), F32)] {
        let [left, right] =
            [0, 1].map(|seed| every_op(&mut Draw::new(b, seed), rows, width, dtype));
        for (left, right) in left.iter().zip(&right) {
            let in_turns = || {
                let calls = [
                    left.prepare(&mut Stage::new(&devices[0].device))?,
                    right.prepare(&mut Stage::new(&devices[1].device))?,
                ];
                // Nothing waits until all are queued.
                let turns = calls.iter().cycle().take(b.size(16, 4));
                let results = turns.map(|call| call()).collect::<Result<Vec<_>>>()?;
                compare(&results[0], &left.wants())?;
                compare(&results[1], &right.wants())?;
                for (turn, result) in results.iter().enumerate().skip(2) {
                    ensure!(
                        bits(result)? == bits(&results[turn % 2])?,
                        "call {turn} differs"
                    );
                }
                Ok(())
            };
            in_turns().with_context(|| left.describe())?;
        }
    }

    // What a device loaded must outlive it for the other.
    let [first, second] = devices;
    drop(first);
    let (logits, ids) = crate::cases::three_rows(&second)?;
    second.known(&[0.288726], &|| cross_entropy(&logits, &ids))
}

fn arguments_on_two_devices(b: &Backend) -> Result<()> {
    let [here, there] = two_devices(b)?;
    let (xs, floats) = (here.full(&[2, 2], 0., F32)?, there.full(&[2, 2], 0., F32)?);
    let (flags, ids) = (there.full(&[2], 1., U8)?, there.full(&[2], 0., U32)?);
    refused(
        masked_softmax(&xs, &floats),
        &["softmax: ", "one device", "the mask"],
    );
    refused(
        Softmax::new().keep_where(&flags).forward(&xs),
        &["softmax: ", "one device", "keep_where"],
    );
    refused(
        Softmax::new().write_into(&xs, None, &floats),
        &["softmax: ", "one device"],
    );
    refused(
        cross_entropy(&xs, &ids),
        &["cross_entropy: ", "one device", "the targets"],
    );
    refused(
        CrossEntropy::new().loss_and_grad(&xs, &ids),
        &["cross_entropy: ", "one device"],
    );
    refused(
        LogProbs::new().tokens(&ids).compute(&xs),
        &["log_probs: ", "one device", "tokens"],
    );
    refused(
        linear_cross_entropy(&xs, &floats, &ids),
        &["linear_cross_entropy: ", "one device", "the weight"],
    );
    Ok(())
}
