// Which columns of a row are in a thread's fragment.
#pragma once

#include "math.cuh"

namespace fused {

// Columns, relative to the origin of a block's split of the row so that they fit 32 bits.
struct Range {
    int begin, end;
};

// An optimization barrier: the compiler can neither keep what it derived from the value in registers, nor rematerialize
// the value.
template <class T> FUSED_INLINE T opaque(T value) {
    asm volatile("" : "+r"(value));
    return value;
}

// A thread's position in its row group.
struct RowThread {
    int rank, threads_per_row;
    // 2^24 / threads_per_row, rounded up, to divide by a multiplication.
    u32 reciprocal;
};

// A thread holds U packs of N contiguous columns. Adjacent threads hold adjacent packs, so accesses are coalesced.
//
// Fragments start at a multiple of an alignment of one or more packs. Only a thread's pack 0 can be clipped by the ends
// of the row or lie outside them, so the other packs need no masks. To make that so, an unaligned tail of the row goes
// to pack 0 of the first threads, and all other packs rotate back. One thread may hold all of a `Short` row: then pack
// 1 has the row's start, and can be clipped too.
template <int N_, int U_, bool Short = false> struct ThreadMap {
    static constexpr int N = N_, U = U_;
    static constexpr bool SHORT = Short, ROW_PACKED = false;
    // How many of a pack's elements are known to be adjacent in memory.
    static constexpr int ADJACENT = N;
    // How many of the first packs can be clipped.
    static constexpr int EDGE_PACKS = N == 1 ? 0 : Short ? 2 : 1;
    // A strided map skips absent packs this many at a time, to save branches. Those not skipped hold padding.
    static constexpr int PACKS_PER_BRANCH = N == 1 && U % 4 == 0 ? 4 : 1;
    static constexpr int ABSENT = 0x7fffff00;

    static constexpr u32 FULL_MASK = (1u << N) - 1;

    // Pack 0 starts at `col0`, and any other pack u at `base + u · stride`, if u is below `packs`.
    int col0, base, stride, packs;
    // For each edge pack, a bit for each element that is read or written. All are set if the pack is absent.
    u32 edge_masks[2];

    // The map of the fragment that starts at `col`. Unless it is `Short`, a range that is unaligned at both ends needs
    // enough threads to cover twice the alignment.
    static FUSED_INLINE ThreadMap at(int col, RowThread thread, Range range, int alignment = N) {
        const int stride = thread.threads_per_row * N, tail = range.end & -alignment;
        const int rotation = tail != range.end && (Short || tail < col + U * stride) ? u32(alignment) / N : 0,
                  base = col + (thread.rank - rotation) * N;
        const u32 remaining = u32(Short ? tail - base : min(max(tail - base, 0), U * stride));
        const int packs = (remaining + stride - N) / N * thread.reciprocal >> 24;
        const int col0 = thread.rank < rotation ? tail + thread.rank * N : packs > 0 ? base : ABSENT;
        ThreadMap map = {N == 1 ? base : col0, base, stride, packs};
        map.clip_to(range);
        return map;
    }

    FUSED_INLINE void clip_to(Range range) {
        // The mask of the elements of pack `u` at or after `column`.
        const auto from = [&](int column, int u) {
            return __funnelshift_lc(0, FULL_MASK, max(column - col(u), 0)) & FULL_MASK;
        };
        edge_masks[0] = present(0) ? from(range.begin, 0) & ~from(range.end, 0) : FULL_MASK;
        edge_masks[1] = present(1) ? from(range.begin, 1) : FULL_MASK;
        FUSED_UNROLL
        for (int u = 0; u < EDGE_PACKS; ++u) edge_masks[u] = opaque(edge_masks[u]);
    }

    FUSED_INLINE int col(int u, int i = 0) const { return (u == 0 ? col0 : base + u * stride) + i; }
    FUSED_INLINE bool present(int u) const {
        return u == 0 && N > 1 ? col0 != ABSENT : u < (N > 1 ? opaque(packs) : packs);
    }
    FUSED_INLINE u32 mask(int u) const { return u < EDGE_PACKS ? edge_masks[u] : FULL_MASK; }
    FUSED_INLINE bool is_clipped(int u) const { return mask(u) != FULL_MASK; }
    FUSED_INLINE bool is_full(int u) const { return present(u) && !is_clipped(u); }
    // Only for an element that `for_each` visits.
    FUSED_INLINE bool is_valid(int u, int i) const { return N == 1 ? present(u) : mask(u) >> i & 1; }

    // Whether this thread holds `column`, which must be in the range.
    FUSED_INLINE bool contains(int column) const {
        const u32 distance = column - base;
        return u32(column - col0) < N ? present(0)
                                      : distance < packs * stride && distance >= stride && distance % stride < N;
    }

    // The number of valid elements. The map must not be empty.
    FUSED_INLINE int elements() const {
        int count = max(packs, 1) * N;
        FUSED_UNROLL
        for (int u = 0; u < EDGE_PACKS; ++u) count -= N - __popc(mask(u));
        return count;
    }

    // The map of `Count` packs from pack `first` on, which is 0 or past the edge packs.
    template <int Count> FUSED_INLINE ThreadMap<N, Count, Short> slice(int first) const {
        if (first == 0) return {col0, base, stride, packs, {edge_masks[0], edge_masks[1]}};
        const int start = base + first * stride;
        return {N == 1 || packs > first ? start : ABSENT, start, stride, packs - first, {FULL_MASK, FULL_MASK}};
    }

    FUSED_INLINE void clear() { col0 = ABSENT, packs = 0; }

    template <class F> FUSED_INLINE void for_each_pack(F visit) const {
        FUSED_UNROLL
        for (int u0 = 0; u0 < U; u0 += PACKS_PER_BRANCH) {
            if (u0 > 0 && !present(u0)) break;
            if (!present(u0)) continue;
            FUSED_UNROLL
            for (int u = u0; u < u0 + PACKS_PER_BRANCH; ++u) visit(u);
        }
    }

    template <class F> FUSED_INLINE void for_each(F visit) const {
        for_each_pack([&](int u) {
            FUSED_UNROLL
            for (int i = 0; i < N; ++i) visit(u, i);
        });
    }
};

}  // namespace fused
