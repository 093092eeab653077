// The small steps around the experts' products. A pair is a row and one of its choices: row * chosen + choice.
#include <common.cuh>

// A block for each row, and a thread for each expert, which counts the experts ahead of it.
template <int EXPERTS, int CHOSEN>
DEVICE void topk_softmax(const float* logits, const int* positions, int* choices, float* weights) {
  let_next_kernel_start();
  await_earlier_kernels();
  u32* const keys = &at<u32>(shared_memory);
  float* const best = &at<float>(shared_memory, EXPERTS);
  const int expert = threadIdx.x, first = blockIdx.x * CHOSEN;
  if (positions[blockIdx.x] < 0) {
    if (expert < CHOSEN) choices[first + expert] = -1, weights[first + expert] = 0;
    return;
  }
  // As integers even NaNs have an order, so every choice is written, and names an expert.
  const float logit = expert < EXPERTS ? logits[size_t(blockIdx.x) * EXPERTS + expert] : 0;
  const u32 bits = __float_as_uint(logit), key = logit == 0 ? 0x80000000 : bits >> 31 ? ~bits : bits | 0x80000000;
  if (expert < EXPERTS) keys[expert] = key;
  __syncthreads();
  int ahead = 0;
  _Pragma("unroll 32") for (int other = 0; other < EXPERTS; ++other)
    ahead += other < expert ? keys[other] >= key : keys[other] > key;
  if (expert < EXPERTS && ahead < CHOSEN) best[ahead] = logit, choices[first + ahead] = expert;
  __syncthreads();
  if (expert >= CHOSEN) return;
  const auto share = [&](int choice) { return power_of_two(1.44269504f * (best[choice] - best[0])); };
  float total = 0;
  UNROLLED for (int choice = 0; choice < CHOSEN; ++choice) total += share(choice);
  weights[first + expert] = share(expert) / total;
}

// One block deals the pairs of the held experts into jobs: an expert, its `owner`, and up to `size` pairs, its
// `members`. Both end in -1s. Where a pair lands is left to chance, since no sum depends on it.
template <int THREADS>
DEVICE void assign_jobs(const int* choices, int* owners, int* members, int pairs, int first, int held, int jobs, int size) {
  let_next_kernel_start();
  u32* const counts = &at<u32>(shared_memory);  // of each expert's pairs, then of jobs
  const auto each = [](int count, auto visit) {
    for (int i = threadIdx.x; i < count; i += THREADS) visit(i);
  };
  const auto each_held_pair = [&](auto visit) {
    each(pairs, [&](int pair) {
      if (const int expert = choices[pair] - first; expert >= 0 && expert < held) visit(pair, expert);
    });
  };
  each(held + 1, [&](int i) { counts[i] = 0; });
  __syncthreads();
  await_earlier_kernels();
  each(jobs, [&](int job) { owners[job] = -1; });
  each(jobs * size, [&](int i) { members[i] = -1; });
  each_held_pair([&](int, int expert) { atomicAdd(counts + expert, 1u); });
  __syncthreads();
  each(held, [&](int expert) {
    const u32 needed = (counts[expert] + size - 1) / size;
    if (!needed) return;
    const u32 job = atomicAdd(counts + held, needed);
    for (u32 i = 0; i < needed; ++i) owners[job + i] = expert;
    counts[expert] = job * size;  // from here on, its next free place
  });
  __syncthreads();
  each_held_pair([&](int pair, int expert) { members[atomicAdd(counts + expert, 1u)] = pair; });
}

// Each row's weighted sum of its held pairs' terms, in the order of its choices. A thread takes four columns.
template <int CHOSEN, int THREADS>
DEVICE void combine(const float* terms, const int* choices, const float* weights, float* out, int width, int first, int held) {
  let_next_kernel_start();
  await_earlier_kernels();
  const int i = blockIdx.y * THREADS + threadIdx.x;
  if (i >= width / 4) return;
  float4 values[CHOSEN] = {};
  float factors[CHOSEN] = {};
  UNROLLED for (int choice = 0; choice < CHOSEN; ++choice) {
    const int pair = blockIdx.x * CHOSEN + choice, expert = choices[pair] - first;
    if (expert >= 0 && expert < held) values[choice] = at<float4>(terms + size_t(pair) * width, i), factors[choice] = weights[pair];
  }
  float4 sum = {};
  UNROLLED for (int choice = 0; choice < CHOSEN; ++choice) {
    const float4 v = values[choice];
    const float w = factors[choice];
    sum = {sum.x + w * v.x, sum.y + w * v.y, sum.z + w * v.z, sum.w + w * v.w};
  }
  at<float4>(out + size_t(blockIdx.x) * width, i) = sum;
}

// A block for each row.
template <int WARPS>
DEVICE void add_shared_expert(float* total, const float* term, const Half* x, const float* gate, int width) {
  let_next_kernel_start();
  await_earlier_kernels();
  const size_t line = size_t(blockIdx.x) * width;
  float dot = 0;
  for (int i = threadIdx.x; i < width / 4; i += 32 * WARPS) {
    const uint2 v = at<uint2>(x + line, i);
    const float4 g = at<float4>(gate, i);
    dot += widen(v.x, 0) * g.x + widen(v.x, 1) * g.y + widen(v.y, 0) * g.z + widen(v.y, 1) * g.w;
  }
  const float w = 1 / (1 + power_of_two(-1.44269504f * block_reduce<WARPS>(dot, 0.f, Sum(), &at<float>(shared_memory))));
  for (int i = threadIdx.x; i < width / 4; i += 32 * WARPS) {
    const float4 sum = at<float4>(total + line, i), v = at<float4>(term + line, i);
    at<float4>(total + line, i) = {sum.x + w * v.x, sum.y + w * v.y, sum.z + w * v.z, sum.w + w * v.w};
  }
}
