// A norm, or all its gradients, over the columns of a stack of matrices.
//
// The statistics are those of one column, or of a group of adjacent ones. The parameters go with the columns or the
// groups, or for a layer norm with the loop's index. A block's first threads each stand for one column, one group and
// one parameter: they add up its sums, and tell the other threads its results.
#pragma once

#include "../../core/group_sum.cuh"
#include "cluster_results.cuh"
#include "index_parameters.cuh"

namespace fused::norm {

template <class T, class Map, OptionSet With, bool Gradient> struct Columns {
    using Args = Params<f32>;
    static constexpr int BLOCKS = 2, N = Map::N > 1 ? COLUMN_PACK : 1, INPUTS = 1 + Gradient;
    // With no option it is one launch, whose blocks or clusters hold their rows.
    static constexpr bool HELD = With == WITH_NONE, TWO_PASSES = With == WITH_TWO_PASSES, BY_INDEX = With & WITH_INDEX;
    using Tile = ColumnTile<T, N, INPUTS, With == WITH_ALL && (N > 1)>;
    using Sums = SumsOf<f32, Gradient>;
    // Those of x alone, or of the upstream gradient alone.
    using TwoSums = SumsOf<f32, false>;

    const Args& params;
    const Geometry& geometry = params.geometry;
    const Options<f32>& options = params.options;
    const Blocking<f32>& blocking = options.blocking;
    const BlockIndex block{params};
    Tile tile{params};
    // In shared memory: each parameter, and each group's result, its shift, and its sums for a later launch.
    Affine<f32>* const affines = reinterpret_cast<Affine<f32>*>(shared_memory);
    RowResult* const group_results = reinterpret_cast<RowResult*>(shared_memory + blocking.results_offset);
    Shift* const group_shifts = reinterpret_cast<Shift*>(group_results + blocking.block_groups);
    RowSums<Gradient>* const group_totals = reinterpret_cast<RowSums<Gradient>*>(group_shifts + blocking.block_groups);
    ClusterResults<Gradient> cluster{options};

    // Of the group and the parameter that this thread stands for.
    bool has_group, has_parameter;
    Pack<T, 1> first_element = {};
    Affine<f32> affine = {};
    TwoSums parameter_sums = {};

    FUSED_INLINE explicit Columns(const Args& params) : params(params) {}

    FUSED_INLINE IndexParameters<Tile> by_index() const { return {tile}; }

    FUSED_INLINE bool saves() const { return !HELD && geometry.phases.save; }

    FUSED_INLINE u32 group_of(u32 col) const { return BY_INDEX ? col : col * blocking.group_reciprocal >> 24; }
    FUSED_INLINE u32 group_at(int i) const { return group_of(tile.col_of(i)); }
    FUSED_INLINE u64 own_group() const { return u64(tile.strip) * blocking.block_groups + threadIdx.x; }
    FUSED_INLINE u64 own_parameter() const { return blocking.by_group ? own_group() : tile.first_col() + threadIdx.x; }
    FUSED_INLINE u64 own_row() const { return tile.matrix * blocking.matrix_groups + own_group(); }

    FUSED_INLINE void read_affines(Affine<f32> (&to)[N]) const {
        FUSED_UNROLL
        for (int i = 0; !BY_INDEX && i < N; ++i) to[i] = affines[blocking.by_group ? group_at(i) : tile.col_of(i)];
    }

    // Adds up what the threads have for their columns, for each group. `of_parameter` may change a parameter's sums.
    template <class S, class F> FUSED_INLINE S block_sum(const S (&own)[N], F of_parameter) const {
        using Partial = PartialSums<f32, S::COUNT>;
        Partial* const partials = reinterpret_cast<Partial*>(shared_memory + blocking.sums_offset);
        S sums = {};
        const auto add_up = [&](u32 first, u32 count, u32 stride) {
            sums = {};
            _Pragma("unroll 4")
            for (u32 nth = 0; nth < count; ++nth) {
                const Partial partial = partials[first + nth * stride];
                FUSED_UNROLL
                for (int n = 0; n < S::COUNT; ++n) sums.at[n] += partial.at[n];
            }
        };
        FUSED_UNROLL
        for (int i = 0; i < N; ++i) {
            if (tile.depth < tile.down && tile.has_col(i))
                partials[int(tile.depth * blocking.block_cols) + tile.col + i] = Partial::of(own[i].at);
        }
        __syncthreads();
        if (threadIdx.x < tile.cols) add_up(threadIdx.x, tile.down, blocking.block_cols);
        if (BY_INDEX) return sums;
        if (!blocking.by_group) of_parameter(sums);
        if (blocking.group_cols > 1) {
            if (threadIdx.x < tile.cols) partials[threadIdx.x] = Partial::of(sums.at);
            __syncthreads();
            if (has_group) add_up(threadIdx.x * blocking.group_cols, blocking.group_cols, 1);
        }
        if (blocking.by_group) of_parameter(sums);
        return sums;
    }

    // The sums of the thread's group. `add(sums, i, x, g, the index's parameters)` adds one element.
    template <class S, bool OfGradient, class F> FUSED_INLINE S sum(F add) {
        S own[N] = {};
        constexpr int UNROLL = INPUTS * sizeof(Pack<T, N>) <= 16 ? 4 : 2;
        tile.template for_each<UNROLL>([&](int step, const auto& x, const auto& grad_out) {
            const Affine<f32> of_index = BY_INDEX && OfGradient ? by_index()[step] : Affine<f32>{};
            FUSED_UNROLL
            for (int i = 0; i < N; ++i) add(own[i], i, x[i], grad_out[i], of_index);
        });
        return block_sum(own, [&](S& sums) {
            if (OfGradient && HELD) parameter_sums = {sums.at[S::COUNT - 2], sums.at[S::COUNT - 1]};
            if (OfGradient) sums.scale_gradient(affine.weight);
        });
    }

    FUSED_INLINE RowSums<Gradient> fold(f32 first) {
        const f32 count = tile.len * blocking.group_cols, share = reciprocal(count);
        Shift shift = Shift::none(), shifts[N];
        FUSED_ROLLED
        for (int attempt = 1;; ++attempt) {
            FUSED_UNROLL
            for (int i = 0; i < N; ++i) shifts[i] = attempt > 1 ? group_shifts[group_at(i)] : Shift::none();
            Sums sums;
            if (Gradient && !is_activated(options)) {
                sums = sum<Sums, Gradient>([&](Sums& to, int i, f32 x, f32 g, Affine<f32> of_index) {
                    to.add(shifts[i](x));
                    to.add_gradient(BY_INDEX ? g * of_index.weight : g, shifts[i](x));
                });
            } else {
                const auto of_x = sum<TwoSums, false>([&](auto& to, int i, f32 x, f32, auto) { to.add(shifts[i](x)); });
                sums = {of_x.at[0], of_x.at[1]};
            }
            const bool again =
                has_group && attempt < Shift::ATTEMPTS && shift.refit(sums.at[0] * share, sums.at[1] * share);
            if (has_group) group_shifts[threadIdx.x] = shift;
            if (!__syncthreads_or(again)) return row_sums(sums, count, shift, first);
        }
    }

    FUSED_INLINE Sums fold_activation() {
        Statistics<f32> statistics[N];
        Affine<f32> of_col[N];
        FUSED_UNROLL
        for (int i = 0; i < N; ++i) statistics[i] = group_results[group_at(i)].statistics;
        read_affines(of_col);
        Sums sums = {};
        with_activation(options, [&](auto activation) {
            if constexpr (!std::is_same_v<decltype(activation), Identity>) {
                const auto of_g = sum<TwoSums, true>([&](TwoSums& to, int i, f32 x, f32 g, Affine<f32> of_index) {
                    const f32 normalized = statistics[i].normalize(x);
                    const f32 z = (BY_INDEX ? of_index : of_col[i])(normalized);
                    to.add_gradient(activation.gradient(BY_INDEX ? g * of_index.weight : g, z), normalized);
                });
                sums.at[Sums::COUNT - 2] = of_g.at[0], sums.at[Sums::COUNT - 1] = of_g.at[1];
            }
        });
        return sums;
    }

    FUSED_INLINE void store() {
        RowResult results[N];
        Affine<f32> of_col[N];
        read_affines(of_col);
        FUSED_UNROLL
        for (int i = 0; i < N; ++i) {
            results[i] = group_results[group_at(i)];
            if (!BY_INDEX) results[i].gradient.inverse *= of_col[i].weight;
        }
        TwoSums own[N] = {};
        with_activation(options, [&](auto activation) {
            tile.template for_each<2>([&](int step, const auto& x, const auto& grad_out) {
                const Affine<f32> of_index = BY_INDEX ? by_index()[step] : Affine<f32>{};
                Affine<f32> index_sums = {};
                f32 out[N];
                FUSED_UNROLL
                for (int i = 0; i < N; ++i) {
                    const f32 normalized = results[i].statistics.normalize(x[i]);
                    const f32 z = (BY_INDEX ? of_index : of_col[i])(normalized);
                    const f32 g = activation.gradient(grad_out[i], z);
                    const f32 weighted = BY_INDEX ? g * of_index.weight : g;
                    out[i] = Gradient ? results[i].gradient(weighted, normalized) : activation(z);
                    own[i].add_gradient(g, normalized);
                    if (tile.has_col(i)) index_sums.accumulate(g, normalized);
                }
                tile.store_next(Pack<T, N>::of([&](int i) { return out[i]; }));
                if (Gradient && BY_INDEX) by_index().leave(step, index_sums);
            });
        });
        if (!Gradient || !params.has(PARAMETER)) return;
        if (BY_INDEX) by_index().add_sums();
        if (TWO_PASSES) block_sum(own, [&](TwoSums sums) { parameter_sums += sums; });
    }

    // For the gradients of the thread's parameter.
    FUSED_INLINE void save_sums() const {
        Affine<f32> sums = {parameter_sums.at[1], parameter_sums.at[0]};
        if (HELD && !is_activated(options)) {
            // The fold has summed g · d, and x̂ is linear in d.
            const u32 group = blocking.by_group ? threadIdx.x : group_of(threadIdx.x);
            const Shift shift = group_shifts[group];
            const Statistics<f32> statistics = group_results[group].statistics;
            const f32 slope = statistics.scale * statistics.QUARTER / shift.scale;
            sums.weight = fma(sums.weight, slope, sums.bias * statistics.normalize(shift.pivot));
        }
        save_parameter_sums(params, u64(tile.matrix) * blocking.splits + block.split, own_parameter(), sums);
    }

    FUSED_INLINE void start_copying() const {
        tile.start_copying(0);
        commit_copies();
        if (Gradient && reads_grad_out(params)) tile.start_copying(1);
        commit_copies();
    }

    // Reads what all the tiles of a strip share.
    FUSED_INLINE void start_strip() {
        has_group = threadIdx.x * blocking.group_cols < tile.cols;
        has_parameter = blocking.by_group ? has_group : threadIdx.x < tile.cols;
        if (has_group)
            load_pack(first_element, add_bytes(tile.strip_start, threadIdx.x, blocking.group_cols * sizeof(T)));
        const bool gathers = !HELD && has_group && geometry.phases.gather;
        const auto totals = gathers ? gathered_sums<Gradient>(params, own_row()) : RowSums<Gradient>{};
        if (!BY_INDEX && has_parameter) {
            const i64* const strides = blocking.col_strides;
            affine = Affine<f32>::at(params, own_parameter() * strides[WEIGHT], own_parameter() * strides[BIAS]);
            affines[threadIdx.x] = affine;
        }
        if (gathers) group_results[threadIdx.x] = RowResult::of(totals, first_element[0], options);
        // One block is enough to pass on the sums of an earlier launch.
        if (saves() && has_group) group_totals[threadIdx.x] = block.split == 0 ? totals : RowSums<Gradient>{};
        if (!HELD && has_group && params.has(MEAN)) {
            const auto offset = [&](int slot) {
                return tile.matrix_offset(slot) + own_group() * blocking.col_strides[slot];
            };
            group_results[threadIdx.x] = RowResult::fixed(params, offset(MEAN), offset(VARIANCE));
        }
    }

    FUSED_INLINE void take_tile() {
        const Phases& phases = geometry.phases;
        const f32 first = first_element[0];
        wait_for_first_fold(params);
        // A held tile's first fold needs only what the warp itself has copied.
        if (HELD) __syncwarp();
        else __syncthreads();

        RowSums<Gradient> sums = {};
        FUSED_ROLLED
        for (bool is_second = !HELD && phases.gather; HELD || phases.fold; is_second = true) {
            if (Gradient && is_second) sums = row_sums(fold_activation(), sums, false);
            else sums = fold(first);
            if (saves() && has_group) group_totals[threadIdx.x] += sums;
            if (saves()) return;
            if (phases.cluster) cluster(group_results, group_of(tile.cols - 1) + 1, sums, first);
            else if (has_group) group_results[threadIdx.x] = RowResult::of(sums, first, options);
            wait_for_copies();
            __syncthreads();
            if (!Gradient || is_second || !is_activated(options)) break;
        }
        if (HELD && Gradient && params.has(PARAMETER) && has_parameter) save_sums();
        store();
    }

    // The block's tiles of it. With several, there are fewer partial sums.
    FUSED_INLINE void take_strip(u32 strip, bool is_first) {
        const u32 first = TWO_PASSES ? block.split * blocking.block_tiles : block.split;
        const u32 count = TWO_PASSES ? min(blocking.strip_tiles - first, blocking.block_tiles) : 1;
        FUSED_ROLLED
        for (u32 nth = 0; nth < count; ++nth) {
            tile.locate(strip, first + (is_reversed(params) ? count - 1 - nth : nth));
            start_copying();
            if (nth == 0) start_strip();
            if (BY_INDEX && is_first) by_index().load(Gradient && params.has(PARAMETER));
            take_tile();
            __syncwarp();
        }
        if (saves()) {
            if (has_group) saved_sums<Gradient>(params, block.split, own_row()) = group_totals[threadIdx.x];
        } else if (TWO_PASSES && Gradient && params.has(PARAMETER) && has_parameter) {
            save_sums();
        }
    }

    FUSED_INLINE void run() {
        if (geometry.phases.cluster) cluster.init();
        wait_for_inputs();
        if (block.split >= blocking.splits) return;
        FUSED_ROLLED
        for (u32 strip = block.x; strip < u32(geometry.rows) * blocking.matrix_strips; strip += gridDim.x) {
            take_strip(strip, strip == block.x);
            if (!(Gradient && BY_INDEX)) break;
            // The next strip overwrites the results and the cache.
            __syncthreads();
        }
        if (Gradient && BY_INDEX && params.has(PARAMETER) && !saves()) by_index().save_sums(block.x);
    }
};

template <class T, class Map, OptionSet With> using NormColumns = Columns<T, Map, With, false>;
template <class T, class Map, OptionSet With> using NormColumnsGradient = Columns<T, Map, With, true>;

}  // namespace fused::norm
