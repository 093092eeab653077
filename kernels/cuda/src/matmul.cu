// out[tokens, rows] = x[tokens, columns] * W^T, straight from the quantised weights.
//
// A block takes TILES tiles of 16 rows and 8 * OCTETS tokens. Its warps take the pieces of a row in turn, each
// through a ring of STAGES steps in shared memory, which it fills before the kernels ahead of it have finished.
// Only WARPS decides the order of a sum, so a token's result is the same at every batch size.
#include <formats.cuh>
#include <ring.cuh>

// GATED: a tile is 8 gate rows and their 8 up rows, and the output is half precision.
// RAGGED: the last piece is padded with zeros.
template <template <int, int, int> class Ring, int WARPS, int TILES, int OCTETS, int STAGES, int WARP_BYTES, bool GATED,
          bool RAGGED>
struct Matmul {
  const Half* x;
  void* out;
  int tokens, columns, out_stride;

  // Matrices of different types are stacked: each is followed by its row count, and has blocks of its own.
  template <class Format, class... Others, class... Rest>
  DEVICE void stacked(int block, int first_output, const char* weights, int rows, Rest... rest) const {
    const int blocks = (rows + 16 * TILES - 1) / (16 * TILES);
    if constexpr (sizeof...(Others) > 0)
      if (block >= blocks) return stacked<Others...>(block - blocks, first_output + rows, rest...);
    float sums[TILES][OCTETS][4] = {};
    accumulate<Format>(sums, weights, block * TILES, (rows + 15) / 16);
    finish(sums, block * TILES, rows, first_output);
  }

  template <class Format>
  DEVICE void accumulate(float (&sums)[TILES][OCTETS][4], const char* weights, int first_tile, int tiles) const {
    static_assert(STAGES * TILES * Format::BYTES <= WARP_BYTES);
    const int lane = lane_index(), pieces = pieces_in<Format>(columns);
    char* const staged = shared_memory + warp_index() * WARP_BYTES;
    Ring<STAGES, TILES, Format::BYTES> ring(staged, shared_memory + WARPS * WARP_BYTES + warp_index() * 8 * STAGES);
    const char* starts[TILES];
    UNROLLED for (int r = 0; r < TILES; ++r) starts[r] = weights + size_t(min(first_tile + r, tiles - 1)) * pieces * Format::BYTES;
    const auto fetch = [&](int piece, int stage) { ring.fill(stage, starts, piece * Format::BYTES, piece < pieces); };
    UNROLLED for (int stage = 0; stage < STAGES; ++stage) fetch(warp_index() + stage * WARPS, stage);

    // Past the last token or column, any finite input will do: the result is dropped, or the weight is zero.
    const Half* inputs[OCTETS];
    UNROLLED for (int o = 0; o < OCTETS; ++o)
      inputs[o] = x + size_t(min(first_token() + 8 * o + lane / 4, tokens - 1)) * columns + lane % 4 * 8;
    const auto input = [&](int o, int column) {
      return at<uint4>(inputs[o] + (RAGGED ? min(column, columns - 8 - lane % 4 * 8) : column));
    };
    await_earlier_kernels();

    for (int piece = warp_index(), stage = 0; piece < pieces; piece += WARPS, stage = stage + 1 == STAGES ? 0 : stage + 1) {
      // Inputs mostly come from L2. Where registers allow, ask for a piece's all at once, and before waiting.
      constexpr bool EARLY = OCTETS <= 2;
      uint4 b[Format::CHUNKS][2][OCTETS];
      const auto read_inputs = [&](int chunk) {
        UNROLLED for (int group = 0; group < 2; ++group) UNROLLED for (int o = 0; o < OCTETS; ++o)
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
          UNROLLED for (int group = 0; group < 2; ++group) UNROLLED for (int o = 0; o < OCTETS; ++o) {
            const auto& [top, bottom] = a[group];
            const uint4& v = b[chunk][group][o];
            mma(sums[r][o], top[0], bottom[0], top[1], bottom[1], v.x, v.y);
            mma(sums[r][o], top[2], bottom[2], top[3], bottom[3], v.z, v.w);
          }
        }
      }
      __syncwarp();
      fetch(piece + STAGES * WARPS, stage);
    }
  }

  DEVICE void finish(const float (&sums)[TILES][OCTETS][4], int first_tile, int rows, int first_output) const {
    static_assert(TILES * OCTETS * 512 <= WARP_BYTES);
    const int lane = lane_index();
    UNROLLED for (int i = 0; i < TILES * OCTETS; ++i) {
      const float* c = sums[i / OCTETS][i % OCTETS];
      at<float4>(shared_memory + warp_index() * WARP_BYTES, 32 * i + lane) = {c[0], c[1], c[2], c[3]};
    }
    __syncthreads();
    for (int i = warp_index(); i < TILES * OCTETS; i += WARPS) {
      float c[4] = {};
      UNROLLED for (int warp = 0; warp < WARPS; ++warp) {
        const float4 term = at<float4>(shared_memory + warp * WARP_BYTES, 32 * i + lane);
        c[0] += term.x, c[1] += term.y, c[2] += term.z, c[3] += term.w;
      }
      const int tile = first_tile + i / OCTETS, row = 16 * tile + lane / 4;
      UNROLLED for (int j = 0; j < 2; ++j) {
        const int token = first_token() + i % OCTETS * 8 + lane % 4 * 2 + j;
        if (token >= tokens || row >= rows) continue;
        const size_t line = size_t(token) * out_stride + first_output;
        if (GATED) {
          static_cast<Half*>(out)[line + 8 * tile + lane / 4] = Half(narrow(gated(c[j], c[2 + j]), 0));
        } else {
          static_cast<float*>(out)[line + row] = c[j];
          if (row + 8 < rows) static_cast<float*>(out)[line + row + 8] = c[2 + j];
        }
      }
    }
  }

  // Neighbouring blocks share their weights, which they then find in L2.
  DEVICE int first_token() const { return blockIdx.x * 8 * OCTETS; }
};

template <class Shape, class... Formats, class... Stack>
DEVICE void matmul(const Half* x, void* out, int tokens, int columns, int out_stride, Stack... stack) {
  let_next_kernel_start();
  Shape{x, out, tokens, columns, out_stride}.template stacked<Formats...>(blockIdx.y, 0, stack...);
}
