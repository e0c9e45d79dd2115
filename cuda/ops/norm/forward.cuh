// The norm of a row of any layout, and its statistics alone, as ops for the walk.
#pragma once

#include "element.cuh"

namespace fused::norm {

// Gives the elements outside the row the value of one inside it, which then serves as the pivot.
template <class T, class Map> FUSED_INLINE void pad_with_pivot(Fragment<T, Map>& x, const Map& map) {
    if constexpr (Map::N == 1) {
        FUSED_UNROLL
        for (int u = 1; u < Map::U; ++u) {
            if (!map.present(u)) x.packs[u] = x.packs[0];
        }
    } else if (map.is_clipped(0)) {
        Accumulator<T> pivot = 0;
        FUSED_UNROLL
        for (int i = Map::N - 1; i >= 0; --i) pivot = map.is_valid(0, i) ? x(0, i) : pivot;
        x.pad(map, pivot);
    }
}

template <class T, class Map_, OptionSet With, bool Stores> struct NormOp : OpDefaults {
    static constexpr int N = Map_::N;
    static constexpr bool STORES = Stores, SEGMENTS = N == 1;
    // Its options are a residual, an output of another dtype, and fixed statistics.
    static constexpr bool ALL_OPTIONS = With == WITH_ALL || !Stores;

    using Acc = Accumulator<T>;
    using Args = Params<Acc>;
    using Map = Map_;
    // A sum in f32 may not fit the input's dtype.
    using Inputs = Fragment<std::conditional_t<ALL_OPTIONS, Acc, T>, Map>;
    using State = Welford<Acc>;
    using Result = Statistics<Acc>;

    const Args& params;
    Output<T, Map, ALL_OPTIONS> output;
    Range active;
    u64 index;
    i64 x_start, residual_start, weight_start, bias_start;

    FUSED_INLINE NormOp(const Args& params, const Row& row, int)
        : params(params),
          output{params[OUT], row.start<N, OUT>(params)},
          active(row.range),
          index(row.index),
          x_start(row.start<N, X>(params)),
          residual_start(adds() ? row.start<N, RESIDUAL>(params) : 0),
          weight_start(row.start<N, WEIGHT>(params)),
          bias_start(row.start<N, BIAS>(params)) {}

    FUSED_INLINE bool adds() const { return ALL_OPTIONS && Stores && params.has(RESIDUAL); }

    FUSED_INLINE void prefetch(Range range, int rank) const { row_view<T>(params[X], x_start).prefetch(range, rank); }

    FUSED_INLINE Inputs load(const Map& map) const {
        const auto x = row_view<T>(params[X], x_start).fetch(map);
        Inputs inputs;
        if (adds()) {
            with_sum_dtype([&](auto tag) {
                auto sum = row_view<FUSED_TYPE(tag)>(params[RESIDUAL], residual_start).fetch(map);
                sum.set_all([&](int u, int i) { return x(u, i) + sum(u, i); });
                inputs.set_all(sum);
            });
        } else if constexpr (ALL_OPTIONS) {
            inputs.set_all(x);
        } else {
            inputs = x;
        }
        pad_with_pivot(inputs, map);
        return inputs;
    }

    FUSED_INLINE State fold(const Inputs& x, const Map& map) const { return State::of(x, map); }
    FUSED_INLINE State merge(State a, State b) const { return State::merge(a, b); }

    FUSED_INLINE Result finalize(State state) const {
        if (!ALL_OPTIONS || !params.has(MEAN)) return Result::of(state, params.options);
        const Geometry& geometry = params.geometry;
        const Coord coord(geometry, index * geometry.segments);
        return Result::fixed(params, coord.offset(geometry, MEAN), coord.offset(geometry, VARIANCE));
    }

    FUSED_INLINE void write_row_results(const Result& result) const {
        if constexpr (!Stores) {
            Acc* const to = data<Acc>(params[STATISTICS_OUT]) + index;
            const i64 rows = params.options.rows;
            to[0] = result.high, to[rows] = result.scale, to[2 * rows] = result.shift;
        }
    }

    FUSED_INLINE void store(const Inputs& x, const Map& map, const Result& result) const {
        // The sum is laid out as the output is.
        if (adds())
            with_sum_dtype([&](auto tag) { row_view<FUSED_TYPE(tag)>(params[SUM], output.start).store(map, x); });
        FUSED_UNROLL
        for (int first = 0; first < Map::U; first += SLICE) {
            if (first > 0 && !map.present(first)) break;
            store_slice(map.template slice<SLICE>(first),
                        [&](int u, int i) { return result.normalize(x(first + u, i)); });
        }
    }

  private:
    // The packs that are stored at a time. With more, the parameters would take too many registers.
    static constexpr int SLICE = N > 1 ? 16 / N : Map::U;

    template <class Slice, class F> FUSED_INLINE void store_slice(const Slice& map, F normalized) const {
        Acc z[SLICE * N];
        const auto update = [&](auto next) {
            FUSED_UNROLL
            for (int at = 0; at < SLICE * N; ++at) z[at] = next(z[at], at / N, at % N);
        };
        const auto apply = [&](int slot, i64 start, auto next) {
            with_compatible_dtype<T, false>(params[slot].dtype, [&](auto tag) {
                const auto values = row_view<FUSED_TYPE(tag)>(params[slot], start).fetch(map);
                update([&](Acc z, int u, int i) { return next(z, values(u, i)); });
            });
        };
        const Acc offset = params.options.weight_offset;
        update([&](Acc, int u, int i) { return normalized(u, i); });
        if (params.has(WEIGHT)) apply(WEIGHT, weight_start, [=](Acc z, Acc weight) { return z * (weight + offset); });
        if (params.has(BIAS)) apply(BIAS, bias_start, [](Acc z, Acc bias) { return z + bias; });
        activate(params.options, z);
        output.store(map, [&](int u, int i) { return z[u * N + i]; });
    }

    template <class F> FUSED_INLINE void with_sum_dtype(F use) const {
        with_compatible_dtype<T, false>(params[RESIDUAL].dtype, use);
    }
};

template <class T, class Map, OptionSet With> using Norm = NormOp<T, Map, With, true>;
template <class T, class Map, OptionSet With> using NormStatistics = NormOp<T, Map, With, false>;

}  // namespace fused::norm
