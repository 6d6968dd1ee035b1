#include "codecs/torch_tensors.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "codecs/torch_shards.h"
#include "kernels/cast.h"
#include "state/view.h"

#define TENSOR_BYTES 512
#define MAX_WRAPPERS 8

/* A dtype's first row is the one that is written. */
static const struct {
    const char *name;
    optstate_dtype dtype;
} storage_classes[] = {
    {"FloatStorage", OPTSTATE_F32},   {"BFloat16Storage", OPTSTATE_BF16},    {"HalfStorage", OPTSTATE_F16},
    {"LongStorage", OPTSTATE_I64},    {"DoubleStorage", OPTSTATE_F64},       {"IntStorage", OPTSTATE_I32},
    {"ShortStorage", OPTSTATE_I16},   {"CharStorage", OPTSTATE_I8},          {"ByteStorage", OPTSTATE_U8},
    {"BoolStorage", OPTSTATE_BOOL},   {"ComplexFloatStorage", OPTSTATE_C64}, {"ComplexDoubleStorage", OPTSTATE_C128},
    {"UntypedStorage", OPTSTATE_U8},  {"_UntypedStorage", OPTSTATE_U8},      {"QInt8Storage", OPTSTATE_I8},
    {"QUInt8Storage", OPTSTATE_U8},   {"QInt32Storage", OPTSTATE_I32},       {"QUInt4x2Storage", OPTSTATE_U8},
    {"QUInt2x4Storage", OPTSTATE_U8},
};

const char *ost_torch_storage_class(optstate_dtype dtype) {
    for (size_t i = 0; i < OST_COUNT_OF(storage_classes); i++) {
        if (storage_classes[i].dtype == dtype) {
            return storage_classes[i].name;
        }
    }
    return NULL;
}

static optstate_dtype storage_dtype(const ost_node *node) {
    for (size_t i = 0; i < OST_COUNT_OF(storage_classes); i++) {
        if (ost_node_names(node, NULL, storage_classes[i].name)) {
            return storage_classes[i].dtype;
        }
    }
    return OPTSTATE_DTYPE_NONE;
}

static optstate_dtype dtype_named(const char *module, const char *name) {
    const optstate_dtype dtype = module && name && strcmp(module, "torch") == 0 ? optstate_dtype_parse(name) : 0;
    return dtype && strcmp(optstate_dtype_torch_name(dtype), name) == 0 ? dtype : OPTSTATE_DTYPE_NONE;
}

optstate_dtype ost_torch_dtype_of_node(const ost_node *node) {
    return ost_node_is(node, OST_NODE_GLOBAL) ? dtype_named(node->module, node->name) : OPTSTATE_DTYPE_NONE;
}

optstate_dtype ost_torch_dtype_of(const ost_value *value) {
    if (!ost_value_is(value, OPTSTATE_OBJECT) || !ost_value_is_string(ost_map_get(value, "call"), "global")) {
        return OPTSTATE_DTYPE_NONE;
    }
    return dtype_named(ost_value_as_string(ost_map_get(value, "module")),
                       ost_value_as_string(ost_map_get(value, "name")));
}

/* What one persistent id means. */
typedef struct storage_use {
    const ost_torch_storage *storage;
    optstate_dtype dtype;
    int64_t offset; /* the oldest files have storages that are views of others */
    int64_t elems;
} storage_use;

#define DAMAGED(graph, error, ...) \
    OST_PICKLE_FAIL(graph, error, OPTSTATE_CORRUPT, "its pickle is damaged: " __VA_ARGS__)

/* The id is ("storage", class, key, device, elements), and in the form without a zip also None or a view. */
static optstate_status list_storage(ost_pickle_graph *graph, ost_node *node, ost_torch_storages *listed,
                                    optstate_error *error) {
    const char *key = ost_node_text(ost_node_item(node->id, 2));
    const ost_node *view = ost_node_item(node->id, 5);
    storage_use use = {.dtype = storage_dtype(ost_node_item(node->id, 1)),
                       .elems = ost_node_size(ost_node_item(node->id, 4))};
    const int64_t elem_bytes = (int64_t)optstate_dtype_bytes(use.dtype);
    int64_t bytes = 0;
    if (strcmp(ost_node_text(ost_node_item(node->id, 0)), "storage") != 0 || !*key || !use.dtype || use.elems < 0 ||
        !OST_CHECKED_MUL(use.elems, elem_bytes, &bytes)) {
        return DAMAGED(graph, error, "it refers to something that is no storage of a known type");
    }
    if (ost_node_count(view)) {
        use.offset = ost_node_size(ost_node_item(view, 1));
        use.elems = ost_node_size(ost_node_item(view, 2));
    }
    int64_t index =
        ost_map_index(listed->keys, &(ost_value){.kind = OPTSTATE_STRING, .text = key, .size = strlen(key)});
    if (index < 0) {
        index = listed->keys->count;
        listed->storages[index].bytes = (uint64_t)bytes;
        OST_NEED(ost_map_set(graph->arena, listed->keys, key, ost_value_int(graph->arena, elem_bytes)), error);
    }
    use.storage = &listed->storages[index];
    if (use.storage->bytes != (uint64_t)bytes || !ost_range_fits(use.offset, use.elems, bytes / elem_bytes)) {
        return DAMAGED(graph, error, "it gives the storage %s two sizes", key);
    }
    OST_NEED(node->meaning = ost_arena_copy(graph->arena, &use, sizeof use), error);
    return OPTSTATE_OK;
}

optstate_status ost_torch_list_storages(ost_pickle_graph *graph, ost_arena *scratch, ost_torch_storages *listed,
                                        optstate_error *error) {
    size_t count = 0;
    for (const ost_node *node = graph->persistent; node; node = node->next_persistent) {
        count++;
    }
    listed->keys = ost_value_new(graph->arena, OPTSTATE_MAP);
    listed->storages = OST_NEW(scratch, ost_torch_storage, count);
    OST_NEED(ost_value_reserve(graph->arena, listed->keys, count) && listed->storages, error);
    for (ost_node *node = graph->persistent; node; node = node->next_persistent) {
        OST_TRY(list_storage(graph, node, listed, error));
    }
    return OPTSTATE_OK;
}

typedef struct tensor_builder {
    ost_torch_file *file;
    size_t view_capacity;
    const char *inert_function; /* one that made a tensor which is not dense */
} tensor_builder;

/* Whether every element lies among the storage's first `elems`. */
static bool view_fits(const ost_piece *piece, int64_t offset, int64_t elems) {
    int64_t last = offset;
    for (int axis = 0; axis < piece->box.ndim; axis++) {
        int64_t span = 0;
        if (!OST_CHECKED_MUL(piece->box.extent[axis] - 1, piece->strides[axis], &span) ||
            !OST_CHECKED_ADD(last, span, &last)) {
            return false;
        }
    }
    return last < elems;
}

/* `piece` has the dtype, the shape and the strides. */
static optstate_status make_tensor(ost_pickle_builder *builder, const storage_use *use, int64_t offset,
                                   ost_piece *piece, ost_tensor **tensor, optstate_error *error) {
    const optstate_status status =
        ost_tensor_create(builder->arena, piece->dtype, piece->box.ndim, piece->box.extent, tensor, error);
    if (status != OPTSTATE_OK) {
        ost_error_prefix(error, "%s", builder->graph->source->path);
        return status;
    }
    if (!(*tensor)->elems) {
        return OPTSTATE_OK;
    }
    const int64_t elem_bytes = (int64_t)optstate_dtype_bytes(piece->dtype);
    const int64_t stored_bytes = (int64_t)optstate_dtype_bytes(use->dtype);
    if (!view_fits(piece, offset, use->elems * stored_bytes / elem_bytes)) {
        return DAMAGED(builder->graph, error, "a tensor of shape %s reaches past its storage of %" PRIu64 " bytes",
                       ost_shape_format(piece->box.ndim, piece->box.extent).text, use->storage->bytes);
    }
    if (ost_tensor_bytes(*tensor) > OST_MAX(use->storage->bytes, OST_TORCH_MAX_EXPANDED_BYTES)) {
        return OST_PICKLE_FAIL(
            builder->graph, error, OPTSTATE_UNSUPPORTED,
            "a tensor of shape %s repeats its storage until it expands past the limit of %" PRIu64 " GiB",
            ost_shape_format(piece->box.ndim, piece->box.extent).text, OST_TORCH_MAX_EXPANDED_BYTES / OST_GIB);
    }
    for (int axis = 0; axis < piece->box.ndim; axis++) {
        /* PyTorch lets an axis of length 1 have any stride. */
        piece->strides[axis] = OST_MIN(piece->strides[axis], (int64_t)use->storage->bytes / elem_bytes);
    }
    piece->source = use->storage->source;
    piece->byte_offset = use->storage->byte_offset + (uint64_t)(use->offset * stored_bytes + offset * elem_bytes);
    piece->rank = -1;
    return ost_tensor_add(builder->arena, *tensor, piece, error);
}

static optstate_status add_view(ost_pickle_builder *builder, const storage_use *use, int64_t offset, ost_piece *piece,
                                ost_value **value, optstate_error *error) {
    tensor_builder *tensors = builder->context;
    ost_torch_file *file = tensors->file;
    ost_tensor *tensor = NULL;
    OST_TRY(ost_pickle_spend(builder, TENSOR_BYTES, error));
    OST_TRY(make_tensor(builder, use, offset, piece, &tensor, error));
    const int64_t *strides = ost_arena_copy(builder->arena, piece->strides, (size_t)tensor->ndim * sizeof *strides);
    *value = ost_value_tensor(builder->arena, tensor);
    OST_NEED(
        strides && *value && OST_GROW(builder->graph->arena, file->views, tensors->view_capacity, file->view_count + 1),
        error);
    file->views[file->view_count++] =
        (ost_torch_view){tensor, use->storage, offset + (tensor->elems ? use->offset : 0), strides};
    return OPTSTATE_OK;
}

/* Whether the tensor's metadata says that its elements are the negatives or conjugates of those stored. */
static bool is_altered(const ost_node *metadata) {
    for (size_t i = 1; ost_node_is(metadata, OST_NODE_MAP) && i < metadata->count; i += 2) {
        const char *key = ost_node_text(metadata->items[i - 1]);
        if ((strcmp(key, "conj") == 0 || strcmp(key, "neg") == 0) &&
            !(metadata->items[i]->kind == OST_NODE_BOOLEAN && !metadata->items[i]->integer)) {
            return true;
        }
    }
    return false;
}

/* The arguments are (storage, offset, size, stride, requires_grad, hooks[, dtype][, metadata]). */
static optstate_status build_dense(ost_pickle_builder *builder, const ost_node *args, bool has_dtype, ost_value **value,
                                   optstate_error *error) {
    const ost_node *storage = ost_node_item(args, 0);
    if (!ost_node_is(storage, OST_NODE_PERSISTENT) || is_altered(ost_node_item(args, has_dtype ? 7 : 6))) {
        return OPTSTATE_OK;
    }
    const storage_use *use = storage->meaning;
    ost_piece piece = {.dtype = has_dtype ? ost_torch_dtype_of_node(ost_node_item(args, 6)) : use->dtype};
    if (!piece.dtype || ost_node_count(ost_node_item(args, 2)) > OPTSTATE_MAX_DIMS) {
        return OPTSTATE_OK;
    }
    const int64_t offset = ost_node_size(ost_node_item(args, 1));
    int stride_count = 0;
    if (offset < 0 || !ost_node_dims(ost_node_item(args, 2), piece.box.extent, &piece.box.ndim) ||
        !ost_node_dims(ost_node_item(args, 3), piece.strides, &stride_count) || stride_count != piece.box.ndim) {
        return DAMAGED(builder->graph, error, "a tensor's offset, shape or strides cannot be read");
    }
    return add_view(builder, use, offset, &piece, value, error);
}

/* Keeps numbers and strings only: the other attributes of a parameter can lead to the whole trainer. */
static optstate_status keep_attributes(ost_pickle_builder *builder, const ost_value *tensor, const ost_node *state,
                                       optstate_error *error) {
    ost_torch_file *file = ((tensor_builder *)builder->context)->file;
    state = ost_node_count(state) ? state->items[0] : state;
    if (!tensor || !ost_node_is(state, OST_NODE_MAP) || !file->view_count ||
        file->views[file->view_count - 1].tensor != ost_value_as_tensor(tensor)) {
        return OPTSTATE_OK;
    }
    ost_value *attributes = ost_value_new(builder->arena, OPTSTATE_MAP);
    OST_NEED(file->views[file->view_count - 1].attributes = attributes, error);
    OST_TRY(ost_pickle_spend(builder, state->count, error));
    for (size_t i = 0; i < state->count; i += 2) {
        ost_value *key = NULL;
        ost_value *item = NULL;
        if (state->items[i]->kind == OST_NODE_STRING && state->items[i + 1]->kind <= OST_NODE_BIG_INT) {
            OST_TRY(ost_pickle_build(builder, state->items[i], &key, error));
            OST_TRY(ost_pickle_build(builder, state->items[i + 1], &item, error));
            OST_NEED(ost_map_put(builder->arena, attributes, key, item), error);
        }
    }
    return OPTSTATE_OK;
}

static optstate_status build_call(ost_pickle_builder *builder, const ost_node *function, const ost_node *args,
                                  int wrappers, ost_value **value, optstate_error *error);

static optstate_status build_wrapped(ost_pickle_builder *builder, ost_node *inner, int wrappers, ost_value **value,
                                     optstate_error *error) {
    if (!ost_node_is(inner, OST_NODE_REDUCE)) {
        return OPTSTATE_OK;
    }
    OST_TRY(ost_pickle_build_numpy(builder, inner, value, error));
    if (ost_value_as_tensor(*value)) {
        (*value)->tensor->attributes = NULL; /* the array only spells a tensor */
    }
    return *value ? OPTSTATE_OK : build_call(builder, inner->callable, inner->args, wrappers + 1, value, error);
}

/* A tensor of XLA or the like is stored as one of the CPU, or as a NumPy array, and perhaps in a wider dtype. */
static optstate_status build_device_tensor(ost_pickle_builder *builder, const ost_node *args, int wrappers,
                                           ost_value **value, optstate_error *error) {
    const optstate_dtype dtype = ost_torch_dtype_of_node(ost_node_item(args, 1));
    OST_TRY(build_wrapped(builder, ost_node_item(args, 0), wrappers, value, error));
    ost_tensor *stored = ost_value_as_tensor(*value);
    if (!stored || !dtype || !ost_cast_supported(dtype, stored->dtype)) {
        *value = NULL;
        return OPTSTATE_OK;
    }
    return dtype == stored->dtype ? OPTSTATE_OK
                                  : ost_view_cast(builder->arena, stored, dtype, &(*value)->tensor, error);
}

/* Leaves `value` NULL unless the call makes a dense tensor. */
static optstate_status build_call(ost_pickle_builder *builder, const ost_node *function, const ost_node *args,
                                  int wrappers, ost_value **value, optstate_error *error) {
    if (!ost_node_is(function, OST_NODE_GLOBAL) || !ost_starts_with(function->module, "torch.") ||
        !ost_starts_with(function->name, "_rebuild_") || wrappers > MAX_WRAPPERS) {
        return OPTSTATE_OK;
    }
    const char *what = function->name + strlen("_rebuild_");
    if (strcmp(what, "tensor_v2") == 0 || strcmp(what, "tensor_v3") == 0 || strcmp(what, "tensor") == 0) {
        OST_TRY(build_dense(builder, args, strcmp(what, "tensor_v3") == 0, value, error));
    } else if (ost_starts_with(what, "parameter")) {
        OST_TRY(build_wrapped(builder, ost_node_item(args, 0), wrappers, value, error));
        const ost_node *requires_grad = ost_node_item(args, 1);
        if (ost_value_as_tensor(*value) && ost_node_is(requires_grad, OST_NODE_BOOLEAN)) {
            (*value)->python_class = requires_grad->integer ? OST_CLASS_PARAMETER : OST_CLASS_FROZEN_PARAMETER;
        }
        return keep_attributes(builder, *value, ost_node_item(args, 3), error);
    } else if (ost_starts_with(what, "from_type")) {
        OST_TRY(build_call(builder, ost_node_item(args, 0), ost_node_item(args, 2), wrappers + 1, value, error));
        return keep_attributes(builder, *value, ost_node_item(args, 3), error);
    } else if (ost_starts_with(what, "device_tensor_from_") || strcmp(what, "xla_tensor") == 0) {
        OST_TRY(build_device_tensor(builder, args, wrappers, value, error));
    }
    if (!*value) {
        ((tensor_builder *)builder->context)->inert_function = function->name;
    }
    return OPTSTATE_OK;
}

static optstate_status build_tensor(ost_pickle_builder *builder, const ost_node *node, ost_value **value,
                                    optstate_error *error) {
    ost_torch_file *file = ((tensor_builder *)builder->context)->file;
    ost_shard_node shard;
    OST_TRY(ost_shard_node_read(builder, node, &file->mesh, &shard, error));
    if (!shard.whole) {
        return build_call(builder, node->callable, node->args, 0, value, error);
    }
    OST_TRY(ost_pickle_spend(builder, TENSOR_BYTES, error));
    if (file->joins_shards && shard.fault) {
        return OST_PICKLE_FAIL(builder->graph, error, OPTSTATE_UNSUPPORTED,
                               "%s. Load it with PyTorch on the same ranks, and save it with DCP", shard.fault);
    }
    if (file->joins_shards) {
        OST_NEED(*value = ost_shard_value(builder->arena, &shard), error);
    } else if (!shard.fault && shard.local &&
               ost_tensor_has_shape(shard.local->tensor, shard.whole->ndim, shard.whole->shape)) {
        *value = shard.local;
    } else {
        file->is_part = true;
    }
    return OPTSTATE_OK;
}

static optstate_status claim(ost_pickle_builder *builder, ost_node *node, ost_value **value, optstate_error *error) {
    if (node->kind != OST_NODE_PERSISTENT) {
        return build_tensor(builder, node, value, error);
    }
    const storage_use *use = node->meaning;
    ost_piece whole = {.box = {.ndim = 1, .extent = {use->elems}}, .strides = {1}, .dtype = use->dtype};
    OST_TRY(add_view(builder, use, 0, &whole, value, error));
    (*value)->python_class = OST_CLASS_STORAGE;
    for (int quantized = OST_CLASS_QINT8_STORAGE; quantized <= OST_CLASS_QUINT2_STORAGE; quantized++) {
        if (ost_node_names(ost_node_item(node->id, 1), NULL, ost_class_name(quantized))) {
            (*value)->python_class = (uint8_t)quantized;
        }
    }
    return OPTSTATE_OK;
}

static int compare_views(const void *a, const void *b) {
    const uintptr_t first = (uintptr_t)((const ost_torch_view *)a)->tensor;
    const uintptr_t second = (uintptr_t)((const ost_torch_view *)b)->tensor;
    return (first > second) - (first < second);
}

optstate_status ost_torch_build(ost_pickle_graph *graph, ost_arena *lasting, ost_arena *scratch, ost_torch_file *file,
                                optstate_error *error) {
    tensor_builder tensors = {.file = file};
    ost_pickle_builder builder = {
        .graph = graph, .arena = scratch, .lasting = lasting, .claim = claim, .context = &tensors};
    OST_NEED(file->versioned = builder.versioned = ost_value_new(scratch, OPTSTATE_LIST), error);
    OST_TRY(ost_pickle_build(&builder, graph->root, &file->root, error));
    if (file->view_count) {
        OST_NEED(file->views = ost_arena_copy(scratch, file->views, file->view_count * sizeof *file->views), error);
        qsort(file->views, file->view_count, sizeof *file->views, compare_views);
    }
    if (tensors.inert_function) {
        file->warning =
            ost_arena_printf(scratch,
                             "%s holds tensors that are not plain and dense (%s): sparse, quantized or meta "
                             "ones, for example. They are kept as objects that hold their stored parts",
                             file->path, tensors.inert_function);
    } else if (builder.back_references) {
        file->warning = ost_arena_printf(scratch,
                                         "%s holds objects that refer back to each other. Those references are kept as "
                                         "optstate.BackReference, so the objects cannot be rebuilt",
                                         file->path);
    } else {
        return OPTSTATE_OK;
    }
    return file->warning ? OPTSTATE_OK : OST_NO_MEMORY(error);
}

const ost_torch_view *ost_torch_view_of(const ost_torch_file *file, const ost_tensor *tensor) {
    const ost_torch_view wanted = {.tensor = tensor};
    return file->view_count ? bsearch(&wanted, file->views, file->view_count, sizeof wanted, compare_views) : NULL;
}

optstate_status ost_torch_whole_storage(ost_arena *arena, const ost_torch_view *view, ost_tensor **tensor,
                                        optstate_error *error) {
    const optstate_dtype dtype = view->tensor->dtype;
    const int64_t elems = (int64_t)(view->storage->bytes / optstate_dtype_bytes(dtype));
    return ost_tensor_stored(arena, dtype, 1, &elems, NULL, view->storage->source, view->storage->byte_offset, tensor,
                             error);
}

bool ost_torch_views_are_tied(const ost_torch_view *a, const ost_torch_view *b) {
    return a && b && a->tensor->elems && a->storage == b->storage && a->offset == b->offset &&
           a->tensor->dtype == b->tensor->dtype && ost_tensor_has_shape(a->tensor, b->tensor->ndim, b->tensor->shape) &&
           memcmp(a->strides, b->strides, (size_t)a->tensor->ndim * sizeof *a->strides) == 0;
}
