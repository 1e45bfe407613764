// Threads that share numbered tasks.
#pragma once

#include "calls.h"

typedef struct Pool Pool;
typedef void Task(const void *context, Int task, Int thread);

Pool *pool_open(Int threads);  // NULL if there is no memory
void pool_close(Pool *pool);

// Call before a series of jobs. It starts the threads, at first and again in a forked child.
void pool_start(Pool *pool);

// Run tasks 0 to count - 1, and wait for them. The caller is thread 0. A thread mostly gets consecutive tasks.
void pool_run(Pool *pool, Task *task, const void *context, Int count);
