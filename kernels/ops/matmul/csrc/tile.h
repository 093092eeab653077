// Operations on one tile of any weight format.
#pragma once

#include <algorithm>

#include "formats.h"

// This many tokens share each unpacked weight. Each needs two registers.
constexpr int TOGETHER = REGISTERS / 4;
constexpr int PREFETCH_BYTES = 8192;

// 32 activations as 8-bit codes. The weights' offsets multiply the sum of all, or of each half.
struct Rounded {
    int8_t codes[32];
    float scale, sum, half_sums[2];
};

INLINE void round_to_bytes(const float* __restrict x, Rounded* __restrict out) {
    int32_t largest_bits = 0;  // Compared as integers, a NaN wins and so reaches the result.
    for (int i = 0; i < 32; i++) largest_bits = std::max(largest_bits, load<int32_t>(x + i) & 0x7fffffff);
    float scale = load<float>(&largest_bits) / 127, inverse = scale > 1e-37f ? 1 / scale : 0;
    for (int i = 0; i < 32; i++) {
        float shifted = x[i] * inverse + ROUNDER;
        out->codes[i] = int8_t(load<int32_t>(&shifted));
    }
    int low = 0, high = 0;
    for (int i = 0; i < 16; i++) low += out->codes[i], high += out->codes[16 + i];
    out->scale = scale;
    out->sum = scale * (low + high);
    out->half_sums[0] = scale * low;
    out->half_sums[1] = scale * high;
}

// Rows of activations, both exact for float weights and rounded for quantised ones.
struct Inputs {
    const float* exact;
    const Rounded* rounded;
    int64_t columns;

    Inputs from(int64_t row) const { return {exact + row * columns, rounded + row * (columns / 32), columns}; }
};

template <class Type>
INLINE Block block_at(const uint8_t* tile, int64_t column) {
    return {tile + uint64_t(column) / Type::SIZE * Type::BYTES * LANES};
}

// With one row, loads already run far enough ahead to keep memory busy.
template <int ROWS, int BYTES>
INLINE void prefetch_past(const uint8_t* reading) {
    if (ROWS == 1) return;
    UNROLL for (int at = 0; at < BYTES; at += 64) __builtin_prefetch(reading + PREFETCH_BYTES + at, 0, 2);
}

// Nothing in a token's sum depends on ROWS, here or below. That makes the results independent of the batch.
template <class Type, int ROWS>
INLINE void multiply_quantised(const uint8_t* tile, Inputs x, Floats* out) {
    constexpr int GROUPS = Type::SIZE / Type::GROUP, GROUP_BYTES = Type::BYTES * LANES / GROUPS;
    Floats sums[ROWS] = {};
    for (int64_t column = 0; column < x.columns; column += Type::SIZE) {
        Block block = block_at<Type>(tile, column);
        auto add_group = [&](int g) __attribute__((always_inline)) {
            prefetch_past<ROWS, GROUP_BYTES>(block.bytes + g * GROUP_BYTES);
            const Rounded* inputs = x.rounded + (column >> 5) + g * Type::GROUP / 32;
            int64_t stride = x.columns >> 5;
            int start = g * Type::GROUP % 32;
            Ints dots[ROWS] = {};
            UNROLL for (int i = 0; i < Type::GROUP; i += 4) {
                Words codes = Type::codes(block, g, i);
                UNROLL for (int r = 0; r < ROWS; r++) {
                    int32_t four = load<int32_t>(inputs[r * stride].codes + start + i);
                    dots[r] = add_dot<Type::SIGNED>(dots[r], codes, four);
                }
            }
            auto [scale, offset] = Type::scaling(block, g);
            if (Type::SIGNED && DOT_BIAS) offset -= scale * float(DOT_BIAS);
            UNROLL for (int r = 0; r < ROWS; r++) {
                const Rounded& input = inputs[r * stride];
                Floats shift = offset * (Type::GROUP == 32 ? input.sum : input.half_sums[start / 16]);
                sums[r] += multiply_add(to_floats(dots[r]), scale * input.scale, shift);
            }
        };
        if constexpr (ROWS == 1 && !Type::GATHERS) {  // Unpacking dominates, and is cheaper with constant shifts.
            UNROLL for (int g = 0; g < GROUPS; g++) add_group(g);
        } else {
            _Pragma("GCC unroll 1") for (int g = 0; g < GROUPS; g++) add_group(g);
        }
    }
    UNROLL for (int r = 0; r < ROWS; r++) out[r] = sums[r];
}

// Summing in stretches keeps rounding errors small, and lets one stretch start before the last has ended.
template <class Type, int ROWS>
INLINE void multiply_floats(const uint8_t* tile, Inputs x, Floats* out) {
    constexpr int STRETCH = 16;
    Floats sums[ROWS] = {};
    auto add_stretch = [&](int64_t first, int64_t count) __attribute__((always_inline)) {
        Floats partial[ROWS] = {};
        prefetch_past<ROWS, STRETCH * Type::BYTES * LANES>(block_at<Type>(tile, first).bytes);
        _Pragma("GCC unroll 4") for (int64_t column = first; column < first + count; column++) {
            Floats weights = Type::value(block_at<Type>(tile, column));
            UNROLL for (int r = 0; r < ROWS; r++)
                partial[r] = multiply_add(weights, splat(x.exact[r * x.columns + column]), partial[r]);
        }
        UNROLL for (int r = 0; r < ROWS; r++) sums[r] += partial[r];
    };
    int64_t column = 0;
    for (; column + STRETCH <= x.columns; column += STRETCH) add_stretch(column, STRETCH);
    for (; column < x.columns; column++) add_stretch(column, 1);
    UNROLL for (int r = 0; r < ROWS; r++) out[r] = sums[r];
}

template <class Type, int ROWS>
INLINE void multiply_scaled_floats(const uint8_t* tile, Inputs x, Floats* out) {
    constexpr int STRETCH = 16;
    Floats sums[ROWS] = {};
    for (int64_t first = 0; first < x.columns; first += STRETCH) {
        Block block = block_at<Type>(tile, first);
        int start = uint64_t(first) % Type::SIZE;
        Floats partial[ROWS] = {};
        prefetch_past<ROWS, STRETCH * LANES>(block.bytes + start * LANES);
        _Pragma("GCC unroll 2") for (int pair = 0; pair < STRETCH; pair += 2) UNROLL for (int i = 0; i < 2; i++) {
            Floats weights = Type::value({block.bytes + (start + pair) * LANES}, i);
            UNROLL for (int r = 0; r < ROWS; r++)
                partial[r] = multiply_add(weights, splat(x.exact[r * x.columns + first + pair + i]), partial[r]);
        }
        UNROLL for (int r = 0; r < ROWS; r++) sums[r] = multiply_add(partial[r], Type::scale(block), sums[r]);
    }
    UNROLL for (int r = 0; r < ROWS; r++) out[r] = sums[r];
}

// out[r] is the product of row r of `x` with each row of the tile.
template <class Type, int ROWS = TOGETHER>
__attribute__((noinline)) void multiply_tile(const uint8_t* tile, Inputs x, int64_t rows, Floats* out) {
    for (; rows >= ROWS; rows -= ROWS, x = x.from(ROWS), out += ROWS) {
        if constexpr (Type::SIZE == 1) multiply_floats<Type, ROWS>(tile, x, out);
        else if constexpr (Type::GROUP == 1) multiply_scaled_floats<Type, ROWS>(tile, x, out);
        else multiply_quantised<Type, ROWS>(tile, x, out);
    }
    if constexpr (ROWS > 1)
        if (rows) multiply_tile<Type, ROWS / 2>(tile, x, rows, out);
}

template <class Type>
void dequantise_row(const uint8_t* tile, int lane, int64_t columns, float* out) {
    for (int64_t column = 0; column < columns; column += Type::GROUP) {
        Block block = block_at<Type>(tile, column);
        if constexpr (Type::SIZE == 1) {
            out[column] = Type::value(block)[lane];
        } else if constexpr (Type::GROUP == 1) {
            out[column] = Type::value(block, column % Type::SIZE)[lane] * Type::scale(block)[lane];
        } else {
            int g = column % Type::SIZE / Type::GROUP;
            auto [scale, offset] = Type::scaling(block, g);
            _Pragma("GCC unroll 1") for (int i = 0; i < Type::GROUP; i += 4) {
                uint32_t codes = Type::codes(block, g, i)[lane];
                for (int j = 0; j < 4; j++) out[column + i + j] = int8_t(codes >> 8 * j) * scale[lane] + offset[lane];
            }
        }
    }
}

// Makes a tile from rows as a file holds them. Lanes past `rows` repeat the last.
template <class Type>
void interleave(const uint8_t* from, int64_t rows, int64_t row_bytes, uint8_t* tile) {
    for (int64_t block = 0; block < row_bytes; block += Type::BYTES)
        for (int lane = 0; lane < LANES; lane++) {
            const uint8_t* source = from + std::min<int64_t>(lane, rows - 1) * row_bytes + block;
            auto copy = [&](int first, int last, int size) {
                for (int at = first; at < last; at += size)
                    memcpy(tile + (block + at) * LANES + lane * size, source + at, size);
            };
            copy(0, Type::WORDS_FROM, 2 - Type::BYTES % 2);
            for (int at = Type::WORDS_FROM; at < Type::WORDS_TO; at += 4) {
                uint32_t word = Type::stored(load<uint32_t>(source + at), at);
                memcpy(tile + (block + at) * LANES + lane * 4, &word, 4);
            }
            copy(Type::WORDS_TO, Type::BYTES, 2);
        }
}
