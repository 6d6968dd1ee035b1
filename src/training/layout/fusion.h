/* What a rule of a mapping does to one tensor. */
#ifndef OST_TRAINING_LAYOUT_FUSION_H
#define OST_TRAINING_LAYOUT_FUSION_H

#include "training/layout/mapping.h"
#include "training/layout/pattern.h"

/* A layout's own tensor, as the Hugging Face tensors that are its members: in the row-major order of the stacked axes,
 * and within that in the order of the rule's names. */
typedef struct ost_fused {
    const ost_mapping *mapping;
    const ost_mapping_rule *rule;
    ost_captures captures;
    size_t parts;
    int first_axis; /* which of the names' numbers the first stacked axis is */
    int axes;
    int64_t extents[OST_MOST_WILDCARDS];
    size_t count; /* of the members, once the extents are known */
} ost_fused;

ost_fused ost_fused_of(const ost_mapping *mapping, const ost_mapping_rule *rule, const ost_captures *captures);
/* Whether only the name changes. */
bool ost_fused_is_renaming(const ost_fused *fused);
/* Sets `count` from the extents. */
OST_FALLIBLE ost_fused_count(ost_fused *fused, optstate_error *error);
const char *ost_fused_member_name(const ost_fused *fused, size_t member, ost_filled_name *name);

OST_FALLIBLE ost_fused_split(ost_arena *arena, const ost_fused *fused, ost_tensor *own, ost_tensor **members,
                             optstate_error *error);
/* It overwrites `members`. */
OST_FALLIBLE ost_fused_join(ost_arena *arena, const ost_fused *fused, ost_tensor **members, ost_tensor **own,
                            optstate_error *error);

#endif
