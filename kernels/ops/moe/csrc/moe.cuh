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
  int pairs_per_input;
  float slope, cubic, limit;  // These define the activation.

  DEVICE int units() const { return rows / (GATED ? 16 : 32); }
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
  DEVICE void store(const float (&first)[4], const float (&second)[4], float2 scale, int unit, const int* token_tile) const {
    if (unit >= units()) return;
    UNROLLED for (int j = 0; j < 2; ++j) {
      const int pair = token_tile[lane_index() % 4 * 2 + j];
      if (pair >= 0) UNROLLED for (int lower = 0; lower < 2; ++lower) {
        const float a = first[2 * lower + j] * scale.x, b = second[2 * lower + j] * scale.y;
        const size_t place = size_t(pair) * rows + unit * (GATED ? 16 : 32) + 8 * lower + lane_index() / 4;
        if (GATED) static_cast<Half*>(out)[place] = Half(narrow(activate(a, b, slope, cubic, limit), 0));
        else static_cast<float*>(out)[place] = a, static_cast<float*>(out)[place + 16] = b;
      }
    }
  }
};

// The launch arguments are the fields of ExpertMatmul.
template <class Method, class... Fields>
DEVICE void expert_matmul(Fields... fields) {
  let_next_kernel_start();
  await_earlier_kernels();  // The routing decides which weights to fetch.
  const typename Method::Matmul matmul{fields...};
  Method::run(matmul);
}
