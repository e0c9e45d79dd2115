// The sums that turn the losses of rows into one loss, and the divisors that its gradient needs.
#pragma once

#include "../core/op.cuh"
#include "../generated/total.cuh"
#include "sum.cuh"

namespace fused::total {

template <class T, class Map_> struct Sums : OpDefaults {
    static constexpr bool STORES = false;

    using Acc = T;
    using Args = Params<Acc>;
    using Map = Map_;
    using Values = Fragment<Acc, Map>;

    struct Inputs {
        Values values, z_losses, grad_out, row_weights;
        i64 ids[Map::U];
    };

    struct State {
        Sum<Acc> sum, z_sum, weight;
        Acc count, max_grad;

        static FUSED_INLINE State empty() { return {}; }
    };

    const Params<Acc>& params;
    const Options<Acc>& options;
    Range active;
    u64 index;
    i64 values_start, targets_start, z_losses_start = 0, grad_out_start = 0, row_weights_start = 0;

    FUSED_INLINE Sums(const Params<Acc>& params, const Row& row, int)
        : params(params),
          options(params.options),
          active(row.range),
          index(row.index),
          values_start(row.start<1, X>(params)),
          targets_start(row.start<1, TARGETS>(params)) {
        if (params.has(Z_LOSSES)) z_losses_start = row.start<1, Z_LOSSES>(params);
        if (params.has(GRAD_OUT)) grad_out_start = row.start<1, GRAD_OUT>(params);
        if (params.has(ROW_WEIGHTS)) row_weights_start = row.start<1, ROW_WEIGHTS>(params);
    }

    FUSED_INLINE Inputs load(const Map& map) const {
        Inputs inputs = {};
        if (params.has(Z_LOSSES)) inputs.z_losses = row_view<Acc>(params[Z_LOSSES], z_losses_start).load(map, 0);
        if (params.has(GRAD_OUT)) inputs.grad_out = row_view<Acc>(params[GRAD_OUT], grad_out_start).load(map, 0);
        if (params.has(ROW_WEIGHTS))
            inputs.row_weights = row_view<Acc>(params[ROW_WEIGHTS], row_weights_start).load(map, 0);
        if (params.has(X)) inputs.values = row_view<Acc>(params[X], values_start).load(map, 0);
        if (params.has(TARGETS)) {
            with_integer(params[TARGETS].dtype, [&](auto tag) {
                const auto ids = row_view<FUSED_TYPE(tag)>(params[TARGETS], targets_start);
                map.for_each_pack([&](int u) { inputs.ids[u] = map.present(u) ? *ids.template at<1>(map.col(u)) : 0; });
            });
        }
        return inputs;
    }

    FUSED_INLINE State fold(const Inputs& inputs, const Map& map) const {
        const bool weighted = params.has(WEIGHTS) && params.has(TARGETS);
        State state = State::empty();
        map.for_each_pack([&](int u) {
            const i64 id = inputs.ids[u];
            if (!map.present(u) || (params.has(TARGETS) && is_ignored(options.ignored, id))) return;
            const Acc weight = weighted && u64(id) < u64(options.classes) ? data<Acc>(params[WEIGHTS])[id] : 1;
            const Acc max_grad = options.headroom ? grad_bound(inputs, u, fabs(weight)) : 0;
            state = merge(state, {Sum<Acc>::of(inputs.values(u, 0)), Sum<Acc>::of(inputs.z_losses(u, 0)),
                                  Sum<Acc>::of(weight), 1, max_grad});
        });
        return state;
    }

    FUSED_INLINE State merge(State a, State b) const {
        return {a.sum + b.sum, a.z_sum + b.z_sum, a.weight + b.weight, a.count + b.count, fmax(a.max_grad, b.max_grad)};
    }

    FUSED_INLINE State finalize(State state) const { return state; }

    FUSED_INLINE void write_row_results(State state) const {
        const Sum<Acc> one = Sum<Acc>::of(1);
        const Sum<Acc> weight = options.mean ? state.weight : one,
                       count = options.mean ? Sum<Acc>::of(state.count) : one;
        if (params.has(RESULT)) {
            const Acc result = (state.sum.divided_by(weight) + state.z_sum.divided_by(count)) / options.shrink;
            with_float(params[RESULT].dtype,
                       [&](auto tag) { data<FUSED_TYPE(tag)>(params[RESULT])[index] = FUSED_TYPE(tag)(result); });
        }
        if (!params.has(FACTORS)) return;

        const bool headroom = options.headroom;
        const Acc unit = headroom ? fmin(fmax(state.max_grad / 32768 * options.scale, Acc(1e-30)), Acc(1e30)) : 1;
        Acc* const factors = data<Acc>(params[FACTORS]);
        factors[LOSS_AT] = (headroom ? given_factor(LOSS_AT) : one.divided_by(weight)) / unit;
        factors[Z_LOSS_AT] = (headroom ? given_factor(Z_LOSS_AT) : one.divided_by(count)) / unit;
        factors[ALPHA_AT] = options.grad_scale * unit;
        factors[ZERO_AT] = 0;
        factors[ONE_AT] = 1;
    }

  private:
    FUSED_INLINE Acc given_factor(int at) const { return params.has(DIVISORS) ? data<Acc>(params[DIVISORS])[at] : 1; }

    // The bound on a row's gradient that src/kernels/total/mod.rs describes.
    FUSED_INLINE Acc grad_bound(const Inputs& inputs, int u, Acc weight) const {
        Acc mass = options.confidence * weight;
        if (params.has(WEIGHT_SUM)) mass += options.share * fabs(*data<Acc>(params[WEIGHT_SUM]));
        else mass = fmin(mass, fmax(fabs(inputs.values(u, 0)), Acc(1e-20) * weight)) + options.smoothing;
        const Acc z_loss_grad = 2 * sqrt(options.z_loss) * sqrt(inputs.z_losses(u, 0));
        Acc grad_out = params.has(GRAD_OUT) ? fabs(inputs.grad_out(u, 0)) : 1;
        if (params.has(ROW_WEIGHTS)) grad_out *= fabs(inputs.row_weights(u, 0));
        const Acc max_grad = grad_out * fma(fabs(given_factor(LOSS_AT)), mass, given_factor(Z_LOSS_AT) * z_loss_grad);
        return isfinite(max_grad) ? max_grad : 0;
    }
};

// The usual divisor is a count of the targets. With few classes they are many, and so it does nothing else.
template <class T, class Map> struct Count : Sums<T, Map> {
    using Base = Sums<T, Map>;
    using Base::params, Base::options, typename Base::State;
    using Inputs = int;

    FUSED_INLINE Count(const Params<T>& params, const Row& row, int rank) : Base(params, row, rank) {}

    FUSED_INLINE int load(const Map& map) const {
        int count = 0;
        with_integer(params[TARGETS].dtype, [&](auto tag) {
            FUSED_TYPE(tag) ids[Map::U] = {};
            const auto view = row_view<FUSED_TYPE(tag)>(params[TARGETS], this->targets_start);
            view.for_each_address(map, [&](int u, u64 from) {
                if (map.present(u)) ids[u] = *global_ptr<FUSED_TYPE(tag)>(from);
            });
            FUSED_UNROLL
            for (int u = 0; u < Map::U; ++u) count += map.present(u) && !is_ignored(options.ignored, ids[u]);
        });
        return count;
    }

    FUSED_INLINE State fold(int count, const Map&) const { return {{}, {}, Sum<T>::of(count), T(count)}; }
};

template <class T, class Map, OptionSet With> using Total =
    std::conditional_t<With == WITH_NONE, Count<T, Map>, Sums<T, Map>>;

}  // namespace fused::total
