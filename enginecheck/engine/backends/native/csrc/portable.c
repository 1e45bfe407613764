// The vector layer for any CPU, in the compiler's generic vectors.
#define LANES 4
#include "vector.h"

typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t unsigned_shorts __attribute__((vector_size(4 * LANES)));

INLINE vf multiply_add(vf a, vf b, vf c) { return a * b + c; }
INLINE vf larger(vf a, vf b) { return choose(a > b, a, b); }
INLINE vf smaller(vf a, vf b) { return choose(a < b, a, b); }
INLINE float sum_of(vf x) { return (x[0] + x[2]) + (x[1] + x[3]); }

INLINE float largest_of(vf x) {
    x = larger(x, (vf){x[2], x[3], x[0], x[1]});
    return x[0] > x[1] ? x[0] : x[1];
}

// The exponents' biases differ by 112.
INLINE vf widen_halves(vu halves) {
    vi size = (vi)(halves & 0x7fff), normal = (size << 13) + (112 << 23) + ((size >= 0x7c00) & (112 << 23));
    return (vf)((vu)choose(size < 0x400, floats(size) * 0x1p-24f, (vf)normal) | (halves & 0x8000) << 16);
}

INLINE vf load_halves(const uint16_t *from) { return widen_halves((vu){from[0], from[1], from[2], from[3]}); }

INLINE void store_halves(uint16_t *to, vf x) {
    vf size = magnitude(x);
    vu bits = (vu)size, tiny = (vu)(size + 0.5f) & 0x7ff;
    vu normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;  // rounds to the nearest, ties to even
    vu special = 0x7c00 | ((vu)(size != size) & 0x200);
    vu halves = (vu)choose(size < 0x1p-14f, (vf)tiny, choose(size < 0x1p16f, (vf)normal, (vf)special));
    for (int i = 0; i < LANES; i++) to[i] = halves[i] | (((vu)x)[i] >> 16 & 0x8000);
}

INLINE void split_halves(vu x, vf *low, vf *high) {
    *low = widen_halves(x);
    *high = widen_halves(x >> 16);
}

INLINE void load_words(const uint8_t *from, Int stride, vu words[4]) {
    vu rows[4];
    UNROLL for (int i = 0; i < 4; i++) memcpy(&rows[i], from + i * stride, 16);
    UNROLL for (int i = 0; i < 4; i++) words[i] = (vu){rows[0][i], rows[1][i], rows[2][i], rows[3][i]};
}

INLINE void load_square(const uint8_t *from, Int stride, vu words[LANES]) { load_words(from, stride, words); }

INLINE void look_up_nibbles(const float table[32], vu word, vf terms[8]) {
    for (int i = 0; i < 8; i++)
        for (int lane = 0; lane < LANES; lane++) terms[i][lane] = table[word[lane] >> 4 * (i ^ 1) & 15];
}

INLINE vf dot_pairs(vf sums, vu w, vu x) { return widened_dot(sums, w, x); }

INLINE vu look_up(const int8_t table[16], vu indices) {
    uint8_t bytes[sizeof indices];
    memcpy(bytes, &indices, sizeof bytes);
    for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = table[bytes[i]];
    memcpy(&indices, bytes, sizeof bytes);
    return indices;
}

INLINE void gather_pairs(const uint32_t *table, int size, const Pairs *indices, vu words[2]) {
    const uint16_t *at = indices->each;
    UNROLL for (int i = 0; i < 2; i++) words[i] = (vu){table[at[i]], table[at[i + 2]], table[at[i + 4]], table[at[i + 6]]};
}

INLINE vu spread_bits(vu x, int i, int value) { return ((x >> 4 * i & 15) * 0x00204081 & 0x01010101) * value; }

INLINE shorts even_bytes(vu x) { return (shorts)((unsigned_shorts)x << 8) >> 8; }
INLINE vi add_pairs(vi x) { return ((vi)((vu)x << 16) >> 16) + (x >> 16); }

INLINE vi dot_bytes(vi sums, vu w, vu x, int bits) {
    shorts pairs = even_bytes(w) * even_bytes(x) + ((shorts)w >> 8) * ((shorts)x >> 8);
    return bits < 8 ? (vi)((shorts)sums + pairs) : sums + add_pairs((vi)pairs);
}

INLINE int dot_run(int bits) { return bits < 8 ? 128 >> bits : 8; }
INLINE vi settle(vi sums, int bits) { return bits < 8 ? add_pairs(sums) : sums; }

#include "kernels.h"

const InstructionSet portable_set = {"portable", KERNELS, FORMAT_NAMES};
