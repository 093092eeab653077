// The n-gram embedding. interface.py describes the hash, the gate and the rings.
#include <latent.cuh>
#include <stored_rows.cuh>

constexpr int STREAMS = 4, WARPS = 8, THREADS = 32 * WARPS;

// Each token and head has a warp. The table may be in host memory, where every request crosses the bus. So the warp
// fetches the aligned 16-byte units that cover its row all at once, and takes them apart in shared memory.
template <class Format, int SIZE, int LONGEST>
DEVICE void ngram_lookup(const char* table, Half* out, const u64* multipliers, const u64* offsets, const u64* sizes, const int* tokens,
                         const int* kept_tokens, const int* positions, const int* slots, const int* spans, int sequences, int ring,
                         int heads, int eos, float scale) {
  constexpr int ROW_BYTES = SIZE / Format::BLOCK * Format::BYTES, UNITS = (ROW_BYTES + 30) / 16;
  let_next_kernel_start();
  const Row row(blockIdx.x, positions, slots, spans, sequences);
  const int head = blockIdx.y * WARPS + warp_index();
  await_earlier_kernels();
  if (row.position < 0 || head >= heads) return;
  u64 hash = tokens[row.index] * multipliers[0];
  bool ended = false;
  UNROLLED for (int back = 1; back < LONGEST; ++back) {
    if (back > 1 + head / (heads / (LONGEST - 1))) break;
    const int held = back > row.position ? eos : back <= row.before ? tokens[row.index - back] : kept_tokens[row.in_ring(ring, back)];
    ended |= held == eos;
    hash ^= (ended ? eos : held) * multipliers[back];
  }
  const char* const start = table + (offsets[head] + hash % sizes[head]) * ROW_BYTES;
  const int skipped = size_t(start) % 16;
  char* const staged = shared_memory + warp_index() * UNITS * 16;
  UNROLLED for (int unit = 0; unit < UNITS; unit += 32)
    if (const int i = unit + lane_index(); 16 * i < skipped + ROW_BYTES) at<uint4>(staged, i) = at<uint4>(start - skipped, i);
  __syncwarp();
  for (int i = lane_index(); i < SIZE; i += 32) {
    const float weight = Format::weight(stored::Bytes(staged + skipped + i / Format::BLOCK * Format::BYTES), i % Format::BLOCK);
    out[(size_t(row.index) * heads + head) * SIZE + i] = Half(narrow(weight * scale, 0));
  }
}

// The grid is (tokens, STREAMS). It writes each stream's gate, and the scale that norms the gated value.
template <int HIDDEN>
DEVICE void ngram_scores(const float* streams, const float* projected, const float* key_norm, const float* query_norm, float* gates,
                         float* scales, float epsilon) {
  let_next_kernel_start();
  const size_t token = blockIdx.x, first = blockIdx.y * HIDDEN;
  streams += token * STREAMS * HIDDEN, projected += token * (STREAMS + 1) * HIDDEN;
  await_earlier_kernels();
  float sums[4] = {};
  UNROLLED for (int iter = 0; iter < HIDDEN; iter += THREADS)
    if (const int i = iter + threadIdx.x; i < HIDDEN) {
      const float key = projected[first + i], query = streams[first + i], value = projected[STREAMS * HIDDEN + i];
      sums[0] += key * key, sums[1] += query * query, sums[2] += value * value;
      sums[3] += key * key_norm[first + i] * query * query_norm[first + i];
    }
  UNROLLED for (int i = 0; i < 4; ++i) sums[i] = block_reduce<WARPS>(sums[i], 0.f, Sum(), &at<float>(shared_memory, i * WARPS));
  if (threadIdx.x) return;
  const float score = sums[3] * rsqrtf(sums[0] / HIDDEN + epsilon) * rsqrtf(sums[1] / HIDDEN + epsilon) * rsqrtf(float(HIDDEN));
  const float root = sqrtf(fmaxf(fabsf(score), 1e-6f)), gate = 1 / (1 + __expf(score > 0 ? -root : score < 0 ? root : 0));
  gates[token * STREAMS + blockIdx.y] = gate;
  scales[token * STREAMS + blockIdx.y] = gate * rsqrtf(gate * gate * sums[2] / HIDDEN + epsilon);
}

// The grid is (tokens, HIDDEN / THREADS). A thread takes one column of every stream.
template <int HIDDEN, int TAPS>
DEVICE void ngram_convolve(const float* projected, const float* gates, const float* scales, const float* norm, const float* weights,
                           float* out, const float* kept_values, const float* kept_scales, const int* positions, const int* slots,
                           const int* spans, int sequences, int ring, int dilation) {
  let_next_kernel_start();
  const Row row(blockIdx.x, positions, slots, spans, sequences);
  const int column = blockIdx.y * THREADS + threadIdx.x;
  await_earlier_kernels();
  if (row.position < 0 || column >= HIDDEN) return;
  const auto value_of = [&](size_t token) { return projected[(token * (STREAMS + 1) + STREAMS) * HIDDEN + column]; };
  float sums[STREAMS] = {};
  UNROLLED for (int tap = 0; tap < TAPS; ++tap) {
    const int back = (TAPS - 1 - tap) * dilation;
    if (back > row.position) continue;
    const bool in_span = back <= row.before;
    const float value = in_span ? value_of(row.index - back) : kept_values[row.in_ring(ring, back) * HIDDEN + column];
    const float* const scale = in_span ? scales + size_t(row.index - back) * STREAMS : kept_scales + row.in_ring(ring, back) * STREAMS;
    UNROLLED for (int s = 0; s < STREAMS; ++s) sums[s] = fmaf(weights[(tap * STREAMS + s) * HIDDEN + column], scale[s] * value, sums[s]);
  }
  UNROLLED for (int s = 0; s < STREAMS; ++s) {
    const size_t line = size_t(row.index) * STREAMS + s;
    out[line * HIDDEN + column] = fmaf(gates[line], value_of(row.index), gated(sums[s] * norm[s * HIDDEN + column], 1));
  }
}

// Each token has a block.
template <int HIDDEN>
DEVICE void ngram_keep(const int* tokens, const float* projected, const float* scales, int* kept_tokens, float* kept_values,
                       float* kept_scales, const int* positions, const int* slots, const int* spans, int sequences, int ring) {
  let_next_kernel_start();
  const Row row(blockIdx.x, positions, slots, spans, sequences);
  await_earlier_kernels();
  if (row.position < 0 || row.after >= ring) return;
  if (threadIdx.x == 0) kept_tokens[row.in_ring(ring)] = tokens[row.index];
  row.keep<THREADS>(projected + (size_t(row.index) * (STREAMS + 1) + STREAMS) * HIDDEN, kept_values, ring, 4 * HIDDEN);
  row.keep<THREADS>(scales + size_t(row.index) * STREAMS, kept_scales, ring, 4 * STREAMS);
}
