/* Which model a state holds: its config.json, and the sizes in that. */
#ifndef OST_TRAINING_LAYOUT_SIZES_H
#define OST_TRAINING_LAYOUT_SIZES_H

#include "training/training.h"

/* Where the readers put Megatron's `args`, as a map. */
#define OST_MEGATRON_ARGS OST_TRAINER "/framework/megatron/args"

/* The record's key for the config. */
#define OST_RECORDED_CONFIG "hf_config"

/* 0 where the config does not say. */
typedef struct ost_model_sizes {
    const char *model_type;
    int64_t layers;
    int64_t hidden;
    int64_t heads;
    int64_t key_value_heads;
    int64_t head_size;
    int64_t vocabulary; /* without padding */
    int64_t intermediate;
    int64_t experts;
    int64_t expert_intermediate;
    bool is_tied;
} ost_model_sizes;

/* That of --hf-config, else the source's own or recorded one, else the one that Megatron's arguments determine. NULL if
 * there is none. */
OST_FALLIBLE ost_model_config(ost_state *state, const ost_value **config, optstate_error *error);
ost_model_sizes ost_model_sizes_of(const ost_value *config);
/* Wherever the config has it, as transformers 4 and 5 differ in that. NULL if it is absent or None. */
ost_value *ost_rotary_setting(const ost_value *config, const char *key);

#endif
