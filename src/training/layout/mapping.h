/* A mapping: one layout's names and shapes beside Hugging Face's, as a table that is read in both directions. */
#ifndef OST_TRAINING_LAYOUT_MAPPING_H
#define OST_TRAINING_LAYOUT_MAPPING_H

#include "training/layout/rows.h"
#include "training/layout/sizes.h"

#define OST_MOST_FUSED 3
#define OST_OTHER_MODEL "Pass --hf-config with the config.json of this very model"

/* How a rule's Hugging Face tensors lie in the layout's own. */
typedef enum ost_fusion {
    OST_CONCATENATED, /* equal parts on the first axis; also a tensor alone */
    OST_BY_KEY_HEAD,  /* for each key head its queries, the key, the value */
    OST_PAIRED,       /* on a new second axis */
} ost_fusion;

enum {
    OST_RULE_ROTARY = 1 << 0,     /* the first two parts are queries or keys: see `pairs_adjoin` */
    OST_RULE_PADDED = 1 << 1,     /* its rows are the vocabulary, padded */
    OST_RULE_TRANSPOSED = 1 << 2, /* the layout holds the transpose of the fused matrix */
    /* Of the rules for one Hugging Face name, the first is written. These are passed over: */
    OST_RULE_STATES = 1 << 3,  /* for weights, unless `like_weights` has the name */
    OST_RULE_VARIANT = 1 << 4, /* unless `like_weights` or `like_states` has the name */
};

/* The names are patterns, whose wildcards stand for the same in all of them. Numbers that only the Hugging Face names
 * have, which are the last ones, are the leading axes on which the layout stacks them. A rule without Hugging Face
 * names drops a buffer that the model computes again. */
typedef struct ost_mapping_rule {
    const char *own;
    const char *hf[OST_MOST_FUSED];
    ost_fusion fusion;
    unsigned flags;
} ost_mapping_rule;

typedef struct ost_mapping {
    const ost_mapping_rule *rules; /* the first that matches a name applies */
    size_t count;
    /* If set, a name that no rule matches is an error, which speaks of this trainer. Otherwise it stays as it is. */
    const char *trainer;
    /* What the rules' fusions and flags need. */
    ost_model_sizes sizes;
    bool pairs_adjoin; /* the two members of a rotary pair lie side by side, not half a head apart */
    const ost_value *like_weights, *like_states; /* maps whose keys are the layout's own names; either may be NULL */
} ost_mapping;

#define OST_MAPPING_OF(table) .rules = (table), .count = OST_COUNT_OF(table)

/* Both change the weights and the optimizers' state alike. A fused tensor takes the place of its first part. */
OST_FALLIBLE ost_mapping_to_hf(const ost_mapping *mapping, ost_model_rows *model, optstate_error *error);
OST_FALLIBLE ost_mapping_from_hf(const ost_mapping *mapping, ost_model_rows *model, optstate_error *error);

#endif
