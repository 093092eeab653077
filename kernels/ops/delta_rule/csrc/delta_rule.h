// The gated delta rule. The structs mirror those in cpu.py, and interface.py describes their fields.
#pragma once

#include <cmath>
#include <vector>

#include "activation.h"
#include "norm.h"
#include "batch.h"

struct DeltaRuleParams {
    const float *convolution, *rates, *biases, *norm;
    int64_t keys, values, size, taps, grouped, sigmoid;
    double epsilon;

    int64_t channels() const { return (2 * keys + values) * size; }
    int64_t width() const { return channels() + values * (size + 2); }
};

struct DeltaRuleState {
    float* matrices;
    int32_t* committed;
    float *inputs, *keys, *updates, *decays;
    int64_t slots, longest, input_ring, record_ring;
};

// One span's work on one key head and its value heads. It touches no other head's state.
class DeltaSpan {
public:
    DeltaSpan(const DeltaRuleParams& heads, const DeltaRuleState& state, int64_t slot, int64_t key_head)
        : heads(heads), state(state), slot(slot), key_head(key_head), size(heads.size), vectors(4 * size) {}

    void run(const float* projected, int64_t start, int64_t count, int64_t num_accepted, float* out) {
        int32_t& committed = state.committed[slot * heads.keys + key_head];
        for (int64_t head = key_head; head < heads.values; head += heads.keys) {
            if (start == 0) std::fill_n(matrix(head), size * size, 0.0f);
            for (int64_t position = committed; position < start; position++) replay(head, record(position));
        }
        committed = start + num_accepted;
        for (int64_t i = 0; i < count; i++) {
            if (i == num_accepted) move_to_drafts();
            in_span = i, forgotten = i >= std::max(num_accepted, state.longest);
            advance(projected + i * heads.width(), start + i, out + i * heads.values * size);
        }
    }

private:
    const DeltaRuleParams& heads;
    const DeltaRuleState& state;
    const int64_t slot, key_head, size;
    std::vector<float> vectors, drafts;  // Draft tokens work on a copy of the matrices.
    int64_t in_span = 0;                 // This is the current token's index in the span.
    bool forgotten = false;              // The current token leaves nothing in the state.

    int64_t record(int64_t position) const { return slot * state.record_ring + position % state.record_ring; }

    float* matrix(int64_t head) {
        if (drafts.empty()) return state.matrices + (slot * heads.values + head) * size * size;
        return drafts.data() + head / heads.keys * size * size;
    }

    void move_to_drafts() {
        std::vector<float> copy;
        for (int64_t head = key_head; head < heads.values; head += heads.keys)
            copy.insert(copy.end(), matrix(head), matrix(head) + size * size);
        drafts.swap(copy);
    }

    void replay(int64_t head, int64_t record) {
        const float* key = state.keys + (record * heads.keys + key_head) * size;
        int64_t at = record * heads.values + head;
        for (int64_t i = 0; i < size; i++) update(matrix(head) + i * size, state.decays[at], state.updates[at * size + i], key);
    }

    void advance(const float* row, int64_t position, float* out) {
        float *query = vectors.data(), *key = query + size, *updates = key + size, *read = updates + size;
        const float *gates = row + heads.channels(), *betas = gates + heads.values * size, *alphas = betas + heads.values;
        convolve(row, position, key_head, query);
        convolve(row, position, heads.keys + key_head, key);
        normalise(query, 1 / std::sqrt(float(size)));
        normalise(key, 1);
        for (int64_t head = key_head; head < heads.values; head += heads.keys) {
            float alpha = alphas[head] + heads.biases[head], beta = 1 / (1 + std::exp(-betas[head]));
            float decay = std::exp(heads.rates[head] * (alpha > 20 ? alpha : std::log1p(std::exp(alpha))));
            convolve(row, position, 2 * heads.keys + head, updates);
            float* lines = matrix(head);
            for (int64_t i = 0; i < size; i++) updates[i] = beta * (updates[i] - decay * dot(lines + i * size, key));
            for (int64_t i = 0; i < size; i++) {
                update(lines + i * size, decay, updates[i], key);
                read[i] = dot(lines + i * size, query);
            }
            rms_norm(read, heads.norm, size, heads.epsilon, read);
            int64_t place = heads.grouped ? key_head * (heads.values / heads.keys) + head / heads.keys : head;
            for (int64_t i = 0; i < size; i += LANES) {
                Floats gate = load<Floats>(gates + head * size + i);
                store(out + place * size + i, times_sigmoid(load<Floats>(read + i) * (heads.sigmoid ? splat(1) : gate), gate));
            }
            if (drafts.empty() || forgotten) continue;
            int64_t at = record(position) * heads.values + head;
            state.decays[at] = decay;
            std::copy_n(updates, size, state.updates + at * size);
            std::copy_n(key, size, state.keys + (record(position) * heads.keys + key_head) * size);
        }
    }

    // `head` counts through queries, keys and values. This also adds the head's inputs to the ring.
    void convolve(const float* row, int64_t position, int64_t head, float* out) const {
        auto kept = [&](int64_t at) { return state.inputs + (slot * state.input_ring + at % state.input_ring) * heads.channels(); };
        std::fill_n(out, size, 0.0f);
        for (int64_t back = std::min(heads.taps - 1, position); back >= 0; back--) {
            const float* inputs = (back > in_span ? kept(position - back) : row - back * heads.width()) + head * size;
            const float* taps = heads.convolution + (heads.taps - 1 - back) * heads.channels() + head * size;
            for (int64_t i = 0; i < size; i++) out[i] += inputs[i] * taps[i];
        }
        for (int64_t i = 0; i < size; i += LANES) store(out + i, times_sigmoid(load<Floats>(out + i), load<Floats>(out + i)));
        if (!forgotten) std::copy_n(row + head * size, size, kept(position) + head * size);
    }

    void normalise(float* x, float length) const {
        float scale = length / std::sqrt(dot(x, x) + 1e-6f);
        for (int64_t i = 0; i < size; i++) x[i] *= scale;
    }

    INLINE float dot(const float* a, const float* b) const {
        Floats sums{};
        for (int64_t i = 0; i < size; i += LANES) sums = multiply_add(load<Floats>(a + i), load<Floats>(b + i), sums);
        return total(sums);
    }

    INLINE void update(float* line, float decay, float by, const float* key) const {
        for (int64_t i = 0, end = size; i < end; i += LANES)
            store(line + i, multiply_add(splat(by), load<Floats>(key + i), decay * load<Floats>(line + i)));
    }
};

// Returns false, and does nothing, if a span lies outside the batch or the state, or cannot follow its slot's last
// span.
EXPORT bool delta_rule(Pool* pool, const float* projected, const DeltaRuleParams* heads, const DeltaRuleState* state,
                       const Batch* batch, bool invariant, float* out) {
    for (int64_t span = 0; span < batch->span_count; span++) {
        int64_t first = batch->spans[2 * span], count = batch->spans[2 * span + 1];
        if (count == 0) continue;
        if (first < 0 || count < 0 || first + count > batch->rows) return false;
        int64_t slot = batch->slots[first], start = batch->positions[first];
        if (slot < 0 || slot >= state->slots) return false;
        int64_t accepted = start - state->committed[slot * heads->keys];
        if (start != 0 && (accepted < 0 || accepted >= state->longest)) return false;
    }
    int64_t cycles = heads->values / heads->keys * heads->size * heads->size / 4 * divide_up(batch->rows, std::max<int64_t>(1, batch->span_count));
    pool->run(batch->span_count * heads->keys, cycles, [&](int64_t first_item, int64_t last_item) {
        for (int64_t item = first_item; item < last_item; item++) {
            int64_t span = item % batch->span_count, first = batch->spans[2 * span], count = batch->spans[2 * span + 1];
            if (count == 0) continue;
            DeltaSpan(*heads, *state, batch->slots[first], item / batch->span_count)
                .run(projected + first * heads->width(), batch->positions[first], count, invariant ? 1 : count,
                     out + first * heads->values * heads->size);
        }
    });
    return true;
}
