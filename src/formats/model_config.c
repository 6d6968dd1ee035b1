#include "formats/model_config.h"

#include "base/text.h"
#include "codecs/json.h"
#include "formats/registry.h"
#include "io/folder.h"
#include "training/layout/sizes.h"

optstate_status ost_source_outer_folder(ost_state *state, const char **folder, optstate_error *error) {
    ost_file_info info;
    OST_TRY(ost_path_info(state->path, &info, error));
    const char *name = ost_path_name(&state->arena, state->path), *parent = ost_path_parent(&state->arena, state->path);
    OST_NEED(name && parent, error);
    const bool is_part =
        info.is_folder ? ost_starts_with(name, "global_step") || ost_ends_with(name, "shards") : info.exists;
    *folder = is_part ? parent : NULL;
    return OPTSTATE_OK;
}

/* Leaves `config` alone if the folder has none. Many programs have a config.json, so it need not even parse. */
static optstate_status look_in(ost_arena *arena, const char *folder, const ost_value **config, optstate_error *error) {
    const char *path = ost_path_join(arena, folder, "config.json");
    OST_NEED(path, error);
    ost_file_info info;
    ost_value *found = NULL;
    OST_TRY(ost_path_info(path, &info, error));
    const optstate_status status = info.is_regular ? ost_json_read(arena, path, &found, error) : OPTSTATE_OK;
    *config = status == OPTSTATE_OK && ost_value_as_string(ost_map_get(found, "model_type")) ? found : *config;
    return status == OPTSTATE_CORRUPT || status == OPTSTATE_UNSUPPORTED ? OPTSTATE_OK : status;
}

optstate_status ost_find_model_config(ost_state *state, const char *assets, optstate_error *error) {
    const ost_value *known = NULL;
    OST_TRY(assets && !state->is_config_given ? look_in(&state->arena, assets, &state->hf_config, error) : OPTSTATE_OK);
    OST_TRY(ost_model_config(state, &known, error));
    if (known || !state->path) {
        return OPTSTATE_OK;
    }
    const char *outer = NULL;
    OST_TRY(state->files_read ? look_in(&state->arena, state->path, &state->hf_config, error) : OPTSTATE_OK);
    OST_TRY(state->hf_config ? OPTSTATE_OK : ost_source_outer_folder(state, &outer, error));
    return outer ? look_in(&state->arena, outer, &state->hf_config, error) : OPTSTATE_OK;
}

optstate_status ost_find_optimizer_names(ost_state *state, const char *assets, optstate_error *error) {
    for (size_t i = 0; ost_format_at(i); i++) {
        const ost_format *format = ost_format_at(i);
        OST_TRY(format->find_names ? format->find_names(state, assets, error) : OPTSTATE_OK);
    }
    return OPTSTATE_OK;
}
