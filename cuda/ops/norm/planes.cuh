// A norm, or all its gradients, over rows that are made of contiguous planes with one weight and bias each.
//
// Planes are cut into chunks, and up to a warp takes a chunk. So a thread has only one channel, and the sums for its
// parameters' gradients need only shuffles.
#pragma once

#include "../../core/async_cache.cuh"
#include "../../core/group_sum.cuh"
#include "sums.cuh"

namespace fused::norm {

template <class T, class Map, bool Gradient> struct Planes {
    using Args = Params<f32>;
    using Sums = SumsOf<f32, Gradient>;
    static constexpr int BLOCKS = 2, N = Map::N, INPUTS = 1 + Gradient;

    const Args& params;
    const Geometry& geometry = params.geometry;
    const Options<f32>& options = params.options;
    const Blocking<f32>& blocking = options.blocking;
    const BlockIndex block{params};
    GroupSum<false> group{geometry};
    ClusterSum<f64, Sums::COUNT> cluster;
    // Threads past the last row or plane have no columns, but still take part in the shuffles.
    const u32 row = block.x * geometry.rows_per_block + group.index;
    const int chunk_threads = 1 << blocking.chunk_threads_log2, lane = group.rank & (chunk_threads - 1);
    const u32 chunk = (block.split * group.threads + group.rank) >> blocking.chunk_threads_log2;
    const u32 plane = chunk / blocking.plane_chunks, in_plane = chunk - plane * blocking.plane_chunks;
    const bool has_row = row < geometry.rows, has_chunk = has_row && plane < blocking.len;
    const Coord coord{geometry, has_row ? row : 0};
    const AsyncCache<T, N> cache = AsyncCache<T, N>::at(shared_memory, INPUTS* blocking.steps);

    // The chunk's first element in x, the upstream gradient and the output.
    u64 x_start, grad_start, out_start;
    // The chunk is a head, whole packs and a tail. This thread has `steps` of the packs in the cache, and its first
    // single element in registers.
    int head, body, edges, steps;
    Pack<T, 1> edge_x = {}, edge_grad = {};
    Affine<f32> affine;

    FUSED_INLINE explicit Planes(const Args& params) : params(params) {}

    FUSED_INLINE i64 offset(int slot) const {
        return coord.offset(geometry, slot) + (has_chunk ? plane : 0) * blocking.loop_strides[slot];
    }

    FUSED_INLINE void locate() {
        const i64 out_offset = offset(OUT);
        const int chunk_cols = chunk_threads * blocking.steps * N;
        // Chunks after a plane's first start on a pack of the output.
        const i64 origin = i64(in_plane) * chunk_cols - (out_offset & (N - 1)), first = max(origin, 0ll);
        const int cols = has_chunk ? max(min(origin + chunk_cols, geometry.cols) - first, 0ll) : 0;
        x_start = params[X].address + (offset(X) + first) * sizeof(T);
        out_start = params[OUT].address + (out_offset + first) * sizeof(T);
        grad_start = Gradient ? params[GRAD_OUT].address + (offset(GRAD_OUT) + first) * sizeof(T) : x_start;
        const bool is_aligned = ((x_start ^ out_start) | (grad_start ^ out_start)) % 16 == 0;
        head = min(int(origin - first) & (N - 1), cols);
        body = is_aligned ? (cols - head) & -N : 0;
        edges = cols - body;
        steps = (body / N - lane + chunk_threads - 1) >> blocking.chunk_threads_log2;
    }

    FUSED_INLINE u32 pack_bytes(int step) const { return (head + (step * chunk_threads + lane) * N) * sizeof(T); }

    FUSED_INLINE u32 edge_bytes(int nth) const { return (nth < head ? nth : nth + body) * sizeof(T); }

    FUSED_INLINE void load_edge(int nth, Pack<T, 1>& x, Pack<T, 1>& grad_out) const {
        load_pack(x, x_start + edge_bytes(nth));
        if (Gradient) load_pack(grad_out, grad_start + edge_bytes(nth));
    }

    FUSED_INLINE void start_loading(int input, u64 start) const {
        _Pragma("unroll 4")
        for (int step = 0; step < steps; ++step) cache.copy(INPUTS * step + input, start + pack_bytes(step));
    }

    // Calls `visit(x, upstream gradient, bytes from the chunk's start)` with packs, and then with single elements.
    template <class F> FUSED_INLINE void for_each(F visit) const {
        _Pragma("unroll 2")
        for (int step = 0; step < steps; ++step)
            visit(cache[INPUTS * step], cache[INPUTS * step + Gradient], pack_bytes(step));
        Pack<T, 1> x = edge_x, grad_out = edge_grad;
        FUSED_ROLLED
        for (int nth = lane; nth < edges; nth += chunk_threads) {
            if (nth != lane) load_edge(nth, x, grad_out);
            visit(x, grad_out, edge_bytes(nth));
        }
    }

    // Each pack is summed on its own first, which keeps the rounding error small.
    template <class F> FUSED_INLINE Sums sum(F add) const {
        Sums sums = {};
        for_each([&](const auto& x, const auto& grad_out, u32) {
            Sums of_pack = {};
            FUSED_UNROLL
            for (int i = 0; i < x.BYTES / sizeof(T); ++i) add(of_pack, x[i], grad_out[i]);
            sums += of_pack;
        });
        if (Gradient) sums.scale_gradient(affine.weight);
        return sums;
    }

    FUSED_INLINE RowSums<Gradient> fold(f32 first) {
        const f32 own_count = steps * N + ((edges - lane + chunk_threads - 1) >> blocking.chunk_threads_log2);
        Shift shift = Shift::none();
        FUSED_ROLLED
        for (int attempt = 1;; ++attempt) {
            Sums sums;
            if (Gradient && !is_activated(options))
                sums = sum([&](Sums& to, f32 x, f32 g) { to.add(shift(x)), to.add_gradient(g, shift(x)); });
            else sums = sum([&](Sums& to, f32 x, f32) { to.add(shift(x)); });

            f32 all[Sums::COUNT + 1];
            memcpy(all, sums.at, sizeof(sums));
            all[Sums::COUNT] = own_count;
            group(all);
            memcpy(sums.at, all, sizeof(sums));
            const f32 count = all[Sums::COUNT], share = reciprocal(count);
            if (!__any_sync(~0u, attempt < Shift::ATTEMPTS && shift.refit(all[0] * share, all[1] * share)))
                return row_sums(sums, count, shift, first);
        }
    }

    FUSED_INLINE Sums fold_activation(const Statistics<f32>& statistics) {
        Sums sums;
        with_activation(options, [&](auto activation) {
            sums = sum([&](Sums& to, f32 x, f32 g) {
                const f32 normalized = statistics.normalize(x);
                to.add_gradient(activation.gradient(g, affine(normalized)), normalized);
            });
        });
        group(sums.at);
        return sums;
    }

    FUSED_INLINE void store(const RowResult& result) const {
        Affine<f32> sums = {};
        InputGradient<f32> gradient = result.gradient;
        gradient.inverse *= affine.weight;
        with_activation(options, [&](auto activation) {
            for_each([&](const auto& x, const auto& grad_out, u32 bytes) {
                f32 out[x.BYTES / sizeof(T)];
                FUSED_UNROLL
                for (int i = 0; i < x.BYTES / sizeof(T); ++i) {
                    const f32 normalized = result.statistics.normalize(x[i]);
                    if constexpr (Gradient) {
                        const f32 g = activation.gradient(grad_out[i], affine(normalized));
                        sums.accumulate(g, normalized);
                        out[i] = gradient(g, normalized);
                    } else {
                        out[i] = activation(affine(normalized));
                    }
                }
                store_pack<false>(out_start + bytes, x.of([&](int i) { return out[i]; }));
            });
        });
        if (Gradient && params.has(PARAMETER)) save_sums(sums);
    }

    // For each chunk if every plane has its own parameters, and otherwise for each warp.
    FUSED_INLINE void save_sums(Affine<f32> own) const {
        const bool by_plane = blocking.loop_strides[PARAMETER] != 0;
        const int lanes = by_plane ? chunk_threads : min(group.threads, 32);
        f32 sums[2] = {own.weight, own.bias};
        sum_over_lanes(sums, lanes);
        const u32 in_row = by_plane ? in_plane : (block.split * group.threads + group.rank) / lanes;
        const u32 of_row = by_plane ? blocking.plane_chunks : blocking.splits * group.threads / lanes;
        if ((by_plane ? has_chunk : has_row) && group.rank % lanes == 0)
            save_parameter_sums(params, u64(row / blocking.sets) * of_row + in_row, offset(PARAMETER),
                                {sums[0], sums[1]});
    }

    FUSED_INLINE void run() {
        const Phases& phases = geometry.phases;
        if (phases.cluster) cluster.init();
        locate();
        wait_for_inputs();
        if (block.split >= blocking.splits) return;
        start_loading(0, x_start);
        commit_copies();
        if (Gradient && reads_grad_out(params)) start_loading(1, grad_start);
        commit_copies();
        Pack<T, 1> first_element;
        load_pack(first_element, u64(data<T>(params[X]) + coord.offset(geometry, X)));
        if (lane < edges) load_edge(lane, edge_x, edge_grad);
        affine = Affine<f32>::at(params, offset(WEIGHT), offset(BIAS));
        const f32 first = first_element[0];
        RowSums<Gradient> sums = {};
        RowResult result;
        if (phases.gather) sums = gathered_sums<Gradient>(params, has_row ? row : 0);
        if (phases.gather) result = RowResult::of(sums, first, options);
        if (params.has(MEAN)) result = RowResult::fixed(params, offset(MEAN), offset(VARIANCE));
        wait_for_first_fold(params);

        FUSED_ROLLED
        for (bool is_second = phases.gather; phases.fold; is_second = true) {
            if (Gradient && is_second) sums = row_sums(fold_activation(result.statistics), sums, block.split > 0);
            else sums = fold(first);
            if (phases.save) {
                if (has_row && group.rank == 0) saved_sums<Gradient>(params, block.split, row) = sums;
                return;
            }
            if (phases.cluster) cluster(sums.at);
            result = RowResult::of(sums, first, options);
            if (!Gradient || is_second || !is_activated(options)) break;
            wait_for_copies();
        }
        store(result);
    }
};

template <class T, class Map, OptionSet> using NormPlanes = Planes<T, Map, false>;
template <class T, class Map, OptionSet> using NormPlanesGradient = Planes<T, Map, true>;

}  // namespace fused::norm
