/* The trainers that have names and shapes of their own. */
#ifndef OST_TRAINING_LAYOUT_TRAINERS_H
#define OST_TRAINING_LAYOUT_TRAINERS_H

#include "training/layout/family.h"
#include "training/layout/layout.h"

/* The model is of the family, whose config has all its sizes. */
typedef struct ost_known_model {
    ost_model_rows *rows;
    const ost_family *family;
    const ost_value *config;
} ost_known_model;

typedef struct ost_trainer_layout {
    const char *name;
    const char *proof;        /* a pattern that only this trainer's names match */
    const char *const *marks; /* patterns, of which any of its models matches one; NULL ends them */
    /* To and from the names of Qwen3-MoE. */
    optstate_status (*to_hf)(const ost_known_model *model, optstate_error *error);
    optstate_status (*from_hf)(const ost_known_model *model, const ost_layout_target *target, optstate_error *error);
} ost_trainer_layout;

extern const ost_trainer_layout ost_megatron_layout, ost_torchtitan_layout;

#endif
