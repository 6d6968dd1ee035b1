/* Megatron's arguments as the config.json of the same model. */
#ifndef OST_TRAINING_LAYOUT_MEGATRON_ARGS_H
#define OST_TRAINING_LAYOUT_MEGATRON_ARGS_H

#include "base/value.h"

/* Megatron's own scripts scale Llama 3's rotation by this, whatever --rope-scaling-factor says. */
#define OST_MEGATRON_LLAMA3_FACTOR 8

/* OPTSTATE_UNSUPPORTED names the argument that no known family has. A size that the arguments lack is left out. */
OST_FALLIBLE ost_megatron_args_config(ost_arena *arena, const ost_value *args, ost_value **config,
                                      optstate_error *error);
/* `config`, with what it leaves out taken from `own`, that of the arguments. transformers' defaults would be those of
 * another model. NULL when memory runs out. */
ost_value *ost_megatron_args_complete(ost_arena *arena, const ost_value *own, const ost_value *config);
/* The argument that the run's script may never have given to its model, if `config`, which may be NULL, does not settle
 * that. Otherwise NULL. */
const char *ost_megatron_args_in_doubt(const ost_value *args, const ost_value *config);
/* Fails where a model with `config` would compute something else than the run did. */
OST_FALLIBLE ost_megatron_args_check(ost_arena *arena, const ost_value *args, const ost_value *config,
                                     optstate_error *error);

#endif
