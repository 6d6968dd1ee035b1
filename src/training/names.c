#include "training/names.h"

#include <inttypes.h>
#include <string.h>

#include "base/checked.h"
#include "training/edit/tree.h"
#include "training/order.h"
#include "training/steps.h"
#include "training/wrappers.h"

#define WRITE_NAMES                                                                                 \
    "--names FILE, a JSON list with the name of each index, which the training script can write:\n" \
    "  names = {p: name for name, p in model.named_parameters()}\n"                                 \
    "  json.dump([names[p] for group in optimizer.param_groups for p in group[\"params\"]], file)\n"

/* By the groups' `param_names`. Without a model nothing can contradict them. */
static bool has_given_names(const ost_training *training, ost_optimizer *optimizer) {
    for (size_t i = 0; i < optimizer->count; i++) {
        const ost_parameter *parameter = &optimizer->parameters[i];
        const bool is_missing = parameter->model && !parameter->weight && training->model_count;
        if (!ost_parameter_given_name(parameter) || is_missing ||
            (parameter->weight && !ost_parameter_fits(parameter, parameter->weight))) {
            return false;
        }
    }
    for (size_t i = 0; i < optimizer->count; i++) {
        ost_parameter *parameter = &optimizer->parameters[i];
        parameter->weight_key = parameter->model ? parameter->weight_key : ost_parameter_given_name(parameter);
    }
    return true;
}

static optstate_status are_same_names(ost_arena *arena, ost_value **a, ost_value **b, size_t count, bool *are_same,
                                      optstate_error *error) {
    for (size_t i = 0; *are_same && i < count; i++) {
        const ost_value *one = ost_plain_name(arena, a[i], SIZE_MAX), *other = ost_plain_name(arena, b[i], SIZE_MAX);
        OST_NEED(one && other, error);
        *are_same = ost_value_equal(one, other);
    }
    return OPTSTATE_OK;
}

static void attach(ost_optimizer *optimizer, const ost_model *model, ost_value **keys) {
    for (size_t i = 0; i < optimizer->count; i++) {
        ost_parameter *parameter = &optimizer->parameters[i];
        parameter->weight_key = keys[i];
        parameter->model = model ? model->name : NULL;
        parameter->weight = model ? ost_map_find(model->branch, keys[i])->tensor : NULL;
    }
}

optstate_status ost_optimizer_match_weights(ost_state *state, const ost_training *training, ost_optimizer *optimizer,
                                            ost_order order, bool *is_matched, optstate_error *error) {
    *is_matched = has_given_names(training, optimizer);
    if (*is_matched || (order == OST_ORDER_OF_FILES && !state->keeps_model_order)) {
        return OPTSTATE_OK;
    }
    ost_arena *arena = &state->arena;
    ost_value **first = OST_NEW(arena, ost_value *, optimizer->count), **keys = first;
    const ost_model *found = NULL;
    size_t fitting = 0;
    bool are_same = true;
    for (size_t i = 0; i < OST_MIN(training->model_count, OST_MAX_SEARCHED_MODELS); i++) {
        const ost_model *model = &training->models[i];
        bool fits = false;
        OST_NEED(keys, error);
        OST_TRY(ost_fit_in_order(state, optimizer, model, order, keys, &fits, error));
        if (fits && optimizer->model && strcmp(model->name, optimizer->model) == 0) {
            attach(optimizer, model, keys);
            *is_matched = true;
            return OPTSTATE_OK;
        }
        if (fits && fitting++) {
            OST_TRY(are_same_names(arena, first, keys, optimizer->count, &are_same, error));
        } else if (fits) {
            found = model;
            keys = OST_NEW(arena, ost_value *, optimizer->count);
        }
    }
    *is_matched = fitting && are_same;
    if (*is_matched) {
        attach(optimizer, fitting == 1 ? found : NULL, first);
    }
    return OPTSTATE_OK;
}

static optstate_status put_names(ost_state *state, ost_optimizer *optimizer, optstate_error *error) {
    ost_value *distinct = ost_value_new(&state->arena, OPTSTATE_MAP);
    OST_NEED(distinct, error);
    for (size_t i = 0; i < optimizer->count; i++) {
        ost_value *key = optimizer->parameters[i].weight_key;
        OST_NEED(ost_map_put(&state->arena, distinct, key, key), error);
    }
    /* Where two models have a weight of one name, only the given names tell them apart. */
    for (size_t i = 0; i < optimizer->count; i++) {
        ost_parameter *parameter = &optimizer->parameters[i];
        ost_value *given = ost_parameter_given_name(parameter);
        parameter->key = given && distinct->count < optimizer->count ? given : parameter->weight_key;
    }
    return ost_optimizer_store(state, optimizer, error);
}

static optstate_status warn_of_order(ost_state *state, optstate_error *error) {
    return ost_state_warn(
        state, error,
        "the optimizer's state is stored by index; its names were inferred from the order and the "
        "shapes of the model's tensors. If the optimizer got them in another order, pass --names FILE");
}

optstate_status ost_optimizer_try_names(ost_state *state, const ost_training *training, ost_optimizer *optimizer,
                                        ost_order order, optstate_error *error) {
    if (!optimizer->is_indexed) {
        return OPTSTATE_OK;
    }
    bool is_matched = false;
    OST_TRY(ost_optimizer_require_sound(optimizer, error));
    OST_TRY(ost_optimizer_match_weights(state, training, optimizer, order, &is_matched, error));
    return is_matched ? put_names(state, optimizer, error) : OPTSTATE_OK;
}

static bool is_named_by_order(const ost_optimizer *optimizer) {
    return optimizer->is_indexed && !ost_parameter_given_name(optimizer->parameters) &&
           !ost_optimizer_has_masters(optimizer);
}

optstate_status ost_optimizer_need_names(ost_state *state, const ost_training *training, ost_optimizer *optimizer,
                                         const char *target, optstate_error *error) {
    const bool is_inferred = is_named_by_order(optimizer);
    OST_TRY(ost_optimizer_try_names(state, training, optimizer, OST_ORDER_OF_FILES, error));
    if (!optimizer->is_indexed) {
        return is_inferred ? warn_of_order(state, error) : OPTSTATE_OK;
    }
    return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                    "%s needs the name of each optimizer parameter, but the source keeps their state by index, and "
                    "shapes alone do not prove which is which. If each group got its parameters in the order of "
                    "model.parameters(), pass --names " OST_NAMES_IN_ORDER ". Otherwise pass " WRITE_NAMES
                    "Or leave the optimizer out with --exclude '%s/*'",
                    target, *optimizer->name ? optimizer->name : "*");
}

/* `optimizer` is NULL unless the chosen one is indexed. */
static optstate_status choose_indexed(ost_state *state, ost_training **training, ost_optimizer **optimizer,
                                      optstate_error *error) {
    OST_TRY(ost_training_of(state, training, error));
    OST_TRY(ost_training_choose_optimizer(*training, optimizer, error));
    *optimizer = *optimizer && (*optimizer)->is_indexed ? *optimizer : NULL;
    return *optimizer ? ost_optimizer_require_sound(*optimizer, error) : OPTSTATE_OK;
}

optstate_status ost_optimizer_infer_names(ost_state *state, optstate_error *error) {
    ost_training *training = NULL;
    ost_optimizer *optimizer = NULL;
    OST_TRY(choose_indexed(state, &training, &optimizer, error));
    const bool is_inferred = optimizer && is_named_by_order(optimizer);
    OST_TRY(optimizer ? ost_optimizer_try_names(state, training, optimizer, OST_ORDER_OF_MODEL, error) : OPTSTATE_OK);
    return is_inferred && !optimizer->is_indexed ? warn_of_order(state, error) : OPTSTATE_OK;
}

optstate_status ost_optimizer_name_in_order(ost_state *state, optstate_error *error) {
    ost_training *training = NULL;
    OST_TRY(ost_training_of(state, &training, error));
    for (size_t i = 0; i < training->optimizer_count; i++) {
        ost_optimizer *optimizer = &training->optimizers[i];
        OST_TRY(ost_optimizer_try_names(state, training, optimizer, OST_ORDER_OF_MODEL, error));
        if (optimizer->is_indexed) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "--names " OST_NAMES_IN_ORDER
                            ": the groups of %s do not fit a model's tensors in order in "
                            "exactly one way. Pass " WRITE_NAMES,
                            *optimizer->name ? optimizer->name : "the optimizer");
        }
    }
    return OPTSTATE_OK;
}

static optstate_status check_name(const ost_training *training, const ost_parameter *parameter, int64_t index,
                                  optstate_error *error) {
    const ost_tensor *weight = parameter->weight;
    for (size_t i = 0; !weight && !parameter->model && i < OST_MIN(training->model_count, OST_MAX_SEARCHED_MODELS);
         i++) {
        weight = ost_value_as_tensor(ost_map_find(training->models[i].branch, parameter->key));
    }
    if (training->model_count && !weight) {
        const char *model = parameter->model ? parameter->model : training->models[0].name;
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "--names gives index %" PRId64
                        " the name \"%s\", but there is no tensor %s%s%s; `optstate inspect` lists the names",
                        index, parameter->name, model, *model ? "/" : "", parameter->name);
    }
    if (weight && !ost_parameter_fits(parameter, weight)) {
        const ost_tensor *moment = ost_parameter_shaped_state(parameter);
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "--names gives index %" PRId64
                        " the name \"%s\", whose shape is %s, but its optimizer state has shape %s; list the "
                        "parameters group by group, in the order in which the optimizer got them",
                        index, parameter->name, ost_shape_format(weight->ndim, weight->shape).text,
                        ost_shape_format(moment->ndim, moment->shape).text);
    }
    return OPTSTATE_OK;
}

/* With groups, a name for each parameter in turn, since --exclude leaves gaps in the indices. */
static optstate_status take_names(ost_arena *arena, ost_optimizer *optimizer, const ost_value *names, int64_t *indices,
                                  optstate_error *error) {
    ost_value *taken = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(taken, error);
    if (optimizer->group_list && ost_value_count(names) != optimizer->count) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "--names lists %zu names, but the optimizer has %zu parameters; give one for each index, and a "
                        "tied weight once",
                        ost_value_count(names), optimizer->count);
    }
    bool has_gaps = false;
    for (size_t i = 0; i < optimizer->count; i++) {
        indices[i] = ost_value_int_or(optimizer->parameters[i].key, -1);
        has_gaps |= optimizer->group_list && indices[i] >= (int64_t)optimizer->count;
    }
    for (size_t i = 0; i < optimizer->count; i++) {
        ost_value *name = ost_value_item(names, has_gaps ? i : (size_t)indices[i]);
        if (!ost_value_as_string(name)) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "--names has no name for the optimizer's index %" PRId64,
                            indices[i]);
        }
        if (ost_map_find(taken, name)) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "--names lists \"%s\" twice", name->text);
        }
        OST_NEED(ost_map_put(arena, taken, name, name), error);
        optimizer->parameters[i].key = name;
    }
    return OPTSTATE_OK;
}

optstate_status ost_optimizer_bind_names(ost_state *state, const ost_value *names, optstate_error *error) {
    ost_training *training = NULL;
    ost_optimizer *optimizer = NULL;
    OST_TRY(choose_indexed(state, &training, &optimizer, error));
    if (!optimizer) {
        return OPTSTATE_OK;
    }
    int64_t *indices = OST_NEW(&state->arena, int64_t, optimizer->count);
    OST_NEED(indices, error);
    OST_TRY(take_names(&state->arena, optimizer, names, indices, error));
    OST_TRY(ost_optimizer_store(state, optimizer, error));
    OST_TRY(ost_training_of(state, &training, error));
    const ost_optimizer *named = ost_optimizer_named(training, optimizer->name);
    for (size_t i = 0; named && i < OST_MIN(named->count, optimizer->count); i++) {
        OST_TRY(check_name(training, &named->parameters[i], indices[i], error));
    }
    return OPTSTATE_OK;
}
