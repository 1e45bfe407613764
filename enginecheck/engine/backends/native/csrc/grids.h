// ggml's formats whose blocks name points of a grid: IQ2 and IQ3. A Group takes two steps: `points_` reads a
// whole block as in formats.h, and `unpack_` looks up one group. That one is in a short loop, since a block's worth of
// look-ups would outgrow the CPU's cache of decoded instructions.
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

// A group's points, its signs with bit i for column i, and its scales.
typedef struct { Pairs indices[4]; vu signs; vf scale[2]; } Points;

// `q` holds ranks. The `values` are `zero` too high.
INLINE void sign_and_scale(const Points *points, const int8_t values[16], int zero, int parts, Group *group) {
    UNROLL for (int i = 0; i < 8; i++) group->q[i] = look_up(values, group->q[i] | spread_bits(points->signs, i, 8));
    UNROLL for (int part = 0; part < parts; part++) set_scale(group, part, points->scale[part], zero);
}

// Four points of eight columns. The two that share a lane of `indices` are so many `apart`.
INLINE void unpack_IQ2(const Points *points, const Matrix *matrix, int size, int apart, int parts, Group *group) {
    UNROLL for (int pair = 0; pair < 2; pair++) {
        vu ranks[2];
        gather_pairs(matrix->table, size, &points->indices[pair], ranks);
        UNROLL for (int i = 0; i < 4; i++)
            group->q[2 * (pair * 2 / apart + i / 2 * apart) + i % 2] = field(ranks[i / 2], i % 2 * 2, 2, 0);
    }
    sign_and_scale(points, IQ2_VALUES, 43, parts, group);
}

// Eight points of four columns. Those that share a lane are two apart.
INLINE void unpack_IQ3(const Points *points, const Matrix *matrix, int size, const int8_t values[16], Group *group) {
    UNROLL for (int pair = 0; pair < 4; pair++) {
        vu ranks[2];
        gather_pairs(matrix->table, size, &points->indices[pair], ranks);
        UNROLL for (int i = 0; i < 2; i++) group->q[pair / 2 * 4 + pair % 2 + 2 * i] = ranks[i];
    }
    sign_and_scale(points, values, values[7] / 2, 1, group);
}

// Bytes i and i + 2 of `low`.
INLINE vu byte_indices(vu low, int i) { return low >> 8 * i & 0x00ff00ff; }

// The same, each below its field of `high`. Those are `count` bits wide, and begin at bit `from`.
INLINE vu wide_indices(vu low, int i, vu high, int from, int count) {
    vu fields = high >> (from + i * count);
    uint32_t mask = ((1u << count) - 1) << 8;
    return byte_indices(low, i) | (fields << 8 & mask) | (fields << (24 - 2 * count) & mask << 16);
}

// (0.5 + the four bits of `x` from `from`) times `scale`.
INLINE vf half_step(vf scale, vu x, int from) { return scale * (floats((vi)(x >> from & 15)) + 0.5f); }

// One of a group's two words, in the formats that begin with those.
INLINE vu group_word(const uint8_t *block, Int stride, int g, int i) { return word(block + 2 + g / 2 * 16, stride, g % 2 * 2 + i); }

INLINE void points_IQ2_XXS(const uint8_t *block, Int stride, int g, Points *points) {
    vu rest = group_word(block, stride, g, 1);
    UNROLL for (int i = 0; i < 2; i++) points->indices[i].all = byte_indices(group_word(block, stride, g, 0), i);
    points->signs = packed_signs(rest);
    points->scale[0] = half_step(half(block, stride) * 0.25f, rest, 28);
}

// A block's last eight bytes have a scale for each sixteen columns.
INLINE void last_scales(const uint8_t *block, Int bytes, Int stride, int g, Points *points) {
    vu scales = word(block + bytes - 16, stride, 2 + g / 4);
    UNROLL for (int part = 0; part < 2; part++)
        points->scale[part] = half_step(half(block, stride) * 0.25f, scales, g % 4 * 8 + 4 * part);
}

INLINE void points_IQ2_XS(const uint8_t *block, Int stride, int g, Points *points) {
    vu signs = {0};
    UNROLL for (int i = 0; i < 2; i++) {
        vu codes = group_word(block, stride, g, i);
        points->indices[i].all = codes & 0x01ff01ff;
        signs |= ((codes >> 9 & 0x7f) | (codes >> 17 & 0x7f00)) << 16 * i;
    }
    points->signs = with_parity(signs);
    last_scales(block, 74, stride, g, points);
}

INLINE void points_IQ2_S(const uint8_t *block, Int stride, int g, Points *points) {
    vu low = word(block + 2 + g / 4 * 16, stride, g % 4), high = word(block + 66, stride, g / 4);
    UNROLL for (int i = 0; i < 2; i++) points->indices[i].all = wide_indices(low, i, high, g % 4 * 8, 2);
    points->signs = word(block + 34 + g / 4 * 16, stride, g % 4);
    last_scales(block, 82, stride, g, points);
}

INLINE void points_IQ3_XXS(const uint8_t *block, Int stride, int g, Points *points) {
    vu rest = word(block + 66 + g / 4 * 16, stride, g % 4);
    UNROLL for (int i = 0; i < 4; i++) points->indices[i].all = byte_indices(group_word(block, stride, g, i / 2), i % 2);
    points->signs = packed_signs(rest);
    points->scale[0] = half_step(half(block, stride) * 0.5f, rest, 28);
}

INLINE void points_IQ3_S(const uint8_t *block, Int stride, int g, Points *points) {
    vu high = word(block + 66, stride, g / 4);
    UNROLL for (int i = 0; i < 4; i++)
        points->indices[i].all = wide_indices(group_word(block, stride, g, i / 2), i % 2, high, g % 4 * 8 + i / 2 * 4, 1);
    points->signs = word(block + 74 + g / 4 * 16, stride, g % 4);
    points->scale[0] = half_step(half(block, stride) * 2, word(block + 94, stride, 3), 4 * g);
}

#define UNPACK_POINTS(name, kind, ...) \
    INLINE void unpack_##name(const Points *points, const Matrix *matrix, Group *group) { \
        unpack_##kind(points, matrix, __VA_ARGS__, group); \
    }

UNPACK_POINTS(IQ2_XXS, IQ2, 256, 2, 1)
UNPACK_POINTS(IQ2_XS, IQ2, 512, 1, 2)
UNPACK_POINTS(IQ2_S, IQ2, 1024, 2, 2)
UNPACK_POINTS(IQ3_XXS, IQ3, 256, IQ3_XXS_VALUES)
UNPACK_POINTS(IQ3_S, IQ3, 512, IQ3_S_VALUES)
