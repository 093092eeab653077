// Turns each weight format into tensor core operands. `cuda_layouts.py` writes these layouts.
//
// A matrix is cut into tiles of 16 rows, and a tile into pieces of 64 to 256 columns. A piece holds its codes and then
// its rows' scales, for a GGUF type in exactly as many bits as the file (F8_E4M3 adds its MatrixScale). Codes come in
// chunks of two groups of 32 columns. In each group, lane (g, t) holds columns 8t to 8t + 7 of rows g and g + 8.
// Activations are read in the same order, so no data changes lanes.
#pragma once
#include <grids.cuh>
#include <groups.cuh>
#include <scales.cuh>

// Reads the codes of a piece that is a sequence of chunks, minus ZERO.
template <class Codes, int CHUNKS, int ZERO>
struct Chunks {
  static constexpr int BYTES = CHUNKS * Codes::CHUNK_BYTES;
  const char* piece;

  DEVICE void open(const char* start) { piece = start; }
  DEVICE void read(int chunk, Fragment& out) const { Codes::read(piece + chunk * Codes::CHUNK_BYTES, ZERO, out); }
};

// A weight is code * scale + offset.
template <class Codes, class Scales>
struct Scaled {
  static constexpr int CHUNKS = Scales::CHUNKS, BYTES = Codes::BYTES + 16 * Scales::ROW_BYTES;
  Codes codes;
  Scales rows[2];

  DEVICE void open(const char* piece) {
    codes.open(piece);
    UNROLLED for (int row = 0; row < 2; ++row) rows[row].read(piece + Codes::BYTES, lane_index() / 4 + 8 * row);
  }
  DEVICE void read(int chunk, Fragment& out) const {
    codes.read(chunk, out);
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

template <class Codes, class Scales, int ZERO = 0>
using Quantised = Scaled<Chunks<Codes, Scales::CHUNKS, ZERO>, Scales>;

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

using Q2_0 = Quantised<TwoBits<0>, ChunkScales, 1>;
using Q4_0 = Quantised<Nibbles<0>, HalfScales<false>, 8>;
using Q4_1 = Quantised<Nibbles<0>, HalfScales<true>>;
using Q5_0 = Quantised<Nibbles<1>, HalfScales<false>, 16>;
using Q5_1 = Quantised<Nibbles<1>, HalfScales<true>>;
using Q8_0 = Quantised<Bytes, HalfScales<false>, 128>;
using Q2_K = Quantised<TwoBits<0>, NibbleScales>;
using Q3_K = Quantised<TwoBits<1>, SignedSteps<2>, 4>;
using Q4_K = Quantised<Nibbles<0>, SixBitScales>;
using Q5_K = Quantised<Nibbles<1>, SixBitScales>;
using Q6_K = Quantised<Nibbles<2>, ByteScales, 32>;
using IQ4_NL = Quantised<Levels, HalfScales<false>>;
using IQ4_XS = Quantised<Levels, SignedSteps<1>>;
using MXFP4 = Quantised<Fp4<8>, PowerScales>;
using NVFP4 = Quantised<Fp4<0>, FloatSteps>;
using F8_E4M3 = Quantised<Fp8, MatrixScale>;
using IQ1_S = Scaled<TernaryLookups<false>, ShiftedOddSteps>;
using IQ1_M = Scaled<TernaryLookups<true>, OddSteps>;
using IQ2_XXS = Scaled<Lookups<GridOfEight<IQ2_XXS_GRID>, 0, 7>, HalfSteps<1, -2>>;
using IQ2_XS = Scaled<Lookups<GridOfEight<IQ2_XS_GRID>, 1, 7>, HalfSteps<2, -2>>;
using IQ2_S = Scaled<Lookups<GridOfEight<IQ2_S_GRID>, 2, 8>, HalfSteps<2, -2>>;
using IQ3_XXS = Scaled<Lookups<GridOfFour<IQ3_XXS_GRID>, 0, 7>, HalfSteps<1, 9 - 1>>;
using IQ3_S = Scaled<Lookups<GridOfFour<IQ3_S_GRID>, 1, 8>, HalfSteps<1, 9 + 1>>;
using INT4_G32 = GroupScaled<4, 32>;
using INT4_G64 = GroupScaled<4, 64>;
using INT4_G128 = GroupScaled<4, 128>;
using INT8_G32 = GroupScaled<8, 32>;
using INT8_G128 = GroupScaled<8, 128>;
using FP8_G32 = GroupScaled<8, 32, true>;
using FP8_G128 = GroupScaled<8, 128, true>;

template <class Format>
DEVICE int pieces_in(int columns) { return (columns + 64 * Format::CHUNKS - 1) / (64 * Format::CHUNKS); }
