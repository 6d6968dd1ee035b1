/* Writes the flat keys that dcp.load asks for. Its planner reshards, so one set of files serves every world size. */
#include <string.h>

#include "base/checked.h"
#include "codecs/pickle_graph.h"
#include "codecs/pickle_writer.h"
#include "formats/dcp/dcp.h"
#include "state/view.h"
#include "training/optimizer_tree.h"
#include "training/pytorch_target.h"

/* A rank loads every chunk that it needs a part of whole, so large tensors are cut into rows. */
#define CHUNK_BYTES (32 * OST_MIB)
#define FILE_BYTES OST_GIB
#define FILES_MODULE "torch.distributed.checkpoint.filesystem"

typedef struct writer {
    ost_state *state;
    ost_output *output;
    ost_arena scratch;
    ost_output_file *file;
    int file_count;
    ost_value *items; /* the metadata's fields */
    ost_value *places;
    ost_value *paths;
    ost_value *exact_paths;
    ost_value *empty_maps;
    ost_value *written;              /* from a tensor's address to the list of its chunks' places */
    ost_value *steps[OST_MAX_DEPTH]; /* the exact path of the value in hand */
    size_t depth;
} writer;

/* An instance of a dataclass. `fields` ends with a NULL name. NULL when memory runs out, or a field is NULL. */
typedef struct field {
    const char *name;
    ost_value *value;
} field;

static ost_value *instance(ost_arena *arena, const char *module, const char *name, const field *fields) {
    ost_value *state = ost_value_new(arena, OPTSTATE_MAP);
    for (; fields->name; fields++) {
        if (!ost_map_set(arena, state, fields->name, fields->value)) {
            return NULL;
        }
    }
    return ost_object_instance(arena, module, name, state);
}

static ost_value *properties_of(ost_arena *arena, optstate_dtype dtype) {
    /* The dtype, layout, requires_grad, memory format and pin_memory. */
    ost_value *const parts[] = {
        ost_torch_dtype_object(arena, dtype),
        ost_object_call(arena, "torch.serialization", "_get_layout", ost_value_string(arena, "torch.strided")),
        ost_value_bool(arena, false),
        ost_object_call(arena, OST_DCP_MODULE, "_MEM_FORMAT_ENCODING", ost_value_int(arena, 0)),
        ost_value_bool(arena, false),
    };
    ost_value *state = ost_value_new(arena, OPTSTATE_TUPLE);
    for (size_t i = 0; i < OST_COUNT_OF(parts); i++) {
        if (!ost_list_append(arena, state, parts[i])) {
            return NULL;
        }
    }
    return ost_object_instance(arena, OST_DCP_MODULE, "TensorProperties", state);
}

/* Appends one zip to the data files, and gives its _StorageInfo. */
static optstate_status store(writer *w, const ost_value *value, ost_value **place, optstate_error *error) {
    ost_arena *arena = &w->scratch;
    OST_NEED(value, error);
    if (!w->file || w->file->size >= FILE_BYTES) {
        const char *name = ost_arena_printf(w->output->arena, "__0_%d.distcp", w->file_count++);
        OST_NEED(name, error);
        OST_TRY(ost_output_add_file(w->output, name, &w->file, error));
    }
    const uint64_t offset = w->file->size;
    OST_TRY(ost_torch_write(w->file, value, error));
    const field fields[] = {{"relative_path", ost_value_string(arena, w->file->name)},
                            {"offset", ost_value_int(arena, (int64_t)offset)},
                            {"length", ost_value_int(arena, (int64_t)(w->file->size - offset))},
                            {0}};
    OST_NEED(*place = instance(arena, FILES_MODULE, "_StorageInfo", fields), error);
    return OPTSTATE_OK;
}

/* `offset` is NULL for a value. */
static optstate_status list_place(writer *w, ost_value *key, ost_value *offset, ost_value *place,
                                  optstate_error *error) {
    const field fields[] = {
        {"fqn", key}, {"index", ost_value_new(&w->scratch, OPTSTATE_NONE)}, {offset ? "offset" : NULL, offset}, {0}};
    OST_NEED(ost_map_put(&w->scratch, w->places, instance(&w->scratch, OST_DCP_MODULE, "MetadataIndex", fields), place),
             error);
    return OPTSTATE_OK;
}

/* `places` has one for each chunk so far, or all of them if this is a tied weight's second name. */
static optstate_status add_chunk(writer *w, ost_value *key, ost_tensor *tensor, const ost_box *box, ost_value *places,
                                 ost_value *chunks, optstate_error *error) {
    ost_arena *arena = &w->scratch;
    ost_value *place = ost_value_item(places, chunks->count);
    if (!place) {
        ost_tensor *part = tensor;
        if (ost_box_elems(box) != tensor->elems) {
            OST_TRY(ost_view_slice(w->output->arena, tensor, box, &part, error));
        }
        OST_TRY(store(w, ost_value_tensor(arena, part), &place, error));
        OST_NEED(ost_list_append(arena, places, place), error);
    }
    ost_value *offset = ost_torch_size_object(arena, box->ndim, box->offset);
    const field fields[] = {{"offsets", offset}, {"sizes", ost_torch_size_object(arena, box->ndim, box->extent)}, {0}};
    OST_NEED(ost_list_append(arena, chunks, instance(arena, OST_DCP_MODULE, "ChunkStorageMetadata", fields)), error);
    return list_place(w, key, offset, place, error);
}

static optstate_status add_tensor(writer *w, ost_value *key, ost_tensor *tensor, optstate_error *error) {
    ost_arena *arena = &w->scratch;
    ost_value *address = ost_value_int(arena, (int64_t)(intptr_t)tensor);
    ost_value *chunks = ost_value_new(arena, OPTSTATE_LIST);
    OST_NEED(address && chunks, error);
    ost_value *places = ost_map_find(w->written, address);
    if (!places) {
        places = ost_value_new(arena, OPTSTATE_LIST);
        OST_NEED(ost_map_put(arena, w->written, address, places), error);
    }
    ost_box box = ost_tensor_box(tensor);
    if (ost_tensor_bytes(tensor) <= CHUNK_BYTES) {
        OST_TRY(add_chunk(w, key, tensor, &box, places, chunks, error));
    } else {
        const int64_t rows = (int64_t)OST_MAX(1, CHUNK_BYTES / (ost_tensor_bytes(tensor) / (uint64_t)tensor->shape[0]));
        for (; box.offset[0] < tensor->shape[0]; box.offset[0] += box.extent[0]) {
            box.extent[0] = OST_MIN(rows, tensor->shape[0] - box.offset[0]);
            OST_TRY(add_chunk(w, key, tensor, &box, places, chunks, error));
        }
    }
    const field fields[] = {{"properties", properties_of(arena, tensor->dtype)},
                            {"size", ost_torch_size_object(arena, tensor->ndim, tensor->shape)},
                            {"chunks", chunks},
                            {0}};
    OST_NEED(ost_map_put(arena, w->items, key, instance(arena, OST_DCP_MODULE, "TensorStorageMetadata", fields)),
             error);
    return OPTSTATE_OK;
}

static optstate_status add_value(writer *w, ost_value *key, const ost_value *value, optstate_error *error) {
    ost_value *place = NULL;
    OST_TRY(store(w, value, &place, error));
    ost_value *item = ost_value_object(&w->scratch, OST_DCP_MODULE, "BytesStorageMetadata", "new");
    OST_NEED(ost_map_put(&w->scratch, w->items, key, item), error);
    return list_place(w, key, NULL, place, error);
}

static ost_value *exact_path(writer *w) {
    return ost_value_copy(&w->scratch,
                          &(ost_value){.kind = OPTSTATE_TUPLE, .items = w->steps, .count = (uint32_t)w->depth});
}

/* Python's str() of a step, appended to the flat key. Gives the step as PyTorch's path has it. */
static ost_value *spell_step(ost_arena *arena, ost_value *step, ost_buffer *flat) {
    const size_t start = flat->size;
    if (step->kind == OPTSTATE_STRING) {
        ost_buffer_append(flat, step->text, step->size);
        return step;
    }
    ost_value_format(flat, step->kind == OPTSTATE_TUPLE ? step->items[0] : step, OST_KIB);
    return step->kind == OPTSTATE_INT ? step : ost_value_string(arena, flat->failed ? "" : flat->data + start);
}

static bool is_tensor(const ost_value *value) {
    return value->kind == OPTSTATE_TENSOR && !ost_attribute(value->tensor, OST_ATTR_NUMPY);
}

static optstate_status add_leaf(writer *w, const ost_value *leaf, optstate_error *error) {
    ost_arena *arena = &w->scratch;
    ost_buffer flat = {0};
    ost_value *path = ost_value_new(arena, OPTSTATE_TUPLE);
    bool is_exact = true;
    for (size_t i = 0; i < w->depth; i++) {
        ost_buffer_text(&flat, i ? "." : "");
        flat.failed |= !ost_list_append(arena, path, spell_step(arena, w->steps[i], &flat));
        is_exact &= w->steps[i]->kind != OPTSTATE_TUPLE;
    }
    ost_value *key = flat.failed ? NULL : ost_value_bytes(arena, OPTSTATE_STRING, ost_buffer_string(&flat), flat.size);
    ost_buffer_release(&flat);
    OST_NEED(key, error);
    if (key->size >= OST_PICKLE_INLINE_BYTES || strlen(key->text) != key->size) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                        "the DCP key that starts with %.200s has a zero byte, or is longer than %d bytes, and could "
                        "not be read back. Leave it out with --exclude, or write the native format",
                        key->text, OST_PICKLE_INLINE_BYTES - 1);
    }
    if (ost_map_find(w->paths, key)) {
        return OST_FAIL(
            error, OPTSTATE_UNSUPPORTED,
            "DCP joins keys with dots, and two entries would both be named %s. Leave one out with --exclude",
            key->text);
    }
    OST_NEED(
        ost_map_put(arena, w->paths, key, path) && (is_exact || ost_map_put(arena, w->exact_paths, key, exact_path(w))),
        error);
    const optstate_status status =
        is_tensor(leaf) ? add_tensor(w, key, leaf->tensor, error) : add_value(w, key, leaf, error);
    if (status == OPTSTATE_UNSUPPORTED) {
        ost_error_prefix(error, "%.200s", key->text);
    }
    return status;
}

/* PyTorch's rule: it goes into every map, into a list that holds a map or a tensor, and into no tuple. */
static bool is_flattened(const ost_value *value) {
    for (size_t i = 0; value->kind == OPTSTATE_LIST && i < value->count; i++) {
        if (is_tensor(value->items[i]) || is_flattened(value->items[i])) {
            return true;
        }
    }
    return value->kind == OPTSTATE_MAP && !ost_map_get(value, OST_PICKLE_OBJECT_MARK);
}

static ost_value *step_to(ost_arena *arena, const ost_value *container, size_t index) {
    if (container->kind == OPTSTATE_LIST) {
        return ost_value_int(arena, (int64_t)index);
    }
    ost_value *key = container->keys[index];
    ost_value *wrapped = key->kind == OPTSTATE_STRING ? NULL : ost_value_new(arena, OPTSTATE_TUPLE);
    return key->kind == OPTSTATE_STRING ? key : ost_list_append(arena, wrapped, key) ? wrapped : NULL;
}

static bool is_empty_map(const ost_value *value) {
    return value->kind == OPTSTATE_MAP && !value->count;
}

/* PyTorch drops empty maps, but where that leaves a hole in a list, it asks for a value to fill it. */
static bool is_hole(const ost_value *container, size_t index) {
    return container->kind == OPTSTATE_LIST && is_empty_map(container->items[index]) &&
           !is_empty_map(container->items[container->count - 1]);
}

static optstate_status add_branch(writer *w, const ost_value *value, optstate_error *error) {
    if (!is_flattened(value) || w->depth == OST_COUNT_OF(w->steps)) {
        return add_leaf(w, value, error);
    }
    if (!value->count && w->depth) {
        OST_NEED(ost_list_append(&w->scratch, w->empty_maps, exact_path(w)), error);
    }
    for (size_t i = 0; i < value->count; i++) {
        OST_NEED(w->steps[w->depth++] = step_to(&w->scratch, value, i), error);
        OST_TRY(is_hole(value, i) ? add_leaf(w, value->items[i], error) : add_branch(w, value->items[i], error));
        w->depth--;
    }
    return OPTSTATE_OK;
}

static optstate_status refuse_tensor(ost_pickler *pickler, const ost_value *tensor, optstate_error *error) {
    (void)pickler;
    (void)tensor;
    return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "DCP cannot hold a map that has a tensor for a key");
}

/* Only the metadata's own classes are live in it. An object that is a key of the user's is data. */
static bool is_metadata_class(const ost_value *object) {
    static const char *const names[] = {"Metadata",
                                        "MetadataIndex",
                                        "TensorStorageMetadata",
                                        "BytesStorageMetadata",
                                        "ChunkStorageMetadata",
                                        "TensorProperties",
                                        "_MEM_FORMAT_ENCODING"};
    for (size_t i = 0; i < OST_COUNT_OF(names); i++) {
        if (ost_object_is(object, OST_DCP_MODULE, names[i])) {
            return true;
        }
    }
    return ost_object_is(object, FILES_MODULE, "_StorageInfo") ||
           ost_torch_class_trust(object) == OST_TORCH_WEIGHTS_ONLY;
}

static optstate_status add_metadata(writer *w, const ost_value *root, optstate_error *error) {
    ost_value *classes = NULL;
    OST_NEED(ost_classes_of(&w->scratch, root, &classes), error);
    ost_value *none = ost_value_new(&w->scratch, OPTSTATE_NONE);
    const field fields[] = {{"state_dict_metadata", w->items},
                            {"planner_data", w->paths},
                            {"storage_data", w->places},
                            {"storage_meta", none},
                            {"version", ost_value_string(&w->scratch, "1.0.0")},
                            {OST_DCP_EXACT_PATHS, w->exact_paths},
                            {OST_DCP_EMPTY_MAPS, w->empty_maps},
                            {0}};
    ost_value *metadata = instance(&w->scratch, OST_DCP_MODULE, "Metadata", fields);
    ost_value *own = ost_map_get(metadata, "state");
    OST_NEED(own && (!w->state->record || ost_map_set(&w->scratch, own, OST_DCP_RECORD, w->state->record)) &&
                 (!classes || ost_map_set(&w->scratch, own, OST_DCP_CLASSES, classes)),
             error);
    ost_output_file *file = NULL;
    ost_pickler pickler = {.protocol = 4, .keeps_object = is_metadata_class, .put_tensor = refuse_tensor};
    optstate_status status = OPTSTATE_OK;
    OST_TRY_CLEANUP(ost_pickler_dump(&pickler, metadata, error));
    OST_TRY_CLEANUP(ost_output_add_file(w->output, OST_DCP_METADATA, &file, error));
    file->is_marker = true;
    status = ost_output_buffer(file, &pickler.out, error);
cleanup:
    ost_pickler_release(&pickler);
    return status;
}

static optstate_status describe(writer *w, bool is_trusted, optstate_error *error) {
    ost_value **const maps[] = {&w->items, &w->places, &w->paths, &w->exact_paths, &w->written};
    for (size_t i = 0; i < OST_COUNT_OF(maps); i++) {
        OST_NEED(*maps[i] = ost_value_new(&w->scratch, OPTSTATE_MAP), error);
    }
    OST_NEED(w->empty_maps = ost_value_new(&w->scratch, OPTSTATE_LIST), error);
    ost_value *root = NULL;
    OST_TRY(ost_pytorch_prepare(w->state, &root, error));
    OST_TRY(is_trusted ? OPTSTATE_OK : ost_pytorch_refuse_code(root, error));
    if (ost_optimizer_is_indexed(w->state)) {
        OST_TRY(ost_state_warn(w->state, error,
                               "the optimizer's state stays under its indices, as optimizer.state_dict() has it. For "
                               "set_state_dict, which needs names, convert with --names FILE"));
    }
    OST_TRY(add_branch(w, root, error));
    return add_metadata(w, root, error);
}

optstate_status ost_dcp_write(ost_state *state, const optstate_convert_options *options, ost_output *output,
                              optstate_error *error) {
    /* dcp.load would have run a DCP source's objects anyway. */
    const bool is_trusted = options->trust_objects || (state->format && strcmp(state->format, "dcp") == 0);
    writer w = {.state = state, .output = output};
    const optstate_status status = describe(&w, is_trusted, error);
    ost_arena_release(&w.scratch);
    return status;
}
