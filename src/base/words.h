/* Lists of words that end with NULL. */
#ifndef OST_BASE_WORDS_H
#define OST_BASE_WORDS_H

#include <stdbool.h>
#include <string.h>

/* False for a NULL word. */
static inline bool ost_is_among(const char *word, const char *const *words) {
    while (word && *words && strcmp(word, *words) != 0) {
        words++;
    }
    return word && *words;
}

#endif
