/* Data files of two saves of one run fit each other exactly. But where a framework spreads the parameters' step counts
 * over the files, counts that agree within each file and differ between files give them away. */
#ifndef OST_TRAINING_COUNTS_H
#define OST_TRAINING_COUNTS_H

#include "state/state.h"

/* `counts` has one optimizer's counts, each a stored tensor of one element. Notes damage where they show two saves. */
OST_FALLIBLE ost_counts_compare_files(ost_state *state, ost_tensor *const *counts, size_t size, optstate_error *error);

#endif
