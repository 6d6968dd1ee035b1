/* FSDP1 makes one flat parameter of all that a wrapped module holds outside the wrapped modules in it. The optimizer
 * gets them in the order of the modules, the outer before the inner. */
#include <string.h>

#include "base/checked.h"
#include "formats/verl/verl.h"

bool ost_verl_is_adapter(const char *name) {
    return strstr(name, "lora_") || strstr(name, ".adapter_");
}

size_t ost_verl_count_adapters(const ost_value *weights) {
    size_t count = 0;
    for (size_t i = 0; i < ost_value_count(weights); i++) {
        count += ost_verl_is_adapter(weights->keys[i]->text);
    }
    return count;
}

/* How much of the name is the path of a transformer's layer, as "model.layers.3" is; 0 for a weight outside any. */
static size_t layer_length(const char *name) {
    static const char *const stacks[] = {"layers.", "layer.", "blocks.", "block.", "h."};
    for (const char *part = name; *part; part += strcspn(part, "."), part += *part == '.') {
        for (size_t i = 0; i < OST_COUNT_OF(stacks); i++) {
            const char *number = ost_starts_with(part, stacks[i]) ? part + strlen(stacks[i]) : "";
            const size_t digits = strspn(number, "0123456789");
            if (digits && number[digits] == '.') {
                return (size_t)(number + digits - name);
            }
        }
    }
    return 0;
}

static ost_value *unit_at(ost_arena *arena, ost_value *by_path, const char *name, size_t length) {
    const char *path = ost_arena_copy(arena, name, length);
    return path ? ost_map_branch(arena, by_path, path) : NULL;
}

static ost_value *unit_of(ost_arena *arena, ost_value *by_path, const char *name, ost_verl_wrapping wrapping) {
    if (wrapping != OST_VERL_EACH_LAYER) {
        return unit_at(arena, by_path, name, wrapping == OST_VERL_EACH_PARAMETER ? strlen(name) : 0);
    }
    ost_value *outer = unit_at(arena, by_path, name, layer_length(name));
    const bool is_leaf = strstr(name, ".lora_") && ost_ends_with_any(name, OST_WORDS(".weight", ".bias"));
    return outer && is_leaf ? unit_at(arena, by_path, name, (size_t)(strrchr(name, '.') - name)) : outer;
}

ost_value *ost_verl_units(ost_arena *arena, const ost_value *parameters, ost_verl_wrapping wrapping) {
    ost_value *by_path = ost_value_new(arena, OPTSTATE_MAP), *units = ost_value_new(arena, OPTSTATE_LIST);
    if (!by_path || !ost_map_branch(arena, by_path, "")) {
        return NULL;
    }
    for (size_t i = 0; i < parameters->count; i++) {
        ost_value *unit = unit_of(arena, by_path, parameters->keys[i]->text, wrapping);
        if (!ost_map_put(arena, unit, parameters->keys[i], parameters->items[i])) {
            return NULL;
        }
    }
    for (size_t i = 0; i < by_path->count; i++) {
        if (by_path->items[i]->count && !ost_list_append(arena, units, by_path->items[i])) {
            return NULL;
        }
    }
    return units;
}

int64_t ost_verl_unit_elems(const ost_value *unit) {
    int64_t total = 0;
    for (size_t i = 0; i < unit->count; i++) {
        /* Half the range leaves room for the padding. */
        if (!OST_CHECKED_ADD(total, unit->items[i]->tensor->elems, &total) || total > INT64_MAX / 2) {
            return -1;
        }
    }
    return total;
}

/* A place is (its offset, its elements, the elements that each rank has of the flat parameter). */
ost_value *ost_verl_places(ost_arena *arena, const ost_value *units, int64_t alignment, int shards) {
    ost_value *places = ost_value_new(arena, OPTSTATE_MAP);
    for (size_t u = 0; u < units->count; u++) {
        const ost_value *unit = units->items[u];
        int64_t end = 0;
        for (size_t i = 0; i < unit->count; i++) {
            end = OST_ROUND_UP(end, alignment) + unit->items[i]->tensor->elems;
        }
        int64_t place[] = {0, 0, OST_DIV_UP(end, shards)};
        for (size_t i = 0; i < unit->count; i++) {
            place[0] = OST_ROUND_UP(place[0] + place[1], alignment);
            place[1] = unit->items[i]->tensor->elems;
            if (!ost_map_put(arena, places, unit->keys[i], ost_value_ints(arena, OPTSTATE_TUPLE, place, 3))) {
                return NULL;
            }
        }
    }
    return places;
}

int64_t ost_verl_place_share(const ost_value *place, int shard, int64_t *begin) {
    const int64_t share = place->items[2]->integer, start = share * shard - place->items[0]->integer;
    *begin = OST_MAX(start, 0);
    return OST_MIN(start + share, place->items[1]->integer) - *begin;
}
