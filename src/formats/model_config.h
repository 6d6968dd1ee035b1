/* What a change of a model's layout needs from the files around it: its config.json, and its optimizer's names. */
#ifndef OST_FORMATS_MODEL_CONFIG_H
#define OST_FORMATS_MODEL_CONFIG_H

#include "state/state.h"

/* The folder around a source that is only a part of one: a weights file, DeepSpeed's tag or optimum-neuron's shards.
 * NULL for any other source. */
OST_FALLIBLE ost_source_outer_folder(ost_state *state, const char **folder, optstate_error *error);

/* Sets `hf_config`, unless --hf-config did: from the folder `assets`, which may be NULL, or else from beside a source
 * that knows no config itself. A file that is not transformers' is passed over. */
OST_FALLIBLE ost_find_model_config(ost_state *state, const char *assets, optstate_error *error);
/* Runs each format's `find_names`. */
OST_FALLIBLE ost_find_optimizer_names(ost_state *state, const char *assets, optstate_error *error);

#endif
