/* Giving names to optimizer state that is stored by index. */
#include <inttypes.h>
#include <string.h>

#include "training/attributes.h"
#include "training/optimizer_tree.h"

static ost_value *model_of(const ost_state *state) {
    ost_value *model = ost_map_get(state->root, "model");
    return ost_value_is(model, OPTSTATE_MAP) && model->count ? model : NULL;
}

/* A state of the entry that has its parameter's shape, or NULL. Factored and quantised states do not. */
static const ost_tensor *shaped_state(const ost_optimizer_entry *entry) {
    static const char *const keys[] = {"master", "exp_avg",    "exp_avg_sq", "momentum_buffer",
                                       "sum",    "square_avg", "ax",         "prev"};
    for (size_t i = 0; i < OST_COUNT_OF(keys); i++) {
        const ost_tensor *tensor = ost_value_as_tensor(ost_map_get(entry->states, keys[i]));
        if (tensor) {
            return tensor;
        }
    }
    return NULL;
}

static bool shapes_agree(const ost_optimizer_entry *entry, const ost_tensor *weight) {
    const ost_tensor *moment = shaped_state(entry);
    return !moment || ost_tensor_has_shape(moment, weight->ndim, weight->shape);
}

/* The maps may be shared with another branch of a pickle, so they are copied before they change. */
static ost_value *shallow_copy(ost_arena *arena, const ost_value *map) {
    ost_value *copy = ost_value_new(arena, OPTSTATE_MAP);
    for (size_t i = 0; i < map->count; i++) {
        if (!ost_map_put(arena, copy, map->keys[i], map->items[i])) {
            return NULL;
        }
    }
    return copy;
}

/* `names` has one string for each entry of the view. */
static optstate_status rename_entries(ost_state *state, const ost_optimizer_view *view, ost_value *const *names,
                                      optstate_error *error) {
    ost_arena *arena = &state->arena;
    ost_value *optimizer = shallow_copy(arena, ost_map_get(state->root, "optimizer"));
    ost_value *states = ost_value_new(arena, OPTSTATE_MAP);
    ost_value *groups = ost_value_new(arena, OPTSTATE_LIST);
    OST_NEED(optimizer && states && groups, error);
    for (size_t g = 0; g < view->group_count; g++) {
        const ost_optimizer_group *group = &view->groups[g];
        ost_value *parameters = ost_value_new(arena, OPTSTATE_LIST);
        for (size_t i = 0; i < group->count; i++) {
            ost_value *name = *names++;
            OST_NEED(ost_list_append(arena, parameters, name), error);
            OST_NEED(!group->entries[i].states || ost_map_put(arena, states, name, group->entries[i].states), error);
        }
        if (group->fields) {
            ost_value *fields = shallow_copy(arena, group->fields);
            OST_NEED(ost_map_set(arena, fields, "params", parameters) && ost_list_append(arena, groups, fields), error);
        }
    }
    OST_NEED(!ost_map_get(optimizer, "state") || ost_map_set(arena, optimizer, "state", states), error);
    OST_NEED(!groups->count || ost_map_set(arena, optimizer, "param_groups", groups), error);
    OST_NEED(ost_map_set(arena, state->root, "optimizer", optimizer), error);
    return OPTSTATE_OK;
}

static optstate_status check_name(const ost_state *state, const ost_optimizer_entry *entry, const char *name,
                                  optstate_error *error) {
    const ost_tensor *weight = ost_value_as_tensor(ost_map_get(model_of(state), name));
    if (model_of(state) && !weight) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "--names gives index %" PRId64
                        " the name \"%s\", but there is no tensor model/%s; `optstate inspect` lists the names",
                        entry->key->integer, name, name);
    }
    if (weight && !shapes_agree(entry, weight)) {
        const ost_tensor *moment = shaped_state(entry);
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "--names gives index %" PRId64
                        " the name \"%s\", whose shape is %s, but its optimizer state has shape %s; list the "
                        "parameters group by group, in the order in which the optimizer got them",
                        entry->key->integer, name, ost_shape_format(weight->ndim, weight->shape).text,
                        ost_shape_format(moment->ndim, moment->shape).text);
    }
    return OPTSTATE_OK;
}

optstate_status ost_optimizer_bind_names(ost_state *state, const ost_value *names, optstate_error *error) {
    if (!ost_optimizer_is_indexed(state)) {
        return OPTSTATE_OK;
    }
    ost_optimizer_view view;
    OST_TRY(ost_optimizer_view_of(state, &view, error));
    ost_value **chosen = OST_NEW(&state->arena, ost_value *, view.count + 1);
    ost_value *taken = ost_value_new(&state->arena, OPTSTATE_MAP);
    OST_NEED(chosen && taken, error);
    if (view.group_count && view.groups[0].fields && ost_value_count(names) != view.count) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "--names lists %zu names, but the optimizer has %zu parameters; give one for each index, and a "
                        "tied weight once",
                        ost_value_count(names), view.count);
    }
    for (size_t i = 0; i < view.count; i++) {
        const int64_t index = ost_value_int_or(view.entries[i].key, -1);
        chosen[i] = ost_value_item(names, (size_t)index);
        if (!ost_value_as_string(chosen[i])) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "--names has no name for the optimizer's index %" PRId64,
                            index);
        }
        if (ost_map_find(taken, chosen[i])) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "--names lists \"%s\" twice", chosen[i]->text);
        }
        OST_NEED(ost_map_put(&state->arena, taken, chosen[i], chosen[i]), error);
        OST_TRY(check_name(state, &view.entries[i], chosen[i]->text, error));
    }
    return rename_entries(state, &view, chosen, error);
}

/* The model's key for a name in `param_names`, which has the prefixes of the wrappers that the optimizer saw. */
static ost_value *recorded_name(const ost_value *model, ost_value *recorded) {
    const char *name = ost_value_as_string(recorded);
    while (name && model) {
        const int64_t at = ost_map_index(model, &(ost_value){OPTSTATE_STRING, .text = name, .size = strlen(name)});
        if (at >= 0) {
            return model->keys[at];
        }
        const bool is_wrapped = strncmp(name, "module.", 7) == 0 || strncmp(name, "_orig_mod.", 10) == 0;
        name = is_wrapped ? strchr(name, '.') + 1 : NULL;
    }
    return name ? recorded : NULL;
}

static bool take_recorded_names(const ost_state *state, const ost_optimizer_view *view, ost_value **names) {
    const ost_value *model = model_of(state);
    for (size_t g = 0; g < view->group_count; g++) {
        const ost_optimizer_group *group = &view->groups[g];
        const ost_value *recorded = ost_map_get(group->fields, "param_names");
        if (ost_value_count(recorded) != group->count) {
            return false;
        }
        for (size_t i = 0; i < group->count; i++, names++) {
            *names = recorded_name(model, ost_value_item(recorded, i));
            const ost_tensor *weight = *names ? ost_value_as_tensor(ost_map_find(model, *names)) : NULL;
            if (!*names || (model && (!weight || !shapes_agree(&group->entries[i], weight)))) {
                return false;
            }
        }
    }
    return true;
}

static bool may_be(const ost_optimizer_entry *entry, const ost_value *model, size_t position) {
    const ost_tensor *weight = ost_value_as_tensor(model->items[position]);
    const ost_value *role = ost_attribute(weight, OST_ATTR_ROLE);
    return weight && model->keys[position]->kind == OPTSTATE_STRING && optstate_dtype_is_float(weight->dtype) &&
           !ost_attribute(weight, OST_ATTR_ALIAS_OF) && (!role || ost_value_is_string(role, "parameter")) &&
           shapes_agree(entry, weight);
}

/* A group is a subsequence of the model. It fits in one way only if the earliest fit is also the latest. */
static bool fit_group(const ost_optimizer_group *group, const ost_value *model, ost_value **names) {
    size_t position = 0;
    for (size_t i = 0; i < group->count; i++) {
        while (position < model->count && !may_be(&group->entries[i], model, position)) {
            position++;
        }
        if (position == model->count) {
            return false;
        }
        names[i] = model->keys[position++];
    }
    position = model->count;
    for (size_t i = group->count; i-- > 0;) {
        do {
            position--;
        } while (!may_be(&group->entries[i], model, position));
        if (names[i] != model->keys[position]) {
            return false;
        }
    }
    return true;
}

static bool fit_groups(const ost_state *state, const ost_optimizer_view *view, ost_value **names) {
    const ost_value *model = model_of(state);
    bool fits = model != NULL;
    for (size_t g = 0; fits && g < view->group_count; g++) {
        const ost_optimizer_group *group = &view->groups[g];
        fits = group->fields && fit_group(group, model, names + (group->entries - view->entries));
    }
    return fits;
}

static optstate_status find_names(ost_state *state, bool order_is_recorded, optstate_error *error) {
    if (!ost_optimizer_is_indexed(state)) {
        return OPTSTATE_OK;
    }
    ost_optimizer_view view;
    OST_TRY(ost_optimizer_view_of(state, &view, error));
    ost_value **names = OST_NEW(&state->arena, ost_value *, view.count + 1);
    ost_value *distinct = ost_value_new(&state->arena, OPTSTATE_MAP);
    OST_NEED(names && distinct, error);
    const bool recorded = take_recorded_names(state, &view, names);
    if (!recorded && !(order_is_recorded && fit_groups(state, &view, names))) {
        return OPTSTATE_OK;
    }
    for (size_t i = 0; i < view.count; i++) {
        OST_NEED(ost_map_put(&state->arena, distinct, names[i], names[i]), error);
    }
    if (distinct->count != view.count) {
        return OPTSTATE_OK;
    }
    if (!recorded) {
        OST_TRY(ost_state_warn(state, error,
                               "the optimizer's state is stored by index; its names were inferred from the order and "
                               "the shapes of the model's tensors. If the optimizer got them in another order, pass "
                               "--names FILE"));
    }
    return rename_entries(state, &view, names, error);
}

optstate_status ost_optimizer_infer_names(ost_state *state, optstate_error *error) {
    return find_names(state, true, error);
}

optstate_status ost_optimizer_require_names(ost_state *state, const char *target, optstate_error *error) {
    OST_TRY(find_names(state, state->format && strcmp(state->format, "torch") == 0, error));
    if (!ost_optimizer_is_indexed(state)) {
        return OPTSTATE_OK;
    }
    return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                    "%s needs the name of each optimizer parameter, but the source keeps their state by index, and "
                    "shapes alone do not prove which is which. Pass --names FILE, a JSON list with the name of each "
                    "index, which the training script can write:\n"
                    "  names = {p: name for name, p in model.named_parameters()}\n"
                    "  json.dump([names[p] for group in optimizer.param_groups for p in group[\"params\"]], file)\n"
                    "Or leave the optimizer out with --exclude 'optimizer/*'",
                    target);
}
