//! The same bits from the same call: again and again, and from any number of threads.

use anyhow::{Context, Result, ensure};
use candle_core::DType::{BF16, F32};
use candle_fused::{CrossEntropy, LinearCrossEntropy, LogProbs, Moments, Norm, Sampler, Softmax};

use crate::harness::{Backend, Case, Draw, Kind, Stage, bits};
use crate::ops::every_op;

on_every_backend!(the_same_call_a_hundred_times, eight_threads_share_one_op);

const _: () = {
    const fn shareable<Op: Clone + std::fmt::Debug + Send + Sync>() {}
    shareable::<(Softmax, CrossEntropy, Moments, LogProbs, LinearCrossEntropy)>();
    shareable::<(Norm, Sampler)>();
};

/// Many short rows, and a few that are wide enough to be split.
fn cases(b: &Backend, tall: [usize; 2], wide: [usize; 2]) -> Vec<Box<dyn Case>> {
    let draw = &mut Draw::new(b, 0);
    let mut cases = every_op(draw, tall[0], tall[1], BF16);
    cases.extend(every_op(draw, wide[0], wide[1], F32));
    cases
}

fn the_same_call_a_hundred_times(b: &Backend) -> Result<()> {
    for case in cases(b, [b.size(300, 12), 33], [2, b.size(10_007, 1_003)]) {
        let call = case.prepare(&mut Stage::new(&b.device))?;
        let outcome = b.each_strategy(&|b| {
            let first = bits(&call()?)?;
            for repeat in 1..b.size(if b.is_forced() { 10 } else { 100 }, 2) {
                ensure!(bits(&call()?)? == first, "call {repeat} differs");
            }
            Ok(())
        });
        outcome.with_context(|| case.describe())?;
    }
    Ok(())
}

fn eight_threads_share_one_op(b: &Backend) -> Result<()> {
    for case in cases(b, [b.size(600, 12), 33], [2, b.size(70_001, 1_003)]) {
        let call = case.prepare(&mut Stage::new(&b.device))?;
        let alone = bits(&call()?)?;
        b.device.synchronize()?;
        // The calls of a thread are queued with no wait between them, so that threads overlap on a GPU.
        let work = || -> Result<()> {
            let results: Result<Vec<_>> = (0..if b.is_gpu() { b.size(6, 1) } else { 1 })
                .map(|_| call())
                .collect();
            for result in results? {
                ensure!(bits(&result)? == alone, "a thread got other bits");
            }
            Ok(())
        };
        let outcome = std::thread::scope(|scope| {
            let threads = [(); 8].map(|()| scope.spawn(|| b.enter(work)));
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().expect("no thread panics"))
        });
        outcome.with_context(|| case.describe())?;
    }
    Ok(())
}

#[test]
fn the_size_of_the_cpu_thread_pool_changes_no_bit() -> Result<()> {
    Backend::run(Kind::Cpu, |b| {
        let pools = [1, 2, 3, 8]
            .map(|threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build());
        let pools = pools.into_iter().collect::<Result<Vec<_>, _>>()?;
        for case in cases(b, [2_000, 130], [2, 200_003]) {
            let call = case.prepare(&mut Stage::new(&b.device))?;
            let one = bits(&pools[0].install(&call)?)?;
            for pool in &pools[1..] {
                let threads = pool.current_num_threads();
                ensure!(
                    bits(&pool.install(&call)?)? == one,
                    "{threads} threads differ: {}",
                    case.describe()
                );
            }
        }
        Ok(())
    })
}
