/* What the files beside the weights say of the live model: its architecture, and the names of its adapter. */
#include <string.h>

#include "formats/deepspeed/deepspeed.h"
#include "formats/hf/architectures.h"
#include "formats/hf/peft_methods.h"
#include "formats/hf/write.h"
#include "formats/trainer/write/writer.h"
#include "io/folder.h"
#include "training/edit/tree.h"
#include "training/record.h"

static OST_FALLIBLE list_adapters(ost_arena *arena, const char *path, ost_hf_adapters *adapters,
                                  optstate_error *error) {
    ost_file_info info = {0};
    ost_value *entries = NULL;
    OST_TRY(path ? ost_path_info(path, &info, error) : OPTSTATE_OK);
    OST_TRY(info.is_folder ? ost_folder_list(arena, path, &entries, error) : OPTSTATE_OK);
    return entries ? ost_hf_list_adapters(arena, path, entries, adapters, error) : OPTSTATE_OK;
}

optstate_status ost_trainer_find_adapter(ost_state *state, const char *assets, ost_trainer_adapter *adapter,
                                         optstate_error *error) {
    ost_hf_adapters found = {0};
    OST_TRY(list_adapters(&state->arena, state->path, &found, error));
    OST_TRY(found.count ? OPTSTATE_OK : list_adapters(&state->arena, assets, &found, error));
    *adapter = found.count ? (ost_trainer_adapter){found.items->config, found.items->name, found.count - 1}
                           : (ost_trainer_adapter){0};
    return OPTSTATE_OK;
}

static OST_FALLIBLE order_in(ost_arena *arena, const char *folder, const char **order, optstate_error *error) {
    ost_value *config;
    OST_TRY(ost_hf_read_config(arena, folder, "config.json", &config, error));
    return ost_hf_order_of_config(arena, config, order, error);
}

optstate_status ost_trainer_find_order(ost_state *state, const char *assets, const ost_trainer_adapter *adapter,
                                       const char **order, optstate_error *error) {
    *order = NULL;
    OST_TRY(assets ? order_in(&state->arena, assets, order, error) : OPTSTATE_OK);
    if (*order) {
        return OPTSTATE_OK;
    }
    ost_hf_model_folder folder;
    OST_TRY(ost_hf_find_model_folder(state, NULL, &folder, error));
    OST_TRY(ost_hf_choose_config(state, &folder, error));
    *order = ost_hf_order_of_adapter(adapter->config);
    OST_TRY(adapter->config ? OPTSTATE_OK : ost_hf_order_of_config(&state->arena, folder.config, order, error));
    /* The base model may be gone, or on another machine. */
    const char *base = ost_value_as_string(ost_map_get(adapter->config, "base_model_name_or_path"));
    return !*order && base && *base == '/' && order_in(&state->arena, base, order, NULL) == OPTSTATE_NO_MEMORY
               ? OST_NO_MEMORY(error)
               : OPTSTATE_OK;
}

/* Where the path of a module in modules_to_save ends, or NULL. */
static const char *end_of_kept_module(const ost_value *config, const char *key) {
    const ost_value *modules = ost_map_get(config, "modules_to_save");
    if (strstr(key, ".modules_to_save.") || strstr(key, ".original_module.")) {
        return NULL;
    }
    for (const char *dot = strchr(key, '.'); dot; dot = strchr(dot + 1, '.')) {
        for (size_t i = 0; i < ost_value_count(modules); i++) {
            const ost_value *name = modules->items[i];
            if (name->kind == OPTSTATE_STRING && name->size <= (size_t)(dot - key) &&
                memcmp(dot - name->size, name->text, name->size) == 0) {
                return dot;
            }
        }
    }
    return NULL;
}

const char *ost_trainer_live_name(ost_arena *arena, const ost_trainer_adapter *adapter, const char *key) {
    if (!adapter->config) {
        return key;
    }
    const ost_peft_method *method = ost_peft_method_of(adapter->config);
    const char *kept = end_of_kept_module(adapter->config, key), *name = adapter->name;
    const char *rest = method->prefix && !method->is_unnamed ? ost_peft_after_container(method, key) : NULL;
    if (kept) {
        return ost_arena_printf(arena, "%.*s.modules_to_save.%s%s", (int)(kept - key), key, name, kept);
    }
    if (strcmp(key, "prompt_embeddings") == 0 || ost_starts_with(key, "prefix_task_")) {
        return ost_arena_printf(arena, "prompt_encoder.%s.%s", name,
                                strcmp(key, "prompt_embeddings") == 0 ? "embedding.weight" : key);
    }
    if (ost_ends_with(key, ".lora_magnitude_vector")) {
        return ost_arena_printf(arena, "%s.%s.weight", key, name);
    }
    if ((rest && !*rest) || ost_ends_with(key, ".trainable_tokens_delta")) {
        return ost_arena_printf(arena, "%s.%s", key, name);
    }
    return ost_is_among(rest, OST_WORDS("weight", "bias"))
               ? ost_arena_printf(arena, "%.*s%s.%s", (int)(rest - key), key, name, rest)
               : key;
}

/* The Trainer lets DeepSpeed skip the names that a PEFT model does not have. */
static OST_FALLIBLE check_adapter(const ost_trainer_job *job, const ost_value *model, optstate_error *error) {
    const ost_trainer_adapter *adapter = &job->adapter;
    const ost_peft_method *method = ost_peft_method_of(adapter->config);
    bool is_live = false;
    for (size_t i = 0; i < model->count; i++) {
        const char *key = ost_value_as_string(model->keys[i]);
        if (key && !adapter->config && ost_glob_match("base_model.*.lora_?.weight", key)) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "model/%s is named as in an adapter's file, which the live model would not load. Give "
                            "--assets the folder with its adapter_config.json",
                            key);
        }
        is_live |= key && adapter->config && ost_key_find_part(key, adapter->name);
    }
    if (!adapter->config || is_live) {
        return OPTSTATE_OK;
    }
    if (adapter->others) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "the source has several adapters, and does not record which of them the optimizer trains. Move "
                        "the others out of its folder, and load them in the script");
    }
    if (ost_peft_is_computed(method, adapter->config) || (method->is_nested && method->prefix)) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                        "the file of this adapter (%s) does not give back the live model's parameters, so its "
                        "optimizer cannot move. --to hf keeps the adapter, to start a new run from",
                        method->type ? method->type : "of an unknown peft_type");
    }
    return OPTSTATE_OK;
}

static ost_value *live_key(const ost_trainer_job *job, ost_value *key) {
    if (key->kind != OPTSTATE_STRING) {
        return key;
    }
    const char *name = ost_trainer_live_name(job->arena, &job->adapter, key->text);
    return name == key->text ? key : name ? ost_value_string(job->arena, name) : NULL;
}

static OST_FALLIBLE rename_parameters(ost_trainer_job *job, ost_optimizer *optimizer, optstate_error *error) {
    for (size_t i = 0; i < optimizer->count; i++) {
        OST_NEED(optimizer->parameters[i].key = live_key(job, optimizer->parameters[i].key), error);
    }
    return ost_optimizer_store(job->state, optimizer, error);
}

optstate_status ost_trainer_take_live_names(ost_trainer_job *job, optstate_error *error) {
    ost_state *state = job->state;
    const ost_value *model = ost_map_get(state->root, OST_MODEL);
    if (job->was_deepspeed || !ost_value_is(model, OPTSTATE_MAP)) {
        return OPTSTATE_OK;
    }
    OST_TRY(check_adapter(job, model, error));
    if (!job->adapter.config) {
        return OPTSTATE_OK;
    }
    ost_training *training;
    OST_TRY(ost_training_of(state, &training, error));
    ost_optimizer *optimizer = ost_optimizer_named(training, OST_OPTIMIZER);
    OST_TRY(optimizer && !optimizer->is_indexed && !optimizer->fault ? rename_parameters(job, optimizer, error)
                                                                     : OPTSTATE_OK);
    ost_value *renamed = ost_value_new(job->arena, OPTSTATE_MAP);
    OST_NEED(renamed, error);
    for (size_t i = 0; i < model->count; i++) {
        OST_NEED(ost_map_put(job->arena, renamed, live_key(job, model->keys[i]), model->items[i]), error);
    }
    OST_TRY(ost_branch_replace(state, OST_MODEL, renamed, error));
    OST_TRY(ost_trainer_put(job, OST_TRAINER_FRAMEWORK "/" OST_DS_FROZEN_EXCLUDED, ost_value_bool(job->arena, true),
                            error));
    return OPTSTATE_OK;
}
