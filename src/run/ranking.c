#include "run/ranking.h"

#include <math.h>
#include <stdlib.h>

typedef struct ost_ranked {
    ost_value *name;
    double largest;
    double relative; /* -1 if it has no size */
    bool is_tensor;
    size_t position;
} ranked;

optstate_status ost_ranking_add(ost_ranking *ranking, ost_value *name, const ost_distance *distance, bool is_tensor,
                                optstate_error *error) {
    OST_NEED(OST_GROW(ranking->arena, ranking->items, ranking->capacity, ranking->count + 1), error);
    const double relative = !distance                      ? -1
                            : distance->squares_apart == 0 ? 0
                                                           : sqrt(distance->squares_apart) / sqrt(distance->squares_b);
    ranking->items[ranking->count] =
        (ranked){name, distance ? distance->largest : 0, isnan(relative) ? INFINITY : relative, is_tensor && distance,
                 ranking->count};
    ranking->count++;
    return OPTSTATE_OK;
}

static int largest_first(const void *left, const void *right) {
    const ranked *a = left, *b = right;
    return a->relative != b->relative ? (a->relative < b->relative ? 1 : -1)
                                      : (a->position > b->position) - (a->position < b->position);
}

static int tensors_first(const void *left, const void *right) {
    const ranked *a = left, *b = right;
    return a->is_tensor != b->is_tensor ? b->is_tensor - a->is_tensor : largest_first(left, right);
}

static ost_value *number_or_none(ost_arena *arena, const ranked *item, double number) {
    return item->relative < 0 ? ost_value_new(arena, OPTSTATE_NONE) : ost_value_float(arena, number);
}

optstate_status ost_ranking_list(ost_ranking *ranking, size_t top, const ost_value **list, optstate_error *error) {
    ost_arena *arena = ranking->arena;
    const size_t count = top && top < ranking->count ? top : ranking->count;
    if (count) {
        qsort(ranking->items, ranking->count, sizeof *ranking->items, tensors_first);
        qsort(ranking->items, count, sizeof *ranking->items, largest_first);
    }
    ost_value *made = ost_value_new(arena, OPTSTATE_LIST);
    OST_NEED(*list = made, error);
    for (size_t i = 0; i < count; i++) {
        const ranked *item = &ranking->items[i];
        ost_value *entry = ost_value_new(arena, OPTSTATE_MAP);
        OST_NEED(ost_map_set(arena, entry, "name", item->name) &&
                     ost_map_set(arena, entry, "max_abs", number_or_none(arena, item, item->largest)) &&
                     ost_map_set(arena, entry, "relative", number_or_none(arena, item, item->relative)) &&
                     ost_list_append(arena, made, entry),
                 error);
    }
    return OPTSTATE_OK;
}
