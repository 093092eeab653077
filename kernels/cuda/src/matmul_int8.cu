// A prefill's product on the integer tensor cores. The weights' codes are used as they are; the inputs are rounded to
// signed bytes, with a scale for each group of 32. Every group's integer sum is scaled in float32.
#include <product.cuh>
#include <sweep.cuh>

// Eight tokens' inputs to a chunk.
struct Record {
  uint4 codes[32];   // lane (g, t): token g's two words of each group
  float4 scales[4];  // lane t: tokens 2t and 2t + 1, of each group
  Half2 means[8];    // token g: of each group's rounded values, for the weights' offsets
};

// A lane's eight columns of a group are two words, in the order that masks take them out of a word of nibbles.
DEVICE uint2 in_nibble_order(u32 first, u32 last) { return {__byte_perm(first, last, 0x5140), __byte_perm(first, last, 0x7362)}; }

// Where each 16 columns have a scale, lanes trade words so that the first words hold the first 16.
DEVICE uint2 by_side(uint2 words) {
  const bool first = lane_index() % 4 < 2;
  const u32 traded = __shfl_xor_sync(~0u, first ? words.y : words.x, 2);
  return {first ? words.x : traded, first ? traded : words.y};
}

// A warp for each record. They are [octets, chunks], with zeros past the last column.
template <int SIDES, int WARPS>
DEVICE void quantise(const Half* x, Record* records, int tokens, int columns, int chunks) {
  let_next_kernel_start();
  await_earlier_kernels();
  const int lane = lane_index(), g = lane / 4, chunk = blockIdx.y * WARPS + warp_index();
  if (chunk >= chunks) return;
  Record& record = records[size_t(blockIdx.x) * chunks + chunk];
  x += size_t(min(int(blockIdx.x) * 8 + g, tokens - 1)) * columns;
  uint2 codes[2];
  float means[2];
  UNROLLED for (int group = 0; group < 2; ++group) {
    const int column = 64 * chunk + 32 * group + lane % 4 * 8;
    const uint4 v = column < columns ? at<uint4>(x + column) : uint4{};
    const Half2 pairs[4] = {v.x, v.y, v.z, v.w};
    float peak = 0, total = 0;
    UNROLLED for (int i = 0; i < 8; ++i) peak = fmaxf(peak, fabsf(widen(pairs[i / 2], i % 2)));
    peak = warp_reduce<4>(peak, Max());
    const float scale = peak * (1.f / 127), steps = peak > 0 ? __fdividef(127, peak) : 0;
    u32 words[2] = {};
    UNROLLED for (int i = 0; i < 8; ++i) {
      const float code = rintf(widen(pairs[i / 2], i % 2) * steps);
      total += code, words[i / 4] |= u32(int(code) & 255) << i % 4 * 8;
    }
    codes[group] = in_nibble_order(words[0], words[1]);
    if (SIDES == 2) codes[group] = by_side(codes[group]);
    means[group] = warp_reduce<4>(total, Sum()) * scale * (1.f / 32);
    if (lane % 4 == 0) at<float>(&record.scales[g / 2], 2 * group + g % 2) = scale;
  }
  record.codes[lane] = {codes[0].x, codes[0].y, codes[1].x, codes[1].y};
  if (lane % 4 == 0) record.means[g] = narrow(means[0], means[1]);
}

using Words = uint2[2][2];  // group, row g or g + 8

template <int HIGH>
DEVICE void read_bytes(Nibbles<HIGH>, const char* chunk, Words& out) {
  const auto [low, high] = Nibbles<HIGH>::planes(chunk);
  const u32 words[4] = {low.x, low.y, low.z, low.w};
  UNROLLED for (int group = 0; group < 2; ++group) UNROLLED for (int row = 0; row < 2; ++row) {
    u32 bytes[2];
    UNROLLED for (int up = 0; up < 2; ++up) {
      bytes[up] = words[2 * group + row] >> 4 * up & 0x0f0f0f0f;
      if (HIGH) UNROLLED for (int odd = 0; odd < 2; ++odd) {
        const u32 plane = HIGH == 2 && group ? high.y : high.x;
        const int from = Nibbles<HIGH>::high_bit(group, row, odd) + 4 * up;
        bytes[up] = mask_or(moved(plane, from, 4 + 8 * odd), ((1 << HIGH) - 1) * 0x00100010 << 8 * odd, bytes[up]);
      }
    }
    out[group][row] = {bytes[0], bytes[1]};
  }
}

DEVICE void read_bytes(Bytes, const char* chunk, Words& out) {
  UNROLLED for (int group = 0; group < 2; ++group) {
    const uint4 v = at<uint4>(chunk, 32 * group + lane_index());
    out[group][0] = in_nibble_order(v.x, v.y), out[group][1] = in_nibble_order(v.z, v.w);
  }
}

// A chunk of a tile, ready to multiply.
template <int SIDES>
struct Operands {
  // Added to this float's bits, an integer sum is added to its value. That spares a slow conversion.
  static constexpr u32 START_BITS = 0x4b400000;
  static constexpr float START = 12582912;
  Words codes;
  float scales[2][2][SIDES], starts[2][2];

  template <class Codes, int CHUNKS, int ZERO, class Scales>
  DEVICE void read(const Scaled<Chunks<Codes, CHUNKS, ZERO>, Scales>& piece, int chunk) {
    const auto centred = [](u32 bytes) { return ZERO ? bytes + (128 - ZERO) * 0x01010101u ^ 0x80808080 : bytes; };
    read_bytes(Codes(), piece.codes.piece + chunk * Codes::CHUNK_BYTES, codes);
    UNROLLED for (int row = 0; row < 2; ++row) {
      Half2 scale, offset;
      piece.rows[row].of(chunk, scale, offset);
      UNROLLED for (int group = 0; group < 2; ++group) {
        uint2& words = codes[group][row];
        words = {centred(words.x), centred(words.y)};
        if (SIDES == 2) words = by_side(words);
        starts[group][row] = 0;
      }
      UNROLLED for (int side = 0; side < SIDES; ++side) {
        const Half2 pair = SIDES == 2 ? from_lane(scale, lane_index() / 4 * 4 + 2 * side) : scale;
        UNROLLED for (int group = 0; group < 2; ++group)
          starts[group][row] -= START * (scales[group][row][side] = widen(pair, group));
      }
    }
  }

  DEVICE void add_to(float (&c)[4], int group, uint2 x, float2 x_scales) const {
    const auto& [top, bottom] = codes[group];
    u32 d[SIDES][4];
    if constexpr (SIDES == 1) mma_bytes(d[0], START_BITS, top.x, bottom.x, top.y, bottom.y, x.x, x.y);
    else mma_bytes(d[0], START_BITS, top.x, bottom.x, x.x), mma_bytes(d[1], START_BITS, top.y, bottom.y, x.y);
    UNROLLED for (int i = 0; i < 4; ++i) {
      float sum = starts[group][i / 2];
      UNROLLED for (int side = 0; side < SIDES; ++side) sum = fmaf(__uint_as_float(d[side][i]), scales[group][i / 2][side], sum);
      c[i] = fmaf(sum, i % 2 ? x_scales.y : x_scales.x, c[i]);
    }
  }
};

template <template <int, int, int> class Ring, int WARPS, int TILES, int OCTETS, int STAGES, int WARP_BYTES, int SLOT_BYTES,
          int GATED, int SIDES>
struct Int8 {
  static constexpr int BLOCK_TILES = WARPS * TILES;
  const Record* records;
  int columns, ahead;

  template <class Format>
  DEVICE void run(const char* weights, int first_tile, const Outputs& out) const {
    constexpr int CHUNKS = Format::CHUNKS, OCTET_BYTES = CHUNKS * sizeof(Record);
    static_assert(OCTETS * OCTET_BYTES <= SLOT_BYTES);
    // The blocks that run together cover a few tokens and a few rows, so that L2 holds what they share.
    const int first_octet = (blockIdx.z * gridDim.x + blockIdx.x) * OCTETS, octets = (out.tokens + 7) / 8;
    if (first_octet >= octets) return await_earlier_kernels();
    const int lane = lane_index(), pieces = pieces_in<Format>(columns);
    first_tile += warp_index() * TILES;
    float sums[TILES][OCTETS][4] = {};

    const auto copy_inputs = [&](char* slot, int piece) {
      UNROLLED for (int first = 0; first < OCTETS; first += WARPS)
        if (const int o = first + warp_index(); o < OCTETS) {
          const Record* from = records + (size_t(min(first_octet + o, octets - 1)) * pieces + piece) * CHUNKS;
          UNROLLED for (int i = 0; i < OCTET_BYTES; i += 512)
            if (const int byte = i + 16 * lane; i + 512 <= OCTET_BYTES || byte < OCTET_BYTES)
              copy_async(slot + o * OCTET_BYTES + byte, reinterpret_cast<const char*>(from) + byte);
        }
    };
    const auto use = [&](const Format (&held)[TILES], const char* slot, int) {
      const Record* inputs = reinterpret_cast<const Record*>(slot);
      UNROLLED for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        Operands<SIDES> a[TILES];
        UNROLLED for (int r = 0; r < TILES; ++r) a[r].read(held[r], chunk);
        UNROLLED for (int o = 0; o < OCTETS; ++o) {
          const uint4 x = inputs[o * CHUNKS + chunk].codes[lane];
          const float4 scales = inputs[o * CHUNKS + chunk].scales[lane % 4];
          UNROLLED for (int r = 0; r < TILES; ++r) {
            a[r].add_to(sums[r][o], 0, {x.x, x.y}, {scales.x, scales.y});
            a[r].add_to(sums[r][o], 1, {x.z, x.w}, {scales.z, scales.w});
          }
        }
      }
      UNROLLED for (int r = 0; r < TILES; ++r) add_offsets(sums[r], held[r], inputs);
    };
    Sweep<Ring, WARPS, TILES, STAGES, WARP_BYTES, SLOT_BYTES>::template along<Format>(
        weights, first_tile, out.tiles(), pieces, 0, ahead, [](int piece) { return piece + 1; }, copy_inputs, use);

    UNROLLED for (int r = 0; r < TILES; ++r) UNROLLED for (int o = 0; o < OCTETS; ++o)
      out.store<GATED>(sums[r][o], 1, first_tile + r, 8 * (first_octet + o));
  }

  // A piece's offsets times its inputs' sums are one small product, of which lane t holds chunk t.
  template <class Codes, class Scales>
  static DEVICE void add_offsets(float (&sums)[OCTETS][4], const Scaled<Codes, Scales>& piece, const Record* inputs) {
    if constexpr (Scales::OFFSETS) {
      constexpr Half2 TWO_32 = 0x50005000;
      const int t = lane_index() % 4, chunk = t % Scales::CHUNKS;
      Half2 scale, offsets[2];
      UNROLLED for (int row = 0; row < 2; ++row) {
        piece.rows[row].of(chunk, scale, offsets[row]);
        offsets[row] = multiply(offsets[row], t == chunk ? TWO_32 : 0);
      }
      UNROLLED for (int o = 0; o < OCTETS; ++o)
        mma(sums[o], offsets[0], offsets[1], inputs[o * Scales::CHUNKS + chunk].means[lane_index() / 4]);
    }
  }
};
