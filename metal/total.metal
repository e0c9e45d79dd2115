// The sums that turn the losses of rows into one loss, and the divisors that its gradient needs.

namespace fused {

struct Total {
    enum { TARGETS = 2, Z_LOSSES = 3, UPSTREAM = 4, WEIGHTS = 5, WEIGHT_SUM = 6, RESULT = 7, FACTORS = 8 };
    enum { N = 1, STRIDED = 5, SHIFTS = 0 };

    // Nothing is stored, so the fold reads what it needs.
    struct Kept {};

    struct State {
        float sum, z_sum, weight, count, peak_mass, peak_upstream;
    };

    typedef State Result;

    thread const Context* cx;
    Row<STRIDED> row;
    Range live;

    METAL_FUNC void start(thread const Context& context, Row<STRIDED> piece) {
        cx = &context;
        row = piece;
        live = row.range;
    }

    METAL_FUNC Kept load(Tile<N>) const { return Kept{}; }
    METAL_FUNC State empty() const { return State{0.0f, 0.0f, 0.0f, 0.0f, 0.0f, 0.0f}; }
    METAL_FUNC float get_or(int slot, int col, float unbound) const { return cx->bound(slot) ? row.each(*cx, slot).get(col) : unbound; }

    METAL_FUNC State fold(Kept, Tile<N> tile) const {
        constant Options& options = cx->options();
        const float spread = cx->bound(WEIGHT_SUM) ? options.share * fabs(float(cx->floats(WEIGHT_SUM)[0])) : float(options.smoothing);
        State state = empty();
        for (int e = 0; e < ELEMENTS && tile.holds(e); ++e) {
            const int col = tile.col(e);
            float weight = 1.0f;
            if (cx->bound(TARGETS)) {
                const long id = row.each(*cx, TARGETS).get_id(col);
                if (cx->ignores(id)) continue;
                if (cx->bound(WEIGHTS) && id >= 0 && id < options.classes) weight = cx->floats(WEIGHTS)[id];
            }
            const float upstream = fabs(get_or(UPSTREAM, col, 1.0f));
            const float mass = options.confidence * fabs(weight) + spread;
            state = merge(state, State{get_or(X, col, 0.0f), get_or(Z_LOSSES, col, 0.0f), weight, 1.0f, upstream * mass, upstream});
        }
        return state;
    }

    METAL_FUNC State merge(State a, State b) const {
        return State{a.sum + b.sum, a.z_sum + b.z_sum, a.weight + b.weight, a.count + b.count,
                     fmax(a.peak_mass, b.peak_mass), fmax(a.peak_upstream, b.peak_upstream)};
    }

    METAL_FUNC State finish(State state) const { return state; }
    METAL_FUNC float over(float value, float divisor) const { return !cx->has(MEAN) ? value : divisor == 0.0f ? 0.0f : value / divisor; }

    METAL_FUNC void report(State state) const {
        constant Options& options = cx->options();
        if (cx->bound(RESULT)) {
            strand(*cx, RESULT, long(row.index)).set(0, over(state.sum, state.weight) + over(state.z_sum, state.count));
        }
        if (!cx->bound(FACTORS)) return;

        const float of_loss = over(1.0f, state.weight);
        const float of_z_loss = over(1.0f, state.count);
        const float peak = fma(fabs(of_loss), state.peak_mass, 32.0f * options.z_loss * of_z_loss * state.peak_upstream);
        float unit = peak * options.scale / 4096.0f;
        if (!cx->has(HEADROOM) || !(unit > 1e-30f && unit < 1e30f)) unit = 1.0f;
        // The places that `total::factor` names in src/job/kernels.rs.
        device float* factors = cx->floats(FACTORS);
        factors[0] = of_loss / unit;
        factors[1] = of_z_loss / unit;
        factors[4] = options.grad_scale * unit;
        factors[8] = 0.0f;
        factors[12] = 1.0f;
    }
};

}  // namespace fused
