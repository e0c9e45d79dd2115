// Log-sum-exp, entropy, and the log-probabilities and ranks of given tokens, from one read. It also saves the max of
// each chunk of the row, for top_k.cuh.
#pragma once

#include "../../core/cap.cuh"
#include "../../core/online_softmax.cuh"
#include "../../core/op.cuh"
#include "../../core/warp.cuh"
#include "../../generated/log_probs.cuh"

namespace fused::log_probs {

// What a row's capped logits are multiplied by, before and after their max is subtracted.
template <class Acc> struct Factors {
    Acc before, unit;

    // As `temperature_factors` in src/job/scaling.rs. A temperature out of range makes the unit NaN.
    template <class Given> static FUSED_INLINE Factors of(const Options<Acc>& options, Given temperature) {
        using Exact = decltype(Acc() + Given());
        constexpr bool IS_F64 = std::is_same_v<Acc, f64>;
        constexpr Exact HUGE_TEMPERATURE = IS_F64 ? 0x1p1000 : 0x1p100, MAX_UNIT = IS_F64 ? 0x1p1022 : 0x1p126;
        const Exact before = temperature > HUGE_TEMPERATURE ? 1 / HUGE_TEMPERATURE : 1;
        const Exact divisor = temperature == 0                 ? 1
                              : temperature > HUGE_TEMPERATURE ? fmin(temperature * before, HUGE_TEMPERATURE)
                                                               : temperature;
        const Exact unit = 1 / (divisor * options.scaling.per_unit);
        return {Acc(before), divisor > 0 && unit <= MAX_UNIT ? Acc(unit) : not_a_number<Acc>};
    }

    // A low temperature magnifies the error of a cap, so this takes the precise form.
    FUSED_INLINE Acc score(const Options<Acc>& options, Acc x) const {
        return before * (options.scaling.capped ? PreciseCap<Acc>{options.scaling.cap}.value(x) : x);
    }
};

// What is needed to turn a row's logit into its log-probability.
template <class Acc> struct FinishedRow {
    Factors<Acc> factors;
    Acc base, log_sum;

    FUSED_INLINE Acc log_probability(const Options<Acc>& options, Acc x) const {
        if (x == -inf<Acc> && !isnan(factors.unit)) return x;
        return fma(half_gap(base, factors.score(options, x)), -2 * factors.unit, -log_sum);
    }
};

// A row group must be whole warps. A chunk is the columns of one pack across a warp.
template <class T, class Map_, OptionSet> struct LogProbs : OpDefaults {
    static constexpr bool STORES = false, SEGMENTS = false, IN_CHUNKS = true;

    using Acc = Accumulator<T>;
    using Args = Params<Acc>;
    using Map = Map_;
    using Inputs = Fragment<T, Map>;
    static constexpr int N = Map::N;
    static_assert(sizeof(FinishedRow<Acc>) == FINISHED_ROW_VALUES * sizeof(Acc));

    struct State {
        OnlineSoftmax<Acc> softmax;
        // Σ fast_exp(exponent) · exponent.
        Acc entropy_sum;
        u32 count_above[TOKENS_AT_ONCE];

        static FUSED_INLINE State empty() { return {OnlineSoftmax<Acc>::empty(), 0, {}}; }
    };

    const Params<Acc>& params;
    const Options<Acc>& options;
    RowView<T> input;
    Range active;
    u64 index;
    // The address of its chunks' maxima.
    u64 maxima;
    Factors<Acc> factors;
    int tokens;
    // The logit of each token, and one bit for each that is in range.
    Acc token_logits[TOKENS_AT_ONCE];
    u32 in_range = 0;

    FUSED_INLINE LogProbs(const Params<Acc>& params, const Row& row, int)
        : params(params),
          options(params.options),
          input(row_view<T>(params[X], row.start<N, X>(params))),
          active(row.range),
          index(row.index),
          factors{options.before, options.unit},
          tokens(min(options.tokens - options.first_token, i64(TOKENS_AT_ONCE))) {
        const Operand &ids = params[TOKENS], &chunks = params[CHUNK_MAXIMA];
        maxima = chunks.address + (index * chunks.step + row.origin / (32 * N)) * sizeof(Acc);
        if (const Operand& temperatures = params[TEMPERATURES]; params.has(TEMPERATURES)) {
            const i64 at = row.coord.offset(params.geometry, TEMPERATURES);
            if (temperatures.dtype == DType::F64) factors = factors.of(options, data<f64>(temperatures)[at]);
            else factors = factors.of(options, read_float<f32>(temperatures, at));
        }
        FUSED_UNROLL
        for (int t = 0; t < TOKENS_AT_ONCE; ++t) {
            token_logits[t] = not_a_number<Acc>;
            if (t >= tokens) continue;
            const i64 id =
                read_id(ids, row.coord.offset(params.geometry, TOKENS) + (options.first_token + t) * ids.step);
            if (u64(id) >= u64(params.geometry.cols)) continue;
            token_logits[t] = Acc(data<T>(params[X])[row.offsets[X] + id * params[X].step]);
            in_range |= 1 << t;
        }
    }

    FUSED_INLINE Acc exp_scale() const { return factors.unit * LOG_E<Acc>; }
    FUSED_INLINE void prefetch(Range range, int rank) const { input.prefetch(range, rank); }
    FUSED_INLINE Inputs load(const Map& map) const { return input.load(map, -inf<Acc>); }

    FUSED_INLINE State fold(const Inputs& x, const Map& map) const {
        State state = State::empty();
        if (params.has(CHUNK_MAXIMA)) save_maxima(x, map);
        FUSED_UNROLL
        for (int t = 0; t < TOKENS_AT_ONCE; ++t) {
            if (t >= tokens) break;
            state.count_above[t] = x.count_above(map, token_logits[t]);
        }
        const bool is_plain = !options.scaling.capped && factors.before == 1;
        if constexpr (Inputs::USES_HALF2) {
            if (is_plain && fold_halves(x, map, state)) return state;
        } else if (is_plain) {
            return fold_scores(x, map, state), state;
        }
        // A few packs at a time, since their scores take more registers.
        constexpr int SLICE = Map::U < 4 ? Map::U : 4;
        FUSED_UNROLL
        for (int first = 0; first < Map::U && (first == 0 || map.present(first)); first += SLICE) {
            const auto slice = map.template slice<SLICE>(first);
            const auto score = [&](int u, int i) { return factors.score(options, x(first + u, i)); };
            State part = State::empty();
            fold_scores(Fragment<Acc, ThreadMap<N, SLICE, Map::SHORT>>::of(slice, score), slice, part);
            state = merge(state, part);
        }
        return state;
    }

    FUSED_INLINE State merge(State a, State b) const {
        const auto merged = OnlineSoftmax<Acc>::merge(a.softmax, b.softmax, exp_scale());
        const Acc loser_sum = 1 + (merged.first_wins ? b : a).softmax.rest;
        State state = {merged.state,
                       fma(loser_sum * merged.factor, merged.exponent, merged.sum(a.entropy_sum, b.entropy_sum))};
        FUSED_UNROLL
        for (int t = 0; t < TOKENS_AT_ONCE; ++t) state.count_above[t] = a.count_above[t] + b.count_above[t];
        return state;
    }

    FUSED_INLINE State finalize(State state) const { return state; }

    FUSED_INLINE void write_row_results(const State& state) const {
        const OnlineSoftmax<Acc> softmax = state.softmax;
        const Acc unit = factors.unit;
        const FinishedRow<Acc> row = {factors, softmax.base(), isnan(unit) ? unit : softmax.log_sum()};
        if (params.has(FINISHED_ROWS)) data<FinishedRow<Acc>>(params[FINISHED_ROWS])[index] = row;
        data<Acc>(params[LOG_SUM_EXP])[index] = softmax.log_sum_exp(unit);
        data<Acc>(params[ENTROPY])[index] = row.log_sum - state.entropy_sum * softmax.inverse() / LOG_E<Acc>;
        FUSED_UNROLL
        for (int t = 0; t < TOKENS_AT_ONCE; ++t) {
            if (t >= tokens) break;
            const u64 at = index * options.tokens + options.first_token + t;
            data<Acc>(params[TOKEN_LOGPROBS])[at] = row.log_probability(options, token_logits[t]);
            data<u32>(params[TOKEN_RANKS])[at] = in_range >> t & 1 ? state.count_above[t] + 1 : 0;
        }
    }

  private:
    template <class Values, class Packs>
    FUSED_INLINE void fold_scores(const Values& z, const Packs& map, State& state) const {
        state.softmax = OnlineSoftmax<Acc>::of(z, map, exp_scale(), [&](int, int, Acc gap, Acc term) {
            state.entropy_sum = fma(term, fmax(gap * exp_scale(), underflow<Acc>), state.entropy_sum);
        });
    }

    // The same in far fewer instructions, unless the exponents are too large, or `floor` would not fit an f16.
    FUSED_INLINE bool fold_halves(const Inputs& x, const Map& map, State& state) const {
        const Acc max = x.max(map), base = OnlineSoftmax<Acc>{max}.base(), offset = -base * exp_scale();
        if (!OnlineSoftmax<Acc>::can_fuse(offset) || exp_scale() < 0.01f || exp_scale() > 1e4f) return false;
        // Its term is 0, as that of −inf is, but its exponent is finite.
        const Acc floor = -512 * reciprocal(exp_scale());
        Acc sum = 0, tilt = 0;
        const auto add = [&](Acc z) {
            const Acc exponent = fma(z, exp_scale(), offset), term = fast_exp(exponent);
            sum += term, tilt = fma(term, exponent, tilt);
        };
        const float2 top = x.extract_max(map, [&](int, const auto& others) {
            const auto raised = Inputs::at_least(others, floor);
            FUSED_UNROLL
            for (int i = 0; i < N; ++i) add(raised[i]);
        });
        add(fmax(top.y, floor));
        // Corrects for the rounding error of `offset`.
        const Acc error = fma(base, exp_scale(), offset), factor = fast_exp(-error);
        state.entropy_sum = fma(-error, sum, tilt) * factor;
        state.softmax = {max, max == -inf<Acc> ? -1 : sum * factor};
        return true;
    }

    FUSED_INLINE void save_maxima(const Inputs& x, const Map& map) const {
        KeyOf<Acc> keys[Map::U];
        FUSED_UNROLL
        for (int u = 0; u < Map::U; ++u) keys[u] = warp_max(key_of(map.present(u) ? x.max_of_pack(u) : -inf<Acc>));
        if (threadIdx.x % 32 != 0) return;
        FUSED_UNROLL
        for (int u = 0; u < Map::U; ++u) {
            const u64 to = add_bytes(maxima, u32(map.col(u)) / (32 * N), sizeof(Acc));
            if (map.present(u)) store_bits<false>(to, value_of(keys[u]));
        }
    }
};

}  // namespace fused::log_probs
