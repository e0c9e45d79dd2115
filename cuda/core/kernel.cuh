// How a file of kernels declares them.
#pragma once

#include "bundle.cuh"
#include "short_walk.cuh"
#include "walk.cuh"

namespace fused {
template <class Op> using WalkerOf = std::conditional_t<Op::Shape::SHORT, ShortWalker<Op>, Walker<Op>>;
}

// Two blocks of the largest size must fit a multiprocessor, which bounds the registers.
#define FUSED_KERNEL(name, threads, ...)                                                                          \
    extern "C" __global__ void __launch_bounds__(threads, 2) name(const __grid_constant__ fused::Params params) { \
        using namespace fused;                                                                                    \
        WalkerOf<__VA_ARGS__>(params).run();                                                                      \
    }

#define FUSED_EACH_NARROW_TYPE(kernels) kernels(f32) kernels(f16) kernels(bf16)
