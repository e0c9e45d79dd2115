// Reductions and scans of integers over a whole warp, and integers that sort as floats do.
#pragma once

#include "math.cuh"

namespace fused {

template <class Acc> using KeyOf = std::conditional_t<sizeof(Acc) == 8, u64, u32>;

template <class Acc> FUSED_INLINE KeyOf<Acc> key_of_bits(Acc value) {
    using Key = KeyOf<Acc>;
    constexpr int SIGN = 8 * sizeof(Key) - 1;
    Key bits;
    memcpy(&bits, &value, sizeof(bits));
    return bits ^ (Key(std::make_signed_t<Key>(bits) >> SIGN) | Key(1) << SIGN);
}

// Both zeros have one key.
template <class Acc> FUSED_INLINE KeyOf<Acc> key_of(Acc value) { return key_of_bits(value + 0); }

FUSED_INLINE f32 value_of(u32 key) { return __uint_as_float(int(key) < 0 ? key ^ 1u << 31 : ~key); }
FUSED_INLINE f64 value_of(u64 key) { return __longlong_as_double(i64(key) < 0 ? key ^ 1ull << 63 : ~key); }

FUSED_INLINE int bit_width(u32 value) { return 32 - __clz(value); }
FUSED_INLINE int bit_width(u64 value) { return 64 - __clzll(value); }

template <class T, class F> FUSED_INLINE T warp_reduce(T value, F merge) {
    FUSED_UNROLL
    for (int distance = 1; distance < 32; distance *= 2) value = merge(value, __shfl_xor_sync(~0u, value, distance));
    return value;
}

template <class Key> FUSED_INLINE Key warp_max(Key key) {
#if __CUDA_ARCH__ >= 800
    if constexpr (sizeof(Key) == 4) return __reduce_max_sync(~0u, key);
#endif
    return warp_reduce(key, [](Key a, Key b) { return max(a, b); });
}

template <class Key> FUSED_INLINE Key warp_min(Key key) { return ~warp_max(~key); }

FUSED_INLINE u64 warp_sum(u64 value) {
#if __CUDA_ARCH__ >= 800
    // The instruction takes 32 bits, and 32 digits of 27 bits cannot overflow them.
    const auto digit = [=](int shift) { return u64(__reduce_add_sync(~0u, u32(value >> shift) % (1 << 27))) << shift; };
    return digit(0) + digit(27) + digit(54);
#else
    return warp_reduce(value, [](u64 a, u64 b) { return a + b; });
#endif
}

// The sum over this lane and those before it.
FUSED_INLINE u64 inclusive_scan(u64 value) {
    FUSED_UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
        const u64 earlier = __shfl_up_sync(~0u, value, distance);
        if (threadIdx.x % 32 >= distance) value += earlier;
    }
    return value;
}

// The first lane in which it holds, or −1.
FUSED_INLINE int first_lane(bool holds) { return __ffs(__ballot_sync(~0u, holds)) - 1; }

}  // namespace fused
