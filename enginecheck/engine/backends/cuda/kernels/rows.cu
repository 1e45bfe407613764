// The kernels that work on each row alone. engine/calls.py defines them. The grid's x is the row.

// Leaves a thread past the row's end, and gives the others their column `c` and their index `i` in the buffer.
#define EACH_VALUE(width)     \
    int c = column();         \
    if (c >= (width)) return; \
    i64 i = (i64)blockIdx.x * (width) + c

INLINE float scale_and_shift(float value, const float *scale, const float *shift, int c) {
    if (scale) value = __fmul_rn(value, scale[c]);  // not fused with the sum, so that it rounds as NumPy does
    return shift ? value + shift[c] : value;
}

// A block for each run.
KERNEL normalize(float *out, const float *x, const float *gain, const float *bias, int size, int runs, float eps,
                 int centered) {
    x += (i64)blockIdx.x * size, out += (i64)blockIdx.x * size;
    float mean = 0, squares = 0;
    if (centered) {
        for (int i = threadIdx.x; i < size; i += blockDim.x) mean += x[i];
        mean = over_block<Sum>(mean) / size;
    }
    for (int i = threadIdx.x; i < size; i += blockDim.x) squares += (x[i] - mean) * (x[i] - mean);
    float factor = 1 / sqrtf(over_block<Sum>(squares) / size + eps);
    for (int i = threadIdx.x; i < size; i += blockDim.x)
        out[i] = scale_and_shift((x[i] - mean) * factor, gain, bias, blockIdx.x % runs * size + i);
}

INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// Comparisons, where fmaxf would swallow a NaN.
INLINE float activation(int function, float x, float a, float b) {
    switch (function) {
    case SILU: return x * sigmoid(x);
    case GELU: return 0.5f * x * erfcf(-0.70710678f * x);
    case GELU_TANH: return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    case RELU: return x < 0 ? 0 : x;
    case RELU2: return x < 0 ? 0 : x * x;
    case SIGMOID: return sigmoid(x);
    case SOFTPLUS: return (x < 0 ? 0 : x) + log1pf(expf(-fabsf(x)));
    case SQRT_SOFTPLUS: return x < -20 ? expf(x / 2) : sqrtf((x < 0 ? 0 : x) + log1pf(expf(-fabsf(x))));
    case TANH: return tanhf(x);
    case SOFTCAP: return a * tanhf(x / a);
    case SWISH: return x * sigmoid(a * x);
    case CLAMP: return x < a ? a : x > b ? b : x;
    }
    return not_a_number();
}

KERNEL activate(float *out, const float *x, const float *times, int function, float a, float b, int width) {
    EACH_VALUE(width);
    float value = activation(function, x[i], a, b);
    out[i] = times ? value * times[i] : value;
}

KERNEL xielu(float *out, const float *x, float positive, float negative, float beta, float eps, int width) {
    EACH_VALUE(width);
    float value = x[i];
    out[i] = beta * value + (value > 0 ? positive * value * value : negative * (expm1f(fminf(value, eps)) - value));
}

// A block for each row.
KERNEL round_int8(float *out, const float *x, int width) {
    x += (i64)blockIdx.x * width, out += (i64)blockIdx.x * width;
    float peak = 1e-5f;
    for (int i = threadIdx.x; i < width; i += blockDim.x) peak = fmaxf(peak, fabsf(x[i]));
    float scale = 127 / over_block<Peak>(peak);
    for (int i = threadIdx.x; i < width; i += blockDim.x) out[i] = rintf(x[i] * scale) / scale;
}

KERNEL combine(float *out, const float *x, const float *y, int y_width, int add, int width) {
    EACH_VALUE(width);
    float other = y[(i64)blockIdx.x * y_width + c / (width / y_width)];
    out[i] = add ? x[i] + other : x[i] * other;
}

// `out` may be `x`.
// To the nearest, and ties to even.
KERNEL round_bf16(unsigned short *out, const float *x, int width) {
    EACH_VALUE(width);
    word bits = __float_as_uint(x[i]);
    out[i] = x[i] == x[i] ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : 0x7FC0;
}

KERNEL affine(float *out, const float *x, const float *scale, const float *shift, int width) {
    EACH_VALUE(width);
    out[i] = scale_and_shift(x[i], scale, shift, c);
}

KERNEL gather(word *out, const word *a, const word *b, int a_width, int b_width, const int *index, int width) {
    EACH_VALUE(width);
    int from = index[c];
    out[i] = from < a_width ? a[(i64)blockIdx.x * a_width + from] : b[(i64)blockIdx.x * b_width + from - a_width];
}

// out = x[index], by rows.
KERNEL take_rows(word *out, const word *x, const i64 *index, int width) {
    EACH_VALUE(width);
    out[i] = x[index[blockIdx.x] * width + c];
}

KERNEL rotate(float *out, const float *x, const float *table, int pairs, int size, int adjacent, int width) {
    EACH_VALUE(width);
    int place = c % size;
    float value = x[i];
    if (place < 2 * pairs) {
        int pair = adjacent ? place / 2 : place % pairs, apart = adjacent ? 1 : pairs;
        bool second = adjacent ? place % 2 : place >= pairs;
        const float *turn = table + (i64)blockIdx.x * 2 * pairs + pair;
        value = value * turn[0] + (second ? x[i - apart] : -x[i + apart]) * turn[pairs];
    }
    out[i] = value;
}

// A block for each row.
KERNEL softmax(float *out, const float *x, int width) {
    x += (i64)blockIdx.x * width, out += (i64)blockIdx.x * width;
    float peak = -infinity(), total = 0;
    for (int i = threadIdx.x; i < width; i += blockDim.x) peak = fmaxf(peak, x[i]);
    peak = over_block<Peak>(peak);
    for (int i = threadIdx.x; i < width; i += blockDim.x) total += expf(x[i] - peak);
    total = over_block<Sum>(total);
    for (int i = threadIdx.x; i < width; i += blockDim.x) out[i] = expf(x[i] - peak) / total;
}

INLINE float ranked(float value) { return value != value ? -infinity() : value; }

// How many of `count` values come before value i, the highest first and the lower index in a tie.
INLINE int rank_of(const float *values, int count, int i) {
    int rank = 0;
    for (int j = 0; j < count; j++) rank += values[j] > values[i] || (values[j] == values[i] && j < i);
    return rank;
}

// A block for each row, and each thread finds the rank of its own expert. Takes 2 * (width + groups) floats.
KERNEL route(int *out, const float *scores, const float *bias, int width, int picks, int groups, int keep, int top) {
    float *values = shared, *sorted = values + width, *ratings = sorted + width, *barred = ratings + groups;
    int size = width / groups;
    for (int i = threadIdx.x; i < width; i += blockDim.x)
        values[i] = ranked(scale_and_shift(scores[(i64)blockIdx.x * width + i], nullptr, bias, i));
    __syncthreads();
    if (groups > 1) {
        for (int i = threadIdx.x; i < width; i += blockDim.x)
            sorted[i - i % size + rank_of(values + i - i % size, size, i % size)] = values[i];
        __syncthreads();
        for (int g = threadIdx.x; g < groups; g += blockDim.x) {
            float sum = 0;
            for (int i = 0; i < min(top, size); i++) sum += sorted[g * size + i];
            ratings[g] = ranked(sum);
        }
        __syncthreads();
    }
    for (int g = threadIdx.x; g < groups; g += blockDim.x) barred[g] = groups > 1 && rank_of(ratings, groups, g) >= keep;
    __syncthreads();
    for (int i = threadIdx.x; i < width; i += blockDim.x) {
        int rank = 0;
        for (int g = 0; g < groups; g++) {
            if (barred[g] < barred[i / size]) rank += size;
            if (barred[g] == barred[i / size]) rank += rank_of(values + g * size, size, i - g * size);
        }
        if (rank < picks) out[(i64)blockIdx.x * picks + rank] = i;
    }
}

KERNEL pick(float *out, const float *x, const int *ids, int x_width, int normalized, float eps, int width) {
    EACH_VALUE(width);
    x += (i64)blockIdx.x * x_width;
    float total = 0;
    for (int j = 0; normalized && j < width; j++) total += x[ids[i - c + j]];
    out[i] = normalized ? x[ids[i]] / (total + eps) : x[ids[i]];
}

KERNEL sparse_mix(float *out, const float *x, const int *ids, int x_width, float reach, int width) {
    EACH_VALUE(width);
    x += (i64)blockIdx.x * x_width;
    float peak = x[ids[i]], total = 0;
    for (int e = 0; e < x_width; e++) {
        bool left_out = (peak - x[e]) / fmaxf(fabsf(x[e]), peak) > reach;
        for (int j = 0; j < c; j++) left_out |= ids[i - c + j] == e;
        if (!left_out) total += expf(x[e] - peak);
    }
    out[i] = 1 / total;
}

KERNEL mix(float *out, const float *x, const float *weights, int picks, int width) {
    EACH_VALUE(width);
    float sum = 0;
    for (i64 j = (i64)blockIdx.x * picks; j < (blockIdx.x + 1ll) * picks; j++)
        sum += x[j * width + c] * (weights ? weights[j] : 1);
    out[i] = sum;
}
