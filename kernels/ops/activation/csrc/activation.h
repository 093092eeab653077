// The gated activations.
#pragma once

#include "thread_pool.h"
#include "simd.h"

INLINE Floats times_sigmoid(Floats x, Floats gates) { return x / (1 + exponential(-gates)); }

// See `Activation` in interface.py.
struct Activation {
    float slope, cubic, limit;

    Floats operator()(Floats gates, Floats ups) const {
        gates = gates > limit ? splat(limit) : gates;
        ups = ups > limit ? splat(limit) : ups < -limit ? splat(-limit) : ups;
        return times_sigmoid(gates, gates * (slope + cubic * gates * gates)) * ups;
    }
};

EXPORT void gelu_gate(Pool* pool, const float* x, const float* gates, int64_t count, float scale, float slope, float cubic,
                      float limit, float* out) {
    const Activation activate{slope, cubic, limit};
    pool->run(divide_up(count, LANES), 10, [=](int64_t first, int64_t last) {
        for (int64_t i = first * LANES; i < last * LANES; i += LANES)
            store(out + i, activate(load<Floats>(gates + i, count - i) * scale, load<Floats>(x + i, count - i)), count - i);
    });
}

EXPORT void sigmoid_gate(Pool* pool, const float* x, const float* gates, int64_t count, float* out) {
    pool->run(divide_up(count, LANES), 10, [=](int64_t first, int64_t last) {
        for (int64_t i = first * LANES; i < last * LANES; i += LANES)
            store(out + i, times_sigmoid(load<Floats>(x + i, count - i), load<Floats>(gates + i, count - i)), count - i);
    });
}
