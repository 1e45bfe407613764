// Vectors of LANES 32-bit values, with the compiler's own operators.
//
// An instruction set's file defines LANES, includes this, defines the functions below, and includes kernels.h.
#pragma once

#include <float.h>
#include <math.h>
#include <string.h>

#include "machine.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));

#ifndef UNSIGNED_WEIGHTS
#define UNSIGNED_WEIGHTS 0  // 1 if dot_bytes takes weights of eight bits as unsigned too
#endif

enum {
    PANEL = LANES < 16 ? 16 : 32,  // the matrix rows, or cached positions, that are multiplied side by side
    ACROSS = PANEL / LANES,        // the vectors in a panel's width
};

INLINE vf multiply_add(vf a, vf b, vf c);
INLINE vf larger(vf a, vf b);  // NaN if b is
INLINE vf smaller(vf a, vf b);
INLINE float sum_of(vf x);
INLINE float largest_of(vf x);

// Float16: LANES consecutive values, or the two in each lane.
INLINE vf load_halves(const uint16_t *from);
INLINE void store_halves(uint16_t *to, vf x);
INLINE void split_halves(vu x, vf *low, vf *high);

// Sixteen bytes from each of LANES rows, transposed: words[i] holds bytes 4i to 4i + 3 of every row, one row a lane.
INLINE void load_words(const uint8_t *from, Int stride, vu words[4]);

// The same for 4 * LANES bytes, which takes fewer instructions and reads each line of the CPU's cache in one go.
INLINE void load_square(const uint8_t *from, Int stride, vu words[LANES]);

// table[i] for each byte i, which is under 16.
INLINE vu look_up(const int8_t table[16], vu indices);

// table[i] for the eight nibbles of each lane; as bitsandbytes has it, a byte's upper one comes first. After the sixteen
// floats come the same by planes: all their first bytes, then all their second ones, and so on.
INLINE void look_up_nibbles(const float table[32], vu word, vf terms[8]);

// table[i] for the i in each half of a lane. It has `size` entries, whose bytes are under 16. After them come the same
// in sixteen bits, with their third and fourth bytes in the upper halves of the first two.
typedef union { vu all; uint16_t each[2 * LANES]; } Pairs;
INLINE void gather_pairs(const uint32_t *table, int size, const Pairs *indices, vu words[2]);

// Add to each lane of `sums` the two products of its BF16 values in `w` and `x`. Only a set that
// ec_bf16_set() names has an instruction for it, and may run that only then.
INLINE vf dot_pairs(vf sums, vu w, vu x);

// Bits 4i to 4i + 3 of each lane, one in each of its bytes, as 0 or `value`, which is 8 or 16.
INLINE vu spread_bits(vu x, int i, int value);

// Add to each lane of `sums` the four products of its bytes in `w` and `x`. The bytes of `x` are signed, and not -128.
// Those of `w` are under 2^bits, or signed if `bits` is 8 and UNSIGNED_WEIGHTS is 0. The sums start at zero and may be
// in a narrower form, which holds dot_run(bits) calls, and which `settle` turns into 32-bit integers.
INLINE vi dot_bytes(vi sums, vu w, vu x, int bits);
INLINE int dot_run(int bits);
INLINE vi settle(vi sums, int bits);

INLINE vf splat(float x) { return x - (vf){0}; }
INLINE vf floats(vi x) { return __builtin_convertvector(x, vf); }
INLINE vf choose(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }
INLINE vf magnitude(vf x) { return (vf)((vu)x & 0x7fffffff); }

INLINE vf load(const float *from) {
    vf x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(float *to, vf x) { memcpy(to, &x, sizeof x); }

// The first `count` lanes, if there are fewer than LANES; the others are zero.
INLINE vf load_some(const float *from, Int count) {
    if (__builtin_expect(count >= LANES, 1)) return load(from);
    float some[LANES] = {0};
    memcpy(some, from, count * sizeof(float));
    return load(some);
}

INLINE void store_some(float *to, vf x, Int count) {
    if (__builtin_expect(count >= LANES, 1)) {
        store(to, x);
    } else {
        float all[LANES];
        store(all, x);
        memcpy(to, all, count * sizeof(float));
    }
}

INLINE vf load_bf16(const uint16_t *from) {
#if LANES == 8  // GCC would widen each half by itself
    return (vf)((vu)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i_u *)from)) << 16);
#else
    uint16_t __attribute__((vector_size(2 * LANES))) values;
    memcpy(&values, from, sizeof values);
    return (vf)(__builtin_convertvector(values, vu) << 16);
#endif
}

// dot_pairs without an instruction for it.
INLINE vf widened_dot(vf sums, vu w, vu x) {
    sums = multiply_add((vf)(w & 0xffff0000), (vf)(x & 0xffff0000), sums);
    return multiply_add((vf)(w << 16), (vf)(x << 16), sums);
}

INLINE vf lane_numbers(void) { return load((const float[]){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}); }

// Adding this rounds a float under 2^22 to an integer, and leaves that integer in the low bits.
static const float ROUNDER = 0x1.8p23f;
