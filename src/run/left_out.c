#include "run/left_out.h"

#include <string.h>

#include "formats/registry.h"
#include "io/folder.h"
#include "io/listings.h"

#define MOST_NAMES 200
#define MOST_NAMES_ALIKE 8
#define LINE_BYTES 500

typedef struct census {
    ost_state *state;
    const ost_format *format;
    const ost_carried *carried;
    const char *heading;
    ost_arena arena;
    ost_value *alike; /* for each name without its digits, how many were named */
    size_t named;
    size_t unnamed;
    ost_buffer line;
} census;

static optstate_status end_line(census *run, optstate_error *error) {
    OST_TRY(ost_buffer_check(&run->line, error));
    OST_TRY(run->line.size ? ost_state_warn(run->state, error, "%s: %s", run->heading, run->line.data) : OPTSTATE_OK);
    ost_buffer_truncate(&run->line, 0);
    return OPTSTATE_OK;
}

static optstate_status add_name(census *run, const char *relative, bool is_folder, optstate_error *error) {
    char pattern[LINE_BYTES] = {0};
    for (size_t from = 0, to = 0; relative[from] && to + 1 < sizeof pattern; from++) {
        pattern[to] = relative[from];
        to += relative[from] < '0' || relative[from] > '9';
        pattern[to] = '\0';
    }
    const int64_t alike = ost_value_int_or(ost_map_get(run->alike, pattern), 0);
    if (alike == MOST_NAMES_ALIKE || run->named == MOST_NAMES) {
        run->unnamed++;
        return OPTSTATE_OK;
    }
    run->named++;
    OST_NEED(ost_map_set(&run->arena, run->alike, pattern, ost_value_int(&run->arena, alike + 1)), error);
    OST_TRY(run->line.size + strlen(relative) > LINE_BYTES ? end_line(run, error) : OPTSTATE_OK);
    ost_buffer_printf(&run->line, "%s%s%s", run->line.size ? ", " : "", relative, is_folder ? "/" : "");
    return OPTSTATE_OK;
}

static optstate_status count_folder(census *run, const char *relative, optstate_error *error);

static optstate_status count_entry(census *run, ost_arena *scratch, const char *relative, optstate_error *error) {
    const char *path = ost_path_join(scratch, run->state->files_read->location, relative);
    OST_NEED(path, error);
    if (ost_format_is_mark(run->format, relative)) {
        return OPTSTATE_OK;
    }
    const bool is_read = ost_open_log_has(run->state->files_read, relative);
    const bool is_opened = run->carried && ost_open_log_has(&run->carried->opened, relative);
    ost_file_info info = {0};
    const optstate_status status = ost_path_info(path, &info, error);
    OST_TRY(is_read || is_opened ? status : OPTSTATE_OK); /* one that cannot be examined is named all the same */
    if (info.is_folder && (is_read || is_opened)) {
        return count_folder(run, relative, error);
    }
    /* What lies in the model's own folder goes to the top of an export. */
    const char *name = run->state->hf_folder && strchr(relative, '/') ? strrchr(relative, '/') + 1 : relative;
    const bool is_carried =
        is_opened && (ost_map_get(run->carried->written, relative) || ost_map_get(run->carried->written, name));
    const bool is_dropped = run->carried && run->carried->target->holds == OST_HOLDS_MODEL &&
                            ost_format_place(run->format, relative) == OST_OWN_RUN;
    return (is_read && !is_dropped) || is_carried ? OPTSTATE_OK : add_name(run, relative, info.is_folder, error);
}

static optstate_status count_folder(census *run, const char *relative, optstate_error *error) {
    ost_arena arena = {0};
    ost_value *names = NULL;
    optstate_status status =
        ost_folder_list(&arena, ost_path_join(&arena, run->state->files_read->location, relative), &names, error);
    for (size_t i = 0; status == OPTSTATE_OK && i < names->count; i++) {
        status = count_entry(run, &arena, ost_path_join(&arena, relative, names->keys[i]->text), error);
    }
    ost_arena_release(&arena);
    return status;
}

optstate_status ost_warn_of_left_out_files(ost_state *state, const ost_carried *carried, const char *heading,
                                           optstate_error *error) {
    if (!state->files_read) {
        return OPTSTATE_OK;
    }
    optstate_status status = OPTSTATE_OK;
    census run = {state, ost_format_named(state->format), carried, heading};
    run.alike = ost_value_new(&run.arena, OPTSTATE_MAP);
    ost_listings_keep();
    OST_NEED_CLEANUP(run.alike && !(carried && carried->opened.failed), error);
    OST_TRY_CLEANUP(count_folder(&run, "", error));
    if (run.unnamed) {
        ost_buffer_printf(&run.line, " and %zu more", run.unnamed);
    }
    status = end_line(&run, error);
cleanup:
    ost_listings_release();
    ost_buffer_release(&run.line);
    ost_arena_release(&run.arena);
    return status;
}
