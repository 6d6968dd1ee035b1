#include <json-c/json.h>
#include <string.h>
#include <strings.h>

#include "codecs/json.h"
#include "codecs/text_file.h"

/* json-c's objects take some 30 times their text, so a longer array, object or string is given to it in parts. */
#define SPLIT_BYTES (256 * OST_KIB)
#define SPLIT_LEVELS 8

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
    if (!ost_value_reserve(arena, list, json_object_array_length(node))) {
        return NULL;
    }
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

typedef struct reading {
    ost_arena *arena;
    const char *text;
    size_t size;
    size_t at;
    optstate_error *error;
} reading;

static optstate_status read_value(reading *r, json_tokener *parser, int depth, ost_value **value);

static json_tokener *start_parser(int depth) {
    json_tokener *parser = json_tokener_new_ex(OST_JSON_MAX_DEPTH - depth);
    if (parser) {
        json_tokener_set_flags(parser, JSON_TOKENER_STRICT | (depth ? JSON_TOKENER_ALLOW_TRAILING_CHARS : 0));
    }
    return parser;
}

static bool is_next(reading *r, char mark) {
    r->at = skip_any(r->text, r->size, r->at, " \t\r\n");
    return r->at < r->size && r->text[r->at] == mark;
}

static bool accept(reading *r, char mark) {
    const bool found = is_next(r, mark);
    r->at += found;
    return found;
}

static optstate_status read_member(reading *r, json_tokener *parser, int depth, ost_value *container) {
    ost_value *key = NULL;
    ost_value *item = NULL;
    if (container->kind == OPTSTATE_MAP) {
        OST_TRY(is_next(r, '"') ? read_value(r, parser, depth, &key)
                                : refuse(r->text, r->at, "a key is expected", r->error));
        OST_TRY(accept(r, ':') ? OPTSTATE_OK : refuse(r->text, r->at, "':' is expected", r->error));
    }
    OST_TRY(read_value(r, parser, depth, &item));
    OST_NEED(key ? ost_map_put(r->arena, container, key, item) : ost_list_append(r->arena, container, item), r->error);
    return OPTSTATE_OK;
}

static optstate_status read_members(reading *r, int depth, ost_value **container) {
    const bool is_map = r->text[r->at++] == '{';
    const char closing = is_map ? '}' : ']';
    optstate_status status = OPTSTATE_OK;
    json_tokener *parser = start_parser(depth);
    OST_NEED(parser, r->error);
    OST_NEED_CLEANUP(*container = ost_value_new(r->arena, is_map ? OPTSTATE_MAP : OPTSTATE_LIST), r->error);
    for (bool first = true; !accept(r, closing); first = false) {
        OST_TRY_CLEANUP(first || accept(r, ',') ? read_member(r, parser, depth, *container)
                                                : refuse(r->text, r->at, "',' or the end is expected", r->error));
    }
cleanup:
    json_tokener_free(parser);
    return status;
}

/* Where a part of a string ends: at its quote, or after SPLIT_BYTES, but not within an escape or a surrogate pair. */
static size_t end_of_part(const reading *r, size_t start) {
    size_t at = start;
    for (bool is_high = false; at < r->size && r->text[at] != '"' && (at - start < SPLIT_BYTES || is_high);) {
        const char *next = r->text + at;
        const bool is_code = r->size - at >= 6 && next[0] == '\\' && next[1] == 'u';
        is_high = is_code && strncasecmp(next + 2, "d8", 2) >= 0 && strncasecmp(next + 2, "dc", 2) < 0;
        at += is_code ? 6 : next[0] == '\\' ? 2 : 1;
    }
    return OST_MIN(at, r->size);
}

static optstate_status read_string_part(reading *r, json_tokener *parser, ost_buffer *string) {
    const size_t end = end_of_part(r, r->at);
    json_tokener_reset(parser);
    json_tokener_parse_ex(parser, "\"", 1);
    json_object_put(json_tokener_parse_ex(parser, r->text + r->at, (int)(end - r->at)));
    const bool is_open = json_tokener_get_error(parser) == json_tokener_continue && end < r->size;
    json_object *part = is_open ? json_tokener_parse_ex(parser, "\"", 1) : NULL;
    if (!part) {
        return refuse(r->text, r->at, "a long string that goes on from here is malformed", r->error);
    }
    ost_buffer_append(string, json_object_get_string(part), (size_t)json_object_get_string_len(part));
    json_object_put(part);
    r->at = end;
    return ost_buffer_check(string, r->error);
}

static optstate_status read_long_string(reading *r, json_tokener *parser, ost_value **value) {
    optstate_status status = OPTSTATE_OK;
    ost_buffer string = {0};
    for (r->at++; r->text[r->at] != '"';) {
        OST_TRY_CLEANUP(read_string_part(r, parser, &string));
    }
    r->at++;
    OST_NEED_CLEANUP(*value = ost_value_bytes(r->arena, OPTSTATE_STRING, string.data, string.size), r->error);
cleanup:
    ost_buffer_release(&string);
    return status;
}

static optstate_status read_value(reading *r, json_tokener *parser, int depth, ost_value **value) {
    if (is_next(r, '"') && end_of_part(r, r->at + 1) - r->at > SPLIT_BYTES) {
        return read_long_string(r, parser, value);
    }
    const bool may_split = (is_next(r, '{') || is_next(r, '[')) && depth < SPLIT_LEVELS;
    const size_t left = r->size - r->at;
    const size_t offered = may_split ? OST_MIN(left, SPLIT_BYTES) : left;
    json_tokener_reset(parser);
    json_object *root = json_tokener_parse_ex(parser, r->text + r->at, (int)offered);
    const bool is_open = json_tokener_get_error(parser) == json_tokener_continue;
    if (is_open && offered < left) {
        json_tokener_reset(parser);
        return read_members(r, depth + 1, value);
    }
    r->at += OST_MIN(json_tokener_get_parse_end(parser), left);
    if (is_open) {
        root = json_tokener_parse_ex(parser, "", 1); /* the terminator ends a bare number */
    }
    const enum json_tokener_error fault = json_tokener_get_error(parser);
    *value = fault == json_tokener_success ? convert(r->arena, root) : NULL;
    json_object_put(root);
    if (fault != json_tokener_success) {
        return refuse(r->text, r->at, json_tokener_error_desc(fault), r->error);
    }
    return *value ? OPTSTATE_OK : OST_NO_MEMORY(r->error);
}

optstate_status ost_json_parse(ost_arena *arena, const char *text, size_t size, ost_value **value,
                               optstate_error *error) {
    if (size > OST_JSON_MAX_BYTES) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%zu bytes of JSON are more than the limit of %d MiB", size,
                        (int)(OST_JSON_MAX_BYTES / OST_MIB));
    }
    OST_TRY(check_exact(text, size, error));
    json_tokener *parser = start_parser(0);
    OST_NEED(parser, error);
    reading r = {arena, text, size, size >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0, error};
    ost_value *read = NULL;
    const optstate_status status = read_value(&r, parser, 0, &read);
    json_tokener_free(parser);
    OST_TRY(status);
    if (skip_any(text, size, r.at, " \t\r\n") < size) {
        return refuse(text, r.at, "more follows the value", error);
    }
    *value = read;
    return OPTSTATE_OK;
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
