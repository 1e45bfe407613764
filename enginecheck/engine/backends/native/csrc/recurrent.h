// The kernels with a state: Convolve, DeltaRule and Scan. A task takes one part of a state through a segment's tokens.
#pragma once

#include "functions.h"

typedef struct {
    const void *call;
    float *state;
    Int row, count;
} Run;

// `work` is the number of values that one token touches.
static void each_segment(const Machine *machine, const void *call, const State *state, Task *task, Int tasks,
                         Int work) {
    for (Int i = 0; i < machine->step->segment_count; i++) {
        const Segment *segment = &machine->step->segments[i];
        Run run = {call, segment->states + state->offset, segment->row, segment->count};
        share(machine, task, &run, tasks, work * segment->count);
    }
}

enum { CHANNELS = 256 };

// Row t of a segment's input, where those before 0 are in the state.
INLINE const float *history(const Run *run, const Convolve *call, Int past, Int t) {
    return t < 0 ? run->state + (past + t) * call->x->width : row_of(call->x, run->row + t);
}

static void convolve_channels(const void *context, Int task, Int thread) {
    const Run *run = context;
    const Convolve *call = run->call;
    Int width = call->x->width, past = call->state->size / width;
    Int first = task * CHANNELS, end = least(first + CHANNELS, width);
    for (Int t = 0; t < run->count; t++)
        for (Int c = first; c < end; c += LANES) {
            vf sum = call->bias ? load_some(call->bias + c, end - c) : splat(0);
            for (Int i = 0; i <= past; i++)
                sum = multiply_add(load_some(call->taps + i * width + c, end - c),
                                   load_some(history(run, call, past, t - past + i) + c, end - c), sum);
            store_some(row_of(call->out, run->row + t) + c, sum, end - c);
        }
    for (Int i = 0; i < past; i++)
        memcpy(run->state + i * width + first, history(run, call, past, run->count - past + i) + first,
               (end - first) * sizeof(float));
}

static void convolve(const void *record, const Machine *machine) {
    const Convolve *call = record;
    each_segment(machine, call, call->state, convolve_channels, pieces(call->x->width, CHANNELS), call->state->size);
}

enum { STRIP = 4 };  // vectors

// The columns of S are independent. A strip of `vectors` times `lanes` columns from `first` is stored in one piece.
INLINE void delta_strip(const Run *run, Int head, Int first, int vectors, Int lanes) {
    const DeltaRule *call = run->call;
    Int heads = call->beta->width, keys = call->k->width / call->key_heads, values = call->v->width / heads;
    Int key_at = head / (heads / call->key_heads) * keys, value_at = head * values + first, width = vectors * lanes;
    float *strip = run->state + value_at * keys;
#define EACH UNROLL for (int j = 0; j < vectors; j++)
    for (Int row = run->row; row < run->row + run->count; row++) {
        const float *q = row_of(call->q, row) + key_at, *k = row_of(call->k, row) + key_at;
        float decay = expf(row_of(call->decay, row)[head]), beta = row_of(call->beta, row)[head];
        vf change[STRIP], out[STRIP];
        EACH change[j] = out[j] = splat(0);
        for (Int i = 0; i < keys; i++)
            EACH change[j] = multiply_add(splat(k[i]), load_some(strip + i * width + j * LANES, lanes), change[j]);
        EACH change[j] = beta * (load_some(row_of(call->v, row) + value_at + j * LANES, lanes) - decay * change[j]);
        for (Int i = 0; i < keys; i++) {
            vf key = splat(k[i]), query = splat(q[i]);
            EACH {
                vf s = multiply_add(key, change[j], decay * load_some(strip + i * width + j * LANES, lanes));
                store_some(strip + i * width + j * LANES, s, lanes);
                out[j] = multiply_add(query, s, out[j]);
            }
        }
        EACH store_some(row_of(call->out, row) + value_at + j * LANES, out[j], lanes);
    }
#undef EACH
}

// The same, with a decay for each row of S. A task takes one head, whose S is stored by columns.
static void delta_head_by_row(const void *context, Int head, Int thread) {
    const Run *run = context;
    const DeltaRule *call = run->call;
    Int heads = call->beta->width, keys = call->k->width / call->key_heads, values = call->v->width / heads;
    Int key_at = head / (heads / call->key_heads) * keys;
    float *state = run->state + head * values * keys;
    for (Int row = run->row; row < run->row + run->count; row++) {
        const float *q = row_of(call->q, row) + key_at, *k = row_of(call->k, row) + key_at;
        for (Int i = 0; i < keys; i += LANES) {
            vf kept = exp_of_negative(load_some(row_of(call->decay, row) + head * keys + i, keys - i));
            for (float *at = state + i; at < state + values * keys; at += keys)
                store_some(at, kept * load_some(at, keys - i), keys - i);
        }
        for (Int j = 0; j < values; j++) {
            float *column = state + j * keys;
            vf recalled = splat(0), out = splat(0);
            for (Int i = 0; i < keys; i += LANES)
                recalled = multiply_add(load_some(k + i, keys - i), load_some(column + i, keys - i), recalled);
            float error = row_of(call->v, row)[head * values + j] - sum_of(recalled);
            vf change = splat(row_of(call->beta, row)[head] * error);
            for (Int i = 0; i < keys; i += LANES) {
                vf s = multiply_add(load_some(k + i, keys - i), change, load_some(column + i, keys - i));
                store_some(column + i, s, keys - i);
                out = multiply_add(load_some(q + i, keys - i), s, out);
            }
            row_of(call->out, row)[head * values + j] = sum_of(out);
        }
    }
}

static void delta_head(const void *context, Int head, Int thread) {
    const Run *run = context;
    const DeltaRule *call = run->call;
    Int values = call->v->width / call->beta->width, first = 0;
    for (; first + STRIP * LANES <= values; first += STRIP * LANES) delta_strip(run, head, first, STRIP, LANES);
    for (; first < values; first += LANES) delta_strip(run, head, first, 1, least(values - first, LANES));
}

static void delta_rule(const void *record, const Machine *machine) {
    const DeltaRule *call = record;
    Task *task = call->decay->width == call->beta->width ? delta_head : delta_head_by_row;
    each_segment(machine, call, call->state, task, call->beta->width, call->state->size);
}

static void scan_head(const void *context, Int head, Int thread) {
    const Run *run = context;
    const Scan *call = run->call;
    Int heads = call->dt->width, size = call->x->width / heads, width = call->b->width / call->groups;
    Int group_at = head / (heads / call->groups) * width;
    for (Int row = run->row; row < run->row + run->count; row++) {
        const float *b = row_of(call->b, row) + group_at, *c = row_of(call->c, row) + group_at;
        float dt = row_of(call->dt, row)[head], decay = expf(dt * call->a[head]);
        for (Int i = head * size; i < (head + 1) * size; i++) {
            float x = row_of(call->x, row)[i], *state = run->state + i * width;
            vf sums = splat(0);
            for (Int j = 0; j < width; j += LANES) {
                vf kept = decay * load_some(state + j, width - j);
                vf s = multiply_add(splat(dt * x), load_some(b + j, width - j), kept);
                store_some(state + j, s, width - j);
                sums = multiply_add(s, load_some(c + j, width - j), sums);
            }
            row_of(call->out, row)[i] = sum_of(sums) + call->d[head] * x;
        }
    }
}

// With a rate for each column of S, as in Mamba 1, whose heads are single channels. So a task takes many.
static void scan_channels(const void *context, Int task, Int thread) {
    const Run *run = context;
    const Scan *call = run->call;
    Int heads = call->dt->width, size = call->x->width / heads, width = call->b->width / call->groups;
    Int first = task * CHANNELS, end = least(first + CHANNELS, heads), in_group = heads / call->groups;
    for (Int row = run->row; row < run->row + run->count; row++)
        for (Int head = first; head < end; head++) {
            Int group_at = call->groups == 1 ? 0 : head / in_group * width;
            const float *b = row_of(call->b, row) + group_at, *c = row_of(call->c, row) + group_at;
            float dt = row_of(call->dt, row)[head];
            for (Int i = head * size; i < (head + 1) * size; i++) {
                float x = row_of(call->x, row)[i], *state = run->state + i * width;
                vf sums = splat(0);
                for (Int j = 0; j < width; j += LANES) {
                    vf decay = exp_of_negative(dt * load_some(call->a + head * width + j, width - j));
                    vf kept = decay * load_some(state + j, width - j);
                    vf s = multiply_add(splat(dt * x), load_some(b + j, width - j), kept);
                    store_some(state + j, s, width - j);
                    sums = multiply_add(s, load_some(c + j, width - j), sums);
                }
                row_of(call->out, row)[i] = sum_of(sums) + call->d[head] * x;
            }
        }
}

static void scan(const void *record, const Machine *machine) {
    const Scan *call = record;
    Int heads = call->dt->width, tasks = call->by_column ? pieces(heads, CHANNELS) : heads;
    each_segment(machine, call, call->state, call->by_column ? scan_channels : scan_head, tasks, call->state->size);
}
