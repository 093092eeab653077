// Lean dequantisation reads the same bytes of Q4_K, Q5_K and Q6_K in fewer instructions.
//
// Masked out of its word, a code already is a subnormal half: itself times 2^-24, or 2^-20 from four bits up. So one
// multiply-add makes a weight, with no bias to subtract first. To keep the scale in range the weights come out 64 times
// too small, and even so every scale must be below 1/4. `suits_lean` in `cuda_layouts.py` checks that.
#pragma once
#include <formats.cuh>

// `of` gives a chunk's two scales, for codes four bits up, and its two offsets.
template <class Scales>
struct LeanScales;

constexpr Half2 TWO_16 = 0x4c004c00, TWO_16384 = 0x74007400;

template <>
struct LeanScales<SixBitScales> : SixBitScales {
  DEVICE void of(int chunk, Half2& scale, Half2& offset) const {
    // The mantissa of 16.0 counts in 64ths.
    const Half2 minimums = subtract(__byte_perm(TWO_16, minimum_bytes(chunk), chunk % 2 ? 0x1716 : 0x1514), TWO_16);
    scale = multiply(byte_pair(scale_bytes(chunk), chunk % 2, 0), multiply(splat(h.x, 0), TWO_16384));
    offset = multiply(minimums, splat(h.x ^ 0x80000000, 1));
  }
};

template <>
struct LeanScales<ByteScales> : ByteScales {
  DEVICE void of(int chunk, Half2& scale, Half2& offset) const {
    constexpr Half2 CODE_MINUS_32 = 0x82008200;
    scale = multiply(byte_pair(chunk < 2 ? bytes.x : bytes.y, chunk % 2, 128), multiply(splat(factor, 0), TWO_16384));
    offset = multiply(scale, CODE_MINUS_32);
  }
};

template <class Format>
struct Lean;

template <int HIGH, class Scales, int ZERO>
struct Lean<Scaled<Chunks<Nibbles<HIGH>, 4, ZERO>, Scales>> : Quantised<Nibbles<HIGH>, LeanScales<Scales>, ZERO> {
  DEVICE void read(int chunk, Fragment& out) const {
    Nibbles<HIGH>::masked(this->codes.piece + chunk * Nibbles<HIGH>::CHUNK_BYTES, 0, 0, out);
    UNROLLED for (int row = 0; row < 2; ++row) {
      Half2 scales[2], offset;
      this->rows[row].of(chunk, scales[1], offset);
      scales[0] = multiply(scales[1], TWO_16);
      UNROLLED for (int group = 0; group < 2; ++group) UNROLLED for (int p = 0; p < 4; ++p)
        out[group][row][p] = multiply_add(out[group][row][p], splat(scales[p % 2], group), splat(offset, group));
    }
  }
};

template <class Format>
constexpr float SHRUNK_BY = 1;
template <class Format>
constexpr float SHRUNK_BY<Lean<Format>> = 64;
