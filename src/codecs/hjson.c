#include "codecs/hjson.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "base/utf8.h"

#define DIGITS "0123456789"
#define PUNCTUATORS "{}[],:"

typedef struct parser {
    ost_arena *arena;
    const char *label;
    const char *text;
    const char *at;
    ost_buffer string; /* the one being read */
    optstate_error *error;
} parser;

static int line_of(const parser *p, const char *at) {
    int line = 1;
    for (const char *c = p->text; c < at; c++) {
        line += *c == '\n';
    }
    return line;
}

#define FAIL_AT(p, at, format, ...) \
    OST_FAIL((p)->error, OPTSTATE_BAD_ARGUMENT, "%s, line %d: " format, (p)->label, line_of(p, at), ##__VA_ARGS__)

static bool is_one_of(char c, const char *set) {
    return c && strchr(set, c);
}

static bool starts_comment(const char *at) {
    return at[0] == '#' || (at[0] == '/' && is_one_of(at[1], "/*"));
}

/* Text pasted from a web page is often indented with no-break spaces. */
static size_t space_bytes(const char *at) {
    return is_one_of(*at, " \t\n") ? 1 : ost_starts_with(at, "\xc2\xa0") ? 2 : 0;
}

static optstate_status skip_blank(parser *p) {
    while (space_bytes(p->at) || starts_comment(p->at)) {
        if (space_bytes(p->at)) {
            p->at += space_bytes(p->at);
        } else if (ost_starts_with(p->at, "/*")) {
            const char *end = strstr(p->at + 2, "*/");
            if (!end) {
                return FAIL_AT(p, p->at, "this comment is never closed with */");
            }
            p->at = end + 2;
        } else {
            p->at += strcspn(p->at, "\n");
        }
    }
    return OPTSTATE_OK;
}

static optstate_status take_string(parser *p, ost_value **value) {
    OST_TRY(ost_buffer_check(&p->string, p->error));
    *value = ost_value_bytes(p->arena, OPTSTATE_STRING, ost_buffer_string(&p->string), p->string.size);
    ost_buffer_truncate(&p->string, 0);
    OST_NEED(*value, p->error);
    return OPTSTATE_OK;
}

/* The code unit of "\uXXXX", or -1. */
static long unicode_escape(const char *at) {
    char digits[5] = {0};
    if (!ost_starts_with(at, "\\u")) {
        return -1;
    }
    for (int i = 0; i < 4; i++) {
        if (!isxdigit((unsigned char)at[2 + i])) {
            return -1;
        }
        digits[i] = at[2 + i];
    }
    return strtol(digits, NULL, 16);
}

static optstate_status parse_escape(parser *p) {
    static const char letters[] = "\"'\\/bfnrt";
    static const char meanings[] = "\"'\\/\b\f\n\r\t";
    if (is_one_of(p->at[1], letters)) {
        ost_buffer_append(&p->string, meanings + (strchr(letters, p->at[1]) - letters), 1);
        p->at += 2;
        return OPTSTATE_OK;
    }
    long code_point = unicode_escape(p->at);
    if (code_point < 0) {
        return FAIL_AT(p, p->at, "a backslash starts no known escape; write \\\\ for a backslash");
    }
    p->at += 6;
    const long low = unicode_escape(p->at);
    if ((code_point & 0xfc00) == 0xd800 && (low & 0xfc00) == 0xdc00) {
        code_point = 0x10000 + ((code_point & 0x3ff) << 10 | (low & 0x3ff));
        p->at += 6;
    }
    ost_utf8_append(&p->string, (uint32_t)code_point);
    return OPTSTATE_OK;
}

static optstate_status parse_quoted(parser *p, ost_value **value) {
    const char quote = *p->at++;
    while (*p->at != quote) {
        if (!*p->at || *p->at == '\n') {
            return FAIL_AT(p, p->at, "a string lacks its closing %c", quote);
        }
        if (*p->at == '\\') {
            OST_TRY(parse_escape(p));
        } else {
            ost_buffer_append(&p->string, p->at++, 1);
        }
    }
    p->at++;
    return take_string(p, value);
}

/* Between ''' and '''. Each line loses as much indentation as the opening quotes have. */
static optstate_status parse_multiline(parser *p, ost_value **value) {
    const char *end = strstr(p->at + 3, "'''");
    if (!end) {
        return FAIL_AT(p, p->at, "this string is never closed with '''");
    }
    const char *line_break = memrchr(p->text, '\n', (size_t)(p->at - p->text));
    const size_t indent = (size_t)(p->at - (line_break ? line_break + 1 : p->text));
    const char *first = p->at + 3 + strspn(p->at + 3, " \t");
    for (const char *c = first; c < end;) {
        if (c != first || *c != '\n') {
            ost_buffer_append(&p->string, c, 1);
        }
        if (*c++ == '\n') {
            const size_t blanks = strspn(c, " \t");
            c += blanks < indent ? blanks : indent;
        }
    }
    if (p->string.size && p->string.data[p->string.size - 1] == '\n') {
        ost_buffer_truncate(&p->string, p->string.size - 1);
    }
    p->at = end + 3;
    return take_string(p, value);
}

/* The length of the JSON number at `at`, or 0. */
static size_t number_bytes(const char *at) {
    const char *c = at + (*at == '-');
    const size_t digits = *c == '0' ? 1 : strspn(c, DIGITS);
    if (!digits) {
        return 0;
    }
    c += digits;
    if (*c == '.' && is_one_of(c[1], DIGITS)) {
        c += 1 + strspn(c + 1, DIGITS);
    }
    if (is_one_of(*c, "eE")) {
        const char *exponent = c + 1 + is_one_of(c[1], "+-");
        c = is_one_of(*exponent, DIGITS) ? exponent + strspn(exponent, DIGITS) : c;
    }
    return (size_t)(c - at);
}

static ost_value *number_value(ost_arena *arena, const char *at, size_t size) {
    char *end = NULL;
    errno = 0;
    const long long integer = strtoll(at, &end, 10);
    if (end == at + size && errno == 0) {
        return ost_value_int(arena, integer);
    }
    const double real = ost_parse_double(at, &end);
    const bool is_whole = real == floor(real) && fabs(real) < 0x1p63;
    return is_whole ? ost_value_int(arena, (int64_t)real) : ost_value_float(arena, real);
}

/* A number or a keyword counts as one only if its value ends there. Otherwise it starts a bare string. */
static bool ends_value(const char *at) {
    while (*at != '\n' && space_bytes(at)) {
        at += space_bytes(at);
    }
    return !*at || is_one_of(*at, "\n,]}") || starts_comment(at);
}

static bool take_keyword(parser *p, const char *keyword) {
    const bool found = ost_starts_with(p->at, keyword) && ends_value(p->at + strlen(keyword));
    p->at += found ? strlen(keyword) : 0;
    return found;
}

static optstate_status parse_bare(parser *p, ost_value **value) {
    const size_t number = number_bytes(p->at);
    if (!*p->at || is_one_of(*p->at, PUNCTUATORS)) {
        return FAIL_AT(p, p->at, "a value is missing");
    }
    if (number && ends_value(p->at + number)) {
        *value = number_value(p->arena, p->at, number);
        p->at += number;
    } else if (take_keyword(p, "true")) {
        *value = ost_value_bool(p->arena, true);
    } else if (take_keyword(p, "false")) {
        *value = ost_value_bool(p->arena, false);
    } else if (take_keyword(p, "null")) {
        *value = ost_value_new(p->arena, OPTSTATE_NONE);
    } else {
        size_t size = strcspn(p->at, "\n");
        while (is_one_of(p->at[size - 1], " \t")) {
            size--;
        }
        *value = ost_value_bytes(p->arena, OPTSTATE_STRING, p->at, size);
        p->at += size;
    }
    OST_NEED(*value, p->error);
    return OPTSTATE_OK;
}

static optstate_status parse_key(parser *p, ost_value **key) {
    const char *start = p->at;
    if (ost_starts_with(start, "\xe2\x80\x9c") || ost_starts_with(start, "\xe2\x80\x98")) {
        return FAIL_AT(p, start, "a key is in typographic quotes; replace them with straight ones (\")");
    }
    if (is_one_of(*start, "\"'")) {
        OST_TRY(parse_quoted(p, key));
    } else {
        const size_t size = strcspn(start, PUNCTUATORS " \t\n");
        if (!size) {
            return FAIL_AT(p, start, "found '%c' where a key should be", *start);
        }
        p->at += size;
        OST_NEED(*key = ost_value_bytes(p->arena, OPTSTATE_STRING, start, size), p->error);
    }
    OST_TRY(skip_blank(p));
    if (*p->at != ':') {
        return FAIL_AT(p, start, "the key \"%.60s\" is not followed by ':'", (*key)->text);
    }
    p->at++;
    return OPTSTATE_OK;
}

static optstate_status parse_value(parser *p, int depth, ost_value **value);

static optstate_status parse_entry(parser *p, int depth, ost_value *container) {
    const char *start = p->at;
    ost_value *key = NULL;
    ost_value *item = NULL;
    if (container->kind == OPTSTATE_MAP) {
        OST_TRY(parse_key(p, &key));
        if (ost_map_find(container, key)) {
            return FAIL_AT(p, start, "duplicate key \"%.60s\"; remove one of the two", key->text);
        }
    }
    OST_TRY(parse_value(p, depth + 1, &item));
    OST_NEED(key ? ost_map_put(p->arena, container, key, item) : ost_list_append(p->arena, container, item), p->error);
    return OPTSTATE_OK;
}

/* `closer` is zero for the outer map without braces. */
static optstate_status parse_container(parser *p, int depth, char closer, ost_value **value) {
    const char *start = p->at;
    if (depth >= OST_MAX_DEPTH) {
        return FAIL_AT(p, start, "nested deeper than %d levels", OST_MAX_DEPTH);
    }
    OST_NEED(*value = ost_value_new(p->arena, closer == ']' ? OPTSTATE_LIST : OPTSTATE_MAP), p->error);
    p->at += closer != 0;
    OST_TRY(skip_blank(p));
    while (*p->at != closer) {
        if (!*p->at) {
            return FAIL_AT(p, start,
                           "this '%c' is never closed: the file is cut short, or a value without quotes took the "
                           "rest of its line",
                           *start);
        }
        OST_TRY(parse_entry(p, depth, *value));
        OST_TRY(skip_blank(p));
        p->at += *p->at == ',';
        OST_TRY(skip_blank(p));
    }
    p->at += closer != 0;
    return OPTSTATE_OK;
}

static optstate_status parse_value(parser *p, int depth, ost_value **value) {
    OST_TRY(skip_blank(p));
    if (is_one_of(*p->at, "{[")) {
        return parse_container(p, depth, *p->at == '{' ? '}' : ']', value);
    }
    if (ost_starts_with(p->at, "'''")) {
        return parse_multiline(p, value);
    }
    return is_one_of(*p->at, "\"'") ? parse_quoted(p, value) : parse_bare(p, value);
}

static optstate_status parse_document(parser *p, ost_value **value) {
    OST_TRY(skip_blank(p));
    if (!*p->at) {
        return OST_FAIL(p->error, OPTSTATE_BAD_ARGUMENT, "%s is empty", p->label);
    }
    OST_TRY(is_one_of(*p->at, "{[") ? parse_value(p, 0, value) : parse_container(p, 0, 0, value));
    OST_TRY(skip_blank(p));
    if (*p->at) {
        return FAIL_AT(p, p->at, "text follows the closing bracket; look for one bracket too many above it");
    }
    return OPTSTATE_OK;
}

optstate_status ost_hjson_parse(ost_arena *arena, const char *label, const char *text, ost_value **value,
                                optstate_error *error) {
    parser p = {.arena = arena, .label = label, .text = text, .at = text, .error = error};
    const optstate_status status = parse_document(&p, value);
    ost_buffer_release(&p.string);
    return status;
}
