// Latent attention, with an online softmax. An entry is both key and value, so it is staged once for both matmuls.
//
// Tokens select different entries, so a block takes one token, and TILES tiles of 16 heads. The four warps of a tile
// each take a quarter of the dimensions, and add up their scores. A token's entries are its window's and then the
// pooled ones, in steps of KEYS. Step i belongs to split i % SPLITS in any batch, so a token's sums always have the
// same order.
#include <latent.cuh>

constexpr int KEYS = 32, TEAM = 4;
constexpr float MIN_SCORE = -1e30f, LOG2_E = 1.44269504f;

// The launch arguments of both kernels.
struct Latent {
  const float* queries;
  const Half* entries;
  Half* window_rings;
  const Half* pooled;
  const int* selected;  // This may be null.
  float* parts;  // [tokens, heads, SPLITS, SIZE + 4]. It holds the sums, the max score and the weight.
  Half* out;
  const float *sinks, *inv_freq;
  const int *positions, *slots, *spans, *page_table;
  int sequences, table_width, query_width, heads, group_heads, rope_pairs, window, ring, ratio, top_k, causal;
  float epsilon;

  template <int SIZE>
  DEVICE Half* result(int head) const {
    return out + ((size_t(head / group_heads) * gridDim.x + blockIdx.x) * group_heads + head % group_heads) * SIZE;
  }
};

// The entries that a token attends to, counted from the start of its window.
struct Visible {
  Row row;
  int own, near, count;  // These are its own entry's index, the entries in the window, and all entries.
  bool selects;

  DEVICE explicit Visible(const Latent& a) : row(blockIdx.x, a.positions, a.slots, a.spans, a.sequences) {
    const int finished = a.ratio ? (row.position + 1) / a.ratio : 0;
    own = min(row.position, a.window + (a.causal ? -1 : row.before)), near = own + 1 + (a.causal ? 0 : row.after);
    selects = a.selected && finished > a.top_k;
    count = row.position < 0 ? 0 : near + (selects ? a.top_k : finished);
  }

  DEVICE int steps() const { return (count + KEYS - 1) / KEYS; }

  // Returns the pooled entry that entry i is, if it is one. It is called a step early, because it may read memory.
  DEVICE int pooled_entry(const Latent& a, int i) const {
    return selects && i >= near && i < count ? a.selected[size_t(row.index) * a.top_k + i - near] : i - near;
  }

  template <int SIZE>
  DEVICE const Half* address(const Latent& a, int i, int entry) const {
    if (i >= count) return a.entries;
    if (i >= near) return a.pooled + pooled_place(a.page_table + size_t(row.slot) * a.table_width, entry, a.ratio) * SIZE;
    const int back = own - i;
    return back <= row.before ? a.entries + size_t(row.index - back) * SIZE : a.window_rings + row.in_ring(a.ring, back) * SIZE;
  }
};

// The grid is (tokens, heads / (16 * TILES), SPLITS).
template <int SIZE, int TILES, int SPLITS, class... Fields>
DEVICE void latent_attention(Fields... fields) {
  constexpr int WARPS = TEAM * TILES, OWN = SIZE / TEAM, LINE = SIZE + 8;  // Padding spreads rows over the banks.
  constexpr int STAGE = KEYS * LINE, SCORES_AT = 2 * STAGE * sizeof(Half), ANGLES_AT = SCORES_AT + WARPS * 16 * KEYS * 4;
  let_next_kernel_start();
  const Latent a{fields...};
  const Visible visible(a);
  const int lane = lane_index(), warp = warp_index(), split = blockIdx.z, steps = visible.steps();
  if (split >= steps) return;
  const int team = warp / TEAM * TEAM, first_dimension = warp % TEAM * OWN;
  const int first_head = (blockIdx.y * TILES + warp / TEAM) * 16 + lane / 4;  // The lane's other head is 8 further on.
  float2* const angles = &at<float2>(shared_memory + ANGLES_AT);
  for (int pair = threadIdx.x; pair < SIZE / 2; pair += 32 * WARPS)
    angles[pair] = angle_of(pair, SIZE, visible.row.position, a.inv_freq, a.rope_pairs);
  const auto own_pair = [&](int d) { return first_dimension / 2 + 4 * d + lane % 4; };
  await_earlier_kernels();

  float2 raw[2][OWN / 8];
  UNROLLED for (int half = 0; half < 2; ++half) UNROLLED for (int d = 0; d < OWN / 8; ++d) {
    const int head = min(first_head + 8 * half, a.heads - 1);
    raw[half][d] = at<float2>(a.queries + size_t(visible.row.index) * a.query_width + head * SIZE, own_pair(d));
  }
  int entry = visible.pooled_entry(a, split * KEYS + lane);
  const auto fetch = [&](int step, int stage) {
    if (step >= steps) return;
    const u64 own = u64(visible.address<SIZE>(a, step * KEYS + lane, entry));
    UNROLLED for (int key = 0; key < KEYS; key += WARPS) {
      const Half* from = reinterpret_cast<const Half*>(from_lane(own, key + warp));
      Half* to = &at<Half>(shared_memory, stage * STAGE + (key + warp) * LINE);
      UNROLLED for (int iter = 0; iter < SIZE; iter += 256)
        if (const int i = iter + 8 * lane; i < SIZE) copy_async(to + i, from + i, step * KEYS + key + warp < visible.count);
    }
    close_copy_group();
    entry = visible.pooled_entry(a, (step + SPLITS) * KEYS + lane);
  };
  fetch(split, 0);

  // This borrows the scores' memory, which the first step's barrier guards.
  float* const squares = &at<float>(shared_memory + SCORES_AT);
  UNROLLED for (int half = 0; half < 2; ++half) {
    float sum = 0;
    UNROLLED for (int d = 0; d < OWN / 8; ++d) sum += raw[half][d].x * raw[half][d].x + raw[half][d].y * raw[half][d].y;
    sum = warp_reduce<4>(sum, Sum());
    if (lane % 4 == 0) squares[16 * warp + 8 * half + lane / 4] = sum;
  }
  __syncthreads();
  Half2 queries[OWN / 16][4];
  UNROLLED for (int half = 0; half < 2; ++half) {
    float sum = 0;
    UNROLLED for (int member = 0; member < TEAM; ++member) sum += squares[16 * (team + member) + 8 * half + lane / 4];
    const float inverse = rsqrtf(sum / SIZE + a.epsilon);
    UNROLLED for (int d = 0; d < OWN / 8; ++d)
      queries[d / 2][d % 2 * 2 + half] = rotate(raw[half][d].x * inverse, raw[half][d].y * inverse, angles[own_pair(d)]);
  }

  const float scale = LOG2_E * rsqrtf(float(SIZE));
  float sums[OWN / 8][4] = {}, max_score[2] = {MIN_SCORE, MIN_SCORE}, weight[2] = {};
  for (int step = split, stage = 0; step < steps; step += SPLITS, stage ^= 1) {
    await_copy_groups<0>();
    __syncthreads();
    fetch(step + SPLITS, stage ^ 1);
    const Half* const keys = &at<Half>(shared_memory, stage * STAGE + first_dimension);
    float scores[KEYS / 8][4] = {};
    UNROLLED for (int d = 0; d < OWN / 16; ++d) UNROLLED for (int k = 0; k < KEYS / 16; ++k) {
      const uint4 b = load_matrices<false>(keys + (16 * k + lane % 8 + lane / 16 * 8) * LINE + 16 * d + lane / 8 % 2 * 8);
      const Half2* q = queries[d];
      mma(scores[2 * k], q[0], q[1], q[2], q[3], b.x, b.y);
      mma(scores[2 * k + 1], q[0], q[1], q[2], q[3], b.z, b.w);
    }
    const auto place = [&](int of_warp, int k) -> float4& {
      return at<float4>(shared_memory + SCORES_AT, (of_warp * (KEYS / 8) + k) * 32 + lane);
    };
    UNROLLED for (int k = 0; k < KEYS / 8; ++k) place(warp, k) = {scores[k][0], scores[k][1], scores[k][2], scores[k][3]};
    __syncthreads();
    UNROLLED for (int k = 0; k < KEYS / 8; ++k) {
      float total[4] = {};
      UNROLLED for (int member = 0; member < TEAM; ++member) {
        const float4 part = place(team + member, k);
        total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
      }
      UNROLLED for (int c = 0; c < 4; ++c)
        scores[k][c] = step * KEYS + 8 * k + lane % 4 * 2 + c % 2 < visible.count ? total[c] * scale : minus_infinity();
    }

    Half2 probs[KEYS / 8][2];
    UNROLLED for (int half = 0; half < 2; ++half) {
      float highest = max_score[half];
      UNROLLED for (int k = 0; k < KEYS / 8; ++k) highest = fmaxf(highest, fmaxf(scores[k][2 * half], scores[k][2 * half + 1]));
      highest = warp_reduce<4>(highest, Max());
      const float rescale = power_of_two(max_score[half] - highest);
      max_score[half] = highest, weight[half] *= rescale;
      UNROLLED for (int d = 0; d < OWN / 8; ++d) sums[d][2 * half] *= rescale, sums[d][2 * half + 1] *= rescale;
      UNROLLED for (int k = 0; k < KEYS / 8; ++k) {
        const float x = power_of_two(scores[k][2 * half] - highest), y = power_of_two(scores[k][2 * half + 1] - highest);
        weight[half] += x + y;
        probs[k][half] = narrow(x, y);
      }
    }
    UNROLLED for (int k = 0; k < KEYS / 16; ++k) UNROLLED for (int d = 0; d < OWN / 16; ++d) {
      const uint4 b = load_matrices<true>(keys + (16 * k + lane % 16) * LINE + 16 * d + lane / 16 * 8);
      const Half2 *low = probs[2 * k], *high = probs[2 * k + 1];
      mma(sums[2 * d], low[0], low[1], high[0], high[1], b.x, b.y);
      mma(sums[2 * d + 1], low[0], low[1], high[0], high[1], b.z, b.w);
    }
  }

  UNROLLED for (int half = 0; half < 2; ++half) weight[half] = warp_reduce<4>(weight[half], Sum());
  UNROLLED for (int half = 0; half < 2; ++half) {
    const int head = first_head + 8 * half;
    if (head >= a.heads) continue;
    if constexpr (SPLITS == 1) {
      const float norm = 1 / (weight[half] + power_of_two(LOG2_E * a.sinks[head] - max_score[half]));
      UNROLLED for (int d = 0; d < OWN / 8; ++d)
        at<Half2>(a.result<SIZE>(head), own_pair(d)) = unrotate(sums[d][2 * half] * norm, sums[d][2 * half + 1] * norm, angles[own_pair(d)]);
    } else {
      float* line = a.parts + ((size_t(visible.row.index) * a.heads + head) * SPLITS + split) * (SIZE + 4);
      UNROLLED for (int d = 0; d < OWN / 8; ++d) at<float2>(line, own_pair(d)) = {sums[d][2 * half], sums[d][2 * half + 1]};
      if (own_pair(0) == 0) at<float2>(line + SIZE) = {max_score[half], weight[half]};
    }
  }
}

// Merges the splits. The grid is (tokens, heads), with one more block to store a token's entry if the mask is causal. A
// thread takes a pair of dimensions.
template <int SIZE, int SPLITS, class... Fields>
DEVICE void join_latent(Fields... fields) {
  let_next_kernel_start();
  const Latent a{fields...};
  const Visible visible(a);
  const int head = blockIdx.y, pair = threadIdx.x, splits = min(SPLITS, visible.steps());
  if (!splits) return;
  const float2 angle = angle_of(pair, SIZE, visible.row.position, a.inv_freq, a.rope_pairs);
  const float sink = LOG2_E * a.sinks[min(head, a.heads - 1)];
  await_earlier_kernels();
  if (head == a.heads) return visible.row.keep<SIZE / 2>(a.entries + size_t(visible.row.index) * SIZE, a.window_rings, a.ring, 2 * SIZE);

  float2 terms[SPLITS], sizes[SPLITS], sum = {};
  float highest = sink;
  UNROLLED for (int split = 0; split < SPLITS; ++split) {
    const float* line = a.parts + ((size_t(visible.row.index) * a.heads + head) * SPLITS + min(split, splits - 1)) * (SIZE + 4);
    terms[split] = at<float2>(line, pair), sizes[split] = at<float2>(line + SIZE);
  }
  UNROLLED for (int split = 0; split < SPLITS; ++split) highest = fmaxf(highest, sizes[split].x);
  float total = power_of_two(sink - highest);
  UNROLLED for (int split = 0; split < SPLITS; ++split) {
    const float rescale = split < splits ? power_of_two(sizes[split].x - highest) : 0;
    total = fmaf(rescale, sizes[split].y, total), sum = {fmaf(rescale, terms[split].x, sum.x), fmaf(rescale, terms[split].y, sum.y)};
  }
  at<Half2>(a.result<SIZE>(head), pair) = unrotate(sum.x / total, sum.y / total, angle);
}
