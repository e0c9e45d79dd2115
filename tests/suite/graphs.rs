//! CUDA graphs. A capture also shows that an op neither waits nor copies from or to the host.

use anyhow::{Context, Result};
use candle_core::DType::{BF16, F32, I64};
use candle_core::cuda::cudarc::driver::CudaGraph;
use candle_core::cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use candle_core::{Device, Tensor};
use candle_fused::{Softmax, cross_entropy};

use crate::cases::three_rows;
use crate::harness::{Backend, Case, Draw, Failures, NAN, Stage, compare};
use crate::ops::every_op;

on_backends!(
    [cuda],
    OwnProcess,
    [on_the_stream_of_the_thread, on_a_stream_of_its_own]
);

fn on_the_stream_of_the_thread(b: &Backend) -> Result<()> {
    no_value_is_baked_in(b)?;
    a_replay_writes_into_the_same_output(b)?;
    every_op_follows_its_inputs(b)
}

fn on_a_stream_of_its_own(b: &Backend) -> Result<()> {
    let device = Device::new_cuda_with_stream(0)?;
    // SAFETY: every tensor of this device is used on its one stream.
    unsafe { device.as_cuda_device()?.disable_event_tracking() };
    on_the_stream_of_the_thread(&b.planned().on(device))
}

/// Makes one warm-up call, captures the next, and launches it.
fn capture(
    b: &Backend,
    call: &dyn Fn() -> Result<Vec<Tensor>>,
) -> Result<(CudaGraph, Vec<Tensor>)> {
    call().context("the warm-up call")?;
    let stream = b.device.as_cuda_device()?.cuda_stream();
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    let results = call().context("the captured call");
    let graph = stream
        .end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
    let (results, graph) = (results?, graph?.context("nothing was captured")?);
    graph.launch()?;
    Ok((graph, results))
}

fn no_value_is_baked_in(b: &Backend) -> Result<()> {
    let (logits, ids) = three_rows(b)?;
    let (graph, loss) = capture(b, &|| Ok(vec![cross_entropy(&logits, &ids)?]))?;
    b.known(&[0.288726], &|| Ok(loss[0].clone()))?;
    ids.slice_set(&b.tensor(&[3], &[2., -100., -100.], I64)?, 0, 0)?;
    graph.launch()?;
    b.known(&[0.407606], &|| Ok(loss[0].clone()))
}

fn a_replay_writes_into_the_same_output(b: &Backend) -> Result<()> {
    let (xs, out) = (b.full(&[2], 0., F32)?, b.full(&[2], NAN, F32)?);
    let twice = || {
        Softmax::new().write_into(&xs, None, &out)?;
        Softmax::new().log().write_into(&out, None, &out)?;
        Ok(vec![])
    };
    let (graph, _) = capture(b, &twice)?;
    xs.slice_set(&b.tensor(&[2], &[0., 100.], F32)?, 0, 0)?;
    graph.launch()?;
    b.known(&[-1.313262, -0.313262], &|| Ok(out.clone()))
}

fn every_op_follows_its_inputs(b: &Backend) -> Result<()> {
    let mut failures = Failures::default();
    // The linear loss of the first takes many slices, and so its second pass.
    for (rows, width, dtype) in [
        (b.size(1300, 20), 33, BF16),
        (2, b.size(70_001, 3_001), F32),
    ] {
        let [before, after] =
            [0, 1].map(|seed| every_op(&mut Draw::new(b, seed), rows, width, dtype));
        for (before, after) in before.iter().zip(&after) {
            failures.note(replay(b, &**before, &**after).with_context(|| before.describe()));
        }
    }
    failures.finish()
}

/// Captures one case, and replays it on the numbers of another.
fn replay(b: &Backend, before: &dyn Case, after: &dyn Case) -> Result<()> {
    let (wants_before, wants_after) = (before.wants(), after.wants());
    let mut fresh = Stage::new(&b.device);
    drop(after.prepare(&mut fresh)?);
    b.each_strategy(&|b| {
        let mut stage = Stage::new(&b.device);
        let call = before.prepare(&mut stage)?;
        let (graph, results) = capture(b, &call)?;
        compare(&results, &wants_before).context("the first launch")?;
        for ((captured, _), (contents, _)) in stage.storages.iter().zip(&fresh.storages) {
            captured.slice_set(contents, 0, 0)?;
        }
        graph.launch()?;
        compare(&results, &wants_after).context("the replay")
    })
}
