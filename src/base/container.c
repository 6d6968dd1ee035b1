/* Lists and ordered hash maps of values, and the equality that keys need. */
#include <string.h>

#include "base/alloc.h"
#include "base/checked.h"
#include "base/hash.h"
#include "base/value.h"

/* Smaller maps are searched in order. */
#define HASHED_CAPACITY 16
/* A key may come from a pickle that is still being parsed, and so be cyclic or vast. */
#define KEY_HASH_DEPTH 4
#define KEY_HASH_ITEMS 16
#define KEY_COMPARISONS 10000

static uint64_t mix(uint64_t bits) {
    bits = (bits ^ (bits >> 32)) * 0x9e3779b97f4a7c15;
    return bits ^ (bits >> 29);
}

static uint64_t hash_of(const ost_value *value, int depth) {
    if (ost_value_has_text(value)) {
        return ost_hash(value->text, value->size, 0);
    }
    if (!ost_value_is_container(value)) {
        return value->kind == OPTSTATE_NONE ? 0 : mix(mix((uint64_t)value->integer));
    }
    uint64_t hash = value->count;
    const bool ordered = ost_value_is_sequence(value);
    for (uint32_t i = 0; depth < KEY_HASH_DEPTH && value->count <= KEY_HASH_ITEMS && i < value->count; i++) {
        hash = (ordered ? mix(hash) : hash) + mix(hash_of(value->items[i], depth + 1) + 1);
    }
    return hash;
}

typedef struct comparison {
    uint64_t steps_left;
    int depth;
} comparison;

static bool equal(const ost_value *a, const ost_value *b, comparison *limits);
static int64_t index_of(const ost_value *map, const ost_value *key, comparison *limits);

static bool holds_item(const ost_value *holder, const ost_value *other, uint32_t i, comparison *limits) {
    if (ost_value_has_keys(other)) {
        const int64_t at = index_of(holder, other->keys[i], limits);
        return at >= 0 && equal(holder->items[at], other->items[i], limits);
    }
    bool found = equal(holder->items[i], other->items[i], limits);
    for (uint32_t j = 0; !found && other->kind == OPTSTATE_SET && j < holder->count; j++) {
        found = j != i && equal(holder->items[j], other->items[i], limits);
    }
    return found;
}

/* Two processes keep a set of strings in different orders, and comparing item with item would take quadratic time.
 * Without the memory for a map, that is what happens. */
static bool holds_set(const ost_value *holder, const ost_value *other, comparison *limits) {
    ost_arena scratch = {0};
    ost_value *members = ost_value_new(&scratch, OPTSTATE_MAP);
    for (uint32_t i = 0; i < holder->count; i++) {
        OST_IGNORE(ost_map_put(&scratch, members, holder->items[i], holder->items[i]));
    }
    bool same = true;
    for (uint32_t i = 0; same && i < other->count; i++) {
        same = ost_map_find(members, other->items[i]) || holds_item(holder, other, i, limits);
    }
    ost_arena_release(&scratch);
    return same;
}

static bool equal(const ost_value *a, const ost_value *b, comparison *limits) {
    if (a == b) {
        return true;
    }
    if (!a || !b || a->kind != b->kind) {
        return false;
    }
    if (ost_value_has_text(a)) {
        return a->size == b->size && memcmp(a->text, b->text, a->size) == 0;
    }
    if (!ost_value_is_container(a)) {
        return a->kind == OPTSTATE_NONE || a->integer == b->integer; /* the bits of a float or a pointer too */
    }
    if (a->count != b->count || limits->steps_left <= a->count || limits->depth > 2 * OST_MAX_DEPTH) {
        return false;
    }
    limits->steps_left -= a->count + 1;
    limits->depth++;
    /* Not within a key, whose comparison must stay bounded. */
    const bool hashed = a->kind == OPTSTATE_SET && a->count >= HASHED_CAPACITY && limits->steps_left > KEY_COMPARISONS;
    bool same = !hashed || holds_set(b, a, limits);
    for (uint32_t i = 0; !hashed && same && i < a->count; i++) {
        same = holds_item(b, a, i, limits);
    }
    limits->depth--;
    return same;
}

bool ost_value_equal(const ost_value *a, const ost_value *b) {
    return equal(a, b, &(comparison){UINT64_MAX, 0});
}

/* The slots are a power of two, and at most half are used. */
static uint32_t slot_mask(uint32_t capacity) {
    return UINT32_MAX >> __builtin_clz(2 * capacity - 1);
}

/* A slot has its key's position plus one. Its other bits are from the hash, so that other keys are seldom looked at. */
static uint32_t tag_of(uint64_t hash, uint32_t mask) {
    return (uint32_t)(hash >> 32) & ~mask;
}

static int64_t index_of(const ost_value *map, const ost_value *key, comparison *limits) {
    if (!map->slots) {
        for (uint32_t i = 0; i < map->count; i++) {
            if (equal(map->keys[i], key, limits)) {
                return i;
            }
        }
        return -1;
    }
    ost_alloc_note_look_up();
    const uint32_t mask = slot_mask(map->capacity);
    const uint64_t hash = hash_of(key, 0);
    for (uint32_t slot = hash & mask; map->slots[slot]; slot = (slot + 1) & mask) {
        const uint32_t position = map->slots[slot] ^ tag_of(hash, mask);
        if (position <= mask && equal(map->keys[position - 1], key, limits)) {
            return position - 1;
        }
    }
    return -1;
}

int64_t ost_map_index(const ost_value *map, const ost_value *key) {
    return key && ost_value_has_keys(map) ? index_of(map, key, &(comparison){KEY_COMPARISONS, 0}) : -1;
}

ost_value *ost_map_find(const ost_value *map, const ost_value *key) {
    const int64_t at = ost_map_index(map, key);
    return at < 0 ? NULL : map->items[at];
}

ost_value *ost_map_get(const ost_value *map, const char *key) {
    return key ? ost_map_find(map, &(ost_value){OPTSTATE_STRING, .text = key, .size = strlen(key)}) : NULL;
}

ost_value *ost_map_get_int(const ost_value *map, int64_t key) {
    return ost_map_find(map, &(ost_value){OPTSTATE_INT, .integer = key});
}

static void add_slot(ost_value *map, uint32_t index) {
    const uint32_t mask = slot_mask(map->capacity);
    const uint64_t hash = hash_of(map->keys[index], 0);
    uint32_t slot = hash & mask;
    while (map->slots[slot]) {
        slot = (slot + 1) & mask;
    }
    map->slots[slot] = tag_of(hash, mask) | (index + 1);
}

static void rebuild_slots(ost_value *map) {
    if (map->slots) {
        memset(map->slots, 0, ((size_t)slot_mask(map->capacity) + 1) * sizeof *map->slots);
        for (uint32_t i = 0; i < map->count; i++) {
            add_slot(map, i);
        }
    }
}

bool ost_value_reserve(ost_arena *arena, ost_value *container, size_t capacity) {
    if (!container || capacity <= OST_MAX(container->capacity, container->count)) {
        return container != NULL;
    }
    const bool keyed = ost_value_has_keys(container);
    const bool hashed = keyed && capacity >= HASHED_CAPACITY;
    ost_value **items = capacity <= INT32_MAX ? OST_NEW(arena, ost_value *, keyed ? 2 * capacity : capacity) : NULL;
    uint32_t *slots = items && hashed ? OST_NEW(arena, uint32_t, (size_t)slot_mask((uint32_t)capacity) + 1) : NULL;
    if (!items || (hashed && !slots)) {
        return false;
    }
    for (uint32_t i = 0; i < container->count; i++) {
        items[i] = container->items[i];
        if (keyed) {
            items[capacity + i] = container->keys[i];
        }
    }
    container->items = items;
    container->keys = keyed ? items + capacity : NULL;
    container->slots = slots;
    container->capacity = (uint32_t)capacity;
    rebuild_slots(container);
    return true;
}

static bool make_room(ost_arena *arena, ost_value *container) {
    return container->count < container->capacity ||
           ost_value_reserve(arena, container, OST_MAX(2 * (size_t)container->count, 4));
}

bool ost_list_append(ost_arena *arena, ost_value *list, ost_value *item) {
    if (!item || !ost_value_is_container(list) || ost_value_has_keys(list) || !make_room(arena, list)) {
        return false;
    }
    list->items[list->count++] = item;
    return true;
}

bool ost_map_put(ost_arena *arena, ost_value *map, ost_value *key, ost_value *item) {
    if (!key || !item || !ost_value_has_keys(map)) {
        return false;
    }
    const int64_t at = ost_map_index(map, key);
    if (at >= 0) {
        map->items[at] = item;
        return true;
    }
    if (!make_room(arena, map)) {
        return false;
    }
    map->keys[map->count] = key;
    map->items[map->count] = item;
    if (map->slots) {
        add_slot(map, map->count);
    }
    map->count++;
    return true;
}

bool ost_map_set(ost_arena *arena, ost_value *map, const char *key, ost_value *item) {
    return ost_map_put(arena, map, ost_value_string(arena, key), item);
}

ost_value *ost_map_branch(ost_arena *arena, ost_value *map, const char *key) {
    ost_value *branch = ost_map_get(map, key);
    if (branch) {
        return branch;
    }
    branch = ost_value_new(arena, OPTSTATE_MAP);
    return ost_map_set(arena, map, key, branch) ? branch : NULL;
}

void ost_map_remove(ost_value *map, const char *key) {
    const int64_t at = ost_map_index(map, &(ost_value){OPTSTATE_STRING, .text = key, .size = strlen(key)});
    if (at < 0) {
        return;
    }
    const size_t following = --map->count - (size_t)at;
    memmove(map->keys + at, map->keys + at + 1, following * sizeof *map->keys);
    memmove(map->items + at, map->items + at + 1, following * sizeof *map->items);
    rebuild_slots(map);
}
