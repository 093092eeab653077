// The paged KV cache, in the layout that kv_cache.py describes.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "batch.h"
#include "simd.h"

constexpr int CACHE_BLOCK = 32;

// This mirrors `CCache` in cpu.py.
struct Cache {
    uint8_t* data;
    int64_t pages, heads, size, bits, entry_bytes;

    enum Side { KEYS, VALUES };

    uint8_t* at(int64_t page, Side side, int64_t head) const {
        return data + ((page * 2 + side) * heads + head) * PAGE_TOKENS * entry_bytes;
    }
};

// Returns whether the cache has the pages of a token's sequence, from position `from` to the token's own.
inline bool in_cache(const Batch& batch, const Cache& cache, int64_t row, int64_t from) {
    int64_t last = batch.positions[row] / PAGE_TOKENS;
    if (batch.slots[row] < 0 || batch.slots[row] >= batch.slot_count || last >= batch.pages_per_slot) return false;
    for (int64_t i = from / PAGE_TOKENS; i <= last; i++)
        if (batch.pages(row)[i] < 0 || batch.pages(row)[i] >= cache.pages) return false;
    return true;
}

// One KV head's keys, or its values, in one page of a q8_0 or q4_0 cache.
struct QuantisedPage {
    uint8_t* start;
    int64_t size, bits;

    uint8_t* codes(int64_t token, int64_t first) const { return start + (token * size + first) * bits / 8; }
    uint8_t* scale(int64_t token, int64_t first) const {
        return codes(PAGE_TOKENS, 0) + (token * size + first) / CACHE_BLOCK * 2;
    }
    static int shift(int i) { return i % 8 / 2 * 4 + i % 2 * 16; }

    void write(int64_t token, const float* entry) const {
        for (int64_t first = 0; first < size; first += CACHE_BLOCK) {
            const float* x = entry + first;
            float peak = *std::max_element(x, x + CACHE_BLOCK, [](float a, float b) { return fabsf(a) < fabsf(b); });
            float step = bits == 8 ? fabsf(peak) / 127 : peak / -8, inverse = step ? 1 / step : 0;
            int8_t bytes[CACHE_BLOCK];
            uint32_t words[CACHE_BLOCK / 8] = {};
            for (int i = 0; i < CACHE_BLOCK; i++) {
                float scaled = std::isfinite(x[i] * inverse) ? x[i] * inverse : 0;
                if (bits == 8) bytes[i] = int8_t(roundf(scaled));
                else words[i / 8] |= uint32_t(std::min(15, int(scaled + 8.5f))) << shift(i);
            }
            memcpy(codes(token, first), bits == 8 ? (void*)bytes : words, CACHE_BLOCK * bits / 8);
            store(scale(token, first), to_halves(splat(step)), 1);
        }
    }

    void read(int64_t tokens, float* __restrict out, int64_t from = 0) const {
        for (int64_t first = from * size; first < (from + tokens) * size; first += CACHE_BLOCK, out += CACHE_BLOCK) {
            float step = to_floats(load<Halves>(scale(0, first), 1))[0];
            const int8_t* bytes = (const int8_t*)codes(0, first);
            if (bits == 8) {
                for (int i = 0; i < CACHE_BLOCK; i++) out[i] = bytes[i] * step;
                continue;
            }
            uint32_t words[CACHE_BLOCK / 8];
            memcpy(words, bytes, sizeof words);
            for (int w = 0; w < CACHE_BLOCK / 8; w++)
                for (int i = 0; i < 8; i++) out[8 * w + i] = (int(words[w] >> shift(i) & 15) - 8) * step;
        }
    }
};
