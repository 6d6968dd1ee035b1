/* Writes only opcodes that PyTorch's weights-only loader knows, where the protocol is 2. */
#include <string.h>

#include "base/alloc.h"
#include "base/names.h"
#include "base/utf8.h"
#include "codecs/pickle_bytes.h"
#include "codecs/pickle_graph.h"
#include "codecs/pickle_opcodes.h"
#include "codecs/pickle_writer.h"
#include "kernels/cast.h"
#include "state/transfer.h"

/* NumPy 2 still reads the module name of NumPy 1. */
#define NUMPY_MODULE "numpy.core.multiarray"

static optstate_status put_value(ost_pickler *pickler, const ost_value *value, optstate_error *error);

void ost_pickler_opcode(ost_pickler *pickler, uint8_t opcode) {
    ost_buffer_uint(&pickler->out, opcode, 1);
}

static void put_with_operand(ost_pickler *pickler, uint8_t opcode, uint64_t operand, size_t width) {
    ost_pickler_opcode(pickler, opcode);
    ost_buffer_uint(&pickler->out, operand, width);
}

static void put_sized(ost_pickler *pickler, uint8_t opcode, size_t width, const void *data, size_t size) {
    put_with_operand(pickler, opcode, size, width);
    ost_buffer_append(&pickler->out, data, size);
}

void ost_pickler_int(ost_pickler *pickler, int64_t integer) {
    if (integer >= 0 && integer <= UINT8_MAX) {
        put_with_operand(pickler, PICKLE_BININT1, (uint64_t)integer, 1);
    } else if (integer >= INT32_MIN && integer <= INT32_MAX) {
        put_with_operand(pickler, PICKLE_BININT, (uint64_t)integer, 4);
    } else {
        put_sized(pickler, PICKLE_LONG1, 1, &integer, sizeof integer);
    }
}

void ost_pickler_string(ost_pickler *pickler, const char *text) {
    put_sized(pickler, PICKLE_BINUNICODE, 4, text, strlen(text));
}

void ost_pickler_dims(ost_pickler *pickler, int ndim, const int64_t *dims) {
    ost_pickler_opcode(pickler, PICKLE_MARK);
    for (int axis = 0; axis < ndim; axis++) {
        ost_pickler_int(pickler, dims[axis]);
    }
    ost_pickler_opcode(pickler, PICKLE_TUPLE);
}

void ost_pickler_global(ost_pickler *pickler, const char *module, const char *name) {
    ost_buffer *out = &pickler->out;
    const size_t start = out->size;
    ost_pickler_opcode(pickler, PICKLE_GLOBAL);
    ost_buffer_text(out, module);
    ost_buffer_text(out, "\n");
    ost_buffer_text(out, name);
    ost_buffer_text(out, "\n");
    if (out->failed) {
        return;
    }
    const ost_value *known = ost_map_get(pickler->globals, out->data + start);
    if (known) {
        ost_buffer_truncate(out, start);
        put_with_operand(pickler, PICKLE_BINGET, (uint64_t)known->integer, 1);
        return;
    }
    const size_t place = pickler->globals->count;
    if (place <= UINT8_MAX) {
        out->failed = !ost_map_set(&pickler->arena, pickler->globals, out->data + start,
                                   ost_value_int(&pickler->arena, (int64_t)place));
        put_with_operand(pickler, PICKLE_BINPUT, place, 1);
    }
}

static void put_bytes(ost_pickler *pickler, const void *data, size_t size) {
    if (pickler->protocol > 2) {
        put_sized(pickler, PICKLE_BINBYTES, 4, data, size);
        return;
    }
    ost_buffer text = {0};
    ost_pickle_bytes_encode(&text, data, size);
    ost_pickler_global(pickler, "_codecs", "encode");
    put_sized(pickler, PICKLE_BINUNICODE, 4, ost_buffer_string(&text), text.size);
    ost_pickler_string(pickler, "latin1");
    ost_pickler_opcode(pickler, PICKLE_TUPLE2);
    ost_pickler_opcode(pickler, PICKLE_REDUCE);
    pickler->out.failed |= text.failed;
    ost_buffer_release(&text);
}

static optstate_status put_text(ost_pickler *pickler, const ost_value *value, optstate_error *error) {
    if (value->size > INT32_MAX) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "a value of %zu bytes is too large for a pickle", value->size);
    }
    if (value->kind == OPTSTATE_BYTES) {
        put_bytes(pickler, value->text, value->size);
    } else if (value->kind == OPTSTATE_BIG_INT) {
        const bool is_short = value->size <= UINT8_MAX;
        put_sized(pickler, is_short ? PICKLE_LONG1 : PICKLE_LONG4, is_short ? 1 : 4, value->text, value->size);
    } else if (ost_is_utf8_with_surrogates(value->text, value->size)) {
        put_sized(pickler, PICKLE_BINUNICODE, 4, value->text, value->size);
    } else {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "a pickle cannot hold a string that is not UTF-8");
    }
    return OPTSTATE_OK;
}

static optstate_status put_item(ost_pickler *pickler, const ost_value *container, size_t index, optstate_error *error) {
    const bool is_keyed = ost_value_has_keys(container);
    if (is_keyed || container->kind == OPTSTATE_SET) {
        pickler->hashed_depth++;
        OST_TRY(put_value(pickler, is_keyed ? container->keys[index] : container->items[index], error));
        pickler->hashed_depth--;
    }
    if (container->kind == OPTSTATE_SET) {
        return OPTSTATE_OK;
    }
    const int named = pickler->path_length;
    if (container->kind == OPTSTATE_MAP && named + 1 == pickler->depth && named < OST_PICKLER_NAMED_KEYS) {
        pickler->path[pickler->path_length++] = container->keys[index];
    }
    OST_TRY(put_value(pickler, container->items[index], error));
    pickler->path_length = named;
    return OPTSTATE_OK;
}

/* The container's items, with its keys if it has any, after a mark and before `opcode`. NULL has none. */
static optstate_status put_items(ost_pickler *pickler, const ost_value *container, uint8_t opcode,
                                 optstate_error *error) {
    const size_t count = ost_value_count(container);
    const size_t batch = opcode == PICKLE_TUPLE ? count : OST_PICKLER_BATCH;
    if (batch > OST_PICKLE_MAX_STACK / 2) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "a tuple of %zu items is too long for a pickle", count);
    }
    if (!count && opcode == PICKLE_TUPLE) {
        ost_pickler_opcode(pickler, PICKLE_EMPTY_TUPLE);
    }
    for (size_t i = 0; i < count;) {
        ost_pickler_opcode(pickler, PICKLE_MARK);
        for (const size_t end = OST_MIN(count, i + batch); i < end; i++) {
            OST_TRY(put_item(pickler, container, i, error));
        }
        ost_pickler_opcode(pickler, opcode);
    }
    return OPTSTATE_OK;
}

/* Protocol 2 reaches a nested class, "Outer.Inner", through getattr. */
static optstate_status put_class(ost_pickler *pickler, const char *module, const char *name, optstate_error *error) {
    if (pickler->protocol > 2 || !strchr(name, '.')) {
        ost_pickler_global(pickler, module, name);
        return OPTSTATE_OK;
    }
    char *rest = ost_arena_strdup(&pickler->arena, name);
    OST_NEED(rest, error);
    for (const char *dot = strchr(name, '.'); dot; dot = strchr(dot + 1, '.')) {
        ost_pickler_global(pickler, "builtins", "getattr");
    }
    ost_pickler_global(pickler, module, strsep(&rest, "."));
    while (rest) {
        ost_pickler_string(pickler, strsep(&rest, "."));
        ost_pickler_opcode(pickler, PICKLE_TUPLE2);
        ost_pickler_opcode(pickler, PICKLE_REDUCE);
    }
    return OPTSTATE_OK;
}

static bool is_name(const char *text) {
    return text && *text && !strchr(text, '\n');
}

/* Whether the object could be rebuilt: it is well formed, and no reference was cut from it. */
static bool can_be_live(const ost_value *object) {
    const ost_value *args = ost_map_get(object, "args");
    const ost_value *items = ost_map_get(object, "items");
    const ost_value *entries = ost_map_get(object, "entries");
    return is_name(ost_value_as_string(ost_map_get(object, "module"))) &&
           is_name(ost_value_as_string(ost_map_get(object, "name"))) && (!args || ost_value_is_sequence(args)) &&
           (!items || ost_value_is_sequence(items)) && (!entries || entries->kind == OPTSTATE_MAP) &&
           !ost_object_is(object, "optstate", "BackReference");
}

static optstate_status put_object(ost_pickler *pickler, const ost_value *object, optstate_error *error) {
    if (pickler->keeps_object && !pickler->keeps_object(object)) {
        ost_pickler_opcode(pickler, PICKLE_EMPTY_DICT);
        ost_pickler_string(pickler, OST_PICKLE_OBJECT_MARK);
        ost_pickler_opcode(pickler, PICKLE_NEWTRUE);
        ost_pickler_opcode(pickler, PICKLE_SETITEM);
        return put_items(pickler, object, PICKLE_SETITEMS, error);
    }
    if (!can_be_live(object)) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                        "it holds an object that refers back to its owner or is malformed, and cannot be rebuilt");
    }
    const ost_value *call = ost_map_get(object, "call");
    const ost_value *state = ost_map_get(object, "state");
    OST_TRY(put_class(pickler, ost_map_get(object, "module")->text, ost_map_get(object, "name")->text, error));
    if (ost_value_is_string(call, "global")) {
        return OPTSTATE_OK;
    }
    pickler->depth++; /* the parts below are containers of their own */
    OST_TRY(put_items(pickler, ost_map_get(object, "args"), PICKLE_TUPLE, error));
    ost_pickler_opcode(pickler, ost_value_is_string(call, "new") ? PICKLE_NEWOBJ : PICKLE_REDUCE);
    OST_TRY(put_items(pickler, ost_map_get(object, "items"), PICKLE_APPENDS, error));
    OST_TRY(put_items(pickler, ost_map_get(object, "entries"), PICKLE_SETITEMS, error));
    pickler->depth--;
    if (state) {
        OST_TRY(put_value(pickler, state, error));
        ost_pickler_opcode(pickler, PICKLE_BUILD);
    }
    return OPTSTATE_OK;
}

/* The places of the memo that take one byte are the globals'. */
static optstate_status put_shared(ost_pickler *pickler, const ost_value *object, optstate_error *error) {
    ost_arena *arena = &pickler->arena;
    const ost_value *known = ost_map_get_int(pickler->shared, (intptr_t)object);
    if (known) {
        put_with_operand(pickler, PICKLE_LONG_BINGET, (uint64_t)known->integer, 4);
        return OPTSTATE_OK;
    }
    OST_TRY(put_object(pickler, object, error));
    const int64_t place = UINT8_MAX + 1 + (int64_t)ost_value_count(pickler->shared);
    pickler->shared = pickler->shared ? pickler->shared : ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(ost_map_put(arena, pickler->shared, ost_value_int(arena, (intptr_t)object), ost_value_int(arena, place)),
             error);
    put_with_operand(pickler, PICKLE_LONG_BINPUT, (uint64_t)place, 4);
    return OPTSTATE_OK;
}

static void put_builtin(ost_pickler *pickler, const char *name) {
    ost_pickler_global(pickler, pickler->protocol > 2 ? "builtins" : "__builtin__", name);
}

static void end_call_of_one(ost_pickler *pickler) {
    ost_buffer_append(&pickler->out, (uint8_t[]){PICKLE_TUPLE1, PICKLE_REDUCE}, 2);
}

static optstate_status put_set(ost_pickler *pickler, const ost_value *set, optstate_error *error) {
    put_builtin(pickler, set->python_class == OST_CLASS_FROZEN_SET || pickler->hashed_depth ? "frozenset" : "set");
    ost_pickler_opcode(pickler, PICKLE_EMPTY_LIST);
    OST_TRY(put_items(pickler, set, PICKLE_APPENDS, error));
    end_call_of_one(pickler);
    return OPTSTATE_OK;
}

static optstate_status put_map(ost_pickler *pickler, const ost_value *map, optstate_error *error) {
    const ost_value *factory = ost_value_factory(map);
    if (factory) {
        ost_pickler_global(pickler, "collections", "defaultdict");
        OST_TRY(put_value(pickler, factory, error));
        end_call_of_one(pickler);
    } else if (map->python_class == OST_CLASS_ORDERED_DICT) {
        ost_pickler_global(pickler, "collections", "OrderedDict");
        ost_buffer_append(&pickler->out, (uint8_t[]){PICKLE_EMPTY_TUPLE, PICKLE_REDUCE}, 2);
    } else {
        ost_pickler_opcode(pickler, PICKLE_EMPTY_DICT);
    }
    return put_items(pickler, map, PICKLE_SETITEMS, error);
}

static void put_numpy_dtype(ost_pickler *pickler, const char *code, size_t bytes) {
    ost_pickler_global(pickler, "numpy", "dtype");
    ost_pickler_string(pickler, code);
    ost_buffer_append(&pickler->out, (uint8_t[]){PICKLE_NEWFALSE, PICKLE_NEWTRUE, PICKLE_TUPLE3, PICKLE_REDUCE}, 4);
    /* (version, byte order, subarray, names, fields, size, alignment, flags) */
    ost_pickler_opcode(pickler, PICKLE_MARK);
    ost_pickler_int(pickler, 3);
    ost_pickler_string(pickler, bytes == 1 ? "|" : "<");
    ost_buffer_fill(&pickler->out, PICKLE_NONE, 3);
    ost_pickler_int(pickler, -1);
    ost_pickler_int(pickler, -1);
    ost_pickler_int(pickler, 0);
    ost_buffer_append(&pickler->out, (uint8_t[]){PICKLE_TUPLE, PICKLE_BUILD}, 2);
}

static void put_numpy_scalar(ost_pickler *pickler, const ost_value *number) {
    const optstate_dtype dtype = (optstate_dtype)(number->python_class - OST_CLASS_NUMPY_SCALAR);
    int64_t bits = 0;
    if (number->kind == OPTSTATE_FLOAT) {
        ost_cast(&bits, dtype, &number->real, OPTSTATE_F64, 1);
    } else {
        memcpy(&bits, number->kind == OPTSTATE_BIG_INT ? (const void *)number->text : &number->integer, sizeof bits);
    }
    ost_pickler_global(pickler, NUMPY_MODULE, "scalar");
    put_numpy_dtype(pickler, ost_numpy_dtype_code(dtype), optstate_dtype_bytes(dtype));
    put_bytes(pickler, &bits, optstate_dtype_bytes(dtype));
    ost_buffer_append(&pickler->out, (uint8_t[]){PICKLE_TUPLE2, PICKLE_REDUCE}, 2);
}

static optstate_status put_plain(ost_pickler *pickler, const ost_value *value, optstate_error *error) {
    uint64_t bits = 0;
    switch (value->kind) {
    case OPTSTATE_NONE:
        ost_pickler_opcode(pickler, PICKLE_NONE);
        return OPTSTATE_OK;
    case OPTSTATE_BOOLEAN:
        ost_pickler_opcode(pickler, value->integer ? PICKLE_NEWTRUE : PICKLE_NEWFALSE);
        return OPTSTATE_OK;
    case OPTSTATE_INT:
        ost_pickler_int(pickler, value->integer);
        return OPTSTATE_OK;
    case OPTSTATE_FLOAT:
        memcpy(&bits, &value->real, sizeof bits);
        put_with_operand(pickler, PICKLE_BINFLOAT, __builtin_bswap64(bits), sizeof bits);
        return OPTSTATE_OK;
    case OPTSTATE_LIST:
        ost_pickler_opcode(pickler, PICKLE_EMPTY_LIST);
        return put_items(pickler, value, PICKLE_APPENDS, error);
    case OPTSTATE_TUPLE:
        return put_items(pickler, value, PICKLE_TUPLE, error);
    case OPTSTATE_SET:
        return put_set(pickler, value, error);
    case OPTSTATE_MAP:
        return put_map(pickler, value, error);
    case OPTSTATE_OBJECT:
        return (ost_map_get(value, OST_PICKLE_SHARED) ? put_shared : put_object)(pickler, value, error);
    case OPTSTATE_TENSOR:
        return pickler->put_tensor(pickler, value, error);
    default:
        return put_text(pickler, value, error);
    }
}

/* Starts the call of a class that takes the plain value, if `value` has such a class. */
static bool start_wrapper(ost_pickler *pickler, const ost_value *value) {
    switch (value->python_class) {
    case OST_CLASS_COUNTER:
        ost_pickler_global(pickler, "collections", "Counter");
        return true;
    case OST_CLASS_TORCH_SIZE:
        ost_pickler_global(pickler, "torch", "Size");
        return true;
    case OST_CLASS_BYTE_ARRAY:
        put_builtin(pickler, "bytearray");
        return true;
    default:
        return false;
    }
}

static optstate_status put_value(ost_pickler *pickler, const ost_value *value, optstate_error *error) {
    const bool is_branch = value->kind >= OPTSTATE_LIST || value->kind == OPTSTATE_BYTES || value->python_class;
    if (is_branch && pickler->depth + (value->kind == OPTSTATE_OBJECT) >= OST_PICKLE_MAX_DEPTH) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "it nests deeper than the %d levels that a pickle may have",
                        OST_PICKLE_MAX_DEPTH);
    }
    if (value->python_class >= OST_CLASS_NUMPY_SCALAR) {
        put_numpy_scalar(pickler, value);
        return OPTSTATE_OK;
    }
    const bool is_wrapped = start_wrapper(pickler, value);
    pickler->depth++;
    OST_TRY(put_plain(pickler, value, error));
    pickler->depth--;
    if (is_wrapped) {
        end_call_of_one(pickler);
    }
    return OPTSTATE_OK;
}

static void blame_entry(const ost_pickler *pickler, optstate_error *error) {
    ost_buffer name = {0};
    for (int i = 0; i < pickler->path_length; i++) {
        ost_buffer_text(&name, i ? "/" : "");
        ost_name_append_key(&name, pickler->path[i]);
    }
    if (name.size) {
        ost_error_prefix(error, "%.200s", ost_buffer_string(&name));
    }
    ost_error_append(error, ". Leave it out with --exclude, or write the native format");
    ost_buffer_release(&name);
}

optstate_status ost_pickler_start(ost_pickler *pickler, optstate_error *error) {
    OST_NEED(pickler->globals = ost_value_new(&pickler->arena, OPTSTATE_MAP), error);
    put_with_operand(pickler, PICKLE_PROTO, (uint64_t)pickler->protocol, 1);
    return OPTSTATE_OK;
}

optstate_status ost_pickler_value(ost_pickler *pickler, const ost_value *value, optstate_error *error) {
    const optstate_status status = put_value(pickler, value, error);
    if (status == OPTSTATE_UNSUPPORTED) {
        blame_entry(pickler, error);
    }
    return status;
}

optstate_status ost_pickler_dump(ost_pickler *pickler, const ost_value *root, optstate_error *error) {
    OST_NEED(root, error);
    OST_TRY(ost_pickler_start(pickler, error));
    OST_TRY(ost_pickler_value(pickler, root, error));
    ost_pickler_opcode(pickler, PICKLE_STOP);
    return ost_buffer_check(&pickler->out, error);
}

void ost_pickler_release(ost_pickler *pickler) {
    ost_buffer_release(&pickler->out);
    ost_arena_release(&pickler->arena);
}

/* All of an array but its bytes and the two opcodes after them. */
static optstate_status start_array(ost_pickler *pickler, const ost_tensor *tensor, optstate_dtype dtype,
                                   optstate_error *error) {
    const char *code = ost_numpy_dtype_code(dtype);
    if (!code) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "NumPy has no type for a tensor of %s",
                        optstate_dtype_torch_name(tensor->dtype));
    }
    ost_pickler_global(pickler, NUMPY_MODULE, "_reconstruct");
    ost_pickler_global(pickler, "numpy", "ndarray");
    ost_pickler_dims(pickler, 1, (int64_t[]){0});
    put_bytes(pickler, "b", 1);
    ost_buffer_append(&pickler->out, (uint8_t[]){PICKLE_TUPLE3, PICKLE_REDUCE, PICKLE_MARK}, 3);
    /* (version, shape, dtype, Fortran order, bytes) */
    ost_pickler_int(pickler, 1);
    ost_pickler_dims(pickler, tensor->ndim, tensor->shape);
    put_numpy_dtype(pickler, code, optstate_dtype_bytes(tensor->dtype));
    ost_pickler_opcode(pickler, PICKLE_NEWFALSE);
    return OPTSTATE_OK;
}

optstate_status ost_pickler_array(ost_pickler *pickler, ost_tensor *tensor, optstate_error *error) {
    const uint64_t size = ost_tensor_bytes(tensor);
    if (size > INT32_MAX / 2) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "a NumPy array of over 1 GiB is too large for a pickle");
    }
    OST_TRY(start_array(pickler, tensor, tensor->dtype, error));
    const ost_tensor *sealed = tensor;
    OST_TRY(ost_tensor_sealed_copy(&pickler->arena, &sealed, error));
    void *elements = ost_calloc(size + 1, 1);
    OST_NEED(elements, error);
    const optstate_status status =
        size ? ost_tensor_peek(&pickler->arena, (ost_tensor *)sealed, 0, tensor->elems, tensor->dtype, elements, error)
             : OPTSTATE_OK;
    put_bytes(pickler, elements, size);
    ost_buffer_append(&pickler->out, (uint8_t[]){PICKLE_TUPLE, PICKLE_BUILD}, 2);
    ost_free(elements);
    return status;
}

static optstate_status put_numpy_array(ost_pickler *pickler, const ost_value *value, optstate_error *error) {
    ost_output_file *file = pickler->context;
    ost_tensor *tensor = value->tensor;
    OST_TRY(start_array(pickler, tensor, tensor->dtype == OPTSTATE_BF16 ? OPTSTATE_U16 : tensor->dtype, error));
    put_with_operand(pickler, PICKLE_BINBYTES8, ost_tensor_bytes(tensor), 8);
    OST_TRY(ost_output_buffer(file, &pickler->out, error));
    ost_buffer_truncate(&pickler->out, 0);
    ost_buffer_append(&pickler->out, (uint8_t[]){PICKLE_TUPLE, PICKLE_BUILD}, 2);
    return ost_output_tensor(file, tensor, NULL, error);
}

optstate_status ost_pickle_write(ost_output_file *file, const ost_value *root, optstate_error *error) {
    ost_pickler pickler = {.protocol = 4, .put_tensor = put_numpy_array, .context = file};
    optstate_status status = ost_pickler_dump(&pickler, root, error);
    if (status == OPTSTATE_OK) {
        status = ost_output_take(file, &pickler.out, error);
    }
    ost_pickler_release(&pickler);
    return status;
}
