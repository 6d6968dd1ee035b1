#include <stdio.h>
#include <string.h>

#include "base/python_class.h"
#include "codecs/json.h"
#include "codecs/pickle_opcodes.h"
#include "codecs/pickle_writer.h"
#include "codecs/torch_tensors.h"
#include "codecs/zip.h"

#define FOLDER "archive/"
#define OTHER_ENTRIES 4 /* beside the storages */

ost_value *ost_torch_dtype_object(ost_arena *arena, optstate_dtype dtype) {
    return ost_value_object(arena, "torch", optstate_dtype_torch_name(dtype), "global");
}

ost_value *ost_torch_size_object(ost_arena *arena, int ndim, const int64_t *shape) {
    return ost_object_call(arena, "torch", "Size", ost_value_ints(arena, OPTSTATE_TUPLE, shape, (size_t)ndim));
}

/* The pickler's context is a map from each tensor to itself. Its place there is its storage's key. */
static optstate_status put_storage(ost_pickler *pickler, ost_tensor *tensor, const char *typed, optstate_error *error) {
    ost_arena *arena = &pickler->arena;
    ost_value *stored = ost_value_tensor(arena, tensor);
    OST_NEED(ost_map_put(arena, pickler->context, stored, stored), error);
    char key[16];
    snprintf(key, sizeof key, "%d", (int)ost_map_index(pickler->context, stored));
    ost_pickler_opcode(pickler, PICKLE_MARK);
    ost_pickler_string(pickler, "storage");
    ost_pickler_global(pickler, typed ? "torch" : "torch.storage", typed ? typed : "UntypedStorage");
    ost_pickler_string(pickler, key);
    ost_pickler_string(pickler, "cpu");
    ost_pickler_int(pickler, typed ? tensor->elems : (int64_t)ost_tensor_bytes(tensor));
    ost_buffer_append(&pickler->out, (uint8_t[]){PICKLE_TUPLE, PICKLE_BINPERSID}, 2);
    return OPTSTATE_OK;
}

static optstate_status put_dense(ost_pickler *pickler, ost_tensor *tensor, optstate_error *error) {
    const bool is_typed = ost_torch_storage_class(tensor->dtype) != NULL;
    int64_t strides[OPTSTATE_MAX_DIMS];
    ost_row_major_strides(tensor->ndim, tensor->shape, strides);
    ost_pickler_global(pickler, "torch._utils", is_typed ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3");
    /* (storage, offset, size, stride, requires_grad, hooks[, dtype]) */
    ost_pickler_opcode(pickler, PICKLE_MARK);
    OST_TRY(put_storage(pickler, tensor, ost_torch_storage_class(tensor->dtype), error));
    ost_pickler_int(pickler, 0);
    ost_pickler_dims(pickler, tensor->ndim, tensor->shape);
    ost_pickler_dims(pickler, tensor->ndim, strides);
    ost_pickler_opcode(pickler, PICKLE_NEWFALSE);
    ost_pickler_global(pickler, "collections", "OrderedDict");
    ost_buffer_append(&pickler->out, (uint8_t[]){PICKLE_EMPTY_TUPLE, PICKLE_REDUCE}, 2);
    if (!is_typed) {
        ost_pickler_global(pickler, "torch", optstate_dtype_torch_name(tensor->dtype));
    }
    ost_buffer_append(&pickler->out, (uint8_t[]){PICKLE_TUPLE, PICKLE_REDUCE}, 2);
    return OPTSTATE_OK;
}

static optstate_status add_record(ost_zip_writer *zip, const ost_value *record, optstate_error *error) {
    ost_buffer text = {0};
    ost_json_write(&text, record, 0);
    optstate_status status = ost_buffer_check(&text, error);
    if (status == OPTSTATE_OK) {
        status = ost_zip_add_bytes(zip, FOLDER OST_TORCH_RECORD_ENTRY, text.data, text.size, error);
    }
    ost_buffer_release(&text);
    return status;
}

static optstate_status put_tensor(ost_pickler *pickler, const ost_value *value, optstate_error *error) {
    ost_tensor *tensor = value->tensor;
    if (ost_attribute(tensor, OST_ATTR_NUMPY)) {
        return ost_pickler_array(pickler, tensor, error);
    }
    if (value->python_class == OST_CLASS_STORAGE) {
        return put_storage(pickler, tensor, ost_torch_storage_class(tensor->dtype), error);
    }
    if (value->python_class >= OST_CLASS_QINT8_STORAGE && value->python_class <= OST_CLASS_QUINT2_STORAGE) {
        return put_storage(pickler, tensor, ost_class_name(value->python_class), error);
    }
    if (value->python_class != OST_CLASS_PARAMETER && value->python_class != OST_CLASS_FROZEN_PARAMETER) {
        return put_dense(pickler, tensor, error);
    }
    /* (tensor, requires_grad, hooks) */
    ost_pickler_global(pickler, "torch._utils", "_rebuild_parameter");
    OST_TRY(put_dense(pickler, tensor, error));
    ost_pickler_opcode(pickler, value->python_class == OST_CLASS_PARAMETER ? PICKLE_NEWTRUE : PICKLE_NEWFALSE);
    ost_pickler_global(pickler, "collections", "OrderedDict");
    ost_buffer_append(&pickler->out, (uint8_t[]){PICKLE_EMPTY_TUPLE, PICKLE_REDUCE, PICKLE_TUPLE3, PICKLE_REDUCE}, 4);
    return OPTSTATE_OK;
}

static optstate_status write_archive(ost_pickler *pickler, ost_output_file *file, const ost_value *root,
                                     const ost_value *record, optstate_error *error) {
    ost_value *tensors = ost_value_new(&pickler->arena, OPTSTATE_MAP);
    OST_NEED(pickler->context = tensors, error);
    OST_TRY(ost_pickler_dump(pickler, root, error));
    ost_zip_writer zip = ost_zip_writer_start(&pickler->arena, file);
    OST_NEED(OST_GROW(zip.scratch, zip.entries, zip.capacity, tensors->count + OTHER_ENTRIES), error);
    OST_TRY(ost_zip_take_buffer(&zip, FOLDER "data.pkl", &pickler->out, error));
    OST_TRY(ost_zip_add_bytes(&zip, FOLDER "byteorder", "little", strlen("little"), error));
    for (size_t i = 0; i < tensors->count; i++) {
        const char *name = ost_arena_printf(&pickler->arena, FOLDER "data/%zu", i);
        OST_TRY(ost_zip_add_tensor(&zip, name, tensors->items[i]->tensor, error));
    }
    OST_TRY(ost_zip_add_bytes(&zip, FOLDER "version", "3\n", 2, error));
    OST_TRY(record ? add_record(&zip, record, error) : OPTSTATE_OK);
    return ost_zip_finish(&zip, error);
}

optstate_status ost_torch_write(ost_output_file *file, const ost_value *root, optstate_error *error) {
    return ost_torch_write_recorded(file, root, NULL, error);
}

optstate_status ost_torch_write_recorded(ost_output_file *file, const ost_value *root, const ost_value *record,
                                         optstate_error *error) {
    ost_pickler pickler = {.protocol = 2, .put_tensor = put_tensor};
    const optstate_status status = write_archive(&pickler, file, root, record, error);
    ost_pickler_release(&pickler);
    return status;
}
