// How the threads that share a row pool what a pass found. In each block, the first warp gets the whole row's result
// and draws the conclusion. If all warps did, that would take longer than the passes.
#pragma once

#include "../../core/cluster_reduce.cuh"
#include "request.cuh"

namespace fused::sample {

constexpr int WARPS = BLOCK_THREADS / 32;

// The largest key with the first id that has it, and the least key.
template <class Key> struct alignas(16) Extremes {
    Key high = 0, low = ~Key(0);
    u32 id = ~0u;

    FUSED_INLINE Extremes over_warp() const {
        const Key highest = warp_max(high);
        return {highest, warp_min(low), warp_min(high == highest ? id : ~0u)};
    }
};

struct alignas(8) Sum {
    u64 mass = 0;

    FUSED_INLINE Sum over_warp() const { return {warp_sum(mass)}; }
};

// Bins of 64 bits, from atomics of 32. Each lane has its own copy, so that even equal scores cause no bank conflict.
struct Histogram {
    // The threads that add up the copies of two bins.
    static constexpr int PAIR_THREADS = 2 * BLOCK_THREADS / BINS;
    static_assert(PAIR_THREADS * 4 == 2 * 32);

    u32 low[BINS][32], high[BINS][32];

    FUSED_INLINE void add(const u32 (&bins)[N], const u32 (&amounts)[N]) {
        FUSED_UNROLL
        for (int i = 0; i < N; ++i) atomicAdd(&low[bins[i]][threadIdx.x % 32], amounts[i]);
    }

    FUSED_INLINE void add(const u32 (&bins)[N], const u64 (&amounts)[N]) {
        u32 earlier[N];
        FUSED_UNROLL
        for (int i = 0; i < N; ++i) earlier[i] = atomicAdd(&low[bins[i]][threadIdx.x % 32], u32(amounts[i]));
        FUSED_UNROLL
        for (int i = 0; i < N; ++i) atomicAdd(&high[bins[i]][threadIdx.x % 32], (amounts[i] + earlier[i]) >> 32);
    }

    FUSED_INLINE void clear() { own(low) = own(high) = {}; }

    // The totals of the pair `threadIdx.x / PAIR_THREADS`.
    FUSED_INLINE ulonglong2 pair() {
        const uint4 lows = own(low), highs = own(high);
        u64 sum = u64(lows.x) + lows.y + lows.z + lows.w + (u64(highs.x + highs.y + highs.z + highs.w) << 32);
        FUSED_UNROLL
        for (int distance = 1; distance < PAIR_THREADS / 2; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
        const u64 other = __shfl_xor_sync(~0u, sum, PAIR_THREADS / 2);
        return threadIdx.x & PAIR_THREADS / 2 ? ulonglong2{other, sum} : ulonglong2{sum, other};
    }

  private:
    static FUSED_INLINE uint4& own(u32 (&words)[BINS][32]) { return reinterpret_cast<uint4*>(words)[threadIdx.x]; }
};

struct Exchange {
    // Room for `Extremes` or a `Sum`.
    struct Room {
        uint4 words[2];

        template <class State> FUSED_INLINE State& as() { return *reinterpret_cast<State*>(words); }
    };

    // What each block sends to all, itself included.
    struct Message {
        ulonglong2 pairs[BINS / 2];
        Room state;
    };
    static_assert(sizeof(Message) == MESSAGE_BYTES && sizeof(Histogram) == HISTOGRAM_BYTES);

    // Calls use two barriers and two sets of messages in turn. No block gets two calls ahead of another, since it needs
    // that block's message.
    struct Shared {
        u64 barriers[2];
        Room of_warp[WARPS];
    };

    const bool is_cluster;
    u32 calls = 0;

    // Dynamic shared memory has the histogram and the messages, and then the scores.
    static FUSED_INLINE Histogram& histogram() { return *reinterpret_cast<Histogram*>(shared_memory); }
    static FUSED_INLINE Message* messages(u32 set) {
        return reinterpret_cast<Message*>(&histogram() + 1) + set * gridDim.y;
    }
    static FUSED_INLINE uint4* end() { return reinterpret_cast<uint4*>(messages(2)); }

    FUSED_INLINE void init() const {
        if (is_cluster) ClusterReduce{shared().barriers}.init(2);
        histogram().clear();
    }

    // The first warp calls `conclude(the row's state)`, and all threads see what that writes to shared memory. With
    // `WithBins`, the histogram is pooled too, and cleared.
    template <bool WithBins, class State, class F> FUSED_INLINE void pool(State own, F conclude) {
        const u32 lane = threadIdx.x % 32;
        own = own.over_warp();
        if (lane == 0) shared().of_warp[threadIdx.x / 32].as<State>() = own;
        __syncthreads();

        const ClusterReduce link = {shared().barriers + calls % 2};
        if (is_cluster) link.expect(gridDim.y * (sizeof(State) + WithBins * sizeof(Message::pairs)));
        if (is_cluster && calls == 0) ClusterReduce::wait_for_init();
        const auto send = [&](u32 block, auto& field, const auto& value) {
            if (block >= gridDim.y) return;
            if (is_cluster) link.send(block, &field, value);
            else field = value;
        };
        Message& message = messages(calls % 2)[blockIdx.y];
        if constexpr (WithBins) {
            constexpr int THREADS = Histogram::PAIR_THREADS;
            send(threadIdx.x % THREADS, message.pairs[threadIdx.x / THREADS], histogram().pair());
            histogram().clear();
            if (!is_cluster) __syncthreads();
        }
        if (threadIdx.x < 32) {
            send(lane, message.state.as<State>(), of_warp<State>(lane, WARPS).over_warp());
            if (is_cluster) link.wait_for_states(calls / 2 % 2);
            __syncwarp();
            conclude(of_block<State>(lane, gridDim.y).over_warp());
        }
        ++calls;
        __syncthreads();
    }

    // The rest is for `conclude`. The state of one warp of this block, or of one block, if it is below `end`.
    template <class State> FUSED_INLINE State of_warp(u32 warp, u32 end) const {
        return warp < end ? shared().of_warp[warp].as<State>() : State{};
    }

    template <class State> FUSED_INLINE State of_block(u32 block, u32 end) const {
        return block < end ? messages(calls % 2)[block].state.as<State>() : State{};
    }

    // Each lane has two bins.
    FUSED_INLINE ulonglong2 lane_bins() const {
        ulonglong2 sums = {};
        _Pragma("unroll 4")
        for (u32 block = 0; block < gridDim.y; ++block) {
            const ulonglong2 pair = messages(calls % 2)[block].pairs[threadIdx.x];
            sums.x += pair.x, sums.y += pair.y;
        }
        return sums;
    }

  private:
    static FUSED_INLINE Shared& shared() {
        __shared__ Shared memory;
        return memory;
    }
};

}  // namespace fused::sample
