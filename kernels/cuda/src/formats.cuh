// How each weight type turns into tensor-core operands. `packing.py` writes these layouts.
//
// A matrix is tiles of 16 rows, each a run of pieces. A piece is its codes, then its rows' scales, and has
// exactly the file's bits. Codes come in chunks of two groups of 32 columns. Of each group, lane (g, t) holds
// columns 8t to 8t + 7 of rows g and g + 8; activations are read in the same order, so no data changes lanes.
#pragma once
#include <common.cuh>

using Fragment = Half2[2][2][4];  // group, row g or g + 8, pair of columns

// An integer written into the mantissa of 1024.0 reads as 1024 plus itself; four bits up, 64.0 does the same.
constexpr Half2 TWO_1024 = 0x64006400, TWO_64 = 0x54005400;

// Two bytes of a word as halves, less `zero`.
DEVICE Half2 byte_pair(u32 word, int pair, int zero) {
  return subtract(__byte_perm(TWO_1024, word, pair ? 0x1716 : 0x1514), TWO_1024 + zero * 0x10001);
}

// Four bits, and HIGH more in a plane of their own.
template <int HIGH>
struct Nibbles {
  static constexpr int CHUNK_BYTES = 512 + 128 * HIGH;

  static DEVICE void read(const char* chunk, int zero, Fragment& out) {
    const uint4 low = at<uint4>(chunk, lane_index());
    uint2 high = {};
    if (HIGH == 1) high.x = at<u32>(chunk + 512, lane_index());
    if (HIGH == 2) high = at<uint2>(chunk + 512, lane_index());
    const u32 words[4] = {low.x, low.y, low.z, low.w};
    UNROLLED for (int i = 0; i < 4; ++i) UNROLLED for (int p = 0; p < 4; ++p) {
      const int group = i / 2, row = i % 2, up = p % 2 * 4;
      const Half2 base = up ? TWO_64 : TWO_1024;
      Half2 code = mask_or(words[i] >> p / 2 * 8, 0x000f000f << up, base);
      if (HIGH) {
        const int from = HIGH == 1 ? 8 * group + 2 * row + p / 2 : 8 * row + p / 2 * 2;
        const u32 plane = HIGH == 2 && group ? high.y : high.x;
        code = mask_or(from < 4 ? plane << (4 - from) : plane >> (from - 4), ((1 << HIGH) - 1) * 0x00100010 << up, code);
      }
      out[group][row][p] = subtract(code, base + (zero * 0x10001 << up));
    }
  }
};

struct Bytes {
  static constexpr int CHUNK_BYTES = 1024;

  static DEVICE void read(const char* chunk, int zero, Fragment& out) {
    UNROLLED for (int group = 0; group < 2; ++group) {
      const uint4 v = at<uint4>(chunk, 32 * group + lane_index());
      const u32 words[4] = {v.x, v.y, v.z, v.w};
      UNROLLED for (int i = 0; i < 8; ++i) out[group][i / 4][i % 4] = byte_pair(words[i / 2], i % 2, zero);
    }
  }
};

// The scales of one row of a piece. `of` gives those of a chunk's two groups.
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

// Two halves, then eight six-bit scales and eight minimums, as in the file.
struct SixBitScales {
  static constexpr int CHUNKS = 4, ROW_BYTES = 16;
  static constexpr bool OFFSETS = true;
  uint4 h;

  DEVICE void read(const char* all, int row) { h = at<uint4>(all, row); }
  DEVICE void of(int chunk, Half2& scale, Half2& offset) const {
    const u32 scales = chunk < 2 ? h.y & 0x3f3f3f3f : (h.w & 0x0f0f0f0f) | (h.y >> 2 & 0x30303030);
    const u32 minimums = chunk < 2 ? h.z & 0x3f3f3f3f : (h.w >> 4 & 0x0f0f0f0f) | (h.z >> 2 & 0x30303030);
    scale = multiply(byte_pair(scales, chunk % 2, 0), splat(h.x, 0));
    offset = multiply(byte_pair(minimums, chunk % 2, 0), splat(h.x ^ 0x80000000, 1));
  }
};

// A byte for each 16 columns (a row's even ones, then its odd ones), and after all rows a half for each row.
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

// weight = (code - ZERO) * scale + offset
template <class Codes, class Scales, int ZERO = 0>
struct Quantised {
  static constexpr int CHUNKS = Scales::CHUNKS, BYTES = CHUNKS * Codes::CHUNK_BYTES + 16 * Scales::ROW_BYTES;
  const char* piece;
  Scales rows[2];

  DEVICE void open(const char* start) {
    piece = start;
    UNROLLED for (int row = 0; row < 2; ++row) rows[row].read(piece + CHUNKS * Codes::CHUNK_BYTES, lane_index() / 4 + 8 * row);
  }
  DEVICE void read(int chunk, Fragment& out) const {
    Codes::read(piece + chunk * Codes::CHUNK_BYTES, ZERO, out);
    UNROLLED for (int row = 0; row < 2; ++row) {
      Half2 scale, offset = 0;
      rows[row].of(chunk, scale, offset);
      UNROLLED for (int group = 0; group < 2; ++group) UNROLLED for (int p = 0; p < 4; ++p) {
        Half2& v = out[group][row][p];
        v = Scales::OFFSETS ? multiply_add(v, splat(scale, group), splat(offset, group)) : multiply(v, splat(scale, group));
      }
    }
  }
};

struct F16 {
  static constexpr int CHUNKS = 1, BYTES = 2048;
  const char* piece;

  DEVICE void open(const char* start) { piece = start; }
  DEVICE void read(int, Fragment& out) const {
    UNROLLED for (int i = 0; i < 4; ++i) {
      const uint4 v = at<uint4>(piece, 32 * i + lane_index());
      const Half2 operand[4] = {v.x, v.y, v.z, v.w};
      UNROLLED for (int j = 0; j < 4; ++j) out[i / 2][j % 2][i % 2 * 2 + j / 2] = operand[j];
    }
  }
};

using Q4_0 = Quantised<Nibbles<0>, HalfScales<false>, 8>;
using Q4_1 = Quantised<Nibbles<0>, HalfScales<true>>;
using Q5_0 = Quantised<Nibbles<1>, HalfScales<false>, 16>;
using Q5_1 = Quantised<Nibbles<1>, HalfScales<true>>;
using Q8_0 = Quantised<Bytes, HalfScales<false>, 128>;
using Q4_K = Quantised<Nibbles<0>, SixBitScales>;
using Q5_K = Quantised<Nibbles<1>, SixBitScales>;
using Q6_K = Quantised<Nibbles<2>, ByteScales, 32>;

template <class Format>
DEVICE int pieces_in(int columns) { return (columns + 64 * Format::CHUNKS - 1) / (64 * Format::CHUNKS); }
