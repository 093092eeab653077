// RMS norms that also update the residual, and a scaled copy of the residual.
#include <common.cuh>

// Each token has a block.
template <int WIDTH, int WARPS, bool BIASED>
DEVICE void add_and_norm(float* residual, const float* delta, const float* weight, Half* out, float epsilon, const float* bias) {
  constexpr int THREADS = 32 * WARPS, ITERS = (WIDTH / 4 + THREADS - 1) / THREADS;
  let_next_kernel_start();
  const size_t line = size_t(blockIdx.x) * WIDTH;
  float4 weights[ITERS] = {}, values[ITERS] = {}, terms[ITERS] = {}, biases[ITERS] = {};
  const auto each = [](auto visit) {
    UNROLLED for (int iter = 0; iter < ITERS; ++iter)
      if (const int i = iter * THREADS + threadIdx.x; i < WIDTH / 4) visit(iter, i);
  };
  each([&](int iter, int i) { weights[iter] = at<float4>(weight, i); });
  if constexpr (BIASED) each([&](int iter, int i) { biases[iter] = at<float4>(bias, i); });
  await_earlier_kernels();
  each([&](int iter, int i) {
    values[iter] = at<float4>(residual + line, i);
    if (delta) terms[iter] = at<float4>(delta + line, i);
  });
  float squares = 0;
  each([&](int iter, int i) {
    float4& v = values[iter];
    v = {v.x + terms[iter].x, v.y + terms[iter].y, v.z + terms[iter].z, v.w + terms[iter].w};
    if constexpr (BIASED) v = {v.x + biases[iter].x, v.y + biases[iter].y, v.z + biases[iter].z, v.w + biases[iter].w};
    at<float4>(residual + line, i) = v;
    squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
  });
  const float scale = rsqrtf(block_reduce<WARPS>(squares, 0.f, Sum(), &at<float>(shared_memory)) / WIDTH + epsilon);
  each([&](int iter, int i) {
    const float4 v = values[iter], w = weights[iter];
    at<uint2>(out + line, i) = {narrow(v.x * scale * w.x, v.y * scale * w.y), narrow(v.z * scale * w.z, v.w * scale * w.w)};
  });
}

template <int WIDTH, int WARPS>
DEVICE void add_rms_norm(float* residual, const float* delta, const float* weight, Half* out, float epsilon) {
  add_and_norm<WIDTH, WARPS, false>(residual, delta, weight, out, epsilon, nullptr);
}

template <int WIDTH, int WARPS>
DEVICE void add_bias_rms_norm(float* residual, const float* delta, const float* weight, Half* out, float epsilon, const float* bias) {
  add_and_norm<WIDTH, WARPS, true>(residual, delta, weight, out, epsilon, bias);
}

// This is `add_rms_norm` for post-normed OUTPUTS, and for a stack of NORMS. See `PostNormWeights` in interface.py.
// If NORMS is 0, `out` gets the sum times `out_scale`.
template <int WIDTH, int WARPS, int OUTPUTS, int NORMS>
DEVICE void post_norm_and_add(float* residual, const float* first, const float* second, const float* output_norms, const float* sum_norm,
                              const float* scale, const float* weights, Half* out, float epsilon, float out_scale) {
  constexpr int THREADS = 32 * WARPS, ITERS = (WIDTH / 4 + THREADS - 1) / THREADS;
  using Share = float[4 * ITERS];  // This is a thread's part of a row, with zeros past the row's end.
  let_next_kernel_start();
  const size_t line = size_t(blockIdx.x) * WIDTH;
  const auto read = [](Share& into, const float* row) {
    UNROLLED for (int iter = 0; iter < ITERS; ++iter) {
      const int i = iter * THREADS + threadIdx.x;
      const float4 v = i < WIDTH / 4 ? at<float4>(row, i) : float4{};
      into[4 * iter] = v.x, into[4 * iter + 1] = v.y, into[4 * iter + 2] = v.z, into[4 * iter + 3] = v.w;
    }
  };
  int reductions = 0;
  const auto inverse_rms = [&](const Share& values) {
    float squares = 0;
    UNROLLED for (int i = 0; i < 4 * ITERS; ++i) squares += values[i] * values[i];
    return rsqrtf(block_reduce<WARPS>(squares, 0.f, Sum(), &at<float>(shared_memory, WARPS * reductions++)) / WIDTH + epsilon);
  };

  Share term_weights[2], sum_weights, out_weights[NORMS ? NORMS : 1], values, delta, other;
  if constexpr (OUTPUTS == 2) read(term_weights[0], output_norms), read(term_weights[1], output_norms + WIDTH);
  read(sum_weights, sum_norm);
  UNROLLED for (int n = 0; n < NORMS; ++n) read(out_weights[n], weights + n * WIDTH);
  const float factor = scale ? *scale : 1;
  await_earlier_kernels();
  read(values, residual + line), read(delta, first + line);
  if constexpr (OUTPUTS == 2) {
    read(other, second + line);
    const float a = inverse_rms(delta), b = inverse_rms(other);
    UNROLLED for (int i = 0; i < 4 * ITERS; ++i) delta[i] = delta[i] * a * term_weights[0][i] + other[i] * b * term_weights[1][i];
  }
  const float inward = inverse_rms(delta);
  UNROLLED for (int i = 0; i < 4 * ITERS; ++i) values[i] = (values[i] + delta[i] * inward * sum_weights[i]) * factor;
  const float outward = NORMS ? inverse_rms(values) : out_scale;
  UNROLLED for (int iter = 0; iter < ITERS; ++iter) {
    const int i = iter * THREADS + threadIdx.x;
    if (i >= WIDTH / 4) break;
    const float* v = values + 4 * iter;
    at<float4>(residual + line, i) = {v[0], v[1], v[2], v[3]};
    if constexpr (!NORMS) at<uint2>(out + line, i) = {narrow(v[0] * outward, v[1] * outward), narrow(v[2] * outward, v[3] * outward)};
    UNROLLED for (int n = 0; n < NORMS; ++n) {
      const auto normed = [&](int c) { return v[c] * outward * out_weights[n][4 * iter + c]; };
      at<uint2>(out + size_t(n) * gridDim.x * WIDTH + line, i) = {narrow(normed(0), normed(1)), narrow(normed(2), normed(3))};
    }
  }
}

template <int WIDTH, int WARPS, int OUTPUTS, int NORMS>
DEVICE void post_norm_add(float* residual, const float* first, const float* second, const float* output_norms,
                          const float* sum_norm, const float* scale, const float* weights, Half* out, float epsilon) {
  post_norm_and_add<WIDTH, WARPS, OUTPUTS, NORMS>(residual, first, second, output_norms, sum_norm, scale, weights, out, epsilon, 0);
}

template <int WIDTH, int WARPS, int OUTPUTS>
DEVICE void post_norm_add_scaled(float* residual, const float* first, const float* second, const float* output_norms,
                                 const float* sum_norm, const float* scale, Half* out, float epsilon, float out_scale) {
  post_norm_and_add<WIDTH, WARPS, OUTPUTS, 0>(residual, first, second, output_norms, sum_norm, scale, nullptr, out, epsilon, out_scale);
}

// Writes a scaled float16 copy of each row, into rows that lie `stride` apart. A thread takes four values.
template <int THREADS>
DEVICE void copy_scaled(const float* residual, Half* out, int width, int stride, float scale) {
  let_next_kernel_start();
  await_earlier_kernels();
  const int i = blockIdx.y * THREADS + threadIdx.x;
  if (i >= width / 4) return;
  const float4 v = at<float4>(residual + size_t(blockIdx.x) * width, i);
  at<uint2>(out + size_t(blockIdx.x) * stride, i) = {narrow(v.x * scale, v.y * scale), narrow(v.z * scale, v.w * scale)};
}
