// A radix select: the least score to keep, if tokens are kept from the best down until their amounts add up to
// `wanted`. Each round spreads the scores that are still in doubt over a histogram, and goes on with one bin.
#pragma once

#include "exchange.cuh"

namespace fused::sample {

// It lives in shared memory, and the first warp updates it.
template <class Acc> struct Select {
    using Key = KeyOf<Acc>;
    static constexpr int MANTISSA_BITS = std::numeric_limits<Acc>::digits - 1;

    // The scores in doubt. The answer is `low`, once there are none.
    Acc low, high;
    u64 wanted;
    // A bin is the keys of `score + offset` that agree above `shift`. The first is the highest, with the digits `top`.
    Acc offset;
    Key top;
    int shift;

    FUSED_INLINE bool is_done() const { return low >= high; }

    // Rounding towards 0 makes the edges of the bins exact.
    FUSED_INLINE Key key(Acc z) const {
        if constexpr (std::is_same_v<Acc, f32>) return key_of_bits(__fadd_rz(z, offset));
        else return key_of_bits(__dadd_rz(z, offset));
    }

    FUSED_INLINE u32 bin(Acc z) const { return top - (key(z) >> shift); }

    static FUSED_INLINE Select start(Acc low, Acc high, u64 wanted) {
        Select select = {low, high, wanted, 0};
        // Keys crowd around 0, so a range near it would leave most scores in one bin. An offset spaces them evenly.
        const Acc size = fmax(fabs(low), fabs(high));
        if (key_of(high) - key_of(low) > Key(4) << MANTISSA_BITS && size > 1e-30f && size < 1e30f)
            select.offset = 6 * value_of(key_of(size) >> MANTISSA_BITS << MANTISSA_BITS);
        select.fit_bins();
        return select;
    }

    // By a whole warp, with two bins in each lane. The keys of the scores differ only above `unused_bits`.
    template <class F>
    FUSED_INLINE Select next(ulonglong2 bins, Extremes<Key> seen, int unused_bits, F amount_of) const {
        const u64 through = inclusive_scan(bins.x + bins.y);
        const int owner = first_lane(through >= wanted);
        if (owner < 0) return {low, low};
        const bool is_second = through - bins.y < wanted;
        const Key start = top - __shfl_sync(~0u, 2 * threadIdx.x + is_second, owner) << shift;
        const u64 amount = __shfl_sync(~0u, is_second ? bins.y : bins.x, owner);
        const u64 above = __shfl_sync(~0u, is_second ? through : through - bins.y, owner) - amount;

        // The key before that of 0 is −0's, which compares equal to it.
        const auto edge = [&](Key key) { return offset == 0 ? key : key_of(value_of(key) - offset); };
        const Key end = edge(start + (Key(1) << shift)), last = end - 1 - (end == key_of(Acc(0)));
        const Key lowest = max(edge(start), seen.low), highest = min(last, seen.high);
        Select select = {value_of(lowest), value_of(highest), wanted - above, 0};

        // It is done if the bin has one score, or if even its lowest is needed. The margin is for exp2's error.
        const u64 least = amount_of(select.low);
        if (lowest >> unused_bits == highest >> unused_bits || amount - (least - (least >> 16)) < select.wanted)
            select.high = select.low;
        select.fit_bins();
        return select;
    }

  private:
    FUSED_INLINE void fit_bins() {
        const Key first = key(high), last = key(low);
        shift = max(bit_width(first - last) - bit_width(u32(BINS - 1)), 0);
        shift += (first >> shift) - (last >> shift) >= BINS;
        top = first >> shift;
    }
};

}  // namespace fused::sample
