// Compress, Sinkhorn, MixStreams and LookupIds.
#pragma once

#include "rows.h"

enum { COMPRESSED_COLUMNS = 128 };  // in a task

typedef struct { const Compress *call; const Segment *segment; } Compression;

static void compress_columns(const void *context, Int task, Int thread) {
    const Compression *job = context;
    const Compress *call = job->call;
    Int size = call->out->width, parts = call->x->width / size, first = task * COMPRESSED_COLUMNS;
    Int count = least(size - first, COMPRESSED_COLUMNS);
    float *state = job->segment->states + call->state->offset + first;
    for (Int t = 0; t < job->segment->count; t++) {
        Int row = job->segment->row + t, place = (job->segment->start + t) % call->ratio;
        for (Int part = 0; part < parts; part++) {
            Int column = part * size + first;
            const float *x = row_of(call->x, row) + column, *gates = row_of(call->gates, row) + column;
            const float *bias = call->bias + place * call->x->width + column;
            float *peaks = state + 3 * part * size, *totals = peaks + size, *sums = totals + size;
            OVER(count) {
                vf score = GET(gates) + GET(bias), old = choose(GET(totals) == 0.f, score, GET(peaks));
                vf peak = larger(old, score);
                vf kept = exp_of_negative(old - peak), weight = exp_of_negative(score - peak);
                vf total = GET(totals) * kept + weight, sum = GET(sums) * kept + weight * GET(x);
                PUT(peaks, peak), PUT(totals, total), PUT(sums, sum);
                if (part == parts - 1) PUT(row_of(call->out, row) + first, sum / total);
            }
        }
        for (Int i = 0; place == call->ratio - 1 && i < 3; i++) {
            if (parts > 1) memcpy(state + (3 + i) * size, state + i * size, count * sizeof(float));
            memset(state + i * size, 0, count * sizeof(float));
        }
    }
}

static void compress(const void *record, const Machine *machine) {
    const Compress *call = record;
    for (Int i = 0; i < machine->step->segment_count; i++) {
        Compression job = {call, &machine->step->segments[i]};
        share(machine, compress_columns, &job, pieces(call->out->width, COMPRESSED_COLUMNS),
              job.segment->count * call->x->width);
    }
}

// Divide each row of a square by its sum plus `eps`, or with the strides swapped each column.
static void divide_by_sums(float *x, Int size, Int between, Int within, float eps) {
    for (Int i = 0; i < size; i++, x += between) {
        float sum = 0;
        for (Int j = 0; j < size; j++) sum += x[j * within];
        for (Int j = 0; j < size; j++) x[j * within] /= sum + eps;
    }
}

static void sinkhorn(const void *record, Int row) {
    const Sinkhorn *call = record;
    Int size = call->size;
    float *out = row_of(call->out, row), eps = call->eps;
    for (Int first = 0; first < size * size; first += size) {
        const float *x = row_of(call->x, row) + first;
        float peak = -INFINITY;
        for (Int j = 0; j < size; j++) peak = x[j] > peak ? x[j] : peak;
        OVER(size) PUT(out + first, exp_of_negative(GET(x) - peak));
    }
    divide_by_sums(out, size, size, 1, 0);
    OVER(size * size) PUT(out, GET(out) + eps);
    for (Int turn = 1; turn < 2 * call->iterations; turn++)
        divide_by_sums(out, size, turn % 2 ? 1 : size, turn % 2 ? size : 1, eps);
}

static void mix_streams(const void *record, Int row) {
    const MixStreams *call = record;
    const float *x = row_of(call->x, row), *weights = row_of(call->weights, row);
    Int count = call->gates->width, size = call->y->width;
    for (Int to = 0; to < count; to++)
        OVER(size) {
            vf sum = GET(row_of(call->y, row)) * row_of(call->gates, row)[to];
            for (Int from = 0; from < count; from++)
                sum = multiply_add(splat(weights[from * count + to]), GET(x + from * size), sum);
            PUT(row_of(call->out, row) + to * size, sum);
        }
}

static void lookup_ids(const void *record, Int row) {
    const LookupIds *call = record;
    Int width = call->out->width;
    memcpy(ids_of(call->out, row), call->table + *ids_of(call->ids, row) * width, width * sizeof(int32_t));
}
