// This replaces the kernels' own device.cuh, so that a C++ compiler can run them on the CPU. Blocks run one after
// another; a block's threads are coroutines that switch at barriers. Instructions follow NVIDIA's PTX manual. This
// shows indexing and logic; it cannot show races between kernels.
#pragma once
#include <sched.h>
#include <ucontext.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#define DEVICE inline
#define __global__
#define __device__
#define __launch_bounds__(...)

using std::max, std::min;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using Half = u16;
using Half2 = u32;
struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct Index { int x, y, z; };

static Index threadIdx, blockIdx, gridDim;
alignas(128) static char shared_memory[227 << 10];

namespace emulator {

constexpr int STACK_BYTES = 64 << 10;

struct Barrier { int members, arrived, round; };
struct Copy { void* to; const void* from; bool real; int bytes = 16; };
struct Thread {
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
  std::deque<std::vector<Copy>> copies;
  const Barrier* waits_at;
  int waits_in_round, exchanges;
  bool done;
  char offered[2][32];
};

struct BulkCopy { u32 to; const void* from; int bytes; };
struct CopyBarrier { int expected; u32 lap; std::vector<BulkCopy> copies; };

static std::map<u32, CopyBarrier> copy_barriers;
static std::vector<Thread> threads;
static Barrier block_barrier, warp_barriers[32];
static ucontext_t scheduler;
static std::function<void()> body;

inline Thread& self() { return threads[threadIdx.x]; }
inline void open_if_full(Barrier& barrier) {
  if (barrier.arrived == barrier.members) barrier.arrived = 0, ++barrier.round;
}
inline void wait(Barrier& barrier) {
  self().waits_at = &barrier, self().waits_in_round = barrier.round;
  ++barrier.arrived;
  open_if_full(barrier);
  swapcontext(&self().context, &scheduler);
}

// Every lane offers a value, and the result can read any lane's.
template <class T>
auto exchange(const T& value) {
  const int side = self().exchanges++ % 2, first = threadIdx.x / 32 * 32;
  std::memcpy(self().offered[side], &value, sizeof value);
  wait(warp_barriers[first / 32]);
  return [=](int lane) {
    T theirs;
    std::memcpy(&theirs, threads[first + lane].offered[side], sizeof theirs);
    return theirs;
  };
}

inline void thread_main() {
  body();
  self().done = true;
  for (Barrier* barrier : {&block_barrier, &warp_barriers[threadIdx.x / 32]}) --barrier->members, open_if_full(*barrier);
}

// Returns false on a deadlock. A warp runs as far as it can before the next one starts, which exposes missing barriers.
inline bool run_block() {
  block_barrier = {int(threads.size())};
  copy_barriers.clear();
  for (Barrier& barrier : warp_barriers) barrier = {32};
  for (Thread& thread : threads) {
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack.get(), 0, STACK_BYTES};
    thread.context.uc_link = &scheduler;
    makecontext(&thread.context, thread_main, 0);
    thread.copies = {{}}, thread.waits_at = nullptr, thread.exchanges = 0, thread.done = false;
  }
  while (block_barrier.members) {
    bool any = false;
    for (int first = 0; first < int(threads.size()); first += 32)
      for (bool moved = true; std::exchange(moved, false);)
        for (threadIdx.x = first; threadIdx.x < first + 32; ++threadIdx.x) {
          Thread& thread = self();
          if (thread.done || (thread.waits_at && thread.waits_at->round == thread.waits_in_round)) continue;
          swapcontext(&scheduler, &thread.context);
          any = moved = true;
        }
    if (!any) return false;
  }
  return true;
}

// Shared memory starts as NaNs, and nothing past `shared_bytes` may change.
inline bool run_grid(Index grid, int thread_count, int shared_bytes, std::function<void()> kernel) {
  gridDim = grid, body = kernel;
  threads.resize(thread_count);
  char* const end = shared_bytes <= 99 << 10 ? shared_memory + (99 << 10) : std::end(shared_memory);
  for (int i = 0; i < grid.x * grid.y * grid.z; ++i) {
    blockIdx = {i % grid.x, i / grid.x % grid.y, i / grid.x / grid.y};
    std::memset(shared_memory, 0xff, end - shared_memory);
    if (!run_block()) return false;
    if (std::any_of(shared_memory + shared_bytes, end, [](char c) { return c != char(0xff); })) return false;
  }
  return true;
}

}  // namespace emulator

inline void __syncthreads() { emulator::wait(emulator::block_barrier); }
inline void __syncwarp() { emulator::wait(emulator::warp_barriers[threadIdx.x / 32]); }
template <class T>
T __shfl_sync(u32, T v, int lane) { return emulator::exchange(v)(lane % 32); }
template <class T>
T __shfl_xor_sync(u32, T v, int distance) { return emulator::exchange(v)(threadIdx.x % 32 ^ distance); }
inline u32 atomicAdd(u32* p, u32 v) { return std::exchange(*p, *p + v); }
inline u32 atomicMax(u32* p, u32 v) { return std::exchange(*p, max(*p, v)); }
inline u32 atomicOr(u32* p, u32 v) { return std::exchange(*p, *p | v); }

inline float __uint_as_float(u32 v) { return __builtin_bit_cast(float, v); }
inline u32 __float_as_uint(float v) { return __builtin_bit_cast(u32, v); }
inline float __fdividef(float a, float b) { return a / b; }
#define __expf expf
#define __logf logf
#define __ffs __builtin_ffs
#define __popc __builtin_popcount
#define rsqrtf(x) (1 / sqrtf(x))
inline void sincospif(float x, float* sine, float* cosine) { *sine = sin(x * M_PI), *cosine = cos(x * M_PI); }
inline float power_of_two(float x) { return exp2f(x); }
inline u32 mask_or(u32 v, u32 mask, u32 bits) { return (v & mask) | bits; }
inline u32 pick_bytes(u32 low, u32 high, u32 picks) {
  u32 out = 0;
  for (int i = 0; i < 4; ++i, picks >>= 4) {
    const u32 byte = ((unsigned long long)high << 32 | low) >> (picks & 7) * 8 & 255;
    out |= (picks & 8 ? byte / 128 * 255 : byte) << 8 * i;
  }
  return out;
}
inline u32 __byte_perm(u32 low, u32 high, u32 picks) { return pick_bytes(low, high, picks & 0x7777); }

inline float widen(Half2 v, int which) { return __builtin_bit_cast(_Float16, u16(v >> 16 * which)); }
inline Half2 round_pair(double low, double high) {
  return __builtin_bit_cast(u16, _Float16(low)) | u32(__builtin_bit_cast(u16, _Float16(high))) << 16;
}
inline Half2 narrow(float low, float high) { return round_pair(std::clamp(low, -65504.f, 65504.f), std::clamp(high, -65504.f, 65504.f)); }
inline Half2 splat(Half2 v, int which) { return u16(v >> 16 * which) * 0x10001u; }
inline Half2 multiply_add(Half2 a, Half2 b, Half2 c) {
  return round_pair(double(widen(a, 0)) * widen(b, 0) + widen(c, 0), double(widen(a, 1)) * widen(b, 1) + widen(c, 1));
}
inline Half2 multiply(Half2 a, Half2 b) { return multiply_add(a, b, 0); }
inline Half2 subtract(Half2 a, Half2 b) { return multiply_add(b, 0xbc00bc00, a); }

inline void mma(float (&c)[4], Half2 a0, Half2 a1, Half2 a2, Half2 a3, Half2 b0, Half2 b1) {
  struct Operands { Half2 a[4], b[2]; };
  const auto of = emulator::exchange(Operands{{a0, a1, a2, a3}, {b0, b1}});
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 16; ++k)
      c[i] += widen(of(4 * g + k % 8 / 2).a[k / 8 * 2 + i / 2], k % 2) * widen(of(4 * (2 * t + i % 2) + k % 8 / 2).b[k / 8], k % 2);
}

inline void mma_int8(u32* c, uint4 a, u32 b0, u32 b1) {
  struct Operands { u32 a[4], b[2]; };
  const auto of = emulator::exchange(Operands{{a.x, a.y, a.z, a.w}, {b0, b1}});
  const auto byte = [](u32 word, int k) { return int(static_cast<signed char>(word >> k % 4 * 8)); };
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 32; ++k)
      c[i] += byte(of(4 * g + k % 16 / 4).a[k / 16 * 2 + i / 2], k) * byte(of(4 * (2 * t + i % 2) + k % 16 / 4).b[k / 16], k);
}

template <bool TRANSPOSED>
uint4 load_matrices(const void* row) {
  const auto row_of = emulator::exchange(static_cast<const Half*>(row));
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  u32 v[4] = {};
  for (int i = 0; i < 8; ++i) {
    const int first = i / 2 * 8, other = 2 * t + i % 2;
    v[i / 2] |= u32(TRANSPOSED ? row_of(first + other)[g] : row_of(first + g)[other]) << i % 2 * 16;
  }
  return {v[0], v[1], v[2], v[3]};
}

// A copy overwrites its target with garbage at once, and completes as late as it may.
inline void copy_async(void* to, const void* from, bool real = true) {
  if ((size_t(to) | size_t(from)) % 16) std::abort();
  std::memset(to, 0xff, 16);
  emulator::self().copies.back().push_back({to, from, real});
}
inline void copy_word_async(void* to, const void* from) {
  if ((size_t(to) | size_t(from)) % 4) std::abort();
  std::memset(to, 0xff, 4);
  emulator::self().copies.back().push_back({to, from, true, 4});
}
inline void close_copy_group() { emulator::self().copies.emplace_back(); }
template <int STILL_OPEN>
void await_copy_groups() {
  for (auto& groups = emulator::self().copies; groups.size() > STILL_OPEN + 1; groups.pop_front())
    for (const auto& copy : groups.front()) copy.real ? std::memcpy(copy.to, copy.from, copy.bytes) : std::memset(copy.to, 0, 16);
}

#define BULK_COPIES
inline u32 shared_address(const void* p) { return static_cast<const char*>(p) - shared_memory; }
inline void make_copy_barrier(u32 barrier) {
  if (barrier % 8) std::abort();
  std::memset(shared_memory + barrier, 0, 8);
  emulator::copy_barriers[barrier] = {};
}
inline void publish_copy_barriers() {}
inline u64 evict_first_policy() { return 0; }
template <int BYTES>
void expect_bytes(u32 barrier) {
  if (std::exchange(emulator::copy_barriers.at(barrier).expected, BYTES)) std::abort();
}
template <int BYTES>
void copy_bulk(u32 to, const void* from, u32 barrier, u64) {
  if ((to | size_t(from) | BYTES) % 16) std::abort();
  std::memset(shared_memory + to, 0xff, BYTES);
  emulator::copy_barriers.at(barrier).copies.push_back({to, from, BYTES});
}
// Aborts where a GPU would hang: on a lap whose bytes were never asked for, or a barrier that was overwritten.
inline void await_lap(u32 address, u32 parity) {
  __syncwarp();
  auto& barrier = emulator::copy_barriers.at(address);
  if (barrier.lap != parity) return;
  if (barrier.copies.empty() || *reinterpret_cast<u64*>(shared_memory + address)) std::abort();
  for (const auto& copy : std::exchange(barrier.copies, {}))
    std::memcpy(shared_memory + copy.to, copy.from, copy.bytes), barrier.expected -= copy.bytes;
  if (barrier.expected) std::abort();
  barrier.lap ^= 1;
}

// A vector moves a word at a time, so another process can see part of one.
inline void post(u32* to, u32 v) { __atomic_store_n(to, v, __ATOMIC_RELAXED); }
inline void post(uint4* to, uint4 v) { post(&to->w, v.w), post(&to->x, v.x), post(&to->z, v.z), post(&to->y, v.y); }
inline u32 peek(const u32* from) { return __atomic_load_n(from, __ATOMIC_RELAXED); }
inline uint4 peek(const uint4* from) { return {peek(&from->x), peek(&from->y), peek(&from->z), peek(&from->w)}; }
inline long long nanoseconds() {
  sched_yield();  // Only a thread that waits for another process reads the clock.
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}
inline void halt(const char* reason) { std::fprintf(stderr, "%s\n", reason), std::_Exit(1); }

inline void let_next_kernel_start() {}
template <int BYTES>
void prefetch(const void* from) {
  if ((size_t(from) | BYTES) % 16) std::abort();
}
inline void await_earlier_kernels() {}
