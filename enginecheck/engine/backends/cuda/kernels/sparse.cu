// The kernels of engine/sparse_calls.py. In a page, their caches are [entries, heads, key size + value size].

// The first of the `width` floats of an entry.
INLINE float *entry_at(Row row, i64 offset, int ratio, int width, int index) {
    i64 position = (index + 1ll) * ratio - 1;
    return in_page(row, offset, position) + position % PAGE / ratio * width;
}

INLINE float dot_floats(const float *a, const float *b, int size) {
    float sum = 0;
    for (int i = 0; i < size; i++) sum += a[i] * b[i];
    return sum;
}

KERNEL append_entries(const Row *rows, const float *x, i64 offset, int ratio, int width) {
    EACH_VALUE(width);
    Row row = rows[blockIdx.x];
    if ((row.position + 1) % ratio == 0) entry_at(row, offset, ratio, width, row.position / ratio)[c] = x[i];
}

// A block for each row. It scores `chunk` entries at a time, and ranks them with the best so far. Equal scores stay in
// the order of their entries. A row's scratch is two lists, used in turn, of top + chunk scores and as many entries.
KERNEL select_entries(int *out, const float *q, const float *weights, const Row *rows, float *scratch, i64 offset,
                      int ratio, int heads, int size, int top, int chunk) {
    Row row = rows[blockIdx.x];
    int room = top + chunk, filled = (row.position + 1) / ratio, kept = 0;
    q += (i64)blockIdx.x * heads * size, weights += (i64)blockIdx.x * heads;
    float *scores = scratch + 4ll * blockIdx.x * room, *next = scores + 2 * room;
    for (int first = 0; first < filled; first += chunk) {
        int count = kept + min(chunk, filled - first), *ids = (int *)scores + room;
        for (int i = kept + threadIdx.x; i < count; i += blockDim.x) {
            const float *key = entry_at(row, offset, ratio, size, ids[i] = first + i - kept);
            float score = 0;
            for (int head = 0; head < heads; head++)
                score += weights[head] * activation(RELU, dot_floats(q + head * size, key, size), 0, 0);
            scores[i] = ranked(score);
        }
        __syncthreads();
        for (int i = threadIdx.x; i < count; i += blockDim.x) {
            int rank = rank_of(scores, count, i);
            if (rank < top) next[rank] = scores[i], ((int *)next)[room + rank] = ids[i];
        }
        __syncthreads();
        float *used = scores;
        scores = next, next = used, kept = min(count, top);
    }
    for (int i = threadIdx.x; i < top; i += blockDim.x)
        out[(i64)blockIdx.x * top + i] = i < kept ? ((int *)scores)[room + i] : -1;
}

// The grid is rows by heads, and a warp takes one head. A `ratio` or a `window` of 0 stands for an absent cache.
// Takes 32 floats of shared memory for each warp.
KERNEL sparse_attend(float *out, const float *q, const Row *rows, const int *picks, const float *sinks, i64 offset,
                     i64 recent_offset, int ratio, int window, int top, int group, int heads, int cache_heads,
                     int key_size, int value_size, int size, float scale) {
    int head = blockIdx.y * warps() + warp();
    if (head >= heads) return;
    Row row = rows[blockIdx.x];
    int length = row.position + 1, recent = min(window, length), filled = ratio ? length / ratio : 0;
    int places = recent + (picks ? top * group + filled % group : filled);
    int width = cache_heads * (key_size + value_size), start = head / (heads / cache_heads) * (key_size + value_size);
    auto key_at = [&](int place) -> const float * {
        if (place >= places) return nullptr;
        if (place < recent) return entry_at(row, recent_offset, 1, width, length - recent + place) + start;
        int index = place - recent, run = index / group, whole = filled / group;
        if (picks) {
            int pick = run < top ? picks[(i64)blockIdx.x * top + run] : whole;
            if (run < top && (pick < 0 || pick >= whole)) return nullptr;
            index = pick * group + index % group;
        }
        return entry_at(row, offset, ratio, width, index) + start;
    };

    q += ((i64)blockIdx.x * heads + head) * key_size, out += ((i64)blockIdx.x * heads + head) * size;
    for (int c = lane(); c < size; c += WARP) out[c] = 0;
    float *weights = shared + warp() * WARP, peak = -3e38f, total = 0;
    if (sinks) peak = fmaxf(peak, sinks[head]), total = expf(sinks[head] - peak);
    for (int first = 0; first < places; first += WARP) {
        const float *key = key_at(first + lane());
        float score = key ? scale * dot_floats(q, key, key_size) : -infinity();
        float higher = fmaxf(peak, over_warp<Peak>(score)), kept = expf(peak - higher), weight = expf(score - higher);
        peak = higher, total = total * kept + over_warp<Sum>(weight);
        weights[lane()] = weight;
        __syncwarp();
        for (int c = lane(); c < size; c += WARP) out[c] *= kept;
        for (int j = 0; j < WARP && lane() < size; j++)
            if (const float *entry = key_at(first + j))
                for (int c = lane(); c < size; c += WARP) out[c] += weights[j] * entry[(value_size ? key_size : 0) + c];
        __syncwarp();
    }
    for (int c = lane(); c < size; c += WARP) out[c] /= total;
}

// A softmax over the positions so far, in one column.
struct Pooled {
    float peak, total, sum;

    INLINE void add(float score, float value) {
        float old = total == 0 ? score : peak;
        peak = fmaxf(old, score);
        float kept = expf(old - peak), weight = expf(score - peak);
        total = total * kept + weight, sum = sum * kept + weight * value;
    }
};

// The grid is segments by the columns of `out`.
KERNEL compress(float *out, const float *x, const float *gates, const float *bias, const Row *rows,
                const Segment *segments, i64 offset, int ratio, int parts, int size) {
    int c = column(), width = parts * size, last = (parts - 1) * size;
    if (c >= size) return;
    Segment segment = segments[blockIdx.x];
    const float *state = segment.states + offset + c;
    Pooled own = {state[3 * last], state[3 * last + size], state[3 * last + 2 * size]}, next = {};
    if (parts > 1) next = {state[0], state[size], state[2 * size]};
    for (i64 t = segment.first; t < segment.first + segment.count; t++) {
        i64 place = rows[t].position % ratio, i = t * width + c;
        own.add(gates[i + last] + bias[place * width + last + c], x[i + last]);
        if (parts > 1) next.add(gates[i] + bias[place * width + c], x[i]);
        out[t * size + c] = own.sum / own.total;
        if (place == ratio - 1) own = next, next = {};
    }
    float *to = segment.next_states + offset + c;
    to[0] = next.peak, to[size] = next.total, to[2 * size] = next.sum;
    to[3 * last] = own.peak, to[3 * last + size] = own.total, to[3 * last + 2 * size] = own.sum;
}

// Divide each row of a square by its sum plus `eps`, or with the strides swapped each column.
INLINE void divide_by_sums(float *x, int size, int between, int within, float eps) {
    for (int i = 0; i < size; i++, x += between) {
        float sum = 0;
        for (int j = 0; j < size; j++) sum += x[j * within];
        for (int j = 0; j < size; j++) x[j * within] /= sum + eps;
    }
}

// A thread for each row.
KERNEL sinkhorn(float *out, const float *x, int size, int iterations, float eps) {
    if (column()) return;
    x += (i64)blockIdx.x * size * size, out += (i64)blockIdx.x * size * size;
    for (int first = 0; first < size * size; first += size) {
        float peak = -infinity();
        for (int j = first; j < first + size; j++) peak = fmaxf(peak, x[j]);
        for (int j = first; j < first + size; j++) out[j] = expf(x[j] - peak);
    }
    divide_by_sums(out, size, size, 1, 0);
    for (int j = 0; j < size * size; j++) out[j] += eps;
    for (int turn = 1; turn < 2 * iterations; turn++)
        divide_by_sums(out, size, turn % 2 ? 1 : size, turn % 2 ? size : 1, eps);
}

KERNEL mix_streams(float *out, const float *x, const float *weights, const float *y, const float *gates, int count,
                   int width) {
    EACH_VALUE(width);
    int size = width / count, to = c / size;
    i64 row = blockIdx.x;
    float sum = gates[row * count + to] * y[row * size + c % size];
    for (int from = 0; from < count; from++)
        sum += weights[(row * count + from) * count + to] * x[row * width + from * size + c % size];
    out[i] = sum;
}

KERNEL lookup_ids(int *out, const int *ids, const int *table, int width) {
    EACH_VALUE(width);
    out[i] = table[(i64)ids[blockIdx.x] * width + c];
}
