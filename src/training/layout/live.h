/* The names of a live model of transformers, beside those that save_pretrained writes. */
#ifndef OST_TRAINING_LAYOUT_LIVE_H
#define OST_TRAINING_LAYOUT_LIVE_H

#include "training/layout/rows.h"

/* `config` is the model's config.json, or NULL. Names that are in the wanted form already stay as they are. */
OST_FALLIBLE ost_live_to_saved(ost_model_rows *model, const ost_value *config, optstate_error *error);
OST_FALLIBLE ost_live_from_saved(ost_model_rows *model, const ost_value *config, optstate_error *error);

#endif
