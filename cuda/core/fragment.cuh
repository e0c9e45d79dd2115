// A thread's values in registers, laid out by a thread map.
#pragma once

#include "pack.cuh"
#include "thread_map.cuh"

namespace fused {

template <class T, class Map> struct Fragment {
    using Packed = Pack<T, Map::N>;
    // Whether halves are compared two at a time, with half2 instructions.
    static constexpr bool USES_HALF2 = SINCE_AMPERE && sizeof(T) == 2 && Map::N > 1;

    Packed packs[Map::U];

    FUSED_INLINE auto operator()(int u, int i) const { return packs[u][i]; }

    // Holds `value(u, i)` for each element of the map.
    template <class F> static FUSED_INLINE Fragment of(const Map& map, F value) {
        Fragment fragment{};
        fragment.set(map, value);
        return fragment;
    }

    // It avoids the early exit of `for_each_pack`, at which the compiler would copy all the packs.
    template <class F> FUSED_INLINE void set(const Map& map, F value) {
        FUSED_UNROLL
        for (int u = 0; u < Map::U; ++u) {
            if (map.present(u - u % Map::PACKS_PER_BRANCH)) packs[u] = Packed::of([&](int i) { return value(u, i); });
        }
    }

    // Also sets absent packs, for values that cost less than the branch.
    template <class F> FUSED_INLINE void set_all(F value) {
        FUSED_UNROLL
        for (int u = 0; u < Map::U; ++u) packs[u] = Packed::of([&](int i) { return value(u, i); });
    }

    // Puts `padding` in the elements of clipped packs that lie outside the row.
    FUSED_INLINE void pad(const Map& map, Accumulator<T> padding) {
        FUSED_UNROLL
        for (int u = 0; u < Map::EDGE_PACKS; ++u) {
            if (map.is_clipped(u)) packs[u].blend(map.mask(u), Packed::of([=](int) { return padding; }));
        }
    }

    // Puts −inf wherever a flag is not `kept`.
    FUSED_INLINE void drop(const Fragment<u8, Map>& flags, bool kept) {
        const Packed dropped = Packed::of([](int) { return -inf<f32>; });
        FUSED_UNROLL
        for (int u = 0; u < Map::U; ++u) packs[u].blend(flags.packs[u], kept, dropped);
    }

    // Puts 0 wherever `scores` has −inf.
    template <class Score> FUSED_INLINE void clear_dropped(const Fragment<Score, Map>& scores) {
        if constexpr (USES_HALF2 && std::is_same_v<Score, T>) {
            FUSED_UNROLL
            for (int u = 0; u < Map::U; ++u) packs[u] = without_dropped(packs[u], scores.packs[u]);
        } else if constexpr (Map::N == 1) {
            FUSED_UNROLL
            for (int u = 0; u < Map::U; ++u) packs[u].blend(scores(u, 0) != -inf<Accumulator<T>>, {});
        } else {
            set_all([&](int u, int i) { return scores(u, i) == -inf<Accumulator<T>> ? 0 : packs[u][i]; });
        }
    }

    // The same for one pack of halves.
    static FUSED_INLINE Packed without_dropped(Packed pack, const Packed& scores) {
        FUSED_UNROLL
        for (int w = 0; w < Packed::WORDS; ++w)
            pack.words[w] &= __hneu2_mask(pair(scores.words[w]), pair(NEG_INF_PAIR));
        return pack;
    }

    // The max, or −inf if the map is empty. It ignores NaN unless `KeepsNan`.
    template <bool KeepsNan = true> FUSED_INLINE Accumulator<T> max(const Map& map) const {
        Maximum<KeepsNan> best;
        FUSED_UNROLL
        for (int u = 0; u < Map::U; ++u) {
            if (map.present(u - u % Map::PACKS_PER_BRANCH)) best.update(packs[u]);
        }
        return best.value();
    }

    // Removes two values, one of which is the max, and returns them with the larger first. `visit(u, pack)` sees all
    // the others, permuted. A NaN counts as the max.
    template <class F> FUSED_INLINE float2 extract_max(const Map& map, F visit) const {
        Pair top = pair(NEG_INF_PAIR);
        map.for_each_pack([&](int u) {
            Packed pack = packs[u];
            FUSED_UNROLL
            for (u32& word : pack.words) {
                const Pair lower = __hmin2_nan(top, pair(word));
                top = __hmax2_nan(top, pair(word));
                word = Packed::template bit_cast<u32>(lower);
            }
            visit(u, pack);
        });
        const Pack<T, 2> both = {{Packed::template bit_cast<u32>(top)}};
        return {max_nan(both[0], both[1]), fmin(both[0], both[1])};
    }

    // It ignores NaN.
    FUSED_INLINE Accumulator<T> max_of_pack(int u) const {
        Maximum<false> best;
        best.update(packs[u]);
        return best.value();
    }

    // For halves. The floor is rounded to one.
    static FUSED_INLINE Packed at_least(Packed pack, f32 floor) {
        const Pair both = pair(Pack<T, 2>::of([=](int) { return floor; }).words[0]);
        FUSED_UNROLL
        for (u32& word : pack.words) word = Packed::template bit_cast<u32>(__hmax2(pair(word), both));
        return pack;
    }

    // How many elements exceed a value that T can hold.
    FUSED_INLINE u32 count_above(const Map& map, Accumulator<T> value) const {
        if constexpr (USES_HALF2) {
            const Pair bar = pair(Pack<T, 2>::of([=](int) { return value; }).words[0]);
            Pair counts = pair(0);
            map.for_each_pack([&](int u) {
                FUSED_UNROLL
                for (u32 word : packs[u].words) counts = __hadd2(counts, __hgt2(pair(word), bar));
            });
            return f32(counts.x) + f32(counts.y);
        } else {
            Accumulator<T> count = 0;
            map.for_each([&](int u, int i) { count += Accumulator<T>(packs[u][i] > value); });
            return count;
        }
    }

  private:
    using Pair = std::conditional_t<std::is_same_v<T, f16>, __half2, __nv_bfloat162>;
    static constexpr u32 NEG_INF_PAIR = std::is_same_v<T, f16> ? 0xfc00fc00 : 0xff80ff80;

    static FUSED_INLINE Pair pair(u32 word) { return Packed::template bit_cast<Pair>(word); }

    template <bool KeepsNan> struct Maximum {
        Accumulator<T> single = -inf<Accumulator<T>>;
        u32 both = NEG_INF_PAIR;

        static FUSED_INLINE Accumulator<T> larger(Accumulator<T> a, Accumulator<T> b) {
            return KeepsNan ? max_nan(a, b) : fmax(a, b);
        }

        FUSED_INLINE void update(const Packed& pack) {
            FUSED_UNROLL
            for (int i = 0; i < Map::N; i += 1 + USES_HALF2) {
                if constexpr (USES_HALF2) {
                    const Pair a = pair(both), b = pair(pack.words[i / 2]);
                    both = Packed::template bit_cast<u32>(KeepsNan ? __hmax2_nan(a, b) : __hmax2(a, b));
                } else {
                    single = larger(single, pack[i]);
                }
            }
        }

        FUSED_INLINE Accumulator<T> value() const {
            if constexpr (USES_HALF2) return larger(Pack<T, 2>{{both}}[0], Pack<T, 2>{{both}}[1]);
            else return single;
        }
    };
};

}  // namespace fused
