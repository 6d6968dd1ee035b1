/* Removing a run's old checkpoints and unfinished saves. */
#ifndef OST_RUN_RETENTION_H
#define OST_RUN_RETENTION_H

#include "run/steps.h"

/* As optstate_run_prune, for `steps->line`. It notes in `steps` what it has done, and so touches only the files of
 * steps that are new, that it may remove, or that must be whole for that. */
OST_FALLIBLE ost_steps_prune(ost_steps *steps, int64_t saved_step, const optstate_prune_options *options,
                             optstate_error *error);

#endif
