/* Comparing the copies that several ranks saved of one tensor. */
#ifndef OST_RUN_REPLICAS_H
#define OST_RUN_REPLICAS_H

#include "state/scan.h"
#include "state/state.h"

/* Adds to an empty scan a job for each replica, or with `most_a_rank` for only so many of each rank's. */
OST_FALLIBLE ost_replicas_list(const ost_state *state, size_t most_a_rank, ost_scan *scan, optstate_error *error);
/* After that scan. Copies that differ are added to the state's warnings, since buffers are each rank's own and a few
 * parameters can drift. OPTSTATE_CORRUPT if most trained tensors of one rank do, unless the files are known to be of
 * one save. */
OST_FALLIBLE ost_replicas_judge(ost_state *state, const ost_scan *scan, bool is_one_save, optstate_error *error);

#endif
