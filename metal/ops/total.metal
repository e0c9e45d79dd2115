// Reduces the losses of rows to one loss, and computes the factors that its gradient needs.

namespace fused {

static_assert(ONE_AT + 1 == FACTORS_LEN, "the host allocates FACTORS up to its last entry");

// A sum, and the same sum scaled by 2^-40 for when the first overflows.
struct Sum {
    float plain, scaled;

    METAL_FUNC Sum plus(Sum other) const { return Sum{plain + other.plain, scaled + other.scaled}; }

    // A divisor of 0 gives 0.
    METAL_FUNC float divided_by(Sum divisor) const {
        if (divisor.plain == 0.0f) return 0.0f;
        return isfinite(plain) && isfinite(divisor.plain) ? plain / divisor.plain : scaled / divisor.scaled;
    }
};

METAL_FUNC Sum sum_of(float value) { return Sum{value, value / 1099511627776.0f}; }

template <int Pack> struct Total {
    enum { N = Pack, ALIGNS_PACKS = 0 };

    // No store follows, so the fold does its own loads and keeps no fragment.
    struct Inputs {};

    struct State {
        Sum sum, z_sum, weight;
        float count, max_grad;
    };

    typedef State Result;

    thread const Context* cx;
    Row row;
    Range active;

    METAL_FUNC void start(thread const Context& context, Row located) {
        cx = &context;
        row = located;
        active = row.range;
    }

    METAL_FUNC Inputs load(ThreadMap<N>) const { return Inputs{}; }
    METAL_FUNC State empty() const { return State{sum_of(0.0f), sum_of(0.0f), sum_of(0.0f), 0.0f, 0.0f}; }

    METAL_FUNC float get_or(int slot, int col, float unbound) const {
        return cx->has(slot) ? row.elements(*cx, slot).get(col) : unbound;
    }

    METAL_FUNC float given_factor(int index) const {
        return cx->has(DIVISORS) ? float(cx->floats(DIVISORS)[index]) : 1.0f;
    }

    // The bound on a row's gradient that src/kernels/total/mod.rs describes.
    METAL_FUNC float grad_bound(int col, float weight) const {
        constant Options& options = cx->options();
        float weight_bound = options.confidence * weight;
        if (cx->has(WEIGHT_SUM)) weight_bound += options.share * fabs(float(cx->floats(WEIGHT_SUM)[0]));
        else weight_bound = fmin(weight_bound, fmax(fabs(get_or(X, col, 0.0f)), 1e-20f * weight)) + options.smoothing;
        const float z_loss_grad =
            2.0f * precise::sqrt(float(options.z_loss)) * precise::sqrt(get_or(Z_LOSSES, col, 0.0f));
        const float max_grad = fabs(get_or(GRAD_OUT, col, 1.0f) * get_or(ROW_WEIGHTS, col, 1.0f)) *
            fma(fabs(given_factor(LOSS_AT)), weight_bound, given_factor(Z_LOSS_AT) * z_loss_grad);
        return isfinite(max_grad) ? max_grad : 0.0f;
    }

    METAL_FUNC State fold(Inputs, ThreadMap<N> map) const {
        constant Options& options = cx->options();
        State state = empty();
        for (int e = 0; e < ELEMENTS && map.is_valid(e); ++e) {
            const int col = map.col(e);
            float weight = 1.0f;
            if (cx->has(TARGETS)) {
                const long id = row.elements(*cx, TARGETS).get_id(col);
                if (is_ignored(cx->options().ignored, id)) continue;
                if (cx->has(WEIGHTS) && id >= 0 && id < options.classes) weight = cx->floats(WEIGHTS)[id];
            }
            const float max_grad = cx->options().headroom ? grad_bound(col, fabs(weight)) : 0.0f;
            state = merge(state, State{
                sum_of(get_or(X, col, 0.0f)), sum_of(get_or(Z_LOSSES, col, 0.0f)), sum_of(weight), 1.0f, max_grad});
        }
        return state;
    }

    METAL_FUNC State merge(State a, State b) const {
        return State{
            a.sum.plus(b.sum), a.z_sum.plus(b.z_sum), a.weight.plus(b.weight), a.count + b.count,
            fmax(a.max_grad, b.max_grad)};
    }

    METAL_FUNC State finalize(State state) const { return state; }

    METAL_FUNC void write_row_results(State state) const {
        constant Options& options = cx->options();
        const Sum one = sum_of(1.0f);
        const Sum weight = options.mean ? state.weight : one;
        const Sum count = options.mean ? sum_of(state.count) : one;
        if (cx->has(RESULT)) {
            row_view(*cx, RESULT, long(row.index))
                .set(0, (state.sum.divided_by(weight) + state.z_sum.divided_by(count)) / options.shrink);
        }
        if (!cx->has(FACTORS)) return;

        const float loss_factor = options.headroom ? given_factor(LOSS_AT) : one.divided_by(weight);
        const float z_loss_factor = options.headroom ? given_factor(Z_LOSS_AT) : one.divided_by(count);
        const float unit =
            options.headroom ? fmin(fmax(state.max_grad / 32768.0f * options.scale, 1e-30f), 1e30f) : 1.0f;
        device float* factors = cx->floats(FACTORS);
        factors[LOSS_AT] = loss_factor / unit;
        factors[Z_LOSS_AT] = z_loss_factor / unit;
        factors[ALPHA_AT] = options.grad_scale * unit;
        factors[ZERO_AT] = 0.0f;
        factors[ONE_AT] = 1.0f;
    }
};

}  // namespace fused
