// Sparse attention. A token's selected keys and values are gathered a page's worth at a time, for attention.h.
#pragma once

#include "attention.h"

constexpr int BLOCK_TOKENS = 4;

// Reads `tokens` tokens from this position on, which lie in one page, as float32.
inline void read_tokens(const Cache& cache, const int32_t* pages, Cache::Side side, int64_t head, int64_t position,
                        int64_t tokens, float* out) {
    uint8_t* page = cache.at(pages[position / PAGE_TOKENS], side, head);
    int64_t first = position % PAGE_TOKENS;
    if (cache.bits < 16) return QuantisedPage{page, cache.size, cache.bits}.read(tokens, out, first);
    page += first * cache.entry_bytes;
    for (int64_t i = 0; i < tokens * cache.size; i += LANES)
        store(out + i, cache.bits == 16 ? to_floats(load<Halves>(page + 2 * i)) : load<Floats>(page + 4 * i));
}

// Attends with the heads of one token that share a KV head.
inline void attend_selected(const float* values, float* out, int64_t group, const Cache& cache, const int32_t* pages,
                            int64_t head, int64_t position, const int32_t* selected, int64_t top_k, float scale) {
    int64_t size = cache.size, vectors = size / LANES, blocks = (position + 1) / BLOCK_TOKENS;
    int64_t length = std::min(blocks, top_k) * BLOCK_TOKENS + (position + 1) % BLOCK_TOKENS;
    thread_local std::vector<Floats> scratch;
    scratch.resize((4 * PAGE_TOKENS + group) * vectors);
    const auto part = [&](int index) { return scratch.data() + index * PAGE_TOKENS * vectors; };
    Page page{part(0), part(1), size, vectors};
    std::fill_n(part(4), group * vectors, Floats{});
    std::vector<Query> queries;
    for (int64_t q = 0; q < group; q++)
        queries.push_back({values + q * size, out + q * size, 0, length, part(4) + q * vectors, -INFINITY, 0, nullptr});
    for (int64_t start = 0; start < length; start += PAGE_TOKENS) {
        int64_t tokens = std::min<int64_t>(PAGE_TOKENS, length - start);
        for (int64_t key = 0; key < tokens; key += BLOCK_TOKENS) {
            int64_t rank = (start + key) / BLOCK_TOKENS, block = blocks <= top_k ? rank : rank < top_k ? selected[rank] : blocks;
            for (Cache::Side side : {Cache::KEYS, Cache::VALUES})
                read_tokens(cache, pages, side, head, block * BLOCK_TOKENS, BLOCK_TOKENS, (float*)(part(2 + side) + key * vectors));
        }
        page.unpack<Floats>((uint8_t*)part(2), (uint8_t*)part(3), tokens);
        attend_page(queries.data(), group, page, start, scale);
    }
    for (const Query& query : queries)
        for (int64_t v = 0; v < vectors; v++) store(query.out + v * LANES, query.sums[v] / query.weight);
}

// Returns false, and does nothing, if a token or a selected block lies outside the cache. `out` starts as zeros.
EXPORT bool sparse_attention(Pool* pool, const float* queries, int64_t heads, const Cache* cache, const Batch* batch,
                             const int32_t* selected, int64_t top_k, float scale, float* out) {
    for (int64_t row = 0; row < batch->rows; row++) {
        int64_t blocks = (batch->positions[row] + 1) / BLOCK_TOKENS;
        const auto outside = [&](int32_t block) { return block < 0 || block >= blocks; };
        if (batch->positions[row] >= 0 && !in_cache(*batch, *cache, row, 0)) return false;
        if (blocks > top_k && std::any_of(selected + row * top_k, selected + (row + 1) * top_k, outside)) return false;
    }
    int64_t group = heads / cache->heads;
    pool->run(batch->rows * cache->heads, top_k * BLOCK_TOKENS * cache->size, [&](int64_t first, int64_t last) {
        for (int64_t task = first; task < last; task++) {
            int64_t row = task / cache->heads, at = task * group * cache->size;
            if (batch->positions[row] >= 0)
                attend_selected(queries + at, out + at, group, *cache, batch->pages(row), task % cache->heads,
                                batch->positions[row], selected + row * top_k, top_k, scale);
        }
    });
    return true;
}
