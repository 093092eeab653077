// The gated activations.
#include <activation.cuh>

// The grid is (tokens, width / (2 * THREADS)). Each row of `both` holds gate and then up.
template <int THREADS>
DEVICE void act_and_mul(const float* both, Half* out, int width, float slope, float cubic, float limit) {
  let_next_kernel_start();
  await_earlier_kernels();
  const size_t row = blockIdx.x;
  const int pair = blockIdx.y * THREADS + threadIdx.x;
  if (pair >= width / 2) return;
  const float2 gates = at<float2>(both + 2 * row * width, pair), ups = at<float2>(both + (2 * row + 1) * width, pair);
  at<Half2>(out + row * width, pair) = narrow(activate(gates.x, ups.x, slope, cubic, limit), activate(gates.y, ups.y, slope, cubic, limit));
}

// Each row of `both` alternates `run` gate values with their `run` up values. A thread makes eight outputs.
template <int THREADS, bool GELU>
DEVICE void act_and_mul_half(const Half* both, Half* out, int width, int run) {
  await_earlier_kernels();
  const int column = 8 * (blockIdx.y * THREADS + threadIdx.x);
  if (column >= width) return;
  both += size_t(blockIdx.x) * 2 * width + column / run * run + column;
  const uint4 gate = at<uint4>(both), up = at<uint4>(both + run);
  const auto pair = [](Half2 g, Half2 u) {
    // cuBLAS overflows to infinity, which would give NaN. `narrow` saturates it.
    g = narrow(widen(g, 0), widen(g, 1)), u = narrow(widen(u, 0), widen(u, 1));
    return narrow(gated<GELU>(widen(g, 0), widen(u, 0)), gated<GELU>(widen(g, 1), widen(u, 1)));
  };
  at<uint4>(out + size_t(blockIdx.x) * width + column) = {pair(gate.x, up.x), pair(gate.y, up.y), pair(gate.z, up.z), pair(gate.w, up.w)};
}

// The grid is (tokens, width / (4 * THREADS)). The rows of `x` lie `stride` apart.
template <int THREADS>
DEVICE void gelu_gate(const float* x, const float* gates, Half* out, int width, int stride, float scale) {
  let_next_kernel_start();
  await_earlier_kernels();
  const size_t row = blockIdx.x;
  const int i = blockIdx.y * THREADS + threadIdx.x;
  if (i >= width / 4) return;
  const float4 v = at<float4>(x + row * stride, i), g = at<float4>(gates + row * width, i);
  const auto one = [&](float gate, float value) { return gated<true>(scale * gate, value); };
  at<uint2>(out + row * width, i) = {narrow(one(g.x, v.x), one(g.y, v.y)), narrow(one(g.z, v.z), one(g.w, v.w))};
}

// Multiplies each value by the sigmoid of its gate. A thread takes four values.
template <int THREADS>
DEVICE void sigmoid_gate(const Half* x, const float* gates, Half* out, int count) {
  let_next_kernel_start();
  await_earlier_kernels();
  const int i = blockIdx.x * THREADS + threadIdx.x;
  if (i >= count / 4) return;
  const uint2 v = at<uint2>(x, i);
  const float4 g = at<float4>(gates, i);
  const auto one = [](float value, float gate) { return __fdividef(value, 1 + power_of_two(-1.44269504f * gate)); };
  at<uint2>(out, i) = {narrow(one(widen(v.x, 0), g.x), one(widen(v.x, 1), g.y)), narrow(one(widen(v.y, 0), g.z), one(widen(v.y, 1), g.w))};
}
