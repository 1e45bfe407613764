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

INLINE vf dot_pairs(vf sums, vu w, vu x) {
#if defined(__linux__) && HAS_BF16_ASSEMBLER
    __asm__ volatile(".arch armv8.2-a+dotprod+bf16\nbfdot %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(w), "w"(x));
    return sums;
#else
    return widened_dot(sums, w, x);
#endif
}

#include "kernels.h"

const InstructionSet neon_dot_set = {"NEON+dotprod", KERNELS, FORMAT_NAMES};

#endif
