/* The entries of model/: what each is to DeepSpeed, and the dtype that it is written in. */
#include <string.h>

#include "base/checked.h"
#include "base/name_list.h"
#include "base/text.h"
#include "formats/deepspeed/write/writer.h"
#include "state/view.h"
#include "training/attributes.h"

ost_ds_weight *ost_ds_weight_named(const ost_ds_writer *writer, const ost_value *name) {
    const int64_t index = name ? ost_map_index(writer->model, name) : -1;
    return index < 0 ? NULL : &writer->weights[index];
}

/* A layer has as many experts as its highest number says. Each pipeline stage counts its layers from 0. */
static OST_FALLIBLE count_experts(ost_ds_writer *writer, optstate_error *error) {
    ost_value *counts = ost_value_new(writer->arena, OPTSTATE_MAP);
    OST_NEED(counts, error);
    for (int pass = 0; pass < 2; pass++) {
        for (size_t i = 0; i < writer->weight_count; i++) {
            ost_ds_weight *weight = &writer->weights[i];
            const int64_t expert = ost_value_int_or(ost_attribute(weight->source, OST_ATTR_EXPERT), -1);
            const int64_t layer = ost_value_int_or(ost_attribute(weight->source, OST_DS_ATTR_MOE_LAYER), -2);
            if (expert < 0 || expert >= INT32_MAX || layer < -1 || !writer->framework) {
                continue;
            }
            const int64_t stage = ost_value_int_or(ost_attribute(weight->source, OST_ATTR_STAGE), 0);
            const char *key = ost_arena_printf(writer->arena, "%lld/%lld", (long long)stage, (long long)layer);
            OST_NEED(key, error);
            weight->layer_experts = OST_MAX(ost_value_int_or(ost_map_get(counts, key), 0), expert + 1);
            OST_NEED(ost_map_set(writer->arena, counts, key, ost_value_int(writer->arena, weight->layer_experts)),
                     error);
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_ds_list_weights(ost_ds_writer *writer, optstate_error *error) {
    writer->weight_count = ost_value_count(writer->model);
    if (writer->weight_count == 0) {
        return OST_FAIL(
            error, OPTSTATE_BAD_ARGUMENT,
            "the source has no weights under model/ or any other key, and a DeepSpeed checkpoint needs them. "
            "Name their branch with --model");
    }
    writer->weights = OST_NEW(writer->arena, ost_ds_weight, writer->weight_count);
    OST_NEED(writer->weights, error);
    for (size_t i = 0; i < writer->weight_count; i++) {
        ost_ds_weight *weight = &writer->weights[i];
        weight->key = writer->model->keys[i];
        weight->value = writer->model->items[i];
        weight->source = ost_value_as_tensor(weight->value);
        weight->role = weight->source ? OST_DS_FROZEN : OST_DS_EXTRA_STATE;
        size_t first = i;
        OST_TRY(ost_weights_first(writer->state, writer->model, i, &first, error));
        weight->first = &writer->weights[first];
        /* Our reader takes a dictionary for a submodule's, as Megatron has them. */
        if (weight->value->kind == OPTSTATE_MAP && !ost_ends_with(weight->key->text, "_extra_state")) {
            return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                            "model/%s is a dictionary, which a module's state_dict has only as extra state. Choose one "
                            "module with --model, or leave it out with --exclude",
                            weight->key->text);
        }
    }
    return count_experts(writer, error);
}

/* Attention masks are often buffers called `bias`, but they have more axes. */
static bool is_named_like_a_parameter(const ost_ds_weight *weight) {
    static const char *const endings[] = {"weight", "gain", "gamma", "beta", "embedding", "_embed", "_token"};
    for (size_t i = 0; i < OST_COUNT_OF(endings); i++) {
        if (ost_ends_with(weight->key->text, endings[i])) {
            return true;
        }
    }
    return ost_ends_with(weight->key->text, "bias") && weight->source->ndim == 1;
}

static bool can_be_trained(const ost_tensor *tensor) {
    return tensor->elems > 0 && (optstate_dtype_is_float(tensor->dtype) || tensor->dtype >= OPTSTATE_C32);
}

/* Only stage 3 stores buffers and frozen parameters differently, and its loader refuses one in the other's form. */
static void settle_role(ost_ds_weight *weight) {
    const ost_role role = ost_role_of(weight->source);
    if (role != OST_ROLE_UNKNOWN) {
        weight->role = role == OST_ROLE_BUFFER ? OST_DS_BUFFER : OST_DS_FROZEN;
        weight->may_be_trainable = role == OST_ROLE_PARAMETER && can_be_trained(weight->source);
        return;
    }
    if (weight->group) {
        return;
    }
    weight->role_is_guessed = optstate_dtype_is_float(weight->source->dtype);
    weight->role = weight->role_is_guessed && is_named_like_a_parameter(weight) ? OST_DS_FROZEN : OST_DS_BUFFER;
    weight->may_be_trainable = weight->role == OST_DS_FROZEN && can_be_trained(weight->source);
}

static OST_FALLIBLE recast(ost_ds_writer *writer, ost_ds_weight *weight, optstate_error *error) {
    const ost_tensor *master = ost_value_as_tensor(ost_map_get(weight->states, "master"));
    ost_tensor *cast;
    OST_TRY(ost_view_cast(writer->arena, master ? master : weight->source, writer->target.dtype, &cast, error));
    weight->value = ost_value_tensor(writer->arena, cast);
    OST_NEED(weight->value, error);
    return ost_tensor_seal(writer->arena, cast, error);
}

/* Stage 3 loads a parameter from the optimizer's files or, if the live one is frozen, from a fragment. Any other keeps
 * its initial values, without a word. */
static OST_FALLIBLE check_stage_3(ost_ds_writer *writer, optstate_error *error) {
    ost_name_list buffers = {0}, lost = {0}, excluded = {0};
    for (size_t i = 0; i < writer->weight_count; i++) {
        const ost_ds_weight *weight = &writer->weights[i];
        if (!weight->source || weight->first != weight || weight->role == OST_DS_TRAINED) {
            continue;
        }
        if (weight->may_be_trainable) {
            ost_name_list_add(&lost, weight->key->text);
        } else if (writer->target.lacks_frozen && weight->role == OST_DS_FROZEN) {
            ost_name_list_add(&excluded, weight->key->text);
        } else if (weight->role_is_guessed) {
            ost_name_list_add(&buffers, weight->key->text);
        }
    }
    if (lost.count > 0) {
        return OST_FAIL(
            error, OPTSTATE_BAD_ARGUMENT,
            "stage 3 would lose %s: it restores a parameter outside the optimizer only if that is frozen or "
            "tied to one inside, and the source does not say so. Give --plan a file with {\"role\": {\"NAME\": "
            "\"frozen\"}} "
            "for those that the new run freezes, the role \"buffer\" for buffers, and {\"tie\": {\"NAME\": \"FIRST\"}} "
            "for tied ones. Or write --stage 2",
            ost_name_list_text(&lost));
    }
    if (excluded.count > 0) {
        OST_TRY(ost_state_warn(writer->state, error,
                               "the source was saved without frozen parameters, so these second names of them come "
                               "from the base model too: %s",
                               ost_name_list_text(&excluded)));
    }
    return buffers.count == 0
               ? OPTSTATE_OK
               : ost_state_warn(writer->state, error,
                                "the source does not tell parameters from buffers, and these are written as buffers: "
                                "%s. If DeepSpeed reports a size mismatch for one, give --plan a file with "
                                "{\"role\": {\"NAME\": \"frozen\"}}",
                                ost_name_list_text(&buffers));
}

/* Stage 3 gets their stand-ins back, and loads as the source did. No other stage has such a thing. */
static OST_FALLIBLE refuse_unsaved(const ost_ds_writer *writer, optstate_error *error) {
    const ost_value *unsaved = ost_map_get(writer->framework, OST_DS_UNSAVED);
    ost_name_list names = {0};
    for (size_t i = 0; i < ost_value_count(unsaved); i++) {
        if (ost_value_as_string(unsaved->items[i]) && !ost_ds_weight_named(writer, unsaved->items[i])) {
            ost_name_list_add(&names, unsaved->items[i]->text);
        }
    }
    return names.count == 0
               ? OPTSTATE_OK
               : OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                          "the source never saved %s, so the result would not load. Write --stage 3, or pass --exclude "
                          "trainer/framework/" OST_DS_UNSAVED " and resume with load_module_strict=False",
                          ost_name_list_text(&names));
}

static OST_FALLIBLE record_doubts(ost_ds_writer *writer, optstate_error *error) {
    ost_arena *arena = writer->arena;
    for (const ost_ds_weight *weight = writer->weights; weight < writer->weights + writer->weight_count; weight++) {
        if (weight->may_be_trainable) {
            ost_value *own = ost_map_branch(arena, writer->target.config, OST_DS_OWN);
            OST_NEED(ost_map_put(arena, ost_map_branch(arena, own, OST_DS_OWN_UNFROZEN), weight->key,
                                 ost_value_bool(arena, true)),
                     error);
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_ds_settle_weights(ost_ds_writer *writer, optstate_error *error) {
    for (size_t i = 0; i < writer->weight_count; i++) {
        ost_ds_weight *weight = &writer->weights[i];
        if (!weight->source || weight->first != weight) {
            continue;
        }
        if (weight->role != OST_DS_TRAINED) {
            settle_role(weight);
        }
        /* The loader casts a buffer to whatever the module has, so it loses least as it is. */
        const bool is_parameter = weight->role != OST_DS_BUFFER && optstate_dtype_is_float(weight->source->dtype);
        if (writer->target.recasts_weights && is_parameter && optstate_dtype_bytes(weight->source->dtype) > 1) {
            OST_TRY(recast(writer, weight, error));
        }
    }
    for (size_t i = 0; i < writer->weight_count; i++) {
        writer->weights[i].role = writer->weights[i].first->role;
    }
    OST_TRY(record_doubts(writer, error));
    return writer->target.stage == 3 ? check_stage_3(writer, error) : refuse_unsaved(writer, error);
}
