#include "run/line.h"

#include <string.h>

#include "codecs/json.h"
#include "io/folder.h"

int64_t ost_line_branch_at(ost_line line, int64_t step) {
    for (size_t i = line.count; i-- > 0;) {
        if (line.segments[i].first_step <= step) {
            return line.segments[i].branch;
        }
    }
    return OST_BRANCH_NONE;
}

optstate_status ost_line_fork(ost_arena *arena, ost_line base, int64_t first_step, int64_t branch, ost_line *line,
                              optstate_error *error) {
    ost_segment *segments = OST_NEW(arena, ost_segment, base.count + 1);
    OST_NEED(segments, error);
    size_t count = 0;
    for (; count < base.count && base.segments[count].first_step < first_step; count++) {
        segments[count] = base.segments[count];
    }
    segments[count] = (ost_segment){first_step, branch};
    *line = (ost_line){segments, count + 1};
    return OPTSTATE_OK;
}

static bool parse_segments(const ost_value *pairs, ost_segment *segments) {
    for (size_t i = 0; i < ost_value_count(pairs); i++) {
        int64_t pair[2];
        int count = 0;
        if (!ost_value_as_ints(pairs->items[i], pair, 2, &count) || count != 2 ||
            pair[0] <= (i ? segments[i - 1].first_step : -1)) {
            return false;
        }
        segments[i] = (ost_segment){pair[0], pair[1]};
    }
    return ost_value_count(pairs) > 0;
}

optstate_status ost_save_record_read(ost_arena *arena, const char *path, ost_save_record *record,
                                     optstate_error *error) {
    ost_value *root = NULL;
    OST_TRY(ost_json_read(arena, path, &root, error));
    const ost_value *pairs = ost_map_get(root, "line");
    ost_segment *segments = OST_NEW(arena, ost_segment, ost_value_count(pairs) + 1);
    OST_NEED(segments, error);
    const ost_save_record found = {
        .order = ost_value_int_or(ost_map_get(root, "order"), 0),
        .step = ost_value_int_or(ost_map_get(root, "step"), -1),
        .continues = ost_value_int_or(ost_map_get(root, "continues"), -1),
        .last_unrecorded = ost_value_int_or(ost_map_get(root, "last_unrecorded"), -1),
        .line = {segments, ost_value_count(pairs)},
        .replaces = ost_value_as_string(ost_map_get(root, "replaces")),
        .time = ost_value_number_or(ost_map_get(root, "time"), 0),
        .metrics = ost_map_get(root, "metrics"),
    };
    if (found.order <= 0 || found.order > INT64_MAX / 2 || !found.replaces ||
        !ost_value_is(found.metrics, OPTSTATE_MAP) || !parse_segments(pairs, segments)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: this is not the record of a save", path);
    }
    *record = found;
    return OPTSTATE_OK;
}

static ost_value *record_value(ost_arena *arena, const ost_save_record *record) {
    ost_value *root = ost_value_new(arena, OPTSTATE_MAP);
    ost_value *pairs = ost_value_new(arena, OPTSTATE_LIST);
    bool fits = ost_map_set(arena, root, "order", ost_value_int(arena, record->order)) &&
                ost_map_set(arena, root, "step", ost_value_int(arena, record->step)) &&
                ost_map_set(arena, root, "continues", ost_value_int(arena, record->continues)) &&
                ost_map_set(arena, root, "line", pairs) &&
                ost_map_set(arena, root, "last_unrecorded", ost_value_int(arena, record->last_unrecorded)) &&
                ost_map_set(arena, root, "replaces", ost_value_string(arena, record->replaces)) &&
                ost_map_set(arena, root, "time", ost_value_float(arena, record->time)) &&
                ost_map_set(arena, root, "metrics", record->metrics);
    for (size_t i = 0; fits && i < record->line.count; i++) {
        const int64_t pair[] = {record->line.segments[i].first_step, record->line.segments[i].branch};
        fits = ost_list_append(arena, pairs, ost_value_ints(arena, OPTSTATE_LIST, pair, 2));
    }
    return fits ? root : NULL;
}

optstate_status ost_save_record_write(const char *path, const char *draft, const ost_save_record *record,
                                      optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    ost_arena scratch = {0};
    ost_buffer text = {0};
    const ost_value *root = record_value(&scratch, record);
    OST_NEED_CLEANUP(root, error);
    ost_json_write(&text, root, 0);
    ost_buffer_text(&text, "\n");
    OST_TRY_CLEANUP(ost_buffer_check(&text, error));
    status = ost_file_store_whole(path, draft, text.data, text.size, error);
cleanup:
    ost_buffer_release(&text);
    ost_arena_release(&scratch);
    return status;
}
