/* From a pickle's graph to a tree of values, within the limits on depth and expansion. */
#include <inttypes.h>
#include <string.h>

#include "base/utf8.h"
#include "codecs/pickle_bytes.h"
#include "codecs/pickle_graph.h"

/* Roughly what a value with its place in a container, and an object's own keys, take. */
#define VALUE_BYTES 64
#define OBJECT_BYTES 512

#define REFUSE(builder, error, ...) OST_PICKLE_FAIL((builder)->graph, error, OPTSTATE_UNSUPPORTED, __VA_ARGS__)
#define DAMAGED(builder, error, what) \
    OST_PICKLE_FAIL((builder)->graph, error, OPTSTATE_CORRUPT, "its pickle is damaged: %s", what)

optstate_status ost_pickle_spend(ost_pickle_builder *builder, uint64_t bytes, optstate_error *error) {
    const ost_pickle_graph *graph = builder->graph;
    const uint64_t limit = OST_PICKLE_FREE_BYTES + OST_PICKLE_MAX_GROWTH * OST_MIN(graph->bytes, graph->max_bytes);
    builder->spent_bytes += bytes;
    if (builder->spent_bytes > limit) {
        return REFUSE(builder, error,
                      "its pickle refers to the same items so often that it expands past the limit of %" PRIu64 " MiB",
                      limit / OST_MIB);
    }
    return OPTSTATE_OK;
}

/* Brings text that was left in the source into the graph. */
static optstate_status load_text(ost_pickle_builder *builder, ost_node *node, optstate_error *error) {
    ost_pickle_graph *graph = builder->graph;
    if (node->text) {
        return OPTSTATE_OK;
    }
    if (!ost_range_fits(graph->bytes - graph->saved_bytes, node->size, graph->max_bytes)) {
        return REFUSE(builder, error,
                      "its pickle holds a value of %" PRIu64 " bytes, and so passes the limit of %" PRIu64 " MiB",
                      node->size, graph->max_bytes / OST_MIB);
    }
    char *text = OST_NEW(graph->arena, char, node->size + 1);
    OST_NEED(text, error);
    OST_TRY(ost_source_read(graph->reader, graph->source, node->offset, text, node->size, error));
    graph->bytes += node->size;
    node->text = text;
    return OPTSTATE_OK;
}

static optstate_status build_text(ost_pickle_builder *builder, ost_node *node, ost_value **value,
                                  optstate_error *error) {
    if (!node->built) {
        OST_TRY(load_text(builder, node, error));
        if (node->kind == OST_NODE_STRING && !ost_is_utf8_with_surrogates(node->text, node->size)) {
            return DAMAGED(builder, error, "a string is not UTF-8");
        }
        OST_NEED(node->built = ost_value_bytes(builder->arena, (optstate_kind)node->kind, node->text, node->size),
                 error);
        node->built->python_class = node->python_class;
    }
    *value = node->built;
    /* Sharing saves memory here, but whoever prints or writes the tree pays for each use. */
    return ost_pickle_spend(builder, node->size, error);
}

static optstate_status build_bytes(ost_pickle_builder *builder, ost_node *text, bool is_latin1, ost_value **value,
                                   optstate_error *error) {
    OST_TRY(load_text(builder, text, error));
    OST_TRY(ost_pickle_spend(builder, 2 * text->size, error));
    char *bytes = ost_arena_copy(builder->graph->arena, text->text, text->size);
    size_t size = text->size;
    OST_NEED(bytes, error);
    if (is_latin1 && !ost_pickle_bytes_decode(bytes, &size)) {
        return DAMAGED(builder, error, "bytes are spelled with characters that are no bytes");
    }
    OST_NEED(*value = ost_value_bytes(builder->arena, OPTSTATE_BYTES, bytes, size), error);
    return OPTSTATE_OK;
}

static optstate_status build_sequence(ost_pickle_builder *builder, const ost_node *node, optstate_kind kind,
                                      ost_value **value, optstate_error *error) {
    *value = ost_value_new(builder->arena, kind);
    OST_NEED(ost_value_reserve(builder->arena, *value, node ? node->count : 0), error);
    for (size_t i = 0; node && i < node->count; i++) {
        ost_value *item = NULL;
        OST_TRY(ost_pickle_build(builder, node->items[i], &item, error));
        OST_NEED(ost_list_append(builder->arena, *value, item), error);
    }
    return OPTSTATE_OK;
}

static optstate_status add_entry(ost_pickle_builder *builder, ost_value *map, ost_node *key_node, ost_node *item_node,
                                 optstate_error *error) {
    ost_value *key = NULL;
    ost_value *item = NULL;
    OST_TRY(ost_pickle_build(builder, key_node, &key, error));
    OST_TRY(ost_pickle_build(builder, item_node, &item, error));
    const size_t count = map->count;
    OST_NEED(ost_map_put(builder->arena, map, key, item), error);
    if (map->count == count && key->kind != OPTSTATE_OBJECT) {
        return DAMAGED(builder, error, "a dictionary has the same key twice");
    }
    /* Python tells some objects apart by identity alone. Inside an inert object, the last of them will do. */
    if (map->count == count && !builder->object_depth) {
        return REFUSE(builder, error, "its pickle has a dictionary whose keys are objects that look alike");
    }
    return OPTSTATE_OK;
}

static optstate_status add_entries(ost_pickle_builder *builder, ost_value *map, const ost_node *node, size_t first,
                                   optstate_error *error) {
    OST_NEED(!node || ost_value_reserve(builder->arena, map, map->count + (node->count - first) / 2), error);
    for (size_t i = first; node && i < node->count; i += 2) {
        OST_TRY(add_entry(builder, map, node->items[i], node->items[i + 1], error));
    }
    return OPTSTATE_OK;
}

static optstate_status build_map(ost_pickle_builder *builder, const ost_node *node, ost_value **value,
                                 optstate_error *error) {
    const bool is_object = node->count && strcmp(ost_node_text(node->items[0]), OST_PICKLE_OBJECT_MARK) == 0 &&
                           *ost_node_text(ost_node_get(node, "module")) && *ost_node_text(ost_node_get(node, "name")) &&
                           *ost_node_text(ost_node_get(node, "call"));
    OST_NEED(*value = ost_value_new(builder->arena, is_object ? OPTSTATE_OBJECT : OPTSTATE_MAP), error);
    return add_entries(builder, *value, node, is_object ? 2 : 0, error);
}

/* `metadata` has a map for each submodule. Nearly all are {"version": 1}, and those are left out. */
static optstate_status note_versions(ost_pickle_builder *builder, ost_value *state_dict, const ost_node *metadata,
                                     optstate_error *error) {
    const ost_node *entries = ost_node_is(metadata, OST_NODE_REDUCE) ? metadata->entries : metadata;
    if (!builder->versioned || !ost_node_is(entries, OST_NODE_MAP)) {
        return OPTSTATE_OK;
    }
    ost_value *versions = ost_value_new(builder->arena, OPTSTATE_MAP);
    OST_NEED(versions, error);
    for (size_t i = 0; i < entries->count; i += 2) {
        ost_node *entry = entries->items[i + 1];
        const bool is_map = ost_node_is(entry, OST_NODE_MAP);
        if (is_map && (entry->count != 2 || ost_node_size(ost_node_get(entry, "version")) != 1)) {
            OST_TRY(add_entry(builder, versions, entries->items[i], entry, error));
        }
    }
    OST_NEED(ost_list_append(builder->arena, builder->versioned, state_dict) &&
                 ost_list_append(builder->arena, builder->versioned, versions),
             error);
    return OPTSTATE_OK;
}

/* An OrderedDict, defaultdict or Counter. Its first entries may come as an argument: a map, or a list of pairs. */
static optstate_status build_collection(ost_pickle_builder *builder, const ost_node *node, ost_value **value,
                                        optstate_error *error) {
    const ost_node *initial = ost_node_argument(node, 0);
    ost_value *factory = NULL;
    if (ost_node_names(node, NULL, "defaultdict")) {
        ost_node none = {.kind = OST_NODE_NONE};
        OST_TRY(ost_pickle_build(builder, initial ? node->args->items[0] : &none, &factory, error));
        initial = ost_node_argument(node, 1);
    }
    *value = factory ? ost_value_default_dict(builder->arena, factory) : ost_value_new(builder->arena, OPTSTATE_MAP);
    OST_NEED(*value, error);
    if (ost_node_is(initial, OST_NODE_MAP)) {
        OST_TRY(add_entries(builder, *value, initial, 0, error));
    }
    for (size_t i = 0; i < ost_node_count(initial); i++) {
        const ost_node *pair = initial->items[i];
        if (ost_node_count(pair) != 2) {
            return DAMAGED(builder, error, "a dictionary's entry is no pair");
        }
        OST_TRY(add_entry(builder, *value, pair->items[0], pair->items[1], error));
    }
    OST_TRY(add_entries(builder, *value, node->entries, 0, error));
    return note_versions(builder, *value, ost_node_get(node->state, "_metadata"), error);
}

static optstate_status build_as(ost_pickle_builder *builder, ost_node *node, optstate_kind kind, ost_value **value,
                                optstate_error *error) {
    const ost_node *first = ost_node_argument(node, 0);
    if (kind == OPTSTATE_MAP) {
        return build_collection(builder, node, value, error);
    }
    if (kind == OPTSTATE_BYTES) {
        bool is_latin1 = false;
        ost_node empty = {.kind = OST_NODE_BYTES, .text = ""};
        ost_node *text = first ? ost_node_bytes(node, &is_latin1) : &empty;
        return text ? build_bytes(builder, text, is_latin1, value, error) : OPTSTATE_OK;
    }
    if (!first || first->kind == OST_NODE_LIST || first->kind == OST_NODE_TUPLE) {
        return build_sequence(builder, first, kind, value, error);
    }
    return OPTSTATE_OK;
}

/* The calls that only spell a plain value. Leaves `value` NULL for any other. */
static optstate_status build_standard(ost_pickle_builder *builder, ost_node *node, ost_value **value,
                                      optstate_error *error) {
    static const struct {
        const char *module;
        const char *name;
        optstate_kind kind;
        ost_python_class python_class;
    } classes[] = {
        {"torch", "Size", OPTSTATE_TUPLE, OST_CLASS_TORCH_SIZE},
        {"collections", "OrderedDict", OPTSTATE_MAP, OST_CLASS_ORDERED_DICT},
        {"collections", "defaultdict", OPTSTATE_MAP, OST_CLASS_DEFAULT_DICT},
        {"collections", "Counter", OPTSTATE_MAP, OST_CLASS_COUNTER},
        {"builtins", "set", OPTSTATE_SET, OST_CLASS_PLAIN},
        {"builtins", "frozenset", OPTSTATE_SET, OST_CLASS_FROZEN_SET},
        {"builtins", "tuple", OPTSTATE_TUPLE, OST_CLASS_PLAIN},
        {"builtins", "bytes", OPTSTATE_BYTES, OST_CLASS_PLAIN},
        {"builtins", "bytearray", OPTSTATE_BYTES, OST_CLASS_BYTE_ARRAY},
        {"_codecs", "encode", OPTSTATE_BYTES, OST_CLASS_PLAIN},
    };
    for (size_t i = 0; i < OST_COUNT_OF(classes); i++) {
        if (ost_node_names(node, classes[i].module, classes[i].name)) {
            OST_TRY(build_as(builder, node, classes[i].kind, value, error));
            if (*value) {
                (*value)->python_class = (uint8_t)classes[i].python_class;
            }
            return OPTSTATE_OK;
        }
    }
    return ost_pickle_build_numpy(builder, node, value, error);
}

static optstate_status add_part(ost_pickle_builder *builder, ost_value *object, const char *key, ost_node *part,
                                optstate_error *error) {
    ost_value *value = NULL;
    if (part) {
        OST_TRY(ost_pickle_build(builder, part, &value, error));
        OST_NEED(ost_map_set(builder->arena, object, key, value), error);
    }
    return OPTSTATE_OK;
}

static optstate_status build_name(ost_pickle_builder *builder, const char *module, const char *name, const char *call,
                                  ost_value **value, optstate_error *error) {
    OST_NEED(*value = ost_value_object(builder->arena, module, name, call), error);
    return ost_pickle_spend(builder, OBJECT_BYTES + strlen(module) + strlen(name), error);
}

static optstate_status build_inert(ost_pickle_builder *builder, ost_node *node, ost_value **value,
                                   optstate_error *error) {
    const int outer_depth = builder->object_depth;
    const size_t back_references = builder->back_references;
    builder->object_depth = builder->depth;
    const char *call = node->kind == OST_NODE_NEW ? "new" : "reduce";
    OST_TRY(build_name(builder, node->callable->module, node->callable->name, call, value, error));
    OST_TRY(add_part(builder, *value, "args", node->args->count ? node->args : NULL, error));
    OST_TRY(add_part(builder, *value, "state", node->state, error));
    OST_TRY(add_part(builder, *value, "items", node->appended, error));
    OST_TRY(add_part(builder, *value, "entries", node->entries, error));
    builder->object_depth = outer_depth;
    node->is_cyclic = builder->back_references != back_references;
    return OPTSTATE_OK;
}

static optstate_status build_object(ost_pickle_builder *builder, ost_node *node, ost_value **value,
                                    optstate_error *error) {
    if (builder->claim) {
        OST_TRY(builder->claim(builder, node, value, error));
    }
    if (!*value && node->kind == OST_NODE_PERSISTENT) {
        return REFUSE(builder, error, "its pickle refers to data that is kept outside it");
    }
    if (!*value && node->kind == OST_NODE_REDUCE) {
        OST_TRY(build_standard(builder, node, value, error));
    }
    return *value ? OPTSTATE_OK : build_inert(builder, node, value, error);
}

/* Anything that holds other nodes. */
static optstate_status build_branch(ost_pickle_builder *builder, ost_node *node, ost_value **value,
                                    optstate_error *error) {
    if (node->open_depth > builder->object_depth) {
        return REFUSE(builder, error, "its pickle has a cycle: a container holds itself");
    }
    /* Objects often point back at their owners. Those are built once, as every path through them would be too many. */
    if (node->open_depth || (node->is_cyclic && builder->object_depth)) {
        builder->back_references++;
        return build_name(builder, "optstate", "BackReference", "global", value, error);
    }
    if (builder->depth >= OST_PICKLE_MAX_DEPTH) {
        return REFUSE(builder, error, "its pickle nests deeper than the limit of %d levels", OST_PICKLE_MAX_DEPTH);
    }
    node->open_depth = (uint8_t)++builder->depth;
    if (node->kind == OST_NODE_MAP) {
        OST_TRY(build_map(builder, node, value, error));
    } else if (node->kind < OST_NODE_MAP) {
        OST_TRY(build_sequence(builder, node, (optstate_kind)node->kind, value, error));
        (*value)->python_class = node->python_class;
    } else {
        OST_TRY(build_object(builder, node, value, error));
    }
    node->open_depth = 0;
    builder->depth--;
    return OPTSTATE_OK;
}

optstate_status ost_pickle_build(ost_pickle_builder *builder, ost_node *node, ost_value **value,
                                 optstate_error *error) {
    *value = NULL;
    OST_TRY(ost_pickle_spend(builder, VALUE_BYTES, error));
    switch (node->kind) {
    case OST_NODE_NONE:
        *value = ost_value_new(builder->arena, OPTSTATE_NONE);
        break;
    case OST_NODE_BOOLEAN:
        *value = ost_value_bool(builder->arena, node->integer);
        break;
    case OST_NODE_INT:
        *value = ost_value_int(builder->arena, node->integer);
        break;
    case OST_NODE_FLOAT:
        *value = ost_value_float(builder->arena, node->real);
        break;
    case OST_NODE_STRING:
    case OST_NODE_BYTES:
    case OST_NODE_BIG_INT:
        return build_text(builder, node, value, error);
    case OST_NODE_GLOBAL:
        return build_name(builder, node->module, node->name, "global", value, error);
    default:
        return build_branch(builder, node, value, error);
    }
    return *value ? OPTSTATE_OK : OST_NO_MEMORY(error);
}
