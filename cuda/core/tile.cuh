// The elements that a thread holds at one time.
#pragma once

#include "math.cuh"

namespace fused {

// Columns, counted from the origin of a block's piece of a row, so that they fit 32 bits.
struct Range {
    int begin, end;

    FUSED_INLINE bool holds(int col) const { return u32(col - begin) < u32(end - begin); }
};

// A thread's place among those that share a row.
struct Lane {
    int index, count;
    // 2^24 / count, rounded up.
    u32 reciprocal;
};

// U packs of N neighbouring columns. Neighbouring lanes hold neighbouring packs.
//
// Batches start on a grain of one or more packs. Only a thread's first pack can be cut by the ends of
// a row, or lie outside them, so the others need no care. For that, a batch that has a ragged last
// grain moves it to the front, and its other packs back.
template <int N_, int U_> struct Tile {
    static constexpr int N = N_, U = U_;
    // Single elements are skipped this many at a time. The absent ones among them hold a filler.
    static constexpr int GROUP = N == 1 && U % 4 == 0 ? 4 : 1;
    static constexpr int NOWHERE = 0x7fffff00;

    int lead, first, stride, packs;
    // Only these columns are read or written.
    Range range;

    // The batch from `col` on. A range that is ragged at both ends takes the lanes of two grains.
    static FUSED_INLINE Tile at(int col, Lane lane, Range range, int grain = N) {
        const int stride = lane.count * N, tail = range.end & -grain;
        const int turn = tail != range.end && tail < col + U * stride ? u32(grain) / N : 0,
                  first = col + (lane.index - turn) * N;
        const u32 left = u32(min(max(tail - first, 0), U * stride)) / N;
        const int packs = (left + lane.count - 1) * lane.reciprocal >> 24;
        const int lead = lane.index < turn ? tail + lane.index * N : packs > 0 ? first : NOWHERE;
        return {N == 1 ? first : lead, first, stride, packs, range};
    }

    FUSED_INLINE int col(int u, int i = 0) const { return (u == 0 ? lead : first + u * stride) + i; }
    FUSED_INLINE bool present(int u) const { return u == 0 && N > 1 ? lead != NOWHERE : u < packs; }
    FUSED_INLINE bool whole(int u) const { return u > 0 ? present(u) : lead + N <= range.end && lead >= range.begin; }
    // For an element that `each` visits.
    FUSED_INLINE bool holds(int u, int i) const { return N == 1 ? present(u) : u > 0 || range.holds(lead + i); }

    template <class F> FUSED_INLINE void each_pack(F visit) const {
        FUSED_UNROLL
        for (int group = 0; group < U; group += GROUP) {
            if (group > 0 && !present(group)) break;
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
template <> struct Unsigned<1> {
    using Type = u8;
};
template <> struct Unsigned<2> {
    using Type = unsigned short;
};
template <> struct Unsigned<4> {
    using Type = u32;
};
template <> struct Unsigned<8> {
    using Type = u64;
};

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

    // `value(u, i)` for each element that the tile has.
    template <class F> static FUSED_INLINE Batch of(const Shape& tile, F value) {
        Batch batch{};
        batch.set(tile, value);
        return batch;
    }

    // Unlike `each_pack` it has no early exit, at which all packs would be copied.
    template <class F> FUSED_INLINE void set(const Shape& tile, F value) {
        FUSED_UNROLL
        for (int u = 0; u < Shape::U; ++u) {
            if (tile.present(u - u % Shape::GROUP)) packs[u] = Packed::of([&](int i) { return value(u, i); });
        }
    }

    // For what is cheaper to compute than to skip.
    template <class F> FUSED_INLINE void set_all(F value) {
        FUSED_UNROLL
        for (int u = 0; u < Shape::U; ++u) packs[u] = Packed::of([&](int i) { return value(u, i); });
    }

    // The largest value that is not NaN, or −inf.
    FUSED_INLINE Wide<T> max(const Shape& tile) const {
        Maximum best;
        FUSED_UNROLL
        for (int u = 0; u < Shape::U; ++u) {
            if (tile.present(u - u % Shape::GROUP)) best.take(packs[u]);
        }
        return best.value();
    }

    FUSED_INLINE Wide<T> max_of_pack(int u) const {
        Maximum best;
        best.take(packs[u]);
        return best.value();
    }

    // At least the largest magnitude, or NaN if there is one. Absent packs must hold 0.
    FUSED_INLINE Wide<T> peak() const {
        Wide<T> peak = 0;
        if constexpr (PAIRED) {
            Pair both = Packed::template bits_of<Pair>(0);
            FUSED_UNROLL
            for (const Packed& pack : packs) {
                FUSED_UNROLL
                for (u32 word : pack.words) both = __hmax2_nan(both, __habs2(Packed::template bits_of<Pair>(word)));
            }
            peak = Wide<T>(both.x) + Wide<T>(both.y);
        } else {
            FUSED_UNROLL
            for (int at = 0; at < Shape::U * Shape::N; ++at) peak += fabs(packs[at / Shape::N][at % Shape::N]);
        }
        return peak;
    }

  private:
    // Halves are compared two at a time.
    static constexpr bool PAIRED = SINCE_AMPERE && sizeof(T) == 2 && Shape::N > 1;
    using Pair = std::conditional_t<std::is_same_v<T, f16>, __half2, __nv_bfloat162>;

    struct Maximum {
        Wide<T> single = -inf<Wide<T>>;
        u32 both = std::is_same_v<T, f16> ? 0xfc00fc00 : 0xff80ff80;

        FUSED_INLINE void take(const Packed& pack) {
            FUSED_UNROLL
            for (int i = 0; i < Shape::N; i += 1 + PAIRED) {
                if constexpr (PAIRED)
                    both = Packed::template bits_of<u32>(__hmax2(Packed::template bits_of<Pair>(both),
                                                                 Packed::template bits_of<Pair>(pack.words[i / 2])));
                else single = fmax(single, pack[i]);
            }
        }

        FUSED_INLINE Wide<T> value() const {
            if constexpr (PAIRED) return fmax(Pack<T, 2>{{both}}[0], Pack<T, 2>{{both}}[1]);
            else return single;
        }
    };
};

}  // namespace fused
