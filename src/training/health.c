#include "training/health.h"

#include <stdlib.h>

#include "training/attributes.h"
#include "training/record.h"
#include "training/roles.h"

typedef struct ost_health_rule {
    uintptr_t tensor;
    ost_refused_numbers refused;
} ost_health_rule;

static bool add_rule(ost_arena *arena, ost_health_rules *rules, const ost_tensor *tensor, ost_refused_numbers refused) {
    if (!tensor) {
        return true;
    }
    if (!OST_GROW(arena, rules->rules, rules->capacity, rules->count + 1)) {
        return false;
    }
    rules->rules[rules->count++] = (ost_health_rule){(uintptr_t)tensor, refused};
    return true;
}

static bool add_states(ost_arena *arena, ost_health_rules *rules, const ost_value *value, int depth) {
    const ost_tensor *tensor = ost_value_as_tensor(value);
    bool added = add_rule(arena, rules, tensor, tensor && tensor->ndim ? OST_REFUSE_NOT_FINITE : OST_REFUSE_NAN);
    for (size_t i = 0; added && depth < OST_MAX_DEPTH && i < ost_value_count(value); i++) {
        added = add_states(arena, rules, value->items[i], depth + 1);
    }
    return added;
}

static bool add_trained(ost_arena *arena, ost_health_rules *rules, const ost_state *state, const ost_value *name) {
    const char *text = ost_value_as_string(name);
    const ost_tensor *weight = text ? ost_value_as_tensor(ost_tree_find(state->root, text)) : NULL;
    return add_rule(arena, rules, weight, OST_REFUSE_NOT_FINITE);
}

/* Weights that are in no module have no role. The record lists them by their full names. */
static bool add_loose_weights(ost_arena *arena, ost_health_rules *rules, const ost_state *state,
                              const ost_optimizer *optimizer) {
    const ost_value *entry = ost_recorded(state, "optimizers", optimizer->name);
    const ost_value *weights = ost_map_get(entry, "weights");
    const bool keys_are_names = ost_value_is_string(ost_map_get(entry, "model"), "");
    bool added = true;
    for (size_t i = 0; added && i < ost_value_count(weights); i++) {
        added = add_trained(arena, rules, state, weights->items[i]);
    }
    for (size_t group = 0; keys_are_names && group < ost_value_count(optimizer->group_list); group++) {
        const ost_value *keys = ost_map_get(optimizer->group_list->items[group], "params");
        for (size_t i = 0; added && i < ost_value_count(keys); i++) {
            added = add_trained(arena, rules, state, keys->items[i]);
        }
    }
    return added;
}

static bool add_weights_without_role(ost_arena *arena, ost_health_rules *rules, const ost_model *model) {
    bool added = true;
    for (size_t i = 0; added && i < model->branch->count; i++) {
        const ost_tensor *tensor = ost_value_as_tensor(model->branch->items[i]);
        if (tensor && tensor->ndim && ost_role_of(tensor) == OST_ROLE_UNKNOWN) {
            added = add_rule(arena, rules, tensor, OST_REFUSE_NAN);
        }
    }
    return added;
}

/* Where modules gave their parameters a role, other branches only look like models, as a history of losses does. */
static bool has_roles(const ost_training *training) {
    for (const ost_model *model = training->models; model < training->models + training->model_count; model++) {
        for (size_t i = 0; i < model->branch->count; i++) {
            if (ost_role_of(ost_value_as_tensor(model->branch->items[i])) == OST_ROLE_PARAMETER) {
                return true;
            }
        }
    }
    return false;
}

static int compare_tensors(const void *left, const void *right) {
    const ost_health_rule *a = left, *b = right;
    return (a->tensor > b->tensor) - (a->tensor < b->tensor);
}

optstate_status ost_health_rules_of(ost_arena *arena, const ost_state *state, ost_health_rules *rules,
                                    optstate_error *error) {
    *rules = (ost_health_rules){0};
    ost_training training;
    OST_TRY(ost_training_survey(arena, state, &training, error));
    for (size_t i = 0, count = training.model_count && !has_roles(&training) ? training.model_count : 0; i < count;
         i++) {
        OST_NEED(add_weights_without_role(arena, rules, &training.models[i]), error);
    }
    for (size_t i = 0; i < training.optimizer_count; i++) {
        const ost_optimizer *optimizer = &training.optimizers[i];
        OST_NEED(add_states(arena, rules, optimizer->states, 0) && add_loose_weights(arena, rules, state, optimizer),
                 error);
    }
    if (rules->count > 1) {
        qsort(rules->rules, rules->count, sizeof *rules->rules, compare_tensors);
    }
    size_t kept = 0;
    for (size_t i = 0; i < rules->count; i++) {
        const ost_health_rule rule = rules->rules[i];
        if (kept == 0 || rules->rules[kept - 1].tensor != rule.tensor) {
            rules->rules[kept++] = rule;
        } else if (rule.refused == OST_REFUSE_NOT_FINITE) {
            rules->rules[kept - 1] = rule;
        }
    }
    rules->count = kept;
    return OPTSTATE_OK;
}

ost_refused_numbers ost_health_refuses(const ost_health_rules *rules, const ost_tensor *tensor) {
    const ost_role role = ost_role_of(tensor);
    if (role == OST_ROLE_PARAMETER || ost_attribute(tensor, OST_ATTR_TABLE)) {
        return OST_REFUSE_NOT_FINITE;
    }
    if (role != OST_ROLE_UNKNOWN) {
        return role == OST_ROLE_FROZEN ? OST_REFUSE_NAN : OST_REFUSE_NONE;
    }
    const ost_health_rule wanted = {(uintptr_t)tensor};
    const ost_health_rule *rule =
        rules->count ? bsearch(&wanted, rules->rules, rules->count, sizeof wanted, compare_tensors) : NULL;
    return rule ? rule->refused : OST_REFUSE_NONE;
}
