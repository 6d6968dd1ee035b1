/* An optimizer's groups in order, each with its parameters in order. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "training/kinds.h"
#include "training/steps.h"

typedef struct listing {
    ost_arena *arena;
    ost_arena scratch;
    ost_optimizer *optimizer;
    bool *state_is_used;
    ost_value *stateless; /* the keys so far that have no state */
} listing;

/* Some containers keep every key as a string, so an index may have become its decimal. */
static int64_t position_of(const ost_value *states, const ost_value *key) {
    const int64_t position = ost_map_index(states, key);
    if (position >= 0 || key->kind != OPTSTATE_INT) {
        return position;
    }
    char digits[24];
    const int size = snprintf(digits, sizeof digits, "%" PRId64, key->integer);
    return ost_map_index(states, &(ost_value){.kind = OPTSTATE_STRING, .text = digits, .size = (size_t)size});
}

static optstate_status note_fault(const listing *at, const ost_value *key, const char *problem, optstate_error *error) {
    ost_optimizer *optimizer = at->optimizer;
    if (!optimizer->fault) {
        char text[256];
        optstate_value_format(key, text, sizeof text);
        optimizer->fault = ost_arena_printf(at->arena, "the optimizer's parameter %s %s", text, problem);
        OST_NEED(optimizer->fault, error);
    }
    return OPTSTATE_OK;
}

static optstate_status add_parameter(listing *at, ost_group *group, ost_value *key, optstate_error *error) {
    ost_optimizer *optimizer = at->optimizer;
    ost_parameter *parameter = &optimizer->parameters[optimizer->count++];
    *parameter = (ost_parameter){.key = key, .name = ost_value_as_string(key), .group = group};
    if (key->kind != OPTSTATE_INT && key->kind != OPTSTATE_STRING) {
        OST_TRY(note_fault(at, key, "is neither a name nor an index", error));
    }
    const int64_t position = position_of(optimizer->states, key);
    if (position < 0 ? ost_map_find(at->stateless, key) != NULL : at->state_is_used[position]) {
        return note_fault(at, key, "is listed twice in its param_groups", error);
    }
    if (position < 0) {
        OST_NEED(ost_map_put(&at->scratch, at->stateless, key, key), error);
        return OPTSTATE_OK;
    }
    at->state_is_used[position] = true;
    ost_value *states = optimizer->states->items[position];
    if (states->kind != OPTSTATE_MAP) {
        return note_fault(at, key, "has a state that is not a mapping, unlike any torch.optim class", error);
    }
    parameter->states = states;
    parameter->master = ost_value_as_tensor(ost_map_get(states, "master"));
    return OPTSTATE_OK;
}

static optstate_status add_group(listing *at, ost_value *fields, ost_value **keys, size_t count,
                                 optstate_error *error) {
    ost_optimizer *optimizer = at->optimizer;
    ost_group *group = &optimizer->groups[optimizer->group_count++];
    *group = (ost_group){fields, optimizer->parameters + optimizer->count, count, optimizer};
    for (size_t i = 0; i < count; i++) {
        OST_TRY(add_parameter(at, group, keys[i], error));
    }
    return OPTSTATE_OK;
}

static optstate_status add_recorded_group(listing *at, size_t index, optstate_error *error) {
    ost_optimizer *optimizer = at->optimizer;
    ost_value *fields = optimizer->group_list->items[index];
    const ost_value *keys = ost_map_get(fields, "params");
    if (ost_value_is_sequence(keys)) {
        return add_group(at, fields, keys->items, keys->count, error);
    }
    if (!optimizer->fault) {
        optimizer->fault = ost_arena_printf(at->arena,
                                            "%s/param_groups/%zu has no list `params`; if --include or --exclude "
                                            "dropped it, keep it, or drop all of '%s/*'",
                                            optimizer->name, index, optimizer->name);
        OST_NEED(optimizer->fault, error);
    }
    return add_group(at, fields, NULL, 0, error);
}

static optstate_status list_all(listing *at, optstate_error *error) {
    ost_optimizer *optimizer = at->optimizer;
    const ost_value *groups = optimizer->group_list, *states = optimizer->states;
    const size_t state_count = ost_value_count(states);
    OST_NEED((at->state_is_used = OST_NEW(&at->scratch, bool, state_count + 1)) &&
                 (at->stateless = ost_value_new(&at->scratch, OPTSTATE_MAP)),
             error);
    /* A row for each key that a group lists, and for each state that none does. */
    size_t rows = state_count;
    for (size_t g = 0; g < ost_value_count(groups); g++) {
        const ost_value *keys = ost_map_get(groups->items[g], "params");
        for (size_t i = 0; ost_value_is_sequence(keys) && i < keys->count; i++) {
            const int64_t position = position_of(states, keys->items[i]);
            rows += position < 0 || at->state_is_used[position];
            at->state_is_used[position < 0 ? state_count : (size_t)position] = true;
        }
    }
    memset(at->state_is_used, 0, state_count * sizeof *at->state_is_used);
    OST_NEED((optimizer->groups = OST_NEW(at->arena, ost_group, ost_value_count(groups) + 1)) &&
                 (optimizer->parameters = OST_NEW(at->arena, ost_parameter, rows + 1)),
             error);
    if (!groups) {
        return state_count ? add_group(at, NULL, states->keys, state_count, error) : OPTSTATE_OK;
    }
    for (size_t i = 0; i < groups->count; i++) {
        OST_TRY(add_recorded_group(at, i, error));
    }
    for (size_t i = 0; i < state_count; i++) {
        if (!at->state_is_used[i]) {
            OST_TRY(note_fault(at, states->keys[i], "has state but is in none of its param_groups", error));
            OST_TRY(add_parameter(at, NULL, states->keys[i], error));
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_optimizer_list_parameters(ost_arena *arena, ost_optimizer *optimizer, optstate_error *error) {
    listing at = {.arena = arena, .optimizer = optimizer};
    const optstate_status status = list_all(&at, error);
    ost_arena_release(&at.scratch);
    optimizer->is_indexed = optimizer->count && optimizer->parameters[0].key->kind == OPTSTATE_INT;
    return status;
}

ost_value *ost_parameter_given_name(const ost_parameter *parameter) {
    const ost_group *group = parameter->group;
    if (parameter->name || !group) {
        return parameter->name ? parameter->key : NULL;
    }
    const ost_value *names = ost_map_get(group->fields, "param_names");
    ost_value *name = ost_value_item(names, (size_t)(parameter - group->parameters));
    return ost_value_count(names) == group->count && ost_value_is(name, OPTSTATE_STRING) ? name : NULL;
}

optstate_status ost_optimizer_require_sound(const ost_optimizer *optimizer, optstate_error *error) {
    return optimizer->fault ? OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s", optimizer->fault) : OPTSTATE_OK;
}

bool ost_optimizer_has_masters(const ost_optimizer *optimizer) {
    bool found = false;
    for (size_t i = 0; i < optimizer->count && !found; i++) {
        found = optimizer->parameters[i].master;
    }
    return found;
}

const ost_tensor *ost_parameter_shaped_state(const ost_parameter *parameter) {
    const optstate_optimizer_kind *kind = parameter->group ? parameter->group->optimizer->kind : NULL;
    for (size_t i = 0; !parameter->master && i < ost_value_count(parameter->states); i++) {
        const optstate_kind_state *state = ost_kind_state(kind, ost_value_as_string(parameter->states->keys[i]));
        const ost_tensor *tensor = ost_value_as_tensor(parameter->states->items[i]);
        if (state && tensor && state->shape == OPTSTATE_LIKE_WEIGHT) {
            return tensor;
        }
    }
    return parameter->master;
}

bool ost_parameter_fits(const ost_parameter *parameter, const ost_tensor *weight) {
    const ost_tensor *state = ost_parameter_shaped_state(parameter);
    return !state || ost_tensor_has_shape(state, weight->ndim, weight->shape);
}

optstate_status ost_parameter_check_master(const ost_parameter *parameter, optstate_error *error) {
    const ost_tensor *weight = parameter->weight, *master = parameter->master;
    if (!weight || !master || ost_tensor_has_shape(master, weight->ndim, weight->shape)) {
        return OPTSTATE_OK;
    }
    char key[256];
    optstate_value_format(parameter->key, key, sizeof key);
    return OST_FAIL(error, OPTSTATE_CORRUPT, "the master of %s has the shape %s, and the weight %s",
                    parameter->name ? parameter->name : key, ost_shape_format(master->ndim, master->shape).text,
                    ost_shape_format(weight->ndim, weight->shape).text);
}
