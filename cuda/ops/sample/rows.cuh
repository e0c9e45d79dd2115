// Draws a token from each row, with one block or cluster for a row and no sort.
//
// Every filter keeps the scores from some threshold up. Those of top-k and top-p come from a radix select, on counts
// and on masses. Each decision rests on sums of integers, so a row's result does not depend on how it is split.
#pragma once

#include "scores.cuh"
#include "select.cuh"

namespace fused::sample {

// With no options it holds a row as it is, with the common ones as f32, and with all of them not at all.
template <class T, class, OptionSet With> struct SampleRows {
    using Acc = Accumulator<T>;
    using Args = Params<Acc>;
    using Key = KeyOf<Acc>;
    using Held = std::conditional_t<With == WITH_NONE, T, std::conditional_t<With == WITH_ALL, void, f32>>;
    using Row = Scores<T, Held>;
    using Values = typename Row::Values;
    static constexpr int BLOCKS = sizeof(Acc) == 4 ? 2 : 1;
    // The low bits in which the keys of logits do not differ.
    static constexpr int UNUSED_BITS = std::is_same_v<T, bf16> ? 16 : std::is_same_v<T, f16> ? 13 : 0;
    // With more classes, the rounding of their masses could add up to 1e-6.
    static constexpr u32 MANY_CLASSES = 1 << 21;

    // What the first warp has concluded so far.
    struct Shared {
        Request<Acc> request;
        Weights<Acc> weights;
        Select<Acc> select;
        // The least score that is kept, and the mass of those that are.
        Acc threshold;
        u64 total;
        // The first best token, or none if the row is spoilt.
        u32 best_id;
        // The warp that has the token, if it is in this block, and the mass before the token in that warp.
        int drawing_warp;
        u64 point;
    };

    const Args& params;
    const u32 cols = params.geometry.cols, lane = threadIdx.x % 32;
    Exchange exchange{params.geometry.phases.cluster != 0};
    // The thread's packs that may have a token with some probability.
    u32 alive;

    FUSED_INLINE explicit SampleRows(const Args& params) : params(params) {}

    static FUSED_INLINE Shared& shared() {
        __shared__ Shared memory;
        return memory;
    }

    static FUSED_INLINE const Request<Acc>& request() { return shared().request; }
    FUSED_INLINE bool has_top_k() const { return request().top_k > 0 && request().top_k < cols; }

    FUSED_INLINE void find_best(const Row& row) {
        Acc best = -inf<Acc>, worst = Row::IS_HELD ? inf<Acc> : best;
        Extremes<Key> own = {0, ~Key(0), row.col(0)};
        row.load([&](u32 col, const Values& z) {
            const Acc top = max_nan(max_nan(z[0], z[1]), max_nan(z[2], z[3]));
            if (top > best) own.id = col;
            best = max_nan(best, top);
            if (Row::IS_HELD && col < cols) worst = fmin(fmin(worst, z[0]), fmin(fmin(z[1], z[2]), z[3]));
        });
        own.high = key_of(isnan(best) ? inf<Acc> : best);
        // The request is written by now.
        __syncthreads();
        if (request()[TEMPERATURE] == 0) {
            const Values z = row[own.id];
            own.id += z[0] == best ? 0 : z[1] == best ? 1 : z[2] == best ? 2 : 3;
        }
        // No score below this matters. The nearer it is, the finer are the first bins of a select.
        own.low =
            has_top_k() && request().top_k <= 32 * params.options.full_warps ? share_of_top_k(own.high) : key_of(worst);

        exchange.pool<false>(own, [&](Extremes<Key> all) {
            if (lane > 0) return;
            const auto weights = Weights<Acc>::of(value_of(all.high), request()[TEMPERATURE], params.options.mass_unit);
            shared().weights = weights;
            shared().best_id = request().is_valid && isfinite(weights.best) ? all.id : ~0u;
            // The other bound is where probabilities end.
            shared().threshold = fmax(value_of(all.low), weights.score_at(0x1p-127f));
            if (has_top_k()) shared().select = Select<Acc>::start(shared().threshold, weights.best, request().top_k);
        });
    }

    // If each full warp has its share of k tokens at or above some key, the row has k at or above the least of those.
    FUSED_INLINE Key share_of_top_k(Key lane_best) const {
        const u32 warps = params.options.full_warps;
        Key reached = ~Key(0);
        if (blockIdx.y * WARPS + threadIdx.x / 32 >= warps) return reached;
        FUSED_ROLLED
        for (u32 found = 0; found < request().top_k; found += warps) {
            reached = warp_max(lane_best);
            if (lane == first_lane(lane_best == reached)) lane_best = 0;
        }
        return reached;
    }

    // Runs the select that has been started, and raises the threshold to its answer.
    template <class F> FUSED_INLINE void select(const Row& row, F amount_of) {
        using Amount = decltype(amount_of(Acc()));
        u32 packs = alive;
        FUSED_ROLLED
        for (bool is_first = true; !shared().select.is_done(); is_first = false) {
            const Select<Acc> select = shared().select;
            packs = row.packs_between(packs, select.low, select.high);
            if (is_first) alive = packs;
            Acc high = -inf<Acc>, low = inf<Acc>;
            row.for_each_pack(packs, [&](const Values& z, u32) {
                // The other tokens add 0 to some bin, which costs less than a branch for each.
                u32 bins[N];
                Amount amounts[N];
                FUSED_UNROLL
                for (int i = 0; i < N; ++i) {
                    const bool is_in_doubt = z[i] >= select.low & z[i] <= select.high;
                    const Amount amount = amount_of(z[i]);
                    bins[i] = select.bin(z[i]) % BINS, amounts[i] = is_in_doubt ? amount : 0;
                    if (is_in_doubt) high = fmax(high, z[i]), low = fmin(low, z[i]);
                }
                exchange.histogram().add(bins, amounts);
            });
            exchange.pool<true>(Extremes<Key>{key_of(high), key_of(low)}, [&](Extremes<Key> seen) {
                const auto next = select.next(exchange.lane_bins(), seen, row.has_lists() ? 0 : UNUSED_BITS, amount_of);
                if (lane == 0) shared().select = next;
            });
        }
    }

    // The sums of a pack's weights up to each of its tokens. A pack is the same tokens however a row is split, so it
    // can be added up in floating point.
    static FUSED_INLINE Pack<f32, N> running_sums(const Values& z, const Weights<Acc>& weights, Acc threshold) {
        f32 sum = 0;
        return Pack<f32, N>::of([&](int i) {
            const f32 weight = weights.weight(z[i]);
            return z[i] >= threshold ? sum += weight : sum;
        });
    }

    // Keeps the tokens from `threshold` up. The first warp then calls `conclude(their mass)`.
    template <class F> FUSED_INLINE void add_up(const Row& row, Acc threshold, F conclude) {
        FUSED_ROLLED
        for (bool refines = cols > MANY_CLASSES;; refines = false) {
            const Weights<Acc> weights = shared().weights;
            Sum own;
            u32 kept = 0;
            row.for_each_pack(alive, [&](const Values& z, u32 bit) {
                const f32 sum = running_sums(z, weights, threshold)[N - 1];
                own.mass += weights.mass_of(sum);
                if (sum > 0) kept |= bit;
            });
            alive = kept;
            exchange.pool<false>(own, [&](Sum all) {
                // The unit left room for a flat row. This one's total shows how much finer it can be.
                if (refines && lane == 0) shared().weights.unit *= 1ull << max(62 - bit_width(all.mass), 0);
                if (!refines) conclude(all.mass);
            });
            if (!refines) return;
        }
    }

    // In units of 2^-64. It saturates at 1.
    static FUSED_INLINE u64 fixed_point(Acc fraction) { return fraction < 1 ? u64(fraction * Acc(0x1p64)) : ~0ull; }

    FUSED_INLINE void start_top_p(Acc threshold, u64 total) const {
        const Weights<Acc> weights = shared().weights;
        const Acc p = request()[TOP_P];
        // The tokens below this weight have less than half of 1 − p together.
        const Acc floor = weights.score_at(f32(total) * reciprocal(2.f * cols) * reciprocal(weights.unit) * f32(1 - p));
        const u64 wanted = __umul64hi(total, fixed_point(p)) + (total * fixed_point(p) != 0);
        if (lane == 0) shared().select = Select<Acc>::start(fmax(threshold, floor), weights.best, max(wanted, 1ull));
    }

    FUSED_INLINE void find_drawing_warp(u64 total) const {
        const u64 point = __umul64hi(total, fixed_point(request()[UNIFORM]));
        const u64 own = exchange.of_warp<Sum>(lane, WARPS).mass;
        const u64 before = warp_sum(exchange.of_block<Sum>(lane, blockIdx.y).mass) + inclusive_scan(own) - own;
        const int warp = first_lane(point - before < own);
        if (lane == max(warp, 0)) shared().drawing_warp = warp, shared().point = point - before;
    }

    FUSED_INLINE void filter(const Row& row) {
        Acc threshold = shared().threshold;
        alive = row.all();
        if (has_top_k()) select(row, [](Acc) { return 1u; }), threshold = shared().select.low;
        if (request()[TOP_P] < 1) {
            add_up(row, threshold, [&](u64 total) { start_top_p(threshold, total); });
            select(row, [weights = shared().weights](Acc z) { return weights.mass(z); });
            threshold = shared().select.low;
        }
        if (request()[MIN_P] > 0) threshold = fmax(threshold, shared().weights.score_at(request()[MIN_P]));
        add_up(row, threshold, [&](u64 total) {
            if (lane == 0) shared().threshold = threshold, shared().total = total;
            find_drawing_warp(total);
        });
    }

    // The warp divides its packs among its lanes again and again, until one is left.
    FUSED_INLINE void draw(const Row& row, u64 index) const {
        const Weights<Acc> weights = shared().weights;
        const Acc threshold = shared().threshold;
        u64 point = shared().point;
        u32 col = row.warp_first;
        FUSED_ROLLED
        for (u32 packs = row.steps * 32; packs > 1;) {
            const u32 part = (packs + 31) / 32, first = min(lane * part, packs), own = min(part, packs - first);
            u64 sum = 0;
            _Pragma("unroll 2")
            for (u32 nth = first; nth < first + own; ++nth)
                sum += weights.mass_of(running_sums(row[col + nth * N], weights, threshold)[N - 1]);
            const u64 through = inclusive_scan(sum);
            const int owner = first_lane(through > point);
            point -= __shfl_sync(~0u, through - sum, owner);
            col += owner * part * N, packs = __shfl_sync(~0u, own, owner);
        }
        const Values pack = row[col];
        const Pack<f32, N> sums = running_sums(pack, weights, threshold);
        const Acc z = element(pack, lane);
        // The pack's last unit goes to its last token, whose weight the sum may have absorbed.
        const u32 kept = __ballot_sync(~0u, lane < N && z >= threshold && weights.weight(z) > 0);
        const int owner = first_lane(weights.mass_of(element(sums, lane)) > point);
        if (lane != (point + 1 == weights.mass_of(sums[N - 1]) ? bit_width(kept) - 1 : owner)) return;
        const f32 rest = f32(shared().total - u64(weights.unit)) / weights.unit;
        write_token(index, col + lane, weights.exponent(z) / LOG_E<f32> - log1pf(rest));
    }

    FUSED_INLINE void write_token(u64 index, u32 token, f32 logprob) const {
        if (params.has(TOKENS)) data<u32>(params[TOKENS])[index] = token;
        if (params.has(LOGPROBS)) data<f32>(params[LOGPROBS])[index] = logprob;
    }

    // `probability(id, score)`
    template <class F> FUSED_INLINE void write_probabilities(const Row& row, u64 index, F probability) const {
        f32* const out = data<f32>(params[OUT]) + index * cols;
        FUSED_ROLLED
        for (u32 step = 0; step < row.steps && row.col(step) < cols; ++step) {
            const u32 col = row.col(step);
            const Values z = row[col];
            const auto pack = Pack<f32, N>::of([&](int i) { return probability(col + i, z[i]); });
            if (cols % N == 0) store_pack<false>(u64(out + col), pack);
            FUSED_UNROLL
            for (int i = 0; i < N; ++i) {
                if (cols % N != 0 && col + i < cols) out[col + i] = pack[i];
            }
        }
    }

    FUSED_INLINE void take_row(u64 index) {
        const Row row = {params, request(), {params.geometry, index}, exchange.end()};
        if (threadIdx.x < 32) shared().request.read(params, row.coord);
        find_best(row);
        const u32 best_id = shared().best_id;
        if (best_id == ~0u || request()[TEMPERATURE] == 0) {
            const f32 nothing = best_id == ~0u ? not_a_number<f32> : 0;
            if (threadIdx.x == 0 && blockIdx.y == 0) write_token(index, best_id, nothing);
            if (params.has(OUT))
                write_probabilities(row, index, [&](u32 id, Acc) { return nothing + (id == best_id); });
            return;
        }
        filter(row);
        if (params.has(TOKENS) && threadIdx.x / 32 == shared().drawing_warp) draw(row, index);
        if (!params.has(OUT)) return;
        const Weights<Acc> weights = shared().weights;
        const Acc threshold = shared().threshold;
        const f32 share = weights.unit / f32(shared().total);
        write_probabilities(row, index, [&](u32, Acc z) { return z >= threshold ? weights.weight(z) * share : 0; });
    }

    FUSED_INLINE void run() {
        exchange.init();
        wait_for_inputs();
        FUSED_ROLLED
        for (u64 index = blockIdx.x; index < params.geometry.rows; index += params.options.rows_at_once) {
            take_row(index);
            if (Row::IS_HELD) break;
            // The next row overwrites what is shared.
            __syncthreads();
        }
    }
};

}  // namespace fused::sample
