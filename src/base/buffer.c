#include "base/buffer.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/alloc.h"
#include "base/checked.h"

/* Where the next `size` bytes go, or NULL. */
static char *extend(ost_buffer *buffer, size_t size) {
    if (buffer->failed || size > SIZE_MAX / 4 ||
        !OST_RESERVE(buffer->data, buffer->capacity, OST_MAX(buffer->size + size + 1, 128))) {
        buffer->failed = true;
        return NULL;
    }
    buffer->size += size;
    buffer->data[buffer->size] = '\0';
    return buffer->data + (buffer->size - size);
}

void ost_buffer_append(ost_buffer *buffer, const void *data, size_t size) {
    char *end = extend(buffer, size);
    if (end && size) {
        memcpy(end, data, size);
    }
}

void ost_buffer_text(ost_buffer *buffer, const char *text) {
    ost_buffer_append(buffer, text, strlen(text));
}

void ost_buffer_printf(ost_buffer *buffer, const char *format, ...) {
    char brief[256];
    va_list arguments;
    va_start(arguments, format);
    const size_t size = (size_t)vsnprintf(brief, sizeof brief, format, arguments);
    va_end(arguments);
    if (size < sizeof brief) {
        ost_buffer_append(buffer, brief, size);
        return;
    }
    char *end = extend(buffer, size);
    if (end) {
        va_start(arguments, format);
        vsnprintf(end, size + 1, format, arguments);
        va_end(arguments);
    }
}

void ost_buffer_fill(ost_buffer *buffer, uint8_t byte, size_t count) {
    char *end = extend(buffer, count);
    if (end) {
        memset(end, byte, count);
    }
}

void ost_buffer_uint(ost_buffer *buffer, uint64_t number, size_t width) {
    ost_buffer_append(buffer, &number, width);
}

void ost_buffer_varint(ost_buffer *buffer, uint64_t number) {
    uint8_t bytes[10];
    size_t size = 0;
    for (; number >= 0x80; number >>= 7) {
        bytes[size++] = (uint8_t)(number | 0x80);
    }
    bytes[size++] = (uint8_t)number;
    ost_buffer_append(buffer, bytes, size);
}

void ost_buffer_truncate(ost_buffer *buffer, size_t size) {
    if (size < buffer->size) {
        buffer->size = size;
        buffer->data[size] = '\0';
    }
}

const char *ost_buffer_string(const ost_buffer *buffer) {
    return buffer->data ? buffer->data : "";
}

optstate_status ost_buffer_check(const ost_buffer *buffer, optstate_error *error) {
    return buffer->failed ? OST_NO_MEMORY(error) : OPTSTATE_OK;
}

void ost_buffer_release(ost_buffer *buffer) {
    ost_free(buffer->data);
    *buffer = (ost_buffer){0};
}
