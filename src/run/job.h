/* What a job knows of its run. */
#ifndef OST_RUN_JOB_H
#define OST_RUN_JOB_H

#include "io/file.h"
#include "run/steps.h"
#include "run/turn.h"

struct optstate_job {
    ost_arena arena;
    const char *folder;
    ost_steps steps;
    ost_turn turn;
    int64_t base_step;    /* that the job loaded or saved last, or -1 */
    ost_save_record base; /* of that step; one without a record has only `line` */
    int64_t begun_step;
    ost_save_record begun;       /* the job's last save into the folder; its order is 0 before the first */
    int64_t first_order;         /* of its first save there */
    bool has_ended;              /* that save, so `steps` is as the job left the folder */
    ost_save_record begun_local; /* its last save to the hosts' own disks */
};

/* The two below need this lock. */
OST_FALLIBLE ost_job_lock(const optstate_job *job, ost_arena *scratch, ost_file *lock, optstate_error *error);
/* Makes the record of the job's next save, unless that is refused. */
OST_FALLIBLE ost_job_take_turn(optstate_job *job, ost_arena *scratch, int64_t number, const optstate_metric *metrics,
                               size_t count, bool is_only_local, ost_save_record *record, optstate_error *error);
/* Fails if another job has committed a local save since this one looked. */
OST_FALLIBLE ost_job_refuse_other_local(const optstate_job *job, ost_arena *scratch, optstate_error *error);

#endif
