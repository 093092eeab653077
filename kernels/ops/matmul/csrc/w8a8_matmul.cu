// The int8 matmul for every GPU but Hopper. A block of 8 warps computes 128 tokens by 256 rows, through two stages.
#include <w8a8.cuh>

template <Epilogue EPILOGUE>
DEVICE void w8a8_matmul(const char* x, const float* x_peaks, const char* w, const float* w_peaks, void* out, int tokens,
                        int row_tiles, int depth, int width) {
  constexpr int THREADS = 256, STAGE_BYTES = 3 * TILE_BYTES;
  const auto tile = OutputTile::at<8>(blockIdx.x, (tokens + TILE - 1) / TILE, row_tiles);
  const int lane = lane_index(), own_token = warp_index() % 2 * 64, own_row = warp_index() / 2 * 64;
  const auto fetch = [&](int k) {
    UNROLLED for (int part = 0; part < 3; ++part) {
      const char* from = (part ? w : x) + (size_t(part ? 2 * tile.rows + part - 1 : tile.tokens) * depth + k) * TILE_BYTES;
      UNROLLED for (int i = 0; i < TILE_BYTES; i += 16 * THREADS)
        copy_async(shared_memory + k % 2 * STAGE_BYTES + part * TILE_BYTES + i + 16 * threadIdx.x, from + i + 16 * threadIdx.x);
    }
    close_copy_group();
  };
  await_earlier_kernels();
  fetch(0);
  u32 sums[4][32] = {};
  for (int k = 0; k < depth; ++k) {
    await_copy_groups<0>();
    __syncthreads();
    if (k + 1 < depth) fetch(k + 1);
    const char* stage = shared_memory + k % 2 * STAGE_BYTES;
    UNROLLED for (int unit = 0; unit < 8; unit += 2) {
      uint4 a[4];
      UNROLLED for (int m = 0; m < 4; ++m) a[m] = load_matrices<false>(stage + swizzled(own_token + 16 * m + lane % 16, unit + lane / 16));
      UNROLLED for (int n = 0; n < 4; ++n) {
        const uint4 b = load_matrices<false>(stage + TILE_BYTES + swizzled(own_row + 16 * n + lane % 8 + lane / 16 * 8, unit + lane / 8 % 2));
        UNROLLED for (int m = 0; m < 4; ++m) mma_int8(sums[m] + 8 * n, a[m], b.x, b.y), mma_int8(sums[m] + 8 * n + 4, a[m], b.z, b.w);
      }
    }
  }
  const int first = 2 * TILE * tile.rows + own_row;
  UNROLLED for (int m = 0; m < 4; ++m) {
    const int token = TILE * tile.tokens + own_token + 16 * m + lane / 4;
    const float scales[2] = {x_peaks[token] * PEAKS_TO_SCALE, x_peaks[token + 8] * PEAKS_TO_SCALE};
    write_outputs<EPILOGUE>(sums[m], w_peaks + first, scales, out, token, first, tokens, width);
  }
}
