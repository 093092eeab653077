// A block's loop over K. Its warps have TILES tiles each and advance together, so that they share their inputs. Shared
// memory holds two slots of inputs, then each warp's ring of weights, then the rings' barriers.
#pragma once
#include <formats.cuh>
#include <ring.cuh>

// Gives the piece that follows another, where split s has every SPLITS-th piece from s on. The splits follow each other
// unless SPLIT_K gives each a block of its own.
template <int SPLITS, bool SPLIT_K>
struct SplitOrder {
  int pieces;

  DEVICE int operator()(int piece) const {
    if (SPLIT_K || piece + SPLITS < pieces) return piece + SPLITS;
    return piece % SPLITS + 1 < SPLITS ? piece % SPLITS + 1 : pieces;
  }
};

template <template <int, int, int> class Ring, int WARPS, int TILES, int STAGES, int WARP_BYTES, int SLOT_BYTES>
struct Sweep {
  struct Nothing {
    DEVICE void operator()() const {}
  };

  // Visits `piece`, `next(piece)` and so on, while those are below `pieces`. The whole block calls
  // `copy_inputs(slot, piece)`, which starts copies, and later `use(the warp's pieces, slot, piece)`. In between, each
  // thread calls `landed()` when its own copies have finished.
  template <class Format, class Next, class CopyInputs, class Use, class Landed = Nothing>
  static DEVICE void along(const char* weights, int first_tile, int tiles, int pieces, int piece, int ahead, Next next,
                           CopyInputs copy_inputs, Use use, Landed landed = {}) {
    static_assert(STAGES * TILES * Format::BYTES <= WARP_BYTES);
    using Weights = Ring<STAGES, TILES, Format::BYTES>;
    char* const rings = shared_memory + 2 * SLOT_BYTES;
    char* const staged = rings + warp_index() * WARP_BYTES;
    Weights ring(staged, rings + WARPS * WARP_BYTES + warp_index() * 8 * STAGES);
    const char* starts[TILES];
    UNROLLED for (int r = 0; r < TILES; ++r) starts[r] = weights + size_t(min(first_tile + r, tiles - 1)) * pieces * Format::BYTES;
    int unfetched = piece;
    const auto fetch_weights = [&](int stage) {
      ring.fill(stage, starts, unfetched * Format::BYTES, unfetched < pieces);
      if (unfetched < pieces) unfetched = next(unfetched);
    };
    const auto fetch_inputs = [&](int slot, int wanted) {
      if (wanted < pieces) copy_inputs(shared_memory + slot * SLOT_BYTES, wanted);
      close_copy_group();
    };
    UNROLLED for (int stage = 0; stage < STAGES; ++stage) fetch_weights(stage);
    if (lane_index() == 0)
      for (int early = unfetched; early < pieces && ahead--; early = next(early))
        UNROLLED for (int r = 0; r < TILES; ++r) prefetch<Format::BYTES>(starts[r] + early * Format::BYTES);
    await_earlier_kernels();
    fetch_inputs(0, piece);
    await_copy_groups<0>();

    for (int stage = 0, slot = 0; piece < pieces; piece = next(piece), stage = stage + 1 == STAGES ? 0 : stage + 1, slot ^= 1) {
      ring.await(stage);
      await_copy_groups<Weights::COPY_GROUPS>();  // Only a fill has come since this piece's inputs.
      landed();
      __syncthreads();  // They are all here, and no warp still reads the other slot.
      fetch_inputs(slot ^ 1, next(piece));
      Format held[TILES];
      UNROLLED for (int r = 0; r < TILES; ++r) held[r].open(staged + (stage * TILES + r) * Format::BYTES);
      use(held, shared_memory + slot * SLOT_BYTES, piece);
      __syncwarp();
      fetch_weights(stage);
    }
  }
};
