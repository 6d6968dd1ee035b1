#include "training/layout/pattern.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MOST_DIGITS 9

static bool match_from(const char *pattern, const char *name, ost_captures *captures, int numbers, int texts) {
    for (; *pattern && *pattern != '*'; pattern++) {
        if (*pattern == '#') {
            const size_t digits = strspn(name, "0123456789");
            if (!digits || digits > MOST_DIGITS || (digits > 1 && *name == '0')) {
                return false;
            }
            captures->numbers[numbers++] = strtol(name, NULL, 10);
            name += digits;
        } else if (*pattern != *name++) {
            return false;
        }
    }
    if (!*pattern) {
        return !*name;
    }
    captures->texts[texts] = name;
    for (const char *end = name;; end++) {
        captures->text_bytes[texts] = (size_t)(end - name);
        if (match_from(pattern + 1, end, captures, numbers, texts + 1)) {
            return true;
        }
        if (!*end) {
            return false;
        }
    }
}

bool ost_pattern_match(const char *pattern, const char *name, ost_captures *captures) {
    *captures = (ost_captures){0};
    return *name && strnlen(name, OST_MOST_NAME_BYTES + 1) <= OST_MOST_NAME_BYTES &&
           match_from(pattern, name, captures, 0, 0);
}

const char *ost_pattern_fill(const char *pattern, const ost_captures *captures, ost_filled_name *name) {
    char *out = name->text;
    for (int numbers = 0, texts = 0; *pattern; pattern++) {
        if (*pattern == '#') {
            out +=
                snprintf(out, (size_t)(name->text + sizeof name->text - out), "%" PRId64, captures->numbers[numbers++]);
        } else if (*pattern == '*') {
            out = mempcpy(out, captures->texts[texts], captures->text_bytes[texts]);
            texts++;
        } else {
            *out++ = *pattern;
        }
    }
    *out = '\0';
    return name->text;
}

int ost_pattern_count_numbers(const char *pattern) {
    int count = 0;
    for (; *pattern; pattern++) {
        count += *pattern == '#';
    }
    return count;
}
