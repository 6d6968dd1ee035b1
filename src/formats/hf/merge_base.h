/* The base model of a merge: its weights under the names that an adapter may know them by. */
#ifndef OST_FORMATS_HF_MERGE_BASE_H
#define OST_FORMATS_HF_MERGE_BASE_H

#include "formats/hf/write.h"

typedef struct ost_base_weight {
    const char *name;
    ost_tensor *tensor;
    struct ost_base_weight *first; /* itself, or the weight that it is tied to, whose `tensor` then counts */
    size_t followers;              /* how many others have it as their `first` */
} ost_base_weight;

typedef struct ost_merge_base {
    ost_arena *arena;
    ost_state *state;
    const char *folder; /* that has its config and tokenizer, or NULL */
    ost_value *config;  /* a copy, or NULL */
    bool is_config_changed;
    ost_base_weight *weights;
    size_t count;
    ost_value *positions; /* from each name of a weight */
} ost_merge_base;

/* `names` is a map whose keys are those of the weights that the adapter changes. Each may become a new weight. `config`
 * is NULL for the base model's own. */
OST_FALLIBLE ost_merge_base_open(ost_arena *arena, ost_state *state, const ost_value *config, const ost_value *names,
                                 ost_merge_base *base, optstate_error *error);
/* NULL if there is none. */
ost_base_weight *ost_merge_base_find(const ost_merge_base *base, const char *name);
/* Puts the adapter's own copy of a weight in its place, or adds it. */
OST_FALLIBLE ost_merge_base_replace(ost_merge_base *base, const char *name, ost_tensor *tensor, bool unties,
                                    optstate_error *error);
/* A map from name to tensor. */
OST_FALLIBLE ost_merge_base_model(const ost_merge_base *base, ost_value **model, optstate_error *error);

#endif
