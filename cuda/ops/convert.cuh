// Copies between dtypes and layouts, scaling and accumulating on the way.
#pragma once

#include "../core/op.cuh"
#include "../generated/convert.cuh"

namespace fused::convert {

template <class T, class Map_, OptionSet> struct Convert : OpDefaults {
    static constexpr bool FOLDS = false;

    using Acc = Accumulator<T>;
    using Args = Params<Acc>;
    using Map = Map_;

    struct alignas(16) Inputs {};
    struct State {
        static FUSED_INLINE State empty() { return {}; }
    };

    const Args& params;
    Range active;
    i64 from, to;
    bool ignored = false;

    FUSED_INLINE Convert(const Args& params, const Row& row, int)
        : params(params), active(row.range), from(row.start<Map::N, X>(params)), to(row.start<Map::N, OUT>(params)) {
        if (params.has(TARGETS))
            ignored = is_ignored(params.options.ignored,
                                 read_id(params[TARGETS], row.coord.offset(params.geometry, TARGETS)));
    }

    FUSED_INLINE Inputs load(const Map&) const { return {}; }

    FUSED_INLINE Acc finalize(State) const {
        const Acc scale = params.options.scale;
        return params.has(FACTOR) ? *data<Acc>(params[FACTOR]) * scale : scale;
    }

    FUSED_INLINE void store(Inputs, const Map& map, Acc factor) const {
        if constexpr (Map::N > 1) {
            const auto x = row_view<T>(params[X], from).fetch(map);
            row_view<T>(params[OUT], to).store(map, [&](int u, int i) { return ignored ? 0 : factor * x(u, i); });
        } else {
            store_any_dtypes(map, factor);
        }
    }

  private:
    FUSED_INLINE void store_any_dtypes(const Map& map, Acc factor) const {
        if (params[OUT].dtype == DType::I64 || params[OUT].dtype == DType::U8) {
            FUSED_ROLLED
            for (int u = 0; u < Map::U && map.present(u); ++u) {
                const i64 value = read_id(params[X], from + map.col(u) * params[X].step);
                if (params[OUT].dtype == DType::U8)
                    *row_view<u8>(params[OUT], to).template at<1>(map.col(u)) = value != 0;
                else *row_view<i64>(params[OUT], to).template at<1>(map.col(u)) = value;
            }
            return;
        }
        Fragment<Acc, Map> values{};
        with_float(params[X].dtype, [&](auto tag) {
            const auto x = row_view<FUSED_TYPE(tag)>(params[X], from).load(map, 0);
            values.set(map, [&](int u, int i) { return ignored ? 0 : factor * Acc(x(u, i)); });
        });
        with_float(params[OUT].dtype, [&](auto tag) {
            const auto out = row_view<FUSED_TYPE(tag)>(params[OUT], to);
            if (params.options.accumulate) {
                const auto old = out.load(map, 0);
                values.set(map, [&](int u, int i) { return values(u, i) + Acc(old(u, i)); });
            }
            out.store(map, values);
        });
    }
};

}  // namespace fused::convert
