/* --include and --exclude. */
#include <string.h>

#include "base/text.h"
#include "training/attributes.h"
#include "training/edit/edits.h"

typedef struct glob_list {
    const char *flag;
    const char *const *globs;
    size_t count;
    bool *has_matched;
} glob_list;

typedef struct filter {
    glob_list include;
    glob_list exclude;
    ost_arena *arena;
    ost_value *aliases; /* the tied weights that are kept, by name */
    ost_value *left_out;
} filter;

static glob_list glob_list_of(ost_arena *arena, const char *flag, const char *const *globs) {
    glob_list list = {.flag = flag, .globs = globs};
    while (globs && globs[list.count]) {
        list.count++;
    }
    list.has_matched = OST_NEW(arena, bool, list.count + 1);
    return list;
}

/* The plain name of a branch stands for all that is under it. */
static bool selects(const char *glob, const char *name) {
    const size_t size = strlen(glob);
    return ost_glob_match(glob, name) ||
           (size && ost_starts_with(name, glob) && (name[size] == '/' || glob[size - 1] == '/'));
}

static bool any_selects(const glob_list *list, const char *name) {
    bool found = false;
    for (size_t i = 0; i < list->count; i++) {
        if (selects(list->globs[i], name)) {
            found = list->has_matched[i] = true;
        }
    }
    return found;
}

static optstate_status filter_leaf(void *context, const char *name, ost_value **leaf, optstate_error *error) {
    const filter *by = context;
    const bool included = !by->include.count || any_selects(&by->include, name);
    if (any_selects(&by->exclude, name) || !included) {
        OST_NEED(ost_map_set(by->arena, by->left_out, name, *leaf), error);
        *leaf = NULL;
    } else if (ost_attribute(ost_value_as_tensor(*leaf), OST_ATTR_ALIAS_OF)) {
        OST_NEED(ost_map_set(by->arena, by->aliases, name, *leaf), error);
    }
    return OPTSTATE_OK;
}

static optstate_status warn_of_unmatched(ost_state *state, const glob_list *list, optstate_error *error) {
    for (size_t i = 0; i < list->count; i++) {
        if (!list->has_matched[i]) {
            OST_TRY(ost_state_warn(state, error, "%s '%s' matches nothing in %s; a glob must match a whole name",
                                   list->flag, list->globs[i], state->path));
        }
    }
    return OPTSTATE_OK;
}

/* A writer may leave out an alias, so one whose original is gone must stop being one. It inherits the claim to the
 * original's master. */
static optstate_status untie_if_alone(ost_state *state, const char *name, const ost_tensor *alias,
                                      optstate_error *error) {
    const char *original = ost_value_as_string(ost_attribute(alias, OST_ATTR_ALIAS_OF));
    if (!original || ost_tree_find(state->root, original)) {
        return OPTSTATE_OK;
    }
    ost_map_remove(alias->attributes, OST_ATTR_ALIAS_OF);
    if (!ost_starts_with(name, "model/") || !ost_starts_with(original, "model/")) {
        return OPTSTATE_OK;
    }
    const char *from = ost_master_name(&state->arena, original), *to = ost_master_name(&state->arena, name);
    OST_NEED(from && to, error);
    ost_value *master = ost_map_get(state->left_out, from);
    master = master ? master : ost_tree_find(state->root, from);
    OST_NEED(!master || ost_map_set(&state->arena, state->left_out, to, master), error);
    return OPTSTATE_OK;
}

const char *ost_master_name(ost_arena *arena, const char *weight) {
    return ost_arena_printf(arena, "optimizer/state/%s/master", weight + strlen("model/"));
}

optstate_status ost_filter_apply(ost_state *state, const optstate_open_options *options, optstate_error *error) {
    ost_arena *arena = &state->arena;
    filter by = {glob_list_of(arena, "--include", options->include), glob_list_of(arena, "--exclude", options->exclude),
                 arena, ost_value_new(arena, OPTSTATE_MAP), ost_value_new(arena, OPTSTATE_MAP)};
    OST_NEED(by.include.has_matched && by.exclude.has_matched && by.aliases && by.left_out, error);
    if (!by.include.count && !by.exclude.count) {
        return OPTSTATE_OK;
    }
    OST_TRY(ost_tree_rewrite(arena, &state->root, filter_leaf, &by, error));
    OST_NEED(state->root = state->root ? state->root : ost_value_new(arena, OPTSTATE_MAP), error);
    state->left_out = by.left_out;
    for (size_t i = 0; i < by.aliases->count; i++) {
        OST_TRY(untie_if_alone(state, by.aliases->keys[i]->text, by.aliases->items[i]->tensor, error));
    }
    OST_TRY(warn_of_unmatched(state, &by.include, error));
    return warn_of_unmatched(state, &by.exclude, error);
}
