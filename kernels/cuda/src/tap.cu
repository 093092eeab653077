// A scaled half-precision copy of each row, into rows that lie `stride` apart. A thread takes four values.
#include <common.cuh>

template <int THREADS>
DEVICE void tap(const float* residual, Half* out, int width, int stride, float scale) {
  let_next_kernel_start();
  await_earlier_kernels();
  const int i = blockIdx.y * THREADS + threadIdx.x;
  if (i >= width / 4) return;
  const float4 v = at<float4>(residual + size_t(blockIdx.x) * width, i);
  at<uint2>(out + size_t(blockIdx.x) * stride, i) = {narrow(v.x * scale, v.y * scale), narrow(v.z * scale, v.w * scale)};
}
