// The indexer of sparse attention. See `Indexer` and `IndexerState` in interface.py. `index_top_k` of latent_index.cu
// selects by the scores.
#include <latent.cuh>

constexpr int BLOCK_TOKENS = 4, PAGE_BLOCKS = PAGE_TOKENS / BLOCK_TOKENS, ROTARY_ITEMS = 4, WARPS = 4;

// A token has a warp for each query, and one for the key. A block's key is made by its first token in the span. The
// span's first token is the only one to read the ring, and it also writes the ring for the whole span.
template <int SIZE>
DEVICE void store_block_keys(const float* projected, Half* queries, Half* keys, float* raw_keys, const float* query_norm,
                             const float* key_norm, const float* inv_freq, const int* positions, const int* slots, const int* spans,
                             const int* page_table, const int* rope_positions, const int* rope_offsets, int sequences,
                             int table_width, int heads, int rope_pairs, int ring, int decoding, float rope_scale, float epsilon) {
  constexpr int ITERS = SIZE / 32;
  let_next_kernel_start();
  const Row row(blockIdx.x, positions, slots, spans, sequences);
  const int lane = lane_index(), head = blockIdx.y * WARPS + warp_index();
  await_earlier_kernels();
  if (row.position < 0 || head > heads) return;
  // These take a distance from this token. The first three lanes each hold one rotary position.
  const auto input = [&](int ahead) { return projected + (size_t(row.index + ahead) * (heads + 1) + head) * SIZE + lane; };
  const auto kept = [&](int ahead) { return raw_keys + row.in_ring(ring, -ahead) * (SIZE + ROTARY_ITEMS) + lane; };
  const auto rotary = [&](int ahead) -> float {
    if (rope_positions) return rope_positions[3 * (row.index + ahead) + lane % 3];
    return row.position + ahead + (rope_offsets ? rope_offsets[row.slot] : 0);
  };
  const auto write = [&](const float (&values)[ITERS], const float* norm, float turns, Half* out) {
    float* const normed = &at<float>(shared_memory, warp_index() * SIZE);
    float squares = 0;
    UNROLLED for (const float value : values) squares = fmaf(value, value, squares);
    const float scale = rsqrtf(warp_reduce(squares, Sum()) / SIZE + epsilon);
    UNROLLED for (int iter = 0; iter < ITERS; ++iter) normed[32 * iter + lane] = values[iter] * scale * norm[32 * iter + lane];
    __syncwarp();
    UNROLLED for (int iter = 0; iter < ITERS; ++iter) {
      const int i = 32 * iter + lane, pair = i % rope_pairs, position = from_lane(turns, pair % 3);
      float value = normed[i];
      if (i < 2 * rope_pairs) {
        const float2 angle = angle_of(pair, 2 * rope_pairs, position, inv_freq, rope_pairs);
        value = rope_scale * fmaf(value, angle.x, (i < rope_pairs ? -normed[i + rope_pairs] : normed[pair]) * angle.y);
      }
      out[i] = Half(narrow(value, 0));
    }
  };

  float values[ITERS] = {};
  if (head < heads) {
    UNROLLED for (int iter = 0; iter < ITERS; ++iter) values[iter] = input(0)[32 * iter];
    return write(values, query_norm, rotary(0), queries + (size_t(row.index) * heads + head) * SIZE);
  }
  if (const int earlier = row.position % BLOCK_TOKENS; (!earlier || !row.before) && earlier + row.after >= BLOCK_TOKENS - 1) {
    UNROLLED for (int member = 0; member < BLOCK_TOKENS; ++member) {
      const float* const raw = member < earlier ? kept(member - earlier) : input(member - earlier);
      UNROLLED for (int iter = 0; iter < ITERS; ++iter) values[iter] = fmaf(raw[32 * iter], 1.f / BLOCK_TOKENS, values[iter]);
    }
    const size_t place = pooled_place(page_table + size_t(row.slot) * table_width, row.position / BLOCK_TOKENS, BLOCK_TOKENS);
    write(values, key_norm, earlier && lane < 3 ? kept(-earlier)[SIZE] : rotary(0), keys + place * SIZE);
  }
  if (row.before) return;
  // Any token of a decode span may be the last accepted. A prefill leaves only an unfinished block.
  _Pragma("unroll 4") for (int ahead = decoding ? 0 : max(0, row.after + 2 - BLOCK_TOKENS); ahead <= row.after; ++ahead) {
    UNROLLED for (int iter = 0; iter < ITERS; ++iter) values[iter] = input(ahead)[32 * iter];
    UNROLLED for (int iter = 0; iter < ITERS; ++iter) kept(ahead)[32 * iter] = values[iter];
    if (lane < 3) kept(ahead)[SIZE] = rotary(ahead);
  }
}

// Scores the batch's rows from `first_row` to `end_row`. Each span is cut into runs of eight tokens, so a draft or a
// prefill reads each key once for eight tokens. A CUDA graph's grid cannot depend on the spans, so the blocks count the
// runs and divide themselves among them. A warp holds its run's queries, and takes one page at a time, whose keys are
// one tile. A lane reads eight dimensions of both operands, which changes only the order of a sum.
template <int HEADS, int SIZE>
DEVICE void score_blocks(const Half* queries, const Half* keys, float* scores, const int* positions, const int* slots, const int* spans,
                         const int* page_table, int sequences, int table_width, int first_row, int end_row, int top_k) {
  static_assert(PAGE_BLOCKS == 16);
  let_next_kernel_start();
  const auto start_of = [&](int span) { return max(spans[2 * span], first_row); };
  const auto rows_of = [&](int span) { return max(0, min(spans[2 * span] + spans[2 * span + 1], end_row) - start_of(span)); };
  const int lane = lane_index();
  int runs = 0;
  for (int span = lane; span < sequences; span += 32) runs += (rows_of(span) + 7) / 8;
  runs = max(1, warp_reduce(runs, Sum()));
  int first = 0, tokens = 0;
  for (int span = 0, skipped = blockIdx.x % runs * 8; span < sequences && tokens <= 0; skipped -= (rows_of(span++) + 7) / 8 * 8)
    first = start_of(span) + skipped, tokens = min(8, rows_of(span) - skipped);
  const int blocks = tokens > 0 ? (positions[first] + tokens) / BLOCK_TOKENS : 0;
  const int pages = blocks > top_k ? (blocks + PAGE_BLOCKS - 1) / PAGE_BLOCKS : 0;
  const int stride = (gridDim.x - blockIdx.x % runs + runs - 1) / runs * WARPS;
  int page = blockIdx.x / runs * WARPS + warp_index();
  if (page >= pages) {
    if (blockIdx.x == 0) await_earlier_kernels();  // The next kernel waits only for this one.
    return;
  }
  const int* const table = page_table + size_t(slots[first]) * table_width;
  await_earlier_kernels();
  queries += size_t(first + min(lane / 4, tokens - 1)) * HEADS * SIZE;
  uint4 own[HEADS][SIZE / 32];
  UNROLLED for (int i = 0; i < HEADS * SIZE / 32; ++i) own[i / (SIZE / 32)][i % (SIZE / 32)] = at<uint4>(queries + 32 * i, lane % 4);

  for (; page < pages; page += stride) {
    const Half* const tile = keys + (size_t(table[page]) * PAGE_BLOCKS + lane / 4) * SIZE;
    float products[HEADS][4] = {};
    UNROLLED for (int d = 0; d < SIZE / 32; ++d) {
      const uint4 top = at<uint4>(tile + 32 * d, lane % 4), bottom = at<uint4>(tile + 8 * SIZE + 32 * d, lane % 4);
      UNROLLED for (int h = 0; h < HEADS; ++h) {
        mma(products[h], top.x, bottom.x, top.y, bottom.y, own[h][d].x, own[h][d].y);
        mma(products[h], top.z, bottom.z, top.w, bottom.w, own[h][d].z, own[h][d].w);
      }
    }
    UNROLLED for (int c = 0; c < 4; ++c) {
      float score = 0;
      UNROLLED for (int h = 0; h < HEADS; ++h) score += fmaxf(products[h][c], 0);
      if (const int token = lane % 4 * 2 + c % 2; token < tokens)
        scores[(size_t(first - first_row + token) * table_width + page) * PAGE_BLOCKS + c / 2 * 8 + lane / 4] = score;
    }
  }
}
