/* The value tree: what states, pickles, JSON and configs are parsed into. Values live in an arena.
 *
 * Constructors return NULL when memory runs out. Append and put return false then, or when given a NULL, so a whole
 * expression needs one check: OST_NEED(ost_map_set(arena, map, "lr", ost_value_float(arena, lr)), error).
 * Readers take NULL for "absent", so look-ups chain: ost_map_get(ost_map_get(root, "a"), "b").
 */
#ifndef OST_BASE_VALUE_H
#define OST_BASE_VALUE_H

#include "base/arena.h"
#include "base/buffer.h"
#include "optstate/value.h"

/* Parsers refuse deeper trees and cycles, so walks may recurse. */
#define OST_MAX_DEPTH 100

typedef struct optstate_value ost_value;
typedef struct optstate_tensor ost_tensor;

/* Equal strings may be one value, so none is changed once it is made. */
struct optstate_value {
    optstate_kind kind;
    bool per_rank;        /* a map keyed by rank */
    uint8_t python_class; /* see base/python_class.h */
    union {
        int64_t integer; /* a boolean too */
        double real;
        ost_tensor *tensor;
        struct { /* a string, bytes or a big integer; a zero byte follows */
            const char *text;
            size_t size;
        };
        struct { /* containers; maps and objects have `keys` */
            ost_value **items;
            ost_value **keys;
            uint32_t *slots;
            uint32_t count;
            uint32_t capacity;
        };
    };
};

ost_value *ost_value_new(ost_arena *arena, optstate_kind none_or_container);
ost_value *ost_value_bool(ost_arena *arena, bool boolean);
ost_value *ost_value_int(ost_arena *arena, int64_t integer);
ost_value *ost_value_float(ost_arena *arena, double real);
ost_value *ost_value_string(ost_arena *arena, const char *text);
/* Copies the bytes. A big integer that fits int64 comes back as an integer. */
ost_value *ost_value_bytes(ost_arena *arena, optstate_kind kind, const void *data, size_t size);
ost_value *ost_value_tensor(ost_arena *arena, ost_tensor *tensor);
/* A list or tuple of integers, such as a shape. */
ost_value *ost_value_ints(ost_arena *arena, optstate_kind kind, const int64_t *integers, size_t count);
/* An empty container of the same kind and class as `model`. */
ost_value *ost_value_like(ost_arena *arena, const ost_value *model);
/* An empty map that was a defaultdict with that factory, and the factory of one; NULL for any other value. */
ost_value *ost_value_default_dict(ost_arena *arena, ost_value *factory);
ost_value *ost_value_factory(const ost_value *value);
/* An OPTSTATE_OBJECT with its "module", "name" and "call". */
ost_value *ost_value_object(ost_arena *arena, const char *module, const char *name, const char *call);

static inline bool ost_value_is(const ost_value *value, optstate_kind kind) {
    return value && value->kind == kind;
}
/* A string, bytes or a big integer. */
static inline bool ost_value_has_text(const ost_value *value) {
    return value && value->kind >= OPTSTATE_STRING && value->kind <= OPTSTATE_BIG_INT;
}
/* A list or a tuple. */
static inline bool ost_value_is_sequence(const ost_value *value) {
    return ost_value_is(value, OPTSTATE_LIST) || ost_value_is(value, OPTSTATE_TUPLE);
}
static inline bool ost_value_has_keys(const ost_value *value) {
    return ost_value_is(value, OPTSTATE_MAP) || ost_value_is(value, OPTSTATE_OBJECT);
}
static inline bool ost_value_is_container(const ost_value *value) {
    return value && value->kind >= OPTSTATE_LIST && value->kind <= OPTSTATE_OBJECT;
}
static inline size_t ost_value_count(const ost_value *value) {
    return ost_value_is_container(value) ? value->count : 0;
}
static inline ost_value *ost_value_item(const ost_value *value, size_t index) {
    return index < ost_value_count(value) ? value->items[index] : NULL;
}
static inline const char *ost_value_as_string(const ost_value *value) {
    return ost_value_is(value, OPTSTATE_STRING) ? value->text : NULL;
}
static inline ost_tensor *ost_value_as_tensor(const ost_value *value) {
    return ost_value_is(value, OPTSTATE_TENSOR) ? value->tensor : NULL;
}
static inline int64_t ost_value_int_or(const ost_value *value, int64_t fallback) {
    return ost_value_is(value, OPTSTATE_INT) || ost_value_is(value, OPTSTATE_BOOLEAN) ? value->integer : fallback;
}
/* An integer or a float. */
double ost_value_number_or(const ost_value *value, double fallback);
bool ost_value_is_string(const ost_value *value, const char *text);
/* Reads a sequence of at most `capacity` integers. */
OPTSTATE_MUST_USE bool ost_value_as_ints(const ost_value *value, int64_t *integers, int capacity, int *count);

/* Makes room for that many items in all, which spares a container the arrays that it would outgrow. */
OPTSTATE_MUST_USE bool ost_value_reserve(ost_arena *arena, ost_value *container, size_t capacity);
OPTSTATE_MUST_USE bool ost_list_append(ost_arena *arena, ost_value *list, ost_value *item);

/* Maps and objects: ordered and hashed. Look-ups change nothing, so threads may share a map. */
ost_value *ost_map_find(const ost_value *map, const ost_value *key);
ost_value *ost_map_get(const ost_value *map, const char *key);
ost_value *ost_map_get_int(const ost_value *map, int64_t key);
/* The key's position, or -1. */
int64_t ost_map_index(const ost_value *map, const ost_value *key);
/* An equal key keeps its place and gets the new item. */
OPTSTATE_MUST_USE bool ost_map_put(ost_arena *arena, ost_value *map, ost_value *key, ost_value *item);
OPTSTATE_MUST_USE bool ost_map_set(ost_arena *arena, ost_value *map, const char *key, ost_value *item);
/* The item under `key`, which is made an empty map if absent. */
ost_value *ost_map_branch(ost_arena *arena, ost_value *map, const char *key);
/* Keeps the order, at a cost that follows the map's size. */
void ost_map_remove(ost_value *map, const char *key);

/* A deep copy. Tensors are shared, not copied. */
ost_value *ost_value_copy(ost_arena *arena, const ost_value *value);
/* Same kinds and same bits, maps and sets in any order. Tensors are equal only to themselves. */
bool ost_value_equal(const ost_value *a, const ost_value *b);
/* As Python would print it, with control characters escaped. It stops soon after `limit` bytes, with "...". */
void ost_value_format(ost_buffer *out, const ost_value *value, size_t limit);

#endif
