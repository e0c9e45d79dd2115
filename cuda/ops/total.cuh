// The sums that turn the losses of rows into one loss, and the divisors that its gradient needs.
#pragma once

#include "../core/op.cuh"

namespace fused {

template <class W> struct Total : OpDefaults {
    static constexpr int TARGETS = 2, Z_LOSSES = 3, UPSTREAM = 4, WEIGHTS = 5, WEIGHT_SUM = 6, RESULT = 7, FACTORS = 8;
    static constexpr bool STORES = false;

    using Shape = Single<4>;
    using Values = Batch<W, Shape>;

    struct Kept {
        Values values, z_losses, upstream;
        i64 ids[Shape::U];
    };

    struct State {
        W sum, z_sum, weight, count, peak_mass, peak_upstream;

        static FUSED_INLINE State empty() { return {}; }
    };

    const Params& params;
    const Options& options;
    Range live;
    u64 index;
    i64 values_at, targets_at, z_losses_at = 0, upstream_at = 0;

    FUSED_INLINE Total(const Params& params, const Row& row, int)
        : params(params),
          options(params.options),
          live(row.range),
          index(row.index),
          values_at(row.start<1, X>(params)),
          targets_at(row.start<1, TARGETS>(params)) {
        if (params[Z_LOSSES].bound()) z_losses_at = row.start<1, Z_LOSSES>(params);
        if (params[UPSTREAM].bound()) upstream_at = row.start<1, UPSTREAM>(params);
    }

    FUSED_INLINE Kept load(const Shape& tile) const {
        Kept kept = {};
        if (params[Z_LOSSES].bound()) kept.z_losses = strand<W>(params[Z_LOSSES], z_losses_at).load(tile, 0);
        if (params[UPSTREAM].bound()) kept.upstream = strand<W>(params[UPSTREAM], upstream_at).load(tile, 0);
        if (params[X].bound()) kept.values = strand<W>(params[X], values_at).load(tile, 0);
        if (params[TARGETS].bound()) {
            with_integer(params[TARGETS].dtype, [&](auto tag) {
                const auto ids = strand<FUSED_TYPE(tag)>(params[TARGETS], targets_at);
                tile.each_pack([&](int u) { kept.ids[u] = tile.present(u) ? *ids.template at<1>(tile.col(u)) : 0; });
            });
        }
        return kept;
    }

    FUSED_INLINE State fold(const Kept& kept, const Shape& tile) const {
        const W* const weights = params[WEIGHTS].as<W>();
        const bool weighted = params[WEIGHTS].bound() && params[TARGETS].bound();
        const W spread =
            params[WEIGHT_SUM].bound() ? W(options.share) * fabs(*params[WEIGHT_SUM].as<W>()) : W(options.smoothing);
        const auto counts = [&](int u) {
            return tile.present(u) && !(params[TARGETS].bound() && options.ignores(kept.ids[u]));
        };
        State state = State::empty();
        tile.each_pack([&](int u) {
            if (counts(u)) state.sum += kept.values(u, 0), state.z_sum += kept.z_losses(u, 0), state.count += 1;
        });
        if (!weighted && !options.has(flag::HEADROOM)) {
            state.weight = state.count;
            return state;
        }
        tile.each_pack([&](int u) {
            const i64 id = kept.ids[u];
            const W weight = weighted && u64(id) < u64(options.classes) ? weights[id] : 1;
            const W upstream = params[UPSTREAM].bound() ? fabs(kept.upstream(u, 0)) : 1;
            const W mass = fma(W(options.confidence), fabs(weight), spread);
            if (counts(u)) state = merge(state, {0, 0, weight, 0, upstream * mass, upstream});
        });
        return state;
    }

    FUSED_INLINE State merge(State a, State b) const {
        return {a.sum + b.sum,
                a.z_sum + b.z_sum,
                a.weight + b.weight,
                a.count + b.count,
                fmax(a.peak_mass, b.peak_mass),
                fmax(a.peak_upstream, b.peak_upstream)};
    }

    FUSED_INLINE State finish(State state) const { return state; }

    FUSED_INLINE void report(State state) const {
        const auto over = [&](W value, W divisor) {
            return !options.has(flag::MEAN) ? value : divisor == 0 ? 0 : value / divisor;
        };
        if (params[RESULT].bound()) {
            const W result = over(state.sum, state.weight) + over(state.z_sum, state.count);
            with_float(params[RESULT].dtype,
                       [&](auto tag) { params[RESULT].as<FUSED_TYPE(tag)>()[index] = FUSED_TYPE(tag)(result); });
        }
        if (!params[FACTORS].bound()) return;

        const W of_loss = over(1, state.weight), of_z_loss = over(1, state.count);
        W unit = fma(fabs(of_loss), state.peak_mass, 32 * W(options.z_loss) * of_z_loss * state.peak_upstream) *
                 W(options.scale) / 4096;
        if (!options.has(flag::HEADROOM) || !(unit > W(1e-30) && unit < W(1e30))) unit = 1;
        W* const factors = params[FACTORS].as<W>();
        factors[0] = of_loss / unit;
        factors[1] = of_z_loss / unit;
        factors[4] = W(options.grad_scale) * unit;
        factors[8] = 0;
        factors[12] = 1;
    }
};

}  // namespace fused
