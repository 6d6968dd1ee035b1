#include <json-c/json.h>
#include <string.h>

#include "codecs/json.h"
#include "codecs/text_file.h"

static optstate_status refuse(const char *text, size_t at, const char *cause, optstate_error *error) {
    size_t line = 1;
    size_t line_start = 0;
    for (size_t i = 0; i < at; i++) {
        if (text[i] == '\n') {
            line++;
            line_start = i + 1;
        }
    }
    return OST_FAIL(error, OPTSTATE_CORRUPT, "bad JSON at line %zu, column %zu: %s", line, at - line_start + 1, cause);
}

static size_t skip_any(const char *text, size_t size, size_t at, const char *characters) {
    while (at < size && text[at] && strchr(characters, text[at])) {
        at++;
    }
    return at;
}

/* Returns the position after the string that starts at `at`. */
static size_t skip_string(const char *text, size_t size, size_t at, bool *has_zero) {
    for (at++; at < size && text[at] != '"'; at++) {
        if (text[at] == '\\') {
            at++;
            *has_zero |= size - at >= 5 && memcmp(text + at, "u0000", 5) == 0;
        }
    }
    return OST_MIN(at + 1, size);
}

static bool integer_fits(const char *digits, size_t count, bool negative) {
    uint64_t number = 0;
    for (size_t i = 0; i < count; i++) {
        if (!OST_CHECKED_MUL(number, 10, &number) || !OST_CHECKED_ADD(number, digits[i] - '0', &number)) {
            return false;
        }
    }
    return !negative || number <= (uint64_t)INT64_MAX + 1;
}

/* Finds what json-c would change without a word: it clamps integers, and cuts keys at a zero byte. */
static optstate_status check_exact(const char *text, size_t size, optstate_error *error) {
    for (size_t at = 0; at < size;) {
        const size_t start = at;
        if (text[at] == '"') {
            bool has_zero = false;
            at = skip_any(text, size, skip_string(text, size, at, &has_zero), " \t\r\n");
            if (has_zero && at < size && text[at] == ':') {
                return refuse(text, start, "a key holds a zero byte", error);
            }
        } else if (text[at] >= '0' && text[at] <= '9') {
            const size_t digits_end = skip_any(text, size, at, "0123456789");
            at = skip_any(text, size, digits_end, "0123456789.eE+-");
            if (at == digits_end && !integer_fits(text + start, at - start, start > 0 && text[start - 1] == '-')) {
                return refuse(text, start, "the integer needs more than 64 bits", error);
            }
        } else if (text[at++] == '\'') {
            return refuse(text, start, "strings take double quotes", error);
        }
    }
    return OPTSTATE_OK;
}

static ost_value *convert(ost_arena *arena, json_object *node);

static ost_value *convert_integer(ost_arena *arena, json_object *node) {
    const uint64_t large[2] = {json_object_get_uint64(node), 0};
    if (large[0] > INT64_MAX) {
        return ost_value_bytes(arena, OPTSTATE_BIG_INT, large, sizeof large[0] + 1);
    }
    return ost_value_int(arena, json_object_get_int64(node));
}

static ost_value *convert_array(ost_arena *arena, json_object *node) {
    ost_value *list = ost_value_new(arena, OPTSTATE_LIST);
    for (size_t i = 0; i < json_object_array_length(node); i++) {
        if (!ost_list_append(arena, list, convert(arena, json_object_array_get_idx(node, i)))) {
            return NULL;
        }
    }
    return list;
}

static ost_value *convert_object(ost_arena *arena, json_object *node) {
    ost_value *map = ost_value_new(arena, OPTSTATE_MAP);
    const struct json_object_iterator end = json_object_iter_end(node);
    for (struct json_object_iterator at = json_object_iter_begin(node); !json_object_iter_equal(&at, &end);
         json_object_iter_next(&at)) {
        ost_value *item = convert(arena, json_object_iter_peek_value(&at));
        if (!ost_map_set(arena, map, json_object_iter_peek_name(&at), item)) {
            return NULL;
        }
    }
    return map;
}

static ost_value *convert(ost_arena *arena, json_object *node) {
    switch (json_object_get_type(node)) {
    case json_type_boolean:
        return ost_value_bool(arena, json_object_get_boolean(node));
    case json_type_int:
        return convert_integer(arena, node);
    case json_type_double:
        return ost_value_float(arena, json_object_get_double(node));
    case json_type_string:
        return ost_value_bytes(arena, OPTSTATE_STRING, json_object_get_string(node),
                               (size_t)json_object_get_string_len(node));
    case json_type_array:
        return convert_array(arena, node);
    case json_type_object:
        return convert_object(arena, node);
    default:
        return ost_value_new(arena, OPTSTATE_NONE);
    }
}

optstate_status ost_json_parse(ost_arena *arena, const char *text, size_t size, ost_value **value,
                               optstate_error *error) {
    if (size > OST_JSON_MAX_BYTES) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%zu bytes of JSON are more than the limit of %d MiB", size,
                        (int)(OST_JSON_MAX_BYTES / OST_MIB));
    }
    OST_TRY(check_exact(text, size, error));
    json_tokener *parser = json_tokener_new_ex(OST_JSON_MAX_DEPTH);
    OST_NEED(parser, error);
    json_tokener_set_flags(parser, JSON_TOKENER_STRICT);

    const size_t mark_bytes = size >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    json_object *root = json_tokener_parse_ex(parser, text + mark_bytes, (int)(size - mark_bytes));
    const size_t end = OST_MIN(mark_bytes + json_tokener_get_parse_end(parser), size);
    if (json_tokener_get_error(parser) == json_tokener_continue) {
        root = json_tokener_parse_ex(parser, "", 1); /* the terminator ends a bare number */
    }
    const enum json_tokener_error fault = json_tokener_get_error(parser);
    json_tokener_free(parser);

    optstate_status status = OPTSTATE_OK;
    if (fault != json_tokener_success) {
        status = refuse(text, end, json_tokener_error_desc(fault), error);
    } else if (skip_any(text, size, end, " \t\r\n") < size) {
        status = refuse(text, end, "more follows the value", error);
    } else {
        *value = convert(arena, root);
        status = *value ? OPTSTATE_OK : OST_NO_MEMORY(error);
    }
    json_object_put(root);
    return status;
}

optstate_status ost_json_read(ost_arena *arena, const char *path, ost_value **value, optstate_error *error) {
    ost_arena scratch = {0};
    const char *text = NULL;
    size_t size = 0;
    optstate_status status = ost_text_read(&scratch, path, OST_JSON_MAX_BYTES, &text, &size, error);
    if (status == OPTSTATE_OK) {
        status = ost_json_parse(arena, text, size, value, error);
        if (status != OPTSTATE_OK) {
            ost_error_prefix(error, "%s", path);
        }
    }
    ost_arena_release(&scratch);
    return status;
}
