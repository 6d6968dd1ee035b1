/* What `optstate ls` shows. */
#include "base/checked.h"
#include "io/folder.h"
#include "io/listings.h"
#include "run/health.h"
#include "run/steps.h"
#include "state/state.h"

typedef struct usage {
    uint64_t bytes;
    int64_t modified_ns; /* of the newest file */
} usage;

/* A link to a folder is followed only at the top, so the walk ends. */
static optstate_status measure(const char *path, bool is_top, usage *total, optstate_error *error) {
    ost_file_info link;
    ost_file_info info;
    OST_TRY(ost_link_info(path, &link, error));
    OST_TRY(ost_path_info(path, &info, error));
    total->bytes += info.is_regular ? info.size : 0;
    total->modified_ns = OST_MAX(total->modified_ns, info.is_regular ? info.modified_ns : 0);
    if (!(is_top ? info.is_folder : link.is_folder)) {
        return OPTSTATE_OK;
    }
    optstate_status status = OPTSTATE_OK;
    ost_arena scratch = {0};
    ost_value *names = NULL;
    OST_TRY_CLEANUP(ost_folder_list(&scratch, path, &names, error));
    for (size_t i = 0; i < names->count; i++) {
        const char *inner = ost_path_join(&scratch, path, names->keys[i]->text);
        OST_NEED_CLEANUP(inner, error);
        OST_TRY_CLEANUP(measure(inner, false, total, error));
    }
cleanup:
    ost_arena_release(&scratch);
    return status;
}

static const char *status_of(const ost_steps *steps, const ost_step *step, ost_step_condition condition) {
    if (condition == OST_STEP_DAMAGED || step->has_bad_record) {
        return "damaged";
    }
    return condition == OST_STEP_UNFINISHED ? "unfinished" : ost_step_is_on(step, steps->line) ? "whole" : "abandoned";
}

static optstate_status describe(ost_arena *arena, const ost_steps *steps, const ost_step *step,
                                const optstate_latest_options *options, ost_value *list, optstate_error *error) {
    const bool is_export = ost_step_is_export(step, steps->line);
    if (is_export && (!step->has_own_name || step->was_committed)) {
        return OPTSTATE_OK;
    }
    const char *path = ost_path_join(arena, steps->folder, step->id.name);
    OST_NEED(path, error);
    ost_health health = {.condition = OST_STEP_DAMAGED};
    OST_TRY(step->is_unreachable ? OPTSTATE_OK : ost_health_check(path, steps, step, options, &health, error));
    if (is_export && !step->is_unreachable && health.condition != OST_STEP_UNFINISHED) {
        return OPTSTATE_OK;
    }
    usage total = {0};
    OST_TRY(measure(path, true, &total, error));
    const ost_save_record *record = &step->record;
    const double seconds = record->order ? record->time : (double)total.modified_ns * 1e-9;
    ost_value *metrics = record->order ? ost_value_copy(arena, record->metrics) : ost_value_new(arena, OPTSTATE_MAP);
    ost_value *row = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(ost_map_set(arena, row, "step", ost_value_int(arena, step->id.step)) &&
                 ost_map_set(arena, row, "path", ost_value_string(arena, path)) &&
                 ost_map_set(arena, row, "status", ost_value_string(arena, status_of(steps, step, health.condition))) &&
                 ost_map_set(arena, row, "bytes", ost_value_int(arena, (int64_t)total.bytes)) &&
                 ost_map_set(arena, row, "time", ost_value_float(arena, seconds)) &&
                 ost_map_set(arena, row, "metrics", metrics) && ost_list_append(arena, list, row),
             error);
    OST_NEED(health.condition != OST_STEP_NOT_FINITE || ost_map_set(arena, row, "finite", ost_value_bool(arena, false)),
             error);
    return OPTSTATE_OK;
}

static optstate_status list_steps(ost_arena *arena, const ost_steps *steps, const optstate_latest_options *options,
                                  ost_value **list, optstate_error *error) {
    ost_file_info info;
    OST_TRY(ost_path_info(steps->folder, &info, error));
    if (!info.exists) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s does not exist; pass the folder that holds the steps",
                        steps->folder);
    }
    OST_TRY(steps->count ? OPTSTATE_OK : ost_steps_refuse_lone_checkpoint(steps->folder, error));
    OST_NEED(*list = ost_value_new(arena, OPTSTATE_LIST), error);
    for (size_t i = steps->count; i-- > 0;) {
        OST_TRY(describe(arena, steps, &steps->items[i], options, *list, error));
    }
    return OPTSTATE_OK;
}

optstate_status optstate_run_list(const char *folder, const optstate_latest_options *options, optstate_state *owner,
                                  optstate_value **steps, optstate_error *error) {
    OST_REQUIRE(owner && steps, "a state and a value to fill in", error);
    const optstate_latest_options defaults = {0};
    ost_steps found = {0};
    ost_listings_keep();
    optstate_status status = ost_steps_read(folder, &found, error);
    if (status == OPTSTATE_OK) {
        status = list_steps(&owner->arena, &found, options ? options : &defaults, steps, error);
    }
    ost_listings_release();
    ost_arena_release(&found.arena);
    return status;
}
