/* Passes tensors, alone or in pairs, through a function: a chunk at a time, on threads, in bounded memory. */
#ifndef OST_STATE_SCAN_H
#define OST_STATE_SCAN_H

#include "state/progress.h"
#include "state/tensor.h"

#define OST_SAMPLES_A_JOB 3

/* What the subjects of verify's scans start with. */
typedef struct ost_subject {
    const char *name;
} ost_subject;

/* The run of one job's elements that a thread takes at once. Spans do not depend on the number of threads, so neither
 * does a result that is summed over them in order. */
typedef struct ost_span {
    const ost_tensor *tensors[2];
    const void *subject; /* the caller's */
    int64_t begin;
    int64_t end;
    void *result;  /* `result_bytes` of zeros, for the visitor to fill */
    char *failure; /* with `keep_going`: why it could not be read */
} ost_span;

/* `data[1]` holds the second tensor's elements, if there is one, in the dtype of the first. */
typedef void (*ost_chunk_fn)(const void *context, const ost_span *span, const void *const data[2], int64_t first,
                             size_t elems);

/* Start from {0}, with what is needed. Without `visit` it only reads. */
typedef struct ost_scan {
    ost_chunk_fn visit;
    const void *context;
    size_t result_bytes;
    bool keep_going;      /* damage ends only its span */
    int64_t sample_elems; /* if not 0, a larger job is read only for so many at its start, middle and end */
    /* If set, it is asked before each chunk whether the rest of the span can be left unread. */
    bool (*is_settled)(const ost_span *span);
    ost_arena arena;
    ost_span *spans; /* those of one job are next to each other, in order */
    size_t count;
    size_t capacity;
    uint64_t total_bytes;
} ost_scan;

/* Adds a job. The tensors are sealed and have as many elements; `second` may be NULL. */
OST_FALLIBLE ost_scan_add(ost_scan *scan, const ost_tensor *first, const ost_tensor *second, const void *subject,
                          optstate_error *error);
/* `progress` gets `total_bytes` in all. */
OST_FALLIBLE ost_scan_run(ost_scan *scan, const optstate_work_options *options, ost_progress *progress,
                          optstate_error *error);
void ost_scan_release(ost_scan *scan);

/* The dtype of an element's real numbers: its own, or that of the two parts of a complex one. OPTSTATE_DTYPE_NONE if
 * they cannot be read as doubles. */
optstate_dtype ost_real_dtype(optstate_dtype dtype);

#endif
