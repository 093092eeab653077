// The small steps of a mixture whose experts are chosen by score. See `Scoring` in interface.py.
#include <ordered.cuh>

// A block for each row, and a thread for each expert, which counts the experts ahead of it.
template <int EXPERTS, int CHOSEN>
DEVICE void topk_sqrt_softplus(const float* logits, const float* biases, const int* table, const int* tokens,
                            const int* positions, int* choices, float* weights, float total) {
  constexpr int PADDED = (EXPERTS + 31) / 32 * 32;
  let_next_kernel_start();
  u32* const keys = &at<u32>(shared_memory);
  float* const scores = &at<float>(shared_memory, PADDED);
  int* const chosen = &at<int>(shared_memory, 2 * PADDED);
  const int expert = threadIdx.x, first = blockIdx.x * CHOSEN, position = positions[blockIdx.x];
  const float bias = biases && expert < EXPERTS ? biases[expert] : 0;
  await_earlier_kernels();
  if (position < 0) {
    if (expert < CHOSEN) choices[first + expert] = -1, weights[first + expert] = 0;
    return;
  }
  const float logit = logits[size_t(blockIdx.x) * EXPERTS + min(expert, EXPERTS - 1)];
  if (table && expert < CHOSEN) chosen[expert] = table[size_t(tokens[blockIdx.x]) * CHOSEN + expert];
  const float score = scores[expert] = sqrtf(logit > 20 ? logit : log1pf(expf(logit)));
  const u32 key = keys[expert] = expert < EXPERTS ? ordered(score + bias) : 0;
  __syncthreads();
  if (!table) {
    int ahead = 0;
    _Pragma("unroll 16") for (int quad = 0; quad < PADDED / 4; ++quad) {
      const uint4 v = at<uint4>(keys, quad);
      const u32 others[4] = {v.x, v.y, v.z, v.w};
      UNROLLED for (int j = 0; j < 4; ++j) ahead += 4 * quad + j < expert ? others[j] >= key : others[j] > key;
    }
    if (ahead < CHOSEN) chosen[ahead] = expert;
    __syncthreads();
  }
  if (expert >= CHOSEN) return;
  float sum = 1e-20f;
  UNROLLED for (int choice = 0; choice < CHOSEN; ++choice) sum += scores[chosen[choice]];
  choices[first + expert] = chosen[expert], weights[first + expert] = total * scores[chosen[expert]] / sum;
}
