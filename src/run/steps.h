/* The numbered checkpoints in a run's folder. */
#ifndef OST_RUN_STEPS_H
#define OST_RUN_STEPS_H

#include "base/arena.h"
#include "optstate/run.h"

typedef struct ost_steps {
    optstate_run_step *items; /* newest first */
    size_t count;
} ost_steps;

/* Every entry whose name is that of a step. A missing folder has none. */
OST_FALLIBLE ost_steps_list(ost_arena *arena, const char *folder, ost_steps *steps, optstate_error *error);
/* Negative if `a` comes before `b` in that list. */
int ost_steps_order(const optstate_run_step *a, const optstate_run_step *b);

/* Opens the checkpoint and sees that each file is there at its size, or with `verify` reads all of it. */
OST_FALLIBLE ost_step_check(const char *path, bool verify, const optstate_work_options *work, optstate_error *error);

#endif
