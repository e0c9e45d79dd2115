// The scores of a softmax, z = softcap(scale · x) + alibi + bias, with −inf at dropped positions.
//
// Every kernel has the options with no per-element cost: the scale, the band, lengths and sinks.
#pragma once

#include "../core/cap.cuh"
#include "../core/online_softmax.cuh"
#include "../core/op.cuh"
#include "../generated/softmax.cuh"

namespace fused::softmax {

template <class T, class Map_, OptionSet With> struct Scores : OpDefaults {
    static constexpr bool FILLS = !Map_::ROW_PACKED, SEGMENTS = With == WITH_ALL && Map_::N == 1;
    static constexpr bool OTHER_DTYPE = With & WITH_OTHER_DTYPE;
    // Without these options the scores are the input's own values, which take fewer registers.
    static constexpr bool COMPUTES = With & (WITH_BIAS | WITH_SLOPES | WITH_CAP);

    using Acc = Accumulator<T>;
    using Args = Params<Acc>;
    using Map = Map_;
    using Values = Fragment<std::conditional_t<COMPUTES, Acc, T>, Map>;
    using Bias = Fragment<std::conditional_t<bool(With& WITH_F32_BIAS), Acc, T>, Map>;
    static constexpr int N = Map::N;

    const Params<Acc>& params;
    const Options<Acc>& options;
    RowView<T> input;
    Output<T, Map, OTHER_DTYPE> output;
    Range active;
    Acc sink = 0;
    i64 bias_start = 0, flags_start = 0, drop_start = 0;
    // The query's position, relative to the split's origin.
    i64 position = 0;
    Acc slope = 0;

    FUSED_INLINE Scores(const Params<Acc>& params, const Row& row)
        : params(params),
          options(params.options),
          input(row_view<T>(params[X], row.start<N, X>(params))),
          output{params[OUT], row.start<N, OUT>(params)},
          active(row.range) {
        const auto at = [&](int slot) { return row.coord.offset(params.geometry, slot); };
        if (params.has(SINKS)) sink = read_float<Acc>(params[SINKS], at(SINKS));
        if (FILLS && (params.has(QUERY) || params.has(LENGTHS))) {
            i64 length = params.geometry.cols;
            if (params.has(LENGTHS)) length = min(length, i64(data<u32>(params[LENGTHS])[at(LENGTHS)]));
            const i64 diagonal = (params.has(QUERY) ? at(QUERY) : 0) + length - options.queries;
            active = row.intersect(diagonal - options.left, min(diagonal + options.right + 1, length));
            position = diagonal - row.origin;
        }
        if (has_slopes()) slope = read_float<Acc>(params[SLOPES], at(SLOPES));
        if (has_bias()) bias_start = row.start<N, BIAS>(params);
        if (has_flags())
            flags_start =
                row.coord.offset(params.geometry, flag_slot()) + row.origin * (N > 1 ? 1 : params[flag_slot()].step);
        if (With == WITH_ALL && params.has(DROP)) drop_start = row.start<N, DROP>(params);
    }

    FUSED_INLINE bool capped() const { return is_certain(WITH_CAP) || (With & WITH_CAP && options.scaling.capped); }
    FUSED_INLINE Acc exp_scale() const { return options.scaling.unit * LOG_E<Acc>; }

    // Whether the output is in halves, whose rounding hides the error of a cheaper exponent.
    FUSED_INLINE bool approx() const {
        return sizeof(T) == 2 && (!OTHER_DTYPE || params[OUT].dtype == params[X].dtype);
    }

    FUSED_INLINE void prefetch(Range range, int rank) const { input.prefetch(range, rank); }

    // `issue_loads` may start more loads before the input is first used, so that their latencies overlap.
    // `visit` sees the fragments whose −inf drop a position, which are cheaper to test than the scores.
    template <class F, class G> FUSED_INLINE Values scores(const Map& map, F issue_loads, G visit) const {
        auto x = input.fetch(map, -inf<Acc>);
        issue_loads();
        Bias bias{};
        if (has_bias()) bias = fetch_bias(map);
        // Only the kernel with all options takes both kinds of flags at once.
        if (has_flags()) x.drop(row_view<u8>(params[flag_slot()], flags_start).fetch(map), params.has(KEEP));
        if (With == WITH_ALL && params.has(KEEP) && params.has(DROP))
            x.drop(row_view<u8>(params[DROP], drop_start).fetch(map), false);
        x.pad(map, -inf<Acc>);
        visit(x);
        if (has_bias()) visit(bias);
        if constexpr (With == WITH_BIAS) return add_bias(x, bias, map);
        else if constexpr (COMPUTES) return compute(x, bias, map);
        else return x;
    }

    // A probability is its term times `inverse`. Its logarithm is the term's, less `excess + state.log_sum()`.
    struct Finalized {
        OnlineSoftmax<Acc> state;
        Acc inverse, excess, sink_probability;
    };

    FUSED_INLINE Finalized finalize_with_sink(OnlineSoftmax<Acc> state) const {
        Acc inverse = state.inverse(), excess = 0, sink_probability = 0;
        if (params.has(SINKS) && state.rest != -1) {
            const Acc sink_above_max =
                sink == inf<Acc> ? not_a_number<Acc> : fma(-state.max, options.scaling.unit, sink);
            // Whichever of the sink and the max is smaller is scaled down, so nothing overflows.
            const Acc ratio = fast_exp(-fabs(sink_above_max) * LOG_E<Acc>);
            state.rest = sink_above_max > 0 ? (1 + state.rest) * ratio : state.rest + ratio;
            inverse = (sink_above_max > 0 ? ratio : 1) * reciprocal(1 + state.rest);
            sink_probability = (sink_above_max > 0 ? 1 : ratio) * reciprocal(1 + state.rest);
            excess = fmax(sink_above_max, Acc(0));
        }
        return {state, inverse, excess, sink_probability};
    }

  private:
    FUSED_INLINE bool has_flags() const { return With & WITH_FLAGS && (params.has(KEEP) || params.has(DROP)); }
    FUSED_INLINE int flag_slot() const { return params.has(KEEP) ? KEEP : DROP; }
    // Short rows have an instance for flags alone. So one with a single other option is never chosen without that.
    static constexpr __device__ bool is_certain(OptionSet option) {
        return Map::SHORT && sizeof(T) == 2 && (With & ~WITH_FLAGS) == option;
    }
    FUSED_INLINE bool has_bias() const { return is_certain(WITH_BIAS) || (With & WITH_BIAS && params.has(BIAS)); }
    FUSED_INLINE bool has_slopes() const {
        return is_certain(WITH_SLOPES) || (With & WITH_SLOPES && params.has(SLOPES));
    }

    FUSED_INLINE Bias fetch_bias(const Map& map) const {
        if constexpr (With & WITH_F32_BIAS) return load_as_acc<T, false>(params[BIAS], bias_start, map);
        else return row_view<T>(params[BIAS], bias_start).fetch(map);
    }

    // Whether plain arithmetic keeps every −inf, and makes none.
    FUSED_INLINE bool needs_no_guard(const Fragment<T, Map>& x, const Bias& bias, const Map& map) const {
        // No distance times such a slope reaches the last place of the largest float.
        const bool is_gentle = !has_slopes() || fabs(slope) < 1e10f;
        return is_gentle && (!has_bias() || max_nan(x.max(map), bias.max(map)) < inf<Acc>);
    }

    // Clamps the sum, so that even the steepest ALiBi slope drops nothing. A −inf operand wins over a NaN.
    static FUSED_INLINE Acc guard_infinities(Acc x, Acc bias, Acc sum) {
        return fmin(x, bias) == -inf<Acc> ? -inf<Acc> : max_nan(sum, lowest<Acc>);
    }

    // The usual mask alone needs no branch between packs.
    FUSED_INLINE Values add_bias(const Fragment<T, Map>& x, const Bias& bias, const Map& map) const {
        const Scaling<Acc>& scaling = options.scaling;
        const auto sum = [&](int u, int i) { return fma(x(u, i), scaling.before, bias(u, i) * scaling.per_unit); };
        Values z;
        if (needs_no_guard(x, bias, map)) z.set_all(sum);
        else z.set_all([&](int u, int i) { return guard_infinities(x(u, i), bias(u, i), sum(u, i)); });
        return z;
    }

    // A pack at a time, so that the scores take the place of the input and the bias in the registers.
    FUSED_INLINE Values compute(const Fragment<T, Map>& x, const Bias& bias, const Map& map) const {
        const Scaling<Acc>& scaling = options.scaling;
        const bool is_guarded = !needs_no_guard(x, bias, map);
        Values z{};
        FUSED_UNROLL
        for (int u = 0; u < Map::U; ++u) {
            if (!map.present(u - u % Map::PACKS_PER_BRANCH)) continue;
            const auto set = [&](auto value) { z.packs[u] = Values::Packed::of(value); };
            if (!capped()) set([&](int i) { return x(u, i) * scaling.before; });
            else if (With != WITH_ALL && approx())
                set([&](int i) { return CheapCap<Acc>{scaling.cap}.approx_value(x(u, i)); });
            else with_cap<With>(scaling.cap, [&](auto cap) { set([&](int i) { return cap.value(x(u, i)); }); });
            if (has_slopes()) {
                // The distance is divided by the unit, rather than the slope, since a small slope would underflow.
                const Acc first = Acc(position - map.col(u)) * scaling.per_unit;
                set([&](int i) { return fma(-slope, fabs(fma(Acc(-i), scaling.per_unit, first)), z(u, i)); });
            }
            if (has_bias()) set([&](int i) { return fma(bias(u, i), scaling.per_unit, z(u, i)); });
            if (is_guarded) set([&](int i) { return guard_infinities(x(u, i), bias(u, i), z(u, i)); });
        }
        return z;
    }
};

}  // namespace fused::softmax
