// The cache of experts that `ExpertPool` in pool.py defines.
#include <common.cuh>

enum Use { PREFILL, DECODE, KEEP };

// One block gives the needed experts their slots. Without `expert_ids`, all local experts are needed.
//
// An entry is layer * EXPERTS + expert. Each thread keeps the two oldest of its own slots, and for each miss the block
// takes the oldest of all. The whole block waits if a thread must read its slots again, which is rare in decode.
template <int WARPS, int EXPERTS, int COLD, int LEAD_SHIFT>
DEVICE void assign_slots(const int* expert_ids, int* slot_of, int* owners, u64* stamps, u64* expert_stamps, u64* recent_until,
                         u64* counters, u64* report, int* copies, int* missed, int pairs, int first, int local, int layer,
                         int kept_layer, int slots, int use, int last_layer, int lead, int recent_ticks) {
  static_assert(EXPERTS == 32 * 32, "Each lane counts one word of a set of experts.");
  constexpr int THREADS = 32 * WARPS, SLOT_BITS = 22;
  let_next_kernel_start();
  u32 *const needed = &at<u32>(shared_memory), *const missing = needed + 32;
  u64* const scratch = &at<u64>(missing + 32);
  const auto is_needed = [&](int expert) { return needed[expert / 32] >> expert % 32 & 1; };
  if (threadIdx.x < 64) needed[threadIdx.x] = 0;
  __syncthreads();
  await_earlier_kernels();
  const u64 now = counters[0] + 1;
  for (int pair = threadIdx.x; pair < pairs; pair += THREADS) {
    const int expert = expert_ids ? expert_ids[pair] - first : pair;
    if (expert >= 0 && expert < local) atomicOr(needed + expert / 32, 1u << expert % 32);
  }
  __syncthreads();
  for (int expert = threadIdx.x; expert < local; expert += THREADS) {
    if (!is_needed(expert)) continue;
    const int entry = layer * EXPERTS + expert, slot = slot_of[entry];
    const u64 last = expert_stamps[entry], stamp = Max()(now, last + ((now + lead - last) >> LEAD_SHIFT));
    if (use != PREFILL) expert_stamps[entry] = stamp;
    missed[expert] = slot < 0;
    if (slot < 0) atomicOr(missing + expert / 32, 1u << expert % 32);
    else if (use != PREFILL) stamps[slot] = stamp, recent_until[slot] = now + recent_ticks;
  }
  __syncthreads();
  const int lookups = warp_reduce(__popc(needed[lane_index()]), Sum()), misses = warp_reduce(__popc(missing[lane_index()]), Sum());
  if (threadIdx.x == 0) {
    copies[0] = misses;
    if (use != PREFILL) counters[0] = now;
    if (use == DECODE) counters[1] += lookups - misses, counters[2] += misses;
    if (misses) counters[3] += misses;
    if (misses || last_layer) UNROLLED for (int i = 0; i < 3; ++i) report[i] = counters[1 + i];
  }
  if (!misses) return;

  // An older stamp gives a larger key, and so does an earlier slot. A slot that is in use has none. Recent slots
  // come after the others, and a prefetch takes later layers' refreshed slots last.
  u64 own, next;
  const auto find_oldest = [&] {
    own = next = 0;
    _Pragma("unroll 8") for (int slot = threadIdx.x; slot < slots; slot += THREADS) {
      const int owner = owners[slot];
      const u64 used = stamps[slot], recent = recent_until[slot] > now, later = kept_layer >= 0 && owner / EXPERTS > layer && used > COLD;
      const u64 key = ~((used + (recent << 39) + (later << 40)) << SLOT_BITS | slot);
      const bool in_use = owner >= 0 && (owner / EXPERTS == kept_layer || (owner / EXPERTS == layer && is_needed(owner % EXPERTS)));
      if (!in_use) next = Max()(next, key < own ? key : own), own = Max()(own, key);
    }
  };
  find_oldest();
  for (int word = 0, done = 0; done < misses; ++word)
    for (u32 bits = missing[word]; bits; bits &= bits - 1, ++done) {
      if (block_reduce<WARPS>(own, u64(0), Max(), scratch + done % 2 * WARPS) != own) continue;
      const int expert = 32 * word + __ffs(bits) - 1, entry = layer * EXPERTS + expert, slot = ~own & (1 << SLOT_BITS) - 1;
      if (owners[slot] >= 0) slot_of[owners[slot]] = -1;
      slot_of[entry] = slot, owners[slot] = entry, stamps[slot] = use == PREFILL ? COLD : expert_stamps[entry];
      recent_until[slot] = use == PREFILL ? 0 : now + recent_ticks;
      copies[1 + 2 * done] = expert, copies[2 + 2 * done] = slot;
      own = next, next = 0;
      if (!own && done + 1 < misses) find_oldest();
    }
}

// Copies the listed experts from host memory. A slot holds gate, up and down end to end. Sizes count 16 bytes.
template <int THREADS, int LOADS>
DEVICE void copy_experts(const int* copies, const uint4* gate, const uint4* up, const uint4* down, char* pool,
                         const long long* offsets, int gate_size, int up_size, int down_size) {
  let_next_kernel_start();
  await_earlier_kernels();
  const int count = copies[0], up_end = gate_size + up_size, size = up_end + down_size;
  for (int copy = 0; copy < count; ++copy) {
    const size_t expert = copies[1 + 2 * copy];
    uint4* const slot = &at<uint4>(pool + offsets[copies[2 + 2 * copy]]);
    const auto source = [&](int i) {
      if (i < gate_size) return gate + expert * gate_size + i;
      return i < up_end ? up + expert * up_size + (i - gate_size) : down + expert * down_size + (i - up_end);
    };
    for (int start = blockIdx.x * THREADS * LOADS + threadIdx.x; start < size; start += gridDim.x * THREADS * LOADS) {
      uint4 values[LOADS];
      UNROLLED for (int j = 0; j < LOADS; ++j) if (start + j * THREADS < size) values[j] = *source(start + j * THREADS);
      UNROLLED for (int j = 0; j < LOADS; ++j) if (start + j * THREADS < size) slot[start + j * THREADS] = values[j];
    }
  }
}
