//! Shares work between the caller and helpers from a rayon pool.
//!
//! The caller holds locks that other tasks may want. So it never waits as rayon does, by running
//! whichever task is next, and it never waits for a helper that is queued behind such a task.

use std::cell::Cell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, OnceLock, PoisonError, RwLock, mpsc};

use rayon::{ThreadPool, ThreadPoolBuilder};

use super::tuning::PER_THREAD;

/// For callers outside any pool. To use rayon's global pool would be to start it, before Candle or
/// the program could choose its size. It is `None` on a target without threads.
static OWN_POOL: LazyLock<Option<ThreadPool>> = LazyLock::new(|| {
    let builder = ThreadPoolBuilder::new().thread_name(|index| format!("candle-fused-{index}"));
    builder.build().ok()
});

fn is_in_a_pool() -> bool {
    rayon::current_thread_index().is_some()
}

/// How many threads are worth having for this many elements.
pub fn worth(elements: usize) -> usize {
    match elements / PER_THREAD {
        0 | 1 => 1,
        most if is_in_a_pool() => most.min(rayon::current_num_threads()),
        most => most.min(OWN_POOL.as_ref().map_or(1, ThreadPool::current_num_threads)),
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
    with_helpers(threads - 1, &|| {
        while let Ok(start) = next.fetch_update(Relaxed, Relaxed, claim) {
            work(start..end_from(start));
        }
    });
}

/// Gives `work(index)` for each index below `len`.
pub fn map<T: Send + Sync>(
    threads: usize,
    len: usize,
    work: &(dyn Fn(usize) -> T + Sync),
) -> Vec<T> {
    let results: Vec<_> = (0..len).map(|_| OnceLock::new()).collect();
    share(threads, len, &|indices| {
        for index in indices {
            results[index].get_or_init(|| work(index));
        }
    });
    results
        .into_iter()
        .filter_map(OnceLock::into_inner)
        .collect()
}

/// Of the threads that are worth having among `tasks` and within each one, it keeps only one kind:
/// those within, if whole tasks would leave more threads idle.
pub fn among_or_within(tasks: usize, [among, within]: [usize; 2]) -> [usize; 2] {
    let rounds = tasks.div_ceil(among);
    match rounds <= 4 && within * rounds > tasks {
        true => [1, within],
        false => [among, 1],
    }
}

/// Runs code that uses rayon itself, on a pool where no task wants a lock.
pub fn isolated<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let Some(pool) = &*OWN_POOL else {
        return work();
    };
    let (sender, receiver) = mpsc::sync_channel(1);
    pool.spawn(move || drop(sender.send(catch_unwind(AssertUnwindSafe(work)))));
    let outcome = receiver.recv().expect("the pool runs every task");
    outcome.unwrap_or_else(|panic| resume_unwind(panic))
}

type Task<'a> = &'a (dyn Fn() + Sync);

/// Where a thread offers its current task. A helper that starts late joins a later task, or leaves.
#[derive(Default)]
struct Offer {
    /// A helper has the read lock while it works, so the write lock waits for just those that started.
    task: RwLock<Option<Task<'static>>>,
    /// Counted so that a busy pool's queue does not grow with each call.
    queued_helpers: AtomicUsize,
    panicked: AtomicBool,
}

thread_local! {
    static OFFER: Cell<Option<Arc<Offer>>> = const { Cell::new(None) };
}

/// Runs `task` on this thread, and on as many of the helpers as start before it ends.
fn with_helpers(helpers: usize, task: Task) {
    // A thread that is ending keeps nothing.
    let offer: Arc<Offer> = OFFER
        .try_with(Cell::take)
        .ok()
        .flatten()
        .unwrap_or_default();
    // SAFETY: the task is withdrawn below, also after a panic, and that waits for all who run it.
    offer.set(Some(unsafe {
        std::mem::transmute::<Task, Task<'static>>(task)
    }));
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        for _ in offer.queued_helpers.fetch_max(helpers, Relaxed)..helpers {
            let offer = offer.clone();
            match is_in_a_pool() {
                true => rayon::spawn(move || offer.help()),
                false => OWN_POOL
                    .as_ref()
                    .map_or((), |pool| pool.spawn(move || offer.help())),
            }
        }
        task();
    }));
    offer.set(None);
    outcome.unwrap_or_else(|panic| resume_unwind(panic));
    assert!(!offer.panicked.load(Relaxed), "a helper thread panicked");
    let _ = OFFER.try_with(|kept| kept.set(Some(offer)));
}

impl Offer {
    fn set(&self, task: Option<Task<'static>>) {
        *self.task.write().unwrap_or_else(PoisonError::into_inner) = task;
    }

    fn help(&self) {
        self.queued_helpers.fetch_sub(1, Relaxed);
        let task = self.task.read().unwrap_or_else(PoisonError::into_inner);
        if task.is_some_and(|task| catch_unwind(AssertUnwindSafe(task)).is_err()) {
            self.panicked.store(true, Relaxed);
        }
    }
}
