/* The files with the module's weights: the model file, and those of a pipeline's layers and of experts. */
#include <string.h>

#include "base/checked.h"
#include "base/text.h"
#include "codecs/torch_file.h"
#include "formats/deepspeed/write/writer.h"
#include "training/attributes.h"

static ost_value *size_of(ost_arena *arena, const ost_tensor *tensor) {
    return ost_torch_size_object(arena, tensor->ndim, tensor->shape);
}

/* A pipeline keeps its weights in layer files, unless it has experts. */
static bool uses_layer_files(const ost_ds_target *target) {
    return target->is_pipeline && !target->has_experts;
}

static bool is_parameter(const ost_ds_weight *weight) {
    return weight->role == OST_DS_TRAINED || weight->role == OST_DS_FROZEN;
}

/* Every stage that trains a tied module has it, whichever it is filed under. */
static bool is_in_module(const ost_ds_out_rank *rank, const ost_ds_weight *weight) {
    if (ost_ds_out_rank_holds(rank, weight)) {
        return weight->layer_experts == 0;
    }
    for (size_t g = 0; ost_starts_with(weight->key->text, "tied_modules.") && g < rank->group_count; g++) {
        for (size_t i = 0; i < rank->groups[g].count; i++) {
            if (rank->groups[g].members[i] == weight) {
                return true;
            }
        }
    }
    return false;
}

/* At stage 3 the module has an empty tensor for each parameter. `last` is reused, to keep the file's entries few. */
static OST_FALLIBLE placeholder(ost_arena *arena, optstate_dtype dtype, ost_value **last, optstate_error *error) {
    if (*last && (*last)->tensor->dtype == dtype) {
        return OPTSTATE_OK;
    }
    const int64_t length = 0;
    ost_tensor *tensor;
    OST_TRY(ost_tensor_create(arena, dtype, 1, &length, &tensor, error));
    *last = ost_value_tensor(arena, tensor);
    OST_NEED(*last, error);
    return OPTSTATE_OK;
}

/* Puts an entry where the source had it: in the dictionary of the submodule that its name starts with. */
static bool put_in_module(ost_arena *arena, ost_value *module, const ost_value *submodules, ost_value *key,
                          ost_value *value) {
    for (const char *dot = submodules ? strchr(key->text, '.') : NULL; dot; dot = strchr(dot + 1, '.')) {
        const ost_value prefix = {.kind = OPTSTATE_STRING, .text = key->text, .size = (size_t)(dot - key->text)};
        const ost_value *inner = ost_map_find(submodules, &prefix);
        if (ost_value_is(inner, OPTSTATE_MAP) && ost_value_is(ost_map_find(module, &prefix), OPTSTATE_MAP)) {
            ost_value *rest = ost_value_string(arena, dot + 1);
            return rest && put_in_module(arena, ost_map_find(module, &prefix), inner, rest, value);
        }
    }
    return ost_map_put(arena, module, key, value);
}

static OST_FALLIBLE add_module(ost_ds_out_rank *rank, ost_value *root, optstate_error *error) {
    const ost_ds_writer *writer = rank->writer;
    ost_arena *arena = writer->arena;
    const bool in_layers = uses_layer_files(&writer->target);
    const ost_value *submodules = ost_map_get(writer->framework, OST_DS_SUBMODULES);
    ost_value *module = ost_value_is(submodules, OPTSTATE_MAP)
                            ? ost_value_copy(arena, submodules)
                            : ost_value_new(arena, in_layers ? OPTSTATE_NONE : OPTSTATE_MAP);
    ost_value *empty = NULL;
    ost_value *buffers = ost_value_new(arena, OPTSTATE_LIST), *shared = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(ost_map_set(arena, root, "module", module) && ost_map_set(arena, root, "buffer_names", buffers) &&
                 ost_map_set(arena, root, "shared_params", shared),
             error);
    for (const ost_ds_weight *weight = writer->weights; weight < writer->weights + writer->weight_count; weight++) {
        if (!is_in_module(rank, weight)) {
            continue;
        }
        OST_NEED(weight->role != OST_DS_BUFFER || ost_list_append(arena, buffers, weight->key), error);
        if (in_layers) {
            continue;
        }
        ost_value *value;
        OST_TRY(ost_ds_out_rank_value(rank, weight, &value, error));
        if (writer->target.stage == 3 && is_parameter(weight)) {
            OST_TRY(placeholder(arena, value->tensor->dtype, &empty, error));
            value = empty;
        }
        const bool is_tied = weight->first != weight && is_parameter(weight);
        OST_NEED(put_in_module(arena, module, submodules, weight->key, value) &&
                     (!is_tied || ost_map_put(arena, shared, weight->key, weight->first->key)),
                 error);
    }
    const ost_value *unsaved = writer->target.stage == 3 ? ost_map_get(writer->framework, OST_DS_UNSAVED) : NULL;
    for (size_t i = 0; i < ost_value_count(unsaved); i++) {
        OST_TRY(placeholder(arena, writer->target.dtype, &empty, error));
        OST_NEED(!ost_value_as_string(unsaved->items[i]) || ost_ds_weight_named(writer, unsaved->items[i]) ||
                     put_in_module(arena, module, submodules, unsaved->items[i], empty),
                 error);
    }
    return OPTSTATE_OK;
}

/* The loader wants a fragment for every frozen parameter of the live model, or else None. So a source that left frozen
 * weights out gets None. Below stage 3 a fragment costs nothing, and a tensor that may be a buffer gets one too. */
static OST_FALLIBLE add_frozen(ost_ds_out_rank *rank, int dp_rank, ost_value *root, optstate_error *error) {
    const ost_ds_writer *writer = rank->writer;
    ost_arena *arena = writer->arena;
    const ost_ds_target *target = &writer->target;
    ost_value *shapes = ost_value_new(arena, OPTSTATE_MAP), *fragments = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(shapes && fragments, error);
    const bool wanted = target->stage > 0 && !target->is_pipeline && !target->has_experts && !target->lacks_frozen;
    for (size_t i = 0; wanted && i < writer->weight_count; i++) {
        const ost_ds_weight *weight = &writer->weights[i];
        const bool may_be_frozen = weight->role == OST_DS_FROZEN || (weight->role_is_guessed && target->stage < 3);
        if (!may_be_frozen || weight->first != weight) {
            continue;
        }
        ost_value *value;
        OST_TRY(ost_ds_out_rank_value(rank, weight, &value, error));
        OST_NEED(
            weight->role != OST_DS_FROZEN || ost_map_put(arena, shapes, weight->key, size_of(arena, value->tensor)),
            error);
        if (target->stage == 3) {
            OST_TRY(ost_ds_cut_fragment(writer, value->tensor, dp_rank, &value, error));
        }
        OST_NEED(ost_map_put(arena, fragments, weight->key, value), error);
    }
    if (shapes->count == 0) {
        shapes = fragments = ost_value_new(arena, OPTSTATE_NONE);
    }
    OST_NEED(ost_map_set(arena, root, "frozen_param_shapes", shapes) &&
                 ost_map_set(arena, root, "frozen_param_fragments", fragments),
             error);
    return OPTSTATE_OK;
}

static OST_FALLIBLE add_optimizer(ost_ds_out_rank *rank, const ost_ds_flats *flats, ost_value *root,
                                  optstate_error *error) {
    ost_arena *arena = rank->writer->arena;
    ost_value *optimizer = ost_value_new(arena, OPTSTATE_NONE);
    ost_value *buffers = ost_value_new(arena, flats->count > 0 ? OPTSTATE_LIST : OPTSTATE_NONE);
    if (rank->writer->target.stage == 0 && flats->count > 0) {
        OST_TRY(ost_ds_unpartitioned_optimizer(rank, flats, &optimizer, error));
    }
    OST_NEED(ost_map_set(arena, root, "optimizer", optimizer) && ost_map_set(arena, root, "param_shapes", buffers),
             error);
    for (size_t f = 0; f < flats->count; f++) {
        ost_value *shapes = ost_value_new(arena, OPTSTATE_MAP);
        OST_NEED(ost_value_reserve(arena, shapes, flats->items[f].count) && ost_list_append(arena, buffers, shapes),
                 error);
        ost_value *size = NULL;
        for (size_t i = 0; i < flats->items[f].count; i++) {
            const ost_ds_flat_member *member = &flats->items[f].members[i];
            const ost_tensor *before = i ? member[-1].weight : NULL;
            if (!before || !ost_tensor_has_shape(member->weight, before->ndim, before->shape)) {
                size = size_of(arena, member->weight);
            }
            OST_NEED(ost_map_put(arena, shapes, member->name, size), error);
        }
    }
    return OPTSTATE_OK;
}

static const char *layer_file_name(const ost_ds_out_rank *rank, int64_t layer) {
    ost_arena *arena = rank->writer->arena;
    return rank->writer->target.tp > 1
               ? ost_arena_printf(arena, "layer_%02lld-model_%02d-model_states.pt", (long long)layer, rank->tp_rank)
               : ost_arena_printf(arena, "layer_%02lld-model_states.pt", (long long)layer);
}

static const char *expert_file_name(const ost_ds_out_rank *rank, const ost_ds_weight *weight) {
    return ost_arena_printf(rank->writer->arena, "layer_%lld_expert_%lld_mp_rank_%02d_model_states.pt",
                            (long long)ost_value_int_or(ost_attribute(weight->source, OST_DS_ATTR_MOE_LAYER), 0),
                            (long long)ost_value_int_or(ost_attribute(weight->source, OST_ATTR_EXPERT), 0),
                            rank->number);
}

static OST_FALLIBLE file_weight(ost_ds_out_rank *rank, ost_value *files, const char *file, const char *key,
                                const ost_ds_weight *weight, optstate_error *error) {
    ost_arena *arena = rank->writer->arena;
    ost_value *value;
    OST_TRY(ost_ds_out_rank_value(rank, weight, &value, error));
    OST_NEED(file && ost_map_set(arena, ost_map_branch(arena, files, file), key, value), error);
    return OPTSTATE_OK;
}

/* The loader wants a file for every layer that is a module, with or without weights. */
static OST_FALLIBLE sort_layers(ost_ds_out_rank *rank, ost_value *files, optstate_error *error) {
    const ost_ds_writer *writer = rank->writer;
    const ost_value *layers = ost_map_get(writer->framework, OST_DS_LAYERS);
    for (size_t i = 0; i < ost_value_count(layers); i++) {
        const char *file = layer_file_name(rank, ost_value_int_or(layers->items[i], 0));
        OST_NEED(file && ost_map_branch(writer->arena, files, file), error);
    }
    for (const ost_ds_weight *weight = writer->weights; weight < writer->weights + writer->weight_count; weight++) {
        const char *name = weight->key->text;
        const size_t digits = strspn(name, "0123456789");
        const char *number = ost_arena_copy(writer->arena, name, digits);
        int layer;
        OST_NEED(number, error);
        if (name[digits] == '.' && ost_match_numbers("#", number, &layer)) {
            OST_TRY(file_weight(rank, files, layer_file_name(rank, layer), name + digits + 1, weight, error));
        } else if (!ost_starts_with(name, "tied_modules.")) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "model/%s belongs to no layer of the pipeline: its name must start with the layer's number",
                            name);
        }
    }
    return OPTSTATE_OK;
}

static OST_FALLIBLE add_side_files(ost_ds_out_rank *rank, optstate_error *error) {
    ost_ds_writer *writer = rank->writer;
    ost_value *files = ost_value_new(writer->arena, OPTSTATE_MAP);
    OST_NEED(files, error);
    /* Layer files do not name their stage, so the first one adds them all. */
    if (uses_layer_files(&writer->target) && rank->stage == 0) {
        OST_TRY(sort_layers(rank, files, error));
    }
    for (const ost_ds_weight *weight = writer->weights; weight < writer->weights + writer->weight_count; weight++) {
        if (weight->layer_experts > 0 && ost_ds_out_rank_holds(rank, weight)) {
            OST_TRY(file_weight(rank, files, expert_file_name(rank, weight), weight->key->text, weight, error));
        }
    }
    for (size_t i = 0; i < files->count; i++) {
        OST_TRY(ost_ds_add_file(writer, files->keys[i]->text, files->items[i], error));
    }
    return OPTSTATE_OK;
}

static bool add_entries(ost_arena *arena, ost_value *map, const ost_value *from) {
    for (size_t i = 0; ost_value_is(from, OPTSTATE_MAP) && i < from->count; i++) {
        if (!ost_map_put(arena, map, from->keys[i], from->items[i])) {
            return false;
        }
    }
    return true;
}

optstate_status ost_ds_add_model_files(ost_ds_out_rank *rank, const ost_ds_flats *flats, int dp_rank,
                                       optstate_error *error) {
    ost_ds_writer *writer = rank->writer;
    ost_arena *arena = writer->arena;
    ost_value *root = ost_value_new(arena, OPTSTATE_MAP);
    OST_TRY(add_module(rank, root, error));
    OST_TRY(add_optimizer(rank, flats, root, error));
    OST_TRY(add_frozen(rank, dp_rank, root, error));
    const ost_value *by_rank = ost_map_get(writer->framework, OST_DS_RANK_CLIENT_STATE);
    const int64_t source_rank = (int64_t)rank->stage * OST_MAX(writer->state->layout.tp, 1) + rank->tp_rank;
    OST_NEED(add_entries(arena, root, writer->engine_state) &&
                 add_entries(arena, root, ost_map_get_int(by_rank, source_rank)),
             error);
    const char *name =
        writer->target.stage == 3
            ? ost_arena_printf(arena, "zero_pp_rank_%d_mp_rank_%02d_model_states.pt", dp_rank, rank->number)
            : ost_arena_printf(arena, "mp_rank_%02d_model_states.pt", rank->number);
    OST_TRY(ost_ds_add_file(writer, name, root, error));
    return add_side_files(rank, error);
}
