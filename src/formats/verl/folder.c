/* Knowing a role, a step and a run by their files. */
#include <string.h>

#include "codecs/text_file.h"
#include "formats/verl/verl.h"
#include "io/folder.h"

#define MOST_TRACKER_BYTES 4096

static const char *const KINDS[OST_VERL_FILE_KINDS] = {"model", "optim", "extra_state"};

const char *ost_verl_file_name(ost_arena *arena, ost_verl_file kind, int ranks, int rank) {
    return ost_arena_printf(arena, "%s_world_size_%d_rank_%d.pt", KINDS[kind], ranks, rank);
}

bool ost_verl_parse_name(const char *name, ost_verl_file *kind, int *ranks, int *rank) {
    for (int i = 0; i < OST_VERL_FILE_KINDS; i++) {
        int numbers[2];
        if (ost_starts_with(name, KINDS[i]) &&
            ost_match_numbers("_world_size_#_rank_#.pt", name + strlen(KINDS[i]), numbers) && numbers[1] < numbers[0]) {
            *kind = (ost_verl_file)i;
            *ranks = numbers[0];
            *rank = numbers[1];
            return true;
        }
    }
    return false;
}

bool ost_verl_has_rank_files(const ost_value *entries) {
    bool found = false;
    for (size_t i = 0; !found && i < ost_value_count(entries); i++) {
        ost_verl_file kind;
        int ranks = 0, rank = 0;
        found = ost_verl_parse_name(entries->keys[i]->text, &kind, &ranks, &rank);
    }
    return found;
}

/* `entries` is NULL for what is no folder. */
static optstate_status list_inside(ost_arena *arena, const char *folder, const char *name, ost_value **entries,
                                   optstate_error *error) {
    const char *path = ost_path_join(arena, folder, name);
    ost_file_info info;
    *entries = NULL;
    OST_NEED(path, error);
    OST_TRY(ost_path_info(path, &info, error));
    return info.is_folder ? ost_folder_list(arena, path, entries, error) : OPTSTATE_OK;
}

optstate_status ost_verl_list_roles(ost_arena *arena, const char *folder, const ost_value *entries, ost_value **roles,
                                    optstate_error *error) {
    static const char *const names[] = {OST_VERL_ACTOR, "critic"};
    OST_NEED(*roles = ost_value_new(arena, OPTSTATE_MAP), error);
    for (size_t i = 0; i < OST_COUNT_OF(names); i++) {
        ost_value *inner = NULL;
        OST_TRY(ost_map_get(entries, names[i]) ? list_inside(arena, folder, names[i], &inner, error) : OPTSTATE_OK);
        const bool is_role = inner && (ost_verl_has_rank_files(inner) || ost_map_get(inner, OST_VERL_FSDP_CONFIG));
        OST_NEED(!is_role || ost_map_set(arena, *roles, names[i], inner), error);
    }
    return OPTSTATE_OK;
}

optstate_status ost_verl_read_tracker(ost_arena *arena, const char *run, int *step, optstate_error *error) {
    const char *path = ost_path_join(arena, run, OST_VERL_TRACKER), *text = NULL;
    ost_file_info info;
    size_t size = 0;
    *step = -1;
    OST_NEED(path, error);
    OST_TRY(ost_path_info(path, &info, error));
    if (!info.exists) {
        return OPTSTATE_OK;
    }
    OST_TRY(ost_text_read(arena, path, MOST_TRACKER_BYTES, &text, &size, error));
    text += strspn(text, " \t\r\n");
    const size_t digits = strspn(text, "0123456789");
    const char *number = ost_arena_copy(arena, text, digits);
    OST_NEED(number, error);
    if (text[digits + strspn(text + digits, " \t\r\n")] || !ost_match_numbers("#", number, step)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "%s does not hold the number of a step; pass the step's folder, or write its number there",
                        path);
    }
    return OPTSTATE_OK;
}

optstate_status ost_verl_step_of(ost_arena *arena, const char *folder, int *step, const char **run,
                                 optstate_error *error) {
    OST_TRY(ost_path_resolve(arena, folder, run, error));
    for (int level = 0; level < 2; level++) {
        const char *name = ost_path_name(arena, *run);
        OST_NEED(name && (*run = ost_path_parent(arena, *run)), error);
        if (ost_match_numbers(OST_VERL_STEP "#", name, step)) {
            return OPTSTATE_OK;
        }
    }
    *step = -1;
    return OPTSTATE_OK;
}

static bool is_step_name(const char *name) {
    int step = 0;
    return ost_match_numbers(OST_VERL_STEP "#", name, &step);
}

const char *ost_verl_second_step(const ost_value *entries) {
    for (size_t i = 0, steps = 0; i < ost_value_count(entries); i++) {
        if (is_step_name(entries->keys[i]->text) && steps++) {
            return entries->keys[i]->text;
        }
    }
    return NULL;
}

static optstate_status probe_step(ost_arena *scratch, const char *path, const ost_value *entries, ost_bid *bid,
                                  optstate_error *error) {
    ost_value *roles = NULL;
    OST_NEED(path, error);
    OST_TRY(ost_verl_list_roles(scratch, path, entries, &roles, error));
    *bid = roles->count || ost_verl_has_rank_files(entries) ? OST_BID_YES : OST_BID_NO;
    return OPTSTATE_OK;
}

/* Megatron has a tracker file of the same name, and verl's own engine for Megatron has such steps too. */
optstate_status ost_verl_probe(ost_arena *scratch, const ost_input *input, ost_bid *bid, optstate_error *error) {
    const ost_value *entries = input->entries;
    *bid = OST_BID_NO;
    OST_TRY(entries ? probe_step(scratch, input->path, entries, bid, error) : OPTSTATE_OK);
    for (size_t i = 0; !*bid && ost_map_get(entries, OST_VERL_TRACKER) && i < entries->count; i++) {
        const char *name = entries->keys[i]->text;
        ost_value *inner = NULL;
        OST_TRY(is_step_name(name) ? list_inside(scratch, input->path, name, &inner, error) : OPTSTATE_OK);
        OST_TRY(inner ? probe_step(scratch, ost_path_join(scratch, input->path, name), inner, bid, error)
                      : OPTSTATE_OK);
    }
    return OPTSTATE_OK;
}

/* A save writes each role's rank files and then its fsdp_config.json, then the data loader, and last the tracker. */
optstate_status ost_verl_find_cut(ost_arena *scratch, const ost_saved_folder *folder, ost_cut *cut,
                                  optstate_error *error) {
    const char *run = NULL;
    int step = -1, tracked = -1;
    OST_TRY(ost_verl_step_of(scratch, folder->input->path, &step, &run, error));
    const optstate_status status = step >= 0 ? ost_verl_read_tracker(scratch, run, &tracked, error) : OPTSTATE_OK;
    OST_TRY(status == OPTSTATE_CORRUPT ? OPTSTATE_OK : status);
    if (tracked >= 0 && step > tracked) {
        *cut = (ost_cut){
            ost_arena_printf(scratch, OST_VERL_TRACKER ", which verl writes last, still names step %d", tracked), true};
        OST_NEED(cut->cause, error);
    }
    static const char *const late_entries[] = {OST_VERL_FSDP_CONFIG, "critic", OST_VERL_DATA, "data_0.pt"};
    /* The critic's old saves may be removed sooner than the actor's. */
    const bool has_ended = ost_map_get(folder->input->entries, OST_VERL_DATA);
    for (size_t i = 0; !cut->cause && !has_ended && i < OST_COUNT_OF(late_entries); i++) {
        if (ost_map_get(folder->peer, late_entries[i]) && !ost_map_get(folder->input->entries, late_entries[i])) {
            *cut = (ost_cut){ost_arena_printf(scratch, "it lacks %s, which %s has", late_entries[i], folder->peer_name),
                             true};
            OST_NEED(cut->cause, error);
        }
    }
    return OPTSTATE_OK;
}
