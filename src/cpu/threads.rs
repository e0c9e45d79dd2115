//! Shares work among the caller and rayon's threads.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::tuning::PER_THREAD;

/// How many threads are worth having for this many elements.
pub fn worth(elements: usize) -> usize {
    match elements / PER_THREAD {
        0 | 1 => 1,
        most => most.min(rayon::current_num_threads()),
    }
}

/// Calls `work` on ranges that together make up `0..len`.
///
/// The caller starts at once rather than sleeping while the pool wakes up. Ranges shrink as the
/// work runs out, so that threads keep to their own pages and still end together.
pub fn share(threads: usize, len: usize, work: &(dyn Fn(Range<usize>) + Sync)) {
    let threads = threads.min(len);
    if threads <= 1 {
        return work(0..len);
    }
    let next = AtomicUsize::new(0);
    let end_from = |start: usize| start + ((len - start) / (2 * threads)).max(1);
    let claim = |start| (start < len).then(|| end_from(start));
    let help = || {
        while let Ok(start) = next.fetch_update(Relaxed, Relaxed, claim) {
            work(start..end_from(start));
        }
    };
    rayon::in_place_scope(|scope| {
        for _ in 1..threads {
            scope.spawn(|_| help());
        }
        help();
    });
}
