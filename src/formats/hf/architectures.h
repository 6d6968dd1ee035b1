/* What the code of transformers' models says and their files do not: the order of their modules, and their ties. */
#ifndef OST_FORMATS_HF_ARCHITECTURES_H
#define OST_FORMATS_HF_ARCHITECTURES_H

#include "base/error.h"
#include "base/value.h"

/* Both texts are words with spaces between them. */
typedef struct ost_hf_row {
    const char *names;
    const char *facts;
} ost_hf_row;

/* By model type: runs of sibling modules in the order of their making, with a "|" between two runs. */
extern const ost_hf_row ost_hf_orders[];
/* By class: pairs of a tied name and the first name of its tensor. */
extern const ost_hf_row ost_hf_ties[];

/* The order for a config.json, or NULL for an unknown model and for one that brings its own code. */
OST_FALLIBLE ost_hf_order_of_config(ost_arena *arena, const ost_value *config, const char **order,
                                    optstate_error *error);
/* The same for the base model that an adapter_config.json names by its class. */
const char *ost_hf_order_of_adapter(const ost_value *config);

/* A map from each tied name of the config's class to the first name of its tensor; NULL when memory runs out. */
ost_value *ost_hf_ties_of_config(ost_arena *arena, const ost_value *config);

/* The runs that have all these words, since one architecture may use a pair of names in two orders; all of them if none
 * does. NULL when memory runs out. */
const char *ost_hf_runs_with(ost_arena *arena, const char *runs, const char *const *words, size_t count);
/* -1 if `runs` has the word `a` before `b`, 1 if after, and 0 if neither or both. `runs` may be NULL. */
int ost_hf_compare_siblings(const char *runs, const char *a, const char *b);

#endif
