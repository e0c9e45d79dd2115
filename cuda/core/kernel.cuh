// The macros that define the kernel instances listed in cuda/generated.
#pragma once

#include "row_pack.cuh"
#include "short_walk.cuh"
#include "tiny_walk.cuh"
#include "walk.cuh"

namespace fused {

template <class Op> struct WalkerFor {
    using Type = std::conditional_t<Op::Map::SHORT, ShortWalker<Op>, Walker<Op>>;
};
template <class Op> struct WalkerFor<Tiny<Op>> {
    using Type = TinyWalker<Op>;
};
template <class Op> using WalkerOf = typename WalkerFor<Op>::Type;

// The host sizes shared memory and scratch from the kernel's description, so the op must match it.
template <class Op, int StateValues, int InputBytes> constexpr bool matches_host() {
    static_assert(sizeof(typename Op::State) <= StateValues * sizeof(typename Op::Acc), "state_values is too small");
    static_assert(!Op::FOLDS || !Op::STORES || sizeof(typename Op::Inputs) == InputBytes, "held_bytes is wrong");
    return true;
}

}  // namespace fused

// The launch bounds cap the registers so that two blocks of the largest size fit an SM.
#define FUSED_WALK(name, threads, state_values, input_bytes, ...)                                                     \
    static_assert(matches_host<__VA_ARGS__, state_values, input_bytes>());                                            \
    extern "C" __global__ void __launch_bounds__(threads, 2) name(const __grid_constant__ __VA_ARGS__::Args params) { \
        WalkerOf<__VA_ARGS__>(params).run();                                                                          \
    }

// A kernel that lays out its own threads. Its `BLOCKS` of the largest size fit an SM.
#define FUSED_KERNEL(name, threads, ...)                                       \
    extern "C" __global__ void __launch_bounds__(threads, __VA_ARGS__::BLOCKS) \
        name(const __grid_constant__ __VA_ARGS__::Args params) {               \
        __VA_ARGS__{params}.run();                                             \
    }

#define FUSED_FUNCTION(name, threads, T, function)                    \
    extern "C" __global__ void __launch_bounds__(threads)             \
        name(const __grid_constant__ Params<Accumulator<T>> params) { \
        wait_for_inputs();                                            \
        function<T>(params);                                          \
    }
