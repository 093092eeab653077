// RMS norm.
#pragma once

#include <cmath>

#include "pool.h"
#include "simd.h"

// `out` may be `x`.
inline void rms_norm(const float* x, const float* weight, int64_t width, float epsilon, float* out) {
    Floats squares{};
    for (int64_t i = 0; i < width; i += LANES) {
        Floats values = load<Floats>(x + i, width - i);
        squares = multiply_add(values, values, squares);
    }
    float inverse = 1 / std::sqrt(total(squares) / width + epsilon);
    for (int64_t i = 0; i < width; i++) out[i] = x[i] * inverse * weight[i];
}

EXPORT void add_norm(Pool* pool, float* residual, const float* delta, const float* weight, int64_t rows,
                         int64_t width, float epsilon, float* out) {
    pool->run(rows, width, [=](int64_t first, int64_t last) {
        for (int64_t at = first * width; at < last * width; at += width) {
            if (delta)
                for (int64_t i = at; i < at + width; i++) residual[i] += delta[i];
            rms_norm(residual + at, weight, width, epsilon, out + at);
        }
    });
}
