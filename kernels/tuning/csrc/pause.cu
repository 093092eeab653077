// The tuner runs this between two matmuls, in place of a small kernel such as a norm. The next matmul may start
// meanwhile.
#include <common.cuh>

DEVICE void pause_for(int cycles) {
  let_next_kernel_start();
  await_earlier_kernels();
  for (const long long start = clock64(); clock64() - start < cycles;) {}
}
