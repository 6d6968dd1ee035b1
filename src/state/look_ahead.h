/* The transfer engine on files at URLs: it plans its reads ahead, so that each thread's requests are few and large. */
#ifndef OST_STATE_LOOK_AHEAD_H
#define OST_STATE_LOOK_AHEAD_H

#include "base/pool.h"
#include "state/stretches.h"
#include "state/transfer.h"

/* The row-major elements [begin, end) of one or two sealed tensors, which will be gathered `step` at a time. */
typedef struct ost_wanted {
    const ost_tensor *tensors[2]; /* either may be NULL */
    ost_box box;                  /* of the first; the second is whole */
    int64_t begin;
    int64_t end;
    int64_t step;
} ost_wanted;

/* The items that a thread will gather, in order, up to `end`. */
typedef struct ost_agenda {
    void (*describe)(const void *context, size_t item, ost_wanted *wanted);
    const void *context;
    size_t end;
    uint64_t window_bytes;
    /* Where the plan ends. Start from 0. */
    size_t planned_item;
    int64_t planned_at;
} ost_agenda;

/* Call it before gathering the step at element `at` of an item. It fetches the next window when one is due. */
OST_FALLIBLE ost_look_ahead(ost_gatherer *gatherer, ost_agenda *agenda, size_t item, int64_t at, optstate_error *error);
/* Adds what all of the agenda's windows would take. Each of its items is one step. */
OST_FALLIBLE ost_agenda_estimate(ost_agenda *agenda, uint64_t *requests, uint64_t *bytes, optstate_error *error);
/* For a piece that is about to be read: lets what was not planned be fetched in long runs, and no further. */
void ost_expect_piece(ost_gatherer *gatherer, const ost_piece *piece);

/* Where a box of a tensor begins. `file` is NULL if that is not at a URL. */
typedef struct ost_origin {
    const ost_source *file;
    uint64_t offset;
} ost_origin;

ost_origin ost_origin_of(const ost_tensor *tensor, const ost_box *box);
/* The end of the elements [begin, end) of a box, or the first place in them where a long stored piece begins. */
int64_t ost_next_seam(const ost_tensor *tensor, const ost_box *box, int64_t begin, int64_t end);
/* The size of request that the tensor's store likes, or 0 if it is not at a URL. `tensor` may be NULL. */
uint64_t ost_tensor_request_bytes(const ost_tensor *tensor);

/* The memory for work on a store, and how many threads with a window of `window_bytes` each it allows. */
uint64_t ost_request_memory(const optstate_work_options *options);
int ost_request_threads(const optstate_work_options *options, uint64_t window_bytes);

#endif
