#include "base/utf8.h"

#include <stdio.h>

#include "optstate/text.h"

#define LAST_CODE_POINT 0x10ffff
#define REPLACEMENT_CHARACTER 0xfffd

size_t ost_utf8_decode(const char *text, size_t size, uint32_t *code_point) {
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    const uint8_t *bytes = (const uint8_t *)text;
    *code_point = bytes[0];
    if (bytes[0] < 0x80) {
        return 1;
    }
    const size_t length = bytes[0] >= 0xf0 ? 4 : bytes[0] >= 0xe0 ? 3 : 2;
    if (bytes[0] < 0xc0 || bytes[0] >= 0xf8 || length > size) {
        return 0;
    }
    uint32_t decoded = bytes[0] & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80) {
            return 0;
        }
        decoded = decoded << 6 | (bytes[i] & 0x3fU);
    }
    if (decoded < least[length] || decoded > LAST_CODE_POINT) {
        return 0;
    }
    *code_point = decoded;
    return length;
}

size_t ost_utf8_span(const char *text, size_t size, bool with_surrogates) {
    size_t at = 0;
    while (at < size) {
        uint32_t code_point = 0;
        const size_t length = (uint8_t)text[at] < 0x80 ? 1 : ost_utf8_decode(text + at, size - at, &code_point);
        if (length == 0 || (!with_surrogates && ost_is_surrogate(code_point))) {
            break;
        }
        at += length;
    }
    return at;
}

void ost_utf8_append(ost_buffer *out, uint32_t code_point) {
    static const uint8_t lead_bits[] = {0x00, 0xc0, 0xe0, 0xf0};
    if (code_point > LAST_CODE_POINT || ost_is_surrogate(code_point)) {
        code_point = REPLACEMENT_CHARACTER;
    }
    const int trailing = (code_point >= 0x80) + (code_point >= 0x800) + (code_point >= 0x10000);
    ost_buffer_uint(out, lead_bits[trailing] | code_point >> (6 * trailing), 1);
    for (int i = trailing - 1; i >= 0; i--) {
        ost_buffer_uint(out, 0x80 | (code_point >> (6 * i) & 0x3f), 1);
    }
}

size_t optstate_text_escape(const char *text, size_t size, optstate_write_fn write, void *context) {
    size_t characters = 0, written = 0;
    for (size_t at = 0; at < size;) {
        uint32_t code_point = (uint8_t)text[at];
        const size_t length = code_point < 0x80 ? 1 : ost_utf8_decode(text + at, size - at, &code_point);
        if (length && !ost_is_control(code_point) && !ost_is_surrogate(code_point)) {
            characters++;
            at += length;
            continue;
        }
        char escape[16];
        const size_t escape_bytes =
            (size_t)snprintf(escape, sizeof escape, code_point > 0xff ? "\\u%04x" : "\\x%02x", (unsigned)code_point);
        if (write) {
            write(context, text + written, at - written);
            write(context, escape, escape_bytes);
        }
        characters += escape_bytes;
        at += length ? length : 1;
        written = at;
    }
    if (write && written < size) {
        write(context, text + written, size - written);
    }
    return characters;
}
