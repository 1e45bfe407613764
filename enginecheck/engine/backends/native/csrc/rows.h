// The kernels that work on each row alone.
#pragma once

#include "functions.h"

// A loop over `count` values, a vector at a time, in which GET and PUT mind the last vector's end.
#define OVER(count) for (Int i = 0, left = (count); left > 0; i += LANES, left -= LANES)
#define GET(from) load_some((from) + i, left)
#define PUT(to, value) store_some((to) + i, value, left)
#define ONLY_IN_RANGE(value) (left >= LANES ? (value) : choose(lane_numbers() < (float)left, value, splat(0)))

static void normalize(const void *record, Int row) {
    const Normalize *call = record;
    for (Int first = 0, size = call->size; first < call->x->width; first += size) {
        const float *x = row_of(call->x, row) + first;
        vf sums = splat(0), squares = splat(0);
        if (call->centered) OVER(size) sums += GET(x);
        float mean = sum_of(sums) / size, *out = row_of(call->out, row) + first;
        OVER(size) {
            vf deviation = ONLY_IN_RANGE(GET(x) - mean);
            squares = multiply_add(deviation, deviation, squares);
        }
        float scale = 1 / sqrtf(sum_of(squares) / size + (float)call->eps);
        OVER(size) {
            vf y = (GET(x) - mean) * scale;
            if (call->gain) y *= GET(call->gain + first);
            PUT(out, call->bias ? y + GET(call->bias + first) : y);
        }
    }
}

static void activate(const void *record, Int row) {
    const Activate *call = record;
    const float *from = row_of(call->x, row), *times = call->times ? row_of(call->times, row) : NULL;
    float *out = row_of(call->out, row), a = call->a, b = call->b;
#define FUNCTION(name, value) \
    if (!strcmp(call->function, name)) { \
        OVER(call->x->width) { \
            vf x = GET(from), y = value; \
            PUT(out, times ? y * GET(times) : y); \
        } \
        return; \
    }
    FUNCTION("silu", x * sigmoid(x))
    FUNCTION("gelu", gelu(x))
    FUNCTION("gelu_tanh", x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x)))
    FUNCTION("relu", larger(splat(0), x))
    FUNCTION("relu2", larger(splat(0), x) * larger(splat(0), x))
    FUNCTION("sigmoid", sigmoid(x))
    FUNCTION("softplus", softplus(x))
    FUNCTION("sqrt_softplus", root_of_softplus(x))
    FUNCTION("tanh", hyperbolic_tangent(x))
    FUNCTION("softcap", a * hyperbolic_tangent(x / a))
    FUNCTION("swish", x * sigmoid(a * x))
    FUNCTION("clamp", smaller(splat(b), larger(splat(a), x)))
#undef FUNCTION
    OVER(call->x->width) PUT(out, splat(NAN));  // a function that is missing above must not pass unseen
}

static void xielu(const void *record, Int row) {
    const Xielu *call = record;
    const float *from = row_of(call->x, row);
    float positive = call->positive, negative = call->negative, beta = call->beta, eps = call->eps;
    OVER(call->x->width) {
        vf x = GET(from), power, rest = exp_parts(larger(splat(-87), smaller(splat(fminf(eps, 0)), x)), &power);
        vf below = negative * (multiply_add(power, rest, power - 1) - x);
        PUT(row_of(call->out, row), beta * x + choose(x > 0.f, positive * x * x, below));
    }
}

static void round_int8(const void *record, Int row) {
    const RoundInt8 *call = record;
    const float *x = row_of(call->x, row);
    float *out = row_of(call->out, row);
    vf peaks = splat(1e-5f);
    OVER(call->x->width) peaks = larger(peaks, magnitude(GET(x)));
    float scale = 127 / largest_of(peaks);
    OVER(call->x->width) PUT(out, (GET(x) * scale + ROUNDER - ROUNDER) / scale);
}

static void combine(const void *record, Int row) {
    const Combine *call = record;
    const float *x = row_of(call->x, row), *y = row_of(call->y, row);
    float *out = row_of(call->out, row);
    bool add = !strcmp(call->op, "add");
    Int run = call->x->width / call->y->width;
    if (run == 1) {
        OVER(call->x->width) PUT(out, add ? GET(x) + GET(y) : GET(x) * GET(y));
        return;
    }
    for (Int j = 0; j < call->y->width; j++, x += run, out += run)
        OVER(run) PUT(out, add ? GET(x) + y[j] : GET(x) * y[j]);
}

static void affine(const void *record, Int row) {
    const Affine *call = record;
    const float *x = row_of(call->x, row);
    float *out = row_of(call->out, row);
    OVER(call->x->width) {
        vf y = call->scale ? GET(x) * GET(call->scale) : GET(x);
        PUT(out, call->shift ? y + GET(call->shift) : y);
    }
}

static void gather(const void *record, Int row) {
    const Gather *call = record;
    const Buffer *first = call->sources->items[0], *last = call->sources->items[call->sources->count - 1];
    const float *a = row_of(first, row), *b = row_of(last, row);
    float *out = row_of(call->out, row);
    for (Int i = 0; i < call->out->width; i++)
        out[i] = call->index[i] < first->width ? a[call->index[i]] : b[call->index[i] - first->width];
}

static void rotate(const void *record, Int row) {
    const Rotate *call = record;
    Int n = call->table->width / 2;
    const float *cosines = row_of(call->table, row), *sines = cosines + n;
    for (Int first = 0; first < call->x->width; first += call->size) {
        const float *x = row_of(call->x, row) + first;
        float *out = row_of(call->out, row) + first;
        if (call->adjacent) {
            for (Int i = 0; i < n; i++) {
                float a = x[2 * i], b = x[2 * i + 1], cosine = cosines[i], sine = sines[i];
                out[2 * i] = a * cosine - b * sine;
                out[2 * i + 1] = b * cosine + a * sine;
            }
        } else {
            OVER(n) {
                vf a = GET(x), b = GET(x + n), cosine = GET(cosines), sine = GET(sines);
                PUT(out, a * cosine - b * sine);
                PUT(out + n, b * cosine + a * sine);
            }
        }
        OVER(call->size - 2 * n) PUT(out + 2 * n, GET(x + 2 * n));
    }
}

static void softmax(const void *record, Int row) {
    const Softmax *call = record;
    const float *x = row_of(call->x, row);
    float *out = row_of(call->out, row);
    vf peaks = splat(-INFINITY), sums = splat(0);
    OVER(call->x->width) peaks = larger(peaks, choose(lane_numbers() < (float)left, GET(x), peaks));
    float peak = largest_of(peaks);
    OVER(call->x->width) {
        vf weights = exp_of_negative(GET(x) - peak);
        sums += ONLY_IN_RANGE(weights);
        PUT(out, weights);
    }
    float sum = sum_of(sums);
    OVER(call->x->width) PUT(out, GET(out) / sum);
}

static void mix(const void *record, Int row) {
    const Mix *call = record;
    const float *x = row_of(call->x, row), *weights = call->weights ? row_of(call->weights, row) : NULL;
    Int width = call->out->width, picks = call->x->width / width;
    OVER(width) {
        vf sum = splat(0);
        for (Int j = 0; j < picks; j++) sum = multiply_add(GET(x + j * width), splat(weights ? weights[j] : 1), sum);
        PUT(row_of(call->out, row), sum);
    }
}

static void keep_rows(const void *record, const Machine *machine) {
    const KeepRows *call = record;
    Step *step = machine->step;
    Int bytes = call->x->width * sizeof(float);
    if (step->keep == KEEP_ALL) {
        memcpy(call->out->data, call->x->data, step->rows * bytes);
        return;
    }
    step->rows = step->keep == KEEP_LAST ? step->segment_count : 0;
    for (Int i = 0; i < step->rows; i++)
        memcpy(row_of(call->out, i), row_of(call->x, step->segments[i].row + step->segments[i].count - 1), bytes);
}
