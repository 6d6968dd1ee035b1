/* The families of transformers whose live names differ from those that save_pretrained writes. */
#ifndef OST_TRAINING_LAYOUT_LIVE_FAMILIES_H
#define OST_TRAINING_LAYOUT_LIVE_FAMILIES_H

#include "training/layout/mapping.h"

/* A release of transformers, as a number that compares. */
#define OST_RELEASE(major, minor) ((major)*1000 + (minor))

typedef struct ost_live_family {
    const char *model_types; /* words with spaces between them. A type may be in several families */
    /* Their own names are the live ones. No name may fit both sides, so that either form can be mapped again. */
    const ost_mapping_rule *rules;
    size_t count;
    int since;          /* the first release whose live models differ */
    bool is_older_form; /* earlier releases saved these names. They are read, and never written */
    const char *proof;  /* a name that only this family has, for a state without a config; or NULL */
    /* If set, the rules are for the class with a head, and apply only to a model that has one of these two names. */
    const char *live_mark, *saved_mark;
} ost_live_family;

/* From the outermost names inward. It ends with a row of zeros. */
extern const ost_live_family ost_live_families[];
/* The other types whose names differ, as of transformers 5.27. */
extern const char ost_live_types_without_table[];

#endif
