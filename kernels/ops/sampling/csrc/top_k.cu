// Finds each row's few highest logits, in order. Each row has a block.
//
// The best token of every four threads is a candidate. The `count`th best candidate is a bound that hardly more than
// `count` tokens reach. Those tokens are listed, and ranked by counting.
#include <sample.cu>

constexpr int CANDIDATES = THREADS / 4, LIST_ROOM = sizeof(Shared::bins) / sizeof(u64);

// Calls `take(rank, key)` for the best `count` of the listed keys, which all differ.
template <class Take>
DEVICE void each_ranked(const u64* list, int listed, int count, Take take) {
  __syncthreads();
  for (int i = threadIdx.x; i < listed; i += THREADS) {
    const u64 key = list[i];
    int ahead = 0;
    _Pragma("unroll 8") for (int other = 0; other < listed; ++other) ahead += list[other] > key;
    if (ahead < count) take(ahead, key);
  }
  __syncthreads();
}

DEVICE void top_k(const float* logits, float* values, int* tokens, int size, int count) {
  let_next_kernel_start();
  await_earlier_kernels();
  Row row{logits + size_t(blockIdx.x) * size, size, at<Shared>(shared_memory)};
  u64 *const list = reinterpret_cast<u64*>(row.shared.bins), &bound = row.shared.scratch[0];
  u32& reached = row.shared.found;
  const u64 candidate = warp_reduce<4>(row.find_peaks(), Max());
  if (threadIdx.x % 4 == 0) list[threadIdx.x / 4] = candidate;

  int listed = CANDIDATES;
  for (bool complete = false; !complete;) {  // A list that overflows still gives a better bound.
    each_ranked(list, listed, count, [&](int rank, u64 key) {
      if (rank == count - 1) bound = key, reached = 0;
    });
    const u64 least = bound;
    UNROLLED for (int bundle = 0; bundle < BUNDLES; ++bundle) row.live &= ~(u32(key_of(row.peak(bundle), 0) < least) << bundle);
    row.each([&](int token, float logit) {
      if (const u64 key = key_of(fmaxf(logit, minus_infinity()), token); key >= least)
        if (const u32 place = atomicAdd(&reached, 1u); place < LIST_ROOM) list[place] = key;
    }, [](int) {});
    __syncthreads();
    complete = reached <= LIST_ROOM, listed = min(int(reached), LIST_ROOM);
  }
  each_ranked(list, listed, count, [&](int rank, u64 key) {
    tokens[blockIdx.x * count + rank] = token_of(key), values[blockIdx.x * count + rank] = row.logits[token_of(key)];
  });
}
