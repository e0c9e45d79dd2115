// The walk that every op takes over a row: load, fold into a state, merge, finalize, store.
//
// The host's plan picks the strategy through `Geometry` alone, which means the same as on CUDA. A row's last
// fragment stays in registers for the store, and earlier ones are read again. Threadgroups that share a row write
// partial states to device memory, and a second launch merges them.
//
// An op works on one split of a row, and has:
//   N, ALIGNS_PACKS          the elements of a pack, and whether packs are aligned to memory or to the row
//   Inputs, State            its fragments, and the monoid that it folds them into
//   start(cx, row)           sets `active`, the columns that it reads
//   load(map), empty(), fold(inputs, map), merge(a, b)
//   finalize(state)          the row's `Result`, which one thread passes to `write_row_results(result)`
// An op that stores also has `store(inputs, map, result)`, and `fill_value()` for the columns that are not active.

namespace fused {

template <class Op> struct Walker {
    typedef typename Op::Inputs Inputs;
    typedef typename Op::State State;
    typedef typename Op::Result Result;
    enum { N = Op::N };

    thread const Context* cx;
    RowGroup group;
    ulong first_segment, last_segment;
    // The segment that `row` and `op` are at.
    ulong segment;
    Row row;
    Op op;
    Inputs inputs;

    METAL_FUNC void start(thread const Context& context) {
        cx = &context;
        group = row_group(context);
        first_segment = cx->segment_split * cx->geometry().split_segments;
        last_segment = min(first_segment + cx->geometry().split_segments, ulong(cx->geometry().segments)) - 1;
        seek(first_segment);
    }

    METAL_FUNC void seek(ulong next) {
        constant Geometry& geometry = cx->geometry();
        segment = next;
        row.index = group.row;
        row.locate(*cx, group.row * geometry.segments + segment);
        const long first_element = cx->has(OUT) ? row.per_row(*cx, OUT).start : row.per_row(*cx, X).start;
        const int shift = Op::ALIGNS_PACKS ? int(first_element & (N - 1)) : 0;
        row.origin = long(cx->col_split) * geometry.split_cols - shift;
        const long remaining = group.in_bounds ? max(geometry.cols - row.origin, long(0)) : long(0);
        const bool is_last = cx->col_split + 1 == cx->col_splits;
        const int end = int(is_last ? remaining : min(remaining, long(geometry.split_cols)));
        row.range = Range{min(cx->col_split == 0 ? shift : 0, end), end};
        op.start(*cx, row);
    }

    METAL_FUNC int fragment_cols() const { return int(group.threads_per_row) * ELEMENTS; }

    METAL_FUNC int fragment_count(Range range) const {
        return range.begin < range.end ? (range.end - (range.begin & -N) - 1) / fragment_cols() + 1 : 0;
    }

    METAL_FUNC ThreadMap<N> thread_map(Range range, int index) const {
        const int first = (range.begin & -N) + index * fragment_cols() + int(group.rank) * N;
        return ThreadMap<N>{first, int(group.threads_per_row) * N, range};
    }

    METAL_FUNC State fold() {
        State state = op.empty();
        while (true) {
            for (int index = 0; index < fragment_count(op.active); ++index) {
                inputs = op.load(thread_map(op.active, index));
                state = op.merge(state, op.fold(inputs, thread_map(op.active, index)));
            }
            if (segment == last_segment) return state;
            seek(segment + 1);
        }
    }

    METAL_FUNC State gather() const {
        const uint partials = cx->geometry().partials;
        const ulong row = cx->geometry().subrows > 1 ? group.row / cx->geometry().subrows : group.row;
        State state = op.empty();
        for (uint index = group.rank; index < partials; index += group.threads_per_row) {
            state = op.merge(state, read_state<State>(cx->words(PARTIALS_IN), row * partials + index));
        }
        return state;
    }

    // Returns false, and no result, if this launch only saves a partial state.
    METAL_FUNC bool reduce(thread Result& result) {
        State state = op.empty();
        if (cx->phases().fold) state = fold();
        else if (cx->phases().gather) state = gather();
        if (cx->phases().fold || cx->phases().gather) state = all_reduce(*cx, group, op, state);

        const bool is_leader = group.in_bounds && group.rank == 0;
        const uint split = cx->segment_split * cx->col_splits + cx->col_split;
        if (cx->phases().save) {
            if (is_leader) {
                write_state(cx->words(PARTIALS_OUT), group.row * cx->segment_splits * cx->col_splits + split, state);
            }
            return false;
        }
        result = op.finalize(state);
        if (is_leader && split == 0) op.write_row_results(result);
        return true;
    }

    // Goes backwards, to start with the fragment that the fold left in registers.
    METAL_FUNC void store(Result result) {
        bool in_registers = cx->phases().fold;
        if (segment != last_segment) seek(last_segment);
        while (true) {
            for (int index = fragment_count(op.active) - 1; index >= 0; --index) {
                if (!in_registers) inputs = op.load(thread_map(op.active, index));
                op.store(inputs, thread_map(op.active, index), result);
                in_registers = false;
            }
            in_registers = false;
            for (int side = 0; side < 2; ++side) {
                const Range inactive =
                    side == 0 ? Range{row.range.begin, op.active.begin} : Range{op.active.end, row.range.end};
                for (int index = 0; index < fragment_count(inactive); ++index) {
                    row.elements(*cx, OUT).store(thread_map(inactive, index), splat(op.fill_value()));
                }
            }
            if (segment == first_segment) return;
            seek(segment - 1);
        }
    }
};

// The host sizes threadgroup memory and scratch by `StateValues`, from the kernel's description.
template <class Op, int StateValues> METAL_FUNC void reduce(thread const Context& cx) {
    static_assert(sizeof(typename Op::State) <= StateValues * sizeof(float), "state_values is too small");
    Walker<Op> walker;
    typename Op::Result result;
    walker.start(cx);
    walker.reduce(result);
}

template <class Op, int StateValues> METAL_FUNC void reduce_and_store(thread const Context& cx) {
    static_assert(sizeof(typename Op::State) <= StateValues * sizeof(float), "state_values is too small");
    Walker<Op> walker;
    typename Op::Result result;
    walker.start(cx);
    if (walker.reduce(result) && cx.phases().store) walker.store(result);
}

template <class Op> METAL_FUNC void map(thread const Context& cx) {
    Walker<Op> walker;
    walker.start(cx);
    walker.store(walker.op.finalize());
}

}  // namespace fused
