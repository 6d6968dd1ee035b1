/* Tensor parallelism: joining the ranks' parts of a tensor, and cutting them out again. A weight's split holds for its
 * optimizer state too; a 0-dim tensor, such as a step, is always replicated. */
#ifndef OST_TRAINING_SPLIT_H
#define OST_TRAINING_SPLIT_H

#include "state/tensor.h"

#define OST_REPLICATED (-1)

/* An attribute: the layer ("gate_up_proj") in which a parallel model stacks this weight with its siblings. */
#define OST_ATTR_FUSED_INTO "fused_into"

/* {0} is a split that nothing records. */
typedef struct ost_split {
    bool known;
    int axis;               /* or OST_REPLICATED */
    const ost_value *fused; /* NULL, or a list: the relative lengths of parts that are each cut over the ranks alone */
    const ost_value *sizes; /* NULL, or a list: each rank's length on the axis. Only cutting needs it */
} ost_split;

/* What the weight's attributes say. */
ost_split ost_split_of(const ost_tensor *weight);
/* Sets the attributes of a weight that was joined from `parts`. With no parts, the ranks' lengths are taken as equal.
 */
OST_FALLIBLE ost_split_record(ost_arena *arena, ost_split split, ost_tensor *const *parts, size_t ranks,
                              ost_tensor *weight, optstate_error *error);

/* `parts` are in rank order and may be unequal. Replicated parts stay as replicas, of which the first is read unless
 * ost_tensor_set_rank said otherwise. The caller adds the tensor's name to an error. */
OST_FALLIBLE ost_split_join(ost_arena *arena, ost_split split, ost_tensor *const *parts, size_t ranks,
                            ost_tensor **whole, optstate_error *error);
/* Cuts by `sizes` if they are for this many ranks. Otherwise the axis must divide evenly. */
OST_FALLIBLE ost_split_cut(ost_arena *arena, ost_split split, const ost_tensor *whole, int rank, int ranks,
                           ost_tensor **part, optstate_error *error);

#endif
