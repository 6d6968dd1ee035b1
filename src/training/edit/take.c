/* --model and --optimizer: a branch gets the usual name. */
#include <string.h>

#include "base/name_list.h"
#include "base/text.h"
#include "training/attributes.h"
#include "training/edit/edits.h"
#include "training/edit/take.h"
#include "training/edit/tree.h"
#include "training/layout/sizes.h"
#include "training/record.h"
#include "training/steps.h"

/* What happens to the names in the tree. */
typedef struct move {
    ost_state *state;
    const char *from;
    const char *to;
    bool is_chosen;        /* by the user, who then knows that what had the name gives way */
    const char *displaced; /* where that went; NULL if it is left out */
} move;

static bool is_within(const char *name, const char *branch) {
    return ost_starts_with(name, branch) && (!name[strlen(branch)] || name[strlen(branch)] == '/');
}

/* Sets a branch's or a weight's name to what it is after the move, or to NULL if that is gone. */
static optstate_status follow(const move *how, const char **name, bool is_weight, optstate_error *error) {
    const char *old = *name, *branch = NULL, *rest = NULL;
    if (*how->from ? is_within(old, how->from) : is_weight ? !strchr(old, '/') : !*old) {
        branch = how->to;
        rest = old + strlen(how->from);
    } else if (is_within(old, how->to)) {
        branch = how->displaced;
        rest = old + strlen(how->to);
    }
    if (rest) {
        const char *separator = *rest && *rest != '/' ? "/" : "";
        *name = branch ? ost_arena_printf(&how->state->arena, "%s%s%s", branch, separator, rest) : NULL;
        OST_NEED(*name || !branch, error);
    }
    return OPTSTATE_OK;
}

static optstate_status follow_tie(void *context, const char *name, ost_value **leaf, optstate_error *error) {
    (void)name;
    const move *how = context;
    ost_tensor *alias = ost_value_as_tensor(*leaf);
    const char *old = ost_value_as_string(ost_attribute(alias, OST_ATTR_ALIAS_OF)), *first = old;
    OST_TRY(old ? follow(how, &first, true, error) : OPTSTATE_OK);
    return first == old ? OPTSTATE_OK : ost_weight_retie(&how->state->arena, alias, first, error);
}

static optstate_status follow_owners(const move *how, ost_optimizer *optimizer, optstate_error *error) {
    const char *old = optimizer->model, *last = NULL, *moved = NULL;
    OST_TRY(old ? follow(how, &optimizer->model, false, error) : OPTSTATE_OK);
    for (size_t i = 0; i < optimizer->count; i++) {
        ost_parameter *parameter = &optimizer->parameters[i];
        if (parameter->model && parameter->model != old && parameter->model != last) {
            moved = last = parameter->model;
            OST_TRY(follow(how, &moved, false, error));
        }
        parameter->model = !parameter->model ? NULL : parameter->model == old ? optimizer->model : moved;
    }
    return OPTSTATE_OK;
}

static optstate_status record_move(const move *how, ost_training *training, optstate_error *error) {
    size_t kept = 0;
    for (size_t i = 0; i < training->model_count; i++) {
        ost_model model = training->models[i];
        OST_TRY(follow(how, &model.name, false, error));
        training->models[kept] = model;
        kept += model.name != NULL;
    }
    training->model_count = kept;
    for (size_t i = 0; i < training->optimizer_count; i++) {
        OST_TRY(follow_owners(how, &training->optimizers[i], error));
    }
    return ost_record_tables(how->state, training, error);
}

/* `branch` has left the tree already. What has its new name goes under trainer/, unless the user chose against it. */
static optstate_status put_in_place(move *how, ost_value *branch, optstate_error *error) {
    ost_state *state = how->state;
    ost_arena *arena = &state->arena;
    ost_value *old = ost_tree_find(state->root, how->to);
    OST_NEED(state->root = ost_map_copy_without(arena, state->root, NULL), error);
    if (old && how->is_chosen && ost_holds_tensor(old)) {
        OST_TRY(ost_state_warn(state, error, "%s is taken as %s, and what had that name is left out",
                               *how->from ? how->from : "the top level", how->to));
    } else if (old) {
        OST_NEED(how->displaced = ost_arena_printf(arena, OST_TRAINER "/%s", how->to), error);
        if (ost_tree_find(state->root, how->displaced)) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "%s cannot be taken as %s, which is something else; leave that out with --exclude",
                            how->from, how->to);
        }
        OST_TRY(ost_tree_put(arena, state->root, how->displaced, old, error));
    }
    ost_training_changed(state);
    return ost_tree_put(arena, state->root, how->to, branch, error);
}

/* Removes the model from the tree, and gives it as a map of its own. */
static optstate_status lift_model(ost_state *state, const ost_model *model, ost_value **lifted, optstate_error *error) {
    ost_arena *arena = &state->arena;
    if (*model->name) {
        *lifted = model->branch;
        return ost_branch_replace(state, model->name, NULL, error);
    }
    ost_value *rest = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(rest && (*lifted = ost_value_new(arena, OPTSTATE_MAP)), error);
    for (size_t i = 0; i < model->branch->count; i++) {
        OST_NEED(ost_map_put(arena, ost_model_has_entry(model, i) ? *lifted : rest, model->branch->keys[i],
                             model->branch->items[i]),
                 error);
    }
    return ost_branch_replace(state, "", rest, error);
}

/* As users type it: "/" is the top level, and a final '/' changes nothing. */
static const char *branch_name(ost_arena *arena, const char *typed) {
    const size_t size = strlen(typed);
    return ost_arena_copy(arena, typed, size - ost_ends_with(typed, "/"));
}

static optstate_status refuse_choice(const ost_state *state, const char *option, const char *typed,
                                     ost_name_list *found, optstate_error *error) {
    return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "--%s '%s': %s has no %s of that name. Those that it has: %s", option,
                    typed, state->path ? state->path : "the state", option, ost_name_list_text(found));
}

/* Any map with tensors of its own will do, since the user says that it is one. */
static optstate_status find_model(ost_state *state, const char *typed, ost_training **training, ost_model **model,
                                  optstate_error *error) {
    const char *name = branch_name(&state->arena, typed);
    OST_NEED(name, error);
    OST_TRY(ost_training_of(state, training, error));
    ost_name_list found = {0};
    for (size_t i = 0; i < (*training)->model_count; i++) {
        ost_name_list_add(&found, ost_branch_spelling((*training)->models[i].name));
    }
    if (!ost_model_named(*training, name) && !ost_optimizer_named(*training, name)) {
        OST_TRY(optstate_state_record_model(state, name, error));
        OST_TRY(ost_training_of(state, training, error));
    }
    *model = ost_model_named(*training, name);
    ost_value *branch = (ost_value *)optstate_state_find(state, name);
    if (!*model && *name && ost_holds_table(branch)) {
        OST_NEED(*model = OST_NEW(&state->arena, ost_model, 1), error);
        **model = (ost_model){name, branch};
    }
    return *model ? OPTSTATE_OK : refuse_choice(state, "model", typed, &found, error);
}

optstate_status ost_edit_move_model(ost_state *state, const char *from, const char *to, optstate_error *error) {
    ost_training *training = NULL;
    ost_model *model = NULL;
    if (from) {
        OST_TRY(find_model(state, from, &training, &model, error));
    } else {
        OST_TRY(ost_training_of(state, &training, error));
        OST_TRY(ost_training_choose_model(training, &model, error));
    }
    if (!model || strcmp(model->name, to) == 0) {
        return OPTSTATE_OK;
    }
    if (ost_model_named(training, to) && ost_map_get(state->record, OST_RECORDED_CONFIG)) {
        ost_map_remove(state->record, OST_RECORDED_CONFIG); /* it is that of the model which gives way */
    }
    move how = {state, model->name, to, .is_chosen = from != NULL};
    ost_value *lifted = NULL;
    OST_TRY(lift_model(state, model, &lifted, error));
    OST_TRY(put_in_place(&how, lifted, error));
    OST_TRY(ost_tree_rewrite(&state->arena, &state->root, follow_tie, &how, error));
    return record_move(&how, training, error);
}

optstate_status ost_edit_take_model(ost_state *state, const char *from, optstate_error *error) {
    const char *slash = from ? strrchr(from, '/') : NULL;
    if (!slash || !slash[1] || ost_value_is(ost_tree_find(state->root, from), OPTSTATE_MAP)) {
        return ost_edit_move_model(state, from, OST_MODEL, error);
    }
    const char *branch = ost_arena_copy(&state->arena, from, (size_t)(slash - from));
    ost_training *training = NULL;
    OST_NEED(branch, error);
    OST_TRY(ost_training_of(state, &training, error));
    const bool is_submodule = ost_model_named(training, branch);
    OST_TRY(ost_edit_move_model(state, is_submodule ? branch : from, OST_MODEL, error));
    return is_submodule ? ost_edit_take_submodule(state, slash + 1, error) : OPTSTATE_OK;
}

static optstate_status find_optimizer(ost_state *state, const ost_training *training, const char *typed,
                                      ost_optimizer **optimizer, optstate_error *error) {
    const char *name = branch_name(&state->arena, typed);
    OST_NEED(name, error);
    ost_name_list found = {0};
    for (size_t i = 0; i < training->optimizer_count; i++) {
        ost_name_list_add(&found, ost_branch_spelling(training->optimizers[i].name));
    }
    *optimizer = ost_optimizer_named(training, name);
    return *optimizer ? OPTSTATE_OK : refuse_choice(state, "optimizer", typed, &found, error);
}

/* At the top level, what else the state holds stays there. */
static optstate_status lift_optimizer(ost_state *state, const ost_optimizer *optimizer, ost_value **lifted,
                                      optstate_error *error) {
    ost_arena *arena = &state->arena;
    *lifted = optimizer->branch;
    if (*optimizer->name) {
        return ost_branch_replace(state, optimizer->name, NULL, error);
    }
    const ost_value *root = state->root;
    ost_value *rest = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(rest && (*lifted = ost_value_new(arena, OPTSTATE_MAP)), error);
    for (size_t i = 0; i < root->count; i++) {
        const bool is_own =
            ost_value_is_string(root->keys[i], "state") || ost_value_is_string(root->keys[i], "param_groups");
        OST_NEED(ost_map_put(arena, is_own ? *lifted : rest, root->keys[i], root->items[i]), error);
    }
    return ost_branch_replace(state, "", rest, error);
}

optstate_status ost_edit_take_optimizer(ost_state *state, const char *from, const char *to, optstate_error *error) {
    ost_training *training = NULL;
    ost_optimizer *optimizer = NULL;
    OST_TRY(ost_training_of(state, &training, error));
    OST_TRY(from ? find_optimizer(state, training, from, &optimizer, error)
                 : ost_training_choose_optimizer(training, &optimizer, error));
    if (optimizer && optimizer->is_flattened) {
        optimizer->is_flattened = false;
        OST_TRY(ost_optimizer_store(state, optimizer, error));
    }
    if (!optimizer || strcmp(optimizer->name, to) == 0) {
        return OPTSTATE_OK;
    }
    move how = {state, optimizer->name, to, .is_chosen = from != NULL};
    ost_value *lifted = NULL;
    OST_TRY(ost_record_tables(state, training, error));
    OST_TRY(lift_optimizer(state, optimizer, &lifted, error));
    OST_TRY(put_in_place(&how, lifted, error));
    return ost_record_rename_optimizer(state, how.from, to, error);
}

static optstate_status finish(ost_state *state, optstate_error *error) {
    return state->leaves ? OPTSTATE_OK : ost_state_finish(state, error);
}

optstate_status optstate_state_take_model(optstate_state *state, const char *from, optstate_error *error) {
    OST_REQUIRE(state, "a state", error);
    OST_TRY(ost_edit_take_model(state, from, error));
    return finish(state, error);
}

optstate_status optstate_state_take_optimizer(optstate_state *state, const char *from, const char *to,
                                              optstate_error *error) {
    OST_REQUIRE(state && (!to || *to), "a state, and no empty name", error);
    OST_TRY(ost_edit_take_optimizer(state, from, to ? to : OST_OPTIMIZER, error));
    return finish(state, error);
}
