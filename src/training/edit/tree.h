/* How edits change the tree. A pickle may share a branch between two names, so branches are copied, never changed, and
 * tables that were made before an edit still describe the tree as it was. */
#ifndef OST_TRAINING_EDIT_TREE_H
#define OST_TRAINING_EDIT_TREE_H

#include "training/training.h"

/* A map with the same entries, but for that of the key `without`, which may be NULL. NULL when memory runs out. */
ost_value *ost_map_copy_without(ost_arena *arena, const ost_value *map, const char *without);
/* Puts `value` in place of the branch `name`, which exists. Given NULL it removes that, and what that leaves empty. */
OST_FALLIBLE ost_branch_replace(ost_state *state, const char *name, ost_value *value, optstate_error *error);
/* Writes an optimizer's table back, after a change of its parameters' `key` or `states`, its groups' `fields`, or
 * `is_flattened`. A parameter whose key is NULL is dropped. */
OST_FALLIBLE ost_optimizer_store(ost_state *state, ost_optimizer *optimizer, optstate_error *error);
/* A weight's attributes may be shared, so it gets a map of its own. A NULL `first` unties it. */
OST_FALLIBLE ost_weight_retie(ost_arena *arena, ost_tensor *weight, const char *first, optstate_error *error);

#endif
