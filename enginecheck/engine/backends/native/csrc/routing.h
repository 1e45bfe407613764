// Route, Pick and SparseMix.
#pragma once

#include "vector.h"

typedef struct { float value; int32_t id; } Entry;

// The `room` highest entries so far, highest first.
typedef struct { Entry *entries; Int room, count; } Ranking;

// Ids are offered in rising order, so the lower wins a tie. NaN ranks lowest, and still takes a place if one is free.
INLINE void offer(Ranking *ranking, float value, Int id) {
    if (isnan(value)) value = -INFINITY;
    Int at = ranking->count;
    if (at < ranking->room) ranking->count++;
    else if (!at || value <= ranking->entries[--at].value) return;
    for (; at > 0 && value > ranking->entries[at - 1].value; at--) ranking->entries[at] = ranking->entries[at - 1];
    ranking->entries[at] = (Entry){value, id};
}

static void offer_group(Ranking *ranking, const Route *call, Int row, Int group) {
    const float *scores = row_of(call->scores, row);
    Int size = call->scores->width / most(call->groups, 1);
    for (Int id = group * size; id < (group + 1) * size; id++)
        offer(ranking, call->bias ? scores[id] + call->bias[id] : scores[id], id);
}

static Int route_room(const void *record, const Machine *machine) {
    const Route *call = record;
    return (call->scores->width + most(call->groups, 0)) * sizeof(Entry);
}

static void route(const void *record, const Machine *machine) {
    const Route *call = record;
    Entry *entries = (Entry *)machine->scratch;
    for (Int row = 0; row < machine->step->rows; row++) {
        Ranking groups = {entries + call->scores->width, call->keep, 0}, best = {entries, call->out->width, 0};
        if (call->groups <= 1) offer_group(&best, call, row, 0);
        for (Int group = 0; call->groups > 1 && group < call->groups; group++) {
            Ranking top = {entries, call->group_top, 0};
            offer_group(&top, call, row, group);
            float rating = 0;
            for (Int i = 0; i < top.count; i++) rating += entries[i].value;
            offer(&groups, rating, group);
        }
        for (Int group = 0; group < call->groups; group++)
            for (Int i = 0; i < groups.count; i++)
                if (groups.entries[i].id == group) offer_group(&best, call, row, group);
        for (Int i = 0; i < call->out->width; i++) ids_of(call->out, row)[i] = i < best.count ? entries[i].id : -1;
    }
}

static void pick(const void *record, Int row) {
    const Pick *call = record;
    const int32_t *ids = ids_of(call->ids, row);
    float *out = row_of(call->out, row), sum = 0;
    for (Int j = 0; j < call->out->width; j++) {
        out[j] = ids[j] >= 0 && ids[j] < call->x->width ? row_of(call->x, row)[ids[j]] : NAN;
        sum += out[j];
    }
    for (Int j = 0; call->normalize && j < call->out->width; j++) out[j] /= sum + (float)call->eps;
}

static void sparse_mix(const void *record, Int row) {
    const SparseMix *call = record;
    const int32_t *ids = ids_of(call->ids, row);
    const float *x = row_of(call->x, row);
    for (Int j = 0; j < call->out->width; j++) {
        float peak = ids[j] >= 0 && ids[j] < call->x->width ? x[ids[j]] : NAN, sum = 0;
        for (Int i = 0; i < call->x->width; i++) {
            bool out = (peak - x[i]) / fmaxf(fabsf(x[i]), peak) > (float)call->reach;
            for (Int earlier = 0; earlier < j; earlier++) out |= ids[earlier] == i;
            if (!out) sum += exp_of_negative(splat(x[i] - peak))[0];
        }
        row_of(call->out, row)[j] = 1 / sum;
    }
}
