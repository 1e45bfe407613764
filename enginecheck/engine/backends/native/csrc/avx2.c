// The vector layer for x86-64 with AVX2, FMA and F16C.
#if defined(__x86_64__)

#include <immintrin.h>
#include <math.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c,tune=haswell")
#endif

#define LANES 8
#include "vector.h"

INLINE vf multiply_add(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf larger(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE vf smaller(vf a, vf b) { return _mm256_min_ps(a, b); }

INLINE float sum_of(vf x) {
    __m128 four = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1), two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

INLINE float largest_of(vf x) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_max_ss(two, _mm_movehdup_ps(two))[0];
}

INLINE __m128i load_16_bytes(const void *from) { return _mm_loadu_si128((const __m128i_u *)from); }
INLINE vf load_halves(const uint16_t *from) { return _mm256_cvtph_ps(load_16_bytes(from)); }
INLINE void store_halves(uint16_t *to, vf x) { _mm_storeu_si128((__m128i_u *)to, _mm256_cvtps_ph(x, 0)); }

INLINE void split_halves(vu x, vf *low, vf *high) {
    const vu order = {0x05040100, 0x0d0c0908, 0x07060302, 0x0f0e0b0a, 0x05040100, 0x0d0c0908, 0x07060302, 0x0f0e0b0a};
    __m256i sorted = _mm256_shuffle_epi8((__m256i)x, (__m256i)order);
    __m128i first = _mm256_castsi256_si128(sorted), second = _mm256_extracti128_si256(sorted, 1);
    *low = _mm256_cvtph_ps(_mm_unpacklo_epi64(first, second));
    *high = _mm256_cvtph_ps(_mm_unpackhi_epi64(first, second));
}

INLINE void load_words(const uint8_t *from, Int stride, vu words[4]) {
    __m256i rows[4];
    UNROLL for (int i = 0; i < 4; i++)
        rows[i] = _mm256_set_m128i(load_16_bytes(from + (i + 4) * stride), load_16_bytes(from + i * stride));
    __m256i a = _mm256_unpacklo_epi32(rows[0], rows[1]), b = _mm256_unpacklo_epi32(rows[2], rows[3]);
    __m256i c = _mm256_unpackhi_epi32(rows[0], rows[1]), d = _mm256_unpackhi_epi32(rows[2], rows[3]);
    words[0] = (vu)_mm256_unpacklo_epi64(a, b);
    words[1] = (vu)_mm256_unpackhi_epi64(a, b);
    words[2] = (vu)_mm256_unpacklo_epi64(c, d);
    words[3] = (vu)_mm256_unpackhi_epi64(c, d);
}

INLINE vu look_up(const int8_t table[16], vu indices) {
    return (vu)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_16_bytes(table)), (__m256i)indices);
}

INLINE void load_square(const uint8_t *from, Int stride, vu words[LANES]) {
    load_words(from, stride, words);
    load_words(from + 16, stride, words + 4);
}

// Each byte of the floats is looked up by itself, since a permutation across the halves is slow on AMD.
INLINE void look_up_nibbles(const float table[32], vu word, vf terms[8]) {
    const __m256i by_byte = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    vu sorted = (vu)_mm256_shuffle_epi8((__m256i)word, by_byte);
    UNROLL for (int lower = 0; lower < 2; lower++) {
        __m256i bytes[4], indices = (__m256i)((lower ? sorted : sorted >> 4) & 0x0f0f0f0f);
        UNROLL for (int i = 0; i < 4; i++)
            bytes[i] = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table + 4 + i)), indices);
        UNROLL for (int half = 0; half < 2; half++) {
            __m256i low = half ? _mm256_unpackhi_epi8(bytes[0], bytes[1]) : _mm256_unpacklo_epi8(bytes[0], bytes[1]);
            __m256i high = half ? _mm256_unpackhi_epi8(bytes[2], bytes[3]) : _mm256_unpacklo_epi8(bytes[2], bytes[3]);
            terms[4 * half + lower] = (vf)_mm256_unpacklo_epi16(low, high);
            terms[4 * half + 2 + lower] = (vf)_mm256_unpackhi_epi16(low, high);
        }
    }
}

INLINE vf dot_pairs(vf sums, vu w, vu x) { return widened_dot(sums, w, x); }

INLINE __m128i gather_four(const uint32_t *table, const uint16_t *indices) {
    __m128i words = _mm_insert_epi32(_mm_cvtsi32_si128(table[indices[0]]), table[indices[2]], 1);
    return _mm_insert_epi32(_mm_insert_epi32(words, table[indices[4]], 2), table[indices[6]], 3);
}

// The gather instruction is slower than these loads.
INLINE void gather_pairs(const uint32_t *table, int size, const Pairs *indices, vu words[2]) {
    UNROLL for (int i = 0; i < 2; i++)
        words[i] = (vu)_mm256_set_m128i(gather_four(table, indices->each + LANES + i), gather_four(table, indices->each + i));
}

INLINE vu spread_bits(vu x, int i, int value) {
    vu order = ((vu){0, 4, 8, 12, 0, 4, 8, 12} + i / 2) * 0x01010101;
    vu repeated = (vu)_mm256_shuffle_epi8((__m256i)(i % 2 ? x : x << 4), (__m256i)order);
    return (vu)_mm256_min_epu8((__m256i)(repeated & 0x80402010), _mm256_set1_epi8(value));
}

INLINE __m256i add_pairs(__m256i x) { return _mm256_madd_epi16(x, _mm256_set1_epi16(1)); }

// The instruction multiplies unsigned by signed bytes into 16-bit sums. Narrow weights can stay in those for a while.
INLINE vi dot_bytes(vi sums, vu w, vu x, int bits) {
    __m256i a = (__m256i)w, b = (__m256i)x;
    if (bits < 8) sums = (vi)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16(a, b));
    else sums += (vi)add_pairs(_mm256_maddubs_epi16(_mm256_abs_epi8(a), _mm256_sign_epi8(b, a)));
    // Or the compiler reorders the additions and runs out of registers, and bunches up the prefetches between them.
    __asm__ volatile("" : "+x"(sums));
    return sums;
}

INLINE int dot_run(int bits) { return bits < 8 ? 128 >> bits : 8; }
INLINE vi settle(vi sums, int bits) { return bits < 8 ? (vi)add_pairs((__m256i)sums) : sums; }

#include "kernels.h"

const InstructionSet avx2_set = {"AVX2", KERNELS, FORMAT_NAMES};

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
