// Converts a chunk's codes to float16, before scaling. `formats.cuh` describes chunks.
#pragma once
#include <common.cuh>

#define TABLE static __device__ const
#include <tables.cuh>  // codebooks.py generates this.

using Fragment = Half2[2][2][4];  // The axes are the group, row g or g + 8, and the pair of columns.

// An integer in the mantissa of 1024.0 reads as 1024 plus itself. The same holds for 64.0, four bits up.
constexpr Half2 TWO_1024 = 0x64006400, TWO_64 = 0x54005400;
constexpr Half2 TWO_EIGHTHS = 0x30003000;

// Returns two bytes of a word as halves, minus `zero`.
DEVICE Half2 byte_pair(u32 word, int pair, int zero) {
  return subtract(__byte_perm(TWO_1024, word, pair ? 0x1716 : 0x1514), TWO_1024 + zero * 0x10001);
}

// Moves bit `from` of a word to `to`.
DEVICE u32 moved(u32 word, int from, int to) { return from < to ? word << (to - from) : word >> (from - to); }

// Blocks have one dimension, so this adds zero. Without it, the compiler copies the constant afresh for every use.
DEVICE u32 in_register(u32 constant) { return constant + threadIdx.y; }

// Returns two bytes of a word as the high bytes of halves.
DEVICE Half2 high_bytes(u32 word, int pair) { return __byte_perm(word, 0, pair ? 0x3424 : 0x1404); }

// These codes have four bits, and HIGH more in a plane of their own.
template <int HIGH>
struct Nibbles {
  static constexpr int CHUNK_BYTES = 512 + 128 * HIGH;

  struct Planes {
    uint4 low;
    uint2 high;
  };

  static DEVICE Planes planes(const char* chunk) {
    Planes both{at<uint4>(chunk, lane_index())};
    if (HIGH == 1) both.high.x = at<u32>(chunk + 512, lane_index());
    if (HIGH == 2) both.high = at<uint2>(chunk + 512, lane_index());
    return both;
  }
  // Returns the offset of the high bits that go with the low nibble of a word's first or second byte.
  static DEVICE int high_bit(int group, int row, int second) { return HIGH == 1 ? 8 * group + 2 * row + second : 8 * row + 2 * second; }

  // Puts even pairs in the lowest bits of `base`, and odd pairs four bits up in `raised_base`.
  static DEVICE void masked(const char* chunk, Half2 base, Half2 raised_base, Fragment& out) {
    const auto [low, high] = planes(chunk);
    const u32 words[4] = {low.x, low.y, low.z, low.w};
    UNROLLED for (int i = 0; i < 4; ++i) UNROLLED for (int p = 0; p < 4; ++p) {
      const int group = i / 2, row = i % 2, up = p % 2 * 4;
      Half2& code = out[group][row][p];
      code = mask_or(words[i] >> p / 2 * 8, 0x000f000f << up, up ? raised_base : base);
      if (HIGH) {
        const u32 plane = HIGH == 2 && group ? high.y : high.x;
        code = mask_or(moved(plane, high_bit(group, row, p / 2), 4), ((1 << HIGH) - 1) * 0x00100010 << up, code);
      }
    }
  }

  static DEVICE void read(const char* chunk, int zero, Fragment& out) {
    masked(chunk, TWO_1024, TWO_64, out);
    UNROLLED for (int i = 0; i < 4; ++i) UNROLLED for (int p = 0; p < 4; ++p) {
      Half2& code = out[i / 2][i % 2][p];
      code = subtract(code, p % 2 ? TWO_64 + (zero * 0x10001 << 4) : TWO_1024 + zero * 0x10001);
    }
  }
};

struct Bytes {
  static constexpr int CHUNK_BYTES = 1024;

  // Puts each code in the low byte of `base`.
  static DEVICE void masked(const char* chunk, Half2 base, Fragment& out) {
    UNROLLED for (int group = 0; group < 2; ++group) {
      const uint4 v = at<uint4>(chunk, 32 * group + lane_index());
      const u32 words[4] = {v.x, v.y, v.z, v.w};
      UNROLLED for (int i = 0; i < 8; ++i) out[group][i / 4][i % 4] = __byte_perm(base, words[i / 2], i % 2 ? 0x1716 : 0x1514);
    }
  }

  static DEVICE void read(const char* chunk, int zero, Fragment& out) {
    masked(chunk, TWO_1024, out);
    UNROLLED for (int i = 0; i < 16; ++i) {
      Half2& code = out[i / 8][i / 4 % 2][i % 4];
      code = subtract(code, TWO_1024 + zero * 0x10001);
    }
  }
};

// These codes have two bits, and HIGH more in a plane of their own.
template <int HIGH>
struct TwoBits {
  static constexpr int CHUNK_BYTES = 256 + 128 * HIGH;

  static DEVICE void read(const char* chunk, int zero, Fragment& out) {
    const uint2 low = at<uint2>(chunk, lane_index());
    const u32 high = HIGH ? at<u32>(chunk + 256, lane_index()) : 0;
    UNROLLED for (int i = 0; i < 4; ++i) UNROLLED for (int p = 0; p < 4; ++p) {
      const int group = i / 2, row = i % 2, up = 2 * p;
      const Half2 base = TWO_1024 - up * 0x04000400;
      Half2 code = mask_or((group ? low.y : low.x) >> 8 * row, 0x00030003 << up, base);
      if (HIGH) code = mask_or(moved(high, 8 * row + group, 2), 0x00040004 << up, code);
      out[group][row][p] = subtract(code, base + (zero * 0x10001 << up));
    }
  }
};

// These four-bit codes index IQ4_LEVELS, which has eight negative levels and then eight positive ones. Each eight form
// a table of magnitudes below 128, from which a pick with its fourth bit set reads zero.
struct Levels {
  static constexpr int CHUNK_BYTES = 512;

  static DEVICE void read(const char* chunk, int, Fragment& out) {
    constexpr u32 A = ~IQ4_LEVELS[0] + 0x01010101, B = ~IQ4_LEVELS[1] + 0x01010101;
    constexpr u32 C = IQ4_LEVELS[2], D = IQ4_LEVELS[3];
    const uint4 v = at<uint4>(chunk, lane_index());
    const u32 words[4] = {v.x, v.y, v.z, v.w};
    UNROLLED for (int i = 0; i < 4; ++i) UNROLLED for (int four = 0; four < 2; ++four) {
      const u32 below = pick_bytes(in_register(A), B, words[i] >> 16 * four);
      const u32 above = pick_bytes(in_register(C), D, (words[i] ^ 0x88888888) >> 16 * four);
      const u32 levels = 0x80808080 + above - below;
      UNROLLED for (int p = 0; p < 2; ++p) out[i / 2][i % 2][2 * four + p] = byte_pair(levels, p, 128);
    }
  }
};

// These codes are E2M1 floats, divided by 2^DOWN. A half's high byte holds any of them. Nibble j has the magnitude of
// column j, and the nibbles of byte j have the signs of columns j and j + 4.
template <int DOWN>
struct Fp4 {
  static constexpr int CHUNK_BYTES = 512;

  static DEVICE void read(const char* chunk, int, Fragment& out) {
    constexpr u32 BELOW_TWO = 0x3e3c3800 - DOWN * 0x04040400, FROM_TWO = 0x46444240 - DOWN * 0x04040404;
    const uint4 v = at<uint4>(chunk, lane_index());
    const u32 words[4] = {v.x, v.y, v.z, v.w};
    UNROLLED for (int i = 0; i < 4; ++i) UNROLLED for (int four = 0; four < 2; ++four) {
      const u32 magnitudes = pick_bytes(in_register(BELOW_TWO), FROM_TWO, (words[i] & 0x77777777) >> 16 * four);
      const u32 bytes = mask_or(moved(words[i], 3 + 4 * four, 7), 0x80808080, magnitudes);
      UNROLLED for (int p = 0; p < 2; ++p) out[i / 2][i % 2][2 * four + p] = high_bytes(bytes, p);
    }
  }
};

// These codes are E4M3 floats. Read as a half's sign, exponent and mantissa, they are 256 times too small.
struct Fp8 {
  static constexpr int CHUNK_BYTES = 1024;

  static DEVICE void read(const char* chunk, int, Fragment& out) {
    UNROLLED for (int group = 0; group < 2; ++group) {
      const uint4 v = at<uint4>(chunk, 32 * group + lane_index());
      const u32 words[4] = {v.x, v.y, v.z, v.w};
      UNROLLED for (int i = 0; i < 8; ++i) {
        const int first = i % 2 * 8;  // A pair is every other byte.
        const Half2 signs = moved(words[i / 2], first + 7, 15) & 0x80008000;
        out[group][i / 4][i % 4] = mask_or(moved(words[i / 2], first, 7), 0x3f803f80, signs);
      }
    }
  }
};

// Reads four 28-bit numbers for one of HOLDERS, from planes of 8, 4 and 2 bytes. Part of the last number is stored in
// the others' top nibbles, which are not cleared.
template <int HOLDERS>
DEVICE void read_28_bit_words(const char* planes, int holder, u32 (&words)[4]) {
  const uint2 first = at<uint2>(planes, holder);
  words[0] = first.x, words[1] = first.y, words[2] = at<u32>(planes + 8 * HOLDERS, holder);
  words[3] = at<u16>(planes + 12 * HOLDERS, holder);
  UNROLLED for (int i = 0; i < 3; ++i) words[3] = words[3] << 4 | words[i] >> 28;
}
