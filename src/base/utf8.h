/* UTF-8. */
#ifndef OST_BASE_UTF8_H
#define OST_BASE_UTF8_H

#include "base/buffer.h"

/* The length of the character at the start of `text`, or 0 if there is none. `size` is at least 1. A lone surrogate
 * counts as one, since Python's strings may hold it. */
size_t ost_utf8_decode(const char *text, size_t size, uint32_t *code_point);
/* How many bytes at the start of `text` are UTF-8. */
size_t ost_utf8_span(const char *text, size_t size, bool with_surrogates);
/* A surrogate becomes U+FFFD. */
void ost_utf8_append(ost_buffer *out, uint32_t code_point);

static inline bool ost_is_utf8(const char *text, size_t size) {
    return ost_utf8_span(text, size, false) == size;
}
/* As Python has it in pickles. */
static inline bool ost_is_utf8_with_surrogates(const char *text, size_t size) {
    return ost_utf8_span(text, size, true) == size;
}
static inline bool ost_is_surrogate(uint32_t code_point) {
    return code_point >= 0xd800 && code_point < 0xe000;
}
/* What can drive a terminal or reorder a line: C0, DEL, C1, the line separators and the bidirectional controls. */
static inline bool ost_is_control(uint32_t code_point) {
    if (code_point < 0xa0) {
        return code_point < 0x20 || code_point >= 0x7f;
    }
    return code_point == 0x61c || code_point == 0x200e || code_point == 0x200f ||
           (code_point >= 0x2028 && code_point <= 0x202e) || (code_point >= 0x2066 && code_point <= 0x2069);
}

#endif
