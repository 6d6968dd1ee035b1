#include "state/progress.h"

#include "base/checked.h"
#include "base/pool.h"

#define DEFAULT_MEMORY_BYTES (64 * OST_MIB)
/* Each thread keeps a few files open, and 256 is a common limit. No disk is faster than this many threads. */
#define MOST_THREADS 32

ost_progress ost_progress_start(const optstate_work_options *options, uint64_t total_bytes) {
    return (ost_progress){options ? options->progress : NULL, options ? options->progress_context : NULL, 0,
                          total_bytes, PTHREAD_MUTEX_INITIALIZER};
}

optstate_status ost_progress_add(ost_progress *progress, uint64_t bytes, optstate_error *error) {
    if (!progress || (!progress->report && !progress->failure)) {
        return OPTSTATE_OK;
    }
    pthread_mutex_lock(&progress->lock);
    progress->done_bytes += bytes;
    const bool has_failed = progress->failure && progress->failure->status != OPTSTATE_OK;
    progress->cancelled =
        progress->cancelled ||
        (progress->report && !progress->report(progress->context, progress->done_bytes, progress->total_bytes));
    const bool go_on = !progress->cancelled;
    pthread_mutex_unlock(&progress->lock);
    if (has_failed) {
        return OST_FAIL(error, progress->failure->status, "%s", progress->failure->message);
    }
    return go_on ? OPTSTATE_OK : OST_FAIL(error, OPTSTATE_CANCELLED, "cancelled");
}

void ost_progress_stop(ost_progress *progress, const optstate_error *cause) {
    pthread_mutex_lock(&progress->lock);
    if (progress->failure->status == OPTSTATE_OK) {
        *progress->failure = *cause;
    }
    pthread_mutex_unlock(&progress->lock);
}

uint64_t ost_work_memory(const optstate_work_options *options) {
    return options && options->memory_bytes ? options->memory_bytes : DEFAULT_MEMORY_BYTES;
}

int ost_work_threads(const optstate_work_options *options, uint64_t bytes_per_thread) {
    const int wanted = OST_MIN(ost_pool_threads(options ? options->threads : 0), MOST_THREADS);
    const uint64_t affordable = ost_work_memory(options) / OST_MAX(bytes_per_thread, 1);
    return (int)OST_MAX(OST_MIN((uint64_t)wanted, affordable), 1);
}
