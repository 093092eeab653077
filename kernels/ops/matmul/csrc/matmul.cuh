// Helpers for the kernels that multiply by a packed matrix.
#pragma once
#include <formats.cuh>

// Adds a tile's group of 32 columns, for eight tokens. Kernels that must agree bit for bit all add through this.
DEVICE void multiply_group(float (&c)[4], const Half2 (&rows)[2][4], const uint4& x) {
  const auto& [top, bottom] = rows;
  mma(c, top[0], bottom[0], top[1], bottom[1], x.x, x.y);
  mma(c, top[2], bottom[2], top[3], bottom[3], x.z, x.w);
}

// The destination of one part's results.
struct Outputs {
  void* start;
  int tokens, stride, first, rows;

  DEVICE int tiles() const { return (rows + 15) / 16; }

  // Stores a tile for eight tokens, in the layout of `mma`. If GATED, a tile is 8 gate rows and their 8 up rows, and
  // the output is float16. GATED is 1 for SiLU and 2 for GELU.
  template <int GATED>
  DEVICE void store(const float (&c)[4], float factor, int tile, int first_token) const {
    const int lane = lane_index(), row = 16 * tile + lane / 4;
    UNROLLED for (int j = 0; j < 2; ++j) {
      const int token = first_token + lane % 4 * 2 + j;
      if (token >= tokens || row >= rows) continue;
      const size_t line = size_t(token) * stride + first;
      const float top = factor * c[j], bottom = factor * c[2 + j];
      if (GATED) {
        static_cast<Half*>(start)[line + 8 * tile + lane / 4] = Half(narrow(gated<GATED == 2>(top, bottom), 0));
      } else {
        static_cast<float*>(start)[line + row] = top;
        if (row + 8 < rows) static_cast<float*>(start)[line + row + 8] = bottom;
      }
    }
  }
};

// Runs a stack of matrices of different formats. Each is followed by its row count, and has blocks of its own.
template <class Format, class... Others, class Shape, class... Rest>
DEVICE void stacked(const Shape& shape, int block, Outputs out, const char* weights, int rows, Rest... rest) {
  out.first += out.rows, out.rows = rows;
  const int blocks = (out.tiles() + Shape::BLOCK_TILES - 1) / Shape::BLOCK_TILES;
  if constexpr (sizeof...(Others) > 0)
    if (block >= blocks) return stacked<Others...>(shape, block - blocks, out, rest...);
  shape.template run<Format>(weights, block * Shape::BLOCK_TILES, out);
}

// The grid begins at `first_block` of the stack, and wraps around.
template <class Shape, class... Formats, class... Stack>
DEVICE void matmul(Pointer x, void* out, int tokens, int columns, int out_stride, int first_block, int ahead, Stack... stack) {
  let_next_kernel_start();
  int block = blockIdx.y;
  if constexpr (sizeof...(Formats) > 1) block += first_block - (block + first_block < gridDim.y ? 0 : gridDim.y);
  stacked<Formats...>(Shape{x, columns, ahead}, block, Outputs{out, tokens, out_stride, 0, 0}, stack...);
}
