// How the blocks of a cluster exchange states through distributed shared memory, from sm_90 on. The host launches no
// clusters before that.
#pragma once

#include "math.cuh"

#if __CUDA_ARCH__ >= 900
#define FUSED_CLUSTER_ASM(...) asm volatile(__VA_ARGS__)
#else
#define FUSED_CLUSTER_ASM(...) __trap()
#endif

namespace fused {

// The address that `local` has in the shared memory of another block.
FUSED_INLINE u32 remote_address(u32 block, const void* local) {
    u32 address = __cvta_generic_to_shared(local);
    FUSED_CLUSTER_ASM("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
    return address;
}

// Each block writes to the others, and an mbarrier counts the bytes that arrive. A cluster barrier would need a
// GPU-wide memory fence, and a second barrier to keep each block alive while the others read it.
struct ClusterReduce {
    void* barrier;

    // Sets up this mbarrier, and any that follow it.
    FUSED_INLINE void init(int count = 1) const {
        if (threadIdx.x == 0) {
            for (int nth = 0; nth < count; ++nth)
                FUSED_CLUSTER_ASM("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(address() + 8 * nth) : "memory");
            FUSED_CLUSTER_ASM("fence.mbarrier_init.release.cluster;" :: : "memory");
        }
        __syncwarp();
        FUSED_CLUSTER_ASM("barrier.cluster.arrive.relaxed.aligned;" :: : "memory");
    }

    static FUSED_INLINE void wait_for_init() { FUSED_CLUSTER_ASM("barrier.cluster.wait.aligned;" :: : "memory"); }

    FUSED_INLINE void expect(u32 bytes) const {
        if (threadIdx.x == 0) {
            FUSED_CLUSTER_ASM("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                              "r"(bytes) : "memory");
        }
    }

    // Writes to `block`'s shared memory, at the offset that `local` has in this block's.
    template <class State> FUSED_INLINE void send(u32 block, State* local, const State& state) const {
        u32 words[sizeof(State) / 4];
        memcpy(words, &state, sizeof(State));
        const u32 to = remote_address(block, local), counter = remote_address(block, barrier);
        FUSED_UNROLL
        for (int w = 0; alignof(State) == 16 && w < sizeof(State) / 4; w += 4) {
            FUSED_CLUSTER_ASM(
                "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                    to + 4 * w),
                "r"(words[w]), "r"(words[w + 1]), "r"(words[w + 2]), "r"(words[w + 3]), "r"(counter) : "memory");
        }
        FUSED_UNROLL
        for (int w = 0; alignof(State) < 16 && w < sizeof(State) / 4; ++w) {
            FUSED_CLUSTER_ASM(
                "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(to + 4 * w),
                "r"(words[w]), "r"(counter) : "memory");
        }
    }

    // `parity` is that of the number of earlier uses.
    FUSED_INLINE void wait_for_states(u32 parity = 0) const {
        for (u32 full = 0; !full;) {
            // The states come from other blocks, so the acquire needs cluster scope.
            FUSED_CLUSTER_ASM(
                "{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2; "
                "selp.u32 %0, 1, 0, p; }" : "=r"(full) : "r"(address()),
                "r"(parity) : "memory");
        }
    }

    FUSED_INLINE u32 address() const { return __cvta_generic_to_shared(barrier); }
};

}  // namespace fused
