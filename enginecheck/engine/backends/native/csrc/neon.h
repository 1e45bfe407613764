// The vector layer for 64-bit Arm, apart from dot_bytes.
#pragma once

#include <arm_neon.h>

#define LANES 4
#include "vector.h"

INLINE vf multiply_add(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
INLINE vf larger(vf a, vf b) { return vmaxq_f32(a, b); }
INLINE vf smaller(vf a, vf b) { return vminq_f32(a, b); }
INLINE float sum_of(vf x) { return vaddvq_f32(x); }
INLINE float largest_of(vf x) { return vmaxvq_f32(x); }

INLINE vf widen_halves(uint16x4_t x) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }
INLINE vf load_halves(const uint16_t *from) { return widen_halves(vld1_u16(from)); }
INLINE void store_halves(uint16_t *to, vf x) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(x))); }

INLINE void split_halves(vu x, vf *low, vf *high) {
    *low = widen_halves(vmovn_u32(x));
    *high = widen_halves(vshrn_n_u32(x, 16));
}

INLINE void load_words(const uint8_t *from, Int stride, vu words[4]) {
    vu rows[4];
    UNROLL for (int i = 0; i < 4; i++) rows[i] = (vu)vld1q_u8(from + i * stride);
    vu a = vzip1q_u32(rows[0], rows[2]), b = vzip1q_u32(rows[1], rows[3]);
    vu c = vzip2q_u32(rows[0], rows[2]), d = vzip2q_u32(rows[1], rows[3]);
    words[0] = vzip1q_u32(a, b);
    words[1] = vzip2q_u32(a, b);
    words[2] = vzip1q_u32(c, d);
    words[3] = vzip2q_u32(c, d);
}

INLINE void load_square(const uint8_t *from, Int stride, vu words[LANES]) { load_words(from, stride, words); }

INLINE void look_up_nibbles(const float table[32], vu word, vf terms[8]) {
    const uint8_t *bytes = (const uint8_t *)table;
    uint8x16x4_t all = {{vld1q_u8(bytes), vld1q_u8(bytes + 16), vld1q_u8(bytes + 32), vld1q_u8(bytes + 48)}};
    UNROLL for (int i = 0; i < 8; i++)
        terms[i] = (vf)vqtbl4q_u8(all, (uint8x16_t)((word >> 4 * (i ^ 1) & 15) * 0x04040404 + 0x03020100));
}

INLINE vu look_up(const int8_t table[16], vu indices) { return (vu)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)indices); }

INLINE void gather_pairs(const uint32_t *table, int size, const Pairs *indices, vu words[2]) {
    const uint16_t *at = indices->each;
    UNROLL for (int i = 0; i < 2; i++) words[i] = (vu){table[at[i]], table[at[i + 2]], table[at[i + 4]], table[at[i + 6]]};
}

INLINE vu spread_bits(vu x, int i, int value) {
    uint8x16_t repeated = vqtbl1q_u8((uint8x16_t)x, (uint8x16_t)(((vu){0, 4, 8, 12} + i / 2) * 0x01010101));
    return (vu)vtstq_u8(repeated, (uint8x16_t)vdupq_n_u32(0x08040201u << i % 2 * 4)) & 0x01010101 * value;
}

INLINE int dot_run(int bits) { return 8; }
INLINE vi settle(vi sums, int bits) { return sums; }
