/* The reversible steps that model layouts are made of. Each gives views, and moves no data. Shapes that do not fit are
 * OPTSTATE_CORRUPT; the caller adds the tensor's name. */
#ifndef OST_TRAINING_LAYOUT_STEPS_H
#define OST_TRAINING_LAYOUT_STEPS_H

#include "state/tensor.h"

/* Along `axis`, a fused tensor is `groups` runs, and each run has a stretch of every part in turn. One group is plain
 * concatenation. The stretches' lengths are in the proportion of `shares`. */
OST_FALLIBLE ost_step_split(ost_arena *arena, const ost_tensor *fused, int axis, int64_t groups, const int64_t *shares,
                            size_t count, ost_tensor **parts, optstate_error *error);
OST_FALLIBLE ost_step_join(ost_arena *arena, ost_tensor *const *parts, size_t count, int axis, int64_t groups,
                           ost_tensor **fused, optstate_error *error);

/* Takes the rows as (groups, across, the rest), and swaps the last two. With `across` 2 it undoes the call that had
 * half a group's rows for it. */
OST_FALLIBLE ost_step_permute(ost_arena *arena, const ost_tensor *from, int64_t groups, int64_t across,
                              ost_tensor **view, optstate_error *error);

/* The first `rows` rows, with zeros for those that `from` lacks. */
OST_FALLIBLE ost_step_pad(ost_arena *arena, const ost_tensor *from, int64_t rows, ost_tensor **view,
                          optstate_error *error);

#endif
