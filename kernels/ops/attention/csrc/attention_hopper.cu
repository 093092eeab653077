// Prefill attention over the paged KV cache on Hopper, in the manner of FlashAttention 3.
//
// A block takes 128 query rows (tokens times the heads of a group) of one KV head. One warpgroup brings keys and values
// into shared memory, and dequantises them if need be. Two more take 64 rows each, and use the tensor cores in turn, so
// that one's softmax overlaps the other's matmuls. A block computes OUT of a head's SIZE outputs.
#include <kv_cache.cuh>
#include <hopper.cuh>
#include <sinks.cuh>

constexpr float NO_SCORE_YET = -1e30f;

// A head is stored as slabs of 64 dimensions. The first HELD slabs of the queries stay in registers.
template <int SIZE, int OUT, int KEYS, int CACHE_BITS, int HELD, int STAGES>
struct HopperAttention {
  using Side = CacheSide<SIZE, CACHE_BITS>;
  static constexpr int ROWS = 128, SLABS = SIZE / 64, QUERY_SLAB = 64 * 128, KEY_SLAB = KEYS * 128;
  static constexpr int QUERY_BYTES = (SLABS - HELD) * QUERY_SLAB, KEY_BYTES = SLABS * KEY_SLAB, VALUE_BYTES = OUT / 64 * KEY_SLAB;
  static constexpr int KEYS_AT = 2 * QUERY_BYTES, VALUES_AT = KEYS_AT + STAGES * KEY_BYTES, BARRIERS_AT = VALUES_AT + STAGES * VALUE_BYTES;
  static constexpr int PRODUCER_REGISTERS = CACHE_BITS < 16 ? 72 : 24, CONSUMER_REGISTERS = 252 - PRODUCER_REGISTERS / 2;
  static constexpr float HEADROOM = 8;  // A row is rescaled only when a score passes its reference by this many powers of two.

  u32 base;
  int first_step, end_step, length;

  DEVICE u32 tile(bool values, u32 stage) const { return base + (values ? VALUES_AT + stage * VALUE_BYTES : KEYS_AT + stage * KEY_BYTES); }
  DEVICE u32 full(bool values, u32 stage) const { return base + BARRIERS_AT + 8 * (values * STAGES + stage); }
  DEVICE u32 empty(bool values, u32 stage) const { return full(values, stage) + 16 * STAGES; }

  // Entries past the sequence's end become zeros, since a stale NaN there would survive its weight of zero.
  template <bool VALUES>
  DEVICE void fetch(const char* head, size_t page_bytes, const int* pages, int step, int first_unit, RingPosition<STAGES>& ring) const {
    // At each turn, the warpgroup takes one slab of 16 keys.
    constexpr int ACROSS = (VALUES ? OUT : SIZE) / 64, PER_PAGE = KEYS < PAGE_TOKENS ? KEYS : PAGE_TOKENS, COUNT = PER_PAGE / 16 * ACROSS;
    const u32 unit = threadIdx.x % 8, key = threadIdx.x / 8;
    const int left = length - step * KEYS - key, index = (u32(step) * KEYS % PAGE_TOKENS + key) * (SIZE / 8) + first_unit + unit;
    char* to = shared_pointer(tile(VALUES, ring.stage) + swizzled(key, unit));
    UNROLLED for (int first = 0; first < KEYS; first += PER_PAGE) {
      const char* side = head + pages[u32(min(step * KEYS + first, length - 1)) / PAGE_TOKENS] * page_bytes;
      const auto each = [&](auto visit) {
        UNROLLED for (int i = 0; i < COUNT; ++i) {
          const int down = i / ACROSS * 16, slab = i % ACROSS;
          visit(i, to + slab * KEY_SLAB + (first + down) * 128, down * (SIZE / 8) + 8 * slab, first + down < left);
        }
      };
      if constexpr (CACHE_BITS == 16) {
        if (first == 0) await_lap(empty(VALUES, ring.stage), ring.parity ^ 1);
        each([&](int, char* place, int offset, bool real) { copy_async(place, side + 16 * index + 16 * offset, real); });
      } else {
        typename Side::Eight coded[COUNT];
        each([&](int i, char*, int offset, bool) { coded[i] = Side::load(side + CACHE_BITS * index, side + Side::SCALES_AT + index / 4 * 2, offset); });
        if (first == 0) await_lap(empty(VALUES, ring.stage), ring.parity ^ 1);
        each([&](int i, char* place, int, bool real) { at<uint4>(place) = Side::dequantise({coded[i].words, real ? coded[i].step : 0}); });
      }
    }
    if constexpr (CACHE_BITS == 16) arrive_after_copies(full(VALUES, ring.stage));
    else fence_for_wgmma(), arrive(full(VALUES, ring.stage));
    ring.advance();
  }

  DEVICE void produce(const char* head, int key_heads, const int* pages, int first_output) const {
    const size_t page_bytes = size_t(2) * key_heads * Side::BYTES;
    RingPosition<STAGES> keys, values;
    for (int step = first_step; step <= end_step; ++step) {  // The consumers need a step's keys with the last step's values.
      if (step < end_step) fetch<false>(head, page_bytes, pages, step, 0, keys);
      if (step > first_step) fetch<true>(head + key_heads * Side::BYTES, page_bytes, pages, step - 1, first_output / 8, values);
    }
    await_copy_groups<0>();
  }

  // The state of one warpgroup. Arrays of two are for rows g and g + 8 of the warp.
  struct Consumer {
    const HopperAttention& block;
    int group;
    float scale;
    int latest[2], earliest[2];
    Half2 queries[HELD ? 16 * HELD : 1], weights[KEYS / 4];
    float scores[KEYS / 2], sums[OUT / 2], best[2], total[2], fade[2];
    RingPosition<STAGES> keys, values;

    DEVICE Consumer(const HopperAttention& block, int group, float scale) : block(block), group(group), scale(scale) {
      UNROLLED for (int i = 0; i < OUT / 2; ++i) sums[i] = 0;
      best[0] = best[1] = NO_SCORE_YET, total[0] = total[1] = 0;
    }

    // `row_of(i)` points at the query of the warpgroup's ith row.
    template <class Row>
    DEVICE void load_queries(Row row_of) {
      const int thread = threadIdx.x % WARPGROUP;
      char* own = shared_pointer(block.base + group * QUERY_BYTES);
      UNROLLED for (int row = 0; row < 64; row += 16) UNROLLED for (int slab = HELD; slab < SLABS; ++slab)
        copy_async(own + (slab - HELD) * QUERY_SLAB + swizzled(row + thread / 8, thread % 8), row_of(row + thread / 8) + 64 * slab + thread % 8 * 8);
      close_copy_group();
      UNROLLED for (int half = 0; half < 2; ++half) {
        const Half* query = row_of(thread / 32 * 16 + lane_index() / 4 + 8 * half);
        UNROLLED for (int i = 0; i < 8 * HELD; ++i) queries[2 * i + half] = at<Half2>(query, 4 * i + lane_index() % 4);
      }
      await_copy_groups<0>();
      fence_for_wgmma();
      sync_named(3 + group, WARPGROUP);
    }

    DEVICE void await_tiles(bool of_keys, bool of_values) {
      if (of_keys) await_lap(block.full(false, keys.stage), keys.parity);
      if (of_values) await_lap(block.full(true, values.stage), values.parity);
      if constexpr (CACHE_BITS == 16) fence_for_wgmma();
    }
    DEVICE void release_tile(bool of_values) {
      auto& ring = of_values ? values : keys;
      if (lane_index() == 0) arrive(block.empty(of_values, ring.stage));
      ring.advance();
    }

    DEVICE void start_scores() {
      const u64 q = descriptor(block.base + group * QUERY_BYTES), k = descriptor(block.tile(false, keys.stage));
      begin_wgmma();
      UNROLLED for (int i = 0; i < SIZE / 16; ++i) {
        const u64 b = k + (i / 4 * KEY_SLAB + i % 4 * 32) / 16;
        if (i < 4 * HELD) wgmma<false>(scores, queries + 4 * i, b, i);
        else wgmma(scores, q + ((i / 4 - HELD) * QUERY_SLAB + i % 4 * 32) / 16, b, i);
      }
      commit_wgmma();
    }
    DEVICE void start_sums() {
      const u64 v = descriptor(block.tile(true, values.stage), KEY_SLAB);
      begin_wgmma();
      UNROLLED for (int i = 0; i < KEYS / 16; ++i) wgmma<true>(sums, weights + 4 * i, v + i * 16 * 128 / 16, true);
      commit_wgmma();
    }

    DEVICE void softmax(int step) {
      const int first_key = step * KEYS;
      if (first_key + KEYS - 1 > latest[0] || first_key < earliest[1])
        UNROLLED for (int i = 0; i < KEYS / 2; ++i) {
          const int key = first_key + i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
          if (key > latest[i / 2 % 2] || key < earliest[i / 2 % 2]) scores[i] = minus_infinity();
        }
      UNROLLED for (int row = 0; row < 2; ++row) {
        float highest = minus_infinity();
        UNROLLED for (int i = 0; i < KEYS / 4; ++i) highest = fmaxf(highest, scores[i / 2 * 4 + 2 * row + i % 2]);
        highest = warp_reduce<4>(highest, Max()) * scale;
        if (highest <= best[row] + HEADROOM) highest = best[row];
        fade[row] = power_of_two(best[row] - highest), best[row] = highest;
        total[row] *= fade[row];
        UNROLLED for (int i = 0; i < KEYS / 4; ++i) {
          float& score = scores[i / 2 * 4 + 2 * row + i % 2];
          total[row] += score = power_of_two(fmaf(score, scale, -highest));
        }
      }
    }
    DEVICE void keep_weights() { UNROLLED for (int i = 0; i < KEYS / 4; ++i) weights[i] = narrow(scores[2 * i], scores[2 * i + 1]); }

    DEVICE void run() {
      await_tiles(true, false);
      start_scores();
      await_wgmma<0>();
      pin(scores);
      release_tile(false);
      softmax(block.first_step);
      keep_weights();
      if (group == 1 && block.first_step + 1 < block.end_step) arrive_named(1, 2 * WARPGROUP);
      for (int step = block.first_step + 1; step < block.end_step; ++step) {
        await_tiles(true, true);
        sync_named(1 + group, 2 * WARPGROUP);
        pin(sums), pin(weights);
        start_scores();
        start_sums();
        if (group == 0 || step + 1 < block.end_step) arrive_named(2 - group, 2 * WARPGROUP);
        await_wgmma<1>();
        pin(scores);
        release_tile(false);
        softmax(step);
        await_wgmma<0>();
        pin(sums), pin(weights);
        release_tile(true);
        if (__any_sync(~0u, fade[0] != 1 || fade[1] != 1)) UNROLLED for (int i = 0; i < OUT / 2; ++i) sums[i] *= fade[i / 2 % 2];
        keep_weights();
      }
      await_tiles(false, true);
      pin(sums), pin(weights);
      start_sums();
      await_wgmma<0>();
      pin(sums);
    }
  };
};

// Grid: (KV heads x SIZE / OUT x splits, query tiles, sequences). A split takes a contiguous part of the keys.
// With several splits, `out` is float [rows, heads, splits, SIZE + 4]: the sums, their reference score and their weight.
// `last_visible` is read only with SEES_AHEAD, and `sinks` only with SINKS, which needs a single split.
template <int SIZE, int OUT, int KEYS, int CACHE_BITS, int HELD, int STAGES, bool SEES_AHEAD = false, bool SINKS = false>
DEVICE void attend_hopper(const Half* queries, const char* cache, void* out, const int* positions, const int* slots, const int* spans,
                          const int* page_table, int table_width, int group, int splits, float scale, int window, int causal, int earliest,
                          const int* last_visible = nullptr, const float* sinks = nullptr) {
  using Block = HopperAttention<SIZE, OUT, KEYS, CACHE_BITS, HELD, STAGES>;
  const int key_heads = gridDim.x / (SIZE / OUT * splits), key_head = blockIdx.x % key_heads;
  const int first_output = blockIdx.x / key_heads % (SIZE / OUT) * OUT, split = blockIdx.x / key_heads / (SIZE / OUT);
  const int first_row = spans[2 * blockIdx.z], span_rows = spans[2 * blockIdx.z + 1] * group;
  const int first = (gridDim.y - 1 - blockIdx.y) * Block::ROWS, rows = min(Block::ROWS, span_rows - first);  // The longest work starts first.
  if (rows <= 0) return;
  const int start = positions[first_row];
  const int length = SEES_AHEAD ? last_visible[first_row + (first + rows - 1) / group] + 1 : start + ((causal ? first + rows : span_rows) - 1) / group + 1;
  const int lowest = max(earliest, start + first / group + 1 - window) / KEYS, steps = (length - 1) / KEYS + 1 - lowest;
  const Block block = {aligned_shared_memory(), lowest + steps * split / splits, lowest + steps * (split + 1) / splits, length};
  if (threadIdx.x < 2 * STAGES) make_barrier(block.full(false, threadIdx.x), WARPGROUP), make_barrier(block.empty(false, threadIdx.x), 8);
  __syncthreads();
  await_earlier_kernels();

  if (const int warpgroup = warpgroup_index(); warpgroup == 0) {
    shrink_registers<Block::PRODUCER_REGISTERS>();
    block.produce(cache + key_head * Block::Side::BYTES, key_heads, page_table + size_t(slots[first_row]) * table_width, first_output);
  } else {
    grow_registers<Block::CONSUMER_REGISTERS>();
    typename Block::Consumer own(block, warpgroup - 1, scale * 1.44269504f);
    const auto in_span = [&](int row) { return first + min(64 * own.group + row, rows - 1); };
    const auto head_of = [&](int row) { return (size_t(first_row + in_span(row) / group) * key_heads + key_head) * group + in_span(row) % group; };
    const int own_row = warp_index() % 4 * 16 + lane_index() / 4;
    UNROLLED for (int half = 0; half < 2; ++half) {
      const int position = start + in_span(own_row + 8 * half) / group;
      own.latest[half] = causal ? position : length - 1, own.earliest[half] = max(earliest, position + 1 - window);
      if constexpr (SEES_AHEAD) own.latest[half] = last_visible[first_row + in_span(own_row + 8 * half) / group];
    }
    if (block.first_step < block.end_step) own.load_queries([&](int row) { return queries + head_of(row) * SIZE; }), own.run();
    UNROLLED for (int half = 0; half < 2; ++half) {
      float total = warp_reduce<4>(own.total[half], Sum());
      if constexpr (SINKS) total += sink_weight(sinks[key_head * group + in_span(own_row + 8 * half) % group], own.best[half]);
      const float norm = 1 / total;
      if (64 * own.group + own_row + 8 * half >= rows) continue;
      const size_t head = head_of(own_row + 8 * half);
      const float* sums = own.sums + 2 * half;
      if (splits == 1) {
        Half* line = static_cast<Half*>(out) + head * SIZE + first_output;
        UNROLLED for (int i = 0; i < OUT / 8; ++i) at<Half2>(line, 4 * i + lane_index() % 4) = narrow(sums[4 * i] * norm, sums[4 * i + 1] * norm);
      } else {
        float* line = static_cast<float*>(out) + (head * splits + split) * (SIZE + 4);
        UNROLLED for (int i = 0; i < OUT / 8; ++i) at<float2>(line + first_output, 4 * i + lane_index() % 4) = {sums[4 * i], sums[4 * i + 1]};
        if (lane_index() % 4 == 0 && first_output == 0) at<float2>(line + SIZE) = {own.best[half], total};
      }
    }
  }
}

// A warp joins the splits of one row and head.
template <int SIZE, bool SINKS = false>
DEVICE void join_prefill_splits(const float* parts, Half* out, const int* positions, int splits, const float* sinks = nullptr) {
  let_next_kernel_start();
  await_earlier_kernels();
  if (positions[blockIdx.x] < 0) return;
  const size_t head = size_t(blockIdx.x) * gridDim.y + blockIdx.y;
  const int lane = lane_index();
  parts += head * splits * (SIZE + 4);
  const float2 own = lane < splits ? at<float2>(parts + lane * (SIZE + 4) + SIZE) : float2{NO_SCORE_YET, 0};
  const float best = warp_reduce(own.x, Max()), fade = power_of_two(own.x - best);
  float total = warp_reduce(fade * own.y, Sum());
  if constexpr (SINKS) total += sink_weight(sinks[blockIdx.y], best);
  const float share = fade / total;
  float2 sums[SIZE / 64] = {};
  for (int split = 0; split < splits; ++split) {
    const float weight = from_lane(share, split);
    UNROLLED for (int i = 0; i < SIZE / 64; ++i) {
      const float2 v = at<float2>(parts + split * (SIZE + 4), 32 * i + lane);
      sums[i] = {fmaf(weight, v.x, sums[i].x), fmaf(weight, v.y, sums[i].y)};
    }
  }
  UNROLLED for (int i = 0; i < SIZE / 64; ++i) at<Half2>(out + head * SIZE, 32 * i + lane) = narrow(sums[i].x, sums[i].y);
}
