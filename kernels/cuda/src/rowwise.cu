// The small steps between products.
#include <cache.cuh>

// A block for each row.
template <int WIDTH, int WARPS>
DEVICE void add_norm(float* residual, const float* delta, const float* weight, Half* out, float epsilon) {
  constexpr int THREADS = 32 * WARPS, TURNS = (WIDTH / 4 + THREADS - 1) / THREADS;
  let_next_kernel_start();
  const size_t line = size_t(blockIdx.x) * WIDTH;
  float4 weights[TURNS] = {}, values[TURNS] = {}, terms[TURNS] = {};
  const auto each = [](auto visit) {
    UNROLLED for (int turn = 0; turn < TURNS; ++turn)
      if (const int i = turn * THREADS + threadIdx.x; i < WIDTH / 4) visit(turn, i);
  };
  each([&](int turn, int i) { weights[turn] = at<float4>(weight, i); });
  await_earlier_kernels();
  each([&](int turn, int i) {
    values[turn] = at<float4>(residual + line, i);
    if (delta) terms[turn] = at<float4>(delta + line, i);
  });
  float squares = 0;
  each([&](int turn, int i) {
    float4& v = values[turn];
    v = {v.x + terms[turn].x, v.y + terms[turn].y, v.z + terms[turn].z, v.w + terms[turn].w};
    at<float4>(residual + line, i) = v;
    squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
  });
  const float scale = rsqrtf(block_reduce<WARPS>(squares, 0.f, Sum(), &at<float>(shared_memory)) / WIDTH + epsilon);
  each([&](int turn, int i) {
    const float4 v = values[turn], w = weights[turn];
    at<uint2>(out + line, i) = {narrow(v.x * scale * w.x, v.y * scale * w.y), narrow(v.z * scale * w.z, v.w * scale * w.w)};
  });
}

// `add_norm` for TERMS that are normed on their way in, and for a stack of NORMS. See `Closing` in interface.py.
template <int WIDTH, int WARPS, int TERMS, int NORMS>
DEVICE void close_and_norm(float* residual, const float* first, const float* second, const float* term_norms,
                           const float* sum_norm, const float* scale, const float* weights, Half* out, float epsilon) {
  constexpr int THREADS = 32 * WARPS, TURNS = (WIDTH / 4 + THREADS - 1) / THREADS;
  using Share = float[4 * TURNS];  // a thread's, of a row; zeros past its end
  let_next_kernel_start();
  const size_t line = size_t(blockIdx.x) * WIDTH;
  const auto read = [](Share& into, const float* row) {
    UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
      const int i = turn * THREADS + threadIdx.x;
      const float4 v = i < WIDTH / 4 ? at<float4>(row, i) : float4{};
      into[4 * turn] = v.x, into[4 * turn + 1] = v.y, into[4 * turn + 2] = v.z, into[4 * turn + 3] = v.w;
    }
  };
  int reductions = 0;
  const auto inverse_size = [&](const Share& values) {
    float squares = 0;
    UNROLLED for (int i = 0; i < 4 * TURNS; ++i) squares += values[i] * values[i];
    return rsqrtf(block_reduce<WARPS>(squares, 0.f, Sum(), &at<float>(shared_memory, WARPS * reductions++)) / WIDTH + epsilon);
  };

  Share term_weights[2], sum_weights, out_weights[NORMS], values, delta, other;
  if constexpr (TERMS == 2) read(term_weights[0], term_norms), read(term_weights[1], term_norms + WIDTH);
  read(sum_weights, sum_norm);
  UNROLLED for (int n = 0; n < NORMS; ++n) read(out_weights[n], weights + n * WIDTH);
  const float factor = scale ? *scale : 1;
  await_earlier_kernels();
  read(values, residual + line), read(delta, first + line);
  if constexpr (TERMS == 2) {
    read(other, second + line);
    const float a = inverse_size(delta), b = inverse_size(other);
    UNROLLED for (int i = 0; i < 4 * TURNS; ++i) delta[i] = delta[i] * a * term_weights[0][i] + other[i] * b * term_weights[1][i];
  }
  const float inward = inverse_size(delta);
  UNROLLED for (int i = 0; i < 4 * TURNS; ++i) values[i] = (values[i] + delta[i] * inward * sum_weights[i]) * factor;
  const float outward = inverse_size(values);
  UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
    const int i = turn * THREADS + threadIdx.x;
    if (i >= WIDTH / 4) break;
    const float* v = values + 4 * turn;
    at<float4>(residual + line, i) = {v[0], v[1], v[2], v[3]};
    UNROLLED for (int n = 0; n < NORMS; ++n) {
      const auto normed = [&](int c) { return v[c] * outward * out_weights[n][4 * turn + c]; };
      at<uint2>(out + size_t(n) * gridDim.x * WIDTH + line, i) = {narrow(normed(0), normed(1)), narrow(normed(2), normed(3))};
    }
  }
}

// Each row of `both` is `run` gate values, their `run` up values, and so on. A thread makes eight outputs.
template <int THREADS, bool GELU>
DEVICE void activate(const Half* both, Half* out, int width, int run) {
  await_earlier_kernels();
  const int column = 8 * (blockIdx.y * THREADS + threadIdx.x);
  if (column >= width) return;
  both += size_t(blockIdx.x) * 2 * width + column / run * run + column;
  const uint4 gate = at<uint4>(both), up = at<uint4>(both + run);
  const auto pair = [](Half2 g, Half2 u) {
    return narrow(gated<GELU>(widen(g, 0), widen(u, 0)), gated<GELU>(widen(g, 1), widen(u, 1)));
  };
  at<uint4>(out + size_t(blockIdx.x) * width + column) = {pair(gate.x, up.x), pair(gate.y, up.y), pair(gate.z, up.z), pair(gate.w, up.w)};
}

// Bias, norm and rotary for queries and keys; keys and values go into the cache. A warp for each row and head.
// With KEYS_AS_VALUES, `qkv` holds no values, and each starts as its key does.
template <int SIZE, int CACHE_BITS, bool ADJACENT, int WARPS, bool NORMS_VALUES, bool KEYS_AS_VALUES>
DEVICE void rotate_and_store(const float* qkv, Half* queries, char* cache, const int* positions, const int* slots,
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
