/* --include and --exclude. */
#include <string.h>

#include "base/text.h"
#include "state/omissions.h"
#include "training/attributes.h"
#include "training/edit/edits.h"

#define NO_MATCH " '%s' matches nothing; a glob must match a whole name"

typedef struct glob_list {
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

static glob_list glob_list_of(ost_arena *arena, const char *const *globs) {
    glob_list list = {.globs = globs};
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

static bool leaves_out(const filter *by, const char *name) {
    const bool included = !by->include.count || any_selects(&by->include, name);
    return any_selects(&by->exclude, name) || !included;
}

static optstate_status filter_leaf(void *context, const char *name, ost_value **leaf, optstate_error *error) {
    const filter *by = context;
    if (leaves_out(by, name)) {
        OST_NEED(ost_map_set(by->arena, by->left_out, name, *leaf), error);
        *leaf = NULL;
    } else if (ost_attribute(ost_value_as_tensor(*leaf), OST_ATTR_ALIAS_OF)) {
        OST_NEED(ost_map_set(by->arena, by->aliases, name, *leaf), error);
    }
    return OPTSTATE_OK;
}

/* What a reader could not give is no loss to a user who leaves it out. */
static void filter_unread(ost_value *unread, const filter *by) {
    for (size_t i = ost_value_count(unread); i-- > 0;) {
        const char *name = unread->keys[i]->text;
        if (leaves_out(by, name)) {
            ost_map_remove(unread, name);
        }
    }
}

static optstate_status note_unmatched(ost_state *state, const filter *by, optstate_error *error) {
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
    filter by = {glob_list_of(arena, options->include), glob_list_of(arena, options->exclude), arena,
                 ost_value_new(arena, OPTSTATE_MAP), ost_value_new(arena, OPTSTATE_MAP)};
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
    filter_unread(state->unread, &by);
    return note_unmatched(state, &by, error);
}
