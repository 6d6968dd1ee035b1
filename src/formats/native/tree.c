#include "formats/native/tree.h"

#include "base/checked.h"

/* A value's tag is its optstate_kind, but for this one. */
#define TAG_PER_RANK 13
/* A tensor's attributes may lie below the deepest leaf. */
#define DEEPEST (OST_MAX_DEPTH + 8)

static optstate_status encode(ost_arena *arena, const ost_value *value, ost_buffer *out, ost_value *tensors, int depth,
                              optstate_error *error);

static optstate_status encode_tensor(ost_arena *arena, const ost_value *value, ost_buffer *out, ost_value *tensors,
                                     int depth, optstate_error *error) {
    if (!tensors) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "a tensor cannot be saved as a key or as an attribute");
    }
    OST_NEED(ost_list_append(arena, tensors, (ost_value *)value), error);
    const ost_tensor *tensor = value->tensor;
    ost_buffer_varint(out, tensor->dtype);
    ost_buffer_varint(out, (uint64_t)tensor->ndim);
    for (int axis = 0; axis < tensor->ndim; axis++) {
        ost_buffer_varint(out, (uint64_t)tensor->shape[axis]);
    }
    return encode(arena, tensor->attributes ? tensor->attributes : &(ost_value){OPTSTATE_NONE}, out, NULL, depth + 1,
                  error);
}

static optstate_status encode(ost_arena *arena, const ost_value *value, ost_buffer *out, ost_value *tensors, int depth,
                              optstate_error *error) {
    if (depth > DEEPEST) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "the state is nested deeper than %d levels, or contains itself",
                        OST_MAX_DEPTH);
    }
    ost_buffer_uint(out, value->per_rank && value->kind == OPTSTATE_MAP ? TAG_PER_RANK : value->kind, 1);
    switch (value->kind) {
    case OPTSTATE_NONE:
        return OPTSTATE_OK;
    case OPTSTATE_BOOLEAN:
    case OPTSTATE_INT:
        ost_buffer_varint(out, ((uint64_t)value->integer << 1) ^ (value->integer < 0 ? UINT64_MAX : 0));
        return OPTSTATE_OK;
    case OPTSTATE_FLOAT:
        ost_buffer_append(out, &value->real, sizeof value->real);
        return OPTSTATE_OK;
    case OPTSTATE_STRING:
    case OPTSTATE_BYTES:
    case OPTSTATE_BIG_INT:
        ost_buffer_varint(out, value->size);
        ost_buffer_append(out, value->text, value->size);
        return OPTSTATE_OK;
    case OPTSTATE_TENSOR:
        return encode_tensor(arena, value, out, tensors, depth, error);
    default:
        ost_buffer_varint(out, value->count);
        for (uint32_t i = 0; i < value->count; i++) {
            OST_TRY(ost_value_has_keys(value) ? encode(arena, value->keys[i], out, NULL, depth + 1, error)
                                              : OPTSTATE_OK);
            OST_TRY(encode(arena, value->items[i], out, tensors, depth + 1, error));
        }
        return OPTSTATE_OK;
    }
}

optstate_status ost_tree_encode(ost_arena *arena, const ost_value *value, ost_buffer *out, ost_value *tensors,
                                optstate_error *error) {
    OST_TRY(encode(arena, value, out, tensors, 0, error));
    return ost_buffer_check(out, error);
}

#define MALFORMED(error) OST_FAIL(error, OPTSTATE_CORRUPT, "its tree of values is malformed")

static optstate_status decode(ost_arena *arena, ost_cursor *in, ost_value *tensors, int depth, ost_value **value,
                              optstate_error *error);

static optstate_status decode_tensor(ost_arena *arena, ost_cursor *in, ost_value *tensors, int depth, ost_value **value,
                                     optstate_error *error) {
    const uint64_t dtype = ost_cursor_varint(in);
    const uint64_t ndim = ost_cursor_varint(in);
    if (!tensors || dtype > UINT8_MAX || ndim > OPTSTATE_MAX_DIMS) {
        return MALFORMED(error);
    }
    int64_t shape[OPTSTATE_MAX_DIMS];
    for (uint64_t axis = 0; axis < ndim; axis++) {
        shape[axis] = (int64_t)ost_cursor_varint(in);
    }
    ost_tensor *tensor;
    ost_value *attributes;
    OST_TRY(ost_tensor_create(arena, (optstate_dtype)dtype, (int)ndim, shape, &tensor, error));
    OST_TRY(decode(arena, in, NULL, depth + 1, &attributes, error));
    tensor->attributes = ost_value_is(attributes, OPTSTATE_MAP) ? attributes : NULL;
    *value = ost_value_tensor(arena, tensor);
    OST_NEED(ost_list_append(arena, tensors, *value), error);
    return OPTSTATE_OK;
}

static optstate_status decode_items(ost_arena *arena, ost_cursor *in, ost_value *tensors, int depth,
                                    ost_value *container, optstate_error *error) {
    const uint64_t count = ost_cursor_varint(in);
    /* Nested containers could each claim all that is left, so only the outer ones are believed. */
    const size_t believed = OST_MIN(count, depth < 4 ? ost_cursor_left(in) / 8 : 4);
    OST_NEED(ost_value_reserve(arena, container, believed), error);
    for (uint64_t i = 0; i < count; i++) {
        ost_value *key = NULL;
        ost_value *item;
        OST_TRY(ost_value_has_keys(container) ? decode(arena, in, NULL, depth + 1, &key, error) : OPTSTATE_OK);
        OST_TRY(decode(arena, in, tensors, depth + 1, &item, error));
        OST_NEED(key ? ost_map_put(arena, container, key, item) : ost_list_append(arena, container, item), error);
        if (container->count != i + 1) {
            return MALFORMED(error);
        }
    }
    return OPTSTATE_OK;
}

static optstate_status decode(ost_arena *arena, ost_cursor *in, ost_value *tensors, int depth, ost_value **value,
                              optstate_error *error) {
    const uint64_t tag = ost_cursor_uint(in, 1);
    if (in->failed || tag > TAG_PER_RANK || depth > DEEPEST) {
        return MALFORMED(error);
    }
    const optstate_kind kind = tag == TAG_PER_RANK ? OPTSTATE_MAP : (optstate_kind)tag;
    if (kind == OPTSTATE_NONE) {
        *value = ost_value_new(arena, kind);
    } else if (kind == OPTSTATE_BOOLEAN || kind == OPTSTATE_INT) {
        const uint64_t zigzag = ost_cursor_varint(in);
        const int64_t integer = (int64_t)((zigzag >> 1) ^ (zigzag & 1 ? UINT64_MAX : 0));
        *value = kind == OPTSTATE_INT ? ost_value_int(arena, integer) : ost_value_bool(arena, integer != 0);
    } else if (kind == OPTSTATE_FLOAT) {
        const uint64_t bits = ost_cursor_uint(in, sizeof bits);
        double real;
        memcpy(&real, &bits, sizeof real);
        *value = ost_value_float(arena, real);
    } else if (kind == OPTSTATE_STRING || kind == OPTSTATE_BYTES || kind == OPTSTATE_BIG_INT) {
        const uint64_t size = ost_cursor_varint(in);
        const uint8_t *bytes = ost_cursor_take(in, size);
        *value = ost_value_bytes(arena, kind, bytes, bytes ? size : 0);
    } else if (kind == OPTSTATE_TENSOR) {
        OST_TRY(decode_tensor(arena, in, tensors, depth, value, error));
    } else {
        *value = ost_value_new(arena, kind);
        OST_TRY(decode_items(arena, in, tensors, depth, *value, error));
        (*value)->per_rank = tag == TAG_PER_RANK;
    }
    OST_NEED(*value, error);
    return in->failed ? MALFORMED(error) : OPTSTATE_OK;
}

optstate_status ost_tree_decode(ost_arena *arena, ost_cursor *in, ost_value *tensors, ost_value **value,
                                optstate_error *error) {
    return decode(arena, in, tensors, 0, value, error);
}
