// MoE routing, and the weighted sum of the experts.
#pragma once

#include <cmath>
#include <numeric>

#include "activation.h"
#include "matmul.h"

EXPORT void topk_softmax(Pool* pool, const float* logits, const int32_t* positions, int64_t rows, int64_t experts,
                         int64_t top_k, int32_t* expert_ids, float* weights) {
    pool->run(rows, 10 * experts, [=](int64_t first, int64_t last) {
        std::vector<int32_t> order(experts);
        for (int64_t row = first; row < last; row++) {
            int32_t* choice = expert_ids + row * top_k;
            float *weight = weights + row * top_k, total = 0;
            if (positions[row] < 0) {
                std::fill_n(choice, top_k, -1), std::fill_n(weight, top_k, 0.0f);
                continue;
            }
            const float* logit = logits + row * experts;
            auto key = [=](int32_t e) { return std::pair(std::isnan(logit[e]) ? -INFINITY : -logit[e], e); };
            std::iota(order.begin(), order.end(), 0);
            std::partial_sort_copy(order.begin(), order.end(), choice, choice + top_k,
                                   [=](int32_t a, int32_t b) { return key(a) < key(b); });
            for (int64_t i = 0; i < top_k; i++) total += weight[i] = std::exp(logit[choice[i]] - logit[choice[0]]);
            for (int64_t i = 0; i < top_k; i++) weight[i] /= total;
        }
    });
}

// One matrix of all local experts. Each expert's rows are whole tiles.
struct ExpertMatrix {
    const Part* part;
    const float *scales, *biases;  // These may be null.
    uint8_t* cached;  // This is where the matrix begins in a pool's first slot, or null.

    void multiply(int64_t expert, int64_t slot_offset, int64_t tiles, int64_t tile, Inputs x, int64_t count, Floats* out) const {
        Part own = *part;
        own.data = cached ? cached + slot_offset : own.data + expert * tiles * LANES * own.row_bytes;
        own.multiply(tile, x, count, out);
        for (int64_t r = 0; scales && r < count; r++) out[r] *= scales[expert];
        for (int64_t r = 0; biases && r < count; r++) out[r] += load<Floats>(biases + (expert * tiles + tile) * LANES);
    }
};

struct LocalExperts {
    ExpertMatrix gate, up, down;
    const int32_t *input_columns, *slots;  // These may be null.
    const int64_t* slot_offsets;
    int64_t first, local;
    Activation activation;
    float up_offset;

    Floats activate(Floats gates, Floats ups) const {
        if (!up_offset) return activation(gates, ups);
        const float limit = activation.limit;
        gates = gates > limit ? splat(limit) : gates;
        ups = ups > limit ? splat(limit) : ups < -limit ? splat(-limit) : ups;
        return Activation{activation.slope, activation.cubic, INFINITY}(gates, ups + up_offset);
    }
};

// A buffer for a batch of inputs, both exact and rounded.
class InputBatch {
public:
    float* resize(int64_t count, int64_t width) {
        exact.resize(count * width), rounded.resize(count * width / 32), columns = width;
        return exact.data();
    }

    Inputs round(Pool& pool) {
        pool.run(rounded.size(), 32, [&](int64_t first, int64_t last) {
            for (int64_t block = first; block < last; block++) round_to_bytes(&exact[32 * block], &rounded[block]);
        });
        return {exact.data(), rounded.data(), columns};
    }

private:
    std::vector<float> exact;
    std::vector<Rounded> rounded;
    int64_t columns = 0;
};

// A token and one local expert that it goes to.
struct Pair {
    int64_t expert, slot_offset, row;
    float weight;
};

// Adds the outputs of at most MAX_BATCH pairs, which are sorted by expert. One expert's pairs are a job.
static void add_experts(Pool& pool, const LocalExperts& experts, const Pair* pairs, int64_t count, const float* x, float* out) {
    int64_t width = experts.gate.part->columns, inner = experts.down.part->columns, starts[MAX_BATCH + 1], jobs = 0;
    thread_local InputBatch gathered, activated;
    float *copies = gathered.resize(count, width), *hidden = activated.resize(count, inner);
    for (int64_t i = 0; i < count; i++) {
        if (!i || pairs[i].expert != pairs[i - 1].expert) starts[jobs++] = i;
        const float* input = x + pairs[i].row * width;
        if (!experts.input_columns) std::copy_n(input, width, copies + i * width);
        else for (int64_t j = 0; j < width; j++) copies[i * width + j] = input[experts.input_columns[pairs[i].expert * width + j]];
    }
    starts[jobs] = count;

    Inputs inputs = gathered.round(pool);
    int64_t tiles = inner / LANES;
    pool.run(jobs * tiles, 2 * width * count / jobs, [&](int64_t first, int64_t last) {
        Floats gates[MAX_BATCH], ups[MAX_BATCH];
        for (int64_t index = first; index < last; index++) {
            int64_t tile = index % tiles, start = starts[index / tiles], length = starts[index / tiles + 1] - start;
            experts.gate.multiply(pairs[start].expert, pairs[start].slot_offset, tiles, tile, inputs.from(start), length, gates);
            experts.up.multiply(pairs[start].expert, pairs[start].slot_offset, tiles, tile, inputs.from(start), length, ups);
            for (int64_t r = 0; r < length; r++)
                store(hidden + (start + r) * inner + tile * LANES, experts.activate(gates[r], ups[r]));
        }
    });

    // One thread adds all outputs of a column, in the order of their experts.
    inputs = activated.round(pool), tiles = width / LANES;
    pool.run(tiles, inner * count, [&](int64_t first, int64_t last) {
        Floats terms[MAX_BATCH];
        for (int64_t job = 0; job < jobs; job++)
            for (int64_t tile = first, start = starts[job], length = starts[job + 1] - start; tile < last; tile++) {
                experts.down.multiply(pairs[start].expert, pairs[start].slot_offset, tiles, tile, inputs.from(start), length, terms);
                for (int64_t r = 0; r < length; r++) {
                    float* sum = out + pairs[start + r].row * width + tile * LANES;
                    store(sum, load<Floats>(sum) + pairs[start + r].weight * terms[r]);
                }
            }
    });
}

EXPORT void fused_moe(Pool* pool, const LocalExperts* experts, const float* x, const int32_t* expert_ids, const float* weights,
                      int64_t rows, int64_t top_k, float* out) {
    std::vector<Pair> pairs;
    for (int64_t i = 0; i < rows * top_k; i++)
        if (int64_t expert = expert_ids[i] - experts->first; expert >= 0 && expert < experts->local)
            pairs.push_back({expert, experts->slots ? experts->slot_offsets[experts->slots[expert]] : 0, i / top_k, weights[i]});
    std::stable_sort(pairs.begin(), pairs.end(), [](const Pair& a, const Pair& b) { return a.expert < b.expert; });
    std::fill_n(out, rows * experts->gate.part->columns, 0.0f);
    for (int64_t done = 0, count = pairs.size(); done < count; done += MAX_BATCH)
        add_experts(*pool, *experts, &pairs[done], std::min(MAX_BATCH, count - done), x, out);
}

EXPORT void add_shared_expert(Pool* pool, float* total, const float* term, const float* x, const float* gate, int64_t rows,
                              int64_t width) {
    pool->run(rows, 4 * width, [=](int64_t first, int64_t last) {
        for (int64_t line = first * width; line < last * width; line += width) {
            Floats dots = {};
            for (int64_t i = 0; i < width; i += LANES)
                dots += load<Floats>(x + line + i, width - i) * load<Floats>(gate + i, width - i);
            float dot = 0;
            for (int lane = 0; lane < LANES; lane++) dot += dots[lane];
            float share = 1 / (1 + std::exp(-dot));
            for (int64_t i = line; i < line + width; i++) total[i] += share * term[i];
        }
    });
}
