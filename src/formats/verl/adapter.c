/* verl keeps only the rank and alpha of a LoRA adapter. The rest of its config shows in the weights' names. */
#include <string.h>

#include "formats/verl/verl.h"

#define PEFT_MODEL "base_model.model."

/* The module that an entry belongs to, without what PEFT puts around it. NULL when memory runs out. */
static const char *module_of(ost_arena *arena, const char *name) {
    name += ost_starts_with(name, PEFT_MODEL) ? strlen(PEFT_MODEL) : 0;
    const char *end = strstr(name, ".lora_");
    end = end ? end : strstr(name, ".base_layer.");
    end = end ? end : strstr(name, ".modules_to_save.");
    end = end ? end : strrchr(name, '.');
    return ost_arena_copy(arena, name, end ? (size_t)(end - name) : 0);
}

static const char *last_part(const char *path) {
    const char *dot = strrchr(path, '.');
    return dot ? dot + 1 : path;
}

static ost_value *keys_of(ost_arena *arena, const ost_value *map) {
    ost_value *list = ost_value_new(arena, OPTSTATE_LIST);
    for (size_t i = 0; i < map->count; i++) {
        list = ost_list_append(arena, list, map->keys[i]) ? list : NULL;
    }
    return list;
}

/* The modules with an entry that has `mark` in its name: by their last parts, if those name no others. */
static optstate_status list_modules(ost_arena *arena, const ost_value *weights, const char *mark, ost_value **modules,
                                    optstate_error *error) {
    ost_value *paths = ost_value_new(arena, OPTSTATE_MAP), *names = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(paths && names, error);
    for (size_t i = 0; i < weights->count; i++) {
        if (strstr(weights->keys[i]->text, mark)) {
            const char *path = module_of(arena, weights->keys[i]->text);
            OST_NEED(path && ost_map_set(arena, paths, path, weights->keys[i]) &&
                         ost_map_set(arena, names, last_part(path), weights->keys[i]),
                     error);
        }
    }
    bool are_exact = ost_verl_count_adapters(weights) < weights->count;
    for (size_t i = 0; are_exact && i < weights->count; i++) {
        const char *path = module_of(arena, weights->keys[i]->text);
        OST_NEED(path, error);
        are_exact = !ost_map_get(names, last_part(path)) || ost_map_get(paths, path) ||
                    strstr(weights->keys[i]->text, ".original_module.");
    }
    OST_NEED(*modules = keys_of(arena, are_exact ? names : paths), error);
    return OPTSTATE_OK;
}

optstate_status ost_verl_adapter_config(ost_arena *arena, const ost_value *weights, const ost_value *meta,
                                        ost_value **config, optstate_error *error) {
    ost_value *targets = NULL, *saved = NULL, *scaled = NULL;
    OST_TRY(list_modules(arena, weights, ".lora_", &targets, error));
    OST_TRY(list_modules(arena, weights, ".modules_to_save.", &saved, error));
    OST_TRY(list_modules(arena, weights, ".lora_magnitude_vector.", &scaled, error));
    *config = meta ? ost_value_copy(arena, meta) : ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(ost_map_set(arena, *config, "peft_type", ost_value_string(arena, "LORA")) &&
                 ost_map_set(arena, *config, "target_modules", targets) &&
                 ost_map_set(arena, *config, "bias", ost_value_string(arena, "none")) &&
                 (!saved->count || ost_map_set(arena, *config, "modules_to_save", saved)) &&
                 (!scaled->count || ost_map_set(arena, *config, "use_dora", ost_value_bool(arena, true))),
             error);
    return OPTSTATE_OK;
}
