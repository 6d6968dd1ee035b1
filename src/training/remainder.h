/* What a trainer's own files have no place for, such as client state or a second model. It goes into one torch.save
 * file beside them, which that trainer passes over and our reader puts back. */
#ifndef OST_TRAINING_REMAINDER_H
#define OST_TRAINING_REMAINDER_H

#include "state/output.h"
#include "state/state.h"

#define OST_REMAINDER_FILE "optstate_remainder.pt"

/* `take_out` drops the leaves that the trainer's files hold, and replaces those that both are to have. A warning
 * names the others. Adds no file if no leaf is left, and the optimizer's kind needs no record. */
OST_FALLIBLE ost_remainder_write(ost_state *state, const char *trainer, ost_leaf_fn take_out, void *context,
                                 ost_output *output, optstate_error *error);

/* `remainder` becomes NULL if the folder has none. */
OST_FALLIBLE ost_remainder_read(ost_state *state, const char *folder, ost_value **remainder, optstate_error *error);
/* Adds what the state lacks of it. */
OST_FALLIBLE ost_remainder_put_back(ost_state *state, const ost_value *remainder, optstate_error *error);

#endif
