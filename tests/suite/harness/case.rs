//! A case is a call together with what it should give. This runs cases and reports failures.

use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use anyhow::{Context, Result, anyhow, bail, ensure};
use candle_core::Tensor;

use super::backend::is_small_run;
use super::{Array, Backend, Draw, Stage, Want};

/// An op bound to its arguments. It can be called many times, from any thread.
pub type Call = Box<dyn Fn() -> Result<Vec<Tensor>> + Send + Sync>;

pub trait Case: Debug + Sync {
    fn prepare(&self, stage: &mut Stage) -> Result<Call>;

    /// One for each tensor that the call returns.
    fn wants(&self) -> Vec<Want>;

    /// The debug text, less the options that are not set.
    fn describe(&self) -> String {
        let text = format!("{self:?}")
            .replace(" {", " {,")
            .replace(" }", ", }");
        let set = |field: &&str| !field.ends_with(": None") && !field.ends_with(": false");
        let fields: Vec<_> = text.split(", ").filter(set).collect();
        fields.join(" ").replace("Some", "")
    }
}

pub fn compare(got: &[Tensor], wants: &[Want]) -> Result<()> {
    assert_eq!(got.len(), wants.len(), "the count of results");
    got.iter()
        .zip(wants)
        .try_for_each(|(got, want)| want.check(got))
}

pub fn bits(tensors: &[Tensor]) -> Result<Vec<u64>> {
    let mut bits = vec![];
    for tensor in tensors {
        bits.extend(Array::read(tensor)?.values.iter().map(|v| v.to_bits()));
    }
    Ok(bits)
}

/// Demands an error whose message holds each of `words`.
#[track_caller]
pub fn refused<T>(result: candle_core::Result<T>, words: &[&str]) {
    match result {
        Ok(_) => panic!("no error, want one with {words:?}"),
        Err(error) => {
            let message = error.to_string();
            let complete = words.iter().all(|word| message.contains(word));
            assert!(complete, "the error {message:?} lacks one of {words:?}");
        }
    }
}

impl Backend {
    /// Compares a case with the reference under every strategy, and sees that it left its inputs alone.
    pub fn check(&self, case: &dyn Case) -> Result<()> {
        let run = || {
            let mut stage = Stage::new(&self.device);
            let (call, wants) = (case.prepare(&mut stage)?, case.wants());
            let turn = case.describe().bytes().map(usize::from).sum();
            self.thinned(turn)
                .each_strategy(&|_| compare(&call()?, &wants))?;
            stage.check_unchanged()
        };
        let outcome = catch_unwind(AssertUnwindSafe(run));
        let outcome = outcome.unwrap_or_else(|_| Err(anyhow!("it panicked")));
        outcome.with_context(|| case.describe())
    }

    /// Runs `trial` on `trials` seeds, or on fewer where kernels are slow.
    pub fn property(
        &self,
        trials: usize,
        trial: &(dyn Fn(&mut Draw) -> Result<()> + Sync),
    ) -> Result<()> {
        let scale = setting("CANDLE_FUSED_TRIALS")?.unwrap_or(1.0);
        let fewer = trials / if is_small_run() { 10 } else { 3 };
        let trials = (self.size(trials, fewer) as f64 * scale).ceil() as usize;
        let (first, count) =
            setting("CANDLE_FUSED_SEED")?.map_or((0, trials), |seed| (seed as usize, 1));
        self.each_of(count, &|index| {
            let seed = first + index;
            trial(&mut Draw::new(self, seed as u64)).context(format!("seed {seed}"))
        })
    }

    /// Runs `count` checks on a quarter of the cores, so that no one test holds up the suite. These
    /// are not rayon's threads, which a check may need while it waits.
    pub fn each_of(
        &self,
        count: usize,
        check: &(dyn Fn(usize) -> Result<()> + Sync),
    ) -> Result<()> {
        // A sanitizer loses track of launches that come from several threads.
        let threads = match is_small_run() {
            true => 1,
            false => std::thread::available_parallelism()?.get().div_ceil(4),
        };
        let failures = Mutex::new(Failures::default());
        let work = |first: usize| {
            for outcome in (first..count).step_by(threads).map(check) {
                failures
                    .lock()
                    .expect("noting does not panic")
                    .note(outcome);
            }
        };
        std::thread::scope(|scope| {
            for first in 1..threads {
                scope.spawn(move || self.enter(|| work(first)));
            }
            work(0);
        });
        failures.into_inner()?.finish()
    }
}

fn setting(name: &'static str) -> Result<Option<f64>> {
    let value = std::env::var(name).ok().map(|text| text.parse());
    value
        .transpose()
        .with_context(|| format!("{name} must be a number"))
}

/// Lets a test go on past a failure, and keeps the first few that differ in strategy or result.
#[derive(Default)]
pub struct Failures {
    runs: usize,
    failed: usize,
    distinct: Vec<(Vec<String>, String)>,
}

impl Failures {
    pub fn note(&mut self, outcome: Result<()>) {
        self.runs += 1;
        let Err(error) = outcome else { return };
        self.failed += 1;
        let causes = error.chain().rev().skip(1).take(2);
        let kind: Vec<_> = causes.map(|cause| cause.to_string()).collect();
        if self.distinct.len() < 4 && self.distinct.iter().all(|(seen, _)| *seen != kind) {
            self.distinct.push((kind, format!("{error:#}")));
        }
    }

    pub fn finish(self) -> Result<()> {
        ensure!(self.runs > 0, "nothing was checked");
        if self.failed > 0 {
            let lines: Vec<_> = self.distinct.into_iter().map(|(_, line)| line).collect();
            bail!(
                "{} of {} failed\n- {}",
                self.failed,
                self.runs,
                lines.join("\n- ")
            );
        }
        Ok(())
    }
}
