// Computes out[tokens, rows] = x[tokens, columns] * W^T, straight from the quantised weights.
//
// A block takes TILES tiles of 16 rows and 8 * TOKEN_TILES tokens. Its warps take the pieces of a row in turn, each
// through a ring of STAGES steps in shared memory, which it fills before the kernels ahead of it have finished. It then
// also prefetches its next `ahead` pieces into L2. Only WARPS decides the order of a sum, so a token's result is the
// same at every batch size.
#include <lean.cuh>
#include <matmul.cuh>
#include <ring.cuh>

// If RAGGED, the last piece is padded with zeros.
template <template <int, int, int> class Ring, int WARPS, int TILES, int TOKEN_TILES, int STAGES, int WARP_BYTES, int GATED,
          bool RAGGED>
struct Matmul {
  static constexpr int BLOCK_TILES = TILES;
  const Half* x;
  int columns, ahead;

  template <class Format>
  DEVICE void run(const char* weights, int first_tile, const Outputs& out) const {
    float sums[TILES][TOKEN_TILES][4] = {};
    accumulate<Format>(sums, weights, first_tile, out.tiles(), out.tokens);
    finish<Format>(sums, first_tile, out);
  }

  template <class Format>
  DEVICE void accumulate(float (&sums)[TILES][TOKEN_TILES][4], const char* weights, int first_tile, int tiles, int tokens) const {
    static_assert(STAGES * TILES * Format::BYTES <= WARP_BYTES);
    const int lane = lane_index(), pieces = pieces_in<Format>(columns);
    char* const staged = shared_memory + warp_index() * WARP_BYTES;
    Ring<STAGES, TILES, Format::BYTES> ring(staged, shared_memory + WARPS * WARP_BYTES + warp_index() * 8 * STAGES);
    const char* starts[TILES];
    UNROLLED for (int r = 0; r < TILES; ++r) starts[r] = weights + size_t(min(first_tile + r, tiles - 1)) * pieces * Format::BYTES;
    const auto fetch = [&](int piece, int stage) { ring.fill(stage, starts, piece * Format::BYTES, piece < pieces); };
    UNROLLED for (int stage = 0; stage < STAGES; ++stage) fetch(warp_index() + stage * WARPS, stage);
    if (lane == 0)
      for (int piece = warp_index() + STAGES * WARPS; piece < min(pieces, (STAGES + ahead) * WARPS); piece += WARPS)
        UNROLLED for (int r = 0; r < TILES; ++r) prefetch<Format::BYTES>(starts[r] + piece * Format::BYTES);

    // Past the last token or column, any finite input will do: the result is dropped, or the weight is zero.
    const Half* inputs[TOKEN_TILES];
    UNROLLED for (int o = 0; o < TOKEN_TILES; ++o)
      inputs[o] = x + size_t(min(first_token() + 8 * o + lane / 4, tokens - 1)) * columns + lane % 4 * 8;
    const auto input = [&](int o, int column) {
      return at<uint4>(inputs[o] + (RAGGED ? min(column, columns - 8 - lane % 4 * 8) : column));
    };
    await_earlier_kernels();

    for (int piece = warp_index(), stage = 0; piece < pieces; piece += WARPS, stage = stage + 1 == STAGES ? 0 : stage + 1) {
      // Inputs mostly come from L2. Where registers allow, all inputs of a piece are requested at once, before the
      // wait.
      constexpr bool EARLY = TOKEN_TILES <= 2;
      uint4 b[Format::CHUNKS][2][TOKEN_TILES];
      const auto read_inputs = [&](int chunk) {
        UNROLLED for (int group = 0; group < 2; ++group) UNROLLED for (int o = 0; o < TOKEN_TILES; ++o)
          b[chunk][group][o] = input(o, (piece * Format::CHUNKS + chunk) * 64 + group * 32);
      };
      if (EARLY) UNROLLED for (int chunk = 0; chunk < Format::CHUNKS; ++chunk) read_inputs(chunk);
      ring.await(stage);
      Format held[TILES];
      UNROLLED for (int r = 0; r < TILES; ++r) held[r].open(staged + (stage * TILES + r) * Format::BYTES);
      UNROLLED for (int chunk = 0; chunk < Format::CHUNKS; ++chunk) {
        if (!EARLY) read_inputs(chunk);
        UNROLLED for (int r = 0; r < TILES; ++r) {
          Fragment a;
          held[r].read(chunk, a);
          UNROLLED for (int group = 0; group < 2; ++group) UNROLLED for (int o = 0; o < TOKEN_TILES; ++o)
            multiply_group(sums[r][o], a[group], b[chunk][group][o]);
        }
      }
      __syncwarp();
      fetch(piece + STAGES * WARPS, stage);
    }
  }

  template <class Format>
  DEVICE void finish(const float (&sums)[TILES][TOKEN_TILES][4], int first_tile, const Outputs& out) const {
    static_assert(TILES * TOKEN_TILES * 512 <= WARP_BYTES);
    const int lane = lane_index();
    UNROLLED for (int i = 0; i < TILES * TOKEN_TILES; ++i) {
      const float* c = sums[i / TOKEN_TILES][i % TOKEN_TILES];
      at<float4>(shared_memory + warp_index() * WARP_BYTES, 32 * i + lane) = {c[0], c[1], c[2], c[3]};
    }
    __syncthreads();
    for (int i = warp_index(); i < TILES * TOKEN_TILES; i += WARPS) {
      float c[4] = {};
      UNROLLED for (int warp = 0; warp < WARPS; ++warp) {
        const float4 term = at<float4>(shared_memory + warp * WARP_BYTES, 32 * i + lane);
        c[0] += term.x, c[1] += term.y, c[2] += term.z, c[3] += term.w;
      }
      out.store<GATED>(c, SHRUNK_BY<Format>, first_tile + i / TOKEN_TILES, first_token() + i % TOKEN_TILES * 8);
    }
  }

  // Neighbouring blocks share their weights, which they then find in L2.
  DEVICE int first_token() const { return blockIdx.x * 8 * TOKEN_TILES; }
};
