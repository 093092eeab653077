// A sigmoid gate on each value. A thread takes four.
#include <common.cuh>

template <int THREADS>
DEVICE void gate(const Half* x, const float* gates, Half* out, int count) {
  let_next_kernel_start();
  await_earlier_kernels();
  const int i = blockIdx.x * THREADS + threadIdx.x;
  if (i >= count / 4) return;
  const uint2 v = at<uint2>(x, i);
  const float4 g = at<float4>(gates, i);
  const auto one = [](float value, float gate) { return __fdividef(value, 1 + power_of_two(-1.44269504f * gate)); };
  at<uint2>(out, i) = {narrow(one(widen(v.x, 0), g.x), one(widen(v.x, 1), g.y)), narrow(one(widen(v.y, 0), g.z), one(widen(v.y, 1), g.w))};
}
