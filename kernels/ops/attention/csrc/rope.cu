// RoPE, fused with the write to the KV cache.
#include <kv_cache.cuh>

// Applies the bias, norm and RoPE to queries and keys, and writes keys and values to the KV cache. Each token and head
// has a warp. With KEYS_AS_VALUES, `qkv` holds no values, and each value starts from its key's projection.
// ROTARY says whether `rotary` holds the batch's `rope_offsets` (1) or its `rope_positions` (3).
template <int SIZE, int CACHE_BITS, bool INTERLEAVED, int WARPS, bool NORMS_VALUES, bool KEYS_AS_VALUES, int ROTARY = 0>
DEVICE void rope_and_cache(const float* qkv, Half* queries, char* cache, const int* positions, const int* slots,
                           const int* page_table, const float* inv_freq, const float* bias, const float* query_norm,
                           const float* key_norm, int table_width, int query_heads, int kv_heads, int rope_pairs,
                           float rope_scale, float epsilon, const int* rotary = nullptr) {
  constexpr int ITERS = (SIZE / 2 + 31) / 32;
  let_next_kernel_start();
  const int row = blockIdx.x, head = blockIdx.y * WARPS + warp_index(), heads = query_heads + 2 * kv_heads;
  const int position = positions[row];
  if (head >= heads || position < 0) return;
  const bool is_query = head < query_heads, is_value = head >= query_heads + kv_heads;
  const int sources = heads - KEYS_AS_VALUES * kv_heads, source = KEYS_AS_VALUES && is_value ? head - kv_heads : head;
  const float* norm = is_value ? nullptr : is_query ? query_norm : key_norm;
  const size_t page = page_table[size_t(slots[row]) * table_width + position / PAGE_TOKENS];
  using Side = CacheSide<SIZE, CACHE_BITS>;
  char* side = cache + (page * 2 * kv_heads + head - query_heads) * Side::BYTES;
  Half* out = is_query ? queries + (size_t(row) * query_heads + head) * SIZE : &at<Half>(side, position % PAGE_TOKENS * SIZE);
  const bool quantise = CACHE_BITS < 16 && !is_query;
  float* entry = &at<float>(shared_memory, warp_index() * SIZE);

  int index[ITERS][2];
  float values[ITERS][2] = {}, weights[ITERS][2], cosine[ITERS], sine[ITERS];
  const auto each_pair = [](auto visit) {
    UNROLLED for (int iter = 0; iter < ITERS; ++iter)
      if (const int pair = 32 * iter + lane_index(); pair < SIZE / 2) visit(iter, pair);
  };
  each_pair([&](int iter, int pair) {
    const bool rotates = !is_value && pair < rope_pairs;
    cosine[iter] = 1, sine[iter] = 0;
    if (rotates) {
      const int turns = ROTARY == 3 ? rotary[3 * row + pair % 3] : ROTARY ? position + rotary[slots[row]] : position;
      const double over_pi = turns * inv_freq[pair] * 0.31830988618379067;
      sincospif(float(over_pi - 2 * rint(over_pi / 2)), &sine[iter], &cosine[iter]);
      cosine[iter] *= rope_scale, sine[iter] *= rope_scale;
    }
    UNROLLED for (int j = 0; j < 2; ++j) {
      const int i = index[iter][j] = rotates && !INTERLEAVED ? pair + j * rope_pairs : 2 * pair + j;
      weights[iter][j] = norm ? norm[i] : 1;
      if (bias) values[iter][j] = bias[source * SIZE + i];
    }
  });
  await_earlier_kernels();
  float squares = 0;
  each_pair([&](int iter, int) {
    UNROLLED for (int j = 0; j < 2; ++j) {
      const float v = values[iter][j] += qkv[(size_t(row) * sources + source) * SIZE + index[iter][j]];
      squares += v * v;
    }
  });
  const float scale = norm || (NORMS_VALUES && is_value) ? rsqrtf(warp_reduce(squares, Sum()) / SIZE + epsilon) : 1;
  each_pair([&](int iter, int) {
    const float a = values[iter][0] * scale * weights[iter][0], b = values[iter][1] * scale * weights[iter][1];
    const float rotated[2] = {a * cosine[iter] - b * sine[iter], b * cosine[iter] + a * sine[iter]};
    UNROLLED for (int j = 0; j < 2; ++j) {
      if (quantise) entry[index[iter][j]] = rotated[j];
      else out[index[iter][j]] = Half(narrow(rotated[j], 0));
    }
  });
  if (quantise) {
    __syncwarp();
    Side::write(side, position % PAGE_TOKENS, entry);
  }
}
