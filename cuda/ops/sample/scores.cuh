// A row's scores: its logits after the bitmask, the bias and the penalties. A dropped token's is −inf.
//
// The blocks of a cluster, and their warps, each take a run of consecutive tokens. They keep the scores in shared
// memory, as `Held`. If that is void, every pass computes them again.
#pragma once

#include "request.cuh"

namespace fused::sample {

// With an index that is not a constant, `pack[i]` would move the pack to local memory.
template <class Acc> FUSED_INLINE Acc element(const Pack<Acc, N>& pack, int i) {
    const Acc even = i & 2 ? pack[2] : pack[0], odd = i & 2 ? pack[3] : pack[1];
    return i & 1 ? odd : even;
}

template <class T, class Held> struct Scores {
    using Acc = Accumulator<T>;
    using Values = Pack<Acc, N>;
    static constexpr bool IS_HELD = !std::is_void_v<Held>;
    // Halves could not hold what the lists make of a logit.
    static constexpr bool TAKES_LISTS = !IS_HELD || std::is_same_v<Held, f32>;
    // The packs that a thread loads at once.
    static constexpr int BATCH = 24 / sizeof(T);

    const Params<Acc>& params;
    const Request<Acc>& request;
    const Coord coord;
    uint4* const cache;
    const Options<Acc>& options = params.options;
    const u32 steps = options.steps, block_cols = steps * BLOCK_THREADS * N, block_first = blockIdx.y * block_cols;
    const u32 warp_first = block_first + threadIdx.x / 32 * steps * 32 * N;
    const u64 logits = params[X].address + offset(X) * sizeof(T);
    const u64 bitmask = params[ALLOWED].address + offset(ALLOWED) * sizeof(u32);
    const i64 bias_start = offset(BIAS_VALUES);

    FUSED_INLINE i64 offset(int slot) const { return params.has(slot) ? coord.offset(params.geometry, slot) : 0; }

    // Of the thread's pack in each step.
    FUSED_INLINE u32 col(u32 step) const { return warp_first + (step * 32 + threadIdx.x % 32) * N; }

    // Calls `visit(column, scores)` for each of the thread's packs. All threads must call it, before anything else.
    template <class F> FUSED_INLINE void load(F visit) const {
        if (IS_HELD && params[X].step == 1) {
            const Range own = {int(block_first), int(min(block_first + block_cols, options.candidates))};
            RowView<T>{params[X], logits}.prefetch(own, threadIdx.x);
        }
        if (has_lists()) count_occurrences();
        // Nearly every warp has only whole, aligned packs, which need no checks.
        const bool is_whole = is_aligned() && warp_first + steps * 32 * N <= options.candidates;
        const auto edited = [&](u32 at, const Inputs& inputs) { return compute(at, inputs); };
        if (is_whole && !params.has(ALLOWED) && !has_lists()) {
            load_batches<BATCH>([&](u32 at) { return whole_pack(at); }, [](u32, auto pack) { return pack; }, visit);
        } else if (IS_HELD && is_whole && (!params.has(ALLOWED) || params[ALLOWED].step == 1)) {
            const auto fetch_whole = [&](u32 at) {
                return Inputs{whole_pack(at),
                              params.has(ALLOWED) ? *global_ptr<u32>(add_bytes(bitmask, at / 32, 4)) : ~0u};
            };
            load_batches<BATCH / 2>(fetch_whole, edited, visit);
        } else {
            load_batches<4>([&](u32 at) { return fetch(at); }, edited, visit);
        }
    }

    // The pack at a column of this warp's.
    FUSED_INLINE Values operator[](u32 at) const {
        if constexpr (IS_HELD) return converted<Acc>(Slot(*slot(at)).pack);
        else return compute(at, fetch(at));
    }

    FUSED_INLINE bool has_lists() const { return TAKES_LISTS && options.has_lists; }

    // A set of the thread's packs is a bitmask. In a row that is not held, a bit may stand for several.
    template <class F> FUSED_INLINE void for_each_pack(u32 set, F visit) const {
        const u32 per_bit = steps_per_bit();
        FUSED_ROLLED
        for (u32 rest = set, bit; rest != 0; rest ^= bit) {
            const u32 nth = 31 - __clz(rest), first = nth * per_bit;
            bit = 1u << nth;
            FUSED_ROLLED
            for (u32 step = first; step == first || !IS_HELD && step < min(first + per_bit, steps); ++step)
                visit((*this)[col(step)], bit);
        }
    }

    FUSED_INLINE u32 all() const { return ~0u >> 31 - (steps - 1) / steps_per_bit(); }

    // Those of a set's packs that have a score from `low` to `high`. Few do, so later passes are short.
    FUSED_INLINE u32 packs_between(u32 set, Acc low, Acc high) const {
        u32 found = 0;
        for_each_pack(set, [&](const Values& scores, u32 bit) {
            bool any = false;
            FUSED_UNROLL
            for (int i = 0; i < N; ++i) any |= scores[i] >= low & scores[i] <= high;
            if (any) found |= bit;
        });
        return found;
    }

  private:
    struct Inputs {
        Pack<T, N> logits;
        u32 bitmask;
    };

    using Stored = Pack<std::conditional_t<IS_HELD, Held, f32>, N>;
    struct alignas(sizeof(Stored)) Slot {
        Stored pack;
    };

    FUSED_INLINE Slot* slot(u32 at) const { return reinterpret_cast<Slot*>(cache) + (at - block_first) / N; }
    FUSED_INLINE u32 steps_per_bit() const { return IS_HELD ? 1 : (steps + 31) / 32; }
    FUSED_INLINE bool is_aligned() const { return params[X].step == 1 && logits % Pack<T, N>::ALIGNMENT == 0; }

    template <class To, class From> static FUSED_INLINE Pack<To, N> converted(const Pack<From, N>& pack) {
        if constexpr (std::is_same_v<To, From>) return pack;
        else return Pack<To, N>::of([&](int i) { return pack[i]; });
    }

    template <int Count, class F, class G, class H> FUSED_INLINE void load_batches(F fetch, G compute, H visit) const {
        FUSED_ROLLED
        for (u32 first = 0; first < steps; first += Count) {
            decltype(fetch(0)) inputs[Count] = {};
            FUSED_UNROLL
            for (int nth = 0; nth < Count; ++nth) {
                if (first + nth < steps) inputs[nth] = fetch(col(first + nth));
            }
            FUSED_UNROLL
            for (int nth = 0; nth < Count && first + nth < steps; ++nth) {
                const u32 at = col(first + nth);
                const auto scores = compute(at, inputs[nth]);
                if constexpr (IS_HELD) *slot(at) = {converted<Held>(scores)};
                visit(at, converted<Acc>(scores));
            }
        }
    }

    // A word for each of the block's tokens, as src/kernels/sample/mod.rs describes. In a held row, the scores then
    // take their place.
    FUSED_INLINE u32* occurrences() const {
        if constexpr (IS_HELD) return reinterpret_cast<u32*>(cache);
        else return data<u32>(params[OCCURRENCES]) + blockIdx.x * params[OCCURRENCES].step + block_first;
    }

    FUSED_INLINE i64 bias_plane() const { return IS_HELD ? 0 : options.bias_plane; }

    template <class F> FUSED_INLINE void for_each_listed(int slot, u32 len, F visit) const {
        if (threadIdx.x >= len) return;
        const auto of_type = [&](auto* ids) {
            _Pragma("unroll 4")
            for (u32 nth = threadIdx.x; nth < len; nth += BLOCK_THREADS) {
                const u64 own = u64(ids[nth * params[slot].step]) - block_first;
                if (own < block_cols) visit(occurrences() + own, nth);
            }
        };
        const i64 start = offset(slot);
        if (params[slot].dtype == DType::U32) of_type(data<u32>(params[slot]) + start);
        else of_type(data<i64>(params[slot]) + start);
    }

    FUSED_INLINE void count_occurrences() const {
        FUSED_ROLLED
        for (u32 nth = threadIdx.x; nth < block_cols / N; nth += BLOCK_THREADS) {
            reinterpret_cast<uint4*>(occurrences())[nth] = {};
            if (bias_plane() != 0) reinterpret_cast<uint4*>(occurrences() + bias_plane())[nth] = {};
        }
        __syncthreads();
        // The last bias of a token wins. A max would lose a count, so the counts come after it.
        for_each_listed(BIAS_IDS, options.biases,
                        [&](u32* word, u32 nth) { atomicMax(word + bias_plane(), (nth + 1) << options.bias_shift); });
        if (options.biases > 0) __syncthreads();
        for_each_listed(PROMPT, options.prompt, [](u32* word, u32) { atomicOr(word, 1); });
        for_each_listed(GENERATED, options.generated, [](u32* word, u32) { atomicAdd(word, 2); });
        __syncthreads();
    }

    FUSED_INLINE Pack<T, N> whole_pack(u32 at) const {
        Pack<T, N> pack;
        load_pack(pack, add_bytes(logits, at, sizeof(T)));
        return pack;
    }

    FUSED_INLINE Inputs fetch(u32 at) const {
        Inputs inputs = {{}, 0};
        if (at >= options.candidates) return inputs;
        inputs.bitmask = params.has(ALLOWED) ? global_ptr<u32>(bitmask)[at / 32 * params[ALLOWED].step] : ~0u;
        if (is_aligned() && at + N <= options.candidates) {
            inputs.logits = whole_pack(at);
        } else {
            const u32 present = (1 << min(options.candidates - at, u32(N))) - 1;
            inputs.logits = inputs.logits.gather(global_ptr<T>(logits) + at * params[X].step, present, params[X].step);
            inputs.bitmask &= present << at % 32;
        }
        return inputs;
    }

    FUSED_INLINE Acc edit(Acc z, u32 counts, u32 bias) const {
        if (bias != 0) {
            const Acc value = read_float<Acc>(params[BIAS_VALUES], bias_start + (bias - 1) * params[BIAS_VALUES].step);
            z = value == -inf<Acc> ? value : z + value;
        }
        if (counts != 0) z = z > 0 ? z / request[REPETITION] : z * request[REPETITION];
        return counts > 1 ? fma(-request[FREQUENCY], Acc(counts / 2), z) - request[PRESENCE] : z;
    }

    FUSED_INLINE Values compute(u32 at, const Inputs& inputs) const {
        Values scores = converted<Acc>(inputs.logits);
        if (has_lists()) {
            const u32* const words = occurrences() + (at - block_first);
            const uint4 own = *reinterpret_cast<const uint4*>(words);
            const uint4 more = *reinterpret_cast<const uint4*>(words + bias_plane());
            u32 listed = !!(own.x | more.x) + 2 * !!(own.y | more.y) + 4 * !!(own.z | more.z) + 8 * !!(own.w | more.w);
            FUSED_ROLLED
            for (u32 bit; listed != 0; listed ^= bit) {
                const int nth = 31 - __clz(listed);
                const Acc z = edit(element(scores, nth), words[nth] & options.count_mask,
                                   words[bias_plane() + nth] >> options.bias_shift);
                bit = 1 << nth;
                scores.blend(~bit, Values::of([=](int) { return z; }));
            }
        }
        if (inputs.bitmask != ~0u) scores.blend(inputs.bitmask >> at % 32, Values::of([](int) { return -inf<Acc>; }));
        return scores;
    }
};

}  // namespace fused::sample
