// The loss of halves with a cap and no other option, and its gradient.
//
// The plain way has three special-function instructions an element in each pass, which take longer than the bytes do.
#pragma once

#include "row.cuh"

namespace fused::loss {

// It has two and a quarter. A cap keeps the order of the logits, so their max gives that of the scores.
template <class T, class Map> struct CappedLoss : LossRow<T, Map, WITH_CAP, false> {
    using Base = LossRow<T, Map, WITH_CAP, false>;
    using Base::options, Base::exp_scale;
    using typename Base::State;
    using Inputs = Fragment<T, Map>;

    FUSED_INLINE CappedLoss(const Params<f32>& params, const Row& row, int rank) : Base(params, row, rank) {}

    FUSED_INLINE Inputs load(const Map& map) const { return this->input.load(map, -inf<f32>); }

    FUSED_INLINE State fold(Inputs x, const Map& map) const {
        const CheapCap<f32> cap = {options.scaling.cap};
        const float2 top = x.extract_max(map, [&](int u, const auto& others) { x.packs[u] = others; });
        const f32 max = cap.value(top.x), base = OnlineSoftmax<f32>{max}.base(), offset = -base * exp_scale();
        f32 sum = 0;
        map.for_each([&](int u, int i) {
            const f32 limit = options.scaling.cap.limit * exp_scale();
            sum += fast_exp(fma(x(u, i), cap.TINY, cap.shared_tanh(x.packs[u], i, limit, offset)));
        });
        State state = State::empty();
        // The max's own term, less 1, is 0 unless the max is infinite.
        state.softmax = {max, sum + fast_exp((cap.value(top.y) - base) * exp_scale()) + (fast_exp(max - base) - 1)};
        return state;
    }
};

// Its store has none. The fold replaces each logit by its term times the cap's slope, relative to the fragment's max.
template <class T, class Map> struct CappedLossGradient : LossRow<T, Map, WITH_CAP, true> {
    using Base = LossRow<T, Map, WITH_CAP, true>;
    using Base::options, Base::input, Base::output, Base::exp_scale;
    using typename Base::State, typename Base::Result;
    static constexpr bool FOLD_UPDATES = true;
    // Those products are held times 2^15, the top of an f16's range.
    static constexpr int HEADROOM_LOG2 = 15;
    // A larger factor would bring back what they have lost to underflow.
    static constexpr f32 MAX_FACTOR = std::is_same_v<T, f16> ? 2 << HEADROOM_LOG2 : -lowest<f32>;

    struct alignas(16) Inputs {
        Fragment<T, Map> x;
        f32 max;
    };

    FUSED_INLINE CappedLossGradient(const Params<f32>& params, const Row& row, int rank) : Base(params, row, rank) {}

    FUSED_INLINE Inputs load(const Map& map) const { return {input.load(map, -inf<f32>)}; }

    FUSED_INLINE State fold(Inputs& inputs, const Map& map) const {
        Fragment<T, Map>& x = inputs.x;
        const f32 top = x.max(map);
        inputs.max = CheapCap<f32>{options.scaling.cap}.value(top);
        const f32 offset = fma(-OnlineSoftmax<f32>{inputs.max}.base(), exp_scale(), HEADROOM_LOG2 + 2.f);
        f32 all = 0, below = 0;
        x.set(map, [&](int u, int i) {
            const auto [term, quarter_slope] = term_and_slope(x(u, i), offset);
            all += term;
            below = fma(term, f32(x(u, i) < top), below);
            return term * quarter_slope;
        });
        // The terms that `below` lacks are each 1, but for rounding.
        constexpr f32 UNIT = 0.25f / (1 << HEADROOM_LOG2);
        State state = State::empty();
        state.softmax = {inputs.max, fma(below, UNIT, rint((all - below) * UNIT) - 1)};
        return state;
    }

    FUSED_INLINE void store(const Inputs& inputs, const Map& map, const Result& row) const {
        const f32 per_term = this->per_term(row);
        if (fabs(per_term) <= MAX_FACTOR) {
            const f32 factor = per_term * fast_exp(fma(inputs.max - row.base, exp_scale(), -f32(HEADROOM_LOG2)));
            return output.store(map, [&](int u, int i) { return fma(inputs.x(u, i), factor, 0.f); });
        }
        // A pack at a time, to spare registers.
        map.for_each_pack([&](int u) {
            const auto pack = map.template slice<1>(u);
            const auto x = input.load(pack, -inf<f32>);
            output.store(pack, [&](int, int i) {
                const auto [term, quarter_slope] = term_and_slope(x(0, i), fma(-row.base, exp_scale(), 2.f));
                return x(0, i) == -inf<f32> ? 0 : term * quarter_slope * per_term;
            });
        });
    }

  private:
    // 2^(the exponent of the score + offset), and a quarter of the slope. Both are 0 at −inf.
    FUSED_INLINE float2 term_and_slope(f32 x, f32 offset) const {
        const f32 limit = options.scaling.cap.limit * exp_scale();
        // tanh is 1 − 2 · low. The clamp turns the NaN of inf · 0 into 0.
        const f32 growth = fast_exp(x * options.scaling.cap.rate), low = reciprocal(1 + growth);
        const f32 exponent = fma(x, CheapCap<f32>::TINY, fma(low, -2 * limit, limit + offset));
        return {fast_exp(exponent), low * __saturatef(growth * low)};
    }
};

}  // namespace fused::loss
