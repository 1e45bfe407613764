// How each weight format is laid out.
//
// A function here unpacks one block from each of LANES rows, straight from the file's bytes. Every lane is a row, so
// scales and bit fields are decoded for all the rows at once, and a product needs no sum across lanes.
#pragma once

#include "vector.h"

// Thirty-two columns. q[i] holds columns 4i to 4i + 3 as bytes, and a weight is scale * q + offset. Formats with two
// `parts` have a scale and an offset for each sixteen columns. Formats of eight `bits` are signed, and have no offset.
typedef struct { vu q[8]; vf scale[2], offset[2]; } Group;

// name, columns in a block, its bytes, bits, parts
#define INTEGER_FORMATS(X) \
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
    X(MXFP4, 32, 17, 5, 1)

// name, columns in sixteen bytes
#define FLOAT_FORMATS(X) X(F32, 4) X(F16, 8) X(BF16, 8)

INLINE void unpack_F32(const uint8_t *block, Int stride, vf *columns) {
    vu words[4];
    load_words(block, stride, words);
    UNROLL for (int i = 0; i < 4; i++) columns[i] = (vf)words[i];
}

INLINE void unpack_F16(const uint8_t *block, Int stride, vf *columns) {
    vu words[4];
    load_words(block, stride, words);
    UNROLL for (int i = 0; i < 4; i++) split_halves(words[i], &columns[2 * i], &columns[2 * i + 1]);
}

INLINE void unpack_BF16(const uint8_t *block, Int stride, vf *columns) {
    vu words[4];
    load_words(block, stride, words);
    UNROLL for (int i = 0; i < 4; i++) {
        columns[2 * i] = (vf)(words[i] << 16);
        columns[2 * i + 1] = (vf)(words[i] & 0xffff0000);
    }
}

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

INLINE vf half(vu x, int index) {
    vf halves[2];
    split_halves(x, &halves[0], &halves[1]);
    return halves[index];
}

// In each byte, the `count` bits from bit `from`, moved to bit `to`.
INLINE vu field(vu x, int from, int count, int to) {
    return (from >= to ? x >> (from - to) : x << (to - from)) & (0x01010101u * (((1u << count) - 1) << to));
}

INLINE vf byte_at(const vu *words, int index) { return floats((vi)(words[index / 4] >> index % 4 * 8 & 255)); }

INLINE void set_scale(Group *group, int part, vf scale, float zero) {
    group->scale[part] = scale;
    group->offset[part] = scale * -zero;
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
    UNROLL for (int i = 0; i < 8; i++) group->q[i] |= spread_bits(bits, i);
}

INLINE void unpack_Q4_0(const uint8_t *block, Int stride, Group *group) {
    set_scale(group, 0, half(word(block, stride, 0), 0), 8);
    nibbles(block + 2, stride, group);
}

INLINE void unpack_Q4_1(const uint8_t *block, Int stride, Group *group) {
    split_halves(word(block, stride, 0), group->scale, group->offset);
    nibbles(block + 4, stride, group);
}

INLINE void unpack_Q5_0(const uint8_t *block, Int stride, Group *group) {
    vu first = word(block, stride, 0), second = word(block, stride, 1);
    set_scale(group, 0, half(first, 0), 16);
    nibbles(block + 6, stride, group);
    fifth_bits(first >> 16 | second << 16, group);
}

INLINE void unpack_Q5_1(const uint8_t *block, Int stride, Group *group) {
    vu first = word(block, stride, 0), second = word(block, stride, 1);
    split_halves(first, group->scale, group->offset);
    nibbles(block + 8, stride, group);
    fifth_bits(second, group);
}

INLINE void unpack_Q8_0(const uint8_t *block, Int stride, Group *group) {
    group->scale[0] = half(word(block, stride, 0), 0);
    load_32_bytes(block + 2, stride, group->q);
}

static const int8_t IQ4_VALUES[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

INLINE void unpack_IQ4_NL(const uint8_t *block, Int stride, Group *group) {
    group->scale[0] = half(word(block, stride, 0), 0);
    coded_nibbles(block + 2, stride, IQ4_VALUES, group);
}

INLINE void unpack_IQ4_XS(const uint8_t *block, Int stride, Group *groups) {
    vu first = word(block, stride, 0), low = word(block, stride, 1);
    UNROLL for (int g = 0; g < 8; g++) {
        vu scale = (low >> 4 * g & 15) | (first >> (16 + 2 * g) & 3) << 4;
        groups[g].scale[0] = half(first, 0) * floats((vi)scale - 32);
        coded_nibbles(block + 8 + 16 * g, stride, IQ4_VALUES, &groups[g]);
    }
}

INLINE void unpack_MXFP4(const uint8_t *block, Int stride, Group *group) {
    // Twice each E2M1 value, plus 12. The scale is halved to match: 2^(e - 128), which is subnormal for e < 2.
    static const int8_t values[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    vu e = word(block, stride, 0) & 255;
    set_scale(group, 0, choose((vi)e < 2, (vf)((e + 1) << 21), (vf)((e - 1) << 23)), 12);
    coded_nibbles(block + 1, stride, values, group);
}

// Thirty-two bytes, each with `bits` bits of the same column in several groups, go to bit `to` of those groups.
INLINE void planes(const uint8_t *from, Int stride, int bits, int to, Group *groups, int apart) {
    const int count = 8 / bits;
    UNROLL for (int side = 0; side < 2; side++) {
        vu words[4];
        load_words(from + 16 * side, stride, words);
        UNROLL for (int g = 0; g < count; g++)
            UNROLL for (int i = 0; i < 4; i++) {
                vu *q = &groups[g * apart].q[4 * side + i], plane = field(words[i], g * bits, bits, to);
                *q = to ? *q | plane : plane;
            }
    }
}

INLINE void unpack_Q2_K(const uint8_t *block, Int stride, Group *groups) {
    vu packed[4], scales[4], minima[4];
    vf scale, minimum;
    load_words(block, stride, packed);
    split_halves(word(block + 68, stride, 3), &scale, &minimum);
    UNROLL for (int i = 0; i < 4; i++) scales[i] = field(packed[i], 0, 4, 0), minima[i] = field(packed[i], 4, 4, 0);
    UNROLL for (int i = 0; i < 16; i++) {
        groups[i / 2].scale[i % 2] = scale * byte_at(scales, i);
        groups[i / 2].offset[i % 2] = -minimum * byte_at(minima, i);
    }
    for (int i = 0; i < 2; i++) planes(block + 16 + 32 * i, stride, 2, 0, groups + 4 * i, 1);
}

INLINE void unpack_Q3_K(const uint8_t *block, Int stride, Group *groups) {
    vu packed[4], scales[4];
    load_words(block + 92, stride, packed);
    vf scale = half(word(block + 94, stride, 3), 1);
    UNROLL for (int i = 0; i < 4; i++)
        scales[i] = field(packed[1 + i % 2], i / 2 * 4, 4, 0) | field(packed[3], 2 * i, 2, 4);
    UNROLL for (int i = 0; i < 16; i++) set_scale(&groups[i / 2], i % 2, scale * (byte_at(scales, i) - 32), 4);
    for (int i = 0; i < 2; i++) planes(block + 32 + 32 * i, stride, 2, 0, groups + 4 * i, 1);
    planes(block, stride, 1, 2, groups, 1);
}

// The first sixteen bytes of Q4_K and Q5_K: two float16, then eight scales and eight minima of six bits.
INLINE void six_bit_scales(const uint8_t *block, Int stride, Group *groups) {
    vu packed[4];
    vf scale, minimum;
    load_words(block, stride, packed);
    split_halves(packed[0], &scale, &minimum);
    vu scales[2] = {field(packed[1], 0, 6, 0), field(packed[3], 0, 4, 0) | field(packed[1], 6, 2, 4)};
    vu minima[2] = {field(packed[2], 0, 6, 0), field(packed[3], 4, 4, 0) | field(packed[2], 6, 2, 4)};
    UNROLL for (int g = 0; g < 8; g++) {
        groups[g].scale[0] = scale * byte_at(scales, g);
        groups[g].offset[0] = -minimum * byte_at(minima, g);
    }
}

INLINE void unpack_Q4_K(const uint8_t *block, Int stride, Group *groups) {
    six_bit_scales(block, stride, groups);
    for (int i = 0; i < 4; i++) planes(block + 16 + 32 * i, stride, 4, 0, groups + 2 * i, 1);
}

INLINE void unpack_Q5_K(const uint8_t *block, Int stride, Group *groups) {
    six_bit_scales(block, stride, groups);
    for (int i = 0; i < 4; i++) planes(block + 48 + 32 * i, stride, 4, 0, groups + 2 * i, 1);
    planes(block + 16, stride, 1, 4, groups, 1);
}

INLINE void unpack_Q6_K(const uint8_t *block, Int stride, Group *groups) {
    vu scales[4];
    load_words(block + 192, stride, scales);
    vf scale = half(word(block + 194, stride, 3), 1);
    UNROLL for (int i = 0; i < 16; i++)
        set_scale(&groups[i / 2], i % 2, scale * floats((vi)(scales[i / 4] << (24 - i % 4 * 8)) >> 24), 32);
    for (int i = 0; i < 2; i++) {
        UNROLL for (int j = 0; j < 2; j++) planes(block + 64 * i + 32 * j, stride, 4, 0, groups + 4 * i + j, 2);
        planes(block + 128 + 32 * i, stride, 2, 4, groups + 4 * i, 1);
    }
}
