// One operand along a row, and how its tiles move to and from memory.
#pragma once

#include "tile.cuh"

#ifndef LDMOD
#define LDMOD ""
#endif
#ifndef STMOD
#define STMOD ""
#endif
namespace fused {

// `base + count · bytes`. The compiler would take the sum apart, and spend five instructions on each use.
FUSED_INLINE u64 advanced(u64 base, int count, int bytes) {
    asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(base) : "r"(count), "r"(bytes));
    return base;
}

template <class T> FUSED_INLINE T* in_memory(u64 address) { return static_cast<T*>(__cvta_global_to_generic(address)); }

// Whole packs move by instructions that are written out, or the compiler splits those of halves.
template <class T, int N> FUSED_INLINE Pack<T, N> load_pack(const T* from) {
    using Packed = Pack<T, N>;
    Packed pack;
    u32* w = pack.words;
    const u64 address = __cvta_generic_to_global(from);
    if constexpr (Packed::BYTES == 4) asm volatile("ld.global.b32 %0, [%1];" : "=r"(w[0]) : "l"(address));
    if constexpr (Packed::BYTES == 8) asm volatile("ld.global.v2.b32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(address));
    FUSED_UNROLL
    for (int at = 0; at + 16 <= Packed::BYTES; at += 16, w += 4) {
        asm volatile("ld.global" LDMOD ".v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(address + at));
    }
    return pack;
}

template <class T, int N> FUSED_INLINE void store_pack(T* to, const Pack<T, N>& pack) {
    using Packed = Pack<T, N>;
    const u32* w = pack.words;
    const u64 address = __cvta_generic_to_global(to);
    if constexpr (Packed::BYTES == 8) asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(address), "r"(w[0]), "r"(w[1]) : "memory");
    FUSED_UNROLL
    for (int at = 0; at + 16 <= Packed::BYTES; at += 16, w += 4) {
        asm volatile("st.global" STMOD ".v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address + at), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]) : "memory");
    }
}

// Its columns are neighbours in memory unless packs are single elements.
template <class T> struct Strand {
    u64 origin;
    i64 step;

    template <int N> FUSED_INLINE T* at(int col) const {
        return in_memory<T>(N > 1 ? advanced(origin, col, sizeof(T)) : origin + col * step * sizeof(T));
    }

    // `filler` stands for what the row lacks of a pack, or of a group of single elements.
    template <class Shape> FUSED_INLINE Batch<T, Shape> load(const Shape& tile, Wide<T> filler) const {
        constexpr int N = Shape::N, U = Shape::U;
        using Packed = Pack<T, N>;
        const Packed fillers = Packed::of([=](int) { return filler; });
        // Registers that are only ever written under a condition would be reserved throughout.
        Batch<T, Shape> batch{};
        if constexpr (N == 1) {
            u64 from = origin + tile.first * step * sizeof(T);
            tile.each_pack([&](int u) {
                batch.packs[u] = Packed::gather(in_memory<T>(from + u % Shape::GROUP * leap(tile)), fillers, [&](int) { return tile.present(u); });
                if (u % Shape::GROUP == Shape::GROUP - 1) from += Shape::GROUP * leap(tile);
            });
        } else {
            if (origin % Packed::ALIGNMENT == 0) {
                FUSED_UNROLL
                for (int u = 0; u < U; ++u) {
                    if (tile.whole(u)) batch.packs[u] = load_pack<T, N>(pack_at(tile, u));
                }
            } else {
                load_unaligned(batch, tile);
            }
            if (tile.present(0) && !tile.whole(0)) {
                batch.packs[0] = Packed::gather(pack_at(tile, 0), fillers, [&](int i) { return tile.holds(0, i); });
            }
        }
        return batch;
    }

    // For a pack that `each_pack` visits. The walk aligns packs to the output, so a whole one is one access.
    template <class Shape> FUSED_INLINE void store(const Shape& tile, int u, const Pack<T, Shape::N>& pack) const {
        constexpr int N = Shape::N;
        using Bits = typename Pack<T, N>::Bits;
        if constexpr (N == 1) {
            if (tile.present(u)) *in_memory<Bits>(origin + tile.first * step * sizeof(T) + u * leap(tile)) = pack.bits(0);
        } else if (u > 0 || tile.whole(0)) {
            store_pack(pack_at(tile, u), pack);
        } else {
            const auto elements = reinterpret_cast<Bits*>(pack_at(tile, 0));
            FUSED_UNROLL
            for (int i = 0; i < N; ++i) {
                if (tile.holds(0, i)) elements[i] = pack.bits(i);
            }
        }
    }

    // Rounds and stores `value(u, i)` for each element.
    template <class Shape, class F> FUSED_INLINE void store(const Shape& tile, F value) const {
        tile.each_pack([&](int u) { store(tile, u, Pack<T, Shape::N>::of([&](int i) { return value(u, i); })); });
    }

    // Asks the L2 cache for a lane's share of the batch from `col` on.
    template <class Shape> FUSED_INLINE void prefetch(int col, int lane, Range range) const {
        const int own = col + lane * Shape::N * Shape::U;
        if (Shape::N > 1 && range.holds(own)) asm volatile("prefetch.global.L2 [%0];" ::"l"(advanced(origin, own, sizeof(T))));
    }

  private:
    template <class Shape> FUSED_INLINE i64 leap(const Shape& tile) const { return tile.stride * step * sizeof(T); }

    template <class Shape> FUSED_INLINE T* pack_at(const Shape& tile, int u) const {
        if (u == 0) return at<Shape::N>(tile.lead);
        return in_memory<T>(advanced(advanced(origin, tile.first, sizeof(T)), tile.stride, u * sizeof(T)));
    }

    // Offset views. Halves come as words that are then shifted, with all loads ahead of all shifts.
    template <class Shape> FUSED_INLINE void load_unaligned(Batch<T, Shape>& batch, const Shape& tile) const {
        using Packed = Pack<T, Shape::N>;
        constexpr int U = Shape::U, WORDS = Packed::WORDS;
        if constexpr (sizeof(T) == 2) {
            const u32 odd = origin & 2;
            const Strand even = {origin - odd};
            u32 tails[U] = {};
            FUSED_UNROLL
            for (int u = 0; u < U; ++u) {
                if (!tile.whole(u)) continue;
                const u32* from = reinterpret_cast<const u32*>(even.pack_at(tile, u));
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
                if (tile.whole(u)) batch.packs[u] = Packed::gather(pack_at(tile, u), {}, [](int) { return true; });
            }
        }
    }
};

}  // namespace fused
