// The RMS norms.
#pragma once

#include <cmath>
#include <vector>

#include "thread_pool.h"
#include "simd.h"

// `out` may be `x`, and `weight` may be null.
inline void rms_norm(const float* x, const float* weight, int64_t width, float epsilon, float* out) {
    Floats squares{};
    for (int64_t i = 0; i < width; i += LANES) {
        Floats values = load<Floats>(x + i, width - i);
        squares = multiply_add(values, values, squares);
    }
    float inverse = 1 / std::sqrt(total(squares) / width + epsilon);
    for (int64_t i = 0; i < width; i++) out[i] = x[i] * inverse * (weight ? weight[i] : 1);
}

EXPORT void add_rms_norm(Pool* pool, float* residual, const float* delta, const float* weight, int64_t rows,
                         int64_t width, float epsilon, float* out) {
    pool->run(rows, width, [=](int64_t first, int64_t last) {
        for (int64_t at = first * width; at < last * width; at += width) {
            if (delta)
                for (int64_t i = at; i < at + width; i++) residual[i] += delta[i];
            rms_norm(residual + at, weight, width, epsilon, out + at);
        }
    });
}

struct PostNormWeights {
    const float *norm, *output_norms, *scale;
};

// `out` is [norms, tokens, width]. `second` is read only with `output_norms`.
EXPORT void post_norm_add(Pool* pool, float* residual, const float* term, const float* second, const PostNormWeights* post_norm,
                          const float* weights, int64_t norms, int64_t rows, int64_t width, float epsilon, float* out) {
    pool->run(rows, 4 * width, [=](int64_t first, int64_t last) {
        std::vector<float> scratch(2 * width);
        float *delta = scratch.data(), *other = delta + width, scale = post_norm->scale ? *post_norm->scale : 1;
        for (int64_t at = first * width; at < last * width; at += width) {
            if (post_norm->output_norms) {
                rms_norm(term + at, post_norm->output_norms, width, epsilon, delta);
                rms_norm(second + at, post_norm->output_norms + width, width, epsilon, other);
                for (int64_t i = 0; i < width; i++) delta[i] += other[i];
            }
            rms_norm(post_norm->output_norms ? delta : term + at, post_norm->norm, width, epsilon, delta);
            for (int64_t i = 0; i < width; i++) residual[at + i] = (residual[at + i] + delta[i]) * scale;
            for (int64_t n = 0; n < norms; n++)
                rms_norm(residual + at, weights + n * width, width, epsilon, out + n * rows * width + at);
        }
    });
}
