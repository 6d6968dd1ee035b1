/* Values as Python would print them. */
#include <inttypes.h>
#include <string.h>

#include "base/text.h"
#include "base/utf8.h"
#include "base/value.h"

#define LONGEST_BIG_INT_BYTES 256

static void format_value(ost_buffer *out, const ost_value *value, size_t stop, int depth);

static void format_text(ost_buffer *out, const ost_value *value, size_t stop) {
    const bool is_bytes = value->kind == OPTSTATE_BYTES;
    ost_buffer_text(out, is_bytes ? "b'" : "'");
    for (size_t at = 0, length = 0; at < value->size; at += length ? length : 1) {
        uint32_t code_point = (uint8_t)value->text[at];
        length = is_bytes ? 1 : ost_utf8_decode(value->text + at, value->size - at, &code_point);
        if (out->size >= stop) {
            ost_buffer_text(out, "...");
            break;
        }
        /* Stored names are made of this text, so what is escaped here must not change. */
        if (code_point == '\n') {
            ost_buffer_text(out, "\\n");
        } else if (length && code_point <= 0xff && (ost_is_control(code_point) || (is_bytes && code_point > 0x7f))) {
            ost_buffer_printf(out, "\\x%02x", (unsigned)code_point);
        } else {
            ost_buffer_text(out, code_point == '\\' || code_point == '\'' ? "\\" : "");
            ost_buffer_append(out, value->text + at, length ? length : 1);
        }
    }
    ost_buffer_text(out, "'");
}

static void format_big_int(ost_buffer *out, const ost_value *value) {
    size_t size = value->size;
    if (size == 0 || size > LONGEST_BIG_INT_BYTES) {
        ost_buffer_printf(out, "<an integer of %zu bytes>", size);
        return;
    }
    uint8_t magnitude[LONGEST_BIG_INT_BYTES];
    memcpy(magnitude, value->text, size);
    if (magnitude[size - 1] & 0x80) {
        ost_buffer_text(out, "-");
        for (size_t i = 0, carry = 1; i < size; i++, carry >>= 8) {
            carry += (uint8_t)~magnitude[i];
            magnitude[i] = (uint8_t)carry;
        }
    }
    char digits[3 * LONGEST_BIG_INT_BYTES];
    size_t first = sizeof digits;
    while (size > 0) {
        unsigned remainder = 0;
        for (size_t i = size; i-- > 0; remainder %= 10) {
            remainder = remainder * 256 + magnitude[i];
            magnitude[i] = (uint8_t)(remainder / 10);
        }
        digits[--first] = (char)('0' + remainder);
        while (size > 0 && magnitude[size - 1] == 0) {
            size--;
        }
    }
    ost_buffer_append(out, digits + first, sizeof digits - first);
}

static void format_items(ost_buffer *out, const ost_value *value, const char *brackets, size_t stop, int depth) {
    ost_buffer_append(out, brackets, 1);
    for (uint32_t i = 0; i < value->count && !out->failed; i++) {
        ost_buffer_text(out, i ? ", " : "");
        if (out->size >= stop || depth > OST_MAX_DEPTH) {
            ost_buffer_text(out, "...");
            break;
        }
        if (value->kind == OPTSTATE_MAP) {
            format_value(out, value->keys[i], stop, depth + 1);
            ost_buffer_text(out, ": ");
        }
        format_value(out, value->items[i], stop, depth + 1);
    }
    ost_buffer_text(out, value->kind == OPTSTATE_TUPLE && value->count == 1 ? "," : "");
    ost_buffer_append(out, brackets + 1, 1);
}

static void format_object(ost_buffer *out, const ost_value *object, size_t stop, int depth) {
    const char *module = ost_value_as_string(ost_map_get(object, "module"));
    const char *name = ost_value_as_string(ost_map_get(object, "name"));
    const size_t start = out->size;
    ost_buffer_printf(out, "<%.200s.%.200s", module ? module : "?", name ? name : "?");
    if (!out->failed) {
        ost_replace_controls(out->data + start);
    }
    static const char *const PARTS[] = {"args", "state", "items", "entries"};
    for (size_t i = 0; i < OST_COUNT_OF(PARTS) && out->size < stop && depth <= OST_MAX_DEPTH; i++) {
        const ost_value *part = ost_map_get(object, PARTS[i]);
        if (part && (!ost_value_is_container(part) || part->count > 0)) {
            ost_buffer_text(out, " ");
            format_value(out, part, stop, depth + 1);
        }
    }
    ost_buffer_text(out, ">");
}

static void format_value(ost_buffer *out, const ost_value *value, size_t stop, int depth) {
    switch (value ? value->kind : OPTSTATE_NONE) {
    case OPTSTATE_NONE:
        ost_buffer_text(out, "None");
        break;
    case OPTSTATE_BOOLEAN:
        ost_buffer_text(out, value->integer ? "True" : "False");
        break;
    case OPTSTATE_INT:
        ost_buffer_printf(out, "%" PRId64, value->integer);
        break;
    case OPTSTATE_FLOAT:
        ost_format_double(out, value->real);
        break;
    case OPTSTATE_STRING:
    case OPTSTATE_BYTES:
        format_text(out, value, stop);
        break;
    case OPTSTATE_BIG_INT:
        format_big_int(out, value);
        break;
    case OPTSTATE_LIST:
        format_items(out, value, "[]", stop, depth);
        break;
    case OPTSTATE_TUPLE:
        format_items(out, value, "()", stop, depth);
        break;
    case OPTSTATE_SET:
    case OPTSTATE_MAP:
        if (value->kind == OPTSTATE_SET && value->count == 0) {
            ost_buffer_text(out, "set()");
        } else {
            format_items(out, value, "{}", stop, depth);
        }
        break;
    case OPTSTATE_OBJECT:
        format_object(out, value, stop, depth);
        break;
    case OPTSTATE_TENSOR:
        ost_buffer_text(out, "<tensor>");
        break;
    }
}

void ost_value_format(ost_buffer *out, const ost_value *value, size_t limit) {
    format_value(out, value, limit > SIZE_MAX - out->size ? SIZE_MAX : out->size + limit, 0);
}
