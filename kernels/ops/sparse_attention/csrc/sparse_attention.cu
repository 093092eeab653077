// Attention over the blocks that the indexer selected, with an online softmax.
//
// Every token has keys of its own, so tokens share nothing. A block is one warp, which takes up to 16 heads of one token
// that share a KV head. It reads keys and values from the cache straight into the operands of `mma`, 16 bytes a lane.
// The keys that a token sees are numbered in order. In decode, each run of SPLIT_KEYS has its own warp.
#include <kv_cache.cuh>

constexpr int BLOCK_TOKENS = 4, SPLIT_KEYS = 32, JOIN_WARPS = 8;
constexpr float MIN_SCORE = -1e30f;

DEVICE int keys_seen(int position, int top_k) {
  return min((position + 1) / BLOCK_TOKENS, top_k) * BLOCK_TOKENS + (position + 1) % BLOCK_TOKENS;
}

// The grid is (tokens, splits, KV heads x tiles of 16 heads). If SPLIT, `out` is float [tokens, heads, splits, SIZE + 4],
// and holds the sums, the max score and the weight.
template <int SIZE, int CACHE_BITS, bool SPLIT>
DEVICE void sparse_attention(const Half* queries, const char* cache, const int* selected, void* out, const int* positions,
                             const int* slots, const int* page_table, int table_width, int kv_heads, int group, int top_k, float scale) {
  using Side = CacheSide<SIZE, CACHE_BITS>;
  constexpr int LINE = SIZE + 32;  // Padding spreads the heads over the banks.
  let_next_kernel_start();
  const size_t token = gridDim.x - 1 - blockIdx.x;  // In a prompt, the longest work starts first.
  const int lane = lane_index(), g = lane / 4, t = lane % 4, position = positions[token], length = keys_seen(position, top_k);
  const int begin = SPLIT ? blockIdx.y * SPLIT_KEYS : 0, end = SPLIT ? min(begin + SPLIT_KEYS, length) : length;
  const int kv_head = blockIdx.z % kv_heads, first_head = blockIdx.z / kv_heads * 16, heads = min(16, group - first_head);
  const size_t first_line = (token * kv_heads + kv_head) * group + first_head;
  const int* const pages = page_table + size_t(slots[token]) * table_width;
  await_earlier_kernels();
  if (begin >= end) return;

  // Returns the cache's index of the token behind one of 16 keys. Past the end, the last key stands in.
  const auto locate = [&](int first) {
    const int key = min(first + lane % 16, length - 1), blocks = (position + 1) / BLOCK_TOKENS, rank = key / BLOCK_TOKENS;
    const int block = blocks <= top_k ? rank : rank < top_k ? selected[token * top_k + rank] : blocks;
    const u32 seen = block * BLOCK_TOKENS + key % BLOCK_TOKENS;
    return pages[seen / PAGE_TOKENS] * PAGE_TOKENS + seen % PAGE_TOKENS;
  };
  // Returns dimensions 8 * eighth onwards of a token's key (side 0) or value (side 1).
  const auto read = [&](u32 place, int side, int eighth) {
    const char* const page = cache + ((size_t(place / PAGE_TOKENS) * 2 + side) * kv_heads + kv_head) * Side::BYTES;
    const char* const codes = page + place % PAGE_TOKENS * Side::CODE_BYTES;
    if constexpr (CACHE_BITS == 16) return at<uint4>(codes, eighth);
    else return Side::read(codes, page + Side::SCALES_AT + place % PAGE_TOKENS * Side::SCALE_BYTES, eighth);
  };
  u32 next = locate(begin);
  Half* const staged = &at<Half>(shared_memory);
  UNROLLED for (int iter = 0; iter < 16 * SIZE / 8; iter += 32) {
    const int head = (iter + lane) / (SIZE / 8), eighth = (iter + lane) % (SIZE / 8);
    copy_async(staged + head * LINE + 8 * eighth, queries + (first_line + min(head, heads - 1)) * SIZE + 8 * eighth);
  }
  close_copy_group();
  await_copy_groups<0>();
  __syncwarp();

  // In sums[c][j], column n of `mma` stands for dimension 64 * c + 8 * n + j.
  float sums[SIZE / 64][8][4] = {}, max_score[2] = {MIN_SCORE, MIN_SCORE}, weight[2] = {};
  scale *= 1.44269504f;
  _Pragma("unroll 1") for (int first = begin; first < end; first += 16) {
    const u32 own = next, key_places[2] = {from_lane(own, g), from_lane(own, g + 8)};
    u32 value_places[4];
    UNROLLED for (int i = 0; i < 4; ++i) value_places[i] = from_lane(own, 2 * t + i % 2 + i / 2 * 8);
    next = locate(first + 16);
    float scores[2][4] = {};
    UNROLLED for (int d = 0; d < SIZE / 32; ++d) {
      const uint4 top = at<uint4>(staged + g * LINE, 4 * d + t), bottom = at<uint4>(staged + (g + 8) * LINE, 4 * d + t);
      UNROLLED for (int k = 0; k < 2; ++k) {
        const uint4 key = read(key_places[k], 0, 4 * d + t);
        mma(scores[k], top.x, bottom.x, top.y, bottom.y, key.x, key.y);
        mma(scores[k], top.z, bottom.z, top.w, bottom.w, key.z, key.w);
      }
    }
    Half2 probs[2][2];
    UNROLLED for (int half = 0; half < 2; ++half) {
      float scaled[4];
      UNROLLED for (int i = 0; i < 4; ++i)
        scaled[i] = first + i / 2 * 8 + 2 * t + i % 2 < end ? scores[i / 2][2 * half + i % 2] * scale : minus_infinity();
      const float highest = fmaxf(max_score[half], warp_reduce<4>(fmaxf(fmaxf(scaled[0], scaled[1]), fmaxf(scaled[2], scaled[3])), Max()));
      if (highest != max_score[half]) {
        const float rescale = power_of_two(max_score[half] - highest);
        max_score[half] = highest, weight[half] *= rescale;
        UNROLLED for (int i = 0; i < SIZE / 8; ++i) sums[i / 8][i % 8][2 * half] *= rescale, sums[i / 8][i % 8][2 * half + 1] *= rescale;
      }
      UNROLLED for (int i = 0; i < 4; ++i) weight[half] += scaled[i] = power_of_two(scaled[i] - highest);
      probs[0][half] = narrow(scaled[0], scaled[1]), probs[1][half] = narrow(scaled[2], scaled[3]);
    }
    UNROLLED for (int c = 0; c < SIZE / 64; ++c) {
      Half2 words[4][4];
      UNROLLED for (int i = 0; i < 4; ++i) {
        const uint4 value = read(value_places[i], 1, 8 * c + g);
        words[i][0] = value.x, words[i][1] = value.y, words[i][2] = value.z, words[i][3] = value.w;
      }
      UNROLLED for (int j = 0; j < 8; ++j) {  // An operand pairs one dimension of two keys.
        const u32 picks = j % 2 ? 0x7632 : 0x5410;
        const Half2 low = __byte_perm(words[0][j / 2], words[1][j / 2], picks), high = __byte_perm(words[2][j / 2], words[3][j / 2], picks);
        mma(sums[c][j], probs[0][0], probs[0][1], probs[1][0], probs[1][1], low, high);
      }
    }
  }

  UNROLLED for (int half = 0; half < 2; ++half) {
    const float total = warp_reduce<4>(weight[half], Sum()), factor = SPLIT ? 1 : 1 / total;
    if (g + 8 * half >= heads) continue;
    const size_t line = first_line + g + 8 * half;
    float* const part = static_cast<float*>(out) + (line * gridDim.y + blockIdx.y) * (SIZE + 4);
    if (SPLIT && t == 0) at<float2>(part + SIZE) = {max_score[half], total};
    UNROLLED for (int c = 0; c < SIZE / 64; ++c) UNROLLED for (int n = 0; n < 2; ++n) {
      const auto v = [&](int j) { return sums[c][j][2 * half + n] * factor; };
      const int eighth = 8 * c + 2 * t + n;
      if (SPLIT) at<float4>(part, 2 * eighth) = {v(0), v(1), v(2), v(3)}, at<float4>(part, 2 * eighth + 1) = {v(4), v(5), v(6), v(7)};
      else at<uint4>(static_cast<Half*>(out) + line * SIZE, eighth) = {narrow(v(0), v(1)), narrow(v(2), v(3)), narrow(v(4), v(5)), narrow(v(6), v(7))};
    }
  }
}

// Merges the splits, with a block for each token and head. Its warps take the splits in turn.
template <int SIZE, int SPLITS>
DEVICE void join_sparse(const float* parts, Half* out, const int* positions, int top_k) {
  let_next_kernel_start();
  const int lane = lane_index(), splits = (keys_seen(positions[blockIdx.x], top_k) + SPLIT_KEYS - 1) / SPLIT_KEYS;
  const size_t line = size_t(blockIdx.x) * gridDim.y + blockIdx.y;
  parts += line * SPLITS * (SIZE + 4);
  await_earlier_kernels();
  if (!splits) return;
  float2 own[(SPLITS + 31) / 32], sums[SIZE / 64] = {};
  float highest = MIN_SCORE, total = 0;
  UNROLLED for (int i = 0; i < SPLITS; i += 32) {
    own[i / 32] = i + lane < splits ? at<float2>(parts + (i + lane) * (SIZE + 4) + SIZE) : float2{MIN_SCORE, 0};
    highest = fmaxf(highest, own[i / 32].x);
  }
  highest = warp_reduce(highest, Max());
  UNROLLED for (float2& each : own) each.x = power_of_two(each.x - highest), total = fmaf(each.x, each.y, total);
  UNROLLED for (int i = 0; i < SPLITS; i += JOIN_WARPS) {
    const int split = i + warp_index();
    const float share = from_lane(own[i / 32].x, split % 32);  // It is zero past the last split, which then stands in.
    UNROLLED for (int c = 0; c < SIZE / 64; ++c) {
      const float2 term = at<float2>(parts + min(split, splits - 1) * (SIZE + 4), 32 * c + lane);
      sums[c] = {fmaf(share, term.x, sums[c].x), fmaf(share, term.y, sums[c].y)};
    }
  }
  const float norm = 1 / warp_reduce(total, Sum());
  UNROLLED for (int c = 0; c < SIZE / 64; ++c) at<float2>(shared_memory, warp_index() * SIZE / 2 + 32 * c + lane) = sums[c];
  __syncthreads();
  if (threadIdx.x >= SIZE) return;
  float sum = 0;
  UNROLLED for (int warp = 0; warp < JOIN_WARPS; ++warp) sum += at<float>(shared_memory, warp * SIZE + threadIdx.x);
  out[line * SIZE + threadIdx.x] = Half(narrow(sum * norm, 0));
}
