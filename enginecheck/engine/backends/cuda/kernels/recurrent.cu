// The kernels with a state, which starts at `offset` in a session's states. The grid's x is the segment.

// `count` rows of a step from row `first`. The step leaves `states` as they are, and writes all of `next_states`.
struct Segment {
    const float *states;
    float *next_states;
    i64 first, count;
};

// A thread for each channel.
KERNEL convolve(float *out, const float *x, const float *taps, const float *bias, const Segment *segments, i64 offset,
                int length, int width) {
    int c = column();
    if (c >= width) return;
    Segment segment = segments[blockIdx.x];
    const float *state = segment.states + offset + c;
    float *next = segment.next_states + offset + c;
    x += segment.first * width + c, out += segment.first * width + c;
    // Row t of the state followed by the segment's rows.
    auto joined = [&](i64 t) { return t < length - 1 ? state[t * width] : x[(t - length + 1) * width]; };
    for (i64 t = 0; t < segment.count; t++) {
        float sum = bias ? bias[c] : 0;
        for (int i = 0; i < length; i++) sum += taps[i * width + c] * joined(t + i);
        out[t * width] = sum;
    }
    for (i64 t = 0; t < length - 1; t++) next[t * width] = joined(segment.count + t);
}

// A warp for each of a row's `width` results. It owns that result's column of the state, which is stored as a row.
KERNEL delta_rule(float *out, const float *q, const float *k, const float *v, const float *decay, const float *beta,
                  const Segment *segments, i64 offset, int heads, int key_heads, int size, int by_row, int width) {
    int c = column() / WARP;
    if (c >= width) return;
    int head = c / (width / heads);
    Segment segment = segments[blockIdx.x];
    const float *state = segment.states + offset + (i64)c * size;
    float *next = segment.next_states + offset + (i64)c * size;
    for (i64 t = segment.first; t < segment.first + segment.count; t++, state = next) {
        i64 key = (t * key_heads + head / (heads / key_heads)) * size;
        const float *logs = decay + (t * heads + head) * (by_row ? size : 1);
        float whole = expf(*logs);
        auto kept = [&](int i) { return by_row ? expf(logs[i]) : whole; };
        float recalled = 0, result = 0;
        for (int i = lane(); i < size; i += WARP) recalled += k[key + i] * (state[i] * kept(i));
        float change = beta[t * heads + head] * (v[t * width + c] - over_warp<Sum>(recalled));
        for (int i = lane(); i < size; i += WARP) {
            float value = state[i] * kept(i) + k[key + i] * change;
            next[i] = value, result += q[key + i] * value;
        }
        result = over_warp<Sum>(result);
        if (lane() == 0) out[t * width + c] = result;
    }
}

// A warp for each of a row's `width` results, and its row of the state.
KERNEL scan(float *out, const float *x, const float *dt, const float *b, const float *c, const float *a, const float *d,
            const Segment *segments, i64 offset, int heads, int groups, int size, int by_column, int width) {
    int channel = column() / WARP;
    if (channel >= width) return;
    int head = channel / (width / heads);
    Segment segment = segments[blockIdx.x];
    const float *state = segment.states + offset + (i64)channel * size;
    float *next = segment.next_states + offset + (i64)channel * size;
    for (i64 t = segment.first; t < segment.first + segment.count; t++, state = next) {
        i64 group = (t * groups + head / (heads / groups)) * size;
        float step = dt[t * heads + head], kept = expf(step * a[head]), input = x[t * width + channel], result = 0;
        for (int i = lane(); i < size; i += WARP) {
            if (by_column) kept = expf(step * a[(i64)head * size + i]);
            float value = state[i] * kept + step * input * b[group + i];
            next[i] = value, result += value * c[group + i];
        }
        result = over_warp<Sum>(result);
        if (lane() == 0) out[t * width + channel] = result + d[head] * input;
    }
}
