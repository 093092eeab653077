// Wrappers for the PTX instructions that the kernels use. Only hopper.cuh holds other PTX, and no CUDA header is
// needed.
#pragma once

#define DEVICE __device__ __forceinline__

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using Half = u16;
using Half2 = u32;

extern __shared__ __align__(128) char shared_memory[];

DEVICE Half2 subtract(Half2 a, Half2 b) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
DEVICE Half2 multiply(Half2 a, Half2 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
DEVICE Half2 multiply_add(Half2 a, Half2 b, Half2 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
// Copies one half into both places. This folds into the instruction that uses it.
DEVICE Half2 splat(Half2 v, int which) {
  if (which) asm("{.reg .f16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {h, h};}" : "+r"(v));
  else asm("{.reg .f16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {l, l};}" : "+r"(v));
  return v;
}
DEVICE float widen(Half2 v, int which) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(u16(which ? v >> 16 : v)));
  return wide;
}
// The conversion saturates, so one large activation cannot turn a whole row into NaN.
DEVICE Half2 narrow(float low, float high) {
  Half2 pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE u32 mask_or(u32 v, u32 mask, u32 bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(v) : "r"(mask), "r"(bits));
  return v;
}
// This is __byte_perm without its masking of `picks`, so a pick's fourth bit fills the byte with its sign.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 picks) {
  asm("prmt.b32 %0, %1, %2, %0;" : "+r"(picks) : "r"(low), "r"(high));
  return picks;
}
DEVICE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Computes c[16, 8] += a[16, 16] * b[16, 8]. With g = lane / 4 and t = lane % 4, a lane holds
//   a: rows g, g + 8, g, g + 8 at columns 2t, 2t, 2t + 8, 2t + 8 (and the next);
//   b: column g at rows 2t and 2t + 8 (and the next);
//   c: rows g, g, g + 8, g + 8 at columns 2t, 2t + 1, 2t, 2t + 1.
DEVICE void mma(float (&c)[4], Half2 a0, Half2 a1, Half2 a2, Half2 a3, Half2 b0, Half2 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// Computes c[16, 8] += a[16, 32] * b[32, 8] on signed bytes, with four columns in a word.
DEVICE void mma_int8(u32* c, uint4 a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3]) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

DEVICE u32 shared_address(const void* p) { return u32(__cvta_generic_to_shared(p)); }

// Loads four 8 x 8 matrices of halves. Each lane points at one row.
template <bool TRANSPOSED>
DEVICE uint4 load_matrices(const void* row) {
  uint4 v;
  if (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(shared_address(row)));
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(shared_address(row)));
  return v;
}

// Starts a copy of 16 bytes into shared memory. It writes zeros unless `real`.
DEVICE void copy_async(void* to, const void* from, bool real = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(real ? 16 : 0)
               : "memory");
}
// Starts a copy of 4 bytes into shared memory.
DEVICE void copy_word_async(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}
DEVICE void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int STILL_OPEN>
DEVICE void await_copy_groups() { asm volatile("cp.async.wait_group %0;" ::"n"(STILL_OPEN) : "memory"); }

#if __CUDA_ARCH__ >= 900
#define BULK_COPIES
// TMA copies a range of bytes in one instruction, and counts them down on an mbarrier. Addresses in shared memory come
// from `shared_address`. A barrier's lap (PTX calls it a phase) ends when all the expected bytes have arrived.
DEVICE void make_copy_barrier(u32 barrier) { asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier) : "memory"); }
DEVICE void publish_copy_barriers() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
template <int BYTES>
DEVICE void expect_bytes(u32 barrier) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "n"(BYTES) : "memory");
}
DEVICE u64 evict_first_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}
#if __CUDA_ARCH__ == 900  // Hopper's compilers may predate the other form, which alone is one instruction on sm_120.
#define BULK_TARGET "shared::cluster"
#else
#define BULK_TARGET "shared::cta"
#endif
template <int BYTES>
DEVICE void copy_bulk(u32 to, const void* from, u32 barrier, u64 policy) {
  asm volatile("cp.async.bulk." BULK_TARGET ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
               ::"r"(to), "l"(from), "n"(BYTES), "r"(barrier), "l"(policy) : "memory");
}
DEVICE void await_lap(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred full; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 full, [%0], %1; @!full bra AGAIN;}"
               ::"r"(barrier), "r"(parity) : "memory");
}
#endif

// These access memory that another GPU or process uses at the same time. Each word moves atomically, in no set order.
DEVICE void post(u32* to, u32 v) { asm volatile("st.volatile.global.u32 [%0], %1;" ::"l"(to), "r"(v) : "memory"); }
DEVICE void post(uint4* to, uint4 v) {
  asm volatile("st.volatile.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}
DEVICE u32 peek(const u32* from) {
  u32 v;
  asm volatile("ld.volatile.global.u32 %0, [%1];" : "=r"(v) : "l"(from) : "memory");
  return v;
}
DEVICE uint4 peek(const uint4* from) {
  uint4 v;
  asm volatile("ld.volatile.global.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from) : "memory");
  return v;
}
DEVICE long long nanoseconds() {
  long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}
// Prints the reason. No later kernel of this process runs, and its next CUDA call fails.
DEVICE void halt(const char* reason) { __assertfail(reason, "tandem", 0, "", 1); }

// This is programmatic dependent launch (PDL). From sm_90 on, a kernel may start while earlier ones still run. Before
// `await_earlier_kernels` it must write nothing. It may read only what no kernel of this step writes: weights, the
// batch's description and older KV cache entries.
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
// Prefetches a range of bytes into L2, so that the memory bus has work while a kernel waits.
template <int BYTES>
DEVICE void prefetch(const void* from) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "n"(BYTES) : "memory");
#endif
}
DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
