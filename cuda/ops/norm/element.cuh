// The arithmetic on each element of a norm, which all of its kernels share.
#pragma once

#include "../../core/op.cuh"
#include "../../core/welford.cuh"
#include "../../generated/norm.cuh"

namespace fused::norm {

// x̂ = (x / 4 − high) · scale + shift
template <class Acc> struct Statistics {
    static constexpr Acc QUARTER = Welford<Acc>::QUARTER, SMALL = Welford<Acc>::SMALL;

    Acc high, scale, shift;

    // From a quarter of the mean in two parts, and the variance both as it is and times SMALL².
    static FUSED_INLINE Statistics of(Acc high, Acc low, Acc variance, Acc scaled, const Options<Acc>& options) {
        if (options.rms) {
            const Acc mean = (high + low) / QUARTER, small = (high + low) * (SMALL / QUARTER);
            variance = fma(mean, mean, variance), scaled = fma(small, small, scaled), high = low = 0;
        }
        variance += options.eps;
        const bool overflowed = variance == inf<Acc>;
        const Acc scale = rsqrt(overflowed ? scaled + options.scaled_eps : variance) * (overflowed ? 4 * SMALL : 4);
        return {high, scale, -low * scale};
    }

    static FUSED_INLINE Statistics of(const Welford<Acc>& state, const Options<Acc>& options) {
        const Acc share = reciprocal(Acc(options.count));
        const Acc variance = state.m2 == inf<Acc> ? state.scaled_m2 * share / SMALL / SMALL : state.m2 * share;
        return of(state.high, state.low, variance, state.scaled_m2 * share, options);
    }

    static FUSED_INLINE Statistics fixed(const Params<Acc>& params, i64 mean_offset, i64 variance_offset) {
        // In f64, since the mean may have more digits than the accumulator.
        const f64 mean = read_float<f64>(params[MEAN], mean_offset) * QUARTER;
        const Acc high = mean, variance = read_float<Acc>(params[VARIANCE], variance_offset);
        return of(high, isfinite(high) ? Acc(mean - high) : 0, variance, variance * SMALL * SMALL, params.options);
    }

    FUSED_INLINE Acc normalize(Acc x) const { return fma(fma(x, QUARTER, -high), scale, shift); }
};

// With g the gradient of x̂, dx = (g − mean(g) − x̂ · mean(g · x̂)) / deviation.
template <class Acc> struct InputGradient {
    Acc inverse, slope, offset;

    static FUSED_INLINE InputGradient of(const Statistics<Acc>& statistics, Acc mean_g, Acc mean_dot, bool rms) {
        const Acc inverse = statistics.scale * Statistics<Acc>::QUARTER;
        return {inverse, -mean_dot * inverse, rms ? 0 : -mean_g * inverse};
    }

    FUSED_INLINE Acc operator()(Acc g, Acc normalized) const { return fma(normalized, slope, fma(g, inverse, offset)); }
};

template <class Acc> FUSED_INLINE Acc sigmoid(Acc z) { return reciprocal(1 + fast_exp(z * -LOG_E<Acc>)); }

struct Identity {
    template <class Acc> FUSED_INLINE Acc operator()(Acc z) const { return z; }
    // The gradient of z, from that of the result.
    template <class Acc> FUSED_INLINE Acc gradient(Acc g, Acc) const { return g; }
};

struct Silu {
    template <class Acc> FUSED_INLINE Acc operator()(Acc z) const { return z * sigmoid(z); }
    template <class Acc> FUSED_INLINE Acc gradient(Acc g, Acc z) const {
        const Acc s = sigmoid(z);
        return fma(g * s, fma(-z, s, z), g * s);
    }
};

struct Relu {
    template <class Acc> FUSED_INLINE Acc operator()(Acc z) const { return max_nan(z, Acc(0)); }
    template <class Acc> FUSED_INLINE Acc gradient(Acc g, Acc z) const { return z > 0 ? g : 0; }
};

template <class Acc> FUSED_INLINE bool is_activated(const Options<Acc>& options) { return options.silu | options.relu; }

// Keeps the branch out of the loops of `use`.
template <class Acc, class F> FUSED_INLINE void with_activation(const Options<Acc>& options, F use) {
    if (!is_activated(options)) use(Identity{});
    else if (options.silu) use(Silu{});
    else use(Relu{});
}

template <class Acc, int N> FUSED_INLINE void activate(const Options<Acc>& options, Acc (&values)[N]) {
    with_activation(options, [&](auto activation) {
        FUSED_UNROLL
        for (Acc& z : values) z = activation(z);
    });
}

// Turns the gradients of an activation's results into those of its inputs, `input(i)`.
template <class Acc, int N, class F>
FUSED_INLINE void through_activation(const Options<Acc>& options, Acc (&gradients)[N], F input) {
    with_activation(options, [&](auto activation) {
        FUSED_UNROLL
        for (int i = 0; i < N; ++i) gradients[i] = activation.gradient(gradients[i], input(i));
    });
}

// What to add to a weight, which is 0 if there is none.
FUSED_INLINE f32 weight_term(const Params<f32>& params) {
    return params.has(WEIGHT) ? params.options.weight_offset : 1;
}

// One channel's factor and term, or the sums for their gradients.
template <class Acc> struct alignas(2 * sizeof(Acc)) Affine {
    Acc weight, bias;

    // Several at once, each from `offset(slot, i)`. All loads are issued before any is converted, so that they overlap.
    template <int N, class F> static FUSED_INLINE void read(const Params<Acc>& params, Affine (&to)[N], F offset) {
        u32 weights[N] = {}, biases[N] = {};
        const auto load = [&](int slot, u32 (&bits)[N]) {
            const auto load_as = [&](auto* from) {
                FUSED_UNROLL
                for (int i = 0; i < N; ++i) bits[i] = from[offset(slot, i)];
            };
            if (params[slot].dtype == DType::F32) load_as(data<u32>(params[slot]));
            else if (params.has(slot)) load_as(data<unsigned short>(params[slot]));
        };
        const auto value = [&](int slot, u32 bits) {
            const u32 dtype = params[slot].dtype;
            return dtype == DType::F16 ? Pack<f16, 1>{{bits}}[0] : __uint_as_float(bits << (dtype == DType::BF16) * 16);
        };
        load(WEIGHT, weights), load(BIAS, biases);
        FUSED_UNROLL
        for (int i = 0; i < N; ++i) to[i] = {value(WEIGHT, weights[i]) + weight_term(params), value(BIAS, biases[i])};
    }

    static FUSED_INLINE Affine at(const Params<Acc>& params, i64 weight, i64 bias) {
        Affine one[1];
        read(params, one, [=](int slot, int) { return slot == WEIGHT ? weight : bias; });
        return one[0];
    }

    FUSED_INLINE Acc operator()(Acc normalized) const { return fma(normalized, weight, bias); }
    FUSED_INLINE void accumulate(Acc g, Acc normalized) { weight = fma(g, normalized, weight), bias += g; }
};

}  // namespace fused::norm
