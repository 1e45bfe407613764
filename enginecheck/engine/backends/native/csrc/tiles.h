// The innermost loops: a panel of weights times a few tokens, with the sums in registers.
//
// A token's sums are formed in one order, whatever the size of its tile, so they do not depend on the other tokens.
#pragma once

#include "grids.h"
#include "schemes.h"

// The tokens in a tile. Vectors of sixteen lanes come with twice the registers.
enum { TILE = LANES < 16 ? 6 : 12, INTEGER_TILE = LANES < 16 ? 4 : 6, GROUPS = CHUNK / 32 };

// Memory to fetch into the CPU's cache during a loop, `pace` bytes in each round.
typedef struct { const uint8_t *at; Int pace; } Ahead;

INLINE const uint8_t *fetch(const uint8_t *at, Int bytes) {
    if (fetches_to_level_1) for (Int i = 0; i < bytes; i += 64) __builtin_prefetch(at + i, 0, 3);
    else for (Int i = 0; i < bytes; i += 64) __builtin_prefetch(at + i, 0, 2);
    return at + bytes;
}

// out[t, i] = the sum over k of w[k, i] * x[t, k], for i under PANEL.
typedef struct {
    const void *w;
    const float *x;
    float *out;
    Int depth, x_stride, out_stride;
    Ahead ahead;  // a round is one k, and the pace is at most 4 * PANEL
    bool add;     // to what `out` holds
    Int chains;   // if there are several, the terms take turns among that many sums, which are added to `out` in order
} Tile;

// What `w` holds. With BF16 pairs, `x` holds those too.
enum { TILE_F32, TILE_F16, TILE_PAIRS };

INLINE vf add_term(vf sum, vf w, const float *x, bool pairs) {
    if (!pairs) return multiply_add(w, splat(*x), sum);
    uint32_t pair;
    memcpy(&pair, x, sizeof pair);
    return dot_pairs(sum, (vu)w, pair + (vu){0});
}

INLINE void float_tile_of(const Tile *tile, int tokens, int kind) {
    const Int chains = kind == TILE_F16 ? 1 : most(tile->chains, 1), bytes = PANEL * (kind == TILE_F16 ? 2 : 4);
    const float *next_x = tile->x + tokens * tile->x_stride;
    const uint8_t *ahead = tile->ahead.at;
    const Tile to = *tile;
    for (Int chain = 0; chain < chains; chain++) {
        vf sums[TILE][ACROSS];
        UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int a = 0; a < ACROSS; a++) sums[t][a] = splat(0);
        const char *w = (const char *)to.w + chain * bytes;
        _Pragma("GCC unroll 2") for (const float *x = to.x + chain; x < to.x + to.depth; x += chains, w += chains * bytes) {
            __builtin_prefetch(ahead += to.ahead.pace);
            if (PANEL > 16) __builtin_prefetch(ahead + 64);
            __builtin_prefetch(next_x += TILE);  // the tokens of a whole step fit only in level 3
            vf weights[ACROSS];
            UNROLL for (int a = 0; a < ACROSS; a++)
                weights[a] = kind == TILE_F16 ? load_halves((const uint16_t *)w + a * LANES) : load((const float *)w + a * LANES);
            UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int a = 0; a < ACROSS; a++)
                sums[t][a] = add_term(sums[t][a], weights[a], x + t * to.x_stride, kind == TILE_PAIRS);
        }
        UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int a = 0; a < ACROSS; a++) {
            float *out = to.out + t * to.out_stride + a * LANES;
            store(out, to.add ? load(out) + sums[t][a] : sums[t][a]);
        }
    }
}

static void float_tile(const Tile *tile, Int tokens, int kind) {
#define CASE(n) \
    case n: \
        if (n <= TILE && kind == TILE_F32) float_tile_of(tile, n, TILE_F32); \
        if (n <= TILE && kind == TILE_F16) float_tile_of(tile, n, TILE_F16); \
        if (n <= TILE && kind == TILE_PAIRS) float_tile_of(tile, n, TILE_PAIRS); \
        break;
    switch (tokens) {
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
    }
#undef CASE
}

// Thirty-two of a token's values as scale * q, with the sums of all of them and of each sixteen.
typedef struct { int8_t q[32]; float scale, sum, part_sums[2]; } Rounded;

// `rest` is what the rounding leaves of the values, if it is wanted. It may be `x`.
INLINE void round_to_bytes(const float *x, Rounded *out, float *rest) {
    enum { VECTORS = 32 / LANES };
    typedef uint8_t bytes __attribute__((vector_size(32)));
    typedef uint32_t words __attribute__((vector_size(128)));
    vf peaks = splat(0), sums[2] = {splat(0), splat(0)};
    UNROLL for (int i = 0; i < VECTORS; i++) peaks = larger(peaks, magnitude(load(x + i * LANES)));
    float peak = largest_of(peaks), inverse = peak > 1e-36f ? 127 / peak : 0;
    union { vf parts[VECTORS]; words all; } rounded;
    UNROLL for (int i = 0; i < VECTORS; i++) {
        rounded.parts[i] = multiply_add(load(x + i * LANES), splat(inverse), splat(ROUNDER));
        sums[2 * i / VECTORS] += rounded.parts[i] - ROUNDER;
    }
    bytes q = __builtin_convertvector(rounded.all, bytes);
    memcpy(out->q, &q, sizeof q);
    float first = sum_of(sums[0]), second = sum_of(sums[1]);
    out->scale = peak / 127 + 0 * (first + second);  // NaN if a value is not finite
    out->sum = out->scale * (first + second);
    out->part_sums[0] = out->scale * first;
    out->part_sums[1] = out->scale * second;
    UNROLL for (int i = 0; i < VECTORS; i++)
        if (rest) store(rest + i * LANES, multiply_add(ROUNDER - rounded.parts[i], splat(out->scale), load(x + i * LANES)));
}

// sums[t][a] += w[a * GROUPS] · x[t * GROUPS]. The sums of x are 0 from the token `summed` on.
INLINE void add_group(vf sums[][ACROSS], const Group *w, int across, const Rounded *x, int tokens, int summed,
                      int bits, int parts) {
    const bool offsets = bits != 8 || UNSIGNED_WEIGHTS;
    bits = bits > 8 ? 8 : bits;
    const int words = 8 / parts, run = dot_run(bits) < words ? dot_run(bits) : words;
#define EACH UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int a = 0; a < across; a++)
    UNROLL for (int part = 0; part < parts; part++) {
        vi whole[INTEGER_TILE][ACROSS], narrow[INTEGER_TILE][ACROSS];
        EACH whole[t][a] = (vi){0};
        UNROLL for (int i = 0; i < words; i++) EACH {
            uint32_t four;
            memcpy(&four, x[t * GROUPS].q + 4 * (part * words + i), 4);
            vi before = i % run ? narrow[t][a] : (vi){0};
            narrow[t][a] = dot_bytes(before, w[a * GROUPS].q[part * words + i], four + (vu){0}, bits);
            if (i % run == run - 1) whole[t][a] += settle(narrow[t][a], bits);
        }
        EACH {
            const Group *group = &w[a * GROUPS];
            const Rounded *token = &x[t * GROUPS];
            vf sum = multiply_add(floats(whole[t][a]), group->scale[part] * token->scale, sums[t][a]);
            float total = parts == 1 ? token->sum : token->part_sums[part];
            sums[t][a] = offsets && t < summed ? multiply_add(group->offset[part], splat(total), sum) : sum;
        }
    }
#undef EACH
}

INLINE void integer_tile(const Group *panel, Int groups, const Rounded *x, float *out, Ahead *ahead, int tokens,
                         int bits, int parts) {
    vf sums[INTEGER_TILE][ACROSS];
    UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int a = 0; a < ACROSS; a++) sums[t][a] = splat(0);
    for (Int g = 0; g < groups; g++) {
        ahead->at = fetch(ahead->at, ahead->pace);
        for (Int i = 0; i < tokens * (Int)sizeof *x; i += 64)
            __builtin_prefetch((const char *)(x + tokens * (GROUPS + g)) + i);
        add_group(sums, panel + g, ACROSS, x + g, tokens, tokens, bits, parts);
    }
    UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int a = 0; a < ACROSS; a++)
        store(out + t * PANEL + a * LANES, load(out + t * PANEL + a * LANES) + sums[t][a]);
}

// out[tokens][PANEL] += an unpacked panel of `columns` columns times x[tokens][a chunk].
// Meanwhile it fetches `bytes` from `next`.
typedef void Tiles(const void *panel, Int columns, const void *x, Int tokens, float *out, const uint8_t *next,
                   Int bytes);

// The panel is float[terms][PANEL], and a term has `wide` columns.
INLINE void float_tiles(const void *panel, Int columns, const void *x, Int tokens, float *out, const uint8_t *next,
                        Int bytes, Int wide, Int chains) {
    Int terms = pieces(columns, wide), stride = CHUNK / wide;
    Ahead ahead = {next, pieces(bytes, terms * pieces(tokens, TILE))};
    for (Int t = 0, count; t < tokens; t += count, ahead.at += terms * ahead.pace) {
        Int left = tokens - t;
        count = left >= 2 * TILE ? TILE : left > TILE ? left / 2 : left;  // a tile of one or two tokens is slow
        Tile tile = {panel, (const float *)x + t * stride, out + t * PANEL, terms, stride, PANEL, ahead, true, chains};
        float_tile(&tile, count, wide > 1 ? TILE_PAIRS : TILE_F32);
    }
}

#define TILES_OF(size, bits, parts) \
    for (; t + size <= tokens; t += size) \
        integer_tile(panel, groups, (const Rounded *)x + t * GROUPS, out + t * PANEL, &ahead, size, bits, parts);

// The panel is Group[ACROSS][GROUPS].
#define INTEGER_TILES(bits, parts) \
    static void tiles_##bits##_##parts(const void *panel, Int columns, const void *x, Int tokens, float *out, \
                                       const uint8_t *next, Int bytes) { \
        Int t = 0, groups = columns / 32; \
        Ahead ahead = {next, pieces(bytes, groups * pieces(tokens, INTEGER_TILE))}; \
        TILES_OF(INTEGER_TILE, bits, parts) \
        if (INTEGER_TILE > 4) TILES_OF(4, bits, parts) \
        TILES_OF(2, bits, parts) \
        TILES_OF(1, bits, parts) \
    }

INTEGER_TILES(4, 1)
INTEGER_TILES(5, 1)
INTEGER_TILES(8, 1)
INTEGER_TILES(4, 2)
INTEGER_TILES(6, 2)
INTEGER_TILES(5, 2)
INTEGER_TILES(7, 1)
INTEGER_TILES(7, 2)
INTEGER_TILES(9, 1)
