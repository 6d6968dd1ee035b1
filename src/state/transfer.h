/* The transfer engine's reading side. optstate_tensors_read runs it on threads, and state/output.h into files. */
#ifndef OST_STATE_TRANSFER_H
#define OST_STATE_TRANSFER_H

#include "state/blocks.h"
#include "state/storage.h"

#define OST_GATHER_DEPTH 10

/* One thread's open files and scratch memory (about 1 MiB). Start from {0}. */
typedef struct ost_gatherer {
    ost_source_reader reader;
    void *scratch[OST_GATHER_DEPTH];
    ost_workspace workspaces[OST_GATHER_DEPTH];
    ost_block_cache block;
    int depth;
    bool past_cache;       /* what it gathers is too much to stay in the cache, and is not needed soon */
    bool refuses_overflow; /* a stored element that is too large for a dtype on its way is an error, not infinity */
} ost_gatherer;

/* Reads a box of a sealed tensor into `out`, as `dtype`. `strides` count elements; NULL is row-major. */
OST_FALLIBLE ost_gather_box(ost_gatherer *gatherer, const ost_tensor *tensor, const ost_box *box, optstate_dtype dtype,
                            void *out, const int64_t *strides, optstate_error *error);
/* Reads the row-major elements [begin, end) of a box; NULL is the whole tensor. */
OST_FALLIBLE ost_gather_range(ost_gatherer *gatherer, const ost_tensor *tensor, const ost_box *box, int64_t begin,
                              int64_t end, optstate_dtype dtype, void *out, optstate_error *error);
void ost_gatherer_release(ost_gatherer *gatherer);

/* For a few elements: seals the tensor and reads [begin, end) on this thread. */
OST_FALLIBLE ost_tensor_peek(ost_arena *arena, ost_tensor *tensor, int64_t begin, int64_t end, optstate_dtype dtype,
                             void *out, optstate_error *error);
/* An integer, a float or a tensor of one element, as a number. Anything else is OPTSTATE_CORRUPT. */
OST_FALLIBLE ost_value_read_number(ost_arena *arena, const ost_value *value, double *number, optstate_error *error);

#endif
