// Gated DeltaNet in prefill, 32 tokens at a time on the tensor cores. The state S[value, key] stays in float32.
//
// Let d[i] be the decay from a chunk's start through token i, and D[i, j] = d[i] / d[j] for j <= i. Then the chunk has
//   the updates  U = T (V - d * K S'),  where T = inverse(I + beta * D * K K' below the diagonal) * beta,
//   the outputs  O = d * Q S' + M U,    where M = D * Q K',
//   and leaves   S = d[last] * S + (D[last] * U)' K.
// `convolve` makes Q, K and V, `solve` makes T and M for all chunks at once, and only `scan` goes through them in order.
#include <delta_rule.cu>

template <int KEYS, int VALUES, int SIZE, int TAPS, int LONGEST, int DEFERRED>
struct ChunkedDelta {
  using Shape = Delta<KEYS, VALUES, SIZE, TAPS, LONGEST, DEFERRED>;
  static constexpr int CHUNK = 32, CHANNELS = Shape::CHANNELS, WIDTH = Shape::WIDTH, TURNS = SIZE / 32;
  static constexpr int LINE = SIZE + 8, SHORT_LINE = CHUNK + 8;  // Padding spreads a matrix's rows over the banks.

  // What `solve` leaves for one chunk of one value head.
  struct Solved {
    Half t[CHUNK][SHORT_LINE], m[CHUNK][SHORT_LINE];
    float from_start[CHUNK], to_end[CHUNK];
  };

  // A sequence's rows in the batch. Its chunks are numbered from `first_chunk` on.
  struct Span {
    int first_row, count, first_chunk;
    DEVICE Span(const int* spans) : first_row(spans[2 * blockIdx.z]), count(spans[2 * blockIdx.z + 1]), first_chunk(first_row / CHUNK + blockIdx.z) {}
  };

  // Fetches COLUMNS channels of a chunk. Rows past its end become zeros.
  template <int COLUMNS, int THREADS>
  static DEVICE void fetch_rows(Half* to, const Half* from, int rows) {
    UNROLLED for (int turn = 0; turn < CHUNK * COLUMNS / 8; turn += THREADS) {
      const u32 i = turn + threadIdx.x % THREADS, row = i / (COLUMNS / 8), column = i % (COLUMNS / 8) * 8;
      copy_async(to + row * (COLUMNS + 8) + column, from + (int(row) < rows ? row : 0) * CHANNELS + column, int(row) < rows);
    }
  }

  // The B operands for 16 rows of a matrix that is stored by rows, at 16 of its columns.
  template <int STRIDE>
  static DEVICE uint4 rows_operand(const Half* matrix, int rows, int columns) {
    const int lane = lane_index();
    return load_matrices<false>(matrix + (16 * rows + lane % 8 + lane / 16 * 8) * STRIDE + 16 * columns + lane / 8 % 2 * 8);
  }
  static DEVICE void mma_pair(float (*c)[4], uint4 a, uint4 b) {
    mma(c[0], a.x, a.y, a.z, a.w, b.x, b.y), mma(c[1], a.x, a.y, a.z, a.w, b.z, b.w);
  }
  // Two adjacent results of `mma` as an A operand.
  static DEVICE uint4 as_operand(const float (*c)[4]) {
    return {narrow(c[0][0], c[0][1]), narrow(c[0][2], c[0][3]), narrow(c[1][0], c[1][1]), narrow(c[1][2], c[1][3])};
  }

  // Grid: (heads of all three kinds, chunks, sequences). Each of four warps takes 8 rows.
  static DEVICE void convolve(const float* projected, Half* convolved, const float* convolution, const float* inputs,
                              const int* positions, const int* slots, const int* spans) {
    constexpr int ROWS = CHUNK / 4;
    let_next_kernel_start();
    const Span span(spans);
    const int head = blockIdx.x, first = CHUNK * blockIdx.y + ROWS * warp_index(), channel = head * SIZE + lane_index();
    if (first >= span.count) return;
    const int start = positions[span.first_row];
    inputs += size_t(slots[span.first_row]) * Shape::INPUT_RING * CHANNELS + channel;
    projected += size_t(span.first_row) * WIDTH + channel;
    float taps[TAPS][TURNS], window[ROWS + TAPS - 1][TURNS];
    UNROLLED for (int tap = 0; tap < TAPS; ++tap) UNROLLED for (int i = 0; i < TURNS; ++i) taps[tap][i] = convolution[tap * CHANNELS + channel + 32 * i];
    await_earlier_kernels();
    UNROLLED for (int j = 0; j < ROWS + TAPS - 1; ++j) {
      const int row = min(first + j - (TAPS - 1), span.count - 1);
      const float* from = row >= 0 ? projected + size_t(row) * WIDTH : inputs + max(start + row, 0) % Shape::INPUT_RING * CHANNELS;
      UNROLLED for (int i = 0; i < TURNS; ++i) window[j][i] = start + row >= 0 ? from[32 * i] : 0;
    }
    UNROLLED for (int j = 0; j < ROWS; ++j) {
      float values[TURNS] = {}, squares = 0;
      UNROLLED for (int i = 0; i < TURNS; ++i) {
        UNROLLED for (int tap = 0; tap < TAPS; ++tap) values[i] = fmaf(window[j + tap][i], taps[tap][i], values[i]);
        values[i] = gated(values[i], 1);
        squares = fmaf(values[i], values[i], squares);
      }
      const float scale = head < 2 * KEYS ? rsqrtf(warp_reduce(squares, Sum()) + 1e-6f) : 1;
      if (first + j < span.count)
        UNROLLED for (int i = 0; i < TURNS; ++i) convolved[size_t(span.first_row + first + j) * CHANNELS + channel + 32 * i] = Half(narrow(values[i] * scale, 0));
    }
  }

  // Grid: (key heads, chunks, sequences). Four warps share the two Gram matrices, and then take the value heads in turn.
  static DEVICE void solve(const float* projected, const Half* convolved, Solved* solved, const float* rates, const float* biases, const int* spans) {
    constexpr int GRAM_LINE = CHUNK + 4;
    const Span span(spans);
    const int lane = lane_index(), warp = warp_index(), first = span.first_row + CHUNK * blockIdx.y, rows = span.count - CHUNK * blockIdx.y;
    if (rows <= 0) return;
    Half *queries = &at<Half>(shared_memory), *keys = queries + CHUNK * LINE;
    float* grams = &at<float>(keys + CHUNK * LINE);  // K K', Q K', and each warp's strictly lower triangle
    float* lower = grams + (2 + warp) * CHUNK * GRAM_LINE;
    await_earlier_kernels();
    fetch_rows<SIZE, 128>(queries, convolved + size_t(first) * CHANNELS + blockIdx.x * SIZE, rows);
    fetch_rows<SIZE, 128>(keys, convolved + size_t(first) * CHANNELS + (KEYS + blockIdx.x) * SIZE, rows);
    close_copy_group();
    await_copy_groups<0>();
    __syncthreads();
    float gram[4][4] = {};
    UNROLLED for (int d = 0; d < SIZE / 16; ++d) {
      const uint4 a = load_matrices<false>((warp < 2 ? keys : queries) + (warp % 2 * 16 + lane % 16) * LINE + 16 * d + lane / 16 * 8);
      UNROLLED for (int n = 0; n < 2; ++n) mma_pair(gram + 2 * n, a, rows_operand<LINE>(keys, n, d));
    }
    UNROLLED for (int n = 0; n < 4; ++n) UNROLLED for (int half = 0; half < 2; ++half)
      at<float2>(grams + (16 * warp + 8 * half + lane / 4) * GRAM_LINE + 8 * n + lane % 4 * 2) = {gram[n][2 * half], gram[n][2 * half + 1]};
    __syncthreads();

    for (int head = blockIdx.x + KEYS * warp; head < VALUES; head += 4 * KEYS) {  // A lane takes a token, and its column.
      Solved& out = solved[size_t(span.first_chunk + blockIdx.y) * VALUES + head];
      const float2 gates = lane < rows ? Shape::decay_and_beta(projected + size_t(first + lane) * WIDTH, head, rates[head], biases[head]) : float2{1, 0};
      float decay = 1, from_start = 1, column[CHUNK];  // `decay` is D[i, lane].
      __syncwarp();
      UNROLLED for (int i = 0; i < CHUNK; ++i) {
        const float step = from_lane(gates.x, i), beta = from_lane(gates.y, i);
        (i > lane ? decay : from_start) *= step;
        lower[i * GRAM_LINE + lane] = beta * decay * grams[i * GRAM_LINE + lane];
        out.m[i][lane] = Half(narrow(i >= lane ? decay * grams[(CHUNK + i) * GRAM_LINE + lane] : 0, 0));
      }
      out.from_start[lane] = from_start, out.to_end[lane] = decay;
      __syncwarp();
      UNROLLED for (int i = 0; i < CHUNK; ++i) {  // Forward substitution.
        float sums[2] = {i == lane ? gates.y : 0, 0};
        UNROLLED for (int j = 0; j < i; j += 4) {
          const float4 v = at<float4>(lower + i * GRAM_LINE + j);
          const float row[4] = {v.x, v.y, v.z, v.w};
          UNROLLED for (int k = 0; k < 4; ++k) if (j + k < i) sums[k % 2] = fmaf(-row[k], column[j + k], sums[k % 2]);
        }
        out.t[i][lane] = Half(narrow(column[i] = sums[0] + sums[1], 0));
      }
    }
  }

  // Grid: (SIZE / LINES, value heads, sequences). A warp keeps 16 lines of S in registers and never needs another's,
  // because it computes the transposes of U and O.
  template <int WARPS, int STAGES>
  static DEVICE void scan(const Half* convolved, const Solved* solved, float* out, const int* positions, const int* slots, const int* spans,
                          float* matrices, const int* committed, const float* past_keys, const float* past_updates, const float* past_decays) {
    constexpr int THREADS = 32 * WARPS, LINES = 16 * WARPS, RECORDS = Shape::RECORD_RING;
    struct Stage {
      Half queries[CHUNK * LINE], keys[CHUNK * LINE], values[CHUNK * (LINES + 8)];
      Solved solved;
    };
    const Span span(spans);
    if (span.count == 0) return;
    const int lane = lane_index(), t = lane % 4, head = blockIdx.y, key_head = head % KEYS;
    const int slot = slots[span.first_row], start = positions[span.first_row];
    const int first_line = head * SIZE + blockIdx.x * LINES, line = first_line + 16 * warp_index() + lane / 4;
    float* matrix = matrices + (size_t(slot) * Shape::OUTPUTS + line) * SIZE + 2 * t;
    const auto fetch = [&](int chunk) {
      if (const int rows = span.count - CHUNK * chunk; rows > 0) {
        Stage& stage = at<Stage>(shared_memory, chunk % STAGES);
        const Half* from = convolved + size_t(span.first_row + CHUNK * chunk) * CHANNELS;
        fetch_rows<SIZE, THREADS>(stage.queries, from + key_head * SIZE, rows);
        fetch_rows<SIZE, THREADS>(stage.keys, from + (KEYS + key_head) * SIZE, rows);
        fetch_rows<LINES, THREADS>(stage.values, from + 2 * KEYS * SIZE + first_line, rows);
        const uint4* own = reinterpret_cast<const uint4*>(solved + size_t(span.first_chunk + chunk) * VALUES + head);
        UNROLLED for (int turn = 0; turn < sizeof(Solved) / 16; turn += THREADS)
          if (const int i = turn + threadIdx.x; i < sizeof(Solved) / 16) copy_async(&at<uint4>(&stage.solved, i), own + i);
      }
      close_copy_group();
    };
    await_earlier_kernels();
    UNROLLED for (int chunk = 0; chunk < STAGES - 1; ++chunk) fetch(chunk);

    float state[SIZE / 8][4];
    UNROLLED for (int n = 0; n < SIZE / 8; ++n) UNROLLED for (int half = 0; half < 2; ++half) {
      const float2 v = start ? at<float2>(matrix + 8 * half * SIZE + 8 * n) : float2{};
      state[n][2 * half] = v.x, state[n][2 * half + 1] = v.y;
    }
    if constexpr (Shape::WAITING > 0)  // The records of accepted tokens are applied first.
      for (int position = committed[slot * KEYS + key_head]; position < start; ++position) {
        const size_t record = size_t(slot) * RECORDS + position % RECORDS;
        const float decay = past_decays[record * VALUES + head], *updates = past_updates + record * Shape::OUTPUTS + line;
        const float* key = past_keys + (record * KEYS + key_head) * SIZE + 2 * t;
        UNROLLED for (int n = 0; n < SIZE / 8; ++n) UNROLLED for (int c = 0; c < 4; ++c)
          state[n][c] = fmaf(updates[c / 2 * 8], key[8 * n + c % 2], decay * state[n][c]);
      }

    out += size_t(span.first_row + 2 * t) * Shape::OUTPUTS + line;
    for (int chunk = 0; CHUNK * chunk < span.count; ++chunk, out += CHUNK * Shape::OUTPUTS) {
      await_copy_groups<STAGES - 2>();
      __syncthreads();
      fetch(chunk + STAGES - 1);
      const Stage& stage = at<Stage>(shared_memory, chunk % STAGES);
      float known[4][4] = {}, outputs[4][4] = {}, updates[4][4] = {};
      UNROLLED for (int d = 0; d < SIZE / 16; ++d) {
        const uint4 a = as_operand(state + 2 * d);
        UNROLLED for (int n = 0; n < 2; ++n) {
          mma_pair(known + 2 * n, a, rows_operand<LINE>(stage.keys, n, d));
          mma_pair(outputs + 2 * n, a, rows_operand<LINE>(stage.queries, n, d));
        }
      }
      UNROLLED for (int k = 0; k < 2; ++k) {
        const uint4 v = load_matrices<true>(stage.values + (16 * k + lane % 8 + lane / 16 * 8) * (LINES + 8) + 16 * warp_index() + lane / 8 % 2 * 8);
        const Half2 values[4] = {v.x, v.y, v.z, v.w};
        UNROLLED for (int n = 2 * k; n < 2 * k + 2; ++n) UNROLLED for (int c = 0; c < 4; ++c) {
          const float decay = stage.solved.from_start[8 * n + 2 * t + c % 2];
          known[n][c] = fmaf(-decay, known[n][c], widen(values[n % 2 * 2 + c / 2], c % 2));
          outputs[n][c] *= decay;
        }
        UNROLLED for (int n = k; n < 2; ++n) mma_pair(updates + 2 * n, as_operand(known + 2 * k), rows_operand<SHORT_LINE>(stage.solved.t[0], n, k));
      }
      const float whole_decay = stage.solved.from_start[CHUNK - 1];
      UNROLLED for (int n = 0; n < SIZE / 8; ++n) UNROLLED for (float& each : state[n]) each *= whole_decay;
      UNROLLED for (int k = 0; k < 2; ++k) {
        UNROLLED for (int n = k; n < 2; ++n) mma_pair(outputs + 2 * n, as_operand(updates + 2 * k), rows_operand<SHORT_LINE>(stage.solved.m[0], n, k));
        UNROLLED for (int n = 2 * k; n < 2 * k + 2; ++n) UNROLLED for (int c = 0; c < 4; ++c) updates[n][c] *= stage.solved.to_end[8 * n + 2 * t + c % 2];
        const uint4 a = as_operand(updates + 2 * k);
        UNROLLED for (int d = 0; d < SIZE / 16; ++d)
          mma_pair(state + 2 * d, a, load_matrices<true>(stage.keys + (16 * k + lane % 16) * LINE + 16 * d + lane / 16 * 8));
      }
      const int left = span.count - CHUNK * chunk - 2 * t;
      UNROLLED for (int n = 0; n < 4; ++n) UNROLLED for (int c = 0; c < 4; ++c)
        if (8 * n + c % 2 < left) out[(8 * n + c % 2) * Shape::OUTPUTS + c / 2 * 8] = outputs[n][c] * rsqrtf(float(SIZE));
    }
    UNROLLED for (int n = 0; n < SIZE / 8; ++n) UNROLLED for (int half = 0; half < 2; ++half)
      at<float2>(matrix + 8 * half * SIZE + 8 * n) = {state[n][2 * half], state[n][2 * half + 1]};
  }
};

template <class Shape, class... Arguments>
DEVICE void delta_convolve(Arguments... arguments) { Shape::convolve(arguments...); }
template <class Shape, class... Arguments>
DEVICE void delta_solve(Arguments... arguments) { Shape::solve(arguments...); }
template <class Shape, int WARPS, int STAGES, class... Arguments>
DEVICE void delta_scan(Arguments... arguments) { Shape::template scan<WARPS, STAGES>(arguments...); }
