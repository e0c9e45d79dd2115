#include "core/kernel.cuh"
#include "ops/softmax.cuh"

#define KERNELS(T)                                                                                        \
    FUSED_KERNEL(softmax_gradient_##T##_short, 512, SoftmaxGradient<T, Short<T, 4>, false>)               \
    FUSED_KERNEL(softmax_gradient_##T##_packed, 384, SoftmaxGradient<T, Packed<T, 4>, false>)             \
    FUSED_KERNEL(softmax_gradient_##T##_bundled, 256, Bundle<T, SoftmaxGradient<T, Member<T, 8>, false>>) \
    FUSED_KERNEL(softmax_gradient_##T##_single, 384, SoftmaxGradient<T, Single<16>, false>)               \
    FUSED_KERNEL(softmax_gradient_##T##_packed_full, 256, SoftmaxGradient<T, Packed<T, sizeof(T)>, true>) \
    FUSED_KERNEL(softmax_gradient_##T##_single_full, 256, SoftmaxGradient<T, Single<4>, true>)

FUSED_EACH_NARROW_TYPE(KERNELS)
FUSED_KERNEL(softmax_gradient_f64_single_full, 256, SoftmaxGradient<f64, Single<2>, true>)
