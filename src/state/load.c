/* optstate_tensors_read: the transfer engine from any source into the caller's memory and streams. */
#include <stdlib.h>

#include "base/alloc.h"
#include "state/held.h"
#include "state/look_ahead.h"
#include "state/progress.h"

#define LONGEST_TASK_BYTES (8 * OST_MIB)
#define SHORTEST_TASK_BYTES OST_MIB
#define STREAM_BUFFER_BYTES OST_MIB
/* Less than this is not worth waking a thread for. */
#define BYTES_PER_THREAD (512 * OST_KIB)
#define CACHE_BYTES (32 * OST_MIB)

typedef struct load_task {
    const optstate_read *read;
    int64_t begin;
    int64_t end;
    uint64_t bytes;
    uint64_t weight; /* in a batch of tasks that are fetched together */
} load_task;

typedef struct load_worker {
    ost_gatherer gatherer;
    void *buffer;
} load_worker;

typedef struct load {
    load_task *tasks;
    size_t count;
    size_t capacity;
    uint64_t total_bytes;
    uint64_t window_bytes; /* 0 unless something is read from a URL */
    load_worker *workers;
    ost_progress progress;
} load;

static optstate_status count_bytes(load *work, const optstate_read *read, optstate_error *error) {
    ost_region region;
    OST_TRY(ost_region_of(read->tensor, &read->into, true, &region, error));
    work->total_bytes += (uint64_t)(region.end - region.begin) * optstate_dtype_bytes(region.dtype);
    work->window_bytes = work->window_bytes ? work->window_bytes : ost_tensor_request_bytes(read->tensor);
    return OPTSTATE_OK;
}

/* A read that fills one slot of pinned memory is short, and must still give every thread work. */
static uint64_t longest_task(uint64_t total_bytes, int threads) {
    uint64_t bytes = LONGEST_TASK_BYTES;
    while (bytes > SHORTEST_TASK_BYTES && threads > 1 && total_bytes / bytes < 4 * (uint64_t)threads) {
        bytes /= 2;
    }
    return bytes;
}

static optstate_status add_tasks(load *work, const optstate_read *read, uint64_t longest, optstate_error *error) {
    ost_region region;
    OST_TRY(ost_region_of(read->tensor, &read->into, true, &region, error));
    const uint64_t elem_bytes = optstate_dtype_bytes(region.dtype);
    /* Each part of a transposed tensor lies all over it, so in one task it is fetched once. */
    const bool in_order = (!read->into.data && read->into.stream.forward_only) ||
                          ost_tensor_is_forward_only(read->tensor) ||
                          (work->window_bytes && ost_tensor_is_turned(read->tensor));
    const int64_t step = in_order ? region.end - region.begin : (int64_t)(longest / elem_bytes);
    for (int64_t begin = region.begin, end; begin < region.end; begin = end) {
        OST_NEED(OST_RESERVE(work->tasks, work->capacity, work->count + 1), error);
        end = OST_MIN(begin + step, region.end);
        /* A task that lies in one file can be sorted among its neighbours there. */
        end = work->window_bytes && !in_order ? ost_next_seam(read->tensor, &region.box, begin, end) : end;
        work->tasks[work->count++] = (load_task){read, begin, end, (uint64_t)(end - begin) * elem_bytes};
    }
    return OPTSTATE_OK;
}

static optstate_status fill_stream(load_worker *worker, const load_task *task, const ost_region *region,
                                   optstate_error *error) {
    const optstate_stream *stream = &task->read->into.stream;
    const uint64_t elem_bytes = optstate_dtype_bytes(region->dtype);
    worker->buffer = worker->buffer ? worker->buffer : ost_malloc_pages(STREAM_BUFFER_BYTES);
    OST_NEED(worker->buffer, error);
    for (int64_t begin = task->begin, end; begin < task->end; begin = end) {
        end = OST_MIN(begin + (int64_t)(STREAM_BUFFER_BYTES / elem_bytes), task->end);
        OST_TRY(ost_gather_range(&worker->gatherer, task->read->tensor, &region->box, begin, end, region->dtype,
                                 worker->buffer, error));
        OST_TRY(stream->write(stream->context, (uint64_t)(begin - region->begin) * elem_bytes, worker->buffer,
                              (uint64_t)(end - begin) * elem_bytes, error));
    }
    return OPTSTATE_OK;
}

static optstate_status fill_memory(load_worker *worker, const load_task *task, const ost_region *region,
                                   optstate_error *error) {
    const optstate_piece *into = &task->read->into;
    int64_t row_major[OPTSTATE_MAX_DIMS];
    ost_row_major_strides(region->box.ndim, region->box.extent, row_major);
    const int64_t *strides = into->strides ? into->strides : row_major;
    int64_t begin = task->begin;
    for (ost_box part; ost_box_next_part(&region->box, &begin, task->end, &part);) {
        const int64_t skipped = ost_box_distance(&region->box, &part, strides) - region->begin;
        char *out = (char *)into->data + (size_t)skipped * optstate_dtype_bytes(region->dtype);
        OST_TRY(ost_gather_box(&worker->gatherer, task->read->tensor, &part, region->dtype, out, strides, error));
    }
    return OPTSTATE_OK;
}

static optstate_status run_task(void *context, size_t index, int worker, optstate_error *error) {
    load *work = context;
    const load_task *task = &work->tasks[index];
    ost_region region;
    OST_TRY(ost_region_of(task->read->tensor, &task->read->into, true, &region, error));
    work->workers[worker].gatherer.refuses_overflow = true;
    work->workers[worker].gatherer.past_cache = task->read->into.data && work->total_bytes > CACHE_BYTES;
    OST_TRY((task->read->into.data ? fill_memory : fill_stream)(&work->workers[worker], task, &region, error));
    return ost_progress_add(&work->progress, task->bytes, error);
}

static uint64_t task_bytes(const void *context, size_t index) {
    return ((const load *)context)->tasks[index].bytes;
}

static void describe_task(const void *context, size_t index, ost_wanted *wanted) {
    const load_task *task = &((const load *)context)->tasks[index];
    ost_region region;
    if (ost_region_of(task->read->tensor, &task->read->into, true, &region, NULL) == OPTSTATE_OK) {
        *wanted = (ost_wanted){{task->read->tensor}, region.box, task->begin, task->end, task->end - task->begin};
    }
}

static optstate_status run_batch(void *context, size_t first, size_t end, int worker, optstate_error *error) {
    load *work = context;
    ost_agenda agenda = {describe_task, work, end, work->window_bytes};
    for (size_t i = first; i < end; i++) {
        OST_TRY(ost_look_ahead(&work->workers[worker].gatherer, &agenda, i, work->tasks[i].begin, error));
        OST_TRY(run_task(work, i, worker, error));
    }
    return OPTSTATE_OK;
}

typedef struct placed_task {
    ost_origin origin;
    uint64_t end; /* in the same file; 0 if it ends in another */
    load_task task;
} placed_task;

static int compare_origins(const void *left, const void *right) {
    const ost_origin *a = left, *b = right;
    const uintptr_t a_file = (uintptr_t)a->file, b_file = (uintptr_t)b->file;
    return a_file != b_file ? (a_file > b_file) - (a_file < b_file) : (a->offset > b->offset) - (a->offset < b->offset);
}

static ost_origin origin_of_element(const ost_wanted *wanted, int64_t element) {
    ost_box box;
    return ost_box_next_part(&wanted->box, &element, element + 1, &box) ? ost_origin_of(wanted->tensors[0], &box)
                                                                        : (ost_origin){0};
}

/* Puts the tasks in the order of their files, whatever the order of the state is, so that neighbours share requests. */
static optstate_status sort_by_origin(load *work, optstate_error *error) {
    placed_task *placed = ost_calloc(work->count + 1, sizeof *placed);
    OST_NEED(placed, error);
    for (size_t i = 0; i < work->count; i++) {
        ost_wanted wanted = {0};
        describe_task(work, i, &wanted);
        const ost_origin first = origin_of_element(&wanted, wanted.begin),
                         last = origin_of_element(&wanted, wanted.end - 1);
        placed[i] = (placed_task){first, last.file == first.file ? last.offset : 0, work->tasks[i]};
    }
    qsort(placed, work->count, sizeof *placed, compare_origins);
    /* Columns of the same rows are fetched together, so the first of them weighs for all. */
    for (size_t i = 0, leader = 0; i < work->count; i++) {
        const placed_task *task = &placed[i], *first = &placed[leader];
        const bool follows = i && task->origin.file == first->origin.file && task->end > task->origin.offset &&
                             task->origin.offset / 2 + task->end / 2 < first->end;
        leader = follows ? leader : i;
        work->tasks[i] = task->task;
        work->tasks[leader].weight += task->task.bytes;
    }
    ost_free(placed);
    return OPTSTATE_OK;
}

static uint64_t task_weight(const void *context, size_t index) {
    return ((const load *)context)->tasks[index].weight;
}

static optstate_status cut_tasks(load *work, const optstate_read *reads, size_t count,
                                 const optstate_work_options *options, int *threads, optstate_error *error) {
    OST_REQUIRE(reads || count == 0, "its list of reads", error);
    for (size_t i = 0; i < count; i++) {
        OST_TRY(count_bytes(work, &reads[i], error));
    }
    work->window_bytes = OST_MIN(work->window_bytes, ost_request_memory(options));
    *threads = work->window_bytes ? ost_request_threads(options, work->window_bytes)
                                  : (int)OST_MIN((uint64_t)ost_work_threads(options, 2 * STREAM_BUFFER_BYTES),
                                                 1 + work->total_bytes / BYTES_PER_THREAD + count / 64);
    const uint64_t longest = work->window_bytes ? SHORTEST_TASK_BYTES : longest_task(work->total_bytes, *threads);
    for (size_t i = 0; i < count; i++) {
        OST_TRY(add_tasks(work, &reads[i], longest, error));
    }
    return work->window_bytes ? sort_by_origin(work, error) : OPTSTATE_OK;
}

optstate_status optstate_tensors_read(const optstate_read *reads, size_t count, const optstate_work_options *options,
                                      optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    load work = {0};
    int threads = 0;
    OST_TRY_CLEANUP(cut_tasks(&work, reads, count, options, &threads, error));
    work.progress = ost_progress_start(options, work.total_bytes);
    work.workers = ost_calloc((size_t)threads, sizeof *work.workers);
    OST_NEED_CLEANUP(work.workers, error);
    status = work.window_bytes
                 ? ost_run_in_batches(threads, work.count, work.window_bytes, task_weight, run_batch, &work, error)
                 : ost_run_in_stretches(threads, work.count, task_bytes, run_task, &work, error);
cleanup:
    for (int i = 0; work.workers && i < threads; i++) {
        ost_gatherer_release(&work.workers[i].gatherer);
        ost_free(work.workers[i].buffer);
    }
    ost_free(work.workers);
    ost_free(work.tasks);
    return status;
}

optstate_status optstate_reads_estimate(const optstate_read *reads, size_t count, uint64_t *requests, uint64_t *bytes,
                                        optstate_error *error) {
    OST_REQUIRE(requests && bytes, "places for its two numbers", error);
    load work = {0};
    *requests = *bytes = 0;
    optstate_status status = cut_tasks(&work, reads, count, NULL, &(int){0}, error);
    if (status == OPTSTATE_OK && work.window_bytes) {
        status = ost_agenda_estimate(&(ost_agenda){describe_task, &work, work.count, work.window_bytes}, requests,
                                     bytes, error);
    }
    ost_free(work.tasks);
    return status;
}
