/* NumPy's scalars and arrays in a pickle. Those of text, objects, records or big-endian numbers stay inert. */
#include <string.h>

#include "base/text.h"
#include "codecs/pickle_bytes.h"
#include "codecs/pickle_graph.h"
#include "kernels/cast.h"

#define TENSOR_BYTES 512

static const struct {
    const char *code;
    optstate_dtype dtype;
} dtypes[] = {
    {"f4", OPTSTATE_F32}, {"f8", OPTSTATE_F64},  {"f2", OPTSTATE_F16}, {"i1", OPTSTATE_I8},    {"i2", OPTSTATE_I16},
    {"i4", OPTSTATE_I32}, {"i8", OPTSTATE_I64},  {"u1", OPTSTATE_U8},  {"u2", OPTSTATE_U16},   {"u4", OPTSTATE_U32},
    {"u8", OPTSTATE_U64}, {"b1", OPTSTATE_BOOL}, {"c8", OPTSTATE_C64}, {"c16", OPTSTATE_C128},
};

const char *ost_numpy_dtype_code(optstate_dtype dtype) {
    for (size_t i = 0; i < OST_COUNT_OF(dtypes); i++) {
        if (dtypes[i].dtype == dtype) {
            return dtypes[i].code;
        }
    }
    return NULL;
}

static optstate_dtype dtype_of(const ost_node *node) {
    if (!ost_node_is_object(node) || !ost_node_names(node, "numpy", "dtype") ||
        strcmp(ost_node_text(ost_node_item(node->state, 1)), ">") == 0) {
        return OPTSTATE_DTYPE_NONE;
    }
    for (size_t i = 0; i < OST_COUNT_OF(dtypes); i++) {
        if (strcmp(dtypes[i].code, ost_node_text(ost_node_argument(node, 0))) == 0) {
            return dtypes[i].dtype;
        }
    }
    return OPTSTATE_DTYPE_NONE;
}

#define WRONG_SIZE(builder, error)                             \
    OST_PICKLE_FAIL((builder)->graph, error, OPTSTATE_CORRUPT, \
                    "its pickle is damaged: an array's bytes do not fit its shape")

/* Copies the `size` bytes that a short node spells. */
static optstate_status copy_bytes(ost_pickle_builder *builder, const ost_node *text, bool is_latin1, size_t size,
                                  char **bytes, optstate_error *error) {
    size_t found = text->size;
    OST_TRY(ost_pickle_spend(builder, text->size, error));
    OST_NEED(*bytes = ost_arena_copy(builder->lasting, text->text, text->size), error);
    return (!is_latin1 || ost_pickle_bytes_decode(*bytes, &found)) && found == size ? OPTSTATE_OK
                                                                                    : WRONG_SIZE(builder, error);
}

static ost_value *number_of(ost_arena *arena, optstate_dtype dtype, const char *bytes) {
    if (optstate_dtype_is_float(dtype)) {
        double real = 0;
        ost_cast(&real, OPTSTATE_F64, bytes, dtype, 1);
        return ost_value_float(arena, real);
    }
    if (dtype == OPTSTATE_BOOL) {
        return ost_value_bool(arena, bytes[0] != 0);
    }
    const size_t size = optstate_dtype_bytes(dtype);
    char wide[9] = {0};
    memcpy(wide, bytes, size);
    const bool is_unsigned = ost_numpy_dtype_code(dtype)[0] == 'u';
    return ost_value_bytes(arena, OPTSTATE_BIG_INT, wide, size + is_unsigned);
}

static optstate_status build_scalar(ost_pickle_builder *builder, const ost_node *node, ost_value **value,
                                    optstate_error *error) {
    const optstate_dtype dtype = dtype_of(ost_node_argument(node, 0));
    bool is_latin1 = false;
    const ost_node *text = ost_node_bytes(ost_node_argument(node, 1), &is_latin1);
    if (dtype == OPTSTATE_DTYPE_NONE || dtype == OPTSTATE_C64 || dtype == OPTSTATE_C128 || !text || !text->text) {
        return OPTSTATE_OK;
    }
    char *bytes = NULL;
    OST_TRY(copy_bytes(builder, text, is_latin1, optstate_dtype_bytes(dtype), &bytes, error));
    OST_NEED(*value = number_of(builder->arena, dtype, bytes), error);
    (*value)->python_class = (uint8_t)(OST_CLASS_NUMPY_SCALAR + dtype);
    return OPTSTATE_OK;
}

typedef struct array_parts {
    const ost_node *shape;
    const ost_node *dtype;
    ost_node *data;
    bool is_fortran;
} array_parts;

static optstate_status locate_data(ost_pickle_builder *builder, const ost_node *text, bool is_latin1, uint64_t size,
                                   ost_piece *piece, optstate_error *error) {
    const ost_source *source = builder->graph->source;
    if (size > text->size || size < (is_latin1 ? OST_DIV_UP(text->size, 2) : text->size)) {
        return WRONG_SIZE(builder, error);
    }
    if (text->size < OST_PICKLE_INLINE_BYTES && text->text) {
        char *bytes = NULL;
        OST_TRY(copy_bytes(builder, text, is_latin1, size, &bytes, error));
        piece->source = ost_source_memory(builder->lasting, source->path, bytes, size);
    } else if (is_latin1) {
        OST_TRY(ost_pickle_spend(builder, size / OST_KIB / 2, error));
        piece->source = ost_pickle_bytes_source(builder->lasting, source, text->offset, text->size, size);
    } else {
        piece->source = source;
        piece->byte_offset = text->offset;
    }
    return piece->source ? OPTSTATE_OK : OST_NO_MEMORY(error);
}

static optstate_status build_array(ost_pickle_builder *builder, array_parts parts, ost_value **value,
                                   optstate_error *error) {
    ost_piece piece = {.dtype = dtype_of(parts.dtype), .rank = -1};
    ost_box *box = &piece.box;
    bool is_latin1 = false;
    const ost_node *text = ost_node_bytes(parts.data, &is_latin1);
    if (piece.dtype == OPTSTATE_DTYPE_NONE || !ost_node_dims(parts.shape, box->extent, &box->ndim)) {
        return OPTSTATE_OK;
    }
    ost_tensor *tensor = NULL;
    OST_TRY(ost_pickle_spend(builder, TENSOR_BYTES, error));
    const optstate_status status =
        ost_tensor_create(builder->arena, piece.dtype, box->ndim, box->extent, &tensor, error);
    if (status != OPTSTATE_OK) {
        ost_error_prefix(error, "%s", builder->graph->source->path);
        return status;
    }
    if (tensor->elems) {
        OST_TRY(text ? locate_data(builder, text, is_latin1, ost_tensor_bytes(tensor), &piece, error)
                     : WRONG_SIZE(builder, error));
        int64_t stride = 1;
        for (int i = 0; i < box->ndim; i++) {
            const int axis = parts.is_fortran ? i : box->ndim - 1 - i;
            piece.strides[axis] = stride;
            stride *= box->extent[axis];
        }
        OST_TRY(ost_tensor_add(builder->arena, tensor, &piece, error));
    }
    /* A bare pickle has no other way to hold a tensor, so there only an object's arrays must stay arrays. */
    if (builder->claim || builder->object_depth) {
        OST_NEED(ost_attribute_set(builder->arena, tensor, OST_ATTR_NUMPY, ost_value_bool(builder->arena, true)),
                 error);
    }
    OST_NEED(*value = ost_value_tensor(builder->arena, tensor), error);
    return OPTSTATE_OK;
}

optstate_status ost_pickle_build_numpy(ost_pickle_builder *builder, ost_node *node, ost_value **value,
                                       optstate_error *error) {
    const char *module = node->callable->module;
    if (!ost_starts_with(module, "numpy.core.") && !ost_starts_with(module, "numpy._core.")) {
        return OPTSTATE_OK;
    }
    if (ost_node_names(node, NULL, "scalar")) {
        return build_scalar(builder, node, value, error);
    }
    if (ost_node_names(node, NULL, "_reconstruct") && ost_node_count(node->state) == 5) {
        ost_node **state = node->state->items;
        const bool is_fortran =
            (state[3]->kind == OST_NODE_BOOLEAN || state[3]->kind == OST_NODE_INT) && state[3]->integer;
        return build_array(builder, (array_parts){state[1], state[2], state[4], is_fortran}, value, error);
    }
    const char *order = ost_node_text(ost_node_argument(node, 3));
    if (ost_node_names(node, NULL, "_frombuffer") && (strcmp(order, "C") == 0 || strcmp(order, "F") == 0)) {
        ost_node **args = node->args->items;
        return build_array(builder, (array_parts){args[2], args[1], args[0], order[0] == 'F'}, value, error);
    }
    return OPTSTATE_OK;
}
