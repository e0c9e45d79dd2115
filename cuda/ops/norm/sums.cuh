// How the norm's own kernels find a row's statistics, and the sums that its gradient needs.
//
// A block holds its values, so it can afford to be optimistic. It takes plain sums of them and of their squares, which
// are far cheaper to merge than Welford states, and tries again in the rare case that those cancel or overflow.
// Several blocks merge their sums in f64, around the row's first element.
#pragma once

#include "../../core/async_cache.cuh"
#include "element.cuh"

namespace fused::norm {

// The sums are of d = (x − pivot) · scale.
struct Shift {
    // The worst case is constant data near the largest float: two overflows, two pivots and the exact result.
    static constexpr int ATTEMPTS = 6;

    f32 pivot, scale;

    static FUSED_INLINE Shift none() { return {0, 1}; }

    FUSED_INLINE f32 operator()(f32 x) const { return fma(x, scale, -pivot * scale); }

    // Up to three bits may cancel in the variance.
    static FUSED_INLINE bool cancels(f32 mean, f32 mean_square) { return mean * mean >= 0.875f * mean_square; }

    // Given the means of d and d², it returns whether it has changed, so that the sums must be taken again.
    FUSED_INLINE bool refit(f32 mean, f32 mean_square) {
        if (!cancels(mean, mean_square) && mean_square != inf<f32>) return false;
        if (mean_square == inf<f32> && scale == 1) return scale = Welford<f32>::SMALL, true;
        if (mean == 0 || mean_square == inf<f32>) return false;
        *this = {pivot + mean / scale, 1};
        return true;
    }
};

// Σ d, Σ d², and for a gradient Σ g and Σ g · d.
template <class T, bool Gradient> struct SumsOf {
    static constexpr int COUNT = Gradient ? 4 : 2;

    T at[COUNT];

    FUSED_INLINE void add(T d) { at[0] += d, at[1] = fma(d, d, at[1]); }
    FUSED_INLINE void add_gradient(T g, T d) { at[COUNT - 2] += g, at[COUNT - 1] = fma(g, d, at[COUNT - 1]); }
    FUSED_INLINE void scale_gradient(T factor) { at[COUNT - 2] *= factor, at[COUNT - 1] *= factor; }

    FUSED_INLINE void operator+=(const SumsOf& other) {
        FUSED_UNROLL
        for (int n = 0; n < COUNT; ++n) at[n] += other.at[n];
    }
};

// The statistics of a row that one block or cluster holds.
struct RowScale {
    Shift shift;
    // Of d, and 1 over its deviation.
    f32 mean, inverse;

    // `fold(shift)` gives the row's means of d and d². A whole warp must call this, even where it has no row.
    template <class F> static FUSED_INLINE RowScale fit(const Options<f32>& options, bool has_row, F fold) {
        Shift shift = Shift::none();
        FUSED_ROLLED
        for (int attempt = 1;; ++attempt) {
            const auto means = fold(shift);
            // An infinity makes the mean of an RMS norm NaN, and with it the whole row.
            const f32 mean = options.rms ? means.at[0] * 0 : means.at[0];
            if (__any_sync(~0u, has_row && attempt < Shift::ATTEMPTS && shift.refit(mean, means.at[1]))) continue;
            const f32 eps = shift.scale == 1 ? options.eps : options.scaled_eps;
            return {shift, mean, rsqrt(max_nan(fma(-mean, mean, means.at[1]), 0.f) + eps)};
        }
    }

    FUSED_INLINE f32 normalize(f32 x) const { return fma(shift(x), inverse, -mean * inverse); }
};

// Here d is the distance from the row's first element. With an activation, the last sum is Σ g · x̂.
template <bool Gradient> using RowSums = SumsOf<f64, Gradient>;

template <bool Gradient>
FUSED_INLINE RowSums<Gradient> row_sums(const SumsOf<f32, Gradient>& own, f32 count, Shift shift, f32 first) {
    const f64 unit = shift.scale == 1 ? 1 : 1 / f64(Welford<f32>::SMALL);
    const f64 gap = f64(shift.pivot) - first, d = own.at[0] * unit;
    RowSums<Gradient> sums = {fma(gap, f64(count), d)};
    sums.at[1] = fma(gap, sums.at[0] + d, own.at[1] * unit * unit);
    if constexpr (Gradient) sums.at[2] = own.at[2], sums.at[3] = fma(gap, sums.at[2], own.at[3] * unit);
    return sums;
}

// An activation's slope depends on the statistics, so its sums come from a second fold. The sums of the first are
// carried through that, unless another block has the same ones.
template <bool Gradient>
FUSED_INLINE RowSums<Gradient> row_sums(const SumsOf<f32, Gradient>& own, RowSums<Gradient> totals, bool is_repeat) {
    if (is_repeat) totals = {};
    if constexpr (Gradient) totals.at[2] = own.at[2], totals.at[3] = own.at[3];
    return totals;
}

// All that the store needs to know of a row.
struct RowResult {
    Statistics<f32> statistics;
    InputGradient<f32> gradient;

    template <bool Gradient>
    static FUSED_INLINE RowResult of(const RowSums<Gradient>& sums, f32 first, const Options<f32>& options) {
        constexpr f64 SMALL = Welford<f32>::SMALL;
        const f64 share = __longlong_as_double(options.blocking.share_bits);
        const f64 mean = sums.at[0] * share, quarter = (first + mean) / 4;
        const f64 variance = max_nan(fma(-mean, mean, sums.at[1] * share), 0.0);
        const f32 high = quarter;
        RowResult row = {Statistics<f32>::of(high, f32(quarter - high), variance, variance * (SMALL * SMALL), options)};
        if constexpr (Gradient) {
            const f64 mean_g = sums.at[2] * share, centre = options.rms ? -f64(first) : mean;
            f64 mean_dot = sums.at[3] * share;
            if (!is_activated(options)) mean_dot = fma(-centre, mean_g, mean_dot) * (row.statistics.scale / 4);
            row.gradient = InputGradient<f32>::of(row.statistics, mean_g, mean_dot, options.rms);
        }
        return row;
    }

    static FUSED_INLINE RowResult fixed(const Params<f32>& params, i64 mean_offset, i64 variance_offset) {
        const auto statistics = Statistics<f32>::fixed(params, mean_offset, variance_offset);
        return {statistics, InputGradient<f32>::of(statistics, 0, 0, false)};
    }
};

// The sums that a block leaves for a later launch, and their totals.
template <bool Gradient> FUSED_INLINE RowSums<Gradient>& saved_sums(const Params<f32>& params, u32 split, u64 row) {
    return data<RowSums<Gradient>>(params.partials_out)[split * params.options.rows + row];
}

template <bool Gradient> FUSED_INLINE RowSums<Gradient> gathered_sums(const Params<f32>& params, u64 row) {
    return data<RowSums<Gradient>>(params.partials_in)[row];
}

// Writes the `nth` partial gradients of a weight and of its bias.
FUSED_INLINE void save_parameter_sums(const Params<f32>& params, u64 nth, i64 parameter, Affine<f32> sums) {
    const i64 parameters = params.options.blocking.parameters;
    f32* const to = data<f32>(params.partials_out) + (nth * parameters << params.has(GRAD_BIAS)) + parameter;
    to[0] = sums.weight;
    if (params.has(GRAD_BIAS)) to[parameters] = sums.bias;
}

// With an activation, a gradient's first fold needs x alone. So `planes` and `columns` copy the upstream gradient as a
// second group, which may still be on its way during that fold, and not at all if the launch ends there.
FUSED_INLINE bool starts_with_x(const Params<f32>& params) {
    return is_activated(params.options) && params.geometry.phases.fold && !params.geometry.phases.gather;
}

FUSED_INLINE bool reads_grad_out(const Params<f32>& params) {
    return !starts_with_x(params) || !params.geometry.phases.save;
}

FUSED_INLINE void wait_for_first_fold(const Params<f32>& params) {
    if (starts_with_x(params)) wait_for_copies<1>();
    else wait_for_copies();
}

// Every other launch over the same rows goes in reverse, to start with what is still in L2.
FUSED_INLINE bool is_reversed(const Params<f32>& params) {
    const Phases& phases = params.geometry.phases;
    const bool is_third = !phases.fold && params.has(GRAD_OUT) && is_activated(params.options);
    return phases.gather && !is_third;
}

// A block's place in a grid of `planes` or `columns`.
struct BlockIndex {
    u32 x, split;

    FUSED_INLINE explicit BlockIndex(const Params<f32>& params)
        : x(blockIdx.x), split(blockIdx.z * gridDim.y + blockIdx.y) {
        if (is_reversed(params)) x = gridDim.x - 1 - x, split = params.options.blocking.splits - 1 - split;
    }
};

}  // namespace fused::norm
