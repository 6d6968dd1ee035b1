/* Lists of words that end with NULL. */
#ifndef OST_BASE_WORDS_H
#define OST_BASE_WORDS_H

#include <stdbool.h>
#include <string.h>

#include "base/text.h"

#define OST_WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* False for a NULL word. */
static inline bool ost_is_among(const char *word, const char *const *words) {
    while (word && *words && strcmp(word, *words) != 0) {
        words++;
    }
    return word && *words;
}

/* These take NULL for an empty list. */

static inline bool ost_ends_with_any(const char *text, const char *const *endings) {
    while (endings && *endings && !ost_ends_with(text, *endings)) {
        endings++;
    }
    return endings && *endings;
}

static inline bool ost_glob_match_any(const char *const *globs, const char *text) {
    while (globs && *globs && !ost_glob_match(*globs, text)) {
        globs++;
    }
    return globs && *globs;
}

#endif
