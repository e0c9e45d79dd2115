// The k largest logits of a row that part of a warp holds, such as a router's: k rounds, each of which takes the best.
#pragma once

#include "../../core/row_group.cuh"
#include "candidate.cuh"

namespace fused::log_probs {

template <class T> FUSED_INLINE void short_top_k(const Params<Accumulator<T>>& params) {
    using Acc = Accumulator<T>;
    const RowGroup group(params.geometry);
    const WalkedRow<T> row = {params, group.row};
    const u32 k = params.options.top_k, last_rank = group.threads_per_row - 1;
    Run<Acc> run = row.run(group.rank * RUN);
    Candidate<Acc> kept = Candidate<Acc>::none();
    FUSED_ROLLED
    for (u32 nth = 0; nth < k; ++nth) {
        Candidate<Acc> best = Candidate<Acc>::none();
        FUSED_UNROLL
        for (int i = RUN - 1; i >= 0; --i) {
            if (run.pending >> i & 1 && run.values[i] >= best.value) best = {run.values[i], run.first_id + i};
        }
        FUSED_ROLLED
        for (u32 distance = 1; distance <= last_rank; distance *= 2) {
            const auto other = shuffle_words(best, [=](u32 word) { return __shfl_xor_sync(~0u, word, distance); });
            if (other.beats(best)) best = other;
        }
        if (best.id / RUN == group.rank) run.pending ^= 1 << best.id % RUN;

        // Each thread keeps one winner, so that they store together.
        const u32 turn = nth & last_rank;
        if (turn == group.rank) kept = best;
        if ((turn == last_rank || nth + 1 == k) && group.rank <= turn && group.in_bounds)
            row.write_top(nth - turn + group.rank, kept);
    }
}

}  // namespace fused::log_probs
