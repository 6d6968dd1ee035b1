#include "run/retention.h"

#include <math.h>
#include <stdlib.h>
#include <time.h>

#include "io/folder.h"
#include "optstate/save.h"
#include "run/health.h"

#define DEFAULT_IDLE_SECONDS 3600

typedef struct pruning {
    ost_arena scratch;
    ost_steps *steps;
    optstate_prune_options options;
    int64_t saved_step;
    ost_step **own; /* the finished steps of the line that may go, highest first */
    size_t own_count;
} pruning;

/* The mark goes last, so that a removal which is cut short is finished by a later call. */
static optstate_status remove_step(pruning *run, ost_step *step, optstate_error *error) {
    ost_step_paths paths;
    ost_file_info info;
    OST_TRY(ost_step_locate(&run->scratch, run->steps->folder, &step->id, &paths, error));
    OST_TRY(ost_path_info(paths.folder, &info, error));
    if (info.exists) {
        OST_TRY(optstate_save_remove(paths.folder, error));
        OST_TRY(ost_path_remove(paths.token, error));
        OST_TRY(ost_path_remove(paths.begun, error));
        OST_TRY(ost_path_remove(paths.mark, error));
        ost_folder_remove_if_empty(paths.folder);
    }
    step->is_removed = true;
    return OPTSTATE_OK;
}

static optstate_status is_idle(pruning *run, const char *folder, bool *idle, optstate_error *error) {
    ost_value *names = NULL;
    OST_TRY(ost_folder_list(&run->scratch, folder, &names, error));
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    *idle = true;
    for (size_t i = 0; i < names->count && *idle; i++) {
        const char *path = ost_path_join(&run->scratch, folder, names->keys[i]->text);
        ost_file_info info;
        OST_NEED(path, error);
        OST_TRY(ost_path_info(path, &info, error));
        const double seconds = (double)now.tv_sec + (double)(now.tv_nsec - info.modified_ns) * 1e-9;
        *idle = !info.exists || seconds >= run->options.idle_seconds;
    }
    return OPTSTATE_OK;
}

/* Removes what killed saves have left in the step's folder. */
static optstate_status sweep(pruning *run, ost_step *step, optstate_error *error) {
    ost_step_paths paths;
    ost_file_info folder;
    ost_file_info commit;
    OST_TRY(ost_step_locate(&run->scratch, run->steps->folder, &step->id, &paths, error));
    OST_TRY(ost_path_info(paths.folder, &folder, error));
    OST_TRY(ost_file_stat(paths.commit, &commit, error));
    step->is_removed = !folder.exists;
    bool is_over = step->id.step <= run->saved_step;
    OST_TRY(is_over || step->is_removed ? OPTSTATE_OK : is_idle(run, paths.folder, &is_over, error));
    if (!is_over || step->is_removed) {
        return OPTSTATE_OK;
    }
    if (!step->was_committed && !commit.exists) {
        return remove_step(run, step, error);
    }
    /* Without a manifest that can be read, a sweep cannot tell the checkpoint's files from the others. One that has
     * appeared since the folder was read is another job's. */
    optstate_error cause;
    const optstate_status status =
        step->was_committed && commit.exists ? optstate_save_sweep(paths.folder, 0, &cause) : OPTSTATE_OK;
    if (status == OPTSTATE_IO || status == OPTSTATE_NO_MEMORY) {
        return OST_FAIL(error, status, "%s", cause.message);
    }
    step->is_swept = true;
    return OPTSTATE_OK;
}

static optstate_status check(pruning *run, ost_step *step, ost_step_condition *condition, optstate_error *error) {
    const char *path = ost_path_join(&run->scratch, run->steps->folder, step->id.name);
    OST_NEED(path, error);
    ost_health health;
    OST_TRY(ost_health_check(path, NULL, NULL, &(optstate_latest_options){0}, &health, error));
    *condition = health.condition;
    step->is_not_finite = health.condition == OST_STEP_NOT_FINITE;
    return OPTSTATE_OK;
}

/* A damaged step among them stays too, and nothing older goes before `keep` were seen to be whole. */
static optstate_status protect_newest(pruning *run, optstate_error *error) {
    int whole = 0;
    bool has_healthy = false;
    for (size_t i = 0; i < run->own_count && (whole < run->options.keep || !has_healthy); i++) {
        ost_step *step = run->own[i];
        const bool is_needed = whole < run->options.keep;
        ost_step_condition condition = OST_STEP_NOT_FINITE;
        OST_TRY(is_needed || !step->is_not_finite ? check(run, step, &condition, error) : OPTSTATE_OK);
        step->is_protected |= is_needed || condition == OST_STEP_WHOLE;
        whole += condition == OST_STEP_WHOLE || condition == OST_STEP_NOT_FINITE;
        has_healthy |= condition == OST_STEP_WHOLE;
    }
    return OPTSTATE_OK;
}

typedef struct scored_step {
    double score; /* the lowest is the best */
    ost_step *step;
} scored_step;

static int compare_scores(const void *first, const void *second) {
    const scored_step *a = first;
    const scored_step *b = second;
    return a->score != b->score ? (a->score < b->score ? -1 : 1) : ost_steps_order(&b->step->id, &a->step->id);
}

static optstate_status protect_best(pruning *run, optstate_error *error) {
    scored_step *scored = OST_NEW(&run->scratch, scored_step, run->own_count);
    OST_NEED(scored, error);
    size_t count = 0;
    for (size_t i = 0; i < run->own_count; i++) {
        const double value =
            ost_value_number_or(ost_map_get(run->own[i]->record.metrics, run->options.best_metric), NAN);
        if (!isnan(value) && !run->own[i]->is_not_finite) {
            scored[count++] = (scored_step){run->options.best_is_highest ? -value : value, run->own[i]};
        }
    }
    qsort(scored, count, sizeof *scored, compare_scores);
    for (size_t i = 0, kept = 0; i < count && kept < (size_t)run->options.keep_best; i++) {
        ost_step_condition condition = OST_STEP_DAMAGED;
        OST_TRY(check(run, scored[i].step, &condition, error));
        scored[i].step->is_protected |= condition == OST_STEP_WHOLE;
        kept += condition == OST_STEP_WHOLE;
    }
    return OPTSTATE_OK;
}

static optstate_status remove_old_steps(pruning *run, optstate_error *error) {
    const optstate_prune_options *options = &run->options;
    const ost_steps *steps = run->steps;
    OST_NEED(run->own = OST_NEW(&run->scratch, ost_step *, steps->count + 1), error);
    bool has_surplus = false;
    for (size_t i = 0; i < steps->count; i++) {
        ost_step *step = &steps->items[i];
        if (step->branch >= OST_BRANCH_UNRECORDED && step->was_committed && !step->is_link && !step->is_removed &&
            step->id.step <= run->saved_step && ost_step_is_on(step, steps->line)) {
            step->is_protected = options->keep_every && step->id.step % options->keep_every == 0;
            has_surplus |= !step->is_protected && run->own_count >= (size_t)options->keep;
            run->own[run->own_count++] = step;
        }
    }
    if (!has_surplus) {
        return OPTSTATE_OK;
    }
    OST_TRY(protect_newest(run, error));
    OST_TRY(options->keep_best ? protect_best(run, error) : OPTSTATE_OK);
    for (size_t i = 0; i < run->own_count; i++) {
        OST_TRY(run->own[i]->is_protected ? OPTSTATE_OK : remove_step(run, run->own[i], error));
    }
    return OPTSTATE_OK;
}

static optstate_status prune(pruning *run, optstate_error *error) {
    for (size_t i = 0; i < run->steps->count; i++) {
        ost_step *step = &run->steps->items[i];
        /* A save without a record leaves no sign that it was begun. */
        const bool may_have_leftovers = step->has_begun || !step->record.order || step->id.step == run->saved_step;
        if (step->is_marked && !step->is_link && !step->is_swept && may_have_leftovers) {
            OST_TRY(sweep(run, step, error));
        }
    }
    return run->options.keep ? remove_old_steps(run, error) : OPTSTATE_OK;
}

optstate_status ost_steps_prune(ost_steps *steps, int64_t saved_step, const optstate_prune_options *options,
                                optstate_error *error) {
    pruning run = {
        .steps = steps, .options = options ? *options : (optstate_prune_options){0}, .saved_step = saved_step};
    if (run.options.keep < 0 || run.options.keep_every < 0 || run.options.keep_best < 0 ||
        !(run.options.idle_seconds >= 0)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "keep, keep_every, keep_best and idle_seconds must not be negative");
    }
    OST_REQUIRE(!run.options.keep_best || run.options.best_metric, "a best_metric with keep_best", error);
    run.options.idle_seconds = run.options.idle_seconds > 0 ? run.options.idle_seconds : DEFAULT_IDLE_SECONDS;
    const optstate_status status = prune(&run, error);
    ost_arena_release(&run.scratch);
    size_t left = 0;
    for (size_t i = 0; i < steps->count; i++) {
        if (!steps->items[i].is_removed) {
            steps->items[left++] = steps->items[i];
        }
    }
    steps->count = left;
    return status;
}

optstate_status optstate_run_prune(const char *folder, int64_t saved_step, const optstate_prune_options *options,
                                   optstate_error *error) {
    ost_steps steps = {0};
    optstate_status status = ost_steps_read(folder, &steps, error);
    status = status == OPTSTATE_OK ? ost_steps_prune(&steps, saved_step, options, error) : status;
    ost_arena_release(&steps.arena);
    return status;
}
