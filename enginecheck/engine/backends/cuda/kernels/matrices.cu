// The kernels that read stored weights. They are compiled once for each `Format`.

constexpr int LENGTH = Format::LENGTH, RUNS = Format::RUNS, GAP = Format::GAP;
constexpr int UNIT = LENGTH * RUNS;  // the values that a thread decodes at once

// One product: out = x @ weights.T + bias.
struct Part {
    const byte *weights;
    const float *bias;
    float *out;
    i64 rows;
};

INLINE i64 row_bytes(int columns) { return (i64)(columns / Format::BLOCK) * Format::BYTES; }

// The column of a unit's first value.
INLINE word first_column(word unit) { return unit / (GAP / LENGTH) * GAP * RUNS + unit % (GAP / LENGTH) * LENGTH; }

INLINE void decode(const byte *row, word at, Run<LENGTH> *runs) {
    Format::decode(row + at / Format::BLOCK * Format::BYTES, at % Format::BLOCK, runs);
}

template <int N> INLINE void load_run(float (&values)[N], const float *x) {
    if constexpr (N == 1) values[0] = load<float>(x);
    else {
        float4 a = load<float4>(x), b = load<float4>(x + 4);
        values[0] = a.x, values[1] = a.y, values[2] = a.z, values[3] = a.w;
        values[4] = b.x, values[5] = b.y, values[6] = b.z, values[7] = b.w;
    }
}

template <int N> INLINE void store_run(float *out, const float (&values)[N]) {
    if constexpr (N == 1) *out = values[0];
    else {
        ((float4 *)out)[0] = {values[0], values[1], values[2], values[3]};
        ((float4 *)out)[1] = {values[4], values[5], values[6], values[7]};
    }
}

// The block multiplies BAND rows by up to TOKENS inputs. Its threads share out the columns, so that each weight is read
// once, in order, and each input serves BAND weights. Takes BAND * TOKENS floats of shared memory for each warp.
template <int TOKENS> INLINE void multiply_band(Part part, int band, const float *x, int columns, int tokens) {
    const byte *rows[BAND];
    UNROLL for (int r = 0; r < BAND; r++)
        rows[r] = part.weights + min(band * BAND + r, (int)part.rows - 1) * row_bytes(columns);
    float sums[BAND][TOKENS] = {};
#pragma unroll(TOKENS * RUNS == 1 ? 2 : 1)
    for (int unit = threadIdx.x; unit < columns / UNIT; unit += blockDim.x) {
        word at = first_column(unit);
        Run<LENGTH> runs[BAND][RUNS];
        UNROLL for (int r = 0; r < BAND; r++) decode(rows[r], at, runs[r]);
        UNROLL for (int t = 0; t < TOKENS; t++) UNROLL for (int h = 0; h < RUNS; h++) {
            float inputs[LENGTH], total = 0;
            load_run(inputs, x + (i64)min(t, tokens - 1) * columns + at + h * GAP);
            UNROLL for (int i = 0; i < LENGTH; i++) total += inputs[i];
            UNROLL for (int r = 0; r < BAND; r++) {
                float dot = runs[r][h].q[0] * inputs[0];
                UNROLL for (int i = 1; i < LENGTH; i++) dot += runs[r][h].q[i] * inputs[i];
                sums[r][t] += runs[r][h].scale * dot;
                if (Format::SHIFTED) sums[r][t] += runs[r][h].low * total;
            }
        }
    }
    UNROLL for (int t = 0; t < TOKENS; t++) UNROLL for (int r = 0; r < BAND; r++) {
        float sum = over_warp<Sum>(sums[r][t]);
        if (lane() == 0) shared[(t * BAND + r) * warps() + warp()] = sum;
    }
    __syncthreads();
    int token = threadIdx.x / BAND, row = band * BAND + threadIdx.x % BAND;
    if (token >= min(tokens, TOKENS) || row >= part.rows) return;
    float sum = part.bias ? part.bias[row] : 0;
    for (int i = 0; i < warps(); i++) sum += shared[threadIdx.x * warps() + i];
    part.out[token * part.rows + row] = sum;
}

INLINE int bands(Part part) { return ((int)part.rows + BAND - 1) / BAND; }

// Up to three products in one launch. The blocks of one band are neighbours, so that they find its weights in cache.
template <int TOKENS> INLINE void multiply_parts(Part a, Part b, Part c, const float *x, int columns, int tokens) {
    int tiles = TOKENS == 1 ? 1 : (tokens + TOKENS - 1) / TOKENS;
    int band = blockIdx.x / tiles, first = blockIdx.x % tiles * TOKENS;
    if (band >= bands(a) + bands(b)) band -= bands(a) + bands(b), a = c;
    else if (band >= bands(a)) band -= bands(a), a = b;
    a.out += first * a.rows;
    multiply_band<TOKENS>(a, band, x + (i64)first * columns, columns, tokens - first);
}

KERNEL multiply_one(Part a, Part b, Part c, const float *x, int columns, int tokens) {
    multiply_parts<1>(a, b, c, x, columns, tokens);
}

KERNEL multiply_few(Part a, Part b, Part c, const float *x, int columns, int tokens) {
    multiply_parts<TILE>(a, b, c, x, columns, tokens);
}

// The grid is bands by (token, pick). `members` is null where a matrix is in another format, which another launch reads.
KERNEL multiply_picks(float *out, const float *x, const int *ids, const byte *const *members, const float *bias,
                      int rows, int columns, int picks, int picks_an_input) {
    int pair = blockIdx.y, member = ids ? ids[pair] : pair % picks;
    Part part = {members[member], bias ? bias + (i64)member * rows : nullptr, out + (i64)pair * rows, rows};
    if (part.weights) multiply_band<1>(part, blockIdx.x, x + (i64)(pair / picks_an_input) * columns, columns, 1);
}

// out = weights[ids] as floats, or its first rows if `ids` is null. The grid is rows by units.
KERNEL expand(float *out, const byte *weights, const int *ids, int rows, int columns) {
    if (column() >= columns / UNIT) return;
    int row = ids ? ids[blockIdx.x] : blockIdx.x;
    bool inside = 0 <= row && row < rows;
    word at = first_column(column());
    Run<LENGTH> runs[RUNS];
    decode(weights + (inside ? row : 0) * row_bytes(columns), at, runs);
    UNROLL for (int h = 0; h < RUNS; h++) {
        float values[LENGTH], scale = inside ? runs[h].scale : not_a_number();
        UNROLL for (int i = 0; i < LENGTH; i++)
            values[i] = Format::SHIFTED ? scale * runs[h].q[i] + runs[h].low : scale * runs[h].q[i];
        store_run(out + (i64)blockIdx.x * columns + at + h * GAP, values);
    }
}
