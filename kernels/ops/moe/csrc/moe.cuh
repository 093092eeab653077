// What the two kernels for the experts' products share. `routing.cu` describes pairs and jobs.
//
// A block takes one job and a few units of its expert. A unit is two tiles, its sides: a tile of the gate and the same
// tile of up, which may differ in type; or two neighbouring tiles of down.
#pragma once
#include <formats.cuh>

template <bool GATED>
struct ExpertProduct {
  const Half* x;  // GATED: a line for each row; otherwise for each pair
  void* out;      // a line for each pair. GATED: activations in half precision; otherwise float32
  const int *owners, *members;
  const char *first_weights, *second_weights;
  const float *first_scales, *second_scales;  // one for each expert, or null
  int rows, columns;                          // of one expert
  int pairs_a_line;
  float slope, cubic, limit;  // of the activation

  DEVICE int units() const { return rows / (GATED ? 16 : 32); }
  DEVICE const Half* input(int pair) const { return x + size_t(pair / pairs_a_line) * columns; }

  // Past the last unit, any will do: `store` drops the result.
  template <class Format>
  DEVICE const char* tile(int expert, int unit, int side) const {
    unit = min(unit, units() - 1);
    const size_t index = size_t(expert) * (rows / 16) + (GATED ? unit : 2 * unit + side);
    return (side ? second_weights : first_weights) + index * pieces_in<Format>(columns) * Format::BYTES;
  }

  DEVICE float2 scales(int expert) const {
    return {first_scales ? first_scales[expert] : 1.f, second_scales ? second_scales[expert] : 1.f};
  }

  // Both sides' sums for eight of the job's members, which begin at `octet`.
  DEVICE void store(const float (&first)[4], const float (&second)[4], float2 scale, int unit, const int* octet) const {
    if (unit >= units()) return;
    UNROLLED for (int j = 0; j < 2; ++j) {
      const int pair = octet[lane_index() % 4 * 2 + j];
      if (pair >= 0) UNROLLED for (int lower = 0; lower < 2; ++lower) {
        const float a = first[2 * lower + j] * scale.x, b = second[2 * lower + j] * scale.y;
        const size_t place = size_t(pair) * rows + unit * (GATED ? 16 : 32) + 8 * lower + lane_index() / 4;
        if (GATED) static_cast<Half*>(out)[place] = Half(narrow(activate(a, b), 0));
        else static_cast<float*>(out)[place] = a, static_cast<float*>(out)[place + 16] = b;
      }
    }
  }

  DEVICE float activate(float gate, float up) const {
    gate = fminf(gate, limit), up = fmaxf(fminf(up, limit), -limit);
    return __fdividef(gate, 1 + power_of_two(-1.44269504f * gate * (slope + cubic * gate * gate))) * up;
  }
};

// A group of 32 columns, of a tile and of eight inputs.
DEVICE void multiply_group(float (&sums)[4], const Half2 (&weights)[2][4], uint4 inputs) {
  const auto& [top, bottom] = weights;
  mma(sums, top[0], bottom[0], top[1], bottom[1], inputs.x, inputs.y);
  mma(sums, top[2], bottom[2], top[3], bottom[3], inputs.z, inputs.w);
}

// The launch arguments are the fields of ExpertProduct.
template <class Method, class... Fields>
DEVICE void expert_matmul(Fields... fields) {
  let_next_kernel_start();
  await_earlier_kernels();  // Until then it is not known which weights are wanted.
  const typename Method::Product product{fields...};
  Method::run(product);
}
