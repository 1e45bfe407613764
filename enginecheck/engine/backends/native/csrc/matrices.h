// The kernels that read stored weights: Lookup, MatMul and BankMatMul.
#pragma once

#include "panels.h"

static void fill(float *out, Int count, float value) {
    for (Int i = 0; i < count; i++) out[i] = value;
}

// A weight in the first LANES rows of an unpacked panel.
static float value_at(const Format *format, const Panel *panel, Int row, Int column) {
    if (!format->bits) return panel->floats[column][row];
    const Group *group = &panel->groups[column / 32];
    int part = column % 32 * format->parts / 32;
    uint8_t q = group->q[column % 32 / 4][row] >> column % 4 * 8;
    if (format->bits == 8) return group->scale[part][row] * (UNSIGNED_WEIGHTS ? q - 128 : (int8_t)q);
    return group->scale[part][row] * (UNSIGNED_WEIGHTS ? q : (int8_t)q) + group->offset[part][row];
}

static void lookup(const void *record, Int row) {
    const Lookup *call = record;
    const Format *format = &FORMATS[call->table->format];
    Int id = *ids_of(call->ids, row);
    float *out = row_of(call->out, row);
    if (id < 0 || id >= call->table->rows) {
        fill(out, call->out->width, NAN);
        return;
    }
    const int32_t *order = call->table->order;
    Int lane = call->table->scaling ? id % LANES : 0;  // bands are read in whole vectors
    for (Int first = 0; first < call->table->columns; first += CHUNK) {
        Panel panel;
        Int columns = least(call->table->columns - first, CHUNK);
        unpack_chunk(call->table, id - lane, 1, first, columns, (uint8_t *)&panel, &panel);
        for (Int c = 0; c < columns; c++) out[order ? order[first + c] : first + c] = value_at(format, &panel, lane, c);
    }
}

enum { TOKENS = 384 };  // the most that share one unpacking of a panel, where each limb counts

// One matrix times `count` rows of the input from `first`. Each of its panels is a task.
typedef struct {
    const Matrix *matrix;
    const float *bias;
    float *out;
    Int first, count, first_task;
    char *x;  // those rows in the matrix's form, as [chunk][row][limb][the chunk's values]
} Job;

// Jobs over one input. Those that take the same rows in the same form share them, and the first one prepares them.
typedef struct {
    const float *x;
    Int columns;
    const Int *sources, *places;  // for each row, the row of `x` and of a job's `out`; NULL for its own number
    Job *jobs;
    struct Row { const Job *job; Int row; } *rows;  // to prepare
    char *room;
    Int count, row_count, tasks, work;
} Batch;

// What a chunk of one row takes, in the form in which a matrix is multiplied by it.
static Int chunk_room(const Matrix *matrix) {
    static const Int sizes[] = {[AS_FLOATS] = 4 * CHUNK, [AS_PAIRS] = 2 * CHUNK, [AS_BYTES] = GROUPS * sizeof(Rounded)};
    return sizes[FORMATS[matrix->format].form] * matrix->limbs;
}

static Int row_room(const Matrix *matrix) { return pieces(matrix->columns, CHUNK) * chunk_room(matrix); }
static Int batch_room(Int jobs, Int rows) { return round_up(jobs * sizeof(Job) + rows * sizeof(struct Row), 64); }

// `room` has batch_room(jobs, rows), and then the room for the prepared rows.
static Batch new_batch(const float *x, Int columns, Int jobs, Int rows, char *room) {
    Job *all = (Job *)room;
    return (Batch){x, columns, .jobs = all, .rows = (struct Row *)(all + jobs), .room = room + batch_room(jobs, rows)};
}

static bool have_one_form(const Matrix *a, const Matrix *b) {
    return FORMATS[a->format].form == FORMATS[b->format].form && a->order == b->order && a->limbs == b->limbs;
}

static void add_job(Batch *batch, Job added) {
    Job *job = &batch->jobs[batch->count++];
    *job = added;
    job->first_task = batch->tasks;
    batch->tasks += pieces(job->matrix->rows, PANEL);
    batch->work += job->matrix->rows * job->matrix->columns * job->count;
    for (const Job *other = job; other-- > batch->jobs && other->first == job->first;)
        if (have_one_form(other->matrix, job->matrix)) job->x = other->x;
    if (job->x) return;
    job->x = batch->room;
    batch->room += job->count * row_room(job->matrix);
    for (Int row = 0; row < job->count; row++) batch->rows[batch->row_count++] = (struct Row){job, row};
}

// To the nearest, and ties to even. An odd count is followed by a zero.
static void round_to_bf16(const float *x, Int count, uint16_t *out) {
    typedef uint16_t shorts __attribute__((vector_size(2 * LANES)));
    for (Int i = 0; i < count; i += LANES) {
        vf value = load_some(x + i, count - i);
        vu bits = (vu)value, nearest = bits + 0x7fff + (bits >> 16 & 1);
        shorts rounded = __builtin_convertvector((vu)choose(value == value, (vf)nearest, splat(NAN)) >> 16, shorts);
        memcpy(out + i, &rounded, sizeof rounded);
    }
}

// Each limb rounds what the ones before it left. The first gets the sums of all, which saves work on offsets.
static void round_to_limbs(const float *x, Int count, Int limbs, Rounded *out) {
    float rest[CHUNK];
    for (Int limb = 0; limb < limbs; limb++, x = rest)
        for (Int g = 0; g < count / 32; g++)
            round_to_bytes(x + 32 * g, out + limb * GROUPS + g, limb + 1 < limbs ? rest + 32 * g : NULL);
    for (Int limb = 1; limb < limbs; limb++)
        for (Int g = 0; g < count / 32; g++) {
            Rounded *later = &out[limb * GROUPS + g];
            out[g].sum += later->sum;
            for (int part = 0; part < 2; part++) out[g].part_sums[part] += later->part_sums[part];
            later->sum = later->part_sums[0] = later->part_sums[1] = 0;
        }
}

static void prepare_row(const void *context, Int task, Int thread) {
    const Batch *batch = context;
    const Job *job = batch->rows[task].job;
    const Matrix *matrix = job->matrix;
    Int row = batch->rows[task].row, bytes = chunk_room(matrix), form = FORMATS[matrix->format].form;
    const float *whole = batch->x + (batch->sources ? batch->sources[job->first + row] : row) * batch->columns;
    char *to = job->x + row * bytes;
    for (Int first = 0; first < batch->columns; first += CHUNK, to += job->count * bytes) {
        Int columns = least(batch->columns - first, CHUNK);
        float ordered[CHUNK];
        for (Int c = 0; matrix->order && c < columns; c++) ordered[c] = whole[matrix->order[first + c]];
        const float *x = matrix->order ? ordered : whole + first;
        if (form == AS_BYTES) round_to_limbs(x, columns, matrix->limbs, (Rounded *)to);
        else if (form == AS_PAIRS) round_to_bf16(x, columns, (uint16_t *)to);
        else memcpy(to, x, columns * sizeof(float));
    }
}

static const Job *job_of(const Batch *batch, Int task) {
    const Job *job = batch->jobs;
    for (Int count = batch->count; count > 1; count -= count / 2)
        if (job[count / 2].first_task <= task) job += count / 2;
    return job;
}

static void multiply_panel(const void *context, Int task, Int thread) {
    const Batch *batch = context;
    const Job *job = job_of(batch, task);
    const Matrix *matrix = job->matrix;
    Int row = (task - job->first_task) * PANEL, rows = least(matrix->rows - row, PANEL);
    Int bytes = chunk_room(matrix), limbs = matrix->limbs;

    // Equal passes, so that a pass has one token only if the job has.
    for (Int passes = pieces(job->count, TOKENS / limbs), first = 0, tokens; passes; passes--, first += tokens) {
        _Alignas(64) float sums[TOKENS * PANEL];
        tokens = (job->count - first) / passes;
        multiply_rows(matrix, row, rows, job->x + first * bytes, job->count * bytes, tokens * limbs, sums);
        for (Int t = 0; t < tokens; t++) {
            Int place = batch->places ? batch->places[job->first + first + t] : first + t;
            for (Int i = 0; i < rows; i += LANES) {
                const float *own = sums + t * limbs * PANEL + i;
                vf sum = limbs > 1 ? load(own + 2 * PANEL) + load(own + PANEL) + load(own) : load(own);
                if (job->bias) sum += load_some(job->bias + row + i, rows - i);
                store_some(job->out + place * matrix->rows + row + i, sum, rows - i);
            }
        }
    }
}

static void run_batch(const Batch *batch, const Machine *machine) {
    share(machine, prepare_row, batch, batch->row_count, batch->row_count * batch->columns);
    share(machine, multiply_panel, batch, batch->tasks, batch->work / 4);
}

// As if no two products shared their input. Only the room that is written takes memory.
static Int matmul_room(const void *record, const Machine *machine) {
    const Products *products = ((const MatMul *)record)->products;
    Int room = batch_room(products->count, products->count * machine->tokens);
    for (Int i = 0; i < products->count; i++) room += machine->tokens * row_room(products->items[i]->matrix);
    return room;
}

static void matmul(const void *record, const Machine *machine) {
    const MatMul *call = record;
    Int rows = machine->step->rows, count = call->products->count;
    Batch batch = new_batch(call->x->data, call->x->width, count, count * rows, machine->scratch);
    for (Int i = 0; i < count; i++) {
        const Product *product = call->products->items[i];
        add_job(&batch, (Job){product->matrix, product->bias, product->out->data, .count = rows});
    }
    run_batch(&batch, machine);
}

// For the pairs' places and sources, and each member's count.
static Int sorting_room(Int pairs, Int members) { return round_up((2 * pairs + members) * sizeof(Int), 64); }

static Int bank_room(const void *record, const Machine *machine) {
    const BankMatMul *call = record;
    Int pairs = machine->tokens * (call->out->width / call->bank->items[0]->rows), members = call->bank->count, row = 0;
    for (Int member = 0; member < members; member++) row = most(row, row_room(call->bank->items[member]));
    return sorting_room(pairs, members) + batch_room(members, pairs) + pairs * row;
}

// The member for a pair of a token and a pick, or -1 if the bank has no such member.
static Int member_of(const BankMatMul *call, Int pair, Int picks) {
    Int id = call->ids ? ids_of(call->ids, 0)[pair] : pair % picks;
    return id >= 0 && id < call->bank->count ? id : -1;
}

// The pairs are sorted by member, so that each member's weights are read once.
static void bank_matmul(const void *record, const Machine *machine) {
    const BankMatMul *call = record;
    Int rows = call->bank->items[0]->rows, columns = call->bank->items[0]->columns, members = call->bank->count;
    Int picks = call->out->width / rows, pairs = machine->step->rows * picks;
    Int *places = (Int *)machine->scratch, *sources = places + pairs;
    Int *next = memset(sources + pairs, 0, members * sizeof(Int));
    Batch batch = new_batch(call->x->data, columns, members, pairs, machine->scratch + sorting_room(pairs, members));
    batch.places = places, batch.sources = sources;

    for (Int pair = 0; pair < pairs; pair++) {
        Int member = member_of(call, pair, picks);
        if (member >= 0) next[member]++;
        else fill(call->out->data + pair * rows, rows, NAN);
    }
    for (Int member = 0; member < members; member++) {
        Int count = next[member];
        if (!count) continue;
        const float *bias = call->bias ? call->bias + member * rows : NULL;
        next[member] = batch.row_count;
        add_job(&batch, (Job){call->bank->items[member], bias, call->out->data, batch.row_count, count});
    }
    for (Int pair = 0; pair < pairs; pair++) {
        Int member = member_of(call, pair, picks);
        if (member < 0) continue;
        places[next[member]] = pair;
        sources[next[member]++] = call->x->width == columns ? pair / picks : pair;
    }
    run_batch(&batch, machine);
}
