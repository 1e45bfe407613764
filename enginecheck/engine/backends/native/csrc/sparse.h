// Select and SparseAttend. In a page, their caches are [entries][heads][key size + value size].
#pragma once

#include <stdlib.h>

#include "routing.h"
#include "rows.h"

enum {
    SCORED = 4096,       // the entries that Select scores before it drops the worst
    SCORED_A_TASK = 64,
    HEADS_A_TASK = 8,    // that share each entry once it is widened
    SEEN = 32,           // the entries in one step of the running softmax: a multiple of LANES
};

// One session's part of a cache.
typedef struct { const Cache *cache; const Segment *segment; bool half; } Entries;

static Int entry_size(const Cache *cache) { return cache->key_size + cache->value_size; }

static char *entry_at(const Entries *entries, Int index, Int head) {
    const Cache *cache = entries->cache;
    Int position = (index + 1) * cache->ratio - 1, slot = position % PAGE / cache->ratio;
    Int start = (slot * cache->heads + head) * entry_size(cache);
    char *page = entries->segment->pages[position / PAGE][cache->sliding];
    return page + cache->offset + start * (entries->half ? 2 : 4);
}

static void append_entries(const Entries *entries, const Buffer *rows) {
    const Segment *segment = entries->segment;
    Int ratio = entries->cache->ratio;
    for (Int index = segment->start / ratio; index < (segment->start + segment->count) / ratio; index++) {
        const float *from = row_of(rows, segment->row + (index + 1) * ratio - 1 - segment->start);
        char *to = entry_at(entries, index, 0);
        if (!entries->half) memcpy(to, from, rows->width * sizeof(float));
        else OVER(rows->width) {
            uint16_t halves[LANES];
            store_halves(halves, GET(from));
            memcpy(to + 2 * i, halves, 2 * least(left, LANES));
        }
    }
}

// An entry as floats: where it lies, or widened into `room`.
static const float *read_entry(const Entries *entries, Int index, Int head, float *room) {
    const char *from = entry_at(entries, index, head);
    if (!entries->half) return (const float *)from;
    OVER(entry_size(entries->cache)) {
        uint16_t halves[LANES] = {0};
        if (left >= LANES) memcpy(halves, from + 2 * i, sizeof halves);
        else memcpy(halves, from + 2 * i, 2 * left);
        PUT(room, load_halves(halves));
    }
    return room;
}

// Four sums, since each waits for its last product.
static float dot_floats(const float *a, const float *b, Int size) {
    vf sums[4] = {splat(0), splat(0), splat(0), splat(0)};
    for (; size >= 4 * LANES; size -= 4 * LANES, a += 4 * LANES, b += 4 * LANES)
        UNROLL for (int j = 0; j < 4; j++) sums[j] = multiply_add(load(a + j * LANES), load(b + j * LANES), sums[j]);
    OVER(size) sums[0] = multiply_add(GET(a), GET(b), sums[0]);
    return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

typedef struct {
    const Select *call;
    Entries keys;
    Int row, first, count;
    Entry *scored;
    float *rooms;  // a key for each thread
} Scoring;

static Int select_room(const void *record, const Machine *machine) {
    const Select *call = record;
    return (call->out->width + SCORED) * sizeof(Entry) + machine->threads * call->cache->key_size * sizeof(float);
}

static void score_entries(const void *context, Int task, Int thread) {
    const Scoring *job = context;
    const float *q = row_of(job->call->q, job->row), *weights = row_of(job->call->weights, job->row);
    Int size = job->call->cache->key_size;
    for (Int i = task * SCORED_A_TASK; i < least((task + 1) * SCORED_A_TASK, job->count); i++) {
        const float *key = read_entry(&job->keys, job->first + i, 0, job->rooms + thread * size);
        float score = 0;
        for (Int head = 0; head < job->call->weights->width; head++) {
            float product = dot_floats(q + head * size, key, size);
            score += weights[head] * (product < 0 ? 0 : product);
        }
        job->scored[i] = (Entry){isnan(score) ? -INFINITY : score, job->first + i};
    }
}

static int best_first(const void *first, const void *second) {
    const Entry *a = first, *b = second;
    return a->value != b->value ? (a->value > b->value ? -1 : 1) : (a->id > b->id) - (a->id < b->id);
}

static void select_entries(const void *record, const Machine *machine) {
    const Select *call = record;
    const Step *step = machine->step;
    Int top = call->out->width;
    Entry *best = (Entry *)machine->scratch;
    for (const Segment *segment = step->segments; segment < step->segments + step->segment_count; segment++) {
        Scoring job = {call, {call->cache, segment, step->half_cache}, .rooms = (float *)(best + top + SCORED)};
        append_entries(&job.keys, call->k);
        for (Int t = 0; t < segment->count; t++) {
            Int kept = 0, filled = (segment->start + t + 1) / call->cache->ratio;
            for (job.row = segment->row + t, job.first = 0; job.first < filled; job.first += SCORED) {
                job.count = least(filled - job.first, SCORED), job.scored = best + kept;
                share(machine, score_entries, &job, pieces(job.count, SCORED_A_TASK), job.count * call->q->width);
                bool full = kept == top;
                for (Int i = 0; i < job.count; i++)
                    if (!full || job.scored[i].value > best[top - 1].value) best[kept++] = job.scored[i];
                qsort(best, kept, sizeof(Entry), best_first);
                kept = least(kept, top);
            }
            for (Int i = 0; i < top; i++) ids_of(call->out, job.row)[i] = i < kept ? best[i].id : -1;
        }
    }
}

typedef struct {
    const SparseAttend *call;
    const Cache *shape;  // of both caches
    Entries entries, recent;
    float *rooms;        // SEEN entries for each thread
    Int group, blocks;   // the heads that read one cache head, and their tasks
} Sparse;

static Int sparse_room(const void *record, const Machine *machine) {
    const SparseAttend *call = record;
    return machine->threads * SEEN * entry_size(call->cache ? call->cache : call->recent_cache) * sizeof(float);
}

// The entry at `place` among those that a row may see in a cache that holds `filled`, or -1.
static Int picked_entry(const SparseAttend *call, Int row, Int filled, Int place) {
    if (!call->picks) return place;
    Int run = place / call->group, whole = filled / call->group;
    if (run == call->picks->width) return whole * call->group + place % call->group;
    Int pick = ids_of(call->picks, row)[run];
    return pick >= 0 && pick < whole ? pick * call->group + place % call->group : -1;
}

// Take `count` more entries into one head's running softmax, whose weighted values are in `out`.
static void attend_entries(const Sparse *job, const float *q, const float *const *seen, Int count, float *peak,
                           float *sum, float *out) {
    Int size = job->call->out->width / job->call->heads, start = job->shape->value_size ? job->shape->key_size : 0;
    float weights[SEEN], higher = *peak, scale = job->call->scale;
    for (Int j = 0; j < SEEN; j++) {
        weights[j] = j < count ? scale * dot_floats(q, seen[j], job->shape->key_size) : -INFINITY;
        if (weights[j] > higher) higher = weights[j];
    }
    float kept = exp_of_negative(splat(*peak - higher))[0];
    *peak = higher, *sum *= kept;
    OVER(SEEN) PUT(weights, exp_of_negative(GET(weights) - higher));
    for (Int j = 0; j < count; j++) *sum += weights[j];
    OVER(size) {
        vf values = GET(out) * kept;
        for (Int j = 0; j < count; j++) values = multiply_add(splat(weights[j]), GET(seen[j] + start), values);
        PUT(out, values);
    }
}

// A task is some of the heads that read one cache head, for one token.
static void attend_sparsely(const void *context, Int task, Int thread) {
    const Sparse *job = context;
    const SparseAttend *call = job->call;
    Int t = task / job->blocks / job->shape->heads, source = task / job->blocks % job->shape->heads;
    Int skipped = task % job->blocks * HEADS_A_TASK, heads = least(job->group - skipped, HEADS_A_TASK);
    Int first = source * job->group + skipped, row = job->entries.segment->row + t;
    Int length = job->entries.segment->start + t + 1, size = call->out->width / call->heads;
    Int recent = call->recent ? least(call->window, length) : 0, filled = call->cache ? length / call->cache->ratio : 0;
    Int places = recent + (call->picks ? call->picks->width * call->group + filled % call->group : filled);

    const float *q = row_of(call->q, row) + first * job->shape->key_size, *seen[SEEN];
    float *out = memset(row_of(call->out, row) + first * size, 0, heads * size * sizeof(float));
    float peaks[HEADS_A_TASK], sums[HEADS_A_TASK];
    for (Int h = 0; h < heads; h++) {
        sums[h] = call->sinks && call->sinks[first + h] != -INFINITY;
        peaks[h] = sums[h] ? call->sinks[first + h] : -FLT_MAX;
    }
    for (Int place = 0; place < places;) {
        Int count = 0;
        for (; place < places && count < SEEN; place++) {
            Int index = place < recent ? length - recent + place : picked_entry(call, row, filled, place - recent);
            float *room = job->rooms + (thread * SEEN + count) * entry_size(job->shape);
            const Entries *from = place < recent ? &job->recent : &job->entries;
            if (index >= 0) seen[count++] = read_entry(from, index, source, room);
        }
        for (Int h = 0; h < heads && count; h++)
            attend_entries(job, q + h * job->shape->key_size, seen, count, peaks + h, sums + h, out + h * size);
    }
    for (Int h = 0; h < heads; h++, out += size) OVER(size) PUT(out, GET(out) / sums[h]);
}

static void sparse_attend(const void *record, const Machine *machine) {
    const SparseAttend *call = record;
    const Step *step = machine->step;
    const Cache *shape = call->cache ? call->cache : call->recent_cache;
    Int group = call->heads / shape->heads, blocks = pieces(group, HEADS_A_TASK);
    for (const Segment *segment = step->segments; segment < step->segments + step->segment_count; segment++) {
        Entries entries = {call->cache, segment, step->half_cache};
        Entries recent = {call->recent_cache, segment, step->half_cache};
        if (call->entries) append_entries(&entries, call->entries);
        if (call->recent) append_entries(&recent, call->recent);
        Sparse job = {call, shape, entries, recent, (float *)machine->scratch, group, blocks};
        share(machine, attend_sparsely, &job, segment->count * shape->heads * blocks,
              segment->count * call->q->width * (segment->start + segment->count));
    }
}
