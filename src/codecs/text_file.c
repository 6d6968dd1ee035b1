#include "codecs/text_file.h"

#include <string.h>

#include "base/checked.h"
#include "io/folder.h"

#define MAX_TEXT_BYTES (16 * OST_MIB)
#define REPLACEMENT_CHARACTER 0xfffd

typedef struct encoding {
    size_t unit_bytes;
    bool big_endian;
} encoding;

void ost_text_append_utf8(ost_buffer *out, uint32_t code_point) {
    if (code_point > 0x10ffff || (code_point >= 0xd800 && code_point < 0xe000)) {
        code_point = REPLACEMENT_CHARACTER;
    }
    static const uint8_t lead_bits[] = {0x00, 0xc0, 0xe0, 0xf0};
    const int trailing = (code_point >= 0x80) + (code_point >= 0x800) + (code_point >= 0x10000);
    ost_buffer_uint(out, lead_bits[trailing] | code_point >> (6 * trailing), 1);
    for (int i = trailing - 1; i >= 0; i--) {
        ost_buffer_uint(out, 0x80 | (code_point >> (6 * i) & 0x3f), 1);
    }
}

/* Without a byte order mark, the zeros around a first character that is ASCII tell. */
static encoding detect_encoding(const uint8_t *bytes, size_t size) {
    if (size >= 4 && size % 4 == 0 && !bytes[0] && !bytes[1]) {
        return (encoding){4, true};
    }
    if (size >= 4 && size % 4 == 0 && !bytes[2] && !bytes[3]) {
        return (encoding){4, false};
    }
    if (size >= 2 && (!bytes[0] || (bytes[0] == 0xfe && bytes[1] == 0xff))) {
        return (encoding){2, true};
    }
    if (size >= 2 && (!bytes[1] || (bytes[0] == 0xff && bytes[1] == 0xfe))) {
        return (encoding){2, false};
    }
    return (encoding){1, false};
}

static uint32_t unit_at(const uint8_t *bytes, encoding form) {
    uint32_t unit = 0;
    for (size_t i = 0; i < form.unit_bytes; i++) {
        unit = unit << 8 | bytes[form.big_endian ? i : form.unit_bytes - 1 - i];
    }
    return unit;
}

/* These two return how many of the `left` bytes they took. */
static size_t decode_utf8(const uint8_t *bytes, size_t left, uint32_t *code_point) {
    const size_t length = bytes[0] >= 0xf0 ? 4 : bytes[0] >= 0xe0 ? 3 : 2;
    *code_point = bytes[0];
    if (bytes[0] < 0xc2 || bytes[0] > 0xf4 || length > left) {
        return 1;
    }
    uint32_t decoded = bytes[0] & (0x7fu >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80) {
            return 1;
        }
        decoded = decoded << 6 | (bytes[i] & 0x3f);
    }
    *code_point = decoded;
    return length;
}

static size_t decode_character(const uint8_t *bytes, size_t left, encoding form, uint32_t *code_point) {
    if (form.unit_bytes == 1) {
        return decode_utf8(bytes, left, code_point);
    }
    *code_point = unit_at(bytes, form);
    if (form.unit_bytes == 2 && left >= 4 && (*code_point & 0xfc00) == 0xd800) {
        const uint32_t low = unit_at(bytes + 2, form);
        if ((low & 0xfc00) == 0xdc00) {
            *code_point = 0x10000 + ((*code_point & 0x3ff) << 10 | (low & 0x3ff));
            return 4;
        }
    }
    return form.unit_bytes;
}

optstate_status ost_text_decode(ost_arena *arena, const char *label, const void *data, size_t size, const char **text,
                                optstate_error *error) {
    const uint8_t *bytes = data;
    const encoding form = detect_encoding(bytes, size);
    ost_buffer out = {0};
    bool is_text = size % form.unit_bytes == 0;
    uint32_t previous = 0;
    for (size_t at = 0; at < size && is_text;) {
        uint32_t code_point = 0;
        at += decode_character(bytes + at, size - at, form, &code_point);
        is_text = code_point != 0;
        const bool is_mark = code_point == 0xfeff && out.size == 0;
        if (!is_mark && !(code_point == '\n' && previous == '\r')) {
            ost_text_append_utf8(&out, code_point == '\r' ? '\n' : code_point);
        }
        previous = code_point;
    }
    *text = out.failed ? NULL : ost_arena_strdup(arena, ost_buffer_string(&out));
    ost_buffer_release(&out);
    if (!is_text) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s is not a text file", label);
    }
    OST_NEED(*text, error);
    return OPTSTATE_OK;
}

optstate_status ost_text_load(ost_arena *arena, const char *path, const char **text, optstate_error *error) {
    ost_file_info info;
    OST_TRY(ost_path_info(path, &info, error));
    if (!info.exists) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s does not exist", path);
    }
    if (!info.is_regular) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s is %s; give the path of a text file", path,
                        info.is_folder ? "a folder" : "a pipe or a device");
    }
    if (info.size > MAX_TEXT_BYTES) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s is over 16 MiB, too large for a file of settings", path);
    }
    const char *data = NULL;
    size_t size = 0;
    OST_TRY(ost_file_slurp(arena, path, MAX_TEXT_BYTES, &data, &size, error));
    return ost_text_decode(arena, path, data, size, text, error);
}
