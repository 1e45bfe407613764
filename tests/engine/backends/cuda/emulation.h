// Makes the kernels' source into plain C++. fibers.cpp provides the threads, barriers and shuffles.
#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__
#define __align__(n) __attribute__((aligned(n)))

struct Index { unsigned x, y, z; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };

extern "C" {
extern Index threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
void __syncwarp();
float __shfl_xor_sync(unsigned mask, float value, int lanes);
float half_value(unsigned bits);
unsigned short half_bits(float value);
void fault(const char *message);
float expf(float), tanhf(float), erfcf(float), log1pf(float), sqrtf(float), fabsf(float), fmaxf(float, float);
float expm1f(float), rintf(float), fminf(float, float);
}

template <class T> T __ldg(const T *address) {
    if ((unsigned long)address % sizeof(T) == 0) return *address;
    fault("misaligned address");
    return {};
}

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

inline unsigned long both(unsigned low, unsigned high) { return (unsigned long)high << 32 | low; }
inline double __hiloint2double(int high, int low) { return __builtin_bit_cast(double, both(low, high)); }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) { return both(low, high) >> (shift & 31); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    if (selector & 0x8888) fault("the device reads the top bit of a selector as a wish for the sign");
    unsigned result = 0;
    for (int i = 0; i < 4; i++) result |= (both(low, high) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

// A letter for each parameter's type, as the compiler sees it: f is a float, and a digit any other type's size in words.
template <class T> constexpr char letter = '0' + sizeof(T) / 4;
template <> constexpr char letter<float> = 'f';
template <class... T> const char *letters(void (*)(T...)) {
    static const char text[] = {letter<T>..., 0};
    return text;
}

template <class F, class... Done> void call(F kernel, void (*)(), void **, Done... done) { kernel(done...); }
template <class F, class T, class... Rest, class... Done>
void call(F kernel, void (*)(T, Rest...), void **values, Done... done) {
    call(kernel, (void (*)(Rest...)) nullptr, values + 1, done..., *(T *)*values);
}

#define EXPORT(name)                                                      \
    extern "C" const char *name##_letters() { return letters(name); }     \
    extern "C" void name##_call(void **values) { call(name, name, values); }
