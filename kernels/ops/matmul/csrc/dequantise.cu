// Dequantises packed weights into plain rows.
#include <formats.cuh>

// Calls `take(row of the tile, column, eight halves)` for this lane's part of a piece.
template <class Format, class Take>
DEVICE void each_run(const char* weights, int tile, int piece, int columns, Take take) {
  Format held;
  held.open(weights + (size_t(tile) * pieces_in<Format>(columns) + piece) * Format::BYTES);
  Fragment values[Format::CHUNKS];
  UNROLLED for (int chunk = 0; chunk < Format::CHUNKS; ++chunk) held.read(chunk, values[chunk]);
  await_earlier_kernels();
  UNROLLED for (int group = 0; group < 2 * Format::CHUNKS; ++group) UNROLLED for (int row = 0; row < 2; ++row) {
    const int column = piece * Format::CHUNKS * 64 + group * 32 + lane_index() % 4 * 8;
    if (column < columns) take(lane_index() / 4 + 8 * row, column, values[group / 2][group % 2][row]);
  }
}

// Writes the whole matrix in float16. Each piece has a warp.
template <class Format, int WARPS>
DEVICE void dequantise(const char* weights, Half* out, int rows, int columns) {
  const int pieces = pieces_in<Format>(columns), index = blockIdx.x * WARPS + warp_index(), tile = index / pieces;
  if (16 * tile >= rows) return;
  each_run<Format>(weights, tile, index % pieces, columns, [&](int row, int column, const Half2* v) {
    if (16 * tile + row < rows) at<uint4>(out + size_t(16 * tile + row) * columns + column) = {v[0], v[1], v[2], v[3]};
  });
}

// Each token has a block.
template <class Format, int WARPS>
DEVICE void embed(const char* weights, const int* tokens, float* out, int first, int rows, int columns) {
  let_next_kernel_start();
  await_earlier_kernels();
  const int wanted = tokens[blockIdx.x] - first;
  out += size_t(blockIdx.x) * columns;
  if (wanted < 0 || wanted >= rows) {
    for (int i = threadIdx.x; i < columns; i += 32 * WARPS) out[i] = 0;
    return;
  }
  for (int piece = warp_index(); piece < pieces_in<Format>(columns); piece += WARPS)
    each_run<Format>(weights, wanted / 16, piece, columns, [&](int row, int column, const Half2* v) {
      if (row == wanted % 16) UNROLLED for (int i = 0; i < 2; ++i)
        at<float4>(out + column, i) = {widen(v[2 * i], 0), widen(v[2 * i], 1), widen(v[2 * i + 1], 0), widen(v[2 * i + 1], 1)};
    });
}

// Each of `count` tokens has `run` consecutive rows. A block takes one token, and reads each tile of those rows once.
template <class Format, int WARPS>
DEVICE void embed_runs(const char* weights, const int* tokens, float* out, int first, int count, int columns, int run) {
  let_next_kernel_start();
  await_earlier_kernels();
  const int wanted = tokens[blockIdx.x] - first;
  out += size_t(blockIdx.x) * run * columns;
  if (wanted < 0 || wanted >= count) {
    for (int i = threadIdx.x; i < run * columns; i += 32 * WARPS) out[i] = 0;
    return;
  }
  const int top = wanted * run, pieces = pieces_in<Format>(columns), tiles = (top + run + 15) / 16 - top / 16;
  for (int index = warp_index(); index < tiles * pieces; index += WARPS) {
    const int tile = top / 16 + index / pieces;
    each_run<Format>(weights, tile, index % pieces, columns, [&](int row, int column, const Half2* v) {
      if (const int own = 16 * tile + row - top; own >= 0 && own < run) UNROLLED for (int i = 0; i < 2; ++i)
        at<float4>(out + own * columns + column, i) = {widen(v[2 * i], 0), widen(v[2 * i], 1), widen(v[2 * i + 1], 0), widen(v[2 * i + 1], 1)};
    });
  }
}
