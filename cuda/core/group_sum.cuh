// Sums over the threads that share a row, for kernels that reduce more than once. Every thread gets the same bits.
#pragma once

#include "row_group.cuh"

namespace fused {

// Over each aligned run of `lanes` lanes, a power of two. All lanes of the warp must call it.
template <class T, int N> FUSED_INLINE void sum_over_lanes(T (&values)[N], int lanes) {
    const auto exchange = [&](int distance) {
        FUSED_UNROLL
        for (T& value : values) value += __shfl_xor_sync(~0u, value, distance);
    };
    // The branches would take longer than the shuffles.
    if (lanes >= 32) {
        FUSED_UNROLL
        for (int distance = 1; distance < 32; distance *= 2) exchange(distance);
    } else {
        FUSED_UNROLL
        for (int distance = 1; distance < 16 && distance < lanes; distance *= 2) exchange(distance);
    }
}

// The sums of one warp or block, in shared memory.
template <class T, int N> struct alignas(N * sizeof(T) % 16 == 0 ? 16 : N * sizeof(T) % 8 == 0 ? 8 : 4) PartialSums {
    static constexpr int MOST = 16;

    T at[N];

    static FUSED_INLINE PartialSums of(const T (&sums)[N]) {
        PartialSums partial;
        memcpy(partial.at, sums, sizeof(sums));
        return partial;
    }

    // Each thread adds up a few by itself. For more, each warp takes as few lanes as it needs.
    static FUSED_INLINE void gather(const PartialSums* partials, int count, T (&sums)[N]) {
        if (count <= 4) {
            const PartialSums first = partials[0];
            memcpy(sums, first.at, sizeof(sums));
            FUSED_UNROLL
            for (int nth = 1; nth < 4; ++nth) {
                const PartialSums other = nth < count ? partials[nth] : PartialSums{};
                FUSED_UNROLL
                for (int n = 0; n < N; ++n) sums[n] += other.at[n];
            }
            return;
        }
        const int lanes = 1 << (32 - __clz(count - 1)), nth = threadIdx.x & (lanes - 1);
        const PartialSums own = nth < count ? partials[nth] : PartialSums{};
        memcpy(sums, own.at, sizeof(sums));
        sum_over_lanes(sums, lanes);
    }
};

// A block is a whole number of groups. Each is a power of two within a warp, or whole warps. A group of several warps
// is the whole block unless it `SharesBlock`, which takes so many barriers that only four blocks fit an SM.
template <bool SharesBlock> struct GroupSum {
    const int threads, index, rank;
    // Calls use two buffers in turn. So a warp that is ahead cannot overwrite sums that another has yet to read.
    int buffer = 0;

    FUSED_INLINE explicit GroupSum(const Geometry& geometry)
        : threads(geometry.threads_per_row),
          index(__umulhi(threadIdx.x << 8, geometry.threads_reciprocal)),
          rank(threadIdx.x - index * threads) {}

    template <int N> FUSED_INLINE void operator()(f32 (&sums)[N]) {
        using Partial = PartialSums<f32, N>;
        __shared__ Partial of_warp[2][Partial::MOST];
        sum_over_lanes(sums, threads);
        if (threads <= 32) return;
        buffer ^= 1;
        if (threadIdx.x % 32 == 0) of_warp[buffer][threadIdx.x / 32] = Partial::of(sums);
        // With a barrier for each group, one can load while another computes.
        if constexpr (SharesBlock) asm volatile("bar.sync %0, %1;" ::"r"(1 + index), "r"(threads) : "memory");
        else __syncthreads();
        Partial::gather(of_warp[buffer] + u32(index * threads) / 32, u32(threads) / 32, sums);
    }
};

// Continues a `GroupSum` of a whole block over its cluster. Every block must first call `init`.
template <class T, int N> struct ClusterSum {
    using Partial = PartialSums<T, N>;

    // Two of each in turn. No block gets two calls ahead, since it needs the sums of the slowest.
    struct Shared {
        u64 barriers[2];
        Partial of_block[2][Partial::MOST];
    };

    u32 calls = 0;

    static FUSED_INLINE Shared& shared() {
        __shared__ Shared memory;
        return memory;
    }

    FUSED_INLINE void init() const { ClusterReduce{shared().barriers}.init(2); }

    FUSED_INLINE void operator()(T (&sums)[N]) {
        const ClusterReduce exchange = {shared().barriers + calls % 2};
        Partial* const partials = shared().of_block[calls % 2];
        exchange.expect(gridDim.y * sizeof(Partial));
        if (calls == 0) ClusterReduce::wait_for_init();
        if (threadIdx.x < gridDim.y) exchange.send(threadIdx.x, partials + blockIdx.y, Partial::of(sums));
        exchange.wait_for_states(calls++ / 2 % 2);
        Partial::gather(partials, gridDim.y, sums);
    }
};

}  // namespace fused
