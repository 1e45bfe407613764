// Walks over PANEL rows of a matrix, written once and compiled for each format.
//
// A panel's rows are read side by side, which the hardware does not foresee. So while one panel is worked on, the next
// is fetched from its first byte to its last, at the same pace.
#pragma once

#include "tiles.h"

enum { LIMBS = 3, SQUARE = 4 * LANES };  // see Matrix.limbs; the bytes of each row in load_square

// Some columns of PANEL rows: where their bytes start, and where they are in the matrix.
typedef struct {
    const Matrix *matrix;
    const uint8_t *rows;
    Int stride, row, first, columns;
} Span;

// Unpack up to CHUNK columns for `Tiles`. Meanwhile it fetches half as many bytes as it reads, from `ahead`.
typedef void Unpack(const Span *span, const uint8_t *ahead, void *panel);

// out[limbs][PANEL] = whole rows times one token. The weights stay in registers.
typedef void Single(const Matrix *matrix, Int row, const char *x, float *out);

// The columns in a step of a walk over floats: a square, or in bands those that surely have one scale.
#define STEP(terms, wide, scaled) (scaled ? 32 : LANES * terms * wide)
#define STEP_BYTES(terms, scaled) (scaled ? 32 / terms * 4 * BAND : SQUARE)

// `use` takes each term w[j] of each word i in a step, as far as the `columns` go from `c`.
#define EACH_TERM(name, terms, wide, scaled, at, first, use) \
    vu words[LANES]; \
    vf w[terms]; \
    if (scaled) scale_at(&scales, first + c, false, 0); \
    else load_square(at, stride, words); \
    UNROLL for (int i = 0; i < STEP(terms, wide, scaled) / terms / wide; i++) { \
        if (!scaled && c + i * terms * wide >= columns) break; \
        widen_##name(scaled ? band_word(at, i) : words[i % LANES], matrix, w); \
        UNROLL for (int j = 0; j < terms; j++) { \
            if (scaled) w[j] *= scales.scale; \
            use; \
        } \
    }

// One token's sum has several chains, which hide the latency of its additions.
#define FLOAT_WALKS(name, terms, wide, scaled, chains) \
    static void panel_##name(const Span *span, const uint8_t *ahead, void *restrict panel) { \
        const Matrix *matrix = span->matrix; \
        const Int stride = span->stride, columns = span->columns; \
        for (int a = 0; a < ACROSS; a++) { \
            const uint8_t *at = span->rows + a * LANES * stride; \
            if (scaled) at = band_at(matrix, span->row + a * LANES, span->first * 4 / terms); \
            ScaleWalk scales = walk_scales(matrix, span->row + a * LANES, span->first); \
            for (Int c = 0; c < columns; c += STEP(terms, wide, scaled), at += STEP_BYTES(terms, scaled)) { \
                float *to = (float *)panel + c / wide * PANEL + a * LANES; \
                ahead = fetch(ahead, STEP(terms, wide, scaled) / terms / wide * SQUARE / 2); \
                EACH_TERM(name, terms, wide, scaled, at, span->first, store(to + (i * terms + j) * PANEL, w[j])) \
            } \
        } \
    } \
    static void single_##name(const Matrix *matrix, Int row, const char *x, float *out) { \
        const Int stride = matrix->stride, columns = matrix->columns; \
        for (int a = 0; a < ACROSS; a++, row += LANES) { \
            const uint8_t *at = scaled ? band_at(matrix, row, 0) : matrix->data + row * stride; \
            const uint8_t *ahead = matrix->data + (row + (scaled ? BAND : LANES)) * stride; \
            ScaleWalk scales = walk_scales(matrix, row, 0); \
            vf total = splat(0); \
            for (Int c = 0; c < columns;) { \
                vf sums[chains] = {0}; \
                for (Int end = least(c + CHUNK, columns); c < end; \
                     c += STEP(terms, wide, scaled), at += STEP_BYTES(terms, scaled)) { \
                    const float *token = (const float *)x + (size_t)c / wide; \
                    EACH_TERM(name, terms, wide, scaled, at, 0, { \
                        vf *sum = &sums[(i * terms + j) % chains]; \
                        if (!j && i * SQUARE % 64 == 0) ahead = fetch(ahead, 64); \
                        *sum = add_term(*sum, w[j], token + i * terms + j, wide > 1); \
                    }) \
                } \
                UNROLL for (int chain = 0; chain < chains; chain++) total += sums[chain]; \
            } \
            store(out + a * LANES, total); \
        } \
    } \
    static void tiles_##name(const void *panel, Int columns, const void *x, Int tokens, float *out, \
                             const uint8_t *next, Int bytes) { \
        float_tiles(panel, columns, x, tokens, out, next, bytes, wide, chains); \
    }

// Unpack each group of the block `at` into `group`, and `use` it. It fetches `pace` bytes a group.
#define BLOCK_GROUPS(name, block, matrix, pace, group, use) \
    UNROLL for (int g = 0; g < block / 32; g++) { \
        ahead = fetch(ahead, pace); \
        unpack_##name(at, stride, g, matrix, group); \
        use; \
    }

#define GRID_GROUPS(name, block, matrix, pace, group, use) \
    Points points[block / 32]; \
    UNROLL for (int g = 0; g < block / 32; g++) points_##name(at, stride, g, &points[g]); \
    _Pragma("GCC unroll 1") for (int g = 0; g < block / 32; g++) { \
        ahead = fetch(ahead, pace); \
        unpack_##name(&points[g], matrix, group); \
        use; \
    }

#define GROUP_WALKS(EACH_GROUP, name, block, bytes, bits, parts) \
    static void panel_##name(const Span *span, const uint8_t *ahead, void *restrict panel) { \
        const Int stride = span->stride; \
        for (int a = 0; a < ACROSS; a++) { \
            const uint8_t *restrict at = span->rows + a * LANES * stride; \
            Group *group = (Group *)panel + a * GROUPS; \
            for (Int c = 0; c < span->columns; c += block, at += bytes) { \
                EACH_GROUP(name, block, span->matrix, bytes * LANES * 16 / block, group, group++) \
            } \
        } \
    } \
    static void single_##name(const Matrix *matrix, Int row, const char *x, float *out) { \
        const Int stride = matrix->stride, columns = matrix->columns; \
        for (int a = 0; a < ACROSS; a++, row += LANES) { \
            const uint8_t *at = matrix->data + row * stride, *ahead = at + LANES * stride; \
            const Rounded *token = (const Rounded *)x; \
            vf total = splat(0); \
            for (Int c = 0; c < columns;) { \
                vf sums[1][ACROSS] = {0}; \
                for (Int end = least(c + CHUNK, columns); c < end; c += block, at += bytes) { \
                    Group group; \
                    EACH_GROUP(name, block, matrix, bytes * LANES * 32 / block, &group, \
                               add_group(sums, &group, 1, token++, 1, 1, bits, parts)) \
                } \
                total += sums[0][0]; \
            } \
            store(out + a * LANES, total); \
        } \
    }

#define BLOCK_WALKS(...) GROUP_WALKS(BLOCK_GROUPS, __VA_ARGS__)
#define GRID_WALKS(...) GROUP_WALKS(GRID_GROUPS, __VA_ARGS__)

#define UNPACK_CODES(name, bytes, bits, parts, group) \
    UNROLL for (int i = 0; i < 8; i++) (group)->q[i] = codes_##name(at, i, &matrix); \
    scale_codes(&scales, c, bits, parts, group); \
    at += bytes * BAND;

#define CODE_SINGLE(function, name, bytes, bits, parts, limbs) \
    static void function(const Matrix *given, Int row, const char *x, float *out) { \
        const Matrix matrix = *given; \
        for (int a = 0; a < ACROSS; a++, row += LANES) { \
            const uint8_t *at = band_at(&matrix, row, 0), *ahead = matrix.data + (row + BAND) * matrix.stride; \
            ScaleWalk scales = walk_scales(&matrix, row, 0); \
            const Rounded *token = (const Rounded *)x; \
            vf totals[limbs] = {0}; \
            for (Int c = 0; c < matrix.columns; token += (limbs - 1) * GROUPS) { \
                vf sums[limbs][ACROSS] = {0}; \
                for (Int end = least(c + CHUNK, matrix.columns); c < end; c += 32) { \
                    Group group; \
                    ahead = fetch(ahead, bytes * LANES); \
                    UNPACK_CODES(name, bytes, bits, parts, &group) \
                    add_group(sums, &group, 1, token++, limbs, 1, bits, parts); \
                } \
                UNROLL for (int t = 0; t < limbs; t++) totals[t] += sums[t][0]; \
            } \
            UNROLL for (int t = 0; t < limbs; t++) store(out + t * PANEL + a * LANES, totals[t]); \
        } \
    }

#define CODE_WALKS(name, bytes, bits, parts) \
    static void panel_##name(const Span *span, const uint8_t *ahead, void *restrict panel) { \
        const Matrix matrix = *span->matrix; \
        for (int a = 0; a < ACROSS; a++) { \
            const uint8_t *at = band_at(&matrix, span->row + a * LANES, span->first / 32 * bytes); \
            ScaleWalk scales = walk_scales(&matrix, span->row + a * LANES, span->first); \
            Group *group = (Group *)panel + a * GROUPS; \
            for (Int c = span->first; c < span->first + span->columns; c += 32, group++) { \
                ahead = fetch(ahead, bytes * LANES / 2); \
                UNPACK_CODES(name, bytes, bits, parts, group) \
            } \
        } \
    } \
    CODE_SINGLE(single_##name, name, bytes, bits, parts, 1) \
    CODE_SINGLE(limbs_##name, name, bytes, bits, parts, LIMBS)

FLOAT_FORMATS(FLOAT_WALKS)
BLOCK_FORMATS(BLOCK_WALKS)
GRID_FORMATS(GRID_WALKS)
CODE_FORMATS(CODE_WALKS)

// The forms in which a product takes its input.
enum { AS_FLOATS, AS_PAIRS, AS_BYTES };

typedef struct {
    Int block, bytes;  // the columns that are unpacked at once, and their size
    Int unit;          // the columns of a row are a multiple of this, if it is to be read where it lies
    int form, bits, parts;
    Unpack *unpack;
    Tiles *tiles;
    Single *single, *single_in_limbs;
} Format;

#define FLOAT_ENTRY(name, terms, wide, ...) \
    {LANES * terms * wide, SQUARE, terms * wide, wide > 1 ? AS_PAIRS : AS_FLOATS, 0, 0, panel_##name, tiles_##name, single_##name},
#define INTEGER_FIELDS(name, block, bytes, bits, parts) \
    block, bytes, 32, AS_BYTES, bits, parts, panel_##name, tiles_##bits##_##parts, single_##name
#define BLOCK_ENTRY(...) {INTEGER_FIELDS(__VA_ARGS__)},
#define CODE_ENTRY(name, ...) {INTEGER_FIELDS(name, 32, __VA_ARGS__), limbs_##name},
#define NAME(name, ...) #name,

static const Format FORMATS[] = {
    FLOAT_FORMATS(FLOAT_ENTRY) BLOCK_FORMATS(BLOCK_ENTRY) GRID_FORMATS(BLOCK_ENTRY) CODE_FORMATS(CODE_ENTRY)};
static const char *const FORMAT_NAMES[] = {
    FLOAT_FORMATS(NAME) BLOCK_FORMATS(NAME) GRID_FORMATS(NAME) CODE_FORMATS(NAME) NULL};

typedef union {
    _Alignas(64) float floats[CHUNK][PANEL];
    Group groups[ACROSS * GROUPS];
} Panel;

static Int bytes_of(const Format *format, Int columns) { return columns * format->bytes / format->block; }

// Whether `count` rows from `row` can be read where they lie, up to a column. A last block may reach into the next row.
static bool is_readable(const Matrix *matrix, Int row, Int count, Int end) {
    const Format *format = &FORMATS[matrix->format];
    if (matrix->scaling) return true;
    bool followed = (matrix->rows - row - PANEL) * matrix->stride >= format->bytes;
    return count == PANEL && (end % format->block == 0 || (end % format->unit == 0 && followed));
}

// Unpack `columns` columns from `first`, of `count` rows from `row`. `ahead` is as in Unpack.
static void unpack_chunk(const Matrix *matrix, Int row, Int count, Int first, Int columns, const uint8_t *ahead,
                         Panel *panel) {
    const Format *format = &FORMATS[matrix->format];
    const uint8_t *rows = matrix->data + row * matrix->stride + bytes_of(format, first);
    if (is_readable(matrix, row, count, first + columns)) {
        format->unpack(&(Span){matrix, rows, matrix->stride, row, first, columns}, ahead, panel);
    } else {  // at the matrix's edge, read from a padded copy
        uint8_t padded[PANEL * CHUNK * sizeof(float)];
        Int bytes = bytes_of(format, columns), whole = round_up(bytes, format->bytes), stride = count > 1 ? whole : 0;
        memset(padded, 0, most(PANEL * stride, whole));
        for (Int i = 0; i < count; i++) memcpy(padded + i * stride, rows + i * matrix->stride, bytes);
        format->unpack(&(Span){matrix, padded, stride, row, first, columns}, padded, panel);
    }
}

enum { MANY_TOKENS = 16 };

// sums[tokens][PANEL] = `count` rows from `row` times x[chunk][tokens][the chunk's values]. Each limb is a token here.
static void multiply_rows(const Matrix *matrix, Int row, Int count, const char *x, Int x_stride, Int tokens,
                          float *sums) {
    const Format *format = &FORMATS[matrix->format];
    if (tokens == matrix->limbs && is_readable(matrix, row, count, matrix->columns)) {
        (tokens > 1 ? format->single_in_limbs : format->single)(matrix, row, x, sums);
        return;
    }
    memset(sums, 0, tokens * PANEL * sizeof(float));
    for (Int first = 0; first < matrix->columns; first += CHUNK, x += x_stride) {
        Panel panel;
        Int columns = least(matrix->columns - first, CHUNK), due = PANEL * bytes_of(format, columns);
        // Many tokens give the tiles time to fetch all that is due, and then the unpacking never waits for memory.
        Int early = tokens < MANY_TOKENS ? due / 2 : 0;
        const uint8_t *next = matrix->data + (row + PANEL) * matrix->stride + PANEL * bytes_of(format, first);
        unpack_chunk(matrix, row, count, first, columns, early ? next : (const uint8_t *)&panel, &panel);
        format->tiles(&panel, columns, x, tokens, sums, next + early, due - early);
    }
}
