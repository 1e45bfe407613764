// Attention over a paged cache. Each PAGE positions have a page of the full caches and one of the sliding caches, which
// is dropped once no query reads it. Within its page a cache starts at `offset`, to which a sliding one adds SLIDING. It
// has its keys as [heads, PAGE, key size] and then its values. Both sizes are padded with zeros to whole fours.
// With `halved`, the values are float16; offsets still count floats.

// One row of a step, in a segment that ends before position `end`.
struct Row {
    float *const *pages;
    i64 position, end;
};

INLINE int padded(int size) { return (size + 3) / 4 * 4; }

INLINE float *in_page(Row row, i64 offset, i64 position) {
    return row.pages[position / PAGE * 2 + (offset >= SLIDING)] + (offset & (SLIDING - 1));
}

INLINE float *cached(Row row, i64 offset, int head, int position, int size, int halved) {
    return in_page(row, offset, position) + (((i64)head * PAGE + position % PAGE) * padded(size) >> halved);
}

template <bool HALVED> INLINE float4 four_at(const float *cache, int index) {
    if constexpr (!HALVED) return __ldg((const float4 *)cache + index);
    else {
        uint2 bits = __ldg((const uint2 *)cache + index);
        return {half_value(bits.x), half_value(bits.x >> 16), half_value(bits.y), half_value(bits.y >> 16)};
    }
}

// The grid is rows by the padded values of a position.
KERNEL append(const Row *rows, const float *k, const float *v, i64 offset, int heads, int key_size, int value_size,
              int halved) {
    int c = column(), size = key_size, keys = heads * padded(key_size);
    if (c >= keys) c -= keys, k = v, size = value_size, offset += (i64)keys * PAGE >> halved;
    int head = c / padded(size), place = c % padded(size);
    if (head >= heads) return;
    Row row = rows[blockIdx.x];
    float value = place < size ? k[((i64)blockIdx.x * heads + head) * size + place] : 0;
    float *to = cached(row, offset, head, row.position, size, halved);
    if (halved) ((unsigned short *)to)[place] = half_bits(value);
    else to[place] = value;
}

// Lane i gets the product of `query` with key i of 32, of which those from `first` to `last` are filled. Eight lanes
// share a key, so that each read is 128 consecutive bytes, and each lane has eight reads under way.
template <bool HALVED> INLINE float tile_scores(const float4 *query, const float *keys, int fours, int first, int last) {
    float sums[8] = {}, score = 0;
    for (int c = lane() % 8; c < fours; c += 8) {
        float4 q = query[c];
        UNROLL for (int i = 0; i < 8; i++) {
            float4 k = four_at<HALVED>(keys, min(max(lane() / 8 * 8 + i, first), last) * fours + c);
            sums[i] += q.x * k.x + q.y * k.y + q.z * k.z + q.w * k.w;
        }
    }
    UNROLL for (int i = 0; i < 8; i++) {
        float sum = over_warp<Sum, 8>(sums[i]);
        if (lane() % 8 == i) score = sum;
    }
    return score;
}

// sums = sums * kept + weights @ values. Each lane keeps to its own columns.
template <bool HALVED>
INLINE void add_values(float4 *sums, float kept, const float *weights, const float *values, int fours, int first, int last) {
    for (int c = lane(); c < fours; c += WARP) {
        float4 sum = {sums[c].x * kept, sums[c].y * kept, sums[c].z * kept, sums[c].w * kept};
#pragma unroll 8
        for (int j = first; j <= last; j++) {
            float4 v = four_at<HALVED>(values, j * fours + c);
            sum.x += weights[j] * v.x, sum.y += weights[j] * v.y, sum.z += weights[j] * v.z, sum.w += weights[j] * v.w;
        }
        sums[c] = sum;
    }
}

// The grid is rows by heads by splits, and a warp takes one head. A block's heads mostly share their keys and values.
// Each split takes its share of the positions that the row sees, so that one launch fits any length. With several,
// `out` is [rows, heads, splits, value size + 2], for `merge`: the weighted sum, the peak score and the total weight.
// Takes the padded sizes and 32 floats more of shared memory for each warp.
KERNEL attend(float *out, const float *q, const Row *rows, const int *span, const float *sinks, const float *slopes,
              i64 offset, int heads, int cache_heads, int key_size, int value_size, int halved, int window, int chunk,
              int causal, float scale, float softcap, const int *buckets, int reach, const float *bias,
              const float *query_bias, const float *key_bias, int bucket_count, int cross) {
    int head = blockIdx.y * warps() + warp(), splits = gridDim.z;
    if (head >= heads) return;
    int source = head / (heads / cache_heads);
    i64 index = (i64)blockIdx.x * heads + head, values = offset + ((i64)cache_heads * PAGE * padded(key_size) >> halved);
    float *query = shared + warp() * (padded(key_size) + padded(value_size) + WARP);
    float *sums = query + padded(key_size), *weights = sums + padded(value_size);
    for (int c = lane(); c < padded(key_size); c += WARP) query[c] = c < key_size ? q[index * key_size + c] : 0;
    for (int c = lane(); c < padded(value_size); c += WARP) sums[c] = 0;
    __syncwarp();

    Row row = rows[blockIdx.x];
    int position = row.position, high = causal ? position : row.end - 1;
    if (window && high - position >= window) high = position + window - 1;
    if (chunk && high / chunk > position / chunk) high = position - position % chunk + chunk - 1;
    int low = max(window ? max(position - window + 1, 0) : 0, chunk ? position - position % chunk : 0);
    if (span) {
        low = max(low, min(span[2 * blockIdx.x], position));
        high = cross ? span[2 * blockIdx.x + 1] : max(position, min(span[2 * blockIdx.x + 1], (int)row.end - 1));
    }
    int share = (high / WARP - low / WARP + splits) / splits, begin = low / WARP + blockIdx.z * share;

    float peak = -3e38f, total = 0;  // finite, so that no difference of two infinities arises
    if (sinks && blockIdx.z == 0) peak = fmaxf(peak, sinks[head]), total = expf(sinks[head] - peak);
    for (int tile = begin; tile < min(begin + share, high / WARP + 1); tile++) {
        int start = tile * WARP, first = max(low - start, 0), last = min(high - start, WARP - 1);
        const float *keys = cached(row, offset, source, start, key_size, halved);
        float score = scale * (halved ? tile_scores<true>((const float4 *)query, keys, padded(key_size) / 4, first, last)
                                      : tile_scores<false>((const float4 *)query, keys, padded(key_size) / 4, first, last));
        if (softcap != 0) score = softcap * tanhf(score / softcap);
        int apart = start + lane() - position;
        if (slopes) score -= slopes[head] * max(apart, -apart);
        if (buckets && lane() >= first && lane() <= last) {
            int bucket = buckets[min(max(apart, -reach), reach) + reach];
            if (bias) score += bias[bucket * heads + head];
            if (query_bias) score += query_bias[index * bucket_count + bucket];
            if (key_bias) score += key_bias[(index + (i64)apart * heads) * bucket_count + bucket];
        }
        if (lane() < first || lane() > last) score = -infinity();

        float higher = fmaxf(peak, over_warp<Peak>(score)), kept = expf(peak - higher), weight = expf(score - higher);
        peak = higher, total = total * kept + over_warp<Sum>(weight);
        weights[lane()] = weight;
        __syncwarp();
        const float *tile_values = cached(row, values, source, start, value_size, halved);
        if (halved) add_values<true>((float4 *)sums, kept, weights, tile_values, padded(value_size) / 4, first, last);
        else add_values<false>((float4 *)sums, kept, weights, tile_values, padded(value_size) / 4, first, last);
        __syncwarp();
    }

    out += splits == 1 ? index * value_size : (index * splits + blockIdx.z) * (value_size + 2);
    for (int c = lane(); c < value_size; c += WARP) out[c] = splits == 1 ? sums[c] / total : sums[c];
    if (splits > 1 && lane() == 0) out[value_size] = peak, out[value_size + 1] = total;
}

// A block for each row and head. Takes a float of shared memory for each warp and each split.
KERNEL merge(float *out, const float *parts, int splits, int value_size) {
    int stride = value_size + 2;
    parts += (i64)blockIdx.x * splits * stride;
    float *factors = shared + warps(), peak = -infinity(), total = 0;
    for (int s = threadIdx.x; s < splits; s += blockDim.x) peak = fmaxf(peak, parts[s * stride + value_size]);
    peak = over_block<Peak>(peak);
    for (int s = threadIdx.x; s < splits; s += blockDim.x) {
        factors[s] = expf(parts[s * stride + value_size] - peak);
        total += factors[s] * parts[s * stride + value_size + 1];
    }
    total = over_block<Sum>(total);
    __syncthreads();
    for (int c = threadIdx.x; c < value_size; c += blockDim.x) {
        float sum = 0;
#pragma unroll 16
        for (int s = 0; s < splits; s++) sum += factors[s] * parts[s * stride + c];
        out[(i64)blockIdx.x * value_size + c] = sum / total;
    }
}
