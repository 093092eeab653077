// The experts' matmuls for few tokens, where reading the weights is all the cost.
//
// Half of a block's warps take each side. SPLIT warps share a tile and take its pieces in turn, each through a ring of
// its own. Only SPLIT decides the order of a sum, so a pair's result is the same in any job of any batch.
#include <moe.cuh>
#include <ring.cuh>

template <class A, class B>
constexpr bool SAME = false;
template <class A>
constexpr bool SAME<A, A> = true;

template <class Kind, class First, class Second, template <int, int, int> class Ring, int WARPS, int SPLIT, int TOKEN_TILES,
          int STAGES, int WARP_BYTES>
struct FewTokens {
  using Matmul = Kind;
  static constexpr int UNITS = WARPS / 2 / SPLIT;

  static DEVICE int own_side() { return warp_index() / (WARPS / 2); }
  static DEVICE int own_unit() { return blockIdx.x * UNITS + warp_index() / SPLIT % UNITS; }

  // After any kernel but gate and up, the job may still be unwritten. It then costs only a useless prefetch.
  // Prefetching longer rows slows gate and up by more than it saves.
  static DEVICE void prefetch_weights(const Matmul& matmul) {
    if (pieces_in<First>(matmul.columns) > 8) return;
    const int expert = static_cast<const volatile int*>(matmul.job_experts)[blockIdx.y];
    if (expert < 0 || expert >= matmul.experts || lane_index()) return;
    const char* const tile = matmul.template tile<First>(expert, own_unit(), own_side());
    for (int piece = warp_index() % SPLIT; piece < pieces_in<First>(matmul.columns); piece += SPLIT)
      prefetch<First::BYTES>(tile + piece * First::BYTES);
  }

  static DEVICE void run(const Matmul& matmul) {
    static_assert(TOKEN_TILES * 512 <= WARP_BYTES);
    const int* const job_pairs = matmul.job_pairs + blockIdx.y * 8 * TOKEN_TILES;
    const int expert = matmul.job_experts[blockIdx.y], lane = lane_index();
    int pairs[TOKEN_TILES];
    UNROLLED for (int o = 0; o < TOKEN_TILES; ++o) pairs[o] = job_pairs[8 * o + lane / 4];
    if (expert < 0) return;
    const float2 scale = matmul.scales(expert);
    // An empty place repeats the job's first pair, and its result is dropped.
    const int filler = from_lane(pairs[0], 0);
    const Half* inputs[TOKEN_TILES];
    UNROLLED for (int o = 0; o < TOKEN_TILES; ++o) inputs[o] = matmul.input(pairs[o] < 0 ? filler : pairs[o]);

    float sums[TOKEN_TILES][4] = {};
    const int side = own_side(), unit = own_unit();
    if (SAME<First, Second> || side == 0)
      accumulate<First>(sums, matmul, expert, unit, side, inputs);
    else
      accumulate<Second>(sums, matmul, expert, unit, side, inputs);

    UNROLLED for (int o = 0; o < TOKEN_TILES; ++o)
      at<float4>(shared_memory + warp_index() * WARP_BYTES, 32 * o + lane) = {sums[o][0], sums[o][1], sums[o][2], sums[o][3]};
    __syncthreads();
    for (int i = warp_index(); i < UNITS * TOKEN_TILES; i += WARPS) {
      float sides[2][4] = {};
      UNROLLED for (int s = 0; s < 2; ++s) UNROLLED for (int part = 0; part < SPLIT; ++part) {
        const int warp = (s * UNITS + i / TOKEN_TILES) * SPLIT + part;
        const float4 term = at<float4>(shared_memory + warp * WARP_BYTES, i % TOKEN_TILES * 32 + lane);
        sides[s][0] += term.x, sides[s][1] += term.y, sides[s][2] += term.z, sides[s][3] += term.w;
      }
      matmul.store(sides[0], sides[1], scale, expert, blockIdx.x * UNITS + i / TOKEN_TILES, job_pairs + i % TOKEN_TILES * 8);
    }
  }

  // An expert that a pool has missed is read from host memory, and each piece is written to its slot on the way.
  template <class Format>
  static DEVICE void accumulate(float (&sums)[TOKEN_TILES][4], const Matmul& matmul, int expert, int unit, int side,
                                const Half* const (&inputs)[TOKEN_TILES]) {
    static_assert(STAGES * Format::BYTES <= WARP_BYTES);
    const int columns = matmul.columns, pieces = pieces_in<Format>(columns), first = warp_index() % SPLIT;
    const char *const tile = matmul.template tile<Format>(expert, unit, side), *stored = nullptr;
    if constexpr (Matmul::IS_POOLED) stored = matmul.template stored_tile<Format>(expert, unit, side);
    char* const staged = shared_memory + warp_index() * WARP_BYTES;
    Ring<STAGES, 1, Format::BYTES> ring(staged, shared_memory + WARPS * WARP_BYTES + warp_index() * 8 * STAGES);
    const char* const starts[1] = {stored ? stored : tile};
    const auto fetch = [&](int piece, int stage) { ring.fill(stage, starts, piece * Format::BYTES, piece < pieces); };
    UNROLLED for (int stage = 0; stage < STAGES; ++stage) fetch(first + stage * SPLIT, stage);

    for (int piece = first, stage = 0; piece < pieces; piece += SPLIT, stage = stage + 1 == STAGES ? 0 : stage + 1) {
      uint4 b[2 * Format::CHUNKS][TOKEN_TILES];
      UNROLLED for (int group = 0; group < 2 * Format::CHUNKS; ++group) {
        // Past the last column the weights are zero, so any finite input will do.
        const int column = min((piece * 2 * Format::CHUNKS + group) * 32, columns - 32) + lane_index() % 4 * 8;
        UNROLLED for (int o = 0; o < TOKEN_TILES; ++o) b[group][o] = at<uint4>(inputs[o] + column);
      }
      ring.await(stage);
      if (stored)
        for (int i = lane_index(); i < Format::BYTES / 16; i += 32)
          at<uint4>(const_cast<char*>(tile) + piece * Format::BYTES, i) = at<uint4>(staged + stage * Format::BYTES, i);
      Format held;
      held.open(staged + stage * Format::BYTES);
      UNROLLED for (int chunk = 0; chunk < Format::CHUNKS; ++chunk) {
        Fragment a;
        held.read(chunk, a);
        UNROLLED for (int group = 0; group < 2; ++group) UNROLLED for (int o = 0; o < TOKEN_TILES; ++o)
          multiply_group(sums[o], a[group], b[2 * chunk + group][o]);
      }
      __syncwarp();
      fetch(piece + STAGES * SPLIT, stage);
    }
  }
};
