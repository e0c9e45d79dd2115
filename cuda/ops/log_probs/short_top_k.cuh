// The k largest logits of a row that part of a warp holds, such as a router's.
//
// A logit and its id make one integer key, and each of k rounds takes the largest key below the last. f64 has no room
// for the id, and takes the long way.
#pragma once

#include "../../core/row_group.cuh"
#include "candidate.cuh"

namespace fused::log_probs {

template <class T> FUSED_INLINE void short_top_k(const Params<f32>& params) {
    // The low byte of a half's key is spare.
    using Key = std::conditional_t<sizeof(T) == 2, u32, u64>;
    static_assert(32 * RUN <= 256);
    const RowGroup group(params.geometry);
    const WalkedRow<T> row = {params, group.row};
    const u32 k = params.options.top_k, last_rank = group.threads_per_row - 1;
    const Run<f32> run = row.run(group.rank * RUN);
    Key keys[RUN];
    FUSED_UNROLL
    for (int i = 0; i < RUN; ++i) {
        const Key ordered = Key(key_of(run.values[i])) << (8 * sizeof(Key) - 32);
        keys[i] = run.pending >> i & 1 ? (ordered | 255) - (run.first_id + i) : 0;
    }
    Key limit = ~Key(0), kept = 0;
    FUSED_ROLLED
    for (u32 nth = 0; nth < k; ++nth) {
        // The distance to a key above the limit wraps around.
        Key least = ~Key(0);
        FUSED_UNROLL
        for (Key key : keys) least = min(least, limit - key);
        FUSED_UNROLL
        for (u32 distance = 1; distance < 32 && distance <= last_rank; distance *= 2)
            least = min(least, __shfl_xor_sync(~0u, least, distance));
        const Key best = limit - least;
        limit = best - 1;

        // Each thread keeps one winner, so that they store together.
        const u32 turn = nth & last_rank;
        if (turn == group.rank) kept = best;
        if ((turn == last_rank || nth + 1 == k) && group.rank <= turn && group.in_bounds) {
            const u32 id = ~kept & 255;
            row.write_top(nth - turn + group.rank, {row.logit(id), id});
        }
    }
}

}  // namespace fused::log_probs
