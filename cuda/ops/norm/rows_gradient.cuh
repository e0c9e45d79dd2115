// All the gradients of a norm over contiguous rows.
//
// A group of threads takes many rows in turn, and each thread always has the same columns. So it keeps the sums for
// their parameters' gradients in registers. The next rows are on their way to shared memory meanwhile.
//
// A row that no cluster holds takes two launches. The first saves the sums of each block's split of it.
#pragma once

#include "../../core/async_cache.cuh"
#include "../../core/group_sum.cuh"
#include "sums.cuh"

namespace fused::norm {

template <class T, class Map, OptionSet With> struct NormRowsGradient {
    using Args = Params<f32>;
    static constexpr int BLOCKS = 1, N = Map::N, U = Map::U;
    // Its options are an activation, and an upstream gradient of another dtype.
    static constexpr bool ALL_OPTIONS = With == WITH_ALL, TWO_PASSES = With == WITH_TWO_PASSES;
    using Grad = std::conditional_t<ALL_OPTIONS, f32, T>;
    using Sums = SumsOf<f32, true>;

    // One row of the pipeline.
    struct Stage {
        AsyncCache<T, N> x;
        AsyncCache<Grad, N> grad_out;
    };

    const Args& params;
    const Geometry& geometry = params.geometry;
    const Options<f32>& options = params.options;
    const Blocking<f32>& blocking = options.blocking;
    GroupSum<true> group{geometry};
    ClusterSum<f32, Sums::COUNT> cluster;
    // The rows along the looped dim are a line. Its blocks take turns along it, which keeps their accesses close.
    const u32 part = blockIdx.x / u32(geometry.rows), line = blockIdx.x - part * u32(geometry.rows);
    const u32 row_stride = blocking.splits * geometry.rows_per_block;
    const u32 first_row = part * geometry.rows_per_block + group.index;
    // The column that `map` is relative to. It may lie before the row, to align the packs.
    int origin;
    Map map;
    // The weights are in shared memory, since the sums need the registers.
    Fragment<f32, Map> biases;
    Affine<f32> parameter_sums[U][N] = {};

    FUSED_INLINE explicit NormRowsGradient(const Args& params) : params(params) {}

    FUSED_INLINE i64 line_offset(int slot) const {
        return geometry.rows > 1 ? Coord(geometry, line).offset(geometry, slot) : 0;
    }

    // Of the thread's first row, and from one of its rows to the next.
    FUSED_INLINE i64 offset(int slot) const { return line_offset(slot) + first_row * blocking.loop_strides[slot]; }
    FUSED_INLINE i64 stride(int slot) const { return row_stride * blocking.loop_strides[slot]; }

    FUSED_INLINE Range range() const {
        return {max(-origin, 0), max(int(min(geometry.cols - origin, geometry.split_cols)), 0)};
    }

    FUSED_INLINE AsyncCache<f32, 4> shared_weights() const { return AsyncCache<f32, 4>::at(shared_memory, U * N / 4); }

    FUSED_INLINE Stage stage(int nth) const {
        uint4* const xs = shared_memory + blockDim.x * U * N / 4;
        uint4* const grads = xs + blockDim.x * U * blocking.stages;
        return {AsyncCache<T, N>::at(xs, U * blocking.stages).from(U * nth),
                AsyncCache<Grad, N>::at(grads, U * blocking.stages).from(U * nth)};
    }

    FUSED_INLINE Fragment<f32, Map> load_parameter(int slot) const {
        if (!params.has(slot)) return {};
        return load_as_acc<T, true>(params[slot], line_offset(slot) + origin, map);
    }

    FUSED_INLINE void load_parameters() {
        const auto weights = load_parameter(WEIGHT);
        if (ALL_OPTIONS) biases = load_parameter(BIAS);
        const f32 term = weight_term(params);
        FUSED_UNROLL
        for (int at = 0; at < U * N; at += 4)
            shared_weights().set(at / 4, Pack<f32, 4>::of([&](int i) { return weights(at / N, at % N + i) + term; }));
    }

    FUSED_INLINE Pack<f32, N> weights_of(int u) const {
        Pack<f32, 4> fours[N / 4];
        FUSED_UNROLL
        for (int nth = 0; nth < N / 4; ++nth) fours[nth] = shared_weights()[u * N / 4 + nth];
        return Pack<f32, N>::template bit_cast<Pack<f32, N>>(fours);
    }

    // The thread's rows that have them. Only its first and its last can lack them, at a tensor's ends.
    FUSED_INLINE Range rows_with_vector_loads(int slot, i64 start, int rows) const {
        const auto at = [&](int nth) {
            return row_view<T>(params[slot], start + nth * stride(slot)).has_vector_loads(map);
        };
        const Range range = {!at(0), rows - !at(rows - 1)};
        const bool between = range.end - range.begin <= 1 || stride(slot) % N == 0;
        return between && at(range.begin) && at(range.end - 1) ? range : Range{};
    }

    FUSED_INLINE void start_loading(const Stage& to, i64 x_start, i64 grad_start, bool vectors) const {
        to.x.copy(row_view<T>(params[X], x_start), map, vectors);
        if constexpr (ALL_OPTIONS) to.grad_out.set_all(load_as_acc<T, true>(params[GRAD_OUT], grad_start, map));
        else to.grad_out.copy(row_view<T>(params[GRAD_OUT], grad_start), map, vectors);
    }

    // Replaces the upstream gradient by that of the activation's input.
    FUSED_INLINE void apply_slope(const Stage& row, const RowScale& scale) const {
        map.for_each_pack([&](int u) {
            const Pack<T, N> x = row.x[u];
            const Pack<Grad, N> grad_out = row.grad_out[u];
            const auto weight = weights_of(u);
            f32 g[N];
            FUSED_UNROLL
            for (int i = 0; i < N; ++i) g[i] = grad_out[i];
            through_activation(options, g, [&](int i) { return fma(scale.normalize(x[i]), weight[i], biases(u, i)); });
            row.grad_out.set(u, Pack<Grad, N>::of([&](int i) { return g[i]; }));
        });
    }

    // The sums over the block or its cluster, times `share`.
    FUSED_INLINE Sums fold(const Stage& row, Shift shift, f32 share) {
        Sums sums = {};
        map.for_each_pack([&](int u) {
            const auto x = row.x[u];
            const auto grad_out = row.grad_out[u];
            const auto weight = weights_of(u);
            f32 d[N], g[N];
            FUSED_UNROLL
            for (int i = 0; i < N; ++i) d[i] = shift(x[i]), g[i] = grad_out[i] * weight[i];
            if (map.is_clipped(u)) {
                FUSED_UNROLL
                for (int i = 0; i < N; ++i) d[i] = map.is_valid(u, i) ? d[i] : 0, g[i] = map.is_valid(u, i) ? g[i] : 0;
            }
            FUSED_UNROLL
            for (int i = 0; i < N; ++i) sums.add(d[i]), sums.add_gradient(g[i], d[i]);
        });
        group(sums.at);
        if (!TWO_PASSES && geometry.phases.cluster) cluster(sums.at);
        FUSED_UNROLL
        for (f32& sum : sums.at) sum *= share;
        return sums;
    }

    // Threads that have run out of rows still take part in the shuffles of their warp.
    FUSED_INLINE void take_row(const Stage& row, i64 out_start, bool exists) {
        Sums means;
        const auto means_around = [&](Shift shift) { return means = fold(row, shift, blocking.share); };
        const RowScale scale = RowScale::fit(options, exists, means_around);
        if constexpr (ALL_OPTIONS) {
            if (is_activated(options)) apply_slope(row, scale), means_around(scale.shift);
        }
        if (!exists) return;
        const f32 mean_dot = fma(-scale.mean, means.at[2], means.at[3]) * scale.inverse;
        const Statistics<f32> statistics = {0, 4 * scale.shift.scale * scale.inverse, 0};
        store(row, out_start, scale, InputGradient<f32>::of(statistics, means.at[2], mean_dot, options.rms));
    }

    // One of the two passes over the `nth` row of the line. The block is one group.
    FUSED_INLINE void take_split(const Stage& row, i64 out_start, i64 nth) {
        const f32 first = data<T>(params[X])[line_offset(X) + nth * blocking.loop_strides[X]];
        const u64 index = line * blocking.len + nth;
        if (geometry.phases.gather) {
            const RowResult result = RowResult::of(gathered_sums<true>(params, index), first, options);
            return store(row, out_start, result.statistics, result.gradient);
        }
        const f32 count = range().end - range().begin;
        Sums sums;
        const RowScale scale = RowScale::fit(options, true, [&](Shift shift) {
            sums = fold(row, shift, 1);
            return Sums{sums.at[0] / max(count, 1.f), sums.at[1] / max(count, 1.f)};
        });
        if (threadIdx.x == 0) saved_sums<true>(params, blockIdx.y, index) = row_sums(sums, count, scale.shift, first);
    }

    template <class Scale>
    FUSED_INLINE void store(const Stage& row, i64 out_start, const Scale& scale, const InputGradient<f32>& gradient) {
        row_view<T>(params[OUT], out_start).store_packs(map, [&](int u) {
            const auto x = row.x[u];
            const auto grad_out = row.grad_out[u];
            const auto weight = weights_of(u);
            return Pack<T, N>::of([&](int i) {
                const f32 normalized = scale.normalize(x[i]);
                parameter_sums[u][i].accumulate(grad_out[i], normalized);
                return gradient(grad_out[i] * weight[i], normalized);
            });
        });
    }

    // Adds up the sums of the block's groups, in the shared memory that the pipeline had.
    FUSED_INLINE void save_parameter_sums() const {
        f32* const by_group = reinterpret_cast<f32*>(shared_memory);
        const int begin = range().begin, cols = range().end - begin;
        const u64 nth = u64(line / blocking.sets) * blocking.splits + part;
        FUSED_UNROLL
        for (int of_bias = 0; of_bias < 2; ++of_bias) {
            if (of_bias && !params.has(GRAD_BIAS)) break;
            __syncthreads();
            map.for_each([&](int u, int i) {
                const Affine<f32> own = parameter_sums[u][i];
                if (map.is_valid(u, i))
                    by_group[group.index * cols + map.col(u, i) - begin] = of_bias ? own.bias : own.weight;
            });
            __syncthreads();
            f32* const to = data<f32>(params.partials_out) + line_offset(PARAMETER) + origin + begin +
                            ((nth << params.has(GRAD_BIAS)) + of_bias) * blocking.parameters;
            FUSED_ROLLED
            for (int col = threadIdx.x; col < cols; col += blockDim.x) {
                f32 sum = 0;
                for (u32 index = 0; index < geometry.rows_per_block; ++index) sum += by_group[index * cols + col];
                to[col] = sum;
            }
        }
    }

    FUSED_INLINE void run() {
        if (geometry.phases.cluster) cluster.init();
        i64 out_start = offset(OUT);
        origin = blockIdx.y * int(geometry.split_cols) - int(out_start & (N - 1));
        map = Map::at(0, {group.rank, group.threads, geometry.threads_reciprocal}, range());
        out_start += origin;
        i64 x_start = offset(X) + origin, grad_start = offset(GRAD_OUT) + origin;
        const int steps = blocking.steps, stages = blocking.stages;
        const int rows = steps - (first_row + i64(steps - 1) * row_stride >= blocking.len);
        const Range of_x = rows_with_vector_loads(X, x_start, rows),
                    of_grad = ALL_OPTIONS ? of_x : rows_with_vector_loads(GRAD_OUT, grad_start, rows),
                    vectors = {max(of_x.begin, of_grad.begin), min(of_x.end, of_grad.end)};

        wait_for_inputs();
        int filling = 0;
        FUSED_ROLLED
        for (int step = 1 - stages; step < steps; ++step) {
            if (const int next = step + stages - 1; next < rows)
                start_loading(stage(filling), x_start, grad_start, next >= vectors.begin && next < vectors.end);
            commit_copies();
            x_start += stride(X), grad_start += stride(GRAD_OUT);
            filling = filling + 1 < stages ? filling + 1 : 0;
            if (step == 0) load_parameters();
            if (step < 0) continue;
            if (stages > 2) wait_for_copies<2>();
            else if (stages > 1) wait_for_copies<1>();
            else wait_for_copies();
            if constexpr (!TWO_PASSES) take_row(stage(filling), out_start, step < rows);
            else if (step < rows) take_split(stage(filling), out_start, first_row + i64(step) * row_stride);
            out_start += stride(OUT);
        }
        if (params.has(PARAMETER) && !geometry.phases.save) save_parameter_sums();
    }
};

}  // namespace fused::norm
