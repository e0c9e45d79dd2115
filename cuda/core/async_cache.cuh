// Per-thread shared memory that is filled by asynchronous copies, so that all of a thread's loads are in flight at once
// and take no registers. A thread reads only what it copied, so it needs no barrier.
#pragma once

#include "row_view.cuh"

namespace fused {

// From global to shared memory. Before sm_80 it goes through registers.
template <int Bytes> FUSED_INLINE void copy_async(void* to, u64 from) {
    const u32 address = __cvta_generic_to_shared(to);
    if constexpr (!SINCE_AMPERE) {
        Pack<f32, Bytes / 4> words;
        load_pack(words, from);
        store_pack<true>(address, words);
    } else if constexpr (Bytes == 16) {
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address), "l"(from), "n"(Bytes) : "memory");
    }
}

// Ends a group of copies.
FUSED_INLINE void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all groups but the latest `Pending`.
template <int Pending = 0> FUSED_INLINE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}

template <class T, int N> struct AsyncCache {
    struct alignas(sizeof(Pack<T, N>)) Slot {
        Pack<T, N> pack;
    };

    // A warp's slots are interleaved, which avoids bank conflicts and keeps their offsets constant.
    Slot* first;

    // Each thread has `slots` of them, from `start` on.
    static FUSED_INLINE AsyncCache at(uint4* start, int slots, u32 thread = threadIdx.x) {
        return {reinterpret_cast<Slot*>(start) + (thread & ~31) * slots + thread % 32};
    }

    FUSED_INLINE AsyncCache from(int slot) const { return {first + 32 * slot}; }
    FUSED_INLINE Pack<T, N> operator[](int slot) const { return Slot(first[32 * slot]).pack; }
    FUSED_INLINE void set(int slot, const Pack<T, N>& pack) const { first[32 * slot] = Slot{pack}; }

    // A slot that has been used may hold a float instead.
    FUSED_INLINE f32 word(int slot) const { return __uint_as_float(first[32 * slot].pack.words[0]); }
    FUSED_INLINE void set_word(int slot, f32 value) const { first[32 * slot].pack.words[0] = __float_as_uint(value); }

    // The address must be aligned. A single half goes through registers.
    FUSED_INLINE void copy(int slot, u64 from) const {
        if constexpr (Pack<T, N>::BYTES >= 4) {
            copy_async<Pack<T, N>::BYTES>(first + 32 * slot, from);
        } else {
            Pack<T, N> pack;
            load_pack(pack, from);
            set(slot, pack);
        }
    }

    // Pack u of a fragment goes to slot u. Elements outside the row may get anything.
    template <class Map> FUSED_INLINE void copy(const RowView<T>& view, const Map& map, bool has_vector_loads) const {
        if (!has_vector_loads) return set_all(view.fetch(map));
        view.for_each_address(map, [&](int u, u64 from) {
            if (map.present(u)) copy(u, from);
        });
    }

    template <class Map> FUSED_INLINE void set_all(const Fragment<T, Map>& fragment) const {
        FUSED_UNROLL
        for (int u = 0; u < Map::U; ++u) set(u, fragment.packs[u]);
    }
};

}  // namespace fused
