/* From the folder that was passed to its roles, and what the trainer keeps beside them. */
#include <string.h>

#include "formats/hf/hf.h"
#include "formats/verl/reader.h"
#include "io/folder.h"
#include "training/build.h"
#include "training/remainder.h"

static optstate_status follow_tracker(ost_state *state, ost_input *step, optstate_error *error) {
    ost_arena *arena = &state->arena;
    const char *run = step->path;
    int number = 0;
    OST_TRY(ost_verl_read_tracker(arena, run, &number, error));
    const char *name = ost_arena_printf(arena, OST_VERL_STEP "%d", number);
    OST_NEED(step->path = ost_path_join(arena, run, name), error);
    if (!ost_map_get(step->entries, name)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "%s/" OST_VERL_TRACKER
                        " names %s, which is missing; pass the folder of another step. "
                        "`optstate ls` lists them",
                        run, name);
    }
    ost_value *entries = NULL;
    OST_TRY(ost_folder_list(arena, step->path, &entries, error));
    step->entries = entries;
    return OPTSTATE_OK;
}

static optstate_status read_data(ost_state *state, const ost_input *step, ost_value *facts, optstate_error *error) {
    ost_arena *arena = &state->arena;
    for (size_t i = 0; i < step->entries->count; i++) {
        const char *name = step->entries->keys[i]->text;
        int rank = -1;
        if (strcmp(name, OST_VERL_DATA) != 0 && !ost_match_numbers(OST_VERL_RANK_DATA, name, &rank)) {
            continue;
        }
        ost_torch_file file;
        OST_TRY(ost_torch_load(state, ost_path_join(arena, step->path, name), &file, error));
        if (rank < 0) {
            OST_NEED(ost_map_set(arena, facts, "data", file.root), error);
            continue;
        }
        ost_value *by_rank = ost_map_branch(arena, facts, "rank_data");
        OST_NEED(ost_map_put(arena, by_rank, ost_value_int(arena, rank), file.root), error);
        by_rank->per_rank = true;
    }
    return OPTSTATE_OK;
}

static optstate_status describe_model(const ost_verl_reader *role, optstate_error *error) {
    ost_state *state = role->state;
    ost_value *adapter = NULL;
    /* Early releases saved the adapter again, with its whole config. */
    const bool has_adapter = ost_verl_count_adapters(role->weights) > 0;
    OST_TRY(has_adapter
                ? ost_hf_read_config(role->arena, role->path, "lora_adapter/" OST_HF_ADAPTER_CONFIG, &adapter, error)
                : OPTSTATE_OK);
    if (has_adapter && !adapter) {
        OST_TRY(ost_verl_adapter_config(role->arena, role->weights, ost_map_get(role->facts, "lora"), &adapter, error));
    }
    state->hf_config = role->config;
    state->hf_adapter_config = adapter;
    state->hf_folder = role->config ? ost_path_join(role->arena, role->path, OST_VERL_HF_FOLDER) : NULL;
    OST_NEED(state->hf_folder || !role->config, error);
    return OPTSTATE_OK;
}

/* `name` is NULL for the first. */
static optstate_status read_role(ost_state *state, const ost_input *folder, const char *name, optstate_error *error) {
    ost_arena *arena = &state->arena;
    ost_verl_reader role = {state, arena, .path = folder->path, .entries = folder->entries};
    role.prefix = name ? ost_arena_printf(arena, "%s/", name) : "";
    role.root = name ? ost_map_branch(arena, state->root, name) : state->root;
    OST_NEED(role.path && role.prefix && role.root, error);
    const optstate_status status = ost_verl_read_role(&role, error);
    ost_arena_release(&role.scratch);
    OST_TRY(status);
    if (!name) {
        state->layout.ranks = state->layout.dp = role.ranks;
    }
    const bool is_chosen = !name || (folder->model && ost_starts_with(folder->model, role.prefix));
    return is_chosen ? describe_model(&role, error) : OPTSTATE_OK;
}

static optstate_status read_roles(ost_state *state, const ost_input *step, optstate_error *error) {
    ost_arena *arena = &state->arena;
    ost_value *roles = NULL;
    OST_TRY(ost_verl_list_roles(arena, step->path, step->entries, &roles, error));
    if (!ost_map_get(roles, OST_VERL_ACTOR)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "%s lacks the actor's FSDP files, which max_actor_ckpt_to_keep may have removed; pass another "
                        "step%s",
                        step->path, roles->count ? ", or this one's critic folder" : "");
    }
    for (size_t i = 0; i < roles->count; i++) {
        const char *name = roles->keys[i]->text;
        const ost_input folder = {ost_path_join(arena, step->path, name), roles->items[i], .model = step->model};
        OST_TRY(read_role(state, &folder, i ? name : NULL, error));
    }
    return OPTSTATE_OK;
}

/* verl takes the step from the folder's name. */
static optstate_status read_step_number(ost_state *state, const char *folder, optstate_error *error) {
    const char *run = NULL;
    int step = -1;
    OST_TRY(ost_verl_step_of(&state->arena, folder, &step, &run, error));
    OST_NEED(step < 0 || ost_map_set(&state->arena, ost_state_trainer(state), "global_steps",
                                     ost_value_int(&state->arena, step)),
             error);
    return OPTSTATE_OK;
}

optstate_status ost_verl_read(ost_state *state, const ost_input *input, optstate_error *error) {
    ost_arena *arena = &state->arena;
    ost_input step = *input;
    ost_value *roles = NULL, *remainder = NULL;
    OST_TRY(ost_verl_list_roles(arena, input->path, input->entries, &roles, error));
    const bool is_run = !roles->count && !ost_verl_has_rank_files(input->entries);
    OST_TRY(is_run ? follow_tracker(state, &step, error) : OPTSTATE_OK);
    OST_TRY(ost_remainder_read(state, step.path, &remainder, error));
    const bool is_role = ost_verl_has_rank_files(step.entries);
    OST_TRY(is_role ? read_role(state, &step, NULL, error) : read_roles(state, &step, error));
    ost_value *facts = ost_tree_find(state->root, OST_VERL_FACTS);
    const char *folder = is_role ? (is_run ? "supervised run" : "role") : is_run ? "run" : "step";
    OST_NEED(ost_map_set(arena, facts, "folder", ost_value_string(arena, folder)), error);
    OST_TRY(read_data(state, &step, facts, error));
    OST_TRY(read_step_number(state, step.path, error));
    state->keeps_model_order = true;
    return ost_remainder_put_back(state, remainder, error);
}
