// Walks over PANEL rows of a matrix, written once and compiled for each format.
//
// A panel's rows are read side by side, which the hardware does not foresee. So while one panel is worked on, the next
// is fetched from its first byte to its last, at the same pace.
#pragma once

#include "tiles.h"

// Unpack up to CHUNK columns for `Tiles`. Meanwhile it fetches half as many bytes as it reads, from `ahead`.
typedef void Unpack(const uint8_t *rows, Int stride, Int columns, const uint8_t *ahead, void *panel);

// out[PANEL] = whole rows times one token. The weights stay in registers.
typedef void Single(const uint8_t *rows, Int stride, Int columns, const char *x, float *out);

// One token needs several vectors of rows in flight to hide the latency of its sums. Each runs SKEW columns behind the
// one before, or rows whose length is a power of two would all compete for one set of the CPU's cache.
enum { SKEW = 32 };

#define FLOAT_WALKS(name, block) \
    static void panel_##name(const uint8_t *rows, Int stride, Int columns, const uint8_t *ahead, void *panel) { \
        for (int a = 0; a < ACROSS; a++) \
            for (Int b = 0; b < pieces(columns, block); b++) { \
                vf w[block]; \
                ahead = fetch(ahead, 16 * LANES / 2); \
                unpack_##name(rows + a * LANES * stride + 16 * b, stride, w); \
                UNROLL for (int i = 0; i < block; i++) \
                    store((float *)panel + (b * block + i) * PANEL + a * LANES, w[i]); \
            } \
    } \
    static void single_##name(const uint8_t *rows, Int stride, Int columns, const char *x, float *out) { \
        const uint8_t *ahead = rows + PANEL * stride; \
        vf sums[ACROSS]; \
        UNROLL for (int a = 0; a < ACROSS; a++) store(out + a * LANES, sums[a] = splat(0)); \
        for (size_t lead = 0; lead < (size_t)columns + (ACROSS - 1) * SKEW; lead += block) \
            UNROLL for (int a = 0; a < ACROSS; a++) { \
                size_t c = lead - a * SKEW; \
                if (c >= (size_t)columns) continue; \
                vf w[block]; \
                ahead = fetch(ahead, 16 * LANES); \
                unpack_##name(rows + a * LANES * stride + c * (16 / block), stride, w); \
                UNROLL for (int i = 0; i < block; i++) \
                    sums[a] = multiply_add(w[i], splat(((const float *)x)[c + i]), sums[a]); \
                if (__builtin_expect((c + block) % CHUNK != 0, 1)) continue; \
                store(out + a * LANES, load(out + a * LANES) + sums[a]); \
                sums[a] = splat(0); \
            } \
        UNROLL for (int a = 0; a < ACROSS; a++) store(out + a * LANES, load(out + a * LANES) + sums[a]); \
    }

#define INTEGER_WALKS(name, block, bytes, bits, parts) \
    static void panel_##name(const uint8_t *restrict rows, Int stride, Int columns, const uint8_t *ahead, \
                             void *restrict panel) { \
        for (int a = 0; a < ACROSS; a++) \
            for (Int b = 0; b < columns / block; b++) \
                UNROLL for (int g = 0; g < block / 32; g++) { \
                    ahead = fetch(ahead, bytes * LANES * 16 / block); \
                    Group *group = (Group *)panel + a * GROUPS + b + g; \
                    unpack_##name(rows + a * LANES * stride + b * bytes, stride, g, group); \
                } \
    } \
    static void single_##name(const uint8_t *rows, Int stride, Int columns, const char *x, float *out) { \
        for (int a = 0; a < ACROSS; a++) { \
            const uint8_t *at = rows + a * LANES * stride, *ahead = at + LANES * stride; \
            const Rounded *token = (const Rounded *)x; \
            vf total = splat(0); \
            for (Int first = 0; first < columns; first += CHUNK) { \
                vf sums[1][ACROSS] = {0}; \
                for (Int b = least(columns - first, CHUNK) / block; b > 0; b--, at += bytes) \
                    UNROLL for (int g = 0; g < block / 32; g++) { \
                        Group group; \
                        ahead = fetch(ahead, bytes * LANES * 32 / block); \
                        unpack_##name(at, stride, g, &group); \
                        add_group(sums, &group, 1, token++, 1, bits, parts); \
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

// Unpack `columns` columns, which start `offset` bytes into each of `count` rows from `row`. `ahead` is as in Unpack.
static void unpack_chunk(const Matrix *matrix, Int row, Int count, Int offset, Int columns, const uint8_t *ahead,
                         Panel *panel) {
    const Format *format = &FORMATS[matrix->format];
    const uint8_t *rows = matrix->data + row * matrix->stride;
    if (count == PANEL && columns % format->block == 0) {
        format->unpack(rows + offset, matrix->stride, columns, ahead, panel);
    } else {  // at the matrix's edge, read from a padded copy
        uint8_t padded[PANEL * CHUNK * sizeof(float)];
        Int bytes = columns * format->bytes / format->block, stride = count > 1 ? round_up(bytes, 16) : 0;
        memset(padded, 0, most(PANEL * stride, round_up(bytes, 16)));
        for (Int i = 0; i < count; i++) memcpy(padded + i * stride, rows + i * matrix->stride + offset, bytes);
        format->unpack(padded, stride, columns, padded, panel);
    }
}

enum { MANY_TOKENS = 16 };

static Int chunk_bytes(const Format *format) { return CHUNK / format->block * format->bytes; }

// sums[tokens][PANEL] = `count` rows from `row` times x[chunk][tokens][the chunk's values].
static void multiply_rows(const Matrix *matrix, Int row, Int count, const char *x, Int x_stride, Int tokens,
                          float *sums) {
    const Format *format = &FORMATS[matrix->format];
    const uint8_t *rows = matrix->data + row * matrix->stride;
    if (tokens == 1 && count == PANEL && matrix->columns % format->block == 0) {
        format->single(rows, matrix->stride, matrix->columns, x, sums);
        return;
    }
    memset(sums, 0, tokens * PANEL * sizeof(float));
    Int bytes = chunk_bytes(format);
    for (Int left = matrix->columns, offset = 0; left > 0; left -= CHUNK, offset += bytes) {
        Panel panel;
        Int columns = least(left, CHUNK), due = PANEL * least(bytes, matrix->stride - offset);
        // Many tokens give the tiles time to fetch all that is due, and then the unpacking never waits for memory.
        Int early = tokens < MANY_TOKENS ? due / 2 : 0;
        const uint8_t *next = rows + PANEL * (matrix->stride + offset);
        unpack_chunk(matrix, row, count, offset, columns, early ? next : (const uint8_t *)&panel, &panel);
        format->tiles(&panel, columns, x, tokens, sums, next + early, due - early);
        x += x_stride;
    }
}
