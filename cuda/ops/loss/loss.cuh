// Cross-entropy and log-sum-exp, with the gradient from the same read: the work for each element.
#pragma once

#include "capped.cuh"

namespace fused::loss {

template <class T, class Map> struct Logits {
    Fragment<T, Map> x;
};

template <class T, class Target, class Map> struct LogitsAndTargets : Logits<T, Map> {
    Fragment<Target, Map> q;
};

template <class T, class Map, OptionSet With, bool Stores> struct LossOp : LossRow<T, Map, With, Stores> {
    using Base = LossRow<T, Map, With, Stores>;
    using Base::capped, Base::soft, Base::exp_scale, Base::gap, Base::has_probabilities;
    using Base::params, Base::options, Base::output, Base::origin, Base::targets_start;
    using typename Base::Acc, typename Base::State, typename Base::Result;
    // The kernel with all options has no registers to spare, and reads probabilities twice.
    static constexpr bool HOLDS_TARGETS = With & WITH_PROBABILITIES && With != WITH_ALL;
    static constexpr int SECOND_INPUT = HOLDS_TARGETS ? int(TARGETS) : int(X);
    // Each class has the same soft weight.
    static constexpr bool UNIFORM = With == WITH_SMOOTHING;

    using Target = std::conditional_t<bool(With& WITH_F32_TARGETS), Acc, T>;
    using Inputs = std::conditional_t<HOLDS_TARGETS, LogitsAndTargets<T, Target, Map>, Logits<T, Map>>;
    using Values = Fragment<std::conditional_t<bool(With& WITH_BIAS), Acc, T>, Map>;
    using Floats = Fragment<Acc, Map>;

    FUSED_INLINE LossOp(const Params<Acc>& params, const Row& row, int rank) : Base(params, row, rank) {}

    FUSED_INLINE void prefetch(Range range, int rank) const {
        Base::prefetch(range, rank);
        if (HOLDS_TARGETS) targets().prefetch(range, rank);
    }

    FUSED_INLINE Inputs load(const Map& map) const {
        Inputs inputs = {this->input.fetch(map, -inf<Acc>)};
        if constexpr (HOLDS_TARGETS) inputs.q = targets().load(map, 0);
        inputs.x.pad(map, -inf<Acc>);
        return inputs;
    }

    FUSED_INLINE State fold(const Inputs& inputs, const Map& map) const {
        // Issues the loads of the weights before the first use of the logits, so that they overlap.
        const auto weights = soft_weights(inputs, map, true);
        const Values z = with_cap_applied(biased(inputs.x, map), map);
        State state = State::empty();
        state.softmax = OnlineSoftmax<Acc>::template of < Stores || bool(With & WITH_SMOOTHING) > (z, map, exp_scale());
        if constexpr (With & WITH_SMOOTHING) {
            if (soft()) fold_soft_weights(state, z, weights, map);
        }
        return state;
    }

    FUSED_INLINE void store(const Inputs& inputs, const Map& map, const Result& row) const {
        const Acc scale = options.scale, rest = row.state.softmax.rest, mass = row.hard + row.state.mass;
        const Acc per_term = this->per_term(row);
        const Values values = biased(inputs.x, map), z = with_cap_applied(values, map);
        const auto weights = soft_weights(inputs, map, false);
        const auto term = [&](int u, int i) {
            // Clamped, because a recomputed logit may round to just above the max.
            const Acc below = With == WITH_ALL ? fmin(z(u, i) - row.base, Acc(0)) : z(u, i) - row.base;
            return fast_exp(below * exp_scale());
        };
        const auto hard_gradient = [&](int u, int i) { return term(u, i) * per_term; };
        const Acc loss_factor = row.loss_factor * row.inverse * scale,
                  z_loss_factor = row.z_loss_factor * row.inverse * scale;
        const auto soft_gradient = [&](int u, int i) {
            // This order avoids cancellation when the dominant class's weight and probability nearly agree.
            const Acc own = weights(u, i) * soft_scale(), excess = fma(-own, rest, fma(mass, term(u, i), -own));
            return fma(loss_factor, excess, z_loss_factor * term(u, i));
        };
        const auto store_kept = [&](const auto& gradient) {
            if constexpr (Values::USES_HALF2 && With != WITH_ALL) {
                output.as().store_packs(map, [&](int u) {
                    const auto pack = Pack<T, Map::N>::of([&](int i) { return gradient(u, i); });
                    return Values::without_dropped(pack, z.packs[u]);
                });
            } else {
                output.store(map, [&](int u, int i) { return z(u, i) == -inf<Acc> ? 0 : gradient(u, i); });
            }
        };

        if constexpr (With == WITH_ALL) {
            if (options.target_gradient) return store_kept(target_gradient(z, map, row));
            Floats result = soft() ? Floats::of(map, soft_gradient) : Floats::of(map, hard_gradient);
            if (capped()) {
                with_cap<With>(options.scaling.cap, [&](auto cap) {
                    result.set(map, [&](int u, int i) { return result(u, i) * cap.slope(values(u, i)); });
                });
            }
            store_kept(result);
        } else {
            // For halves, one fma gives the exponent and applies the factor too. Rounding to a half hides its error.
            const Acc offset = sizeof(T) == 2 ? fma(-row.base, exp_scale(), __log2f(per_term)) : 0;
            const bool fuses = sizeof(T) == 2 && OnlineSoftmax<Acc>::can_fuse(offset);
            const auto fused = [&](int u, int i) { return fast_exp(fma(z(u, i), exp_scale(), offset)); };
            if constexpr (With & WITH_SMOOTHING) {
                const Acc shift = -row.loss_factor * scale * options.share;
                if (HOLDS_TARGETS || !fuses) store_kept(soft_gradient);
                else store_kept([&](int u, int i) { return fma(UNIFORM ? 1 : weights(u, i), shift, fused(u, i)); });
            } else if (fuses) {
                output.store(map, fused);
            } else if (sizeof(T) > 2 && isfinite(per_term)) {
                output.store(map, hard_gradient);
            } else {
                store_kept(hard_gradient);
            }
        }
    }

  private:
    FUSED_INLINE RowView<Target> targets() const { return row_view<Target>(params[TARGETS], targets_start); }

    FUSED_INLINE Values biased(const Fragment<T, Map>& x, const Map& map) const {
        if constexpr (With & WITH_BIAS) {
            Values z;
            z.set_all(x);
            if (params.has(BIAS)) {
                const auto bias = row_view<Acc>(params[BIAS], origin).load(map, 0);
                z.set_all([&](int u, int i) { return z(u, i) + bias(u, i); });
            }
            return z;
        } else {
            return x;
        }
    }

    FUSED_INLINE Values with_cap_applied(Values z, const Map& map) const {
        if constexpr (With & WITH_CAP) {
            if (capped())
                with_cap<With>(options.scaling.cap,
                               [&](auto cap) { z.set(map, [&](int u, int i) { return cap.value(z(u, i)); }); });
        }
        return z;
    }

    // They are 0 outside the map's range.
    FUSED_INLINE Floats class_weights(const Map& map) const {
        if (With != WITH_ALL || params.has(WEIGHTS))
            return row_view<Acc>(params[WEIGHTS], options.first_class + origin).load(map, 0);
        return Floats::of(map, [&](int u, int i) { return Acc(map.is_valid(u, i)); });
    }

    FUSED_INLINE Acc soft_scale() const { return has_probabilities() ? 1 : options.share; }

    // The function that gives each, in units of `soft_scale()`. With `clips`, they are 0 outside the map's range.
    FUSED_INLINE auto soft_weights(const Inputs& inputs, const Map& map, bool clips) const {
        const Acc confidence = options.confidence, share = options.share;
        Floats loaded{};
        if (With == WITH_ALL ? soft() : With & WITH_CLASS_WEIGHTS) loaded = class_weights(map);
        if (With == WITH_ALL && has_probabilities()) {
            const auto q = load_as_acc<T, false>(params[TARGETS], targets_start, map);
            loaded.set_all([&](int u, int i) { return loaded(u, i) * fma(confidence, q(u, i), share); });
        }
        return [=, &inputs, &map](int u, int i) {
            if constexpr (With & WITH_CLASS_WEIGHTS) return loaded(u, i);
            Acc weight = 1;
            if constexpr (HOLDS_TARGETS) weight = fma(confidence, inputs.q(u, i), share);
            return !clips || map.is_valid(u, i) ? weight : 0;
        };
    }

    template <class F>
    FUSED_INLINE void fold_soft_weights(State& state, const Values& z, const F& weights, const Map& map) const {
        const Acc base = state.softmax.base();
        if constexpr (UNIFORM) {
            map.for_each([&](int u, int i) { state.gaps += map.is_valid(u, i) ? base - z(u, i) : 0; });
            state.mass = map.present(0) ? map.elements() : 0;
        } else {
            map.for_each([&](int u, int i) {
                state.mass += weights(u, i);
                // Other packs seldom have the −inf that padding has, and leave it to the slow sum below.
                const bool is_padded = Map::N == 1 || u < Map::EDGE_PACKS;
                if (!is_padded || weights(u, i) != 0) state.gaps = fma(weights(u, i), base - z(u, i), state.gaps);
            });
        }
        state.mass *= soft_scale();
        state.gaps = mul_no_nan(soft_scale(), state.gaps * options.scaling.unit * SHRINK<Acc>);
        if (isfinite(state.gaps)) return;
        // The fast sum overflowed, met 0 · inf, or is truly infinite. Redo it with terms that are scaled first.
        state.gaps = 0;
        map.for_each_pack([&](int u) {
            const auto pack = opaque(z.packs[u]);
            FUSED_UNROLL
            for (int i = 0; i < Map::N; ++i) state.gaps += mul_no_nan(weights(u, i) * soft_scale(), gap(base, pack[i]));
        });
    }

    FUSED_INLINE Floats target_gradient(const Values& z, const Map& map, const Result& row) const {
        const Acc factor = row.loss_factor * options.confidence, log_sum = row.state.softmax.log_sum();
        Floats result = class_weights(map);
        result.set(map, [&](int u, int i) {
            return factor * result(u, i) * fma(log_sum, SHRINK<Acc>, gap(row.base, z(u, i))) / SHRINK<Acc>;
        });
        return result;
    }
};

template <class T, class Map, OptionSet With> using Loss =
    std::conditional_t<With == WITH_CAP, CappedLoss<T, Map>, LossOp<T, Map, With, false>>;
template <class T, class Map, OptionSet With> using LossGradient =
    std::conditional_t<With == WITH_CAP, CappedLossGradient<T, Map>, LossOp<T, Map, With, true>>;

}  // namespace fused::loss
