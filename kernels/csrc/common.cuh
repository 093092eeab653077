#pragma once
#include <device.cuh>

#define UNROLLED _Pragma("unroll")

constexpr int PAGE_TOKENS = 64;

// A pointer argument of a launch. It converts to whichever pointer type the kernel takes.
struct Pointer {
  void* address;
  template <class T>
  DEVICE operator T*() const { return static_cast<T*>(address); }
};

template <class T>
DEVICE T& at(void* p, int index = 0) { return static_cast<T*>(p)[index]; }
template <class T>
DEVICE T at(const void* p, int index = 0) { return static_cast<const T*>(p)[index]; }

DEVICE int lane_index() { return threadIdx.x % 32; }
DEVICE int warp_index() { return threadIdx.x / 32; }
DEVICE float minus_infinity() { return __uint_as_float(0xff800000u); }

// Maps floats to integers of the same order. NaNs get a place too, so a top-k by this key always fills every choice.
DEVICE u32 ordered(float value) {
  const u32 bits = __float_as_uint(value);
  return value == 0 ? 0x80000000 : bits >> 31 ? ~bits : bits | 0x80000000;
}

// Returns the offset of a 16-byte unit among 128-byte lines. Eight lines keep the same unit in different banks.
DEVICE u32 swizzled(u32 line, u32 unit) { return 128 * line + 16 * (unit ^ line % 8); }

template <class T>
DEVICE T from_lane(T v, int lane) { return __shfl_sync(~0u, v, lane); }

// Reduces over each group of LANES lanes. Every lane of the group gets the result.
template <int LANES = 32, class T, class Combine>
DEVICE T warp_reduce(T v, Combine combine) {
  UNROLLED for (int distance = LANES / 2; distance; distance /= 2) v = combine(v, __shfl_xor_sync(~0u, v, distance));
  return v;
}
struct Sum {
  template <class T>
  DEVICE T operator()(T a, T b) const { return a + b; }
};
struct Max {
  template <class T>
  DEVICE T operator()(T a, T b) const { return a > b ? a : b; }
};

// `scratch` holds a value for each warp, and must not be written again before the next barrier.
template <int WARPS, class T, class Combine>
DEVICE T block_reduce(T v, T identity, Combine combine, T* scratch) {
  v = warp_reduce(v, combine);
  if (lane_index() == 0) scratch[warp_index()] = v;
  __syncthreads();
  return warp_reduce(lane_index() < WARPS ? scratch[lane_index()] : identity, combine);
}

// Returns SiLU(gate) * up, or the same with GELU's tanh approximation.
template <bool GELU = false>
DEVICE float gated(float gate, float up) {
  const float inner = GELU ? gate * (1.59576912f + 0.0713548163f * gate * gate) : gate;
  return __fdividef(gate, 1 + power_of_two(-1.44269504f * inner)) * up;
}
