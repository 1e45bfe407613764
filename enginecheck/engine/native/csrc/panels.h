// Walks over PANEL rows of a matrix, written once and compiled for each format.
#pragma once

#include "tiles.h"

// A panel's rows are read side by side, which the hardware does not foresee. So while one panel is read, the next is
// fetched from its first byte to its last, at the same pace.
INLINE const uint8_t *fetch(const uint8_t *ahead, int bytes) {
    for (int i = 0; i < bytes; i += 64) __builtin_prefetch(ahead + i);
    return ahead + bytes;
}

// Unpack up to CHUNK columns for `Tiles`. `ahead` is what to fetch meanwhile.
typedef void Unpack(const uint8_t *rows, Int stride, Int columns, const uint8_t *ahead, void *panel);

// out[PANEL] = whole rows times one token, whose chunks are `x_stride` bytes apart. The weights stay in registers.
typedef void Single(const uint8_t *rows, Int stride, Int columns, const char *x, Int x_stride, float *out);

#define FLOAT_WALKS(name, block) \
    static void panel_##name(const uint8_t *rows, Int stride, Int columns, const uint8_t *ahead, void *panel) { \
        for (Int c = 0; c < columns; c += block, rows += 16) { \
            ahead = fetch(ahead, 16 * PANEL); \
            UNROLL for (int a = 0; a < ACROSS; a++) { \
                vf w[block]; \
                unpack_##name(rows + a * LANES * stride, stride, w); \
                UNROLL for (int i = 0; i < block; i++) store((float *)panel + (c + i) * PANEL + a * LANES, w[i]); \
            } \
        } \
    } \
    static void single_##name(const uint8_t *rows, Int stride, Int columns, const char *x, Int x_stride, float *out) { \
        const uint8_t *ahead = rows + PANEL * stride; \
        memset(out, 0, PANEL * sizeof(float)); \
        for (; columns > 0; columns -= CHUNK, x += x_stride) { \
            vf sums[ACROSS] = {0}; \
            for (Int c = 0; c < least(columns, CHUNK); c += block, rows += 16) { \
                ahead = fetch(ahead, 16 * PANEL); \
                UNROLL for (int a = 0; a < ACROSS; a++) { \
                    vf w[block]; \
                    unpack_##name(rows + a * LANES * stride, stride, w); \
                    UNROLL for (int i = 0; i < block; i++) \
                        sums[a] = multiply_add(w[i], splat(((const float *)x)[c + i]), sums[a]); \
                } \
            } \
            UNROLL for (int a = 0; a < ACROSS; a++) store(out + a * LANES, load(out + a * LANES) + sums[a]); \
        } \
    }

#define INTEGER_WALKS(name, block, bytes, bits, parts) \
    static void panel_##name(const uint8_t *rows, Int stride, Int columns, const uint8_t *ahead, void *panel) { \
        for (int a = 0; a < ACROSS; a++) \
            for (Int b = 0; b < columns / block; b++) { \
                ahead = fetch(ahead, bytes * LANES); \
                unpack_##name(rows + a * LANES * stride + b * bytes, stride, (Group *)panel + a * GROUPS + b); \
            } \
    } \
    static void single_##name(const uint8_t *rows, Int stride, Int columns, const char *x, Int x_stride, float *out) { \
        for (int a = 0; a < ACROSS; a++) { \
            const uint8_t *at = rows + a * LANES * stride, *ahead = at + LANES * stride; \
            vf total = splat(0); \
            for (Int first = 0; first < columns; first += CHUNK) { \
                const Rounded *token = (const Rounded *)(x + first / CHUNK * x_stride); \
                vf sums[1][ACROSS] = {0}; \
                for (Int b = least(columns - first, CHUNK) / block; b > 0; b--, at += bytes) { \
                    Group groups[block / 32]; \
                    unpack_##name(at, stride, groups); \
                    for (int g = 0; g < block / 32; g++) { \
                        ahead = fetch(ahead, bytes * LANES * 32 / block); \
                        add_group(sums, &groups[g], 1, token++, 1, bits, parts); \
                    } \
                } \
                total += sums[0][0]; \
            } \
            store(out + a * LANES, total); \
        } \
    }

FLOAT_FORMATS(FLOAT_WALKS)
INTEGER_FORMATS(INTEGER_WALKS)

typedef struct {
    Int block, bytes;  // the columns that are unpacked at once, and their size
    int bits, parts;   // zero for floats
    Unpack *unpack;
    Single *single;
    Tiles *tiles;
} Format;

#define FLOAT_ENTRY(name, block) {block, 16, 0, 0, panel_##name, single_##name, float_tiles},
#define INTEGER_ENTRY(name, block, bytes, bits, parts) \
    {block, bytes, bits, parts, panel_##name, single_##name, tiles_##bits##_##parts},
#define NAME(name, ...) #name,

static const Format FORMATS[] = {FLOAT_FORMATS(FLOAT_ENTRY) INTEGER_FORMATS(INTEGER_ENTRY)};
static const char *const FORMAT_NAMES[] = {FLOAT_FORMATS(NAME) INTEGER_FORMATS(NAME) NULL};

typedef union {
    _Alignas(64) float floats[CHUNK][PANEL];
    Group groups[ACROSS * GROUPS];
} Panel;

// Unpack the chunk from `column` of `count` rows from `row`. Returns its number of columns.
static Int unpack_chunk(const Matrix *matrix, Int row, Int count, Int column, Panel *panel) {
    const Format *format = &FORMATS[matrix->format];
    Int columns = least(matrix->columns - column, CHUNK), offset = column / format->block * format->bytes;
    const uint8_t *rows = matrix->data + row * matrix->stride;
    if (count == PANEL && columns % format->block == 0) {
        format->unpack(rows + offset, matrix->stride, columns, rows + PANEL * (matrix->stride + offset), panel);
    } else {  // at the matrix's edge, read from a padded copy
        uint8_t padded[PANEL * CHUNK * sizeof(float)];
        Int bytes = columns * format->bytes / format->block, stride = count > 1 ? round_up(bytes, 16) : 0;
        memset(padded, 0, PANEL * stride + round_up(bytes, 16) * (count == 1));
        for (Int i = 0; i < count; i++) memcpy(padded + i * stride, rows + i * matrix->stride + offset, bytes);
        format->unpack(padded, stride, columns, padded, panel);
    }
    return columns;
}
