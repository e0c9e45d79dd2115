// The ranks and log-probabilities of many tokens of a row, by one block.
//
// It sorts the tokens' logits, and counts how many of the row's fall between each two. So an element costs a binary
// search, where the walk would compare it with every token.
#pragma once

#include "candidate.cuh"

namespace fused::log_probs {

template <class T> FUSED_INLINE void token_ranks(const Params<Accumulator<T>>& params) {
    using Acc = Accumulator<T>;
    __shared__ Acc given[SORTED_TOKENS], sorted[SORTED_TOKENS + 1];
    // By the number of tokens that a logit exceeds.
    __shared__ u32 counts[SORTED_TOKENS + 1];
    const WalkedRow<T> row = {params, blockIdx.x};
    const u64 cols = params.geometry.cols, first = params.options.first_token, own = threadIdx.x;
    const u32 tokens = min(params.options.tokens - first, u64(SORTED_TOKENS)), bins = 1 << (32 - __clz(tokens));

    const Operand& ids = params[TOKENS];
    const i64 id =
        own < tokens ? read_id(ids, row.coord.offset(params.geometry, TOKENS) + (first + own) * ids.step) : -1;
    const Acc logit = u64(id) < cols ? row.logit(id) : not_a_number<Acc>;
    // Nothing exceeds a NaN.
    const Acc key = fmin(logit, inf<Acc>);
    if (own < tokens) given[own] = key;
    if (own < bins) sorted[own] = inf<Acc>, counts[own] = 0;
    __syncthreads();
    u32 place = 0;
    if (own < tokens) {
        for (u32 other = 0; other < tokens; ++other)
            place += given[other] < key || (given[other] == key && other < own);
        sorted[place] = key;
    }
    __syncthreads();

    FUSED_ROLLED
    for (u64 col = own * RUN; col < cols; col += blockDim.x * RUN) {
        const Run<Acc> run = row.run(col);
        const u32 pending = run.at_least(sorted[0]);
        if (pending == 0) continue;
        u32 below[RUN] = {};
        FUSED_ROLLED
        for (u32 step = bins / 2; step > 0; step /= 2) {
            FUSED_UNROLL
            for (int i = 0; i < RUN; ++i) below[i] += sorted[below[i] + step - 1] < run.values[i] ? step : 0;
        }
        FUSED_UNROLL
        for (int i = 0; i < RUN; ++i) {
            if (pending >> i & 1) atomicAdd(&counts[below[i]], 1);
        }
    }
    __syncthreads();

    if (own >= tokens) return;
    u32 rank = 1;
    for (u32 bin = place + 1; bin <= tokens; ++bin) rank += counts[bin];
    const u64 at = row.index * params.options.tokens + first + own;
    data<u32>(params[TOKEN_RANKS])[at] = u64(id) < cols ? rank : 0;
    data<Acc>(params[TOKEN_LOGPROBS])[at] = row.log_probability(logit);
}

}  // namespace fused::log_probs
