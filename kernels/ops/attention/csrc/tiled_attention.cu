// Decode attention in which a block fetches and dequantises each key and value once, for up to TILES tiles of 8 query
// rows. A query row is one head of one token, and a block's rows share a KV head.
//
// Keys and values are the 16-row operand of `mma`, so they are dequantised in registers. A step has KEYS keys, and three
// phases with barriers between them:
//   1. The warps divide the keys, and write their scores to shared memory.
//   2. They divide the query rows, and turn the scores into softmax weights in place.
//   3. They divide the head's dimensions, and add up the weighted values.
// Step i belongs to split i % SPLITS. Only KEYS and SPLITS decide the order of a row's sums, so its bits do not depend on
// the other rows, or on WARPS, TILES and STAGES.
#include <kv_cache.cuh>
#include <sinks.cuh>
#include <splits.cuh>

// The steps that hold the keys from `earliest` to `latest`. The ith split in use begins with step `first + i`.
template <int KEYS, int SPLITS>
struct Steps {
  int first, end;

  DEVICE Steps(int earliest, int latest) : first(earliest / KEYS), end((latest + KEYS) / KEYS) {}
  DEVICE int splits() const { return min(SPLITS, end - first); }
};

// The positions that the tokens of a span see. `last` is the span's last position.
struct Visible {
  int window, causal, first, last;

  DEVICE int earliest(int position) const { return max(first, position + 1 - window); }
  DEVICE int latest(int position) const { return causal ? position : last; }
};

// A block's share of a span. Its query rows are `first` and the `rows` - 1 that follow.
struct Share {
  const char* cache;  // This points at the block's KV head.
  const int* pages;
  Visible visible;
  int start, first_token, group, first, rows, split_block, split_blocks;
  float scale;  // This includes log2(e).

  // A row of padding repeats the last real one.
  DEVICE int position(int row) const { return start + (first + min(row, rows - 1)) / group; }
  // Returns the row's index among the heads of all tokens.
  DEVICE u32 head(int row) const {
    const u32 in_span = first + min(row, rows - 1);
    return ((first_token + in_span / group) * gridDim.y + blockIdx.y) * group + in_span % group;
  }
};

// A ring buffer in shared memory, whose stages hold a step's keys and its values in turn. It runs on from one of the
// block's splits to the next.
template <int SIZE, int BITS, int KEYS, int SPLITS, int THREADS, int STAGES>
struct CacheRing {
  using Side = CacheSide<SIZE, BITS>;
  // The padding of a line spreads the reads of a warp over the banks.
  static constexpr int KEY_LINE = Side::CODE_BYTES + 4 * BITS, VALUE_LINE = Side::CODE_BYTES + 16;
  static constexpr int SCALES_AT = KEYS * KEY_LINE, STAGE_BYTES = SCALES_AT + KEYS * Side::SCALE_BYTES;

  const Share& share;
  Steps<KEYS, SPLITS> steps;
  int split, step, page = 0, filled = 0, taken = 0;  // The first three belong to the next fetch.

  DEVICE CacheRing(const Share& share, Steps<KEYS, SPLITS> steps)
      : share(share), steps(steps), split(share.split_block), step(steps.first + split) { look_up_page(); }

  DEVICE void look_up_page() {
    if (step < steps.end) page = share.pages[u32(step) / (PAGE_TOKENS / KEYS)];
  }
  static DEVICE char* advance(int& offset) {
    char* stage = shared_memory + offset;
    offset = offset == (STAGES - 1) * STAGE_BYTES ? 0 : offset + STAGE_BYTES;
    return stage;
  }
  DEVICE char* take() { return advance(taken); }

  DEVICE void fetch(bool values) {
    char* const stage = advance(filled);
    if (step < steps.end) {
      constexpr u32 ACROSS = Side::CODE_BYTES / 16, DOWN = THREADS / ACROSS;
      const u32 thread = threadIdx.x, token = u32(step) * KEYS % PAGE_TOKENS, line = values ? VALUE_LINE : KEY_LINE;
      const char* side = share.cache + size_t(2 * page + values) * (gridDim.y * Side::BYTES) + 16 * thread;
      char* to = stage + thread / ACROSS * line + thread % ACROSS * 16;
      UNROLLED for (int key = 0; key < KEYS; key += DOWN)
        if (DOWN <= KEYS || thread < KEYS * ACROSS) copy_async(to + key * line, side + token * Side::CODE_BYTES + key * Side::CODE_BYTES);
      if constexpr (BITS < 16)
        if (thread < KEYS * Side::SCALE_BYTES / 16) copy_async(stage + SCALES_AT + 16 * thread, side + Side::SCALES_AT + token * Side::SCALE_BYTES);
      if (values) {
        if ((step += SPLITS) >= steps.end && (split += share.split_blocks) < SPLITS) step = steps.first + split;
        look_up_page();
      }
    }
    close_copy_group();
  }

  // Zeroes the values from `held` on, since a stale NaN there would survive its weight of zero.
  static DEVICE void clear_values(char* stage, int held) {
    constexpr int LINE = BITS < 16 ? Side::SCALE_BYTES : VALUE_LINE;
    _Pragma("unroll 1") for (int i = held * (LINE / 4) + threadIdx.x; i < KEYS * (LINE / 4); i += THREADS)
      at<u32>(stage + (BITS < 16 ? SCALES_AT : 0), i) = 0;
  }

  // With g = lane / 4 and t = lane % 4, returns dimensions 8t to 8t + 7 of key `first + g`, in a group of 32 dimensions.
  static DEVICE uint4 read_keys(const char* stage, int first, int group) {
    const int key = first + lane_index() / 4;
    const char* codes = stage + key * KEY_LINE + lane_index() % 4 * BITS;
    if constexpr (BITS == 16) {
      return at<uint4>(codes, 4 * group);
    } else {
      const Half2 scales = at<Half2>(stage + SCALES_AT + key * Side::SCALE_BYTES, group / 2);
      return Side::scaled(Side::load_codes(codes, 4 * group), splat(scales, group % 2));
    }
  }

  // Reads a group of 32 dimensions of 32 values. Word n of `pairs[i]` gets dimension `value_dimension(g, n)` of values
  // `first + 8i + 2t` and the next.
  static DEVICE void read_values(const char* stage, int first, int group, uint4 (&pairs)[4]) {
    u32 words[4][4] = {};
    UNROLLED for (int unit = 0; unit < BITS / 4; ++unit) {
      const uint4 v = load_matrices<true>(stage + (first + lane_index()) * VALUE_LINE + group * 4 * BITS + 16 * unit);
      words[0][unit] = v.x, words[1][unit] = v.y, words[2][unit] = v.z, words[3][unit] = v.w;
    }
    UNROLLED for (int i = 0; i < 4; ++i) {
      const u32* own = words[i];
      if constexpr (BITS == 16) {
        pairs[i] = {own[0], own[1], own[2], own[3]};
      } else {
        const char* scales = stage + SCALES_AT + (first + 8 * i + lane_index() % 4 * 2) * Side::SCALE_BYTES;
        uint2 codes = {own[0], 0};
        if (BITS == 8) codes = {__byte_perm(own[0], 0, 0x3120), __byte_perm(own[1], 0, 0x3120)};
        pairs[i] = Side::scaled(codes, __byte_perm(at<Half>(scales, group), at<Half>(scales + Side::SCALE_BYTES, group), 0x5410));
      }
    }
  }
};

// `ldmatrix` moves 16 bits at a time, so the dimensions that a lane gets depend on the cache's type.
template <int BITS>
DEVICE int value_dimension(int g, int n) { return BITS == 4 ? g / 2 * 8 + 2 * n + g % 2 : BITS == 8 ? n / 2 * 16 + 2 * g + n % 2 : 8 * n + g; }

// Shared memory holds the ring, then the queries in the order of `mma`, then a line of scores for each row.
template <int SIZE, int BITS, int KEYS, int SPLITS, int WARPS, int TILES, int STAGES>
struct TiledAttention {
  static constexpr int THREADS = 32 * WARPS, ROWS = 8 * TILES, GROUPS = SIZE / 32;
  using Ring = CacheRing<SIZE, BITS, KEYS, SPLITS, THREADS, STAGES>;
  static constexpr int QUERIES_AT = STAGES * Ring::STAGE_BYTES, SCORES_AT = QUERIES_AT + ROWS * SIZE * 2;
  // After its scores, a line has the factor for the row's earlier sums, the row's `Share::head` and padding.
  static constexpr int RESCALE = KEYS, HEAD = KEYS + 1, SCORE_LINE = KEYS + 4;
  // Warps that are left over in phases 1 and 3 form further teams, which take the query tiles in turn.
  static constexpr int KEY_WARPS = KEYS / 16, KEY_TEAMS = WARPS / KEY_WARPS, KEY_TILES = (TILES - 1) / KEY_TEAMS + 1;
  static constexpr int VALUE_WARPS = WARPS < GROUPS ? WARPS : GROUPS, VALUE_TEAMS = WARPS / VALUE_WARPS;
  static constexpr int VALUE_TILES = (TILES - 1) / VALUE_TEAMS + 1, OWN_GROUPS = GROUPS / VALUE_WARPS;
  // In phase 2, a thread takes eight scores of a row in each pass.
  static constexpr int ROW_LANES = KEYS / 8, PASS_ROWS = THREADS / ROW_LANES, PASSES = (ROWS - 1) / PASS_ROWS + 1;

  const Share& share;
  const int warp = from_lane(warp_index(), 0);  // The shuffle shows the compiler that no branch on this diverges.
  float sums[VALUE_TILES][OWN_GROUPS][2][4], max_score[PASSES], weight[PASSES];
  int positions[PASSES];

  DEVICE TiledAttention(const Share& share) : share(share) {
    UNROLLED for (int pass = 0; pass < PASSES; ++pass) positions[pass] = share.position(pass * PASS_ROWS + threadIdx.x / ROW_LANES);
  }

  static DEVICE float* scores_of(int row) { return &at<float>(shared_memory + SCORES_AT, row * SCORE_LINE); }
  DEVICE int first_group() const { return u32(warp) % VALUE_WARPS * OWN_GROUPS; }

  // Calls `visit(i, tile)` for the tiles of this warp's team.
  template <int TEAMS, class Visit>
  DEVICE void each_tile(Visit visit) const {
    const int team = TEAMS == 1 ? 0 : u32(warp) / (WARPS / TEAMS);
    UNROLLED for (int i = 0; i * TEAMS < TILES; ++i)
      if ((i + 1) * TEAMS <= TILES || i * TEAMS + team < TILES) visit(i, i * TEAMS + team);
  }
  // Calls `visit(pass, row)` for this thread's rows in phase 2. A whole warp has a row in a pass, or has none.
  template <class Visit>
  DEVICE void each_row(Visit visit) const {
    UNROLLED for (int pass = 0; pass < PASSES; ++pass)
      if ((pass + 1) * PASS_ROWS <= ROWS || pass * PASS_ROWS + warp * (32 / ROW_LANES) < ROWS)
        visit(pass, pass * PASS_ROWS + threadIdx.x / ROW_LANES);
  }

  DEVICE void fetch_queries(const Half* queries) const {
    for (int tile = warp; tile < TILES; tile += WARPS) {
      const int lane = lane_index(), row = 8 * tile + lane / 4;
      const size_t head = at<u32>(scores_of(row), HEAD) = share.head(row);
      UNROLLED for (int group = 0; group < GROUPS; ++group)
        copy_async(&at<uint4>(shared_memory + QUERIES_AT, (tile * GROUPS + group) * 32 + lane), queries + head * SIZE + 32 * group + lane % 4 * 8);
    }
    close_copy_group();
  }

  DEVICE void score(const char* keys) const {
    if (TILES < KEY_TEAMS && warp >= TILES * KEY_WARPS) return;
    const int first = u32(warp) % KEY_WARPS * 16, lane = lane_index();
    float scores[KEY_TILES][4] = {};
    UNROLLED for (int group = 0; group < GROUPS; ++group) {
      const uint4 top = Ring::read_keys(keys, first, group), bottom = Ring::read_keys(keys, first + 8, group);
      each_tile<KEY_TEAMS>([&](int i, int tile) {
        const uint4 q = at<uint4>(shared_memory + QUERIES_AT, (tile * GROUPS + group) * 32 + lane);
        mma(scores[i], top.x, bottom.x, top.y, bottom.y, q.x, q.y);
        mma(scores[i], top.z, bottom.z, top.w, bottom.w, q.z, q.w);
      });
    }
    each_tile<KEY_TEAMS>([&](int i, int tile) {
      UNROLLED for (int c = 0; c < 4; ++c) scores_of(8 * tile + lane % 4 * 2 + c % 2)[first + lane / 4 + c / 2 * 8] = scores[i][c];
    });
  }

  // A thread has four scores of each half of the step. Every load comes before any store, so that the passes overlap.
  DEVICE void softmax(int first_key, bool masked) {
    const int own = threadIdx.x % ROW_LANES;
    float scores[PASSES][8], rescale[PASSES];
    each_row([&](int pass, int row) {
      UNROLLED for (int half = 0; half < 2; ++half) {
        const float4 v = at<float4>(scores_of(row), half * ROW_LANES + own);
        float* four = scores[pass] + 4 * half;
        four[0] = v.x, four[1] = v.y, four[2] = v.z, four[3] = v.w;
      }
    });
    if (masked)
      each_row([&](int pass, int) {
        const int earliest = share.visible.earliest(positions[pass]), latest = share.visible.latest(positions[pass]);
        UNROLLED for (int i = 0; i < 8; ++i)
          if (const int key = first_key + i / 4 * (KEYS / 2) + 4 * own + i % 4; key < earliest || key > latest) scores[pass][i] = minus_infinity();
      });
    each_row([&](int pass, int) {
      float highest = scores[pass][0], total = 0;
      UNROLLED for (int i = 1; i < 8; ++i) highest = fmaxf(highest, scores[pass][i]);
      highest = fmaxf(max_score[pass], warp_reduce<ROW_LANES>(highest, [](float a, float b) { return fmaxf(a, b); }) * share.scale);
      rescale[pass] = power_of_two(max_score[pass] - highest), max_score[pass] = highest;
      UNROLLED for (float& each : scores[pass]) total += each = power_of_two(fmaf(each, share.scale, -highest));
      weight[pass] = fmaf(weight[pass], rescale[pass], total);
    });
    __syncwarp();
    each_row([&](int pass, int row) {
      UNROLLED for (int half = 0; half < 2; ++half) {
        const float* four = scores[pass] + 4 * half;
        at<uint2>(scores_of(row), half * ROW_LANES + own) = {narrow(four[0], four[1]), narrow(four[2], four[3])};
      }
      if (own == 0) scores_of(row)[RESCALE] = rescale[pass];
    });
  }

  DEVICE void add_values(const char* values) {
    const int lane = lane_index();
    each_tile<VALUE_TEAMS>([&](int i, int tile) {
      const float rescale[2] = {scores_of(8 * tile + lane % 4 * 2)[RESCALE], scores_of(8 * tile + lane % 4 * 2 + 1)[RESCALE]};
      UNROLLED for (int group = 0; group < OWN_GROUPS; ++group) UNROLLED for (int c = 0; c < 8; ++c) sums[i][group][c / 4][c % 4] *= rescale[c % 2];
    });
    UNROLLED for (int first = 0; first < KEYS; first += 32) {
      uint4 pairs[OWN_GROUPS][4];
      UNROLLED for (int group = 0; group < OWN_GROUPS; ++group) Ring::read_values(values, first, first_group() + group, pairs[group]);
      each_tile<VALUE_TEAMS>([&](int i, int tile) {
        const uint4 p = load_matrices<false>(&at<Half>(scores_of(8 * tile + lane % 8), first + lane / 8 * 8));
        UNROLLED for (int k = 0; k < 2; ++k) UNROLLED for (int group = 0; group < OWN_GROUPS; ++group) {
          const uint4 low = pairs[group][2 * k], high = pairs[group][2 * k + 1];
          mma(sums[i][group][0], low.x, low.y, high.x, high.y, k ? p.z : p.x, k ? p.w : p.y);
          mma(sums[i][group][1], low.z, low.w, high.z, high.w, k ? p.z : p.x, k ? p.w : p.y);
        }
      });
    }
  }

  DEVICE void clear() {
    UNROLLED for (auto& tile : sums) UNROLLED for (auto& group : tile) UNROLLED for (int c = 0; c < 8; ++c) group[c / 4][c % 4] = 0;
    UNROLLED for (int pass = 0; pass < PASSES; ++pass) max_score[pass] = MIN_SCORE, weight[pass] = 0;
  }

  // In each group of 32 sums, place 4g + n gets dimension `value_dimension(g, n)`.
  DEVICE void store(float* parts, int split) const {
    const auto line = [&](int row) { return parts + (size_t(at<u32>(scores_of(row), HEAD)) * SPLITS + split) * (SIZE + 4); };
    each_tile<VALUE_TEAMS>([&](int i, int tile) {
      UNROLLED for (int odd = 0; odd < 2; ++odd)
        if (const int row = 8 * tile + lane_index() % 4 * 2 + odd; row < share.rows)
          UNROLLED for (int group = 0; group < OWN_GROUPS; ++group) {
            const auto& [low, high] = sums[i][group];
            at<float4>(line(row), 8 * (first_group() + group) + lane_index() / 4) = {low[odd], low[2 + odd], high[odd], high[2 + odd]};
          }
    });
    each_row([&](int pass, int row) {
      const float total = warp_reduce<ROW_LANES>(weight[pass], Sum());
      if (row < share.rows && threadIdx.x % ROW_LANES == 0) at<float2>(line(row) + SIZE) = {max_score[pass], total};
    });
  }

  DEVICE void run(const Half* queries, float* parts) {
    const Visible& visible = share.visible;
    const int first_position = share.position(0), last_position = share.position(ROWS - 1), latest = visible.latest(last_position);
    const Steps<KEYS, SPLITS> steps(visible.earliest(first_position), latest);
    if (share.split_block >= steps.splits()) return;
    Ring ring(share, steps);
    UNROLLED for (int stage = 0; stage < STAGES - 1; ++stage) {
      if ((ring.step + 1) * KEYS > share.start) await_earlier_kernels();  // An earlier kernel writes the span's own entries.
      ring.fetch(stage % 2);
    }
    await_earlier_kernels();
    fetch_queries(queries);
    await_copy_groups<0>();

    for (int split = share.split_block; split < steps.splits(); split += share.split_blocks) {
      clear();
      _Pragma("unroll 1") for (int step = steps.first + split; step < steps.end; step += SPLITS) {
        const int first_key = step * KEYS, last_key = first_key + KEYS - 1;
        await_copy_groups<STAGES - 2>();
        __syncthreads();
        ring.fetch((STAGES - 1) % 2);
        score(ring.take());
        __syncthreads();
        ring.fetch(STAGES % 2);
        softmax(first_key, first_key < visible.earliest(last_position) || last_key > visible.latest(first_position));
        await_copy_groups<STAGES - 1>();
        __syncthreads();
        char* const values = ring.take();
        if (last_key > latest) Ring::clear_values(values, latest + 1 - first_key), __syncthreads();
        add_values(values);
      }
      store(parts, u32(steps.first + split) % SPLITS);
    }
  }
};

// The grid is (`split_blocks` x row blocks, KV heads, sequences), and a block takes every `split_blocks`th split. A span
// with more than TILES tiles has several row blocks, which are neighbours and so share their reads in L2. `parts` is
// [tokens, heads, SPLITS, SIZE + 4], and gets the sums, the max score and the weight of the splits in use.
template <int SIZE, int BITS, int KEYS, int SPLITS, int WARPS, int TILES, int STAGES>
DEVICE void tiled_attention(const Half* queries, const char* cache, float* parts, const int* positions, const int* slots, const int* spans,
                            const int* page_table, int table_width, int group, int split_blocks, float scale, int window, int causal, int earliest) {
  let_next_kernel_start();
  const int row_blocks = gridDim.x / split_blocks, first = blockIdx.x % row_blocks * 8 * TILES;
  int sequence = blockIdx.z, split_block = blockIdx.x / row_blocks;
  if (gridDim.z > 1) lend_padding_blocks(spans, sequence, split_block, split_blocks);
  const int first_token = spans[2 * sequence], tokens = spans[2 * sequence + 1], rows = min(8 * TILES, tokens * group - first);
  if (rows <= 0) return;
  const int start = positions[first_token];
  const Share share = {cache + blockIdx.y * CacheSide<SIZE, BITS>::BYTES, page_table + size_t(slots[first_token]) * table_width,
                       {window, causal, earliest, start + tokens - 1},
                       start, first_token, group, first, rows, split_block, split_blocks, scale * 1.44269504f};
  if constexpr (TILES > 2)  // A sequence without a draft does not pay for its neighbour's.
    if (rows <= 8) return TiledAttention<SIZE, BITS, KEYS, SPLITS, WARPS, 1, STAGES>(share).run(queries, parts);
  TiledAttention<SIZE, BITS, KEYS, SPLITS, WARPS, TILES, STAGES>(share).run(queries, parts);
}

// Merges the splits that a token sees. The grid is (the longest span, heads, sequences). A team of threads spans a head,
// and the teams take the splits in turn, TOGETHER at a time.
template <int SIZE, int BITS, int KEYS, int SPLITS, int THREADS, bool SINKS = false>
DEVICE void join_tiled_splits(const float* parts, Half* out, const int* positions, const int* spans, int window, int causal, int earliest,
                              const float* sinks = nullptr) {
  constexpr int ACROSS = SIZE / 4, TEAMS = THREADS / ACROSS, TOGETHER = SPLITS / TEAMS < 16 ? SPLITS / TEAMS : 16, LINE = SIZE + 4;
  let_next_kernel_start();
  const int later = spans[2 * blockIdx.z + 1] - 1 - int(blockIdx.x), token = spans[2 * blockIdx.z] + blockIdx.x;
  if (later < 0 || positions[token] < 0) return;
  const int position = positions[token], team = threadIdx.x / ACROSS, own = threadIdx.x % ACROSS;
  const Visible visible = {window, causal, earliest, position + later};
  const Steps<KEYS, SPLITS> steps(visible.earliest(position), visible.latest(position));
  const size_t head = size_t(token) * gridDim.y + blockIdx.y;
  parts += head * SPLITS * LINE;
  await_earlier_kernels();

  float4 sum = {};
  float highest = MIN_SCORE, total = 0;
  const auto merge = [&](const auto& terms, const auto& weights) {
    const float before = highest;
    UNROLLED for (const float2& each : weights) highest = fmaxf(highest, each.x);
    const float kept = power_of_two(before - highest);
    sum = {kept * sum.x, kept * sum.y, kept * sum.z, kept * sum.w}, total *= kept;
    UNROLLED for (int i = 0; i < sizeof weights / sizeof(float2); ++i) {
      const float share = power_of_two(weights[i].x - highest);
      sum = {fmaf(share, terms[i].x, sum.x), fmaf(share, terms[i].y, sum.y), fmaf(share, terms[i].z, sum.z), fmaf(share, terms[i].w, sum.w)};
      total = fmaf(share, weights[i].y, total);
    }
  };
  _Pragma("unroll 1") for (int first = team; first < steps.splits(); first += TEAMS * TOGETHER) {
    float4 terms[TOGETHER];
    float2 weights[TOGETHER];
    UNROLLED for (int i = 0; i < TOGETHER; ++i) {
      const float* line = parts + u32(steps.first + first + i * TEAMS) % SPLITS * LINE;
      terms[i] = {}, weights[i] = {MIN_SCORE, 0};
      if (first + i * TEAMS < steps.splits()) terms[i] = at<float4>(line, own), weights[i] = at<float2>(line + SIZE);
    }
    merge(terms, weights);
  }
  float* const lines = &at<float>(shared_memory);
  at<float4>(lines + team * LINE, own) = sum;
  if (own == 0) at<float2>(lines + team * LINE + SIZE) = {highest, total};
  __syncthreads();
  if (team) return;
  float4 terms[TEAMS - 1];
  float2 weights[TEAMS - 1];
  UNROLLED for (int i = 1; i < TEAMS; ++i) terms[i - 1] = at<float4>(lines + i * LINE, own), weights[i - 1] = at<float2>(lines + i * LINE + SIZE);
  merge(terms, weights);
  if constexpr (SINKS) total += sink_weight(sinks[blockIdx.y], highest);
  const float norm = 1 / total, values[4] = {sum.x, sum.y, sum.z, sum.w};
  UNROLLED for (int n = 0; n < 4; ++n) out[head * SIZE + own / 8 * 32 + value_dimension<BITS>(own % 8, n)] = Half(narrow(values[n] * norm, 0));
}
