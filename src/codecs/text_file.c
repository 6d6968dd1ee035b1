#include "codecs/text_file.h"

#include <errno.h>
#include <iconv.h>
#include <string.h>

#include "base/checked.h"
#include "base/utf8.h"
#include "io/file.h"
#include "io/folder.h"

#define MAX_TEXT_BYTES (16 * OST_MIB)

typedef struct encoding {
    const char *name;
    const char *mark;
    size_t mark_bytes;
} encoding;

/* UTF-32LE's mark starts with UTF-16LE's, and the last row fits any text. */
static const encoding encodings[] = {
    {"UTF-32LE", "\xff\xfe\0\0", 4}, {"UTF-32BE", "\0\0\xfe\xff", 4}, {"UTF-16LE", "\xff\xfe", 2},
    {"UTF-16BE", "\xfe\xff", 2},     {"UTF-8", "\xef\xbb\xbf", 3},    {"UTF-8", "", 0},
};

/* Gives as much as is valid, followed by a zero byte. */
static optstate_status convert(ost_arena *arena, const char *label, const encoding *from, const char **text,
                               size_t *size, bool *is_whole, optstate_error *error) {
    char *in = (char *)*text, *converted = ost_arena_alloc(arena, *size + 1, 2), *out = converted;
    size_t in_left = *size, out_left = 2 * *size;
    OST_NEED(converted, error);
    iconv_t converter = iconv_open("UTF-8", from->name);
    if ((intptr_t)converter == -1) {
        return OST_FAIL_ERRNO(error, errno, "%s is %s, which this system's iconv cannot read", label, from->name);
    }
    *is_whole = iconv(converter, &in, &in_left, &out, &out_left) != (size_t)-1;
    iconv_close(converter);
    *text = converted;
    *size = (size_t)(out - converted);
    return OPTSTATE_OK;
}

/* UTF-8 is only checked, not copied. */
static optstate_status to_utf8(ost_arena *arena, const char *label, optstate_status refusal, const char **text,
                               size_t *size, optstate_error *error) {
    const encoding *from = encodings;
    while (*size < from->mark_bytes || memcmp(*text, from->mark, from->mark_bytes) != 0) {
        from++;
    }
    *text += from->mark_bytes;
    *size -= from->mark_bytes;
    bool is_whole = true;
    OST_TRY(strcmp(from->name, "UTF-8") == 0 ? OPTSTATE_OK : convert(arena, label, from, text, size, &is_whole, error));
    if (memchr(*text, 0, *size)) {
        return OST_FAIL(error, refusal,
                        "%s is not a text file, or is UTF-16 or UTF-32 without a byte order mark: it has zero bytes; "
                        "save it as UTF-8",
                        label);
    }
    const size_t valid = ost_utf8_span(*text, *size, false);
    if (is_whole && valid == *size) {
        return OPTSTATE_OK;
    }
    size_t line = 1;
    for (size_t i = 0; i < valid; i++) {
        line += (*text)[i] == '\n';
    }
    return OST_FAIL(error, refusal, "%s, line %zu: this is not %s; save the file as UTF-8", label, line, from->name);
}

optstate_status ost_text_read(ost_arena *arena, const char *path, uint64_t limit, const char **text, size_t *size,
                              optstate_error *error) {
    OST_TRY(ost_file_slurp(arena, path, limit, text, size, error));
    return to_utf8(arena, path, OPTSTATE_CORRUPT, text, size, error);
}

optstate_status ost_text_decode(ost_arena *arena, const char *label, const void *data, size_t size, const char **text,
                                optstate_error *error) {
    const char *utf8 = data;
    OST_TRY(to_utf8(arena, label, OPTSTATE_BAD_ARGUMENT, &utf8, &size, error));
    char *out = ost_arena_alloc(arena, size + 1, 1);
    OST_NEED(out, error);
    *text = out;
    for (size_t i = 0; i < size; i++) {
        if (utf8[i] != '\r') {
            *out++ = utf8[i];
        } else if (i + 1 == size || utf8[i + 1] != '\n') {
            *out++ = '\n';
        }
    }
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
