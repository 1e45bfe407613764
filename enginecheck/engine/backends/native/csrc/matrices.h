// The kernels that read stored weights: Lookup, MatMul and BankMatMul.
#pragma once

#include "panels.h"

static void fill(float *out, Int count, float value) {
    for (Int i = 0; i < count; i++) out[i] = value;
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
    for (Int first = 0; first < call->table->columns; first += CHUNK, out += CHUNK) {
        Panel panel;
        Int columns = least(call->table->columns - first, CHUNK);
        unpack_chunk(call->table, id, 1, first / CHUNK * chunk_bytes(format), columns, (uint8_t *)&panel, &panel);
        for (Int c = 0; c < columns; c++) {
            if (!format->bits) {
                out[c] = panel.floats[c][0];
                continue;
            }
            const Group *group = &panel.groups[c / 32];
            int part = c % 32 * format->parts / 32;
            uint8_t q = group->q[c % 32 / 4][0] >> c % 4 * 8;
            out[c] = group->scale[part][0] * (UNSIGNED_WEIGHTS && format->bits == 8 ? q - 128 : (int8_t)q);
            if (format->bits < 8) out[c] += group->offset[part][0];
        }
    }
}

enum { TOKENS = 256 };  // the most that share one unpacking of a panel

// One matrix times `count` rows of the input from `first`. Each of its panels is a task.
typedef struct {
    const Matrix *matrix;
    const float *bias;
    float *out;
    Int first, count, first_task;
} Job;

// Jobs over one input. The rows of a job are prepared as [chunk][row][the chunk's values], in either or both of two
// forms: float32, and rounded to bytes.
typedef struct {
    const float *x;
    Int rows, columns;
    const Int *sources, *places;  // for each row, the row of `x` and of a job's `out`; NULL for its own number
    const Job **owners;           // for each row, its job; NULL if every job has every row
    char *forms[2];
    bool wanted[2];
    Job *jobs;
    Int count, tasks, work;
} Batch;

static const Int CHUNK_BYTES[2] = {CHUNK * sizeof(float), GROUPS * sizeof(Rounded)};

static int form_of(const Matrix *matrix) { return FORMATS[matrix->format].bits != 0; }

static Int batch_room(Int rows, Int columns, Int jobs) {
    return rows * pieces(columns, CHUNK) * (CHUNK_BYTES[0] + CHUNK_BYTES[1]) + jobs * sizeof(Job);
}

static Batch new_batch(const float *x, Int rows, Int columns, char *room) {
    char *rounded = room + rows * pieces(columns, CHUNK) * CHUNK_BYTES[0];
    return (Batch){x, rows, columns, .forms = {room, rounded}, .jobs = (Job *)(room + batch_room(rows, columns, 0))};
}

static const Job *add_job(Batch *batch, Job job) {
    job.first_task = batch->tasks;
    batch->wanted[form_of(job.matrix)] = true;
    batch->tasks += pieces(job.matrix->rows, PANEL);
    batch->work += job.matrix->rows * job.matrix->columns * job.count;
    batch->jobs[batch->count] = job;
    return &batch->jobs[batch->count++];
}

static void prepare_row(const void *context, Int row, Int thread) {
    const Batch *batch = context;
    const Job *job = batch->owners ? batch->owners[row] : batch->jobs;
    const float *x = batch->x + (batch->sources ? batch->sources[row] : row) * batch->columns;
    Int at = job->first * pieces(batch->columns, CHUNK) + row - job->first;
    for (Int left = batch->columns; left > 0; left -= CHUNK, x += CHUNK, at += job->count) {
        Int columns = least(left, CHUNK);
        if (batch->wanted[0]) memcpy(batch->forms[0] + at * CHUNK_BYTES[0], x, columns * sizeof(float));
        for (Int g = 0; batch->wanted[1] && g < columns / 32; g++)
            round_to_bytes(x + 32 * g, (Rounded *)batch->forms[1] + at * GROUPS + g);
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
    Int bytes = CHUNK_BYTES[form_of(matrix)];
    const char *x = batch->forms[form_of(matrix)] + job->first * pieces(batch->columns, CHUNK) * bytes;

    // Equal passes, so that a pass has one token only if the job has.
    for (Int passes = pieces(job->count, TOKENS), first = 0, tokens; passes; passes--, first += tokens) {
        _Alignas(64) float sums[TOKENS * PANEL];
        tokens = (job->count - first) / passes;
        multiply_rows(matrix, row, rows, x + first * bytes, job->count * bytes, tokens, sums);
        for (Int t = 0; t < tokens; t++) {
            Int place = batch->places ? batch->places[job->first + first + t] : first + t;
            for (Int i = 0; i < rows; i += LANES) {
                vf sum = load(sums + t * PANEL + i);
                if (job->bias) sum += load_some(job->bias + row + i, rows - i);
                store_some(job->out + place * matrix->rows + row + i, sum, rows - i);
            }
        }
    }
}

static void run_batch(const Batch *batch, const Machine *machine) {
    share(machine, prepare_row, batch, batch->rows, batch->rows * batch->columns);
    share(machine, multiply_panel, batch, batch->tasks, batch->work / 4);
}

static Int matmul_room(const void *record, const Machine *machine) {
    const MatMul *call = record;
    return batch_room(machine->tokens, call->x->width, call->products->count);
}

static void matmul(const void *record, const Machine *machine) {
    const MatMul *call = record;
    Batch batch = new_batch(call->x->data, machine->step->rows, call->x->width, machine->scratch);
    for (Int i = 0; i < call->products->count; i++) {
        const Product *product = call->products->items[i];
        add_job(&batch, (Job){product->matrix, product->bias, product->out->data, .count = batch.rows});
    }
    run_batch(&batch, machine);
}

static Int bank_room(const void *record, const Machine *machine) {
    const BankMatMul *call = record;
    const Matrix *any = call->bank->items[0];
    Int pairs = machine->tokens * (call->out->width / any->rows), members = call->bank->count;
    return batch_room(pairs, any->columns, members) + (3 * pairs + members) * sizeof(Int);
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
    Int *places = (Int *)(machine->scratch + batch_room(pairs, columns, members)), *sources = places + pairs;
    Int *next = memset(sources + pairs, 0, members * sizeof(Int));
    Batch batch = new_batch(call->x->data, pairs, columns, machine->scratch);
    batch.places = places, batch.sources = sources, batch.owners = (const Job **)(next + members), batch.rows = 0;

    for (Int pair = 0; pair < pairs; pair++) {
        Int member = member_of(call, pair, picks);
        if (member >= 0) next[member]++;
        else fill(call->out->data + pair * rows, rows, NAN);
    }
    for (Int member = 0; member < members; member++) {
        Int count = next[member];
        if (!count) continue;
        const float *bias = call->bias ? call->bias + member * rows : NULL;
        const Job *job = add_job(&batch, (Job){call->bank->items[member], bias, call->out->data, batch.rows, count});
        next[member] = batch.rows;
        while (count--) batch.owners[batch.rows++] = job;
    }
    for (Int pair = 0; pair < pairs; pair++) {
        Int member = member_of(call, pair, picks);
        if (member < 0) continue;
        places[next[member]] = pair;
        sources[next[member]++] = call->x->width == columns ? pair / picks : pair;
    }
    run_batch(&batch, machine);
}
