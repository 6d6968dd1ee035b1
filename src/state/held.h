/* The pieces of a tensor that a caller holds or wants. */
#ifndef OST_STATE_HELD_H
#define OST_STATE_HELD_H

#include "state/tensor.h"

/* One box that was given to optstate_tensor_add_piece. */
typedef struct ost_held {
    ost_piece piece;
    int holder;
    int holders;
    bool lazy;
    bool stable;
    struct ost_held *next;
    struct ost_held *last; /* set in the first */
} ost_held;

/* An optstate_piece with its defaults filled in. */
typedef struct ost_region {
    ost_box box;
    int64_t begin;
    int64_t end;
    optstate_dtype dtype;
} ost_region;

/* Refuses a piece that does not fit the tensor. `wanted` tells a piece to fill from one to read. */
OST_FALLIBLE ost_region_of(const ost_tensor *tensor, const optstate_piece *piece, bool wanted, ost_region *region,
                           optstate_error *error);

#endif
