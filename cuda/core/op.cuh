// The interface between a walk and an op. Every walk loads, folds into a state, merges, finalizes and stores.
//
// An op is constructed for one split of a row, and has:
//   Args, Acc                its kernel's Params, and its accumulator type
//   Map, Inputs, State       its thread map, the fragments that it loads, and the monoid that it folds into
//   Op(params, row, rank)
//   active                   the columns that it reads; the walk stores `fill_value()` to the others
//   load(map), fold(inputs, map), merge(a, b), and a static State::empty()
//   finalize(state)          the row's result, for `write_row_results(result)` and `store(inputs, map, result)`
#pragma once

#include "row.cuh"

namespace fused {

// Which of the options that have a per-element cost are compiled in: the `WITH_` bits of the kernel's description.
using OptionSet = int;

// The defaults of the optional parts of an op.
struct OpDefaults {
    // How many rows it handles at once: more than 1 only in a row pack.
    static constexpr int ROWS = 1;
    static constexpr bool FOLDS = true, STORES = true, FILLS = false, SEGMENTS = true;
    // Packs are aligned to the row's first column, not to memory, and a warp's packs stay contiguous.
    static constexpr bool IN_CHUNKS = false;
    // `fold` also changes its inputs into what `store` needs, so a fragment that is loaded again is folded again.
    static constexpr bool FOLD_UPDATES = false;
    // The slot of a second operand in `Inputs`, or X if there is none.
    static constexpr int SECOND_INPUT = X;
    // In the `sum_rows` phase, `write_row_results` leaves its result in a member `row_sum`, not in memory.
    static constexpr bool SUMS_ROWS = false;
    using RowSum = int;

    // Uses the loads that the constructor issued, and may then empty `active`. The short walk calls it after `load`, so
    // that the two latencies overlap.
    FUSED_INLINE void resolve_range() {}
    FUSED_INLINE void prefetch(Range, int) const {}
    // The last step of `load`. It is separate because a row pack does the loading for its ops.
    template <class Inputs, class Map> FUSED_INLINE void mask_tail(Inputs&, const Map&) const {}
    // Adds to a thread's state whatever does not come from its fragments.
    template <class State> FUSED_INLINE void after_fold(State&) const {}
    template <class Result> FUSED_INLINE void write_row_results(const Result&) const {}
    // Overwrites individual elements of the fragment that was just stored.
    template <class Map, class Result> FUSED_INLINE void patch_target(const Map&, const Result&) const {}
};

// Thread maps with 16-byte vector loads, or with scalar loads at any stride.
template <class T, int Packs> using Vectorized = ThreadMap<16 / sizeof(T), Packs>;
template <class T, int Packs> using Short = ThreadMap<16 / sizeof(T), Packs, true>;
template <class T, int Elements> using Strided = ThreadMap<1, Elements>;

// Scalar loads too, put into packs in registers. Only the first pack then needs masks, and halves go two at a time.
template <class T, int Packs> struct Gathered : ThreadMap<4, Packs> {
    static constexpr int ADJACENT = 1;
};

// Programmatic dependent launch: a kernel may start before the previous one ends, which hides launch latency.
FUSED_INLINE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace fused
