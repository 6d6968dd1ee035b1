/* Bytes built up on the heap. Start from {0}. Once memory runs out appends do nothing, so check once, at the end. */
#ifndef OST_BASE_BUFFER_H
#define OST_BASE_BUFFER_H

#include "base/error.h"

typedef struct ost_buffer {
    char *data; /* followed by a zero byte; NULL before the first append */
    size_t size;
    size_t capacity;
    bool failed;
} ost_buffer;

void ost_buffer_append(ost_buffer *buffer, const void *data, size_t size);
void ost_buffer_text(ost_buffer *buffer, const char *text);
OST_PRINTF(2) void ost_buffer_printf(ost_buffer *buffer, const char *format, ...);
void ost_buffer_fill(ost_buffer *buffer, uint8_t byte, size_t count);
/* The low `width` bytes of `number`, little-endian. */
void ost_buffer_uint(ost_buffer *buffer, uint64_t number, size_t width);
/* Unsigned LEB128. */
void ost_buffer_varint(ost_buffer *buffer, uint64_t number);
void ost_buffer_truncate(ost_buffer *buffer, size_t size);
/* Never NULL. */
const char *ost_buffer_string(const ost_buffer *buffer);
OST_FALLIBLE ost_buffer_check(const ost_buffer *buffer, optstate_error *error);
void ost_buffer_release(ost_buffer *buffer);

#endif
