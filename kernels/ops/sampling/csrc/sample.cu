// The sampling that `reference.py` defines. Each row of logits has a block, and nothing is sorted.
//
// A token's depth is how far its score lies below the best, in fixed point. Top-k and top-p each become a greatest
// depth, found by two rounds of histograms. Those count in integers, so a draw can be repeated exactly.
//
// Only the first pass need read the whole row. A thread's tokens form bundles of TOGETHER, and that pass leaves each
// bundle's highest logit, its peak, in shared memory. The peaks alone bound a depth, and later passes skip the bundles
// that lie wholly below it.
#include <common.cuh>

constexpr int WARPS = 32, THREADS = 32 * WARPS, BIN_BITS = 12, BINS = 1 << BIN_BITS;
constexpr int TOGETHER = 16, BUNDLES = 16, SPAN = TOGETHER * THREADS;
constexpr u32 DEEPEST = BINS * BINS - 1;  // This stands for a score of -32 or less.
constexpr float DEPTH_STEPS = BINS * BINS / 32, PROB_ONE = 1u << 31;

// A row of SamplerState.int_params.
struct IntParams {
  int top_k, counted_from;
  u32 seed_low, seed_high;
  int repeat_window, count_window, temperature_last;
};

struct Shared {
  u32 bins[BINS];
  u64 scratch[WARPS];
  u32 found, before;
  float peaks[BUNDLES][THREADS];
};

// Returns a key that orders tokens by value. Among equal values, the first token gets the highest key.
DEVICE u64 key_of(float value, int token) {
  const u32 bits = __float_as_uint(value + 0.f);
  return u64(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | u32(~token);
}
DEVICE int token_of(u64 key) { return ~u32(key); }

struct Row {
  const float* logits;
  int size;
  Shared& shared;
  float best = 0, inv_temperature = 1;
  u32 live = (1 << BUNDLES) - 1;  // Each bit marks a bundle of this thread that still matters.

  // Visits the live tokens in order. A very long row wraps around to the first bundle again.
  template <class Visit, class Close>
  DEVICE void each(Visit visit, Close close_bundle) const {
    for (int lap = threadIdx.x; lap < size; lap += BUNDLES * SPAN)
      for (u32 left = live; left; left &= left - 1) {
        const int bundle = __ffs(left) - 1, first = lap + bundle * SPAN;
        if (first >= size) break;
        float values[TOGETHER];
        UNROLLED for (int i = 0; i < TOGETHER; ++i) values[i] = logits[min(first + i * THREADS, size - 1)];
        UNROLLED for (int i = 0; i < TOGETHER; ++i)
          if (first + i * THREADS < size) visit(first + i * THREADS, values[i]);
        close_bundle(bundle);
      }
  }

  DEVICE float& peak(int bundle) const { return shared.peaks[bundle][threadIdx.x]; }
  DEVICE float score_of(float logit) const { return logit == best ? 0 : (logit - best) * inv_temperature; }
  static DEVICE u32 depth_of(float score) { return u32(fminf(-score * DEPTH_STEPS, DEEPEST)); }

  template <class Visit>
  DEVICE void each_within(u32 greatest_depth, Visit visit) const {
    each([&](int token, float logit) {
      const float score = score_of(logit);
      if (const u32 depth = depth_of(score); depth <= greatest_depth) visit(token, score, depth);
    }, [](int) {});
  }

  template <class Visit>
  DEVICE void each_peak(Visit visit) const {
    for (u32 left = live; left; left &= left - 1) {
      const int bundle = __ffs(left) - 1;
      const float score = score_of(peak(bundle));
      visit(bundle, score, depth_of(score));
    }
  }

  DEVICE void drop_below(u32 greatest_depth) {
    each_peak([&](int bundle, float, u32 depth) { live &= ~(u32(depth > greatest_depth) << bundle); });
  }

  // Stores the peaks, and returns the key of this thread's likeliest token.
  DEVICE u64 find_peaks() const {
    UNROLLED for (int bundle = 0; bundle < BUNDLES; ++bundle) peak(bundle) = minus_infinity();
    float highest = minus_infinity(), top = highest;
    int choice = threadIdx.x;
    each([&](int token, float logit) {
      top = fmaxf(top, logit);
      if (logit > highest) highest = logit, choice = token;
    }, [&](int bundle) { peak(bundle) = fmaxf(peak(bundle), top), top = minus_infinity(); });
    return key_of(highest, choice);
  }

  template <class T, class Combine>
  DEVICE T reduce(T v, Combine combine) const {
    __syncthreads();
    return block_reduce<WARPS>(v, T(0), combine, reinterpret_cast<T*>(shared.scratch));
  }

  DEVICE int winner(u64 own_key) const { return token_of(reduce(own_key, Max())); }

  // Returns the least depth down to which the weights add up to `wanted`, and drops the bundles below it.
  template <class Weigh>
  DEVICE u32 depth_reaching(u32 wanted, u32 greatest_depth, Weigh weigh) {
    u32 prefix = 0;
    int shift = BIN_BITS;
    const auto count = [&](int, float score, u32 depth) {
      if (depth <= min(greatest_depth, DEEPEST - 1) && depth >> shift >> BIN_BITS == prefix)
        if (const u32 weight = weigh(score)) atomicAdd(&shared.bins[depth >> shift & BINS - 1], weight);
    };
    // The peaks are a subset of the tokens, so all tokens reach `wanted` at no greater depth.
    if (histogram_reaches(wanted, [&] { each_peak(count); })) drop_below(shared.found << BIN_BITS | BINS - 1);
    _Pragma("unroll 1") for (; shift >= 0; shift -= BIN_BITS) {
      if (!histogram_reaches(wanted, [&] { each_within(DEEPEST, count); })) return greatest_depth;
      prefix = prefix << BIN_BITS | shared.found;
      wanted -= shared.before;
      drop_below((prefix + 1 << shift) - 1);
    }
    return prefix;
  }

  template <class Fill>
  DEVICE bool histogram_reaches(u32 wanted, Fill fill) const {
    __syncthreads();
    at<uint4>(shared.bins, threadIdx.x) = {};
    if (threadIdx.x == 0) shared.found = BINS;
    __syncthreads();
    fill();
    __syncthreads();
    find_bin(wanted);
    return shared.found != BINS;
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

DEVICE float uniform(u32 stream, u32 token) {
  return fminf((float(mix(mix(token + 0x9E3779B9) ^ stream)) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
}
DEVICE float gumbel(float uniform) { return -logf(-log1pf(-uniform)); }
// Returns an upper bound of `gumbel` that is far cheaper.
DEVICE float above_gumbel(float uniform) { return 0.01f - __logf(uniform); }

// `copy` first holds each token's count, and then its penalised logit.
DEVICE void penalise(Row& row, float* copy, const int* seen, int length, const IntParams& ints, const float* penalties, int first = 0) {
  constexpr u32 REPEATED = 1u << 31;
  const auto start_of = [&](int window) { return window > 0 ? max(length - window, 0) : 0; };
  const int repeated_from = start_of(ints.repeat_window), counted_from = max(ints.counted_from, start_of(ints.count_window));
  u32* counts = reinterpret_cast<u32*>(copy);
  for (int token = threadIdx.x; token < row.size; token += THREADS) counts[token] = 0;
  __syncthreads();
  for (int i = min(repeated_from, counted_from) + threadIdx.x; i < length; i += THREADS)
    if (const u32 token = seen[i] - first; token < row.size) {
      if (i >= repeated_from) atomicOr(counts + token, REPEATED);
      if (i >= counted_from) atomicAdd(counts + token, 1u);
    }
  __syncthreads();
  const float presence = penalties[0], frequency = penalties[1], repetition = penalties[2];
  row.each([&](int token, float logit) {
    const u32 count = counts[token] & ~REPEATED;
    if (counts[token] & REPEATED) logit = logit > 0 ? logit / repetition : logit * repetition;
    counts[token] = __float_as_uint(count ? logit - frequency * count - presence : logit);
  }, [](int) {});
  __syncthreads();
  row.logits = copy;
}

DEVICE bool has_penalties(const float* float_params) { return float_params[3] != 0 || float_params[4] != 0 || float_params[5] != 1; }

// `copies` must already hold the logits. This kernel needs no shared memory.
DEVICE void apply_penalties(const float* logits, float* copies, const int* slots, const int* positions, const float* float_params,
                            const int* int_params, const int* history, int size, int history_width, int first) {
  await_earlier_kernels();
  const int slot = slots[blockIdx.x], position = positions[blockIdx.x];
  if (position < 0 || !has_penalties(float_params + 6 * slot)) return;
  Row row{logits + size_t(blockIdx.x) * size, size, at<Shared>(shared_memory)};
  penalise(row, copies + size_t(blockIdx.x) * size, history + size_t(slot) * history_width, position + 1, at<IntParams>(int_params, slot), float_params + 6 * slot + 3, first);
}

DEVICE void sample(const float* logits, float* copies, int* out, const int* slots, const int* positions, const float* float_params,
                   const int* int_params, const int* history, int size, int history_width) {
  await_earlier_kernels();
  const int slot = slots[blockIdx.x], position = positions[blockIdx.x];
  const auto answer = [&](int token) {
    if (threadIdx.x == 0) out[blockIdx.x] = token;
  };
  if (position < 0) return answer(0);
  float_params += 6 * slot;
  const IntParams ints = at<IntParams>(int_params, slot);
  const float temperature = float_params[0], top_p = float_params[1];
  const int top_k = ints.top_k;
  Row row{logits + size_t(blockIdx.x) * size, size, at<Shared>(shared_memory)};
  if (has_penalties(float_params))
    penalise(row, copies + size_t(blockIdx.x) * size, history + size_t(slot) * history_width, position + 1, ints, float_params + 3);

  int choice = row.winner(row.find_peaks());
  if (temperature == 0) return answer(choice);
  // Depths end at a score of -32, so they use the flatter of two distributions: the one that is cut, and the one drawn from.
  const float flattest = ints.temperature_last ? fmaxf(temperature, 1) : temperature;
  const float to_cut = ints.temperature_last ? flattest : 1, to_draw = ints.temperature_last ? flattest / temperature : 1;
  const float lowest = logf(float_params[2]) / to_cut;
  row.best = row.logits[choice], row.inv_temperature = 1 / flattest;

  u32 depth = DEEPEST;
  if (0 < top_k && top_k < size) depth = row.depth_reaching(top_k, depth, [](float) { return 1u; });
  if (top_p < 1) {
    float total = 0;
    row.each_within(depth, [&](int, float score, u32) { total += __expf(score * to_cut); });
    const float unit = PROB_ONE / row.reduce(total, Sum());
    depth = row.depth_reaching(max(1u, u32(top_p * PROB_ONE)), depth, [&](float score) { return u32(__expf(score * to_cut) * unit + 0.5f); });
  }
  const u32 stream = mix(mix(mix(ints.seed_low) ^ ints.seed_high) ^ position);
  const float to_beat = gumbel(uniform(stream, choice));  // The likeliest token is always in the draw.
  float highest = minus_infinity();
  row.drop_below(Row::depth_of(fminf(lowest, 0)));
  row.each_within(depth, [&](int token, float score, u32) {
    const float u = uniform(stream, token);
    if (score < lowest || score * to_draw + above_gumbel(u) < to_beat) return;
    if (const float noisy = score * to_draw + gumbel(u); noisy > highest) highest = noisy, choice = token;
  });
  answer(row.winner(key_of(highest, choice)));
}
