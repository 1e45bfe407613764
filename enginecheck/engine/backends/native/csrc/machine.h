// What kernels are given, and how an instruction set lists them.
#pragma once

#include <stdbool.h>

#include "library.h"
#include "pool.h"

// Whether the compiler is recent enough for its assembler to know the BF16 instructions.
#define HAS_BF16_ASSEMBLER (__GNUC__ >= 10 || __clang_major__ >= 11)

enum {
    CHUNK = 256,  // the matrix columns that are unpacked at once
    PAGE = 256,   // the positions in a page of the cache; examine/footprint.py agrees
};

// A kernel has `whole`, or else `row` if its rows are independent. Then the call's first field is its output.
typedef struct {
    const char *declaration;
    void (*row)(const void *call, Int row);
    void (*whole)(const void *call, const Machine *machine);
    Int (*room)(const void *call, const Machine *machine);  // the bytes of scratch that it needs, if any
} Kernel;

typedef struct {
    const char *name;
    const Kernel *kernels;
    const char *const *formats;
} InstructionSet;

struct Machine {
    const InstructionSet *set;
    Pool *pool;
    Int threads, tokens;
    char *scratch;
    Step *step;
};

extern const InstructionSet portable_set, avx2_set, avx512_set, neon_set, neon_dot_set;

// A panel may not fit in level 1 of the CPU's cache. Zen 5 is faster for fetching to it all the same, by a third in BF16.
extern __attribute__((visibility("hidden"))) bool fetches_to_level_1;

static inline Int least(Int a, Int b) { return a < b ? a : b; }
static inline Int most(Int a, Int b) { return a > b ? a : b; }
static inline Int pieces(Int count, Int size) { return (count + size - 1) / size; }
static inline Int round_up(Int count, Int size) { return pieces(count, size) * size; }

// Like pool_run, but on this thread alone if the job touches so few `values` that sharing it would cost more.
void share(const Machine *machine, Task *task, const void *context, Int count, Int values);
