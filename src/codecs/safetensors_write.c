#include <inttypes.h>
#include <string.h>

#include "base/checked.h"
#include "base/utf8.h"
#include "codecs/json.h"
#include "codecs/safetensors.h"

#define LARGEST_ELEMENT_BYTES 16

bool ost_safetensors_has_dtype(optstate_dtype dtype) {
    return dtype != OPTSTATE_C32 && dtype != OPTSTATE_C128;
}

static void write_entry(ost_buffer *header, const ost_tensor *tensor, uint64_t offset) {
    /* F4 counts single values along its last axis, so it needs one. */
    const bool packed = tensor->dtype == OPTSTATE_F4_E2M1X2;
    const bool as_bytes = !ost_safetensors_has_dtype(tensor->dtype) || (packed && tensor->ndim == 0);
    ost_buffer_text(header, ":{\"dtype\":\"");
    ost_buffer_text(header, as_bytes ? "U8" : packed ? "F4" : optstate_dtype_name(tensor->dtype));
    ost_buffer_text(header, "\",\"shape\":[");
    for (int axis = 0; axis < tensor->ndim; axis++) {
        const uint64_t per_element = packed && axis == tensor->ndim - 1 ? 2 : 1;
        ost_buffer_printf(header, "%s%" PRIu64, axis ? "," : "", (uint64_t)tensor->shape[axis] * per_element);
    }
    if (as_bytes) {
        ost_buffer_printf(header, "%s%zu", tensor->ndim ? "," : "", optstate_dtype_bytes(tensor->dtype));
    }
    ost_buffer_printf(header, "],\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}", offset,
                      offset + ost_tensor_bytes(tensor));
}

/* Where the tensors of each element size start. */
static optstate_status lay_out(const ost_value *tensors, uint64_t *starts, optstate_error *error) {
    uint64_t total = 0;
    for (size_t i = 0; i < tensors->count; i++) {
        const ost_tensor *tensor = tensors->items[i]->tensor;
        if (!OST_CHECKED_ADD(total, ost_tensor_bytes(tensor), &total)) {
            return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "the tensors are too large for one file");
        }
        for (size_t smaller = 1; smaller < optstate_dtype_bytes(tensor->dtype); smaller++) {
            starts[smaller] += ost_tensor_bytes(tensor);
        }
    }
    return OPTSTATE_OK;
}

static optstate_status build_header(ost_buffer *header, const ost_value *tensors,
                                    const ost_safetensors_options *options, optstate_error *error) {
    uint64_t offsets[LARGEST_ELEMENT_BYTES + 1] = {0};
    OST_TRY(lay_out(tensors, offsets, error));
    ost_buffer_uint(header, 0, sizeof(uint64_t));
    ost_buffer_text(header, "{");
    if (options->metadata) {
        ost_buffer_text(header, "\"__metadata__\":");
        ost_json_write(header, options->metadata, 0);
    }
    for (size_t i = 0; i < tensors->count; i++) {
        const ost_value *key = tensors->keys[i];
        const ost_tensor *tensor = tensors->items[i]->tensor;
        if (key->kind != OPTSTATE_STRING || !ost_is_utf8(key->text, key->size) ||
            ost_value_is_string(key, "__metadata__")) {
            return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "safetensors cannot hold a tensor named %s",
                            key->kind == OPTSTATE_STRING ? key->text : "by something other than text");
        }
        ost_buffer_text(header, i || options->metadata ? "," : "");
        ost_json_write_string(header, key->text, key->size);
        uint64_t *offset = &offsets[optstate_dtype_bytes(tensor->dtype)];
        write_entry(header, tensor, *offset);
        *offset += ost_tensor_bytes(tensor);
    }
    ost_buffer_text(header, "}");
    const uint64_t alignment = options->alignment ? options->alignment : 8;
    ost_buffer_fill(header, ' ', OST_ROUND_UP(header->size, alignment) - header->size);
    OST_TRY(ost_buffer_check(header, error));
    const uint64_t length = header->size - sizeof length;
    if (length > OST_SAFETENSORS_MAX_HEADER_BYTES) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                        "the safetensors header would take %" PRIu64
                        " bytes, and its readers accept %d; use the "
                        "native format, or leave entries out with --exclude",
                        length, OST_SAFETENSORS_MAX_HEADER_BYTES);
    }
    memcpy(header->data, &length, sizeof length);
    return OPTSTATE_OK;
}

optstate_status ost_safetensors_write(ost_output_file *file, const ost_value *tensors,
                                      const ost_safetensors_options *options, optstate_error *error) {
    const ost_safetensors_options settings = options ? *options : (ost_safetensors_options){0};
    ost_buffer header = {0};
    optstate_status status = build_header(&header, tensors, &settings, error);
    if (status == OPTSTATE_OK) {
        status = ost_output_take(file, &header, error);
    }
    ost_buffer_release(&header);
    OST_TRY(status);
    for (size_t element_bytes = LARGEST_ELEMENT_BYTES; element_bytes > 0; element_bytes /= 2) {
        for (size_t i = 0; i < tensors->count; i++) {
            ost_tensor *tensor = tensors->items[i]->tensor;
            if (optstate_dtype_bytes(tensor->dtype) == element_bytes) {
                OST_TRY(ost_output_tensor(file, tensor, settings.extents ? &settings.extents[i] : NULL, error));
            }
        }
    }
    return OPTSTATE_OK;
}
