/* Hands tasks that read files to threads in stretches: threads that take turns in a file defeat its read-ahead. */
#ifndef OST_STATE_STRETCHES_H
#define OST_STATE_STRETCHES_H

#include "base/pool.h"

typedef uint64_t (*ost_task_bytes_fn)(const void *context, size_t task);

/* As ost_pool_run. */
OST_FALLIBLE ost_run_in_stretches(int threads, size_t count, ost_task_bytes_fn bytes, ost_task_fn task, void *context,
                                  optstate_error *error);

typedef optstate_status (*ost_batch_fn)(void *context, size_t first, size_t end, int worker, optstate_error *error);
/* As ost_pool_run, but gives a thread as many tasks as make `batch_bytes`. */
OST_FALLIBLE ost_run_in_batches(int threads, size_t count, uint64_t batch_bytes, ost_task_bytes_fn bytes,
                                ost_batch_fn batch, void *context, optstate_error *error);

#endif
