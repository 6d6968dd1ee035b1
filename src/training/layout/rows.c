#include "training/layout/rows.h"

#include <string.h>

#include "training/attributes.h"
#include "training/edit/selection.h"
#include "training/edit/tree.h"
#include "training/layout/pattern.h"
#include "training/record.h"
#include "training/wrappers.h"

optstate_status ost_rows_add(ost_arena *arena, ost_rows *rows, ost_row row, optstate_error *error) {
    rows->positions = rows->positions ? rows->positions : ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(row.key && rows->positions && OST_GROW(arena, rows->items, rows->capacity, rows->count + 1), error);
    if (ost_map_find(rows->positions, row.key)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "two %s would have the name %s; leave one out with --exclude, or rename it with --plan",
                        rows->optimizer ? "of the optimizer's parameters" : "weights", ost_row_name(&row));
    }
    OST_NEED(ost_map_put(arena, rows->positions, row.key, ost_value_int(arena, (int64_t)rows->count)), error);
    rows->items[rows->count++] = row;
    return OPTSTATE_OK;
}

ost_rows ost_rows_take(ost_rows *rows) {
    const ost_rows taken = *rows;
    *rows = (ost_rows){.optimizer = taken.optimizer};
    return taken;
}

ost_row *ost_rows_find(const ost_rows *rows, const char *name) {
    const ost_value *position = ost_map_get(rows->positions, name);
    return position ? &rows->items[position->integer] : NULL;
}

bool ost_model_rows_match(const ost_model_rows *model, const char *pattern) {
    for (const ost_rows *set = model->sets; set < model->sets + model->set_count; set++) {
        for (size_t i = 0; i < set->count; i++) {
            if (ost_pattern_match(pattern, ost_row_name(&set->items[i]), &(ost_captures){0})) {
                return true;
            }
        }
    }
    return false;
}

bool ost_model_rows_excludes(const ost_model_rows *model, const ost_row *row) {
    const char *name = model->exclude ? ost_name_in(&model->state->arena, model->name, row->key) : NULL;
    for (const char *const *glob = model->exclude; name && *glob; glob++) {
        if (ost_glob_selects(*glob, name)) {
            return true;
        }
    }
    return false;
}

static bool is_models(const ost_model_rows *model, const ost_parameter *parameter) {
    return parameter->name && parameter->model && strcmp(parameter->model, model->name) == 0;
}

static optstate_status lift_optimizer(ost_model_rows *model, ost_optimizer *optimizer, optstate_error *error) {
    ost_rows *set = &model->sets[model->set_count];
    set->optimizer = optimizer;
    for (size_t i = 0; i < optimizer->count; i++) {
        const ost_parameter *parameter = &optimizer->parameters[i];
        if (is_models(model, parameter)) {
            OST_TRY(ost_optimizer_require_sound(optimizer, error));
            const ost_row row = {parameter->weight_key, parameter->states, parameter->weight_key, parameter};
            OST_TRY(ost_rows_add(&model->state->arena, set, row, error));
        }
    }
    model->set_count += set->count > 0;
    return OPTSTATE_OK;
}

optstate_status ost_model_rows_lift(ost_state *state, const char *branch, bool weights_only, ost_model_rows *model,
                                    optstate_error *error) {
    ost_training *training = NULL;
    OST_TRY(ost_training_of(state, &training, error));
    ost_model *chosen = branch ? ost_model_named(training, branch) : NULL;
    OST_TRY(branch ? OPTSTATE_OK : ost_training_choose_model(training, &chosen, error));
    *model = (ost_model_rows){state, training, chosen ? chosen->name : branch ? branch : OST_MODEL, .set_count = 1};
    OST_NEED(model->sets = OST_NEW(&state->arena, ost_rows, training->optimizer_count + 1), error);
    for (size_t i = 0; chosen && i < chosen->branch->count; i++) {
        const ost_row row = {chosen->branch->keys[i], chosen->branch->items[i], chosen->branch->keys[i]};
        OST_TRY(ost_model_has_entry(chosen, i) ? ost_rows_add(&state->arena, model->sets, row, error) : OPTSTATE_OK);
    }
    for (size_t i = 0; !weights_only && i < training->optimizer_count; i++) {
        OST_TRY(lift_optimizer(model, &training->optimizers[i], error));
    }
    return OPTSTATE_OK;
}

optstate_status ost_model_rows_unwrap(ost_model_rows *model, optstate_error *error) {
    ost_arena *arena = &model->state->arena;
    const ost_model *stored = ost_model_named(model->training, model->name);
    const size_t depth = stored ? ost_model_wrapper_depth(stored) : 0;
    for (ost_rows *set = model->sets; set < model->sets + model->set_count; set++) {
        size_t plain = 0;
        while (plain < set->count && ost_plain_name(arena, set->items[plain].key, depth) == set->items[plain].key) {
            plain++;
        }
        const ost_rows old = plain < set->count ? ost_rows_take(set) : (ost_rows){0};
        for (size_t i = 0; i < old.count; i++) {
            ost_row row = old.items[i];
            row.key = ost_plain_name(arena, row.key, depth);
            OST_TRY(ost_rows_add(arena, set, row, error));
            model->is_changed = true;
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_model_rows_follow_ties(const ost_model_rows *model, optstate_error *error) {
    ost_arena *arena = &model->state->arena;
    const ost_rows *weights = model->sets;
    ost_value *keys = NULL; /* from each weight's old full name to its key */
    for (size_t i = 0; i < weights->count; i++) {
        ost_tensor *alias = ost_value_as_tensor(weights->items[i].value);
        const ost_value *first = ost_attribute(alias, OST_ATTR_ALIAS_OF);
        if (first && !keys) {
            OST_NEED(keys = ost_value_new(arena, OPTSTATE_MAP), error);
            for (const ost_row *row = weights->items; row && row < weights->items + weights->count; row++) {
                const char *old = row->origin ? ost_name_in(arena, model->name, row->origin) : "";
                OST_NEED(old && ost_map_set(arena, keys, old, row->key), error);
            }
        }
        const ost_value *key = first ? ost_map_find(keys, first) : NULL;
        if (key) {
            const char *name = ost_name_in(arena, model->name, key);
            OST_NEED(name, error);
            OST_TRY(ost_weight_retie(arena, alias, name, error));
        }
    }
    return OPTSTATE_OK;
}

static optstate_status store_weights(const ost_model_rows *model, optstate_error *error) {
    ost_arena *arena = &model->state->arena;
    const ost_model *old = ost_model_named(model->training, model->name);
    if (!old) {
        return OPTSTATE_OK;
    }
    ost_value *branch = ost_value_like(arena, old->branch);
    OST_NEED(branch, error);
    OST_TRY(ost_model_rows_follow_ties(model, error));
    for (size_t i = 0; i < model->sets->count; i++) {
        OST_NEED(ost_map_put(arena, branch, model->sets->items[i].key, model->sets->items[i].value), error);
    }
    for (size_t i = 0; i < old->branch->count; i++) {
        OST_NEED(ost_model_has_entry(old, i) || ost_map_put(arena, branch, old->branch->keys[i], old->branch->items[i]),
                 error);
    }
    return ost_branch_replace(model->state, model->name, branch, error);
}

static void add_member(ost_optimizer *optimizer, const ost_group *old_groups, ost_parameter parameter) {
    parameter.group = &optimizer->groups[parameter.group - old_groups];
    parameter.group->parameters[parameter.group->count++] = parameter;
}

/* A group's `param_names` would no longer be those of its members. */
static optstate_status rename_members(ost_arena *arena, ost_group *group, optstate_error *error) {
    if (!ost_map_get(group->fields, "param_names")) {
        return OPTSTATE_OK;
    }
    ost_value *names = ost_value_new(arena, OPTSTATE_LIST);
    for (size_t i = 0; i < group->count; i++) {
        OST_NEED(ost_list_append(arena, names, group->parameters[i].key), error);
    }
    OST_NEED((group->fields = ost_map_copy_without(arena, group->fields, NULL)) &&
                 ost_map_set(arena, group->fields, "param_names", names),
             error);
    return OPTSTATE_OK;
}

/* Gives the optimizer new groups, each with room for its rows and for its parameters of other models. */
static optstate_status make_room(const ost_model_rows *model, const ost_rows *set, const ost_optimizer *old,
                                 optstate_error *error) {
    ost_arena *arena = &model->state->arena;
    ost_optimizer *optimizer = set->optimizer;
    OST_NEED((optimizer->groups = OST_NEW(arena, ost_group, old->group_count)) &&
                 (optimizer->parameters = OST_NEW(arena, ost_parameter, old->count + set->count)),
             error);
    for (size_t i = 0; i < set->count; i++) {
        optimizer->groups[set->items[i].parameter->group - old->groups].count++;
    }
    for (size_t i = 0; i < old->count; i++) {
        optimizer->groups[old->parameters[i].group - old->groups].count += !is_models(model, &old->parameters[i]);
    }
    optimizer->count = 0;
    for (size_t g = 0; g < old->group_count; g++) {
        const size_t count = optimizer->groups[g].count;
        optimizer->groups[g] =
            (ost_group){old->groups[g].fields, optimizer->parameters + optimizer->count, 0, optimizer};
        optimizer->count += count;
    }
    return OPTSTATE_OK;
}

static optstate_status store_optimizer(const ost_model_rows *model, const ost_rows *set, optstate_error *error) {
    ost_optimizer *optimizer = set->optimizer;
    const ost_optimizer old = *optimizer;
    OST_TRY(make_room(model, set, &old, error));
    for (const ost_row *row = set->items; row && row < set->items + set->count; row++) {
        ost_parameter parameter = *row->parameter;
        parameter.key = ost_value_equal(row->key, parameter.weight_key) ? parameter.key : row->key;
        parameter.weight_key = row->key;
        parameter.states = row->value;
        add_member(optimizer, old.groups, parameter);
    }
    for (size_t i = 0; i < old.count; i++) {
        if (!is_models(model, &old.parameters[i])) {
            add_member(optimizer, old.groups, old.parameters[i]);
        }
    }
    for (size_t g = 0; g < optimizer->group_count; g++) {
        OST_TRY(rename_members(&model->state->arena, &optimizer->groups[g], error));
    }
    return ost_optimizer_store(model->state, optimizer, error);
}

optstate_status ost_model_rows_store(ost_model_rows *model, optstate_error *error) {
    if (!model->is_changed) {
        return OPTSTATE_OK;
    }
    OST_TRY(store_weights(model, error));
    for (size_t i = 1; i < model->set_count; i++) {
        OST_TRY(store_optimizer(model, &model->sets[i], error));
    }
    if (model->is_reshaped) {
        /* How the source cut its tensors says nothing of these. */
        optstate_layout *layout = &model->state->layout;
        layout->tp = layout->pp = layout->ep = -1;
    }
    return ost_record_tables(model->state, model->training, error);
}
