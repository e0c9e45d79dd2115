// The walk over a row of any width and layout.
//
// The host's plan picks the strategy through `Geometry` alone. A row's last fragment stays in registers, and earlier
// ones in the shared-memory cache while it has room; the rest are read again. Blocks that share a row merge their
// states in a cluster reduce, or through partial states in global memory and another launch.
#pragma once

#include <new>

#include "op.cuh"
#include "row_group.cuh"
#include "shared_cache.cuh"

namespace fused {

constexpr int MAX_SPLIT_COLS = 1 << 30;

template <class Op> struct Walker {
    using Args = typename Op::Args;
    using Map = typename Op::Map;
    using Inputs = typename Op::Inputs;
    using State = typename Op::State;
    static constexpr int N = Map::N;
    // In a column reduce adjacent rows share sectors, so skipping a row saves no traffic, while waiting for
    // `resolve_range` would delay the loads.
    static constexpr bool RESOLVES_LATE = N == 1 && !(Op::STORES && Op::FILLS) && !Op::SEGMENTS;

    const Args& params;
    const Geometry& geometry;
    const RowGroup group;
    const bool stores;
    // A launch that only stores goes in reverse, to start with the splits that are still in L2.
    const u32 col_split;

    FUSED_INLINE explicit Walker(const Args& params)
        : params(params),
          geometry(params.geometry),
          group(geometry),
          stores(Op::STORES && geometry.phases.store),
          col_split(geometry.phases.fold ? blockIdx.y : gridDim.y - 1 - blockIdx.y) {}

    // The alignment of fragments, in columns. It matters because a store to part of a sector is slow.
    FUSED_INLINE int store_alignment_cols() const {
        return Op::STORES && Op::FILLS && N > 1 ? geometry.store_alignment * N : N;
    }

    FUSED_INLINE Row row_at(u64 segment) const {
        const u64 index = group.row * Op::ROWS;
        const Coord coord(params.geometry, Op::SEGMENTS ? index * geometry.segments + segment : index);
        Row row = {
            index, coord, {coord.offset(params.geometry, X), Op::STORES ? coord.offset(params.geometry, OUT) : 0}};
        int shift = 0;
        if constexpr (N > 1 && !Op::IN_CHUNKS) {
            constexpr int ALIGNED_TO = Op::STORES ? OUT : X;
            const u32 first = u32(params[ALIGNED_TO].address) >> bytes_log2(params[ALIGNED_TO].dtype);
            shift = (first + u32(row.offsets[ALIGNED_TO])) & (store_alignment_cols() - 1);
        }
        const i64 start = col_split * geometry.split_cols;
        const int remaining = int(min(geometry.cols - start, i64(MAX_SPLIT_COLS + N))) + shift;
        const int end = !group.in_bounds             ? 0
                        : col_split + 1 == gridDim.y ? max(remaining, 0)
                                                     : min(remaining, int(geometry.split_cols));
        row.origin = start - shift;
        row.range = {min(col_split == 0 ? shift : 0, end), end};
        return row;
    }

    FUSED_INLINE int fragment_cols() const { return group.threads_per_row * N * Map::U; }

    FUSED_INLINE Map map_at(int col, Range range) const {
        return Map::at(col, {group.rank, group.threads_per_row, geometry.threads_reciprocal}, range,
                       Op::IN_CHUNKS && N > 1 ? 32 * N : store_alignment_cols());
    }

    // Rounds a range outwards to the alignment. An empty range stays empty.
    FUSED_INLINE Range aligned(Range range) const {
        const int begin = range.begin & -store_alignment_cols();
        return {begin,
                range.begin < range.end ? (range.end + store_alignment_cols() - 1) & -store_alignment_cols() : begin};
    }

    // The columns that the fragments of the active range write.
    FUSED_INLINE Range stored_range(const Op& op, Range row) const {
        const Range packs = aligned(op.active);
        return {max(packs.begin, row.begin), min(packs.end, row.end)};
    }

    // Returns the number of fragments.
    FUSED_INLINE int fold(Op& op, State& state, Inputs& inputs) const {
        const Range packs = aligned(op.active);
        int fragment = 0;
        FUSED_ROLLED
        for (int col = packs.begin; col < packs.end; col += fragment_cols(), ++fragment) {
            const Map map = map_at(col, op.active);
            inputs = op.load(map);
            if (N > 1 && geometry.phases.prefetch)
                op.prefetch({col + fragment_cols(), min(col + 2 * fragment_cols(), op.active.end)}, group.rank);
            const State folded = op.fold(inputs, map);
            state = fragment == 0 && !Op::SEGMENTS ? folded : op.merge(state, folded);
            if constexpr (Op::STORES) {
                if (fragment < geometry.cached_fragments) SharedCache<Inputs>::store(geometry, fragment, inputs);
            }
        }
        if (RESOLVES_LATE) op.resolve_range();
        op.after_fold(state);
        return fragment;
    }

    // Goes backwards, to start with the fragment in registers. `retained` is the count that `fold` returned, or 0 if
    // all fragments must be loaded.
    template <class Result>
    FUSED_INLINE void store(const Op& op, Range row, const Result& result, Inputs& inputs, int retained) const {
        const Range packs = aligned(op.active), stored = stored_range(op, row);
        int fragment = retained > 0 ? retained : (packs.end - packs.begin + fragment_cols() - 1) / fragment_cols();
        FUSED_ROLLED
        while (fragment-- > 0) {
            Map map = map_at(packs.begin + fragment * fragment_cols(), op.active);
            if (fragment + 1 != retained) {
                if (retained > 0 && fragment < geometry.cached_fragments) {
                    SharedCache<Inputs>::load(geometry, fragment, inputs);
                } else {
                    inputs = op.load(map);
                    if constexpr (Op::FOLD_UPDATES) op.fold(inputs, map);
                }
            }
            map.clip_to(stored);
            op.store(inputs, map, result);
            op.patch_target(map, result);
        }
    }

    // In a block, the warps that have no active columns can fill while the others load.
    FUSED_INLINE bool fills_first() const { return group.threads_per_row > 32; }

    // Fills the columns that no fragment writes. A row with segments has no options, and so no such columns.
    FUSED_INLINE void fill(const Op& op, Range row) const {
        const Range stored = stored_range(op, row);
        if (stored.begin == row.begin && stored.end == row.end) return;
        if (N > 1 && fills_first()) op.prefetch(op.active, group.rank);
        op.output.fill_around(stored, row, group.rank, group.threads_per_row, op.fill_value());
    }

    // In memory the partial states go row by row, also for a row pack, so that any variant can gather them.
    struct Partial {
        u32 words[(sizeof(State) / Op::ROWS + 3) / 4];
    };

    FUSED_INLINE void save(const State& state, u32 split) const {
        if constexpr (Op::FOLDS) {
            Partial partials[Op::ROWS];
            memcpy(partials, &state, sizeof(State));
            FUSED_UNROLL
            for (int nth = 0; nth < Op::ROWS; ++nth) {
                const u64 row = group.row * Op::ROWS + nth;
                data<Partial>(params.partials_out)[row * gridDim.y * gridDim.z + split] = partials[nth];
            }
        }
    }

    FUSED_INLINE State gather(const Op& op) const {
        const Partial* from[Op::ROWS];
        FUSED_UNROLL
        for (int nth = 0; nth < Op::ROWS; ++nth) {
            const u64 row = group.row * Op::ROWS + nth;
            from[nth] = data<Partial>(params.partials_in) +
                        (geometry.subrows > 1 ? row / geometry.subrows : row) * geometry.partials;
        }
        State state = State::empty();
        _Pragma("unroll 4")
        for (u32 i = group.rank; i < geometry.partials; i += group.threads_per_row) {
            Partial partials[Op::ROWS];
            FUSED_UNROLL
            for (int nth = 0; nth < Op::ROWS; ++nth) partials[nth] = from[nth][i];
            state = op.merge(state, Pack<u8, 1>::bit_cast<State>(partials));
        }
        return state;
    }

    FUSED_INLINE void run() const {
        const u64 first = Op::SEGMENTS ? blockIdx.z * geometry.split_segments : 0;
        const u64 last = Op::SEGMENTS ? min(first + geometry.split_segments, geometry.segments) - 1 : 0;
        const bool retain = stores && first == last;
        State state = State::empty();
        Inputs inputs;
        int retained = 0;

        if (geometry.phases.cluster) group.init_cluster_reduce<State>();
        u64 segment = first;
        auto row = row_at(segment);
        wait_for_inputs();
        Op op(params, row, group.rank);
        if (!RESOLVES_LATE || !geometry.phases.fold) op.resolve_range();
        if constexpr (Op::STORES && Op::FILLS) {
            if (stores && fills_first()) fill(op, row.range);
        }
        const auto move_to = [&](u64 next) {
            row = row_at(next);
            new (&op) Op(params, row, group.rank);
            op.resolve_range();
        };

        if constexpr (Op::FOLDS) {
            if (geometry.phases.fold) {
                FUSED_ROLLED
                for (;; move_to(++segment)) {
                    retained = fold(op, state, inputs);
                    if (segment == last) break;
                }
                if (!retain) retained = 0;
            } else if (geometry.phases.gather) {
                state = gather(op);
            }
            const auto merge = [&](const State& a, const State& b) { return op.merge(a, b); };
            state = group.all_reduce(state, geometry.phases.cluster, merge);
        }

        const bool is_leader = group.in_bounds && group.rank == 0;
        const u32 split = blockIdx.z * gridDim.y + blockIdx.y;
        if (geometry.phases.save) {
            if (is_leader) save(state, split);
            return;
        }
        const auto result = op.finalize(state);
        if (is_leader && split == 0) op.write_row_results(result);
        if constexpr (Op::SUMS_ROWS) {
            const u32 warps = group.shares_warp() ? blockDim.x / 32 : 1;
            if (geometry.phases.sum_rows && split == 0 && threadIdx.x / 32 < warps)
                save_warp_sum(params.partials_out, op.row_sum, warps);
        }
        if constexpr (Op::STORES) {
            if (stores) {
                // The fold, if there was one, left off at the last segment.
                const bool backwards = segment != first;
                FUSED_ROLLED
                for (;; move_to(backwards ? --segment : ++segment)) {
                    store(op, row.range, result, inputs, retained);
                    if (segment == (backwards ? first : last)) break;
                }
                if constexpr (Op::FILLS) {
                    if (!fills_first()) fill(op, row.range);
                }
            }
        }
    }
};

}  // namespace fused
