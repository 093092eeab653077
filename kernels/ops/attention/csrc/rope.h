// RoPE, fused with the write to the KV cache.
#pragma once

#include <cmath>
#include <vector>

#include "norm.h"
#include "batch.h"
#include "kv_cache.h"

struct AttentionParams {
    const float *inv_freq, *bias, *query_norm, *key_norm;
    const int32_t *rope_positions, *rope_offsets;  // These are the batch's.
    int64_t queries, pairs, interleaved, norms_values, width;
    double rope_scale, epsilon;
};

template <int STEP>
INLINE void rotate(float* __restrict a, float* __restrict b, const float* cosines, const float* sines, int64_t pairs) {
    for (int64_t i = 0; i < pairs; i++) {
        float first = a[i * STEP], second = b[i * STEP];
        a[i * STEP] = first * cosines[i] - second * sines[i];
        b[i * STEP] = second * cosines[i] + first * sines[i];
    }
}

inline void write_entry(const float* entry, const Cache& cache, uint8_t* side, int64_t token) {
    uint8_t* to = side + token * cache.entry_bytes;
    if (cache.bits < 16) QuantisedPage{side, cache.size, cache.bits}.write(token, entry);
    else if (cache.bits == 32) memcpy(to, entry, cache.size * 4);
    else
        for (int64_t i = 0; i < cache.size; i += LANES)
            store(to + 2 * i, to_halves(load<Floats>(entry + i, cache.size - i)), cache.size - i);
}

// Returns false, and does nothing, if a token lies outside the cache.
EXPORT bool rope_and_cache(Pool* pool, const float* qkv, const AttentionParams* heads, const Cache* cache,
                           const Batch* batch, float* queries) {
    for (int64_t row = 0; row < batch->rows; row++)
        if (batch->positions[row] >= 0 && !in_cache(*batch, *cache, row, batch->positions[row])) return false;
    int64_t size = cache->size, pairs = heads->pairs, rotated = heads->queries + cache->heads;
    int64_t width = (rotated + cache->heads) * size, query_width = heads->queries * size;
    pool->run(batch->rows, width + 100 * pairs, [&](int64_t first, int64_t last) {
        std::vector<float> scratch(width + 2 * pairs);
        float *x = scratch.data(), *cosines = x + width, *sines = cosines + pairs;
        for (int64_t row = first; row < last; row++) {
            int32_t position = batch->positions[row];
            std::copy_n(qkv + row * heads->width, heads->width, x);
            if (heads->bias)
                for (int64_t i = 0; i < heads->width; i++) x[i] += heads->bias[i];
            // If no values are projected, these are the keys.
            const float* values = x + heads->width - cache->heads * size;
            for (int64_t h = 0; heads->norms_values && h < cache->heads; h++)
                rms_norm(values + h * size, nullptr, size, heads->epsilon, x + (rotated + h) * size);
            int32_t shifted = position + (heads->rope_offsets && position >= 0 ? heads->rope_offsets[batch->slots[row]] : 0);
            for (int64_t i = 0; i < pairs; i++) {
                int32_t rotary = heads->rope_positions ? heads->rope_positions[3 * row + i % 3] : shifted;
                double angle = rotary * heads->inv_freq[i];  // The product is rounded to float32, as in training.
                cosines[i] = std::cos(angle) * heads->rope_scale;
                sines[i] = std::sin(angle) * heads->rope_scale;
            }
            for (int64_t h = 0; h < rotated; h++) {
                float* head = x + h * size;
                if (const float* norm = h < heads->queries ? heads->query_norm : heads->key_norm)
                    rms_norm(head, norm, size, heads->epsilon, head);
                if (heads->interleaved) rotate<2>(head, head + 1, cosines, sines, pairs);
                else rotate<1>(head, head + pairs, cosines, sines, pairs);
            }
            std::copy_n(x, query_width, queries + row * query_width);
            if (position < 0) continue;
            int64_t page = batch->pages(row)[position / PAGE_TOKENS], token = position % PAGE_TOKENS;
            for (int64_t h = 0; h < cache->heads; h++) {
                write_entry(x + query_width + h * size, *cache, cache->at(page, Cache::KEYS, h), token);
                write_entry(x + (rotated + h) * size, *cache, cache->at(page, Cache::VALUES, h), token);
            }
        }
    });
    return true;
}
