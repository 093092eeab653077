// The experts' products in a long prefill, where arithmetic is the cost.
//
// A warp takes one unit for all of a job's tokens, so a weight is expanded once for 8 * OCTETS of them. The block
// walks the columns a chunk at a time. It gathers the tokens' inputs into shared memory AHEAD chunks early, and each
// warp fetches its own weights in the same groups of copies.
#include <moe.cuh>

// One tile's weights, on their way through a warp's shared memory.
template <class Format, int AHEAD>
struct TileStream {
  static constexpr int CHUNKS = Format::CHUNKS, SLOTS = (AHEAD + CHUNKS - 1) / CHUNKS + 1, BYTES = SLOTS * Format::BYTES;
  const char* tile;
  char* slots;
  Format held;

  DEVICE char* slot(int chunk) const { return slots + u32(chunk) / CHUNKS % SLOTS * Format::BYTES; }

  // `phase` is chunk % 4, which the compiler knows.
  DEVICE void fetch(int chunk, int phase) const {
    if (phase % CHUNKS) return;
    const int own = 16 * lane_index();
    UNROLLED for (int i = 0; i < Format::BYTES; i += 512)
      if (i + 512 <= Format::BYTES || i + own < Format::BYTES)
        copy_async(slot(chunk) + own + i, tile + chunk / CHUNKS * Format::BYTES + own + i);
  }
  DEVICE void read(int chunk, int phase, Fragment& out) {
    if (phase % CHUNKS == 0) held.open(slot(chunk));
    held.read(phase % CHUNKS, out);
  }
};

template <bool GATED, class First, class Second, int WARPS, int OCTETS, int AHEAD, int SHARED_BYTES>
struct ManyTokens {
  using Product = ExpertProduct<GATED>;
  using FirstStream = TileStream<First, AHEAD>;
  using SecondStream = TileStream<Second, AHEAD>;
  static constexpr int TOKENS = 8 * OCTETS, CHUNK_BYTES = 128 * TOKENS, INPUT_BYTES = (AHEAD + 1) * CHUNK_BYTES;
  static constexpr int WARP_BYTES = FirstStream::BYTES + SecondStream::BYTES, TURNS = TOKENS / (4 * WARPS);

  // A chunk of inputs is two groups, each with 64 bytes of every token. In the second, neighbouring tokens change
  // places, so that neither the copies nor the reads meet in a bank.
  static DEVICE char* staged(int chunk, int group, int token, int run) {
    return shared_memory + u32(chunk) % (AHEAD + 1) * CHUNK_BYTES + (group * TOKENS + (token ^ group)) * 64 + 16 * run;
  }

  static DEVICE void run(const Product& product) {
    static_assert(INPUT_BYTES + WARPS * WARP_BYTES == SHARED_BYTES && TURNS * 4 * WARPS == TOKENS);
    const int expert = product.owners[blockIdx.y];
    if (expert < 0) return;
    const int* const members = product.members + blockIdx.y * TOKENS;
    const int lane = lane_index(), unit = blockIdx.x * WARPS + warp_index(), chunks = (product.columns + 63) / 64;
    const bool half_empty = members[TOKENS / 2] < 0;
    char* const own = shared_memory + INPUT_BYTES + warp_index() * WARP_BYTES;
    FirstStream first{product.template tile<First>(expert, unit, 0), own};
    SecondStream second{product.template tile<Second>(expert, unit, 1), own + FirstStream::BYTES};

    // Eight threads copy a token's chunk. Past the last column the weights are zero, so any finite input will do.
    const int token = threadIdx.x / 8, run = threadIdx.x % 8;
    const Half* inputs[TURNS];
    bool taken[TURNS];
    UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
      const int pair = members[token + 4 * WARPS * turn];
      inputs[turn] = product.input(max(pair, 0)), taken[turn] = pair >= 0;
    }
    const auto fetch = [&](int chunk, int phase) {
      if (chunk < chunks) {
        const int column = min(64 * chunk + 8 * run, product.columns - 8);
        UNROLLED for (int turn = 0; turn < TURNS; ++turn)
          copy_async(staged(chunk, run / 4, token, run % 4) + 4 * WARPS * turn * 64, inputs[turn] + column, taken[turn]);
        first.fetch(chunk, phase), second.fetch(chunk, phase);
      }
      close_copy_group();
    };
    UNROLLED for (int chunk = 0; chunk < AHEAD; ++chunk) fetch(chunk, chunk % 4);

    float sums[OCTETS][2][4] = {};
    for (int start = 0; start < chunks; start += 4) UNROLLED for (int phase = 0; phase < 4; ++phase) {
      const int chunk = start + phase;
      if (chunk >= chunks) continue;
      await_copy_groups<AHEAD - 1>();
      __syncthreads();  // This chunk has arrived, and every warp has left the one whose room is taken next.
      fetch(chunk + AHEAD, (phase + AHEAD) % 4);
      Fragment a[2];
      first.read(chunk, phase, a[0]), second.read(chunk, phase, a[1]);
      const auto multiply_half = [&](int from) {
        UNROLLED for (int group = 0; group < 2; ++group) UNROLLED for (int i = 0; i < OCTETS / 2; ++i) {
          const uint4 b = at<uint4>(staged(chunk, group, lane / 4, lane % 4), 32 * (from + i));
          UNROLLED for (int side = 0; side < 2; ++side) multiply_group(sums[from + i][side], a[side][group], b);
        }
      };
      multiply_half(0);
      if (!half_empty) multiply_half(OCTETS / 2);
    }
    const float2 scale = product.scales(expert);
    UNROLLED for (int o = 0; o < OCTETS; ++o) product.store(sums[o][0], sums[o][1], scale, unit, members + 8 * o);
  }
};
