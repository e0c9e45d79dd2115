// Draws a token from each row, with one threadgroup for a row and no sort.
//
// Every filter keeps the scores from some threshold up. Those of top-k and top-p come from a radix select, on counts and
// on masses. A token's weight is its probability over the best token's, and its mass is that in fixed point. So sums are
// the same in any order, whatever the threadgroup's size.

namespace fused {

// `total · fraction` rounded down, for a fraction below 1.
METAL_FUNC ulong part_of(ulong total, float fraction) {
    const ulong factor = ulong(fraction * 4294967296.0f);
    return (total >> 32) * factor + ((total & 0xffffffffu) * factor >> 32);
}

// Threadgroup memory has two words for each bin, and two for each thread.
struct Sampling {
    // With more classes, the rounding of their masses could add up to 1e-6.
    enum { MANY_CLASSES = 1 << 21 };

    thread const Context* cx;
    Scores scores;
    uint cols;
    // The exponent is `rate` times half the gap to `best`, since the whole gap may overflow.
    float best, rate;
    // The best token's mass.
    float unit;
    // The key of the least score that is kept so far.
    uint threshold;

    METAL_FUNC float exponent(float z) const { return half_gap(best, z) * rate; }
    METAL_FUNC float weight(float z) const { return key_of(z) >= threshold ? precise::exp2(exponent(z)) : 0.0f; }
    // Rounded up, so that any token with a probability can be drawn.
    METAL_FUNC ulong mass(float z) const { return ulong(ceil(weight(z) * unit)); }

    // Has every thread's value read by `shared_value`, until the next call.
    METAL_FUNC void share(ulong own) const {
        threadgroup_barrier(mem_flags::mem_threadgroup);
        write_state(cx->shared, BINS + cx->thread_index, own);
        threadgroup_barrier(mem_flags::mem_threadgroup);
    }

    METAL_FUNC ulong shared_value(uint rank) const { return read_state<ulong>(cx->shared, BINS + rank); }

    // The sum or the max over the threadgroup.
    METAL_FUNC ulong reduce(ulong own, bool is_sum) const {
        for (uint lane_mask = 1; lane_mask < SIMD_WIDTH; lane_mask *= 2) {
            const ulong other = shuffle_state(own, cx->thread_index % SIMD_WIDTH ^ lane_mask);
            own = is_sum ? own + other : max(own, other);
        }
        share(own);
        ulong all = 0;
        for (uint rank = 0; rank < cx->threads; rank += SIMD_WIDTH) {
            all = is_sum ? all + shared_value(rank) : max(all, shared_value(rank));
        }
        return all;
    }

    // Sets `best`, to +inf if any score is NaN, and gives its first id.
    METAL_FUNC uint find_best() {
        ulong own = ulong(key_of(-INF)) << 32;
        for (uint id = cx->thread_index; id < cols; id += cx->threads) {
            const float z = scores.at(id);
            own = max(own, ulong(key_of(isnan(z) ? INF : z)) << 32 | ulong(~id));
        }
        const ulong all = reduce(own, false);
        best = value_of(uint(all >> 32));
        return ~uint(all);
    }

    METAL_FUNC ulong total_mass() {
        for (bool may_refine = cols > MANY_CLASSES;; may_refine = false) {
            ulong own = 0;
            for (uint id = cx->thread_index; id < cols; id += cx->threads) own += mass(scores.at(id));
            ulong total = reduce(own, true);
            if (!may_refine) return total;
            // The unit left room for a flat row. This one's total shows how much finer it can be.
            for (; total >> 62 == 0; total *= 2) unit *= 2.0f;
        }
    }

    // A bin is the keys that agree above `shift`, and the first is the highest. It has 64 bits, from atomics of 32.
    METAL_FUNC void fill_bins(uint low, uint high, uint shift, bool by_mass) const {
        threadgroup atomic_uint* words = reinterpret_cast<threadgroup atomic_uint*>(cx->shared);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        for (uint at = cx->thread_index; at < 2 * BINS; at += cx->threads) cx->shared[at] = 0;
        threadgroup_barrier(mem_flags::mem_threadgroup);
        for (uint id = cx->thread_index; id < cols; id += cx->threads) {
            const float z = scores.at(id);
            const uint key = key_of(z);
            if (key < low || key > high) continue;
            threadgroup atomic_uint* bin = words + 2 * ((high >> shift) - (key >> shift));
            const ulong amount = by_mass ? mass(z) : 1;
            const uint carried = uint((amount + atomic_fetch_add_explicit(bin, uint(amount), memory_order_relaxed)) >> 32);
            if (carried != 0) atomic_fetch_add_explicit(bin + 1, carried, memory_order_relaxed);
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
    }

    // Keeps tokens from the best down, until their count or their mass reaches `wanted`.
    METAL_FUNC void select_threshold(ulong wanted, bool by_mass) {
        const uint dtype = cx->options().has_lists ? uint(F32) : cx->params->operands[X].dtype;
        // The low bits in which the keys of the scores do not differ.
        const uint unused_bits = dtype == BF16 ? 16 : dtype == F16 ? 13 : 0;
        uint low = threshold, high = key_of(best);
        for (uint shift = 32; low < high && shift > unused_bits;) {
            for (shift = 0; (high >> shift) - (low >> shift) >= BINS;) ++shift;
            fill_bins(low, high, shift, by_mass);
            uint bin = 0;
            for (; bin < BINS && read_state<ulong>(cx->shared, bin) < wanted; ++bin) {
                wanted -= read_state<ulong>(cx->shared, bin);
            }
            if (bin == BINS) break;
            const uint start = ((high >> shift) - bin) << shift;
            low = max(low, start);
            high = min(high, start + ((1u << shift) - 1));
        }
        threshold = low;
    }

    METAL_FUNC void keep_from_weight(float least) {
        const float gap = precise::log(least) * LOG_E / rate, score = fma(gap, -2.0f, best);
        threshold = max(threshold, key_of(score) + (half_gap(best, score) > gap ? 1u : 0u));
    }

    // Returns the mass of the tokens that stay.
    METAL_FUNC ulong filter() {
        const float p = scores.setting(TOP_P);
        if (scores.top_k > 0 && scores.top_k < cols) select_threshold(scores.top_k, false);
        if (p < 1.0f) {
            const ulong total = total_mass();
            // The tokens below this weight have less than half of 1 − p together.
            keep_from_weight(float(total) / unit / float(cols) * (1.0f - p) * 0.5f);
            select_threshold(max(part_of(total, p), ulong(1)), true);
        }
        if (scores.setting(MIN_P) > 0.0f) keep_from_weight(scores.setting(MIN_P));
        return total_mass();
    }

    // Divides the tokens among the threads again and again, until one is left.
    METAL_FUNC uint draw(ulong total) const {
        ulong point = scores.setting(UNIFORM) < 1.0f ? part_of(total, scores.setting(UNIFORM)) : total - 1;
        uint first = 0;
        for (uint len = cols; len > 1;) {
            const uint part = (len + cx->threads - 1) / cx->threads, begin = min(cx->thread_index * part, len);
            ulong own = 0;
            for (uint nth = begin; nth < min(begin + part, len); ++nth) own += mass(scores.at(first + nth));
            share(own);
            uint owner = 0;
            for (; point >= shared_value(owner); ++owner) point -= shared_value(owner);
            first += owner * part;
            len = min(part, len - owner * part);
        }
        return first;
    }

    METAL_FUNC void take_row(ulong index) {
        scores.start(*cx, index);
        uint token = find_best();
        const float temperature = scores.setting(TEMPERATURE);
        const bool is_valid = scores.is_valid && isfinite(best);
        const bool is_certain = !is_valid || key_of(temperature) == key_of(0.0f);
        float logprob = is_valid ? 0.0f : not_a_number(), share_of_best = 1.0f;
        if (!is_certain) {
            const float lowest = value_of(key_of(-INF) + 1);
            // The least normal number, since a smaller rate might be flushed to 0.
            rate = fmin(fmax(-2.0f * LOG_E / temperature, lowest), -1.17549435e-38f);
            unit = cx->options().mass_unit;
            threshold = key_of(lowest);
            const ulong total = filter();
            share_of_best = unit / float(total);
            if (cx->has(TOKENS)) token = draw(total);
            logprob = exponent(scores.at(token)) / LOG_E - log_one_plus(float(total - ulong(unit)) / unit);
        }
        if (cx->thread_index == 0 && cx->has(TOKENS)) cx->words(TOKENS)[index] = is_valid ? token : 0xffffffffu;
        if (cx->thread_index == 0 && cx->has(LOGPROBS)) cx->floats(LOGPROBS)[index] = logprob;
        for (uint id = cx->thread_index; cx->has(OUT) && id < cols; id += cx->threads) {
            const float probability =
                is_certain ? logprob + (id == token ? 1.0f : 0.0f) : weight(scores.at(id)) * share_of_best;
            cx->floats(OUT)[index * cols + id] = probability;
        }
    }
};

METAL_FUNC void sample_rows(thread const Context& cx) {
    Sampling sampling;
    sampling.cx = &cx;
    sampling.cols = uint(cx.geometry().cols);
    for (ulong index = cx.threadgroup_index; index < cx.geometry().rows; index += cx.options().rows_at_once) {
        sampling.take_row(index);
        // The next row overwrites the occurrences.
        threadgroup_barrier(mem_flags::mem_device);
    }
}

}  // namespace fused
