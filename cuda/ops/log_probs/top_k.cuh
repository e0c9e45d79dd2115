// The k largest logits of a row in order, by one block.
//
// If the row's chunks are ranked by their max, with ties to the earlier, the top k logits lie in the top k chunks. So
// it finds those from the saved maxima, and then reads only them.
#pragma once

#include "candidate.cuh"

namespace fused::log_probs {

// The best k of a stream. It collects what beats the bar, and when it is full, a sort raises the bar.
template <class Acc> struct Best {
    // Up to this length, comparing all pairs is faster than the barriers of a bitonic sort.
    static constexpr u32 SHORT_LIST = 256;

    Candidate<Acc>* const list;
    // The capacity is a power of two, and at least 2k.
    const u32 k, capacity;
    Candidate<Acc> bar;

    static FUSED_INLINE u32& count() {
        __shared__ u32 memory;
        return memory;
    }

    // Leaves the best of `len` candidates in order, and gives their number. `load(nth)` gives the run that starts at
    // one of them. It stops where `has_more(nth)` fails.
    template <class F, class G> FUSED_INLINE u32 collect(u32 len, F load, G has_more) {
        if (threadIdx.x == 0) count() = 0;
        __syncthreads();
        FUSED_ROLLED
        for (u32 first = 0; first < len && has_more(first); first += RUN * blockDim.x) {
            const u32 nth = first + RUN * threadIdx.x;
            Run<Acc> run = nth < len ? load(nth) : Run<Acc>{};
            // With no bar yet, each thread's best alone sets a high one.
            bool takes_best = first == 0 && bar.value == -inf<Acc>;
            FUSED_ROLLED
            for (;; takes_best = false) {
                run.pending = run.at_least(bar.value);
                add(run, takes_best ? run.first_best() : run.pending);
                if (!__syncthreads_or(run.pending)) break;
                sort();
            }
        }
        return sort();
    }

  private:
    // Those for which there is no room stay pending.
    FUSED_INLINE void add(Run<Acc>& run, u32 bits) const {
        FUSED_ROLLED
        for (; bits != 0; bits &= bits - 1) {
            const Candidate<Acc> candidate = run[__ffs(bits) - 1];
            if (candidate.beats(bar)) {
                const u32 place = atomicAdd(&count(), 1);
                if (place >= capacity) return;
                list[place] = candidate;
            }
            run.pending ^= bits & -bits;
        }
    }

    FUSED_INLINE u32 sort() {
        const u32 len = min(count(), capacity);
        if (len <= min(blockDim.x, SHORT_LIST)) sort_by_rank(len);
        else bitonic_sort(len);
        if (threadIdx.x == 0) count() = min(len, k);
        if (len >= k) bar = list[k - 1];
        __syncthreads();
        return min(len, k);
    }

    FUSED_INLINE void sort_by_rank(u32 len) const {
        const Candidate<Acc> own = threadIdx.x < len ? list[threadIdx.x] : Candidate<Acc>::none();
        u32 rank = 0;
        const u32 others = threadIdx.x < len ? len : 0;
        _Pragma("unroll 8")
        for (u32 other = 0; other < others; ++other) rank += list[other].beats(own);
        __syncthreads();
        if (threadIdx.x < len) list[rank] = own;
        __syncthreads();
    }

    // Each comparison puts the better first, so the missing end of the list needs no padding.
    FUSED_INLINE void bitonic_sort(u32 len) const {
        FUSED_ROLLED
        for (u32 half = 1; half < len; half *= 2) {
            FUSED_ROLLED
            for (u32 distance = half; distance > 0; distance /= 2) {
                FUSED_ROLLED
                for (u32 pair = threadIdx.x; pair < len; pair += blockDim.x) {
                    const u32 a = 2 * pair - (pair & (distance - 1));
                    const u32 b = a ^ (distance == half ? 2 * half - 1 : distance);
                    if (a >= len) break;
                    if (b >= len) continue;
                    const Candidate<Acc> first = list[a], second = list[b];
                    if (second.beats(first)) list[a] = second, list[b] = first;
                }
                __syncthreads();
            }
        }
    }
};

// Shared memory has two lists, of chunks and of logits.
template <class T> FUSED_INLINE void top_k(const Params<Accumulator<T>>& params) {
    using Acc = Accumulator<T>;
    using Entry = Candidate<Acc>;
    const Options<Acc>& options = params.options;
    const u32 cols = params.geometry.cols, k = options.top_k, capacity = options.top_k_capacity;
    const int chunk_log2 = 31 - __clz(options.chunk);
    const WalkedRow<T> row = {params, blockIdx.x};
    const Acc* const maxima = data<Acc>(params[CHUNK_MAXIMA]) + blockIdx.x * params[CHUNK_MAXIMA].step;

    Best<Acc> chunks = {reinterpret_cast<Entry*>(shared_memory), k, capacity, Entry::none()};
    const u32 all = ((cols - 1) >> chunk_log2) + 1;
    const auto load_maxima = [&](u32 nth) { return Run<Acc>::load(maxima, 1, nth, all, options.chunk); };
    const u32 count = chunks.collect(all, load_maxima, [](u32) { return true; });

    // The k chunks have k logits that beat the end of the last.
    Best<Acc> top = {chunks.list + capacity, k, capacity, chunks.bar};
    top.bar.id = min(u64(top.bar.id) + options.chunk, u64(cols));
    const auto load_logits = [&](u32 nth) {
        return row.run(chunks.list[nth >> chunk_log2].id + (nth & (options.chunk - 1)));
    };
    top.collect(count << chunk_log2, load_logits,
                [&](u32 nth) { return chunks.list[nth >> chunk_log2].beats(top.bar); });

    for (u32 nth = threadIdx.x; nth < k; nth += blockDim.x) row.write_top(nth, top.list[nth]);
}

}  // namespace fused::log_probs
