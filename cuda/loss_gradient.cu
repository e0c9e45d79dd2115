#include "core/kernel.cuh"
#include "ops/loss.cuh"

#define KERNELS(T)                                                                                \
    FUSED_KERNEL(loss_gradient_##T##_short, 384, Loss<T, Short<T, 8>, false, true>)               \
    FUSED_KERNEL(loss_gradient_##T##_packed, 384, Loss<T, Packed<T, 8>, false, true>)             \
    FUSED_KERNEL(loss_gradient_##T##_bundled, 320, Bundle<T, Loss<T, Member<T, 8>, false, true>>) \
    FUSED_KERNEL(loss_gradient_##T##_single, 384, Loss<T, Single<32>, false, true>)               \
    FUSED_KERNEL(loss_gradient_##T##_packed_full, 256, Loss<T, Packed<T, sizeof(T)>, true, true>) \
    FUSED_KERNEL(loss_gradient_##T##_single_full, 256, Loss<T, Single<8>, true, true>)

FUSED_EACH_NARROW_TYPE(KERNELS)
FUSED_KERNEL(loss_gradient_f64_single_full, 256, Loss<f64, Single<4>, true, true>)
