// The sum or mean of the rows' losses, without writing a loss for each row to memory.
//
// Each warp of the loss kernel writes one partial loss. This small kernel adds them up, in as many launches as it
// takes.
#pragma once

#include "../sum.cuh"
#include "row.cuh"

namespace fused::loss {

// The sum of any number of partial losses.
template <class Acc> struct alignas(16) LossSum {
    Sum<Acc> loss = {}, weight = {};

    FUSED_INLINE void operator+=(LossSum other) { loss = loss + other.loss, weight = weight + other.weight; }
    FUSED_INLINE void operator+=(PartialLoss<Acc> one) {
        *this += LossSum{Sum<Acc>::of(one.loss), Sum<Acc>::of(one.weight)};
    }
};

// A thread's share of the sum of its block's `split_cols` partials.
template <class Acc, class Partial> FUSED_INLINE LossSum<Acc> add_partials(const Params<Acc>& params) {
    constexpr int UNROLL = 64 / sizeof(Partial);
    const i64 first = blockIdx.x * params.geometry.split_cols;
    const int count = min(params.geometry.cols - first, params.geometry.split_cols);
    const Partial* const from = data<Partial>(params.partials_in) + first;

    LossSum<Acc> sum;
    FUSED_ROLLED
    for (int at = threadIdx.x; at < count; at += UNROLL * blockDim.x) {
        Partial partials[UNROLL];
        FUSED_UNROLL
        for (int u = 0; u < UNROLL; ++u) {
            if (at + u * blockDim.x < count) partials[u] = from[at + u * blockDim.x];
        }
        FUSED_UNROLL
        for (const Partial& partial : partials) sum += partial;
    }
    return sum;
}

// Adds up partial losses, or the sums from an earlier launch. A launch of one block writes the result.
template <class Acc> FUSED_INLINE void sum_losses(const Params<Acc>& params) {
    static_assert(sizeof(PartialLoss<Acc>) == PARTIAL_VALUES * sizeof(Acc) &&
                  sizeof(LossSum<Acc>) == SUM_VALUES * sizeof(Acc));
    LossSum<Acc>* const warp_sums = reinterpret_cast<LossSum<Acc>*>(shared_memory);
    LossSum<Acc> sum = warp_sum(params.geometry.phases.fold ? add_partials<Acc, PartialLoss<Acc>>(params)
                                                            : add_partials<Acc, LossSum<Acc>>(params));
    if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = sum;
    __syncthreads();
    if (threadIdx.x >= 32) return;
    sum = warp_sum(threadIdx.x < blockDim.x / 32 ? warp_sums[threadIdx.x] : LossSum<Acc>{});
    if (threadIdx.x > 0) return;

    if (gridDim.x > 1) data<LossSum<Acc>>(params.partials_out)[blockIdx.x] = sum;
    else *data<Acc>(params[LOSSES]) = sum.loss.divided_by(params.options.mean ? sum.weight : Sum<Acc>::of(SHRINK<Acc>));
}

}  // namespace fused::loss
