#include "formats/registry.h"
#include "io/folder.h"
#include "run/steps.h"

typedef struct search {
    ost_arena arena;
    const char *folder;
    const optstate_latest_options *options;
    const char *first_damage;
} search;

static optstate_status warn(search *run, const char *text, optstate_error *error) {
    OST_NEED(text, error);
    if (run->options->warn) {
        run->options->warn(run->options->warn_context, text);
    }
    return OPTSTATE_OK;
}

/* Whether a save was ever finished there, whatever has become of its files since. */
static optstate_status is_finished(ost_arena *arena, const char *path, bool *finished, optstate_error *error) {
    const ost_format *format = NULL;
    ost_bid bid = OST_BID_NO;
    OST_TRY(ost_format_of_path(path, &format, &bid, error));
    *finished = bid >= OST_BID_YES;
    if (format && format->commit_file) {
        const char *commit = ost_path_join(arena, path, format->commit_file);
        ost_file_info info;
        OST_NEED(commit, error);
        OST_TRY(ost_path_info(commit, &info, error));
        *finished = info.exists;
    }
    return OPTSTATE_OK;
}

static optstate_status judge(search *run, const optstate_run_step *step, bool *is_usable, optstate_error *error) {
    ost_arena *arena = &run->arena;
    const char *path = ost_path_join(arena, run->folder, step->name);
    OST_NEED(path, error);
    optstate_error cause;
    const optstate_status status = ost_step_check(path, run->options->verify, &run->options->work, &cause);
    *is_usable = status == OPTSTATE_OK;
    if (*is_usable) {
        return OPTSTATE_OK;
    }
    /* These say nothing about the checkpoint, and going back a step for them would throw training away. */
    if (status == OPTSTATE_IO || status == OPTSTATE_NO_MEMORY || status == OPTSTATE_CANCELLED) {
        return OST_FAIL(error, status, "%s", cause.message);
    }
    bool finished = false;
    OST_TRY(is_finished(arena, path, &finished, error));
    if (!finished) {
        return warn(run, ost_arena_printf(arena, "skipping %s, an unfinished save: %s", path, cause.message), error);
    }
    /* It opens only with more from the user, such as a plan. */
    if (status == OPTSTATE_BAD_ARGUMENT) {
        *is_usable = true;
        return warn(run, ost_arena_printf(arena, "%s could not be checked: %s", path, cause.message), error);
    }
    OST_NEED(run->first_damage = run->first_damage ? run->first_damage : ost_arena_strdup(arena, cause.message), error);
    return warn(run, ost_arena_printf(arena, "skipping %s, which is damaged: %s", path, cause.message), error);
}

/* "None yet" would start the run afresh. A model folder is let through: a run may begin beside its first weights. */
static optstate_status refuse_lone_checkpoint(const char *folder, optstate_error *error) {
    const ost_format *format = NULL;
    ost_bid bid = OST_BID_NO;
    ost_file_info info;
    OST_TRY(ost_path_info(folder, &info, error));
    OST_TRY(info.exists ? ost_format_of_path(folder, &format, &bid, error) : OPTSTATE_OK);
    if (bid < OST_BID_YES || format->holds == OST_HOLDS_MODEL) {
        return OPTSTATE_OK;
    }
    return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                    "%s is itself a checkpoint (%s), with no numbered steps in it; load it by this path, or pass the "
                    "run's folder, which holds the steps",
                    folder, format->name);
}

static optstate_status find_latest(search *run, optstate_run_step *latest, optstate_error *error) {
    const optstate_run_step *before = run->options->before;
    ost_steps steps;
    OST_TRY(ost_steps_list(&run->arena, run->folder, &steps, error));
    for (size_t i = 0; i < steps.count; i++) {
        bool is_usable = false;
        if (!before || ost_steps_order(before, &steps.items[i]) < 0) {
            OST_TRY(judge(run, &steps.items[i], &is_usable, error));
        }
        if (is_usable) {
            *latest = steps.items[i];
            return OPTSTATE_OK;
        }
    }
    if (run->first_damage || before) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "every checkpoint in %s is damaged; restore one from a copy, or move them away to start "
                        "afresh%s%s",
                        run->folder, run->first_damage ? "\n" : "", run->first_damage ? run->first_damage : "");
    }
    return steps.count ? OPTSTATE_OK : refuse_lone_checkpoint(run->folder, error);
}

optstate_status optstate_run_latest(const char *folder, const optstate_latest_options *options,
                                    optstate_run_step *latest, optstate_error *error) {
    if (!latest) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "optstate_run_latest needs a step to fill in");
    }
    const optstate_latest_options defaults = {0};
    search run = {.folder = folder, .options = options ? options : &defaults};
    optstate_run_step found = {.step = -1}; /* `latest` may be the same as `before` */
    const optstate_status status = find_latest(&run, &found, error);
    *latest = found;
    ost_arena_release(&run.arena);
    return status;
}
