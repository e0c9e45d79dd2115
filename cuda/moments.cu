#include "core/kernel.cuh"
#include "ops/moments.cuh"

#define KERNELS(T)                                                                       \
    FUSED_KERNEL(moments_##T##_short, 512, Moments<T, Short<T, 8>, false>)               \
    FUSED_KERNEL(moments_##T##_packed, 384, Moments<T, Packed<T, 8>, false>)             \
    FUSED_KERNEL(moments_##T##_bundled, 384, Bundle<T, Moments<T, Member<T, 8>, false>>) \
    FUSED_KERNEL(moments_##T##_single, 384, Moments<T, Single<32>, false>)               \
    FUSED_KERNEL(moments_gradient_##T##_packed, 320, Moments<T, Packed<T, 8>, true>)     \
    FUSED_KERNEL(moments_gradient_##T##_single, 320, Moments<T, Single<32>, true>)

FUSED_EACH_NARROW_TYPE(KERNELS)
FUSED_KERNEL(moments_f64_single, 256, Moments<f64, Single<4>, false>)
FUSED_KERNEL(moments_gradient_f64_single, 256, Moments<f64, Single<4>, true>)
