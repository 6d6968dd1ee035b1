/* Beginning and ending a run's saves.
 *
 * The save that was begun last has a token in its folder, and whoever begins the next takes it away. So a job that
 * still finds its token knows the run's folder without reading it again. */
#include "run/job.h"

#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <time.h>

#include "base/alloc.h"
#include "base/checked.h"
#include "io/folder.h"
#include "run/retention.h"

#define LOCK_NAME ".optstate-run.lock"
#define LARGEST_TOKEN_BYTES 64

optstate_status optstate_job_open(const char *folder, optstate_job **job, optstate_error *error) {
    OST_REQUIRE(folder && *folder && job, "the path of a run's folder, and a job to fill in", error);
    OST_NEED(*job = ost_calloc(1, sizeof **job), error);
    optstate_status status = OPTSTATE_OK;
    optstate_job *made = *job;
    made->base_step = -1;
    OST_TRY_CLEANUP(ost_path_absolute(&made->arena, folder, &folder, error));
    OST_NEED_CLEANUP(made->folder = ost_arena_strdup(&made->arena, folder), error);
    OST_TRY_CLEANUP(ost_turn_look(made->folder, &made->turn, error));
    status = ost_steps_read(made->folder, &made->steps, error);
cleanup:
    if (status != OPTSTATE_OK) {
        optstate_job_close(made);
        *job = NULL;
    }
    return status;
}

void optstate_job_close(optstate_job *job) {
    if (job) {
        ost_arena_release(&job->steps.arena);
        ost_arena_release(&job->arena);
        ost_free(job);
    }
}

/* Copies, since reading the folder again releases the originals. */
static optstate_status take_base(optstate_job *job, ost_save_record base, int64_t step, optstate_error *error) {
    OST_NEED(
        base.line.segments = ost_arena_copy(&job->arena, base.line.segments, base.line.count * sizeof(ost_segment)),
        error);
    OST_NEED(!base.metrics || (base.metrics = ost_value_copy(&job->arena, base.metrics)), error);
    job->base = base;
    job->base_step = step;
    return OPTSTATE_OK;
}

optstate_status optstate_job_continue(optstate_job *job, const char *name, optstate_error *error) {
    OST_REQUIRE(job && name, "a job and the name of a step", error);
    optstate_local_step local;
    if (optstate_job_takes_local(job, name, &local)) {
        return take_base(job, (ost_save_record){local.order, .line = job->steps.line}, local.step, error);
    }
    const ost_step *step = ost_steps_find(&job->steps, name);
    if (!step) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "%s had no step %s when this job looked; if another job is saving there, stop one of the two",
                        job->folder, name);
    }
    ost_save_record base = step->record;
    if (!base.order) {
        static const ost_segment unrecorded = {0, OST_BRANCH_UNRECORDED};
        const bool is_abandoned = step->branch == OST_BRANCH_UNRECORDED && !ost_step_is_on(step, job->steps.line);
        base.line = is_abandoned ? (ost_line){&unrecorded, 1} : job->steps.line;
    }
    return take_base(job, base, step->id.step, error);
}

static optstate_status locate(ost_arena *arena, const char *folder, int64_t step, ost_step_paths *paths,
                              optstate_error *error) {
    const optstate_run_step id = optstate_run_step_of(step);
    return ost_step_locate(arena, folder, &id, paths, error);
}

optstate_status ost_job_lock(const optstate_job *job, ost_arena *scratch, ost_file *lock, optstate_error *error) {
    const char *path = ost_path_join(scratch, job->folder, LOCK_NAME);
    OST_NEED(path, error);
    return ost_lock_acquire(path, lock, error);
}

/* Without a sync: a token matters only while its job lives. */
static optstate_status write_small_file(const char *path, const char *text, optstate_error *error) {
    ost_file file = {0};
    OST_NEED(text, error);
    if (optstate_path_is_url(path)) {
        return ost_file_store(path, text, strlen(text), error);
    }
    OST_TRY(ost_file_open(path, O_WRONLY | O_CREAT | O_TRUNC, &file, error));
    const optstate_status status = ost_file_write(&file, 0, text, strlen(text), error);
    ost_file_close(&file);
    return status;
}

static const char *token_of(ost_arena *arena, const ost_save_record *record) {
    return ost_arena_printf(arena, "%" PRId64 "\n", record->order);
}

static optstate_status find_token(const optstate_job *job, ost_arena *scratch, bool *is_held, optstate_error *error) {
    ost_step_paths paths;
    const char *own = token_of(scratch, &job->begun);
    OST_NEED(own, error);
    OST_TRY(locate(scratch, job->folder, job->begun_step, &paths, error));
    const char *found = NULL;
    size_t size = 0;
    optstate_error cause;
    const optstate_status status = ost_file_slurp(scratch, paths.token, LARGEST_TOKEN_BYTES, &found, &size, &cause);
    *is_held = status == OPTSTATE_OK && strcmp(found, own) == 0;
    return status == OPTSTATE_IO || status == OPTSTATE_NO_MEMORY ? OST_FAIL(error, status, "%s", cause.message)
                                                                 : OPTSTATE_OK;
}

static void continue_own_save(optstate_job *job) {
    job->base = job->begun;
    job->base_step = job->begun_step;
}

static optstate_status refuse_second_job(const optstate_job *job, const ost_steps *now, optstate_error *error) {
    for (size_t i = 0; i < now->count; i++) {
        const ost_step *step = &now->items[i];
        const bool is_new_commit = step->record.order > job->steps.head_order && step->record.order != job->begun.order;
        if (is_new_commit || step->last_order > job->steps.last_order) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "%s: another job has saved %s there since this one looked, so this save is refused. Stop "
                            "one of the two, or give each a folder of its own; ost.save can put this state elsewhere",
                            job->folder, step->id.name);
        }
    }
    return OPTSTATE_OK;
}

static optstate_status look_again(optstate_job *job, optstate_error *error) {
    ost_steps now = {0};
    optstate_status status = ost_steps_read(job->folder, &now, error);
    status = status == OPTSTATE_OK ? refuse_second_job(job, &now, error) : status;
    if (status != OPTSTATE_OK) {
        ost_arena_release(&now.arena);
        return status;
    }
    if (!job->has_ended && job->begun.order && now.head_order == job->begun.order) {
        continue_own_save(job);
    }
    now.last_order = OST_MAX(now.last_order, job->steps.last_order);
    ost_arena_release(&job->steps.arena);
    job->steps = now;
    return OPTSTATE_OK;
}

static optstate_status refuse_to_overtake(const optstate_job *job, int64_t number, optstate_error *error) {
    int64_t reached = job->steps.local.order ? job->steps.local.step : -1;
    for (size_t i = 0; i < job->steps.count && job->steps.items[i].id.step > reached; i++) {
        const ost_step *step = &job->steps.items[i];
        if ((step->was_committed && !ost_step_is_export(step, job->steps.line)) ||
            (step->is_unreachable && step->has_own_name)) {
            reached = step->id.step;
        }
    }
    if (reached < number) {
        return OPTSTATE_OK;
    }
    return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                    "%s holds a run that has reached step %" PRId64
                    ", and this job has loaded nothing from it, so it may not save step %" PRId64
                    ". Call resume first, give this job a folder of its own, or move those steps%s away",
                    job->folder, reached, number, job->steps.local.order ? " and " OST_LOCAL_RECORD_NAME : "");
}

/* A branch goes on only if no save can have gone on from the base before. A local save that was killed leaves no trace
 * here, so a run's first has a branch of its own, and after that so has each job. */
static optstate_status choose_line(optstate_job *job, int64_t number, bool is_only_local, ost_save_record *record,
                                   optstate_error *error) {
    const ost_steps *steps = &job->steps;
    const bool has_local = steps->local.order || steps->has_bad_local;
    const bool is_own = job->base.order == job->begun.order || job->base.order == job->begun_local.order;
    const bool is_highest = !has_local && (!steps->count || steps->items[0].id.step <= job->base_step);
    if (job->base.order && job->base.order == steps->last_order && (is_own || is_highest) && number >= job->base_step &&
        (has_local || !is_only_local)) {
        record->line = job->base.line;
        return OPTSTATE_OK;
    }
    const int64_t first_step = OST_MIN(job->base_step, number - 1) + 1;
    return ost_line_fork(&job->arena, job->base.line, first_step, record->order, &record->line, error);
}

static optstate_status make_record(optstate_job *job, int64_t number, const optstate_metric *metrics, size_t count,
                                   ost_save_record *record, optstate_error *error) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    /* The clock keeps an order from being used twice after steps were deleted. Nothing needs it to be right. */
    *record = (ost_save_record){
        .order = OST_MAX(job->steps.last_order + 1, (int64_t)now.tv_sec * 1000000 + now.tv_nsec / 1000),
        .step = number,
        .continues = job->base_step,
        .last_unrecorded = -1,
        .replaces = "",
        .time = (double)now.tv_sec + (double)now.tv_nsec * 1e-9,
    };
    for (size_t i = 0; i < job->steps.count && record->last_unrecorded < 0; i++) {
        const ost_step *step = &job->steps.items[i];
        record->last_unrecorded = step->branch == OST_BRANCH_UNRECORDED && step->was_committed ? step->id.step : -1;
    }
    const bool inherits = !count && number == job->base_step && job->base.metrics;
    OST_NEED(record->metrics = inherits ? job->base.metrics : ost_value_new(&job->arena, OPTSTATE_MAP), error);
    for (size_t i = 0; i < count; i++) {
        OST_REQUIRE(metrics[i].name, "a name for each metric", error);
        ost_value *value = ost_value_float(&job->arena, metrics[i].value);
        OST_NEED(ost_map_set(&job->arena, record->metrics, metrics[i].name, value), error);
    }
    return OPTSTATE_OK;
}

static optstate_status take_token(const optstate_job *job, ost_arena *scratch, optstate_error *error) {
    const ost_step *holder = ost_steps_begun_last(&job->steps);
    if (holder) {
        ost_step_paths paths;
        OST_TRY(ost_step_locate(scratch, job->folder, &holder->id, &paths, error));
        OST_IGNORE(ost_path_remove(paths.token, NULL)); /* a step that was made read-only must not stop the run */
    }
    return OPTSTATE_OK;
}

optstate_status ost_job_take_turn(optstate_job *job, ost_arena *scratch, int64_t number, const optstate_metric *metrics,
                                  size_t count, bool is_only_local, ost_save_record *record, optstate_error *error) {
    bool holds_token = false;
    OST_TRY(ost_job_refuse_other_local(job, scratch, error));
    OST_IGNORE(job->has_ended ? find_token(job, scratch, &holds_token, NULL) : OPTSTATE_OK); /* a look tells too */
    OST_TRY(holds_token ? OPTSTATE_OK : look_again(job, error));
    OST_TRY(job->base_step < 0 ? refuse_to_overtake(job, number, error) : OPTSTATE_OK);
    OST_TRY(make_record(job, number, metrics, count, record, error));
    OST_TRY(choose_line(job, number, is_only_local, record, error));
    OST_TRY(ost_turn_take(job->folder, &job->turn, record->order, &holds_token, error));
    if (!holds_token) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "%s: another job has begun to save there since this one looked, so this save is refused. Stop "
                        "one of the two, or give each a folder of its own; ost.save can put this state elsewhere",
                        job->folder);
    }
    return OPTSTATE_OK;
}

static optstate_status begin_locked(optstate_job *job, ost_arena *scratch, int64_t number,
                                    const optstate_metric *metrics, size_t count, optstate_error *error) {
    const optstate_run_step id = optstate_run_step_of(number);
    ost_save_record record;
    ost_step_paths paths;
    OST_TRY(ost_job_take_turn(job, scratch, number, metrics, count, false, &record, error));
    OST_TRY(ost_step_locate(scratch, job->folder, &id, &paths, error));
    OST_TRY(ost_step_commit(&job->arena, &paths, &record.replaces, error));
    OST_TRY(take_token(job, scratch, error));

    job->has_ended = false;
    job->begun = record;
    job->begun_step = number;
    job->first_order = job->first_order ? job->first_order : record.order;
    job->steps.last_order = record.order;
    ost_step *step = ost_steps_add(&job->steps, &id);
    OST_NEED(step, error);
    OST_TRY(ost_folder_create(paths.folder, error));
    OST_TRY(step->has_landed ? ost_path_rename(paths.begun, paths.mark, error) : OPTSTATE_OK);
    OST_TRY(ost_save_record_write(paths.begun, NULL, &record, error));
    return write_small_file(paths.token, token_of(scratch, &record), error);
}

optstate_status optstate_job_begin_save(optstate_job *job, int64_t step, const optstate_metric *metrics,
                                        size_t metric_count, optstate_error *error) {
    OST_REQUIRE(job && (metrics || !metric_count), "a job, and the metrics that it counts", error);
    OST_REQUIRE(step >= 0, "a step that is zero or more", error);
    optstate_status status = OPTSTATE_OK;
    ost_arena scratch = {0};
    ost_file lock = {0};
    OST_TRY_CLEANUP(ost_folder_create(job->folder, error));
    OST_TRY_CLEANUP(ost_job_lock(job, &scratch, &lock, error));
    status = begin_locked(job, &scratch, step, metrics, metric_count, error);
cleanup:
    ost_lock_release(&lock);
    ost_arena_release(&scratch);
    return status;
}

/* Where one step is kept there is no second copy, and a step that is kept beside it must not share its files. */
void optstate_job_choose_reuse(const optstate_job *job, const optstate_prune_options *options,
                               optstate_run_step *newest, optstate_run_step *source, bool *is_own) {
    const ost_step *found[2] = {0};
    for (size_t i = 0, count = 0; i < job->steps.count && count < OST_COUNT_OF(found); i++) {
        const ost_step *step = &job->steps.items[i];
        if (step->id.step < job->begun_step && step->was_committed && ost_step_is_on(step, job->begun.line)) {
            found[count++] = step;
        }
    }
    if (options && options->keep == 1) {
        found[1] = options->keep_every || options->keep_best ? NULL : found[0];
    }
    *newest = found[0] ? found[0]->id : (optstate_run_step){-1};
    *source = found[1] ? found[1]->id : (optstate_run_step){-1};
    *is_own = found[1] && found[1]->record.order >= job->first_order;
}

static optstate_status end_locked(optstate_job *job, ost_arena *scratch, const optstate_prune_options *options,
                                  optstate_error *error) {
    const optstate_run_step id = optstate_run_step_of(job->begun_step);
    ost_step_paths paths;
    bool has_landed = false;
    OST_TRY(ost_step_locate(scratch, job->folder, &id, &paths, error));
    OST_TRY(ost_step_has_landed(scratch, &paths, &job->begun, &has_landed, error));
    if (!has_landed) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s: no save has been committed there since this one began",
                        paths.folder);
    }
    bool holds_token = false;
    OST_TRY(find_token(job, scratch, &holds_token, error));
    OST_TRY(holds_token ? ost_turn_take(job->folder, &job->turn, 0, &holds_token, error) : OPTSTATE_OK);
    if (!holds_token) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "%s: another job began to save there while this one saved %s, which it may replace or abandon. "
                        "Stop one of the two, or give each a folder of its own",
                        job->folder, id.name);
    }
    ost_step *step = ost_steps_add(&job->steps, &id);
    OST_NEED(step, error);
    OST_TRY(ost_path_rename(paths.begun, paths.mark, error));
    *step = (ost_step){.id = id,
                       .record = job->begun,
                       .branch = ost_line_branch_at(job->begun.line, id.step),
                       .last_order = job->begun.order,
                       .has_own_name = true,
                       .is_link = step->is_link,
                       .is_marked = true,
                       .was_committed = true};
    job->steps.line = job->begun.line;
    job->steps.head_order = job->begun.order;
    job->has_ended = true;
    continue_own_save(job);
    return ost_steps_prune(&job->steps, id.step, options, error);
}

optstate_status optstate_job_end_save(optstate_job *job, const optstate_prune_options *options, optstate_error *error) {
    OST_REQUIRE(job && job->begun.order && !job->has_ended, "a job that has begun a save", error);
    ost_arena scratch = {0};
    ost_file lock = {0};
    optstate_status status = ost_job_lock(job, &scratch, &lock, error);
    status = status == OPTSTATE_OK ? end_locked(job, &scratch, options, error) : status;
    ost_lock_release(&lock);
    ost_arena_release(&scratch);
    return status;
}

optstate_status optstate_run_begin(const char *folder, int64_t step, optstate_error *error) {
    if (!folder || !*folder || step < 0) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "a run needs a folder, and steps that are zero or more");
    }
    optstate_status status = OPTSTATE_OK;
    ost_arena scratch = {0};
    ost_step_paths paths;
    OST_TRY_CLEANUP(locate(&scratch, folder, step, &paths, error));
    OST_TRY_CLEANUP(ost_folder_create(paths.folder, error));
    /* Truncating renews its time, so that a new try at this step is not taken for one that was given up. */
    OST_TRY_CLEANUP(write_small_file(paths.mark, "", error));
    status = ost_path_remove(paths.begun, error);
cleanup:
    ost_arena_release(&scratch);
    return status;
}
