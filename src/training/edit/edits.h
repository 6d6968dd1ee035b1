/* What the user asks to change in a state as it is opened: --set, --include and --exclude. */
#ifndef OST_TRAINING_EDIT_EDITS_H
#define OST_TRAINING_EDIT_EDITS_H

#include "state/state.h"

/* Turns "GLOB=VALUE" texts into a map from glob to value; NULL if there are none. */
OST_FALLIBLE ost_settings_parse(ost_arena *arena, const char *const *texts, const ost_value **settings,
                                optstate_error *error);
/* Replaces the leaves that match. Where they are absent it adds a group's field, a parameter's step, or a value under
 * trainer/. A setting that does neither is an error. */
OST_FALLIBLE ost_settings_apply(ost_state *state, const ost_value *settings, optstate_error *error);
/* Moves the leaves that `options` do not include, or exclude, to state->left_out. */
OST_FALLIBLE ost_filter_apply(ost_state *state, const optstate_open_options *options, optstate_error *error);
/* The full name of the master of `weight`, which starts with model/. NULL when memory runs out. */
const char *ost_master_name(ost_arena *arena, const char *weight);

#endif
