// This gives the bits of `matmul.cu`, for more tokens. A block reads its inputs once for WARPS * TILES tiles.
//
// In `matmul.cu`, each of SPLITS warps sums every SPLITS-th piece of a row, and those sums are added in order. Here one
// warp makes them one after another. With SPLIT_K, each sum has its own block and output, and `add_splits` follows.
#include <lean.cuh>
#include <matmul.cuh>
#include <sweep.cuh>

template <template <int, int, int> class Ring, int WARPS, int TILES, int TOKEN_TILES, int STAGES, int WARP_BYTES, int SLOT_BYTES,
          int GATED, int SPLITS, bool SPLIT_K>
struct Staged {
  static constexpr int BLOCK_TILES = WARPS * TILES;
  const Half* x;
  int columns, ahead;

  template <class Format>
  DEVICE void run(const char* weights, int first_tile, Outputs out) const {
    static_assert(!(GATED && SPLIT_K));
    constexpr int RUNS = 8 * Format::CHUNKS, TOKENS = 8 * TOKEN_TILES;  // A token's inputs to a piece are runs of eight.
    static_assert(TOKENS * RUNS * 16 <= SLOT_BYTES);
    const int lane = lane_index(), pieces = pieces_in<Format>(columns), first_token = blockIdx.x * TOKENS;
    // Odd tokens swap their groups, so that two tokens' runs of one group lie in different banks.
    const auto place = [](int token, int run) { return token * RUNS + (run ^ token % 2 * 4); };
    first_tile += warp_index() * TILES;
    float sums[TILES][TOKEN_TILES][4] = {}, totals[TILES][TOKEN_TILES][4] = {};

    const auto copy_inputs = [&](char* slot, int piece) {
      constexpr int AT_ONCE = 32 * WARPS / RUNS;
      const int run = threadIdx.x % RUNS, own = threadIdx.x / RUNS, column = 8 * (piece * RUNS + run);
      const Half* from = x + min(column, columns - 8);  // Past the last column or token, any finite input will do.
      UNROLLED for (int i = 0; i < TOKENS; i += AT_ONCE)
        if (i + AT_ONCE <= TOKENS || i + own < TOKENS)
          copy_async(slot + 16 * place(i + own, run), from + size_t(min(first_token + i + own, out.tokens - 1)) * columns);
    };
    const auto use = [&](const Format (&held)[TILES], const char* slot, int piece) {
      UNROLLED for (int chunk = 0; chunk < Format::CHUNKS; ++chunk) {
        Fragment a[TILES];
        UNROLLED for (int r = 0; r < TILES; ++r) held[r].read(chunk, a[r]);
        UNROLLED for (int group = 0; group < 2; ++group) UNROLLED for (int o = 0; o < TOKEN_TILES; ++o) {
          const uint4 b = at<uint4>(slot, 8 * (o * RUNS + chunk) + place(lane / 4, 4 * group + lane % 4));
          UNROLLED for (int r = 0; r < TILES; ++r) multiply_group(sums[r][o], a[r][group], b);
        }
      }
      if (!SPLIT_K && piece + SPLITS >= pieces)
        UNROLLED for (int r = 0; r < TILES; ++r) UNROLLED for (int o = 0; o < TOKEN_TILES; ++o) UNROLLED for (int i = 0; i < 4; ++i)
          totals[r][o][i] += sums[r][o][i], sums[r][o][i] = 0;
    };
    Sweep<Ring, WARPS, TILES, STAGES, WARP_BYTES, SLOT_BYTES>::template along<Format>(
        weights, first_tile, out.tiles(), pieces, blockIdx.z, ahead, SplitOrder<SPLITS, SPLIT_K>{pieces}, copy_inputs, use);

    if (SPLIT_K) out.start = static_cast<float*>(out.start) + size_t(blockIdx.z) * out.tokens * out.stride;
    UNROLLED for (int r = 0; r < TILES; ++r) UNROLLED for (int o = 0; o < TOKEN_TILES; ++o)
      out.store<GATED>(SPLIT_K ? sums[r][o] : totals[r][o], SHRUNK_BY<Format>, first_tile + r, first_token + 8 * o);
  }
};

template <int SPLITS, int THREADS>
DEVICE void add_splits(const float* splits, float* out, int count) {
  let_next_kernel_start();
  await_earlier_kernels();
  const int i = blockIdx.x * THREADS + threadIdx.x;
  if (i >= count) return;
  float total = 0;
  UNROLLED for (int split = 0; split < SPLITS; ++split) total += splits[size_t(split) * count + i];
  out[i] = total;
}
