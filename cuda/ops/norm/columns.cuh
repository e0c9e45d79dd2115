// A norm, or all its gradients, over the columns of a stack of matrices.
//
// A block takes some adjacent columns, and a thread loops down a pack of them. The statistics are those of one column,
// or of a group of adjacent ones. The parameters go with the columns or the groups, or for a layer norm with the loop's
// index.
#pragma once

#include "../../core/async_cache.cuh"
#include "cluster_results.cuh"

namespace fused::norm {

template <class T, class Map, OptionSet With, bool Gradient> struct Columns {
    using Args = Params<f32>;
    using Sums = SumsOf<f32, Gradient>;
    static constexpr int BLOCKS = 2, N = Map::N > 1 ? COLUMN_PACK : 1, INPUTS = 1 + Gradient;
    // Its option is parameters that go with the loop's index.
    static constexpr bool BY_INDEX = With == WITH_ALL;

    // What the first threads, which have a group of columns each, tell the others.
    struct Shared {
        Shift shifts[COLUMN_GROUPS];
        RowResult results[COLUMN_GROUPS];
    };

    const Args& params;
    const Geometry& geometry = params.geometry;
    const Options<f32>& options = params.options;
    const Blocking<f32>& blocking = options.blocking;
    const BlockIndex block{params};
    // The threads across the columns and down them. Any that are left over stay idle.
    const int across = geometry.threads_per_row, down = geometry.rows_per_block;
    const int depth = __umulhi(threadIdx.x << 8, geometry.threads_reciprocal),
              own_col = (threadIdx.x - depth * across) * N;
    // The block's part of the loop.
    const int block_len = down * blocking.steps;
    const i64 first_index = i64(block.split) * block_len;
    const int len = min(blocking.len - first_index, i64(block_len));
    // Dynamic shared memory has each thread's sums, any parameters and their sums, any messages, and the cache.
    f32* const by_thread = reinterpret_cast<f32*>(shared_memory);
    Affine<f32>* const by_index = reinterpret_cast<Affine<f32>*>(by_thread + blockDim.x * N * Sums::COUNT);
    const AsyncCache<T, N> cache = cache_of(threadIdx.x);
    ClusterResults<Gradient> cluster{shared_memory + geometry.shared_offset};

    // The matrix, the block's columns in it, and this thread's iterations and groups.
    u32 matrix;
    i64 first_col;
    int cols, steps, groups[N];
    bool has_group;
    Pack<T, 1> first_element = {};
    Affine<f32> affines[N];

    FUSED_INLINE explicit Columns(const Args& params) : params(params) {}

    FUSED_INLINE AsyncCache<T, N> cache_of(u32 thread) const {
        return AsyncCache<T, N>::at(shared_memory + geometry.shared_offset, INPUTS * blocking.steps, thread);
    }

    FUSED_INLINE Shared& shared() const {
        __shared__ Shared memory;
        return memory;
    }

    FUSED_INLINE i64 offset(int slot, i64 index, int col) const {
        return Coord(geometry, matrix).offset(geometry, slot) + index * blocking.loop_strides[slot] +
               (first_col + col) * blocking.col_strides[slot];
    }

    FUSED_INLINE i64 first_group() const { return u64(first_col) / blocking.group_cols; }

    // In a slot that has a value for each group.
    FUSED_INLINE i64 group_offset(int slot, int group) const {
        return Coord(geometry, matrix).offset(geometry, slot) + (first_group() + group) * blocking.col_strides[slot];
    }

    // Of the thread's first pack, and from one to the next.
    FUSED_INLINE u64 address(int slot) const {
        return params[slot].address + offset(slot, first_index + depth, own_col) * sizeof(T);
    }
    FUSED_INLINE i64 stride(int slot) const { return down * blocking.loop_strides[slot] * sizeof(T); }

    FUSED_INLINE void start_loading(int input, int slot) const {
        u64 from = address(slot);
        if (N > 1 && sizeof(T) == 2 && blocking.paired) {
            // Only copies of 16 bytes bypass L1, which is too small for all that is in flight. So two threads take
            // turns to copy for both.
            const int odd = threadIdx.x % 2;
            from += odd * (stride(slot) - N * sizeof(T));
            _Pragma("unroll 4")
            for (int step = odd; step < steps; step += 2, from = add_bytes(from, 2 * stride(slot)))
                copy_async<16>(cache.from(INPUTS * step + input).first - odd, from);
            return;
        }
        _Pragma("unroll 8")
        for (int step = 0; step < steps; ++step, from = add_bytes(from, stride(slot)))
            cache.copy(INPUTS * step + input, from);
    }

    // Calls `visit(i, x, upstream gradient, parameters)` for each element of one iteration.
    template <class F> FUSED_INLINE void for_each_in(int step, F visit) const {
        const Pack<T, N> x = cache[INPUTS * step], grad_out = cache[INPUTS * step + Gradient];
        const Affine<f32> of_index = BY_INDEX ? by_index[step * down + depth] : Affine<f32>{};
        FUSED_UNROLL
        for (int i = 0; i < N; ++i) visit(i, x[i], grad_out[i], BY_INDEX ? of_index : affines[i]);
    }

    // Adds up what the threads give for their columns. Each of the first threads gets the sums of `width` columns.
    template <int Count, class F> FUSED_INLINE void column_sums(f32 (&sums)[Count], int width, F own) const {
        const int plane = blockDim.x * N;
        FUSED_UNROLL
        for (int at = 0; at < Count * N; ++at)
            by_thread[at / N * plane + threadIdx.x * N + at % N] = own(at / N, at % N);
        const auto add_up = [&](int first, int count, int stride) {
            FUSED_UNROLL
            for (f32& sum : sums) sum = 0;
            _Pragma("unroll 2")
            for (int nth = 0; nth < count; ++nth) {
                FUSED_UNROLL
                for (int n = 0; n < Count; ++n) sums[n] += by_thread[n * plane + first + nth * stride];
            }
        };
        __syncthreads();
        if (threadIdx.x < cols) add_up(threadIdx.x, down, across * N);
        if (width == 1) return;
        FUSED_UNROLL
        for (int n = 0; n < Count && threadIdx.x < cols; ++n) by_thread[n * plane + threadIdx.x] = sums[n];
        __syncthreads();
        if (has_group) add_up(threadIdx.x * width, width, 1);
    }

    // The sums of the thread's group, if it has one. `add(sums, i, x, g, parameters)` adds one element,
    // with its weight if that goes with the index.
    template <class F> FUSED_INLINE Sums sum(F add) const {
        Sums own[N] = {}, sums = {};
        _Pragma("unroll 4")
        for (int step = 0; step < steps; ++step)
            for_each_in(step, [&](int i, f32 x, f32 g, Affine<f32> affine) { add(own[i], i, x, g, affine); });
        FUSED_UNROLL
        for (int i = 0; Gradient && !BY_INDEX && i < N; ++i) own[i].scale_gradient(affines[i].weight);
        column_sums(sums.at, blocking.group_cols, [&](int n, int i) { return own[i].at[n]; });
        return sums;
    }

    FUSED_INLINE RowSums<Gradient> fold(f32 first) const {
        const f32 count = len * blocking.group_cols, share = reciprocal(count);
        Shift shift = Shift::none(), shifts[N];
        FUSED_ROLLED
        for (int attempt = 1;; ++attempt) {
            FUSED_UNROLL
            for (int i = 0; i < N; ++i) shifts[i] = attempt == 1 ? Shift::none() : shared().shifts[groups[i]];
            Sums sums;
            if (Gradient && !is_activated(options)) {
                sums = sum([&](Sums& to, int i, f32 x, f32 g, Affine<f32> affine) {
                    to.add(shifts[i](x));
                    to.add_gradient(BY_INDEX ? g * affine.weight : g, shifts[i](x));
                });
            } else {
                sums = sum([&](Sums& to, int i, f32 x, f32, Affine<f32>) { to.add(shifts[i](x)); });
            }
            const bool again =
                has_group && attempt < Shift::ATTEMPTS && shift.refit(sums.at[0] * share, sums.at[1] * share);
            if (has_group) shared().shifts[threadIdx.x] = shift;
            if (!__syncthreads_or(again)) return row_sums(sums, count, shift, first);
        }
    }

    FUSED_INLINE Sums fold_activation() const {
        Statistics<f32> statistics[N];
        FUSED_UNROLL
        for (int i = 0; i < N; ++i) statistics[i] = shared().results[groups[i]].statistics;
        Sums sums;
        with_activation(options, [&](auto activation) {
            if constexpr (!std::is_same_v<decltype(activation), Identity>) {
                sums = sum([&](Sums& to, int i, f32 x, f32 g, Affine<f32> affine) {
                    const f32 normalized = statistics[i].normalize(x);
                    to.add_gradient(activation.gradient(BY_INDEX ? g * affine.weight : g, affine(normalized)),
                                    normalized);
                });
            }
        });
        return sums;
    }

    // Each thread has left its sums for an index's parameters in the cache, over the values that it has used. This adds
    // them up across the block. Lanes start at different threads, which avoids bank conflicts.
    FUSED_INLINE void add_index_sums() const {
        const u32 busy = u32(cols) / N, start = threadIdx.x % busy;
        __syncthreads();
        FUSED_ROLLED
        for (u32 index = threadIdx.x; index < len; index += blockDim.x) {
            const u32 step = index / down, first = (index - step * down) * across;
            Affine<f32> sum = {};
            _Pragma("unroll 4")
            for (u32 nth = start; nth < start + busy; ++nth) {
                const auto other = cache_of(first + min(nth, nth - busy)).from(INPUTS * step);
                sum.weight += other.word(0), sum.bias += other.word(1);
            }
            by_index[block_len + index].weight += sum.weight, by_index[block_len + index].bias += sum.bias;
        }
    }

    FUSED_INLINE void store() const {
        RowResult results[N];
        FUSED_UNROLL
        for (int i = 0; i < N; ++i) {
            results[i] = shared().results[groups[i]];
            if (!BY_INDEX) results[i].gradient.inverse *= affines[i].weight;
        }
        Affine<f32> sums[N] = {};
        with_activation(options, [&](auto activation) {
            u64 to = address(OUT);
            _Pragma("unroll 2")
            for (int step = 0; step < steps; ++step, to = add_bytes(to, stride(OUT))) {
                if (BY_INDEX) sums[0] = {};
                f32 out[N];
                for_each_in(step, [&](int i, f32 x, f32 grad_out, Affine<f32> affine) {
                    const f32 normalized = results[i].statistics.normalize(x);
                    if constexpr (Gradient) {
                        const f32 g = activation.gradient(grad_out, affine(normalized));
                        sums[BY_INDEX ? 0 : i].accumulate(g, normalized);
                        out[i] = results[i].gradient(BY_INDEX ? g * affine.weight : g, normalized);
                    } else {
                        out[i] = activation(affine(normalized));
                    }
                });
                store_pack<false>(to, Pack<T, N>::of([&](int i) { return out[i]; }));
                if (Gradient && BY_INDEX) {
                    cache.set_word(INPUTS * step, sums[0].weight);
                    cache.set_word(INPUTS * step + 1, sums[0].bias);
                }
            }
        });
        if (Gradient && BY_INDEX && params.has(PARAMETER)) add_index_sums();
        if (Gradient && !BY_INDEX && params.has(PARAMETER)) {
            f32 totals[2];
            column_sums(totals, blocking.by_group ? blocking.group_cols : 1,
                        [&](int n, int i) { return n == 0 ? sums[i].weight : sums[i].bias; });
            const u64 nth = u64(matrix) * blocking.splits + block.split;
            const i64 parameter = (blocking.by_group ? first_group() : first_col) + threadIdx.x;
            if (blocking.by_group ? has_group : threadIdx.x < cols)
                save_parameter_sums(params, nth, parameter, {totals[0], totals[1]});
        }
    }

    FUSED_INLINE void start(u32 nth) {
        const int block_cols = across * N;
        matrix = nth / blocking.matrix_blocks;
        first_col = i64(nth - matrix * blocking.matrix_blocks) * block_cols;
        cols = min(geometry.cols - first_col, i64(block_cols));
        const bool is_busy = depth < down && own_col < cols;
        steps = is_busy ? u32(len - depth + down - 1) / down : 0;
        start_loading(0, X);
        commit_copies();
        if (Gradient && reads_grad_out(params)) start_loading(1, GRAD_OUT);
        commit_copies();

        has_group = threadIdx.x * blocking.group_cols < cols;
        if (has_group)
            load_pack(first_element, u64(data<T>(params[X]) + offset(X, 0, threadIdx.x * blocking.group_cols)));
        const int col = is_busy ? own_col : 0;
        FUSED_UNROLL
        for (int i = 0; i < N; ++i) groups[i] = BY_INDEX ? col + i : (col + i) * blocking.group_reciprocal >> 24;
        if constexpr (!BY_INDEX) {
            const i64 first = blocking.by_group ? first_group() : first_col + col;
            Affine<f32>::read(params, affines, [&](int slot, int i) {
                return (first + (blocking.by_group ? groups[i] : i)) * blocking.col_strides[slot];
            });
        }
    }

    FUSED_INLINE void take_columns() {
        const Phases& phases = geometry.phases;
        const int group = threadIdx.x;
        const auto row = [&] { return u64(matrix * geometry.cols + first_col) / blocking.group_cols + group; };
        const f32 first = first_element[0];
        RowSums<Gradient> sums = {};
        if (has_group) {
            if (phases.gather) sums = gathered_sums<Gradient>(params, row());
            if (phases.gather) shared().results[group] = RowResult::of(sums, first, options);
            if (params.has(MEAN))
                shared().results[group] =
                    RowResult::fixed(params, group_offset(MEAN, group), group_offset(VARIANCE, group));
        }
        wait_for_first_fold(params);
        __syncthreads();

        FUSED_ROLLED
        for (bool is_second = phases.gather; phases.fold; is_second = true) {
            if (Gradient && is_second) sums = row_sums(fold_activation(), sums, phases.gather && block.split > 0);
            else sums = fold(first);
            if (phases.save) {
                if (has_group) saved_sums<Gradient>(params, block.split, row()) = sums;
                return;
            }
            if (phases.cluster) cluster(shared().results, u32(cols) / blocking.group_cols, sums, first, options);
            else if (has_group) shared().results[group] = RowResult::of(sums, first, options);
            wait_for_copies();
            __syncthreads();
            if (!Gradient || is_second || !is_activated(options)) break;
        }
        store();
    }

    FUSED_INLINE void run() {
        const bool sums_by_index = Gradient && BY_INDEX && params.has(PARAMETER) && !geometry.phases.save;
        if (geometry.phases.cluster) cluster.init();
        wait_for_inputs();
        if (block.split >= blocking.splits) return;
        FUSED_ROLLED
        for (u32 nth = block.x; nth < u32(geometry.rows) * blocking.matrix_blocks; nth += gridDim.x) {
            start(nth);
            for (int index = threadIdx.x; BY_INDEX && nth == block.x && index < len; index += blockDim.x) {
                const i64 at = first_index + index;
                by_index[index] =
                    Affine<f32>::at(params, at * blocking.loop_strides[WEIGHT], at * blocking.loop_strides[BIAS]);
                if (sums_by_index) by_index[block_len + index] = {};
            }
            take_columns();
            if (!(Gradient && BY_INDEX)) break;
            // The next columns overwrite the results.
            __syncthreads();
        }
        for (int index = threadIdx.x; sums_by_index && index < len; index += blockDim.x)
            save_parameter_sums(params, block.x, first_index + index, by_index[block_len + index]);
    }
};

template <class T, class Map, OptionSet With> using NormColumns = Columns<T, Map, With, false>;
template <class T, class Map, OptionSet With> using NormColumnsGradient = Columns<T, Map, With, true>;

}  // namespace fused::norm
