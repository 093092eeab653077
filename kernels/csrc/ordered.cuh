#pragma once
#include <common.cuh>

// Maps floats to integers of the same order. NaNs get a place too, so a top-k by this key always fills every choice.
DEVICE u32 ordered(float value) {
  const u32 bits = __float_as_uint(value);
  return value == 0 ? 0x80000000 : bits >> 31 ? ~bits : bits | 0x80000000;
}
