/* A run's folder: one checkpoint for each saved step.
 *
 * A save records the one that it continues, so the saves form lines. The line that was saved last is the one that is
 * resumed and pruned. Loading an earlier step and saving on starts a new line, and abandons the steps left behind.
 */
#ifndef OPTSTATE_RUN_H
#define OPTSTATE_RUN_H

#include "optstate/value.h"

typedef struct optstate_run_step {
    int64_t step;   /* -1 where there is none */
    char name[256]; /* inside the run's folder */
} optstate_run_step;

/* Where the checkpoint of `step` goes: "step-00001200". */
OPTSTATE_API optstate_run_step optstate_run_step_of(int64_t step);
/* The step that a name such as step-00001200, checkpoint-500, step_500.pt or epoch=1-step=500.ckpt stands for, or -1.
 */
OPTSTATE_API int64_t optstate_run_step_number(const char *name);

typedef struct optstate_latest_options {
    bool verify; /* read and check every byte; by default, the metadata and that each file is there at its size */
    const optstate_run_step *before; /* an earlier answer that failed to load: look only at what is older */
    void (*warn)(void *context, const char *text); /* told of each newer checkpoint that is passed over, and why */
    void *warn_context;
    optstate_work_options work;
} optstate_latest_options;

/* Finds the highest step of the last line that is whole and finite. In a folder without saves of this header's, any
 * format and other trainers' names count (checkpoint-500, global_step500, step_500.pt). Where the folder is missing or
 * no save was ever finished, the step is -1. So that no run starts afresh by mistake, it fails with OPTSTATE_CORRUPT
 * where no step can be used, and with OPTSTATE_IO where a link to one leads nowhere. */
OPTSTATE_FALLIBLE optstate_run_latest(const char *folder, const optstate_latest_options *options,
                                      optstate_run_step *latest, optstate_error *error);
/* Finds the step of that number on any line, and does not check it. If there is none, the error lists the steps. */
OPTSTATE_FALLIBLE optstate_run_find(const char *folder, int64_t step, optstate_run_step *found, optstate_error *error);
/* A list in the order of the steps, which lives in `owner`. Each item is a map of "step", "path", "status" ("whole",
 * "unfinished", "damaged" or "abandoned"), "bytes", "time" (seconds since 1970) and "metrics". Where weights or
 * optimizer state are not finite, it also has "finite", which is false. Of `options`, `verify` and `work` count. */
OPTSTATE_FALLIBLE optstate_run_list(const char *folder, const optstate_latest_options *options, optstate_state *owner,
                                    optstate_value **steps, optstate_error *error);

/* Whatever these say, the newest step that is whole and finite stays. A damaged step counts toward nothing. */
typedef struct optstate_prune_options {
    int keep;                /* this many of the newest whole checkpoints stay; all of them by default */
    int64_t keep_every;      /* and so does each step that is a multiple of this */
    double idle_seconds;     /* after which an unfinished save of a later step is given up; 3600 by default */
    int keep_best;           /* and so do this many with the lowest `best_metric`; of equals, the earlier */
    const char *best_metric; /* a step without it, or with NaN, is not among the best */
    bool best_is_highest;
} optstate_prune_options;

typedef struct optstate_metric {
    const char *name;
    double value;
} optstate_metric;

/* One job's use of a run's folder, on one of its ranks and one thread at a time. It holds no lock between calls. */
typedef struct optstate_job optstate_job;

/* Looks at the folder, which need not exist, and writes nothing. Call it before loading. */
OPTSTATE_FALLIBLE optstate_job_open(const char *folder, optstate_job **job, optstate_error *error);
OPTSTATE_API void optstate_job_close(optstate_job *job);
/* Says that the job has loaded the folder's entry `name`, which its next save continues. */
OPTSTATE_FALLIBLE optstate_job_continue(optstate_job *job, const char *name, optstate_error *error);
/* Makes and marks the folder of `step`; call it before any rank saves there. It fails with OPTSTATE_BAD_ARGUMENT if
 * another job has saved into the run since this one looked, or if this one has loaded nothing and the run has reached
 * `step`. Saving the last step again without metrics keeps those that it had. */
OPTSTATE_FALLIBLE optstate_job_begin_save(optstate_job *job, int64_t step, const optstate_metric *metrics,
                                          size_t metric_count, optstate_error *error);
/* The steps for that save's optstate_reuse; either may be none. Saves alternate between two copies, so that one
 * damaged file does not take the two newest steps. `options` are those that will prune the run. */
OPTSTATE_API void optstate_job_choose_reuse(const optstate_job *job, const optstate_prune_options *options,
                                            optstate_run_step *newest, optstate_run_step *source, bool *is_own);
/* Call it once that save is committed. It removes the old steps of the job's own line, and unfinished saves; if
 * another job has begun a save meanwhile, it fails and removes nothing. The commit stands whether or not it succeeds.
 */
OPTSTATE_FALLIBLE optstate_job_end_save(optstate_job *job, const optstate_prune_options *options,
                                        optstate_error *error);

/* Local steps are saved to each host's own disk (optstate_save_options.local_path), in a folder whose name says which
 * save it is. The run's folder has only the record of the last, which commits it. */
typedef struct optstate_local_step {
    int64_t step;
    int64_t order; /* of two saves of one step, the later has the higher */
} optstate_local_step;

/* Gives the name of its folder. With `joins` it is the save that optstate_job_begin_save has just begun. Otherwise it
 * is one of its own, which is refused as that would be. */
OPTSTATE_FALLIBLE optstate_job_begin_local_save(optstate_job *job, int64_t step, bool joins, optstate_run_step *name,
                                                optstate_error *error);
/* optstate_job_choose_reuse for that save, among one host's folders. Either may be NULL. */
OPTSTATE_API void optstate_job_choose_local_reuse(const optstate_job *job, const char *const *names, size_t count,
                                                  const char **newest, const char **source);
/* Call it once every host has the manifest. */
OPTSTATE_FALLIBLE optstate_job_commit_local_save(optstate_job *job, optstate_error *error);
/* Whether the folder of that name is of a committed save on the run's line. Then optstate_job_continue takes it. */
OPTSTATE_API bool optstate_job_takes_local(const optstate_job *job, const char *name, optstate_local_step *found);
/* Of one host's folders, says which may go. The `keep` newest of the line stay, the one that the job continues, and the
 * two newest of other runs. So does whatever has no such name. */
OPTSTATE_API void optstate_job_choose_surplus(const optstate_job *job, const char *const *names, size_t count, int keep,
                                              bool *is_surplus);
/* The highest steps of the line that were committed in the run's folder and locally, whatever has become of them; or
 * -1. */
OPTSTATE_API void optstate_job_highest_steps(const optstate_job *job, int64_t *durable, int64_t *local);

/* Without a job, saves have no record: they are one line in the order of their numbers, and nothing keeps a second
 * writer out.
 *
 * Makes the folder of `step`, and marks it as one that may be pruned. Call it before saving there, on one rank or on
 * all. */
OPTSTATE_FALLIBLE optstate_run_begin(const char *folder, int64_t step, optstate_error *error);
/* Call it on one rank once `saved_step` is committed. It removes old checkpoints, and the unfinished saves up to that
 * step, but only what saves wrote in marked folders. Later checkpoints neither count nor go. */
OPTSTATE_FALLIBLE optstate_run_prune(const char *folder, int64_t saved_step, const optstate_prune_options *options,
                                     optstate_error *error);

#endif
