/* What goes along with exported weights. */
#include <string.h>

#include "base/text.h"
#include "codecs/json.h"
#include "formats/hf/peft_methods.h"
#include "formats/hf/write.h"
#include "formats/model_config.h"
#include "io/folder.h"
#include "training/layout/sizes.h"

static const char *const *const model_files =
    OST_WORDS("config.json", "generation_config.json", "adapter_config.json", "quantiz*_config.json", "modeling_*.py",
              "configuration_*.py", "README.md", "LICENSE*", "NOTICE*");
static const char *const *const tokenizer_files =
    OST_WORDS("*processor_config.json", "tokenizer*", "vocab*", "merges.txt", "special_tokens_map.json",
              "added_tokens.json", "*chat_template*", "*.model", "*.spm", "*.tiktoken", "tekken.json", "bpe.codes",
              "tokenization_*.py", "*processing_*.py");

/* Other folders have adapters in their subfolders too, which are not the state's. */
static bool is_state_of(const ost_state *state, const ost_value *entries, const ost_hf_adapter *adapter) {
    return !adapter->subfolder || ost_map_get(entries, "trainer_state.json") ||
           ost_peft_has_live_keys(ost_peft_method_of(adapter->config), adapter->name,
                                  ost_map_get(state->root, OST_MODEL));
}

static OST_FALLIBLE look_in(ost_state *state, const char *path, ost_hf_model_folder *folder, optstate_error *error) {
    ost_arena *arena = &state->arena;
    ost_value *entries;
    OST_TRY(ost_folder_list(arena, path, &entries, error));
    const char *weights = ost_hf_weights_file(entries), *sharded = NULL;
    OST_TRY(weights ? OPTSTATE_OK : ost_hf_find_neuron_adapter(arena, path, entries, &sharded, error));
    if (sharded) {
        OST_TRY(look_in(state, sharded, folder, error));
        folder->assets = path;
        return OPTSTATE_OK;
    }
    ost_hf_adapters adapters = {0};
    if (!weights || ost_starts_with(weights, "adapter_")) {
        OST_TRY(ost_hf_list_adapters(arena, path, entries, &adapters, error));
    }
    bool is_adapter = false;
    for (size_t i = 0; i < adapters.count; i++) {
        is_adapter |= is_state_of(state, entries, &adapters.items[i]);
    }
    adapters.count = is_adapter ? adapters.count : 0;
    if (!is_adapter && !ost_map_get(entries, "config.json") && !ost_map_get(entries, OST_HF_ADAPTER_CONFIG)) {
        return OPTSTATE_OK;
    }
    *folder = (ost_hf_model_folder){.path = path, .entries = entries, .adapters = adapters};
    return ost_hf_read_config(arena, path, "config.json", &folder->config, error);
}

static OST_FALLIBLE look_in_source(ost_state *state, ost_hf_model_folder *folder, optstate_error *error) {
    *folder = (ost_hf_model_folder){0};
    if (state->hf_folder) {
        OST_TRY(look_in(state, state->hf_folder, folder, error));
        folder->assets = state->hf_folder;
    }
    folder->assets = state->hf_tokenizer_folder ? state->hf_tokenizer_folder : folder->assets;
    if (state->hf_folder || state->is_merged || !state->path) {
        return OPTSTATE_OK;
    }
    ost_file_info info;
    const char *outer = NULL;
    OST_TRY(ost_path_info(state->path, &info, error));
    OST_TRY(info.is_folder ? look_in(state, state->path, folder, error) : OPTSTATE_OK);
    OST_TRY(folder->path ? OPTSTATE_OK : ost_source_outer_folder(state, &outer, error));
    OST_TRY(outer ? look_in(state, outer, folder, error) : OPTSTATE_OK);
    /* Many programs have a config.json. */
    if (folder->path && !folder->adapters.count && !ost_hf_weights_file(folder->entries) &&
        !ost_map_get(folder->config, "model_type") && !ost_map_get(folder->config, "architectures")) {
        *folder = (ost_hf_model_folder){0};
    }
    return OPTSTATE_OK;
}

/* An adapter stays one when `assets` is the folder of its base model. */
optstate_status ost_hf_find_model_folder(ost_state *state, const char *assets, ost_hf_model_folder *folder,
                                         optstate_error *error) {
    OST_TRY(look_in_source(state, folder, error));
    if (!assets) {
        return OPTSTATE_OK;
    }
    ost_hf_model_folder given = {0};
    const ost_value *config = NULL;
    OST_TRY(look_in(state, assets, &given, error));
    OST_TRY(ost_model_config(state, &config, error));
    if (!given.path && !folder->path && !config) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "%s has no config.json or adapter_config.json, and neither has the source. Give --assets a "
                        "folder that the model's save_pretrained wrote",
                        assets);
    }
    if (given.path && (given.adapters.count || !folder->adapters.count)) {
        *folder = given;
        folder->is_given = true;
    } else {
        folder->assets = assets;
    }
    return OPTSTATE_OK;
}

optstate_status ost_hf_choose_config(ost_state *state, ost_hf_model_folder *folder, optstate_error *error) {
    const ost_value *config = NULL;
    OST_TRY(ost_model_config(state, &config, error));
    folder->is_config_new = config && !folder->adapters.count && (state->is_config_given || !folder->config);
    OST_NEED(!folder->is_config_new || (folder->config = ost_value_copy(&state->arena, config)), error);
    return OPTSTATE_OK;
}

optstate_status ost_hf_choose_adapter(ost_state *state, ost_hf_model_folder *folder, optstate_error *error) {
    if (!state->hf_adapter_config || folder->adapters.count) {
        return OPTSTATE_OK;
    }
    if (!ost_map_get(state->hf_adapter_config, "lora_alpha")) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "%s has a LoRA adapter, and does not record its lora_alpha. Give --assets a folder with the "
                        "adapter's " OST_HF_ADAPTER_CONFIG,
                        state->path);
    }
    ost_hf_adapter *adapter = OST_NEW(&state->arena, ost_hf_adapter, 1);
    OST_NEED(adapter && (adapter->config = ost_value_copy(&state->arena, state->hf_adapter_config)), error);
    adapter->name = "default";
    adapter->path = state->path;
    *folder = (ost_hf_model_folder){
        .adapters = {adapter, 1}, .assets = folder->assets ? folder->assets : folder->path, .is_adapter_new = true};
    return OPTSTATE_OK;
}

optstate_status ost_hf_add_json(ost_output *output, const char *name, const ost_value *value, ost_output_file **file,
                                optstate_error *error) {
    OST_TRY(ost_output_add_file(output, name, file, error));
    ost_buffer text = {0};
    ost_json_write(&text, value, 2);
    ost_buffer_text(&text, "\n");
    const optstate_status status = ost_output_buffer(*file, &text, error);
    ost_buffer_release(&text);
    return status;
}

/* The key is torch_dtype before transformers 4.56. Each part of a composite model may have one too. */
static bool set_dtype(ost_arena *arena, ost_value *config, const char *dtype, bool *changed) {
    for (size_t i = 0; i < config->count; i++) {
        const char *key = config->keys[i]->text;
        ost_value **item = &config->items[i];
        if ((strcmp(key, "dtype") == 0 || strcmp(key, "torch_dtype") == 0) && !ost_value_is_string(*item, dtype)) {
            *item = ost_value_string(arena, dtype);
            *changed = true;
        }
        const bool is_part = ost_value_is(*item, OPTSTATE_MAP) && strcmp(key, "quantization_config") != 0;
        if (!*item || (is_part && !set_dtype(arena, *item, dtype, changed))) {
            return false;
        }
    }
    return true;
}

bool ost_hf_has_tokenizer(const ost_value *entries) {
    return ost_map_get(entries, "tokenizer_config.json") || ost_map_get(entries, "tokenizer.json");
}

static OST_FALLIBLE carry_tokenizer(ost_output *output, const char *folder, optstate_error *error) {
    ost_value *entries;
    OST_TRY(ost_folder_list(output->arena, folder, &entries, error));
    for (size_t i = 0; i < entries->count; i++) {
        const char *name = entries->keys[i]->text;
        if (ost_glob_match_any(tokenizer_files, name) && !ost_glob_match_any(model_files, name)) {
            OST_TRY(ost_hf_copy_entry(output, folder, name, error));
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_hf_carry_files(ost_state *state, const ost_hf_model_folder *folder, optstate_dtype dtype,
                                   ost_output *output, optstate_error *error) {
    ost_arena *arena = &state->arena;
    ost_output_file *file;
    if (folder->is_adapter_new) {
        OST_TRY(ost_hf_add_json(output, OST_HF_ADAPTER_CONFIG, folder->adapters.items->config, &file, error));
    } else if (!folder->path && !folder->config) {
        return ost_state_warn(state, error,
                              "the source has no config.json: copy the model's, and its tokenizer files, beside the "
                              "weights before calling from_pretrained, or pass --assets DIR");
    }
    bool changed = folder->is_config_new;
    if (folder->config && dtype) {
        const char *name = optstate_dtype_torch_name(dtype);
        const bool lacks_one = changed && !ost_map_get(folder->config, "torch_dtype");
        OST_NEED((!lacks_one || ost_map_set(arena, folder->config, "dtype", ost_value_string(arena, name))) &&
                     set_dtype(arena, folder->config, name, &changed),
                 error);
    }
    OST_TRY(changed ? ost_hf_add_json(output, "config.json", folder->config, &file, error) : OPTSTATE_OK);
    for (size_t i = 0; i < ost_value_count(folder->entries); i++) {
        const char *name = folder->entries->keys[i]->text;
        if (ost_glob_match_any(model_files, name) && !(changed && strcmp(name, "config.json") == 0)) {
            OST_TRY(ost_hf_copy_entry(output, folder->path, name, error));
        }
    }
    const char *tokenizer = folder->assets ? folder->assets : folder->path;
    return tokenizer ? carry_tokenizer(output, tokenizer, error) : OPTSTATE_OK;
}
