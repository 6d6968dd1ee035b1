#include "formats/deepspeed/read/pattern.h"

#include <string.h>

#define MAX_NAME_BYTES 1023
#define MAX_NESTING 8
#define MAX_STEPS 100000

/* The positions in the name at which the part of the pattern so far can end. */
typedef struct positions {
    bool at[MAX_NAME_BYTES + 1];
} positions;

typedef struct matcher {
    const char *next; /* in the pattern */
    const unsigned char *name;
    size_t length;
    int steps;
    bool failed;
} matcher;

static bool is_word(int c) {
    return c == '_' || (c >= '0' && c <= '9') || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z');
}

/* Reads a character or an escape, and marks what it stands for. Returns the character, or -1 for a class of them. */
static int read_symbol(matcher *m, bool accepts[256]) {
    const bool escaped = *m->next == '\\';
    const int c = (unsigned char)m->next[escaped];
    m->failed = m->failed || c == 0;
    m->next += escaped + (c != 0);
    if (!escaped || !is_word(c) || c == '_') {
        accepts[c] = true;
        return c;
    }
    m->failed = m->failed || !strchr("dws", c);
    for (int i = 1; i < 256; i++) {
        accepts[i] |= c == 'd' ? i >= '0' && i <= '9' : c == 'w' ? is_word(i) : strchr(" \t\n\r\f\v", i) != NULL;
    }
    return -1;
}

static void read_class(matcher *m, bool accepts[256]) {
    const bool negated = *m->next == '^';
    m->next += negated;
    do {
        const int low = read_symbol(m, accepts);
        if (low >= 0 && m->next[0] == '-' && m->next[1] != ']') {
            m->next++;
            for (int c = read_symbol(m, accepts); c >= low; c--) {
                accepts[c] = true;
            }
        }
    } while (!m->failed && *m->next != ']');
    m->next += !m->failed;
    for (int c = 0; negated && c < 256; c++) {
        accepts[c] = !accepts[c];
    }
}

static void match_alternatives(matcher *m, positions *ends, int depth);

static void match_atom(matcher *m, positions *ends, int depth) {
    const char c = *m->next;
    bool accepts[256] = {false};
    m->failed = m->failed || ++m->steps > MAX_STEPS || strchr("*+?{", c);
    if (m->failed) {
        return;
    }
    if (c == '(') {
        m->next += strncmp(m->next, "(?:", 3) == 0 ? 3 : 1;
        match_alternatives(m, ends, depth + 1);
        m->failed = m->failed || *m->next != ')';
        m->next += !m->failed;
        return;
    }
    if (c == '^' || c == '$') {
        m->next++;
        for (size_t i = 0; i <= m->length; i++) {
            ends->at[i] &= i == (c == '^' ? 0 : m->length);
        }
        return;
    }
    if (c == '.') {
        m->next++;
        memset(accepts, true, sizeof accepts);
    } else if (c == '[') {
        m->next++;
        read_class(m, accepts);
    } else {
        read_symbol(m, accepts);
    }
    for (size_t i = m->length; i > 0; i--) {
        ends->at[i] = ends->at[i - 1] && accepts[m->name[i - 1]];
    }
    ends->at[0] = false;
}

/* Returns whether `to` gained a position. */
static bool unite(const matcher *m, positions *to, const positions *from) {
    bool grew = false;
    for (size_t i = 0; i <= m->length; i++) {
        grew |= from->at[i] && !to->at[i];
        to->at[i] |= from->at[i];
    }
    return grew;
}

static void match_repeat(matcher *m, positions *ends, int depth) {
    const char *atom = m->next;
    positions other = *ends;
    match_atom(m, ends, depth);
    const char quantifier = *m->next;
    if (m->failed || (quantifier != '*' && quantifier != '+' && quantifier != '?')) {
        return;
    }
    if (quantifier != '+') {
        unite(m, ends, &other);
    }
    for (bool grew = quantifier != '?'; grew && !m->failed;) {
        other = *ends;
        m->next = atom;
        match_atom(m, &other, depth);
        grew = unite(m, ends, &other);
    }
    /* A lazy quantifier matches the same names. */
    m->next += m->failed ? 0 : m->next[1] == '?' ? 2 : 1;
}

static void match_alternatives(matcher *m, positions *ends, int depth) {
    const positions starts = *ends;
    *ends = (positions){0};
    m->failed = m->failed || depth > MAX_NESTING;
    for (bool more = true; more && !m->failed; m->next += more) {
        positions branch = starts;
        while (!m->failed && !strchr("|)", *m->next)) {
            match_repeat(m, &branch, depth);
        }
        unite(m, ends, &branch);
        more = !m->failed && *m->next == '|';
    }
}

optstate_status ost_dsr_pattern_matches(const char *pattern, const char *name, bool *matches, optstate_error *error) {
    matcher m = {pattern, (const unsigned char *)name, strlen(name), 0, false};
    positions ends = {.at = {true}};
    m.failed = m.length > MAX_NAME_BYTES;
    match_alternatives(&m, &ends, 0);
    if (m.failed || *m.next) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                        "the pattern \"%.200s\" of universal_checkpoint_info cannot be matched against %.200s", pattern,
                        name);
    }
    *matches = memchr(ends.at, true, m.length + 1) != NULL;
    return OPTSTATE_OK;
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

optstate_status ost_dsr_patterns_add(ost_arena *arena, ost_dsr_patterns *patterns, ost_value *pattern,
                                     ost_value *meaning, optstate_error *error) {
    if (!ost_value_is(pattern, OPTSTATE_STRING)) {
        return OPTSTATE_OK;
    }
    char *name = ost_arena_strdup(arena, pattern->text);
    OST_NEED(name, error);
    const bool is_exact = unescape_exact(name);
    ost_value **map = is_exact ? &patterns->exact : &patterns->others;
    *map = *map ? *map : ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(ost_map_set(arena, *map, is_exact ? name : pattern->text, meaning), error);
    return OPTSTATE_OK;
}

optstate_status ost_dsr_patterns_find(const ost_dsr_patterns *patterns, const char *name, const ost_value **meaning,
                                      optstate_error *error) {
    *meaning = ost_map_get(patterns->exact, name);
    for (size_t i = 0; !*meaning && i < ost_value_count(patterns->others); i++) {
        bool matches = false;
        OST_TRY(ost_dsr_pattern_matches(patterns->others->keys[i]->text, name, &matches, error));
        *meaning = matches ? patterns->others->items[i] : NULL;
    }
    return OPTSTATE_OK;
}
