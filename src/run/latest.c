/* Choosing the step to resume. */
#include <inttypes.h>

#include "io/folder.h"
#include "run/health.h"
#include "run/steps.h"

#define MOST_STEPS_NAMED 20

typedef struct search {
    ost_steps steps;
    const optstate_latest_options *options;
    const char *first_cause; /* of those that ruled out a finished step */
    bool met_not_finite;
    bool met_abandoned;
} search;

static optstate_status warn(search *run, const char *text, optstate_error *error) {
    OST_NEED(text, error);
    if (run->options->warn) {
        run->options->warn(run->options->warn_context, text);
    }
    return OPTSTATE_OK;
}

static optstate_status rule_out(search *run, const char *path, const char *what, const char *cause,
                                optstate_error *error) {
    ost_arena *arena = &run->steps.arena;
    OST_NEED(run->first_cause = run->first_cause ? run->first_cause : ost_arena_strdup(arena, cause), error);
    return warn(run, ost_arena_printf(arena, "skipping %s, which is %s: %s", path, what, cause), error);
}

static optstate_status refuse_unreachable(const char *path, optstate_error *error) {
    return OST_FAIL(error, OPTSTATE_IO,
                    "%s is a link that leads nowhere, so that step is out of reach; mount or restore what it points "
                    "to, or remove the link to go on without it",
                    path);
}

static optstate_status judge(search *run, const ost_step *step, bool *is_usable, optstate_error *error) {
    ost_arena *arena = &run->steps.arena;
    const bool is_on_line = ost_step_is_on(step, run->steps.line);
    const bool is_export = ost_step_is_export(step, run->steps.line);
    const bool is_abandoned = !is_on_line && !is_export && step->was_committed && !step->has_bad_record;
    run->met_abandoned |= is_abandoned;
    if (is_abandoned || (is_export && !step->has_own_name)) {
        return OPTSTATE_OK;
    }
    const char *path = ost_path_join(arena, run->steps.folder, step->id.name);
    OST_NEED(path, error);
    if (step->is_unreachable) {
        return refuse_unreachable(path, error);
    }
    if (step->has_bad_record) {
        return rule_out(run, path, "damaged", "the record of the save that it continues cannot be read", error);
    }
    ost_health health;
    OST_TRY(ost_health_check(path, &run->steps, step, run->options, &health, error));
    const char *cause = health.cause.message;
    if (health.condition == OST_STEP_UNFINISHED) {
        return step->was_committed
                   ? rule_out(run, path, "damaged", cause, error)
                   : warn(run, ost_arena_printf(arena, "skipping %s, an unfinished save: %s", path, cause), error);
    }
    if (is_export) {
        return warn(run, ost_arena_printf(arena, "skipping %s, which this run's manager did not save", path), error);
    }
    if (health.condition == OST_STEP_DAMAGED || health.condition == OST_STEP_NOT_FINITE) {
        run->met_not_finite |= health.condition == OST_STEP_NOT_FINITE;
        return rule_out(run, path, health.condition == OST_STEP_DAMAGED ? "damaged" : "not finite", cause, error);
    }
    *is_usable = is_on_line; /* a save that was committed just now is on none yet */
    return health.condition == OST_STEP_UNCHECKED
               ? warn(run, ost_arena_printf(arena, "%s could not be checked: %s", path, cause), error)
               : OPTSTATE_OK;
}

static optstate_status refuse_to_start_afresh(const search *run, optstate_error *error) {
    const char *folder = run->steps.folder;
    if (!run->first_cause && !run->options->before) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "%s has held a checkpoint, but none is within reach; restore one, or move the steps that are "
                        "left away to start afresh",
                        folder);
    }
    return OST_FAIL(error, OPTSTATE_CORRUPT,
                    "every checkpoint in %s is damaged%s%s; restore one from a copy, %sor move them away to start "
                    "afresh%s%s",
                    folder, run->met_not_finite ? " or not finite" : "", run->met_abandoned ? " or abandoned" : "",
                    run->met_not_finite || run->met_abandoned ? "choose one with resume(state, step=N), " : "",
                    run->first_cause ? "\n" : "", run->first_cause ? run->first_cause : "");
}

/* After a rollback the last save need not be the highest. If its token is not in sight, it may be behind any link. */
static optstate_status refuse_hidden_head(ost_steps *steps, optstate_error *error) {
    const ost_step *last = ost_steps_begun_last(steps);
    for (size_t i = 0; last && i < steps->count; i++) {
        if (steps->items[i].is_unreachable && steps->items[i].has_own_name) {
            ost_step_paths link;
            ost_step_paths paths;
            ost_file_info token;
            OST_TRY(ost_step_locate(&steps->arena, steps->folder, &steps->items[i].id, &link, error));
            OST_TRY(ost_step_locate(&steps->arena, steps->folder, &last->id, &paths, error));
            OST_TRY(ost_path_info(paths.token, &token, error));
            return token.exists ? OPTSTATE_OK : refuse_unreachable(link.folder, error);
        }
    }
    return OPTSTATE_OK;
}

static optstate_status find_latest(search *run, const char *folder, optstate_run_step *latest, optstate_error *error) {
    const optstate_run_step *before = run->options->before;
    const ost_steps *steps = &run->steps;
    OST_TRY(ost_steps_read(folder, &run->steps, error));
    OST_TRY(refuse_hidden_head(&run->steps, error));
    if (steps->has_bad_local && !before) {
        OST_TRY(warn(
            run,
            ost_arena_printf(&run->steps.arena, "%s/%s is damaged, so later steps on the hosts' own disks are not used",
                             folder, OST_LOCAL_RECORD_NAME),
            error));
    }
    for (size_t i = 0; i < steps->count; i++) {
        bool is_usable = false;
        if (!before || ost_steps_order(before, &steps->items[i].id) < 0) {
            OST_TRY(judge(run, &steps->items[i], &is_usable, error));
        }
        if (is_usable) {
            *latest = steps->items[i].id;
            return OPTSTATE_OK;
        }
    }
    if (!run->first_cause && !before && (steps->local.order || steps->has_bad_local)) {
        return OST_FAIL(
            error, OPTSTATE_CORRUPT,
            "the run in %s has saved only to its hosts' own disks, and no step is within reach here; resume "
            "with `local=` on those hosts, or remove %s from it to start afresh",
            folder, OST_LOCAL_RECORD_NAME);
    }
    if (run->first_cause || before || steps->has_held_a_step) {
        return refuse_to_start_afresh(run, error);
    }
    return steps->count ? OPTSTATE_OK : ost_steps_refuse_lone_checkpoint(folder, error);
}

optstate_status optstate_run_latest(const char *folder, const optstate_latest_options *options,
                                    optstate_run_step *latest, optstate_error *error) {
    OST_REQUIRE(latest, "a step to fill in", error);
    const optstate_latest_options defaults = {0};
    search run = {.options = options ? options : &defaults};
    optstate_run_step found = {.step = -1}; /* `latest` may be the same as `before` */
    const optstate_status status = find_latest(&run, folder, &found, error);
    *latest = found;
    ost_arena_release(&run.steps.arena);
    return status;
}

static bool can_be_chosen(const ost_steps *steps, const ost_step *step) {
    return step->was_committed || step->is_unreachable ||
           (step->branch == OST_BRANCH_FOREIGN && !ost_step_is_export(step, steps->line));
}

static optstate_status find_step(ost_steps *steps, int64_t number, optstate_run_step *found, optstate_error *error) {
    const ost_step *chosen = NULL;
    for (size_t i = 0; i < steps->count; i++) {
        const ost_step *step = &steps->items[i];
        if (step->id.step == number && can_be_chosen(steps, step) && (!chosen || step->has_own_name)) {
            chosen = step;
        }
    }
    if (chosen) {
        const char *path = ost_path_join(&steps->arena, steps->folder, chosen->id.name);
        OST_NEED(path, error);
        *found = chosen->id;
        return chosen->is_unreachable ? refuse_unreachable(path, error) : OPTSTATE_OK;
    }
    ost_error_set(error, OPTSTATE_BAD_ARGUMENT, "%s has no finished step %" PRId64, steps->folder, number);
    for (size_t i = 0, named = 0; i < steps->count && named < MOST_STEPS_NAMED; i++) {
        if (can_be_chosen(steps, &steps->items[i])) {
            ost_error_append(error, "%s %" PRId64, named++ ? "," : "; its highest are", steps->items[i].id.step);
        }
    }
    return OPTSTATE_BAD_ARGUMENT;
}

optstate_status optstate_run_find(const char *folder, int64_t step, optstate_run_step *found, optstate_error *error) {
    OST_REQUIRE(found, "a step to fill in", error);
    *found = (optstate_run_step){.step = -1};
    ost_steps steps = {0};
    optstate_status status = ost_steps_read(folder, &steps, error);
    status = status == OPTSTATE_OK ? find_step(&steps, step, found, error) : status;
    ost_arena_release(&steps.arena);
    return status;
}
