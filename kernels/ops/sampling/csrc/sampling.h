// The sampling that reference.py defines. It does not sort the vocabulary, or make noise for tokens that cannot win.
#pragma once

#include <cmath>
#include <functional>
#include <vector>

#include "thread_pool.h"
#include "simd.h"

// These two structs are the rows of SamplerState's tensors.
struct FloatParams {
    float temperature, top_p, min_p, presence, frequency, repetition;
};
struct IntParams {
    int32_t top_k, counted_from;
    uint32_t seed_low, seed_high;
    int32_t repeat_window, count_window, temperature_last;
};

inline uint32_t mix(uint32_t word) {
    word = (word ^ word >> 16) * 0x85EBCA6B;
    word = (word ^ word >> 13) * 0xC2B2AE35;
    return word ^ word >> 16;
}

inline void penalise(float* logits, int64_t size, const int32_t* seen, int64_t length, const FloatParams& floats,
                     const IntParams& ints, int64_t first = 0) {
    auto start_of = [=](int64_t window) { return window > 0 ? std::max<int64_t>(length - window, 0) : 0; };
    int64_t repeated_from = start_of(ints.repeat_window);
    int64_t counted_from = std::max<int64_t>(ints.counted_from, start_of(ints.count_window));
    std::vector<int32_t> counts(size);
    std::vector<bool> done(size);
    auto known = [=](int32_t token) { return token >= 0 && token < size; };
    for (int64_t i = counted_from; i < length; i++)
        if (known(seen[i] - first)) counts[seen[i] - first]++;
    // The loop runs backwards, so it meets each token at its latest position.
    for (int64_t i = length - 1; i >= std::min(repeated_from, counted_from); i--) {
        int32_t token = seen[i] - first;
        if (!known(token) || done[token]) continue;
        done[token] = true;
        float logit = logits[token];
        if (i >= repeated_from) logit = logit > 0 ? logit / floats.repetition : logit * floats.repetition;
        logits[token] = logit - floats.frequency * counts[token] - floats.presence * (counts[token] > 0);
    }
}

// Returns the first token with the highest logit, ignoring NaNs.
inline int64_t best_token(const float* logits, int64_t size) {
    Floats tops = splat(-INFINITY);
    int64_t i = 0;
    for (; i + LANES <= size; i += LANES) tops = larger(load<Floats>(logits + i), tops);
    float top = largest(tops);
    for (; i < size; i++) top = std::max(top, logits[i]);
    return (std::find(logits, logits + size, top) - logits) % size;
}

// Returns the sum of e^score.
inline double mass(const float* scores, int64_t count) {
    double sum = 0;
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) sum += total(exponential(load<Floats>(scores + i)));
    for (; i < count; i++) sum += std::exp(scores[i]);
    return sum;
}

// Returns the lowest score of the smallest set that holds `top_p` of the mass. This reorders the scores.
inline float nucleus_edge(float* scores, int64_t count, float top_p) {
    double all = mass(scores, count), wanted = top_p * all;
    float floor = std::min(0.0, std::log((all - wanted) / count));  // Lower scores hold too little mass to be needed.
    count = std::remove_if(scores, scores + count, [=](float score) { return score < floor; }) - scores;
    while (count > 1) {
        int64_t half = count / 2;
        std::nth_element(scores, scores + half, scores + count, std::greater<>());
        double upper = mass(scores, half);
        if (upper >= wanted) count = half;
        else wanted -= upper, scores += half, count -= half;
    }
    return scores[0];
}

// The highest score must be 0, and none may be NaN.
inline float lowest_kept(const std::vector<float>& scores, int64_t top_k, const FloatParams& floats) {
    float lowest = std::log(floats.min_p);
    int64_t size = scores.size();
    if (top_k <= 0 || top_k > size) top_k = size;
    if (top_k == size && !(floats.top_p < 1)) return lowest;
    std::vector<float> best(top_k);
    if (top_k == size) best = scores;
    else std::partial_sort_copy(scores.begin(), scores.end(), best.begin(), best.end(), std::greater<>());
    return std::max(lowest, floats.top_p < 1 ? nucleus_edge(best.data(), top_k, floats.top_p) : best.back());
}

inline int32_t draw(const float* logits, int64_t size, const FloatParams& floats, const IntParams& ints, const int32_t* history,
                    int64_t seen, int32_t position) {
    std::vector<float> scores;
    if (floats.presence || floats.frequency || floats.repetition != 1) {
        scores.assign(logits, logits + size);
        penalise(scores.data(), size, history, seen, floats, ints);
        logits = scores.data();
    }
    int64_t winner = best_token(logits, size);
    float top = logits[winner], temperature = floats.temperature;
    if (!(temperature > 0) || !std::isfinite(top)) return winner;
    scores.resize(size);
    float early = ints.temperature_last ? 1 : temperature, late = ints.temperature_last ? temperature : 1;
    for (int64_t i = 0; i < size; i++) scores[i] = std::max(-INFINITY, (logits[i] - top) / early);
    float lowest = lowest_kept(scores, ints.top_k, floats), record = -INFINITY;
    uint32_t stream = mix(mix(mix(ints.seed_low) ^ ints.seed_high) ^ position);
    for (int64_t token = 0; token < size; token++) {
        if (scores[token] < lowest) continue;
        float score = scores[token] / late;
        uint32_t bits = mix(mix(uint32_t(token) + 0x9E3779B9) ^ stream);
        // The noise is below -ln(uniform), which the leading zeros bound.
        if (score + 0.7f * (__builtin_clz(bits | 1) + 2) < record) continue;
        float uniform = std::min((float(bits) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
        float noisy = score - std::log(-std::log1p(-uniform));
        if (noisy > record) record = noisy, winner = token;
    }
    return winner;
}

inline bool slots_in_range(int64_t rows, const int32_t* slots, const int32_t* positions, int64_t slot_count) {
    for (int64_t row = 0; row < rows; row++)
        if (positions[row] >= 0 && (slots[row] < 0 || slots[row] >= slot_count)) return false;
    return true;
}

// Both return false, and do nothing, if a slot is outside the state.
EXPORT bool apply_penalties(float* logits, int64_t rows, int64_t size, const int32_t* slots, const int32_t* positions,
                            const FloatParams* float_params, const IntParams* int_params, const int32_t* history, int64_t slot_count,
                            int64_t history_length, int64_t first) {
    if (!slots_in_range(rows, slots, positions, slot_count)) return false;
    for (int64_t row = 0; row < rows; row++) {
        int64_t slot = slots[row], seen = std::min<int64_t>(positions[row] + 1, history_length);
        if (seen <= 0 || !(float_params[slot].presence || float_params[slot].frequency || float_params[slot].repetition != 1)) continue;
        penalise(logits + row * size, size, history + slot * history_length, seen, float_params[slot], int_params[slot], first);
    }
    return true;
}

EXPORT bool sample(Pool* pool, const float* logits, int64_t rows, int64_t size, const int32_t* slots,
                   const int32_t* positions, const FloatParams* float_params, const IntParams* int_params, const int32_t* history,
                   int64_t slot_count, int64_t history_length, int32_t* out) {
    if (!size || !slots_in_range(rows, slots, positions, slot_count)) return false;
    pool->run(rows, size, [=](int64_t first, int64_t last) {
        for (int64_t row = first; row < last; row++) {
            int64_t slot = slots[row], position = positions[row];
            int64_t seen = std::min(position + 1, history_length);
            if (position < 0) out[row] = 0;
            else out[row] = draw(logits + row * size, size, float_params[slot], int_params[slot],
                                 history + slot * history_length, seen, position);
        }
    });
    return true;
}
