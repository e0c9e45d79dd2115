//! Progress on standard error: a bar on a terminal, and a line for each tenth in a log.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// The progress of one job. Its bar goes away when it is dropped.
pub struct Progress(ProgressBar);

impl Progress {
    /// Starts a job of `total` units of work.
    pub fn new(job: String, total: u64) -> Self {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}%, {eta} left");
        let bar = ProgressBar::new(total)
            .with_style(style.expect("the template is valid"))
            .with_message(job)
            .with_finish(ProgressFinish::AndClear);
        Self(bar)
    }

    /// Sets the size of a job that was not known at its start.
    pub fn set_total(&self, total: u64) {
        self.0.set_length(total);
    }

    /// Reports that `done` units are done in all.
    pub fn set_done(&self, done: u64) {
        let bar = &self.0;
        let percent = |units: u64| (100 * units).checked_div(bar.length()?);
        if let (Some(before), Some(now)) = (percent(bar.position()), percent(done))
            && bar.is_hidden()
            && now / 10 > before / 10
        {
            eprintln!("{}: {now}%", bar.message());
        }
        bar.set_position(done);
    }
}
