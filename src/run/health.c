#include "run/health.h"

#include "formats/registry.h"
#include "io/folder.h"
#include "io/listings.h"
#include "optstate/check.h"
#include "run/cut.h"
#include "run/verify.h"
#include "state/planner.h"
#include "state/state.h"

typedef struct file_probe {
    ost_arena *arena;
    ost_value *seen; /* the sources, by address */
    ost_source_reader reader;
} file_probe;

/* A file's last byte can be read only if it is there, is the one that the metadata means, and is not cut short. */
static optstate_status probe_source(void *context, const ost_piece *piece, optstate_error *error) {
    file_probe *probe = context;
    const ost_source *source = piece->source;
    const bool was_just_listed = source->store != NULL;
    if (source->kind != OST_SOURCE_FILE || was_just_listed || !source->size ||
        ost_map_get_int(probe->seen, (intptr_t)source)) {
        return OPTSTATE_OK;
    }
    ost_value *key = ost_value_int(probe->arena, (intptr_t)source);
    OST_NEED(ost_map_put(probe->arena, probe->seen, key, key), error);
    char last = 0;
    return ost_source_read(&probe->reader, source, source->size - 1, &last, 1, error);
}

static optstate_status probe_files(ost_state *state, optstate_error *error) {
    if (optstate_state_partial(state)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s", optstate_state_partial(state));
    }
    OST_TRY(ost_verify_not_hollow(state, error));
    file_probe probe = {.arena = &state->arena, .seen = ost_value_new(&state->arena, OPTSTATE_MAP)};
    OST_NEED(probe.seen, error);
    optstate_status status = OPTSTATE_OK;
    for (size_t i = 0; i < state->leaves->count && status == OPTSTATE_OK; i++) {
        const ost_tensor *tensor = ost_value_as_tensor(state->leaves->items[i]);
        if (tensor) {
            const ost_box whole = ost_tensor_box(tensor);
            status = ost_plan_overlaps(tensor, &whole, probe_source, &probe, error);
        }
    }
    ost_source_reader_close(&probe.reader);
    return status;
}

static optstate_status read_all(ost_state *state, const optstate_work_options *work, optstate_error *error) {
    optstate_verify_report report;
    OST_TRY(ost_verify_contents(state, work, &report, error));
    return report.damage->count ? OST_FAIL(error, OPTSTATE_CORRUPT, "%s", report.damage->items[0]->text) : OPTSTATE_OK;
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

/* These say nothing about the checkpoint, and going back a step for them would throw training away. */
static bool is_system_failure(optstate_status status) {
    return status == OPTSTATE_IO || status == OPTSTATE_NO_MEMORY || status == OPTSTATE_CANCELLED;
}

static optstate_status check_files(ost_state *state, const optstate_latest_options *options, ost_health *health) {
    const optstate_status status =
        options->verify ? read_all(state, &options->work, &health->cause) : probe_files(state, &health->cause);
    const char *name = NULL;
    if (optstate_state_health(state, &name) == OPTSTATE_HEALTH_NOT_FINITE && status == OPTSTATE_OK) {
        health->condition = OST_STEP_NOT_FINITE;
        ost_error_set(&health->cause, OPTSTATE_CORRUPT, "%s held NaN or infinity when it was saved",
                      name ? name : "a weight or an optimizer's state");
    }
    return status;
}

/* `state` is NULL where opening gave `status`. */
static optstate_status judge(ost_arena *scratch, const char *path, ost_state *state, optstate_status status,
                             const ost_cut *cut, const optstate_latest_options *options, ost_health *health,
                             optstate_error *error) {
    status = state && !cut->is_proved ? check_files(state, options, health) : status;
    if (is_system_failure(status)) {
        return OST_FAIL(error, status, "%s", health->cause.message);
    }
    if (cut->cause && (cut->is_proved || status == OPTSTATE_OK)) {
        health->condition = cut->is_proved ? OST_STEP_UNFINISHED : OST_STEP_UNCHECKED;
        ost_error_set(&health->cause, OPTSTATE_CORRUPT, "%s", cut->cause);
    } else if (status != OPTSTATE_OK) {
        bool finished = false;
        OST_TRY(is_finished(scratch, path, &finished, error));
        health->condition = !finished                         ? OST_STEP_UNFINISHED
                            : status == OPTSTATE_BAD_ARGUMENT ? OST_STEP_UNCHECKED
                                                              : OST_STEP_DAMAGED;
    }
    return OPTSTATE_OK;
}

optstate_status ost_health_check(const char *path, const ost_steps *steps, const ost_step *step,
                                 const optstate_latest_options *options, ost_health *health, optstate_error *error) {
    ost_arena scratch = {0};
    ost_state *state = NULL;
    ost_cut cut = {0};
    health->condition = OST_STEP_WHOLE;
    ost_listings_keep();
    const optstate_status opened = optstate_state_open(path, NULL, &state, &health->cause);
    optstate_status status =
        is_system_failure(opened) ? OPTSTATE_OK : ost_cut_find(&scratch, path, state, steps, step, &cut, error);
    status = status == OPTSTATE_OK ? judge(&scratch, path, state, opened, &cut, options, health, error) : status;
    ost_listings_release();
    optstate_state_close(state);
    ost_arena_release(&scratch);
    return status;
}
