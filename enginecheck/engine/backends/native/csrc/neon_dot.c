// NEON with the dot product extension.
#if defined(__aarch64__)

#include "neon.h"

// Assembly, because compilers disagree on how to enable the intrinsic for one file. It is volatile so that the
// prefetches stay spread out between the products.
INLINE vi dot_bytes(vi sums, vu w, vu x, int bits) {
#if !defined(__ARM_FEATURE_DOTPROD)
#define ALLOW_SDOT ".arch armv8.2-a+dotprod\n"
#else
#define ALLOW_SDOT
#endif
    __asm__ volatile(ALLOW_SDOT "sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(w), "w"(x));
    return sums;
}

#include "kernels.h"

const InstructionSet neon_dot_set = {"NEON+dotprod", KERNELS, FORMAT_NAMES};

#endif
