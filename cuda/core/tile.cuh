// The elements that a thread holds at one time.
#pragma once

#include "math.cuh"

namespace fused {

// Columns, counted from the origin of a block's piece of a row, so that they fit 32 bits.
struct Range {
    int begin, end;

    FUSED_INLINE bool holds(int col) const { return u32(col - begin) < u32(end - begin); }
};

// U packs of N neighbouring columns. Neighbouring lanes hold neighbouring packs.
//
// Only a thread's first pack can be cut by the end of a row, so the others need no care. For that, a
// batch that has a ragged tail moves it to the front, and its other packs one place back.
template <int N_, int U_> struct Tile {
    static constexpr int N = N_, U = U_;
    // Single elements are skipped this many at a time. The absent ones among them hold a filler.
    static constexpr int GROUP = N == 1 && U % 4 == 0 ? 4 : 1;
    static constexpr int NOWHERE = 0x7fffff00;

    int lead, first, stride, tail;
    // Only these columns are read or written.
    Range range;

    // The batch from `col` on, whose tail is what follows the last multiple of `Turn` packs. A range
    // that is ragged at both ends takes two lanes.
    template <int Turn = 1> static FUSED_INLINE Tile at(int col, int lane, int lanes, Range range) {
        const int stride = lanes * N;
        if (N == 1 || U == 1) return {col + lane * N, col + lane * N, stride, range.end, range};
        const int tail = range.end & -(N * Turn);
        const int turn = tail != range.end && tail < col + U * stride ? Turn : 0, first = col + (lane - turn) * N;
        return {lane < turn ? tail + lane * N : first < tail ? first : NOWHERE, first, stride, tail, range};
    }

    FUSED_INLINE int col(int u, int i = 0) const { return (u == 0 ? lead : first + u * stride) + i; }
    FUSED_INLINE bool present(int u) const { return u == 0 ? lead < range.end : u * stride < tail - first; }
    FUSED_INLINE bool whole(int u) const { return u > 0 ? present(u) : lead + N <= range.end && lead >= range.begin; }
    // For an element that `each` visits.
    FUSED_INLINE bool holds(int u, int i) const { return N == 1 ? present(u) : u > 0 || range.holds(lead + i); }

    template <class F> FUSED_INLINE void each_pack(F visit) const {
        FUSED_UNROLL
        for (int group = 0; group < U; group += GROUP) {
            if (!present(group)) continue;
            FUSED_UNROLL
            for (int u = group; u < group + GROUP; ++u) visit(u);
        }
    }

    template <class F> FUSED_INLINE void each(F visit) const {
        each_pack([&](int u) {
            FUSED_UNROLL
            for (int i = 0; i < N; ++i) visit(u, i);
        });
    }
};

template <int Bytes> struct Unsigned;
template <> struct Unsigned<1> { using Type = u8; };
template <> struct Unsigned<2> { using Type = unsigned short; };
template <> struct Unsigned<4> { using Type = u32; };
template <> struct Unsigned<8> { using Type = u64; };

// N values as they lie in memory. Explicit words keep two halves in one register.
template <class T, int N> struct Pack {
    static constexpr int BYTES = N * sizeof(T), WORDS = (BYTES + 3) / 4;
    static constexpr int ALIGNMENT = BYTES < 16 ? BYTES : 16;
    using Bits = typename Unsigned<sizeof(T)>::Type;

    u32 words[WORDS];

    FUSED_INLINE auto operator[](int i) const {
        if constexpr (std::is_same_v<T, f32>) {
            return __uint_as_float(words[i]);
        } else if constexpr (std::is_same_v<T, f64>) {
            return __hiloint2double(words[2 * i + 1], words[2 * i]);
        } else if constexpr (std::is_same_v<T, bf16>) {
            return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
        } else if constexpr (std::is_same_v<T, f16>) {
            return __half2float(__ushort_as_half(words[i / 2] >> (i % 2 * 16)));
        } else {
            return (words[i / 4] & (0xffu << (i % 4 * 8))) != 0;
        }
    }

    // Rounds `value(i)` for each element.
    template <class F> static FUSED_INLINE Pack of(F value) {
        Pack pack;
        FUSED_UNROLL
        for (int w = 0; w < WORDS; ++w) {
            if constexpr (std::is_same_v<T, f32>) {
                pack.words[w] = __float_as_uint(f32(value(w)));
            } else if constexpr (std::is_same_v<T, f64>) {
                pack.words[w] = w % 2 ? __double2hiint(value(w / 2)) : __double2loint(value(w / 2));
            } else if constexpr (std::is_same_v<T, u8>) {
                pack.words[w] = 0;
            } else {
                const f32 low = value(2 * w), high = N > 1 ? value(2 * w + 1) : 0;
                if constexpr (std::is_same_v<T, bf16>) {
                    pack.words[w] = bits_of<u32>(__floats2bfloat162_rn(low, high));
                } else {
                    pack.words[w] = bits_of<u32>(__floats2half2_rn(low, high));
                }
            }
        }
        return pack;
    }

    // The largest value that is not NaN. Halves are compared two at a time.
    FUSED_INLINE Wide<T> max() const {
#if __CUDA_ARCH__ >= 800
        if constexpr (sizeof(T) == 2 && N > 2) {
            using Pair = std::conditional_t<std::is_same_v<T, f16>, __half2, __nv_bfloat162>;
            Pair best = bits_of<Pair>(words[0]);
            FUSED_UNROLL
            for (int w = 1; w < WORDS; ++w) best = __hmax2(best, bits_of<Pair>(words[w]));
            return Pack<T, 2>{{bits_of<u32>(best)}}.max();
        }
#endif
        Wide<T> best = (*this)[0];
        FUSED_UNROLL
        for (int i = 1; i < N; ++i) best = fmax(best, (*this)[i]);
        return best;
    }

    FUSED_INLINE Bits bits(int i) const {
        if constexpr (sizeof(T) == 8) return words[2 * i] | u64(words[2 * i + 1]) << 32;
        else return Bits(words[i * sizeof(T) / 4] >> (i * sizeof(T) % 4 * 8));
    }

    // The elements that are `wanted` from memory, one by one, and the others from `filler`.
    template <class F> static FUSED_INLINE Pack gather(const T* from, Pack filler, F wanted) {
        Pack pack{};
        FUSED_UNROLL
        for (int i = 0; i < N; ++i) {
            const Bits bits = wanted(i) ? reinterpret_cast<const Bits*>(from)[i] : filler.bits(0);
            pack.words[i * sizeof(T) / 4] |= u32(bits) << (i * sizeof(T) % 4 * 8);
            if constexpr (sizeof(T) == 8) pack.words[2 * i + 1] = bits >> 32;
        }
        return pack;
    }

    template <class To, class From> static FUSED_INLINE To bits_of(const From& from) {
        To to;
        memcpy(&to, &from, sizeof(To));
        return to;
    }
};

template <class T, class Shape> struct Batch {
    using Packed = Pack<T, Shape::N>;

    Packed packs[Shape::U];

    FUSED_INLINE auto operator()(int u, int i) const { return packs[u][i]; }

    // `value(u, i)` for each element of the tile.
    template <class F> static FUSED_INLINE Batch of(const Shape& tile, F value) {
        Batch batch{};
        batch.set(tile, value);
        return batch;
    }

    template <class F> FUSED_INLINE void set(const Shape& tile, F value) {
        tile.each_pack([&](int u) { packs[u] = Packed::of([&](int i) { return value(u, i); }); });
    }
};

}  // namespace fused
