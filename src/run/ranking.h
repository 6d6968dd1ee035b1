/* The differences of two states, in the order of their size. */
#ifndef OST_RUN_RANKING_H
#define OST_RUN_RANKING_H

#include "base/value.h"
#include "kernels/distance.h"

/* Start from {arena}. */
typedef struct ost_ranking {
    ost_arena *arena;
    struct ost_ranked *items;
    size_t count;
    size_t capacity;
} ost_ranking;

/* `distance` is NULL for a difference that has no size. */
OST_FALLIBLE ost_ranking_add(ost_ranking *ranking, ost_value *name, const ost_distance *distance, bool is_tensor,
                             optstate_error *error);
/* As optstate_diff_options describes it. */
OST_FALLIBLE ost_ranking_list(ost_ranking *ranking, size_t top, const ost_value **list, optstate_error *error);

#endif
