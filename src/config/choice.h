/* What a config says, in its two parts. */
#ifndef OST_CONFIG_CHOICE_H
#define OST_CONFIG_CHOICE_H

#include "config/section.h"

/* From DeepSpeed's engine settings. Numbers may be the string "auto". */
typedef struct ost_placement {
    ost_value *stage;
    ost_value *max_grad_norm; /* NULL for no clipping */
    const char *offload;      /* "none", "cpu", "nvme" or "auto" */
    const char *offload_key;  /* the setting that asks for it; NULL if it is not "cpu" or "nvme" */
    const char *offload_dir;
} ost_placement;

typedef struct ost_optimizer_choice {
    const char *algorithm;
    bool on_cpu;
    const char *reason;
    ost_value *lr; /* each NULL where it does not apply */
    ost_value *betas;
    ost_value *eps;
    ost_value *weight_decay;
    ost_value *options;
} ost_optimizer_choice;

/* `engine` is DeepSpeed's config: the whole file, or ArcticTraining's `deepspeed`. */
OST_FALLIBLE ost_config_read_placement(const ost_section *engine, ost_placement *placement);
/* Warns of each offload setting in or under `section` that sits at a level where DeepSpeed does not look for it. */
OST_FALLIBLE ost_config_find_misplaced(const ost_section *section, const ost_section *engine);
OST_FALLIBLE ost_config_read_optimizer(const ost_section *root, const ost_placement *placement,
                                       ost_optimizer_choice *choice);

#endif
