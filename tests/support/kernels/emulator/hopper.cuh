// This replaces the kernels' own hopper.cuh, apart from clusters and int8. Its reading of a descriptor is confirmed by
// `attention_hopper.cu`, which gives the reference's results both here and on an H100. It cannot show a missing fence.
#pragma once
#include <common.cuh>

constexpr int WARPGROUP = 128;

namespace emulator {

static std::map<u32, Barrier> counting_barriers;
static Barrier named_barriers[16];
// Each thread's committed groups of `wgmma`, and then its open one.
static std::vector<std::deque<std::vector<std::function<void()>>>> wgmma_groups(1024, std::deque<std::vector<std::function<void()>>>(1));

// Returns element `along` of line `line` of a swizzled operand.
inline float operand(u64 descriptor, int line, int along) {
  const u32 start = descriptor % (1 << 14) * 16, slab_bytes = (descriptor >> 16) % (1 << 14) * 16, eight_lines = (descriptor >> 32) % (1 << 14) * 16;
  const u32 address = start + along / 64 * slab_bytes + line / 8 * eight_lines + line % 8 * 128 + along % 64 * 2;
  return widen(at<Half>(shared_memory + (address ^ address / 128 % 8 * 16)), 0);
}

template <bool TRANSPOSED, int COUNT, class Left>
void multiply(float (&d)[COUNT], Left a, u64 b, bool add) {
  for (int i = 0; i < COUNT; ++i) {
    const int row = threadIdx.x % 32 / 4 + i / 2 % 2 * 8, column = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
    if (!add) d[i] = 0;
    for (int k = 0; k < 16; ++k) d[i] += a(row, k) * (TRANSPOSED ? operand(b, k, column) : operand(b, column, k));
  }
}

}  // namespace emulator

inline u32 aligned_shared_memory() { return 0; }
inline char* shared_pointer(u32 address) { return shared_memory + address; }
inline int warpgroup_index() { return threadIdx.x / WARPGROUP; }
template <int COUNT>
void shrink_registers() {}
template <int COUNT>
void grow_registers() {}
inline bool __any_sync(u32, bool v) { return warp_reduce(int(v), Max()); }

inline void sync_named(int barrier, int threads) { emulator::named_barriers[barrier].members = threads, emulator::wait(emulator::named_barriers[barrier]); }
inline void arrive_named(int barrier, int threads) {
  auto& own = emulator::named_barriers[barrier];
  own.members = threads, ++own.arrived, emulator::open_if_full(own);
}

inline void make_barrier(u32 barrier, int arrivals) { emulator::counting_barriers[barrier] = {arrivals}; }
inline void arrive(u32 barrier) { ++emulator::counting_barriers.at(barrier).arrived, emulator::open_if_full(emulator::counting_barriers.at(barrier)); }
inline void arrive_after_copies(u32 barrier) { close_copy_group(), await_copy_groups<0>(), arrive(barrier); }
inline void await_any_lap(u32 address, u32 parity) {
  if (!emulator::counting_barriers.count(address)) return await_lap(address, parity);
  auto& barrier = emulator::counting_barriers.at(address);
  if (barrier.round % 2 == parity) {
    emulator::self().waits_at = &barrier, emulator::self().waits_in_round = barrier.round;
    swapcontext(&emulator::self().context, &emulator::scheduler);
  }
}
#define await_lap await_any_lap
inline void fence_for_wgmma() {}

template <int STAGES>
struct RingPosition {
  u32 stage = 0, parity = 0;
  void advance() { stage = (stage + 1) % STAGES, parity ^= !stage; }
};

inline u64 descriptor(u32 address, u32 slab_bytes = 16) { return u64(1024 / 16) << 32 | slab_bytes / 16 << 16 | address / 16; }

// A `wgmma` reads its operands, and writes its sums, as late as it may.
inline void begin_wgmma() {}
inline void commit_wgmma() { emulator::wgmma_groups[threadIdx.x].emplace_back(); }
template <int STILL_RUNNING>
void await_wgmma() {
  for (auto& groups = emulator::wgmma_groups[threadIdx.x]; groups.size() > STILL_RUNNING + 1; groups.pop_front())
    for (const auto& run : groups.front()) run();
  __syncwarp();
}
template <class T>
void pin(T&) {}

template <int COUNT>
void wgmma(float (&d)[COUNT], u64 a, u64 b, bool add) {
  emulator::wgmma_groups[threadIdx.x].back().push_back([=, &d] {
    emulator::multiply<false>(d, [&](int row, int k) { return emulator::operand(a, warp_index() % 4 * 16 + row, k); }, b, add);
  });
}
template <bool TRANSPOSED, int COUNT>
void wgmma(float (&d)[COUNT], const Half2* a, u64 b, bool add) {
  emulator::wgmma_groups[threadIdx.x].back().push_back([=, &d] {
    struct Words { Half2 a[4]; };
    const auto of = emulator::exchange(Words{{a[0], a[1], a[2], a[3]}});
    emulator::multiply<TRANSPOSED>(d, [&](int row, int k) { return widen(of(row % 8 * 4 + k % 8 / 2).a[k / 8 * 2 + row / 8], k % 2); }, b, add);
  });
}
