#include "state/scan.h"

#include "base/alloc.h"
#include "base/checked.h"
#include "kernels/cast.h"
#include "state/look_ahead.h"

/* Large, since a tensor that is stored transposed is read across all of its rows for each chunk. */
#define CHUNK_BYTES (2 * OST_MIB)
#define CACHED_CHUNK_BYTES (256 * OST_KIB)
#define SPAN_BYTES (16 * OST_MIB)
#define MAX_SPANS_A_JOB 1024
#define BYTES_A_THREAD (2 * CHUNK_BYTES + 2 * OST_MIB)

typedef struct scan_worker {
    ost_gatherer gatherer;
    char *chunks;
    ost_agenda *agenda; /* if the tensors are at a URL */
} scan_worker;

typedef struct scan_run {
    ost_scan *scan;
    scan_worker *workers;
    ost_progress *progress;
    uint64_t window_bytes;
} scan_run;

optstate_dtype ost_real_dtype(optstate_dtype dtype) {
    const optstate_dtype real = dtype == OPTSTATE_C32    ? OPTSTATE_F16
                                : dtype == OPTSTATE_C64  ? OPTSTATE_F32
                                : dtype == OPTSTATE_C128 ? OPTSTATE_F64
                                                         : dtype;
    return ost_cast_supported(OPTSTATE_F64, real) ? real : OPTSTATE_DTYPE_NONE;
}

static optstate_status add_span(ost_scan *scan, ost_span span, optstate_error *error) {
    span.result = ost_arena_alloc(&scan->arena, 1, OST_MAX(scan->result_bytes, 1));
    OST_NEED(span.result && OST_RESERVE(scan->spans, scan->capacity, scan->count + 1), error);
    scan->spans[scan->count++] = span;
    scan->total_bytes += (uint64_t)(span.end - span.begin) * optstate_dtype_bytes(span.tensors[0]->dtype);
    return OPTSTATE_OK;
}

optstate_status ost_scan_add(ost_scan *scan, const ost_tensor *first, const ost_tensor *second, const void *subject,
                             optstate_error *error) {
    const bool is_serial = ost_tensor_is_forward_only(first) || (second && ost_tensor_is_forward_only(second));
    const int64_t sample = scan->sample_elems;
    if (sample && first->elems > OST_SAMPLES_A_JOB * sample) {
        const int64_t starts[OST_SAMPLES_A_JOB] = {0, (first->elems - sample) / 2, first->elems - sample};
        for (size_t i = 0; i < (is_serial ? 1 : OST_SAMPLES_A_JOB); i++) {
            OST_TRY(add_span(scan, (ost_span){{first, second}, subject, starts[i], starts[i] + sample}, error));
        }
        return OPTSTATE_OK;
    }
    const int64_t usual = (int64_t)(SPAN_BYTES / optstate_dtype_bytes(first->dtype));
    const int64_t length = is_serial ? first->elems : usual * OST_DIV_UP(first->elems, usual * MAX_SPANS_A_JOB);
    for (int64_t begin = 0; begin < first->elems;) {
        const int64_t end = begin + OST_MIN(length, first->elems - begin);
        OST_TRY(add_span(scan, (ost_span){{first, second}, subject, begin, end}, error));
        begin = end;
    }
    return OPTSTATE_OK;
}

static int64_t chunk_elems(const ost_span *span) {
    bool is_plain = true;
    for (int side = 0; side < 2 && span->tensors[side]; side++) {
        is_plain = is_plain && ost_tensor_memory(span->tensors[side]);
    }
    return (int64_t)((is_plain ? CACHED_CHUNK_BYTES : CHUNK_BYTES) / optstate_dtype_bytes(span->tensors[0]->dtype));
}

static optstate_status read_span(const scan_run *run, const ost_span *span, scan_worker *worker,
                                 optstate_error *error) {
    const ost_scan *scan = run->scan;
    const optstate_dtype dtype = span->tensors[0]->dtype;
    const size_t elem_bytes = optstate_dtype_bytes(dtype);
    const char *memory = ost_tensor_memory(span->tensors[0]);
    memory = (uintptr_t)memory % elem_bytes ? NULL : memory;
    const int64_t step = chunk_elems(span);
    for (int64_t at = span->begin; at < span->end && !(scan->is_settled && scan->is_settled(span));) {
        const int64_t elems = OST_MIN(step, span->end - at);
        const void *const data[2] = {memory ? memory + (size_t)at * elem_bytes : worker->chunks,
                                     worker->chunks + CHUNK_BYTES};
        OST_TRY(ost_look_ahead(&worker->gatherer, worker->agenda, (size_t)(span - scan->spans), at, error));
        for (int side = memory ? 1 : 0; side < 2 && span->tensors[side]; side++) {
            OST_TRY(ost_gather_range(&worker->gatherer, span->tensors[side], NULL, at, at + elems, dtype,
                                     worker->chunks + side * CHUNK_BYTES, error));
        }
        if (scan->visit) {
            scan->visit(scan->context, span, data, at, (size_t)elems);
        }
        OST_TRY(ost_progress_add(run->progress, (uint64_t)elems * elem_bytes, error));
        at += elems;
    }
    return OPTSTATE_OK;
}

static optstate_status run_span(void *context, size_t task, int worker_number, optstate_error *error) {
    const scan_run *run = context;
    ost_span *span = &run->scan->spans[task];
    scan_worker *worker = &run->workers[worker_number];
    OST_NEED(worker->chunks = worker->chunks ? worker->chunks : ost_malloc(2 * CHUNK_BYTES), error);
    optstate_error failure;
    const optstate_status status = read_span(run, span, worker, &failure);
    if (status == OPTSTATE_CORRUPT && run->scan->keep_going) {
        OST_NEED(span->failure = ost_strdup(failure.message), error);
        return OPTSTATE_OK;
    }
    return status == OPTSTATE_OK ? OPTSTATE_OK : OST_FAIL(error, status, "%s", failure.message);
}

static uint64_t span_bytes(const void *context, size_t task) {
    const ost_span *span = &((const scan_run *)context)->scan->spans[task];
    return (uint64_t)(span->end - span->begin) * optstate_dtype_bytes(span->tensors[0]->dtype);
}

static void describe_span(const void *context, size_t task, ost_wanted *wanted) {
    const ost_span *span = &((const scan_run *)context)->scan->spans[task];
    const ost_tensor *first = span->tensors[0];
    *wanted = (ost_wanted){{first, span->tensors[1]},
                           ost_tensor_box(first),
                           span->begin,
                           span->end,
                           (int64_t)(CHUNK_BYTES / optstate_dtype_bytes(first->dtype))};
}

static optstate_status run_batch(void *context, size_t first, size_t end, int worker, optstate_error *error) {
    const scan_run *run = context;
    ost_agenda agenda = {describe_span, run, end, run->window_bytes};
    optstate_status status = OPTSTATE_OK;
    run->workers[worker].agenda = &agenda;
    for (size_t i = first; i < end && status == OPTSTATE_OK; i++) {
        status = run_span(context, i, worker, error);
    }
    run->workers[worker].agenda = NULL;
    return status;
}

static uint64_t request_bytes(const ost_scan *scan) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < 2 * scan->count && !bytes; i++) {
        bytes = ost_tensor_request_bytes(scan->spans[i / 2].tensors[i % 2]);
    }
    return bytes;
}

optstate_status ost_scan_run(ost_scan *scan, const optstate_work_options *options, ost_progress *progress,
                             optstate_error *error) {
    const uint64_t liked = request_bytes(scan), window_bytes = OST_MIN(liked, ost_request_memory(options));
    const int threads = window_bytes ? ost_request_threads(options, window_bytes + BYTES_A_THREAD)
                                     : ost_work_threads(options, BYTES_A_THREAD);
    scan_run run = {scan, ost_calloc((size_t)threads, sizeof *run.workers), progress, window_bytes};
    OST_NEED(run.workers, error);
    const optstate_status status =
        window_bytes ? ost_run_in_batches(threads, scan->count, window_bytes, span_bytes, run_batch, &run, error)
                     : ost_run_in_stretches(threads, scan->count, span_bytes, run_span, &run, error);
    for (int i = 0; i < threads; i++) {
        ost_gatherer_release(&run.workers[i].gatherer);
        ost_free(run.workers[i].chunks);
    }
    ost_free(run.workers);
    return status;
}

void ost_scan_release(ost_scan *scan) {
    for (size_t i = 0; i < scan->count; i++) {
        ost_free(scan->spans[i].failure);
    }
    ost_free(scan->spans);
    ost_arena_release(&scan->arena);
}
