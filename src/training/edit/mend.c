/* Keeping optimizers in step with the weights that --include and --exclude keep. */
#include <string.h>

#include "base/checked.h"
#include "training/attributes.h"
#include "training/edit/selection.h"
#include "training/edit/tree.h"
#include "training/names.h"
#include "training/record.h"
#include "training/steps.h"

typedef struct mender {
    ost_state *state;
    ost_arena scratch;
    const ost_selection *selection;
    ost_training *training;
    ost_value *kept_names;     /* from a first weight's address to a list of [model, key] that are kept of it */
    ost_value *dropped_shapes; /* of weights that may be parameters, and that have no name left */
    bool keeps_weights;
} mender;

static optstate_status is_dropped(mender *at, const char *name, bool *dropped, optstate_error *error) {
    OST_NEED(name, error);
    *dropped = ost_selection_drops(at->selection, name);
    return OPTSTATE_OK;
}

static ost_value address_of(const mender *at, ost_tensor *weight) {
    return (ost_value){.kind = OPTSTATE_INT, .integer = (int64_t)(intptr_t)ost_weight_first(at->training, weight)};
}

static ost_value *shape_of(ost_arena *arena, const ost_tensor *tensor) {
    return ost_value_ints(arena, OPTSTATE_TUPLE, tensor->shape, (size_t)tensor->ndim);
}

/* Lists the aliases that are kept, each under its first weight, as its name. */
static optstate_status list_aliases(mender *at, const ost_model *model, optstate_error *error) {
    ost_arena *scratch = &at->scratch;
    for (size_t i = 0; i < model->branch->count; i++) {
        ost_tensor *weight = ost_value_as_tensor(model->branch->items[i]);
        if (!ost_attribute(weight, OST_ATTR_ALIAS_OF)) {
            continue;
        }
        bool dropped = false;
        OST_TRY(is_dropped(at, ost_name_in(scratch, model->name, model->branch->keys[i]), &dropped, error));
        const ost_value address = address_of(at, weight);
        ost_value *names = ost_map_find(at->kept_names, &address);
        if (!dropped) {
            names = names ? names : ost_value_new(scratch, OPTSTATE_LIST);
            OST_NEED(ost_map_put(scratch, at->kept_names, ost_value_copy(scratch, &address), names) &&
                         ost_list_append(scratch, names, ost_value_string(scratch, model->name)) &&
                         ost_list_append(scratch, names, model->branch->keys[i]),
                     error);
        }
    }
    return OPTSTATE_OK;
}

static optstate_status list_dropped(mender *at, const ost_model *model, ost_buffer *name, optstate_error *error) {
    for (size_t i = 0; i < model->branch->count; i++) {
        ost_tensor *weight = ost_value_as_tensor(model->branch->items[i]);
        if (!weight) {
            continue;
        }
        ost_buffer_truncate(name, 0);
        ost_buffer_printf(name, "%s%s", model->name, *model->name ? "/" : "");
        ost_name_append_key(name, model->branch->keys[i]);
        bool dropped = false;
        OST_TRY(is_dropped(at, name->failed ? NULL : ost_buffer_string(name), &dropped, error));
        at->keeps_weights |= !dropped;
        const ost_value address = address_of(at, weight);
        if (dropped && optstate_dtype_is_float(weight->dtype) && !ost_attribute(weight, OST_ATTR_ALIAS_OF) &&
            !ost_value_is_string(ost_attribute(weight, OST_ATTR_ROLE), "buffer") &&
            !ost_map_find(at->kept_names, &address)) {
            ost_value *shape = shape_of(&at->scratch, weight);
            OST_NEED(ost_map_put(&at->scratch, at->dropped_shapes, shape, shape), error);
        }
    }
    return OPTSTATE_OK;
}

static optstate_status leave_out(mender *at, const char *name, ost_tensor *master, optstate_error *error) {
    ost_arena *arena = &at->state->arena;
    ost_value *value = master ? ost_value_tensor(arena, master) : ost_value_new(arena, OPTSTATE_NONE);
    OST_NEED(name && ost_map_set(arena, at->state->left_out, name, value), error);
    return OPTSTATE_OK;
}

/* Notes a master that goes while its weight stays, under each name that stays, and a weight that goes alone. */
static optstate_status note_master(mender *at, const ost_optimizer *optimizer, const ost_parameter *parameter,
                                   optstate_error *error) {
    ost_arena *scratch = &at->scratch;
    const char *master = ost_parameter_state_name(scratch, optimizer, parameter, "master");
    bool master_goes = false, weight_goes = false;
    OST_TRY(is_dropped(at, master, &master_goes, error));
    if (!parameter->weight) {
        const bool is_unknown = !parameter->model && !optimizer->is_owned && at->keeps_weights;
        return master_goes && is_unknown ? leave_out(at, master, parameter->master, error) : OPTSTATE_OK;
    }
    const char *weight = ost_parameter_weight_name(scratch, parameter);
    OST_TRY(is_dropped(at, weight, &weight_goes, error));
    OST_TRY(weight_goes != master_goes ? leave_out(at, weight, weight_goes ? NULL : parameter->master, error)
                                       : OPTSTATE_OK);
    const ost_value address = address_of(at, parameter->weight), *aliases = ost_map_find(at->kept_names, &address);
    for (size_t i = 0; (master_goes || weight_goes) && i < ost_value_count(aliases); i += 2) {
        OST_TRY(leave_out(at, ost_name_in(scratch, aliases->items[i]->text, aliases->items[i + 1]), parameter->master,
                          error));
    }
    return OPTSTATE_OK;
}

/* Gives the parameter only its states that are kept. */
static optstate_status select_states(mender *at, const ost_optimizer *optimizer, ost_parameter *parameter,
                                     optstate_error *error) {
    const ost_value *states = parameter->states;
    ost_value *kept = ost_value_new(&at->state->arena, OPTSTATE_MAP);
    OST_NEED(kept, error);
    for (size_t i = 0; i < ost_value_count(states); i++) {
        const char *state = ost_value_as_string(states->keys[i]);
        bool dropped = false;
        if (state) {
            OST_TRY(
                is_dropped(at, ost_parameter_state_name(&at->scratch, optimizer, parameter, state), &dropped, error));
        }
        OST_NEED(dropped || ost_map_put(&at->state->arena, kept, states->keys[i], states->items[i]), error);
    }
    parameter->states = kept->count ? kept : NULL;
    return OPTSTATE_OK;
}

static optstate_status is_group_dropped(mender *at, const ost_group *group, bool *dropped, optstate_error *error) {
    *dropped = true;
    for (size_t i = 0; *dropped && i < ost_value_count(group->fields); i++) {
        const char *field = ost_value_as_string(group->fields->keys[i]);
        if (field && !(group->optimizer->is_flattened && strcmp(field, "params") == 0)) {
            OST_TRY(is_dropped(at, ost_group_field_name(&at->scratch, group, 0, field), dropped, error));
        }
    }
    return OPTSTATE_OK;
}

/* A weight that keeps another name in its model keeps its state, under that name. */
static optstate_status follow_weight(mender *at, ost_optimizer *optimizer, ost_parameter *parameter,
                                     optstate_error *error) {
    const ost_value address = address_of(at, parameter->weight), *aliases = ost_map_find(at->kept_names, &address);
    OST_TRY(select_states(at, optimizer, parameter, error));
    ost_value *key = NULL;
    for (size_t i = 0; !key && i < ost_value_count(aliases); i += 2) {
        key = ost_value_is_string(aliases->items[i], parameter->model) ? aliases->items[i + 1] : NULL;
    }
    const bool is_named_after_it = parameter->name && parameter->model == optimizer->model;
    parameter->weight_key = key ? key : parameter->weight_key;
    parameter->key = !key || is_named_after_it ? key : parameter->key;
    return OPTSTATE_OK;
}

/* With no names, the user says which parameters go by dropping their states. */
static optstate_status mend_unmatched(mender *at, ost_optimizer *optimizer, bool *is_changed, optstate_error *error) {
    bool is_in_doubt = false;
    for (size_t i = 0; i < optimizer->count; i++) {
        ost_parameter *parameter = &optimizer->parameters[i];
        const ost_tensor *shaped = ost_parameter_shaped_state(parameter);
        const ost_value *shape = shaped ? shape_of(&at->scratch, shaped) : NULL;
        OST_NEED(shape || !shaped, error);
        if (!parameter->key || (shape && !ost_map_find(at->dropped_shapes, shape))) {
            continue;
        }
        const bool had_states = parameter->states;
        OST_TRY(select_states(at, optimizer, parameter, error));
        parameter->key = had_states && !parameter->states ? NULL : parameter->key;
        *is_changed |= !parameter->key;
        is_in_doubt |= parameter->key != NULL;
    }
    if (is_in_doubt && !*is_changed) {
        at->state->unmended = ost_arena_printf(
            &at->state->arena,
            "weights are left out, but %s keeps its state by index, so nothing shows which of its parameters go with "
            "them. Name them with --names FILE or --names " OST_NAMES_IN_ORDER
            ", or leave it out with --exclude '%s/*'",
            optimizer->name, optimizer->name);
        OST_NEED(at->state->unmended, error);
    }
    return OPTSTATE_OK;
}

/* Where all that it trains is dropped, the optimizer is wanted by itself. */
static optstate_status mend_matched(mender *at, ost_optimizer *optimizer, bool *is_changed, optstate_error *error) {
    bool *goes = OST_NEW(&at->scratch, bool, optimizer->count + 1), keeps_any = false;
    OST_NEED(goes, error);
    for (size_t i = 0; i < optimizer->count; i++) {
        const ost_parameter *parameter = &optimizer->parameters[i];
        if (parameter->weight) {
            OST_TRY(is_dropped(at, ost_parameter_weight_name(&at->scratch, parameter), &goes[i], error));
            const ost_value address = address_of(at, parameter->weight);
            keeps_any |= !goes[i] || ost_map_find(at->kept_names, &address);
        }
    }
    for (size_t i = 0; keeps_any && i < optimizer->count; i++) {
        if (goes[i] && optimizer->parameters[i].key) {
            OST_TRY(follow_weight(at, optimizer, &optimizer->parameters[i], error));
            *is_changed = true;
        }
    }
    return OPTSTATE_OK;
}

/* An optimizer without groups cannot resume, so what is kept of it is only looked at, and stays as it is. */
static optstate_status mend_groups(mender *at, ost_optimizer *optimizer, bool *keeps_groups, bool *is_changed,
                                   optstate_error *error) {
    bool *goes = OST_NEW(&at->scratch, bool, optimizer->group_count + 1);
    OST_NEED(goes, error);
    *keeps_groups = false;
    for (size_t g = 0; g < optimizer->group_count; g++) {
        OST_TRY(optimizer->group_list ? is_group_dropped(at, &optimizer->groups[g], &goes[g], error) : OPTSTATE_OK);
        *keeps_groups |= !goes[g];
    }
    for (size_t g = 0; *keeps_groups && !optimizer->is_flattened && g < optimizer->group_count; g++) {
        for (size_t i = 0; goes[g] && i < optimizer->groups[g].count; i++) {
            OST_TRY(select_states(at, optimizer, &optimizer->groups[g].parameters[i], error));
            optimizer->groups[g].parameters[i].key = NULL;
            *is_changed = true;
        }
    }
    return OPTSTATE_OK;
}

static optstate_status mend_optimizer(mender *at, ost_optimizer *optimizer, optstate_error *error) {
    const bool drops_weights = at->keeps_weights && at->dropped_shapes->count;
    bool is_matched = !optimizer->is_indexed, keeps_groups = false, is_changed = false;
    if (!is_matched && at->keeps_weights && (drops_weights || ost_optimizer_has_masters(optimizer))) {
        OST_TRY(
            ost_optimizer_match_weights(at->state, at->training, optimizer, OST_ORDER_OF_FILES, &is_matched, error));
    }
    for (size_t i = 0; i < optimizer->count; i++) {
        OST_TRY(optimizer->parameters[i].master ? note_master(at, optimizer, &optimizer->parameters[i], error)
                                                : OPTSTATE_OK);
    }
    OST_TRY(optimizer->fault ? OPTSTATE_OK : mend_groups(at, optimizer, &keeps_groups, &is_changed, error));
    if (keeps_groups && is_matched) {
        OST_TRY(mend_matched(at, optimizer, &is_changed, error));
    } else if (keeps_groups && drops_weights) {
        OST_TRY(mend_unmatched(at, optimizer, &is_changed, error));
    }
    return is_changed ? ost_optimizer_store(at->state, optimizer, error) : OPTSTATE_OK;
}

static optstate_status mend_all(mender *at, ost_buffer *name, optstate_error *error) {
    OST_TRY(ost_training_of(at->state, &at->training, error));
    const ost_training *training = at->training;
    OST_NEED((at->kept_names = ost_value_new(&at->scratch, OPTSTATE_MAP)) &&
                 (at->dropped_shapes = ost_value_new(&at->scratch, OPTSTATE_MAP)) &&
                 (at->state->left_out = ost_value_new(&at->state->arena, OPTSTATE_MAP)),
             error);
    for (size_t i = 0; training->optimizer_count && i < training->model_count; i++) {
        OST_TRY(list_aliases(at, &training->models[i], error));
    }
    for (size_t i = 0; training->optimizer_count && i < training->model_count; i++) {
        OST_TRY(list_dropped(at, &training->models[i], name, error));
    }
    for (size_t i = 0; i < training->optimizer_count; i++) {
        OST_TRY(mend_optimizer(at, &training->optimizers[i], error));
    }
    return ost_record_tables(at->state, training, error);
}

optstate_status ost_mend_optimizers(ost_state *state, const ost_selection *selection, optstate_error *error) {
    mender at = {.state = state, .selection = selection};
    ost_buffer name = {0};
    const optstate_status status = mend_all(&at, &name, error);
    ost_buffer_release(&name);
    ost_arena_release(&at.scratch);
    return status;
}
