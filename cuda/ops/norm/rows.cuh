// A norm over contiguous rows. A group of threads holds one row in registers, and the parameters come from L1.
//
// A thread has so little to do that its set-up decides the speed. So it has no thread map: a row is whole packs,
// aligned to the output, and the few elements before and after them are taken singly.
#pragma once

#include "../../core/group_sum.cuh"
#include "sums.cuh"

namespace fused::norm {

template <class T, class Map, OptionSet With> struct NormRows {
    using Args = Params<f32>;
    using Sums = SumsOf<f32, false>;
    static constexpr int BLOCKS = 2, N = Map::N, U = Map::U;
    // Its option is rows or operands that are not aligned.
    static constexpr bool ALIGNED = With == WITH_NONE;
    static constexpr int EDGES = ALIGNED ? 0 : 2;

    const Args& params;
    const Geometry& geometry = params.geometry;
    const Options<f32>& options = params.options;
    GroupSum<false> group{geometry};
    ClusterSum<f32, Sums::COUNT> cluster;
    // Threads past the last row have no columns, but still take part in the shuffles.
    const u32 row = blockIdx.x * geometry.rows_per_block + group.index;
    const bool has_row = row < geometry.rows;
    const RowOffsets<X, OUT, WEIGHT, BIAS, RESIDUAL> offsets{geometry, row};

    // The row is a head, a body of whole packs and a tail. This thread has `count` packs, from column `first` on.
    int head, body, edges, first, count;
    Pack<T, N> packs[U] = {};
    Pack<T, 1> singles[2] = {};

    FUSED_INLINE explicit NormRows(const Args& params) : params(params) {}

    FUSED_INLINE void locate() {
        const int cols = has_row ? geometry.cols : 0, split_cols = geometry.split_cols;
        head = ALIGNED ? 0 : min(-int(offsets[OUT]) & (N - 1), cols);
        body = (cols - head) & -N;
        edges = blockIdx.y == 0 ? cols - body : 0;
        first = head + blockIdx.y * split_cols + group.rank * N;
        const u32 remaining = max(head + min(body, int(blockIdx.y + 1) * split_cols) - first, 0);
        count = (remaining / N + group.threads - 1) * geometry.threads_reciprocal >> 24;
    }

    template <class Type> FUSED_INLINE u64 start(int slot) const {
        return params[slot].address + offsets[slot] * sizeof(Type);
    }

    FUSED_INLINE bool has_pack(int u) const { return u < opaque(count); }

    // Of the thread's pack `u`, in a row that starts at `start`.
    template <class Type> FUSED_INLINE u64 address(u64 start, int u) const {
        return add_bytes(add_bytes(start, first, sizeof(Type)), group.threads, u * N * sizeof(Type));
    }

    // Calls `visit(e, column)` for each of the thread's single elements.
    template <class F> FUSED_INLINE void for_each_edge(F visit) const {
        FUSED_UNROLL
        for (int e = 0; e < EDGES; ++e) {
            const int nth = group.rank + e * group.threads;
            if (nth < edges) visit(e, nth < head ? nth : nth + body);
        }
    }

    // The packs from `u` on. Those that the thread lacks are left as they are.
    template <class Type, int Count> FUSED_INLINE void load(Pack<Type, N> (&to)[Count], u64 start, int u) const {
        const auto from = [&](int nth) { return address<Type>(start, u + nth); };
        if (ALIGNED || (start + first * sizeof(Type)) % 16 == 0) {
            FUSED_UNROLL
            for (int nth = 0; nth < Count; ++nth) {
                if (has_pack(u + nth)) load_pack(to[nth], from(nth));
            }
        } else {
            load_unaligned_packs(to, from, [&](int nth) { return has_pack(u + nth); });
        }
    }

    // Replaces x by the sum, as it is rounded.
    FUSED_INLINE void add_residual() {
        const u64 from = start<T>(RESIDUAL), to = params[SUM].address + offsets[OUT] * sizeof(T);
        // Half at a time, for lack of registers.
        constexpr int HALF = U / 2;
        FUSED_UNROLL
        for (int u0 = 0; u0 < U; u0 += HALF) {
            Pack<T, N> residuals[HALF] = {};
            load(residuals, from, u0);
            FUSED_UNROLL
            for (int u = u0; u < u0 + HALF && has_pack(u); ++u) {
                packs[u] = Pack<T, N>::of([&](int i) { return packs[u][i] + residuals[u - u0][i]; });
                store_pack<false>(address<T>(to, u), packs[u]);
            }
        }
        for_each_edge([&](int e, int col) {
            singles[e] = Pack<T, 1>::of([&](int) { return singles[e][0] + f32(global_ptr<T>(from)[col]); });
            store_pack<false>(to + col * sizeof(T), singles[e]);
        });
    }

    // The means over the whole row.
    FUSED_INLINE Sums fold(Shift shift) {
        Sums sums = {};
        FUSED_UNROLL
        for (int u = 0; u < U && has_pack(u); ++u) {
            const Pack<T, N> x = opaque(packs[u]);
            FUSED_UNROLL
            for (int i = 0; i < N; ++i) sums.add(shift(x[i]));
        }
        for_each_edge([&](int e, int) { sums.add(shift(singles[e][0])); });
        group(sums.at);
        if (geometry.phases.cluster) cluster(sums.at);
        FUSED_UNROLL
        for (f32& sum : sums.at) sum *= options.blocking.share;
        return sums;
    }

    template <class Parameter> FUSED_INLINE void store(const RowScale& scale) const {
        const u64 weight_start = start<Parameter>(WEIGHT), bias_start = start<Parameter>(BIAS), to = start<T>(OUT);
        const f32 term = weight_term(params);
        const auto store_one = [&](u64 address, const auto& x, const auto& weight, const auto& bias) {
            f32 z[x.BYTES / sizeof(T)];
            FUSED_UNROLL
            for (int i = 0; i < x.BYTES / sizeof(T); ++i) z[i] = fma(scale.normalize(x[i]), weight[i] + term, bias[i]);
            activate(options, z);
            store_pack<false>(address, x.of([&](int i) { return z[i]; }));
        };
        // The parameters of several packs are loaded at once, since those of a wide row come from L2.
        constexpr int BATCH = 2 * sizeof(T) / sizeof(Parameter);
        Pack<Parameter, N> weights[BATCH] = {}, biases[BATCH] = {};
        FUSED_UNROLL
        for (int u = 0; u < U && has_pack(u); ++u) {
            if (u % BATCH == 0 && params.has(WEIGHT)) load(weights, weight_start, u);
            if (u % BATCH == 0 && params.has(BIAS)) load(biases, bias_start, u);
            store_one(address<T>(to, u), opaque(packs[u]), weights[u % BATCH], biases[u % BATCH]);
        }
        for_each_edge([&](int e, int col) {
            Pack<Parameter, 1> weight = {}, bias = {};
            if (params.has(WEIGHT)) load_pack(weight, weight_start + col * sizeof(Parameter));
            if (params.has(BIAS)) load_pack(bias, bias_start + col * sizeof(Parameter));
            store_one(to + col * sizeof(T), singles[e], weight, bias);
        });
    }

    FUSED_INLINE void run() {
        if (geometry.phases.cluster) cluster.init();
        locate();
        const u64 x_start = start<T>(X);
        wait_for_inputs();
        load(packs, x_start, 0);
        for_each_edge([&](int e, int col) { load_pack(singles[e], x_start + col * sizeof(T)); });
        if (params.has(RESIDUAL)) add_residual();
        const RowScale scale = RowScale::fit(options, has_row, [&](Shift shift) { return fold(shift); });
        // The host has made sure that both parameters have one dtype.
        with_compatible_dtype<T, false>(params[params.has(WEIGHT) ? WEIGHT : BIAS].dtype,
                                        [&](auto tag) { store<FUSED_TYPE(tag)>(scale); });
    }
};

}  // namespace fused::norm
