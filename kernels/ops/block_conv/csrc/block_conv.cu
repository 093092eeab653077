// The convolution that `block_conv` in interface.py defines. A thread takes one channel of one token.
#include <common.cuh>

template <int THREADS, int TAPS, bool HALF>
DEVICE void block_conv(const void* x, const float* base, const float* added, void* out, int width, int group, int added_stride, int block) {
  let_next_kernel_start();
  const int row = blockIdx.x, channel = min(int(blockIdx.y * THREADS + threadIdx.x), width - 1);
  float weights[TAPS], sum = 0;
  UNROLLED for (int tap = 0; tap < TAPS; ++tap) weights[tap] = base[tap * width + channel];
  await_earlier_kernels();
  UNROLLED for (int tap = 0; tap < TAPS; ++tap) {
    if (tap > row % block) break;
    const int i = (row - tap) * width + channel;
    const float value = HALF ? widen(at<Half>(x, i), 0) : at<float>(x, i);
    sum = fmaf(weights[tap] + added[row * added_stride + (tap * width + channel) / group], value, sum);
  }
  if (HALF) at<Half>(out, row * width + channel) = Half(narrow(sum, 0));
  else at<float>(out, row * width + channel) = sum;
}
