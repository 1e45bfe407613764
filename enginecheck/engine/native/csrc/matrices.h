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
        Int columns = unpack_chunk(call->table, id, 1, first, &panel);
        for (Int c = 0; c < columns; c++) {
            if (!format->bits) {
                out[c] = panel.floats[c][0];
                continue;
            }
            const Group *group = &panel.groups[c / 32];
            int part = c % 32 * format->parts / 32;
            out[c] = group->scale[part][0] * (int8_t)(group->q[c % 32 / 4][0] >> c % 4 * 8);
            if (format->bits < 8) out[c] += group->offset[part][0];
        }
    }
}

// Input rows as the tiles read them: [chunk][row][the chunk's values], in float32 or rounded to bytes, or both.
typedef struct {
    const float *x;
    const Int *sources;  // the row of `x` for each row, or NULL for the same
    Int count, columns;
    char *forms[2];
    bool wanted[2];
} Input;

static const Int CHUNK_BYTES[2] = {CHUNK * sizeof(float), GROUPS * sizeof(Rounded)};

static int form_of(const Matrix *matrix) { return FORMATS[matrix->format].bits != 0; }

static Int input_room(Int count, Int columns) {
    return count * pieces(columns, CHUNK) * (CHUNK_BYTES[0] + CHUNK_BYTES[1]);
}

static Input new_input(const float *x, const Int *sources, Int count, Int columns, char *room) {
    return (Input){x, sources, count, columns, {room, room + count * pieces(columns, CHUNK) * CHUNK_BYTES[0]}, {0}};
}

static void prepare_row(const void *context, Int row, Int thread) {
    const Input *input = context;
    const float *x = input->x + (input->sources ? input->sources[row] : row) * input->columns;
    for (Int left = input->columns, at = row; left > 0; left -= CHUNK, x += CHUNK, at += input->count) {
        Int columns = least(left, CHUNK);
        if (input->wanted[0]) memcpy(input->forms[0] + at * CHUNK_BYTES[0], x, columns * sizeof(float));
        for (Int g = 0; input->wanted[1] && g < columns / 32; g++)
            round_to_bytes(x + 32 * g, (Rounded *)input->forms[1] + at * GROUPS + g);
    }
}

// One matrix times `count` rows of the input from `first`. Each of its panels is a task.
typedef struct {
    const Matrix *matrix;
    const float *bias;
    float *out;
    const Int *places;  // the row of `out` for each row of the input, or NULL for the same
    Int first, count, first_task;
} Job;

typedef struct {
    Input input;
    Job *jobs;
    Int count, tasks, work;
} Batch;

static void add_job(Batch *batch, Job job) {
    job.first_task = batch->tasks;
    batch->jobs[batch->count++] = job;
    batch->input.wanted[form_of(job.matrix)] = true;
    batch->tasks += pieces(job.matrix->rows, PANEL);
    batch->work += job.matrix->rows * job.matrix->columns * job.count;
}

static const Job *job_of(const Batch *batch, Int task) {
    const Job *job = batch->jobs;
    for (Int count = batch->count; count > 1; count -= count / 2)
        if (job[count / 2].first_task <= task) job += count / 2;
    return job;
}

static void multiply_panel(const void *context, Int task, Int thread) {
    enum { TOKENS = 256 };  // the most that share one unpacking
    const Batch *batch = context;
    const Job *job = job_of(batch, task);
    const Matrix *matrix = job->matrix;
    const Format *format = &FORMATS[matrix->format];
    Int row = (task - job->first_task) * PANEL, rows = least(matrix->rows - row, PANEL);
    Int bytes = CHUNK_BYTES[form_of(matrix)], x_stride = batch->input.count * bytes;

    for (Int first = job->first, end = first + job->count; first < end; first += TOKENS) {
        Int tokens = least(end - first, TOKENS);
        const char *x = batch->input.forms[form_of(matrix)] + first * bytes;
        _Alignas(64) float sums[TOKENS * PANEL];
        if (tokens == 1 && rows == PANEL && matrix->columns % format->block == 0) {
            format->single(matrix->data + row * matrix->stride, matrix->stride, matrix->columns, x, x_stride, sums);
        } else {
            memset(sums, 0, tokens * PANEL * sizeof(float));
            for (Int column = 0; column < matrix->columns; column += CHUNK, x += x_stride) {
                Panel panel;
                format->tiles(&panel, unpack_chunk(matrix, row, rows, column, &panel), x, tokens, sums);
            }
        }
        for (Int t = 0; t < tokens; t++) {
            float *out = job->out + (job->places ? job->places[first + t] : first + t) * matrix->rows + row;
            for (Int i = 0; i < rows; i += LANES) {
                vf sum = load(sums + t * PANEL + i);
                store_some(out + i, job->bias ? sum + load_some(job->bias + row + i, rows - i) : sum, rows - i);
            }
        }
    }
}

static void run_batch(const Batch *batch, const Machine *machine) {
    share(machine, prepare_row, &batch->input, batch->input.count, batch->input.count * batch->input.columns);
    share(machine, multiply_panel, batch, batch->tasks, batch->work / 4);
}

static Int matmul_room(const void *record, const Machine *machine) {
    const MatMul *call = record;
    return input_room(machine->tokens, call->x->width) + call->products->count * sizeof(Job);
}

static void matmul(const void *record, const Machine *machine) {
    const MatMul *call = record;
    Int rows = machine->step->rows, columns = call->x->width;
    Batch batch = {.input = new_input(call->x->data, NULL, rows, columns, machine->scratch),
                   .jobs = (Job *)(machine->scratch + input_room(rows, columns))};
    for (Int i = 0; i < call->products->count; i++) {
        const Product *product = call->products->items[i];
        add_job(&batch, (Job){product->matrix, product->bias, product->out->data, .count = rows});
    }
    run_batch(&batch, machine);
}

static Int bank_room(const void *record, const Machine *machine) {
    const BankMatMul *call = record;
    const Matrix *any = call->bank->items[0];
    Int pairs = machine->tokens * (call->out->width / any->rows);
    return input_room(pairs, any->columns) + 2 * pairs * sizeof(Int) + call->bank->count * (sizeof(Job) + sizeof(Int));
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
    Int picks = call->out->width / rows, pairs = machine->step->rows * picks, sorted = 0;
    Int *places = (Int *)(machine->scratch + input_room(pairs, columns)), *sources = places + pairs;
    Int *next = memset(sources + pairs, 0, members * sizeof(Int));

    for (Int pair = 0; pair < pairs; pair++) {
        Int member = member_of(call, pair, picks);
        if (member >= 0) next[member]++, sorted++;
        else fill(call->out->data + pair * rows, rows, NAN);
    }
    Batch batch = {.input = new_input(call->x->data, sources, sorted, columns, machine->scratch),
                   .jobs = (Job *)(next + members)};
    for (Int member = 0, first = 0; member < members; member++) {
        const float *bias = call->bias ? call->bias + member * rows : NULL;
        Job job = {call->bank->items[member], bias, call->out->data, places, first, .count = next[member]};
        if (job.count) add_job(&batch, job);
        next[member] = first;
        first += job.count;
    }
    for (Int pair = 0; pair < pairs; pair++) {
        Int member = member_of(call, pair, picks);
        if (member < 0) continue;
        places[next[member]] = pair;
        sources[next[member]++] = call->x->width == columns ? pair / picks : pair;
    }
    run_batch(&batch, machine);
}
