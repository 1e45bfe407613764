// Every task of every job must run exactly once, with no data race, also when the threads have gone to sleep.
#include <stdio.h>
#include <unistd.h>

#include "pool.h"

enum { TASKS = 40, JOBS = 20000 };

static Int totals[TASKS];

static void add(const void *context, Int task, Int thread) { totals[task] += *(const Int *)context; }

int main(void) {
    Int expected[TASKS] = {0};
    for (Int threads = 2; threads <= 8; threads += 3) {
        Pool *pool = pool_open(threads);
        pool_start(pool);
        for (Int job = 0; job < JOBS; job++) {
            Int count = job * 7 % TASKS;
            if (job % 500 == 0) usleep(2000);
            pool_run(pool, add, &job, count);
            for (Int task = 0; task < TASKS; task++)
                if (totals[task] != (expected[task] += task < count ? job : 0)) return puts("a task ran wrongly"), 1;
        }
        pool_close(pool);
    }
    puts("the thread pool passed");
}
