// Cross-entropy and log-sum-exp, with the gradient from the same read.
//
// With lp the log-probabilities, a row's loss is −hard_weight · lp[target] − Σ soft[c] · lp[c]. The soft weights come
// from label smoothing or from target probabilities.

namespace fused {

// Losses are scaled down by this before they are summed, since one row's may overflow where the mean does not.
constant constexpr float SHRINK = 1.0f / float(EXCESS);

template <int Pack> struct Loss {
    enum { N = Pack, ALIGNS_PACKS = 1 };

    // The logits with their bias, before the cap.
    typedef Fragment Inputs;

    struct State {
        OnlineSoftmax softmax;
        // The target's logit from the one thread that read it, and 0 from the others.
        float target_logit;
        // Σ soft and Σ soft · gap, whose terms have one sign and so never cancel.
        float soft_sum, gap_sum;
    };

    static_assert(sizeof(State) == SUMMARY_LEN * sizeof(float), "a summary is a state");

    struct Result {
        State state;
        float hard_weight;
        // The factors of the gradients of the cross-entropy and of the z-loss.
        float loss_factor, z_loss_factor;
    };

    thread const Context* cx;
    Row row;
    Range active;
    long target;
    // The target's column in this split, or −1, which no thread holds.
    int target_col;
    bool ignored, valid;

    METAL_FUNC void start(thread const Context& context, Row located) {
        cx = &context;
        row = located;
        active = row.range;
        target = 0;
        target_col = -1;
        ignored = false;
        valid = true;
        if (!cx->options().ids) return;

        target = row.per_row(*cx, TARGETS).get_id(0);
        ignored = is_ignored(cx->options().ignored, target);
        valid = !ignored && target >= 0 && target < cx->options().classes;
        if (ignored) active.end = active.begin;
        if (!valid) return;
        const long col = target - cx->options().first_class - row.origin;
        if (col >= active.begin && col < active.end) target_col = int(col);
    }

    METAL_FUNC float exp_scale() const { return cx->options().scaling.unit * LOG_E; }
    METAL_FUNC bool is_soft() const { return cx->options().soft; }
    METAL_FUNC float row_weight() const { return cx->has(ROW_WEIGHTS) ? row.per_row(*cx, ROW_WEIGHTS).get(0) : 1.0f; }

    METAL_FUNC bool has_z_loss(State state) const {
        return cx->options().z_loss != 0.0f && state.softmax.rest != -1.0f;
    }

    METAL_FUNC Capped capped(float x) const {
        return cx->options().scaling.capped ? softcap(cx->options().scaling.cap, x) : Capped{x, 1.0f};
    }

    // base − z in nats, times SHRINK: the plain gap may overflow where its product with a small weight does not.
    METAL_FUNC float gap(float base, float z) const {
        return half_gap(base, z) * (2.0f * SHRINK * cx->options().scaling.unit);
    }

    METAL_FUNC Fragment load(ThreadMap<N> map) const {
        Fragment x = row.elements(*cx, X).load(map, -INF);
        if (cx->has(BIAS)) {
            const Fragment biases = row_view(*cx, BIAS, row.origin).load(map, 0.0f);
            FUSED_EACH(e) x.at[e] += biases.at[e];
        }
        return x;
    }

    // 0 outside the map's range.
    METAL_FUNC Fragment class_weights(ThreadMap<N> map) const {
        if (cx->has(WEIGHTS)) return row_view(*cx, WEIGHTS, cx->options().first_class + row.origin).load(map, 0.0f);
        Fragment weights;
        FUSED_EACH(e) weights.at[e] = map.is_valid(e) ? 1.0f : 0.0f;
        return weights;
    }

    METAL_FUNC Fragment soft_weights(ThreadMap<N> map) const {
        if (!is_soft()) return splat(0.0f);
        const float confidence = cx->options().confidence;
        const float share = cx->options().share;
        const Fragment q = cx->options().probabilities ? row.elements(*cx, TARGETS).load(map, 0.0f) : splat(0.0f);
        Fragment weights = class_weights(map);
        FUSED_EACH(e) weights.at[e] *= fma(confidence, q.at[e], share);
        return weights;
    }

    METAL_FUNC State empty() const { return State{empty_softmax(), 0.0f, 0.0f, 0.0f}; }

    METAL_FUNC State fold(Fragment x, ThreadMap<N> map) const {
        State state = empty();
        Fragment z, terms;
        FUSED_EACH(e) {
            z.at[e] = capped(x.at[e]).value;
            if (map.col(e) == target_col) state.target_logit = x.at[e];
        }
        state.softmax = fold_softmax(z, exp_scale(), terms);
        if (!is_soft()) return state;

        const Fragment weights = soft_weights(map);
        FUSED_EACH(e) {
            state.soft_sum += weights.at[e];
            state.gap_sum += mul_no_nan(weights.at[e], gap(state.softmax.base(), z.at[e]));
        }
        return state;
    }

    METAL_FUNC State merge(State a, State b) const {
        const MergedSoftmax merged = merge_softmax(a.softmax, b.softmax, exp_scale());
        // The gaps of the side with the smaller maximum grow by the difference of the maxima. A side with no finite
        // logit needs no correction, since its sum is already 0 or +inf.
        const float max_gap = fabs(gap(a.softmax.maximum, b.softmax.maximum));
        const bool both_finite = fmin(a.softmax.maximum, b.softmax.maximum) > -INF;
        const float correction = both_finite ? mul_no_nan(merged.first_wins ? b.soft_sum : a.soft_sum, max_gap) : 0.0f;
        return State{
            merged.state, a.target_logit + b.target_logit, a.soft_sum + b.soft_sum, a.gap_sum + b.gap_sum + correction};
    }

    METAL_FUNC Result finalize(State state) const {
        constant Options& options = cx->options();
        if (cx->has(SHARDS)) {
            for (uint shard = 0; shard < options.shards; ++shard) {
                state = merge(state, read_state<State>(cx->words(SHARDS), shard * cx->geometry().rows + row.index));
            }
        }
        Result result = Result{state, cx->options().probabilities ? 0.0f : float(options.confidence), 0.0f, 0.0f};
        // An id out of range makes its row NaN as a NaN logit would, so logits of −inf still get a gradient of 0.
        if (!valid) result.hard_weight = not_a_number();
        else if (cx->has(WEIGHTS) && cx->options().ids) result.hard_weight *= cx->floats(WEIGHTS)[target];

        float grad_out = options.grad_scale * row_weight();
        if (cx->has(GRAD_OUT)) grad_out *= row.per_row(*cx, GRAD_OUT).get(0);
        result.loss_factor = cx->has(LOSS_FACTOR) ? grad_out * cx->floats(LOSS_FACTOR)[0] : grad_out;
        if (has_z_loss(state)) {
            const float factor = cx->has(LOSS_FACTOR) ? grad_out * cx->floats(Z_LOSS_FACTOR)[0] : grad_out;
            result.z_loss_factor = factor * 2.0f * options.z_loss * state.softmax.log_sum_exp(options.scaling.unit);
        }
        return result;
    }

    METAL_FUNC void write_row_results(Result result) const {
        const State state = result.state;
        if (cx->has(SUMMARY)) write_state(cx->words(SUMMARY), row.index, state);
        if (!cx->has(LOSSES)) return;

        const float shrink = cx->options().shrink * row_weight();
        float loss = state.softmax.log_sum_exp(cx->options().scaling.unit);
        float z_loss = 0.0f;
        if (!valid) {
            loss = ignored ? 0.0f : not_a_number();
        } else if (cx->options().ids || cx->options().probabilities) {
            if (has_z_loss(state)) z_loss = cx->options().z_loss * shrink * loss * loss;
            const float gap_sum =
                mul_no_nan(result.hard_weight, gap(state.softmax.base(), capped(state.target_logit).value)) +
                state.gap_sum;
            // The last term is a plain product, so that a NaN propagates even if the weights are 0.
            loss = mul_no_nan(shrink / SHRINK, gap_sum) +
                (result.hard_weight + state.soft_sum) * shrink * state.softmax.log_sum();
        }
        if (cx->has(Z_LOSSES)) cx->floats(Z_LOSSES)[row.index] = z_loss;
        else loss += z_loss;
        cx->floats(LOSSES)[row.index] = loss;
    }

    METAL_FUNC float fill_value() const { return 0.0f; }

    METAL_FUNC void store(Fragment x, ThreadMap<N> map, Result result) const {
        Fragment out = cx->options().target_gradient ? target_gradient(x, map, result) : logit_gradient(x, map, result);
        FUSED_EACH(e) out.at[e] = x.at[e] == -INF ? 0.0f : out.at[e];
        row.elements(*cx, OUT).store(map, out);
    }

    METAL_FUNC Fragment logit_gradient(Fragment x, ThreadMap<N> map, Result result) const {
        const OnlineSoftmax softmax = result.state.softmax;
        const float factor = softmax.inverse() * cx->options().scale;
        Fragment out = soft_weights(map);
        FUSED_EACH(e) {
            const Capped z = capped(x.at[e]);
            // Clamped, since a recomputed cap may round to just above the maximum.
            const float term = precise::exp2(fmin(z.value - softmax.base(), 0.0f) * exp_scale());
            // (Σ weights · probability − this class's weight) · (1 + rest). The two nearly cancel in a confident
            // row, and this order keeps the precision.
            const float soft = fma(-out.at[e], softmax.rest, fma(result.state.soft_sum, term, -out.at[e]));
            const float hard = map.col(e) == target_col ? term - 1.0f - softmax.rest : term;
            const float dz = fma(result.loss_factor, fma(result.hard_weight, hard, soft), result.z_loss_factor * term);
            out.at[e] = dz * factor * z.slope;
        }
        return out;
    }

    METAL_FUNC Fragment target_gradient(Fragment x, ThreadMap<N> map, Result result) const {
        const OnlineSoftmax softmax = result.state.softmax;
        const float factor = result.loss_factor * cx->options().confidence;
        const float log_sum = softmax.log_sum();
        Fragment out = class_weights(map);
        FUSED_EACH(e) {
            out.at[e] = factor * out.at[e] * fma(log_sum, SHRINK, gap(softmax.base(), capped(x.at[e]).value)) / SHRINK;
        }
        return out;
    }
};

template <int Pack> using LossGradient = Loss<Pack>;

}  // namespace fused
