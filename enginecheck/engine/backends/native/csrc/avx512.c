// The vector layer for x86-64 with AVX-512 and its VNNI extension.
#if defined(__x86_64__)

#include <immintrin.h>
#include <math.h>
#include <string.h>

#if defined(EMULATE_AVX512)
#include "avx512_emulation.h"  // in tests/engine/backends/native
#elif defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c,tune=icelake-server")
#endif

#define LANES 16
#define UNSIGNED_WEIGHTS 1
#include "vector.h"

INLINE vf multiply_add(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf larger(vf a, vf b) { return _mm512_max_ps(a, b); }
INLINE vf smaller(vf a, vf b) { return _mm512_min_ps(a, b); }
INLINE float sum_of(vf x) { return _mm512_reduce_add_ps(x); }
INLINE float largest_of(vf x) { return _mm512_reduce_max_ps(x); }

INLINE vf load_halves(const uint16_t *from) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i_u *)from)); }
INLINE void store_halves(uint16_t *to, vf x) { _mm256_storeu_si256((__m256i_u *)to, _mm512_cvtps_ph(x, 0)); }

INLINE void split_halves(vu x, vf *low, vf *high) {
    *low = _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)x));
    *high = _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)(x >> 16)));
}

INLINE __m128i load_16_bytes(const void *from) { return _mm_loadu_si128((const __m128i_u *)from); }

INLINE void transpose_fours(const __m512i rows[4], vu words[4]) {
    __m512i a = _mm512_unpacklo_epi32(rows[0], rows[1]), b = _mm512_unpacklo_epi32(rows[2], rows[3]);
    __m512i c = _mm512_unpackhi_epi32(rows[0], rows[1]), d = _mm512_unpackhi_epi32(rows[2], rows[3]);
    words[0] = (vu)_mm512_unpacklo_epi64(a, b);
    words[1] = (vu)_mm512_unpackhi_epi64(a, b);
    words[2] = (vu)_mm512_unpacklo_epi64(c, d);
    words[3] = (vu)_mm512_unpackhi_epi64(c, d);
}

INLINE void load_words(const uint8_t *from, Int stride, vu words[4]) {
    __m512i rows[4];
    UNROLL for (int i = 0; i < 4; i++) {
        rows[i] = _mm512_castsi128_si512(load_16_bytes(from + i * stride));
        rows[i] = _mm512_inserti32x4(rows[i], load_16_bytes(from + (i + 4) * stride), 1);
        rows[i] = _mm512_inserti32x4(rows[i], load_16_bytes(from + (i + 8) * stride), 2);
        rows[i] = _mm512_inserti32x4(rows[i], load_16_bytes(from + (i + 12) * stride), 3);
    }
    transpose_fours(rows, words);
}

INLINE __m512i load_twice_32_bytes(const uint8_t *low, const uint8_t *high) {
    __m512i first = _mm512_castsi256_si512(_mm256_loadu_si256((const __m256i_u *)low));
    return _mm512_inserti64x4(first, _mm256_loadu_si256((const __m256i_u *)high), 1);
}

INLINE void load_square(const uint8_t *from, Int stride, vu words[LANES]) {
    __m512i rows[4][4];  // for each sixteen bytes, as load_words has them
    UNROLL for (int i = 0; i < 4; i++) {
        const uint8_t *a = from + i * stride, *b = a + 4 * stride, *c = a + 8 * stride, *d = a + 12 * stride;
        UNROLL for (int half = 0; half < 2; half++) {
            __m512i low = load_twice_32_bytes(a + 32 * half, b + 32 * half);
            __m512i high = load_twice_32_bytes(c + 32 * half, d + 32 * half);
            rows[2 * half][i] = _mm512_shuffle_i32x4(low, high, 0x88);
            rows[2 * half + 1][i] = _mm512_shuffle_i32x4(low, high, 0xdd);
        }
    }
    UNROLL for (int i = 0; i < 4; i++) transpose_fours(rows[i], words + 4 * i);
}

INLINE vu look_up(const int8_t table[16], vu indices) {
    return (vu)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_16_bytes(table)), (__m512i)indices);
}

INLINE void look_up_nibbles(const float table[32], vu word, vf terms[8]) {
    UNROLL for (int i = 0; i < 8; i++) terms[i] = _mm512_permutexvar_ps((__m512i)(word >> 4 * (i ^ 1)), load(table));
}

INLINE vf dot_pairs(vf sums, vu w, vu x) {
#if defined(EMULATE_AVX512) || !HAS_BF16_ASSEMBLER
    return widened_dot(sums, w, x);
#else
    __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(w), "v"(x));
    return sums;
#endif
}

// Each permutation covers 64 entries, and the higher bits of an index choose among them. A gather is much slower.
INLINE void gather_pairs(const uint32_t *table, int size, const Pairs *pairs, vu words[2]) {
    const vu indices = pairs->all;
    const float *packed = (const float *)table + size;
    __m512i found[16], index = (__m512i)indices;
    UNROLL for (int i = 0; i < size / 64; i++)
        found[i] = _mm512_permutex2var_epi16((__m512i)load(packed + 32 * i), index, (__m512i)load(packed + 32 * i + 16));
    UNROLL for (int level = 0; level < 4; level++) {
        __mmask32 upper = _mm512_movepi16_mask((__m512i)(indices << (9 - level)));
        const int count = size / 128 >> level;
        UNROLL for (int i = 0; i < count; i++) found[i] = _mm512_mask_blend_epi16(upper, found[2 * i], found[2 * i + 1]);
    }
    vu both = (vu)found[0];
    words[0] = (both & 0x0f0f) | (both << 12 & 0x0f0f0000);
    words[1] = (both >> 16 & 0x0f0f) | (both >> 4 & 0x0f0f0000);
}

INLINE vu spread_bits(vu x, int i, int value) {
    vu order = ((vu){0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12} + i / 2) * 0x01010101;
    vu repeated = (vu)_mm512_shuffle_epi8((__m512i)(i % 2 ? x : x << 4), (__m512i)order);
    return (vu)_mm512_min_epu8((__m512i)(repeated & 0x80402010), _mm512_set1_epi8(value));
}

INLINE vi dot_bytes(vi sums, vu w, vu x, int bits) {
#if defined(EMULATE_AVX512)
    return (vi)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)w, (__m512i)x);
#else
    __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(w), "v"(x));  // keeps the sums in their registers
    return sums;
#endif
}

INLINE int dot_run(int bits) { return 8; }
INLINE vi settle(vi sums, int bits) { return sums; }

#include "kernels.h"

const InstructionSet avx512_set = {"AVX-512", KERNELS, FORMAT_NAMES};

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
