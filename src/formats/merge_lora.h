/* --merge-lora. The Hugging Face format, which knows PEFT's files, implements it. */
#ifndef OST_FORMATS_MERGE_LORA_H
#define OST_FORMATS_MERGE_LORA_H

#include "optstate/convert.h"
#include "state/state.h"

/* Makes a state that holds an adapter hold the weights of `options->lora_base`, with the adapter merged into them.
 * The options become those for writing that. */
OST_FALLIBLE ost_merge_lora(ost_state *state, optstate_convert_options *options, optstate_error *error);

#endif
