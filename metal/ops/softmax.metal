// Softmax and log-softmax of z = softcap(scale · x) + alibi + bias, and their gradient.

namespace fused {

constant constexpr float LOWEST = -3.402823466e38f;

// What turns a row's scores into probabilities or log-probabilities.
struct Finalized {
    float base, inverse, log_sum, sink_probability;
};

// The scores z of a split of a row, with −inf at masked positions.
struct Scores {
    thread const Context* cx;
    Row row;
    // The query's column, relative to the split's origin.
    long query_offset;

    // Returns the columns within both the window and the row's length.
    METAL_FUNC Range start(thread const Context& context, Row located) {
        cx = &context;
        row = located;
        query_offset = 0;
        if (!cx->has(QUERY) && !cx->has(LENGTHS)) return row.range;

        constant Options& options = cx->options();
        long keys = cx->geometry().cols;
        if (cx->has(LENGTHS)) keys = min(keys, row.per_row(*cx, LENGTHS).get_id(0));
        const long diagonal = row.offsets[QUERY] + keys - options.queries;
        query_offset = diagonal - row.origin;
        return row.intersect(diagonal - options.left, min(diagonal + options.right + 1, keys));
    }

    METAL_FUNC float exp_scale() const { return cx->options().scaling.unit * LOG_E; }

    template <int N> METAL_FUNC Fragment load(ThreadMap<N> map) const {
        Fragment z = row.elements(*cx, X).load(map, -INF);
        // The part of the scale that is still to be applied.
        float before = cx->options().scaling.before;
        if (cx->options().scaling.capped) {
            FUSED_EACH(e) z.at[e] = softcap(cx->options().scaling.cap, z.at[e]).value;
            before = 1.0f;
        }
        if (cx->has(SLOPES)) {
            const float slope = row.per_row(*cx, SLOPES).get(0), per_unit = cx->options().scaling.per_unit;
            FUSED_EACH(e) {
                z.at[e] = add_bias(z.at[e], before, -slope * fabs(float(query_offset - map.col(e)) * per_unit));
            }
            before = 1.0f;
        }
        if (cx->has(BIAS)) {
            const Fragment biases = row.elements(*cx, BIAS).load(map, 0.0f);
            FUSED_EACH(e) {
                z.at[e] = biases.at[e] == -INF
                    ? -INF
                    : add_bias(z.at[e], before, biases.at[e] * cx->options().scaling.per_unit);
            }
        }
        if (cx->has(KEEP)) {
            const Fragment flags = row.elements(*cx, KEEP).load(map, 0.0f);
            FUSED_EACH(e) z.at[e] = flags.at[e] != 0.0f ? z.at[e] : -INF;
        }
        if (cx->has(DROP)) {
            const Fragment flags = row.elements(*cx, DROP).load(map, 0.0f);
            FUSED_EACH(e) z.at[e] = flags.at[e] == 0.0f ? z.at[e] : -INF;
        }
        return z;
    }

    // The sum is clamped, so that overflow never masks a score. A score that is already masked stays masked.
    METAL_FUNC float add_bias(float z, float scale, float addend) const {
        return z == -INF ? z : max_nan(fma(z, scale, addend), LOWEST);
    }

    METAL_FUNC Finalized finalize(OnlineSoftmax state) const {
        Finalized finalized = Finalized{state.base(), state.inverse(), state.log_sum(), 0.0f};
        if (!cx->has(SINKS) || state.rest == -1.0f) return finalized;

        const float sink = row.per_row(*cx, SINKS).get(0);
        const float sink_above_max =
            sink == INF ? not_a_number() : fma(-state.maximum, float(cx->options().scaling.unit), sink);
        // The smaller of the sink and the maximum is scaled down, so nothing overflows.
        const float ratio = precise::exp2(-fabs(sink_above_max) * LOG_E);
        const float rest = sink_above_max > 0.0f ? (1.0f + state.rest) * ratio : state.rest + ratio;
        finalized.inverse = (sink_above_max > 0.0f ? ratio : 1.0f) / (1.0f + rest);
        finalized.sink_probability = (sink_above_max > 0.0f ? 1.0f : ratio) / (1.0f + rest);
        finalized.log_sum = fmax(sink_above_max, 0.0f) + log_one_plus(rest);
        return finalized;
    }
};

template <int Pack> struct Softmax {
    enum { N = Pack, ALIGNS_PACKS = 1 };
    typedef Fragment Inputs;
    typedef OnlineSoftmax State;
    typedef Finalized Result;

    thread const Context* cx;
    Scores scores;
    Range active;

    METAL_FUNC void start(thread const Context& context, Row row) {
        cx = &context;
        active = scores.start(context, row);
    }

    METAL_FUNC Fragment load(ThreadMap<N> map) const { return scores.load(map); }
    METAL_FUNC State empty() const { return empty_softmax(); }

    METAL_FUNC State fold(Fragment z, ThreadMap<N>) const {
        Fragment terms;
        return fold_softmax(z, scores.exp_scale(), terms);
    }

    METAL_FUNC State merge(State a, State b) const { return merge_softmax(a, b, scores.exp_scale()).state; }
    METAL_FUNC Result finalize(State state) const { return scores.finalize(state); }
    METAL_FUNC void write_row_results(Result) const {}
    METAL_FUNC float fill_value() const { return cx->options().log ? -INF : 0.0f; }

    METAL_FUNC void store(Fragment z, ThreadMap<N> map, Result result) const {
        const float gap_scale = -2.0f * cx->options().scaling.unit;
        Fragment out;
        if (cx->options().log) {
            FUSED_EACH(e) out.at[e] = fma(half_gap(result.base, z.at[e]), gap_scale, -result.log_sum);
        } else {
            FUSED_EACH(e) out.at[e] = precise::exp2((z.at[e] - result.base) * scores.exp_scale()) * result.inverse;
        }
        // Masked positions get the fill value even in a row that is otherwise NaN.
        FUSED_EACH(e) out.at[e] = z.at[e] == -INF ? fill_value() : out.at[e];
        scores.row.elements(*cx, OUT).store(map, out);
    }
};

// dz = p · (g − Σ p · g), or for logarithms g − p · Σ g.
template <int Pack> struct SoftmaxGradient {
    enum { N = Pack, ALIGNS_PACKS = 1 };

    struct Inputs {
        Fragment z, grad_out;
    };

    struct State {
        OnlineSoftmax softmax;
        float sum;
    };

    struct Result {
        float base, inverse, sum, sink_gradient;
    };

    thread const Context* cx;
    Scores scores;
    Range active;

    METAL_FUNC void start(thread const Context& context, Row row) {
        cx = &context;
        active = scores.start(context, row);
    }

    METAL_FUNC Inputs load(ThreadMap<N> map) const {
        return Inputs{scores.load(map), scores.row.elements(*cx, GRAD_OUT).load(map, 0.0f)};
    }

    METAL_FUNC State empty() const { return State{empty_softmax(), 0.0f}; }

    METAL_FUNC State fold(Inputs inputs, ThreadMap<N>) const {
        Fragment terms;
        State state = State{fold_softmax(inputs.z, scores.exp_scale(), terms), 0.0f};
        FUSED_EACH(e) {
            // The upstream gradient of a masked position may be anything, even NaN.
            if (inputs.z.at[e] != -INF) {
                state.sum = fma(cx->options().log ? 1.0f : terms.at[e], inputs.grad_out.at[e], state.sum);
            }
        }
        return state;
    }

    METAL_FUNC State merge(State a, State b) const {
        const MergedSoftmax merged = merge_softmax(a.softmax, b.softmax, scores.exp_scale());
        return State{merged.state, cx->options().log ? a.sum + b.sum : merged.sum(a.sum, b.sum)};
    }

    METAL_FUNC Result finalize(State state) const {
        const Finalized finalized = scores.finalize(state.softmax);
        const float sum = state.sum * finalized.inverse;
        const float sink_gradient = -mul_no_nan(finalized.sink_probability, cx->options().log ? state.sum : sum);
        return Result{finalized.base, finalized.inverse, sum, sink_gradient};
    }

    METAL_FUNC void write_row_results(Result result) const {
        if (cx->has(GRAD_SINKS)) cx->floats(GRAD_SINKS)[scores.row.index] = result.sink_gradient;
    }

    METAL_FUNC float fill_value() const { return 0.0f; }

    METAL_FUNC void store(Inputs inputs, ThreadMap<N> map, Result result) const {
        const bool input_gradient = !cx->options().bias_gradient;
        const float scale = input_gradient ? float(cx->options().scale) : 1.0f;
        Fragment out;
        FUSED_EACH(e) {
            const float term = precise::exp2((inputs.z.at[e] - result.base) * scores.exp_scale());
            const float grad_out = inputs.grad_out.at[e];
            const float dz =
                cx->options().log ? fma(-term, result.sum, grad_out) : term * result.inverse * (grad_out - result.sum);
            out.at[e] = inputs.z.at[e] == -INF ? 0.0f : dz * scale;
        }
        if (input_gradient && cx->options().scaling.capped) {
            const Fragment x = scores.row.elements(*cx, X).load(map, 0.0f);
            FUSED_EACH(e) out.at[e] = mul_no_nan(out.at[e], softcap(cx->options().scaling.cap, x.at[e]).slope);
        }
        scores.row.elements(*cx, OUT).store(map, out);
    }
};

}  // namespace fused
