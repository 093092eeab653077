// Vectors of 32-bit lanes. Everything that depends on the instruction set is in this file.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(TANDEM_PORTABLE)
#elif defined(__AVX512F__) && defined(__AVX512BW__)
#define USE_AVX512
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define USE_AVX2
#elif defined(__aarch64__)
#define USE_NEON
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))
#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

#if defined(USE_AVX512)
#include <immintrin.h>
#define X86(name) _mm512_##name
using Register = __m512i;
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(USE_AVX2)
#include <immintrin.h>
#define X86(name) _mm256_##name
using Register = __m256i;
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(USE_NEON)
#include <arm_neon.h>
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef uint8_t Bytes __attribute__((vector_size(LANES)));

template <class T>
INLINE T load(const void* from) {
    T value;
    memcpy(&value, from, sizeof value);
    return value;
}

// The lanes past `count` are zero.
template <class T>
INLINE T load(const void* from, int64_t count) {
    if (count >= LANES) return load<T>(from);
    T value{};
    memcpy(&value, from, count * sizeof(T) / LANES);
    return value;
}

template <class T>
INLINE void store(void* to, T value, int64_t count = LANES) {
    if (count >= LANES) memcpy(to, &value, sizeof value);
    else memcpy(to, &value, count * sizeof(T) / LANES);
}

// Keeps a value in a register. GCC would otherwise load it from memory for each use.
INLINE Floats in_register(Floats value) {
#if defined(X86)
    asm("" : "+v"(value));
#endif
    return value;
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Floats to_floats(Floats values) { return values; }
INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
INLINE Floats to_floats(Words values) { return to_floats((Ints)values); }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// The compiler must not fuse these by itself, because it could choose differently for different batch sizes.
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(X86)
    return X86(fmadd_ps)(a, b, c);
#elif defined(USE_NEON)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

INLINE Words widen(Halves values) {
#if defined(USE_AVX512)
    return (Words)_mm512_cvtepu16_epi32((__m256i)values);
#elif defined(USE_AVX2)
    return (Words)_mm256_cvtepu16_epi32((__m128i)values);
#else
    return __builtin_convertvector(values, Words);
#endif
}

INLINE Words widen(Bytes values) {
#if defined(USE_AVX512)
    return (Words)_mm512_cvtepu8_epi32((__m128i)values);
#elif defined(USE_AVX2)
    return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)values));
#else
    return __builtin_convertvector(values, Words);
#endif
}

// Replaces each byte of `indices`, which is below 16, by that byte of the table.
#if defined(X86) || defined(USE_NEON)
INLINE Words look_up(const uint32_t (&table)[4], Words indices) {
    Words repeated;
    UNROLL for (int i = 0; i < LANES; i++) repeated[i] = table[i % 4];
#if defined(X86)
    return (Words)X86(shuffle_epi8)((Register)repeated, (Register)indices);
#else
    return (Words)vqtbl1q_u8((uint8x16_t)repeated, (uint8x16_t)indices);
#endif
}
#else
__attribute__((noinline, pure)) inline Words look_up(const uint32_t (&table)[4], Words indices) {
    uint8_t bytes[sizeof indices];
    memcpy(bytes, &indices, sizeof bytes);
    for (uint8_t& byte : bytes) byte = reinterpret_cast<const uint8_t*>(table)[byte];
    return load<Words>(bytes);
}
#endif

INLINE Words gather(const uint32_t* table, Words indices) {
#if defined(USE_AVX512)
    return (Words)_mm512_i32gather_epi32((Register)indices, table, 4);
#elif defined(USE_AVX2)
    return (Words)_mm256_i32gather_epi32((const int*)table, (Register)indices, 4);
#else
    return Words{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
#endif
}

INLINE Floats to_floats(Halves values) {
#if defined(USE_AVX512)
    return _mm512_cvtph_ps((__m256i)values);
#elif defined(USE_AVX2)
    return _mm256_cvtph_ps((__m128i)values);
#elif defined(USE_NEON)
    return vcvt_f32_f16((float16x4_t)values);
#else
    Words size = widen(values) & 0x7fff, sign = widen(values) >> 15 << 31;
    Words normal = (size << 13) + (112 << 23), subnormal = (Words)(to_floats(size) * 0x1p-24f);
    return (Floats)(sign | (size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal | 0x7f800000));
#endif
}

INLINE Halves to_halves(Floats values) {
#if defined(USE_AVX512)
    return (Halves)_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
#elif defined(USE_AVX2)
    return (Halves)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
#elif defined(USE_NEON)
    return (Halves)vcvt_f16_f32(values);
#else
    Words size = (Words)values & 0x7fffffff, sign = (Words)values >> 31 << 15;
    Words normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    Words subnormal = (Words)((Floats)size + 0.5f) & 0x7ff;  // Floats next to 0.5 are 2^-24 apart.
    Words beyond = 0x7c00 | ((Words)(size > 0x7f800000) & 0x200);
    return __builtin_convertvector(sign | (size < 113 << 23 ? subnormal : size < 143 << 23 ? normal : beyond), Halves);
#endif
}

// add_dot adds to each lane the dot product of its four signed bytes of `codes` with the four bytes of `x`, which lie
// within ±127. Unless SIGNED, no code is negative. If SIGNED, each code counts as DOT_BIAS more than it is.
#if defined(X86) && (defined(__AVX512VNNI__) || (defined(USE_AVX2) && defined(__AVXVNNI__)))
constexpr int DOT_BIAS = 128;
template <bool SIGNED>
INLINE Ints add_dot(Ints sums, Words codes, int32_t x) {
    if (SIGNED) codes ^= 0x80808080;
    return (Ints)X86(dpbusd_epi32)((Register)sums, (Register)codes, X86(set1_epi32)(x));
}
#elif defined(X86)
constexpr int DOT_BIAS = 0;
template <bool SIGNED>
INLINE Ints add_dot(Ints sums, Words codes, int32_t x) {
    Register left = (Register)codes, right = X86(set1_epi32)(x);
    if (SIGNED) {  // The instruction wants one side unsigned, and a bias would overflow its 16-bit sums.
#if defined(USE_AVX512)
        right = _mm512_mask_sub_epi8(right, _mm512_movepi8_mask(left), Register{}, right);
#else
        right = _mm256_sign_epi8(right, left);
#endif
        left = X86(abs_epi8)(left);
    }
    return sums + (Ints)X86(madd_epi16)(X86(maddubs_epi16)(left, right), X86(set1_epi16)(1));
}
#else
constexpr int DOT_BIAS = 0;
template <bool SIGNED>
INLINE Ints add_dot(Ints sums, Words codes, int32_t x) {
#if defined(USE_NEON) && defined(__ARM_FEATURE_DOTPROD)
    return vdotq_s32(sums, (int8x16_t)codes, (int8x16_t)vdupq_n_s32(x));
#else
    Shorts left = (Shorts)codes, right = (Shorts)(x + Ints{});
    Ints pairs = (Ints)((left << 8 >> 8) * (right << 8 >> 8) + (left >> 8) * (right >> 8));
    return sums + (pairs << 16 >> 16) + (pairs >> 16);
#endif
}
#endif

// Interleaves the lanes of `a` and `b`, starting from lane FIRST of each.
template <int FIRST, int... I>
INLINE Floats zip(Floats a, Floats b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, (FIRST + I / 2 + I % 2 * LANES)...);
#else
    return __builtin_shuffle(a, b, Ints{(FIRST + I / 2 + I % 2 * LANES)...});
#endif
}

constexpr auto EACH_LANE = std::make_integer_sequence<int, LANES>();

INLINE void transpose(Floats (&square)[LANES]) {
    UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
        Floats next[LANES];
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            next[2 * i] = zip<0>(square[i], square[i + LANES / 2], EACH_LANE);
            next[2 * i + 1] = zip<LANES / 2>(square[i], square[i + LANES / 2], EACH_LANE);
        }
        UNROLL for (int i = 0; i < LANES; i++) square[i] = next[i];
    }
}

template <class Combine>
INLINE float reduce(Floats values, Combine combine) {
    UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++)
        values = combine(zip<0>(values, values, EACH_LANE), zip<LANES / 2>(values, values, EACH_LANE));
    return values[0];
}

INLINE float total(Floats values) { return reduce(values, [](Floats a, Floats b) { return a + b; }); }
INLINE float largest(Floats values) { return reduce(values, [](Floats a, Floats b) { return larger(a, b); }); }

// Adding this to a small float rounds it to an integer, which is left in the sum's low bits.
constexpr float ROUNDER = 0x1.8p23f;

// Returns e^x to a few units in the last place. The result is zero below -87, and stops growing above 88.
INLINE Floats exponential(Floats x) {
    x = x > 88.0f ? splat(88.0f) : x;
    Floats shifted = multiply_add(x, splat(1.44269504f), splat(ROUNDER)), twos = shifted - ROUNDER;
    // ln 2 is split in two parts. The first is short enough for its product to be exact.
    Floats rest = multiply_add(twos, splat(-1.42860677e-6f), multiply_add(twos, splat(-0x1.62e4p-1f), x));
    constexpr float TAYLOR[] = {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1, 1};
    Floats series = splat(1 / 5040.0f);
    UNROLL for (int i = 0; i < 7; i++) series = multiply_add(series, rest, splat(TAYLOR[i]));
    return x < -87.0f ? Floats{} : series * (Floats)(((Words)shifted + 127) << 23);
}

constexpr int64_t divide_up(int64_t count, int64_t by) { return (count + by - 1) / by; }
