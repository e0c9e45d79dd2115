use super::planner::MAX_SPLIT_COLS;
use super::*;

const HOPPER: Limits = Limits {
    processors: 132,
    block_threads: 384,
    resident_threads: 768,
    cache_bytes: 264,
    cluster: 16,
    cluster_processors: [132, 132, 128, 120, 112],
    shared_bytes: 227 << 10,
};
const TURING: Limits = Limits {
    processors: 40,
    cache_bytes: 74,
    cluster: 1,
    ..HOPPER
};
const HALVES: FragmentShape = FragmentShape {
    pack: 8,
    packs: 8,
    cached_bytes: 128,
    rows: 1,
    state_values: 8,
};

fn softmax(rows: usize, cols: usize) -> Workload {
    Workload {
        rows,
        segments: 1,
        cols,
        active_cols: cols,
        element_bytes: 2,
        short: false,
        loops_over_rows: false,
        unaligned: !cols.is_multiple_of(8),
        repeats: 1,
        inner_rows: 1,
        subrows: false,
        tiny: false,
        whole_warps: false,
        has_options: false,
        costly_setup: false,
        folds: true,
        stores: true,
    }
}

fn plan(work: &Workload, limits: &Limits) -> Plan {
    Plan::new(work, &HALVES, limits, &Tuning::TUNED)
}

#[test]
fn every_plan_covers_its_rows_within_the_limits() {
    let widths = (0..33).flat_map(|bits| [0, 1, 1 << bits >> 1].map(|more| (1 << bits) + more));
    for cols in widths.chain([0]) {
        for rows in [1, 7, 300, 5000, 1 << 20, 1 << 32] {
            for (segments, inner_rows) in [(1, 1), (1, 49), (5, 1), (100_000, 3)] {
                for (stores, limits) in [(true, HOPPER), (false, HOPPER), (true, TURING)] {
                    let work = Workload {
                        segments,
                        inner_rows,
                        stores,
                        ..softmax(rows, cols)
                    };
                    check(&work, &limits);
                }
            }
        }
    }
}

fn check(work: &Workload, limits: &Limits) {
    let plan = plan(work, limits);
    let (group, threads) = (
        plan.group,
        plan.group.threads_per_row * plan.group.adjacent_rows,
    );
    let holds = [
        plan.col_splits * plan.split_cols >= work.cols,
        plan.segment_splits * plan.split_segments >= work.segments,
        (plan.segment_splits - 1) * plan.split_segments < work.segments,
        plan.split_cols <= MAX_SPLIT_COLS && plan.col_splits.max(plan.segment_splits) <= MAX_SPLITS,
        group.block_threads <= limits.block_threads && group.block_threads.is_multiple_of(WARP),
        threads == group.block_threads || (threads <= WARP && threads.is_power_of_two()),
        !plan.clustered || (plan.splits() <= limits.cluster && threads == group.block_threads),
        plan.cached_fragments * HALVES.cached_bytes <= limits.cache_bytes,
        !work.unaligned || work.cols <= HALVES.pack || group.threads_per_row >= 2,
    ];
    assert!(
        !holds.contains(&false),
        "{holds:?} of {plan:?} for {work:?}"
    );
}

#[test]
fn a_row_that_a_cluster_can_hold_is_read_once() {
    for cols in (1..=1 << 20).step_by(997) {
        let plan = plan(&softmax(4096, cols), &HOPPER);
        assert!(plan.splits() == 1 || plan.clustered, "{cols}: {plan:?}");
        assert_eq!(
            plan.fragments,
            1 + plan.cached_fragments,
            "{cols}: {plan:?}"
        );
    }
}

#[test]
fn one_huge_row_fills_the_gpu() {
    for limits in [HOPPER, TURING] {
        let plan = plan(&softmax(1, 1 << 26), &limits);
        assert!(
            plan.splits() >= 2 * limits.processors && !plan.clustered,
            "{plan:?}"
        );
    }
}

#[test]
fn a_short_row_is_one_fragment_a_thread_within_a_warp() {
    for cols in 1..=WARP * HALVES.elements() {
        for (active_cols, limits) in [(cols, HOPPER), (cols.min(9), TURING)] {
            let work = Workload {
                short: true,
                active_cols,
                ..softmax(1000, cols)
            };
            let group = plan(&work, &limits).group;
            assert!(
                group.threads_per_row <= WARP
                    && group.threads_per_row * HALVES.elements() >= active_cols,
                "{cols}: {group:?}"
            );
            assert_eq!(
                group.rows_per_block(),
                group.block_threads / WARP * (WARP / group.threads_per_row)
            );
            assert!(
                group.rows_per_block() * work.staged_bytes() <= 32 << 10,
                "{cols}: {group:?}"
            );
        }
    }
}

#[test]
fn iterations_cover_the_rows_and_lie_whole_packs_apart() {
    for (rows, cols) in [(1000, 33), (1_500_013, 3), (330_007, 131), (1 << 33, 700)] {
        let work = Workload {
            short: true,
            loops_over_rows: true,
            stores: false,
            ..softmax(rows, cols)
        };
        let plan = plan(&work, &HOPPER);
        let grid_rows = plan.blocks(rows) * plan.group.rows_per_block();
        assert_eq!(plan.iterations > 1, rows > 1000, "{plan:?}");
        assert!(grid_rows * plan.iterations >= rows, "{plan:?}");
        assert!(plan.iterations == 1 || grid_rows.is_multiple_of(HALVES.pack));
    }
}

#[test]
fn a_claim_leaves_room_for_all_clusters_at_once_and_no_more() {
    let claims = (1..200).map(|rows| (rows, plan(&softmax(rows, 300_000), &HOPPER)));
    let claims = Vec::from_iter(claims.filter(|(_, plan)| plan.min_shared_bytes > 0));
    assert!(!claims.is_empty());
    for (rows, plan) in claims {
        // The driver takes a little for each block.
        let resident = (HOPPER.shared_bytes + 1024) / (plan.min_shared_bytes + 1024);
        let needed = (rows * plan.col_splits).div_ceil(HOPPER.processors_for(HOPPER.cluster));
        assert_eq!(resident, needed, "{rows}: {plan:?}");
    }
}
