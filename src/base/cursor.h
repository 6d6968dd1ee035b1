/* Bounds-checked reading of untrusted bytes. Past the end every read gives zero or NULL and sets `failed`. */
#ifndef OST_BASE_CURSOR_H
#define OST_BASE_CURSOR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(size_t) == 8, "64-bit little-endian hosts only");

typedef struct ost_cursor {
    const uint8_t *data;
    size_t size;
    size_t position;
    bool failed;
} ost_cursor;

static inline ost_cursor ost_cursor_over(const void *data, size_t size) {
    return (ost_cursor){.data = data, .size = size};
}

static inline size_t ost_cursor_left(const ost_cursor *cursor) {
    return cursor->size - cursor->position;
}

static inline const uint8_t *ost_cursor_take(ost_cursor *cursor, uint64_t size) {
    if (cursor->failed || !cursor->data || size > ost_cursor_left(cursor)) {
        cursor->failed = true;
        return NULL;
    }
    cursor->position += size;
    return cursor->data + (cursor->position - size);
}

/* Little-endian, of 1 to 8 bytes. */
static inline uint64_t ost_cursor_uint(ost_cursor *cursor, size_t width) {
    uint64_t number = 0;
    const uint8_t *bytes = ost_cursor_take(cursor, width);
    if (bytes) {
        memcpy(&number, bytes, width);
    }
    return number;
}

/* Unsigned LEB128. */
static inline uint64_t ost_cursor_varint(ost_cursor *cursor) {
    uint64_t number = 0;
    for (unsigned shift = 0; shift < 64; shift += 7) {
        const uint64_t byte = ost_cursor_uint(cursor, 1);
        number |= (byte & 0x7f) << shift;
        if (byte < 0x80) {
            return number;
        }
    }
    cursor->failed = true;
    return 0;
}

#endif
