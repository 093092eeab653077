// `Batch` of batch.py, in the layout of `CBatch` in cpu_library.py.
#pragma once

#include <cstdint>

struct Batch {
    const int32_t *positions, *slots, *spans, *page_table;
    int64_t rows, span_count, slot_count, pages_per_slot;

    const int32_t* pages(int64_t row) const { return page_table + slots[row] * pages_per_slot; }
};
