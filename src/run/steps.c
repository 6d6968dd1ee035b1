#include "run/steps.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/words.h"
#include "formats/registry.h"
#include "io/folder.h"
#include "optstate/check.h"
#include "run/verify.h"
#include "state/planner.h"
#include "state/state.h"

optstate_run_step optstate_run_step_of(int64_t step) {
    optstate_run_step named = {.step = step};
    snprintf(named.name, sizeof named.name, "step-%08" PRId64, step);
    return named;
}

static bool is_step_ending(const char *ending) {
    const ost_format *format = ost_format_of_ending(ending);
    return !*ending || (format && format->step_endings && ost_is_among(ending, format->step_endings));
}

/* The step that a name such as checkpoint-500 or step_500.pt stands for, or -1. */
static int64_t step_in_name(const char *name) {
    static const char *const prefixes[] = {"", "step", "global_step", "checkpoint", "ckpt", "iter", NULL};
    const size_t start = strcspn(name, "0123456789");
    const bool has_separator = start > 1 && strchr("-_", name[start - 1]);
    char *end = NULL;
    errno = 0;
    const int64_t step = strtoll(name + start, &end, 10);
    char prefix[16] = {0};
    if (!name[start] || start >= sizeof prefix) {
        return -1;
    }
    memcpy(prefix, name, start - has_separator);
    const bool fits = errno == 0 && ost_is_among(prefix, prefixes) && is_step_ending(end);
    return fits ? step : -1;
}

int ost_steps_order(const optstate_run_step *a, const optstate_run_step *b) {
    return a->step != b->step ? (a->step > b->step ? -1 : 1) : strcmp(b->name, a->name);
}

static int compare_steps(const void *a, const void *b) {
    return ost_steps_order(a, b);
}

optstate_status ost_steps_list(ost_arena *arena, const char *folder, ost_steps *steps, optstate_error *error) {
    ost_file_info info;
    ost_value *names = NULL;
    *steps = (ost_steps){0};
    if (!folder || !*folder) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "the path of the run's folder is empty");
    }
    OST_TRY(ost_path_info(folder, &info, error));
    if (!info.exists) {
        return OPTSTATE_OK;
    }
    if (!info.is_folder) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s is not a folder; pass the one that holds the numbered steps",
                        folder);
    }
    OST_TRY(ost_folder_list(arena, folder, &names, error));
    OST_NEED(steps->items = OST_NEW(arena, optstate_run_step, names->count + 1), error);
    for (size_t i = 0; i < names->count; i++) {
        optstate_run_step *next = &steps->items[steps->count];
        next->step = step_in_name(names->keys[i]->text);
        if (next->step >= 0 && names->keys[i]->size < sizeof next->name) {
            memcpy(next->name, names->keys[i]->text, names->keys[i]->size + 1);
            steps->count++;
        }
    }
    qsort(steps->items, steps->count, sizeof *steps->items, compare_steps);
    return OPTSTATE_OK;
}

typedef struct file_probe {
    ost_arena *arena;
    ost_value *seen; /* the sources, by address */
    ost_source_reader reader;
} file_probe;

/* A file's last byte can be read only if it is there, is the one that the metadata means, and is not cut short. */
static optstate_status probe_source(void *context, const ost_piece *piece, optstate_error *error) {
    file_probe *probe = context;
    const ost_source *source = piece->source;
    if (source->kind != OST_SOURCE_FILE || !source->size || ost_map_get_int(probe->seen, (intptr_t)source)) {
        return OPTSTATE_OK;
    }
    ost_value *key = ost_value_int(probe->arena, (intptr_t)source);
    OST_NEED(ost_map_put(probe->arena, probe->seen, key, key), error);
    char last = 0;
    return ost_source_read(&probe->reader, source, source->size - 1, &last, 1, error);
}

static optstate_status probe_files(ost_state *state, optstate_error *error) {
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
    OST_TRY(optstate_verify(state, work, &report, error));
    return report.damage->count ? OST_FAIL(error, OPTSTATE_CORRUPT, "%s", report.damage->items[0]->text) : OPTSTATE_OK;
}

optstate_status ost_step_check(const char *path, bool verify, const optstate_work_options *work,
                               optstate_error *error) {
    ost_state *state = NULL;
    OST_TRY(optstate_state_open(path, NULL, &state, error));
    const optstate_status status = verify ? read_all(state, work, error) : probe_files(state, error);
    optstate_state_close(state);
    return status;
}
