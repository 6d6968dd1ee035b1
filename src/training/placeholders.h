/* A state that opens, and has no weights in it. */
#ifndef OST_TRAINING_PLACEHOLDERS_H
#define OST_TRAINING_PLACEHOLDERS_H

#include "state/state.h"

/* OPTSTATE_CORRUPT if the finished state has no tensor, or has the empty ones that state_dict() gives for the
 * parameters of a live ZeRO-3 model. `is_own_save` says that a program saved this very tree with optstate, which may
 * well be values alone. What --include and --exclude dropped is never held against it. */
OST_FALLIBLE ost_state_check_not_hollow(const ost_state *state, bool is_own_save, optstate_error *error);

#endif
