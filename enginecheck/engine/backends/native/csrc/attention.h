// Attend.
//
// In a page, each cache head has its keys as [PAGE / PANEL][key size][PANEL], and then its values as
// [value size / PANEL, rounded up][PAGE][PANEL]. Both are panels for float_tile. A "query" is one token of one head,
// and the queries that read the same cache head share tiles. Each page gives a Partial, and a query's are merged in
// order, so the result is the same however the work is shared out.
#pragma once

#include "functions.h"
#include "tiles.h"

enum {
    QUERIES = 8 * TILE,  // in a task, which keeps a page in the CPU's cache for all of them
    SPREAD_PAGES = 32,   // the pages that are worked on at once for a few queries
};

// A softmax over some positions: the highest score, the sum of e^(score - peak), and the values weighted likewise.
typedef struct { float peak, sum, values[]; } Partial;

typedef struct {
    const Attend *call;
    const Segment *segment;
    char *scratch;
    bool half;
    Int group, queries;     // the heads that read one cache head, and this segment's queries for it
    Int first_page, pages;  // when pages are spread over the threads
} Attention;

static Int padded_values(const Cache *cache) { return round_up(cache->value_size, PANEL); }
static Int partial_bytes(const Cache *cache) { return (padded_values(cache) + PANEL) * sizeof(float); }

// The scratch for one task is QUERIES rows of q, and then TILE partials.
static Int task_bytes(const Cache *cache) {
    return round_up(QUERIES * cache->key_size * sizeof(float) + TILE * partial_bytes(cache), 64);
}

static Int attend_room(const void *record, const Machine *machine) {
    const Attend *call = record;
    return machine->threads * task_bytes(call->cache) + (SPREAD_PAGES + 1) * call->heads * partial_bytes(call->cache);
}

// The address of element `index` of a cache head's part of a page.
static char *cached(const Attention *job, Int page, Int head, Int index) {
    const Cache *cache = job->call->cache;
    index += head * PAGE * (cache->key_size + padded_values(cache));
    return job->segment->pages[page][cache->sliding] + cache->offset + index * (job->half ? 2 : 4);
}

static Int key_index(const Cache *cache, Int slot) { return slot / PANEL * PANEL * cache->key_size + slot % PANEL; }
static Int value_index(const Cache *cache, Int slot, Int i) { return PAGE * (cache->key_size + i) + slot * PANEL; }

// Write `count` values, `apart` elements from each other.
static void put(const Attention *job, char *to, const float *from, Int count, Int apart) {
    if (!job->half) {
        for (Int i = 0; i < count; i++) ((float *)to)[i * apart] = from[i];
        return;
    }
    for (Int i = 0; i < count; i += LANES) {
        uint16_t halves[LANES];
        store_halves(halves, load_some(from + i, count - i));
        for (Int j = 0; j < least(count - i, LANES); j++) ((uint16_t *)to)[(i + j) * apart] = halves[j];
    }
}

static void append(const void *context, Int head, Int thread) {
    const Attention *job = context;
    const Cache *cache = job->call->cache;
    for (Int t = 0; t < job->segment->count; t++) {
        Int page = (job->segment->start + t) / PAGE, slot = (job->segment->start + t) % PAGE;
        const float *k = row_of(job->call->k, job->segment->row + t) + head * cache->key_size;
        const float *v = row_of(job->call->v, job->segment->row + t) + head * cache->value_size;
        put(job, cached(job, page, head, key_index(cache, slot)), k, cache->key_size, PANEL);
        for (Int i = 0, size = cache->value_size; i < size; i += PANEL)
            put(job, cached(job, page, head, value_index(cache, slot, i)), v + i, least(size - i, PANEL), 1);
    }
}

static Int position_of(const Attention *job, Int query) { return job->segment->start + query / job->group; }
static Int head_of(const Attention *job, Int head, Int query) { return head * job->group + query % job->group; }

static float *vector_of(const Attention *job, const Buffer *buffer, Int head, Int query) {
    Int size = buffer->width / job->call->heads;
    return row_of(buffer, job->segment->row + query / job->group) + head_of(job, head, query) * size;
}

static const int32_t *span_of(const Attention *job, Int query) {
    return ids_of(job->call->span, job->segment->row + query / job->group);
}

static Int first_seen(const Attention *job, Int query) {
    Int p = position_of(job, query), first = job->call->window ? most(p - job->call->window + 1, 0) : 0;
    if (job->call->span) first = most(first, least(span_of(job, query)[0], p));
    return job->call->chunk ? most(first, p - p % job->call->chunk) : first;
}

static Int last_seen(const Attention *job, Int query) {
    const Attend *call = job->call;
    Int p = position_of(job, query), last = job->segment->start + job->segment->count - 1;
    if (call->cross) return span_of(job, query)[1];
    if (call->span) return most(p, least(span_of(job, query)[1], last));
    if (call->causal) return p;
    if (call->window) last = least(last, p + call->window - 1);
    return call->chunk ? least(last, p - p % call->chunk + call->chunk - 1) : last;
}

// terms[slot] = what relative positions add to a query's score, for the slots of a page that it sees.
static void relative_terms(const Attention *job, Int head, Int query, Int page, float *terms) {
    const Attend *call = job->call;
    Int h = head_of(job, head, query), p = position_of(job, query), from = page * PAGE, reach = call->reach;
    const float *by_query = call->query_bias ? vector_of(job, call->query_bias, head, query) : NULL;
    Int column = call->key_bias ? h * (call->key_bias->width / call->heads) : 0;
    Int end = least(last_seen(job, query) + 1, from + PAGE);
    for (Int j = most(first_seen(job, query), from); j < end; j++) {
        Int bucket = call->buckets[least(most(j - p, -reach), reach) + reach];
        float term = call->bias ? call->bias[bucket * call->heads + h] : 0;
        if (by_query) term += by_query[bucket];
        if (call->key_bias) term += row_of(call->key_bias, job->segment->row + j)[column + bucket];
        terms[j - from] = term;
    }
}

// Turn a query's products with the slots from `begin` to `end` of a page into weights.
static void weigh(const Attention *job, Int head, Int query, Int page, Int begin, Int end, float *scores,
                  Partial *out) {
    const Attend *call = job->call;
    Int p = position_of(job, query) - page * PAGE, first = first_seen(job, query) - page * PAGE;
    Int last = last_seen(job, query) - page * PAGE;
    float scale = call->scale, cap = call->softcap, slope = call->slopes ? call->slopes[head_of(job, head, query)] : 0;
    _Alignas(64) float terms[PAGE];
    if (call->buckets) {
        memset(terms + begin, 0, round_up(end - begin, LANES) * sizeof(float));
        relative_terms(job, head, query, page, terms);
    }
    vf peaks = splat(-FLT_MAX), sums = splat(0);
    for (Int i = begin; i < end; i += LANES) {
        vf s = load(scores + i) * scale;
        if (cap != 0) s = cap * hyperbolic_tangent(s / cap);
        if (slope != 0) s -= slope * magnitude(lane_numbers() + (float)(i - p));
        if (call->buckets) s += load(terms + i);
        if (i < first || i + LANES - 1 > last) {
            vf slots = lane_numbers() + (float)i;
            s = choose((slots < (float)first) | (slots > (float)last), splat(-INFINITY), s);
        }
        peaks = larger(peaks, s);
        store(scores + i, s);
    }
    float peak = largest_of(peaks);
    for (Int i = begin; i < end; i += LANES) {
        vf weights = exp_of_negative(load(scores + i) - peak);
        sums += weights;
        store(scores + i, weights);
    }
    out->peak = peak;
    out->sum = sum_of(sums);
}

static Ahead ahead_of(const Attention *job, const char *panel) {
    return (Ahead){(const uint8_t *)panel + 4096, PANEL * (job->half ? 2 : 4)};
}

// The partials of one page for a tile of queries from `query`, whose rows are at `q`. False if none sees the page.
static bool attend_page(const Attention *job, Int head, Int query, Int count, const float *q, Int page,
                        char *partials) {
    const Cache *cache = job->call->cache;
    Int first = most(first_seen(job, query) - page * PAGE, 0), bytes = partial_bytes(cache);
    Int end = least(last_seen(job, query + count - 1) + 1 - page * PAGE, PAGE), begin = first / PANEL * PANEL;
    if (first >= end) return false;

    _Alignas(64) float scores[TILE * PAGE];
    for (Int slot = begin; slot < end; slot += PANEL) {
        const char *keys = cached(job, page, head, key_index(cache, slot));
        Tile tile = {keys, q, scores + slot, cache->key_size, cache->key_size, PAGE, ahead_of(job, keys)};
        float_tile(&tile, count, job->half ? TILE_F16 : TILE_F32);
    }
    for (Int i = 0; i < count; i++)
        weigh(job, head, query + i, page, begin, end, scores + i * PAGE, (Partial *)(partials + i * bytes));
    for (Int i = 0; i < cache->value_size; i += PANEL) {
        const char *values = cached(job, page, head, value_index(cache, first, i));
        float *out = ((Partial *)partials)->values + i;
        Tile tile = {values, scores + first, out, end - first, PAGE, bytes / 4, ahead_of(job, values)};
        float_tile(&tile, count, job->half ? TILE_F16 : TILE_F32);
    }
    return true;
}

// A query's running result. Its values are gathered in the output buffer.
typedef struct { float peak, sum, *values; } Total;

static Total begin_total(const Attention *job, Int head, Int query) {
    float sink = job->call->sinks ? job->call->sinks[head_of(job, head, query)] : -INFINITY;
    float *out = memset(vector_of(job, job->call->out, head, query), 0, job->call->cache->value_size * sizeof(float));
    return sink == -INFINITY ? (Total){-FLT_MAX, 0, out} : (Total){sink, 1, out};
}

static void merge(Total *total, const Partial *partial, Int size) {
    bool higher = partial->peak > total->peak;
    float lower = exp_of_negative(-magnitude(splat(partial->peak - total->peak)))[0];
    float old = higher ? lower : 1, new = higher ? 1 : lower;
    if (higher) total->peak = partial->peak;
    total->sum = total->sum * old + partial->sum * new;
    for (Int i = 0; i < size; i += LANES)
        store_some(total->values + i, load_some(total->values + i, size - i) * old + load(partial->values + i) * new,
                   size - i);
}

static void finish(const Total *total, Int size) {
    float inverse = 1 / total->sum;
    for (Int i = 0; i < size; i += LANES)
        store_some(total->values + i, load_some(total->values + i, size - i) * inverse, size - i);
}

static float *gather_queries(const Attention *job, Int head, Int query, Int count, Int thread) {
    Int size = job->call->cache->key_size;
    float *q = (float *)(job->scratch + thread * task_bytes(job->call->cache));
    for (Int i = 0; i < count; i++)
        memcpy(q + i * size, vector_of(job, job->call->q, head, query + i), size * sizeof(float));
    return q;
}

// A task is up to QUERIES queries over all their pages.
static void attend_queries(const void *context, Int task, Int thread) {
    const Attention *job = context;
    const Cache *cache = job->call->cache;
    Int blocks = pieces(job->queries, QUERIES), head = task / blocks, query = task % blocks * QUERIES;
    Int count = least(job->queries - query, QUERIES);
    float *q = gather_queries(job, head, query, count, thread);
    char *partials = (char *)(q + QUERIES * cache->key_size);

    Total totals[QUERIES];
    for (Int i = 0; i < count; i++) totals[i] = begin_total(job, head, query + i);
    for (Int page = first_seen(job, query) / PAGE; page <= last_seen(job, query + count - 1) / PAGE; page++)
        for (Int i = 0; i < count; i += TILE) {
            Int tile = least(count - i, TILE);
            if (!attend_page(job, head, query + i, tile, q + i * cache->key_size, page, partials)) continue;
            for (Int j = 0; j < tile; j++)
                merge(&totals[i + j], (Partial *)(partials + j * partial_bytes(cache)), cache->value_size);
        }
    for (Int i = 0; i < count; i++) finish(&totals[i], cache->value_size);
}

typedef struct { Attention job; char *partials; } Spread;  // the partials are [cache head][page][query]

// A task is one page of one cache head, for all its queries.
static void attend_spread_page(const void *context, Int task, Int thread) {
    const Spread *spread = context;
    const Attention *job = &spread->job;
    Int head = task / job->pages, page = job->first_page + task % job->pages, bytes = partial_bytes(job->call->cache);
    const float *q = gather_queries(job, head, 0, job->queries, thread);
    for (Int i = 0; i < job->queries; i += TILE)
        attend_page(job, head, i, least(job->queries - i, TILE), q + i * job->call->cache->key_size, page,
                    spread->partials + (task * job->queries + i) * bytes);
}

// One token has too few queries to keep the threads evenly busy, so its pages are shared out instead.
static void attend_one_token(Attention job, const Machine *machine) {
    const Cache *cache = job.call->cache;
    Int heads = job.call->heads, bytes = partial_bytes(cache), end = last_seen(&job, 0) / PAGE + 1;
    Total *totals = (Total *)(job.scratch + machine->threads * task_bytes(cache));
    char *partials = (char *)totals + heads * bytes;
    for (Int h = 0; h < heads; h++) totals[h] = begin_total(&job, h / job.group, h % job.group);
    for (job.first_page = first_seen(&job, 0) / PAGE; job.first_page < end; job.first_page += job.pages) {
        job.pages = least(end - job.first_page, SPREAD_PAGES);
        pool_run(machine->pool, attend_spread_page, &(Spread){job, partials}, cache->heads * job.pages);
        for (Int task = 0; task < cache->heads * job.pages; task++)
            for (Int i = 0; i < job.group; i++)
                merge(&totals[task / job.pages * job.group + i], (Partial *)(partials + (task * job.group + i) * bytes),
                      cache->value_size);
    }
    for (Int h = 0; h < heads; h++) finish(&totals[h], cache->value_size);
}

static void attend(const void *record, const Machine *machine) {
    const Attend *call = record;
    const Step *step = machine->step;
    Int heads = call->cache->heads, group = call->heads / heads;
    for (const Segment *segment = step->segments; segment < step->segments + step->segment_count; segment++) {
        Attention job = {call, segment, machine->scratch, step->half_cache, group, .queries = group * segment->count};
        Int seen = last_seen(&job, job.queries - 1) + 1 - first_seen(&job, 0);
        if (call->k) share(machine, append, &job, heads, segment->count * (call->k->width + call->v->width));
        if (segment->count == 1 && group <= QUERIES && seen > PAGE) attend_one_token(job, machine);
        else share(machine, attend_queries, &job, heads * pieces(job.queries, QUERIES),
                   segment->count * call->q->width * seen);
    }
}
