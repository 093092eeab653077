// What the kernels of latent attention share. See `Latent` and `LatentState` in interface.py.
#pragma once
#include <common.cuh>

// A row's place in its sequence and in its run.
struct Row {
  int index, position, slot;
  int before, after;  // the run's other rows

  // For the whole warp. Padding has a position of -1.
  DEVICE Row(int index, const int* positions, const int* slots, const int* spans, int sequences)
      : index(index), position(positions[index]), slot(slots[index]), before(-1), after(-1) {
    for (int i = lane_index(); i < sequences; i += 32)
      if (const int offset = index - spans[2 * i], count = spans[2 * i + 1]; offset >= 0 && offset < count)
        before = offset, after = count - 1 - offset;
    before = warp_reduce(before, Max()), after = warp_reduce(after, Max());
    if (before < 0) position = -1;
  }

  DEVICE size_t in_ring(int length, int back = 0) const { return size_t(slot) * length + (position - back) % length; }

  // For the whole block: copies a line to the row's place in its ring, unless a later row of the run has that place.
  template <int THREADS>
  DEVICE void keep(const void* line, void* rings, int length, int bytes) const {
    if (after >= length) return;
    char* const place = static_cast<char*>(rings) + in_ring(length) * bytes;
    _Pragma("unroll 4") for (int i = threadIdx.x; i < bytes / 16; i += THREADS) at<uint4>(place, i) = at<uint4>(line, i);
  }
};

// Where a pooled entry lies among all pages' entries. `pages` are its sequence's.
DEVICE size_t pooled_place(const int* pages, int entry, int ratio) {
  const int last = (entry + 1) * ratio - 1;
  return size_t(pages[last / PAGE_TOKENS]) * ((PAGE_TOKENS + ratio - 1) / ratio) + last % PAGE_TOKENS / ratio;
}

// The cosine and sine for one pair of a head of `size`, whose last `turned` pairs turn.
DEVICE float2 angle_of(int pair, int size, int position, const float* frequencies, int turned) {
  float2 angle = {1, 0};
  if (const int i = pair - (size / 2 - turned); i >= 0 && i < turned) {
    const double half_turns = position * frequencies[i] * 0.31830988618379067;
    sincospif(float(half_turns - 2 * rint(half_turns / 2)), &angle.y, &angle.x);
  }
  return angle;
}
DEVICE Half2 turn(float a, float b, float2 angle) { return narrow(a * angle.x - b * angle.y, b * angle.x + a * angle.y); }
DEVICE Half2 turn_back(float a, float b, float2 angle) { return turn(a, b, {angle.x, -angle.y}); }
