// The int8 matmul on Hopper. Its results equal those of `w8a8_matmul.cu` to the bit.
//
// The blocks are persistent. In each, one thread fetches tiles and two warpgroups multiply 64 tokens by 256 rows each.
// The two blocks of a cluster take different tokens and the same rows, so each fetches half of the weights for both.
#include <hopper.cuh>
#include <w8a8.cuh>

template <Epilogue EPILOGUE>
DEVICE void w8a8_hopper(const char* x, const float* x_peaks, const char* w, const float* w_peaks, void* out, int tokens,
                        int row_tiles, int depth, int width) {
  constexpr int STAGES = 4, STAGE_BYTES = 3 * TILE_BYTES, CLUSTER = 2, CONSUMER_WARPS = 8;
  const u32 stages = aligned_shared_memory(), peaks = stages + STAGES * STAGE_BYTES;
  const u32 full = peaks + CONSUMER_WARPS * 1024, empty = full + 8 * STAGES;
  if (threadIdx.x < STAGES) make_barrier(full + 8 * threadIdx.x, 1), make_barrier(empty + 8 * threadIdx.x, CLUSTER * CONSUMER_WARPS);
  sync_cluster();
  await_earlier_kernels();

  const int block = blockIdx.x % CLUSTER, token_tiles = (tokens + CLUSTER * TILE - 1) / (CLUSTER * TILE);
  const auto each_tile = [&](auto visit) {
    for (int i = blockIdx.x / CLUSTER; i < token_tiles * row_tiles; i += gridDim.x / CLUSTER) {
      const auto tile = OutputTile::at<16>(i, token_tiles, row_tiles);
      visit(CLUSTER * tile.tokens + block, tile.rows);
    }
  };
  RingPosition<STAGES> ring;
  if (const int group = warpgroup_index() - 1; group < 0) {
    shrink_registers<40>();
    if (threadIdx.x == 0) each_tile([&](size_t token_tile, size_t row_tile) {
      for (int k = 0; k < depth; ++k, ring.advance()) {
        const u32 stage = stages + ring.stage * STAGE_BYTES, barrier = full + 8 * ring.stage;
        await_lap(empty + 8 * ring.stage, ring.parity ^ 1);
        expect_bytes<STAGE_BYTES>(barrier);
        copy_to_blocks<TILE_BYTES>(stage, x + (token_tile * depth + k) * TILE_BYTES, barrier);
        copy_to_blocks<TILE_BYTES, CLUSTER>(stage + (1 + block) * TILE_BYTES, w + ((2 * row_tile + block) * depth + k) * TILE_BYTES, barrier);
      }
    });
    __syncwarp();
    sync_cluster();
  } else {
    grow_registers<232>();
    const int lane = lane_index(), warp = warp_index() - 4;
    float* own_peaks = &at<float>(shared_pointer(peaks + 1024 * warp));
    const auto release = [&](u32 stage) {
      if (lane < CLUSTER) arrive_in_block(empty + 8 * stage, lane);
    };
    each_tile([&](int token_tile, int row_tile) {
      const int token = TILE * token_tile + 16 * warp + lane / 4, first = 2 * TILE * row_tile;
      const float token_peaks[2] = {x_peaks[token], x_peaks[token + 8]};
      __syncwarp();
      UNROLLED for (int i = 0; i < 256; i += 128) copy_async(own_peaks + i + 4 * lane, w_peaks + first + i + 4 * lane);
      close_copy_group();
      u32 sums[128], previous = 0;
      for (int k = 0; k < depth; ++k, ring.advance()) {
        const u32 stage = stages + ring.stage * STAGE_BYTES;
        const u64 a = descriptor(stage + group * TILE_BYTES / 2), b = descriptor(stage + TILE_BYTES);
        await_lap(full + 8 * ring.stage, ring.parity);
        begin_wgmma();
        UNROLLED for (int i = 0; i < 4; ++i) wgmma_int8(sums, a + 2 * i, b + 2 * i, k || i);
        commit_wgmma();
        await_wgmma<1>();
        if (k) release(previous);
        previous = ring.stage;
      }
      await_wgmma<0>();
      pin(sums);
      release(previous);
      await_copy_groups<0>();
      __syncwarp();
      const float scales[2] = {token_peaks[0] * PEAKS_TO_SCALE, token_peaks[1] * PEAKS_TO_SCALE};
      UNROLLED for (int i = 0; i < 4; ++i)
        write_outputs<EPILOGUE>(sums + 32 * i, own_peaks + 64 * i, scales, out, token, first + 64 * i, tokens, width);
    });
    sync_cluster();  // A block must outlive the other's last arrival at its barriers.
  }
}
