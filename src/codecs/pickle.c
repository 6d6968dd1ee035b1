/* Reading a whole pickle, and looking at its nodes and objects. */
#include <string.h>

#include "codecs/pickle_graph.h"
#include "codecs/pickle_opcodes.h"

bool ost_pickle_has_magic(const uint8_t *head, size_t size) {
    return size >= 2 && head[0] == PICKLE_PROTO && head[1] >= 2 && head[1] <= 5;
}

optstate_status ost_pickle_read(ost_arena *arena, const ost_source *source, ost_value **root, optstate_error *error) {
    ost_arena nodes = {0};
    ost_source_reader reader = {0};
    ost_pickle_graph graph = {.arena = &nodes, .reader = &reader, .source = source};
    ost_pickle_builder builder = {.graph = &graph, .arena = arena, .lasting = arena};
    optstate_status status = ost_pickle_parse(&graph, 0, source->size, error);
    if (status == OPTSTATE_OK) {
        status = ost_pickle_build(&builder, graph.root, root, error);
    }
    ost_source_reader_close(&reader);
    ost_arena_release(&nodes);
    return status;
}

bool ost_node_names(const ost_node *node, const char *module, const char *name) {
    const ost_node *global = ost_node_is_object(node) ? node->callable : node;
    return ost_node_is(global, OST_NODE_GLOBAL) && strcmp(global->name, name) == 0 &&
           (!module || strcmp(global->module, module) == 0);
}

ost_node *ost_node_get(const ost_node *node, const char *key) {
    const ost_node *map = ost_node_is_object(node) ? node->state : node;
    for (size_t i = 0; ost_node_is(map, OST_NODE_MAP) && i < map->count; i += 2) {
        if (strcmp(ost_node_text(map->items[i]), key) == 0) {
            return map->items[i + 1];
        }
    }
    return NULL;
}

bool ost_node_dims(const ost_node *node, int64_t *dims, int *count) {
    if (ost_node_names(node, "torch", "Size")) {
        node = ost_node_argument(node, 0);
    }
    if (!(ost_node_is(node, OST_NODE_TUPLE) || ost_node_is(node, OST_NODE_LIST)) || node->count > OPTSTATE_MAX_DIMS) {
        return false;
    }
    *count = (int)node->count;
    for (int axis = 0; axis < *count; axis++) {
        dims[axis] = ost_node_size(node->items[axis]);
        if (dims[axis] < 0) {
            return false;
        }
    }
    return true;
}

static bool is_latin1_spelling(const ost_node *call) {
    const char *encoding = ost_node_text(ost_node_argument(call, 1));
    return ost_node_is(ost_node_argument(call, 0), OST_NODE_STRING) &&
           (strcmp(encoding, "latin1") == 0 || strcmp(encoding, "latin-1") == 0);
}

ost_node *ost_node_bytes(ost_node *node, bool *is_latin1) {
    const bool is_array = ost_node_names(node, "builtins", "bytearray");
    if (is_array && !is_latin1_spelling(node)) {
        node = ost_node_argument(node, 0);
    }
    *is_latin1 = (is_array || ost_node_names(node, "_codecs", "encode")) && is_latin1_spelling(node);
    if (*is_latin1) {
        return ost_node_argument(node, 0);
    }
    return ost_node_is(node, OST_NODE_BYTES) || ost_node_is(node, OST_NODE_STRING) ? node : NULL;
}

bool ost_object_is(const ost_value *value, const char *module, const char *name) {
    return ost_value_is(value, OPTSTATE_OBJECT) && ost_value_is_string(ost_map_get(value, "name"), name) &&
           (!module || ost_value_is_string(ost_map_get(value, "module"), module));
}

ost_value *ost_object_field(const ost_value *object, const char *field) {
    const ost_value *state = ost_value_is(object, OPTSTATE_OBJECT) ? ost_map_get(object, "state") : NULL;
    if (ost_value_is(state, OPTSTATE_TUPLE)) { /* a class with slots has (its dictionary, its slots) */
        ost_value *slot = ost_map_get(ost_value_item(state, 1), field);
        return slot ? slot : ost_map_get(ost_value_item(state, 0), field);
    }
    return ost_map_get(state, field);
}

ost_value *ost_object_call(ost_arena *arena, const char *module, const char *name, ost_value *argument) {
    ost_value *object = ost_value_object(arena, module, name, "reduce");
    ost_value *args = ost_value_new(arena, OPTSTATE_TUPLE);
    return ost_list_append(arena, args, argument) && ost_map_set(arena, object, "args", args) ? object : NULL;
}

ost_value *ost_object_instance(ost_arena *arena, const char *module, const char *name, ost_value *state) {
    ost_value *object = ost_value_object(arena, module, name, "new");
    return ost_map_set(arena, object, "state", state) ? object : NULL;
}

ost_value *ost_object_shared(ost_arena *arena, ost_value *object) {
    return ost_map_set(arena, object, OST_PICKLE_SHARED, ost_value_bool(arena, true)) ? object : NULL;
}
