/* The items of the distributed checkpoint. Megatron asks for the keys that its own modules have, and passes over the
 * rest. So the result offers what any of its kinds of layer and optimizer ask for, with each tensor stored once. */
#include <ctype.h>
#include <inttypes.h>
#include <string.h>

#include "base/checked.h"
#include "base/name_list.h"
#include "codecs/dcp.h"
#include "formats/megatron/write/writer.h"
#include "state/view.h"
#include "training/layout/steps.h"
#include "training/pytorch_target.h"

#define LAYERS "decoder.layers."
#define STATE "optimizer.state."
#define MOST_MODULES (1 << 20)

/* The norm before a layer's experts, in Megatron's own layers and in Transformer Engine's. */
static const char *const NORM_NAMES[] = {"mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight"};

typedef struct listing {
    ost_megatron_job *job;
    ost_arena *arena;
    ost_dcp_contents contents;
    ost_value *spare_keys;
    ost_value *shapes;   /* of the tensors in the old form, as its loader asks for them */
    ost_value *no_state; /* [None] */
} listing;

int ost_megatron_stacked_axes(const char *key) {
    const char *layers = strstr(key, LAYERS);
    return (layers && !isdigit((unsigned char)layers[strlen(LAYERS)])) + (strstr(key, ".experts.experts.") != NULL);
}

/* The first item under a key stays. */
static optstate_status add_item(listing *at, const char *key, ost_value *leaf, bool is_spare, optstate_error *error) {
    OST_NEED(key && leaf, error);
    if (ost_map_get(at->contents.paths, key)) {
        return OPTSTATE_OK;
    }
    ost_value *name = ost_value_string(at->arena, key);
    OST_NEED(ost_map_put(at->arena, at->contents.paths, name, name) &&
                 ost_list_append(at->arena, at->contents.leaves, leaf) &&
                 (!is_spare || ost_list_append(at->arena, at->spare_keys, name)),
             error);
    return OPTSTATE_OK;
}

/* `key` with another ending, or NULL when memory runs out. */
static const char *with_ending(const listing *at, const char *key, const char *old, const char *ending) {
    return ost_arena_printf(at->arena, "%.*s%s", (int)(strlen(key) - strlen(old)), key, ending);
}

/* NULL unless the weight is the norm before experts. */
static optstate_status find_second_name(const listing *at, const char *key, const char **second,
                                        optstate_error *error) {
    *second = NULL;
    for (size_t i = 0; i < OST_COUNT_OF(NORM_NAMES); i++) {
        if (ost_ends_with(key, NORM_NAMES[i])) {
            const char *router = with_ending(at, key, NORM_NAMES[i], "mlp.router.weight");
            const char *other = with_ending(at, key, NORM_NAMES[i], NORM_NAMES[!i]);
            OST_NEED(router && other, error);
            *second = ost_map_get(at->job->weights, router) && !ost_map_get(at->job->weights, other) ? other : NULL;
        }
    }
    return OPTSTATE_OK;
}

/* One block for each layer and expert, flattened on a last axis. The loader cuts it for its own ranks, but
 * cannot take gate and up from one block. */
static optstate_status to_old_form(const listing *at, const char *key, ost_tensor **tensor, optstate_error *error) {
    const ost_tensor *from = *tensor;
    const int stacked = ost_megatron_stacked_axes(key);
    int64_t shape[OPTSTATE_MAX_DIMS];
    if (from->ndim == OPTSTATE_MAX_DIMS) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "%s has too many axes for Megatron 0.14's form", key);
    }
    shape[from->ndim] = 1;
    for (int axis = 0; axis < from->ndim; axis++) {
        shape[axis] = axis < stacked ? from->shape[axis] : 1;
        shape[from->ndim] *= axis < stacked ? 1 : from->shape[axis];
    }
    if (ost_glob_match_any(OST_WORDS("*linear_fc1.weight", "*linear_fc1.bias"), key) && stacked < from->ndim &&
        from->shape[stacked] % 2 == 0) {
        shape[stacked] = 2;
        shape[from->ndim] /= 2;
    }
    return ost_view_reshape(at->arena, from, 0, from->ndim + 1, shape, tensor, error);
}

/* Adds the tensor under each of its names behind each of the prefixes. A weight has the one prefix "". */
static optstate_status add_tensor(listing *at, const char *const *prefixes, const char *key, ost_tensor *tensor,
                                  optstate_dtype dtype, optstate_error *error) {
    ost_arena *arena = at->arena;
    const char *names[2] = {key};
    OST_TRY(find_second_name(at, key, &names[1], error));
    if (ost_is_among(key, OST_WORDS(OST_MEGATRON_EMBEDDING, "output_layer.weight")) && tensor->ndim == 2 &&
        tensor->shape[0] < at->job->padded_vocabulary) {
        OST_TRY(ost_step_pad(arena, tensor, at->job->padded_vocabulary, &tensor, error));
    }
    if (dtype && dtype != tensor->dtype && optstate_dtype_is_float(tensor->dtype)) {
        OST_TRY(ost_view_cast(arena, tensor, dtype, &tensor, error));
    }
    ost_value *facts = NULL;
    if (**prefixes && at->job->has_old_form) {
        facts = ost_value_new(arena, OPTSTATE_MAP);
        OST_NEED(ost_map_set(arena, facts, "nd_reformulated_orig_global_shape",
                             ost_value_ints(arena, OPTSTATE_TUPLE, tensor->shape, (size_t)tensor->ndim)),
                 error);
        OST_TRY(to_old_form(at, key, &tensor, error));
    }
    OST_TRY(ost_tensor_seal(arena, tensor, error));
    ost_value *leaf = ost_value_tensor(arena, tensor);
    for (size_t p = 0; prefixes[p]; p++) {
        for (size_t n = 0; n < OST_COUNT_OF(names) && names[n]; n++) {
            const char *full = ost_arena_printf(arena, "%s%s", prefixes[p], names[n]);
            OST_TRY(add_item(at, full, leaf, p || n, error));
            OST_NEED(!facts || ost_map_set(arena, at->shapes, full, facts), error);
        }
    }
    return OPTSTATE_OK;
}

static optstate_status add_states(listing *at, const ost_parameter *parameter, optstate_error *error) {
    const ost_megatron_job *job = at->job;
    const char *const *masters =
        job->has_old_form ? OST_WORDS(STATE "fp32_param.") : OST_WORDS(STATE "param.", STATE "fp32_param.");
    OST_TRY(ost_parameter_check_master(parameter, error));
    if (!ost_megatron_has_no_masters(job)) {
        OST_TRY(add_tensor(at, masters, parameter->name, parameter->master ? parameter->master : parameter->weight,
                           OPTSTATE_F32, error));
    }
    for (size_t i = 0; i < parameter->states->count; i++) {
        const char *kind = ost_value_as_string(parameter->states->keys[i]);
        ost_tensor *state = ost_value_as_tensor(parameter->states->items[i]);
        if (!kind || !state || ost_is_among(kind, OST_WORDS("master", "step", "beta1_pow_acc", "beta2_pow_acc"))) {
            continue;
        }
        if (!ost_tensor_has_shape(state, parameter->weight->ndim, parameter->weight->shape)) {
            return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                            "Megatron holds optimizer state in its weight's shape, and the %s of %s has another. For "
                            "the weights alone, pass --exclude " OST_OPTIMIZER,
                            kind, parameter->name);
        }
        const char *prefix = ost_arena_printf(at->arena, STATE "%s.", kind);
        OST_NEED(prefix, error);
        OST_TRY(add_tensor(at, OST_WORDS(prefix), parameter->name, state, OPTSTATE_F32, error));
    }
    return OPTSTATE_OK;
}

static optstate_status add_tensors(listing *at, optstate_error *error) {
    const ost_megatron_job *job = at->job;
    ost_training *training;
    ost_name_list untrained = {0};
    OST_TRY(ost_training_of(job->state, &training, error));
    for (size_t i = 0; i < job->weights->count; i++) {
        const char *key = job->weights->keys[i]->text;
        ost_tensor *weight = ost_value_as_tensor(job->weights->items[i]);
        if (!weight) {
            continue;
        }
        const ost_parameter *parameter = job->optimizer ? ost_parameter_of(training, weight) : NULL;
        const bool is_trained = parameter && ost_parameter_shaped_state(parameter);
        const bool takes_master = is_trained && parameter->master && ost_megatron_has_no_masters(job);
        OST_TRY(
            add_tensor(at, OST_WORDS(""), key, takes_master ? parameter->master : weight, job->options->dtype, error));
        OST_TRY(is_trained ? add_states(at, parameter, error) : OPTSTATE_OK);
        if (!is_trained && job->optimizer && !job->was_megatron) {
            ost_name_list_add(&untrained, key);
        }
    }
    return untrained.count ? ost_state_warn(job->state, error,
                                            "the optimizer has no state for %s. Megatron resumes only if the new run "
                                            "freezes them, or with --no-load-optim",
                                            ost_name_list_text(&untrained))
                           : OPTSTATE_OK;
}

/* An item for each layer and expert, whose name has its place and their counts. */
static optstate_status add_extra_states(listing *at, const char *module, const ost_tensor *weight,
                                        optstate_error *error) {
    OST_NEED(module, error);
    const int axes = OST_MIN(ost_megatron_stacked_axes(module), weight->ndim);
    const int64_t outer = axes > 0 ? weight->shape[0] : 1, inner = axes > 1 ? weight->shape[1] : 1;
    if (outer > MOST_MODULES || inner > MOST_MODULES ||
        outer * inner > MOST_MODULES - (int64_t)at->contents.leaves->count) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "the model has more than %d modules", MOST_MODULES);
    }
    for (int64_t i = 0; i < outer * inner; i++) {
        const char *key =
            axes > 1 ? ost_arena_printf(at->arena, "%s_extra_state/shard_%" PRId64 ".%" PRId64 "_%" PRId64 ".%" PRId64,
                                        module, i / inner, i % inner, outer, inner)
                     : ost_arena_printf(at->arena, "%s_extra_state/shard_%" PRId64 "_%" PRId64, module, i, outer);
        OST_TRY(add_item(at, key, at->no_state, false, error));
    }
    return OPTSTATE_OK;
}

/* Megatron's own linear layers have an extra state. Transformer Engine's norms have one too, and in 0.14 so has its
 * attention. All take None for "no FP8 scales yet". */
static optstate_status add_modules(listing *at, const char *key, const ost_tensor *weight, optstate_error *error) {
    const char *second;
    OST_TRY(find_second_name(at, key, &second, error));
    key = second && ost_ends_with(second, ".weight") ? second : key;
    if (ost_glob_match("*.linear_*.weight", key) || ost_ends_with(key, "layernorm.weight")) {
        OST_TRY(add_extra_states(at, with_ending(at, key, "weight", ""), weight, error));
    }
    if (ost_ends_with(key, "attention.linear_proj.weight")) {
        OST_TRY(add_extra_states(at, with_ending(at, key, "linear_proj.weight", "core_attention."), weight, error));
    }
    return OPTSTATE_OK;
}

/* A Megatron source's own: FP8 scales, and the generators of its ranks. Megatron would have run their objects anyway.
 */
static optstate_status carry_objects(listing *at, optstate_error *error) {
    const ost_megatron_job *job = at->job;
    const ost_value *objects = ost_map_get(job->source.common, OST_MEGATRON_OBJECTS);
    const bool keeps_generators = job->keeps_ranks && job->iteration >= 0;
    int64_t generators = 0;
    ost_value *carried = ost_value_new(at->arena, OPTSTATE_MAP);
    OST_NEED(carried, error);
    for (size_t i = 0; ost_value_is(objects, OPTSTATE_MAP) && i < objects->count; i++) {
        const char *key = ost_value_as_string(objects->keys[i]);
        const bool is_generator = key && ost_starts_with(key, "rng_state/");
        if (key && !ost_starts_with(key, "rerun_state_machine") && (keeps_generators || !is_generator)) {
            generators += is_generator;
            OST_NEED(ost_map_put(at->arena, carried, objects->keys[i], objects->items[i]), error);
            OST_TRY(add_item(at, key, objects->items[i], false, error));
        }
    }
    const int64_t ranks = ost_megatron_arg(job, "tensor_model_parallel_size", 1) *
                          ost_megatron_arg(job, "pipeline_model_parallel_size", 1);
    OST_NEED(ost_map_set(at->arena, job->args, "no_save_rng", ost_value_bool(at->arena, generators != ranks)), error);
    const bool is_trusted = job->options->trust_objects || ost_is_among(job->state->format, OST_WORDS("megatron"));
    return is_trusted ? OPTSTATE_OK : ost_pytorch_refuse_code(carried, error);
}

optstate_status ost_megatron_add_items(ost_megatron_job *job, const char *folder, ost_output *output,
                                       optstate_error *error) {
    ost_arena *arena = job->arena;
    listing at = {job,
                  arena,
                  {ost_value_new(arena, OPTSTATE_MAP), ost_value_new(arena, OPTSTATE_LIST),
                   ost_value_new(arena, OPTSTATE_MAP), folder, .is_flat = true},
                  ost_value_new(arena, OPTSTATE_LIST),
                  ost_value_new(arena, OPTSTATE_MAP),
                  ost_value_new(arena, OPTSTATE_LIST)};
    OST_NEED(at.contents.paths && at.contents.leaves &&
                 ost_list_append(arena, at.no_state, ost_value_new(arena, OPTSTATE_NONE)) &&
                 ost_map_set(arena, at.contents.own_fields, OST_DCP_SPARE_KEYS, at.spare_keys) &&
                 ost_map_set(arena, at.contents.own_fields, "mcore_data", at.shapes),
             error);
    OST_TRY(add_tensors(&at, error));
    OST_TRY(carry_objects(&at, error));
    for (size_t i = 0; i < job->weights->count; i++) {
        const ost_tensor *weight = ost_value_as_tensor(job->weights->items[i]);
        OST_TRY(weight ? add_modules(&at, job->weights->keys[i]->text, weight, error) : OPTSTATE_OK);
    }
    return ost_dcp_write_files(output, &at.contents, error);
}
