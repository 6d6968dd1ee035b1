/* Megatron-Core's `torch_dist` checkpoints: a distributed checkpoint with flat keys, in a folder for each step. */
#ifndef OST_FORMATS_MEGATRON_H
#define OST_FORMATS_MEGATRON_H

#include "formats/format.h"

#define OST_MEGATRON_TRACKER "latest_checkpointed_iteration.txt"
#define OST_MEGATRON_RELEASE "release"
#define OST_MEGATRON_MARKER "metadata.json"
#define OST_MEGATRON_COMMON_FILE "common.pt"
#define OST_MEGATRON_COMMON_ITEM "common_state/shard_0_1"

/* Keys in trainer/framework/megatron, beside those of the common state. */
#define OST_MEGATRON_OBJECTS "objects" /* from a key, such as rng_state/shard_0.0_1.1, to its list of one value */
#define OST_MEGATRON_GRAD_SCALER "grad_scaler"

extern const ost_format ost_format_megatron;

OST_FALLIBLE ost_megatron_probe(ost_arena *scratch, const ost_input *input, ost_bid *bid, optstate_error *error);
OST_FALLIBLE ost_megatron_find_cut(ost_arena *scratch, const ost_saved_folder *folder, ost_cut *cut,
                                   optstate_error *error);
OST_FALLIBLE ost_megatron_read(ost_state *state, const ost_input *input, optstate_error *error);

#endif
