// Softmax and log-softmax, and their gradient.
#pragma once

#include "scores.cuh"

namespace fused::softmax {

template <class T, class Map, OptionSet With> struct Softmax : Scores<T, Map, With> {
    using Base = Scores<T, Map, With>;
    using Acc = Accumulator<T>;
    using Inputs = typename Base::Values;
    using State = OnlineSoftmax<Acc>;
    using Base::options, Base::output, Base::exp_scale;

    FUSED_INLINE Softmax(const Params<Acc>& params, const Row& row, int) : Base(params, row) {}

    FUSED_INLINE bool log() const { return options.log; }
    FUSED_INLINE Acc fill_value() const { return log() ? -inf<Acc> : 0; }
    FUSED_INLINE Inputs load(const Map& map) const {
        return this->scores(map, [] {}, [](const auto&) {});
    }

    FUSED_INLINE State fold(const Inputs& z, const Map& map) const {
        if (sizeof(T) > 2 && !log()) return State::naive(z, map, exp_scale());
        return State::approx_if(this->approx() && !log(), z, map, exp_scale(), [](int, int, Acc) {});
    }

    FUSED_INLINE State merge(State a, State b) const { return State::merge(a, b, exp_scale()).state; }

    // Probabilities in the input's dtype take a fast path, marked by a `term` that is not NaN. It normalizes them: for
    // halves it is added to the exponent, and otherwise it multiplies the exponential.
    struct Result {
        Acc base, term, log_sum;
    };

    FUSED_INLINE Result finalize(State state) const {
        const auto row = this->finalize_with_sink(state);
        Acc term = row.inverse;
        if constexpr (sizeof(T) == 2)
            term = state.rest == -1 ? 0 : fma(-state.base(), exp_scale(), __log2f(row.inverse));
        const bool fast_path =
            !log() && (!Base::OTHER_DTYPE || this->params[OUT].dtype == this->params[X].dtype) && State::can_fuse(term);
        if (fast_path) return {state.base(), term, 0};
        return {state.base(), not_a_number<Acc>, isnan(row.inverse) ? row.inverse : row.excess + row.state.log_sum()};
    }

    FUSED_INLINE void store(const Inputs& z, const Map& map, const Result& row) const {
        if (!isnan(row.term)) {
            return output.as().store(map, [&](int u, int i) {
                return sizeof(T) == 2 ? fast_exp(fma(z(u, i), exp_scale(), row.term))
                                      : fast_exp((z(u, i) - row.base) * exp_scale()) * row.term;
            });
        }
        const Acc per_half = -2 * options.scaling.unit;
        output.store(map, [&](int u, int i) {
            const Acc unmasked = fma(half_gap(row.base, Acc(z(u, i))), per_half, -row.log_sum),
                      logarithm = z(u, i) == -inf<Acc> ? -inf<Acc> : unmasked;
            return log() ? logarithm : fast_exp(logarithm * LOG_E<Acc>);
        });
    }
};

// dz = p · (g − Σ p · g), or for logarithms g − p · Σ g.
template <class T, class Map, OptionSet With> struct SoftmaxGradient : Scores<T, Map, With> {
    using Base = Scores<T, Map, With>;
    using Acc = Accumulator<T>;
    using Base::options, Base::output, Base::params, Base::exp_scale;
    static constexpr int SECOND_INPUT = GRAD_OUT;
    // Rounding to a half hides the error of a cheaper exponent.
    static constexpr bool APPROX = sizeof(T) == 2 && !Base::OTHER_DTYPE;

    struct Inputs {
        typename Base::Values z;
        Fragment<std::conditional_t<Base::OTHER_DTYPE, Acc, T>, Map> grad_out;
    };

    struct State {
        OnlineSoftmax<Acc> softmax;
        Acc dot;

        static FUSED_INLINE State empty() { return {OnlineSoftmax<Acc>::empty(), 0}; }
    };

    struct Result {
        Acc base, inverse, dot, sink_gradient;
    };

    u64 index;
    i64 grad_out_start;

    FUSED_INLINE SoftmaxGradient(const Params<Acc>& params, const Row& row, int)
        : Base(params, row), index(row.index), grad_out_start(row.start<Map::N, GRAD_OUT>(params)) {}

    FUSED_INLINE bool log() const { return options.log; }
    FUSED_INLINE Acc fill_value() const { return 0; }
    FUSED_INLINE RowView<T> grad_out() const { return row_view<T>(params[GRAD_OUT], grad_out_start); }

    FUSED_INLINE void prefetch(Range range, int rank) const {
        Base::prefetch(range, rank);
        if (params[GRAD_OUT].dtype == params[X].dtype) grad_out().prefetch(range, rank);
    }

    FUSED_INLINE Inputs load(const Map& map) const {
        Inputs inputs;
        const auto load_grad_out = [&] {
            if constexpr (Base::OTHER_DTYPE)
                inputs.grad_out = load_as_acc<T, true>(params[GRAD_OUT], grad_out_start, map);
            else inputs.grad_out = grad_out().fetch(map);
        };
        inputs.z = this->scores(map, load_grad_out, [&](const auto& drops) { inputs.grad_out.clear_dropped(drops); });
        return inputs;
    }

    // The upstream gradient may hold anything at a dropped position, even NaN.
    FUSED_INLINE void mask_tail(Inputs& inputs, const Map&) const { inputs.grad_out.clear_dropped(inputs.z); }

    FUSED_INLINE State fold(const Inputs& inputs, const Map& map) const {
        Acc dot = 0;
        const auto add = [&](int u, int i, Acc term) { dot = fma(term, inputs.grad_out(u, i), dot); };
        const auto softmax = OnlineSoftmax<Acc>::approx_if(APPROX, inputs.z, map, exp_scale(), add);
        if (log()) {
            dot = 0;
            map.for_each([&](int u, int i) { dot += inputs.grad_out(u, i); });
        }
        return {softmax, dot};
    }

    FUSED_INLINE State merge(State a, State b) const {
        const auto merged = OnlineSoftmax<Acc>::merge(a.softmax, b.softmax, exp_scale());
        return {merged.state, log() ? a.dot + b.dot : merged.sum(a.dot, b.dot)};
    }

    FUSED_INLINE Result finalize(State state) const {
        const auto row = this->finalize_with_sink(state.softmax);
        const Acc dot = state.dot * row.inverse;
        return {state.softmax.base(), row.inverse, dot, -mul_no_nan(row.sink_probability, log() ? state.dot : dot)};
    }

    FUSED_INLINE void write_row_results(const Result& row) const {
        if (params.has(GRAD_SINKS)) data<Acc>(params[GRAD_SINKS])[index] = row.sink_gradient;
    }

    FUSED_INLINE void store(const Inputs& inputs, const Map& map, const Result& row) const {
        const Acc scale = options.bias_gradient ? 1 : options.scale;
        if constexpr (APPROX) {
            const Acc offset = fma(-row.base, exp_scale(), __log2f(row.inverse * scale));
            if (!log() && OnlineSoftmax<Acc>::can_fuse(offset) && isfinite(row.dot)) {
                // Adding 0 turns the −0 of a dropped position into +0.
                return store_through_cap(inputs.z, map, [&](int u, int i) {
                    return fma(fast_exp(fma(inputs.z(u, i), exp_scale(), offset)), inputs.grad_out(u, i) - row.dot,
                               Acc(0));
                });
            }
        }
        // One expression serves both softmax and log-softmax.
        const Acc per_term = log() ? scale : row.inverse * scale, inside = log() ? 0 : 1, direct = log() ? scale : 0;
        store_through_cap(inputs.z, map, [&](int u, int i) {
            const Acc term = fast_exp((inputs.z(u, i) - row.base) * exp_scale()), grad_out = inputs.grad_out(u, i);
            const Acc dz = fma(term * per_term, fma(grad_out, inside, -row.dot), grad_out * direct);
            return inputs.z(u, i) == -inf<Acc> ? 0 : dz;
        });
    }

  private:
    template <class F>
    FUSED_INLINE void store_through_cap(const typename Base::Values& z, const Map& map, F gradient) const {
        if constexpr (With == (WITH_CAP | WITH_FLAGS)) {
            // With nothing added to it, a score gives the slope, as accurately as a half needs.
            const Acc per_limit = this->capped() ? reciprocal(options.scaling.cap.limit) : 0;
            output.store(map, [&](int u, int i) {
                const Acc tanh = z(u, i) * per_limit;
                return gradient(u, i) * fmax(fma(-tanh, tanh, Acc(1)), Acc(0));
            });
        } else if constexpr (With & WITH_CAP) {
            auto result = Fragment<Acc, Map>::of(map, gradient);
            if (this->capped() && !options.bias_gradient) {
                const auto x = this->input.load(map, 0);
                with_cap<With>(options.scaling.cap, [&](auto cap) {
                    result.set(map, [&](int u, int i) { return mul_no_nan(result(u, i), cap.slope(x(u, i))); });
                });
            }
            output.store(map, result);
        } else {
            output.store(map, gradient);
        }
    }
};

}  // namespace fused::softmax
