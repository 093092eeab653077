// Where a batch's rows are in the paged cache. The structures mirror those in library.py.
#pragma once

#include <cstdint>

struct Batch {
    const int32_t *positions, *slots, *spans, *page_table;
    int64_t rows, span_count, slot_count, pages_a_slot;

    const int32_t* pages(int64_t row) const { return page_table + slots[row] * pages_a_slot; }
};

// See paged_cache.py.
struct Cache {
    uint8_t* data;
    int64_t pages, heads, size, bits, entry_bytes;

    enum Side { KEYS, VALUES };

    uint8_t* at(int64_t page, Side side, int64_t head) const {
        return data + ((page * 2 + side) * heads + head) * PAGE_TOKENS * entry_bytes;
    }
};

// Whether the cache has the pages of a row's sequence, from position `from` to the row's own.
inline bool in_cache(const Batch& batch, const Cache& cache, int64_t row, int64_t from) {
    int64_t last = batch.positions[row] / PAGE_TOKENS;
    if (batch.slots[row] < 0 || batch.slots[row] >= batch.slot_count || last >= batch.pages_a_slot) return false;
    for (int64_t i = from / PAGE_TOKENS; i <= last; i++)
        if (batch.pages(row)[i] < 0 || batch.pages(row)[i] >= cache.pages) return false;
    return true;
}
