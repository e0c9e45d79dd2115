// The addresses of a row's operands, and dispatch on dtypes that are known only at run time.
#pragma once

#include "row_view.cuh"

namespace fused {

template <class T> struct Tag {
    using Type = T;
};

// Calls `use` with the tag of a dtype that may accompany an input of type T: T itself or f32, and with `AllowHalves`
// also f16 or bf16 if T is f32.
template <class T, bool AllowHalves, class F> FUSED_INLINE void with_compatible_dtype(u32 dtype, F use) {
    if constexpr (std::is_same_v<T, f32>) {
        if constexpr (AllowHalves) {
            if (dtype == DType::F16) return use(Tag<f16>{});
            if (dtype == DType::BF16) return use(Tag<bf16>{});
        }
    } else {
        if (dtype != DType::F32) return use(Tag<T>{});
    }
    use(Tag<f32>{});
}

template <class F> FUSED_INLINE void with_float(u32 dtype, F use) {
    if (dtype == DType::F32) use(Tag<f32>{});
    else if (dtype == DType::BF16) use(Tag<bf16>{});
    else if (dtype == DType::F16) use(Tag<f16>{});
    else use(Tag<f64>{});
}

template <class F> FUSED_INLINE void with_integer(u32 dtype, F use) {
    if (dtype == DType::U32) use(Tag<u32>{});
    else if (dtype == DType::I64) use(Tag<i64>{});
    else if (dtype == DType::I32) use(Tag<int>{});
    else use(Tag<u8>{});
}

#define FUSED_TYPE(tag) typename decltype(tag)::Type

template <class Acc> FUSED_INLINE Acc read_float(const Operand& operand, i64 offset) {
    Acc value;
    with_float(operand.dtype,
               [&](auto tag) { value = Acc(Accumulator<FUSED_TYPE(tag)>(data<FUSED_TYPE(tag)>(operand)[offset])); });
    return value;
}

template <class Acc> FUSED_INLINE void write_float(const Operand& operand, i64 offset, Acc value) {
    with_float(operand.dtype, [&](auto tag) { data<FUSED_TYPE(tag)>(operand)[offset] = FUSED_TYPE(tag)(value); });
}

// Of f32 or a half.
FUSED_INLINE int bytes_log2(u32 dtype) { return dtype == DType::F32 ? 2 : 1; }

FUSED_INLINE i64 read_id(const Operand& operand, i64 offset) {
    i64 id;
    with_integer(operand.dtype, [&](auto tag) { id = data<FUSED_TYPE(tag)>(operand)[offset]; });
    return id;
}

FUSED_INLINE bool is_ignored(const i64 (&ignored)[2], i64 id) { return id == ignored[0] || id == ignored[1]; }

// A segment's coordinate in the dims of the stride table, which gives its offset in any slot.
//
// A short row has time for few instructions, so the usual job has a table of its own: three dims, in 32 bits.
struct Coord {
    // The indices along those dims, innermost first. Without that table, the two halves of the segment's number.
    u32 inner, middle, outer = 0;

    FUSED_INLINE Coord(const Geometry& geometry, u64 segment) : inner(segment), middle(segment >> 32) {
        const SmallTable& small = geometry.small_table;
        if (!small.fits) return;
        const auto divide = [&](u32 index, int dim) {
            return u64(index) * small.multipliers[dim] >> small.shifts[dim];
        };
        middle = divide(inner, 0);
        outer = divide(middle, 1);
        inner -= middle * small.sizes[0];
        middle -= outer * small.sizes[1];
    }

    // The result is garbage for an unbound slot.
    FUSED_INLINE i64 offset(const Geometry& geometry, int slot) const {
        if (geometry.small_table.fits) {
            const u32* const strides = geometry.small_table.strides + 3 * slot;
            return u64(inner) * strides[0] + u64(middle) * strides[1] + u64(outer) * strides[2];
        }
        u64 rest = inner | u64(middle) << 32, offset = 0;
        FUSED_ROLLED
        for (u32 dim = geometry.rank - 1; dim > 0; --dim) {
            const i64* const entry = geometry.table + dim * geometry.entry_words;
            const u64 quotient = rest / entry[0];
            offset += (rest - quotient * entry[0]) * entry[1 + slot];
            rest = quotient;
        }
        return offset + rest * geometry.table[1 + slot];
    }
};

// The offsets of a row in several slots at once, which takes far less code than a `Coord`. There must be no segments,
// and fewer than 2^32 rows. The slots are in ascending order.
template <int... Slots> struct RowOffsets {
    static constexpr int SLOTS[] = {Slots...};

    i64 of_slot[SLOTS[sizeof...(Slots) - 1] + 1] = {};

    FUSED_INLINE RowOffsets(const Geometry& geometry, u32 row) {
        FUSED_ROLLED
        for (u32 dim = geometry.rank - 1; dim > 0; --dim) {
            const i64* const entry = geometry.table + dim * geometry.entry_words;
            const u32 index = row % u32(entry[0]);
            row /= u32(entry[0]);
            ((of_slot[Slots] += index * entry[1 + Slots]), ...);
        }
        ((of_slot[Slots] += row * geometry.table[1 + Slots]), ...);
    }

    FUSED_INLINE i64 operator[](int slot) const { return of_slot[slot]; }
};

// One block's split of one segment of a row.
struct Row {
    u64 index;
    Coord coord;
    // Where the segment starts in the input and in the output.
    i64 offsets[2];
    // The column that `range` is relative to. It may lie before the row, to align the packs.
    i64 origin;
    Range range;

    // The `nth` next row along the innermost dim, whose stride must be 1 in the input and the output.
    FUSED_INLINE Row adjacent(int nth) const {
        Row row = *this;
        row.index += nth, row.coord.inner += nth, row.offsets[X] += nth, row.offsets[OUT] += nth;
        return row;
    }

    // The part of `range` within `[begin, end)`, which are columns of the whole row.
    FUSED_INLINE Range intersect(i64 begin, i64 end) const {
        const int first = min(max(begin - origin, i64(range.begin)), i64(range.end));
        const int last = min(max(end - origin, i64(first)), i64(range.end));
        return {first, last};
    }

    // The offset of `origin`, in a slot that has a value for each element.
    template <int N, int Slot, class Args> FUSED_INLINE i64 start(const Args& params) const {
        const i64 offset = Slot < 2 ? offsets[Slot % 2] : coord.offset(params.geometry, Slot);
        return offset + (N > 1 ? origin : origin * params[Slot].step);
    }
};

template <class T, bool Prefetch256 = false>
FUSED_INLINE RowView<T, Prefetch256> row_view(const Operand& operand, i64 start) {
    return {operand, operand.address + start * sizeof(T)};
}

// Loads an operand of a dtype compatible with T, and converts it to the accumulator type.
template <class T, bool AllowHalves, class Map>
FUSED_INLINE auto load_as_acc(const Operand& operand, i64 start, const Map& map, f32 padding = 0) {
    Fragment<Accumulator<T>, Map> acc;
    with_compatible_dtype<T, AllowHalves>(
        operand.dtype, [&](auto tag) { acc.set_all(row_view<FUSED_TYPE(tag)>(operand, start).load(map, padding)); });
    return acc;
}

// A row's output, of type T or, with `AnyDtype`, of any compatible dtype. Short rows store to the staging area in
// shared memory.
template <class T, class Map, bool AnyDtype> struct Output {
    const Operand& operand;
    i64 start;

    template <class Type = T> FUSED_INLINE RowView<Type> as() const {
        if constexpr (Map::SHORT) return {operand, __cvta_generic_to_shared(shared_memory) + start * sizeof(Type)};
        else return row_view<Type>(operand, start);
    }

    // Rounds and stores `value(u, i)` for each element.
    template <class Packs, class F> FUSED_INLINE void store(const Packs& map, F value) const {
        if constexpr (AnyDtype) {
            const auto acc = Fragment<Accumulator<T>, Packs>::of(map, value);
            with_view([&](auto output) { output.store(map, acc); });
        } else {
            as().store(map, value);
        }
    }

    FUSED_INLINE void store_one(int col, Accumulator<T> value) const {
        with_view([&](auto output) { output.template store_one<Map>(col, value); });
    }

    // Stores one value in the columns of `row` that lie outside `stored`.
    FUSED_INLINE void fill_around(Range stored, Range row, int rank, int threads_per_row, Accumulator<T> value) const {
        FUSED_ROLLED
        for (int side = 0; side < 2; ++side) {
            const Range gap = side == 0 ? Range{row.begin, stored.begin} : Range{max(stored.end, row.begin), row.end};
            if (gap.begin < gap.end)
                with_view([&](auto output) { output.template fill<Map>(gap, rank, threads_per_row, value); });
        }
    }

  private:
    template <class F> FUSED_INLINE void with_view(F use) const {
        if constexpr (AnyDtype)
            with_compatible_dtype<T, true>(operand.dtype, [&](auto tag) { use(as<FUSED_TYPE(tag)>()); });
        else use(as());
    }
};

}  // namespace fused
