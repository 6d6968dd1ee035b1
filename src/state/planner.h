/* The planner: which stored pieces supply a wanted box. It moves no data, and on a sealed tensor its cost follows the
 * overlaps. */
#ifndef OST_STATE_PLANNER_H
#define OST_STATE_PLANNER_H

#include "state/tensor.h"

/* Visits each piece that overlaps `box`, cut down to the overlap. They are disjoint if the tensor is sealed,
 * or if a caller built it. */
OST_FALLIBLE ost_plan_overlaps(const ost_tensor *tensor, const ost_box *box, ost_piece_fn visit, void *context,
                               optstate_error *error);
/* The same for the pieces that lost to another when the tensor was sealed. */
OST_FALLIBLE ost_plan_replicas(const ost_tensor *tensor, const ost_box *box, ost_piece_fn visit, void *context,
                               optstate_error *error);
/* Cuts a piece down to its overlap with `box`. False if there is none. */
bool ost_piece_clip(const ost_piece *piece, const ost_box *box, ost_piece *clipped);

#endif
