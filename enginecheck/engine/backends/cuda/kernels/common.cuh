// What every kernel uses. source.py puts this before the other files, and reads the signatures after KERNEL.
// Nothing is included, so that NVRTC needs no toolkit headers. A block is a whole number of warps along x.

typedef unsigned char byte;
typedef unsigned int word;
typedef long long i64;

#define KERNEL extern "C" __global__ void
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

constexpr int WARP = 32;
constexpr word ALL_LANES = 0xFFFFFFFF;

extern __shared__ __align__(16) float shared[];

#ifdef __CUDACC__
INLINE float half_value(word bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
    return value;
}

INLINE unsigned short half_bits(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif

INLINE float infinity() { return __uint_as_float(0x7F800000); }
INLINE float not_a_number() { return __uint_as_float(0x7FC00000); }

INLINE int lane() { return threadIdx.x % WARP; }
INLINE int warp() { return threadIdx.x / WARP; }
INLINE int warps() { return blockDim.x / WARP; }

// In a grid of rows by pieces of a row: this thread's column.
INLINE int column() { return blockIdx.y * blockDim.x + threadIdx.x; }

struct Sum {
    static INLINE float of(float a, float b) { return a + b; }
};
struct Peak {
    static INLINE float of(float a, float b) { return fmaxf(a, b); }
};

// Each lane gets the result for its run of LANES lanes.
template <class Op, int LANES = WARP> INLINE float over_warp(float value) {
    UNROLL for (int step = LANES / 2; step; step /= 2) value = Op::of(value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
}

// Takes a float of shared memory for each warp.
template <class Op> INLINE float over_block(float value) {
    value = over_warp<Op>(value);
    if (warps() == 1) return value;
    if (lane() == 0) shared[warp()] = value;
    __syncthreads();
    value = shared[0];
    for (int i = 1; i < warps(); i++) value = Op::of(value, shared[i]);
    __syncthreads();
    return value;
}
