// What the kernels that follow the walk share: a row's logits as candidates, and its results.
#pragma once

#include "walk.cuh"

namespace fused::log_probs {

// A logit and its id, or a chunk's max and its first id.
template <class Acc> struct alignas(2 * sizeof(Acc)) Candidate {
    Acc value;
    u32 id;

    static FUSED_INLINE Candidate none() { return {-inf<Acc>, ~0u}; }

    FUSED_INLINE bool beats(Candidate other) const {
        return (value > other.value) | ((value == other.value) & (id < other.id));
    }
};

// The consecutive candidates that a thread takes at once.
template <class Acc> struct Run {
    Acc values[RUN];
    u32 first_id, id_step;
    // A bit for each that has yet to be considered.
    u32 pending;

    // Of `len` values that are `step` apart. A NaN counts as −inf.
    template <class T> static FUSED_INLINE Run load(const T* from, i64 step, u32 first, u32 len, u32 id_step) {
        const u32 pending = (1 << min(len - min(first, len), u32(RUN))) - 1;
        Pack<T, RUN> pack;
        from += first * step;
        if (step == 1 && u64(from) % 16 == 0 && pending == (1 << RUN) - 1) load_pack(pack, u64(from));
        else pack = pack.gather(from, pending, step);
        Run run = {{}, first * id_step, id_step, pending};
        FUSED_UNROLL
        for (int i = 0; i < RUN; ++i) run.values[i] = fmax(pack[i], -inf<Acc>);
        return run;
    }

    FUSED_INLINE u32 at_least(Acc bar) const {
        u32 bits = 0;
        FUSED_UNROLL
        for (int i = 0; i < RUN; ++i) bits |= u32(values[i] >= bar) << i;
        return bits & pending;
    }

    FUSED_INLINE u32 first_best() const {
        Acc best = values[0];
        FUSED_UNROLL
        for (Acc value : values) best = fmax(best, value);
        return at_least(best) & -at_least(best);
    }

    FUSED_INLINE Candidate<Acc> operator[](int nth) const {
        Acc value = values[0];
        FUSED_UNROLL
        for (int i = 1; i < RUN; ++i) value = i == nth ? values[i] : value;
        return {value, first_id + nth * id_step};
    }
};

template <class T> struct WalkedRow {
    using Acc = Accumulator<T>;

    const Params<Acc>& params;
    const u64 index;
    const Coord coord{params.geometry, index};
    const T* const logits = data<T>(params[X]) + coord.offset(params.geometry, X);

    FUSED_INLINE Acc logit(i64 id) const { return Acc(logits[id * params[X].step]); }
    FUSED_INLINE Run<Acc> run(u32 first) const {
        return Run<Acc>::load(logits, params[X].step, first, params.geometry.cols, 1);
    }

    FUSED_INLINE Acc log_probability(Acc x) const {
        return data<FinishedRow<Acc>>(params[FINISHED_ROWS])[index].log_probability(params.options, x);
    }

    FUSED_INLINE void write_top(u32 nth, Candidate<Acc> best) const {
        const u64 at = index * params.options.top_k + nth;
        data<u32>(params[TOP_IDS])[at] = best.id;
        // Only the logit itself tells NaN from −inf.
        data<Acc>(params[TOP_LOGPROBS])[at] = log_probability(best.value == -inf<Acc> ? logit(best.id) : best.value);
    }
};

}  // namespace fused::log_probs
