// The walk over rows that one batch of up to a warp holds, where each instruction beside the
// elements' own counts: it has no loop, no phases and no barrier.
//
// A thread's stores would cover parts of sectors. But the rows of a warp follow each other in the
// output, so they are put together in shared memory, the stage, and copied out from there.
#pragma once

#include "op.cuh"
#include "team.cuh"

namespace fused {

template <class Op> struct ShortWalker {
    using Shape = typename Op::Shape;
    using State = typename Op::State;
    static constexpr int N = Shape::N, BYTES = 16 / N;
    // The stage and the output agree in their alignment to this many elements. The host leaves room for it.
    static constexpr int STAGE_ALIGNMENT = 16;

    const Params& params;
    const Walk& walk;
    const int cols, lanes, warp_rows;
    // The thread's row among those of its warp, and its place in that row's team.
    const int nth, lane;
    const u64 first_row;
    // Fewer than `warp_rows` at the end. The threads left over take part in the merge, with no columns.
    const int rows;

    FUSED_INLINE explicit ShortWalker(const Params& params)
        : params(params),
          walk(params.walk),
          cols(walk.cols),
          lanes(walk.lanes),
          warp_rows(32 * walk.lane_reciprocal >> 24),
          nth(threadIdx.x % 32 * walk.lane_reciprocal >> 24),
          lane(threadIdx.x % 32 - nth * lanes),
          first_row(u64(blockIdx.x) * walk.block_rows + threadIdx.x / 32 * warp_rows),
          rows(min(i64(walk.rows - first_row), i64(warp_rows))) {}

    // Where the warp's first row starts on the stage, in elements.
    FUSED_INLINE int staged() const {
        const int room = (warp_rows * cols + 2 * STAGE_ALIGNMENT - 1) & -STAGE_ALIGNMENT;
        return threadIdx.x / 32 * room + low_address(OUT, first_row * cols) % STAGE_ALIGNMENT;
    }

    // The low bits of an element's address, counted in elements.
    FUSED_INLINE u32 low_address(int slot, u32 offset) const {
        return u32(reinterpret_cast<u64>(params[slot].data)) / BYTES + offset;
    }

    FUSED_INLINE Row own_row() const {
        const int own = min(nth, rows - 1);
        const Place place(params, first_row + own);
        Row row = {first_row + own, place, {place.offset(params, X), Op::STORES ? staged() + own * cols : 0}};
        const int shift = (Op::STORES ? u32(row.offsets[OUT]) : low_address(X, row.offsets[X])) % N;
        row.origin = -shift;
        row.range = nth < rows ? Range{shift, shift + cols} : Range{};
        return row;
    }

    // Leaves the row's state with the first lane, or if the op stores with every lane.
    FUSED_INLINE State merge_lanes(const Op& op, State state) const {
        FUSED_ROLLED
        for (int distance = 1; distance < lanes; distance *= 2) {
            const State other = exchange(state, [=](u32 word) { return __shfl_down_sync(~0u, word, distance); });
            if (lane + distance < lanes) state = op.merge(state, other);
        }
        if (!Op::STORES) return state;
        return exchange(state, [&](u32 word) { return __shfl_sync(~0u, word, nth * lanes); });
    }

    FUSED_INLINE void copy_out() const {
        const int thread = threadIdx.x % 32;
        const int begin = staged() * BYTES, end = begin + rows * cols * BYTES;
        const int whole_begin = min((begin + 15) & -16, end), whole_end = max(end & -16, whole_begin);
        const char* const from = reinterpret_cast<const char*>(shared_memory);
        char* const to = in_memory<char>(reinterpret_cast<u64>(params[OUT].data) + first_row * cols * BYTES - begin);
        __syncwarp();

        // The threads start on a sector.
        int at = (whole_begin & -32) + thread * 16;
        FUSED_ROLLED
        for (at += at < whole_begin ? 32 * 16 : 0; at < whole_end; at += 32 * 16)
            *reinterpret_cast<uint4*>(to + at) = *reinterpret_cast<const uint4*>(from + at);
        at = (thread < 16 ? begin : whole_end - 32) + thread * 2;
        if (at < (thread < 16 ? whole_begin : end))
            *reinterpret_cast<short*>(to + at) = *reinterpret_cast<const short*>(from + at);
    }

    FUSED_INLINE void run() const {
        if (rows <= 0) return;
        const Row row = own_row();
        wait_for_inputs();
        Op op(params, row, lane);
        Shape tile = Shape::at(op.live.begin & -N, {lane, lanes, walk.lane_reciprocal}, op.live);
        const auto kept = op.load(tile);
        op.narrow(lane);
        if (Op::FILLS && Op::STORES && op.live.begin == op.live.end) tile.clear();

        State state = op.fold(kept, tile);
        op.seal(state);
        const auto result = op.finish(merge_lanes(op, state));
        if (nth < rows && lane == 0) op.report(result);

        if constexpr (Op::STORES) {
            op.store(kept, tile, result);
            if constexpr (Op::FILLS) {
                if (op.live.end - op.live.begin < cols)
                    op.output.fill_around(op.live, row.range, lane, lanes, op.outside());
            }
            copy_out();
        }
    }
};

}  // namespace fused
