// What a loss knows of its row: the target, how states merge, and the row's results.
//
// A row's loss is −hard · lp[target] − Σ soft[c] · lp[c], where lp is the log-softmax. The soft weights come from
// smoothing or from probabilities.
#pragma once

#include "../../core/cap.cuh"
#include "../../core/online_softmax.cuh"
#include "../../core/row_group.cuh"
#include "../../generated/loss.cuh"

namespace fused::loss {

// Losses are scaled by this before they are summed, so that the sum does not overflow.
template <class Acc> constexpr Acc SHRINK = Acc(1) / EXCESS;

// The sums over one warp's rows. Both are scaled by SHRINK, which leaves headroom for that many rows.
template <class Acc> struct alignas(2 * sizeof(Acc)) PartialLoss {
    Acc loss = 0, weight = 0;

    FUSED_INLINE void operator+=(PartialLoss other) { loss += other.loss, weight += other.weight; }
};

// `mass` is Σ soft, and `gaps` is Σ soft · gap(max, z), whose terms have one sign and so never cancel.
template <class Acc, bool HasOptions> struct LossState {
    OnlineSoftmax<Acc> softmax;
    // The target's logit from the one thread that read it, and 0 from the others.
    Acc target_logit;
    Acc mass, gaps;

    static FUSED_INLINE LossState empty() { return {OnlineSoftmax<Acc>::empty(), 0, 0, 0}; }
};

template <class Acc> struct LossState<Acc, false> {
    OnlineSoftmax<Acc> softmax;
    Acc target_logit;
    static constexpr Acc mass = 0, gaps = 0;

    static FUSED_INLINE LossState empty() { return {OnlineSoftmax<Acc>::empty(), 0}; }
};

template <class T, class Map_, OptionSet With, bool Stores> struct LossRow : OpDefaults {
    static constexpr bool STORES = Stores, FILLS = true, SEGMENTS = With == WITH_ALL, SUMS_ROWS = true;
    // A kernel with any option also has the summaries for shards.
    static constexpr bool HAS_OPTIONS = With != WITH_NONE;

    using Acc = Accumulator<T>;
    using Args = Params<Acc>;
    using Map = Map_;
    using State = LossState<Acc, HAS_OPTIONS>;
    using RowSum = PartialLoss<Acc>;
    static constexpr int N = Map::N;
    static_assert(!HAS_OPTIONS || sizeof(State) == SUMMARY_LEN * sizeof(Acc));

    struct Result {
        State state;
        Acc hard;
        // The factors of the gradients of the cross-entropy and of the z-loss.
        Acc loss_factor, z_loss_factor;
        Acc base, inverse, target_grad;
    };

    const Params<Acc>& params;
    const Options<Acc>& options;
    RowView<T, !Stores> input;
    Output<T, Map, With == WITH_ALL> output;
    Range active;
    u64 index;
    i64 origin, targets_start, target = 0;
    // The weight of the target's class: 0 if it is ignored, and otherwise NaN if there is no such class.
    Acc weight = 1;
    // The target's column in this split, or one of two sentinels that no thread map contains.
    static constexpr int NOT_IN_SPLIT = -N, IGNORED = -2 * N;
    int target_col = NOT_IN_SPLIT, rank;
    T target_logit = T(0.f);
    PartialLoss<Acc> row_sum;

    FUSED_INLINE LossRow(const Params<Acc>& params, const Row& row, int rank)
        : params(params),
          options(params.options),
          input(row_view<T, !Stores>(params[X], row.start<N, X>(params))),
          output{params[OUT], row.start<N, OUT>(params)},
          active(row.range),
          index(row.index),
          origin(row.origin),
          targets_start(has_probabilities() ? row.start<N, TARGETS>(params) : 0),
          rank(rank) {
        if (!options.ids) return;
        // Prefetches the logits during the load of the target, which decides whether they are needed.
        if (Stores && Map::ADJACENT > 1 && !Map::SHORT && folds())
            prefetch({active.begin, min(active.end, int(params.geometry.threads_per_row) * N * Map::U)}, rank);
        target = read_id(params[TARGETS], row.coord.offset(params.geometry, TARGETS));
    }

    FUSED_INLINE void resolve_range() {
        if (!options.ids) return;
        if (u64(target) >= u64(options.classes)) weight = not_a_number<Acc>;
        else if (params.has(WEIGHTS)) weight = data<Acc>(params[WEIGHTS])[target];
        if (is_ignored(options.ignored, target)) weight = 0, active.end = active.begin, target_col = IGNORED;

        const u64 distance = u64(target) - options.first_class - (origin + active.begin);
        if (distance >= u32(active.end - active.begin)) return;
        target_col = active.begin + int(distance);
        // Read before the reduction, since after it an in-place gradient may overwrite the logit.
        if (reads_target()) target_logit = *input.template at<Map::ADJACENT>(target_col);
    }

    FUSED_INLINE Acc exp_scale() const { return options.scaling.unit * LOG_E<Acc>; }
    FUSED_INLINE bool capped() const { return With & WITH_CAP && options.scaling.capped; }
    FUSED_INLINE bool soft() const { return With & WITH_SMOOTHING && options.soft; }
    FUSED_INLINE Acc fill_value() const { return 0; }
    FUSED_INLINE void prefetch(Range range, int rank) const { input.prefetch(range, rank); }

    FUSED_INLINE void after_fold(State& state) const {
        state.target_logit = Acc(target_logit);
        if (With & WITH_BIAS && params.has(BIAS) && reads_target())
            state.target_logit += data<Acc>(params[BIAS])[origin + target_col];
    }

    FUSED_INLINE State merge(State a, State b) const {
        const auto merged = OnlineSoftmax<Acc>::merge(a.softmax, b.softmax, exp_scale());
        State state = State::empty();
        state.softmax = merged.state;
        state.target_logit = a.target_logit + b.target_logit;
        if constexpr (HAS_OPTIONS) {
            // A side with no finite logit has gaps of 0 or +inf already.
            const Acc first = a.softmax.max, second = b.softmax.max;
            const Acc correction = mul_no_nan(merged.first_wins ? b.mass : a.mass, fabs(gap(first, second)));
            state.mass = a.mass + b.mass;
            state.gaps = a.gaps + b.gaps + (fmin(first, second) > -inf<Acc> ? correction : 0);
        }
        return state;
    }

    FUSED_INLINE Result finalize(State state) const {
        if (HAS_OPTIONS && params.has(SHARDS)) {
            const State* summary = data<State>(params[SHARDS]) + index;
            FUSED_ROLLED
            for (u32 shard = 0; shard < options.shards; ++shard, summary += params.geometry.rows)
                state = merge(state, *summary);
        }
        Result row = {state, has_probabilities() ? 0 : options.confidence * weight};
        row.base = state.softmax.base();
        if (!Stores) return row;

        const Acc grad_out = options.grad_scale * per_row(GRAD_OUT) * per_row(ROW_WEIGHTS);
        row.loss_factor = params.has(LOSS_FACTOR) ? grad_out * *data<Acc>(params[LOSS_FACTOR]) : grad_out;
        row.z_loss_factor = params.has(LOSS_FACTOR) ? grad_out * *data<Acc>(params[Z_LOSS_FACTOR]) : grad_out;
        row.z_loss_factor =
            has_z_loss(state) ? row.z_loss_factor * 2 * options.z_loss * state.softmax.log_sum_exp(options.scaling.unit)
                              : 0;
        row.inverse = state.softmax.inverse();
        if (target_col >= 0) row.target_grad = gradient_at_target(row);
        return row;
    }

    FUSED_INLINE void write_row_results(const Result& row) {
        const State& state = row.state;
        if (HAS_OPTIONS && params.has(SUMMARY)) data<State>(params[SUMMARY])[index] = state;
        if (!params.has(LOSSES)) return;

        const bool targeted = options.ids || has_probabilities();
        Acc loss = 0, z_loss = 0;
        if (!targeted || has_z_loss(state)) loss = state.softmax.log_sum_exp(options.scaling.unit);
        if (targeted) {
            const Acc shrink = options.shrink * per_row(ROW_WEIGHTS);
            z_loss = options.z_loss * shrink * loss * loss;
            const Acc gaps = mul_no_nan(row.hard, gap(row.base, score(state.target_logit))) + state.gaps;
            // The last term is added even with a weight of 0, to propagate NaN.
            loss = mul_no_nan(shrink / SHRINK<Acc>, gaps) + (row.hard + state.mass) * shrink * state.softmax.log_sum();
        }
        if (target_col == IGNORED) loss = z_loss = 0;
        if (params.geometry.phases.sum_rows) {
            row_sum = {loss + z_loss, weight * SHRINK<Acc>};
            return;
        }
        if (params.has(Z_LOSSES)) data<Acc>(params[Z_LOSSES])[index] = z_loss;
        else loss += z_loss;
        data<Acc>(params[LOSSES])[index] = loss;
    }

    // Writes the target's gradient. In the staging area any thread may do so after a warp barrier. In global memory it
    // must be the thread that stored that element, to keep the two stores in order.
    FUSED_INLINE void patch_target(const Map& map, const Result& row) const {
        if constexpr (Map::SHORT) __syncwarp();
        if (Map::SHORT ? reads_target() : map.contains(target_col)) output.store_one(target_col, row.target_grad);
    }

  protected:
    // A call takes the smallest instance that will do, so only the one with all options may have them in vain.
    FUSED_INLINE bool has_probabilities() const {
        return With == WITH_ALL ? options.probabilities : With & WITH_PROBABILITIES;
    }
    FUSED_INLINE bool folds() const { return Map::SHORT || params.geometry.phases.fold; }
    // Whether this thread reads the target's logit.
    FUSED_INLINE bool reads_target() const { return rank == 0 && target_col >= 0 && folds(); }
    FUSED_INLINE bool has_z_loss(const State& state) const { return options.z_loss != 0 && state.softmax.rest != -1; }

    // Without soft weights, the gradient of a logit other than the target's is its exponential times this.
    FUSED_INLINE Acc per_term(const Result& row) const {
        return fma(row.loss_factor, row.hard + row.state.mass, row.z_loss_factor) * row.inverse * options.scale;
    }

    // It is 1 if the slot is not bound.
    FUSED_INLINE Acc per_row(int slot) const {
        if (!params.has(slot)) return 1;
        const Geometry& geometry = params.geometry;
        const Coord coord(geometry, SEGMENTS ? index * geometry.segments : index);
        return data<Acc>(params[slot])[coord.offset(geometry, slot)];
    }

    // How far a logit lies below `base`, in nats, scaled by SHRINK: the gap may overflow where its product with a small
    // weight does not.
    FUSED_INLINE Acc gap(Acc base, Acc z) const { return half_gap(base, z) * (2 * SHRINK<Acc> * options.scaling.unit); }

    FUSED_INLINE Acc score(Acc logit) const {
        return capped() ? with_cap<With>(options.scaling.cap, [=](auto cap) { return cap.value(logit); }) : logit;
    }

    FUSED_INLINE Acc gradient_at_target(const Result& row) const {
        const State& state = row.state;
        if (state.target_logit == -inf<Acc>) return 0;
        Acc z = score(state.target_logit), slope = options.scale, own = 0;
        if (capped())
            slope *= with_cap<With>(options.scaling.cap, [&](auto cap) { return cap.slope(state.target_logit); });
        if (soft()) own = options.share * weight;
        const Acc term = fast_exp((z - row.base) * exp_scale()), probability = term * row.inverse;
        // probability − 1, with no cancellation when the target is the max.
        const Acc p_minus_1 = (term - 1 - state.softmax.rest) * row.inverse;
        const Acc loss_grad = fma(row.hard, p_minus_1, fma(Acc(state.mass), probability, -own));
        return fma(row.loss_factor, loss_grad, row.z_loss_factor * probability) * slope;
    }
};

}  // namespace fused::loss
