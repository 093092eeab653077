// A warp's ring of weights in shared memory: STAGES stages of COUNT pieces, filled in the background.
// Stages are filled and awaited in turn. Both calls are for the whole warp.
#pragma once
#include <common.cuh>

// Each lane copies 16 bytes at a time.
template <int STAGES, int COUNT, int BYTES>
struct LaneRing {
  char* stages;

  DEVICE LaneRing(char* stages, char*) : stages(stages) {}

  DEVICE void fill(int stage, const char* const (&sources)[COUNT], int offset, bool wanted) const {
    const int own = 16 * lane_index();
    if (wanted)
      UNROLLED for (int r = 0; r < COUNT; ++r) UNROLLED for (int i = 0; i < BYTES; i += 512)
        if (i + 512 <= BYTES || i + own < BYTES)
          copy_async(stages + (stage * COUNT + r) * BYTES + own + i, sources[r] + offset + own + i);
    close_copy_group();
  }
  DEVICE void await(int) const {
    await_copy_groups<STAGES - 1>();
    __syncwarp();
  }
};

#if __CUDA_ARCH__ == 900
// Hopper's copy engine takes a whole piece in one instruction, and counts its bytes down on a barrier.
template <int STAGES, int COUNT, int BYTES>
struct BulkRing {
  u32 stages, barriers, lap = 0;
  unsigned long long read_once;  // Weights leave L2 first, so activations stay there.

  DEVICE BulkRing(char* memory, char* barrier_memory)
      : stages(shared_address(memory)), barriers(shared_address(barrier_memory)) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(read_once));
    if (lane_index() == 0) {
      UNROLLED for (int stage = 0; stage < STAGES; ++stage)
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barriers + 8 * stage) : "memory");
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    __syncwarp();
  }

  DEVICE void fill(int stage, const char* const (&sources)[COUNT], int offset, bool wanted) const {
    if (!wanted || lane_index() != 0) return;
    const u32 barrier = barriers + 8 * stage;
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "n"(COUNT * BYTES) : "memory");
    UNROLLED for (int r = 0; r < COUNT; ++r)
      asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
                   ::"r"(stages + (stage * COUNT + r) * BYTES), "l"(sources[r] + offset), "n"(BYTES), "r"(barrier), "l"(read_once)
                   : "memory");
  }
  DEVICE void await(int stage) {
    asm volatile("{.reg .pred full; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 full, [%0], %1; @!full bra AGAIN;}"
                 ::"r"(barriers + 8 * stage), "r"(lap) : "memory");
    lap ^= stage == STAGES - 1;
  }
};
#endif
