// The indexer, which selects a token's pooled entries. A token that sees no more than `top_k` needs neither kernel.
#include <latent.cuh>

constexpr int RATIO = 4, PAGE_ENTRIES = PAGE_TOKENS / RATIO;

// The grid is (tokens, blocks per token). A warp holds all the heads, and takes one page at a time, whose entries are
// one tile. A lane reads eight dimensions of both operands, which changes only the order of a sum.
template <int HEADS, int SIZE, int WARPS>
DEVICE void score_entries(const float* queries, const float* head_weights, const Half* index, float* scores,
                          const float* inv_freq, const int* positions, const int* slots, const int* page_table,
                          int table_width, int query_width, int weights_width, int rope_pairs, int top_k) {
  static_assert(PAGE_ENTRIES == 16);
  constexpr int THREADS = 32 * WARPS, LINE = SIZE + 32;  // Padding spreads the heads over the banks.
  let_next_kernel_start();
  const size_t row = blockIdx.x;
  const int lane = lane_index(), position = positions[row], count = (position + 1) / RATIO;
  const int pages = count > top_k ? (count + PAGE_ENTRIES - 1) / PAGE_ENTRIES : 0;
  if (blockIdx.y * WARPS >= pages) {
    if (blockIdx.y == 0) await_earlier_kernels();  // The next kernel waits only for this one.
    return;
  }
  float2* const angles = &at<float2>(shared_memory + HEADS * LINE * sizeof(Half));
  for (int pair = threadIdx.x; pair < SIZE / 2; pair += THREADS) angles[pair] = angle_of(pair, SIZE, position, inv_freq, rope_pairs);
  const int* const table = page_table + size_t(slots[row]) * table_width;
  __syncthreads();
  await_earlier_kernels();

  constexpr int ITERS = (HEADS * SIZE / 4 + THREADS - 1) / THREADS;
  const auto own = [](int step) { return min(int(step * THREADS + threadIdx.x), HEADS * SIZE / 4 - 1); };
  float4 raw[ITERS];
  UNROLLED for (int step = 0; step < ITERS; ++step) raw[step] = at<float4>(queries + row * query_width, own(step));
  float2 weights[HEADS / 8];
  UNROLLED for (int h = 0; h < HEADS / 8; ++h) weights[h] = at<float2>(head_weights + row * weights_width, 4 * h + lane % 4);
  UNROLLED for (int step = 0; step < ITERS; ++step) {
    const int head = own(step) / (SIZE / 4), pair = own(step) % (SIZE / 4) * 2;
    const float4 v = raw[step];
    at<uint2>(&at<Half>(shared_memory, head * LINE + 2 * pair)) = {rotate(v.x, v.y, angles[pair]), rotate(v.z, v.w, angles[pair + 1])};
  }
  __syncthreads();
  uint4 heads[HEADS / 8][SIZE / 32];
  UNROLLED for (int h = 0; h < HEADS / 8; ++h) UNROLLED for (int d = 0; d < SIZE / 32; ++d)
    heads[h][d] = at<uint4>(&at<Half>(shared_memory, (8 * h + lane / 4) * LINE + 32 * d), lane % 4);

  for (int page = blockIdx.y * WARPS + warp_index(); page < pages; page += gridDim.y * WARPS) {
    const Half* const keys = index + (size_t(table[page]) * PAGE_ENTRIES + lane / 4) * SIZE;
    uint4 top[SIZE / 32], bottom[SIZE / 32];
    UNROLLED for (int d = 0; d < SIZE / 32; ++d)
      top[d] = at<uint4>(keys + 32 * d, lane % 4), bottom[d] = at<uint4>(keys + 8 * SIZE + 32 * d, lane % 4);
    float sums[2] = {};
    UNROLLED for (int h = 0; h < HEADS / 8; ++h) {
      float c[4] = {};
      UNROLLED for (int d = 0; d < SIZE / 32; ++d) {
        mma(c, top[d].x, bottom[d].x, top[d].y, bottom[d].y, heads[h][d].x, heads[h][d].y);
        mma(c, top[d].z, bottom[d].z, top[d].w, bottom[d].w, heads[h][d].z, heads[h][d].w);
      }
      UNROLLED for (int half = 0; half < 2; ++half)
        sums[half] += fmaxf(c[2 * half], 0) * weights[h].x + fmaxf(c[2 * half + 1], 0) * weights[h].y;
    }
    UNROLLED for (int half = 0; half < 2; ++half) {
      const float score = warp_reduce<4>(sums[half], Sum());
      if (lane % 4 == 0) scores[(row * table_width + page) * PAGE_ENTRIES + 8 * half + lane / 4] = score;
    }
  }
}

// Returns the sum over the threads before this one. `scratch` is as in `block_reduce`.
DEVICE int sum_before(int own, int* scratch) {
  const int lane = lane_index();
  int sum = own;
  UNROLLED for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = from_lane(sum, max(lane - distance, 0));
    if (lane >= distance) sum += earlier;
  }
  if (lane == 31) scratch[warp_index()] = sum;
  __syncthreads();
  return sum - own + warp_reduce(lane < warp_index() ? scratch[lane] : 0, Sum());
}

// Each token has a block. A radix select finds the lowest score to take, eleven bits at a time, and then lists the
// entries.
template <int WARPS>
DEVICE void index_top_k(const float* scores, int* selected, const int* positions, int table_width, int top_k) {
  constexpr int THREADS = 32 * WARPS, BINS = 2048, OWN_BINS = BINS / THREADS;
  let_next_kernel_start();
  const int count = (positions[blockIdx.x] + 1) / RATIO;
  await_earlier_kernels();
  if (count <= top_k) return;
  scores += size_t(blockIdx.x) * table_width * PAGE_ENTRIES, selected += size_t(blockIdx.x) * top_k;
  const auto visit_four = [&](int quad, auto visit) {
    const float4 v = at<float4>(scores, quad);
    const float values[4] = {v.x, v.y, v.z, v.w};
    UNROLLED for (int j = 0; j < 4; ++j)
      if (4 * quad + j < count) visit(4 * quad + j, ordered(values[j]));
  };
  u32* const bins = &at<u32>(shared_memory);
  int* const scratch = &at<int>(shared_memory, BINS);
  int* const found = scratch + 2 * WARPS;
  const int quads = (count + 3) / 4;

  u32 lowest = 0, known = 0;
  int ties = top_k;  // This many are wanted of the scores that agree with `lowest` in the known bits.
  for (int shift = 21; shift > -11; shift -= 11) {
    const int low = max(shift, 0);
    UNROLLED for (int j = 0; j < OWN_BINS; ++j) bins[j * THREADS + threadIdx.x] = 0;
    __syncthreads();
    _Pragma("unroll 4") for (int quad = threadIdx.x; quad < quads; quad += THREADS)
      visit_four(quad, [&](int, u32 key) {
        if ((key & known) == lowest) atomicAdd(bins + ((key & ~known) >> low), 1u);
      });
    __syncthreads();
    const int first_bin = BINS - 1 - threadIdx.x * OWN_BINS;
    int sizes[OWN_BINS], own = 0;
    UNROLLED for (int j = 0; j < OWN_BINS; ++j) own += sizes[j] = bins[first_bin - j];
    int above = sum_before(own, scratch);
    UNROLLED for (int j = 0; j < OWN_BINS; above += sizes[j++])
      if (above < ties && ties <= above + sizes[j]) found[0] = first_bin - j, found[1] = ties - above;
    __syncthreads();
    lowest |= u32(found[0]) << low, known = ~0u << low, ties = found[1];
  }

  const int share = (quads + THREADS - 1) / THREADS, first = threadIdx.x * share, last = min(first + share, quads);
  int higher = 0, equal = 0;
  for (int quad = first; quad < last; ++quad)
    visit_four(quad, [&](int, u32 key) { higher += key > lowest, equal += key == lowest; });
  higher = sum_before(higher, scratch), equal = sum_before(equal, scratch + WARPS);
  for (int quad = first; quad < last; ++quad)
    visit_four(quad, [&](int entry, u32 key) {
      if (key > lowest || (key == lowest && equal < ties)) selected[higher + min(equal, ties)] = entry;
      higher += key > lowest, equal += key == lowest;
    });
}
