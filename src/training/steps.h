/* The steps that make the tables of training.h, and what they share. Only src/training includes this. */
#ifndef OST_TRAINING_STEPS_H
#define OST_TRAINING_STEPS_H

#include "training/training.h"

/* Each optimizer is held against each model, so a tree with more is not searched. */
#define OST_MAX_SEARCHED_MODELS 256
#define OST_FLAT_STATE "state."
#define OST_FLAT_GROUP "param_groups."

/* branches.c: lists the models, and the optimizers with their names, branches, states and groups. */
OST_FALLIBLE ost_find_branches(ost_arena *arena, const ost_state *state, ost_training *training, optstate_error *error);

/* flattened.c: gives a flattened optimizer its `states` and `group_list`. */
OST_FALLIBLE ost_optimizer_unflatten(ost_arena *arena, ost_optimizer *optimizer, optstate_error *error);
/* Whether this key of a flattened branch is a parameter's state or a group's field. */
bool ost_is_flattened_key(const ost_value *key);

/* kinds.c: sets `kind`, `is_certain` and `class_name`. */
void ost_optimizer_identify(const ost_state *state, ost_optimizer *optimizer);

/* parameters.c: sets the groups, the parameters and `fault`. */
OST_FALLIBLE ost_optimizer_list_parameters(ost_arena *arena, ost_optimizer *optimizer, optstate_error *error);
/* Its name in the optimizer or in the group's `param_names`, or NULL. */
ost_value *ost_parameter_given_name(const ost_parameter *parameter);

/* edit/set.c: a number as a tensor of the dtype and shape of `like`, which has one element. */
OST_FALLIBLE ost_number_like(ost_arena *arena, const ost_value *number, const ost_tensor *like, ost_value **leaf,
                             optstate_error *error);

/* owners.c: finds each parameter's weight. */
OST_FALLIBLE ost_find_owners(ost_state *state, ost_training *training, optstate_error *error);
/* A few elements of a master, rounded, against its weight's. */
typedef struct ost_master_sample {
    size_t compared;
    size_t equal;
    bool disagrees; /* by more than rounding can */
} ost_master_sample;
/* Adds to `sample`. */
OST_FALLIBLE ost_sample_master(ost_arena *arena, ost_tensor *master, ost_tensor *weight, ost_master_sample *sample,
                               optstate_error *error);

#endif
