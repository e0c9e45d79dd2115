//! Checks and times one case, for each contender.

use crate::case::Case;
use crate::check::{Probe, probes};
use crate::inputs::{Buffers, Inputs};
use crate::machine::Machine;
use crate::timing::time;
use crate::work::{self, Call};
use anyhow::{Result, anyhow};
use candle_fused::testing::with_tuning;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub struct Timing {
    pub micros: f64,
    /// Beyond the inputs, and with the outputs.
    pub peak_bytes: Option<u64>,
    /// How the result missed the check, if it did.
    pub wrong: Option<String>,
}

pub struct Measurement {
    /// Microseconds.
    pub floor: f64,
    pub candle: Option<Result<Timing>>,
    /// One for each tuning.
    pub ours: Vec<Result<Timing>>,
}

pub struct Runner {
    pub machine: Machine,
    pub buffers: Buffers,
    /// Overrides of the GPU plan's thresholds, each timed in turn; the empty one overrides nothing.
    pub tunings: Vec<String>,
    pub graph: bool,
}

impl Runner {
    pub fn measure(&mut self, case: &Case, with_candle: bool, millis: f64) -> Result<Measurement> {
        let inputs = self.buffers.inputs(case)?;
        let probes = unwound(|| probes(case, &inputs))?;
        let run = |call| self.run(call, &inputs, &probes, millis);
        let floor = match case.traffic() {
            Some(_) if case.options.has_layout() => {
                let inputs = Inputs {
                    packs: true,
                    ..inputs.clone()
                };
                self.run(work::ours(case, &inputs)?, &inputs, &[], millis)?
                    .micros
            }
            Some((read, written)) => self.machine.floor(read, written),
            None => {
                let products = work::matrix_products(&inputs)?;
                self.run(products, &inputs, &[], millis)?.micros
            }
        };
        let timed = || unwound(|| run(work::ours(case, &inputs)?));
        let ours = self.tunings.iter().map(|settings| tuned(settings, timed));
        let candle = || unwound(|| work::candles(case, &inputs)?.map(run).transpose());
        Ok(Measurement {
            floor,
            ours: ours.collect(),
            candle: with_candle.then(candle).and_then(Result::transpose),
        })
    }

    fn run(&self, call: Call, inputs: &Inputs, probes: &[Probe], millis: f64) -> Result<Timing> {
        let (outputs, peak_bytes) = self.machine.with_peak_bytes(|| call(0))?;
        let checked = probes.iter().try_for_each(|probe| probe.check(&outputs));
        drop(outputs);
        let mut view = 0;
        let next = || {
            view = (view + 1) % inputs.views.len();
            call(view).map(drop)
        };
        let micros = match self.graph {
            #[cfg(feature = "cuda")]
            true => crate::cuda::time_replays(&self.machine.device, millis, next)?,
            _ => time(&self.machine.device, millis, next)?,
        };
        Ok(Timing {
            micros,
            peak_bytes,
            wrong: checked.err().map(|error| error.to_string()),
        })
    }
}

pub fn tuned<T>(settings: &str, f: impl FnOnce() -> Result<T>) -> Result<T> {
    match settings {
        "" => f(),
        _ => with_tuning(settings, f)?,
    }
}

/// Turns a panic, which has printed its own message, into an error, so that the other cases run.
fn unwound<T>(f: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(f)).unwrap_or_else(|_| Err(anyhow!("panicked")))
}
