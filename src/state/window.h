/* What one thread has fetched from files at URLs, where a request costs as much as megabytes do. The transfer engine
 * says what it is about to read (state/look_ahead.h); near ranges are joined, and all are fetched together. Reads that
 * nobody announced are answered too, with a read-ahead that grows while they follow each other. */
#ifndef OST_STATE_WINDOW_H
#define OST_STATE_WINDOW_H

#include "io/file.h"

/* Fetching this much that is not wanted is cheaper than another request. */
#define OST_JOINED_GAP_BYTES (256 * OST_KIB)

typedef struct ost_fetched {
    ost_file file;
    uint64_t begin;
    uint64_t end;
    char *data;
} ost_fetched;

typedef struct ost_ranges {
    ost_fetched *items;
    size_t count;
    size_t capacity;
} ost_ranges;

/* Start from {0}. */
typedef struct ost_window {
    ost_ranges planned;
    uint64_t planned_bytes;
    bool is_fetched;
    char *memory;
    size_t memory_bytes;
    ost_ranges step;   /* wanted, and not yet planned */
    ost_fetched piece; /* what the reads at hand lie in, if that is known. It has no data */
    ost_fetched ahead; /* the last read that was not planned, and what was fetched with it */
    size_t ahead_capacity;
    uint64_t last_begin; /* of that read */
    uint64_t last_end;
} ost_window;

/* Drops the plan, and what was fetched for it. */
void ost_window_clear(ost_window *window);
/* Adds a range to the step at hand. */
OST_FALLIBLE ost_window_want(ost_window *window, const ost_file *file, uint64_t begin, uint64_t end,
                             optstate_error *error);
/* Ends the step, and plans all of its ranges or, if the plan would pass `most_bytes`, none. */
OST_FALLIBLE ost_window_plan_step(ost_window *window, uint64_t most_bytes, bool *fits, optstate_error *error);
/* Leaves the planned ranges sorted and disjoint, and returns their size. Gaps may add an eighth to it. */
size_t ost_window_join(ost_window *window);
OST_FALLIBLE ost_window_fetch(ost_window *window, optstate_error *error);
/* The range lies inside the file. */
OST_FALLIBLE ost_window_read(ost_window *window, const ost_file *file, uint64_t offset, void *data, size_t size,
                             optstate_error *error);
void ost_window_release(ost_window *window);

#endif
