//! Equipment for this repository's own tests and benchmarks, with no promise of stability.
//!
//! Each hook holds for the calling thread, while its closure runs.

#[cfg(feature = "metal-emulator")]
mod emulator;
#[cfg(test)]
mod headers;
#[cfg(test)]
mod instruction_sets;
#[cfg(test)]
mod layers;
#[cfg(any(test, feature = "metal-emulator"))]
mod layout;

use std::cell::Cell;
use std::thread::LocalKey;

use candle_core::{DType, Result};

use crate::error::error;
use crate::gpu::plan::{FragmentShape, Limits, Plan, Workload};
use crate::gpu::tuning::{Forced, TUNING, Tuning};
#[cfg(feature = "metal-emulator")]
pub use emulator::{copy_as_on_metal, with_metal_emulator};

/// A way to spread rows over a GPU, which the plan would keep for larger inputs or other chips.
/// None of them takes the variants for short or tiny rows, which are what the plan picks for small inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Strategy {
    /// What a chip before sm_90 does.
    NoClusters,
    /// A few threads fold a row, and read it again to store.
    Streaming,
    /// Two warps cache part of a row in shared memory.
    Stashed,
    /// A cluster of blocks shares a row.
    Cluster,
    /// Blocks share a row through partial states, which each of them merges.
    Split,
    /// The same, with a launch in between that merges them.
    SplitAndMerge,
    /// Strided access rather than vectors, and no column reduce.
    Single,
    /// The variant with every option, whichever are set.
    Full,
}

impl Strategy {
    /// Every strategy.
    pub const ALL: &[Self] = &[
        Self::NoClusters,
        Self::Streaming,
        Self::Stashed,
        Self::Cluster,
        Self::Split,
        Self::SplitAndMerge,
        Self::Single,
        Self::Full,
    ];

    fn tuning(self) -> Tuning {
        let tuned = Tuning {
            tiny_cols: 0,
            short_threads: 0,
            short_warp_threads: usize::MAX,
            ..Tuning::TUNED
        };
        let one_block_of = |threads| Tuning {
            max_block: threads,
            cached_block: threads,
            options_blocks: usize::MAX,
            cluster_block: threads,
            streaming_block: threads,
            options_streaming_block: threads,
            cluster: 1,
            one_launch_fragments: 4096,
            ..tuned
        };
        let split = Tuning {
            split_bytes: 1,
            one_launch_fragments: 0,
            block_partials: 3,
            subrow_segments: 0,
            held_bytes: 1024,
            iteration_waves: 0,
            max_held_bytes: 0,
            ..one_block_of(64)
        };
        match self {
            Self::NoClusters => Tuning {
                cluster: 1,
                ..tuned
            },
            Self::Streaming => Tuning {
                forced: Forced {
                    uncached: true,
                    ..Forced::NOTHING
                },
                unaligned_bytes: 0,
                ..one_block_of(4)
            },
            Self::Stashed => one_block_of(64),
            Self::Cluster => Tuning {
                forced: Forced {
                    held: true,
                    ..Forced::NOTHING
                },
                max_held_bytes: usize::MAX,
                cluster: 5,
                one_launch_fragments: 4096,
                ..split
            },
            Self::Split => Tuning {
                gather_partials: tuned.serial_fragments,
                ..split
            },
            Self::SplitAndMerge => Tuning {
                gather_partials: 0,
                ..split
            },
            Self::Single => Tuning {
                forced: Forced {
                    strided: true,
                    ..Forced::NOTHING
                },
                ..tuned
            },
            Self::Full => Tuning {
                forced: Forced {
                    all_options: true,
                    ..Forced::NOTHING
                },
                ..tuned
            },
        }
    }
}

/// Runs `f` with thresholds that lead even small inputs to `strategy`.
pub fn with_strategy<T>(strategy: Strategy, f: impl FnOnce() -> T) -> T {
    with(&TUNING, strategy.tuning(), f)
}

/// Runs `f` with some thresholds of the plan replaced, as in `"cluster=8,waves=2"`.
pub fn with_tuning<T>(settings: &str, f: impl FnOnce() -> T) -> Result<T> {
    let mut tuning = Tuning::TUNED;
    for setting in settings.split(',').filter(|setting| !setting.is_empty()) {
        let bad = || {
            error(
                "tuning",
                format!("{setting} does not set one of {:?}", Tuning::TUNED),
            )
        };
        let (name, value) = setting.split_once('=').ok_or_else(bad)?;
        *tuning.threshold(name).ok_or_else(bad)? = value.parse().map_err(|_| bad())?;
    }
    Ok(with(&TUNING, tuning, f))
}

/// Runs `f` with the result, padding and workspace of each product on CUDA set to NaN beforehand.
///
/// initcheck does not see all of cuBLAS's stores, and cuBLAS loads padding that it never uses.
/// This way neither is reported, and a value that really was never written fails its test.
pub fn with_poisoned_products<T>(f: impl FnOnce() -> T) -> T {
    #[cfg(feature = "cuda")]
    return with(&crate::cuda::product::POISONS, true, f);
    #[cfg(not(feature = "cuda"))]
    f()
}

/// Runs `f` with the emulator's pipelines taking no more than `threads` in a threadgroup.
#[cfg(feature = "metal-emulator")]
pub fn with_threadgroup_limit<T>(threads: usize, f: impl FnOnce() -> T) -> T {
    with(&emulator::THREAD_LIMIT, threads, f)
}

fn with<V: Copy, T>(hook: &'static LocalKey<Cell<V>>, value: V, f: impl FnOnce() -> T) -> T {
    struct Restore<V: Copy + 'static>(&'static LocalKey<Cell<V>>, V);
    impl<V: Copy> Drop for Restore<V> {
        fn drop(&mut self) {
            self.0.set(self.1);
        }
    }
    let _restore = Restore(hook, hook.replace(value));
    f()
}

/// The widths at which the plan for `rows` contiguous rows takes another form on an H100.
pub fn plan_edges(dtype: DType, rows: usize) -> Vec<usize> {
    let element_bytes = dtype.size_in_bytes();
    let fragment = FragmentShape {
        pack: 16 / element_bytes,
        packs: 8,
        cached_bytes: 128,
        rows: 1,
        state_values: 8,
    };
    let limits = Limits {
        processors: 132,
        block_threads: 384,
        resident_threads: 768,
        cache_bytes: 264,
        cluster: 16,
        cluster_processors: [132, 132, 128, 120, 112],
        shared_bytes: 227 << 10,
    };
    let form = |cols| {
        [false, true].map(|stores| {
            let work = Workload {
                rows,
                segments: 1,
                cols,
                active_cols: cols,
                element_bytes,
                short: false,
                loops_over_rows: false,
                unaligned: false,
                has_options: false,
                costly_setup: false,
                repeats: 1,
                inner_rows: 1,
                subrows: false,
                tiny: false,
                whole_warps: false,
                folds: true,
                stores,
            };
            let plan = Plan::new(&work, &fragment, &limits, &Tuning::TUNED);
            let threads_per_row = if plan.col_splits == 1 {
                plan.group.threads_per_row.min(64)
            } else {
                0
            };
            let read_again = plan.fragments > 1 + plan.cached_fragments;
            (
                threads_per_row,
                plan.col_splits.min(32).ilog2(),
                plan.clustered,
                plan.cached_fragments,
                read_again,
            )
        })
    };
    let mut seen = vec![];
    let widths = (fragment.elements()..1 << 22).step_by(fragment.elements());
    let mut is_new = |form| {
        !seen.contains(&form) && {
            seen.push(form);
            true
        }
    };
    let edges = widths.filter(|&cols| is_new(form(cols + 1)));
    edges
        .chain([Tuning::TUNED.unaligned_bytes / element_bytes])
        .collect()
}
