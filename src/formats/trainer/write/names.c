/* Names for the indices of optimizer.pt. The Trainer makes two groups by a rule on names, each in the model's order.
 * The weights' file has lost that order, so it is worked out again, and the moments' shapes must bear it out. */
#include "training/names.h"

#include <string.h>

#include "formats/deepspeed/deepspeed.h"
#include "formats/hf/hf.h"
#include "formats/hf/peft_methods.h"
#include "formats/trainer/write/writer.h"
#include "io/folder.h"
#include "training/attributes.h"
#include "training/layout/layout.h"
#include "training/layout/live.h"
#include "training/roles.h"

#define WAYS_OUT                                                                                               \
    "pass --names FILE, a JSON list that the training script can write:\n"                                     \
    "  names = {p: name for name, p in trainer.model.named_parameters()}\n"                                    \
    "  json.dump([names[p] for group in trainer.create_optimizer().param_groups for p in group[\"params\"]], " \
    "file)"

typedef struct naming {
    ost_state *state;
    ost_arena *arena;
    const ost_trainer_adapter *adapter;
    const ost_value *model;
    const ost_optimizer *optimizer;
    const char *order;
    bool is_in_order; /* the weights' file keeps the model's order */
    ost_trainer_weights candidates;
    ost_value *names; /* a list, or NULL while they are not proved */
} naming;

static optstate_status may_be_trained(const naming *at, const ost_trainer_weight *weight, bool *may_be,
                                      optstate_error *error) {
    const ost_role role = ost_role_of(weight->tensor);
    *may_be = optstate_dtype_is_float(weight->tensor->dtype) && !ost_attribute(weight->tensor, OST_ATTR_ALIAS_OF) &&
              role != OST_ROLE_FROZEN && role != OST_ROLE_BUFFER &&
              !ost_ends_with_any(weight->name, OST_WORDS(".running_mean", ".running_var"));
    /* An adapter's file may have frozen embeddings too. */
    if (*may_be && at->adapter->config && !ost_ends_with(weight->name, "bias")) {
        const char *saved;
        OST_TRY(ost_peft_saved_key(at->arena, ost_peft_method_of(at->adapter->config), at->adapter->name, weight->name,
                                   &saved, error));
        *may_be = saved != NULL;
    }
    return OPTSTATE_OK;
}

static optstate_status list_candidates(naming *at, optstate_error *error) {
    ost_trainer_weights *list = &at->candidates;
    OST_NEED(list->items = OST_NEW(at->arena, ost_trainer_weight, at->model->count + 1), error);
    for (size_t i = 0; i < at->model->count; i++) {
        ost_trainer_weight weight = {.key = at->model->keys[i], .tensor = ost_value_as_tensor(at->model->items[i])};
        bool may_be = false;
        if (weight.tensor && weight.key->kind == OPTSTATE_STRING) {
            OST_NEED(weight.name = ost_trainer_live_name(at->arena, at->adapter, weight.key->text), error);
            OST_TRY(may_be_trained(at, &weight, &may_be, error));
        }
        list->items[list->count] = weight;
        list->count += may_be;
    }
    return OPTSTATE_OK;
}

static ost_value *shape_of(ost_arena *arena, const ost_tensor *tensor) {
    return ost_value_ints(arena, OPTSTATE_TUPLE, tensor->shape, (size_t)tensor->ndim);
}

/* A copy without the weights whose shape no parameter of the group has, which are frozen or buffers. */
static optstate_status keep_shapes(ost_arena *arena, const ost_group *group, ost_trainer_weights weights,
                                   ost_trainer_weights *kept, optstate_error *error) {
    ost_value *shapes = ost_value_new(arena, OPTSTATE_MAP);
    *kept = (ost_trainer_weights){OST_NEW(arena, ost_trainer_weight, weights.count + 1)};
    OST_NEED(shapes && kept->items, error);
    bool has_any_shape = false;
    for (size_t i = 0; i < group->count; i++) {
        const ost_tensor *moment = ost_parameter_shaped_state(&group->parameters[i]);
        has_any_shape |= !moment;
        OST_NEED(!moment || ost_map_put(arena, shapes, shape_of(arena, moment), group->parameters[i].key), error);
    }
    for (size_t i = 0; i < weights.count; i++) {
        const ost_value *shape = shape_of(arena, weights.items[i].tensor);
        OST_NEED(shape, error);
        kept->items[kept->count] = weights.items[i];
        kept->count += has_any_shape || ost_map_find(shapes, shape);
    }
    return OPTSTATE_OK;
}

/* The group is a subsequence of the weights, in one way only if its earliest fit is also its latest. */
static optstate_status fit_in_order(ost_arena *arena, const ost_group *group, ost_trainer_weights weights,
                                    ost_value *names, bool *is_proved, optstate_error *error) {
    size_t found = 0;
    for (size_t i = 0; i < weights.count && found < group->count; i++) {
        if (ost_parameter_fits(&group->parameters[found], weights.items[i].tensor)) {
            OST_NEED(ost_list_append(arena, names, weights.items[i].key), error);
            found++;
        }
    }
    *is_proved = found == group->count;
    for (size_t i = weights.count; *is_proved && found > 0 && i-- > 0;) {
        if (ost_parameter_fits(&group->parameters[found - 1], weights.items[i].tensor)) {
            *is_proved = names->items[names->count - group->count + --found] == weights.items[i].key;
        }
    }
    return OPTSTATE_OK;
}

static optstate_status name_group(const naming *at, const ost_group *group, ost_trainer_weights candidates,
                                  ost_value *names, bool *is_proved, optstate_error *error) {
    ost_trainer_weights weights;
    OST_TRY(keep_shapes(at->arena, group, candidates, &weights, error));
    const ost_parameter *shaped = weights.count == group->count ? group->parameters : NULL;
    *is_proved = true;
    OST_TRY(at->is_in_order ? OPTSTATE_OK : ost_trainer_sort(weights, at->order, shaped, is_proved, error));
    return *is_proved ? fit_in_order(at->arena, group, weights, names, is_proved, error) : OPTSTATE_OK;
}

/* Group g is among `members[g]`; given NULL, among all. */
static optstate_status name_groups(naming *at, const ost_trainer_weights *members, optstate_error *error) {
    ost_value *names = ost_value_new(at->arena, OPTSTATE_LIST);
    OST_NEED(names, error);
    bool is_proved = true;
    for (size_t g = 0; is_proved && g < at->optimizer->group_count; g++) {
        OST_TRY(
            name_group(at, &at->optimizer->groups[g], members ? members[g] : at->candidates, names, &is_proved, error));
    }
    at->names = is_proved ? names : NULL;
    return OPTSTATE_OK;
}

static bool has_trainers_groups(const ost_optimizer *optimizer) {
    return optimizer->group_count == 2 &&
           ost_value_number_or(ost_map_get(optimizer->groups[1].fields, "weight_decay"), -1) == 0;
}

static optstate_status prove_names(naming *at, const char *assets, optstate_error *error) {
    ost_value *entries = NULL;
    OST_TRY(ost_trainer_is_source(at->state) ? ost_folder_list(at->arena, at->state->path, &entries, error)
                                             : OPTSTATE_OK);
    const char *file = ost_hf_weights_file(entries);
    OST_TRY(ost_trainer_find_order(at->state, assets, at->adapter, &at->order, error));
    OST_TRY(list_candidates(at, error));
    /* Every other file sorts its names, or gathers them kind by kind. */
    if (file && strcmp(file, "pytorch_model.bin") == 0) {
        OST_TRY(ost_trainer_is_model_order(at->candidates, &at->is_in_order, error));
    }
    for (int norms = 0; has_trainers_groups(at->optimizer) && !at->names && norms < OST_NORMS_GUESSES; norms++) {
        ost_trainer_weights members[2];
        OST_TRY(ost_trainer_split(at->arena, at->model, at->candidates, norms, members, error));
        OST_TRY(name_groups(at, members, error));
    }
    return OPTSTATE_OK;
}

/* `optimizer` stays NULL unless the state is a plain Trainer's run whose optimizer has no names at all. */
static optstate_status start(ost_state *state, const ost_trainer_adapter *adapter, naming *at, optstate_error *error) {
    ost_training *training;
    OST_TRY(ost_training_of(state, &training, error));
    const ost_optimizer *optimizer = ost_optimizer_named(training, OST_OPTIMIZER);
    const ost_model *model = ost_model_named(training, OST_MODEL);
    *at = (naming){state, &state->arena, adapter, model ? model->branch : NULL};
    if (model && optimizer && optimizer->is_indexed && !optimizer->fault && optimizer->count &&
        !ost_map_get(optimizer->groups[0].fields, "param_names") && ost_trainer_is_its_run(state) &&
        !ost_tree_find(state->root, OST_TRAINER_FRAMEWORK "/" OST_DS_TAG)) {
        at->optimizer = optimizer;
    }
    return OPTSTATE_OK;
}

/* The Trainer's optimizer has the parameters that are not frozen, also those that never had a gradient. */
static optstate_status mark_roles(const naming *at, optstate_error *error) {
    ost_value *trained = ost_value_new(at->arena, OPTSTATE_MAP);
    OST_NEED(trained, error);
    for (size_t i = 0; i < at->names->count; i++) {
        OST_NEED(ost_map_put(at->arena, trained, at->names->items[i], at->names->items[i]), error);
    }
    for (size_t i = 0; i < at->model->count; i++) {
        const char *name = ost_value_as_string(at->model->keys[i]);
        ost_tensor *tensor = ost_value_as_tensor(at->model->items[i]);
        if (!name || !tensor || ost_role_of(tensor) || !optstate_dtype_is_float(tensor->dtype) ||
            ost_attribute(tensor, OST_ATTR_ALIAS_OF)) {
            continue;
        }
        const bool is_parameter = ost_ends_with(name, ".weight") || (ost_ends_with(name, ".bias") && tensor->ndim == 1);
        const char *role = ost_map_find(trained, at->model->keys[i]) ? "parameter" : is_parameter ? "frozen" : NULL;
        OST_NEED(!role || ost_attribute_set(at->arena, tensor, OST_ATTR_ROLE, ost_value_string(at->arena, role)),
                 error);
    }
    return OPTSTATE_OK;
}

optstate_status ost_trainer_name_optimizer(ost_trainer_job *job, optstate_error *error) {
    naming at;
    OST_TRY(start(job->state, &job->adapter, &at, error));
    if (!at.optimizer || !has_trainers_groups(at.optimizer)) {
        return OPTSTATE_OK;
    }
    OST_TRY(prove_names(&at, job->options->assets_folder, error));
    if (!at.names) {
        return OST_FAIL(
            error, OPTSTATE_BAD_ARGUMENT,
            "optimizer.pt keeps its state by index, and the folder does not prove which weight is which: "
            "%s. %s" WAYS_OUT,
            at.order ? "the groups do not fit the architecture in exactly one way"
                     : "the order of the model's modules is not known, and shapes alone leave doubt",
            !at.order && (job->adapter.config || !ost_trainer_is_source(job->state)) && !job->options->assets_folder
                ? "Give --assets the base model's folder, with its config.json, or "
                : "To go on, ");
    }
    OST_TRY(mark_roles(&at, error));
    return ost_optimizer_bind_names(job->state, at.names, error);
}

/* The optimizer has the live model's parameters, so the weights take that form until it has their names. Where that
 * fails they keep it, and no layout can be reached without --names. */
optstate_status ost_trainer_find_names(ost_state *state, const char *assets, optstate_error *error) {
    ost_training *training;
    OST_TRY(ost_training_of(state, &training, error));
    ost_optimizer *optimizer = ost_optimizer_named(training, OST_OPTIMIZER);
    if (!ost_trainer_is_its_run(state) || !optimizer || !optimizer->is_indexed || optimizer->fault) {
        return OPTSTATE_OK;
    }
    const bool was_saved = state->has_saved_names;
    ost_trainer_adapter adapter;
    naming at;
    OST_TRY(ost_edit_live_names(state, error));
    OST_TRY(ost_trainer_find_adapter(state, assets, &adapter, error));
    OST_TRY(start(state, &adapter, &at, error));
    OST_TRY(at.optimizer && has_trainers_groups(at.optimizer) ? prove_names(&at, assets, error) : OPTSTATE_OK);
    OST_TRY(at.names ? mark_roles(&at, error) : OPTSTATE_OK);
    OST_TRY(at.names ? ost_optimizer_bind_names(state, at.names, error) : OPTSTATE_OK);
    OST_TRY(ost_training_of(state, &training, error));
    optimizer = ost_optimizer_named(training, OST_OPTIMIZER);
    if (optimizer->is_indexed && ost_map_get(optimizer->groups[0].fields, "param_names")) {
        OST_TRY(ost_optimizer_try_names(state, training, optimizer, OST_ORDER_OF_FILES, error));
    }
    return was_saved && !state->has_saved_names && !optimizer->is_indexed
               ? ost_edit_model_layout(state, &(ost_layout_target){OST_LAYOUT_HF}, error)
               : OPTSTATE_OK;
}

/* A script writes the live model's names. */
static optstate_status respell(const naming *at, const ost_value **names, optstate_error *error) {
    ost_value *keys = ost_value_new(at->arena, OPTSTATE_MAP), *list = ost_value_new(at->arena, OPTSTATE_LIST);
    OST_NEED(keys && list, error);
    for (size_t i = 0; i < at->model->count; i++) {
        const char *key = ost_value_as_string(at->model->keys[i]);
        const char *live = key ? ost_trainer_live_name(at->arena, at->adapter, key) : NULL;
        OST_NEED(!key || (live && ost_map_set(at->arena, keys, live, at->model->keys[i])), error);
    }
    for (size_t i = 0; i < (*names)->count; i++) {
        ost_value *name = (*names)->items[i], *key = ost_map_find(keys, name);
        OST_NEED(ost_list_append(at->arena, list, key ? key : name), error);
    }
    *names = list;
    return OPTSTATE_OK;
}

optstate_status ost_trainer_fit_names(ost_state *state, const ost_value **names, optstate_error *error) {
    ost_trainer_adapter adapter;
    naming at;
    if (!ost_trainer_is_its_run(state)) {
        return OPTSTATE_OK;
    }
    OST_TRY(ost_edit_live_names(state, error));
    OST_TRY(ost_trainer_find_adapter(state, NULL, &adapter, error));
    OST_TRY(start(state, &adapter, &at, error));
    if (*names) {
        return at.model && adapter.config ? respell(&at, names, error) : OPTSTATE_OK;
    }
    if (!at.optimizer) {
        return OPTSTATE_OK;
    }
    OST_TRY(prove_names(&at, NULL, error));
    OST_TRY(at.names ? OPTSTATE_OK : name_groups(&at, NULL, error));
    *names = at.names;
    return at.names ? OPTSTATE_OK
                    : OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                               "--names " OST_NAMES_IN_ORDER
                               ": the weights' file does not keep the model's order, and the groups fit the model in "
                               "more ways than one, or in none. In its place, " WAYS_OUT);
}
