/* A job's saves to its hosts' own disks. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/text.h"
#include "io/folder.h"
#include "run/job.h"

/* A folder may serve several runs in turn, or a few at once. */
#define OTHER_RUNS_STEPS 2

/* What a local step's name says. */
typedef struct local_name {
    int64_t step;
    int64_t order;
    int64_t branch;
    int64_t run; /* a hash of the path of the run's folder. Only retention goes by it, since a run may be moved */
} local_name;

static int64_t run_of(const optstate_job *job) {
    return (uint32_t)ost_hash(job->folder, strlen(job->folder), 0);
}

static optstate_run_step spell(const local_name *name) {
    optstate_run_step spelled = {.step = name->step};
    snprintf(spelled.name, sizeof spelled.name, "step-%08" PRId64 "-%" PRId64 "-%" PRId64 "-%" PRId64, name->step,
             name->order, name->branch, name->run);
    return spelled;
}

static bool parse(const char *text, local_name *name) {
    int64_t *const fields[] = {&name->step, &name->order, &name->branch, &name->run};
    const char *at = ost_starts_with(text, "step") ? text + strlen("step") : "";
    *name = (local_name){0};
    for (size_t i = 0; i < OST_COUNT_OF(fields) && *at == '-'; i++) {
        char *end = NULL;
        *fields[i] = strtoll(at + 1, &end, 10);
        at = end;
    }
    return name->step >= 0 && name->order > 0 && strcmp(spell(name).name, text) == 0;
}

static bool is_on_line(const optstate_job *job, const local_name *name) {
    return name->order <= job->steps.head_order && name->branch == ost_line_branch_at(job->steps.line, name->step);
}

bool optstate_job_takes_local(const optstate_job *job, const char *name, optstate_local_step *found) {
    local_name parsed;
    if (!job || !name || !found || !parse(name, &parsed) || !is_on_line(job, &parsed)) {
        return false;
    }
    *found = (optstate_local_step){parsed.step, parsed.order};
    return true;
}

void optstate_job_choose_surplus(const optstate_job *job, const char *const *names, size_t count, int keep,
                                 bool *is_surplus) {
    for (size_t i = 0; i < count; i++) {
        local_name own, other;
        if (!(is_surplus[i] = parse(names[i], &own))) {
            continue;
        }
        const bool is_ours = is_on_line(job, &own);
        int room = is_ours ? keep : own.run == run_of(job) ? 0 : OTHER_RUNS_STEPS;
        for (size_t j = 0; j < count && room > 0; j++) {
            room -= parse(names[j], &other) && other.order > own.order && is_on_line(job, &other) == is_ours &&
                    (is_ours || other.run != run_of(job));
        }
        is_surplus[i] = room <= 0 && own.order != job->base.order;
    }
}

void optstate_job_highest_steps(const optstate_job *job, int64_t *durable, int64_t *local) {
    const ost_steps *steps = &job->steps;
    const ost_save_record *last = &steps->local;
    const local_name name = {last->step, last->order, ost_line_branch_at(last->line, last->step)};
    *local = last->order && is_on_line(job, &name) ? last->step : -1;
    *durable = -1;
    for (size_t i = 0; i < steps->count && *durable < 0; i++) {
        const ost_step *step = &steps->items[i];
        const bool counts = step->is_unreachable || step->has_bad_record || ost_step_is_on(step, steps->line);
        *durable = counts ? step->id.step : -1;
    }
}

optstate_status ost_job_refuse_other_local(const optstate_job *job, ost_arena *scratch, optstate_error *error) {
    ost_save_record now;
    OST_TRY(ost_steps_read_local(scratch, job->folder, &now, &(bool){false}, error));
    if (now.order <= job->steps.local.order) {
        return OPTSTATE_OK;
    }
    return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                    "%s: another job has saved step %" PRId64
                    " of this run to its hosts since this one looked, so this "
                    "save is refused. Stop one of the two, or give each a folder of its own",
                    job->folder, now.step);
}

optstate_status optstate_job_begin_local_save(optstate_job *job, int64_t step, bool joins, optstate_run_step *name,
                                              optstate_error *error) {
    OST_REQUIRE(job && name && step >= 0, "a job, a step that is zero or more, and a place for the name", error);
    OST_REQUIRE(!joins || (job->begun.order && !job->has_ended && job->begun_step == step), "a save to join", error);
    optstate_status status = OPTSTATE_OK;
    ost_arena scratch = {0};
    ost_file lock = {0};
    ost_save_record record = job->begun;
    if (!joins) {
        OST_TRY_CLEANUP(ost_folder_create(job->folder, error));
        OST_TRY_CLEANUP(ost_job_lock(job, &scratch, &lock, error));
        OST_TRY_CLEANUP(ost_job_take_turn(job, &scratch, step, NULL, 0, true, &record, error));
    }
    job->begun_local = record;
    job->steps.last_order = record.order;
    *name = spell(&(local_name){step, record.order, ost_line_branch_at(record.line, step), run_of(job)});
cleanup:
    ost_lock_release(&lock);
    ost_arena_release(&scratch);
    return status;
}

void optstate_job_choose_local_reuse(const optstate_job *job, const char *const *names, size_t count,
                                     const char **newest, const char **source) {
    int64_t orders[2] = {0};
    *newest = *source = NULL;
    for (size_t i = 0; i < count; i++) {
        local_name name;
        if (!parse(names[i], &name) || !is_on_line(job, &name) || name.step > job->base_step) {
            continue;
        }
        if (name.order > orders[0]) {
            *source = *newest;
            *newest = names[i];
            orders[1] = orders[0];
            orders[0] = name.order;
        } else if (name.order > orders[1]) {
            *source = names[i];
            orders[1] = name.order;
        }
    }
}

static optstate_status write_record(const optstate_job *job, ost_arena *scratch, optstate_error *error) {
    const char *path = ost_path_join(scratch, job->folder, OST_LOCAL_RECORD_NAME);
    const char *temporary = ost_path_join(scratch, job->folder, "." OST_LOCAL_RECORD_NAME);
    OST_NEED(path && temporary, error);
    OST_TRY(ost_save_record_write(path, temporary, &job->begun_local, error));
    return ost_folder_sync(job->folder, error);
}

static optstate_status commit_locked(optstate_job *job, ost_arena *scratch, optstate_error *error) {
    bool is_own = true;
    OST_TRY(ost_job_refuse_other_local(job, scratch, error));
    OST_TRY(ost_turn_take(job->folder, &job->turn, 0, &is_own, error));
    if (!is_own) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "%s: another job began to save there while this one saved to its hosts. Stop one of the two, "
                        "or give each a folder of its own",
                        job->folder);
    }
    /* The record may arrive although its write fails. */
    job->steps.local = job->begun_local;
    OST_TRY(write_record(job, scratch, error));
    job->base = job->begun_local;
    job->base_step = job->base.step;
    job->steps.line = job->base.line;
    job->steps.head_order = job->base.order;
    return OPTSTATE_OK;
}

optstate_status optstate_job_commit_local_save(optstate_job *job, optstate_error *error) {
    OST_REQUIRE(job && job->begun_local.order, "a job that has begun a local save", error);
    ost_arena scratch = {0};
    ost_file lock = {0};
    optstate_status status = ost_job_lock(job, &scratch, &lock, error);
    status = status == OPTSTATE_OK ? commit_locked(job, &scratch, error) : status;
    ost_lock_release(&lock);
    ost_arena_release(&scratch);
    return status;
}
