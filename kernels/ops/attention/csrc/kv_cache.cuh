// Reads and writes a q8_0 or q4_0 KV cache, in the layout that `kv_cache.py` describes.
#pragma once
#include <formats.cuh>

// One KV head's keys, or its values, in one page.
template <int SIZE, int BITS>
struct CacheSide {
  static constexpr int CODE_BYTES = SIZE * BITS / 8, SCALE_BYTES = BITS < 16 ? SIZE / 16 : 0;  // Both are per token.
  static constexpr int SCALES_AT = PAGE_TOKENS * CODE_BYTES, BYTES = SCALES_AT + PAGE_TOKENS * SCALE_BYTES;

  // The whole warp must call this.
  static DEVICE void write(char* side, int token, const float* entry) {
    const int lane = lane_index();
    char* codes = side + token * CODE_BYTES;
    UNROLLED for (int group = 0; group < SIZE / 32; ++group) {
      const float x = entry[32 * group + lane], highest = warp_reduce(x, Max()), lowest = -warp_reduce(-x, Max());
      const float peak = highest >= -lowest ? highest : lowest, step = BITS == 8 ? fabsf(peak) / 127 : peak / -8;
      const float scaled = step ? x * (1 / step) : 0;
      if (BITS == 8) {
        codes[32 * group + lane] = char(int(roundf(scaled)));
      } else {
        const u32 word = warp_reduce<8>(u32(min(15, int(scaled + 8.5f)) & 15) << (lane % 8 / 2 * 4 + lane % 2 * 16), Sum());
        if (lane % 8 == 0) at<u32>(codes, 4 * group + lane / 8) = word;
      }
      if (lane == 0) at<Half>(side + SCALES_AT + token * SCALE_BYTES, group) = Half(narrow(step, 0));
    }
  }

  // Eight values, as they are stored.
  struct Eight {
    uint2 words;
    Half2 step;
  };
  static DEVICE uint2 load_codes(const char* codes, int index) { return BITS == 8 ? at<uint2>(codes, index) : uint2{at<u32>(codes, index), 0}; }
  static DEVICE Eight load(const char* codes, const char* scales, int index) {
    // NVRTC 13.0 crashes if the conditional of `load_codes` stands inside the braces below.
    const uint2 words = load_codes(codes, index);
    return {words, at<Half>(scales, index / 4)};
  }
  static DEVICE uint4 read(const char* codes, const char* scales, int index) { return dequantise(load(codes, scales, index)); }

  static DEVICE uint4 dequantise(Eight eight) { return scaled(eight.words, splat(eight.step, 0)); }

  // Returns four pairs of codes, each multiplied by the pair `step`.
  static DEVICE uint4 scaled(uint2 words, Half2 step) {
    Half2 v[4];
    UNROLLED for (int p = 0; p < 4; ++p) {
      const int up = p % 2 * 4;
      const Half2 base = up ? TWO_64 : TWO_1024;
      v[p] = multiply(BITS == 8 ? byte_pair((p < 2 ? words.x : words.y) ^ 0x80808080, p % 2, 128)
                                : subtract(mask_or(words.x >> p / 2 * 8, 0x000f000f << up, base), base + (0x80008 << up)),
                      step);
    }
    return {v[0], v[1], v[2], v[3]};
  }
};
