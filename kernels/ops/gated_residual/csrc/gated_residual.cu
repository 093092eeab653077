// The gated residual streams. interface.py describes `projected`.
#include <matmul.cuh>

constexpr int STREAMS = 4;

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + power_of_two(-1.44269504f * x)); }

// The grid is (tokens, STREAMS). `output` and `norm` may be null.
template <int HIDDEN, int WARPS>
DEVICE void add_and_norm_streams(float* streams, const float* output, const float* projected, const float* norm, Half* out,
                                 int projected_width, float epsilon) {
  constexpr int THREADS = 32 * WARPS, ITERS = (HIDDEN / 4 + THREADS - 1) / THREADS;
  let_next_kernel_start();
  const size_t token = blockIdx.x, line = (token * STREAMS + blockIdx.y) * HIDDEN;
  const auto load = [](float4 (&into)[ITERS], const float* row) {
    UNROLLED for (int iter = 0; iter < ITERS; ++iter)
      if (const int i = iter * THREADS + threadIdx.x; i < HIDDEN / 4) into[iter] = at<float4>(row, i);
  };
  float4 weights[ITERS] = {}, values[ITERS] = {}, terms[ITERS] = {};
  if (norm) load(weights, norm + blockIdx.y * HIDDEN);
  await_earlier_kernels();
  load(values, streams + line);
  if (output) {
    load(terms, output + token * HIDDEN);
    const float share = 2 * sigmoid(projected[(token + 1) * projected_width - STREAMS + blockIdx.y] / STREAMS);
    UNROLLED for (int iter = 0; iter < ITERS; ++iter) {
      const float4 v = values[iter], t = terms[iter];
      values[iter] = {fmaf(share, t.x, v.x), fmaf(share, t.y, v.y), fmaf(share, t.z, v.z), fmaf(share, t.w, v.w)};
      if (const int i = iter * THREADS + threadIdx.x; i < HIDDEN / 4) at<float4>(streams + line, i) = values[iter];
    }
  }
  if (!norm) return;
  float squares = 0;
  UNROLLED for (const float4& v : values) squares = fmaf(v.x, v.x, fmaf(v.y, v.y, fmaf(v.z, v.z, fmaf(v.w, v.w, squares))));
  const float scale = rsqrtf(block_reduce<WARPS>(squares, 0.f, Sum(), &at<float>(shared_memory)) / HIDDEN + epsilon);
  UNROLLED for (int iter = 0; iter < ITERS; ++iter) {
    const float4 v = values[iter], w = weights[iter];
    if (const int i = iter * THREADS + threadIdx.x; i < HIDDEN / 4)
      at<uint2>(out + line, i) = {narrow(v.x * scale * w.x, v.y * scale * w.y), narrow(v.z * scale * w.z, v.w * scale * w.w)};
  }
}

// Fuses the bottleneck's activation, the `up` matmul, the gates and the mean, so the gates never reach global memory.
//
// A block makes 16 * TILES columns of the result, and has a warp for each of their tiles in each stream. The warp
// dequantises its 16 rows of `up` into registers while earlier kernels still run. The block then takes GROUP tokens at
// a time, in turn with the other blocks of its columns. A sum has the same order whatever TILES and GROUP are.
template <class Format, int RANK, int TILES, int GROUP>
DEVICE void mix_streams(const Half* normed, const float* projected, const char* up, Half* out, int tokens, int hidden,
                        int projected_width) {
  constexpr int THREADS = 32 * STREAMS * TILES, CHUNKS = (RANK + 63) / 64, PIECES = (CHUNKS + Format::CHUNKS - 1) / Format::CHUNKS;
  constexpr int INPUT_LINE = 64 * CHUNKS + 32, LOGIT_LINE = 16 * TILES + 4;  // Padding spreads the tokens over the banks.
  constexpr int PAIRS = 8 * TILES, OWN_PAIRS = (GROUP * PAIRS + THREADS - 1) / THREADS;
  let_next_kernel_start();
  const int lane = lane_index(), stream = warp_index() % STREAMS, tile = warp_index() / STREAMS;
  up += size_t(stream * hidden / 16 + min(int(blockIdx.x * TILES + tile), hidden / 16 - 1)) * PIECES * Format::BYTES;
  Fragment weights[CHUNKS];
  UNROLLED for (int piece = 0; piece < PIECES; ++piece) {
    Format held;
    held.open(up + piece * Format::BYTES);
    UNROLLED for (int chunk = 0; chunk < Format::CHUNKS; ++chunk)
      if (piece * Format::CHUNKS + chunk < CHUNKS) held.read(chunk, weights[piece * Format::CHUNKS + chunk]);
  }
  Half* const inputs = &at<Half>(shared_memory);
  float* const logits = &at<float>(inputs + GROUP * INPUT_LINE);
  await_earlier_kernels();

  for (int first = blockIdx.y * GROUP; first < tokens; first += gridDim.y * GROUP) {
    const int count = min(GROUP, tokens - first);
    const auto each_pair = [&](auto visit) {
      UNROLLED for (int own = 0; own < OWN_PAIRS; ++own) {
        const int i = own * THREADS + threadIdx.x, pair = blockIdx.x * PAIRS + i % PAIRS;
        if (i / PAIRS < count && pair < hidden / 2) visit(own, i / PAIRS, i % PAIRS, pair);
      }
    };
    Half2 values[OWN_PAIRS][STREAMS];
    each_pair([&](int own, int token, int, int pair) {
      UNROLLED for (int s = 0; s < STREAMS; ++s) values[own][s] = at<Half2>(normed + (size_t(first + token) * STREAMS + s) * hidden, pair);
    });
    UNROLLED for (int iter = 0; iter < GROUP * 16 * CHUNKS; iter += THREADS) {
      const int i = iter + threadIdx.x, token = i / (16 * CHUNKS), quad = i % (16 * CHUNKS);
      const float4 v = token < count && quad < RANK / 4 ? at<float4>(projected + size_t(first + token) * projected_width, quad) : float4{};
      const auto active = [](float x) { return gated(x / STREAMS, 1); };
      if (token < GROUP) at<uint2>(inputs + token * INPUT_LINE, quad) = {narrow(active(v.x), active(v.y)), narrow(active(v.z), active(v.w))};
    }
    __syncthreads();
    for (int eight = 0; eight < count; eight += 8) {
      float sums[2][4] = {};  // Two chains of sums hide the latency of `mma`.
      UNROLLED for (int chunk = 0; chunk < CHUNKS; ++chunk) UNROLLED for (int half = 0; half < 2; ++half)
        multiply_group(sums[half], weights[chunk][half], at<uint4>(inputs + (eight + lane / 4) * INPUT_LINE + 64 * chunk + 32 * half, lane % 4));
      UNROLLED for (int c = 0; c < 4; ++c)
        logits[(stream * GROUP + eight + lane % 4 * 2 + c % 2) * LOGIT_LINE + 16 * tile + c / 2 * 8 + lane / 4] = sums[0][c] + sums[1][c];
    }
    __syncthreads();
    each_pair([&](int own, int token, int place, int pair) {
      float2 sum = {};
      UNROLLED for (int s = 0; s < STREAMS; ++s) {
        const float2 logit = at<float2>(logits + (s * GROUP + token) * LOGIT_LINE, place);
        sum = {fmaf(sigmoid(logit.x), widen(values[own][s], 0), sum.x), fmaf(sigmoid(logit.y), widen(values[own][s], 1), sum.y)};
      }
      at<Half2>(out + size_t(first + token) * hidden, pair) = narrow(sum.x / STREAMS, sum.y / STREAMS);
    });
  }
}
