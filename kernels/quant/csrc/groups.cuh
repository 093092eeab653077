// The group formats, in which each BLOCK columns of a row have a scale and, unless the codes are floats, a zero point.
//
// A piece has 2 KB of codes, then the scales, then the zero points. Both list, for each g and each block, row g and then
// row g + 8. Codes are read 256 times too small and scales are stored 256 times too large, so that a small scale keeps
// its precision in a half.
#pragma once
#include <codes.cuh>

// Reads element `index` of an array whose elements have BYTES bytes, in as few loads as possible.
template <int BYTES>
DEVICE void read_element(const char* array, int index, u32* words) {
  if constexpr (BYTES == 2) words[0] = at<u16>(array, index);
  if constexpr (BYTES == 4) words[0] = at<u32>(array, index);
  if constexpr (BYTES == 8) {
    const uint2 v = at<uint2>(array, index);
    words[0] = v.x, words[1] = v.y;
  }
  UNROLLED for (int i = 0; i < BYTES / 16; ++i) {
    const uint4 v = at<uint4>(array + index * BYTES, i);
    words[4 * i] = v.x, words[4 * i + 1] = v.y, words[4 * i + 2] = v.z, words[4 * i + 3] = v.w;
  }
}

template <int BITS, int BLOCK, bool FLOATS = false>
struct GroupScaled {
  static constexpr int CHUNKS = 16 / BITS, BLOCKS = 64 * CHUNKS / BLOCK, ZERO_BYTES = FLOATS ? 0 : BLOCKS * BITS / 4;
  static constexpr int CODE_BYTES = 2048, BYTES = CODE_BYTES + 32 * BLOCKS + 8 * ZERO_BYTES;
  // The mantissa of 4.0 counts in 256ths. The same holds for 0.25, four bits up.
  static constexpr Half2 TWO_4 = 0x44004400, TWO_QUARTERS = 0x34003400;
  const char* piece;
  u32 scales[BLOCKS], zeros[2];

  DEVICE void open(const char* start) {
    piece = start;
    read_element<4 * BLOCKS>(start + CODE_BYTES, lane_index() / 4, scales);
    read_element<ZERO_BYTES>(start + CODE_BYTES + 32 * BLOCKS, lane_index() / 4, zeros);
  }

  // Returns the zero point in the mantissa of 4.0 and, in the high half, in that of 0.25.
  DEVICE Half2 zero_point(int block, int row) const {
    const int bit = (2 * block + row) * BITS;
    return (zeros[bit / 32] >> bit % 32 & (1 << BITS) - 1) * 0x00100001 + 0x34004400;
  }

  DEVICE void read(int chunk, Fragment& out) const {
    const char* const codes = piece + chunk * (CODE_BYTES / CHUNKS);
    if constexpr (FLOATS) Fp8::read(codes, 0, out);
    else if constexpr (BITS == 4) Nibbles<0>::masked(codes, TWO_4, TWO_QUARTERS, out);
    else Bytes::masked(codes, TWO_4, out);
    UNROLLED for (int group = 0; group < 2; ++group) UNROLLED for (int row = 0; row < 2; ++row) {
      const int block = (2 * chunk + group) * 32 / BLOCK;
      UNROLLED for (int p = 0; p < 4; ++p) {
        Half2& v = out[group][row][p];
        if constexpr (!FLOATS) v = subtract(v, splat(zero_point(block, row), BITS == 4 && p % 2));
        v = multiply(v, splat(scales[block], row));
      }
    }
  }
};
