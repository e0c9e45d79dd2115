//! Rows of many short segments, such as the channels of small feature maps.
//!
//! A walk pays its set-up for each segment. So each column of the segments becomes a row of its own, a subrow,
//! and those make a column reduce. A further launch merges the states of a row's subrows.

use super::tuning::Tuning;
use crate::job::{Job, Rows, X};

/// The job over the subrows, if that is faster. Those of one row are numbered consecutively.
pub fn job(job: &Job, tuning: &Tuning) -> Option<Job> {
    let Rows {
        outer,
        segments,
        run,
    } = &job.rows;
    let bytes = run.size * job.dtype(X)?.size_in_bytes();
    let is_nearest = outer
        .last()
        .is_none_or(|rows| run.strides[X] < rows.strides[X]);
    let pays = (1..=tuning.subrow_bytes).contains(&bytes)
        && job.rows.segment_count() >= run.size.max(tuning.subrow_segments).max(2);
    (pays && is_nearest).then(|| {
        let outer = outer.iter().chain([run]).cloned().collect();
        Job {
            rows: Rows::new(outer, segments.clone(), job.description.strided),
            bindings: job.bindings.clone(),
            ..*job
        }
    })
}
