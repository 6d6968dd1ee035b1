/* Reading a metadata file. It has several objects for each chunk, so it is read from the pickle's nodes, not a tree. */
#include <inttypes.h>
#include <string.h>

#include "base/text.h"
#include "codecs/dcp.h"
#include "codecs/torch_tensors.h"
#include "io/folder.h"

typedef struct metadata {
    ost_dcp_index *index;
    ost_pickle_graph graph;
    int rank;
    const ost_node *storage_data;
    ost_value *places; /* from a chunk's key and offset to the position of its _StorageInfo there, until used */
    ost_buffer place;
} metadata;

#define DAMAGED(m, error, ...) OST_PICKLE_FAIL(&(m)->graph, error, OPTSTATE_CORRUPT, __VA_ARGS__)

/* The key of `places`. It lasts until the next call. */
static optstate_status spell_place(metadata *m, const char *key, const ost_box *box, ost_value *place,
                                   optstate_error *error) {
    ost_buffer_truncate(&m->place, 0);
    ost_buffer_append(&m->place, key, strlen(key) + 1);
    ost_buffer_append(&m->place, box->offset, (size_t)box->ndim * sizeof *box->offset);
    *place = (ost_value){.kind = OPTSTATE_BYTES, .text = m->place.data, .size = m->place.size};
    return ost_buffer_check(&m->place, error);
}

static optstate_status list_places(metadata *m, optstate_error *error) {
    ost_arena *arena = m->graph.arena;
    m->places = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(ost_value_reserve(arena, m->places, m->storage_data->count / 2), error);
    for (size_t i = 0; i < m->storage_data->count; i += 2) {
        const char *key = ost_node_text(ost_node_get(m->storage_data->items[i], "fqn"));
        const ost_node *offset = ost_node_get(m->storage_data->items[i], "offset");
        ost_box box = {0};
        ost_value place;
        if (offset && offset->kind != OST_NODE_NONE && !ost_node_dims(offset, box.offset, &box.ndim)) {
            return DAMAGED(m, error, "the offset of a chunk of %s cannot be read", key);
        }
        OST_TRY(spell_place(m, key, &box, &place, error));
        OST_NEED(ost_map_put(arena, m->places, ost_value_bytes(arena, OPTSTATE_BYTES, place.text, place.size),
                             ost_value_int(arena, (int64_t)i + 1)),
                 error);
    }
    return OPTSTATE_OK;
}

static optstate_status find_source(ost_dcp_index *index, const char *name, const ost_source **source,
                                   optstate_error *error) {
    const ost_value *known = ost_map_get(index->files, name);
    const size_t position = known ? (size_t)known->integer : index->files->count;
    if (!known) {
        const char *path = NULL;
        OST_TRY(ost_path_inside(&index->scratch, index->folder, name, &path, error));
        OST_NEED(OST_GROW(&index->scratch, index->sources, index->source_capacity, position + 1), error);
        OST_TRY(ost_source_file(&index->state->arena, path, &index->sources[position], error));
        OST_NEED(ost_map_set(&index->scratch, index->files, name, ost_value_int(&index->scratch, (int64_t)position)),
                 error);
    }
    *source = index->sources[position];
    return OPTSTATE_OK;
}

static optstate_status read_range(metadata *m, const ost_node *info, const char *key, ost_torch_range *range,
                                  optstate_error *error) {
    const char *name = ost_node_text(ost_node_get(info, "relative_path"));
    const int64_t offset = ost_node_size(ost_node_get(info, "offset"));
    const int64_t length = ost_node_size(ost_node_get(info, "length"));
    const ost_node *transform = ost_node_item(ost_node_get(info, "transform_descriptors"), 0);
    if (!*name || offset < 0 || length < 0) {
        return DAMAGED(m, error, "the place of %s in the data files cannot be read", key);
    }
    if (transform) {
        return OST_PICKLE_FAIL(&m->graph, error, OPTSTATE_UNSUPPORTED,
                               "%s is stored through the extension %s, which is not read. Load the checkpoint with "
                               "PyTorch, and save it without extensions",
                               key, ost_node_text(transform));
    }
    *range = (ost_torch_range){.offset = (uint64_t)offset, .size = (uint64_t)length};
    return find_source(m->index, name, &range->source, error);
}

static optstate_status add_chunk(metadata *m, size_t item, const ost_box *box, optstate_error *error) {
    ost_dcp_index *index = m->index;
    const char *key = index->items[item].key;
    ost_value place;
    OST_TRY(spell_place(m, key, box, &place, error));
    ost_value *position = ost_map_find(m->places, &place);
    if (!position) {
        return DAMAGED(m, error, "it does not say which file holds %s%s", key,
                       box->ndim ? ost_box_format(box).text : "");
    }
    if (!position->integer) {
        return OPTSTATE_OK; /* replicas may each be listed, and are stored once */
    }
    const ost_node *info = m->storage_data->items[position->integer];
    position->integer = 0;
    const size_t count = index->chunk_count + 1;
    const size_t box_bytes = (size_t)box->ndim * sizeof *box->offset;
    ost_dcp_chunk chunk = {item, m->rank, ost_arena_copy(&index->scratch, box->offset, box_bytes),
                           ost_arena_copy(&index->scratch, box->extent, box_bytes)};
    OST_NEED(chunk.offset && chunk.extent && OST_GROW(&index->scratch, index->chunks, index->chunk_capacity, count) &&
                 OST_GROW(&index->scratch, index->ranges, index->range_capacity, count),
             error);
    OST_TRY(read_range(m, info, key, &index->ranges[index->chunk_count], error));
    const char *file = ost_node_text(ost_node_get(info, "relative_path"));
    int numbers[2];
    if (ost_match_numbers(OST_DCP_DATA, file, numbers)) {
        chunk.rank = numbers[0];
    }
    if (!index->items[item].first_range.source) {
        index->items[item].first_range = index->ranges[index->chunk_count];
        index->items[item].first_file = (size_t)ost_value_int_or(ost_map_get(index->files, file), 0);
    }
    index->chunks[index->chunk_count++] = chunk;
    return OPTSTATE_OK;
}

static optstate_status add_chunks(metadata *m, size_t item, const ost_node *chunks, optstate_error *error) {
    const ost_tensor *tensor = m->index->items[item].tensor;
    for (size_t i = 0; i < ost_node_count(chunks); i++) {
        ost_box box;
        int extent_count = 0;
        const bool is_box = ost_node_dims(ost_node_get(chunks->items[i], "offsets"), box.offset, &box.ndim) &&
                            ost_node_dims(ost_node_get(chunks->items[i], "sizes"), box.extent, &extent_count) &&
                            extent_count == box.ndim;
        bool is_empty = false; /* those may lie past the tensor's end */
        for (int axis = 0; is_box && axis < box.ndim; axis++) {
            is_empty |= box.extent[axis] == 0;
        }
        if (!is_empty && !(is_box && ost_box_fits(&box, tensor->ndim, tensor->shape))) {
            return DAMAGED(m, error, "a chunk of %s does not lie inside its shape %s", m->index->items[item].key,
                           ost_shape_format(tensor->ndim, tensor->shape).text);
        }
        OST_TRY(is_empty ? OPTSTATE_OK : add_chunk(m, item, &box, error));
    }
    return OPTSTATE_OK;
}

static optstate_status add_tensor(metadata *m, size_t position, const ost_node *node, optstate_error *error) {
    ost_dcp_item *item = &m->index->items[position];
    const ost_node *properties = ost_node_get(node, "properties");
    const ost_node *dtype_node = ost_node_is_object(properties) ? ost_node_item(properties->state, 0) : NULL;
    const optstate_dtype dtype = ost_torch_dtype_of_node(dtype_node ? dtype_node : ost_node_get(properties, "dtype"));
    ost_box shape;
    if (!dtype || !ost_node_dims(ost_node_get(node, "size"), shape.extent, &shape.ndim)) {
        return DAMAGED(m, error, "the dtype or the shape of %s cannot be read", item->key);
    }
    if (!item->tensor && !item->by_rank) {
        const optstate_status status =
            ost_tensor_create(&m->index->state->arena, dtype, shape.ndim, shape.extent, &item->tensor, error);
        if (status != OPTSTATE_OK) {
            ost_error_prefix(error, "%s: %s", m->graph.source->path, item->key);
            return status;
        }
    }
    if (!item->tensor || item->tensor->dtype != dtype ||
        !ost_tensor_has_shape(item->tensor, shape.ndim, shape.extent)) {
        return DAMAGED(m, error, "it gives %s another dtype or shape than a lower rank's metadata does", item->key);
    }
    return add_chunks(m, position, ost_node_get(node, "chunks"), error);
}

static optstate_status add_item(metadata *m, const char *key, const ost_node *node, optstate_error *error) {
    ost_dcp_index *index = m->index;
    const ost_value *known = ost_map_get(index->keys, key);
    const size_t position = known ? (size_t)known->integer : index->keys->count;
    if (!known) {
        OST_NEED(OST_GROW(&index->scratch, index->items, index->item_capacity, position + 1) &&
                     ost_map_set(&index->scratch, index->keys, key, ost_value_int(&index->scratch, (int64_t)position)),
                 error);
        index->items[position] = (ost_dcp_item){.key = index->keys->keys[position]->text};
    }
    if (ost_node_names(node, NULL, "TensorStorageMetadata")) {
        return add_tensor(m, position, node, error);
    }
    ost_dcp_item *item = &index->items[position];
    if (!ost_node_names(node, NULL, "BytesStorageMetadata") || item->tensor) {
        return DAMAGED(m, error, "it does not tell whether %s is a tensor or a value", key);
    }
    if (!item->by_rank) {
        OST_NEED(item->by_rank = ost_value_new(&index->state->arena, OPTSTATE_MAP), error);
    }
    return add_chunk(m, position, &(ost_box){0}, error);
}

/* The metadata of each rank repeats the paths, and only the first is built. */
static optstate_status add_paths(metadata *m, const char *field, bool replaces, optstate_error *error) {
    ost_node *node = ost_node_get(m->graph.root, field);
    ost_dcp_index *index = m->index;
    ost_pickle_builder builder = {.graph = &m->graph, .arena = &index->scratch, .lasting = &index->state->arena};
    for (size_t i = 0; ost_node_is(node, OST_NODE_MAP) && i < node->count; i += 2) {
        const char *key = ost_node_text(node->items[i]);
        ost_value *path = NULL;
        if (replaces || !ost_map_get(index->paths, key)) {
            OST_TRY(ost_pickle_build(&builder, node->items[i + 1], &path, error));
            OST_NEED(ost_map_set(&index->scratch, index->paths, key, path), error);
        }
    }
    return OPTSTATE_OK;
}

/* As the keys of a map. */
static optstate_status list_spare_keys(metadata *m, ost_value **keys, optstate_error *error) {
    const ost_node *list = ost_node_get(m->graph.root, OST_DCP_SPARE_KEYS);
    ost_value *none = ost_value_new(m->graph.arena, OPTSTATE_NONE);
    OST_NEED(*keys = ost_value_new(m->graph.arena, OPTSTATE_MAP), error);
    for (size_t i = 0; i < ost_node_count(list); i++) {
        OST_NEED(ost_map_set(m->graph.arena, *keys, ost_node_text(ost_node_item(list, i)), none), error);
    }
    return OPTSTATE_OK;
}

static optstate_status read_fields(metadata *m, optstate_error *error) {
    OST_TRY(ost_pickle_parse(&m->graph, 0, m->graph.source->size, error));
    const ost_node *items = ost_node_get(m->graph.root, "state_dict_metadata");
    m->storage_data = ost_node_get(m->graph.root, "storage_data");
    if (!ost_node_is(items, OST_NODE_MAP) || !ost_node_is(m->storage_data, OST_NODE_MAP)) {
        return DAMAGED(m, error, "it is not the metadata of a PyTorch distributed checkpoint");
    }
    OST_TRY(list_places(m, error));
    ost_value *spare = NULL;
    OST_TRY(list_spare_keys(m, &spare, error));
    for (size_t i = 0; i < items->count; i += 2) {
        if (!ost_node_is(items->items[i], OST_NODE_STRING) || !items->items[i]->text) {
            return DAMAGED(m, error, "a key is no string of less than %d bytes", OST_PICKLE_INLINE_BYTES);
        }
        const char *key = items->items[i]->text;
        OST_TRY(ost_map_get(spare, key) ? OPTSTATE_OK : add_item(m, key, items->items[i + 1], error));
    }
    OST_TRY(add_paths(m, "planner_data", false, error));
    OST_TRY(add_paths(m, OST_DCP_EXACT_PATHS, true, error));
    ost_node *empty_maps = ost_node_get(m->graph.root, OST_DCP_EMPTY_MAPS);
    ost_pickle_builder builder = {.graph = &m->graph, .arena = &m->index->scratch, .lasting = &m->index->state->arena};
    ost_state *state = m->index->state;
    ost_node *record = ost_node_get(m->graph.root, OST_DCP_RECORD);
    if (record) {
        OST_TRY(ost_pickle_build(&builder, record, &state->record, error));
        OST_NEED(state->record = ost_value_copy(&state->arena, state->record), error);
    }
    ost_node *classes = ost_node_get(m->graph.root, OST_DCP_CLASSES);
    OST_TRY(classes ? ost_pickle_build(&builder, classes, &m->index->classes, error) : OPTSTATE_OK);
    return empty_maps ? ost_pickle_build(&builder, empty_maps, &m->index->empty_maps, error) : OPTSTATE_OK;
}

optstate_status ost_dcp_read_metadata(ost_dcp_index *index, const char *name, int rank, optstate_error *error) {
    const char *path = ost_path_join(&index->scratch, index->folder, name);
    ost_source *source = NULL;
    OST_NEED(path, error);
    OST_TRY(ost_source_file(&index->state->arena, path, &source, error));
    ost_arena nodes = {0};
    ost_source_reader reader = {0};
    metadata m = {.index = index, .graph = {.arena = &nodes, .reader = &reader, .source = source}, .rank = rank};
    const optstate_status status = read_fields(&m, error);
    ost_buffer_release(&m.place);
    ost_source_reader_close(&reader);
    ost_arena_release(&nodes);
    return status;
}
