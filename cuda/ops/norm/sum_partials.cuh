// Adds up the partial sums of an earlier launch, in a fixed order.
#pragma once

#include "element.cuh"

namespace fused::norm {

// The partial sums are a matrix, and this is a column reduce: it has `geometry.rows` columns of `geometry.cols` values.
// The totals go to the next launch if there is one, and are otherwise the gradients of the weight and then the bias.
template <class T, class, OptionSet> struct SumPartials {
    using Args = Params<f32>;
    static constexpr int BLOCKS = 1, BATCH = 8;

    const Args& params;

    FUSED_INLINE void run() const {
        __shared__ f64 by_warp[32][32];
        const Geometry& geometry = params.geometry;
        const int cols = 1 << geometry.adjacent_rows_log2, own = threadIdx.x % cols;
        const u64 col = u64(blockIdx.x) * cols + own;
        f64 sum = 0;
        wait_for_inputs();
        const u32 down = blockDim.x >> geometry.adjacent_rows_log2, count = col < geometry.rows ? geometry.cols : 0;
        u32 first = threadIdx.x >> geometry.adjacent_rows_log2;
        u64 from = u64(data<T>(params.partials_in) + first * geometry.rows + col);
        FUSED_ROLLED
        for (; first < count; first += BATCH * down) {
            // All loads are issued before any is added, so that they overlap.
            T terms[BATCH];
            FUSED_UNROLL
            for (u32 u = 0; u < BATCH; ++u, from = add_bytes(from, i64(down * geometry.rows * sizeof(T))))
                terms[u] = first + u * down < count ? *global_ptr<T>(from) : 0;
            FUSED_UNROLL
            for (const T term : terms) sum += term;
        }
        for (int distance = cols; distance < 32; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
        by_warp[threadIdx.x / 32][threadIdx.x % 32] = sum;
        __syncthreads();
        if (threadIdx.x >= cols || col >= geometry.rows) return;
        _Pragma("unroll 8")
        for (int warp = 1; warp < blockDim.x / 32; ++warp) sum += by_warp[warp][own];

        const i64 parameters = params.options.blocking.parameters;
        if (std::is_same_v<T, f64>) data<f64>(params.partials_out)[col] = sum;
        else if (col >= parameters) write_float(params[GRAD_BIAS], col - parameters, f32(sum));
        else if (params.has(GRAD_WEIGHT)) write_float(params[GRAD_WEIGHT], col, f32(sum));
    }
};

}  // namespace fused::norm
