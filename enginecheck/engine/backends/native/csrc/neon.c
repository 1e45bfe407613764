// NEON on any 64-bit Arm.
#if defined(__aarch64__)

#include "neon.h"

INLINE vi dot_bytes(vi sums, vu w, vu x, int bits) {
    int8x16_t a = (int8x16_t)w, b = (int8x16_t)x;
    return vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
}

INLINE vf dot_pairs(vf sums, vu w, vu x) { return widened_dot(sums, w, x); }

#include "kernels.h"

const InstructionSet neon_set = {"NEON", KERNELS, FORMAT_NAMES};

#endif
