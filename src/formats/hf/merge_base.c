#include "formats/hf/merge_base.h"

#include "formats/hf/peft_methods.h"
#include "formats/model_config.h"
#include "state/view.h"
#include "training/attributes.h"
#include "training/edit/edits.h"
#include "training/layout/live.h"
#include "training/layout/sizes.h"

/* The first weight keeps a name that two could have. */
static optstate_status add_name(ost_merge_base *base, const char *name, int64_t position, optstate_error *error) {
    OST_NEED(name && (ost_map_get(base->positions, name) ||
                      ost_map_set(base->arena, base->positions, name, ost_value_int(base->arena, position))),
             error);
    return OPTSTATE_OK;
}

static optstate_status add_weight(ost_merge_base *base, const char *name, ost_tensor *tensor, optstate_error *error) {
    ost_base_weight *weight = &base->weights[base->count];
    *weight = (ost_base_weight){name, tensor, weight};
    return add_name(base, name, (int64_t)base->count++, error);
}

ost_base_weight *ost_merge_base_find(const ost_merge_base *base, const char *name) {
    const ost_value *position = ost_map_get(base->positions, name);
    return position ? &base->weights[position->integer] : NULL;
}

static void tie_to(ost_base_weight *weight, ost_base_weight *first) {
    weight->first->followers -= weight->first != weight;
    weight->first = first;
    first->followers += first != weight;
}

static optstate_status take_weights(ost_merge_base *base, const ost_rows *rows, optstate_error *error) {
    for (size_t i = 0; i < rows->count; i++) {
        const ost_row *row = &rows->items[i];
        if (!ost_value_as_tensor(row->value) || !*ost_row_name(row) || ost_key_find_part(row->key->text, "lora_A")) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "--merge-lora takes the base model, and the entry '%s' of %s is no weight of one. The "
                            "adapter is the source",
                            ost_row_name(row), base->state->path);
        }
        OST_TRY(add_weight(base, row->key->text, row->value->tensor, error));
    }
    for (ost_base_weight *weight = base->weights; weight < base->weights + base->count; weight++) {
        const char *tie = ost_value_as_string(ost_attribute(weight->tensor, OST_ATTR_ALIAS_OF));
        for (size_t i = 0; tie && ost_starts_with(tie, OST_MODEL "/") && i < rows->count; i++) {
            const bool is_first = ost_value_is_string(rows->items[i].origin, tie + strlen(OST_MODEL "/"));
            tie_to(weight, is_first ? &base->weights[i] : weight->first);
        }
    }
    return OPTSTATE_OK;
}

/* An adapter has the names of the live model, and the base those of save_pretrained. */
static optstate_status add_live_names(ost_merge_base *base, ost_model_rows *rows, optstate_error *error) {
    ost_value *positions = ost_value_new(base->arena, OPTSTATE_MAP);
    for (size_t i = 0; i < base->count; i++) {
        OST_NEED(
            ost_map_put(base->arena, positions, rows->sets->items[i].origin, ost_value_int(base->arena, (int64_t)i)),
            error);
    }
    const optstate_status status = ost_live_from_saved(rows, base->config, error);
    for (size_t i = 0; status == OPTSTATE_OK && i < rows->sets->count; i++) {
        const ost_row *row = &rows->sets->items[i];
        const ost_value *position = row->origin ? ost_map_find(positions, row->origin) : NULL;
        const bool is_renamed = position && row->value->tensor->elems == base->weights[position->integer].tensor->elems;
        OST_TRY(is_renamed ? add_name(base, row->key->text, position->integer, error) : OPTSTATE_OK);
    }
    return status == OPTSTATE_NO_MEMORY ? status : OPTSTATE_OK;
}

/* A model with a head has its trunk under one name, such as `transformer`, and either side may be the bare trunk. This
 * gives that name, with its dot, if `longer` has keys that `shorter` has only without it; otherwise "". */
static const char *find_trunk(ost_arena *arena, const ost_value *longer, const ost_value *shorter) {
    const char *trunk = "";
    for (size_t i = 0; trunk && i < longer->count; i++) {
        const char *name = longer->keys[i]->text, *dot = strchr(name, '.');
        if (!dot || !strchr(dot + 1, '.') || !ost_map_get(shorter, dot + 1)) {
            continue;
        }
        if (ost_map_get(shorter, name) || ost_map_get(longer, dot + 1) || (*trunk && !ost_starts_with(name, trunk))) {
            return "";
        }
        trunk = *trunk ? trunk : ost_arena_copy(arena, name, (size_t)(dot + 1 - name));
    }
    return trunk;
}

/* A bare trunk gets the adapter's names, as from_pretrained gives them, since a head may join it. */
static optstate_status fit_trunk(ost_merge_base *base, const ost_value *names, optstate_error *error) {
    const char *added = find_trunk(base->arena, names, base->positions);
    const char *dropped = find_trunk(base->arena, base->positions, names);
    OST_NEED(added && dropped, error);
    for (size_t i = 0; i < base->count; i++) {
        ost_base_weight *weight = &base->weights[i];
        if (*added) {
            weight->name = ost_arena_printf(base->arena, "%s%s", added, weight->name);
            OST_TRY(add_name(base, weight->name, (int64_t)i, error));
        } else if (*dropped && ost_starts_with(weight->name, dropped)) {
            OST_TRY(add_name(base, weight->name + strlen(dropped), (int64_t)i, error));
        }
    }
    ost_value *model = NULL;
    OST_TRY(*added ? ost_merge_base_model(base, &model, error) : OPTSTATE_OK);
    const ost_hf_tie tie = model ? ost_hf_find_tie(base->config, model, NULL) : (ost_hf_tie){0};
    if (tie.head) {
        OST_TRY(add_weight(base, tie.head, NULL, error));
        tie_to(&base->weights[base->count - 1], ost_merge_base_find(base, tie.embedding));
    }
    return OPTSTATE_OK;
}

optstate_status ost_merge_base_open(ost_arena *arena, ost_state *state, const ost_value *config, const ost_value *names,
                                    ost_merge_base *base, optstate_error *error) {
    ost_hf_model_folder folder;
    OST_TRY(ost_hf_find_model_folder(state, NULL, &folder, error));
    OST_TRY(ost_find_model_config(state, NULL, error));
    OST_TRY(config ? OPTSTATE_OK : ost_model_config(state, &config, error));
    *base = (ost_merge_base){arena, state, folder.path, ost_value_copy(arena, config),
                             .positions = ost_value_new(arena, OPTSTATE_MAP)};
    OST_NEED((base->config || !config) && base->positions, error);
    ost_model_rows rows;
    OST_TRY(ost_edit_take_model(state, NULL, error));
    if (!ost_holds_tensor(ost_map_get(state->root, OST_MODEL))) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "--merge-lora takes the base model, and %s has no weights",
                        state->path);
    }
    OST_TRY(ost_model_rows_lift(state, OST_MODEL, true, &rows, error));
    OST_TRY(ost_model_rows_unwrap(&rows, error));
    OST_NEED(base->weights = OST_NEW(arena, ost_base_weight, rows.sets->count + names->count + 1), error);
    OST_TRY(take_weights(base, rows.sets, error));
    OST_TRY(add_live_names(base, &rows, error));
    return fit_trunk(base, names, error);
}

/* Sets a field of the config and of its text model's, where it is `old`, or for NULL in any case. */
static optstate_status change_config(ost_merge_base *base, const char *field, const ost_value *old, ost_value *value,
                                     optstate_error *error) {
    ost_value *parts[] = {base->config, ost_map_get(base->config, "text_config")};
    for (size_t i = 0; i < OST_COUNT_OF(parts); i++) {
        const ost_value *found = ost_map_get(parts[i], field);
        if (ost_value_is(parts[i], OPTSTATE_MAP) && (!old || (found && ost_value_equal(found, old)))) {
            OST_NEED(ost_map_set(base->arena, parts[i], field, value), error);
            base->is_config_changed = true;
        }
    }
    return OPTSTATE_OK;
}

static optstate_status untie(ost_merge_base *base, ost_base_weight *weight, optstate_error *error) {
    ost_base_weight *first = weight->first, *heir = first == weight ? NULL : first;
    for (ost_base_weight *other = base->weights; other < base->weights + base->count; other++) {
        if (other != weight && other->first == first) {
            heir = heir ? heir : other;
            other->tensor = first->tensor;
            tie_to(other, heir);
        }
    }
    tie_to(weight, weight);
    return change_config(base, "tie_word_embeddings", NULL, ost_value_bool(base->arena, false), error);
}

static bool differs_only_in_rows(const ost_tensor *a, const ost_tensor *b) {
    return a->ndim == b->ndim && a->ndim > 0 &&
           memcmp(a->shape + 1, b->shape + 1, (size_t)(a->ndim - 1) * sizeof *a->shape) == 0;
}

optstate_status ost_merge_base_replace(ost_merge_base *base, const char *name, ost_tensor *tensor, bool unties,
                                       optstate_error *error) {
    const ost_value *position = ost_map_get(base->positions, name);
    if (!position) {
        return add_weight(base, name, tensor, error);
    }
    ost_base_weight *weight = &base->weights[position->integer];
    const ost_tensor *old = weight->first->tensor;
    if (!ost_tensor_has_shape(tensor, old->ndim, old->shape)) {
        if (!differs_only_in_rows(tensor, old)) {
            return OST_FAIL(
                error, OPTSTATE_BAD_ARGUMENT,
                "the adapter has %s with the shape %s, and %s has %s; pass the model that it was trained on", name,
                ost_shape_format(tensor->ndim, tensor->shape).text, base->state->path,
                ost_shape_format(old->ndim, old->shape).text);
        }
        OST_TRY(change_config(base, "vocab_size", &(ost_value){OPTSTATE_INT, .integer = old->shape[0]},
                              ost_value_int(base->arena, tensor->shape[0]), error));
    }
    OST_TRY(unties && weight->first->followers ? untie(base, weight, error) : OPTSTATE_OK);
    weight->first->tensor = tensor;
    return OPTSTATE_OK;
}

optstate_status ost_merge_base_model(const ost_merge_base *base, ost_value **model, optstate_error *error) {
    ost_arena *arena = base->arena;
    OST_NEED(*model = ost_value_new(arena, OPTSTATE_MAP), error);
    for (const ost_base_weight *weight = base->weights; weight < base->weights + base->count; weight++) {
        const char *tie = weight->first == weight ? NULL : ost_name_join(arena, OST_MODEL, weight->first->name);
        ost_tensor *tensor = NULL;
        OST_NEED(tie || weight->first == weight, error);
        OST_TRY(ost_view_cast(arena, weight->first->tensor, weight->first->tensor->dtype, &tensor, error));
        tensor->attributes = NULL;
        OST_NEED(!tie || ost_attribute_set(arena, tensor, OST_ATTR_ALIAS_OF, ost_value_string(arena, tie)), error);
        OST_NEED(ost_map_set(arena, *model, weight->name, ost_value_tensor(arena, tensor)), error);
    }
    return OPTSTATE_OK;
}
