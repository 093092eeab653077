// Helpers for the two kernels of the experts' matmuls. `routing.cu` describes pairs and jobs.
//
// A block takes one job and a few units of its expert. A unit is two tiles, which are called its sides. They are either
// a tile of gate and the same tile of up, which may differ in format, or two neighbouring tiles of down.
#pragma once
#include <activation.cuh>
#include <matmul.cuh>

template <bool GATED>
struct ExpertMatmul {
  const Half* x;  // This has a row for each token if GATED, and otherwise for each pair.
  void* out;  // This has a row for each pair. It holds float16 activations if GATED, and otherwise float32.
  const int *job_experts, *job_pairs;
  const char *first_weights, *second_weights;
  const float *first_scales, *second_scales;  // Each has a scale for every expert, or is null.
  int rows, columns;  // This is one expert's shape.
  int pairs_per_input, experts;
  float slope, cubic, limit;  // These define the activation.

  static constexpr int UNIT_ROWS = GATED ? 16 : 32;
  static constexpr bool IS_GATED = GATED, IS_POOLED = false;

  DEVICE int units() const { return rows / UNIT_ROWS; }
  DEVICE const Half* input(int pair) const { return x + size_t(pair / pairs_per_input) * columns; }

  // Past the last unit any tile will do, because `store` drops the result.
  template <class Format>
  DEVICE const char* tile(int expert, int unit, int side) const {
    unit = min(unit, units() - 1);
    const size_t index = size_t(expert) * (rows / 16) + (GATED ? unit : 2 * unit + side);
    return (side ? second_weights : first_weights) + index * pieces_in<Format>(columns) * Format::BYTES;
  }

  DEVICE float2 scales(int expert) const {
    return {first_scales ? first_scales[expert] : 1.f, second_scales ? second_scales[expert] : 1.f};
  }

  // Stores both sides' sums for eight of the job's pairs, which begin at `token_tile`.
  DEVICE void store(const float (&first)[4], const float (&second)[4], float2 scale, int, int unit, const int* token_tile) const {
    store_as(first, second, scale, unit, token_tile, [&](float a, float b, int) {
      return float2{GATED ? activate(a, b, slope, cubic, limit) : a, b};
    });
  }

  // `finish` takes both sides' scaled sums and the first side's row. It returns the activation, or two rows of down.
  template <class Finish>
  DEVICE void store_as(const float (&first)[4], const float (&second)[4], float2 scale, int unit, const int* token_tile, Finish finish) const {
    if (unit >= units()) return;
    UNROLLED for (int j = 0; j < 2; ++j) {
      const int pair = token_tile[lane_index() % 4 * 2 + j];
      if (pair >= 0) UNROLLED for (int lower = 0; lower < 2; ++lower) {
        const int row = unit * UNIT_ROWS + 8 * lower + lane_index() / 4;
        const float2 v = finish(first[2 * lower + j] * scale.x, second[2 * lower + j] * scale.y, row);
        const size_t place = size_t(pair) * rows + row;
        if (GATED) static_cast<Half*>(out)[place] = Half(narrow(v.x, 0));
        else static_cast<float*>(out)[place] = v.x, static_cast<float*>(out)[place + 16] = v.y;
      }
    }
  }
};

// The same with `ExpertBiases` of interface.py.
template <bool GATED>
struct BiasedMatmul : ExpertMatmul<GATED> {
  const float *first_biases, *second_biases;
  float up_offset;

  DEVICE void store(const float (&first)[4], const float (&second)[4], float2 scale, int expert, int unit, const int* token_tile) const {
    this->store_as(first, second, scale, unit, token_tile, [&](float a, float b, int row) {
      const int place = expert * this->rows + row;
      a += first_biases[place], b += second_biases[place + (GATED ? 0 : 16)];
      if (!GATED) return float2{a, b};
      const float limit = this->limit, up = fmaxf(fminf(b, limit), -limit) + up_offset;
      return float2{activate(fminf(a, limit), up, this->slope, this->cubic, -minus_infinity()), 0};
    });
  }
};

// The same for experts in a pool. The weights' pointers are those of its first slot.
template <class Base>
struct PooledMatmul : Base {
  const int* slots;
  const long long* offsets;
  // If this is not null, it marks the experts whose slots are still to be filled, from these weights in host memory.
  const int* missed;
  const char *first_stored, *second_stored;

  static constexpr bool IS_POOLED = true;

  template <class Format>
  DEVICE const char* tile(int expert, int unit, int side) const {
    return Base::template tile<Format>(0, unit, side) + offsets[slots[expert]];
  }

  // Returns null if the expert's slot has the tile.
  template <class Format>
  DEVICE const char* stored_tile(int expert, int unit, int side) const {
    if (!missed || !missed[expert]) return nullptr;
    const size_t offset = Base::template tile<Format>(expert, unit, side) - (side ? this->second_weights : this->first_weights);
    return (side ? second_stored : first_stored) + offset;
  }
};

// The launch arguments are the fields of the method's Matmul. The routing decides which weights to fetch, so gate and
// up must wait for it. They start down only then, so that it can prefetch its weights while they run. A pooled matmul
// does not prefetch, because an unwritten job may name an expert that has no slot.
template <class Method, class... Fields>
DEVICE void expert_matmul(Fields... fields) {
  using Matmul = typename Method::Matmul;
  const Matmul matmul{fields...};
  if (Matmul::IS_GATED) await_earlier_kernels();
  let_next_kernel_start();
  if constexpr (!Matmul::IS_GATED && !Matmul::IS_POOLED) Method::prefetch_weights(matmul);
  if (!Matmul::IS_GATED) await_earlier_kernels();
  Method::run(matmul);
}
