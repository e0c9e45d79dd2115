// A block's tile of a matrix with contiguous columns, which it holds in shared memory.
//
// Threads lie across the tile and down it, and each loops down one pack of columns. Packs are aligned in memory. If the
// rows are not, a tile has `Edges`: packs with elements of other tiles, which are read but never used. The host makes
// the rows of one thread a whole number of packs apart, so that it always has the same columns.
#pragma once

#include "../../core/async_cache.cuh"
#include "sums.cuh"

namespace fused::norm {

template <class T, int N, int Inputs, bool Edges> struct ColumnTile {
    using Values = Pack<T, N>;

    const Params<f32>& params;
    const Geometry& geometry = params.geometry;
    const Blocking<f32>& blocking = params.options.blocking;
    // Threads that are left over below the last row of them stay idle.
    const u32 across = geometry.threads_per_row, down = geometry.rows_per_block;
    const u32 depth = __umulhi(threadIdx.x << 8, geometry.threads_reciprocal);
    const AsyncCache<T, N> cache = cache_of(threadIdx.x);

    // The matrix, which of its strips of columns the tile is in, and the tile's part of the loop.
    u32 matrix, strip, cols, len;
    u64 first_index;
    // The column of the thread's first element, which may lie before the tile, and its iterations.
    int col, steps;
    // Of the strip in x, and of the thread's first pack in each tensor.
    u64 strip_start, x_start, grad_start, out_start;

    FUSED_INLINE explicit ColumnTile(const Params<f32>& params) : params(params) {}

    FUSED_INLINE AsyncCache<T, N> cache_of(u32 thread) const {
        return AsyncCache<T, N>::at(shared_memory + geometry.shared_offset, Inputs * blocking.steps, thread);
    }

    FUSED_INLINE u64 first_col() const { return u64(strip) * blocking.block_cols; }
    FUSED_INLINE i64 matrix_offset(int slot) const { return Coord(geometry, matrix).offset(geometry, slot); }

    // From one of the thread's packs to the next.
    FUSED_INLINE u32 stride(int slot) const { return down * u32(blocking.loop_strides[slot]) * u32(sizeof(T)); }

    // The threads of a row that loop. With edges, one that has no column may still share a load with its neighbour.
    FUSED_INLINE u32 busy_across() const { return Edges ? across : cols / N; }

    FUSED_INLINE bool has_col(int i) const { return u32(Edges ? col + i : col) < cols; }
    // An element that is not the tile's takes the statistics and parameters of one that is.
    FUSED_INLINE u32 col_of(int i) const { return Edges ? min(u32(col + i), cols - 1) : min(u32(col), cols - N) + i; }

    // To the `nth` tile down a strip. The strips of all matrices are numbered in one run.
    FUSED_INLINE void locate(u32 of_all_strips, u32 nth) {
        matrix = of_all_strips / blocking.matrix_strips, strip = of_all_strips - matrix * blocking.matrix_strips;
        cols = min(geometry.cols - first_col(), u64(blocking.block_cols));
        first_index = u64(nth) * (down * blocking.steps);
        len = min(blocking.len - first_index, u64(down * blocking.steps));
        col = (threadIdx.x - depth * across) * N;
        const bool is_busy = depth < down && col < busy_across() * N;
        steps = is_busy ? (len + down - 1 - depth) * blocking.down_reciprocal >> 24 : 0;

        const auto strip_in = [&](int slot) {
            return params[slot].address + (matrix_offset(slot) + first_col()) * sizeof(T);
        };
        const auto row_offset = [&](int slot) { return (first_index + depth) * blocking.loop_strides[slot]; };
        strip_start = strip_in(X);
        if (Edges) col -= u32(strip_start / sizeof(T) + row_offset(X)) & (blocking.alignment - 1);
        x_start = strip_start + (row_offset(X) + col) * sizeof(T);
        out_start = strip_in(OUT) + (row_offset(OUT) + col) * sizeof(T);
        if (Inputs > 1) grad_start = strip_in(GRAD_OUT) + (row_offset(GRAD_OUT) + col) * sizeof(T);
    }

    // A warp must meet before it reads what this copies.
    FUSED_INLINE void start_copying(int input) const {
        const i64 bytes = stride(input == 0 ? X : GRAD_OUT);
        u64 from = input == 0 ? x_start : grad_start;
        int end = !Edges || col < int(cols) ? steps : 0;
        if (N > 1 && sizeof(T) == 2 && blocking.alignment > N) {
            // Only copies of 16 bytes bypass L1, which is too small for all that is in flight. So each lane copies for
            // two: the first half of the warp in the even steps, and the second in the odd ones.
            const u32 odd = threadIdx.x / 16 % 2, pair = threadIdx.x % 16 * 2;
            const auto to = cache_of(threadIdx.x / 32 * 32 + pair);
            from = add_bytes(__shfl_sync(~0u, from, pair), odd, u32(bytes)), end = __shfl_sync(~0u, end, pair);
            _Pragma("unroll 4")
            for (int step = odd; step < end; step += 2, from = add_bytes(from, 2 * bytes))
                copy_async<16>(to.from(Inputs * step + input).first, from);
        } else {
            _Pragma("unroll 8")
            for (int step = 0; step < end; ++step, from = add_bytes(from, bytes))
                cache.copy(Inputs * step + input, from);
        }
    }

    // Calls `visit(step, x, upstream gradient)` with each of the thread's packs. In a forward pass, both are x.
    template <int Unroll, class F> FUSED_INLINE void for_each(F visit) const {
        _Pragma("unroll Unroll")
        for (int step = 0; step < steps; ++step) visit(step, cache[Inputs * step], cache[Inputs * step + Inputs - 1]);
    }

    // Of the thread's packs, one after another.
    FUSED_INLINE void store_next(const Values& values) {
        if (!Edges || has_col(0) && has_col(N - 1)) {
            store_whole(values);
        } else {
            FUSED_UNROLL
            for (int i = 0; i < N; ++i) {
                if (has_col(i)) store_bits<false>(out_start + i * sizeof(T), values.bits(i));
            }
        }
        out_start = add_bytes(out_start, i64(stride(OUT)));
    }

  private:
    FUSED_INLINE void store_whole(const Values& values) const {
        if constexpr (Values::BYTES == 8) {
            // With the 64-bit integer that `store_pack` makes of four halves, nvcc may never finish these kernels.
            const u32* const w = values.words;
            asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(out_start), "r"(w[0]), "r"(w[1]));
        } else {
            store_pack<false>(out_start, values);
        }
    }
};

}  // namespace fused::norm
