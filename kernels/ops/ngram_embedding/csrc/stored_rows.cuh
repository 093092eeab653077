// Reads single weights of GGUF's blocks as a file stores them. A block may start at any byte.
#pragma once
#include <formats.cuh>

namespace stored {

using Bytes = const unsigned char*;

DEVICE u32 two_bytes(Bytes p) { return p[0] | p[1] << 8; }
DEVICE u32 four_bytes(Bytes p) { return two_bytes(p) | two_bytes(p + 2) << 16; }
DEVICE float half_at(Bytes p) { return widen(two_bytes(p), 0); }
DEVICE int nibble(Bytes codes, int i) { return codes[i % 16] >> i / 16 * 4 & 15; }

template <int WEIGHTS, int SIZE>
struct Block {
  static constexpr int BLOCK = WEIGHTS, BYTES = SIZE;
};

struct F32 : Block<1, 4> {
  static DEVICE float weight(Bytes block, int) { return __uint_as_float(four_bytes(block)); }
};
struct F16 : Block<1, 2> {
  static DEVICE float weight(Bytes block, int) { return half_at(block); }
};
struct BF16 : Block<1, 2> {
  static DEVICE float weight(Bytes block, int) { return __uint_as_float(two_bytes(block) << 16); }
};
// Read as a float16's exponent and mantissa, the bits are 256 times too small.
struct F8_E4M3 : Block<1, 1> {
  static DEVICE float weight(Bytes block, int) { return 256 * widen((*block & 128) << 8 | (*block & 127) << 7, 0); }
};
struct Q8_0 : Block<32, 34> {
  static DEVICE float weight(Bytes block, int i) { return half_at(block) * static_cast<signed char>(block[2 + i]); }
};

// A block holds a scale, any offset, any fifth bits, and then the nibbles.
template <int BITS, bool OFFSET>
struct Linear : Block<32, 2 + 2 * OFFSET + 4 * BITS> {
  static DEVICE float weight(Bytes block, int i) {
    const Bytes codes = block + 2 + 2 * OFFSET;
    const int code = BITS == 4 ? nibble(codes, i) : nibble(codes + 4, i) | (codes[i / 8] >> i % 8 & 1) << 4;
    return OFFSET ? half_at(block) * code + half_at(block + 2) : half_at(block) * (code - (1 << BITS) / 2);
  }
};
using Q4_0 = Linear<4, false>;
using Q4_1 = Linear<4, true>;
using Q5_0 = Linear<5, false>;
using Q5_1 = Linear<5, true>;

struct IQ4_NL : Block<32, 18> {
  static DEVICE float weight(Bytes block, int i) {
    constexpr u64 LOW = IQ4_LEVELS[0] | u64(IQ4_LEVELS[1]) << 32, HIGH = IQ4_LEVELS[2] | u64(IQ4_LEVELS[3]) << 32;
    const int code = nibble(block + 2, i);
    return half_at(block) * static_cast<signed char>((code < 8 ? LOW : HIGH) >> code % 8 * 8);
  }
};

}  // namespace stored
