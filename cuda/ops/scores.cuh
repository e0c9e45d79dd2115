// The scores of a softmax, z = softcap(scale · x) + alibi + bias, with −inf where one is dropped.
//
// A plain kernel has what costs nothing for each element: the scale, the band, lengths and sinks.
// A `Full` one has the other options too, and keeps the scores themselves.
#pragma once

#include "../core/normaliser.cuh"
#include "../core/walk.cuh"

namespace fused {

template <class T, class Shape_, bool Full> struct Scores : OpDefaults {
    static constexpr int UPSTREAM = 2, QUERY = 3, LENGTHS = 4, SINKS = 5, SLOPES = 6, BIAS = 7, KEEP = 8, DROP = 9;
    static constexpr bool FILLS = true, SEGMENTS = Full && Shape_::N == 1;

    using W = Wide<T>;
    using Shape = Shape_;
    using Values = Batch<std::conditional_t<Full, W, T>, Shape>;
    static constexpr int N = Shape::N;

    const Params& params;
    const Options& options;
    Strand<T> input;
    Output<T, Full> output;
    Range live;
    W sink = 0;
    i64 bias_at = 0, keep_at = 0, drop_at = 0;
    // The query's place, counted from the piece's origin.
    i64 position = 0;
    W slope = 0;

    FUSED_INLINE Scores(const Params& params, const Row& row)
        : params(params),
          options(params.options),
          input(strand<T>(params[X], row.start<N, X>(params))),
          output{params[OUT], row.start<N, OUT>(params)},
          live(row.range) {
        const auto at = [&](int slot) { return row.place.offset(params, slot); };
        if (params[SINKS].bound()) sink = read_float<W>(params[SINKS], at(SINKS));
        if (params[QUERY].bound() || params[LENGTHS].bound()) {
            i64 length = params.walk.cols;
            if (params[LENGTHS].bound()) length = min(length, i64(params[LENGTHS].as<u32>()[at(LENGTHS)]));
            const i64 place = (params[QUERY].bound() ? at(QUERY) : 0) + length - options.queries;
            live = row.within(place - options.left, min(place + options.right + 1, length));
            position = place - row.origin;
        }
        if constexpr (Full) {
            if (params[SLOPES].bound()) slope = read_float<W>(params[SLOPES], at(SLOPES));
            if (params[BIAS].bound()) bias_at = row.start<N, BIAS>(params);
            if (params[KEEP].bound()) keep_at = row.start<N, KEEP>(params);
            if (params[DROP].bound()) drop_at = row.start<N, DROP>(params);
        }
    }

    FUSED_INLINE W rate() const { return W(options.unit) * per_nat<W>; }

    // Whether the results are halves, which hide the error of a cheaper exponent.
    FUSED_INLINE bool rough() const { return sizeof(T) == 2 && (!Full || params[OUT].dtype == params[X].dtype); }

    FUSED_INLINE Values scores(const Shape& tile) const {
        // Beside a bias it is the bias that drops what the row lacks, and the input stays finite.
        const auto x = input.load(tile, Full && params[BIAS].bound() ? 0 : -inf<W>);
        if constexpr (!Full) {
            return x;
        } else {
            // Everything is asked for before anything is used, but for the rare second mask.
            const auto load_flags = [&](int slot) {
                return strand<u8>(params[slot], slot == KEEP ? keep_at : drop_at).load(tile, 0);
            };
            const int flag_slot = params[KEEP].bound() ? KEEP : DROP;
            Batch<u8, Shape> flags{};
            if (params[flag_slot].bound()) flags = load_flags(flag_slot);
            Values z{};
            if (params[BIAS].bound()) z = load_companion<T, false>(params[BIAS], bias_at, tile, -inf<f32>);

            add_input(z, x, tile);
            if (!params[flag_slot].bound()) return z;
            FUSED_ROLLED
            for (int slot = flag_slot;; flags = load_flags(++slot)) {
                z.set_all([&](int u, int i) { return flags(u, i) == (slot == KEEP) ? z(u, i) : -inf<W>; });
                if (slot == DROP || !params[DROP].bound()) return z;
            }
        }
    }

    // A probability is power · inverse, and its logarithm lacks `excess + state.log_sum()`.
    struct Finished {
        Normaliser<W> state;
        W inverse, excess;
    };

    FUSED_INLINE Finished finish_with_sink(Normaliser<W> state) const {
        W inverse = state.inverse(), excess = 0;
        if (params[SINKS].bound() && state.rest != -1) {
            const W above = sink == inf<W> ? not_a_number<W> : fma(-state.max, W(options.unit), sink);
            // Whichever of the sink and the max is smaller is scaled down, so nothing overflows.
            const W ratio = power(-fabs(above) * per_nat<W>);
            state.rest = above > 0 ? (1 + state.rest) * ratio : state.rest + ratio;
            inverse = (above > 0 ? ratio : 1) * reciprocal(1 + state.rest);
            excess = fmax(above, W(0));
        }
        return {state, inverse, excess};
    }

  private:
    // Turns the bias into the scores. A sum of finite values stays finite, and −inf wins over a NaN.
    FUSED_INLINE void add_input(Values& z, const Batch<T, Shape>& x, const Shape& tile) const {
        const auto set = [&](auto sum) {
            z.set(tile, [&](int u, int i) {
                return fmin(x(u, i), z(u, i)) == -inf<W> ? -inf<W> : at_least(sum(u, i), lowest<W>);
            });
        };
        const auto sloped = [&](int u, int i) { return fma(-slope, fabs(W(position - tile.col(u)) - i), z(u, i)); };
        const W before = options.before;
        if (options.has(flag::CAP)) {
            if (rough() && !params[SLOPES].bound() && !params[BIAS].bound())
                z.set(tile, [&](int u, int i) { return Capped<W>::roughly(options, x(u, i)); });
            else set([&](int u, int i) { return Capped<W>(options, x(u, i)).value + sloped(u, i); });
        } else if (params[SLOPES].bound() || (params[BIAS].bound() && !(x.peak() * before < W(1e30)))) {
            set([&](int u, int i) { return fma(x(u, i), before, sloped(u, i)); });
        } else {
            z.set_all([&](int u, int i) { return fma(x(u, i), before, z(u, i)); });
        }
    }
};

}  // namespace fused
