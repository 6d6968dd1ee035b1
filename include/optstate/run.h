/* A run's folder: one checkpoint for each saved step, of which the newest whole one is resumed and old ones go. */
#ifndef OPTSTATE_RUN_H
#define OPTSTATE_RUN_H

#include "optstate/base.h"

typedef struct optstate_run_step {
    int64_t step;  /* -1 where there is none */
    char name[64]; /* inside the run's folder */
} optstate_run_step;

/* Where the checkpoint of `step` goes: "step-00001200". */
OPTSTATE_API optstate_run_step optstate_run_step_of(int64_t step);
/* Makes that folder, and marks it as one that optstate_run_prune may remove. Call it before saving there, on one rank
 * or on all. */
OPTSTATE_FALLIBLE optstate_run_begin(const char *folder, int64_t step, optstate_error *error);

typedef struct optstate_latest_options {
    bool verify; /* read and check every byte; by default, the metadata and that each file is there at its size */
    const optstate_run_step *before; /* an earlier answer that failed to load: look only at what is older */
    void (*warn)(void *context, const char *text); /* told of each newer checkpoint that is passed over, and why */
    void *warn_context;
    optstate_work_options work;
} optstate_latest_options;

/* Finds the whole checkpoint of the highest step, in any format. Other trainers' names count too (checkpoint-500,
 * global_step500, step_500.pt). Where the folder is missing or no save was ever finished, the step is -1. Where there
 * are checkpoints and all are damaged, it fails with OPTSTATE_CORRUPT, so that no run starts afresh by mistake. */
OPTSTATE_FALLIBLE optstate_run_latest(const char *folder, const optstate_latest_options *options,
                                      optstate_run_step *latest, optstate_error *error);

typedef struct optstate_prune_options {
    int keep;            /* this many of the newest whole checkpoints stay; all of them by default */
    int64_t keep_every;  /* and so does each step that is a multiple of this */
    double idle_seconds; /* after which an unfinished save of a later step is abandoned; 3600 by default */
} optstate_prune_options;

/* Call it on one rank once `saved_step` is committed. It removes old checkpoints, and the unfinished saves up to that
 * step, but only what saves wrote in folders that optstate_run_begin marked. Later checkpoints neither count nor go. */
OPTSTATE_FALLIBLE optstate_run_prune(const char *folder, int64_t saved_step, const optstate_prune_options *options,
                                     optstate_error *error);

#endif
