// One operand along a row, and how its tiles move to and from memory.
#pragma once

#include "tile.cuh"

namespace fused {

// Its columns are neighbours in memory unless packs are single elements.
template <class T> struct Strand {
    T* origin;
    i64 step;

    template <int N> FUSED_INLINE T* at(int col) const { return origin + (N > 1 ? col : col * step); }

    // `filler` stands for what the row lacks of a pack, or of a group of single elements.
    template <class Shape> FUSED_INLINE Batch<T, Shape> load(const Shape& tile, Wide<T> filler) const {
        constexpr int N = Shape::N, U = Shape::U;
        using Packed = Pack<T, N>;
        const Packed fillers = Packed::of([=](int) { return filler; });
        // Registers that are only ever written under a condition would be reserved throughout.
        Batch<T, Shape> batch{};
        const T* from = at<N>(tile.first);
        if constexpr (N == 1) {
            const i64 stride = tile.stride * step;
            tile.each_pack([&](int u) {
                batch.packs[u] = Packed::gather(from, fillers, [&](int) { return tile.present(u); });
                from += stride;
            });
        } else {
            const bool aligned = reinterpret_cast<u64>(from) % Packed::ALIGNMENT == 0;
            if (aligned) {
                if (tile.starts_whole()) batch.packs[0] = Packed::load_aligned(origin + tile.lead);
                FUSED_UNROLL
                for (int u = 1; u < U; ++u) {
                    if (tile.present(u)) batch.packs[u] = Packed::load_aligned(from + u * tile.stride);
                }
            } else {
                load_unaligned(batch, tile);
            }
            if (tile.present(0) && !tile.starts_whole()) {
                batch.packs[0] = Packed::gather(origin + tile.lead, fillers, [&](int i) { return tile.holds(0, i); });
            }
        }
        return batch;
    }

    // The walk aligns packs to the output, so a whole pack is one access.
    template <class Shape> FUSED_INLINE void store(const Shape& tile, const Batch<T, Shape>& batch) const {
        constexpr int N = Shape::N, U = Shape::U;
        T* to = at<N>(tile.first);
        if constexpr (N == 1) {
            const i64 stride = tile.stride * step;
            tile.each_pack([&](int u) {
                if (tile.present(u)) batch.packs[u].store_aligned(to);
                to += stride;
            });
        } else {
            if (tile.starts_whole()) {
                batch.packs[0].store_aligned(origin + tile.lead);
            } else if (tile.present(0)) {
                const auto elements = reinterpret_cast<typename Pack<T, N>::Bits*>(origin + tile.lead);
                FUSED_UNROLL
                for (int i = 0; i < N; ++i) {
                    if (tile.holds(0, i)) elements[i] = batch.packs[0].bits(i);
                }
            }
            FUSED_UNROLL
            for (int u = 1; u < U; ++u) {
                if (tile.present(u)) batch.packs[u].store_aligned(to + u * tile.stride);
            }
        }
    }

    // Asks the L2 cache for a lane's share of the batch from `col` on.
    template <class Shape> FUSED_INLINE void prefetch(int col, int lane, Range range) const {
#ifndef PF
#define PF 128
#endif
        FUSED_UNROLL
        for (int at = 0; at < Shape::N * Shape::U; at += PF / sizeof(T)) {
        const int own = col + lane * Shape::N * Shape::U + at;
        if (Shape::N > 1 && range.holds(own)) asm volatile("prefetch.global.L2 [%0];" ::"l"(origin + own));
        }
    }

  private:
    // Offset views. Halves come as words that are then shifted, with all loads ahead of all shifts.
    template <class Shape> FUSED_INLINE void load_unaligned(Batch<T, Shape>& batch, const Shape& tile) const {
        using Packed = Pack<T, Shape::N>;
        constexpr int U = Shape::U, WORDS = Packed::WORDS;
        const auto whole = [&](int u) { return u == 0 ? tile.starts_whole() : tile.present(u); };
        if constexpr (sizeof(T) == 2) {
            const u32 odd = reinterpret_cast<u64>(origin) & 2;
            u32 tails[U] = {};
            FUSED_UNROLL
            for (int u = 0; u < U; ++u) {
                if (!whole(u)) continue;
                const u32* from = reinterpret_cast<const u32*>(origin - odd / 2 + tile.col(u));
                FUSED_UNROLL
                for (int w = 0; w < WORDS; ++w) batch.packs[u].words[w] = from[w];
                // Half a word, since the other half may lie past the end of the storage.
                if (odd) tails[u] = *reinterpret_cast<const unsigned short*>(from + WORDS);
            }
            FUSED_UNROLL
            for (int u = 0; u < U; ++u) {
                u32* words = batch.packs[u].words;
                FUSED_UNROLL
                for (int w = 0; w < WORDS; ++w) {
                    words[w] = __funnelshift_r(words[w], w + 1 < WORDS ? words[w + 1] : tails[u], 8 * odd);
                }
            }
        } else {
            FUSED_UNROLL
            for (int u = 0; u < U; ++u) {
                if (whole(u)) batch.packs[u] = Packed::gather(origin + tile.col(u), {}, [](int) { return true; });
            }
        }
    }
};

}  // namespace fused
