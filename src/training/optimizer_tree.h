/* The optimizer/ branch of a state, as several formats need it.
 *
 * It is *indexed* when it is as optimizer.state_dict() gives it: integers key optimizer/state and fill the groups'
 * `params`. It is *named* when those are the names of tensors under model/. None of these needs a finished state. Those
 * that bind names change the tree, so a writer calls ost_state_finish after them if it uses `leaves`. */
#ifndef OST_TRAINING_OPTIMIZER_TREE_H
#define OST_TRAINING_OPTIMIZER_TREE_H

#include "state/state.h"

bool ost_optimizer_is_indexed(const ost_state *state);
/* Gives index n the nth of `names`, a list of strings, after checking their count and, where the state has a model,
 * that each is in it with the shape of its optimizer state. Opening does this for --names once the reader has run. */
OST_FALLIBLE ost_optimizer_bind_names(ost_state *state, const ost_value *names, optstate_error *error);
/* For files that record module order, which must be the order of model/. Takes the groups' `param_names` if they have
 * them. Otherwise binds, with a warning, if each group's shapes fit the model's trainable tensors in order in exactly
 * one way. If not, the indices stay, and that is no error. */
OST_FALLIBLE ost_optimizer_infer_names(ost_state *state, optstate_error *error);
/* For a writer of the format `target` that needs names: takes `param_names`, infers them for a torch.save file, or
 * fails with the message that asks for --names. Does nothing to a state that is not indexed. */
OST_FALLIBLE ost_optimizer_require_names(ost_state *state, const char *target, optstate_error *error);

typedef struct ost_optimizer_entry {
    ost_value *key;     /* its name, or its index */
    const char *name;   /* NULL where the state is indexed */
    ost_tensor *weight; /* model/<name>, or NULL */
    ost_value *states;  /* the map optimizer/state/<key>, `master` and `step` included; NULL if it has none */
} ost_optimizer_entry;

typedef struct ost_optimizer_group {
    ost_value *fields; /* the group's map, `params` included; NULL where the source records no groups */
    ost_optimizer_entry *entries;
    size_t count;
} ost_optimizer_group;

typedef struct ost_optimizer_view {
    ost_optimizer_group *groups;
    size_t group_count;           /* 0 if the state has no optimizer */
    ost_optimizer_entry *entries; /* of all groups, in order */
    size_t count;
} ost_optimizer_view;

/* The groups in order, each with its parameters in order. Without recorded groups there is one, in the order of
 * optimizer/state. State that is in no group, or a parameter that is in two, is an error. */
OST_FALLIBLE ost_optimizer_view_of(ost_state *state, ost_optimizer_view *view, optstate_error *error);

/* state->optimizer, or else the torch.optim class in lower case ("lion" too) that the names of the states and the
 * groups' fields point to; NULL if none. `certain`, which may be NULL, is false where "adamw" could also be Adam. */
const char *ost_optimizer_kind(const ost_state *state, bool *certain);

#endif
