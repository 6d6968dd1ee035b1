#include <libdeflate.h>
#include <string.h>

#include "codecs/zip.h"

#define ALIGNMENT 64

enum {
    VERSION_PLAIN = 20,
    VERSION_ZIP64 = 45,
    EARLIEST_DATE = 0x21, /* 1980-01-01, so that equal states give equal files */
    FIELD_PADDING = 0x4246,
    FLAG_DESCRIPTOR = 8,
    DESCRIPTOR_SIGNATURE = 0x08074b50,
    DESCRIPTOR_CRC_AT = 4,
    CENTRAL_CRC_AT = 16,
};

ost_zip_writer ost_zip_writer_start(ost_arena *scratch, ost_output_file *file) {
    return (ost_zip_writer){.scratch = scratch, .file = file, .start = file->size};
}

static bool overflows(uint64_t number) {
    return number >= UINT32_MAX;
}

static void put_clamped(ost_buffer *out, uint64_t number, size_t width) {
    ost_buffer_uint(out, OST_MIN(number, UINT64_MAX >> (64 - 8 * width)), width);
}

/* The fields that a local header and a directory entry have in common, from the version to the name's length. */
static void put_common_fields(ost_buffer *out, const ost_zip_entry *entry) {
    ost_buffer_uint(out, overflows(entry->bytes) || overflows(entry->header_offset) ? VERSION_ZIP64 : VERSION_PLAIN, 2);
    ost_buffer_uint(out, entry->flags, 2);
    ost_buffer_fill(out, 0, 4); /* method and time */
    ost_buffer_uint(out, EARLIEST_DATE, 2);
    ost_buffer_uint(out, entry->crc, 4);
    put_clamped(out, entry->bytes, 4);
    put_clamped(out, entry->bytes, 4);
    ost_buffer_uint(out, strlen(entry->name), 2);
}

static size_t zip64_field_bytes(const ost_zip_entry *entry, bool with_offset) {
    const size_t body = (overflows(entry->bytes) ? 16 : 0) + (with_offset && overflows(entry->header_offset) ? 8 : 0);
    return body ? 4 + body : 0;
}

static void put_zip64_field(ost_buffer *out, const ost_zip_entry *entry, bool with_offset) {
    const size_t size = zip64_field_bytes(entry, with_offset);
    if (size) {
        ost_buffer_uint(out, OST_ZIP_FIELD_ZIP64, 2);
        ost_buffer_uint(out, size - 4, 2);
    }
    if (overflows(entry->bytes)) {
        ost_buffer_uint(out, entry->bytes, 8);
        ost_buffer_uint(out, entry->bytes, 8);
    }
    if (with_offset && overflows(entry->header_offset)) {
        ost_buffer_uint(out, entry->header_offset, 8);
    }
}

/* Appends a local header, and `data` unless it is NULL. */
static optstate_status add_entry(ost_zip_writer *writer, ost_zip_entry entry, const void *data, optstate_error *error) {
    OST_NEED(entry.name && OST_GROW(writer->scratch, writer->entries, writer->capacity, writer->count + 1), error);
    entry.header_offset = writer->file->size - writer->start;
    writer->entries[writer->count++] = entry;

    const size_t fields_bytes = zip64_field_bytes(&entry, false) + 4;
    const uint64_t unpadded_end = writer->file->size + OST_ZIP_LOCAL_BYTES + strlen(entry.name) + fields_bytes;
    const size_t padding = OST_ROUND_UP(unpadded_end, ALIGNMENT) - unpadded_end;
    ost_buffer out = {0};
    ost_buffer_uint(&out, OST_ZIP_LOCAL_SIGNATURE, 4);
    put_common_fields(&out, &entry);
    ost_buffer_uint(&out, fields_bytes + padding, 2);
    ost_buffer_text(&out, entry.name);
    put_zip64_field(&out, &entry, false);
    ost_buffer_uint(&out, FIELD_PADDING, 2);
    ost_buffer_uint(&out, padding, 2);
    ost_buffer_fill(&out, 0, padding);
    if (data) {
        ost_buffer_append(&out, data, entry.bytes);
    }
    const optstate_status status = ost_output_buffer(writer->file, &out, error);
    ost_buffer_release(&out);
    return status;
}

optstate_status ost_zip_add_bytes(ost_zip_writer *writer, const char *name, const void *data, size_t size,
                                  optstate_error *error) {
    const ost_zip_entry entry = {.name = name, .bytes = size, .crc = libdeflate_crc32(0, data, size)};
    return add_entry(writer, entry, data, error);
}

optstate_status ost_zip_take_buffer(ost_zip_writer *writer, const char *name, ost_buffer *buffer,
                                    optstate_error *error) {
    OST_TRY(ost_buffer_check(buffer, error));
    const uint32_t crc = libdeflate_crc32(0, buffer->data, buffer->size);
    OST_TRY(add_entry(writer, (ost_zip_entry){.name = name, .bytes = buffer->size, .crc = crc}, NULL, error));
    return ost_output_take(writer->file, buffer, error);
}

/* A tensor's CRC is known only once it is written, so it follows in a descriptor, as in PyTorch's own files. */
static optstate_status add_descriptor(ost_zip_writer *writer, const ost_zip_entry *entry, optstate_error *error) {
    const uint64_t at = writer->file->size;
    ost_buffer out = {0};
    ost_buffer_uint(&out, DESCRIPTOR_SIGNATURE, 4);
    ost_buffer_uint(&out, 0, 4);
    ost_buffer_uint(&out, entry->bytes, overflows(entry->bytes) ? 8 : 4);
    ost_buffer_uint(&out, entry->bytes, overflows(entry->bytes) ? 8 : 4);
    const optstate_status status = ost_output_buffer(writer->file, &out, error);
    ost_buffer_release(&out);
    OST_TRY(status);
    return ost_output_crc32_at(writer->file, entry->extent, at + DESCRIPTOR_CRC_AT, error);
}

optstate_status ost_zip_add_tensor(ost_zip_writer *writer, const char *name, ost_tensor *tensor,
                                   optstate_error *error) {
    const ost_zip_entry added = {
        .name = name, .bytes = ost_tensor_bytes(tensor), .flags = tensor->elems ? FLAG_DESCRIPTOR : 0};
    OST_TRY(add_entry(writer, added, NULL, error));
    if (!tensor->elems) {
        return OPTSTATE_OK;
    }
    ost_zip_entry *entry = &writer->entries[writer->count - 1];
    OST_TRY(ost_output_tensor(writer->file, tensor, &entry->extent, error));
    return add_descriptor(writer, entry, error);
}

static void put_central_entry(ost_buffer *out, const ost_zip_entry *entry) {
    ost_buffer_uint(out, OST_ZIP_CENTRAL_SIGNATURE, 4);
    ost_buffer_uint(out, VERSION_ZIP64, 2);
    put_common_fields(out, entry);
    ost_buffer_uint(out, zip64_field_bytes(entry, true), 2);
    ost_buffer_fill(out, 0, 10); /* comment, disk and file attributes */
    put_clamped(out, entry->header_offset, 4);
    ost_buffer_text(out, entry->name);
    put_zip64_field(out, entry, true);
}

/* `out` holds the directory, which starts at `offset`. */
static void put_end_records(ost_buffer *out, uint64_t count, uint64_t offset) {
    const uint64_t bytes = out->size;
    if (count >= UINT16_MAX || overflows(offset + bytes)) {
        ost_buffer_uint(out, OST_ZIP_END64_SIGNATURE, 4);
        ost_buffer_uint(out, OST_ZIP_END64_BYTES - 12, 8);
        ost_buffer_uint(out, VERSION_ZIP64, 2);
        ost_buffer_uint(out, VERSION_ZIP64, 2);
        ost_buffer_fill(out, 0, 8); /* disks */
        ost_buffer_uint(out, count, 8);
        ost_buffer_uint(out, count, 8);
        ost_buffer_uint(out, bytes, 8);
        ost_buffer_uint(out, offset, 8);

        ost_buffer_uint(out, OST_ZIP_LOCATOR_SIGNATURE, 4);
        ost_buffer_uint(out, 0, 4); /* disk */
        ost_buffer_uint(out, offset + bytes, 8);
        ost_buffer_uint(out, 1, 4); /* of one */
    }
    ost_buffer_uint(out, OST_ZIP_END_SIGNATURE, 4);
    ost_buffer_fill(out, 0, 4); /* disks */
    put_clamped(out, count, 2);
    put_clamped(out, count, 2);
    put_clamped(out, bytes, 4);
    put_clamped(out, offset, 4);
    ost_buffer_uint(out, 0, 2); /* comment */
}

optstate_status ost_zip_finish(ost_zip_writer *writer, optstate_error *error) {
    uint64_t at = writer->file->size;
    ost_buffer out = {0};
    for (size_t i = 0; i < writer->count; i++) {
        put_central_entry(&out, &writer->entries[i]);
    }
    put_end_records(&out, writer->count, at - writer->start);
    optstate_status status = ost_output_take(writer->file, &out, error);
    ost_buffer_release(&out);
    for (size_t i = 0; i < writer->count && status == OPTSTATE_OK; i++) {
        const ost_zip_entry *entry = &writer->entries[i];
        if (entry->extent) {
            status = ost_output_crc32_at(writer->file, entry->extent, at + CENTRAL_CRC_AT, error);
        }
        at += OST_ZIP_CENTRAL_BYTES + strlen(entry->name) + zip64_field_bytes(entry, true);
    }
    return status;
}
