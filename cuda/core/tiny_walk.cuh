// The walk over rows that one thread holds in one fragment, such as a router's experts or a pixel's classes.
//
// The work for each row outweighs that for its elements. So nothing is merged or staged, and the thread map is made
// once for all of a thread's rows.
#pragma once

#include "op.cuh"
#include "row_group.cuh"

namespace fused {

template <class Op> struct Tiny : Op {};

template <class Op> struct TinyWalker {
    using Map = typename Op::Map;
    static constexpr int N = Map::N;

    const typename Op::Args& params;
    const Geometry& geometry = params.geometry;
    const int cols = geometry.cols;

    FUSED_INLINE explicit TinyWalker(const typename Op::Args& params) : params(params) {}

    FUSED_INLINE auto process(u64 index, Map map) const {
        const Coord coord(geometry, index);
        const Row row = {
            index, coord, {coord.offset(geometry, X), Op::STORES ? coord.offset(geometry, OUT) : 0}, 0, {0, cols}};
        Op op(params, row, 0);
        const auto inputs = op.load(map);
        op.resolve_range();
        auto state = op.fold(inputs, map);
        op.after_fold(state);
        const auto result = op.finalize(state);
        op.write_row_results(result);
        if constexpr (Op::STORES) {
            if constexpr (Op::FILLS) {
                if (op.active.begin == op.active.end) {
                    op.output.store(map, [&](int, int) { return op.fill_value(); });
                    return op;
                }
            }
            op.store(inputs, map, result);
            op.patch_target(map, result);
        }
        return op;
    }

    FUSED_INLINE void run() const {
        Map map = {0, 0, N, cols / N, {Map::FULL_MASK, Map::FULL_MASK}};
        // Only gathered packs may be clipped.
        if constexpr (Map::ADJACENT < N) map = {Map::at(0, {0, 1, 1 << 24}, {0, cols})};
        typename Op::RowSum row_sum = {};
        wait_for_inputs();
        FUSED_ROLLED
        for (u64 row = u64(blockIdx.x) * blockDim.x + threadIdx.x; row < geometry.rows;
             row += u64(gridDim.x) * blockDim.x) {
            const Op op = process(row * Op::ROWS, map);
            if constexpr (Op::SUMS_ROWS) row_sum += op.row_sum;
        }
        if constexpr (Op::SUMS_ROWS) {
            if (geometry.phases.sum_rows) save_warp_sum(params.partials_out, row_sum, blockDim.x / 32);
        }
    }
};

}  // namespace fused
