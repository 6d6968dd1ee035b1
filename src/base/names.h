/* Names: a leaf's path through the tree, joined with '/'. */
#ifndef OST_BASE_NAMES_H
#define OST_BASE_NAMES_H

#include "base/value.h"

/* Appends one key, escaped, without a separator. */
void ost_name_append_key(ost_buffer *name, const ost_value *key);
/* "<prefix>/<key, escaped>", or NULL when memory runs out. */
char *ost_name_join(ost_arena *arena, const char *prefix, const char *key);
/* A list of the name's keys, unescaped, all as strings. */
ost_value *ost_name_split(ost_arena *arena, const char *name);

/* False for a map with entries, a sequence that holds a tensor or a map, and an object that holds a tensor. */
bool ost_value_is_leaf(const ost_value *value);
/* The leaf or branch of that name, or NULL. */
ost_value *ost_tree_find(const ost_value *root, const char *name);
/* Puts `value` under `name`, making maps with string keys on the way. */
OST_FALLIBLE ost_tree_put(ost_arena *arena, ost_value *root, const char *name, ost_value *value, optstate_error *error);
/* A map from name to leaf, in tree order. Two leaves whose names print alike are an error. */
OST_FALLIBLE ost_tree_leaves(ost_arena *arena, ost_value *root, ost_value **leaves, optstate_error *error);
/* The same, but it shares the names that an earlier such map has. That may be NULL. */
OST_FALLIBLE ost_tree_leaves_again(ost_arena *arena, ost_value *root, const ost_value *earlier, ost_value **leaves,
                                   optstate_error *error);

/* Returns the leaf to keep in its place, or sets it to NULL to drop it. */
typedef optstate_status (*ost_leaf_fn)(void *context, const char *name, ost_value **leaf, optstate_error *error);
/* Replaces or drops leaves. Branches are rebuilt, not changed, since a pickle may share one between two names. A
 * branch that loses all its leaves goes too, and a list that loses some becomes a map, so that no name changes. */
OST_FALLIBLE ost_tree_rewrite(ost_arena *arena, ost_value **root, ost_leaf_fn rewrite, void *context,
                              optstate_error *error);

#endif
