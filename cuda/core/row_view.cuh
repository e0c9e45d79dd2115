// One row of one operand, and the loads and stores of its fragments.
#pragma once

#include "fragment.cuh"

namespace fused {

// In assembly, because the compiler would turn a chain of these additions into a multiplication for each.
FUSED_INLINE u64 add_bytes(u64 address, i64 bytes) {
    asm("add.s64 %0, %0, %1;" : "+l"(address) : "l"(bytes));
    return address;
}

// In one instruction, whose result the compiler cannot keep for another operand's address.
FUSED_INLINE u64 add_bytes(u64 address, u32 count, u32 bytes) {
    asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(address) : "r"(count), "r"(bytes));
    return address;
}

// Keeps the compiler from converting halves ahead of a loop or a branch, which would take twice the registers.
template <class T, int N> FUSED_INLINE Pack<T, N> opaque(Pack<T, N> pack) {
    FUSED_UNROLL
    for (u32& word : pack.words) word = opaque(word);
    return pack;
}

template <class T> FUSED_INLINE T* global_ptr(u64 address) {
    return static_cast<T*>(__cvta_global_to_generic(address));
}

// Vector loads and stores are in assembly, because the compiler splits those of halves.
template <class T, int N> FUSED_INLINE void load_pack(Pack<T, N>& pack, u64 from) {
    constexpr int BYTES = Pack<T, N>::BYTES;
    u32* w = pack.words;
    if constexpr (BYTES == 1) asm volatile("ld.global.u8 %0, [%1];" : "=r"(w[0]) : "l"(from));
    if constexpr (BYTES == 2) asm volatile("ld.global.u16 %0, [%1];" : "=r"(w[0]) : "l"(from));
    if constexpr (BYTES == 4) asm volatile("ld.global.b32 %0, [%1];" : "=r"(w[0]) : "l"(from));
    if constexpr (BYTES == 8) asm volatile("ld.global.v2.b32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(from));
    FUSED_UNROLL
    for (int at = 0; at + 16 <= BYTES; at += 16, w += 4) {
        asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                     : "l"(from + at));
    }
}

// The same, with a hint that L2 should prefetch 256 bytes.
template <class T, int N> FUSED_INLINE void load_pack_prefetch256(Pack<T, N>& pack, u64 from) {
    static_assert(Pack<T, N>::BYTES == 16);
    u32* w = pack.words;
    asm volatile("ld.global.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "l"(from));
}

// Loads the words of a pack from `First` on, each load as wide as its address allows. `from` is `Skew` words past a
// multiple of 16 bytes.
template <int Skew, int First = 0, class T, int N> FUSED_INLINE void load_skewed_pack(Pack<T, N>& pack, u64 from) {
    constexpr int LEFT = Pack<T, N>::WORDS - First, AT = Skew + First;
    if constexpr (LEFT > 0) {
        Pack<f32, AT % 4 == 0 && LEFT >= 4 ? 4 : AT % 2 == 0 && LEFT >= 2 ? 2 : 1> part;
        load_pack(part, from + 4 * First);
        memcpy(pack.words + First, part.words, sizeof(part));
        load_skewed_pack<Skew, First + part.WORDS>(pack, from);
    }
}

// Loads pack `nth` from `address(nth)` if `wanted(nth)`. The addresses are aligned to an element, and all alike. Halves
// are loaded as 32-bit words and then funnel-shifted. All loads are issued before any shift, so that their latencies
// overlap.
template <class T, int N, int Count, class F, class G>
FUSED_INLINE void load_unaligned_packs(Pack<T, N> (&packs)[Count], F address, G wanted) {
    constexpr int WORDS = Pack<T, N>::WORDS;
    // A warp's load takes a cycle for each cache line, however little of it is read, and these packs span eight.
    if constexpr (WORDS > 4) {
        const auto load_all = [&](auto skew) {
            FUSED_UNROLL
            for (int nth = 0; nth < Count; ++nth) {
                if (wanted(nth)) load_skewed_pack<skew.value>(packs[nth], address(nth));
            }
        };
        const int skew = address(0) % 16 / 4;
        if (skew == 0) return load_all(std::integral_constant<int, 0>{});
        if (skew == 1) return load_all(std::integral_constant<int, 1>{});
        if (skew == 2) return load_all(std::integral_constant<int, 2>{});
        return load_all(std::integral_constant<int, 3>{});
    }
    const u32 odd = sizeof(T) == 2 ? address(0) & 2 : 0;
    u32 tails[Count] = {};
    FUSED_UNROLL
    for (int nth = 0; nth < Count; ++nth) {
        if (!wanted(nth)) continue;
        if constexpr (sizeof(T) == 1) {
            packs[nth] = Pack<T, N>::gather(global_ptr<T>(address(nth)), ~0u);
            continue;
        }
        const u32* from = global_ptr<u32>(address(nth) - odd);
        FUSED_UNROLL
        for (int w = 0; w < WORDS; ++w) packs[nth].words[w] = from[w];
        // Half a word, since the other half may lie past the end of the storage.
        if (odd) tails[nth] = *reinterpret_cast<const unsigned short*>(from + WORDS);
    }
    FUSED_UNROLL
    for (int at = 0; sizeof(T) == 2 && at < Count * WORDS; ++at) {
        u32* words = packs[at / WORDS].words;
        const int w = at % WORDS;
        words[w] = __funnelshift_r(words[w], w + 1 < WORDS ? words[w + 1] : tails[at / WORDS], 8 * odd);
    }
}

// A `Staged` address is one in shared memory.
template <bool Staged, class Bits> FUSED_INLINE void store_bits(u64 to, Bits bits) {
    *(Staged ? static_cast<Bits*>(__cvta_shared_to_generic(u32(to))) : global_ptr<Bits>(to)) = bits;
}

template <bool Staged, class T, int N> FUSED_INLINE void store_pack(u64 to, const Pack<T, N>& pack) {
    constexpr int BYTES = Pack<T, N>::BYTES;
    const u32* w = pack.words;
    if constexpr (BYTES < 8) store_bits<Staged>(to, pack.bits(0));
    if constexpr (BYTES == 8) store_bits<Staged>(to, w[0] | u64(w[1]) << 32);
    FUSED_UNROLL
    for (int at = 0; at + 16 <= BYTES; at += 16, w += 4) {
        if constexpr (Staged) {
            asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(u32(to) + at), "r"(w[0]), "r"(w[1]),
                         "r"(w[2]), "r"(w[3])
                         : "memory");
        } else {
            asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to + at), "r"(w[0]), "r"(w[1]), "r"(w[2]),
                         "r"(w[3])
                         : "memory");
        }
    }
}

// Columns must be contiguous if the map says so. `Prefetch256` suits a kernel that reads whole rows and stores
// none.
template <class T, bool Prefetch256 = false> struct RowView {
    const Operand& operand;
    u64 origin;

    template <int N> FUSED_INLINE u64 address(int col) const { return origin + bytes<N>(col); }
    template <int N> FUSED_INLINE T* at(int col) const { return global_ptr<T>(address<N>(col)); }

    // Whether every pack of a map can be loaded whole.
    template <class Map> FUSED_INLINE bool has_vector_loads(const Map& map) const {
        constexpr int N = Map::N;
        return origin % Pack<T, N>::ALIGNMENT == 0 && (!map.is_clipped(0) | is_readable<N>(map.col0 + N));
    }

    template <class Map, class F> FUSED_INLINE void for_each_address(const Map& map, F visit) const {
        constexpr int N = Map::N;
        u64 next = address<N>(map.base);
        FUSED_UNROLL
        for (int u = 0; u < Map::U; ++u, next = add_bytes(next, bytes<N>(map.stride)))
            visit(u, u == 0 ? address<N>(map.col0) : next);
    }

    // Elements outside the row get `padding`, in clipped packs and in the absent packs that a strided map visits.
    template <class Map> FUSED_INLINE Fragment<T, Map> load(const Map& map, Accumulator<T> padding) const {
        Fragment<T, Map> fragment = fetch(map, padding);
        fragment.pad(map, padding);
        return fragment;
    }

    // Issues the loads without using their results, so it does not stall. Clipped packs still need `pad`.
    template <class Map> FUSED_INLINE Fragment<T, Map> fetch(const Map& map, Accumulator<T> padding = 0) const {
        constexpr int N = Map::N;
        using Packed = Pack<T, N>;
        // Zeroed, because registers that are only written under a predicate would stay live throughout the kernel.
        Fragment<T, Map> fragment{};
        if constexpr (N == 1) {
            u64 from = address<N>(map.base);
            FUSED_UNROLL
            for (int u = 0; u < Map::U; ++u, from = add_bytes(from, bytes<N>(map.stride))) {
                if (u >= 8 && u % Map::PACKS_PER_BRANCH == 0 && !map.present(u)) break;
                fragment.packs[u] = Packed::of([=](int) { return padding; });
                if (map.present(u)) load_pack(fragment.packs[u], from);
            }
        } else if constexpr (Map::ADJACENT == 1) {
            gather(fragment, map, address<1>(map.col0));
        } else if (has_vector_loads(map)) {
            for_each_address(map, [&](int u, u64 from) {
                if (!map.present(u)) return;
                if constexpr (Prefetch256 && SINCE_AMPERE) load_pack_prefetch256(fragment.packs[u], from);
                else load_pack(fragment.packs[u], from);
            });
        } else {
            // For unaligned views, and the ends of an operand.
            load_unaligned_packs(
                fragment.packs, [&](int u) { return address<N>(map.col(u)); }, [&](int u) { return map.is_full(u); });
            FUSED_UNROLL
            for (int u = 0; u < Map::EDGE_PACKS; ++u) {
                if (map.is_clipped(u)) fragment.packs[u] = Packed::gather(at<N>(map.col(u)), map.mask(u));
            }
        }
        return fragment;
    }

    // Rounds and stores `value(u, i)` for each element. The walk aligns packs to the output.
    template <class Map, class F> FUSED_INLINE void store(const Map& map, F value) const {
        if constexpr (Map::ROW_PACKED) map.results->set_all(value);
        else store_packs(map, [&](int u) { return Pack<T, Map::N>::of([&](int i) { return value(u, i); }); });
    }

    template <class Map, class F> FUSED_INLINE void store_packs(const Map& map, F pack_at) const {
        constexpr int N = Map::N;
        if constexpr (Map::ADJACENT < N) return scatter(map, pack_at);
        u64 next = address<N>(map.base);
        map.for_each_pack([&](int u) {
            const Pack<T, N> pack = pack_at(u);
            if (u > 0) next = add_bytes(next, bytes<N>(map.stride));
            const u64 to = u == 0 ? address<N>(map.col0) : next;
            if (map.is_clipped(u)) {
                FUSED_UNROLL
                for (int i = 0; i < N; ++i) {
                    if (map.is_valid(u, i)) store_bits<Map::SHORT>(to + i * sizeof(T), pack.bits(i));
                }
            } else if (N > 1 || map.present(u)) {
                store_pack<Map::SHORT>(to, pack);
            }
        });
    }

    template <class Map> FUSED_INLINE void store_one(int col, Accumulator<T> value) const {
        store_pack<Map::SHORT>(address<Map::ADJACENT>(col), Pack<T, 1>::of([=](int) { return value; }));
    }

    // Fills a range with one value. The threads start on a cache line, so that they write whole sectors.
    template <class Map>
    FUSED_INLINE void fill(Range range, int rank, int threads_per_row, Accumulator<T> value) const {
        constexpr int N = Map::N;
        const auto pack = Pack<T, N>::of([=](int) { return value; });
        const int begin = min((range.begin + N - 1) & -N, range.end), end = max(range.end & -N, begin);
        FUSED_ROLLED
        for (int col = (Map::SHORT ? begin : begin & -8 * N) + rank * N; col < end; col += threads_per_row * N) {
            if (col >= begin) store_pack<Map::SHORT>(address<N>(col), pack);
        }
        const int head = begin - range.begin;
        FUSED_ROLLED
        for (int at = rank; at < head + range.end - end; at += threads_per_row)
            store_one<Map>(at < head ? range.begin + at : end + at - head, value);
    }

    // Prefetches the start of a contiguous range into L2, one cache line for each thread.
    FUSED_INLINE void prefetch(Range range, int rank) const {
        const int col = range.begin + rank * (128 / sizeof(T));
        if (col < range.end) asm volatile("prefetch.global.L2 [%0];" ::"l"(origin + i64(col) * sizeof(T)));
    }

  private:
    template <int N> FUSED_INLINE i64 bytes(int cols) const {
        return (N > 1 ? cols : cols * operand.step) * i64(sizeof(T));
    }

    // Loads the packs from `First` on, of a thread that has the whole row. Each is put together only once all loads
    // have been issued.
    template <int First = 0, class Map>
    FUSED_INLINE void gather(Fragment<T, Map>& fragment, const Map& map, u64 from) const {
        Pack<T, 1> elements[Map::N] = {};
        FUSED_UNROLL
        for (int i = 0; i < Map::N; ++i, from = add_bytes(from, bytes<1>(1))) {
            if (map.is_valid(First, i)) load_pack(elements[i], from);
        }
        if constexpr (First + 1 < Map::U) {
            if (map.present(First + 1)) gather<First + 1>(fragment, map, First == 0 ? address<1>(map.col(1)) : from);
        }
        fragment.packs[First] = Pack<T, Map::N>::join(elements);
    }

    template <class Map, class F> FUSED_INLINE void scatter(const Map& map, F pack_at) const {
        u64 to;
        map.for_each_pack([&](int u) {
            const auto pack = pack_at(u);
            if (u < 2) to = address<1>(map.col(u));
            FUSED_UNROLL
            for (int i = 0; i < Map::N; ++i, to = add_bytes(to, bytes<1>(1))) {
                if (map.is_valid(u, i)) store_bits<false>(to, pack.bits(i));
            }
        });
    }

    // Whether a vector load may read up to column `end`: all of it is in the operand, in this row or another.
    template <int N> FUSED_INLINE bool is_readable(int end) const {
        const u64 first = operand.address;
        return (origin >= first) & (address<N>(end) <= first + operand.dense_bytes);
    }
};

}  // namespace fused
