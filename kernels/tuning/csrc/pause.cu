// For timing: what lies between two products of a step, such as a norm. The next product may start meanwhile.
#include <common.cuh>

DEVICE void pause_for(int cycles) {
  let_next_kernel_start();
  await_earlier_kernels();
  for (const long long start = clock64(); clock64() - start < cycles;) {}
}
