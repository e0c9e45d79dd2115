// The soft cap, cap · tanh(scale · x / cap), and the derivative of its tanh. It leaves ±inf as they are.
// src/job/scaling.rs chooses between the two forms. The hardware's tanh is far too inaccurate for either.
#pragma once

#include "op.cuh"

namespace fused {

// The derivative of tanh(u), from decay = exp(−2 · |u|).
template <class Acc> FUSED_INLINE Acc tanh_slope(Acc decay) {
    const Acc inverse = reciprocal(1 + decay);
    return 4 * decay * inverse * inverse;
}

// One exponential, with an error proportional to the cap.
template <class Acc> struct CheapCap {
    // Adding x times the smallest float propagates ±inf, and barely changes a finite result.
    static constexpr Acc TINY = 0x1p-149f;

    const Cap<Acc>& cap;

    FUSED_INLINE Acc rate() const { return std::is_same_v<Acc, f64> ? cap.rate * Acc(0.6931471805599453) : cap.rate; }
    FUSED_INLINE Acc decay(Acc x) const { return fast_exp(-fabs(x) * rate()); }
    FUSED_INLINE Acc slope(Acc x) const { return tanh_slope(decay(x)); }

    FUSED_INLINE Acc value(Acc x) const {
        const Acc small = decay(x), size = fma(-cap.limit, small, cap.limit) * reciprocal(1 + small);
        return fabs(x) == inf<Acc> ? x : copysign(size, x);
    }

    // The value in fewer instructions, with twice the error.
    FUSED_INLINE Acc approx_value(Acc x) const {
        const Acc value = fma(-2 * cap.limit, reciprocal(1 + fast_exp(x * rate())), cap.limit);
        return fma(x, TINY, value);
    }

    // factor · tanh + term, of element `i` of a pack. Four elements share a reciprocal, since those are slow.
    template <class Packed> FUSED_INLINE Acc shared_tanh(const Packed& x, int i, Acc factor, Acc term) const {
        // The tanh has long rounded to 1 at this clamp, which keeps the product of four finite.
        const auto divisor = [&](int j) { return 1 + fast_exp(fmin(x[j] * rate(), Acc(30))); };
        const auto pair = [&](int j) { return divisor(j & ~1) * divisor(j | 1); };
        return fma(-2 * factor * reciprocal(pair(i & ~2) * pair(i | 2)) * pair(i ^ 2), divisor(i ^ 1), factor + term);
    }
};

template <class Acc> struct PreciseCap {
    static constexpr Acc LINEAR_BELOW = std::is_same_v<Acc, f64> ? 1e-8 : 1e-4;

    const Cap<Acc>& cap;

    FUSED_INLINE Acc argument(Acc x) const { return x * cap.ratio[0] * cap.ratio[1]; }
    FUSED_INLINE Acc slope(Acc x) const { return tanh_slope(fast_exp(-fabs(argument(x)) * (2 * LOG_E<Acc>))); }

    FUSED_INLINE Acc value(Acc x) const {
        const Acc u = argument(x), linear = x * cap.linear[0] * cap.linear[1], capped = cap.limit * tanh(u);
        return fabs(x) == inf<Acc> ? x : fabs(u) < LINEAR_BELOW ? linear : capped;
    }
};

// Calls `use` with the form that applies, which hoists the branch out of the loop over elements. Only the kernel with
// all options has the precise one.
template <OptionSet With, class Acc, class F> FUSED_INLINE auto with_cap(const Cap<Acc>& cap, F use) {
    if constexpr (With == WITH_ALL) {
        if (!cap.cheap) return use(PreciseCap<Acc>{cap});
    }
    return use(CheapCap<Acc>{cap});
}

}  // namespace fused
