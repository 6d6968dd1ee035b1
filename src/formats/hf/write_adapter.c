/* Chooses the tensors of a PEFT adapter's file. Where the source has what PEFT itself saved, that gives the keys, and
 * the values that the model's state lacks. Otherwise they follow from the method and the config. */
#include "formats/hf/write_adapter.h"

#include <string.h>

#include "base/name_list.h"
#include "training/likeness.h"

/* Only the active one of several such adapters is in the live model, and nothing says which that is. */
static bool is_indistinct(const ost_adapter_export *job) {
    return job->method->is_unnamed && job->folder->adapters.count > 1;
}

/* The folder's top may hold an adapter of any name: transformers saves its active one there. `name` is NULL where the
 * keys have none, as in an adapter's file. */
static OST_FALLIBLE find_live_name(const ost_adapter_export *job, const char **name, optstate_error *error) {
    ost_arena *arena = &job->state->arena;
    const bool is_live = !is_indistinct(job) && ost_peft_has_live_keys(job->method, job->adapter->name, job->live);
    *name = is_live ? job->adapter->name : NULL;
    if (*name || job->method->is_nested || job->folder->adapters.count > 1) {
        return OPTSTATE_OK;
    }
    for (size_t i = 0; i < job->live->count; i++) {
        const char *inner = ost_peft_after_container(job->method, job->live->keys[i]->text);
        if (!inner || ost_is_among(inner, OST_WORDS("", "weight", "bias"))) {
            continue;
        }
        const char *found = ost_arena_printf(arena, "%.*s", (int)strcspn(inner, "."), inner);
        OST_NEED(found, error);
        if (*name && strcmp(*name, found) != 0) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "the model has the adapters %s and %s, and nothing tells which of them %s describes. Leave "
                            "the other out with --exclude 'model/*.NAME.*'",
                            *name, found, job->adapter->path);
        }
        *name = found;
    }
    return OPTSTATE_OK;
}

/* What PEFT saved: in the state, or in the adapter's folder. NULL if there is none, or it has ZeRO-3's empty stubs. */
static OST_FALLIBLE find_saved(const ost_adapter_export *job, ost_value **saved, optstate_error *error) {
    const ost_hf_adapter *adapter = job->adapter;
    *saved = ost_map_get(ost_tree_find(job->state->root, "trainer/framework/adapters"), adapter->name);
    if (!*saved && adapter->file && !job->folder->is_given) {
        OST_TRY(ost_hf_read_file(job->state, adapter->path, adapter->file, saved, error));
    }
    bool is_whole = ost_value_is(*saved, OPTSTATE_MAP) && (*saved)->count > 0;
    for (size_t i = 0; is_whole && i < (*saved)->count; i++) {
        const ost_tensor *tensor = ost_value_as_tensor((*saved)->items[i]);
        is_whole = tensor && ost_value_as_string((*saved)->keys[i]) && (tensor->elems > 0 || tensor->ndim > 1);
    }
    *saved = is_whole ? *saved : NULL;
    return OPTSTATE_OK;
}

/* A model that transformers itself gave an adapter has no PeftModel around it, but is saved as if it had. */
static OST_FALLIBLE wrap_keys(ost_arena *arena, const ost_value **map, optstate_error *error) {
    ost_value *wrapped = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(wrapped, error);
    for (size_t i = 0; i < (*map)->count; i++) {
        const char *key = ost_arena_printf(arena, OST_PEFT_MODEL "%s", (*map)->keys[i]->text);
        OST_NEED(key && ost_map_set(arena, wrapped, key, (*map)->items[i]), error);
    }
    *map = wrapped;
    return OPTSTATE_OK;
}

static bool is_wrapped(const ost_value *weights) {
    bool found = false;
    for (size_t i = 0; i < weights->count; i++) {
        found |= ost_starts_with(weights->keys[i]->text, "base_model.");
    }
    return found;
}

/* An output layer has trainable tokens that the config does not list only by a tie, and they are saved once. */
static bool is_tied_head(const ost_adapter_export *job, const char *key) {
    return ost_ends_with(key, ".lm_head.token_adapter.trainable_tokens_delta") &&
           !ost_map_get(ost_map_get(job->adapter->config, "trainable_token_indices"), "lm_head");
}

/* `is_covered` tells whether `saved` has every trained one. It has not after --plan renamed them. */
static OST_FALLIBLE pick_own_weights(ost_adapter_export *job, const ost_value *saved, bool *is_covered,
                                     optstate_error *error) {
    ost_arena *arena = &job->state->arena;
    *is_covered = saved != NULL;
    for (size_t i = 0; i < job->live->count; i++) {
        const char *key;
        OST_TRY(ost_peft_saved_key(arena, job->method, job->name, job->live->keys[i]->text, &key, error));
        if (key && !is_tied_head(job, key)) {
            OST_NEED(ost_map_set(arena, job->picked, key, job->live->items[i]), error);
            *is_covered &= ost_map_get(saved, key) || !ost_map_find(job->trained, job->live->keys[i]);
        }
    }
    return OPTSTATE_OK;
}

/* The keys of the adapter's file that --include and --exclude have taken from the model. */
static OST_FALLIBLE list_dropped(const ost_adapter_export *job, ost_value **dropped, optstate_error *error) {
    ost_arena *arena = &job->state->arena;
    const ost_value *names = job->state->dropped_weights;
    OST_NEED(*dropped = ost_value_new(arena, OPTSTATE_MAP), error);
    for (size_t i = 0; i < ost_value_count(names); i++) {
        const char *key;
        OST_TRY(ost_peft_saved_key(arena, job->method, job->name, names->items[i]->text, &key, error));
        OST_NEED(ost_map_set(arena, *dropped, key ? key : names->items[i]->text, names->items[i]), error);
    }
    return OPTSTATE_OK;
}

static OST_FALLIBLE follow_saved(ost_adapter_export *job, const ost_value *saved, optstate_error *error) {
    ost_arena *arena = &job->state->arena;
    const bool is_encoded = !job->method->prefix && ost_peft_is_computed(job->method, job->adapter->config);
    ost_value *own = job->picked, *from_model = ost_value_new(arena, OPTSTATE_MAP), *dropped;
    OST_NEED(from_model && (job->picked = ost_value_new(arena, OPTSTATE_MAP)), error);
    OST_TRY(list_dropped(job, &dropped, error));
    for (size_t i = 0; i < saved->count; i++) {
        ost_value *key = saved->keys[i], *item = ost_map_find(own, key);
        const ost_tensor *tensor = saved->items[i]->tensor;
        item = item ? item : ost_map_find(job->live, key);
        if (item && ost_tensor_has_shape(item->tensor, tensor->ndim, tensor->shape) &&
            !(is_encoded && ost_value_is_string(key, "prompt_embeddings"))) {
            OST_NEED(ost_map_put(arena, from_model, key, item) && ost_map_put(arena, job->picked, key, item), error);
        } else if (!ost_map_find(dropped, key)) {
            OST_NEED(ost_map_put(arena, job->picked, key, saved->items[i]), error);
        }
    }
    ost_likeness likeness = {0};
    if (from_model->count < job->picked->count) {
        OST_TRY(ost_weights_compare(arena, from_model, saved, &likeness, error));
    }
    return likeness.different
               ? OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                          "the export needs tensors that only PEFT's own file in %s has, but that is of another save: "
                          "%s differs. Move the file away, or pass it as the source",
                          job->adapter->path, likeness.different)
               : OPTSTATE_OK;
}

static bool is_adapter_key(const ost_adapter_export *job, const char *key) {
    const ost_hf_adapters *all = &job->folder->adapters;
    bool found = ost_key_find_part(key, "original_module") || ost_key_find_part(key, "modules_to_save") ||
                 ost_key_find_part(key, "token_adapter") || ost_key_find_part(key, job->name);
    for (size_t i = 0; i < all->count; i++) {
        const ost_peft_method *method = ost_peft_method_of(all->items[i].config);
        found |= method->type ? ost_peft_after_container(method, key) != NULL
                              : ost_key_find_part(key, all->items[i].name) != NULL;
    }
    return found;
}

/* PEFT would lose a base weight that the user unfroze, but loads it from a file that has it. */
static OST_FALLIBLE add_unfrozen_weights(ost_adapter_export *job, optstate_error *error) {
    ost_name_list added = {0};
    for (size_t i = 0; i < job->trained->count; i++) {
        ost_value *key = job->trained->keys[i];
        if (!ost_map_find(job->picked, key) && !is_adapter_key(job, key->text)) {
            OST_NEED(ost_map_put(&job->state->arena, job->picked, key, ost_map_find(job->live, key)), error);
            ost_name_list_add(&added, key->text);
        }
    }
    return added.count == 0
               ? OPTSTATE_OK
               : ost_state_warn(job->state, error,
                                "these weights of the base model were trained too, so the adapter's file has them: %s",
                                ost_name_list_text(&added));
}

static OST_FALLIBLE pick_from_live(ost_adapter_export *job, optstate_error *error) {
    ost_value *saved;
    bool is_covered;
    OST_TRY(find_saved(job, &saved, error));
    if (!is_wrapped(job->live) && job->method->prefix && (!saved || is_wrapped(saved))) {
        OST_TRY(wrap_keys(&job->state->arena, &job->live, error));
        OST_TRY(wrap_keys(&job->state->arena, &job->trained, error));
    }
    OST_TRY(pick_own_weights(job, saved, &is_covered, error));
    const bool is_computed = ost_peft_is_computed(job->method, job->adapter->config);
    if (is_computed && !saved) {
        const char *type = ost_value_as_string(ost_map_get(job->adapter->config, "peft_type"));
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                        "the adapter %s cannot be rebuilt from the model's state: its method, %s%s%s, %s, and %s has "
                        "no whole " OST_HF_ADAPTER_FILE ". " OST_HF_PEFT_WAY_OUT,
                        job->name, type ? type : "without a peft_type", job->method->computed_if ? " with " : "",
                        job->method->computed_if ? job->method->computed_if : "",
                        job->method->type ? "saves tensors that only PEFT can compute" : "is unknown",
                        job->adapter->path);
    }
    OST_TRY(is_computed || is_covered ? follow_saved(job, saved, error) : ost_adapter_add_base_weights(job, error));
    return add_unfrozen_weights(job, error);
}

static bool is_adapter_file(const ost_adapter_export *job) {
    bool found = !job->method->prefix && ost_map_get(job->live, "prompt_embeddings");
    for (size_t i = 0; i < job->live->count; i++) {
        found |= ost_peft_after_container(job->method, job->live->keys[i]->text) != NULL;
    }
    return found;
}

static OST_FALLIBLE pick_weights(ost_adapter_export *job, bool has_live_adapter, optstate_error *error) {
    if (job->name) {
        return pick_from_live(job, error);
    }
    job->name = job->adapter->name;
    const bool is_first = job->adapter == job->folder->adapters.items && !is_indistinct(job);
    if (is_first && !has_live_adapter && is_adapter_file(job)) {
        OST_NEED(job->picked = ost_value_copy(&job->state->arena, job->live), error);
        return OPTSTATE_OK;
    }
    /* An adapter that is not being trained is in no state that leaves frozen weights out. */
    OST_TRY(find_saved(job, &job->picked, error));
    return job->picked && (has_live_adapter || !is_first)
               ? OPTSTATE_OK
               : OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                          "%s/" OST_HF_ADAPTER_CONFIG
                          " describes an adapter, %s, of which the source has no weight. "
                          "Move that file away if it is another run's",
                          job->adapter->path, job->name);
}

optstate_status ost_hf_pick_adapters(ost_state *state, const ost_hf_model_folder *folder, const ost_value *weights,
                                     const ost_value *trained, ost_value **files, optstate_error *error) {
    const size_t count = folder->adapters.count;
    ost_adapter_export *jobs = OST_NEW(&state->arena, ost_adapter_export, count);
    bool has_live_adapter = false;
    OST_NEED(jobs && (*files = ost_value_new(&state->arena, OPTSTATE_LIST)), error);
    for (size_t i = 0; i < count; i++) {
        const ost_hf_adapter *adapter = &folder->adapters.items[i];
        jobs[i] = (ost_adapter_export){.state = state,
                                       .folder = folder,
                                       .adapter = adapter,
                                       .method = ost_peft_method_of(adapter->config),
                                       .live = weights,
                                       .trained = trained,
                                       .picked = ost_value_new(&state->arena, OPTSTATE_MAP)};
        OST_NEED(jobs[i].picked, error);
        OST_TRY(find_live_name(&jobs[i], &jobs[i].name, error));
        has_live_adapter |= jobs[i].name != NULL;
    }
    for (size_t i = 0; i < count; i++) {
        OST_TRY(pick_weights(&jobs[i], has_live_adapter, error));
        OST_NEED(ost_list_append(&state->arena, *files, jobs[i].picked), error);
    }
    return OPTSTATE_OK;
}
