// ggml's formats whose blocks name points of a grid: IQ2 and IQ3. They are unpacked as in formats.h.
//
// `matrix->table` is one for gather_pairs. A point's word has the ranks of its coordinates among the format's
// magnitudes: four in its bytes, and for IQ2 the next four above those, from bit 2.
#pragma once

#include "formats.h"

#define GRID_FORMATS(X) \
    X(IQ2_XXS, 256, 66, 7, 1) \
    X(IQ2_XS, 256, 74, 7, 2) \
    X(IQ2_S, 256, 82, 7, 2) \
    X(IQ3_XXS, 256, 98, 7, 1) \
    X(IQ3_S, 256, 110, 5, 1)

// Each magnitude and then its negative, moved up by the largest.
static const int8_t IQ2_VALUES[16] = {51, 68, 86, [8] = 35, 18, 0};
static const int8_t IQ3_XXS_VALUES[16] = {66, 74, 82, 90, 98, 106, 114, 124, 58, 50, 42, 34, 26, 18, 10, 0};
static const int8_t IQ3_S_VALUES[16] = {16, 18, 20, 22, 24, 26, 28, 30, 14, 12, 10, 8, 6, 4, 2, 0};

// Four runs of seven signs, one in each byte, get the eighth that makes the number of minuses even.
INLINE vu with_parity(vu signs) {
    vu parity = signs ^ signs >> 4;
    parity ^= parity >> 2;
    return signs | field(parity ^ parity >> 1, 0, 1, 7);
}

// The same from the lowest 28 bits.
INLINE vu packed_signs(vu x) {
    return with_parity((x & 0x7f) | (x << 1 & 0x7f00) | (x << 2 & 0x7f0000) | (x << 3 & 0x7f000000));
}

// `q` holds ranks, and bit i of `signs` is that of column i.
INLINE void signed_values(const int8_t values[16], vu signs, Group *group) {
    UNROLL for (int i = 0; i < 8; i++) group->q[i] = look_up(values, group->q[i] | spread_bits(signs, i) >> 1);
}

// The ranks of the points `first` and `first + apart` of a group, whose indices are in the halves of each lane.
INLINE void eight_ranks(const Matrix *matrix, int size, vu indices, int first, int apart, Group *group) {
    vu ranks[2];
    gather_pairs(matrix->table, size, indices, ranks);
    UNROLL for (int i = 0; i < 4; i++) group->q[2 * (first + i / 2 * apart) + i % 2] = field(ranks[i / 2], i % 2 * 2, 2, 0);
}

INLINE void four_ranks(const Matrix *matrix, int size, vu indices, int first, Group *group) {
    vu ranks[2];
    gather_pairs(matrix->table, size, indices, ranks);
    group->q[first] = ranks[0], group->q[first + 2] = ranks[1];
}

// Bytes i and i + 2 of `low`, each below its field of `high`. Those are `count` bits wide, and begin at bit `from`.
INLINE vu wide_indices(vu low, int i, vu high, int from, int count) {
    vu fields = high >> (from + i * count);
    uint32_t mask = ((1u << count) - 1) << 8;
    return (low >> 8 * i & 0x00ff00ff) | (fields << 8 & mask) | (fields << (24 - 2 * count) & mask << 16);
}

// (0.5 + the four bits of `x` from `from`) times `scale`.
INLINE vf half_step(vf scale, vu x, int from) { return scale * (floats((vi)(x >> from & 15)) + 0.5f); }

INLINE void unpack_IQ2_XXS(const uint8_t *block, Int stride, int g, const Matrix *matrix, Group *group) {
    vu points = word(block + 2 + g / 2 * 16, stride, g % 2 * 2), rest = word(block + 2 + g / 2 * 16, stride, g % 2 * 2 + 1);
    UNROLL for (int i = 0; i < 2; i++) eight_ranks(matrix, 256, points >> 8 * i, i, 2, group);
    signed_values(IQ2_VALUES, packed_signs(rest), group);
    set_scale(group, 0, half_step(half(block, stride) * 0.25f, rest, 28), 43);
}

// A block's last eight bytes have a scale for each sixteen columns.
INLINE void last_scales(const uint8_t *block, Int bytes, Int stride, int g, Group *group) {
    vu scales = word(block + bytes - 16, stride, 2 + g / 4);
    UNROLL for (int part = 0; part < 2; part++)
        set_scale(group, part, half_step(half(block, stride) * 0.25f, scales, g % 4 * 8 + 4 * part), 43);
}

INLINE void unpack_IQ2_XS(const uint8_t *block, Int stride, int g, const Matrix *matrix, Group *group) {
    vu signs = {0};
    UNROLL for (int i = 0; i < 2; i++) {
        vu codes = word(block + 2 + g / 2 * 16, stride, g % 2 * 2 + i);
        eight_ranks(matrix, 512, codes, 2 * i, 1, group);
        signs |= ((codes >> 9 & 0x7f) | (codes >> 17 & 0x7f00)) << 16 * i;
    }
    signed_values(IQ2_VALUES, with_parity(signs), group);
    last_scales(block, 74, stride, g, group);
}

INLINE void unpack_IQ2_S(const uint8_t *block, Int stride, int g, const Matrix *matrix, Group *group) {
    vu low = word(block + 2 + g / 4 * 16, stride, g % 4), high = word(block + 66, stride, g / 4);
    UNROLL for (int i = 0; i < 2; i++) eight_ranks(matrix, 1024, wide_indices(low, i, high, g % 4 * 8, 2), i, 2, group);
    signed_values(IQ2_VALUES, word(block + 34 + g / 4 * 16, stride, g % 4), group);
    last_scales(block, 82, stride, g, group);
}

// The lowest eight bits of four of a group's eight points.
INLINE vu low_points(const uint8_t *block, Int stride, int g, int half) {
    return word(block + 2 + g / 2 * 16, stride, g % 2 * 2 + half);
}

INLINE void unpack_IQ3_XXS(const uint8_t *block, Int stride, int g, const Matrix *matrix, Group *group) {
    vu rest = word(block + 66 + g / 4 * 16, stride, g % 4);
    UNROLL for (int i = 0; i < 4; i++)
        four_ranks(matrix, 256, low_points(block, stride, g, i / 2) >> i % 2 * 8, i / 2 * 4 + i % 2, group);
    signed_values(IQ3_XXS_VALUES, packed_signs(rest), group);
    set_scale(group, 0, half_step(half(block, stride) * 0.5f, rest, 28), 62);
}

INLINE void unpack_IQ3_S(const uint8_t *block, Int stride, int g, const Matrix *matrix, Group *group) {
    vu high = word(block + 66, stride, g / 4);
    UNROLL for (int i = 0; i < 4; i++) {
        vu indices = wide_indices(low_points(block, stride, g, i / 2), i % 2, high, g % 4 * 8 + i / 2 * 4, 1);
        four_ranks(matrix, 512, indices, i / 2 * 4 + i % 2, group);
    }
    signed_values(IQ3_S_VALUES, word(block + 74 + g / 4 * 16, stride, g % 4), group);
    set_scale(group, 0, half_step(half(block, stride) * 2, word(block + 94, stride, 3), 4 * g), 15);
}
