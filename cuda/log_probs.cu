#include "core/kernel.cuh"
#include "ops/top_k.cuh"

#define TOP_K(T)                                                                                                \
    extern "C" __global__ void __launch_bounds__(512) top_k_##T(const __grid_constant__ fused::Params params) { \
        fused::wait_for_inputs();                                                                               \
        fused::top_k<fused::T>(params);                                                                         \
    }

#define KERNELS(T)                                                       \
    FUSED_KERNEL(log_probs_##T##_packed, 384, LogProbs<T, Packed<T, 4>>) \
    FUSED_KERNEL(log_probs_##T##_single, 256, LogProbs<T, Single<4>>)    \
    TOP_K(T)

FUSED_EACH_NARROW_TYPE(KERNELS)
FUSED_KERNEL(log_probs_f64_single, 256, LogProbs<f64, Single<4>>)
TOP_K(f64)
