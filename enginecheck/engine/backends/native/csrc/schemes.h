// The formats whose rows are plain runs of values or codes: floats, and safetensors' quantisation schemes, which have
// their scales apart and their codes in bands. Floats are read a square at a time, and a row may end inside one.
#pragma once

#include "formats.h"

// Where the codes of LANES rows from `row` have their byte `offset`.
INLINE const uint8_t *band_at(const Matrix *matrix, size_t row, Int offset) {
    return matrix->data + (row - row % BAND) * matrix->stride + row % BAND * 4 + offset * BAND;
}

INLINE vu band_word(const uint8_t *at, int index) { return (vu)load((const float *)at + index * BAND); }

// A walk along LANES rows of a Plane. `step` is in bytes.
typedef struct { const char *at; Int step, type; } PlaneWalk;

INLINE PlaneWalk walk_plane(const Plane *plane, size_t row, Int column) {
    Int size = plane->type == PLANE_F32 ? 4 : 2;
    Int at = row / BAND * plane->band + row % BAND + (column >> plane->shift) * plane->step;
    return (PlaneWalk){plane->data + at * size, plane->step * size, plane->type};
}

INLINE vf next_in_plane(PlaneWalk *walk) {
    const void *at = walk->at;
    walk->at += walk->step;
    return walk->type == PLANE_F32 ? load(at) : walk->type == PLANE_F16 ? load_halves(at) : load_bf16(at);
}

// The same for a Scaling. `scale` and `offset` hold up to the column `end`.
typedef struct { PlaneWalk scales, offsets; Int end, group; bool relative; vf overall, scale, offset; } ScaleWalk;

INLINE ScaleWalk walk_scales(const Matrix *matrix, Int row, Int column) {
    const Scaling *scaling = matrix->scaling;
    if (!scaling) return (ScaleWalk){0};
    Int group = (Int)1 << least(scaling->scales.shift, scaling->offsets.shift);
    return (ScaleWalk){walk_plane(&scaling->scales, row, column), walk_plane(&scaling->offsets, row, column),
                       column & -group, group, scaling->relative, splat(scaling->overall)};
}

// Go on to a column in the same group or the next. The codes are unpacked `zero` too low.
INLINE void scale_at(ScaleWalk *walk, Int column, bool offsets, float zero) {
    if (column < walk->end) return;
    walk->end += walk->group;
    walk->scale = next_in_plane(&walk->scales) * walk->overall;
    if (!offsets) return;
    walk->offset = next_in_plane(&walk->offsets);
    if (walk->relative) walk->offset *= walk->scale;
    if (zero) walk->offset = multiply_add(walk->scale, splat(zero), walk->offset);
}

// name, terms in a word, columns in a term, whether it has scales, and the chains among which a sum's terms take turns
#define FLOAT_FORMATS(X) \
    X(F32, 1, 1, false, 2) \
    X(F16, 2, 1, false, 4) \
    X(BF16, 2, 1, false, 4) \
    X(BF16_PAIRS, 1, 2, false, 2) \
    X(E4M3, 4, 1, true, 4) \
    X(CODEBOOK, 8, 1, true, 4)

// A function here gives the terms in one word of each row, before they are scaled.
INLINE void widen_F32(vu word, const Matrix *matrix, vf *terms) { terms[0] = (vf)word; }
INLINE void widen_F16(vu word, const Matrix *matrix, vf *terms) { split_halves(word, terms, terms + 1); }
INLINE void widen_BF16_PAIRS(vu word, const Matrix *matrix, vf *terms) { terms[0] = (vf)word; }  // for dot_pairs

INLINE void widen_BF16(vu word, const Matrix *matrix, vf *terms) {
    terms[0] = (vf)(word << 16);
    terms[1] = (vf)(word & 0xffff0000);
}

// The bits go where float32 has them, which gives 2^-120 of the value. Its NaN is read as 480.
INLINE void widen_E4M3(vu word, const Matrix *matrix, vf *terms) {
    UNROLL for (int i = 0; i < 4; i++) terms[i] = (vf)((vu)((vi)(word << (24 - 8 * i)) >> 4) & 0x87f00000);
}

INLINE void widen_CODEBOOK(vu word, const Matrix *matrix, vf *terms) { look_up_nibbles(matrix->table, word, terms); }

// name, the bytes of thirty-two columns, and bits and parts as in BLOCK_FORMATS. Nine bits are eight with an offset.
#define CODE_FORMATS(X) \
    X(NIBBLES, 16, 4, 1) \
    X(E2M1, 16, 5, 1) \
    X(SPLIT_E2M1, 16, 5, 2) \
    X(BYTES, 32, 9, 1) \
    X(BYTE_CODEBOOK, 16, 9, 1)

// A function here gives Group.q[i]. Of each eight nibbles the even ones come first, and `matrix->order` says so.
INLINE vu codes_NIBBLES(const uint8_t *at, int i, const Matrix *matrix) { return field(band_word(at, i / 2), i % 2 * 4, 4, 0); }
INLINE vu codes_E2M1(const uint8_t *at, int i, const Matrix *matrix) { return look_up(E2M1_VALUES, codes_NIBBLES(at, i, matrix)); }
INLINE vu codes_BYTES(const uint8_t *at, int i, const Matrix *matrix) { return band_word(at, i) ^ 0x80808080 * !UNSIGNED_WEIGHTS; }

// The table has sixteen unsigned bytes, and then the same less 128.
INLINE vu codes_BYTE_CODEBOOK(const uint8_t *at, int i, const Matrix *matrix) {
    return look_up((const int8_t *)matrix->table + 16 * !UNSIGNED_WEIGHTS, codes_NIBBLES(at, i, matrix));
}

INLINE vu codes_SPLIT_E2M1(const uint8_t *at, int i, const Matrix *matrix) { return codes_E2M1(at, i, matrix); }

// The scales and offsets of a group of codes. Only NVFP4 has two parts: each has a scale in BF16, and 12 is its zero.
INLINE void scale_codes(ScaleWalk *walk, Int column, int bits, int parts, Group *group) {
    if (parts == 1) {
        scale_at(walk, column, true, bits == 9 && !UNSIGNED_WEIGHTS ? 128 : 0);
        group->scale[0] = walk->scale, group->offset[0] = walk->offset;
        return;
    }
    UNROLL for (int part = 0; part < parts; part++, walk->scales.at += walk->scales.step)
        set_scale(group, part, load_bf16((const uint16_t *)walk->scales.at) * walk->overall, 12);
}
