// How a cluster turns its blocks' sums for many rows into results that all of them have.
//
// The sums are too many to send to every block. So each row has an owner, which adds them up and sends the result.
#pragma once

#include "../../core/cluster_reduce.cuh"
#include "sums.cuh"

namespace fused::norm {

template <bool Gradient> struct ClusterResults {
    struct alignas(16) Message {
        RowSums<Gradient> sums;
    };

    const Options<f32>& options;
    u32 calls = 0;

    // For the sums, and for the results.
    static FUSED_INLINE u64* barriers() {
        __shared__ u64 memory[2];
        return memory;
    }

    FUSED_INLINE void init() const { ClusterReduce{barriers()}.init(2); }

    // Each of the first `rows` threads gives a row's sums and its first element. The whole block must call it, once it
    // has finished with the last results, and pass a barrier before it reads the new ones.
    FUSED_INLINE void operator()(RowResult* results, u32 rows, const RowSums<Gradient>& sums, f32 first) {
        const ClusterReduce to_owner = {barriers()}, to_all = {barriers() + 1};
        const u32 blocks = gridDim.y, own = blockIdx.y, parity = calls % 2;
        const auto round_down = [&](u32 count) { return (count * options.blocking.splits_reciprocal >> 24) * blocks; };
        const u32 arriving = round_down(rows + blocks - 1 - own);
        // Two buffers in turn, since a block that has its results may send more sums while another's are still being
        // computed. The rows' first elements follow them.
        const u32 room = options.blocking.block_groups + blocks;
        Message* const buffers = reinterpret_cast<Message*>(shared_memory + options.blocking.messages_offset);
        Message* const messages = buffers + parity * room;
        f32* const firsts = reinterpret_cast<f32*>(buffers + 2 * room);
        to_owner.expect(arriving * sizeof(Message));
        to_all.expect(rows * sizeof(RowResult));
        if (calls++ == 0) ClusterReduce::wait_for_init();
        if (threadIdx.x < rows) {
            const u32 start = round_down(threadIdx.x);
            to_owner.send(threadIdx.x - start, messages + start + own, Message{sums});
            firsts[threadIdx.x] = first;
        }
        __syncthreads();

        // The first thread waits even if the block owns no row: a barrier must be waited for before it is used again.
        if (threadIdx.x == 0 || threadIdx.x < arriving) to_owner.wait_for_states(parity);
        // A thread for each row of this block and each block to send it to.
        FUSED_ROLLED
        for (u32 nth = threadIdx.x; nth < arriving; nth += blockDim.x) {
            const u32 start = round_down(nth), block = nth - start, row = start + own;
            RowSums<Gradient> total = {};
            _Pragma("unroll 4")
            for (u32 other = 0; other < blocks; ++other) total += messages[start + other].sums;
            to_all.send(block, results + row, RowResult::of(total, firsts[row], options));
        }
        if (threadIdx.x == 0) to_all.wait_for_states(parity);
    }
};

}  // namespace fused::norm
