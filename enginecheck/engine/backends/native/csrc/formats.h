// How each of ggml's block formats is laid out.
//
// A function here unpacks group `g` of one block from each of LANES rows, straight from the file's bytes. Every lane is
// a row, so scales and bit fields are decoded for all the rows at once, and a product needs no sum across lanes. `g` is
// a constant wherever a function is inlined, and the compiler loads once what several groups share.
#pragma once

#include "vector.h"

// Thirty-two columns. q[i] holds columns 4i to 4i + 3 as bytes, and a weight is scale * q + offset. Formats with two
// `parts` have a scale and an offset for each sixteen columns. Formats of eight `bits` are signed, unless
// UNSIGNED_WEIGHTS moves them up by 128. Only then have ggml's an offset.
typedef struct { vu q[8]; vf scale[2], offset[2]; } Group;

// name, columns in a block, its bytes, bits, parts
#define BLOCK_FORMATS(X) \
    X(Q4_0, 32, 18, 4, 1) \
    X(Q4_1, 32, 20, 4, 1) \
    X(Q5_0, 32, 22, 5, 1) \
    X(Q5_1, 32, 24, 5, 1) \
    X(Q8_0, 32, 34, 8, 1) \
    X(Q2_K, 256, 84, 4, 2) \
    X(Q3_K, 256, 110, 4, 2) \
    X(Q4_K, 256, 144, 4, 1) \
    X(Q5_K, 256, 176, 5, 1) \
    X(Q6_K, 256, 210, 6, 2) \
    X(IQ4_NL, 32, 18, 8, 1) \
    X(IQ4_XS, 256, 136, 8, 1) \
    X(MXFP4, 32, 17, 5, 1) \
    X(NVFP4, 64, 36, 5, 2)

// One of the four words at `from`. All sixteen bytes must lie within the block.
INLINE vu word(const uint8_t *from, Int stride, int index) {
    vu words[4];
    load_words(from, stride, words);
    return words[index];
}

INLINE void load_32_bytes(const uint8_t *from, Int stride, vu words[8]) {
    load_words(from, stride, words);
    load_words(from + 16, stride, words + 4);
}

// The float16 at `from`.
INLINE vf half(const uint8_t *from, Int stride) {
    uint16_t __attribute__((vector_size(2 * LANES))) halves = {0};
    UNROLL for (int i = 0; i < LANES; i++) {
        uint16_t one;
        memcpy(&one, from + i * stride, sizeof one);
        halves[i] = one;
    }
    return load_halves((const uint16_t *)&halves);
}

// In each byte, the `count` bits from bit `from`, moved to bit `to`.
INLINE vu field(vu x, int from, int count, int to) {
    return (from >= to ? x >> (from - to) : x << (to - from)) & (0x01010101u * (((1u << count) - 1) << to));
}

INLINE vf byte_at(vu x, int index) { return floats((vi)(x >> index % 4 * 8 & 255)); }

INLINE void set_scale(Group *group, int part, vf scale, float zero) {
    group->scale[part] = scale;
    group->offset[part] = scale * -zero;
}

// For formats of eight bits, once `q` is filled.
INLINE void set_signed_scale(Group *group, vf scale) {
    set_scale(group, 0, scale, 128 * UNSIGNED_WEIGHTS);
    UNROLL for (int i = 0; i < 8; i++) group->q[i] ^= 0x80808080 * UNSIGNED_WEIGHTS;
}

// Sixteen bytes: the first sixteen columns in their low halves, and the rest in their high halves.
INLINE void nibbles(const uint8_t *from, Int stride, Group *group) {
    vu words[4];
    load_words(from, stride, words);
    UNROLL for (int i = 0; i < 8; i++) group->q[i] = field(words[i % 4], i / 4 * 4, 4, 0);
}

INLINE void coded_nibbles(const uint8_t *from, Int stride, const int8_t values[16], Group *group) {
    nibbles(from, stride, group);
    UNROLL for (int i = 0; i < 8; i++) group->q[i] = look_up(values, group->q[i]);
}

// Bit i is the fifth bit of column i.
INLINE void fifth_bits(vu bits, Group *group) {
    UNROLL for (int i = 0; i < 8; i++) group->q[i] |= spread_bits(bits, i, 16);
}

INLINE void unpack_Q4_0(const uint8_t *block, Int stride, int g, const Matrix *matrix, Group *group) {
    set_scale(group, 0, half(block, stride), 8);
    nibbles(block + 2, stride, group);
}

INLINE void unpack_Q4_1(const uint8_t *block, Int stride, int g, const Matrix *matrix, Group *group) {
    split_halves(word(block, stride, 0), group->scale, group->offset);
    nibbles(block + 4, stride, group);
}

INLINE void unpack_Q5_0(const uint8_t *block, Int stride, int g, const Matrix *matrix, Group *group) {
    set_scale(group, 0, half(block, stride), 16);
    nibbles(block + 6, stride, group);
    fifth_bits(word(block + 2, stride, 0), group);
}

INLINE void unpack_Q5_1(const uint8_t *block, Int stride, int g, const Matrix *matrix, Group *group) {
    vu first = word(block, stride, 0), second = word(block, stride, 1);
    split_halves(first, group->scale, group->offset);
    nibbles(block + 8, stride, group);
    fifth_bits(second, group);
}

INLINE void unpack_Q8_0(const uint8_t *block, Int stride, int g, const Matrix *matrix, Group *group) {
    load_32_bytes(block + 2, stride, group->q);
    set_signed_scale(group, half(block, stride));
}

static const int8_t IQ4_VALUES[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

INLINE void unpack_IQ4_NL(const uint8_t *block, Int stride, int g, const Matrix *matrix, Group *group) {
    coded_nibbles(block + 2, stride, IQ4_VALUES, group);
    set_signed_scale(group, half(block, stride));
}

INLINE void unpack_IQ4_XS(const uint8_t *block, Int stride, int g, const Matrix *matrix, Group *group) {
    vu first = word(block, stride, 0), low = word(block, stride, 1);
    vu scale = (low >> 4 * g & 15) | (first >> (16 + 2 * g) & 3) << 4;
    coded_nibbles(block + 8 + 16 * g, stride, IQ4_VALUES, group);
    set_signed_scale(group, half(block, stride) * floats((vi)scale - 32));
}

// Twice each E2M1 value, plus 12.
static const int8_t E2M1_VALUES[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

INLINE void unpack_MXFP4(const uint8_t *block, Int stride, int g, const Matrix *matrix, Group *group) {
    // The scale is halved to match the values: 2^(e - 128), which is subnormal for e < 2.
    vu e = word(block, stride, 0) & 255;
    set_scale(group, 0, choose((vi)e < 2, (vf)((e + 1) << 21), (vf)((e - 1) << 23)), 12);
    coded_nibbles(block + 1, stride, E2M1_VALUES, group);
}

// Four scales in E4M3 without a sign, of which NaN counts as 0. Then each sixteen columns have eight bytes.
INLINE void unpack_NVFP4(const uint8_t *block, Int stride, int g, const Matrix *matrix, Group *group) {
    vu words[4], scales = word(block, stride, 0);
    load_words(block + 4 + 16 * g, stride, words);
    UNROLL for (int i = 0; i < 8; i++) group->q[i] = look_up(E2M1_VALUES, field(words[i / 4 * 2 + i % 2], i / 2 % 2 * 4, 4, 0));
    UNROLL for (int part = 0; part < 2; part++) {
        vi byte = (vi)(scales >> 8 * (2 * g + part) & 255), code = byte & 127;
        vf halved = choose(code < 8, floats(code) * 0x1p-10f, (vf)((code << 20) + (119 << 23)));
        set_scale(group, part, choose(byte == 127, splat(0), halved), 12);
    }
}

// From each of thirty-two bytes, the `count` bits from bit `from` go to bit `to` of its column.
INLINE void plane(const uint8_t *bytes, Int stride, int from, int count, int to, Group *group) {
    vu words[8];
    load_32_bytes(bytes, stride, words);
    UNROLL for (int i = 0; i < 8; i++) group->q[i] = field(words[i], from, count, to) | (to ? group->q[i] : (vu){0});
}

INLINE void unpack_Q2_K(const uint8_t *block, Int stride, int g, const Matrix *matrix, Group *group) {
    vf scale, minimum;
    split_halves(word(block + 68, stride, 3), &scale, &minimum);
    vu packed = word(block, stride, g / 2);
    UNROLL for (int part = 0; part < 2; part++) {
        group->scale[part] = scale * byte_at(field(packed, 0, 4, 0), 2 * g + part);
        group->offset[part] = -minimum * byte_at(field(packed, 4, 4, 0), 2 * g + part);
    }
    plane(block + 16 + g / 4 * 32, stride, g % 4 * 2, 2, 0, group);
}

INLINE void unpack_Q3_K(const uint8_t *block, Int stride, int g, const Matrix *matrix, Group *group) {
    vf scale = half(block + 108, stride);
    vu low = word(block + 92, stride, 1 + g / 2 % 2), high = word(block + 92, stride, 3);
    vu scales = field(low, g / 4 * 4, 4, 0) | field(high, g / 2 * 2, 2, 4);
    UNROLL for (int part = 0; part < 2; part++) set_scale(group, part, scale * (byte_at(scales, 2 * g + part) - 32), 4);
    plane(block + 32 + g / 4 * 32, stride, g % 4 * 2, 2, 0, group);
    plane(block, stride, g, 1, 2, group);
}

// The first sixteen bytes of Q4_K and Q5_K: two float16, then eight scales and eight minima of six bits.
INLINE void six_bit_scales(const uint8_t *block, Int stride, int g, Group *group) {
    vu packed[4];
    vf scale, minimum;
    load_words(block, stride, packed);
    split_halves(packed[0], &scale, &minimum);
    vu scales = g < 4 ? field(packed[1], 0, 6, 0) : field(packed[3], 0, 4, 0) | field(packed[1], 6, 2, 4);
    vu minima = g < 4 ? field(packed[2], 0, 6, 0) : field(packed[3], 4, 4, 0) | field(packed[2], 6, 2, 4);
    group->scale[0] = scale * byte_at(scales, g);
    group->offset[0] = -minimum * byte_at(minima, g);
}

INLINE void unpack_Q4_K(const uint8_t *block, Int stride, int g, const Matrix *matrix, Group *group) {
    six_bit_scales(block, stride, g, group);
    plane(block + 16 + g / 2 * 32, stride, g % 2 * 4, 4, 0, group);
}

INLINE void unpack_Q5_K(const uint8_t *block, Int stride, int g, const Matrix *matrix, Group *group) {
    six_bit_scales(block, stride, g, group);
    plane(block + 48 + g / 2 * 32, stride, g % 2 * 4, 4, 0, group);
    plane(block + 16, stride, g, 1, 4, group);
}

INLINE void unpack_Q6_K(const uint8_t *block, Int stride, int g, const Matrix *matrix, Group *group) {
    vf scale = half(block + 208, stride);
    vu scales = word(block + 192, stride, g / 2);
    UNROLL for (int part = 0; part < 2; part++)
        set_scale(group, part, scale * floats((vi)(scales << (24 - (g % 2 * 2 + part) * 8)) >> 24), 32);
    plane(block + g / 4 * 64 + g % 2 * 32, stride, g / 2 % 2 * 4, 4, 0, group);
    plane(block + 128 + g / 4 * 32, stride, g % 4 * 2, 2, 4, group);
}
