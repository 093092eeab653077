// This is `matmul_staged.cu` with Hopper's `wgmma`. The weights are dequantised into registers, and the tensor cores read
// the inputs from shared memory, once for four warps. A chunk is dequantised while the one before it is multiplied.
//
// Each `wgmma` adds the same 16 columns as an `mma` of `multiply_group`, and in the same order. The tuner checks that the
// bits are the same too.
#include <hopper.cuh>
#include <lean.cuh>
#include <matmul.cuh>
#include <sweep.cuh>

// A slot has a slab of inputs for each chunk of 64 columns, and room to align them. `columns` is a multiple of 256.
template <template <int, int, int> class Ring, int WARPS, int TILES, int TOKEN_TILES, int STAGES, int WARP_BYTES, int SLOT_BYTES,
          int GATED, int SPLITS, bool SPLIT_K>
struct HopperStaged {
  static constexpr int BLOCK_TILES = WARPS * TILES, TOKENS = 8 * TOKEN_TILES, SLAB = 128 * TOKENS;
  const Half* x;
  int columns, ahead;

  static DEVICE u32 slabs_in(const char* slot) { return (shared_address(slot) + 1023) & ~1023u; }

  template <class Format>
  DEVICE void run(const char* weights, int first_tile, Outputs out) const {
    static_assert(!(GATED && SPLIT_K) && WARPS % 4 == 0 && Format::CHUNKS * SLAB + 1024 <= SLOT_BYTES);
    const int lane = lane_index(), warp = from_lane(warp_index(), 0), pieces = pieces_in<Format>(columns), first_token = blockIdx.x * TOKENS;
    first_tile += warp * TILES;
    float sums[TILES][4 * TOKEN_TILES] = {}, totals[TILES][4 * TOKEN_TILES] = {};

    // A lane has eight adjacent columns of the weights, where `wgmma` gives it two in every eight. So the pairs of inputs
    // in a group of 32 columns are transposed as a 4 x 4 matrix.
    const auto copy_inputs = [&](char* slot, int piece) {
      UNROLLED for (int i = 0; i < TOKENS; i += WARPS) {
        const int token = i + warp;
        if (i + WARPS > TOKENS && token >= TOKENS) break;
        char* to = shared_pointer(slabs_in(slot)) + swizzled(token, lane / 16 * 4 + lane % 4) + lane % 16 / 4 * 4;
        // Past the last token, any finite input will do.
        const Half* from = x + u32(min(first_token + token, out.tokens - 1) * columns + 2 * lane + 64 * Format::CHUNKS * piece);
        UNROLLED for (int chunk = 0; chunk < Format::CHUNKS; ++chunk) copy_word_async(to + chunk * SLAB, from + 64 * chunk);
      }
    };
    const auto use = [&](const Format (&held)[TILES], const char* slot, int piece) {
      const u64 inputs = descriptor(slabs_in(slot));
      Half2 operands[2][16];
      UNROLLED for (int i = 0; i < Format::CHUNKS * TILES; ++i) {
        const int chunk = i / TILES, r = i % TILES;
        Fragment a;
        held[r].read(chunk, a);
        if (i >= 2) await_wgmma<1>(), pin(operands[i % 2]);
        UNROLLED for (int j = 0; j < 16; ++j) operands[i % 2][j] = a[j / 8][j % 2][j % 8 / 2];
        pin(operands[i % 2]);
        if (chunk == 0) pin(sums[r]);
        begin_wgmma();
        UNROLLED for (int k = 0; k < 4; ++k) wgmma<false>(sums[r], operands[i % 2] + 4 * k, inputs + (chunk * SLAB + 32 * k) / 16, true);
        commit_wgmma();
      }
      await_wgmma<0>();
      UNROLLED for (auto& each : sums) pin(each);
      if (!SPLIT_K && piece + SPLITS >= pieces)
        UNROLLED for (int r = 0; r < TILES; ++r) UNROLLED for (int i = 0; i < 4 * TOKEN_TILES; ++i) totals[r][i] += sums[r][i], sums[r][i] = 0;
    };
    Sweep<Ring, WARPS, TILES, STAGES, WARP_BYTES, SLOT_BYTES>::template along<Format>(
        weights, first_tile, out.tiles(), pieces, blockIdx.z, ahead, SplitOrder<SPLITS, SPLIT_K>{pieces}, copy_inputs, use,
        [] { fence_for_wgmma(); });

    if (SPLIT_K) out.start = static_cast<float*>(out.start) + size_t(blockIdx.z) * out.tokens * out.stride;
    UNROLLED for (int r = 0; r < TILES; ++r) UNROLLED for (int o = 0; o < TOKEN_TILES; ++o) {
      const float* c = (SPLIT_K ? sums[r] : totals[r]) + 4 * o;
      out.store<GATED>({c[0], c[1], c[2], c[3]}, SHRUNK_BY<Format>, first_tile + r, first_token + 8 * o);
    }
  }
};
