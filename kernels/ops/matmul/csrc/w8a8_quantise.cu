// Rotates activations and weights, and rounds them to int8 with one scale for each row.
//
// Each run of 256 columns is multiplied by the same Hadamard matrix on both sides. That leaves dot products as they
// were, and spreads an outlier over 256 values. The matrix is the Kronecker product of two of size 16: the tensor cores
// apply one, and butterflies in registers apply the other.
#include <formats.cuh>
#include <w8a8.cuh>

// A warp's 16 rows of 256 columns. The order of the rotated columns is arbitrary, since both operands have the same one.
struct Rotated {
  float values[16][2][4];

  // These signs are a bent function, so a constant row is spread evenly too.
  static DEVICE u32 flips(int i) { return (i & i >> 1 ^ i >> 2 & i >> 3) & 1; }

  // `read(chunk, fragment)` gives 64 columns.
  template <class Read>
  DEVICE explicit Rotated(Read read) {
    Half2 signs[2][2];
    UNROLLED for (int h = 0; h < 2; ++h) UNROLLED for (int i = 0; i < 2; ++i) {
      const auto one = [&](int k) { return 0x3c00 | (__popc(k & lane_index() / 4 + 8 * h) + flips(k)) % 2 << 15; };
      const int k = lane_index() % 4 * 2 + 8 * i;
      signs[h][i] = one(k) | one(k + 1) << 16;
    }
    UNROLLED for (int chunk = 0; chunk < 4; ++chunk) {
      Fragment a;
      read(chunk, a);
      UNROLLED for (int j = 0; j < 4; ++j) UNROLLED for (int h = 0; h < 2; ++h) {
        const int step = 4 * chunk + j, p = j % 2 * 2;
        const u32 flip = flips(step) * 0x80008000u;
        const auto& rows = a[j / 2];
        UNROLLED for (float& each : values[step][h]) each = 0;
        mma(values[step][h], rows[0][p], rows[1][p], rows[0][p + 1], rows[1][p + 1], signs[h][0] ^ flip, signs[h][1] ^ flip);
      }
    }
    UNROLLED for (int distance = 1; distance < 16; distance *= 2) UNROLLED for (int step = 0; step < 16; ++step)
      if (!(step & distance)) UNROLLED for (int i = 0; i < 8; ++i) {
        float &a = values[step][i / 4][i % 4], &b = values[step + distance][i / 4][i % 4];
        const float sum = a + b;
        b = a - b, a = sum;
      }
  }

  // This lane's largest magnitude in row g + 8 * half.
  DEVICE float peak(int half) const {
    float most = 0;
    UNROLLED for (int i = 0; i < 64; ++i) most = fmaxf(most, fabsf(values[i / 4][i / 2 % 2][2 * half + i % 2]));
    return most;
  }

  // Stores row g + 8 * half as one run of one row of an operand that is `runs` runs wide.
  DEVICE void write(int half, float peak, char* operand, int row, int run, int runs) const {
    const float scale = peak > 1e-30f ? 127 / peak : 0;
    char* tile = operand + (size_t(row / TILE) * runs + run) * 2 * TILE_BYTES;
    const auto word = [&](int step) {
      // Adding 1.5 * 2^23 leaves the rounded value in the low byte.
      const auto code = [&](int i) { return __float_as_uint(fmaf(values[step][i / 2][2 * half + i % 2], scale, 12582912.f)); };
      return __byte_perm(__byte_perm(code(0), code(1), 0x40), __byte_perm(code(2), code(3), 0x40), 0x5410);
    };
    UNROLLED for (int i = 0; i < 4; ++i)
      at<uint4>(tile + i / 2 * TILE_BYTES + swizzled(row % TILE, i % 2 * 4 + lane_index() % 4)) = {word(4 * i), word(4 * i + 1), word(4 * i + 2), word(4 * i + 3)};
  }
};

// A block takes one token. Each of its warps takes 16 runs of the row.
template <int WARPS>
DEVICE void quantise_activations(const Half* x, char* codes, float* peaks, int columns) {
  let_next_kernel_start();
  await_earlier_kernels();
  const int runs = (columns + 255) / 256, first_run = 16 * warp_index() + lane_index() / 4;
  x += size_t(blockIdx.x) * columns;
  uint4 loaded[8][2];
  UNROLLED for (int group = 0; group < 8; ++group) UNROLLED for (int half = 0; half < 2; ++half) {
    const int column = 256 * (first_run + 8 * half) + 32 * group + lane_index() % 4 * 8;
    loaded[group][half] = column < columns ? at<uint4>(x + column) : uint4{};
  }
  const Rotated rotated([&](int chunk, Fragment& out) {
    UNROLLED for (int group = 0; group < 2; ++group) UNROLLED for (int half = 0; half < 2; ++half) {
      const uint4 v = loaded[2 * chunk + group][half];
      Half2* pairs = out[group][half];
      pairs[0] = v.x, pairs[1] = v.y, pairs[2] = v.z, pairs[3] = v.w;
    }
  });
  const float peak = block_reduce<WARPS>(fmaxf(rotated.peak(0), rotated.peak(1)), 0.f, Max(), &at<float>(shared_memory));
  UNROLLED for (int half = 0; half < 2; ++half)
    if (first_run + 8 * half < runs) rotated.write(half, peak, codes, blockIdx.x, first_run + 8 * half, runs);
  if (threadIdx.x == 0) peaks[blockIdx.x] = peak;
}

// How a packed matrix orders its rows: as outputs, as 8 gate rows and 8 up rows in turn, or as all gates and then all ups.
enum RowOrder { PLAIN, INTERLEAVED, STACKED };

// A warp takes one run of one tile of a packed part, which begins at row `first` of its matrix.
// With MEASURE it raises `peaks`, which must start as zeros. Otherwise it reads them, and writes `codes`.
template <class Format, RowOrder ORDER, bool MEASURE, int WARPS>
DEVICE void quantise_weights(const char* weights, char* codes, float* peaks, int rows, int columns, int first, int width) {
  let_next_kernel_start();
  const int runs = (columns + 255) / 256, pieces = pieces_in<Format>(columns);
  const int index = blockIdx.x * WARPS + warp_index(), tile = index / runs, run = index % runs;
  if (16 * tile >= rows) return;
  Format held;
  const Rotated rotated([&](int chunk, Fragment& out) {
    const int piece = (4 * run + chunk) / Format::CHUNKS;
    if (chunk % Format::CHUNKS == 0) held.open(weights + (size_t(tile) * pieces + min(piece, pieces - 1)) * Format::BYTES);
    held.read(chunk % Format::CHUNKS, out);
    if (Format::CHUNKS < 4 && piece >= pieces) UNROLLED for (int i = 0; i < 16; ++i) out[i / 8][i / 4 % 2][i % 4] = 0;
  });
  await_earlier_kernels();
  UNROLLED for (int half = 0; half < 2; ++half) {
    const int own = 16 * tile + 8 * half + lane_index() / 4, row = first + own;
    const int stored = ORDER == PLAIN         ? plain_row(row)
                       : ORDER == INTERLEAVED ? gated_row(row / 16 * 8 + row % 8, row / 8 % 2)
                                              : gated_row(row % width, row >= width);
    if (own >= rows) continue;
    if constexpr (MEASURE) atomicMax(reinterpret_cast<u32*>(peaks) + stored, __float_as_uint(rotated.peak(half)));
    else rotated.write(half, peaks[stored], codes, stored, run, runs);
  }
}
