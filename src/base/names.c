#include "base/names.h"

#include <stdlib.h>
#include <string.h>

#define LONGEST_PRINTED_KEY 1000

static void append_escaped(ost_buffer *name, const char *text, size_t size) {
    while (size > 0) {
        const size_t plain = strcspn(text, "/\\");
        ost_buffer_append(name, text, plain);
        if (plain == size) {
            break;
        }
        /* A zero byte would end the name early. */
        ost_buffer_append(name, (char[]){'\\', text[plain] ? text[plain] : '0'}, 2);
        text += plain + 1;
        size -= plain + 1;
    }
}

void ost_name_append_key(ost_buffer *name, const ost_value *key) {
    if (key->kind == OPTSTATE_STRING) {
        append_escaped(name, key->text, key->size);
        return;
    }
    ost_buffer printed = {0};
    ost_value_format(&printed, key, LONGEST_PRINTED_KEY);
    append_escaped(name, ost_buffer_string(&printed), printed.size);
    name->failed |= printed.failed;
    ost_buffer_release(&printed);
}

char *ost_name_join(ost_arena *arena, const char *prefix, const char *key) {
    if (!prefix || !key) {
        return NULL;
    }
    ost_buffer name = {0};
    ost_buffer_printf(&name, "%s/", prefix);
    append_escaped(&name, key, strlen(key));
    char *joined = name.failed ? NULL : ost_arena_copy(arena, name.data, name.size);
    ost_buffer_release(&name);
    return joined;
}

/* Unescapes the key at the start of `name` into `key`. Returns the rest of the name, or NULL after the last key. */
static const char *take_key(const char *name, ost_buffer *key) {
    ost_buffer_truncate(key, 0);
    for (;;) {
        const size_t plain = strcspn(name, "/\\");
        ost_buffer_append(key, name, plain);
        name += plain;
        if (*name != '\\') {
            return *name ? name + 1 : NULL;
        }
        const bool escapes = name[1] == '/' || name[1] == '\\' || name[1] == '0';
        name += escapes;
        ost_buffer_append(key, *name == '0' ? "" : name, 1);
        name++;
    }
}

ost_value *ost_name_split(ost_arena *arena, const char *name) {
    ost_value *keys = ost_value_new(arena, OPTSTATE_LIST);
    ost_buffer key = {0};
    while (name && keys) {
        name = take_key(name, &key);
        if (key.failed || !ost_list_append(arena, keys, ost_value_bytes(arena, OPTSTATE_STRING, key.data, key.size))) {
            keys = NULL;
        }
    }
    ost_buffer_release(&key);
    return keys;
}

/* A caller's list may contain itself. It counts as a branch, which the walk then refuses. */
static bool holds(const ost_value *value, bool maps_count, int depth) {
    if (depth > 2 * OST_MAX_DEPTH || value->kind == OPTSTATE_TENSOR || (maps_count && value->kind == OPTSTATE_MAP)) {
        return true;
    }
    for (size_t i = 0; i < ost_value_count(value); i++) {
        if (holds(value->items[i], maps_count && ost_value_is_sequence(value), depth + 1)) {
            return true;
        }
    }
    return false;
}

bool ost_value_is_leaf(const ost_value *value) {
    return ost_value_count(value) == 0 || !holds(value, true, 0);
}

/* The position of the item whose key prints as `key`, or -1. */
static int64_t position_of(const ost_value *branch, const ost_buffer *key) {
    const char *text = ost_buffer_string(key);
    char *end;
    const int64_t number = strtoll(text, &end, 10);
    const bool is_number = key->size > 0 && end == text + key->size && strspn(text, "-0123456789") == key->size &&
                           (text[0] != '0' || key->size == 1);
    if (!ost_value_has_keys(branch)) {
        return is_number && number >= 0 && (size_t)number < ost_value_count(branch) ? number : -1;
    }
    int64_t at = ost_map_index(branch, &(ost_value){OPTSTATE_STRING, .text = text, .size = key->size});
    if (at < 0 && is_number) {
        at = ost_map_index(branch, &(ost_value){OPTSTATE_INT, .integer = number});
    }
    return at;
}

ost_value *ost_tree_find(const ost_value *root, const char *name) {
    /* On the stack, where it fits, so that a look-up cannot run out of memory. */
    char room[4096];
    const bool fits = strlen(name) < sizeof room;
    ost_buffer key = fits ? (ost_buffer){.data = room, .capacity = sizeof room} : (ost_buffer){0};
    ost_value *found = NULL;
    for (const ost_value *branch = root; name; branch = found) {
        name = take_key(name, &key);
        const int64_t at = key.failed ? -1 : position_of(branch, &key);
        found = at < 0 ? NULL : ost_value_item(branch, (size_t)at);
    }
    if (!fits) {
        ost_buffer_release(&key);
    }
    return found;
}

optstate_status ost_tree_put(ost_arena *arena, ost_value *root, const char *name, ost_value *value,
                             optstate_error *error) {
    OST_NEED(root && name && value, error);
    optstate_status status = OPTSTATE_OK;
    ost_buffer key = {0};
    ost_value *branch = root;
    int depth = 0;
    for (const char *rest = name; rest;) {
        rest = take_key(rest, &key);
        OST_TRY_CLEANUP(ost_buffer_check(&key, error));
        const int64_t at = position_of(branch, &key);
        if (++depth > OST_MAX_DEPTH) {
            OST_TRY_CLEANUP(OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%.200s: a name may have at most %d parts", name,
                                     OST_MAX_DEPTH));
        } else if (at >= 0) {
            branch = branch->items[at] = rest ? branch->items[at] : value;
        } else if (ost_value_has_keys(branch)) {
            ost_value *item = rest ? ost_value_new(arena, OPTSTATE_MAP) : value;
            ost_value *new_key = ost_value_bytes(arena, OPTSTATE_STRING, key.data, key.size);
            OST_NEED_CLEANUP(ost_map_put(arena, branch, new_key, item), error);
            branch = item;
        } else {
            OST_TRY_CLEANUP(OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                                     "%s: the start of this name is already a tensor, a value or a list without '%s'",
                                     name, ost_buffer_string(&key)));
        }
    }
cleanup:
    ost_buffer_release(&key);
    return status;
}

typedef struct walk {
    ost_arena *arena;
    ost_buffer name;
    ost_leaf_fn visit;
    void *context;
} walk;

static ost_value *key_at(ost_arena *arena, const ost_value *branch, uint32_t i) {
    return ost_value_has_keys(branch) ? branch->keys[i] : ost_value_int(arena, i);
}

/* `items` has the new item, or NULL, for each old one. */
static optstate_status rebuild(ost_arena *arena, ost_value **branch, ost_value **items, optstate_error *error) {
    const ost_value *old = *branch;
    uint32_t kept = 0;
    for (uint32_t i = 0; i < old->count; i++) {
        kept += items[i] != NULL;
    }
    if (kept == 0) {
        *branch = NULL;
        return OPTSTATE_OK;
    }
    ost_value *made = kept == old->count || old->kind == OPTSTATE_MAP ? ost_value_like(arena, old)
                                                                      : ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(ost_value_reserve(arena, made, kept), error);
    for (uint32_t i = 0; i < old->count; i++) {
        OST_NEED(!items[i] || (ost_value_has_keys(made) ? ost_map_put(arena, made, key_at(arena, old, i), items[i])
                                                        : ost_list_append(arena, made, items[i])),
                 error);
    }
    *branch = made;
    return OPTSTATE_OK;
}

static optstate_status walk_branch(walk *walker, ost_value **branch, int depth, optstate_error *error) {
    const ost_value *old = *branch;
    if (depth > OST_MAX_DEPTH) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%.200s: nested deeper than %d levels",
                        ost_buffer_string(&walker->name), OST_MAX_DEPTH);
    }
    const size_t prefix = walker->name.size;
    ost_value **changed = NULL;
    for (uint32_t i = 0; i < old->count; i++) {
        ost_buffer_text(&walker->name, depth > 0 ? "/" : "");
        if (ost_value_has_keys(old)) {
            ost_name_append_key(&walker->name, old->keys[i]);
        } else {
            ost_buffer_printf(&walker->name, "%u", i);
        }
        OST_TRY(ost_buffer_check(&walker->name, error));
        ost_value *item = old->items[i];
        OST_TRY(ost_value_is_leaf(item) ? walker->visit(walker->context, walker->name.data, &item, error)
                                        : walk_branch(walker, &item, depth + 1, error));
        ost_buffer_truncate(&walker->name, prefix);
        if (item != old->items[i]) {
            changed = changed ? changed : ost_arena_copy(walker->arena, old->items, old->count * sizeof *changed);
            OST_NEED(changed, error);
            changed[i] = item;
        }
    }
    return changed ? rebuild(walker->arena, branch, changed, error) : OPTSTATE_OK;
}

optstate_status ost_tree_rewrite(ost_arena *arena, ost_value **root, ost_leaf_fn rewrite, void *context,
                                 optstate_error *error) {
    if (ost_value_count(*root) == 0) {
        return OPTSTATE_OK;
    }
    walk walker = {arena, .visit = rewrite, .context = context};
    ost_value *rewritten = *root;
    const optstate_status status = walk_branch(&walker, &rewritten, 0, error);
    ost_buffer_release(&walker.name);
    OST_TRY(status);
    rewritten = rewritten ? rewritten : ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(rewritten, error);
    *root = rewritten;
    return OPTSTATE_OK;
}

typedef struct listing {
    ost_arena *arena;
    ost_value *leaves;
    const ost_value *earlier;
} listing;

static size_t count_leaves(const ost_value *branch, int depth) {
    size_t count = 0;
    for (size_t i = 0; i < ost_value_count(branch) && count <= INT32_MAX; i++) {
        const bool is_leaf = ost_value_is_leaf(branch->items[i]);
        /* The walk refuses what is too deep, or contains itself. */
        count += is_leaf                 ? 1
                 : depth < OST_MAX_DEPTH ? count_leaves(branch->items[i], depth + 1)
                                         : (size_t)INT32_MAX + 1;
    }
    return count;
}

static optstate_status list_leaf(void *context, const char *name, ost_value **leaf, optstate_error *error) {
    const listing *list = context;
    const uint32_t before = list->leaves->count;
    const ost_value wanted = {OPTSTATE_STRING, .text = name, .size = strlen(name)};
    const int64_t known = list->earlier ? ost_map_index(list->earlier, &wanted) : -1;
    ost_value *key = known >= 0 ? list->earlier->keys[known] : ost_value_copy(list->arena, &wanted);
    OST_NEED(ost_map_put(list->arena, list->leaves, key, *leaf), error);
    if (list->leaves->count == before) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "two entries would both be named %s, as the keys 1 and \"1\" would; rename one of them", name);
    }
    return OPTSTATE_OK;
}

optstate_status ost_tree_leaves(ost_arena *arena, ost_value *root, ost_value **leaves, optstate_error *error) {
    return ost_tree_leaves_again(arena, root, NULL, leaves, error);
}

optstate_status ost_tree_leaves_again(ost_arena *arena, ost_value *root, const ost_value *earlier, ost_value **leaves,
                                      optstate_error *error) {
    listing list = {arena, ost_value_new(arena, OPTSTATE_MAP), earlier};
    const size_t count = count_leaves(root, 0);
    OST_NEED(ost_value_reserve(arena, list.leaves, count <= INT32_MAX ? count : 0), error);
    OST_TRY(ost_tree_rewrite(arena, &root, list_leaf, &list, error));
    *leaves = list.leaves;
    return OPTSTATE_OK;
}
