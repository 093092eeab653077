// The weight formats. To add one, describe it here and list it in FORMATS (matmul.h).
//
// A tile is LANES rows of a matrix, with their bytes interleaved field by field. So one load fetches the same field of
// every row, a row stays in its own lane from unpacking to result, and a tile is exactly as large as its rows were.
#pragma once

#include "simd.h"

#define TABLE const
#include "tables.h"  // codebooks.py generates this.

// The same block of every row of a tile. Offsets are those of the block in a row.
struct Block {
    const uint8_t* bytes;

    INLINE Words word(int at) const { return load<Words>(bytes + at * LANES); }
    INLINE Halves half(int at) const { return load<Halves>(bytes + at * LANES); }
    INLINE Words byte(int at) const { return widen(load<Bytes>(bytes + at * LANES)); }
    INLINE Floats real(int at) const { return to_floats(half(at)); }
    // Returns `bits` bits from each byte of a word, starting at bit `shift`.
    INLINE Words fields(int at, int shift, int bits) const {
        return word(at) >> shift & 0x01010101u * ((1 << bits) - 1);
    }
    // Returns element `index` of an array of `bits`-bit numbers, which starts at `at`.
    INLINE Words number(int at, unsigned index, int bits) const {
        return word(at + index * bits / 32 * 4) >> index * bits % 32 & ((1 << bits) - 1);
    }
};

// A block holds SIZE weights in BYTES bytes. Those in [WORDS_FROM, WORDS_TO) are 32-bit fields, the rest 16-bit,
// or 8-bit if BYTES is odd.
template <int SIZE_, int BYTES_, int WORDS_FROM_, int WORDS_TO_ = BYTES_>
struct Layout {
    static constexpr int SIZE = SIZE_, BYTES = BYTES_, WORDS_FROM = WORDS_FROM_, WORDS_TO = WORDS_TO_;
    static constexpr int GROUP = SIZE < 32 ? SIZE : 32;  // This many weights share a scale: 16 or 32, or 1 for floats.
    static constexpr bool SIGNED = false;  // If set, codes can be negative.
    static constexpr bool GATHERS = false;  // If set, table lookups and not shifts limit the speed of unpacking.

    // Returns the 32-bit field at an offset of a block, as a tile stores it.
    static INLINE uint32_t stored(uint32_t word, int) { return word; }
};

struct F32 : Layout<1, 4, 0> {
    static INLINE Floats value(Block b) { return (Floats)b.word(0); }
};

struct F16 : Layout<1, 2, 2> {
    static INLINE Floats value(Block b) { return b.real(0); }
};

struct BF16 : Layout<1, 2, 2> {
    static INLINE Floats value(Block b) { return (Floats)(widen(b.half(0)) << 16); }
};

// `bits` holds the seven bits of exponent and mantissa.
INLINE Floats e4m3(Words bits) {
    return (Ints)bits < 8 ? to_floats(bits) * 0x1p-9f : (Floats)((bits << 20) + (120 << 23));
}

struct F8_E4M3 : Layout<1, 1, 1> {
    static INLINE Floats value(Block b) {
        Words size = b.byte(0) & 127, not_a_number = (Words)(size == 127);
        return (Floats)((Words)e4m3(size) | (b.byte(0) ^ size) << 24 | not_a_number);
    }
};

// In a quantised type, weight = code * scale + offset. `scaling` gives the last two for group g of a block, and
// `codes` gives that group's codes i to i + 3, a byte each.
struct Scaling {
    Floats scale, offset;
};

INLINE Scaling centred(Floats scale, float zero) { return {scale, scale * -zero}; }
INLINE Words nibbles(Block b, int at, int i) { return b.fields(at + i % 16, i / 16 * 4, 4); }
// The product puts copies of four bits seven apart, which brings each to bit 4 of its own byte.
INLINE Words fifth_bits(Block b, int at, int i) { return (b.word(at) >> i & 15) * 0x02040810 & 0x10101010; }

// Swaps the bits under `mask` with those `distance` above them.
INLINE uint32_t swap_bits(uint32_t word, uint32_t mask, int distance) {
    uint32_t differing = (word ^ word >> distance) & mask;
    return word ^ (differing | differing << distance);
}

struct Q2_0 : Layout<64, 18, 2> {
    // Each four codes in a row go to the same bits of a word's four bytes.
    static INLINE uint32_t stored(uint32_t word, int) { return swap_bits(swap_bits(word, 0x00cc00cc, 6), 0xf0f0, 12); }
    static INLINE Scaling scaling(Block b, int) { return centred(b.real(0), 1); }
    static INLINE Words codes(Block b, int g, int i) { return b.fields(2 + 8 * g + i / 16 * 4, i % 16 / 2, 2); }
};

struct Q4_0 : Layout<32, 18, 2> {
    static INLINE Scaling scaling(Block b, int) { return centred(b.real(0), 8); }
    static INLINE Words codes(Block b, int, int i) { return nibbles(b, 2, i); }
};

struct Q4_1 : Layout<32, 20, 4> {
    static INLINE Scaling scaling(Block b, int) { return {b.real(0), b.real(2)}; }
    static INLINE Words codes(Block b, int, int i) { return nibbles(b, 4, i); }
};

struct Q5_0 : Layout<32, 22, 2> {
    static INLINE Scaling scaling(Block b, int) { return centred(b.real(0), 16); }
    static INLINE Words codes(Block b, int, int i) { return nibbles(b, 6, i) | fifth_bits(b, 2, i); }
};

struct Q5_1 : Layout<32, 24, 4> {
    static INLINE Scaling scaling(Block b, int) { return {b.real(0), b.real(2)}; }
    static INLINE Words codes(Block b, int, int i) { return nibbles(b, 8, i) | fifth_bits(b, 4, i); }
};

struct Q8_0 : Layout<32, 34, 2> {
    static constexpr bool SIGNED = true;
    static INLINE Scaling scaling(Block b, int) { return {b.real(0), Floats{}}; }
    static INLINE Words codes(Block b, int, int i) { return b.word(2 + i); }
};

INLINE Words two_bits(Block b, int at, int g, int i) {
    return b.fields(at + g / 8 * 32 + g % 2 * 16 + i, g % 8 / 2 * 2, 2);
}

struct Q2_K : Layout<256, 84, 0, 80> {
    static constexpr int GROUP = 16;
    static INLINE Scaling scaling(Block b, int g) {
        return {b.real(80) * to_floats(b.number(0, 2 * g, 4)), -b.real(82) * to_floats(b.number(0, 2 * g + 1, 4))};
    }
    static INLINE Words codes(Block b, int g, int i) { return two_bits(b, 16, g, i); }
};

struct Q3_K : Layout<256, 110, 0, 108> {
    static constexpr int GROUP = 16;
    static INLINE Scaling scaling(Block b, int g) {
        Words step = b.number(96, g % 8 * 2 + g / 8, 4) | b.number(104, g % 4 * 4 + g / 4, 2) << 4;
        return centred(b.real(108) * to_floats(step - 32), 4);
    }
    static INLINE Words codes(Block b, int g, int i) {
        return two_bits(b, 32, g, i) | b.fields(g % 2 * 16 + i, g / 2, 1) << 2;
    }
};

INLINE Scaling six_bit_scaling(Block b, int g) {
    int shift = g % 4 * 8;
    Words scale = b.word(4) >> shift, minimum = b.word(8) >> shift, rest = b.word(12) >> shift;
    if (g >= 4) {
        scale = (rest & 15) | (scale >> 2 & 48);
        minimum = (rest >> 4 & 15) | (minimum >> 2 & 48);
    }
    return {b.real(0) * to_floats(scale & 63), -b.real(2) * to_floats(minimum & 63)};
}

struct Q4_K : Layout<256, 144, 4> {
    static INLINE Scaling scaling(Block b, int g) { return six_bit_scaling(b, g); }
    static INLINE Words codes(Block b, int g, int i) { return b.fields(16 + g / 2 * 32 + i, g % 2 * 4, 4); }
};

struct Q5_K : Layout<256, 176, 4> {
    static INLINE Scaling scaling(Block b, int g) { return six_bit_scaling(b, g); }
    static INLINE Words codes(Block b, int g, int i) {
        return b.fields(48 + g / 2 * 32 + i, g % 2 * 4, 4) | b.fields(16 + i, g, 1) << 4;
    }
};

struct Q6_K : Layout<256, 210, 0, 208> {
    static constexpr int GROUP = 16;
    static INLINE Scaling scaling(Block b, int g) {
        return centred(b.real(208) * to_floats((Ints)(b.word(192 + g / 4 * 4) << (24 - g % 4 * 8)) >> 24), 32);
    }
    static INLINE Words codes(Block b, int g, int i) {
        Words low = b.fields(g / 8 * 64 + g % 4 * 16 + i, g % 8 / 4 * 4, 4);
        return low | two_bits(b, 128, g, i) << 4;
    }
};

struct IQ4_NL : Layout<32, 18, 2> {
    static constexpr bool SIGNED = true;
    static INLINE Scaling scaling(Block b, int) { return {b.real(0), Floats{}}; }
    static INLINE Words codes(Block b, int, int i) { return look_up(IQ4_LEVELS, nibbles(b, 2, i)); }
};

struct IQ4_XS : Layout<256, 136, 4> {
    static constexpr bool SIGNED = true;
    static INLINE Scaling scaling(Block b, int g) {
        Words step = b.number(4, g, 4) | (widen(b.half(2)) >> 2 * g & 3) << 4;
        return {b.real(0) * to_floats(step - 32), Floats{}};
    }
    static INLINE Words codes(Block b, int g, int i) { return look_up(IQ4_LEVELS, nibbles(b, 8 + 16 * g, i)); }
};

// Unsigned codes multiply faster, so these small levels are raised by 12.
constexpr uint32_t raised(int word) { return ((FP4_LEVELS[word] & 0x7f7f7f7f) + 0x0c0c0c0c) & 0x7f7f7f7f; }
constexpr uint32_t FP4_CODES[] = {raised(0), raised(1), raised(2), raised(3)};

struct MXFP4 : Layout<32, 17, 1> {
    static INLINE Scaling scaling(Block b, int) {
        Words exponent = b.byte(0);  // The lowest two stand for subnormal floats.
        return centred((Floats)((Ints)exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23), 12);
    }
    static INLINE Words codes(Block b, int, int i) { return look_up(FP4_CODES, nibbles(b, 1, i)); }
};

struct NVFP4 : Layout<64, 36, 0> {
    static constexpr int GROUP = 16;
    static INLINE Scaling scaling(Block b, int g) {
        Words step = b.number(0, g, 8);
        return centred(step == 127 ? Floats{} : e4m3(step & 127) * 0.5f, 12);
    }
    static INLINE Words codes(Block b, int g, int i) {
        return look_up(FP4_CODES, b.fields(4 + 8 * g + i % 8, i / 8 * 4, 4));
    }
};

// In the types with a grid of magnitudes, a code is 64 more than its level.
template <int BYTES, int GROUP_>
struct Gridded : Layout<256, BYTES, 2> {
    static constexpr int GROUP = GROUP_;
    static constexpr bool GATHERS = true;

    static INLINE Scaling stepped(Block b, Words step, float unit) {
        return centred(b.real(0) * (to_floats(step) + 0.5f) * unit, 64);
    }
    // `signs` are those of the eight weights that i is among.
    static INLINE Words with_signs(Words magnitudes, Words signs, int i) {
        Words negative = (signs >> i % 8 & 15) * 0x00204081 & 0x01010101;
        return ((magnitudes | 0x40404040) ^ ((negative << 7) - negative)) + negative;
    }
    static INLINE Words of_eight(Words entry, Words signs, int i) {
        return with_signs(look_up(IQ2_LEVELS, entry >> i % 8 & 0x03030303), signs, i);
    }
    // Returns seven stored signs, and an eighth that makes their parity even.
    static INLINE Words completed(Words signs) {
        Words seven = signs & 127, parity = seven ^ seven << 4;
        parity ^= parity << 2;
        return seven | ((parity ^ parity << 1) & 128);
    }
};

struct IQ2_XXS : Gridded<66, 32> {
    static INLINE Scaling scaling(Block b, int g) { return stepped(b, b.word(6 + 8 * g) >> 28, 0.25f); }
    static INLINE Words codes(Block b, int g, int i) {
        Words signs = completed(b.word(6 + 8 * g) >> i / 8 * 7);
        return of_eight(gather(IQ2_XXS_GRID, b.number(2 + 8 * g, i / 8, 8)), signs, i);
    }
};

struct IQ2_XS : Gridded<74, 16> {
    static INLINE Scaling scaling(Block b, int g) { return stepped(b, b.number(66, g, 4), 0.25f); }
    static INLINE Words codes(Block b, int g, int i) {
        Words both = b.number(2 + 4 * g, i / 8, 16);
        return of_eight(gather(IQ2_XS_GRID, both & 511), completed(both >> 9), i);
    }
};

struct IQ2_S : Gridded<82, 16> {
    static INLINE Scaling scaling(Block b, int g) { return stepped(b, b.number(74, g, 4), 0.25f); }
    static INLINE Words codes(Block b, int g, int i) {
        int n = 2 * g + i / 8;
        return of_eight(gather(IQ2_S_GRID, b.number(2, n, 8) | b.number(66, n, 2) << 8), b.number(34, n, 8), i);
    }
};

struct IQ3_XXS : Gridded<98, 32> {
    static INLINE Scaling scaling(Block b, int g) { return stepped(b, b.word(66 + 4 * g) >> 28, 0.5f); }
    static INLINE Words codes(Block b, int g, int i) {
        Words signs = completed(b.word(66 + 4 * g) >> i / 8 * 7);
        return with_signs(gather(IQ3_XXS_GRID, b.number(2 + 8 * g, i / 4, 8)), signs, i);
    }
};

struct IQ3_S : Gridded<110, 32> {
    static INLINE Scaling scaling(Block b, int g) { return stepped(b, b.number(106, g, 4), 2); }
    static INLINE Words codes(Block b, int g, int i) {
        Words index = b.number(2 + 8 * g, i / 4, 8) | (b.number(66, g, 8) >> i / 4 & 1) << 8;
        return with_signs(gather(IQ3_S_GRID, index), b.number(74 + 4 * g, i / 8, 8), i);
    }
};

// A weight is a grid's -1, 0 or 1, plus or minus an eighth. A code counts eighths, and is 9 more than its level.
template <int BYTES, int WORDS_FROM, int GROUP_>
struct Ternary : Layout<256, BYTES, WORDS_FROM> {
    static constexpr int GROUP = GROUP_;
    static constexpr bool GATHERS = true;

    static INLINE Scaling stepped(Floats factor, Words step) { return centred(factor * to_floats(2 * step + 1) / 8, 9); }
    static INLINE Words shifted(Words index, Words minus, int i) {
        return (gather(IQ1_GRID, index) >> i % 8 & 0x03030303) << 3 | ((minus - 1) & 0x02020202);
    }
};

struct IQ1_S : Ternary<50, 2, 32> {
    static INLINE Scaling scaling(Block b, int g) { return stepped(b.real(0), b.number(34, g, 16) >> 12 & 7); }
    static INLINE Words codes(Block b, int g, int i) {
        Words high = b.number(34, g, 16);
        return shifted(b.number(2 + 4 * g, i / 8, 8) | (high >> i / 8 * 3 & 7) << 8, high >> 15, i);
    }
};

struct IQ1_M : Ternary<56, 0, 16> {
    static INLINE Scaling scaling(Block b, int g) {
        Words nibbles = (b.word(48) >> 12 & 0x000f000f) | (b.word(52) >> 4 & 0x0f000f00);
        Halves factor = __builtin_convertvector(nibbles | nibbles >> 12, Halves);
        return stepped(to_floats(factor), b.number(48, g / 4, 16) >> g % 4 * 3 & 7);
    }
    static INLINE Words codes(Block b, int g, int i) {
        Words high = b.number(32, 2 * g + i / 8, 4);
        return shifted(b.number(0, 2 * g + i / 8, 8) | (high & 7) << 8, high >> 3, i);
    }
};

// The group formats follow. `GroupFormat` in formats.py describes their blocks.
template <int SIZE>
struct Int4 : Layout<SIZE, 3 + SIZE / 2, 3> {
    // The first four codes of a word go to its low nibbles.
    static INLINE uint32_t stored(uint32_t word, int) { return swap_bits(swap_bits(word, 0xff00, 8), 0x00f000f0, 4); }
    static INLINE Scaling scaling(Block b, int) {
        Floats scale = (Floats)(b.byte(2) << 24 | b.byte(1) << 16 | (b.byte(0) & 0xf0) << 8);
        return {scale, -scale * to_floats(b.byte(0) & 15)};
    }
    static INLINE Words codes(Block b, int g, int i) { return b.fields(3 + 16 * g + i / 8 * 4, i % 8, 4); }
};

template <int SIZE>
struct Int8 : Layout<SIZE, 5 + SIZE, 1> {
    static constexpr bool SIGNED = true;
    static INLINE uint32_t stored(uint32_t word, int at) { return at < 5 ? word : word ^ 0x80808080; }
    static INLINE Scaling scaling(Block b, int) {
        Floats scale = (Floats)b.word(1);
        return {scale, scale * (128.0f - to_floats(b.byte(0)))};
    }
    static INLINE Words codes(Block b, int g, int i) { return b.word(5 + 32 * g + i); }
};

template <int SIZE>
struct Fp8 : Layout<SIZE, 4 + SIZE, 0, 4> {
    static constexpr int GROUP = 1;
    // Read as a half's sign, exponent and mantissa, a code is 256 times too small.
    static INLINE Floats scale(Block b) { return (Floats)b.word(0) * 256.0f; }
    static INLINE Floats value(Block b, int i) {
        Halves high = b.half(4 + i / 2 * 2) << (i % 2 ? 0 : 8), size = high >> 1 & 0x3f80;
        return to_floats(size | (high & 0x8000) | (Halves)(size == 0x3f80));
    }
};

using INT4_G32 = Int4<32>;
using INT4_G64 = Int4<64>;
using INT4_G128 = Int4<128>;
using INT8_G32 = Int8<32>;
using INT8_G128 = Int8<128>;
using FP8_G32 = Fp8<32>;
using FP8_G128 = Fp8<128>;
