#include "core/kernel.cuh"
#include "ops/loss.cuh"

#define KERNELS(T)                                                                            \
    FUSED_KERNEL(loss_##T##_short, 512, Loss<T, Short<T, 8>, false, false>)                   \
    FUSED_KERNEL(loss_##T##_packed, 384, Loss<T, Packed<T, 8>, false, false>)                 \
    FUSED_KERNEL(loss_##T##_single, 384, Loss<T, Single<32>, false, false>)                   \
    FUSED_KERNEL(loss_##T##_packed_full, 256, Loss<T, Packed<T, 2 * sizeof(T)>, true, false>) \
    FUSED_KERNEL(loss_##T##_single_full, 256, Loss<T, Single<8>, true, false>)

FUSED_EACH_NARROW_TYPE(KERNELS)
FUSED_KERNEL(loss_f64_single_full, 256, Loss<f64, Single<4>, true, false>)
