// Copies between dtypes and layouts, scaling and accumulating on the way.

namespace fused {

// An elementwise op: with no reduction, its walk is only the store.
template <int Pack> struct Convert {
    enum { N = Pack, ALIGNS_PACKS = 0 };

    struct Inputs {};
    struct State {};
    typedef float Result;

    thread const Context* cx;
    RowView from, to;
    Range active;
    bool ignored;

    METAL_FUNC void start(thread const Context& context, Row row) {
        cx = &context;
        from = row.elements(context, X);
        to = row.elements(context, OUT);
        active = row.range;
        ignored = cx->has(TARGETS) && is_ignored(cx->options().ignored, row.per_row(context, TARGETS).get_id(0));
    }

    METAL_FUNC Inputs load(ThreadMap<N>) const { return Inputs{}; }

    METAL_FUNC float finalize() const {
        return (cx->has(FACTOR) ? float(cx->floats(FACTOR)[0]) : 1.0f) * cx->options().scale;
    }

    METAL_FUNC float fill_value() const { return 0.0f; }

    METAL_FUNC void store(Inputs, ThreadMap<N> map, float factor) const {
        for (int e = 0; e < ELEMENTS && map.is_valid(e); ++e) {
            const int col = map.col(e);
            if (to.dtype == I64 || to.dtype == U8) to.set_id(col, from.get_id(col));
            else if (ignored) to.set(col, 0.0f);
            else if (cx->options().accumulate) to.set(col, fma(factor, from.get(col), to.get(col)));
            else to.set(col, factor * from.get(col));
        }
    }
};

}  // namespace fused
