#include "state/stretches.h"

#include "base/alloc.h"
#include "base/checked.h"

/* Also what a thread may still read after another has failed. */
#define LONGEST_BYTES (128 * OST_MIB)

typedef struct stretches {
    ost_task_fn task;
    ost_batch_fn batch; /* if set, it takes each stretch whole */
    void *context;
    size_t *firsts; /* the first task of each, and then the number of tasks */
} stretches;

static optstate_status run_stretch(void *context, size_t index, int worker, optstate_error *error) {
    const stretches *work = context;
    if (work->batch) {
        return work->batch(work->context, work->firsts[index], work->firsts[index + 1], worker, error);
    }
    for (size_t i = work->firsts[index]; i < work->firsts[index + 1]; i++) {
        OST_TRY(work->task(work->context, i, worker, error));
    }
    return OPTSTATE_OK;
}

optstate_status ost_run_in_stretches(int threads, size_t count, ost_task_bytes_fn bytes, ost_task_fn task,
                                     void *context, optstate_error *error) {
    stretches work = {task, NULL, context, ost_calloc(count + 1, sizeof *work.firsts)};
    OST_NEED(work.firsts, error);
    uint64_t left = 0;
    for (size_t i = 0; i < count; i++) {
        left += bytes(context, i);
    }
    size_t cut = 0;
    for (size_t i = 0; i < count; work.firsts[++cut] = i) {
        /* They shrink towards the end, so that the threads finish together. */
        const uint64_t goal = left - OST_MIN(left / (2 * (uint64_t)ost_pool_threads(threads)), LONGEST_BYTES);
        do {
            left -= bytes(context, i++);
        } while (i < count && left > goal);
    }
    const optstate_status status = ost_pool_run(threads, cut, run_stretch, &work, error);
    ost_free(work.firsts);
    return status;
}

optstate_status ost_run_in_batches(int threads, size_t count, uint64_t batch_bytes, ost_task_bytes_fn bytes,
                                   ost_batch_fn batch, void *context, optstate_error *error) {
    stretches work = {NULL, batch, context, ost_calloc(count + 1, sizeof *work.firsts)};
    OST_NEED(work.firsts, error);
    size_t cut = 0;
    for (size_t i = 0; i < count; work.firsts[++cut] = i) {
        uint64_t taken = bytes(context, i++);
        while (i < count && (!bytes(context, i) || (taken += bytes(context, i)) <= batch_bytes)) {
            i++;
        }
    }
    const optstate_status status = ost_pool_run(threads, cut, run_stretch, &work, error);
    ost_free(work.firsts);
    return status;
}
