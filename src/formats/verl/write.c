/* The result is a role, a step or a run: whichever the source was, else whichever --like is, else a role. */
#include <string.h>

#include "formats/hf/write.h"
#include "formats/verl/writer.h"
#include "io/folder.h"
#include "training/edit/edits.h"
#include "training/layout/layout.h"
#include "training/remainder.h"

#define CRITIC "critic"

static const ost_value *facts_of(const ost_state *state) {
    return state ? ost_tree_find(state->root, OST_VERL_FACTS) : NULL;
}

/* --set may have made the map, but only a reader counts the ranks. */
static bool is_from_verl(const ost_value *facts) {
    return ost_map_get(facts, "ranks");
}

static bool ran_transformers_4(const ost_state *state) {
    const char *version = ost_value_as_string(ost_map_get(state->hf_config, "transformers_version"));
    return version && ost_starts_with(version, "4.");
}

/* verl's weights are the fp32 ones. A live model of transformers 4 has the names that it saves. */
optstate_status ost_verl_prepare(ost_state *state, const optstate_convert_options *options, optstate_error *error) {
    if (options->like && !is_from_verl(facts_of(options->like))) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "--like %s is no checkpoint of verl's FSDP engine; pass one that the new run saved",
                        options->like->path);
    }
    OST_TRY(ost_edit_for_framework(state, "verl", error));
    const ost_optimizer *optimizer = NULL;
    OST_TRY(ost_training_optimizer(state, &optimizer, error));
    if (!options->weights_from_master && ost_optimizer_has_masters(optimizer)) {
        OST_TRY(ost_edit_masters(state, error));
    }
    const bool is_own = is_from_verl(facts_of(state));
    const bool is_old = options->like ? ran_transformers_4(options->like) : is_own && ran_transformers_4(state);
    if ((is_old && !options->like) || !ost_map_get(state->root, OST_MODEL)) {
        return OPTSTATE_OK;
    }
    const ost_value *config = NULL;
    OST_TRY(ost_model_config(state, &config, error));
    state->hf_config = config || !options->like ? state->hf_config : options->like->hf_config;
    const ost_layout_target target = {is_old ? OST_LAYOUT_HF : OST_LAYOUT_LIVE, .keeps_buffers = is_own};
    return ost_edit_model_layout(state, &target, error);
}

/* Moves the files that were added after `last` into `folder`. */
static optstate_status move_into(ost_output *output, const ost_output_file *last, const char *folder,
                                 optstate_error *error) {
    OST_NEED(folder, error);
    for (ost_output_file *file = last->next; file; file = file->next) {
        OST_NEED(file->name = ost_arena_printf(output->arena, "%s%s", folder, file->name), error);
    }
    return OPTSTATE_OK;
}

/* Whole weights, which verl adds on request, would not follow an edit. */
static optstate_status copy_assets(ost_output *output, const char *folder, optstate_error *error) {
    ost_value *entries = NULL;
    OST_TRY(ost_folder_list(output->arena, folder, &entries, error));
    for (size_t i = 0; i < entries->count; i++) {
        const char *name = entries->keys[i]->text;
        if (!ost_ends_with_any(name, OST_WORDS(".safetensors", ".bin", ".index.json"))) {
            OST_TRY(ost_hf_copy_entry(output, folder, name, error));
        }
    }
    return OPTSTATE_OK;
}

/* NULL if the role has none. */
static optstate_status find_own_assets(const ost_verl_writer *role, const char **folder, optstate_error *error) {
    ost_arena *arena = role->arena;
    bool exists = true;
    *folder = role->is_from_verl ? role->state->hf_folder : NULL;
    if (*folder && role->name) {
        const char *own = ost_path_join(arena, ost_path_parent(arena, ost_path_parent(arena, *folder)), role->name);
        OST_NEED(*folder = ost_path_join(arena, own, OST_VERL_HF_FOLDER), error);
        OST_TRY(ost_hf_has_file(arena, own, OST_VERL_HF_FOLDER, &exists, error));
    }
    *folder = exists ? *folder : NULL;
    return OPTSTATE_OK;
}

static optstate_status add_assets(const ost_verl_writer *role, ost_output *output, optstate_error *error) {
    const optstate_convert_options *options = role->options;
    const char *own = NULL;
    OST_TRY(options->assets_folder && !role->name ? OPTSTATE_OK : find_own_assets(role, &own, error));
    if (own) {
        return copy_assets(output, own, error);
    }
    ost_hf_model_folder folder = {0};
    OST_TRY(role->name ? OPTSTATE_OK : ost_hf_find_model_folder(role->state, options->assets_folder, &folder, error));
    OST_TRY(role->name ? OPTSTATE_OK : ost_hf_choose_config(role->state, &folder, error));
    if (!role->name && !folder.path && options->like && options->like->hf_folder) {
        return copy_assets(output, options->like->hf_folder, error);
    }
    if (folder.path || folder.config) {
        return ost_hf_carry_files(role->state, &folder, OPTSTATE_DTYPE_NONE, output, error);
    }
    return ost_state_warn(role->state, error,
                          "%s" OST_VERL_HF_FOLDER
                          "/ is not written, for want of a config.json. verl resumes without "
                          "it, but its model_merger needs it; pass --assets DIR",
                          role->folder);
}

static optstate_status add_json(const ost_verl_writer *role, const char *name, const ost_value *value,
                                ost_output *output, optstate_error *error) {
    ost_output_file *file = NULL;
    OST_NEED(name = ost_arena_printf(role->arena, "%s%s", role->folder, name), error);
    OST_TRY(ost_hf_add_json(output, name, value, &file, error));
    file->is_marker = true;
    return OPTSTATE_OK;
}

static optstate_status add_role(ost_verl_writer *role, ost_output *output, optstate_error *error) {
    ost_arena *arena = role->arena;
    OST_NEED(role->folder, error);
    role->facts = ost_tree_find(role->root, OST_VERL_FACTS);
    role->is_from_verl = is_from_verl(role->facts);
    OST_TRY(ost_verl_choose_target(role, error));
    OST_TRY(ost_verl_plan_optimizer(role, error));
    OST_TRY(ost_verl_write_ranks(role, output, error));
    const ost_output_file *last = output->last;
    OST_TRY(add_assets(role, output, error));
    OST_TRY(move_into(output, last, ost_arena_printf(arena, "%s" OST_VERL_HF_FOLDER "/", role->folder), error));
    const ost_value *lora = ost_map_get(role->facts, "lora");
    OST_TRY(lora ? add_json(role, OST_VERL_LORA_META, lora, output, error) : OPTSTATE_OK);
    ost_value *config = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(ost_map_set(arena, config, "FSDP_version", ost_value_int(arena, role->is_fsdp2 ? 2 : 1)) &&
                 ost_map_set(arena, config, "world_size", ost_value_int(arena, role->ranks)),
             error);
    return add_json(role, OST_VERL_FSDP_CONFIG, config, output, error);
}

static optstate_status take_out(void *has_critic, const char *name, ost_value **leaf, optstate_error *error) {
    (void)error;
    const char *const *const written =
        OST_WORDS(OST_MODEL "/*", OST_OPTIMIZER "/*", OST_TRAINER "/lr_scheduler", OST_TRAINER "/lr_scheduler/*",
                  OST_TRAINER "/global_steps", OST_VERL_FACTS "/*");
    if (ost_glob_match_any(written, name) || (*(bool *)has_critic && ost_starts_with(name, CRITIC "/"))) {
        *leaf = NULL;
    }
    return OPTSTATE_OK;
}

static optstate_status add_tracker(ost_output *output, int64_t step, optstate_error *error) {
    const char *text = ost_arena_printf(output->arena, "%lld", (long long)step);
    ost_output_file *file = NULL;
    OST_NEED(text, error);
    OST_TRY(ost_output_add_file(output, OST_VERL_TRACKER, &file, error));
    file->is_marker = true;
    return ost_output_bytes(file, text, strlen(text), error);
}

optstate_status ost_verl_write(ost_state *state, const optstate_convert_options *options, ost_output *output,
                               optstate_error *error) {
    ost_arena *arena = &state->arena;
    const ost_value *critic = ost_map_get(state->root, CRITIC), *shape = ost_map_get(facts_of(state), "folder");
    const char *folder = ost_value_as_string(shape ? shape : ost_map_get(facts_of(options->like), "folder"));
    bool has_critic = critic && is_from_verl(ost_tree_find(critic, OST_VERL_FACTS)) && ost_map_get(critic, OST_MODEL);
    const bool has_roles = has_critic || ost_is_among(folder, OST_WORDS("step", "run"));
    const bool is_run = folder && ost_ends_with(folder, "run");
    const int64_t step = ost_value_int_or(ost_tree_find(state->root, OST_TRAINER "/global_steps"), -1);
    if (is_run && step < 0) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "a run's folder names its step, which the source does not record. Supply it with --set "
                        "'" OST_TRAINER "/global_steps=COUNT'");
    }
    const char *top = is_run ? ost_arena_printf(arena, OST_VERL_STEP "%lld/", (long long)step) : "";
    ost_verl_writer *roles = OST_NEW(arena, ost_verl_writer, 2);
    OST_NEED(top && roles, error);
    roles[0] = (ost_verl_writer){
        state,      arena, options, NULL, "", has_roles ? ost_arena_printf(arena, "%s" OST_VERL_ACTOR "/", top) : top,
        state->root};
    roles[1] = (ost_verl_writer){
        state, arena, options, CRITIC, CRITIC "/", ost_arena_printf(arena, "%s" CRITIC "/", top), critic};
    OST_TRY(add_role(&roles[0], output, error));
    OST_TRY(has_critic ? add_role(&roles[1], output, error) : OPTSTATE_OK);
    OST_TRY(ost_verl_write_data(&roles[0], top, output, error));
    const ost_output_file *last = output->last;
    OST_TRY(ost_remainder_write(state, "verl", take_out, &has_critic, output, error));
    OST_TRY(move_into(output, last, top, error));
    return is_run ? add_tracker(output, step, error) : OPTSTATE_OK;
}
