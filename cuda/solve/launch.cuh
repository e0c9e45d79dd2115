// The little of the crate's host side that the C entry points need: f32, dense rows, any GPU.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <mutex>

#include "../core/walk.cuh"

namespace fused::standalone {

using Shape = Packed<f32, 8>;
constexpr int THREADS = 256, MOST_PIECES = 512, MOST_PARTIALS = 4 * MOST_PIECES;
// No state has more values.
constexpr int STATE_BYTES = 8 * sizeof(f32);

template <class Op> static __global__ void __launch_bounds__(THREADS) kernel(const __grid_constant__ Params params) {
    Walker<Op>(params).run();
}

// Scratch is static, since the entry points allocate nothing. So calls take turns.
static std::mutex turn;
static __device__ uint4 partial_states[MOST_PARTIALS * STATE_BYTES / sizeof(uint4)];

template <class T, size_t Length> static T* address_of(T (&symbol)[Length]) {
    void* address = nullptr;
    cudaGetSymbolAddress(&address, symbol);
    return static_cast<T*>(address);
}

inline Operand operand(const void* data, DType dtype = DType::F32) {
    return {static_cast<char*>(const_cast<void*>(data)), 1, 0, dtype};
}

inline i64 parts(i64 whole, i64 part) { return (whole + part - 1) / part; }

// Rows that follow each other in the input and the output, with no options.
inline Params rows_of(const f32* input, i64 rows, i64 cols) {
    Params params = {};
    params.walk.rows = rows;
    params.walk.cols = cols;
    params.walk.segments = params.walk.group_segments = params.walk.rank = 1;
    params.table[1 + X] = params.table[1 + OUT] = cols;
    params.operands[X] = operand(input);
    params.options.scale.narrow = params.options.unit.narrow = params.options.confidence.narrow = 1;
    return params;
}

// A warp takes a short row, and a block each piece of a long one.
template <class Op> static void launch(Params params, u32 phases, i64 pieces = 1) {
    constexpr int N = Op::Shape::N, BATCH = N * Op::Shape::U;
    Walk& walk = params.walk;
    const bool by_warps = walk.cols <= 2 * 32 * BATCH;
    walk.phases = phases;
    walk.piece_cols = parts(parts(walk.cols + N, pieces), 32 * N) * 32 * N;
    walk.lanes = by_warps ? 32 : THREADS;
    walk.lane_reciprocal = (1 << 24) / walk.lanes;
    walk.grain_packs = 1;
    walk.lane_bits = by_warps ? 5 : 31;
    walk.block_rows = THREADS / walk.lanes;
    const dim3 grid(parts(walk.rows, walk.block_rows), pieces);
    kernel<Op><<<grid, THREADS, 16 + THREADS / 32 * STATE_BYTES>>>(params);
}

// Folds rows of any length in pieces, whose states `params` then gathers. Gives their number.
template <class Op> static i64 fold_in_pieces(Params& params) {
    const i64 pieces = std::clamp<i64>(params.walk.cols / (THREADS * Shape::N * Shape::U), 1, MOST_PIECES);
    params.operands[PARTIALS_OUT] = params.operands[PARTIALS_IN] = operand(address_of(partial_states));
    params.walk.partials = pieces;
    launch<Op>(params, phase::FOLD | phase::PREFETCH | phase::SAVE, pieces);
    return pieces;
}

}  // namespace fused::standalone
