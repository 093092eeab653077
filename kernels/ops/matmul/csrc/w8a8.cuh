// The operand layout and the epilogue that the W8A8 kernels share.
//
// Both operands are int8 tiles of 128 rows by 128 columns, stored as [row tiles][column tiles] with swizzled lines, so a
// plain copy brings a tile into shared memory. A row's peak is its largest magnitude after the rotation; it maps to 127.
#pragma once
#include <common.cuh>

constexpr int TILE = 128, TILE_BYTES = TILE * TILE;
constexpr float PEAKS_TO_SCALE = 1.f / (127 * 127 * 256);  // Two rotations multiply a dot product by 256.

enum Epilogue { FLOAT_OUT, SILU_GATED, GELU_GATED };

// Weight rows are stored in an order that gives each lane of the MMA 16 adjacent bytes of the output.
DEVICE int plain_row(int output) { return output / 16 * 16 + output / 2 % 2 * 8 + output / 4 % 4 * 2 + output % 2; }
DEVICE int gated_row(int output, bool up) { return output / 32 * 64 + output / 2 % 4 * 16 + up * 8 + output / 8 % 4 * 2 + output % 2; }

// Writes a warp's sums for 16 tokens and 64 stored rows. `token` is the lane's first, and `peaks` begins at row `first`.
template <Epilogue EPILOGUE>
DEVICE void write_outputs(const u32* sums, const float* peaks, const float (&token_scales)[2], void* out, int token, int first, int tokens, int width) {
  const int t = lane_index() % 4;
  float2 row_peaks[8];
  UNROLLED for (int block = 0; block < 8; ++block) row_peaks[block] = at<float2>(peaks, 4 * block + t);
  UNROLLED for (int half = 0; half < 2; ++half, token += 8) {
    const auto value = [&](int block, int odd) {
      return float(int(sums[4 * block + 2 * half + odd])) * token_scales[half] * (odd ? row_peaks[block].y : row_peaks[block].x);
    };
    if constexpr (EPILOGUE == FLOAT_OUT) {
      UNROLLED for (int i = 0; i < 4; ++i) {
        const int column = first + 16 * i + 4 * t;
        const float v[4] = {value(2 * i, 0), value(2 * i, 1), value(2 * i + 1, 0), value(2 * i + 1, 1)};
        if (token < tokens && column < width) at<float4>(static_cast<float*>(out) + size_t(token) * width + column) = {v[0], v[1], v[2], v[3]};
      }
    } else {
      constexpr bool GELU = EPILOGUE == GELU_GATED;
      const auto pair = [&](int i) {
        return narrow(gated<GELU>(value(2 * i, 0), value(2 * i + 1, 0)), gated<GELU>(value(2 * i, 1), value(2 * i + 1, 1)));
      };
      const int column = first / 2 + 8 * t;
      const uint4 v = {pair(0), pair(1), pair(2), pair(3)};
      if (token < tokens && column < width) at<uint4>(static_cast<Half*>(out) + size_t(token) * width + column) = v;
    }
  }
}

// Orders the output tiles in bands of BAND token tiles, so that the blocks that run together share operands in L2.
struct OutputTile {
  int tokens, rows;

  template <int BAND>
  static DEVICE OutputTile at(int index, int token_tiles, int row_tiles) {
    const int first = index / (BAND * row_tiles) * BAND, height = min(BAND, token_tiles - first), inside = index % (BAND * row_tiles);
    return {first + inside % height, inside / height};
  }
};
