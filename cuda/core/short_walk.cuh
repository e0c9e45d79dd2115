// The walk over rows that fit one fragment for each thread of at most a warp. The instructions spent on each row matter
// here, so it has no phases and no block barrier.
#pragma once

#include "op.cuh"
#include "row_group.cuh"
#include "staging.cuh"

namespace fused {

template <class Op> struct ShortWalker {
    using Args = typename Op::Args;
    using Map = typename Op::Map;
    using Inputs = typename Op::Inputs;
    using State = typename Op::State;
    static constexpr int N = Map::N, BYTES = 16 / N;

    const Args& params;
    const Geometry& geometry;
    const u32 thread;
    const int cols, threads_per_row, rows_per_warp;
    // The thread's row within its warp, and its rank in that row's group. Leftover threads take part in the shuffles,
    // but write nothing.
    const int row_in_warp, rank;
    const u64 first_row;

    FUSED_INLINE explicit ShortWalker(const Args& params, u32 thread = threadIdx.x)
        : params(params),
          geometry(params.geometry),
          thread(thread),
          cols(geometry.cols),
          threads_per_row(geometry.threads_per_row),
          rows_per_warp(32 * geometry.threads_reciprocal >> 24),
          row_in_warp(thread % 32 * geometry.threads_reciprocal >> 24),
          rank(thread % 32 - row_in_warp * threads_per_row),
          first_row(u64(blockIdx.x * gridDim.y + blockIdx.y) * geometry.rows_per_block + thread / 32 * rows_per_warp) {}

    // The low bits of an input element's address, in elements.
    FUSED_INLINE u32 alignment(u32 offset) const { return u32(params[X].address) / BYTES + offset; }
    FUSED_INLINE Staging<BYTES> staging() const { return {geometry, thread, alignment(first_row * cols)}; }

    FUSED_INLINE int rows_from(u64 first) const { return min(geometry.rows - first, u64(rows_per_warp)); }

    // The thread's row, if the warp starts at row `first`. Leftover threads repeat the last row.
    FUSED_INLINE Row row_at(u64 first) const {
        const int own = min(row_in_warp, rows_from(first) - 1);
        const Coord coord(params.geometry, first + own);
        return {first + own, coord, {coord.offset(params.geometry, X), Op::STORES ? staging().start + own * cols : 0}};
    }

    // How many columns of a row's first pack lie before the row.
    FUSED_INLINE int shift_of(const Row& row) const {
        return (Op::STORES ? u32(row.offsets[OUT]) : alignment(row.offsets[X])) % N;
    }

    // Leaves the row's state in rank 0, or in every rank if the op stores.
    FUSED_INLINE State reduce(const Op& op, State state) const {
        FUSED_ROLLED
        for (int distance = 1; distance < threads_per_row; distance *= 2) {
            const State other = shuffle_words(state, [=](u32 word) { return __shfl_down_sync(~0u, word, distance); });
            if (rank + distance < threads_per_row) state = op.merge(state, other);
        }
        if (!Op::STORES) return state;
        return shuffle_words(state, [&](u32 word) { return __shfl_sync(~0u, word, row_in_warp * threads_per_row); });
    }

    FUSED_INLINE Map map_of(Range active) const {
        return Map::at(active.begin & -N, {rank, threads_per_row, geometry.threads_reciprocal}, active);
    }

    template <class Result>
    FUSED_INLINE void store(Op& op, Range row, const Inputs& inputs, const Map& map, const Result& result) const {
        op.output.start = (staging().start + row_in_warp * cols) & -N;
        op.store(inputs, map, result);
        op.patch_target(map, result);
        if constexpr (Op::FILLS) {
            if (op.active.end - op.active.begin < cols)
                op.output.fill_around(op.active, row, rank, threads_per_row, op.fill_value());
        }
        staging().copy_out(params[OUT].address + first_row * cols * BYTES, rows_from(first_row) * cols);
    }

    // Processes the warp's rows from `first` on. `map_for(op)` gives the thread's map.
    template <class F> FUSED_INLINE Op process_rows(Row row, int shift, u64 first, F map_for) const {
        const int rows = rows_from(first);
        row.origin = -shift;
        row.range = row_in_warp < rows || !Op::STORES ? Range{shift, shift + cols} : Range{};
        Op op(params, row, rank);
        Map map = map_for(op);
        const Inputs inputs = op.load(map);
        op.resolve_range();
        if (Op::FILLS && Op::STORES && op.active.begin == op.active.end) map.clear();

        State state = op.fold(inputs, map);
        op.after_fold(state);
        const auto result = op.finalize(reduce(op, state));
        if (row_in_warp < rows && rank == 0) op.write_row_results(result);

        // The shuffle makes the compiler recompute the thread's indices here, rather than spill them.
        if constexpr (Op::STORES)
            ShortWalker(params, __shfl_sync(~0u, thread, thread)).store(op, row.range, inputs, map, result);
        return op;
    }

    // A grid-stride loop, so that many rows share one thread map and one `row_sum`. The host makes sure that every
    // iteration has the same alignment.
    FUSED_INLINE auto run_grid_stride() const {
        const int shift = shift_of(row_at(first_row));
        const Map map = map_of({shift, shift + cols});
        typename Op::RowSum row_sum;
        wait_for_inputs();
        FUSED_ROLLED
        for (u64 first = first_row; first < geometry.rows; first += u64(gridDim.x) * geometry.rows_per_block)
            row_sum += process_rows(row_at(first), shift, first, [&](const Op&) { return map; }).row_sum;
        return row_sum;
    }

    FUSED_INLINE Op run_once() const {
        const Row row = row_at(first_row);
        wait_for_inputs();
        return process_rows(row, shift_of(row), first_row, [&](const Op& op) { return map_of(op.active); });
    }

    FUSED_INLINE void run() const {
        if constexpr (Op::SUMS_ROWS) {
            typename Op::RowSum row_sum;
            // With stores, the loop's register pressure would cost more in occupancy than the loop saves.
            if constexpr (!Op::STORES) row_sum = run_grid_stride();
            else if (first_row < geometry.rows) row_sum = run_once().row_sum;
            else wait_for_inputs();
            if (geometry.phases.sum_rows) save_warp_sum(params.partials_out, row_sum, blockDim.x / 32);
        } else if (first_row < geometry.rows) {
            run_once();
        }
    }
};

}  // namespace fused
