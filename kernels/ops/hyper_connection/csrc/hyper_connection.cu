// The hyper-connection between two sublayers. See `HyperConnectionWeights` in interface.py.
//
// The projection has too many weights for one block to read quickly. So the first kernel takes a token in slices of
// columns, and leaves a record of partial sums for each slice. The second kernel adds those in order, and applies them.
#include <common.cuh>

constexpr int NUM_STREAMS = 4, MIXES = (1 + NUM_STREAMS) * NUM_STREAMS;
constexpr int SLICE = 128, SLICE_ROWS = 8;  // A block takes this many columns and tokens, with a warp for each token.
constexpr int RECORD = 32;  // A record holds a sum for each weight, and then the sum of squares.

DEVICE float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }
DEVICE float4 plus(float4 sum, float factor, float4 v) {
  return {fmaf(factor, v.x, sum.x), fmaf(factor, v.y, sum.y), fmaf(factor, v.z, sum.z), fmaf(factor, v.w, sum.w)};
}
DEVICE float sigmoid(float x) { return 1 / (1 + power_of_two(-1.44269504f * x)); }

// The grid is (tokens / SLICE_ROWS, slices). Without `mixes` nothing is written, and with no WEIGHTS nothing is
// projected.
template <int WIDTH, int WEIGHTS>
DEVICE void hc_post(float* streams, const float* term, const float* other_term, const float* mixes,
                    const float* projection, float* records, int rows) {
  constexpr int OWN = WEIGHTS ? (WEIGHTS + SLICE_ROWS - 1) / SLICE_ROWS : 1;
  let_next_kernel_start();
  const int lane = lane_index(), warp = warp_index(), column = blockIdx.y * SLICE + 4 * lane;
  const int first = blockIdx.x * SLICE_ROWS, count = min(SLICE_ROWS, rows - first);
  const auto record = [&](int row) { return records + (size_t(first + row) * gridDim.y + blockIdx.y) * RECORD; };
  float4 weights[OWN][NUM_STREAMS] = {};
  UNROLLED for (int i = 0; i < OWN; ++i) UNROLLED for (int s = 0; s < NUM_STREAMS; ++s)
    if (const int weight = warp + SLICE_ROWS * i; weight < WEIGHTS && column < WIDTH)
      weights[i][s] = at<float4>(projection + (weight * NUM_STREAMS + s) * WIDTH + column);
  await_earlier_kernels();

  float4 values[NUM_STREAMS] = {};
  if (warp < count && column < WIDTH) {
    const size_t row = first + warp;
    float* const line = streams + row * NUM_STREAMS * WIDTH + column;
    UNROLLED for (int s = 0; s < NUM_STREAMS; ++s) values[s] = at<float4>(line + s * WIDTH);
    if (mixes) {
      float4 added = at<float4>(term + row * WIDTH + column), mixed[NUM_STREAMS] = {};
      if (other_term) added = plus(added, 1, at<float4>(other_term + row * WIDTH + column));
      UNROLLED for (int source = 0; source <= NUM_STREAMS; ++source) {
        const float4 to = at<float4>(mixes + row * MIXES, source), from = source ? values[source - 1] : added;
        const float factors[NUM_STREAMS] = {to.x, to.y, to.z, to.w};
        UNROLLED for (int s = 0; s < NUM_STREAMS; ++s) mixed[s] = plus(mixed[s], factors[s], from);
      }
      UNROLLED for (int s = 0; s < NUM_STREAMS; ++s) at<float4>(line + s * WIDTH) = values[s] = mixed[s];
    }
  }
  if (!WEIGHTS) return;
  float squares = 0;
  UNROLLED for (int s = 0; s < NUM_STREAMS; ++s) {
    at<float4>(shared_memory, (warp * NUM_STREAMS + s) * 32 + lane) = values[s];
    squares += dot(values[s], values[s]);
  }
  __syncthreads();
  squares = warp_reduce(squares, Sum());
  if (warp < count && lane == 0) record(warp)[WEIGHTS] = squares;
  for (int row = 0; row < count; ++row) {
    float sums[OWN] = {};
    UNROLLED for (int s = 0; s < NUM_STREAMS; ++s) {
      const float4 v = at<float4>(shared_memory, (row * NUM_STREAMS + s) * 32 + lane);
      UNROLLED for (int i = 0; i < OWN; ++i) sums[i] += dot(weights[i][s], v);
    }
    UNROLLED for (int i = 0; i < OWN; ++i) sums[i] = warp_reduce(sums[i], Sum());
    UNROLLED for (int i = 0; i < OWN; ++i)
      if (const int weight = warp + SLICE_ROWS * i; weight < WEIGHTS && lane == 0) record(row)[weight] = sums[i];
  }
}

// One warp calls this, with a logit in each lane. Each lane runs Sinkhorn on the whole matrix, which is quicker than
// shuffling.
DEVICE void write_mixes(float logit, float* mixes, int sinkhorn_iters, float floor) {
  float m[NUM_STREAMS][NUM_STREAMS];
  UNROLLED for (int from = 0; from < NUM_STREAMS; ++from) {
    float best = minus_infinity(), total = 0;
    UNROLLED for (int to = 0; to < NUM_STREAMS; ++to) best = fmaxf(best, m[from][to] = from_lane(logit, (2 + from) * NUM_STREAMS + to));
    UNROLLED for (int to = 0; to < NUM_STREAMS; ++to) total += m[from][to] = power_of_two(1.44269504f * (m[from][to] - best));
    UNROLLED for (int to = 0; to < NUM_STREAMS; ++to) m[from][to] = __fdividef(m[from][to], total) + floor;
  }
  const auto balance = [&](float& a, float& b, float& c, float& d) {
    const float factor = __fdividef(1, (a + b) + (c + d) + floor);
    a *= factor, b *= factor, c *= factor, d *= factor;
  };
  for (int round = 0; round < sinkhorn_iters; ++round) {
    if (round) UNROLLED for (int i = 0; i < NUM_STREAMS; ++i) balance(m[i][0], m[i][1], m[i][2], m[i][3]);
    UNROLLED for (int i = 0; i < NUM_STREAMS; ++i) balance(m[0][i], m[1][i], m[2][i], m[3][i]);
  }
  if (lane_index() / NUM_STREAMS == 1) mixes[lane_index() - NUM_STREAMS] = 2 * sigmoid(logit);
  if (lane_index() == 0)
    UNROLLED for (int i = 0; i < NUM_STREAMS; ++i) at<float4>(mixes, 1 + i) = {m[i][0], m[i][1], m[i][2], m[i][3]};
}

// The grid is (tokens, 1 or 2). A token's first block reads the streams, while its second computes the mixes.
template <int WIDTH, int WEIGHTS, int WARPS>
DEVICE void hc_pre(const float* streams, const float* records, const float* scales, const float* biases,
                   const float* norm, Half* out, float* mixes, int sinkhorn_iters, float floor, float epsilon) {
  constexpr int SLICES = (WIDTH + SLICE - 1) / SLICE, THREADS = 32 * WARPS, ITERS = (WIDTH / 4 + THREADS - 1) / THREADS;
  let_next_kernel_start();
  const bool reads = blockIdx.y == 0;
  if (!reads && warp_index()) return;
  const auto each = [&](auto visit) {
    UNROLLED for (int iter = 0; iter < ITERS; ++iter)
      if (const int i = iter * THREADS + threadIdx.x; reads && i < WIDTH / 4) visit(iter, i);
  };
  const size_t row = blockIdx.x;
  const int weight = min(lane_index(), WEIGHTS - 1);
  const float scale = scales[min(weight / NUM_STREAMS, 2)], bias = biases[weight];
  float4 norms[ITERS] = {}, values[ITERS][NUM_STREAMS] = {}, sums[ITERS] = {};
  each([&](int iter, int i) { norms[iter] = at<float4>(norm, i); });
  await_earlier_kernels();

  each([&](int iter, int i) {
    UNROLLED for (int s = 0; s < NUM_STREAMS; ++s) values[iter][s] = at<float4>(streams + (row * NUM_STREAMS + s) * WIDTH, i);
  });
  float sum = 0;
  UNROLLED for (int slice = 0; slice < SLICES; ++slice) sum += records[(row * SLICES + slice) * RECORD + min(lane_index(), WEIGHTS)];
  const float logit = sum * rsqrtf(from_lane(sum, WEIGHTS) / (NUM_STREAMS * WIDTH) + epsilon) * scale + bias;
  if (!reads) return write_mixes(logit, mixes + row * MIXES, sinkhorn_iters, floor);

  const float own = sigmoid(logit) + floor;
  UNROLLED for (int s = 0; s < NUM_STREAMS; ++s) {
    const float factor = from_lane(own, s);
    UNROLLED for (int iter = 0; iter < ITERS; ++iter) sums[iter] = plus(sums[iter], factor, values[iter][s]);
  }
  float squares = 0;
  UNROLLED for (int iter = 0; iter < ITERS; ++iter) squares += dot(sums[iter], sums[iter]);
  const float inverse = rsqrtf(block_reduce<WARPS>(squares, 0.f, Sum(), &at<float>(shared_memory)) / WIDTH + epsilon);
  each([&](int iter, int i) {
    const float4 v = sums[iter], w = norms[iter];
    at<uint2>(out + row * WIDTH, i) = {narrow(v.x * inverse * w.x, v.y * inverse * w.y), narrow(v.z * inverse * w.z, v.w * inverse * w.w)};
  });
}
