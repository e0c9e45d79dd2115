// The k largest logits of a row, by one block, at a cost that does not depend on the values.
//
// Order ranges of the row by their max, and the earlier first among equals. The top k elements then
// lie in the top k ranges. So each round cuts the ranges that are left into one for each thread, and
// keeps the top k of those, until they are single elements. Ranges of whole chunks are not read.
#pragma once

#include "log_probs.cuh"

namespace fused {

template <class W> struct alignas(2 * sizeof(W)) Candidate {
    W max;
    u32 start;

    FUSED_INLINE bool beats(Candidate other) const { return max > other.max || (max == other.max && start < other.start); }
};

// The block is a power of two, and at least 2k. Its shared memory holds a candidate for each thread, and k more.
template <class T> FUSED_INLINE void top_k(const Params& params) {
    using namespace log_probs;
    using W = Wide<T>;
    const Options& options = params.options;
    const u64 cols = params.walk.cols, chunk = options.chunk;
    const u32 k = options.top_k, thread = threadIdx.x;
    Candidate<W>* const candidates = reinterpret_cast<Candidate<W>*>(shared_memory);
    Candidate<W>* const leaders = candidates + blockDim.x;

    const T* const logits = params[X].as<T>() + locate<X>(params, blockIdx.x)[0];
    const i64 step = params[X].step;
    const W* const maxima = params[CHUNK_MAXIMA].as<W>() + blockIdx.x * params[CHUNK_MAXIMA].step;

    u64 length = 1ull << (64 - __clzll(cols - 1));
    u32 count = 1;
    bool first = true;
    do {
        const u32 most = 1u << (31 - __clz(blockDim.x / count));
        const u64 cut = max(length / most, length > chunk ? chunk : 1);
        const u32 parts = length / cut, entered = first ? (cols + cut - 1) / cut : count * parts;

        Candidate<W> own = {-inf<W>, 0};
        if (thread < entered) {
            const u64 start = (first ? 0 : leaders[thread / parts].start) + thread % parts * cut, end = min(start + cut, cols);
            own.start = start;
            if (cut >= chunk) {
                for (u64 at = start; at < end; at += chunk) own.max = fmax(own.max, maxima[at / chunk]);
            } else {
                const T* from = logits + start * step;
                _Pragma("unroll 16")
                for (int at = 0; at < i64(end - start); ++at) own.max = fmax(own.max, W(from[at * step]));
            }
            candidates[thread] = own;
        }
        // Also keeps the leaders from being replaced while they are read.
        __syncthreads();
        if (thread < entered) {
            u32 place = 0;
            _Pragma("unroll 8")
            for (u32 other = 0; other < entered; ++other) place += candidates[other].beats(own);
            if (place < k) leaders[place] = own;
        }
        __syncthreads();
        length = cut, count = min(k, entered), first = false;
    } while (length > 1);

    if (thread >= k) return;
    const u32 id = leaders[thread].start;
    const FinishedRow<W> finished = params[FINISHED_ROWS].as<FinishedRow<W>>()[blockIdx.x];
    const u64 at = u64(blockIdx.x) * k + thread;
    params[TOP_IDS].as<u32>()[at] = id;
    params[TOP_LOGPROBS].as<W>()[at] = finished.log_probability(options, W(logits[id * step]));
}

}  // namespace fused
