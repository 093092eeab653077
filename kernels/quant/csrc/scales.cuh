// Each struct reads the scales of one row of a piece. Its `of` gives the scales of a chunk's two groups.
#pragma once
#include <codes.cuh>

template <bool HAS_OFFSETS>
struct HalfScales {
  static constexpr int CHUNKS = 2, ROW_BYTES = HAS_OFFSETS ? 16 : 8;
  static constexpr bool OFFSETS = HAS_OFFSETS;
  uint2 scales, offsets;

  DEVICE void read(const char* all, int row) {
    scales = at<uint2>(all + row * ROW_BYTES);
    offsets = OFFSETS ? at<uint2>(all + row * ROW_BYTES, 1) : uint2{};
  }
  DEVICE void of(int chunk, Half2& scale, Half2& offset) const {
    scale = chunk ? scales.y : scales.x;
    offset = chunk ? offsets.y : offsets.x;
  }
};

// Each chunk has a half.
struct ChunkScales {
  static constexpr int CHUNKS = 2, ROW_BYTES = 4;
  static constexpr bool OFFSETS = false;
  Half2 scales;

  DEVICE void read(const char* all, int row) { scales = at<u32>(all, row); }
  DEVICE void of(int chunk, Half2& scale, Half2&) const { scale = splat(scales, chunk); }
};

// A row has two halves, then eight six-bit scales and eight minimums, as in the file.
struct SixBitScales {
  static constexpr int CHUNKS = 4, ROW_BYTES = 16;
  static constexpr bool OFFSETS = true;
  uint4 h;

  DEVICE void read(const char* all, int row) { h = at<uint4>(all, row); }
  // These return the bytes of four groups, two of which are the chunk's.
  DEVICE u32 scale_bytes(int chunk) const { return chunk < 2 ? h.y & 0x3f3f3f3f : (h.w & 0x0f0f0f0f) | (h.y >> 2 & 0x30303030); }
  DEVICE u32 minimum_bytes(int chunk) const { return chunk < 2 ? h.z & 0x3f3f3f3f : (h.w >> 4 & 0x0f0f0f0f) | (h.z >> 2 & 0x30303030); }
  DEVICE void of(int chunk, Half2& scale, Half2& offset) const {
    scale = multiply(byte_pair(scale_bytes(chunk), chunk % 2, 0), splat(h.x, 0));
    offset = multiply(byte_pair(minimum_bytes(chunk), chunk % 2, 0), splat(h.x ^ 0x80000000, 1));
  }
};

// Each 16 columns have a byte, with a row's even ones before its odd ones. After all rows comes a half for each row.
struct ByteScales {
  static constexpr int CHUNKS = 4, ROW_BYTES = 18;
  static constexpr bool OFFSETS = false;
  uint2 bytes;
  Half2 factor;

  DEVICE void read(const char* all, int row) {
    bytes = at<uint2>(all, 2 * row + lane_index() / 2 % 2);
    factor = at<u16>(all + 256, row);
  }
  DEVICE void of(int chunk, Half2& scale, Half2&) const {
    scale = multiply(byte_pair(chunk < 2 ? bytes.x : bytes.y, chunk % 2, 128), splat(factor, 0));
  }
};

// With two SIDES, each 16 columns have a scale. A row's even ones come first, and a lane needs only one side.
template <int SIDES>
DEVICE int side_of(int row) { return SIDES * row + lane_index() / 2 % SIDES; }

// Returns a chunk's two steps plus 64. A step is an integer scale. A word of steps has 16 bits for each group, with a
// nibble for each chunk.
DEVICE Half2 step_pair(u32 steps, int chunk) { return mask_or(moved(steps, 4 * chunk, 4), 0x00f000f0, TWO_64); }

// The planes hold four-bit scales, four-bit minimums, and the two halves that multiply them.
struct NibbleScales {
  static constexpr int CHUNKS = 4, ROW_BYTES = 20;
  static constexpr bool OFFSETS = true;
  u32 scales, minimums;
  Half2 factors;

  DEVICE void read(const char* all, int row) {
    scales = at<u32>(all, side_of<2>(row)), minimums = at<u32>(all + 128, side_of<2>(row));
    factors = at<u32>(all + 256, row) ^ 0x80000000;
  }
  DEVICE void of(int chunk, Half2& scale, Half2& offset) const {
    scale = multiply(subtract(step_pair(scales, chunk), TWO_64), splat(factors, 0));
    offset = multiply(subtract(step_pair(minimums, chunk), TWO_64), splat(factors, 1));
  }
};

// The scale is (step - 32) * factor. The planes hold the steps' low four bits, their high two, and the factors.
template <int SIDES>
struct SignedSteps {
  static constexpr int CHUNKS = 4, ROW_BYTES = 6 * SIDES + 2;
  static constexpr bool OFFSETS = false;
  u32 low, high;
  Half2 factor;

  DEVICE void read(const char* all, int row) {
    low = at<u32>(all, side_of<SIDES>(row));
    high = high_bytes(at<u16>(all + 64 * SIDES, side_of<SIDES>(row)), 0);
    factor = at<u16>(all + 96 * SIDES, row);
  }
  DEVICE void of(int chunk, Half2& scale, Half2&) const {
    const Half2 steps = mask_or(high >> 2 * chunk, 0x03000300, step_pair(low, chunk));
    scale = multiply(subtract(steps, TWO_64 + (32 * 0x10001 << 4)), splat(factor, 0));
  }
};

// The scale is (step + 1/2) * 2^UP * factor. The planes hold the four-bit steps and the factors.
template <int SIDES, int UP>
struct HalfSteps {
  static constexpr int CHUNKS = 4, ROW_BYTES = 4 * SIDES + 2;
  static constexpr bool OFFSETS = false;
  u32 steps;
  Half2 factor;

  DEVICE void read(const char* all, int row) {
    steps = at<u32>(all, side_of<SIDES>(row)), factor = at<u16>(all + 64 * SIDES, row);
  }
  DEVICE void of(int chunk, Half2& scale, Half2&) const {
    constexpr Half2 RAISE = UP * 0x04000400, ONE = 0x3c003c00, MINUS_63_AND_A_HALF = 0xd3f0d3f0;
    scale = multiply(multiply_add(step_pair(steps, chunk), ONE + RAISE, MINUS_63_AND_A_HALF + RAISE), splat(factor, 0));
  }
};

// Returns (2 * step + 1) * factor, for the three-bit steps at bit 4 of each half.
DEVICE Half2 odd_scales(u32 steps, Half2 factor) {
  constexpr Half2 TWO_2 = 0x40004000, TWO_MINUS_127 = 0xd7f0d7f0;
  return multiply(multiply_add(mask_or(steps, 0x00700070, TWO_64), TWO_2, TWO_MINUS_127), splat(factor, 0));
}

// The planes hold four-bit steps and the factors. The offset is an eighth of the scale, with a step's top bit as sign.
struct ShiftedOddSteps {
  static constexpr int CHUNKS = 4, ROW_BYTES = 6;
  static constexpr bool OFFSETS = true;
  u32 steps;
  Half2 factor;

  DEVICE void read(const char* all, int row) { steps = at<u32>(all, row), factor = at<u16>(all + 64, row); }
  DEVICE void of(int chunk, Half2& scale, Half2& offset) const {
    scale = odd_scales(moved(steps, 4 * chunk, 4), factor);
    offset = multiply(scale, mask_or(moved(steps, 4 * chunk + 3, 15), 0x80008000, TWO_EIGHTHS));
  }
};

// As in the file, each chunk has 16 bits: a three-bit step for each 16 columns, and then a nibble of the factor.
struct OddSteps {
  static constexpr int CHUNKS = 4, ROW_BYTES = 8;
  static constexpr bool OFFSETS = false;
  uint2 steps;
  Half2 factor;

  DEVICE void read(const char* all, int row) {
    const uint2 v = at<uint2>(all, row);
    const u32 nibbles = __byte_perm(v.x, v.y, 0x7531) & 0xf0f0f0f0;
    factor = __byte_perm(nibbles >> 4 | nibbles >> 8, 0, 0x4420);
    const int side = lane_index() / 2 % 2;
    steps = {v.x >> 3 * side, v.y >> 3 * side};
  }
  DEVICE void of(int chunk, Half2& scale, Half2&) const {
    // The product moves the first group's step to bit 4, and the second's to bit 20.
    scale = odd_scales(((chunk < 2 ? steps.x : steps.y) >> chunk % 2 * 16 & 0x1c7) * 0x4010, factor);
  }
};

// The scales are powers of two, each stored as the high byte of a half.
struct PowerScales {
  static constexpr int CHUNKS = 2, ROW_BYTES = 4;
  static constexpr bool OFFSETS = false;
  u32 bytes;

  DEVICE void read(const char* all, int row) { bytes = at<u32>(all, row); }
  DEVICE void of(int chunk, Half2& scale, Half2&) const { scale = high_bytes(bytes, chunk); }
};

// This is 256 times the matrix's own scale. Rows of different matrices may share a tile, so each row stores it.
struct MatrixScale {
  static constexpr int CHUNKS = 4, ROW_BYTES = 2;
  static constexpr bool OFFSETS = false;
  Half2 factor;

  DEVICE void read(const char* all, int row) { factor = splat(at<u16>(all, row), 0); }
  DEVICE void of(int, Half2& scale, Half2&) const { scale = factor; }
};

// Each 16 columns have a seven-bit E4M3 float, and the MatrixScale follows. Rows g and g + 8 share a word for each
// chunk.
struct FloatSteps {
  static constexpr int CHUNKS = 4, ROW_BYTES = 16;
  static constexpr bool OFFSETS = false;
  u32 words[4];
  bool lower;
  MatrixScale matrix;

  DEVICE void read(const char* all, int row) {
    read_28_bit_words<16>(all, side_of<2>(lane_index() / 4), words);
    lower = row != lane_index() / 4;
    matrix.read(all + 224, row);
  }
  DEVICE void of(int chunk, Half2& scale, Half2&) const {
    const u32 by_group = __byte_perm(words[chunk], words[chunk] << 2, 0x7610);
    scale = multiply((lower ? by_group : by_group << 7) & 0x3f803f80, matrix.factor);
  }
};
