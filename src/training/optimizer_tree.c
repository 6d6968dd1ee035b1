/* Reading the optimizer's branch: its groups in order, and its kind. */
#include "training/optimizer_tree.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static ost_value *optimizer_part(const ost_state *state, const char *key) {
    return ost_map_get(ost_map_get(state->root, "optimizer"), key);
}

bool ost_optimizer_is_indexed(const ost_state *state) {
    const ost_value *groups = optimizer_part(state, "param_groups");
    for (size_t i = 0; i < ost_value_count(groups); i++) {
        const ost_value *first = ost_value_item(ost_map_get(groups->items[i], "params"), 0);
        if (first) {
            return first->kind == OPTSTATE_INT;
        }
    }
    const ost_value *states = optimizer_part(state, "state");
    return ost_value_is(states, OPTSTATE_MAP) && states->count && states->keys[0]->kind == OPTSTATE_INT;
}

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

static ost_tensor *weight_of(ost_state *state, const char *name) {
    return name ? ost_value_as_tensor(ost_map_get(ost_map_get(state->root, "model"), name)) : NULL;
}

typedef struct view_builder {
    ost_state *state;
    ost_optimizer_view *view;
    const ost_value *states;
    bool *state_is_used;
    ost_value *seen; /* the keys so far */
} view_builder;

static optstate_status refuse_key(const ost_value *key, const char *problem, optstate_error *error) {
    char text[256];
    optstate_value_format(key, text, sizeof text);
    return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "the optimizer's parameter %s %s", text, problem);
}

static optstate_status add_entry(view_builder *builder, ost_value *key, optstate_error *error) {
    if (key->kind != OPTSTATE_INT && key->kind != OPTSTATE_STRING) {
        return refuse_key(key, "is neither a name nor an index", error);
    }
    if (ost_map_find(builder->seen, key)) {
        return refuse_key(key, "is listed twice in optimizer/param_groups", error);
    }
    OST_NEED(ost_map_put(&builder->state->arena, builder->seen, key, key), error);
    ost_optimizer_entry *entry = &builder->view->entries[builder->view->count++];
    entry->key = key;
    entry->name = ost_value_as_string(key);
    entry->weight = weight_of(builder->state, entry->name);
    const int64_t position = builder->states ? position_of(builder->states, key) : -1;
    if (position >= 0) {
        builder->state_is_used[position] = true;
        entry->states = builder->states->items[position];
        if (entry->states->kind != OPTSTATE_MAP) {
            return refuse_key(key, "has a state that is not a mapping, unlike any torch.optim class", error);
        }
    }
    return OPTSTATE_OK;
}

static optstate_status add_group(view_builder *builder, ost_value *fields, ost_value **keys, size_t count,
                                 optstate_error *error) {
    ost_optimizer_view *view = builder->view;
    view->groups[view->group_count++] = (ost_optimizer_group){fields, view->entries + view->count, count};
    for (size_t i = 0; i < count; i++) {
        OST_TRY(add_entry(builder, keys[i], error));
    }
    return OPTSTATE_OK;
}

static optstate_status count_parameters(const ost_value *groups, size_t *count, optstate_error *error) {
    for (size_t i = 0; i < ost_value_count(groups); i++) {
        const ost_value *parameters = ost_map_get(groups->items[i], "params");
        if (!ost_value_is_sequence(parameters)) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "optimizer/param_groups/%zu has no list `params`; if --include or --exclude dropped it, "
                            "keep it, or drop all of 'optimizer/*'",
                            i);
        }
        *count += parameters->count;
    }
    return OPTSTATE_OK;
}

optstate_status ost_optimizer_view_of(ost_state *state, ost_optimizer_view *view, optstate_error *error) {
    const ost_value *groups = optimizer_part(state, "param_groups");
    const ost_value *states = optimizer_part(state, "state");
    states = ost_value_is(states, OPTSTATE_MAP) ? states : NULL;
    const size_t state_count = ost_value_count(states);
    size_t listed = 0;
    OST_TRY(count_parameters(groups, &listed, error));

    *view = (ost_optimizer_view){
        .groups = OST_NEW(&state->arena, ost_optimizer_group, ost_value_count(groups) + 1),
        .entries = OST_NEW(&state->arena, ost_optimizer_entry, listed + state_count + 1),
    };
    view_builder builder = {state, view, states, OST_NEW(&state->arena, bool, state_count + 1),
                            ost_value_new(&state->arena, OPTSTATE_MAP)};
    OST_NEED(view->groups && view->entries && builder.state_is_used && builder.seen, error);
    if (!ost_value_count(groups)) {
        return state_count ? add_group(&builder, NULL, states->keys, state_count, error) : OPTSTATE_OK;
    }
    for (size_t i = 0; i < groups->count; i++) {
        const ost_value *parameters = ost_map_get(groups->items[i], "params");
        OST_TRY(add_group(&builder, groups->items[i], parameters->items, parameters->count, error));
    }
    for (size_t i = 0; i < state_count; i++) {
        if (!builder.state_is_used[i]) {
            return refuse_key(states->keys[i], "has state but is in none of optimizer/param_groups", error);
        }
    }
    return OPTSTATE_OK;
}

/* The first row whose state, and whose group field if it has one, are both there gives the kind. */
static const struct {
    const char *state;
    const char *field;
    const char *kind;
} signatures[] = {
    {"mu_product", NULL, "nadam"},
    {"exp_inf", NULL, "adamax"},
    {"acc_delta", NULL, "adadelta"},
    {"square_avg", NULL, "rmsprop"},
    {"ax", NULL, "asgd"},
    {"step_size", "etas", "rprop"},
    {"row_var", NULL, "adafactor"},
    {"variance", "beta2_decay", "adafactor"},
    {"exp_avg_sq_row", NULL, "adafactor"},
    {"exp_avg_sq", "scale_parameter", "adafactor"},
    {"exp_avg_sq", "max_coeff", "lamb"},
    {"exp_avg_sq", NULL, "adamw"},
    {"sum", NULL, "adagrad"},
    {"momentum_buffer", "ns_steps", "muon"},
    {"momentum_buffer", NULL, "sgd"},
    {"exp_avg", NULL, "lion"},
    {NULL, "amsgrad", "adamw"},
    {NULL, "lr_decay", "adagrad"},
    {NULL, "dampening", "sgd"},
};

static bool any_holds(const ost_value *maps, const char *key) {
    for (size_t i = 0; key && i < ost_value_count(maps); i++) {
        if (ost_map_get(maps->items[i], key)) {
            return true;
        }
    }
    return !key;
}

/* Adam, AdamW and RAdam keep the same states. Of the three, RAdam alone has no `amsgrad`. */
static const char *adam_variant(const ost_value *group, bool *certain) {
    const ost_value *decoupled = ost_map_get(group, "decoupled_weight_decay");
    if (decoupled && !ost_map_get(group, "amsgrad") && ost_map_get(group, "differentiable")) {
        return "radam";
    }
    decoupled = decoupled ? decoupled : ost_map_get(group, "adam_w_mode");
    *certain = decoupled != NULL;
    return ost_value_int_or(decoupled, true) ? "adamw" : "adam";
}

const char *ost_optimizer_kind(const ost_state *state, bool *certain) {
    bool unasked = true;
    certain = certain ? certain : &unasked;
    *certain = true;
    if (state->optimizer) {
        return state->optimizer;
    }
    const ost_value *groups = optimizer_part(state, "param_groups");
    const ost_value *states = optimizer_part(state, "state");
    for (size_t i = 0; i < OST_COUNT_OF(signatures); i++) {
        if (any_holds(states, signatures[i].state) && any_holds(groups, signatures[i].field)) {
            const bool is_adam = strcmp(signatures[i].kind, "adamw") == 0;
            return is_adam ? adam_variant(ost_value_item(groups, 0), certain) : signatures[i].kind;
        }
    }
    return NULL;
}
