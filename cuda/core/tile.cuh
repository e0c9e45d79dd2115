// The elements that a thread holds at one time.
#pragma once

#include "math.cuh"

namespace fused {

// Columns, counted from the origin of a block's piece of a row, so that they fit 32 bits.
struct Range {
    int begin, end;
};

// Keeps the compiler from holding on to what it derived from a value, or from deriving the value again.
template <class T> FUSED_INLINE T opaque(T value) {
    asm volatile("" : "+r"(value));
    return value;
}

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
// grain moves it to the front, and its other packs back. A `Short` row may be one thread's alone,
// whose second pack then holds the row's start.
template <int N_, int U_, bool Short = false> struct Tile {
    static constexpr int N = N_, U = U_;
    static constexpr bool SHORT = Short;
    // The packs that can be cut.
    static constexpr int EDGES = N == 1 ? 0 : Short ? 2 : 1;
    // Single elements are skipped this many at a time. The absent ones among them hold a filler.
    static constexpr int GROUP = N == 1 && U % 4 == 0 ? 4 : 1;
    static constexpr int NOWHERE = 0x7fffff00;

    static constexpr u32 WHOLE = (1u << N) - 1;

    int lead, first, stride, packs;
    // For each pack that can be cut, a bit for each element that is read or written. All are set if it is absent.
    u32 edges[2];

    // The batch from `col` on. Unless it is short, a range that is ragged at both ends takes the lanes of two grains.
    static FUSED_INLINE Tile at(int col, Lane lane, Range range, int grain = N) {
        const int stride = lane.count * N, tail = range.end & -grain;
        const int turn = tail != range.end && (Short || tail < col + U * stride) ? u32(grain) / N : 0,
                  first = col + (lane.index - turn) * N;
        const u32 left = u32(Short ? tail - first : min(max(tail - first, 0), U * stride));
        const int packs = (left + stride - N) / N * lane.reciprocal >> 24;
        const int lead = lane.index < turn ? tail + lane.index * N : packs > 0 ? first : NOWHERE;
        Tile tile = {N == 1 ? first : lead, first, stride, packs};
        tile.cut_to(range);
        return tile;
    }

    FUSED_INLINE void cut_to(Range range) {
        // The elements of pack `u` from a column on.
        const auto from = [&](int column, int u) {
            return __funnelshift_lc(0, WHOLE, max(column - col(u), 0)) & WHOLE;
        };
        edges[0] = present(0) ? from(range.begin, 0) & ~from(range.end, 0) : WHOLE;
        edges[1] = present(1) ? from(range.begin, 1) : WHOLE;
        FUSED_UNROLL
        for (int u = 0; u < EDGES; ++u) edges[u] = opaque(edges[u]);
    }

    FUSED_INLINE int col(int u, int i = 0) const { return (u == 0 ? lead : first + u * stride) + i; }
    FUSED_INLINE bool present(int u) const {
        return u == 0 && N > 1 ? lead != NOWHERE : u < (N > 1 ? opaque(packs) : packs);
    }
    FUSED_INLINE u32 held(int u) const { return u < EDGES ? edges[u] : WHOLE; }
    FUSED_INLINE bool cut(int u) const { return held(u) != WHOLE; }
    FUSED_INLINE bool whole(int u) const { return present(u) && !cut(u); }
    // For an element that `each` visits.
    FUSED_INLINE bool holds(int u, int i) const { return N == 1 ? present(u) : held(u) >> i & 1; }

    // Whether a column of the range is in one of the packs.
    FUSED_INLINE bool has(int column) const {
        const u32 past = column - first;
        return u32(column - lead) < N ? present(0) : past < packs * stride && past >= stride && past % stride < N;
    }

    // For a tile that has any.
    FUSED_INLINE int elements() const {
        int count = max(packs, 1) * N;
        FUSED_UNROLL
        for (int u = 0; u < EDGES; ++u) count -= N - __popc(held(u));
        return count;
    }

    FUSED_INLINE void clear() { lead = NOWHERE, packs = 0; }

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

    // One value where a flag is set, and another where it is not.
    static FUSED_INLINE Pack choose(const Pack<u8, N>& flags, f32 on, f32 off) {
        if constexpr (sizeof(T) != 2) {
            return of([&](int i) { return flags[i] ? on : off; });
        } else {
            Pack pack = of([=](int) { return off; });
            const u32 flip = pack.words[0] ^ of([=](int) { return on; }).words[0];
            FUSED_UNROLL
            for (int w = 0; w < WORDS; ++w) {
                // The top bit of each byte says whether any is set, and is then spread over a half.
                const u32 bytes = flags.words[w / 2], tops = ((bytes & 0x7f7f7f7f) + 0x7f7f7f7f) | bytes;
                u32 set;
                asm("prmt.b32 %0, %1, 0, %2;" : "=r"(set) : "r"(tops), "r"(w % 2 ? 0xbbaa : 0x9988));
                pack.words[w] ^= set & flip;
            }
            return pack;
        }
    }

    FUSED_INLINE Bits bits(int i) const {
        if constexpr (sizeof(T) == 8) return words[2 * i] | u64(words[2 * i + 1]) << 32;
        else return Bits(words[i * sizeof(T) / 4] >> (i * sizeof(T) % 4 * 8));
    }

    // The elements whose bits are set in `wanted`, one by one from memory, and zeros for the others.
    static FUSED_INLINE Pack gather(const T* from, u32 wanted) {
        Pack pack{};
        FUSED_UNROLL
        for (int i = 0; i < N; ++i) {
            const Bits bits = wanted >> i & 1 ? reinterpret_cast<const Bits*>(from)[i] : 0;
            pack.words[i * sizeof(T) / 4] |= u32(bits) << (i * sizeof(T) % 4 * 8);
            if constexpr (sizeof(T) == 8) pack.words[2 * i + 1] = bits >> 32;
        }
        return pack;
    }

    // Takes the elements whose bits are not set in `kept` from `other`.
    FUSED_INLINE void keep(u32 kept, const Pack& other) {
        FUSED_UNROLL
        for (int w = 0; w < WORDS; ++w) {
            if constexpr (sizeof(T) == 2 && N > 1) {
                if (!(kept >> 2 * w & 1)) words[w] = __byte_perm(words[w], other.words[w], 0x3254);
                if (!(kept >> 2 * w & 2)) words[w] = __byte_perm(words[w], other.words[w], 0x7610);
            } else if (!(kept >> w * 4 / sizeof(T) & 1)) {
                words[w] = other.words[w];
            }
        }
    }

    template <class To, class From> static FUSED_INLINE To bits_of(const From& from) {
        To to;
        memcpy(&to, &from, sizeof(To));
        return to;
    }
};

template <class T, class Shape> struct Batch {
    using Packed = Pack<T, Shape::N>;
    // Halves are compared two at a time.
    static constexpr bool PAIRED = SINCE_AMPERE && sizeof(T) == 2 && Shape::N > 1;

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

    // Puts `filler` where the row lacks part of a pack.
    FUSED_INLINE void trim(const Shape& tile, Wide<T> filler) {
        FUSED_UNROLL
        for (int u = 0; u < Shape::EDGES; ++u) {
            if (tile.cut(u)) packs[u].keep(tile.held(u), Packed::of([=](int) { return filler; }));
        }
    }

    // Puts 0 wherever `scores` has −inf.
    FUSED_INLINE void clear_dropped(const Batch& scores) {
        if constexpr (PAIRED) {
            FUSED_UNROLL
            for (int at = 0; at < Shape::U * Packed::WORDS; ++at) {
                const int u = at / Packed::WORDS, w = at % Packed::WORDS;
                packs[u].words[w] &= __hneu2_mask(pair(scores.packs[u].words[w]), pair(BOTH_DROPPED));
            }
        } else if constexpr (Shape::N == 1) {
            FUSED_UNROLL
            for (int u = 0; u < Shape::U; ++u) packs[u].keep(scores(u, 0) != -inf<Wide<T>>, {});
        } else {
            set_all([&](int u, int i) { return scores(u, i) == -inf<Wide<T>> ? 0 : packs[u][i]; });
        }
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

    // The two values that it gives, the larger first, are taken out, and one of them is the max. It
    // moves the others about, and leaves any NaN among them.
    FUSED_INLINE float2 take_max(const Shape& tile) {
        Pair top = pair(BOTH_DROPPED);
        tile.each_pack([&](int u) {
            FUSED_UNROLL
            for (u32& word : packs[u].words) {
                const Pair lower = __hmin2_nan(top, pair(word));
                top = __hmax2(top, pair(word));
                word = Packed::template bits_of<u32>(lower);
            }
        });
        const Pack<T, 2> both = {{Packed::template bits_of<u32>(top)}};
        return {fmax(both[0], both[1]), fmin(both[0], both[1])};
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
            Pair both = pair(0);
            FUSED_UNROLL
            for (const Packed& pack : packs) {
                FUSED_UNROLL
                for (u32 word : pack.words) both = __hmax2_nan(both, __habs2(pair(word)));
            }
            peak = Wide<T>(both.x) + Wide<T>(both.y);
        } else {
            FUSED_UNROLL
            for (int at = 0; at < Shape::U * Shape::N; ++at) peak += fabs(packs[at / Shape::N][at % Shape::N]);
        }
        return peak;
    }

  private:
    using Pair = std::conditional_t<std::is_same_v<T, f16>, __half2, __nv_bfloat162>;
    static constexpr u32 BOTH_DROPPED = std::is_same_v<T, f16> ? 0xfc00fc00 : 0xff80ff80;

    static FUSED_INLINE Pair pair(u32 word) { return Packed::template bits_of<Pair>(word); }

    struct Maximum {
        Wide<T> single = -inf<Wide<T>>;
        u32 both = BOTH_DROPPED;

        FUSED_INLINE void take(const Packed& pack) {
            FUSED_UNROLL
            for (int i = 0; i < Shape::N; i += 1 + PAIRED) {
                if constexpr (PAIRED)
                    both = Packed::template bits_of<u32>(__hmax2(pair(both), pair(pack.words[i / 2])));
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
