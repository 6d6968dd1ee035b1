/* Comparing each weight with its master. */
#ifndef OST_RUN_MASTERS_H
#define OST_RUN_MASTERS_H

#include "state/scan.h"
#include "state/state.h"

/* Adds to an empty scan a job for each weight that has a master of its own bytes. With `sample_elems` it reads about so
 * many elements in all. Otherwise `covered` gets a map whose keys are the names of the tensors that it reads whole. */
OST_FALLIBLE ost_masters_list(ost_state *state, int64_t sample_elems, ost_scan *scan, const ost_value **covered,
                              optstate_error *error);
/* After that scan: OPTSTATE_CORRUPT if a weight is no rounding of its master. */
OST_FALLIBLE ost_masters_judge(const ost_scan *scan, optstate_error *error);

#endif
