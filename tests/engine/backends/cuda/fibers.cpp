// Runs a launch on the CPU, a block at a time. Each thread is a fiber, which runs until it meets a barrier. The order of
// threads and blocks is reversed from one launch to the next, so that a missing barrier shows.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "emulation.h"

constexpr int WARP = 32, MOST_THREADS = 1024, STACK = 64 << 10, SHARED = 48 << 10, GUARD = 256;

extern "C" {
Index threadIdx, blockIdx, blockDim, gridDim;
alignas(16) char shared[SHARED + GUARD];
}

enum State { READY, AT_WARP, AT_BLOCK, DONE };

static struct Fiber {
    jmp_buf place;
    bool made;
    State state;
    int shuffles;
    float offered[2];  // in turn, since a lane may reach the next shuffle before its partner has read this one
} fibers[MOST_THREADS];

static jmp_buf scheduler;
static void (*kernel)(void **);
static void **arguments;
static const char *problem;

static void stop(State state) {
    Fiber &self = fibers[threadIdx.x];
    self.state = state;
    if (!_setjmp(self.place)) _longjmp(scheduler, 1);
}

static void work() {
    for (;;) kernel(arguments), stop(DONE);
}

static void resume(int thread) {
    threadIdx.x = thread;
    if (_setjmp(scheduler)) return;
    if (fibers[threadIdx.x].made) _longjmp(fibers[threadIdx.x].place, 1);
    static ucontext_t context;
    fibers[threadIdx.x].made = true;
    getcontext(&context);
    context.uc_stack = {};
    context.uc_stack.ss_sp = malloc(STACK), context.uc_stack.ss_size = STACK;
    makecontext(&context, work, 0);
    setcontext(&context);
}

static int count(int first, int threads, State state) {
    int found = 0;
    for (int i = first; i < first + threads; i++) found += fibers[i].state == state;
    return found;
}

// Runs a warp up to a barrier of the block, or to its end.
static void run_warp(int first, bool reversed) {
    for (;;) {
        for (int i = 0; i < WARP; i++) {
            int thread = first + (reversed ? WARP - 1 - i : i);
            if (fibers[thread].state != DONE) resume(thread);
        }
        int waiting = count(first, WARP, AT_WARP);
        if (waiting && waiting < WARP) fault("only some lanes reached a shuffle or a barrier of the warp");
        if (waiting < WARP) return;
    }
}

static void run_block(int threads, bool reversed) {
    for (int i = 0; i < threads; i++) fibers[i].state = READY, fibers[i].shuffles = 0;
    for (int done = 0; !done && !problem;) {
        for (int i = 0; i < threads; i += WARP) run_warp(reversed ? threads - WARP - i : i, reversed);
        done = count(0, threads, DONE);
        if (done && done < threads) fault("only some threads reached a barrier of the block");
    }
    for (int i = 0; i < threads; i++) fibers[i].made &= fibers[i].state == DONE;  // one that is stuck starts afresh
}

extern "C" {
void fault(const char *message) { problem = problem ? problem : message; }
void __syncthreads() { stop(AT_BLOCK); }
void __syncwarp() { stop(AT_WARP); }

float __shfl_xor_sync(unsigned mask, float value, int lanes) {
    if (mask != ~0u || lanes >= WARP) fault("only whole warps are emulated");
    int turn = fibers[threadIdx.x].shuffles++ % 2;
    fibers[threadIdx.x].offered[turn] = value;
    stop(AT_WARP);
    return fibers[threadIdx.x ^ lanes].offered[turn];
}

float half_value(unsigned bits) {
    unsigned sign = (bits & 0x8000) << 16, rest = (bits & 0x7FFF) << 13;
    if ((bits & 0x7C00) == 0x7C00) return __uint_as_float(sign | rest | 0x7F800000);
    return __uint_as_float(sign | rest) * 0x1p112f;
}

// To the nearest, and ties to even.
unsigned short half_bits(float value) {
    unsigned sign = __float_as_uint(value) >> 16 & 0x8000, bits = __float_as_uint(value) & 0x7FFFFFFF;
    if (bits >= 0x47800000) return sign | (bits > 0x7F800000 ? 0x7FFF : 0x7C00);
    if (bits < 0x38800000) return sign | (unsigned)rintf(fabsf(value) * 0x1p24f);
    return sign | (bits - 0x38000000 + 0xFFF + (bits >> 13 & 1)) >> 13;
}

// Gives what went wrong, or null. Shared memory starts as NaN in each block.
const char *launch(void (*call)(void **), void **values, int x, int y, int z, int threads, int shared_bytes) {
    static bool reversed;
    reversed = !reversed, kernel = call, arguments = values, problem = nullptr;
    gridDim = {unsigned(x), unsigned(y), unsigned(z)}, blockDim = {unsigned(threads), 1, 1};
    for (long i = 0, blocks = (long)x * y * z; i < blocks && !problem; i++) {
        long block = reversed ? blocks - 1 - i : i;
        blockIdx = {unsigned(block % x), unsigned(block / x % y), unsigned(block / x / y)};
        memset(shared, 0xFF, shared_bytes + GUARD);
        run_block(threads, reversed);
        for (int j = 0; j < GUARD; j++)
            if (shared[shared_bytes + j] != char(0xFF)) fault("a write past the block's shared memory");
    }
    return problem;
}
}
