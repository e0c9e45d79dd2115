// The loss of halves with a cap and no other option.
//
// The plain way has three special-function instructions an element, which take longer than its two bytes do. This has
// two and a quarter, and holds the logits as they are.
#pragma once

#include "row.cuh"

namespace fused::loss {

template <class T, class Map, bool Stores> struct CappedLoss : LossRow<T, Map, WITH_CAP, Stores> {
    using Base = LossRow<T, Map, WITH_CAP, Stores>;
    using Base::options, Base::output, Base::exp_scale;
    using typename Base::Acc, typename Base::State, typename Base::Result;
    using Inputs = Fragment<T, Map>;

    FUSED_INLINE CappedLoss(const Params<Acc>& params, const Row& row, int rank) : Base(params, row, rank) {}

    FUSED_INLINE Inputs load(const Map& map) const { return this->input.load(map, -inf<Acc>); }

    // A cap keeps the order of the logits, so their max gives that of the scores.
    FUSED_INLINE State fold(Inputs x, const Map& map) const {
        const float2 top = x.extract_max(map, [&](int u, const auto& others) { x.packs[u] = others; });
        const Acc max = cap().value(top.x), base = OnlineSoftmax<Acc>{max}.base(), offset = -base * exp_scale();
        Acc sum = 0;
        const auto add = [&](int u, int i) { sum += term(x.packs[u], i, fma(x(u, i), CheapCap<Acc>::TINY, offset)); };
        map.for_each(add);
        State state = State::empty();
        // The max's own term, less 1, is 0 unless the max is infinite.
        state.softmax = {max, sum + fast_exp((cap().value(top.y) - base) * exp_scale()) + (fast_exp(max - base) - 1)};
        return state;
    }

    FUSED_INLINE void store(const Inputs& x, const Map& map, const Result& row) const {
        const Acc per_term = this->per_term(row), offset = -row.base * exp_scale();
        if (!isfinite(per_term) || row.inverse == 0)
            return output.store(map, [&](int u, int i) { return x(u, i) == -inf<Acc> ? 0 : per_term; });
        output.store(map, [&](int u, int i) {
            // The slope is 0 at −inf.
            const Acc rise = cap().one_plus_tanh(x.packs[u], i), slope = cap().decay(x(u, i)) * rise * rise;
            return fma(term(x.packs[u], i, offset) * slope, per_term, Acc(0));
        });
    }

  private:
    FUSED_INLINE CheapCap<Acc> cap() const { return {options.scaling.cap}; }

    template <class Packed> FUSED_INLINE Acc term(const Packed& x, int i, Acc offset) const {
        const Acc limit = copysign(options.scaling.cap.limit * exp_scale(), x[i]);
        return fast_exp(fma(cap().one_plus_tanh(x, i) - 1, limit, offset));
    }
};

}  // namespace fused::loss
