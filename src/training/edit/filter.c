/* --include and --exclude. */
#include <string.h>

#include "base/text.h"
#include "training/attributes.h"
#include "training/edit/edits.h"
#include "training/edit/selection.h"
#include "training/edit/tree.h"
#include "training/omissions.h"

#define NO_MATCH " '%s' matches nothing; a glob must match a whole name"

typedef struct filter {
    ost_selection selection;
    ost_arena *arena;
    ost_value *heirs; /* by the name of each dropped weight that has aliases: None, then the first of those */
    ost_value *dropped_weights;
    size_t dropped_tensors;
} filter;

static ost_glob_list glob_list_of(ost_arena *arena, const char *const *globs) {
    ost_glob_list list = {.globs = globs};
    while (globs && globs[list.count]) {
        list.count++;
    }
    list.has_matched = OST_NEW(arena, bool, list.count + 1);
    return list;
}

bool ost_glob_selects(const char *glob, const char *name) {
    const size_t size = strlen(glob);
    return ost_glob_match(glob, name) ||
           (size && ost_starts_with(name, glob) && (name[size] == '/' || glob[size - 1] == '/'));
}

static bool any_selects(const ost_glob_list *list, const char *name) {
    bool found = false;
    for (size_t i = 0; i < list->count; i++) {
        if (ost_glob_selects(list->globs[i], name)) {
            found = list->has_matched[i] = true;
        }
    }
    return found;
}

bool ost_selection_drops(const ost_selection *by, const char *name) {
    const bool included = !by->include.count || any_selects(&by->include, name);
    return any_selects(&by->exclude, name) || !included;
}

static optstate_status filter_leaf(void *context, const char *name, ost_value **leaf, optstate_error *error) {
    filter *by = context;
    if (ost_selection_drops(&by->selection, name)) {
        by->dropped_tensors += ost_value_is(*leaf, OPTSTATE_TENSOR);
        if (ost_starts_with(name, OST_MODEL "/")) {
            ost_value *key = ost_value_string(by->arena, name + sizeof OST_MODEL);
            OST_NEED(ost_list_append(by->arena, by->dropped_weights, key), error);
        }
        *leaf = NULL;
        return OPTSTATE_OK;
    }
    ost_value *original = ost_attribute(ost_value_as_tensor(*leaf), OST_ATTR_ALIAS_OF);
    if (ost_value_is(original, OPTSTATE_STRING) && ost_selection_drops(&by->selection, original->text)) {
        OST_NEED(ost_map_put(by->arena, by->heirs, original, ost_value_new(by->arena, OPTSTATE_NONE)), error);
    }
    return OPTSTATE_OK;
}

/* What a reader could not give is no loss to a user who leaves it out. */
static void filter_unread(ost_value *unread, const ost_selection *by) {
    for (size_t i = ost_value_count(unread); i-- > 0;) {
        const char *name = unread->keys[i]->text;
        if (ost_selection_drops(by, name)) {
            ost_map_remove(unread, name);
        }
    }
}

static optstate_status note_unmatched(ost_state *state, const ost_selection *by, optstate_error *error) {
    for (size_t i = 0; i < by->include.count; i++) {
        if (!by->include.has_matched[i]) {
            OST_TRY(ost_state_note_unmatched(state, error, "--include" NO_MATCH, by->include.globs[i]));
        }
    }
    for (size_t i = 0; i < by->exclude.count; i++) {
        if (!by->exclude.has_matched[i]) {
            OST_TRY(ost_state_warn(state, error, "--exclude" NO_MATCH, by->exclude.globs[i]));
        }
    }
    return OPTSTATE_OK;
}

/* A writer may leave out an alias, so one whose original is gone must stop being one. The first that is left takes the
 * original's place for the others. */
static optstate_status retie(void *context, const char *name, ost_value **leaf, optstate_error *error) {
    const filter *by = context;
    ost_tensor *alias = ost_value_as_tensor(*leaf);
    ost_value *original = ost_attribute(alias, OST_ATTR_ALIAS_OF);
    const ost_value *heir = ost_map_find(by->heirs, original);
    if (!heir) {
        return OPTSTATE_OK;
    }
    OST_NEED(
        heir->kind != OPTSTATE_NONE || ost_map_put(by->arena, by->heirs, original, ost_value_string(by->arena, name)),
        error);
    return ost_weight_retie(by->arena, alias, ost_value_as_string(heir), error);
}

/* PyTorch's load_state_dict needs `state`, if only an empty one, and the groups as a list. */
static optstate_status restore_form(ost_state *state, const ost_optimizer *optimizer, optstate_error *error) {
    ost_arena *arena = &state->arena;
    const ost_value *groups = optimizer->group_list;
    bool are_whole = groups && !optimizer->is_flattened;
    for (size_t i = 0; are_whole && i < groups->count; i++) {
        are_whole = ost_map_get(groups->items[i], "params");
    }
    if (!are_whole || (optimizer->states && !ost_value_has_keys(groups))) {
        return OPTSTATE_OK;
    }
    ost_value *branch = ost_map_copy_without(arena, optimizer->branch, NULL),
              *list = ost_value_new(arena, OPTSTATE_LIST);
    for (size_t i = 0; i < groups->count; i++) {
        OST_NEED(ost_list_append(arena, list, groups->items[i]), error);
    }
    OST_NEED(ost_map_branch(arena, branch, "state") && ost_map_set(arena, branch, "param_groups", list), error);
    return ost_branch_replace(state, optimizer->name, branch, error);
}

optstate_status ost_edit_filter(ost_state *state, const optstate_open_options *options, optstate_error *error) {
    ost_arena *arena = &state->arena;
    filter by = {{glob_list_of(arena, options->include), glob_list_of(arena, options->exclude)},
                 arena,
                 ost_value_new(arena, OPTSTATE_MAP),
                 ost_value_new(arena, OPTSTATE_LIST)};
    const ost_selection *selection = &by.selection;
    OST_NEED(selection->include.has_matched && selection->exclude.has_matched && by.heirs && by.dropped_weights, error);
    if (!selection->include.count && !selection->exclude.count) {
        return OPTSTATE_OK;
    }
    OST_TRY(ost_mend_optimizers(state, selection, error));
    OST_TRY(ost_tree_rewrite(arena, &state->root, filter_leaf, &by, error));
    state->dropped_tensors = by.dropped_tensors;
    state->dropped_weights = by.dropped_weights;
    OST_TRY(by.heirs->count ? ost_tree_rewrite(arena, &state->root, retie, &by, error) : OPTSTATE_OK);
    ost_training_changed(state);
    ost_training left;
    OST_TRY(ost_training_survey(arena, state, &left, error));
    for (size_t i = 0; i < left.optimizer_count; i++) {
        OST_TRY(restore_form(state, &left.optimizers[i], error));
    }
    filter_unread(state->unread, selection);
    return note_unmatched(state, selection, error);
}
