#include "codecs/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <string.h>

#include "base/alloc.h"
#include "base/checked.h"
#include "base/text.h"

#define MATCH_LIMIT 100000
#define HEAP_LIMIT_KIB 16384
#define MAX_COMPILED_BYTES (16 * OST_MIB)
/* As Python has it for a str: \d and \w know Unicode. */
#define OPTIONS (PCRE2_ANCHORED | PCRE2_UTF | PCRE2_UCP | PCRE2_MATCH_INVALID_UTF | PCRE2_NEVER_BACKSLASH_C)

typedef struct regex {
    pcre2_code *code;
    const char *pattern;
    const ost_value *meaning;
} regex;

typedef struct ost_compiled_regexes {
    pcre2_general_context *memory;
    pcre2_compile_context *compiling;
    pcre2_match_context *matching;
    pcre2_match_data *match;
    regex *items;
    size_t count;
    size_t capacity;
    size_t compiled_bytes;
} regexes;

static void *allocate(size_t size, void *unused) {
    (void)unused;
    return ost_malloc(size);
}

static void deallocate(void *memory, void *unused) {
    (void)unused;
    ost_free(memory);
}

static void release(void *argument) {
    regexes *all = argument;
    for (size_t i = 0; i < all->count; i++) {
        pcre2_code_free(all->items[i].code);
    }
    pcre2_match_data_free(all->match);
    pcre2_match_context_free(all->matching);
    pcre2_compile_context_free(all->compiling);
    pcre2_general_context_free(all->memory);
}

static regexes *create_regexes(ost_arena *arena) {
    regexes *all = OST_NEW(arena, regexes, 1);
    if (!all || !ost_arena_defer(arena, release, all)) {
        return NULL;
    }
    all->memory = pcre2_general_context_create(allocate, deallocate, NULL);
    if (!all->memory) {
        return NULL;
    }
    all->compiling = pcre2_compile_context_create(all->memory);
    all->matching = pcre2_match_context_create(all->memory);
    all->match = pcre2_match_data_create(1, all->memory);
    if (!all->compiling || !all->matching || !all->match) {
        return NULL;
    }
    pcre2_set_newline(all->compiling, PCRE2_NEWLINE_LF);
    pcre2_set_match_limit(all->matching, MATCH_LIMIT);
    pcre2_set_heap_limit(all->matching, HEAP_LIMIT_KIB);
    return all;
}

/* Respells what PCRE2 would take to mean something else than Python does, or would refuse. */
static void translate(const char *pattern, ost_buffer *out) {
    const char *class_start = NULL; /* where a ']' is still a member */
    for (const char *at = pattern; *at;) {
        const char *respelled = NULL;
        size_t length = at[0] == '\\' && at[1] ? 2 : 1;
        if (ost_starts_with(at, "\\u") && strspn(at + 2, "0123456789abcdefABCDEF") >= 4) {
            ost_buffer_printf(out, "\\x{%.4s}", at + 2);
            respelled = "";
            length = 6;
        } else if (length == 2) {
            respelled = at[1] == 'Z' ? "\\z" : at[1] == 'v' ? "\\x0b" : NULL;
        } else if (class_start) {
            respelled = *at == '[' ? "\\[" : *at == ':' ? "\\:" : *at == '.' ? "\\." : *at == '=' ? "\\=" : NULL;
            class_start = *at == ']' && at > class_start ? NULL : class_start;
        } else if (*at == '[') {
            class_start = at + 1 + (at[1] == '^');
        } else if (ost_starts_with(at, "{,") && at[2 + strspn(at + 2, "0123456789")] == '}') {
            respelled = "{0";
        }
        ost_buffer_append(out, respelled ? respelled : at, respelled ? strlen(respelled) : length);
        at += length;
    }
}

static optstate_status refuse(const char *origin, const char *pattern, int code, optstate_error *error) {
    PCRE2_UCHAR cause[128] = {0};
    if (code == PCRE2_ERROR_HEAP_FAILED || code == PCRE2_ERROR_NOMEMORY) {
        return OST_NO_MEMORY(error);
    }
    pcre2_get_error_message(code, cause, sizeof cause);
    return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "the pattern \"%.200s\" of %s cannot be matched: %s", pattern, origin,
                    (const char *)cause);
}

static optstate_status add_regex(ost_arena *arena, const ost_regexes *patterns, const char *pattern,
                                 const ost_value *meaning, optstate_error *error) {
    regexes *all = patterns->others;
    OST_NEED(OST_GROW(arena, all->items, all->capacity, all->count + 1), error);
    ost_buffer translated = {0};
    translate(pattern, &translated);
    int fault = PCRE2_ERROR_HEAP_FAILED;
    size_t fault_at = 0, bytes = 0;
    pcre2_code *code = translated.failed ? NULL
                                         : pcre2_compile((PCRE2_SPTR)ost_buffer_string(&translated), translated.size,
                                                         OPTIONS, &fault, &fault_at, all->compiling);
    ost_buffer_release(&translated);
    if (!code) {
        return refuse(patterns->origin, pattern, fault, error);
    }
    all->items[all->count++] = (regex){code, pattern, meaning};
    pcre2_pattern_info(code, PCRE2_INFO_SIZE, &bytes);
    all->compiled_bytes += bytes;
    return all->compiled_bytes > MAX_COMPILED_BYTES
               ? refuse(patterns->origin, pattern, PCRE2_ERROR_PATTERN_TOO_LARGE, error)
               : OPTSTATE_OK;
}

static bool is_word(int c) {
    return c == '_' || (c >= '0' && c <= '9') || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z');
}

/* Turns "^a\.b$" into "a.b", in place. False if the pattern can match anything else. */
static bool unescape_exact(char *pattern) {
    const char *from = pattern + 1;
    char *to = pattern;
    if (pattern[0] != '^') {
        return false;
    }
    for (; *from && strcmp(from, "$") != 0; from++) {
        const bool escaped = *from == '\\';
        from += escaped;
        if (!*from || escaped == is_word((unsigned char)*from)) {
            return false;
        }
        *to++ = *from;
    }
    const bool is_anchored = *from == '$';
    *to = 0;
    return is_anchored;
}

optstate_status ost_regexes_add(ost_arena *arena, ost_regexes *patterns, ost_value *pattern, ost_value *meaning,
                                optstate_error *error) {
    if (!ost_value_is(pattern, OPTSTATE_STRING)) {
        return OPTSTATE_OK;
    }
    char *name = ost_arena_strdup(arena, pattern->text);
    OST_NEED(name, error);
    if (unescape_exact(name)) {
        patterns->exact = patterns->exact ? patterns->exact : ost_value_new(arena, OPTSTATE_MAP);
        OST_NEED(ost_map_set(arena, patterns->exact, name, meaning), error);
        return OPTSTATE_OK;
    }
    OST_NEED(patterns->others || (patterns->others = create_regexes(arena)), error);
    return add_regex(arena, patterns, pattern->text, meaning, error);
}

optstate_status ost_regexes_find(const ost_regexes *patterns, const char *name, const ost_value **meaning,
                                 optstate_error *error) {
    const regexes *all = patterns->others;
    *meaning = ost_map_get(patterns->exact, name);
    for (size_t i = 0; !*meaning && all && i < all->count; i++) {
        const int found =
            pcre2_match(all->items[i].code, (PCRE2_SPTR)name, strlen(name), 0, 0, all->match, all->matching);
        if (found < 0 && found != PCRE2_ERROR_NOMATCH) {
            return refuse(patterns->origin, all->items[i].pattern, found, error);
        }
        /* PCRE2 also anchors after each byte that is not UTF-8. */
        *meaning = found >= 0 && pcre2_get_startchar(all->match) == 0 ? all->items[i].meaning : NULL;
    }
    return OPTSTATE_OK;
}
