/* What an entry of a model is to training, and which entry it is tied to. */
#ifndef OST_TRAINING_ROLES_H
#define OST_TRAINING_ROLES_H

#include "training/training.h"

typedef enum ost_role {
    OST_ROLE_UNKNOWN,
    OST_ROLE_PARAMETER, /* not known to be frozen */
    OST_ROLE_FROZEN,
    OST_ROLE_BUFFER,
} ost_role;

/* Unknown for NULL. */
ost_role ost_role_of(const ost_tensor *weight);

/* For a framework's writer, as ost_training_optimizer is: the model's branch, whose keys are plain text. */
OST_FALLIBLE ost_training_weights(ost_state *state, const char *target, const ost_value **weights,
                                  optstate_error *error);
/* The position in `weights` of the entry that the one at `index` is tied to, or else `index`. */
OST_FALLIBLE ost_weights_first(ost_state *state, const ost_value *weights, size_t index, size_t *first,
                               optstate_error *error);

#endif
