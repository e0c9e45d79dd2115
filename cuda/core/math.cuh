// Arithmetic in the wide type, which is double for double and otherwise float.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <type_traits>

#include "params.cuh"

#define FUSED_INLINE __device__ __forceinline__
#define FUSED_UNROLL _Pragma("unroll")
#define FUSED_ROLLED _Pragma("unroll 1")

namespace fused {

#if __CUDA_ARCH__ >= 800
constexpr bool SINCE_AMPERE = true;
#else
constexpr bool SINCE_AMPERE = false;
#endif

// The inbox's barrier, the states that a team exchanges, and then the stash. For short rows, the stage.
extern __shared__ uint4 shared_memory[];

using f16 = __half;
using bf16 = __nv_bfloat16;
using f32 = float;
using f64 = double;

template <class T> using Wide = std::conditional_t<std::is_same_v<T, f64>, f64, f32>;

template <class W> constexpr W inf = W(INFINITY);
template <class W> constexpr W not_a_number = W(NAN);
template <class W> constexpr W lowest = W(-3.402823466e38f);
template <> inline constexpr f64 lowest<f64> = -1.7976931348623157e308;

// Exponents are in base 2 for f32, which the hardware has, and in base e for f64.
template <class W> constexpr W per_nat = W(1.4426950408889634);
template <> inline constexpr f64 per_nat<f64> = 1;
// An exponent whose power is exactly 0.
template <class W> constexpr W underflow = W(-2000);

FUSED_INLINE f64 power(f64 exponent) { return exp(exponent); }
FUSED_INLINE f32 power(f32 exponent) {
    f32 result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent));
    return result;
}

// Within one unit in the last place, for a divisor of moderate size.
FUSED_INLINE f64 reciprocal(f64 divisor) { return 1 / divisor; }
FUSED_INLINE f32 reciprocal(f32 divisor) {
    f32 result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(divisor));
    return result;
}

// Unlike fmax, it keeps a NaN.
template <class W> FUSED_INLINE W at_least(W value, W floor) {
#if __CUDA_ARCH__ >= 800
    if constexpr (std::is_same_v<W, f32>) {
        asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(floor));
        return value;
    }
#endif
    return value < floor ? floor : value;
}

// A product in which a weight of 0 wins over an infinity.
template <class W> FUSED_INLINE W weigh(W weight, W value) { return weight == 0 ? 0 : weight * value; }

// cap · tanh(scale · x / cap) and its slope, from one power. The hardware's tanh is far too coarse.
template <class W> struct Capped {
    W value, slope;

    FUSED_INLINE Capped(const Options& options, W x) {
        const W cap = options.cap, decay = power(-fabs(x) * W(options.cap_rate));
        const W inverse = reciprocal(1 + decay);
        value = fabs(x) == inf<W> ? x : copysign(fma(-cap, decay, cap) * inverse, x);
        slope = 4 * decay * inverse * inverse;
    }

    // The value in fewer steps, with twice the error.
    static FUSED_INLINE W roughly(const Options& options, W x) {
        const W cap = options.cap, value = fma(-2 * cap, reciprocal(1 + power(x * W(options.cap_rate))), cap);
        // The smallest float lets an infinity through, and next to nothing else.
        return fma(x, W(0x1p-149f), value);
    }
};

}  // namespace fused
