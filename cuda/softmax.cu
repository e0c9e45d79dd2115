#include "ops/softmax.cuh"

#define KERNELS(T)                                                                           \
    FUSED_KERNEL(softmax_##T##_packed, 384, Softmax<T, Packed<T, 8>, false>)                 \
    FUSED_KERNEL(softmax_##T##_single, 384, Softmax<T, Single<32>, false>)                   \
    FUSED_KERNEL(softmax_##T##_packed_full, 256, Softmax<T, Packed<T, 2 * sizeof(T)>, true>) \
    FUSED_KERNEL(softmax_##T##_single_full, 256, Softmax<T, Single<8>, true>)

FUSED_EACH_NARROW_TYPE(KERNELS)
FUSED_KERNEL(softmax_f64_single_full, 256, Softmax<f64, Single<4>, true>)
