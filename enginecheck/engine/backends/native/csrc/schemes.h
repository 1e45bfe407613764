// The formats whose rows are plain runs of values or codes: floats, and safetensors' quantisation schemes, which have
// their scales apart and their codes in bands. Floats are read a square at a time, and a row may end inside one.
#pragma once

#include "formats.h"

// Where the codes of LANES rows from `row` have their byte `offset`.
INLINE const uint8_t *band_at(const Matrix *matrix, size_t row, Int offset) {
    return matrix->data + (row - row % BAND) * matrix->stride + row % BAND * 4 + offset * BAND;
}

INLINE vu band_word(const uint8_t *at, int index) { return (vu)load((const float *)at + index * BAND); }

// The values of LANES rows from `row`, at a column.
INLINE vf plane_at(const Plane *plane, Int row, Int column) {
    Int at = (size_t)row / BAND * plane->band + (size_t)row % BAND + (column >> plane->shift) * plane->step;
    if (plane->type == PLANE_F32) return load((const float *)plane->data + at);
    const uint16_t *from = (const uint16_t *)plane->data + at;
    return plane->type == PLANE_F16 ? load_halves(from) : load_bf16(from);
}

INLINE vf scale_at(const Scaling *scaling, Int row, Int column) {
    return plane_at(&scaling->scales, row, column) * (float)scaling->overall;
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
    X(E2M1, 16, 5, 2) \
    X(BYTES, 32, 9, 1)

// A function here gives Group.q[i]. Of each eight nibbles the even ones come first, and `matrix->order` says so.
INLINE vu codes_NIBBLES(const uint8_t *at, int i) { return field(band_word(at, i / 2), i % 2 * 4, 4, 0); }
INLINE vu codes_E2M1(const uint8_t *at, int i) { return look_up(E2M1_VALUES, codes_NIBBLES(at, i)); }
INLINE vu codes_BYTES(const uint8_t *at, int i) { return band_word(at, i) ^ 0x80808080 * !UNSIGNED_WEIGHTS; }

// The scales and offsets of a group of codes.
INLINE void scale_codes(const Scaling *scaling, Int row, Int column, int bits, int parts, Group *group) {
    UNROLL for (int part = 0; part < parts; part++) {
        vf scale = scale_at(scaling, row, column + 16 * part), offset = plane_at(&scaling->offsets, row, column + 16 * part);
        if (scaling->relative) offset *= scale;
        group->scale[part] = scale;
        group->offset[part] = bits == 9 && !UNSIGNED_WEIGHTS ? multiply_add(scale, splat(128), offset) : offset;
    }
}
