/* Whether weights are their masters, rounded. */
#ifndef OST_TRAINING_ROUNDING_H
#define OST_TRAINING_ROUNDING_H

#include "optstate/base.h"

/* How many of the weights are no rounding of their masters. Both are given in the weights' floating `dtype`.
 *
 * Rounding may be stochastic, so a weight may be one unit in the last place from the nearest. Weights that all fit a
 * 16-bit dtype may have been cast from it, and get that dtype's unit. */
int64_t ost_count_off_master(const void *weights, const void *masters, optstate_dtype dtype, size_t elems);

#endif
