/* Making the tables, and looking things up in them. */
#include "training/training.h"

#include <string.h>

#include "base/hash.h"
#include "base/name_list.h"
#include "base/text.h"
#include "training/attributes.h"
#include "training/steps.h"

static optstate_status index_name(ost_arena *arena, ost_value **index, const char *name, size_t position,
                                  optstate_error *error) {
    OST_NEED(*index || (*index = ost_value_new(arena, OPTSTATE_MAP)), error);
    OST_NEED(ost_map_get(*index, name) || ost_map_set(arena, *index, name, ost_value_int(arena, (int64_t)position)),
             error);
    return OPTSTATE_OK;
}

optstate_status ost_training_survey(ost_arena *arena, const ost_state *state, ost_training *training,
                                    optstate_error *error) {
    OST_TRY(ost_find_branches(arena, state, training, error));
    for (size_t i = 0; i < training->optimizer_count; i++) {
        ost_optimizer_identify(state, &training->optimizers[i]);
        OST_TRY(index_name(arena, &training->optimizer_index, training->optimizers[i].name, i, error));
    }
    for (size_t i = 0; i < training->model_count; i++) {
        OST_TRY(index_name(arena, &training->model_index, training->models[i].name, i, error));
    }
    return OPTSTATE_OK;
}

ost_tensor *ost_weight_first(const ost_training *training, ost_tensor *weight) {
    const char *name = ost_value_as_string(ost_attribute(weight, OST_ATTR_ALIAS_OF));
    ost_tensor *first = name ? ost_value_as_tensor(ost_tree_find(training->root, name)) : NULL;
    return first ? first : weight;
}

/* The slot of the weight's row, or the empty one where that goes. */
static ost_parameter **slot_of(const ost_training *training, ost_tensor *weight) {
    const ost_tensor *first = ost_weight_first(training, weight);
    const uintptr_t address = (uintptr_t)first;
    size_t at = ost_hash(&address, sizeof address, 0) % training->slot_count;
    while (training->slots[at] && ost_weight_first(training, training->slots[at]->weight) != first) {
        at = (at + 1) % training->slot_count;
    }
    return &training->slots[at];
}

ost_parameter *ost_parameter_of(const ost_training *training, ost_tensor *weight) {
    return weight && training->slot_count ? *slot_of(training, weight) : NULL;
}

/* Of two optimizers that list one weight, that with a master counts. */
static optstate_status index_weights(ost_arena *arena, ost_training *training, optstate_error *error) {
    for (size_t o = 0; o < training->optimizer_count; o++) {
        training->slot_count += 2 * training->optimizers[o].count;
    }
    OST_NEED(training->slots = OST_NEW(arena, ost_parameter *, training->slot_count + 1), error);
    for (size_t o = 0; o < training->optimizer_count; o++) {
        for (size_t i = 0; i < training->optimizers[o].count; i++) {
            ost_parameter *parameter = &training->optimizers[o].parameters[i];
            ost_parameter **slot = parameter->weight ? slot_of(training, parameter->weight) : NULL;
            if (slot && (!*slot || (parameter->master && !(*slot)->master))) {
                *slot = parameter;
            }
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_training_of(ost_state *state, ost_training **training, optstate_error *error) {
    *training = state->training;
    if (state->leaves && state->training && state->training->root == state->root) {
        return OPTSTATE_OK;
    }
    ost_arena *arena = &state->arena;
    ost_training *made = OST_NEW(arena, ost_training, 1);
    OST_NEED(made, error);
    OST_TRY(ost_training_survey(arena, state, made, error));
    for (size_t i = 0; i < made->optimizer_count; i++) {
        OST_TRY(ost_optimizer_list_parameters(arena, &made->optimizers[i], error));
    }
    OST_TRY(ost_find_owners(state, made, error));
    OST_TRY(index_weights(arena, made, error));
    *training = made;
    state->training = state->leaves ? made : NULL;
    return OPTSTATE_OK;
}

void ost_training_changed(ost_state *state) {
    state->training = NULL;
    state->leaves = NULL;
}

ost_model *ost_model_named(const ost_training *training, const char *name) {
    const ost_value *position = ost_map_get(training->model_index, name);
    return position ? &training->models[position->integer] : NULL;
}

ost_optimizer *ost_optimizer_named(const ost_training *training, const char *name) {
    const ost_value *position = ost_map_get(training->optimizer_index, name);
    return position ? &training->optimizers[position->integer] : NULL;
}

/* app/model has the usual name, where the other models are in app too. */
static ost_model *usual_among_siblings(const ost_training *training) {
    const char *first = training->models[0].name, *slash = strrchr(first, '/');
    const size_t size = slash ? (size_t)(slash - first) + 1 : 0;
    ost_model *usual = NULL;
    for (size_t i = 0; i < training->model_count; i++) {
        const char *name = training->models[i].name;
        if (strncmp(name, first, size) != 0 || strchr(name + size, '/')) {
            return NULL;
        }
        usual = strcmp(name + size, OST_MODEL) == 0 ? &training->models[i] : usual;
    }
    return usual;
}

optstate_status ost_training_choose_model(const ost_training *training, ost_model **model, optstate_error *error) {
    *model = ost_model_named(training, OST_MODEL);
    if (*model || !training->models) {
        return OPTSTATE_OK;
    }
    *model = training->model_count == 1 ? training->models : usual_among_siblings(training);
    /* Such as a pickled module: what else fits is not what the user calls the model. */
    const bool is_unreadable = ost_holds_tensor(ost_map_get(training->root, OST_MODEL));
    if (*model && (!is_unreadable || ost_starts_with((*model)->name, OST_MODEL "/"))) {
        return OPTSTATE_OK;
    }
    ost_name_list names = {0};
    for (size_t i = 0; i < training->model_count; i++) {
        ost_name_list_add(&names, ost_branch_spelling(training->models[i].name));
    }
    *model = NULL;
    return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                    "%s, and these could be the model: %s. Choose with --model KEY (in Python, model=)",
                    is_unreadable ? "`model` is no state dict" : "no state dict is called `model`",
                    ost_name_list_text(&names));
}

static bool trains(const ost_optimizer *optimizer, const char *model) {
    bool found = false;
    for (size_t i = 0; i < optimizer->count && !found; i++) {
        found = optimizer->parameters[i].model && strcmp(optimizer->parameters[i].model, model) == 0;
    }
    return found;
}

optstate_status ost_training_choose_optimizer(const ost_training *training, ost_optimizer **optimizer,
                                              optstate_error *error) {
    if (training->optimizer_count <= 1) {
        *optimizer = training->optimizer_count ? training->optimizers : NULL;
        return OPTSTATE_OK;
    }
    if (ost_map_get(training->optimizer_index, OST_OPTIMIZER)) {
        *optimizer = ost_optimizer_named(training, OST_OPTIMIZER);
        return OPTSTATE_OK;
    }
    /* Those that are known to train other models do not fit. */
    ost_name_list names = {0};
    size_t fitting = 0;
    for (size_t i = 0; i < training->optimizer_count; i++) {
        ost_optimizer *next = &training->optimizers[i];
        ost_name_list_add(&names, ost_branch_spelling(next->name));
        if (!next->is_owned || trains(next, OST_MODEL)) {
            *optimizer = next;
            fitting++;
        }
    }
    if (fitting == 1 && (*optimizer)->is_owned) {
        return OPTSTATE_OK;
    }
    *optimizer = NULL;
    return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                    "no optimizer is called `optimizer`, and there are several: %s. Choose with --optimizer KEY (in "
                    "Python, optimizer=)",
                    ost_name_list_text(&names));
}

optstate_status ost_training_optimizer(ost_state *state, const ost_optimizer **optimizer, optstate_error *error) {
    static const ost_optimizer none = {.name = OST_OPTIMIZER};
    ost_training *training = NULL;
    OST_TRY(ost_training_of(state, &training, error));
    *optimizer = ost_optimizer_named(training, OST_OPTIMIZER);
    *optimizer = *optimizer ? *optimizer : &none;
    return ost_optimizer_require_sound(*optimizer, error);
}

static char *keep_name(ost_arena *arena, ost_buffer *name) {
    char *kept = name->failed ? NULL : ost_arena_strdup(arena, ost_buffer_string(name));
    ost_buffer_release(name);
    return kept;
}

static ost_buffer name_under(const char *branch) {
    ost_buffer name = {0};
    ost_buffer_printf(&name, "%s%s", branch, *branch ? "/" : "");
    return name;
}

char *ost_name_in(ost_arena *arena, const char *branch, const ost_value *key) {
    ost_buffer name = name_under(branch);
    ost_name_append_key(&name, key);
    return keep_name(arena, &name);
}

char *ost_parameter_weight_name(ost_arena *arena, const ost_parameter *parameter) {
    return parameter->model ? ost_name_in(arena, parameter->model, parameter->weight_key) : NULL;
}

char *ost_parameter_state_name(ost_arena *arena, const ost_optimizer *optimizer, const ost_parameter *parameter,
                               const char *state) {
    const char *separator = optimizer->is_flattened ? "." : "/";
    ost_buffer name = name_under(optimizer->name);
    ost_buffer_printf(&name, "state%s", separator);
    ost_name_append_key(&name, parameter->key);
    ost_buffer_text(&name, separator);
    ost_name_append_key(&name, &(ost_value){OPTSTATE_STRING, .text = state, .size = strlen(state)});
    return keep_name(arena, &name);
}

char *ost_group_field_name(ost_arena *arena, const ost_group *group, size_t member, const char *field) {
    const ost_optimizer *optimizer = group->optimizer;
    const char *separator = optimizer->is_flattened ? "." : "/";
    const ost_value index = {.kind = OPTSTATE_INT, .integer = group - optimizer->groups};
    const ost_value *key = optimizer->is_flattened ? ost_map_get(group->fields, "params")->items[member]
                           : ost_value_has_keys(optimizer->group_list) ? optimizer->group_list->keys[index.integer]
                                                                       : &index;
    ost_buffer name = name_under(optimizer->name);
    ost_buffer_printf(&name, "param_groups%s", separator);
    ost_name_append_key(&name, key);
    ost_buffer_text(&name, separator);
    ost_name_append_key(&name, &(ost_value){OPTSTATE_STRING, .text = field, .size = strlen(field)});
    return keep_name(arena, &name);
}
