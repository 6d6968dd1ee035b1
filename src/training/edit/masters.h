/* What a conversion changes under model/. Each takes a finished state, and leaves it finished. */
#ifndef OST_TRAINING_EDIT_MASTERS_H
#define OST_TRAINING_EDIT_MASTERS_H

#include "state/state.h"

/* Each master becomes its weight, under every name that the weight has, and leaves the optimizer's state.
 * --include and --exclude choose among the results, so a weight that they keep gets its master in any case. */
OST_FALLIBLE ost_weights_from_master(ost_state *state, optstate_error *error);
/* For a target that takes the masters unasked, and so would change its result without a word. */
OST_FALLIBLE ost_weights_warn_of_dropped_masters(ost_state *state, optstate_error *error);
/* Casts the floating tensors. */
OST_FALLIBLE ost_weights_cast(ost_state *state, optstate_dtype dtype, optstate_error *error);

#endif
