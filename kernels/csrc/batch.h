// Where a batch's rows are in the paged cache. The structures mirror those in library.py.
#pragma once

#include <cstdint>

struct Batch {
    const int32_t *positions, *slots, *spans, *page_table;
    int64_t rows, span_count, slot_count, pages_a_slot;

    const int32_t* pages(int64_t row) const { return page_table + slots[row] * pages_a_slot; }
};
