// Each thread owns a range of a job's tasks, and steals from the others' when its own is empty. A job ends when its
// tasks are done, not when every thread has seen it, so a thread that has no core holds nobody up.
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { LINE = 128, SPIN_NANOSECONDS = 300000, STACK_BYTES = 1 << 20 };

// A number that threads wait on.
typedef struct {
    _Alignas(LINE) _Atomic Int value;
    _Atomic Int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t changed;
} Signal;

typedef struct {
    _Alignas(LINE) _Atomic uint64_t range;  // the next task in the low half, the end in the high half
    Pool *pool;
    pthread_t id;
} Worker;

struct Pool {
    Signal jobs, unfinished;
    Task *task;
    const void *context;
    Int threads, running;
    pid_t process;
    _Atomic bool closing;
    Worker workers[];
};

static Int nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (Int)1000000000 + now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

// Spin for a moment, since the next job is mostly microseconds away, and then sleep.
static void await_change(Signal *signal, Int from) {
    for (Int deadline = 0;;) {
        for (int i = 0; i < 64; i++) {
            if (signal->value != from) return;
            relax();
        }
        if (!deadline) deadline = nanoseconds() + SPIN_NANOSECONDS;
        else if (nanoseconds() > deadline) break;
        sched_yield();  // with more threads than cores, the one with work may be waiting for this core
    }
    pthread_mutex_lock(&signal->lock);
    signal->sleepers++;
    while (signal->value == from) pthread_cond_wait(&signal->changed, &signal->lock);
    signal->sleepers--;
    pthread_mutex_unlock(&signal->lock);
}

static void change(Signal *signal, Int by) {
    signal->value += by;
    if (!signal->sleepers) return;
    pthread_mutex_lock(&signal->lock);
    pthread_cond_broadcast(&signal->changed);
    pthread_mutex_unlock(&signal->lock);
}

// The owner takes from the front and thieves from the back, so that the owner's reads stay sequential.
static Int claim(Worker *worker, bool own) {
    uint64_t range = worker->range;
    for (;;) {
        uint32_t next = (uint32_t)range, end = range >> 32;
        if (next == end) return -1;
        if (atomic_compare_exchange_weak(&worker->range, &range, own ? range + 1 : range - (1ull << 32)))
            return own ? next : end - 1;
    }
}

// A job cannot end while this thread holds one of its tasks, so `task` and `context` are read only after a claim.
static void work(Pool *pool, Int thread) {
    Int done = 0;
    for (Int i = 0; i < pool->threads; i++)
        for (Int task; (task = claim(&pool->workers[(thread + i) % pool->threads], i == 0)) >= 0; done++)
            pool->task(pool->context, task, thread);
    if (done) change(&pool->unfinished, -done);
}

static void *serve(void *argument) {
    Worker *worker = argument;
    Pool *pool = worker->pool;
    for (;;) {
        Int seen = pool->jobs.value;
        if (pool->closing) return NULL;
        work(pool, worker - pool->workers);
        await_change(&pool->jobs, seen);
    }
}

Pool *pool_open(Int threads) {
    size_t size = sizeof(Pool) + threads * sizeof(Worker);
    Pool *pool = aligned_alloc(LINE, size);
    if (!pool) return NULL;
    memset(pool, 0, size);
    pool->threads = threads;
    return pool;
}

void pool_start(Pool *pool) {
    if (pool->process == getpid()) return;
    pool->process = getpid();
    // A child inherits none of the threads, and the locks in whatever state they were.
    pool->jobs = pool->unfinished = (Signal){.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    for (Int i = 0; i < pool->threads; i++) pool->workers[i] = (Worker){.pool = pool};

    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);  // signals are for the program's own threads
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    // If the system refuses a thread, the others steal its share.
    for (pool->running = 1; pool->running < pool->threads; pool->running++) {
        Worker *worker = &pool->workers[pool->running];
        if (pthread_create(&worker->id, &attributes, serve, worker)) break;
    }
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void pool_run(Pool *pool, Task *task, const void *context, Int count) {
    if (count < 2 || pool->running < 2) {
        for (Int i = 0; i < count; i++) task(context, i, 0);
        return;
    }
    pool->task = task;
    pool->context = context;
    pool->unfinished.value = count;
    for (Int i = 0, n = pool->threads; i < n; i++) {
        uint64_t first = (count * i + n - 1) / n, end = (count * (i + 1) + n - 1) / n;
        atomic_store_explicit(&pool->workers[i].range, first | end << 32, memory_order_release);
    }
    change(&pool->jobs, 1);
    work(pool, 0);
    for (Int left; (left = pool->unfinished.value);) await_change(&pool->unfinished, left);
}

void pool_close(Pool *pool) {
    if (pool && pool->process == getpid()) {
        pool->closing = true;
        change(&pool->jobs, 1);
        for (Int i = 1; i < pool->running; i++) pthread_join(pool->workers[i].id, NULL);
    }
    free(pool);
}
