/* The two steps of reading a pickle. Parsing gives a graph of nodes, shared and cyclic as the pickle has them; building
 * turns a node into a tree of values. Between the two, a caller can read what it needs straight from the nodes. */
#ifndef OST_CODECS_PICKLE_GRAPH_H
#define OST_CODECS_PICKLE_GRAPH_H

#include "base/checked.h"
#include "base/python_class.h"
#include "codecs/pickle.h"

/* docs/formats.md states these limits. */
#define OST_PICKLE_MAX_BYTES (2 * OST_GIB)        /* of memory for one graph */
#define OST_PICKLE_MAX_STACK ((size_t)1 << 22)    /* items that wait for their container */
#define OST_PICKLE_MAX_DEPTH (OST_MAX_DEPTH - 10) /* readers put what they read below keys of their own */
#define OST_PICKLE_FREE_BYTES (32 * OST_MIB)      /* a tree may take this, and */
#define OST_PICKLE_MAX_GROWTH 8                   /* this many times the memory of its graph */

/* Text or bytes of this size are left in the source until they are wanted. */
#define OST_PICKLE_INLINE_BYTES 4096
/* The first key of a dictionary that stands for an OPTSTATE_OBJECT, whose entries follow. */
#define OST_PICKLE_OBJECT_MARK "__optstate_object__"
/* The key that ost_object_shared sets. */
#define OST_PICKLE_SHARED "shared"

typedef enum ost_node_kind {
    OST_NODE_NONE = OPTSTATE_NONE,
    OST_NODE_BOOLEAN = OPTSTATE_BOOLEAN,
    OST_NODE_INT = OPTSTATE_INT,
    OST_NODE_FLOAT = OPTSTATE_FLOAT,
    OST_NODE_STRING = OPTSTATE_STRING,
    OST_NODE_BYTES = OPTSTATE_BYTES,
    OST_NODE_BIG_INT = OPTSTATE_BIG_INT,
    OST_NODE_LIST = OPTSTATE_LIST,
    OST_NODE_TUPLE = OPTSTATE_TUPLE,
    OST_NODE_SET = OPTSTATE_SET,
    OST_NODE_MAP = OPTSTATE_MAP,
    OST_NODE_GLOBAL,
    OST_NODE_REDUCE,
    OST_NODE_NEW,
    OST_NODE_PERSISTENT,
} ost_node_kind;

/* Only the fields of its kind exist. */
typedef struct ost_node {
    ost_node_kind kind;
    uint8_t open_depth;   /* while it is being built, or else 0 */
    uint8_t python_class; /* of a frozenset or a bytearray that has an opcode of its own */
    bool is_constant;     /* a number, a short string or a tuple of such, which equal ones may share */
    bool is_cyclic;       /* it has been built, and held a reference back to itself or to what holds it */
    union {
        int64_t integer;
        double real;
        struct {              /* a string, bytes or a big integer */
            const char *text; /* NULL if it is left in the source */
            uint64_t size;
            uint64_t offset;
            ost_value *built;
        };
        struct { /* a container. A map's keys and items take turns */
            struct ost_node **items;
            size_t count;
            size_t capacity;
        };
        struct { /* a global */
            const char *module;
            const char *name;
        };
        struct {                       /* a reduce or a new */
            struct ost_node *callable; /* a global */
            struct ost_node *args;     /* a tuple */
            struct ost_node *state;    /* these three may be NULL */
            struct ost_node *appended;
            struct ost_node *entries;
        };
        struct { /* a persistent id */
            struct ost_node *id;
            struct ost_node *next_persistent;
            void *meaning; /* the caller's */
        };
    };
} ost_node;

/* Set the first three fields, and `max_bytes` if it is to be lower than OST_PICKLE_MAX_BYTES. */
typedef struct ost_pickle_graph {
    ost_arena *arena;
    ost_source_reader *reader;
    const ost_source *source;
    uint64_t max_bytes;
    ost_node *root;
    ost_node *persistent; /* the last one, from which the others are linked */
    uint64_t bytes;       /* of memory, if nothing were shared */
    uint64_t saved_bytes; /* of those, by sharing */
    uint64_t end;         /* where in the source the pickle ended */
} ost_pickle_graph;

/* Parses the pickle that starts at `offset` and ends by `limit`. */
OST_FALLIBLE ost_pickle_parse(ost_pickle_graph *graph, uint64_t offset, uint64_t limit, optstate_error *error);

/* These take NULL for "absent". */
static inline bool ost_node_is(const ost_node *node, ost_node_kind kind) {
    return node && node->kind == kind;
}
static inline bool ost_node_is_object(const ost_node *node) {
    return ost_node_is(node, OST_NODE_REDUCE) || ost_node_is(node, OST_NODE_NEW);
}
/* Of a list or a tuple. */
static inline size_t ost_node_count(const ost_node *node) {
    return ost_node_is(node, OST_NODE_LIST) || ost_node_is(node, OST_NODE_TUPLE) ? node->count : 0;
}
static inline ost_node *ost_node_item(const ost_node *node, size_t index) {
    return index < ost_node_count(node) ? node->items[index] : NULL;
}
static inline ost_node *ost_node_argument(const ost_node *node, size_t index) {
    return ost_node_is_object(node) ? ost_node_item(node->args, index) : NULL;
}
/* "" for anything but a short string. */
static inline const char *ost_node_text(const ost_node *node) {
    return ost_node_is(node, OST_NODE_STRING) && node->text ? node->text : "";
}
/* -1 for anything but an integer that is not negative. */
static inline int64_t ost_node_size(const ost_node *node) {
    return ost_node_is(node, OST_NODE_INT) && node->integer >= 0 ? node->integer : -1;
}
/* Whether it is that global, or an object that it made. A NULL `module` matches any. */
bool ost_node_names(const ost_node *node, const char *module, const char *name);
/* An item of a small map, or an attribute of an object. */
ost_node *ost_node_get(const ost_node *node, const char *key);
/* Reads a tuple, list or torch.Size of at most OPTSTATE_MAX_DIMS integers, none negative. */
OPTSTATE_MUST_USE bool ost_node_dims(const ost_node *node, int64_t *dims, int *count);

/* Set the fields down to `context`. */
typedef struct ost_pickle_builder {
    ost_pickle_graph *graph;
    ost_arena *arena;
    ost_arena *lasting; /* for the sources of tensors */
    /* If set, sees each object and persistent id first. It leaves `value` NULL to pass. */
    optstate_status (*claim)(struct ost_pickle_builder *builder, ost_node *node, ost_value **value,
                             optstate_error *error);
    void *context;
    ost_value *versioned;   /* if set, a list that gets each module's state_dict, and then its unusual versions */
    size_t back_references; /* that were cut */
    uint64_t spent_bytes;
    int depth;
    int object_depth; /* of the innermost open object */
} ost_pickle_builder;

OST_FALLIBLE ost_pickle_build(ost_pickle_builder *builder, ost_node *node, ost_value **value, optstate_error *error);
/* Counts memory that a tree takes against the limit on expansion. */
OST_FALLIBLE ost_pickle_spend(ost_pickle_builder *builder, uint64_t bytes, optstate_error *error);

/* The string or bytes node that spells a bytes object, or NULL if `node` is none. With `is_latin1`, each character of
 * its UTF-8 stands for one byte. */
ost_node *ost_node_bytes(ost_node *node, bool *is_latin1);
/* Builds NumPy's scalars and arrays of numbers. It leaves `value` NULL for anything else. */
OST_FALLIBLE ost_pickle_build_numpy(ost_pickle_builder *builder, ost_node *node, ost_value **value,
                                    optstate_error *error);
/* NumPy's name for a dtype, such as "f4", or NULL if it has none. */
const char *ost_numpy_dtype_code(optstate_dtype dtype);

#define OST_PICKLE_FAIL(graph, error, status, ...) \
    (ost_error_set(error, status, __VA_ARGS__), ost_error_prefix(error, "%s", (graph)->source->path), status)

#endif
