// What the library offers to Python.
#pragma once

#include "calls.h"

enum { KEEP_ALL, KEEP_LAST, KEEP_NONE };

typedef struct {
    char *const (*pages)[2];  // for each PAGE positions, the full caches' page and the sliding ones', unless dropped
    float *states;
    Int start, count, row;
} Segment;

typedef struct {
    Int rows;  // KeepRows changes it
    Int keep, half_cache, segment_count;
    const Segment *segments;
} Step;

typedef struct { Int kernel; const void *call; } Instruction;

typedef struct Machine Machine;

#pragma GCC visibility push(default)

// Three lists, each of which ends with NULL.
const char *ec_instruction_set(Int index);  // those that this CPU runs, best first
const char *ec_kernel(Int index);           // the declarations in calls.h
const char *ec_format(Int index);

// The instruction set that multiplies BF16 on this CPU with an instruction of its own, or NULL.
const char *ec_bf16_set(void);

// Threads and scratch memory for steps of up to `tokens` rows. NULL if there is no memory or no such instruction set.
Machine *ec_open(const char *instruction_set, Int threads, Int tokens, const Instruction *instructions, Int count);
void ec_run(Machine *machine, Step *step, const Instruction *instructions, Int count);
void ec_close(Machine *machine);

#pragma GCC visibility pop
