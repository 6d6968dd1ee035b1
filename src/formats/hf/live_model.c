/* Fitting a state to the live model that loads it: from the files of transformers, or of a PEFT adapter. */
#include <string.h>

#include "formats/hf/hf.h"
#include "formats/hf/peft_methods.h"
#include "io/folder.h"
#include "training/layout/live.h"

/* PEFT saves each adapter in a folder of its name, but for `default`. Of several, any other would be a guess. */
static OST_FALLIBLE choose_adapter(ost_state *state, const optstate_live_model *live,
                                   const optstate_live_adapter **chosen, optstate_error *error) {
    const char *folder = state->path && !state->files_read ? ost_path_parent(&state->arena, state->path) : state->path;
    const char *name = folder ? ost_path_name(&state->arena, folder) : NULL;
    OST_NEED(name || !state->path, error);
    *chosen = live->adapter_count == 1 ? live->adapters : NULL;
    for (const optstate_live_adapter *each = live->adapters; each < live->adapters + live->adapter_count; each++) {
        if (name && strcmp(each->name, name) == 0) {
            *chosen = each;
            return OPTSTATE_OK;
        }
        *chosen = strcmp(each->name, "default") == 0 ? each : *chosen;
    }
    return OPTSTATE_OK;
}

/* `keys` gets a map from the state's names to the live ones, for the adapter's own weights. */
static OST_FALLIBLE match_adapter(const ost_model_rows *model, const optstate_live_model *live,
                                  const optstate_live_adapter *adapter, ost_value *keys, bool *is_base, bool *is_file,
                                  optstate_error *error) {
    ost_arena *arena = &model->state->arena;
    ost_value *config = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(ost_map_set(arena, config, "peft_type", ost_value_string(arena, adapter->peft_type)), error);
    const ost_peft_method *method = ost_peft_method_of(config);
    for (size_t i = 0; !method->is_computed && live->keys[i]; i++) {
        const char *own = NULL;
        OST_TRY(ost_peft_saved_key(arena, method, adapter->name, live->keys[i], &own, error));
        const ost_row *row = ost_rows_find(model->sets, live->keys[i]);
        if (!row) {
            /* A model that transformers itself gave the adapter is saved as if a PeftModel were around it. */
            const char *wrapped = ost_arena_printf(arena, OST_PEFT_MODEL "%s", own ? own : live->keys[i]);
            OST_NEED(wrapped, error);
            row = own && ost_rows_find(model->sets, own) ? ost_rows_find(model->sets, own)
                                                         : ost_rows_find(model->sets, wrapped);
            OST_NEED(!row || ost_map_put(arena, keys, row->key, ost_value_string(arena, live->keys[i])), error);
        }
        is_base[i] = !own && !row;
        *is_file |= own && row && (model->state->has_saved_names || ost_map_find(keys, row->key));
    }
    return OPTSTATE_OK;
}

static OST_FALLIBLE fit_adapter(ost_model_rows *model, const optstate_live_model *live, bool *is_base, bool *is_file,
                                optstate_error *error) {
    ost_arena *arena = &model->state->arena;
    const optstate_live_adapter *adapter = NULL;
    ost_value *keys = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(keys, error);
    OST_TRY(choose_adapter(model->state, live, &adapter, error));
    OST_TRY(adapter ? match_adapter(model, live, adapter, keys, is_base, is_file, error) : OPTSTATE_OK);
    for (ost_rows *set = model->sets; *is_file && set < model->sets + model->set_count; set++) {
        const ost_rows old = ost_rows_take(set);
        for (size_t i = 0; i < old.count; i++) {
            ost_row row = old.items[i];
            ost_value *key = ost_map_find(keys, row.key);
            row.key = key ? key : row.key;
            model->is_changed |= key != NULL;
            OST_TRY(ost_rows_add(arena, set, row, error));
        }
    }
    return OPTSTATE_OK;
}

static bool has_every_key(const ost_rows *weights, const char *const *keys) {
    while (*keys && ost_rows_find(weights, *keys)) {
        keys++;
    }
    return !*keys;
}

optstate_status optstate_state_fit_model(optstate_state *state, const char *branch, const optstate_live_model *live,
                                         optstate_model_fit *fit, optstate_error *error) {
    OST_REQUIRE(state && branch && live && live->keys && fit,
                "a state, a branch, the live keys and a place for the answer", error);
    *fit = (optstate_model_fit){0};
    if (!live->adapter_count && !ost_live_has_table(live->model_types)) {
        return OPTSTATE_OK;
    }
    ost_model_rows model;
    OST_TRY(ost_model_rows_lift(state, branch, true, &model, error));
    OST_TRY(ost_model_rows_unwrap(&model, error));
    if (has_every_key(model.sets, live->keys) && !state->has_saved_names) {
        return OPTSTATE_OK;
    }
    OST_TRY(ost_model_rows_lift(state, branch, false, &model, error));
    OST_TRY(ost_model_rows_unwrap(&model, error));
    model.is_changed = false; /* a load sees through the wrappers itself */
    size_t count = 0;
    while (live->keys[count]) {
        count++;
    }
    bool *is_base = OST_NEW(&state->arena, bool, count + 1), is_file = false;
    OST_NEED(is_base, error);
    OST_TRY(fit_adapter(&model, live, is_base, &is_file, error));
    OST_TRY(is_file || !live->model_types ? OPTSTATE_OK : ost_live_fit(&model, live->model_types, live->keys, error));
    OST_TRY(ost_model_rows_store(&model, error));
    *fit = (optstate_model_fit){model.is_changed, is_file ? is_base : NULL};
    return state->leaves ? OPTSTATE_OK : ost_state_finish(state, error);
}
