/* Questions to the table of optimizer kinds, which optstate/training.h declares. */
#ifndef OST_TRAINING_KINDS_H
#define OST_TRAINING_KINDS_H

#include "training/training.h"

/* False for a NULL kind. */
bool ost_kind_is(const optstate_optimizer_kind *kind, const char *name);
/* Adam or AdamW, which files seldom tell apart. */
bool ost_kind_is_adam(const optstate_optimizer_kind *kind);
/* The state of that name, or NULL. With a NULL kind, that of the first kind that has it. */
const optstate_kind_state *ost_kind_state(const optstate_optimizer_kind *kind, const char *name);

/* Whether the kind has every state of the optimizer, and the optimizer every state that the kind must have. */
bool ost_kind_fits_states(const optstate_optimizer_kind *kind, const ost_optimizer *optimizer);
/* Whether the kind knows every field of the optimizer's groups. */
bool ost_kind_knows_fields(const optstate_optimizer_kind *kind, const ost_optimizer *optimizer);
/* Fields that schedulers, trainers and users add to any group, and that no update reads. */
bool ost_is_neutral_field(const char *field);
/* Whether any group has the field; given NULL, any that is not neutral. */
bool ost_optimizer_has_field(const ost_optimizer *optimizer, const char *field);
/* The same for its parameters' states; given NULL, any but `step` and `master`. */
bool ost_optimizer_has_state(const ost_optimizer *optimizer, const char *state);

/* Whether its states and fields alone say all that is known of its kind. */
bool ost_kind_is_evident(const ost_optimizer *optimizer);
/* What optstate_state_optimizer says of it: its kind if that is certain, else its class if no kind has that name. */
OST_FALLIBLE ost_optimizer_label(ost_arena *arena, const ost_optimizer *optimizer, const char **label,
                                 optstate_error *error);

#endif
