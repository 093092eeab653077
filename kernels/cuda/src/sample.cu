// `sampling.py` on the device: a block for each row, and nothing is sorted.
//
// A token's depth is how far its score lies below the best, in fixed point. Top-k and top-p each become a
// greatest depth, found by two rounds of histograms. Those count in integers, so a draw can be repeated exactly.
#include <common.cuh>

constexpr int WARPS = 32, THREADS = 32 * WARPS, BIN_BITS = 12, BINS = 1 << BIN_BITS;
constexpr u32 DEEPEST = BINS * BINS - 1;  // a score of -32, or less
constexpr float DEPTH_STEPS = BINS * BINS / 32, WHOLE_CHANCE = 1u << 31;

using u64 = unsigned long long;

struct Shared {
  u32 bins[BINS];
  u64 scratch[WARPS];
  u32 found, before;
};

struct Row {
  const float* logits;
  int size;
  Shared& shared;
  float best = 0, temperature = 1;

  template <class Visit>
  DEVICE void each(Visit visit) const {
    constexpr int TOGETHER = 16;
    for (int first = threadIdx.x; first < size; first += TOGETHER * THREADS) {
      float values[TOGETHER];
      UNROLLED for (int i = 0; i < TOGETHER; ++i) values[i] = logits[min(first + i * THREADS, size - 1)];
      UNROLLED for (int i = 0; i < TOGETHER; ++i)
        if (first + i * THREADS < size) visit(first + i * THREADS, values[i]);
    }
  }

  template <class Visit>
  DEVICE void each_within(u32 greatest_depth, Visit visit) const {
    const float coolness = 1 / temperature;
    each([&](int token, float logit) {
      const float score = logit == best ? 0 : (logit - best) * coolness;
      const u32 depth = u32(fminf(-score * DEPTH_STEPS, DEEPEST));
      if (depth <= greatest_depth) visit(token, score, depth);
    });
  }

  template <class T, class Combine>
  DEVICE T reduce(T v, Combine combine) const {
    __syncthreads();
    return block_reduce<WARPS>(v, T(0), combine, reinterpret_cast<T*>(shared.scratch));
  }

  // The first of the tokens with the highest value, given each thread's.
  DEVICE int winner(float value, int token) const {
    const u32 bits = __float_as_uint(value + 0.f), ordered = bits >> 31 ? ~bits : bits | 1u << 31;
    return ~u32(reduce(u64(ordered) << 32 | u32(~token), Max()));
  }

  // The least depth down to which the weights add up to `wanted`.
  template <class Weigh>
  DEVICE u32 depth_reaching(u32 wanted, u32 greatest_depth, Weigh weigh) const {
    u32 prefix = 0;
    for (int shift = BIN_BITS; shift >= 0; shift -= BIN_BITS) {
      __syncthreads();
      at<uint4>(shared.bins, threadIdx.x) = {};
      if (threadIdx.x == 0) shared.found = BINS;
      __syncthreads();
      each_within(min(greatest_depth, DEEPEST - 1), [&](int, float score, u32 depth) {
        if (depth >> shift >> BIN_BITS == prefix)
          if (const u32 weight = weigh(score)) atomicAdd(&shared.bins[depth >> shift & BINS - 1], weight);
      });
      __syncthreads();
      find_bin(wanted);
      if (shared.found == BINS) return greatest_depth;
      prefix = prefix << BIN_BITS | shared.found;
      wanted -= shared.before;
    }
    return prefix;
  }

  DEVICE void find_bin(u32 wanted) const {
    static_assert(BINS == 4 * THREADS);
    const u32* own = shared.bins + 4 * threadIdx.x;
    const u32 total = own[0] + own[1] + own[2] + own[3];
    u32 through = total;
    UNROLLED for (int distance = 1; distance < 32; distance *= 2) {
      const u32 lower = from_lane(through, (lane_index() - distance) & 31);
      if (lane_index() >= distance) through += lower;
    }
    if (lane_index() == 31) shared.scratch[warp_index()] = through;
    __syncthreads();
    u32 before = through - total + warp_reduce(lane_index() < warp_index() ? u32(shared.scratch[lane_index()]) : 0, Sum());
    for (int i = 0; i < 4; before += own[i++])
      if (before < wanted && wanted <= before + own[i]) shared.found = 4 * threadIdx.x + i, shared.before = before;
    __syncthreads();
  }
};

DEVICE u32 mix(u32 word) {
  word = (word ^ word >> 16) * 0x85EBCA6B;
  word = (word ^ word >> 13) * 0xC2B2AE35;
  return word ^ word >> 16;
}

DEVICE float gumbel(u32 stream, u32 token) {
  const float uniform = fminf((float(mix(mix(token + 0x9E3779B9) ^ stream)) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
  return -logf(-log1pf(-uniform));
}

// `copy` first counts each token, then takes its penalised logit.
DEVICE void penalise(Row& row, float* copy, const int* seen, int length, int prompt_length, const float* penalties) {
  constexpr u32 IN_PROMPT = 1u << 31;
  u32* counts = reinterpret_cast<u32*>(copy);
  for (int token = threadIdx.x; token < row.size; token += THREADS) counts[token] = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < length; i += THREADS)
    if (seen[i] < row.size) i < prompt_length ? atomicOr(counts + seen[i], IN_PROMPT) : atomicAdd(counts + seen[i], 1u);
  __syncthreads();
  const float presence = penalties[0], frequency = penalties[1], repetition = penalties[2];
  row.each([&](int token, float logit) {
    const u32 count = counts[token], generated = count & ~IN_PROMPT;
    if (count) logit = logit > 0 ? logit / repetition : logit * repetition;
    counts[token] = __float_as_uint(generated ? logit - frequency * generated - presence : logit);
  });
  __syncthreads();
  row.logits = copy;
}

DEVICE void sample(const float* logits, float* copies, int* out, const int* slots, const int* positions, const float* reals,
                   const int* integers, const int* history, int size, int history_width) {
  await_earlier_kernels();
  const int slot = slots[blockIdx.x], position = positions[blockIdx.x];
  const auto answer = [&](int token) {
    if (threadIdx.x == 0) out[blockIdx.x] = token;
  };
  if (position < 0) return answer(0);
  reals += 6 * slot, integers += 4 * slot;
  const float top_p = reals[1], lowest = logf(reals[2]);
  const int top_k = integers[0];
  Row row{logits + size_t(blockIdx.x) * size, size, at<Shared>(shared_memory)};
  if (reals[3] != 0 || reals[4] != 0 || reals[5] != 1)
    penalise(row, copies + size_t(blockIdx.x) * size, history + size_t(slot) * history_width, position + 1, integers[1], reals + 3);

  float highest = minus_infinity();
  int choice = 0;
  row.each([&](int token, float logit) {
    if (logit > highest) highest = logit, choice = token;
  });
  choice = row.winner(highest, choice);
  if (reals[0] == 0) return answer(choice);
  row.best = row.logits[choice], row.temperature = reals[0];

  u32 depth = DEEPEST;
  if (0 < top_k && top_k < size) depth = row.depth_reaching(top_k, depth, [](float) { return 1u; });
  if (top_p < 1) {
    float total = 0;
    row.each_within(depth, [&](int, float score, u32) { total += __expf(score); });
    const float unit = WHOLE_CHANCE / row.reduce(total, Sum());
    depth = row.depth_reaching(max(1u, u32(top_p * WHOLE_CHANCE)), depth, [&](float score) { return u32(__expf(score) * unit + 0.5f); });
  }
  const u32 stream = mix(mix(mix(integers[2]) ^ integers[3]) ^ position);
  highest = minus_infinity();
  row.each_within(depth, [&](int token, float score, u32) {
    if (score < lowest) return;
    if (const float noisy = score + gumbel(stream, token); noisy > highest) highest = noisy, choice = token;
  });
  answer(row.winner(highest, choice));
}
