// The k largest logits of a row in order, by one threadgroup.
//
// If the row's chunks are ranked by their max, with ties to the earlier, the top k logits lie in the top k chunks. So it
// finds those from CHUNK_MAXIMA, and then reads only them.

namespace fused {

// A logit and its id, or a chunk's max and its first id.
struct Candidate {
    float value;
    uint id;

    METAL_FUNC bool beats(Candidate other) const {
        return value > other.value || (value == other.value && id < other.id);
    }
};

// The best k of a stream. It collects what beats the bar, and when it is full, a sort raises the bar.
struct Best {
    threadgroup atomic_uint* count;
    threadgroup uint* list;
    Candidate bar;
    // What `count` was at the last barrier.
    uint len;

    METAL_FUNC void clear(thread const Context& cx) {
        if (cx.thread_index == 0) atomic_store_explicit(count, 0u, memory_order_relaxed);
        len = 0;
        threadgroup_barrier(mem_flags::mem_threadgroup);
    }

    // Every thread offers one candidate.
    METAL_FUNC void offer(thread const Context& cx, Candidate own) {
        const uint capacity = cx.options().top_k_capacity;
        for (bool is_waiting = true;; sort(cx)) {
            if (is_waiting && own.beats(bar)) {
                const uint place = atomic_fetch_add_explicit(count, 1u, memory_order_relaxed);
                is_waiting = place >= capacity;
                if (!is_waiting) write_state(list, place, own);
            }
            // All threads must read one count, after these additions and before the next.
            threadgroup_barrier(mem_flags::mem_threadgroup);
            const uint wanted = atomic_load_explicit(count, memory_order_relaxed);
            threadgroup_barrier(mem_flags::mem_threadgroup);
            len = min(wanted, capacity);
            if (wanted <= capacity) return;
        }
    }

    // A bitonic sort. Each comparison puts the better first, so the missing end of the list needs no padding.
    METAL_FUNC void sort(thread const Context& cx) {
        for (uint run = 1; run < len; run *= 2) {
            for (uint gap = run; gap > 0; gap /= 2) {
                for (uint pair = cx.thread_index; pair < len; pair += cx.threads) {
                    const uint a = 2 * pair - (pair & (gap - 1)), b = a ^ (gap == run ? 2 * run - 1 : gap);
                    if (b >= len) continue;
                    const Candidate first = read_state<Candidate>(list, a), second = read_state<Candidate>(list, b);
                    if (!second.beats(first)) continue;
                    write_state(list, a, second);
                    write_state(list, b, first);
                }
                threadgroup_barrier(mem_flags::mem_threadgroup);
            }
        }
        const uint k = cx.options().top_k;
        if (len >= k) bar = read_state<Candidate>(list, k - 1);
        len = min(len, k);
        if (cx.thread_index == 0) atomic_store_explicit(count, len, memory_order_relaxed);
        threadgroup_barrier(mem_flags::mem_threadgroup);
    }
};

// Threadgroup memory has room for one candidate, which holds the count; then the list, and the top k chunks.
METAL_FUNC void top_k(thread const Context& cx) {
    const ulong cols = ulong(cx.geometry().cols);
    const uint chunk = cx.options().chunk, k = cx.options().top_k, words = Words<Candidate>::COUNT;
    const Candidate none = Candidate{-INF, 0xffffffffu};
    Row row;
    row.locate(cx, cx.threadgroup_index);
    const RowView logits = row.per_row(cx, X);
    device float* maxima = cx.floats(CHUNK_MAXIMA) + long(cx.threadgroup_index) * cx.step(CHUNK_MAXIMA);

    Best best = Best{reinterpret_cast<threadgroup atomic_uint*>(cx.shared), cx.shared + words, none, 0u};
    best.clear(cx);
    for (ulong first = 0; first * chunk < cols; first += cx.threads) {
        const ulong nth = first + cx.thread_index;
        best.offer(cx, nth * chunk < cols ? Candidate{maxima[nth], uint(nth * chunk)} : none);
    }
    best.sort(cx);
    threadgroup uint* chunks = best.list + cx.options().top_k_capacity * words;
    const uint len = best.len * chunk;
    for (uint nth = cx.thread_index; nth < best.len; nth += cx.threads) {
        write_state(chunks, nth, read_state<Candidate>(best.list, nth));
    }

    // The k chunks have k logits that beat the end of the last.
    best.bar.id = uint(min(ulong(best.bar.id) + chunk, cols));
    best.clear(cx);
    for (uint first = 0; first < len && read_state<Candidate>(chunks, first / chunk).beats(best.bar);
         first += cx.threads) {
        const uint nth = first + cx.thread_index;
        const ulong id = nth < len ? ulong(read_state<Candidate>(chunks, nth / chunk).id + nth % chunk) : cols;
        // A NaN counts as −inf.
        best.offer(cx, id < cols ? Candidate{fmax(logits.get(long(id)), -INF), uint(id)} : none);
    }
    best.sort(cx);

    const FinishedRow finished = read_state<FinishedRow>(cx.words(FINISHED_ROWS), cx.threadgroup_index);
    for (uint nth = cx.thread_index; nth < k; nth += cx.threads) {
        const uint id = read_state<Candidate>(best.list, nth).id;
        cx.words(TOP_IDS)[cx.threadgroup_index * k + nth] = id;
        cx.floats(TOP_LOGPROBS)[cx.threadgroup_index * k + nth] = finished.log_probability(cx, logits.get(long(id)));
    }
}

}  // namespace fused
