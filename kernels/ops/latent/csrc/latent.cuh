// Helpers for the kernels of latent attention. See `LatentParams` and `LatentState` in interface.py.
#pragma once
#include <common.cuh>

// A token's place in its sequence and in its span.
struct Row {
  int index, position, slot;
  int before, after;  // The span has this many tokens before and after it.

  // The whole warp must call this. Padding gets a position of -1.
  DEVICE Row(int index, const int* positions, const int* slots, const int* spans, int sequences)
      : index(index), position(positions[index]), slot(slots[index]), before(-1), after(-1) {
    for (int i = lane_index(); i < sequences; i += 32)
      if (const int offset = index - spans[2 * i], count = spans[2 * i + 1]; offset >= 0 && offset < count)
        before = offset, after = count - 1 - offset;
    before = warp_reduce(before, Max()), after = warp_reduce(after, Max());
    if (before < 0) position = -1;
  }

  DEVICE size_t in_ring(int length, int back = 0) const { return size_t(slot) * length + (position - back) % length; }

  // Copies a line to the token's place in its ring, unless a later token of the span has that place. The whole block
  // must call this.
  template <int THREADS>
  DEVICE void keep(const void* line, void* rings, int length, int bytes) const {
    if (after >= length) return;
    char* const place = static_cast<char*>(rings) + in_ring(length) * bytes;
    _Pragma("unroll 4") for (int i = threadIdx.x; i < bytes / 16; i += THREADS) at<uint4>(place, i) = at<uint4>(line, i);
  }
};

// Returns a pooled entry's index among all pages' entries. `pages` is its sequence's page table.
DEVICE size_t pooled_place(const int* pages, int entry, int ratio) {
  const int last = (entry + 1) * ratio - 1;
  return size_t(pages[last / PAGE_TOKENS]) * ((PAGE_TOKENS + ratio - 1) / ratio) + last % PAGE_TOKENS / ratio;
}

// Returns RoPE's cosine and sine for one pair of a head of `size`. Only the last `rope_pairs` pairs rotate.
DEVICE float2 angle_of(int pair, int size, int position, const float* inv_freq, int rope_pairs) {
  float2 angle = {1, 0};
  if (const int i = pair - (size / 2 - rope_pairs); i >= 0 && i < rope_pairs) {
    const double over_pi = position * inv_freq[i] * 0.31830988618379067;
    sincospif(float(over_pi - 2 * rint(over_pi / 2)), &angle.y, &angle.x);
  }
  return angle;
}
DEVICE Half2 rotate(float a, float b, float2 angle) { return narrow(a * angle.x - b * angle.y, b * angle.x + a * angle.y); }
DEVICE Half2 unrotate(float a, float b, float2 angle) { return rotate(a, b, {angle.x, -angle.y}); }
