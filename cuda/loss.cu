#include "core/kernel.cuh"
#include "ops/loss.cuh"

#define KERNELS(T)                                                                            \
    FUSED_KERNEL(loss_##T##_short, 448, Loss<T, Short<T, 8>, false, false>)                   \
    FUSED_KERNEL(loss_##T##_packed, 384, Loss<T, Packed<T, 8>, false, false>)                 \
    FUSED_KERNEL(loss_##T##_bundled, 384, Bundle<T, Loss<T, Member<T, 8>, false, false>>)     \
    FUSED_KERNEL(loss_##T##_single, 384, Loss<T, Single<32>, false, false>)                   \
    FUSED_KERNEL(loss_##T##_packed_full, 256, Loss<T, Packed<T, 2 * sizeof(T)>, true, false>) \
    FUSED_KERNEL(loss_##T##_single_full, 256, Loss<T, Single<8>, true, false>)

#define TALLY(W)                                                                                                 \
    extern "C" __global__ void __launch_bounds__(1024) tally_##W(const __grid_constant__ fused::Params params) { \
        using namespace fused;                                                                                   \
        wait_for_inputs();                                                                                       \
        add_tallies<W>(params, Loss<W, Single<4>, true>::LOSSES);                                                \
    }

FUSED_EACH_NARROW_TYPE(KERNELS)
FUSED_KERNEL(loss_f64_single_full, 256, Loss<f64, Single<4>, true, false>)
TALLY(f32)
TALLY(f64)
