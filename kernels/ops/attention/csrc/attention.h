// Paged attention. Queries that read the same KV head share the work of unpacking each page. A query's sums still have
// one order, page by page, whichever queries it runs with.
#pragma once

#include <cmath>
#include <functional>
#include <vector>

#include "batch.h"
#include "thread_pool.h"
#include "kv_cache.h"
#include "simd.h"

constexpr int PAGE_VECTORS = PAGE_TOKENS / LANES;
constexpr int MAX_QUERIES = 96;  // At most this many queries share an unpacked page.

// One head of one token, and the state of its online softmax.
struct Query {
    const float* values;
    float* out;
    int64_t first, length;  // The query sees the positions in [first, length).
    Floats* sums;  // These are the weighted sums of values, relative to `highest`.
    float highest, weight;
    const float* sink;
};

// One KV head's part of a page, in float32. The keys are stored by dimension, and the values by token.
struct Page {
    Floats *keys, *values;
    int64_t size, vectors;  // A head has `size` dimensions, which fill this many vectors.

    template <class Stored>
    void unpack(const uint8_t* stored_keys, const uint8_t* stored_values, int64_t tokens) const {
        for (int64_t first = 0; first < tokens; first += LANES) {
            for (int64_t v = 0; v < size / LANES; v++)
                unpack_square<Stored>(stored_keys, stored_values, first, v, LANES);
            if (size % LANES) unpack_square<Stored>(stored_keys, stored_values, first, size / LANES, size % LANES);
        }
    }

    // Unpacks LANES tokens from `first` on, for the `width` dimensions of vector v.
    template <class Stored>
    INLINE void unpack_square(const uint8_t* stored_keys, const uint8_t* stored_values, int64_t first, int64_t v,
                              int64_t width) const {
        Page page = *this;  // A copy cannot be overwritten, so it stays in registers.
        Floats square[LANES];
        UNROLL for (int i = 0; i < LANES; i++) {
            int64_t at = ((first + i) * page.size + v * LANES) * (sizeof(Stored) / LANES);
            square[i] = to_floats(load<Stored>(stored_keys + at, width));
            page.values[(first + i) * page.vectors + v] = to_floats(load<Stored>(stored_values + at, width));
        }
        transpose(square);
        UNROLL for (int i = 0; i < LANES; i++) page.keys[(v * LANES + i) * PAGE_VECTORS + first / LANES] = square[i];
    }
};

// Computes sums[q][v] += factors[q][i] * rows[i][v] for each i in [first, last), and for v from `v` up to `width`.
template <int QUERIES, int VECTORS = REGISTERS / 8>
void accumulate(Floats* const* sums, const float* const* factors, const Floats* rows, int64_t width, int64_t first,
                int64_t last, int64_t v = 0) {
    for (; v + VECTORS <= width; v += VECTORS) {
        Floats held[QUERIES][VECTORS];
        UNROLL for (int q = 0; q < QUERIES; q++)
            UNROLL for (int j = 0; j < VECTORS; j++) held[q][j] = sums[q][v + j];
        for (int64_t i = first; i < last; i++)
            UNROLL for (int j = 0; j < VECTORS; j++) {
                Floats row = in_register(rows[i * width + v + j]);
                UNROLL for (int q = 0; q < QUERIES; q++)
                    held[q][j] = multiply_add(splat(factors[q][i]), row, held[q][j]);
            }
        UNROLL for (int q = 0; q < QUERIES; q++)
            UNROLL for (int j = 0; j < VECTORS; j++) sums[q][v + j] = held[q][j];
    }
    if constexpr (VECTORS > 1)
        if (width % VECTORS) accumulate<QUERIES, 1>(sums, factors, rows, width, first, last, v);
}

// Turns a page's scores into softmax weights, masks those outside [past, seen), and rescales the query's sums.
INLINE void weigh(Query& query, Floats* scores, int64_t past, int64_t seen, float scale, int64_t vectors) {
    UNROLL for (int v = 0; v < PAGE_VECTORS; v++) scores[v] *= scale;
    for (int64_t token = 0; token < past; token++) scores[token / LANES][token % LANES] = -INFINITY;
    for (int64_t token = seen; token < PAGE_TOKENS; token++) scores[token / LANES][token % LANES] = -INFINITY;
    Floats tops = splat(query.highest), weights{};
    UNROLL for (int v = 0; v < PAGE_VECTORS; v++) tops = larger(scores[v], tops);
    float highest = largest(tops);
    for (int v = 0; v < PAGE_VECTORS; v++) weights += scores[v] = exponential(scores[v] - highest);
    Floats shrink = exponential(splat(query.highest - highest));
    for (int64_t v = 0; v < vectors; v++) query.sums[v] *= shrink;
    query.weight = query.weight * shrink[0] + total(weights);
    query.highest = highest;
}

// The page starts at position `start`, and every query sees some of it.
template <int QUERIES = 4>
void attend_page(Query* queries, int64_t count, const Page& page, int64_t start, float scale) {
    for (; count >= QUERIES; count -= QUERIES, queries += QUERIES) {
        Floats scores[QUERIES][PAGE_VECTORS] = {}, *sums[QUERIES];
        const float* factors[QUERIES];
        for (int q = 0; q < QUERIES; q++) sums[q] = scores[q], factors[q] = queries[q].values;
        accumulate<QUERIES>(sums, factors, page.keys, PAGE_VECTORS, 0, page.size);
        int64_t seen[QUERIES];
        for (int q = 0; q < QUERIES; q++) {
            seen[q] = std::min<int64_t>(PAGE_TOKENS, queries[q].length - start);
            weigh(queries[q], scores[q], queries[q].first - start, seen[q], scale, page.vectors);
            sums[q] = queries[q].sums, factors[q] = (const float*)scores[q];
        }
        // A weight of zero would not hide a later value that is infinite.
        int64_t seen_by_all = *std::min_element(seen, seen + QUERIES);
        accumulate<QUERIES>(sums, factors, page.values, page.vectors, 0, seen_by_all);
        for (int q = 0; q < QUERIES; q++)
            if (seen[q] > seen_by_all)
                accumulate<1>(sums + q, factors + q, page.values, page.vectors, seen_by_all, seen[q]);
    }
    if constexpr (QUERIES > 1)
        if (count) attend_page<QUERIES - 1>(queries, count, page, start, scale);
}

// The queries must belong to one sequence, be in order, and read the same KV head.
inline void attend_together(Query* queries, int64_t count, const Cache& cache, const int32_t* pages, int64_t head,
                            float scale) {
    int64_t vectors = divide_up(cache.size, LANES), length = queries[count - 1].length;
    thread_local std::vector<Floats> scratch;
    scratch.resize((2 * PAGE_TOKENS + MAX_QUERIES) * vectors);
    Page page{scratch.data(), scratch.data() + PAGE_TOKENS * vectors, cache.size, vectors};
    Floats* sums = page.values + PAGE_TOKENS * vectors;
    std::fill_n(sums, count * vectors, Floats{});
    for (int64_t q = 0; q < count; q++) queries[q].sums = sums + q * vectors;
    pages += queries->first / PAGE_TOKENS;
    int64_t begun = 0, finished = 0;
    for (int64_t start = queries->first / PAGE_TOKENS * PAGE_TOKENS; start < length; start += PAGE_TOKENS, pages++) {
        uint8_t *keys = cache.at(*pages, Cache::KEYS, head), *values = cache.at(*pages, Cache::VALUES, head);
        int64_t tokens = std::min<int64_t>(PAGE_TOKENS, length - start);
        if (cache.bits < 16) {
            thread_local std::vector<float> plain;
            plain.resize(2 * PAGE_TOKENS * cache.size);
            float *plain_keys = plain.data(), *plain_values = plain_keys + PAGE_TOKENS * cache.size;
            QuantisedPage{keys, cache.size, cache.bits}.read(tokens, plain_keys);
            QuantisedPage{values, cache.size, cache.bits}.read(tokens, plain_values);
            keys = (uint8_t*)plain_keys, values = (uint8_t*)plain_values;
        }
        if (cache.bits == 16) page.unpack<Halves>(keys, values, tokens);
        else page.unpack<Floats>(keys, values, tokens);
        while (queries[finished].length <= start) finished++;
        while (begun < count && queries[begun].first < start + PAGE_TOKENS) begun++;
        attend_page(queries + finished, begun - finished, page, start, scale);
    }
    for (Query* query = queries; query < queries + count; query++) {
        if (query->sink) query->weight += std::exp(*query->sink - query->highest);
        for (int64_t v = 0; v < vectors; v++)
            store(query->out + v * LANES, query->sums[v] / query->weight, cache.size - v * LANES);
    }
}

// Returns false, and does nothing, if a span lies outside the batch or the cache, or is out of order.
EXPORT bool paged_attention(Pool* pool, const float* queries, int64_t heads, const Cache* cache, const Batch* batch,
                            float scale, int64_t window, bool causal, int64_t earliest, const int32_t* last_visible,
                            const float* sinks, float* out) {
    // A KV head's queries are numbered token by token, with `group` for each token.
    struct Task {
        int64_t head, first, last, span_end;
    };
    std::vector<Task> tasks;
    int64_t group = cache->heads ? heads / cache->heads : 0, size = cache->size, longest = 0;
    int64_t share = std::clamp<int64_t>(batch->rows * heads / pool->threads, 1, MAX_QUERIES);
    for (const int32_t* span = batch->spans; span < batch->spans + 2 * batch->span_count; span += 2) {
        int64_t first = span[0], last = first + span[1];
        if (span[1] && (first < 0 || last > batch->rows)) return false;
        while (last > first && batch->positions[last - 1] < 0) last--;
        if (last <= first) continue;
        const int32_t* positions = batch->positions;
        if (positions[first] < earliest || !std::is_sorted(positions + first, positions + last)) return false;
        if (!in_cache(*batch, *cache, last - 1, 0)) return false;
        if (last_visible && !(std::is_sorted(last_visible + first, last_visible + last) && last_visible[last - 1] == positions[last - 1] &&
                              std::equal(positions + first, positions + last, last_visible + first, std::less_equal())))
            return false;
        if (std::count(batch->slots + first, batch->slots + last, batch->slots[first]) != last - first) return false;
        longest = std::max<int64_t>(longest, positions[last - 1] + 1);
        for (int64_t head = 0; head < cache->heads; head++)
            for (int64_t q = first * group; q < last * group; q += share)
                tasks.push_back({head, q, std::min(q + share, last * group), positions[last - 1] + 1});
    }
    std::fill_n(out, batch->rows * heads * size, 0.0f);
    pool->run(tasks.size(), longest * size, [&](int64_t first, int64_t last) {
        for (const Task* task = tasks.data() + first; task < tasks.data() + last; task++) {
            Query together[MAX_QUERIES];
            for (int64_t q = task->first; q < task->last; q++) {
                int64_t row = q / group, at = (row * heads + task->head * group + q % group) * size;
                int64_t next = batch->positions[row] + 1, from = std::max(earliest, window ? next - window : 0);
                int64_t length = last_visible ? last_visible[row] + 1 : causal ? next : task->span_end;
                const float* sink = sinks ? sinks + task->head * group + q % group : nullptr;
                together[q - task->first] = {queries + at, out + at, from, length, nullptr, -INFINITY, 0, sink};
            }
            const int32_t* pages = batch->pages(task->first / group);
            attend_together(together, task->last - task->first, *cache, pages, task->head, scale);
        }
    });
    return true;
}
