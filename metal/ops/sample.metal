// One row's settings and scores: its logits after the bitmask, the bias and the penalties. A dropped token's is −inf.
// Each pass computes the scores again, since threadgroup memory cannot hold a vocabulary.

namespace fused {

// An integer that sorts as the float does, even where subnormal numbers are flushed. Both zeros have one key.
METAL_FUNC uint key_of(float value) {
    const uint bits = as_type<uint>(value), sign = 0x80000000u;
    return bits > sign ? ~bits : bits | sign;
}

METAL_FUNC float value_of(uint key) { return as_type<float>(key >= 0x80000000u ? key - 0x80000000u : ~key); }

struct Scores {
    thread const Context* cx;
    Row row;
    float settings[SETTINGS];
    uint top_k;
    bool is_valid;

    METAL_FUNC float setting(int slot) const { return settings[slot - UNIFORM]; }

    // All threads must call it.
    METAL_FUNC void start(thread const Context& context, ulong index) {
        constant Options& options = context.options();
        cx = &context;
        row.locate(context, index);
        top_k = cx->has(TOP_K) ? uint(row.per_row(context, TOP_K).get_id(0)) : options.top_k;
        is_valid = true;
        FUSED_UNROLL
        for (int nth = 0; nth < SETTINGS; ++nth) {
            const int slot = UNIFORM + nth;
            settings[nth] = cx->has(slot) ? row.per_row(context, slot).get(0) : options.settings[nth].value;
            const uint key = key_of(settings[nth]);
            is_valid &= key >= key_of(options.settings[nth].least) && key <= key_of(options.settings[nth].most);
        }
        if (options.has_lists) count_occurrences();
    }

    METAL_FUNC float at(uint id) const {
        constant Options& options = cx->options();
        if (id >= options.candidates) return -INF;
        if (cx->has(ALLOWED) && (row.per_row(*cx, ALLOWED).get_id(id / 32) >> (id % 32) & 1) == 0) return -INF;
        float z = row.per_row(*cx, X).get(id);
        if (!options.has_lists) return z;

        const uint counts = atomic_load_explicit(occurrences() + id, memory_order_relaxed) & options.count_mask;
        const uint bias =
            atomic_load_explicit(occurrences() + options.bias_plane + id, memory_order_relaxed) >> options.bias_shift;
        if (bias != 0) {
            const float value = row.per_row(*cx, BIAS_VALUES).get(bias - 1);
            z = value == -INF ? value : z + value;
        }
        if (counts != 0) z = z > 0.0f ? z / setting(REPETITION) : z * setting(REPETITION);
        return counts > 1 ? fma(-setting(FREQUENCY), float(counts / 2), z) - setting(PRESENCE) : z;
    }

    // A word for each token, as src/kernels/sample/mod.rs describes.
    METAL_FUNC device atomic_uint* occurrences() const {
        device atomic_uint* words = reinterpret_cast<device atomic_uint*>(cx->bytes(OCCURRENCES));
        return words + long(cx->threadgroup_index) * cx->step(OCCURRENCES);
    }

    METAL_FUNC void count_occurrences() const {
        constant Options& options = cx->options();
        const ulong cols = ulong(cx->geometry().cols);
        device atomic_uint* words = occurrences();
        for (long at = cx->thread_index; at < cx->step(OCCURRENCES); at += cx->threads) {
            atomic_store_explicit(words + at, 0u, memory_order_relaxed);
        }
        threadgroup_barrier(mem_flags::mem_device);
        // The last bias of a token wins. A max would lose a count, so the counts come after it.
        for (uint nth = cx->thread_index; nth < options.biases; nth += cx->threads) {
            const ulong id = ulong(row.per_row(*cx, BIAS_IDS).get_id(nth));
            const uint place = (nth + 1) << options.bias_shift;
            if (id < cols) atomic_fetch_max_explicit(words + options.bias_plane + id, place, memory_order_relaxed);
        }
        threadgroup_barrier(mem_flags::mem_device);
        for (uint nth = cx->thread_index; nth < options.prompt; nth += cx->threads) {
            const ulong id = ulong(row.per_row(*cx, PROMPT).get_id(nth));
            if (id < cols) atomic_fetch_or_explicit(words + id, 1u, memory_order_relaxed);
        }
        for (uint nth = cx->thread_index; nth < options.generated; nth += cx->threads) {
            const ulong id = ulong(row.per_row(*cx, GENERATED).get_id(nth));
            if (id < cols) atomic_fetch_add_explicit(words + id, 2u, memory_order_relaxed);
        }
        threadgroup_barrier(mem_flags::mem_device);
    }
};

}  // namespace fused
