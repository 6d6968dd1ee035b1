/* The edits of a state, one file each. Each keeps weights, masters, moments and groups in step. */
#ifndef OST_TRAINING_EDIT_EDITS_H
#define OST_TRAINING_EDIT_EDITS_H

#include "training/training.h"

/* Turns "GLOB=VALUE" texts into a map from glob to value; NULL if there are none. */
OST_FALLIBLE ost_settings_parse(ost_arena *arena, const char *const *texts, const ost_value **settings,
                                optstate_error *error);
/* Applies the reading options to what a reader has filled, in the order model, optimizer, names, plan, model
 * layout, set, include and exclude, and says which optimizer ran. `names`, `plan` and `settings` are the options'
 * parsed forms, or NULL. */
OST_FALLIBLE ost_edit_on_open(ost_state *state, const optstate_open_options *options, const ost_value *names,
                              const ost_value *plan, const ost_value *settings, optstate_error *error);

/* For a conversion. Each may leave the state unfinished. */

/* For a target that keeps the tree: records what the tables say, which the target's files may not show. */
OST_FALLIBLE ost_edit_for_container(ost_state *state, optstate_error *error);
/* For a target of weights alone: the model becomes `model`, and masters get their names where they prove them. */
OST_FALLIBLE ost_edit_for_export(ost_state *state, optstate_error *error);
/* For a framework: the model becomes `model`, and its optimizer `optimizer`, nested and keyed as the weights are. */
OST_FALLIBLE ost_edit_for_framework(ost_state *state, const char *target, optstate_error *error);
/* Each master becomes its weight, under every name that the weight has, and leaves the optimizer's state.
 * --include and --exclude choose among the results, so a weight that they keep gets its master in any case. */
OST_FALLIBLE ost_edit_masters(ost_state *state, optstate_error *error);
/* How many weights --include and --exclude kept without their masters. */
size_t ost_count_dropped_masters(const ost_state *state);
/* Of each table in `model` it keeps NAME.weight and NAME.weight_id, and the settings as metadata. */
OST_FALLIBLE ost_edit_tables_for_serving(ost_state *state, optstate_error *error);
/* Casts the model's floating tensors. */
OST_FALLIBLE ost_edit_cast(ost_state *state, optstate_dtype dtype, optstate_error *error);

/* For an edit that has left only weights in the tree: drops what the state knew of the rest. */
void ost_forget_training(ost_state *state);

/* The steps of those. */

/* `from` is a branch's name, or NULL for the one that the tables choose. */
OST_FALLIBLE ost_edit_take_model(ost_state *state, const char *from, optstate_error *error);
OST_FALLIBLE ost_edit_take_optimizer(ost_state *state, const char *from, const char *to, optstate_error *error);
OST_FALLIBLE ost_edit_plan(ost_state *state, const ost_value *plan, optstate_error *error);
/* Replaces the leaves that match. Where they are absent it adds a group's field, a parameter's step, or a value under
 * trainer/. A setting that does neither is an error. */
OST_FALLIBLE ost_edit_set(ost_state *state, const ost_value *settings, optstate_error *error);
/* Whether a setting has given the leaf of that name its value. */
bool ost_is_set(const ost_state *state, const char *name);
/* Scales each schedule by what the settings did to its learning rates since `before`. */
OST_FALLIBLE ost_edit_schedules(ost_state *state, const ost_training *before, optstate_error *error);
/* Fails if --set changed a rate that the trainer's own scheduler would compute again. */
OST_FALLIBLE ost_refuse_undone_rate(const ost_state *state, const char *optimizer, optstate_error *error);
OST_FALLIBLE ost_edit_filter(ost_state *state, const optstate_open_options *options, optstate_error *error);

#endif
