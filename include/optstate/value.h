/* The tree that a state is made of. Every value belongs to a state and lives until that state is closed. */
#ifndef OPTSTATE_VALUE_H
#define OPTSTATE_VALUE_H

#include "optstate/base.h"

typedef struct optstate_state optstate_state;
typedef struct optstate_tensor optstate_tensor;
typedef struct optstate_value optstate_value;

typedef enum optstate_kind {
    OPTSTATE_NONE = 0,
    OPTSTATE_BOOLEAN = 1,
    OPTSTATE_INT = 2,
    OPTSTATE_FLOAT = 3,
    OPTSTATE_STRING = 4, /* UTF-8 */
    OPTSTATE_BYTES = 5,
    OPTSTATE_BIG_INT = 6, /* outside int64: little-endian two's complement, in the fewest bytes */
    OPTSTATE_LIST = 7,
    OPTSTATE_TUPLE = 8,
    OPTSTATE_SET = 9,
    OPTSTATE_MAP = 10, /* ordered */
    /* A pickled object of a class that we do not know, kept as data and never run. It is a map with the keys
     * "module", "name" and "call" ("global", "reduce" or "new") and, where present, "args", "state", "items" and
     * "entries". */
    OPTSTATE_OBJECT = 11,
    OPTSTATE_TENSOR = 12,
} optstate_kind;

/* Reading. Given a value of another kind, each returns zero or NULL. */
OPTSTATE_API optstate_kind optstate_value_kind(const optstate_value *value);
OPTSTATE_API int64_t optstate_value_int(const optstate_value *value);  /* also a boolean */
OPTSTATE_API double optstate_value_float(const optstate_value *value); /* also an integer */
/* A string, bytes or a big integer. A zero byte follows the data. `size` may be NULL. */
OPTSTATE_API const char *optstate_value_bytes(const optstate_value *value, size_t *size);
OPTSTATE_API const optstate_tensor *optstate_value_tensor(const optstate_value *value);
/* Lists, tuples, sets, maps and objects have items; the last two have a key for each. */
OPTSTATE_API size_t optstate_value_count(const optstate_value *container);
OPTSTATE_API const optstate_value *optstate_value_item(const optstate_value *container, size_t index);
OPTSTATE_API const optstate_value *optstate_value_key(const optstate_value *map, size_t index);
OPTSTATE_API const optstate_value *optstate_value_get(const optstate_value *map, const char *key);
/* Whether this map holds one entry for each rank that saved it, under the rank's number. */
OPTSTATE_API bool optstate_value_is_per_rank(const optstate_value *map);
/* The Python class that the value had, where its kind does not show it: "OrderedDict", "frozenset", a NumPy scalar's
 * "float32". NULL for a plain one. `factory` gets a defaultdict's, and otherwise NULL. */
OPTSTATE_API const char *optstate_value_class(const optstate_value *value, const optstate_value **factory);
/* Writes the value as Python would print it, cut to fit `capacity`. */
OPTSTATE_API void optstate_value_format(const optstate_value *value, char *text, size_t capacity);

/* Building. The constructors return NULL when memory runs out; append and put report a NULL argument as that, so
 * calls can be nested. */
OPTSTATE_API optstate_value *optstate_value_new(optstate_state *state, optstate_kind none_or_container);
OPTSTATE_API optstate_value *optstate_value_new_bool(optstate_state *state, bool boolean);
OPTSTATE_API optstate_value *optstate_value_new_int(optstate_state *state, int64_t integer);
OPTSTATE_API optstate_value *optstate_value_new_float(optstate_state *state, double real);
OPTSTATE_API optstate_value *optstate_value_new_string(optstate_state *state, const char *text);
/* `kind` is OPTSTATE_STRING, OPTSTATE_BYTES or OPTSTATE_BIG_INT. The bytes are copied. */
OPTSTATE_API optstate_value *optstate_value_new_bytes(optstate_state *state, optstate_kind kind, const void *data,
                                                      size_t size);
OPTSTATE_API optstate_value *optstate_value_new_tensor(optstate_state *state, optstate_tensor *tensor);
/* The map {rank: item}. A save unites the ranks' entries, so `item` may differ from rank to rank. */
OPTSTATE_API optstate_value *optstate_value_new_per_rank(optstate_state *state, int rank, optstate_value *item);
OPTSTATE_FALLIBLE optstate_value_append(optstate_state *state, optstate_value *sequence, optstate_value *item,
                                        optstate_error *error);
/* Replaces the item of an equal key. */
OPTSTATE_FALLIBLE optstate_value_put(optstate_state *state, optstate_value *map, optstate_value *key,
                                     optstate_value *item, optstate_error *error);

#endif
