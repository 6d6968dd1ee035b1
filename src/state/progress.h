/* Counts the bytes that several threads have moved, and tells the caller's progress function. */
#ifndef OST_STATE_PROGRESS_H
#define OST_STATE_PROGRESS_H

#include <pthread.h>

#include "base/error.h"

typedef struct ost_progress {
    optstate_progress_fn report;
    void *context;
    uint64_t done_bytes;
    uint64_t total_bytes;
    pthread_mutex_t lock;
    bool cancelled;
    optstate_error *failure; /* if set, has room for the reason that ost_progress_stop is given */
} ost_progress;

/* `options` may be NULL. */
ost_progress ost_progress_start(const optstate_work_options *options, uint64_t total_bytes);
/* OPTSTATE_CANCELLED if the caller wants to stop, and from then on for every thread. */
OST_FALLIBLE ost_progress_add(ost_progress *progress, uint64_t bytes, optstate_error *error);
/* Makes the other threads' next ost_progress_add fail as this one did. `failure` is set. */
void ost_progress_stop(ost_progress *progress, const optstate_error *cause);
uint64_t ost_work_memory(const optstate_work_options *options);
/* The threads that fit the options' memory budget when each needs `bytes_per_thread`; at least one. */
int ost_work_threads(const optstate_work_options *options, uint64_t bytes_per_thread);

#endif
