/* The names of a live model of transformers, beside those that save_pretrained writes. */
#ifndef OST_TRAINING_LAYOUT_LIVE_H
#define OST_TRAINING_LAYOUT_LIVE_H

#include "training/layout/rows.h"

/* `config` is the model's config.json, or NULL. Names that are in the wanted form already stay as they are. */
OST_FALLIBLE ost_live_to_saved(ost_model_rows *model, const ost_value *config, optstate_error *error);
/* The live model is of the release that saved the state, if a Trainer did, and otherwise of the newest. */
OST_FALLIBLE ost_live_from_saved(ost_model_rows *model, const ost_value *config, optstate_error *error);
/* For a live model that is at hand, of any release. `types` has the model_type of it and of its parts, and `keys` those
 * of its state_dict(). Both end with NULL. */
OST_FALLIBLE ost_live_fit(ost_model_rows *model, const char *const *types, const char *const *keys,
                          optstate_error *error);

/* Whether a table has one of these types, which end with NULL. False for NULL. */
bool ost_live_has_table(const char *const *types);
/* The config's type, or that of a part, if its two forms differ and no table has them; otherwise NULL. */
const char *ost_live_type_without_table(const ost_value *config);

/* Gives the live names to a state that is known to have the saved ones. Unlike ost_edit_model_layout it keeps the order
 * of the groups, and leaves an optimizer that goes by index as it is: a Trainer's has the live model's shapes. */
OST_FALLIBLE ost_edit_live_names(ost_state *state, optstate_error *error);

#endif
