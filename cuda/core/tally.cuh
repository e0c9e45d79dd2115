// How the losses of rows become their sum or mean with no value for each row in memory.
//
// Each warp that finishes rows leaves one tally. A small kernel adds those up, in as many launches as it takes.
#pragma once

#include "team.cuh"

namespace fused {

template <class W> struct alignas(2 * sizeof(W)) Tally {
    W loss = 0, weight = 0;

    FUSED_INLINE void operator+=(Tally other) { loss += other.loss, weight += other.weight; }

    FUSED_INLINE Tally of_warp() const {
        Tally sum = *this;
        FUSED_UNROLL
        for (int distance = 1; distance < 32; distance *= 2)
            sum += exchange(sum, [=](u32 word) { return __shfl_xor_sync(~0u, word, distance); });
        return sum;
    }

    // The first `warps` of each block call it, with all their threads.
    FUSED_INLINE void save(const Params& params, u32 warps) const {
        const Tally sum = of_warp();
        if (threadIdx.x % 32 == 0) params[PARTIALS_OUT].as<Tally>()[u64(blockIdx.x) * warps + threadIdx.x / 32] = sum;
    }
};

// A block adds up `piece_cols` of the `cols` tallies. If that is all of them, it writes the result.
template <class W> FUSED_INLINE void add_tallies(const Params& params, int result_slot) {
    const i64 first = blockIdx.x * params.walk.piece_cols;
    const int count = min(params.walk.cols - first, params.walk.piece_cols);
    const Tally<W>* const tallies = params[PARTIALS_IN].as<Tally<W>>() + first;
    Tally<W>* const of_warps = reinterpret_cast<Tally<W>*>(shared_memory);
    constexpr int AT_ONCE = 8;

    Tally<W> sum;
    FUSED_ROLLED
    for (int at = threadIdx.x; at < count; at += AT_ONCE * blockDim.x) {
        Tally<W> parts[AT_ONCE];
        FUSED_UNROLL
        for (int u = 0; u < AT_ONCE; ++u) {
            if (at + u * blockDim.x < count) parts[u] = tallies[at + u * blockDim.x];
        }
        FUSED_UNROLL
        for (const Tally<W>& part : parts) sum += part;
    }
    sum = sum.of_warp();
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = sum;
    __syncthreads();
    if (threadIdx.x >= 32) return;
    sum = threadIdx.x < blockDim.x / 32 ? of_warps[threadIdx.x] : Tally<W>{};
    if (gridDim.x > 1) return sum.save(params, 1);

    sum = sum.of_warp();
    if (params.options.has(flag::MEAN)) sum.loss = sum.weight == 0 ? 0 : sum.loss / sum.weight;
    if (threadIdx.x == 0) *params[result_slot].as<W>() = sum.loss;
}

}  // namespace fused
