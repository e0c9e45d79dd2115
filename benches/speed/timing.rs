//! Wall-clock time of back-to-back calls, allocation included.

use anyhow::Result;
use candle_core::Device;
use std::time::Instant;

const BATCHES: usize = 5;
/// A call this slow is timed once.
const SLOW_MICROS: f64 = 500e3;

pub fn micros_since(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e6
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Microseconds a call: the median of five batches that take about `millis` together, or of fewer
/// where five calls would take over twice that.
/// The caller has made one call already, so that nothing remains to be loaded.
pub fn time(device: &Device, millis: f64, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut batch = |calls: usize| {
        device.synchronize()?;
        let start = Instant::now();
        (0..calls).try_for_each(|_| call())?;
        device.synchronize()?;
        anyhow::Ok(micros_since(start) / calls as f64)
    };
    let estimate = batch(1)?;
    if estimate > SLOW_MICROS {
        return Ok(estimate);
    }
    let calls = (millis * 1e3 / BATCHES as f64 / estimate).ceil() as usize;
    let batches = ((2e3 * millis / estimate) as usize | 1).min(BATCHES);
    let times = (0..batches).map(|_| batch(calls));
    Ok(median(times.collect::<Result<_>>()?))
}
