// The weight types. To add one, describe it here and list it in FORMATS (matrix.h).
//
// A tile is LANES rows of a matrix, with their bytes interleaved field by field. So one load fetches the same field of
// every row, a row stays in its own lane from unpacking to result, and a tile is exactly as large as its rows were.
#pragma once

#include "simd.h"

// The same block of every row of a tile. Offsets are those of the block in a GGUF file.
struct Block {
    const uint8_t* bytes;

    INLINE Words word(int at) const { return load<Words>(bytes + at * LANES); }
    INLINE Halves half(int at) const { return load<Halves>(bytes + at * LANES); }
    INLINE Floats real(int at) const { return to_floats(half(at)); }
    // `bits` bits from each byte of a word, starting at bit `shift`.
    INLINE Words fields(int at, int shift, int bits) const {
        return word(at) >> shift & 0x01010101u * ((1 << bits) - 1);
    }
};

// A block holds SIZE weights in BYTES bytes. Those in [WORDS_FROM, WORDS_TO) are 32-bit fields, the rest 16-bit.
template <int SIZE_, int BYTES_, int WORDS_FROM_, int WORDS_TO_ = BYTES_>
struct Layout {
    static constexpr int SIZE = SIZE_, BYTES = BYTES_, WORDS_FROM = WORDS_FROM_, WORDS_TO = WORDS_TO_;
    static constexpr int GROUP = SIZE < 32 ? SIZE : 32;  // weights that share a scale: 16 or 32, or 1 if not quantised
    static constexpr bool SIGNED = false;  // whether codes can be negative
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

// In a quantised type, weight = code * scale + offset. `scaling` gives the last two for group g of a block, and
// `codes` gives that group's codes i to i + 3, a byte each.
struct Scaling {
    Floats scale, offset;
};

INLINE Scaling centred(Floats scale, float zero) { return {scale, scale * -zero}; }
INLINE Words nibbles(Block b, int at, int i) { return b.fields(at + i % 16, i / 16 * 4, 4); }
// The product puts copies of four bits seven apart, which brings each to bit 4 of its own byte.
INLINE Words fifth_bits(Block b, int at, int i) { return (b.word(at) >> i & 15) * 0x02040810 & 0x10101010; }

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
        return low | b.fields(128 + g / 8 * 32 + g % 2 * 16 + i, g % 8 / 2 * 2, 2) << 4;
    }
};
