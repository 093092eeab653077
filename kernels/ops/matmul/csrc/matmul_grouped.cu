// The matmul of matmul.cu, for groups of rows that each have their own input. The result is float16.
#include <matmul.cu>

// The grid is (token blocks, a group's tile blocks, groups). `x` is [groups, tokens, columns].
template <int WARPS, int TOKEN_TILES, class Shape, class Format>
DEVICE void grouped_matmul(const Half* x, Half* out, const char* weights, int tokens, int columns, int group_rows) {
  constexpr int TILES = Shape::BLOCK_TILES;
  let_next_kernel_start();
  const int lane = lane_index(), rows = gridDim.z * group_rows, first_tile = blockIdx.z * group_rows / 16 + blockIdx.y * TILES;
  const Shape shape{x + size_t(blockIdx.z) * tokens * columns, columns};
  float sums[TILES][TOKEN_TILES][4] = {};
  shape.template accumulate<Format>(sums, weights, first_tile, rows / 16, tokens);

  const auto place = [&](int warp, int i) -> float4& { return at<float4>(shared_memory, (warp * TILES * TOKEN_TILES + i) * 32 + lane); };
  __syncthreads();  // The rings' memory is free only now.
  UNROLLED for (int i = 0; i < TILES * TOKEN_TILES; ++i) {
    const float* c = sums[i / TOKEN_TILES][i % TOKEN_TILES];
    place(warp_index(), i) = {c[0], c[1], c[2], c[3]};
  }
  __syncthreads();
  for (int i = warp_index(); i < TILES * TOKEN_TILES; i += WARPS) {
    float c[4] = {};
    UNROLLED for (int warp = 0; warp < WARPS; ++warp) {
      const float4 term = place(warp, i);
      c[0] += term.x, c[1] += term.y, c[2] += term.z, c[3] += term.w;
    }
    UNROLLED for (int j = 0; j < 4; ++j) {
      const int token = shape.first_token() + i % TOKEN_TILES * 8 + lane % 4 * 2 + j % 2;
      const int row = 16 * (first_tile + i / TOKEN_TILES) + lane / 4 + j / 2 * 8;
      if (token < tokens) out[size_t(token) * rows + row] = Half(narrow(c[j], 0));
    }
  }
}
