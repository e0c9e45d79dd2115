// One row's own settings, and the probabilities that follow from them.
#pragma once

#include "../../core/op.cuh"
#include "../../core/warp.cuh"
#include "../../generated/sample.cuh"

namespace fused::sample {

// The tokens of a pack.
constexpr int N = STEP_TOKENS;

// It lives in shared memory.
template <class Acc> struct Request {
    Acc settings[SETTINGS];
    u32 top_k;
    bool is_valid;

    FUSED_INLINE Acc operator[](int slot) const { return settings[slot - UNIFORM]; }

    // By one warp, with a lane for each setting so that the loads overlap.
    FUSED_INLINE void read(const Params<Acc>& params, const Coord& coord) {
        const int nth = threadIdx.x, slot = UNIFORM + nth;
        const i64 offset = slot <= TOP_K
        &&params.has(slot) ? coord.offset(params.geometry, slot) : 0;
        const u32 k = slot == TOP_K
        &&params.has(TOP_K) ? data<u32>(params[TOP_K])[offset] : params.options.top_k;
        bool is_in_range = true;
        if (nth < SETTINGS) {
            const Setting<Acc>& setting = params.options.settings[nth];
            const Acc value = params.has(slot) ? read_float<Acc>(params[slot], offset) : setting.value;
            settings[nth] = value;
            is_in_range = value >= setting.least && value <= setting.most;
        }
        is_in_range = __all_sync(~0u, is_in_range);
        if (slot == TOP_K) top_k = k, is_valid = is_in_range;
    }
};

// A token's weight is its probability over the best token's. Its mass is that in fixed point, so that sums are the same
// in any order, however a row is split.
template <class Acc> struct Weights {
    // The exponent is `rate` times half the gap to `best`, since the whole gap may overflow.
    Acc best, rate;
    // The best token's mass.
    f32 unit;

    static FUSED_INLINE Weights of(Acc best, Acc temperature, f32 unit) {
        return {best, fmax(Acc(-2 * 1.4426950408889634) / temperature, lowest<Acc>), unit};
    }

    FUSED_INLINE f32 exponent(Acc z) const { return half_gap(best, z) * rate; }
    FUSED_INLINE f32 weight(Acc z) const { return fast_exp(exponent(z)); }
    // Rounded up, so that any token with a probability can be drawn.
    FUSED_INLINE u64 mass_of(f32 weight) const { return __float2ull_ru(weight * unit); }
    FUSED_INLINE u64 mass(Acc z) const { return mass_of(weight(z)); }

    // The least finite score that has this weight.
    FUSED_INLINE Acc score_at(Acc weight) const {
        const Acc gap = log2(weight) / rate;
        if constexpr (std::is_same_v<Acc, f32>) return fmax(__fmaf_ru(gap, -2, best), lowest<Acc>);
        else return fmax(__fma_ru(gap, -2, best), lowest<Acc>);
    }
};

}  // namespace fused::sample
