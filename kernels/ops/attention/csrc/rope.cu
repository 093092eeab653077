// RoPE, fused with the write to the KV cache.
#include <kv_cache.cuh>

// Bias, norm and rotary for queries and keys; keys and values go into the cache. A warp for each row and head.
// With KEYS_AS_VALUES, `qkv` holds no values, and each starts as its key does.
template <int SIZE, int CACHE_BITS, bool ADJACENT, int WARPS, bool NORMS_VALUES, bool KEYS_AS_VALUES>
DEVICE void rope_and_cache(const float* qkv, Half* queries, char* cache, const int* positions, const int* slots,
                             const int* page_table, const float* frequencies, const float* bias, const float* query_norm,
                             const float* key_norm, int table_width, int query_heads, int key_heads, int turned_pairs,
                             float magnitude, float epsilon) {
  constexpr int TURNS = (SIZE / 2 + 31) / 32;
  let_next_kernel_start();
  const int row = blockIdx.x, head = blockIdx.y * WARPS + warp_index(), heads = query_heads + 2 * key_heads;
  const int position = positions[row];
  if (head >= heads || position < 0) return;
  const bool is_query = head < query_heads, is_value = head >= query_heads + key_heads;
  const int sources = heads - KEYS_AS_VALUES * key_heads, source = KEYS_AS_VALUES && is_value ? head - key_heads : head;
  const float* norm = is_value ? nullptr : is_query ? query_norm : key_norm;
  const size_t page = page_table[size_t(slots[row]) * table_width + position / PAGE_TOKENS];
  using Side = CacheSide<SIZE, CACHE_BITS>;
  char* side = cache + (page * 2 * key_heads + head - query_heads) * Side::BYTES;
  Half* out = is_query ? queries + (size_t(row) * query_heads + head) * SIZE : &at<Half>(side, position % PAGE_TOKENS * SIZE);
  const bool quantise = CACHE_BITS < 16 && !is_query;
  float* entry = &at<float>(shared_memory, warp_index() * SIZE);

  int index[TURNS][2];
  float values[TURNS][2] = {}, weights[TURNS][2], cosine[TURNS], sine[TURNS];
  const auto each_pair = [](auto visit) {
    UNROLLED for (int turn = 0; turn < TURNS; ++turn)
      if (const int pair = 32 * turn + lane_index(); pair < SIZE / 2) visit(turn, pair);
  };
  each_pair([&](int turn, int pair) {
    const bool turns = !is_value && pair < turned_pairs;
    cosine[turn] = 1, sine[turn] = 0;
    if (turns) {
      const double half_turns = position * frequencies[pair] * 0.31830988618379067;
      sincospif(float(half_turns - 2 * rint(half_turns / 2)), &sine[turn], &cosine[turn]);
      cosine[turn] *= magnitude, sine[turn] *= magnitude;
    }
    UNROLLED for (int j = 0; j < 2; ++j) {
      const int i = index[turn][j] = turns && !ADJACENT ? pair + j * turned_pairs : 2 * pair + j;
      weights[turn][j] = norm ? norm[i] : 1;
      if (bias) values[turn][j] = bias[source * SIZE + i];
    }
  });
  await_earlier_kernels();
  float squares = 0;
  each_pair([&](int turn, int) {
    UNROLLED for (int j = 0; j < 2; ++j) {
      const float v = values[turn][j] += qkv[(size_t(row) * sources + source) * SIZE + index[turn][j]];
      squares += v * v;
    }
  });
  const float scale = norm || (NORMS_VALUES && is_value) ? rsqrtf(warp_reduce(squares, Sum()) / SIZE + epsilon) : 1;
  each_pair([&](int turn, int) {
    const float a = values[turn][0] * scale * weights[turn][0], b = values[turn][1] * scale * weights[turn][1];
    const float turned[2] = {a * cosine[turn] - b * sine[turn], b * cosine[turn] + a * sine[turn]};
    UNROLLED for (int j = 0; j < 2; ++j) {
      if (quantise) entry[index[turn][j]] = turned[j];
      else out[index[turn][j]] = Half(narrow(turned[j], 0));
    }
  });
  if (quantise) {
    __syncwarp();
    Side::write(side, position % PAGE_TOKENS, entry);
  }
}
