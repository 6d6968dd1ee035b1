/* What DDP, torch.compile, FSDP and activation checkpointing add to a weight's name. */
#ifndef OST_TRAINING_WRAPPERS_H
#define OST_TRAINING_WRAPPERS_H

#include "training/training.h"

/* How many `module.` lead every key of the model. One that only some keys have is a submodule's name. */
size_t ost_model_wrapper_depth(const ost_model *model);
/* `key` without the wrappers' parts and up to `depth` leading `module.`; itself if it has none. NULL when memory runs
 * out. */
ost_value *ost_plain_name(ost_arena *arena, ost_value *key, size_t depth);
/* The count of updates that torch.optim.swa_utils.AveragedModel keeps beside the module that it wraps. */
bool ost_is_wrapper_entry(const ost_value *key);

#endif
