#include <inttypes.h>
#include <math.h>

#include "base/text.h"
#include "codecs/json.h"

/* The length of the UTF-8 character at `bytes`, or 0 for none: overlong forms and surrogates are none. */
static size_t character_bytes(const uint8_t *bytes, size_t left) {
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    if (bytes[0] < 0x80) {
        return 1;
    }
    const size_t length = bytes[0] >= 0xf0 ? 4 : bytes[0] >= 0xe0 ? 3 : 2;
    if (bytes[0] < 0xc0 || bytes[0] >= 0xf8 || length > left) {
        return 0;
    }
    uint32_t point = bytes[0] & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80) {
            return 0;
        }
        point = point << 6 | (bytes[i] & 0x3fU);
    }
    return point < least[length] || point > 0x10ffff || (point >= 0xd800 && point < 0xe000) ? 0 : length;
}

bool ost_json_is_text(const char *text, size_t size) {
    for (size_t at = 0; at < size;) {
        const size_t length = character_bytes((const uint8_t *)text + at, size - at);
        if (length == 0) {
            return false;
        }
        at += length;
    }
    return true;
}

/* The code point to escape, or -1 for a character that stands for itself. C1 controls can drive a terminal too. */
static int escaped_point(const uint8_t *bytes, size_t length) {
    if (length == 1) {
        return bytes[0] < 0x20 || bytes[0] == 0x7f || bytes[0] == '"' || bytes[0] == '\\' ? bytes[0] : -1;
    }
    if (length == 0) {
        return 0xfffd;
    }
    return bytes[0] == 0xc2 && bytes[1] < 0xa0 ? bytes[1] : -1;
}

void ost_json_write_string(ost_buffer *out, const char *text, size_t size) {
    size_t written = 0;
    ost_buffer_text(out, "\"");
    for (size_t at = 0; at < size;) {
        const size_t length = character_bytes((const uint8_t *)text + at, size - at);
        const int point = escaped_point((const uint8_t *)text + at, length);
        if (point < 0) {
            at += length;
            continue;
        }
        ost_buffer_append(out, text + written, at - written);
        if (point == '"' || point == '\\' || point == '\n') {
            const char pair[] = {'\\', point == '\n' ? 'n' : (char)point};
            ost_buffer_append(out, pair, sizeof pair);
        } else {
            ost_buffer_printf(out, "\\u%04x", (unsigned)point);
        }
        at += OST_MAX(length, 1);
        written = at;
    }
    ost_buffer_append(out, text + written, size - written);
    ost_buffer_text(out, "\"");
}

static void write_as_string(ost_buffer *out, const ost_value *value) {
    if (value->kind == OPTSTATE_STRING) {
        ost_json_write_string(out, value->text, value->size);
        return;
    }
    ost_buffer printed = {0};
    ost_value_format(&printed, value, SIZE_MAX / 2);
    ost_json_write_string(out, ost_buffer_string(&printed), printed.size);
    out->failed |= printed.failed;
    ost_buffer_release(&printed);
}

static void write_float(ost_buffer *out, double real) {
    if (isfinite(real)) {
        ost_format_double(out, real);
    } else {
        ost_buffer_text(out, isnan(real) ? "NaN" : real < 0 ? "-Infinity" : "Infinity");
    }
}

/* Python prints a big integer in decimal; should ours print as anything else, it is quoted. */
static void write_big_int(ost_buffer *out, const ost_value *value) {
    const size_t start = out->size;
    ost_value_format(out, value, SIZE_MAX / 2);
    for (size_t at = start; at < out->size; at++) {
        if (out->data[at] != '-' && (out->data[at] < '0' || out->data[at] > '9')) {
            ost_buffer_truncate(out, start);
            write_as_string(out, value);
            return;
        }
    }
}

static void break_line(ost_buffer *out, int indent, int depth) {
    if (indent > 0) {
        ost_buffer_text(out, "\n");
        ost_buffer_fill(out, ' ', (size_t)indent * depth);
    }
}

static void write_value(ost_buffer *out, const ost_value *value, int indent, int depth);

static void write_container(ost_buffer *out, const ost_value *value, int indent, int depth) {
    const bool keyed = ost_value_has_keys(value);
    ost_buffer_text(out, keyed ? "{" : "[");
    for (size_t i = 0; i < value->count; i++) {
        ost_buffer_text(out, i ? "," : "");
        break_line(out, indent, depth + 1);
        if (keyed) {
            write_as_string(out, value->keys[i]);
            ost_buffer_text(out, indent > 0 ? ": " : ":");
        }
        write_value(out, value->items[i], indent, depth + 1);
    }
    break_line(out, value->count ? indent : 0, depth);
    ost_buffer_text(out, keyed ? "}" : "]");
}

static void write_value(ost_buffer *out, const ost_value *value, int indent, int depth) {
    if (!value || value->kind == OPTSTATE_NONE) {
        ost_buffer_text(out, "null");
    } else if (value->kind == OPTSTATE_BOOLEAN) {
        ost_buffer_text(out, value->integer ? "true" : "false");
    } else if (value->kind == OPTSTATE_INT) {
        ost_buffer_printf(out, "%" PRId64, value->integer);
    } else if (value->kind == OPTSTATE_FLOAT) {
        write_float(out, value->real);
    } else if (value->kind == OPTSTATE_BIG_INT) {
        write_big_int(out, value);
    } else if (ost_value_is_container(value)) {
        write_container(out, value, indent, depth);
    } else {
        write_as_string(out, value);
    }
}

void ost_json_write(ost_buffer *out, const ost_value *value, int indent) {
    write_value(out, value, indent, 0);
}
