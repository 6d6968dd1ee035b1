/* The thread pool. Workers start on demand, sleep when idle and are rebuilt after a fork. Calls from several threads
 * run side by side, and may nest. */
#ifndef OST_BASE_POOL_H
#define OST_BASE_POOL_H

#include <pthread.h>

#include "base/error.h"

/* `worker` is below the thread count, and no two tasks run with the same one at once. */
typedef optstate_status (*ost_task_fn)(void *context, size_t task, int worker, optstate_error *error);

/* The number of threads that `threads` stands for: 0 is optstate_default_threads(). */
int ost_pool_threads(int threads);

/* Starts a thread that leaves signals to the program's own threads. Returns pthread_create's code. */
int ost_thread_start(pthread_t *thread, void *(*run)(void *), void *argument);

/* Runs tasks 0 to count - 1, handed out in order, on the caller and up to `threads` - 1 workers. After a failure no
 * further task starts, and the error of the lowest failed task is returned. A worker that cannot be started is no
 * failure. */
OST_FALLIBLE ost_pool_run(int threads, size_t count, ost_task_fn task, void *context, optstate_error *error);

#endif
