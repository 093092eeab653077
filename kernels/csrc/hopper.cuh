// The instructions that only Hopper (sm_90a) has: warpgroup MMA, clusters and register reallocation.
//
// An operand in shared memory is a stack of 128-byte lines that starts at a multiple of 1,024 bytes. The 16-byte units
// of each line are swizzled as `swizzled` in common.cuh says.
#pragma once
#include <common.cuh>

constexpr int WARPGROUP = 128;

DEVICE u32 aligned_shared_memory() { return (shared_address(shared_memory) + 1023) & ~1023u; }
DEVICE char* shared_pointer(u32 address) { return shared_memory + (address - shared_address(shared_memory)); }
// The shuffle tells the compiler that the whole warp has one value.
DEVICE int warpgroup_index() { return from_lane(int(threadIdx.x / WARPGROUP), 0); }

template <int COUNT>
DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT>
DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

DEVICE void sync_named(int barrier, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory"); }
DEVICE void arrive_named(int barrier, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory"); }

DEVICE void make_barrier(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
DEVICE void arrive(u32 barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory"); }
// The thread arrives when its earlier `copy_async` calls have finished.
DEVICE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}
// The tensor cores see ordinary writes to shared memory only after this fence.
DEVICE void fence_for_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void sync_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}
// The thread arrives at the barrier that has this address in another block of the cluster, or in its own.
DEVICE void arrive_in_block(u32 barrier, int block) {
  asm volatile("{.reg .b32 far; mapa.shared::cluster.u32 far, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [far];}"
               ::"r"(barrier), "r"(block) : "memory");
}
// With BLOCKS above 1, the bytes go to the same address in every block of the cluster, and count on each one's barrier.
template <int BYTES, int BLOCKS = 1>
DEVICE void copy_to_blocks(u32 to, const void* from, u32 barrier) {
  if constexpr (BLOCKS == 1)
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(to), "l"(from), "n"(BYTES), "r"(barrier) : "memory");
  else
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], %4;"
                 ::"r"(to), "l"(from), "n"(BYTES), "r"(barrier), "h"(u16((1 << BLOCKS) - 1)) : "memory");
}

// A position in a ring of STAGES buffers, with the parity of its barriers' current phase.
template <int STAGES>
struct RingPosition {
  u32 stage = 0, parity = 0;
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

// `slab_bytes` is the distance between runs of 64 columns in a transposed operand.
DEVICE u64 descriptor(u32 address, u32 slab_bytes = 16) {
  return u64(1) << 62 | u64(1024 / 16) << 32 | (slab_bytes / 16 << 16 | address % (1 << 18) / 16);
}

DEVICE void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int STILL_RUNNING>
DEVICE void await_wgmma() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory"); }
// The compiler may not move a use of these registers across this point.
template <int COUNT>
DEVICE void pin(float (&values)[COUNT]) { UNROLLED for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(values[i])::"memory"); }
template <int COUNT>
DEVICE void pin(u32 (&values)[COUNT]) { UNROLLED for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(values[i])::"memory"); }

#define TEN(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define NAMES_8 "{%0,%1,%2,%3,%4,%5,%6,%7}"
#define NAMES_12 "{" TEN() "%10,%11}"
#define NAMES_16 "{" TEN() "%10,%11,%12,%13,%14,%15}"
#define NAMES_32 "{" TEN() TEN(1) TEN(2) "%30,%31}"
#define NAMES_64 "{" TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60,%61,%62,%63}"
#define NAMES_128 "{" TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127}"
#define SUMS_4(kind, i) kind(d[i]), kind(d[i + 1]), kind(d[i + 2]), kind(d[i + 3])
#define SUMS_8(kind, i) SUMS_4(kind, i), SUMS_4(kind, i + 4)
#define SUMS_12(kind, i) SUMS_8(kind, i), SUMS_4(kind, i + 8)
#define SUMS_16(kind, i) SUMS_12(kind, i), SUMS_4(kind, i + 12)
#define SUMS_32(kind, i) SUMS_16(kind, i), SUMS_16(kind, i + 16)
#define SUMS_64(kind, i) SUMS_32(kind, i), SUMS_32(kind, i + 32)
#define SUMS_128(kind, i) SUMS_64(kind, i), SUMS_64(kind, i + 64)

// d[64, N] = a[64, 16] * b[16, N], plus d if `add`. Warp w holds rows 16w to 16w + 15 of d, as N / 8 results of `mma`.
// `a` is a descriptor, or the registers that `mma` would take. A line of b holds one column, or one row if TRANSPOSED.
#define HALF_WGMMA(N, COUNT, i0, i1, i2, i3, i4, i5, i6)                                                                   \
  DEVICE void wgmma(float (&d)[COUNT], u64 a, u64 b, bool add) {                                                           \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #i2 ", 0; wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 "      \
                 NAMES_##COUNT ", %" #i0 ", %" #i1 ", p, 1, 1, 0, 0;}"                                                     \
                 : SUMS_##COUNT("+f", 0) : "l"(a), "l"(b), "r"(int(add)));                                                 \
  }                                                                                                                        \
  template <bool TRANSPOSED>                                                                                               \
  DEVICE void wgmma(float (&d)[COUNT], const Half2* a, u64 b, bool add) {                                                  \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #i5 ", 0; wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 "      \
                 NAMES_##COUNT ", {%" #i0 ",%" #i1 ",%" #i2 ",%" #i3 "}, %" #i4 ", p, 1, 1, %" #i6 ";}"                    \
                 : SUMS_##COUNT("+f", 0)                                                                                   \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(add)), "n"(int(TRANSPOSED)));               \
  }
HALF_WGMMA(16, 8, 8, 9, 10, 11, 12, 13, 14)
HALF_WGMMA(24, 12, 12, 13, 14, 15, 16, 17, 18)
HALF_WGMMA(32, 16, 16, 17, 18, 19, 20, 21, 22)
HALF_WGMMA(64, 32, 32, 33, 34, 35, 36, 37, 38)
HALF_WGMMA(128, 64, 64, 65, 66, 67, 68, 69, 70)
HALF_WGMMA(256, 128, 128, 129, 130, 131, 132, 133, 134)

// d[64, 256] = a[64, 32] * b[32, 256] over signed bytes, plus d if `add`.
DEVICE void wgmma_int8(u32 (&d)[128], u64 a, u64 b, bool add) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %130, 0; wgmma.mma_async.sync.aligned.m64n256k32.s32.s8.s8 " NAMES_128 ", %128, %129, p;}"
               : SUMS_128("+r", 0) : "l"(a), "l"(b), "r"(int(add)));
}
