// AVX-512's intrinsics on a CPU with AVX2, since qemu has no AVX-512. They are SIMDe's, with the few that it lacks.
#pragma GCC target("avx2,fma,f16c")

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE
#include <simde/x86/avx512.h>

typedef union { simde__m512 all; __m256 halves[2]; float lanes[16]; } Floats;
typedef union { __m256i all; __m128i halves[2]; } Halves;

static simde__m512 widen(__m256i x) {
    Halves in = {x};
    return (Floats){.halves = {_mm256_cvtph_ps(in.halves[0]), _mm256_cvtph_ps(in.halves[1])}}.all;
}

static __m256i narrow(simde__m512 x) {
    Floats in = {x};
    return (Halves){.halves = {_mm256_cvtps_ph(in.halves[0], 0), _mm256_cvtps_ph(in.halves[1], 0)}}.all;
}

static float reduce(simde__m512 x, int largest) {
    Floats in = {x};
    for (int width = 8; width; width /= 2)
        for (int i = 0; i < width; i++) {
            float a = in.lanes[i], b = in.lanes[i + width];
            in.lanes[i] = !largest ? a + b : a > b ? a : b;
        }
    return in.lanes[0];
}

typedef int32_t Words __attribute__((vector_size(64)));
typedef int16_t Shorts __attribute__((vector_size(32)));

#define _mm512_cvtph_ps(x) widen(x)
#define _mm512_cvtps_ph(x, rounding) narrow(x)
#define _mm512_reduce_add_ps(x) reduce(x, 0)
#define _mm512_reduce_max_ps(x) reduce(x, 1)
#define _mm512_cvtepi32_epi16(x) ((__m256i) __builtin_convertvector((Words)(x), Shorts))
