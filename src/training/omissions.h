/* What an opened state does not have although its files do, or although its options ask for it. */
#ifndef OST_TRAINING_OMISSIONS_H
#define OST_TRAINING_OMISSIONS_H

#include "state/state.h"

/* Warns that the files hold more under `name` than the reader can give. `name` is a branch or a glob, which the user
 * passes to --exclude to go on without it. */
OST_PRINTF(4)
OST_FALLIBLE ost_state_note_unread(ost_state *state, const char *name, optstate_error *error, const char *format, ...);
/* A copy of the state would lose what is unread; one of the weights alone, nothing of the optimizer or the trainer. */
OST_FALLIBLE ost_state_refuse_unread(const ost_state *state, bool weights_only, optstate_error *error);

/* The name under which the rest of a checkpoint is unread, where one of its files was opened. */
#define OST_OTHER_PARTS "other_parts"
/* Notes that for a state with a `rank_file`. */
OST_FALLIBLE ost_state_note_rank_file(ost_state *state, optstate_error *error);

/* Warns of damage that leaves the state readable, and adds a check that reports it to verify and convert. */
OST_PRINTF(4)
OST_FALLIBLE ost_state_note_damage(ost_state *state, bool spares_weights, optstate_error *error, const char *format,
                                   ...);

/* Warns of a glob or a rule that applies to nothing, which is most likely mistyped. */
OST_PRINTF(3) OST_FALLIBLE ost_state_note_unmatched(ost_state *state, optstate_error *error, const char *format, ...);
/* Fails for the first that applies to neither state. The two may be the same. */
OST_FALLIBLE ost_state_refuse_unmatched(const ost_state *a, const ost_state *b, optstate_error *error);

#endif
