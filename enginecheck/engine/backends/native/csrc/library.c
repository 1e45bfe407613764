// Chooses an instruction set and replays recorded calls.
#include <stdlib.h>
#include <string.h>

#include "machine.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#if defined(EMULATE_AVX512)
#define HAS_AVX512 true
#else
#define HAS_AVX512 \
    (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") && \
     __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
#endif

enum { WORTH_SHARING = 16384, ROWS_A_TASK = 4, BF16_IN_CPUID = 1 << 5, BF16_IN_HWCAP2 = 1 << 14 };

bool fetches_to_level_1;

#if defined(__x86_64__)
__attribute__((constructor)) static void choose_fetching(void) {
    __builtin_cpu_init();
    fetches_to_level_1 = __builtin_cpu_is("amd");
}
#endif

static const InstructionSet *usable(Int index) {
    const InstructionSet *sets[3];
    Int count = 0;
#if defined(__x86_64__)
    unsigned a, b, c, d;
    if (__builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_FMA) && (c & bit_F16C)) {
        if (HAS_AVX512) sets[count++] = &avx512_set;
        sets[count++] = &avx2_set;
    }
#elif defined(__aarch64__)
#if defined(__ARM_FEATURE_DOTPROD)
    sets[count++] = &neon_dot_set;
#elif defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets[count++] = &neon_dot_set;
#endif
    sets[count++] = &neon_set;
#endif
    sets[count++] = &portable_set;
    return index < count ? sets[index] : NULL;
}

const char *ec_instruction_set(Int index) { return usable(index) ? usable(index)->name : NULL; }
const char *ec_kernel(Int index) { return portable_set.kernels[index].declaration; }
const char *ec_format(Int index) { return portable_set.formats[index]; }

// On Arm, only Linux is asked.
const char *ec_bf16_set(void) {
#if defined(__x86_64__) && HAS_BF16_ASSEMBLER
    unsigned a, b, c, d;
    if (usable(0) == &avx512_set && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & BF16_IN_CPUID)) return avx512_set.name;
#elif defined(__aarch64__) && defined(__linux__) && HAS_BF16_ASSEMBLER
    if (usable(0) == &neon_dot_set && (getauxval(AT_HWCAP2) & BF16_IN_HWCAP2)) return neon_dot_set.name;
#endif
    return NULL;
}

Machine *ec_open(const char *instruction_set, Int threads, Int tokens, const Instruction *instructions, Int count) {
    const InstructionSet *set;
    for (Int i = 0; (set = usable(i)) && strcmp(set->name, instruction_set);) i++;
    Machine *machine = set ? malloc(sizeof *machine) : NULL;
    if (!machine) return NULL;
    *machine = (Machine){.set = set, .pool = pool_open(threads), .threads = threads, .tokens = tokens};

    // All scratch is reserved here, so that a step cannot fail halfway.
    Int room = 1;
    for (Int i = 0; i < count; i++) {
        const Kernel *kernel = &set->kernels[instructions[i].kernel];
        if (kernel->room) room = most(room, kernel->room(instructions[i].call, machine));
    }
    machine->scratch = aligned_alloc(64, round_up(room, 64));
    if (machine->pool && machine->scratch) return machine;
    ec_close(machine);
    return NULL;
}

void ec_close(Machine *machine) {
    pool_close(machine->pool);
    free(machine->scratch);
    free(machine);
}

void share(const Machine *machine, Task *task, const void *context, Int count, Int values) {
    if (values >= WORTH_SHARING) pool_run(machine->pool, task, context, count);
    else for (Int i = 0; i < count; i++) task(context, i, 0);
}

typedef struct { const Kernel *kernel; const void *call; Int rows; } RowJob;

static void some_rows(const void *context, Int task, Int thread) {
    const RowJob *job = context;
    for (Int row = task * ROWS_A_TASK; row < least((task + 1) * ROWS_A_TASK, job->rows); row++)
        job->kernel->row(job->call, row);
}

void ec_run(Machine *machine, Step *step, const Instruction *instructions, Int count) {
    pool_start(machine->pool);
    machine->step = step;
    for (Int i = 0; i < count && step->rows; i++) {
        RowJob job = {&machine->set->kernels[instructions[i].kernel], instructions[i].call, step->rows};
        if (job.kernel->whole) {
            job.kernel->whole(job.call, machine);
        } else {
            const Buffer *out = *(const Buffer *const *)job.call;
            share(machine, some_rows, &job, pieces(job.rows, ROWS_A_TASK), job.rows * out->width);
        }
    }
}
