// The work between latent attention's input projection and its query projection. A token has a block for each `Part`.
#include <latent.cuh>

constexpr int WARPS = 8;
enum Part { QUERY_INPUT, ENTRY, KEEP_INPUTS, POOL, POOL_INDEX };

DEVICE float inverse_rms(float squares, int size, float epsilon) {
  return rsqrtf(block_reduce<WARPS>(squares, 0.f, Sum(), &at<float>(shared_memory)) / size + epsilon);
}

// Applies the norm and RoPE to an entry. A thread takes a pair of channels, and spare threads repeat the last pair.
template <int SIZE>
struct Entry {
  static_assert(SIZE <= 64 * WARPS);
  int pair;
  float2 weight, angle;

  DEVICE Entry(const float* norm, int position, const float* inv_freq, int rope_pairs)
      : pair(min(int(threadIdx.x), SIZE / 2 - 1)), weight(at<float2>(norm, pair)),
        angle(angle_of(pair, SIZE, position, inv_freq, rope_pairs)) {}

  DEVICE void write(float2 v, Half* to, float epsilon) const {
    const bool own = threadIdx.x < SIZE / 2;
    const float inverse = inverse_rms(own ? v.x * v.x + v.y * v.y : 0, SIZE, epsilon);
    if (own) at<Half2>(to, pair) = rotate(v.x * inverse * weight.x, v.y * inverse * weight.y, angle);
  }
};

// One channel's online softmax over positions, which come BATCH at a time.
struct Pooling {
  static constexpr int BATCH = 8;
  float max_score = -1e30f, weight = 0, sum = 0;

  DEVICE void accumulate(const float (&values)[BATCH], const float (&logits)[BATCH]) {
    float highest = max_score;
    UNROLLED for (int i = 0; i < BATCH; ++i) highest = fmaxf(highest, logits[i]);
    const float rescale = power_of_two(1.44269504f * (max_score - highest));
    max_score = highest, weight *= rescale, sum *= rescale;
    UNROLLED for (int i = 0; i < BATCH; ++i) {
      const float prob = power_of_two(1.44269504f * (logits[i] - max_score));
      weight += prob, sum = fmaf(prob, values[i], sum);
    }
  }
};

// `inputs(back)` returns this compressor's inputs at `back` positions before the token.
template <int SIZE, int RATIO, int SPAN, class Inputs>
DEVICE float2 pool(int pair, int position, const float* offsets, Inputs inputs) {
  constexpr int BATCH = Pooling::BATCH, WIDE = SPAN / RATIO * SIZE;
  static_assert(SPAN % BATCH == 0);
  Pooling channels[2];
  _Pragma("unroll 2") for (int start = 0; start < SPAN; start += BATCH) {
    float values[2][BATCH], logits[2][BATCH];
    UNROLLED for (int j = 0; j < BATCH; ++j) {
      const int i = start + j, back = SPAN - 1 - i, channel = i / RATIO * SIZE + 2 * pair;
      const float* line = inputs(min(back, position)) + channel;
      const float2 value = at<float2>(line), logit = at<float2>(line + WIDE), offset = at<float2>(offsets + i % RATIO * WIDE + channel);
      const float absent = back > position ? minus_infinity() : 0;
      values[0][j] = value.x, logits[0][j] = logit.x + offset.x + absent;
      values[1][j] = value.y, logits[1][j] = logit.y + offset.y + absent;
    }
    UNROLLED for (int c = 0; c < 2; ++c) channels[c].accumulate(values[c], logits[c]);
  }
  return {channels[0].sum / channels[0].weight, channels[1].sum / channels[1].weight};
}

// The grid is (tokens, parts). A prefill span may wrap around the ring that it reads, so a later launch stores its
// inputs.
template <int RANK, int SIZE, int INDEX_SIZE, int RATIO, int SPAN>
DEVICE void store_latent(const float* projected, Half* query_inputs, Half* entries, float* rings, Half* pooled, Half* index,
                         const float* query_norm, const float* norm, const float* inv_freq, const float* offsets,
                         const float* pooled_norm, const float* index_offsets, const float* index_norm,
                         const int* positions, const int* slots, const int* spans, const int* page_table, int sequences,
                         int table_width, int width, int ring, int rope_pairs, int keeps_inputs, float epsilon) {
  constexpr int COPIES = RATIO ? 2 * SPAN / RATIO : 0, INPUTS = COPIES * (SIZE + INDEX_SIZE);
  let_next_kernel_start();
  const Row row(blockIdx.x, positions, slots, spans, sequences);
  if (row.position < 0) return;
  const float* const line = projected + size_t(row.index) * width;

  if (blockIdx.y == QUERY_INPUT) {
    constexpr int ITERS = (RANK / 4 + 32 * WARPS - 1) / (32 * WARPS);
    float4 values[ITERS] = {}, weights[ITERS] = {};
    const auto each = [](auto visit) {
      UNROLLED for (int iter = 0; iter < ITERS; ++iter)
        if (const int i = iter * 32 * WARPS + threadIdx.x; i < RANK / 4) visit(iter, i);
    };
    each([&](int iter, int i) { weights[iter] = at<float4>(query_norm, i); });
    await_earlier_kernels();
    float squares = 0;
    each([&](int iter, int i) {
      const float4 v = values[iter] = at<float4>(line, i);
      squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
    });
    const float inverse = inverse_rms(squares, RANK, epsilon);
    each([&](int iter, int i) {
      const float4 v = values[iter], w = weights[iter];
      at<uint2>(query_inputs + size_t(row.index) * RANK, i) = {narrow(v.x * inverse * w.x, v.y * inverse * w.y),
                                                               narrow(v.z * inverse * w.z, v.w * inverse * w.w)};
    });
  } else if (blockIdx.y == ENTRY) {
    const Entry<SIZE> entry(norm, row.position, inv_freq, rope_pairs);
    await_earlier_kernels();
    entry.write(at<float2>(line + RANK, entry.pair), entries + size_t(row.index) * SIZE, epsilon);
  } else if (blockIdx.y == KEEP_INPUTS) {
    await_earlier_kernels();
    if (keeps_inputs) row.keep<32 * WARPS>(line + RANK + SIZE, rings, ring, 4 * INPUTS);
  } else if constexpr (RATIO > 0) {
    if ((row.position + 1) % RATIO) return;
    const int start = row.position + 1 - RATIO;
    const size_t place = pooled_place(page_table + size_t(row.slot) * table_width, start / RATIO, RATIO);
    const auto inputs_from = [&](int column) {
      return [=](int back) {
        return column + (back <= row.before ? line - size_t(back) * width + RANK + SIZE : rings + row.in_ring(ring, back) * INPUTS);
      };
    };
    if (blockIdx.y == POOL) {
      const Entry<SIZE> entry(pooled_norm, start, inv_freq, rope_pairs);
      await_earlier_kernels();
      entry.write(pool<SIZE, RATIO, SPAN>(entry.pair, row.position, offsets, inputs_from(0)), pooled + place * SIZE, epsilon);
    } else if constexpr (INDEX_SIZE > 0) {
      const Entry<INDEX_SIZE> entry(index_norm, start, inv_freq, rope_pairs);
      await_earlier_kernels();
      const float2 v = pool<INDEX_SIZE, RATIO, SPAN>(entry.pair, row.position, index_offsets, inputs_from(COPIES * SIZE));
      entry.write(v, index + place * INDEX_SIZE, epsilon);
    }
  }
}

// Each token has a block. The lines are `stride` bytes apart.
DEVICE void write_ring(const char* lines, void* rings, const int* positions, const int* slots, const int* spans, int sequences,
                       int stride, int bytes, int ring) {
  let_next_kernel_start();
  const Row row(blockIdx.x, positions, slots, spans, sequences);
  await_earlier_kernels();
  if (row.position >= 0) row.keep<32 * WARPS>(lines + size_t(row.index) * stride, rings, ring, bytes);
}
