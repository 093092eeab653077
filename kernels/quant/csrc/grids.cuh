// Codes that index a grid of magnitudes. Their signs are stored separately.
//
// In a chunk, a lane has four runs of eight weights: run 2 * group + row. Its word of signs has a bit for each run in
// each nibble, and the nibbles of byte j belong to columns j and j + 4.
#pragma once
#include <codes.cuh>

// An entry has eight weights. With its sign, each nibble picks a level.
template <const u32* GRID>
struct GridOfEight {
  static constexpr int ENTRIES = 1;

  static DEVICE void read(const u32* indices, u32 signs, int run, Half2 (&out)[4]) {
    constexpr u32 POSITIVE = 0x80808080 + IQ2_LEVELS[0], NEGATIVE = 0x80808080 - IQ2_LEVELS[0];
    const u32 picks = mask_or(moved(signs, run, 2), 0x44444444, GRID[indices[0]]);
    UNROLLED for (int p = 0; p < 4; ++p) {
      const u32 levels = pick_bytes(in_register(POSITIVE), NEGATIVE, picks >> p % 2 * 16);
      out[p] = subtract(__byte_perm(TWO_1024, levels, p / 2 ? 0x1715 : 0x1614), TWO_1024 + 128 * 0x10001);
    }
  }
};

// An entry has four magnitudes. Under their signs they are subnormal halves, and come out 512 times too small.
template <const u32* GRID>
struct GridOfFour {
  static constexpr int ENTRIES = 2;

  static DEVICE void read(const u32* indices, u32 signs, int run, Half2 (&out)[4]) {
    constexpr Half2 TWO_32768 = 0x78007800;
    UNROLLED for (int four = 0; four < 2; ++four) {
      const u32 magnitudes = GRID[indices[four]], tops = moved(signs, run + 4 * four, 7) & 0x80808080;
      UNROLLED for (int p = 0; p < 2; ++p)
        out[2 * four + p] = multiply(__byte_perm(magnitudes, tops, p ? 0x7362 : 0x5140), TWO_32768);
    }
  }
};

// Reads a whole piece's codes. Its planes hold the indices' low bytes, their HIGH further bits, and SIGNS bits for each
// run. With seven, a run's signs have even parity. Nibble j then holds the parity of signs 0 to j, and the last is
// zero.
template <class Grid, int HIGH, int SIGNS>
struct Lookups {
  static constexpr int LOW_BYTES = 512 * Grid::ENTRIES, HIGH_BYTES = 64 * Grid::ENTRIES * HIGH;
  static constexpr int BYTES = LOW_BYTES + HIGH_BYTES + 64 * SIGNS;
  u32 low[Grid::ENTRIES][4], high, signs[4];

  DEVICE void open(const char* piece) {
    const auto read_words = [](const char* plane, u32 (&words)[4]) {
      const uint4 v = at<uint4>(plane, lane_index());
      words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
    };
    UNROLLED for (int e = 0; e < Grid::ENTRIES; ++e) read_words(piece + 512 * e, low[e]);
    // Each run has a byte. Where a nibble is enough, the runs come in the order 0, 2, 1, 3.
    high = HIGH_BYTES == 128 ? at<u32>(piece + LOW_BYTES, lane_index()) : 0;
    if (HIGH_BYTES == 64) high = at<u16>(piece + LOW_BYTES, lane_index()), high |= high << 12;
    if (SIGNS == 8) read_words(piece + LOW_BYTES + HIGH_BYTES, signs);
    else read_28_bit_words<32>(piece + LOW_BYTES + HIGH_BYTES, lane_index(), signs);
  }
  DEVICE void read(int chunk, Fragment& out) const {
    const u32 all_signs = SIGNS == 8 ? signs[chunk] : (signs[chunk] & 0x0fffffff) ^ signs[chunk] << 4;
    UNROLLED for (int run = 0; run < 4; ++run) {
      u32 indices[Grid::ENTRIES];
      UNROLLED for (int e = 0; e < Grid::ENTRIES; ++e) {
        const u32 tops = high >> (chunk * Grid::ENTRIES + e) * HIGH & ((1 << HIGH) - 1) * 0x01010101;
        // The upper two picks repeat the sign of a byte of `tops`, which is zero.
        indices[e] = pick_bytes(low[e][chunk], tops, 0xcc40 + 0x11 * run);
      }
      Grid::read(indices, all_signs, run, out[run / 2][run % 2]);
    }
  }
};

// Reads a whole piece's indices into IQ1_GRID. The first plane holds their low bytes. If SHIFTED, the second holds a
// nibble for each run: three high bits, and the sign of an eighth that is added to its weights. Otherwise two planes
// hold the high bits, like those of `Lookups` with two bits and with one.
template <bool SHIFTED>
struct TernaryLookups {
  static constexpr int BYTES = SHIFTED ? 768 : 704;
  u32 low[4];
  uint2 high;

  DEVICE void open(const char* piece) {
    const uint4 v = at<uint4>(piece, lane_index());
    low[0] = v.x, low[1] = v.y, low[2] = v.z, low[3] = v.w;
    if (SHIFTED) high = at<uint2>(piece + 512, lane_index());
    else high.x = at<u32>(piece + 512, lane_index()), high.y = at<u16>(piece + 640, lane_index()), high.y |= high.y << 12;
  }
  DEVICE void read(int chunk, Fragment& out) const {
    constexpr u32 HIGH_BYTES_OF_LEVELS = 0x003c00bc;
    constexpr Half2 ONE = 0x3c003c00;
    const u32 tops = SHIFTED ? (chunk < 2 ? high.x : high.y) >> chunk % 2 * 4
                             : mask_or(high.x >> 2 * chunk, 0x03030303, moved(high.y, chunk, 2) & 0x04040404);
    UNROLLED for (int run = 0; run < 4; ++run) {
      const u32 entry = IQ1_GRID[pick_bytes(low[chunk], tops & 0x07070707, 0xcc40 + 0x11 * run)];
      const Half2 shift = splat(mask_or(moved(tops, 8 * run + 3, 15), 0x8000, TWO_EIGHTHS), 0);
      UNROLLED for (int p = 0; p < 4; ++p) {
        const u32 levels = pick_bytes(in_register(HIGH_BYTES_OF_LEVELS), 0, entry >> p % 2 * 16);
        const Half2 pair = __byte_perm(levels, 0, p / 2 ? 0x3414 : 0x2404);
        out[run / 2][run % 2][p] = SHIFTED ? multiply_add(pair, ONE, shift) : pair;
      }
    }
  }
};
