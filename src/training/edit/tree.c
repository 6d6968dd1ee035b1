#include "training/edit/tree.h"

#include <string.h>

#include "training/attributes.h"
#include "training/steps.h"

ost_value *ost_map_copy_without(ost_arena *arena, const ost_value *map, const char *without) {
    ost_value *copy = ost_value_new(arena, OPTSTATE_MAP);
    for (size_t i = 0; i < ost_value_count(map); i++) {
        if (!(without && ost_value_is_string(map->keys[i], without)) &&
            !ost_map_put(arena, copy, map->keys[i], map->items[i])) {
            return NULL;
        }
    }
    return copy;
}

/* The position of the child that `name` goes through, and the length of its key there. */
static optstate_status find_child(const ost_value *branch, const char *name, size_t *position, size_t *key_bytes,
                                  optstate_error *error) {
    ost_buffer key = {0};
    for (*position = 0; *position < branch->count; ++*position) {
        const ost_value index = {.kind = OPTSTATE_INT, .integer = (int64_t)*position};
        ost_buffer_truncate(&key, 0);
        ost_name_append_key(&key, ost_value_has_keys(branch) ? branch->keys[*position] : &index);
        if (strncmp(name, ost_buffer_string(&key), key.size) == 0 && (!name[key.size] || name[key.size] == '/')) {
            break;
        }
    }
    *key_bytes = key.size;
    const optstate_status status = ost_buffer_check(&key, error);
    ost_buffer_release(&key);
    return status;
}

/* A list that loses an item becomes a map, so that no other name changes. */
static optstate_status replace_in(ost_arena *arena, ost_value **branch, const char *name, ost_value *value,
                                  optstate_error *error) {
    const ost_value *old = *branch;
    size_t position = 0, key_bytes = 0;
    OST_TRY(ost_value_is_container(old) ? find_child(old, name, &position, &key_bytes, error) : OPTSTATE_OK);
    if (position >= ost_value_count(old)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "the state has no %s", name);
    }
    ost_value *child = name[key_bytes] ? old->items[position] : value;
    OST_TRY(name[key_bytes] ? replace_in(arena, &child, name + key_bytes + 1, value, error) : OPTSTATE_OK);
    ost_value *made = ost_value_new(arena, child ? old->kind : OPTSTATE_MAP);
    OST_NEED(made, error);
    made->per_rank = old->per_rank;
    for (size_t i = 0; i < old->count; i++) {
        ost_value *item = i == position ? child : old->items[i];
        if (item && ost_value_has_keys(made)) {
            ost_value *key = ost_value_has_keys(old) ? old->keys[i] : ost_value_int(arena, (int64_t)i);
            OST_NEED(ost_map_put(arena, made, key, item), error);
        } else if (item) {
            OST_NEED(ost_list_append(arena, made, item), error);
        }
    }
    *branch = made->count ? made : NULL;
    return OPTSTATE_OK;
}

optstate_status ost_branch_replace(ost_state *state, const char *name, ost_value *value, optstate_error *error) {
    ost_value *root = *name ? state->root : value;
    OST_TRY(*name ? replace_in(&state->arena, &root, name, value, error) : OPTSTATE_OK);
    root = root ? root : ost_value_new(&state->arena, OPTSTATE_MAP);
    OST_NEED(root, error);
    state->root = root;
    ost_training_changed(state);
    return OPTSTATE_OK;
}

static optstate_status make_group(ost_arena *arena, const ost_group *group, ost_value **fields, optstate_error *error) {
    const ost_value *old_names = ost_map_get(group->fields, "param_names");
    const bool has_names = ost_value_is_sequence(old_names) && old_names->count == group->count;
    ost_value *keys = ost_value_new(arena, OPTSTATE_LIST), *names = ost_value_new(arena, OPTSTATE_LIST);
    OST_NEED(keys && names && (*fields = ost_map_copy_without(arena, group->fields, NULL)), error);
    for (size_t i = 0; i < group->count; i++) {
        ost_value *key = group->parameters[i].key;
        OST_NEED(!key || (ost_list_append(arena, keys, key) &&
                          (!has_names || ost_list_append(arena, names, old_names->items[i]))),
                 error);
    }
    OST_NEED(!ost_value_is_sequence(ost_map_get(*fields, "params")) || ost_map_set(arena, *fields, "params", keys),
             error);
    OST_NEED(!has_names || ost_map_set(arena, *fields, "param_names", names), error);
    return OPTSTATE_OK;
}

static optstate_status flatten(ost_arena *arena, const char *prefix, const ost_value *parameter,
                               const ost_value *entries, ost_value *branch, optstate_error *error) {
    for (size_t i = 0; i < ost_value_count(entries); i++) {
        const char *field = ost_value_as_string(entries->keys[i]);
        if (strcmp(prefix, OST_FLAT_GROUP) != 0 || strcmp(field, "params") != 0) {
            const char *key = ost_arena_printf(arena, "%s%s.%s", prefix, parameter->text, field);
            OST_NEED(key && ost_map_set(arena, branch, key, entries->items[i]), error);
        }
    }
    return OPTSTATE_OK;
}

static optstate_status store_flattened(ost_arena *arena, const ost_value *states, const ost_value *groups,
                                       ost_value *branch, optstate_error *error) {
    for (size_t i = 0; i < states->count; i++) {
        OST_TRY(flatten(arena, OST_FLAT_STATE, states->keys[i], states->items[i], branch, error));
    }
    for (size_t g = 0; g < groups->count; g++) {
        const ost_value *keys = ost_map_get(groups->items[g], "params");
        for (size_t i = 0; i < ost_value_count(keys); i++) {
            OST_TRY(flatten(arena, OST_FLAT_GROUP, keys->items[i], groups->items[g], branch, error));
        }
    }
    return OPTSTATE_OK;
}

static optstate_status make_states(ost_arena *arena, ost_optimizer *optimizer, ost_value *states,
                                   optstate_error *error) {
    for (size_t i = 0; i < optimizer->count; i++) {
        ost_parameter *parameter = &optimizer->parameters[i];
        parameter->name = ost_value_as_string(parameter->key);
        if (!parameter->key || !parameter->states) {
            continue;
        }
        if (ost_map_find(states, parameter->key)) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "two parameters of %s would have the name %s",
                            optimizer->name, parameter->name ? parameter->name : "of one index");
        }
        OST_NEED(ost_map_put(arena, states, parameter->key, parameter->states), error);
    }
    optimizer->is_indexed &= !optimizer->count || !optimizer->parameters[0].name;
    return OPTSTATE_OK;
}

optstate_status ost_optimizer_store(ost_state *state, ost_optimizer *optimizer, optstate_error *error) {
    ost_arena *arena = &state->arena;
    const ost_value *old = optimizer->branch;
    ost_value *states = ost_value_new(arena, OPTSTATE_MAP), *groups = ost_value_new(arena, OPTSTATE_LIST);
    ost_value *branch = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(states && groups && branch, error);
    OST_TRY(make_states(arena, optimizer, states, error));
    for (size_t g = 0; g < optimizer->group_count; g++) {
        ost_value *fields = NULL;
        if (optimizer->groups[g].fields) {
            OST_TRY(make_group(arena, &optimizer->groups[g], &fields, error));
            OST_NEED(ost_list_append(arena, groups, fields), error);
        }
    }
    /* At the top level, other edits may have changed what lies beside it. */
    old = *optimizer->name ? old : state->root;
    const bool was_flattened = !ost_map_get(old, "state") && !ost_map_get(old, "param_groups");
    for (size_t i = 0; i < old->count; i++) {
        OST_NEED((was_flattened && ost_is_flattened_key(old->keys[i])) ||
                     ost_map_put(arena, branch, old->keys[i], old->items[i]),
                 error);
    }
    if (optimizer->is_flattened) {
        OST_TRY(store_flattened(arena, states, groups, branch, error));
    } else {
        OST_NEED(!optimizer->states || ost_map_set(arena, branch, "state", states), error);
        OST_NEED(!groups->count || ost_map_set(arena, branch, "param_groups", groups), error);
    }
    optimizer->branch = branch;
    return ost_branch_replace(state, optimizer->name, branch, error);
}

optstate_status ost_weight_retie(ost_arena *arena, ost_tensor *weight, const char *first, optstate_error *error) {
    ost_value *attributes = ost_map_copy_without(arena, weight->attributes, first ? NULL : OST_ATTR_ALIAS_OF);
    OST_NEED(
        attributes && (!first || ost_map_set(arena, attributes, OST_ATTR_ALIAS_OF, ost_value_string(arena, first))),
        error);
    weight->attributes = attributes;
    return OPTSTATE_OK;
}
