#pragma once
#include <common.cuh>

// Integers in the order of the floats. Even NaNs have a place in it, so a choice by it is always complete.
DEVICE u32 ordered(float value) {
  const u32 bits = __float_as_uint(value);
  return value == 0 ? 0x80000000 : bits >> 31 ? ~bits : bits | 0x80000000;
}
