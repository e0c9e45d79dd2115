// The state of a softmax: Σ exp(unit · (z − max)) = 1 + rest.
//
// Leaving the max's own term out is what lets a confident row keep its digits. A row with nothing
// in it has max −inf and rest −1, and a NaN or +inf makes rest NaN.
#pragma once

#include "tile.cuh"

namespace fused {

template <class W> struct Normaliser {
    W max, rest;

    static FUSED_INLINE Normaliser empty() { return {-inf<W>, -1}; }

    // What to subtract from a value. It is finite for an empty row, since −inf − −inf is NaN.
    FUSED_INLINE W base() const { return max == -inf<W> ? 0 : max; }

    // `rate` is the unit as an exponent. `visit(u, i, z − max, power)` sees each element. Without
    // `Exact` a rest below 1e-7 is lost, which probabilities cannot show but their logarithms do.
    template <bool Exact, class T, class Shape, class F>
    static FUSED_INLINE Normaliser of(const Batch<T, Shape>& z, const Shape& tile, W rate, F visit) {
        Normaliser state = empty();
        tile.each_pack([&](int u) { state.max = fmax(state.max, z.packs[u].max()); });
        const W base = state.base();
        W all = 0, below = 0;
        tile.each([&](int u, int i) {
            const W gap = z(u, i) - base, term = power(gap * rate);
            all += term;
            if constexpr (Exact) below = fma(term, W(gap < 0), below);
            visit(u, i, gap, term);
        });
        // The terms that `below` lacks are each exactly 1.
        state.rest = Exact ? rint(all - below) - 1 + below : all - 1;
        return state;
    }

    template <bool Exact, class T, class Shape>
    static FUSED_INLINE Normaliser of(const Batch<T, Shape>& z, const Shape& tile, W rate) {
        return of<Exact>(z, tile, rate, [](int, int, W, W) {});
    }

    // Two states as one, with what sums that go with the loser must be rescaled by.
    struct Merged {
        Normaliser state;
        bool first_wins;
        W exponent, factor;

        // For Σ power · anything.
        FUSED_INLINE W sum(W first, W second) const {
            return fma(first_wins ? second : first, factor, first_wins ? first : second);
        }
    };

    static FUSED_INLINE Merged merge(Normaliser a, Normaliser b, W rate) {
        // Two empty states differ by NaN, which fmax drops.
        const W exponent = fmax(-fabs(a.max - b.max) * rate, underflow<W>), factor = power(exponent);
        const bool first_wins = a.max >= b.max;
        const W rest = fma(1 + (first_wins ? b.rest : a.rest), factor, first_wins ? a.rest : b.rest);
        return {{fmax(a.max, b.max), rest}, first_wins, exponent, factor};
    }

    // These two are 0 for an empty row, so that its probabilities are 0 and their logarithms −inf.
    FUSED_INLINE W inverse() const { return rest == -1 ? 0 : reciprocal(1 + rest); }
    FUSED_INLINE W log_sum() const { return rest == -1 ? 0 : log1p(rest); }

    // The two parts cancel for a row of log-probabilities, so a large sum gives up its power of two
    // to be added without rounding.
    FUSED_INLINE W log_sum_exp(W unit) const {
        if (std::is_same_v<W, f64> || !(rest >= 1)) return fma(max, unit, log_sum());
        const int bits = __float_as_int(1 + rest), twos = (bits >> 23) - 127;
        const f32 fraction = __int_as_float(bits - (twos << 23)) - 1;
        return fma(max, unit, W(twos * 0.693145752f)) + fmaf(twos, 1.42860677e-6f, log1pf(fraction));
    }
};

}  // namespace fused
