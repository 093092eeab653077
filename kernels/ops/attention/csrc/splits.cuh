// What the decode kernels share. They divide a sequence's keys into splits, and the splits among blocks.
#pragma once
#include <common.cuh>

constexpr float MIN_SCORE = -1e30f;

// A CUDA graph's grid is sized for the most sequences that it could hold. This gives the blocks of padding to the real
// sequences, as further blocks for their splits.
DEVICE void lend_padding_blocks(const int* spans, int& sequence, int& split_block, int& split_blocks) {
  int sequences = 1;
  for (int i = lane_index(); i < gridDim.z; i += 32) sequences = spans[2 * i + 1] ? i + 1 : sequences;
  sequences = warp_reduce(sequences, Max());
  sequence %= sequences, split_block += blockIdx.z / sequences * split_blocks;
  split_blocks *= (gridDim.z - 1 - sequence) / sequences + 1;
}
