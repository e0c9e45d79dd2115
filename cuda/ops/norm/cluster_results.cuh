// How a cluster turns its blocks' sums for many rows into results that all of them have.
//
// The sums are too many to send to every block. So each row has an owner, which adds them up and sends the result.
#pragma once

#include "../../core/cluster_reduce.cuh"
#include "sums.cuh"

namespace fused::norm {

template <bool Gradient> struct ClusterResults {
    static constexpr int MOST_BLOCKS = 16;

    struct alignas(16) Message {
        RowSums<Gradient> sums;
    };

    struct Shared {
        // For the sums, and for the results.
        u64 barriers[2];
        // Two in turn, since a block that has its results may send more sums while another's are still being computed.
        Message messages[2][COLUMN_GROUPS + MOST_BLOCKS];
        f32 firsts[COLUMN_GROUPS];
    };

    static_assert(sizeof(Shared) <= CLUSTER_BYTES && CLUSTER_BYTES % 16 == 0);

    // Where its part of dynamic shared memory ends.
    uint4* const end;
    u32 calls = 0;

    FUSED_INLINE Shared& shared() const { return *reinterpret_cast<Shared*>(end - CLUSTER_BYTES / 16); }

    FUSED_INLINE void init() const { ClusterReduce{shared().barriers}.init(2); }

    // Each of the first `rows` threads gives a row's sums and its first element. The whole block must call it, once it
    // has finished with the last results.
    FUSED_INLINE void operator()(RowResult* results, u32 rows, const RowSums<Gradient>& sums, f32 first,
                                 const Options<f32>& options) {
        const ClusterReduce to_owner = {shared().barriers}, to_all = {shared().barriers + 1};
        const u32 blocks = gridDim.y, own = blockIdx.y, parity = calls % 2;
        const u32 arriving = (rows + blocks - 1 - own) / blocks * blocks;
        Message* const messages = shared().messages[parity];
        to_owner.expect(arriving * sizeof(Message));
        to_all.expect(rows * sizeof(RowResult));
        if (calls++ == 0) ClusterReduce::wait_for_init();
        if (threadIdx.x < rows) {
            const u32 owner = threadIdx.x % blocks;
            to_owner.send(owner, messages + (threadIdx.x - owner + own), Message{sums});
            shared().firsts[threadIdx.x] = first;
        }
        __syncthreads();

        // The first thread waits even if the block owns no row: a barrier must be waited for before it is used again.
        if (threadIdx.x == 0 || threadIdx.x < arriving) to_owner.wait_for_states(parity);
        // A thread for each row of this block and each block to send it to.
        FUSED_ROLLED
        for (u32 nth = threadIdx.x; nth < arriving; nth += blockDim.x) {
            const u32 block = nth % blocks, start = nth - block, row = start + own;
            RowSums<Gradient> total = {};
            _Pragma("unroll 4")
            for (u32 other = 0; other < blocks; ++other) total += messages[start + other].sums;
            to_all.send(block, results + row, RowResult::of(total, shared().firsts[row], options));
        }
        to_all.wait_for_states(parity);
    }
};

}  // namespace fused::norm
