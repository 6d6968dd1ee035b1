/* Removing a run's old checkpoints and abandoned saves. */
#include <fcntl.h>
#include <string.h>
#include <time.h>

#include "formats/registry.h"
#include "io/folder.h"
#include "optstate/save.h"
#include "run/steps.h"

#define DEFAULT_IDLE_SECONDS 3600

typedef struct step_folder {
    const char *path;
    const char *mark;
    ost_file_info mark_info;
} step_folder;

/* The mark is an empty file that repeats the folder's name, so a copy under another name does not count as ours. */
static optstate_status locate(ost_arena *arena, const char *folder, const optstate_run_step *step, step_folder *found,
                              optstate_error *error) {
    found->path = ost_path_join(arena, folder, step->name);
    found->mark = ost_path_join(arena, found->path, ost_arena_printf(arena, ".managed-%s", step->name));
    OST_NEED(found->mark, error);
    return OPTSTATE_OK;
}

static optstate_status begin(ost_arena *arena, const char *folder, int64_t step, optstate_error *error) {
    const optstate_run_step named = optstate_run_step_of(step);
    step_folder found;
    OST_TRY(locate(arena, folder, &named, &found, error));
    OST_TRY(ost_folder_create(found.path, error));
    /* Truncating renews its time, so that a new try at this step is not taken for an abandoned one. */
    ost_file mark = {0};
    OST_TRY(ost_file_open(found.mark, O_WRONLY | O_CREAT | O_TRUNC, &mark, error));
    ost_file_close(&mark);
    return OPTSTATE_OK;
}

optstate_status optstate_run_begin(const char *folder, int64_t step, optstate_error *error) {
    if (!folder || !*folder || step < 0) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "a run needs a folder, and steps that are zero or more");
    }
    ost_arena arena = {0};
    const optstate_status status = begin(&arena, folder, step, error);
    ost_arena_release(&arena);
    return status;
}

typedef struct pruning {
    ost_arena arena;
    const char *folder; /* resolved */
    optstate_prune_options options;
    int64_t saved_step;
    int whole_kept;
} pruning;

/* A symbolic link leads to what some other run wrote. */
static optstate_status is_managed(pruning *run, step_folder *step, bool *managed, optstate_error *error) {
    const char *resolved = NULL;
    ost_file_info info;
    *managed = false;
    OST_TRY(ost_path_info(step->path, &info, error));
    if (info.is_folder) {
        OST_TRY(ost_path_info(step->mark, &step->mark_info, error));
        OST_TRY(ost_path_resolve(&run->arena, step->path, &resolved, error));
        *managed = step->mark_info.is_regular && strcmp(resolved, step->path) == 0;
    }
    return OPTSTATE_OK;
}

/* The mark goes last, so that a removal which is cut short is finished by a later call. */
static optstate_status remove_step(pruning *run, const step_folder *step, optstate_error *error) {
    ost_value *left = NULL;
    OST_TRY(optstate_save_remove(step->path, error));
    OST_TRY(ost_path_remove(step->mark, error));
    OST_TRY(ost_folder_list(&run->arena, step->path, &left, error));
    return left->count ? OPTSTATE_OK : ost_path_remove(step->path, error);
}

static optstate_status remove_if_idle(pruning *run, const step_folder *step, optstate_error *error) {
    ost_value *names = NULL;
    OST_TRY(ost_folder_list(&run->arena, step->path, &names, error));
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    for (size_t i = 0; i < names->count; i++) {
        const char *path = ost_path_join(&run->arena, step->path, names->keys[i]->text);
        ost_file_info info;
        OST_NEED(path, error);
        OST_TRY(ost_path_info(path, &info, error));
        const double idle = (double)now.tv_sec + (double)(now.tv_nsec - info.modified_ns) * 1e-9;
        if (info.exists && idle < run->options.idle_seconds) {
            return OPTSTATE_OK;
        }
    }
    return remove_step(run, step, error);
}

static optstate_status count_if_whole(pruning *run, const step_folder *step, optstate_error *error) {
    optstate_error cause;
    const optstate_status status = ost_step_check(step->path, false, NULL, &cause);
    run->whole_kept += status == OPTSTATE_OK;
    return status == OPTSTATE_IO || status == OPTSTATE_NO_MEMORY ? OST_FAIL(error, status, "%s", cause.message)
                                                                 : OPTSTATE_OK;
}

/* Called newest first, so nothing finished goes before `keep` newer ones were seen to be whole. */
static optstate_status prune_step(pruning *run, const optstate_run_step *named, optstate_error *error) {
    step_folder step;
    bool managed = false;
    OST_TRY(locate(&run->arena, run->folder, named, &step, error));
    OST_TRY(is_managed(run, &step, &managed, error));
    if (!managed) {
        return OPTSTATE_OK;
    }
    const char *manifest = ost_path_join(&run->arena, step.path, ost_format_default()->commit_file);
    ost_file_info info;
    OST_NEED(manifest, error);
    OST_TRY(ost_path_info(manifest, &info, error));
    const bool is_past = named->step <= run->saved_step;
    if (!info.exists) {
        return is_past ? remove_step(run, &step, error) : remove_if_idle(run, &step, error);
    }
    const optstate_prune_options *options = &run->options;
    const bool is_counted = options->keep && is_past;
    const bool is_milestone = options->keep_every && named->step % options->keep_every == 0;
    if (is_counted && run->whole_kept >= options->keep && !is_milestone) {
        return remove_step(run, &step, error);
    }
    OST_TRY(is_counted && run->whole_kept < options->keep ? count_if_whole(run, &step, error) : OPTSTATE_OK);
    /* Without a manifest that can be read, a sweep cannot tell the checkpoint's files from abandoned ones. */
    optstate_error cause;
    const optstate_status status = optstate_save_sweep(step.path, is_past ? 0 : options->idle_seconds, &cause);
    return status == OPTSTATE_IO || status == OPTSTATE_NO_MEMORY ? OST_FAIL(error, status, "%s", cause.message)
                                                                 : OPTSTATE_OK;
}

static optstate_status prune(pruning *run, const char *folder, optstate_error *error) {
    ost_steps steps;
    OST_TRY(ost_steps_list(&run->arena, folder, &steps, error));
    OST_TRY(ost_path_resolve(&run->arena, folder, &run->folder, error));
    for (size_t i = 0; i < steps.count; i++) {
        OST_TRY(prune_step(run, &steps.items[i], error));
    }
    return OPTSTATE_OK;
}

optstate_status optstate_run_prune(const char *folder, int64_t saved_step, const optstate_prune_options *options,
                                   optstate_error *error) {
    pruning run = {.options = options ? *options : (optstate_prune_options){0}, .saved_step = saved_step};
    if (run.options.keep < 0 || run.options.keep_every < 0 || !(run.options.idle_seconds >= 0)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "keep, keep_every and idle_seconds must not be negative");
    }
    run.options.idle_seconds = run.options.idle_seconds > 0 ? run.options.idle_seconds : DEFAULT_IDLE_SECONDS;
    const optstate_status status = prune(&run, folder, error);
    ost_arena_release(&run.arena);
    return status;
}
