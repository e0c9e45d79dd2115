#include "core/kernel.cuh"
#include "ops/softmax.cuh"

#define KERNELS(T)                                                                                  \
    FUSED_KERNEL(softmax_##T##_short, 512, Softmax<T, Short<T, 8>, Extras::None>)                   \
    FUSED_KERNEL(softmax_##T##_packed, 384, Softmax<T, Packed<T, 8>, Extras::None>)                 \
    FUSED_KERNEL(softmax_##T##_bundled, 384, Bundle<T, Softmax<T, Member<T, 8>, Extras::None>>)     \
    FUSED_KERNEL(softmax_##T##_single, 384, Softmax<T, Single<32>, Extras::None>)                   \
    FUSED_KERNEL(softmax_##T##_short_masked, 320, Softmax<T, Short<T, 8>, Extras::Mask>)            \
    FUSED_KERNEL(softmax_##T##_packed_masked, sizeof(fused::T) == 2 ? 384 : 256,                    \
                 Softmax<T, Packed<T, 2 * sizeof(T)>, Extras::Mask>)                                \
    FUSED_KERNEL(softmax_##T##_packed_full, 256, Softmax<T, Packed<T, 2 * sizeof(T)>, Extras::All>) \
    FUSED_KERNEL(softmax_##T##_single_full, 256, Softmax<T, Single<8>, Extras::All>)

FUSED_EACH_NARROW_TYPE(KERNELS)
FUSED_KERNEL(softmax_f64_single_full, 256, Softmax<f64, Single<4>, Extras::All>)
