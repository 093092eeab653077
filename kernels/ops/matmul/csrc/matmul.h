// Packing, embedding lookup and matmuls for whole matrices.
#pragma once

#include <vector>

#include "activation.h"
#include "thread_pool.h"
#include "tile.h"

struct Format {
    const char* name;
    bool quantised;
    decltype(&interleave<F32>) interleave_tile;
    decltype(&multiply_tile<F32>) multiply;
    decltype(&dequantise_row<F32>) dequantise;
};

#define FORMAT(Type) {#Type, Type::GROUP != 1, interleave<Type>, multiply_tile<Type>, dequantise_row<Type>}
const Format FORMATS[] = {
    FORMAT(F32),     FORMAT(F16),    FORMAT(BF16),   FORMAT(F8_E4M3), FORMAT(Q4_0),  FORMAT(Q4_1),
    FORMAT(Q5_0),    FORMAT(Q5_1),   FORMAT(Q8_0),   FORMAT(Q2_K),    FORMAT(Q3_K),  FORMAT(Q4_K),
    FORMAT(Q5_K),    FORMAT(Q6_K),   FORMAT(IQ4_NL), FORMAT(IQ4_XS),  FORMAT(MXFP4), FORMAT(NVFP4),
    FORMAT(IQ2_XXS), FORMAT(IQ2_XS), FORMAT(IQ2_S),  FORMAT(IQ3_XXS), FORMAT(IQ3_S),   FORMAT(IQ1_S),
    FORMAT(IQ1_M),   FORMAT(Q2_0),
    FORMAT(INT4_G32), FORMAT(INT4_G64), FORMAT(INT4_G128), FORMAT(INT8_G32), FORMAT(INT8_G128),
    FORMAT(FP8_G32),  FORMAT(FP8_G128),
};

// Rows of one format. Whole tiles come first. The remaining rows stay as the file has them, because padding would take
// memory.
struct Part {
    const Format* format;
    uint8_t* data;
    int64_t rows, columns, row_bytes;
    float scale;

    int64_t tiles() const { return divide_up(rows, LANES); }

    // The result is valid until this thread's next call.
    const uint8_t* tile(int64_t index) const {
        const uint8_t* start = data + index * LANES * row_bytes;
        if ((index + 1) * LANES <= rows) return start;
        thread_local std::vector<uint8_t> last;
        last.resize(LANES * row_bytes);
        format->interleave_tile(start, rows % LANES, row_bytes, last.data());
        return last.data();
    }

    void multiply(int64_t index, Inputs x, int64_t count, Floats* out) const {
        format->multiply(tile(index), x, count, out);
        for (int64_t r = 0; r < count; r++) out[r] *= scale;
    }

    void read_row(int64_t row, float* out) const {
        format->dequantise(tile(row / LANES), row % LANES, columns, out);
        for (int64_t i = 0; i < columns; i++) out[i] *= scale;
    }
};

// Rows of x go in batches that stay in a core's own cache, but are long enough to repay reading the weights again.
constexpr int64_t BATCH_BYTES = 512 << 10, MIN_BATCH = 32, MAX_BATCH = 128;

// Calls body(inputs, first row, row count) for each batch.
template <class Body>
void each_batch(Pool& pool, const Part* parts, int64_t part_count, const float* x, int64_t rows, const Body& body) {
    int64_t columns = parts->columns, blocks = columns / 32;
    bool quantised = std::any_of(parts, parts + part_count, [](const Part& part) { return part.format->quantised; });
    int64_t row_bytes = std::max<int64_t>(1, quantised ? blocks * sizeof(Rounded) : columns * sizeof(float));
    int64_t batch = std::clamp(BATCH_BYTES / row_bytes / TOGETHER * TOGETHER, MIN_BATCH, MAX_BATCH);
    thread_local std::vector<Rounded> scratch;
    scratch.resize(std::max<size_t>(scratch.size(), std::min(batch, rows) * blocks));
    Rounded* rounded = scratch.data();
    for (int64_t row = 0; row < rows; row += batch, x += batch * columns) {
        int64_t count = std::min(batch, rows - row);
        if (quantised)
            pool.run(count, columns, [&](int64_t first, int64_t last) {
                for (int64_t block = first * blocks; block < last * blocks; block++)
                    round_to_bytes(x + 32 * block, rounded + block);
            });
        body(Inputs{x, rounded, columns}, row, count);
    }
}

EXPORT const Format* find_format(const char* name) {
    for (const Format& format : FORMATS)
        if (!strcmp(format.name, name)) return &format;
    return nullptr;
}

EXPORT void pack(Pool* pool, const Part* part, const uint8_t* file_rows) {
    int64_t tile_bytes = LANES * part->row_bytes, tiled = part->rows / LANES * tile_bytes;
    pool->run(part->rows / LANES, tile_bytes, [&](int64_t first, int64_t last) {
        for (int64_t at = first * tile_bytes; at < last * tile_bytes; at += tile_bytes)
            part->format->interleave_tile(file_rows + at, LANES, part->row_bytes, part->data + at);
    });
    std::copy(file_rows + tiled, file_rows + part->rows * part->row_bytes, part->data + tiled);
}

EXPORT void embed(const Part* table, const int32_t* tokens, int64_t count, int64_t first, float* out) {
    for (int64_t i = 0; i < count; i++, out += table->columns) {
        int64_t row = tokens[i] - first;
        if (row < 0 || row >= table->rows) std::fill_n(out, table->columns, 0.0f);
        else table->read_row(row, out);
    }
}

EXPORT void linear(Pool* pool, const Part* parts, int64_t part_count, const float* x, int64_t rows, float* out) {
    int64_t tiles = 0, width = 0;
    for (int64_t i = 0; i < part_count; i++) tiles += parts[i].tiles(), width += parts[i].rows;
    each_batch(*pool, parts, part_count, x, rows, [&](Inputs inputs, int64_t row, int64_t count) {
        pool->run(tiles, count * inputs.columns, [&](int64_t first, int64_t last) {
            Floats sums[MAX_BATCH];
            for (int64_t index = first; index < last; index++) {
                const Part* part = parts;
                int64_t tile = index;
                float* to = out + row * width;
                for (; tile >= part->tiles(); part++) tile -= part->tiles(), to += part->rows;
                part->multiply(tile, inputs, count, sums);
                for (int64_t r = 0; r < count; r++)
                    store(to + r * width + tile * LANES, sums[r], part->rows - tile * LANES);
            }
        });
    });
}

EXPORT void gated_linear(Pool* pool, const Part* parts, const float* x, int64_t rows, float slope, float cubic,
                         float limit, float* out) {
    const Part &gate = parts[0], &up = parts[1];
    const Activation activate{slope, cubic, limit};
    each_batch(*pool, parts, 2, x, rows, [&](Inputs inputs, int64_t row, int64_t count) {
        pool->run(gate.tiles(), 2 * count * inputs.columns, [&](int64_t first, int64_t last) {
            Floats gates[MAX_BATCH], ups[MAX_BATCH];
            for (int64_t tile = first; tile < last; tile++) {
                gate.multiply(tile, inputs, count, gates);
                up.multiply(tile, inputs, count, ups);
                for (int64_t r = 0; r < count; r++) {
                    Floats gated = activate(gates[r], ups[r]);
                    store(out + (row + r) * gate.rows + tile * LANES, gated, gate.rows - tile * LANES);
                }
            }
        });
    });
}
