/* The pickle machine, minus everything that would import or call. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/hash.h"
#include "base/utf8.h"
#include "codecs/pickle_graph.h"
#include "codecs/pickle_opcodes.h"

#define WINDOW_BYTES (32 * OST_KIB)
#define MAX_LINE_BYTES 1024
/* A long pickle repeats field names, shapes and strides for every tensor, so it gets a table of its latest constants.
 */
#define LONG_PICKLE_BYTES (64 * OST_KIB)
#define RECENT_SLOTS 1024
#define CONSTANT_BYTES 40

typedef struct node_array {
    ost_node **nodes;
    size_t count;
    size_t capacity;
} node_array;

typedef struct machine {
    ost_pickle_graph *graph;
    optstate_error *error;
    uint8_t *window; /* holds the source's bytes up to `filled`, of which the last `left` are unread */
    const uint8_t *next;
    size_t left;
    uint64_t filled;
    uint64_t limit;
    node_array stack; /* NULL is a mark */
    node_array memo;
    ost_node *none;
    ost_node *no;
    ost_node *empty_tuple;
    ost_node *small_ints[256];
    ost_node **recent; /* NULL for a short pickle */
} machine;

static uint64_t position(const machine *m) {
    return m->filled - m->left;
}

#define MALFORMED(m, what)                                                                                       \
    OST_PICKLE_FAIL((m)->graph, (m)->error, OPTSTATE_CORRUPT, "its pickle is damaged near byte %" PRIu64 ": %s", \
                    position(m), what)
#define CUT_SHORT(m)                                          \
    OST_PICKLE_FAIL((m)->graph, (m)->error, OPTSTATE_CORRUPT, \
                    "its pickle is truncated: it breaks off at byte %" PRIu64, (m)->limit)

static optstate_status refill(machine *m) {
    const size_t more = OST_MIN(WINDOW_BYTES - m->left, m->limit - m->filled);
    memmove(m->window, m->next, m->left);
    m->next = m->window;
    OST_TRY(ost_source_read(m->graph->reader, m->graph->source, m->filled, m->window + m->left, more, m->error));
    m->filled += more;
    m->left += more;
    return OPTSTATE_OK;
}

/* The bytes last until the next call. */
static inline optstate_status take(machine *m, size_t size, const uint8_t **bytes) {
    if (size > m->left) {
        if (size > m->limit - position(m)) {
            return CUT_SHORT(m);
        }
        OST_TRY(refill(m));
    }
    *bytes = m->next;
    m->next += size;
    m->left -= size;
    return OPTSTATE_OK;
}

static optstate_status skip(machine *m, uint64_t size) {
    if (size > m->limit - position(m)) {
        return CUT_SHORT(m);
    }
    const size_t held = OST_MIN(size, m->left);
    m->next += held;
    m->left -= held;
    m->filled += size - held;
    return OPTSTATE_OK;
}

static inline optstate_status take_uint(machine *m, size_t width, uint64_t *number) {
    const uint8_t *bytes = NULL;
    OST_TRY(take(m, width, &bytes));
    *number = 0;
    for (size_t i = 0; i < width; i++) {
        *number |= (uint64_t)bytes[i] << (8 * i);
    }
    return OPTSTATE_OK;
}

static inline optstate_status spend(machine *m, uint64_t bytes) {
    m->graph->bytes += bytes;
    if (m->graph->bytes - m->graph->saved_bytes > m->graph->max_bytes) {
        return OST_PICKLE_FAIL(m->graph, m->error, OPTSTATE_UNSUPPORTED,
                               "its pickle is too large: beside its arrays, it passes the limit of %" PRIu64 " MiB",
                               m->graph->max_bytes / OST_MIB);
    }
    return OPTSTATE_OK;
}

static optstate_status take_text(machine *m, size_t size, const char **text) {
    const uint8_t *bytes = NULL;
    OST_TRY(take(m, size, &bytes));
    OST_NEED(*text = ost_arena_copy(m->graph->arena, bytes, size), m->error);
    return spend(m, size);
}

static optstate_status take_line(machine *m, const char **line) {
    if (m->left < MAX_LINE_BYTES && m->filled < m->limit) {
        OST_TRY(refill(m));
    }
    const uint8_t *end = memchr(m->next, '\n', OST_MIN(m->left, MAX_LINE_BYTES));
    if (!end) {
        return m->left < MAX_LINE_BYTES ? CUT_SHORT(m) : MALFORMED(m, "a name does not end");
    }
    OST_TRY(take_text(m, (size_t)(end - m->next), line));
    return skip(m, 1);
}

static inline optstate_status push(machine *m, ost_node *node) {
    if (m->stack.count == m->stack.capacity) {
        if (m->stack.count >= OST_PICKLE_MAX_STACK) {
            return OST_PICKLE_FAIL(m->graph, m->error, OPTSTATE_UNSUPPORTED,
                                   "its pickle nests or piles up more than the limit of %zu items",
                                   OST_PICKLE_MAX_STACK);
        }
        OST_NEED(OST_RESERVE(m->stack.nodes, m->stack.capacity, m->stack.count + 1), m->error);
    }
    m->stack.nodes[m->stack.count++] = node;
    return OPTSTATE_OK;
}

static inline optstate_status peek(machine *m, ost_node **node) {
    *node = m->stack.count ? m->stack.nodes[m->stack.count - 1] : NULL;
    return *node ? OPTSTATE_OK : MALFORMED(m, "an operand is missing");
}

static inline optstate_status pop(machine *m, ost_node **node) {
    OST_TRY(peek(m, node));
    m->stack.count--;
    return OPTSTATE_OK;
}

#define TO_MARK SIZE_MAX

/* Pops `count` items, or all down to a mark. They last until the next push. */
static optstate_status pop_many(machine *m, size_t count, node_array *popped) {
    size_t found = 0;
    while (found < count && found < m->stack.count && m->stack.nodes[m->stack.count - found - 1]) {
        found++;
    }
    if (count == TO_MARK ? found == m->stack.count : found < count) {
        return MALFORMED(m, "an operand is missing");
    }
    *popped = (node_array){.nodes = found ? &m->stack.nodes[m->stack.count - found] : NULL, .count = found};
    m->stack.count -= found + (count == TO_MARK);
    return OPTSTATE_OK;
}

/* The metadata of a large run has millions of nodes, so each gets only the fields of its kind. */
static inline size_t node_bytes(ost_node_kind kind) {
    if (kind <= OST_NODE_FLOAT) {
        return offsetof(ost_node, integer) + sizeof(int64_t);
    }
    return kind >= OST_NODE_LIST && kind <= OST_NODE_MAP ? offsetof(ost_node, capacity) + sizeof(size_t)
                                                         : sizeof(ost_node);
}

static inline optstate_status make(machine *m, ost_node node, ost_node **made) {
    OST_NEED(*made = ost_arena_alloc(m->graph->arena, 1, node_bytes(node.kind)), m->error);
    memcpy(*made, &node, node_bytes(node.kind));
    return spend(m, sizeof node);
}

static inline optstate_status push_new(machine *m, ost_node node) {
    ost_node *made = NULL;
    OST_TRY(make(m, node, &made));
    return push(m, made);
}

/* What it would have taken counts toward the growth that a tree is allowed, and its place in the memo toward the limit.
 */
static inline optstate_status push_again(machine *m, ost_node *node, size_t content_bytes) {
    m->graph->saved_bytes += sizeof *node + content_bytes - 2 * sizeof(ost_node *);
    OST_TRY(spend(m, sizeof *node + content_bytes));
    return push(m, node);
}

/* For what never changes, and is too cheap in a pickle for its memo. */
static inline optstate_status push_shared(machine *m, ost_node **shared, ost_node node) {
    if (*shared) {
        return push_again(m, *shared, 0);
    }
    node.is_constant = true;
    OST_TRY(make(m, node, shared));
    return push(m, *shared);
}

static bool has_content(const ost_node *node, ost_node_kind kind, const void *content, size_t size) {
    if (!ost_node_is(node, kind)) {
        return false;
    }
    if (kind == OST_NODE_TUPLE) {
        return node->count * sizeof(ost_node *) == size && memcmp((void *)node->items, content, size) == 0;
    }
    return kind == OST_NODE_STRING ? node->size == size && memcmp(node->text, content, size) == 0
                                   : memcmp(&node->integer, content, size) == 0;
}

/* `content` is an integer, a string's bytes or a tuple's items. */
static optstate_status push_constant(machine *m, ost_node_kind kind, const void *content, size_t size) {
    ost_node **slot = &m->recent[ost_hash(content, size, 0) % RECENT_SLOTS];
    if (has_content(*slot, kind, content, size)) {
        return push_again(m, *slot, kind == OST_NODE_INT ? 0 : size);
    }
    ost_node node = {.kind = kind};
    if (kind == OST_NODE_INT) {
        memcpy(&node.integer, content, size);
    } else {
        void *copy = ost_arena_copy(m->graph->arena, content, size);
        OST_NEED(copy, m->error);
        OST_TRY(spend(m, size));
        const size_t count = size / sizeof(ost_node *);
        node = kind == OST_NODE_STRING ? (ost_node){kind, .text = copy, .size = size}
                                       : (ost_node){kind, .items = copy, .count = count, .capacity = count};
    }
    *slot = NULL;
    return push_shared(m, slot, node);
}

static bool are_constants(node_array items) {
    bool all = items.count > 0 && items.count * sizeof(ost_node *) <= CONSTANT_BYTES;
    for (size_t i = 0; all && i < items.count; i++) {
        all = items.nodes[i]->is_constant;
    }
    return all;
}

static optstate_status extend(machine *m, ost_node *container, node_array more) {
    if (container->kind == OST_NODE_MAP && more.count % 2) {
        return MALFORMED(m, "a key has no item");
    }
    if (more.count) {
        OST_TRY(spend(m, more.count * sizeof *more.nodes));
        OST_NEED(OST_GROW(m->graph->arena, container->items, container->capacity, container->count + more.count),
                 m->error);
        memcpy(container->items + container->count, more.nodes, more.count * sizeof *more.nodes);
        container->count += more.count;
    }
    return OPTSTATE_OK;
}

static optstate_status push_container(machine *m, ost_node_kind kind, size_t count) {
    node_array items;
    ost_node *container = NULL;
    OST_TRY(pop_many(m, count, &items));
    if (kind == OST_NODE_TUPLE && m->recent && are_constants(items)) {
        return push_constant(m, kind, (const void *)items.nodes, items.count * sizeof(ost_node *));
    }
    OST_TRY(make(m, (ost_node){.kind = kind}, &container));
    OST_TRY(extend(m, container, items));
    return push(m, container);
}

/* Adds the top items to the list, map or set below them, or to an object that acts as one. */
static optstate_status add_items(machine *m, ost_node_kind kind, size_t count) {
    node_array items;
    ost_node *target = NULL;
    OST_TRY(pop_many(m, count, &items));
    OST_TRY(peek(m, &target));
    if (ost_node_is_object(target) && kind != OST_NODE_SET) {
        ost_node **part = kind == OST_NODE_MAP ? &target->entries : &target->appended;
        if (!*part) {
            OST_TRY(make(m, (ost_node){.kind = kind}, part));
        }
        target = *part;
    }
    return target->kind == kind ? extend(m, target, items) : MALFORMED(m, "items are added to what cannot hold them");
}

static optstate_status push_int(machine *m, size_t width) {
    uint64_t bits = 0;
    OST_TRY(take_uint(m, width, &bits));
    const ost_node node = {.kind = OST_NODE_INT, .integer = width == 4 ? (int32_t)bits : (int64_t)bits};
    if (width == 1) {
        return push_shared(m, &m->small_ints[bits], node);
    }
    return m->recent ? push_constant(m, OST_NODE_INT, &node.integer, sizeof node.integer) : push_new(m, node);
}

/* Python 2 wrote integers of more than 32 bits as text. */
static optstate_status push_decimal(machine *m) {
    const char *line = NULL;
    char *end = NULL;
    OST_TRY(take_line(m, &line));
    errno = 0;
    const int64_t integer = strtoll(line, &end, 10);
    if (errno || end == line || *end) {
        return MALFORMED(m, "an integer cannot be read");
    }
    return push_new(m, (ost_node){.kind = OST_NODE_INT, .integer = integer});
}

static optstate_status push_float(machine *m) {
    uint64_t bits = 0;
    OST_TRY(take_uint(m, 8, &bits));
    bits = __builtin_bswap64(bits);
    ost_node node = {.kind = OST_NODE_FLOAT};
    memcpy(&node.real, &bits, sizeof bits);
    return push_new(m, node);
}

static optstate_status push_sized(machine *m, ost_node_kind kind, size_t width) {
    ost_node node = {.kind = kind};
    OST_TRY(take_uint(m, width, &node.size));
    if (kind == OST_NODE_BIG_INT && node.size <= 8) {
        uint64_t bits = 0;
        OST_TRY(take_uint(m, node.size, &bits));
        const uint64_t sign = node.size ? (uint64_t)1 << (8 * node.size - 1) : 0;
        return push_new(m, (ost_node){.kind = OST_NODE_INT, .integer = (int64_t)((bits ^ sign) - sign)});
    }
    if (kind == OST_NODE_STRING && m->recent && node.size <= CONSTANT_BYTES) {
        const uint8_t *text = NULL;
        OST_TRY(take(m, node.size, &text));
        return push_constant(m, kind, text, node.size);
    }
    node.offset = position(m);
    OST_TRY(node.size < OST_PICKLE_INLINE_BYTES ? take_text(m, node.size, &node.text) : skip(m, node.size));
    return push_new(m, node);
}

/* Marks what has just been pushed. */
static optstate_status as_class(machine *m, optstate_status pushed, ost_python_class python_class) {
    if (pushed == OPTSTATE_OK) {
        m->stack.nodes[m->stack.count - 1]->python_class = (uint8_t)python_class;
    }
    return pushed;
}

/* Python 2's str held names and raw data alike. */
static optstate_status push_old_string(machine *m, size_t width) {
    OST_TRY(push_sized(m, OST_NODE_BYTES, width));
    ost_node *node = m->stack.nodes[m->stack.count - 1];
    if (node->text && ost_is_utf8_with_surrogates(node->text, node->size)) {
        node->kind = OST_NODE_STRING;
    }
    return OPTSTATE_OK;
}

/* Protocol 2 keeps Python 2's names. Today's are used instead, so that the protocol makes no difference. */
static ost_node global(const char *module, const char *name) {
    static const char *const renamed[][2] = {{"long", "int"}, {"unicode", "str"}, {"xrange", "range"}};
    if (strcmp(module, "__builtin__") == 0) {
        module = "builtins";
        for (size_t i = 0; i < OST_COUNT_OF(renamed); i++) {
            name = strcmp(name, renamed[i][0]) == 0 ? renamed[i][1] : name;
        }
    }
    return (ost_node){.kind = OST_NODE_GLOBAL, .module = strcmp(module, "copy_reg") ? module : "copyreg", .name = name};
}

static optstate_status push_global(machine *m, bool from_stack) {
    const char *module = NULL;
    const char *name = NULL;
    if (from_stack) {
        node_array parts;
        OST_TRY(pop_many(m, 2, &parts));
        module = ost_node_text(parts.nodes[0]);
        name = ost_node_text(parts.nodes[1]);
    } else {
        OST_TRY(take_line(m, &module));
        OST_TRY(take_line(m, &name));
    }
    if (!*module || !*name || !ost_is_utf8_with_surrogates(module, strlen(module)) ||
        !ost_is_utf8_with_surrogates(name, strlen(name))) {
        return MALFORMED(m, "a class has no readable name");
    }
    return push_new(m, global(module, name));
}

/* What an object cannot say directly is said as a call of a standard function on the top `count` items. */
static optstate_status push_helper_call(machine *m, const char *module, const char *name, size_t count) {
    ost_node call = {.kind = OST_NODE_REDUCE};
    OST_TRY(push_container(m, OST_NODE_TUPLE, count));
    OST_TRY(pop(m, &call.args));
    OST_TRY(make(m, global(module, name), &call.callable));
    return push_new(m, call);
}

static optstate_status push_object(machine *m, ost_node_kind kind) {
    ost_node object = {.kind = kind};
    OST_TRY(pop(m, &object.args));
    OST_TRY(peek(m, &object.callable));
    if (object.args->kind != OST_NODE_TUPLE) {
        return MALFORMED(m, "a call's arguments are no tuple");
    }
    if (object.callable->kind == OST_NODE_GLOBAL) {
        m->stack.count--;
        return push_new(m, object);
    }
    for (size_t i = 0; i < object.args->count; i++) {
        OST_TRY(push(m, object.args->items[i]));
    }
    return kind == OST_NODE_NEW ? push_helper_call(m, "copyreg", "__newobj__", object.args->count + 1)
                                : push_helper_call(m, "operator", "call", object.args->count + 1);
}

static optstate_status set_state(machine *m) {
    ost_node *state = NULL;
    ost_node *object = NULL;
    OST_TRY(pop(m, &state));
    OST_TRY(peek(m, &object));
    if (!ost_node_is_object(object) || object->state) {
        return MALFORMED(m, "a state is given to what cannot take one");
    }
    object->state = state;
    return OPTSTATE_OK;
}

static optstate_status push_persistent(machine *m) {
    ost_node node = {.kind = OST_NODE_PERSISTENT, .next_persistent = m->graph->persistent};
    OST_TRY(pop(m, &node.id));
    /* Old torch.save stored a module's class with its source code, and goes on to use it as the class. */
    if (strcmp(ost_node_text(ost_node_item(node.id, 0)), "module") == 0 && ost_node_item(node.id, 1)) {
        return push(m, ost_node_item(node.id, 1));
    }
    OST_TRY(make(m, node, &m->graph->persistent));
    return push(m, m->graph->persistent);
}

/* A width of 0 means the next free place. */
static optstate_status memo_put(machine *m, size_t width) {
    uint64_t index = m->memo.count;
    if (width) {
        OST_TRY(take_uint(m, width, &index));
    }
    if (index >= m->memo.count) {
        /* Picklers number their memo in order, so it has no more places than there are nodes. */
        if (index > 256 + m->graph->bytes / sizeof(ost_node)) {
            return MALFORMED(m, "a memo index is out of range");
        }
        OST_NEED(OST_RESERVE(m->memo.nodes, m->memo.capacity, index + 1), m->error);
        while (m->memo.count <= index) {
            m->memo.nodes[m->memo.count++] = NULL;
        }
    }
    return peek(m, &m->memo.nodes[index]);
}

static optstate_status memo_get(machine *m, size_t width) {
    uint64_t index = 0;
    OST_TRY(take_uint(m, width, &index));
    if (index >= m->memo.count || !m->memo.nodes[index]) {
        return MALFORMED(m, "it refers to a memo entry that was never made");
    }
    return push(m, m->memo.nodes[index]);
}

static optstate_status check_protocol(machine *m) {
    uint64_t protocol = 0;
    OST_TRY(take_uint(m, 1, &protocol));
    if (protocol < 2 || protocol > 5) {
        return OST_PICKLE_FAIL(m->graph, m->error, OPTSTATE_UNSUPPORTED,
                               "its pickle has protocol %" PRIu64 ", and only 2 to 5 are read", protocol);
    }
    return OPTSTATE_OK;
}

static inline optstate_status step(machine *m, uint8_t opcode) {
    node_array dropped;
    ost_node *top = NULL;
    // clang-format off
    switch (opcode) {
    case PICKLE_PROTO:            return check_protocol(m);
    case PICKLE_FRAME:            return skip(m, 8);
    case PICKLE_READONLY_BUFFER:  return OPTSTATE_OK;
    case PICKLE_MARK:             return push(m, NULL);
    case PICKLE_POP:              return pop(m, &top);
    case PICKLE_POP_MARK:         return pop_many(m, TO_MARK, &dropped);
    case PICKLE_DUP:              OST_TRY(peek(m, &top)); return push(m, top);
    case PICKLE_NONE:             return push_shared(m, &m->none, (ost_node){.kind = OST_NODE_NONE});
    case PICKLE_NEWTRUE:          return push_new(m, (ost_node){.kind = OST_NODE_BOOLEAN, .integer = 1});
    case PICKLE_NEWFALSE:         return push_shared(m, &m->no, (ost_node){.kind = OST_NODE_BOOLEAN});
    case PICKLE_INT:              return push_decimal(m);
    case PICKLE_BININT1:          return push_int(m, 1);
    case PICKLE_BININT2:          return push_int(m, 2);
    case PICKLE_BININT:           return push_int(m, 4);
    case PICKLE_LONG1:            return push_sized(m, OST_NODE_BIG_INT, 1);
    case PICKLE_LONG4:            return push_sized(m, OST_NODE_BIG_INT, 4);
    case PICKLE_BINFLOAT:         return push_float(m);
    case PICKLE_SHORT_BINUNICODE: return push_sized(m, OST_NODE_STRING, 1);
    case PICKLE_BINUNICODE:       return push_sized(m, OST_NODE_STRING, 4);
    case PICKLE_BINUNICODE8:      return push_sized(m, OST_NODE_STRING, 8);
    case PICKLE_SHORT_BINBYTES:   return push_sized(m, OST_NODE_BYTES, 1);
    case PICKLE_BINBYTES:         return push_sized(m, OST_NODE_BYTES, 4);
    case PICKLE_BINBYTES8:        return push_sized(m, OST_NODE_BYTES, 8);
    case PICKLE_BYTEARRAY8:       return as_class(m, push_sized(m, OST_NODE_BYTES, 8), OST_CLASS_BYTE_ARRAY);
    case PICKLE_SHORT_BINSTRING:  return push_old_string(m, 1);
    case PICKLE_BINSTRING:        return push_old_string(m, 4);
    case PICKLE_EMPTY_TUPLE:      return push_shared(m, &m->empty_tuple, (ost_node){.kind = OST_NODE_TUPLE});
    case PICKLE_TUPLE1:           return push_container(m, OST_NODE_TUPLE, 1);
    case PICKLE_TUPLE2:           return push_container(m, OST_NODE_TUPLE, 2);
    case PICKLE_TUPLE3:           return push_container(m, OST_NODE_TUPLE, 3);
    case PICKLE_TUPLE:            return push_container(m, OST_NODE_TUPLE, TO_MARK);
    case PICKLE_EMPTY_LIST:       return push_container(m, OST_NODE_LIST, 0);
    case PICKLE_LIST:             return push_container(m, OST_NODE_LIST, TO_MARK);
    case PICKLE_EMPTY_DICT:       return push_container(m, OST_NODE_MAP, 0);
    case PICKLE_DICT:             return push_container(m, OST_NODE_MAP, TO_MARK);
    case PICKLE_EMPTY_SET:        return push_container(m, OST_NODE_SET, 0);
    case PICKLE_FROZENSET:        return as_class(m, push_container(m, OST_NODE_SET, TO_MARK), OST_CLASS_FROZEN_SET);
    case PICKLE_APPEND:           return add_items(m, OST_NODE_LIST, 1);
    case PICKLE_APPENDS:          return add_items(m, OST_NODE_LIST, TO_MARK);
    case PICKLE_SETITEM:          return add_items(m, OST_NODE_MAP, 2);
    case PICKLE_SETITEMS:         return add_items(m, OST_NODE_MAP, TO_MARK);
    case PICKLE_ADDITEMS:         return add_items(m, OST_NODE_SET, TO_MARK);
    case PICKLE_GLOBAL:           return push_global(m, false);
    case PICKLE_STACK_GLOBAL:     return push_global(m, true);
    case PICKLE_REDUCE:           return push_object(m, OST_NODE_REDUCE);
    case PICKLE_NEWOBJ:           return push_object(m, OST_NODE_NEW);
    case PICKLE_NEWOBJ_EX:        return push_helper_call(m, "copyreg", "__newobj_ex__", 3);
    case PICKLE_BUILD:            return set_state(m);
    case PICKLE_BINPERSID:        return push_persistent(m);
    case PICKLE_MEMOIZE:          return memo_put(m, 0);
    case PICKLE_BINPUT:           return memo_put(m, 1);
    case PICKLE_LONG_BINPUT:      return memo_put(m, 4);
    case PICKLE_BINGET:           return memo_get(m, 1);
    case PICKLE_LONG_BINGET:      return memo_get(m, 4);
    default:                      return MALFORMED(m, "an opcode is not one that protocols 2 to 5 use for data");
    }
    // clang-format on
}

static optstate_status run(machine *m) {
    for (;;) {
        const uint8_t *opcode = NULL;
        OST_TRY(take(m, 1, &opcode));
        if (*opcode == PICKLE_STOP) {
            m->graph->end = position(m);
            OST_TRY(pop(m, &m->graph->root));
            return m->stack.count ? MALFORMED(m, "it stops with items left over") : OPTSTATE_OK;
        }
        OST_TRY(step(m, *opcode));
    }
}

optstate_status ost_pickle_parse(ost_pickle_graph *graph, uint64_t offset, uint64_t limit, optstate_error *error) {
    if (!graph->max_bytes || graph->max_bytes > OST_PICKLE_MAX_BYTES) {
        graph->max_bytes = OST_PICKLE_MAX_BYTES;
    }
    graph->persistent = NULL;
    machine m = {.graph = graph, .error = error, .filled = offset, .limit = OST_MAX(offset, limit)};
    OST_NEED(m.next = m.window = ost_malloc(WINDOW_BYTES), error);
    const bool is_long = m.limit - offset >= LONG_PICKLE_BYTES;
    m.recent = is_long ? (ost_node **)ost_calloc(RECENT_SLOTS, sizeof *m.recent) : NULL;
    const optstate_status status = is_long && !m.recent ? OST_NO_MEMORY(error) : run(&m);
    ost_free((void *)m.recent);
    ost_free(m.window);
    ost_free(m.stack.nodes);
    ost_free(m.memo.nodes);
    return status;
}
