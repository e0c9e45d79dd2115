// The parameters of a tile of columns when they go with its loop's index, as a layer norm's do, and the sums for their
// gradients. Both are tables in shared memory, which last from one of a block's tiles to the next.
#pragma once

#include "column_tile.cuh"

namespace fused::norm {

template <class Tile> struct IndexParameters {
    const Tile& tile;
    Affine<f32>* const affines = reinterpret_cast<Affine<f32>*>(shared_memory);
    Affine<f32>* const sums = affines + tile.down * tile.blocking.steps;

    FUSED_INLINE void load(bool has_sums) const {
        const i64* const strides = tile.blocking.loop_strides;
        for (u32 index = threadIdx.x; index < tile.len; index += blockDim.x) {
            const i64 at = tile.first_index + index;
            affines[index] = Affine<f32>::at(tile.params, at * strides[WEIGHT], at * strides[BIAS]);
            if (has_sums) sums[index] = {};
        }
    }

    FUSED_INLINE Affine<f32> operator[](int step) const { return affines[step * tile.down + tile.depth]; }

    // A thread leaves its sums for an index in the cache, over the two packs that it has used.
    FUSED_INLINE void leave(int step, Affine<f32> own) const {
        tile.cache.set_word(2 * step, own.weight);
        tile.cache.set_word(2 * step + 1, own.bias);
    }

    // Adds those up across the block. Lanes start at different threads, which avoids bank conflicts.
    FUSED_INLINE void add_sums() const {
        const u32 across = tile.across, busy = tile.busy_across();
        const u32 start = min(threadIdx.x - tile.depth * across, busy - 1);
        __syncthreads();
        FUSED_ROLLED
        for (u32 index = threadIdx.x; index < tile.len; index += blockDim.x) {
            const u32 step = index * tile.blocking.down_reciprocal >> 24, first = (index - step * tile.down) * across;
            Affine<f32> sum = {};
            _Pragma("unroll 4")
            for (u32 nth = start; nth < start + busy; ++nth) {
                const auto other = tile.cache_of(first + min(nth, nth - busy)).from(2 * step);
                sum.weight += other.word(0), sum.bias += other.word(1);
            }
            sums[index].weight += sum.weight, sums[index].bias += sum.bias;
        }
    }

    FUSED_INLINE void save_sums(u32 nth) const {
        for (u32 index = threadIdx.x; index < tile.len; index += blockDim.x)
            save_parameter_sums(tile.params, nth, tile.first_index + index, sums[index]);
    }
};

}  // namespace fused::norm
