// A warp's ring buffer of weights in shared memory. It has STAGES stages of COUNT pieces, which are filled
// asynchronously and awaited in order. The whole warp must call `fill` and `await`.
#pragma once
#include <common.cuh>

// Each lane copies 16 bytes at a time with cp.async.
template <int STAGES, int COUNT, int BYTES>
struct LaneRing {
  static constexpr int COPY_GROUPS = 1;  // A fill closes this many groups.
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

#ifdef BULK_COPIES
// From sm_90 on, TMA copies a whole piece in one instruction.
template <int STAGES, int COUNT, int BYTES>
struct BulkRing {
  static constexpr int COPY_GROUPS = 0;
  u32 stages, barriers, lap = 0;
  u64 read_once = evict_first_policy();  // Weights leave L2 first, so activations stay there.

  DEVICE BulkRing(char* memory, char* barrier_memory)
      : stages(shared_address(memory)), barriers(shared_address(barrier_memory)) {
    if (lane_index() == 0) {
      UNROLLED for (int stage = 0; stage < STAGES; ++stage) make_copy_barrier(barriers + 8 * stage);
      publish_copy_barriers();
    }
    __syncwarp();
  }

  DEVICE void fill(int stage, const char* const (&sources)[COUNT], int offset, bool wanted) const {
    if (!wanted || lane_index() != 0) return;
    const u32 barrier = barriers + 8 * stage;
    expect_bytes<COUNT * BYTES>(barrier);
    UNROLLED for (int r = 0; r < COUNT; ++r)
      copy_bulk<BYTES>(stages + (stage * COUNT + r) * BYTES, sources[r] + offset, barrier, read_once);
  }
  DEVICE void await(int stage) {
    await_lap(barriers + 8 * stage, lap);
    lap ^= stage == STAGES - 1;
  }
};
#endif
