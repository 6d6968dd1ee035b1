/* Splitting one row into its members, and joining them: a weight, or every state of a parameter. */
#ifndef OST_TRAINING_LAYOUT_MEMBERS_H
#define OST_TRAINING_LAYOUT_MEMBERS_H

#include "training/layout/fusion.h"

/* `weights` are the model's, under the names that the rows have. Both add their result to `to`. */
OST_FALLIBLE ost_row_split(ost_arena *arena, ost_fused *fused, const ost_rows *weights, const ost_row *row,
                           ost_rows *to, optstate_error *error);
OST_FALLIBLE ost_row_join(ost_arena *arena, const ost_fused *fused, const ost_rows *weights,
                          const ost_row *const *members, const char *name, ost_rows *to, optstate_error *error);

#endif
